"""Python values to the nodes of a tagged tree."""

import argparse
import collections
import sys
from collections.abc import Mapping
from typing import Any

import msgspec

from mmstore.contents.configs import (
    Config,
    config_data,
    is_config,
    plain_config,
)
from mmstore.contents.partials import (
    PARTIAL,
    is_partial,
)
from mmstore.contents.scalars import Scalar, is_text, partial_parts, scalar_node
from mmstore.contents.tree import (
    BARE,
    FACTORIES,
    MAPPINGS,
    MAX_DEPTH,
    MappingNode,
    Node,
    Path,
    SequenceNode,
    children,
    label,
    named,
)
from mmstore.errors import UnsupportedError, an


def check_name(name: object, what: str) -> str:
    """Return `name` if a file can hold it as text."""
    if not isinstance(name, str) or not is_text(name):
        raise UnsupportedError(f"{what} must be a string of valid Unicode, got {name!r}")
    return str(name)


class Encoder:
    """Turns Python values into nodes. A subclass adds tensors by overriding `other`."""

    def __init__(self) -> None:
        self._open: set[int] = set()  # a number for each level above the value in hand

    def encode(self, value: Any, path: Path = ()) -> Node:
        """Return the node for `value`, or raise `UnsupportedError` that names its `path`."""
        try:
            if type(value) not in BARE and (node := scalar_node(value)) is not NotImplemented:
                return node  # type: ignore[no-any-return]
        except UnsupportedError as error:
            raise UnsupportedError(f"{label(path)!r}: {error}") from None
        if id(value) in self._open:
            raise UnsupportedError(
                f"{label(path)!r} contains itself, and a cycle cannot be saved. "
                "mmstore.register(cls, skip=[...]) leaves out an object's reference to its parent"
            )
        if len(self._open) >= MAX_DEPTH:
            raise UnsupportedError(
                f"{label(path[:8])!r} is nested past the limit of {MAX_DEPTH} levels"
            )
        self._open.add(id(value))
        try:
            return self.other(value, path)
        finally:
            self._open.remove(id(value))

    def other(self, value: Any, path: Path) -> Node:
        """Return the node for anything but a scalar."""
        if type(value) is dict:
            return MappingNode("dict", self._pairs(value, path))
        if type(value) in BARE:
            items = [self.encode(item, (*path, key)) for key, item in enumerate(value)]
            return SequenceNode(type(value).__name__, items)
        if type(value) is Scalar:
            return value
        if type(value) is Config:
            mark, node = msgspec.json.encode(value.mark).decode(), self.other(value.parts, path)
            place = {"metadata": mark} if type(node) is MappingNode else {"fields": (mark,)}
            return msgspec.structs.replace(node, **place)  # type: ignore[type-var]
        if is_config(value) or is_partial(value):
            try:
                data = config_data(value) if is_config(value) else partial_parts(value)
            except UnsupportedError as error:
                raise named(error, path) from None
            if type(data) is dict:
                return MappingNode(PARTIAL, self._pairs(data, path))
            return self.other(data, path) if type(data) is Config else self.encode(data, path)
        if isinstance(value, argparse.Namespace):
            return MappingNode("namespace", self._pairs(vars(value), path))
        if isinstance(value, collections.defaultdict):
            name = next((n for n, made in FACTORIES.items() if made is value.default_factory), None)
            return MappingNode("default_dict" if name else "dict", self._pairs(value, path), name)
        if isinstance(value, Mapping):
            kind = next((k for k, t in MAPPINGS.items() if isinstance(value, t)), "dict")
            metadata = getattr(value, "_metadata", None) if kind == "ordered_dict" else None
            return MappingNode(kind, self._pairs(value, path), self._plain(metadata, path))
        if isinstance(value, set | frozenset):
            # Sorted, since the order of a set differs from one process to the next.
            members = sorted((self._plain(item, path) for item in value), key=msgspec.json.encode)
            return SequenceNode("set" if isinstance(value, set) else "frozenset", members)
        if isinstance(value, list | tuple):
            fields = getattr(value, "_fields", None)
            items = [self.encode(item, (*path, key)) for key, item in children(value)]
            if fields is not None:
                return SequenceNode("namedtuple", items, (type(value).__name__, *fields))
            if type(value) is getattr(sys.modules.get("torch"), "Size", None):
                return SequenceNode("torch.Size", items)
            return SequenceNode("list" if isinstance(value, list) else "tuple", items)
        raise UnsupportedError(
            f"{label(path)!r} is {an(type(value).__qualname__)}, which cannot be saved here. "
            f"{self.remedy()}"
        )

    def remedy(self) -> str:
        """Return what to do with the value in hand, if it cannot be saved."""
        return "Convert it to a list, a dict, or a plain value"

    def _pairs(self, mapping: Mapping[Any, Any], path: Path) -> list[tuple[Node, Node]]:
        return [
            (self._plain(key, path), self.encode(item, (*path, key)))
            for key, item in mapping.items()
        ]

    def _plain(self, value: Any, path: Path) -> Node:
        """Encode a key or the like, which cannot hold a tensor."""
        if value is None or (type(value) is str and value.isascii()):
            return value
        plain = self._plain_encoder()
        plain._open = self._open
        return plain.encode(value, path)

    def _plain_encoder(self) -> "Encoder":
        return Encoder()


def encode_attrs(attrs: Mapping[str, Any] | None) -> dict[str, Node]:
    """Return the nodes for named values that hold no tensors."""
    if not isinstance(attrs, Mapping | None):
        raise UnsupportedError(f"attrs must be a mapping, got {an(type(attrs).__name__)}")
    attrs = plain_config(attrs) if is_config(attrs) else attrs
    return {
        check_name(key, "an attribute's name"): Encoder().encode(value, ("attrs", key))
        for key, value in (attrs or {}).items()
    }
