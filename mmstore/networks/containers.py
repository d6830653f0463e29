"""Changing the parts of dicts, lists, tuples and namespaces, in place wherever that can be done."""

import argparse
from collections.abc import Mapping, MutableMapping
from typing import Any

from mmstore.memory.structure import Items, Node, Pairs, children
from mmstore.networks.states import ABSENT


def put_parts(container: Any, changed: dict[Any, Any]) -> Any:
    """Return `container` with some parts changed: itself if it can change, or else a new one."""
    if not changed:
        return container
    if isinstance(container, MutableMapping | argparse.Namespace | list):
        table = vars(container) if isinstance(container, argparse.Namespace) else container
        for key, part in changed.items():
            table[key] = part
        return container
    new = {**dict(children(container)), **changed}
    if isinstance(container, Mapping):
        return type(container)(new)  # type: ignore[call-arg]
    return getattr(container, "_make", type(container))(new.values())


def refill(value: Any, saved: Any) -> Any:
    """Return `saved`, in `value` itself where others may hold a reference to that."""
    if isinstance(value, list) and isinstance(saved, list):
        value[:] = saved
    elif any(isinstance(value, kind) and isinstance(saved, kind) for kind in (dict, set)):
        value.clear()
        value.update(saved)
    elif isinstance(value, argparse.Namespace) and isinstance(saved, argparse.Namespace):
        refill(vars(value), vars(saved))
    elif hasattr(value, "_make") and getattr(saved, "_fields", None) == value._fields:
        return value._make(saved)
    else:
        return saved
    return value


def hollow(node: Node) -> Node:
    """Return the node of the same container with `None` for every part."""
    if isinstance(node, Items):
        return Items(node.type, [None] * len(node.items), node.fields)
    if isinstance(node, Pairs):
        return Pairs(
            node.type,
            [(key, None) for key, part in node.items if part is not ABSENT],
            node.metadata,
        )
    return node
