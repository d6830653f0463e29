"""`Contents`: a table of tensors and the tree around them, from any source and for any target."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import msgspec

from mmstore.buffers.base import Buffer, View
from mmstore.contents.tree import MappingNode, Node, TensorRef, is_mapping, references
from mmstore.errors import FormatError
from mmstore.files.local import Readable
from mmstore.layout.desc import Desc
from mmstore.layout.dtypes import Array, DType

FLAT = MappingNode("dict", [])
NO_ATTRS: Mapping[str, Node] = {}
UNNAMED = "the source"  # what messages call objects in memory


class Item(NamedTuple):
    """One row of a `Table`. `kind` is what to load it as, and `None` means a NumPy array.

    `cast` is the dtype that a copy of it is to have, if not its own.
    """

    view: View
    kind: str | None = None
    role: str | None = None
    attrs: Mapping[str, Node] = NO_ATTRS
    cast: DType | None = None


@dataclass(slots=True, eq=False)
class Buffers:
    """The buffers under a table, by number.

    Most are *located*: `sizes[k]` plain bytes at `starts[k]`, which is an offset in `file`, or with
    no file an address on the host. That is all that a copy needs, so their `Buffer` is made only
    when someone asks. In a file they have `sums`, a checksum for each `block` of bytes, joined.
    Any other buffer has a start of 0, and must be asked where its bytes are. A copy goes by `sizes`
    for those too, since an `append` on another thread can make the buffer itself longer.
    """

    starts: list[int] = field(default_factory=list)
    sizes: list[int] = field(default_factory=list)
    make: Callable[[int], Buffer] | None = None
    file: Readable | None = None
    sums: Sequence[str] = ()
    block: int = 0
    _made: dict[int, Buffer] = field(default_factory=dict)
    _numbers: dict[Buffer, int] = field(default_factory=dict)

    def __getitem__(self, number: int) -> Buffer:
        if number not in self._made:
            assert self.make
            self._made.setdefault(number, self.make(number))
        return self._made[number]

    def add(self, buffer: Buffer) -> int:
        """Return the number of a buffer that is not located, which it gets if it has none."""
        if buffer not in self._numbers:
            self._made[len(self.starts)], self._numbers[buffer] = buffer, len(self.starts)
            self.starts.append(0)
            self.sizes.append(buffer.nbytes)
        return self._numbers[buffer]

    def copy(self) -> "Buffers":
        """Return the same buffers, to which more can be added with no effect on these."""
        starts, sizes = list(self.starts), list(self.sizes)
        made, numbers = dict(self._made), dict(self._numbers)
        return replace(self, starts=starts, sizes=sizes, _made=made, _numbers=numbers)


@dataclass(slots=True, eq=False)
class Table(Mapping[str, Item]):
    """Tensors as columns. Row `r` is `descs[r]`, `offsets[r]` bytes into buffer `numbers[r]`.

    Tied tensors have the same buffer, or buffers that overlap. Code that handles every tensor
    reads the columns. Other code looks up a name, and gets an `Item` that is made on demand.
    """

    buffers: Buffers
    names: list[str]
    descs: list[Desc]
    numbers: list[int]
    offsets: list[int]
    kinds: list[str | None]
    roles: list[str | None]
    attrs: list[Mapping[str, Node]]
    casts: list[DType | None]
    rows: dict[str, int] = field(init=False)

    def __post_init__(self) -> None:
        self.rows = dict(zip(self.names, itertools.count()))

    @staticmethod
    def of(items: Mapping[str, Item]) -> "Table":
        """Return `items` as a table."""
        if isinstance(items, Table):
            return items
        table = Table(Buffers(), [], [], [], [], [], [], [], [])
        for name, item in items.items():
            table.append(name, item)
        return table

    def append(self, name: str, item: Item) -> None:
        """Add a row under a new name."""
        (desc, buffer, offset), *labels = item
        self.rows[name] = len(self.names)
        values = name, desc, self.buffers.add(buffer), offset, *labels
        for column, value in zip(self._columns(), values, strict=True):
            column.append(value)

    def take(self, rows: Sequence[int]) -> "Table":
        """Return a table of some rows, whose buffers keep their numbers."""
        return Table(self.buffers, *[[column[row] for row in rows] for column in self._columns()])

    def desc(self, name: str) -> Desc:
        """Return the description of a tensor."""
        return self.descs[self.rows[name]]

    def view(self, row: int) -> View:
        """Return the bytes of a row."""
        return View(self.descs[row], self.buffers[self.numbers[row]], self.offsets[row])

    def unlocated(self) -> dict[int, Buffer]:
        """Return, by number, those of its buffers that must be asked where their bytes are."""
        starts = self.buffers.starts
        return {number: self.buffers[number] for number in self.numbers if not starts[number]}

    def __getitem__(self, name: str) -> Item:
        r = self.rows[name]
        return Item(self.view(r), self.kinds[r], self.roles[r], self.attrs[r], self.casts[r])

    def __contains__(self, name: object) -> bool:
        return name in self.rows

    def __iter__(self) -> Iterator[str]:
        return iter(self.names)

    def __len__(self) -> int:
        return len(self.names)

    def _columns(self) -> list[list[Any]]:
        labels: list[list[Any]] = [self.kinds, self.roles, self.attrs, self.casts]
        return [self.names, self.descs, self.numbers, self.offsets, *labels]


@dataclass(slots=True)
class Contents:
    """Named tensors, the structure that they sit in, and attributes.

    Tensors that `structure` does not mention sit at the top under their names, so a flat dict is
    an empty mapping. `name` is what messages call the source.

    A channel's bytes have not arrived yet. Its `receive` must be called once, with an array for
    each buffer that is wanted.
    """

    items: Mapping[str, Item]
    structure: Node = field(default_factory=lambda: FLAT)
    attrs: Mapping[str, Node] = field(default_factory=dict)
    name: str = UNNAMED
    receive: Callable[[Mapping[Buffer, Array]], None] | None = None

    @property
    def table(self) -> Table:
        """`items` as a table. A format's reader may give any mapping, which is then replaced."""
        self.items = table = Table.of(self.items)
        return table

    def whole_structure(self) -> Node:
        """Return the structure with every tensor in it, or raise if the two disagree."""
        placed = set(references(self.structure))
        if unknown := placed.difference(self.items):
            raise FormatError(f"the structure refers to {min(unknown)!r}, which is not a tensor")
        extra: list[tuple[Node, Node]] = [(n, TensorRef(n)) for n in self.items if n not in placed]
        if not extra:
            return self.structure
        if not is_mapping(top := self.structure):
            raise FormatError(f"tensor {extra[0][0]!r} has no place in the structure")
        return msgspec.structs.replace(top, items=top.items + extra)
