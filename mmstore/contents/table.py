"""`Contents`: what every source yields and every target takes."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import msgspec

from mmstore.buffers.base import Buffer, View
from mmstore.contents.tree import MappingNode, Node, TensorRef, is_mapping, references
from mmstore.errors import FormatError
from mmstore.layout.dtypes import Array, DType

FLAT = MappingNode("dict", [])
_NO_ATTRS: Mapping[str, Node] = {}


class Item(NamedTuple):
    """One tensor. `kind` is what to load it as, and `None` means a NumPy array.

    `cast` is the dtype that a copy of it is to have, if not its own.
    """

    view: View
    kind: str | None = None
    role: str | None = None
    attrs: Mapping[str, Node] = _NO_ATTRS
    cast: DType | None = None


@dataclass(slots=True)
class Contents:
    """Named tensors, the structure that they sit in, and attributes.

    Tensors that `structure` does not mention sit at the top under their names, so a flat dict is
    an empty mapping. `name` is what messages call the source.

    A channel's bytes have not arrived yet. Its `receive` must be called once, with a buffer for
    each memory that is wanted.
    """

    items: dict[str, Item]
    structure: Node = field(default_factory=lambda: FLAT)
    attrs: Mapping[str, Node] = field(default_factory=dict)
    name: str = "the source"
    receive: Callable[[Mapping[Buffer, Array]], None] | None = None

    def whole_structure(self) -> Node:
        """Return the structure with every tensor in it, or raise if the two disagree."""
        placed = set(references(self.structure))
        if unknown := placed - self.items.keys():
            raise FormatError(f"the structure refers to {min(unknown)!r}, which is not a tensor")
        extra: list[tuple[Node, Node]] = [(n, TensorRef(n)) for n in self.items if n not in placed]
        if not extra:
            return self.structure
        if not is_mapping(top := self.structure):
            raise FormatError(f"tensor {extra[0][0]!r} has no place in the structure")
        return msgspec.structs.replace(top, items=top.items + extra)
