"""Python objects to `Contents`."""

import itertools
from typing import Any

from mmstore.errors import Error
from mmstore.memory.contents import Contents, Item
from mmstore.memory.exchange import is_array, item_of
from mmstore.memory.structure import Encoder, Node, Path, Ref, is_mapping, label
from mmstore.networks.states import Open, State, state_of


def flatten(value: Any) -> Contents:
    """Return the contents of `value`, which share its memory. Errors name the place at fault."""
    flattener = _Flattener()
    return Contents(flattener.items, _without_plain_names(flattener.encode(value)))


def named(error: Error, path: Path) -> Error:
    """Return `error` with the name of the value that caused it."""
    return type(error)(f"{label(path)!r}: {error}")


class _Flattener(Encoder):
    def __init__(self) -> None:
        super().__init__()
        self.items: dict[str, Item] = {}
        self._owners: list[tuple[State, int]] = []

    def other(self, value: Any, path: Path) -> Node:
        if is_array(value):
            return self._add(value, path)
        if isinstance(value, Open):
            return self.encode(value.value, path)
        if state := state_of(value):
            self._owners.append((state, len(path)))
            node = self.encode(state.tree, path)
            self._owners.pop()
            return node
        return super().other(value, path)

    def _add(self, value: Any, path: Path) -> Ref:
        try:
            item = item_of(value)
        except Error as error:
            raise named(error, path) from None
        for state, depth in self._owners:
            roles = state.roles
            role = roles if isinstance(roles, str | None) else roles.get(path[depth])
            # A state dict has plain tensors, even where the object has Parameters.
            kind = "torch" if item.kind in ("parameter", "frozen") else item.kind
            item = item._replace(kind=kind, role=role or item.role)
        name = stem = label(path)
        for count in itertools.count(2):
            if name not in self.items:
                break
            name = f"{stem}~{count}"
        self.items[name] = item
        return Ref(name)


def _without_plain_names(node: Node) -> Node:
    """Drop the last keys that only repeat their tensor's name, which is where such names load."""
    if is_mapping(node):
        while (
            node.items
            and isinstance(key := node.items[-1][0], str)
            and node.items[-1][1] == Ref(key)
        ):
            node.items.pop()
    return node
