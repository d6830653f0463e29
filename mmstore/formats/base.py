"""What the readers and writers of foreign formats share."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, TypeAlias, cast

import numpy as np

from mmstore.buffers.base import Buffer, View
from mmstore.buffers.lazy import LazyBuffer, RefusedBuffer
from mmstore.buffers.mapped import FileBuffer
from mmstore.contents.aliasing import stored_dtype
from mmstore.contents.scalars import Scalar
from mmstore.contents.table import Contents, Item
from mmstore.contents.tree import Node, SequenceNode, TensorRef, decode, label
from mmstore.errors import Error, UnsupportedError
from mmstore.files.local import LocalFile, Readable
from mmstore.layout.desc import MAX_RANK, Desc, Shape
from mmstore.layout.dtypes import Array

# Gives the buffer for (start, nbytes) of the file, without reading it.
Locate: TypeAlias = Callable[[int, int], Buffer]
# Says whether the checksum holds, if there is one. It reads the file, and so no private change.
Test: TypeAlias = Callable[[], bool | None]
LEAVE_OUT = "To read the other tensors, leave it out with `select` or `exclude`"
PIECE = 512 << 10  # small enough to be summed from the L2 cache


def lone_tensor(name: str, desc: Desc, start: int, locate: Locate) -> tuple[Contents, int]:
    """Return the contents of a file that holds one tensor at `start`, and where it ends."""
    item = Item(View(desc, locate(start, desc.nbytes)))
    return Contents({label(()): item}, TensorRef(label(())), name=name), start + desc.nbytes


def row_major(item: Item) -> Desc:
    """Return how a format with no layouts holds `item`."""
    desc, dtype = item.view.desc, stored_dtype(item)
    return desc if desc.layout is None and desc.dtype == dtype else Desc(desc.shape, dtype)


class LazyItems(Mapping[str, Item]):
    """Tensors that are each made when first asked for, so that opening a file of many is quick."""

    def __init__(self, names: Collection[str], make: Callable[[str], Item]) -> None:
        self._names, self._make = names, make
        self._made: dict[str, Item] = {}

    def __getitem__(self, name: str) -> Item:
        if name not in self._names:
            raise KeyError(name)
        # If two threads make one, both must get the same, or a tie would come apart.
        return self._made.get(name) or self._made.setdefault(name, self._make(name))

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


def lazy_items(names: Collection[str], make: Callable[[str], Item]) -> dict[str, Item]:
    """Return `LazyItems` for a `Contents`, which become a dict before anyone else is given it."""
    return cast("dict[str, Item]", LazyItems(names, make))


class CheckedFileBuffer(FileBuffer):
    """Part of a file, and its `test`."""

    __slots__ = ("_test",)

    def __init__(self, local: LocalFile, start: int, nbytes: int, test: Test) -> None:
        super().__init__(local, start, nbytes)
        self._test = test

    def check(self) -> bool | None:
        return self._test()


class CheckedLazyBuffer(LazyBuffer):
    """Decoded bytes, and the `test` of those that they are made from."""

    def __init__(
        self, name: str, nbytes: int, mode: str, read: Callable[[Array, int], object], test: Test
    ) -> None:
        super().__init__(name, nbytes, mode, read)
        self._test = test

    def check(self) -> bool | None:
        return self._test()


def refused(file: str, desc: Desc, cause: str, error: type[Error] = UnsupportedError) -> Item:
    """Return what stands for an array that cannot be read, and raises `cause` when it is used.

    So it is listed, the rest of the file can be read, and no copy passes over it in silence.
    """
    desc = desc if desc.nbytes else Desc(1, "uint8")  # or a copy would have nothing to ask for
    return Item(View(desc, RefusedBuffer(file, desc.nbytes, cause, error)))


def read_pieces(source: Readable, start: int, nbytes: int) -> Iterator[Array]:
    """Yield some bytes of `source` to be summed. Each piece is overwritten by the next."""
    scratch = np.empty(min(PIECE, nbytes), np.uint8)
    for at in range(0, nbytes, PIECE):
        source.read_into(piece := scratch[: nbytes - at], start + at)
        yield piece


def boxes_between(shape: Shape, start: int, stop: int) -> Iterator[tuple[Shape, Shape]]:
    """Yield the corner and shape of each box that a range of row-major positions is made of.

    >>> list(boxes_between((4, 3), 2, 10))
    [((0, 2), (1, 1)), ((1, 0), (2, 3)), ((3, 0), (1, 1))]
    """
    if not shape and start < stop:
        yield (), ()
    steps = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    while shape and start < stop:
        corner = tuple([start // step % size for step, size in zip(steps, shape, strict=True)])
        axis = next(a for a, step in enumerate(steps) if not start % step and start + step <= stop)
        count = min((stop - start) // steps[axis], shape[axis] - corner[axis])
        yield corner, (*[1] * axis, count, *shape[axis + 1 :])
        start += count * steps[axis]


def strings_of(
    node: Node, kinds: tuple[str, ...] = ("bytes", "str"), depth: int = MAX_RANK
) -> tuple[Shape, list[Any]] | None:
    """Return the shape and the elements of a string of one of `kinds`, or even lists of them."""
    if (node.type if isinstance(node, Scalar) else type(node).__name__) in kinds:
        return (), [decode(node)]
    # A list with `fields` is a config's, and must stay in the metadata to come back as one.
    if not depth or not isinstance(node, SequenceNode) or node.type != "list" or node.fields:
        return None
    shapes, strings = set(), []
    for item in node.items:
        if (row := strings_of(item, kinds, depth - 1)) is None:
            return None
        shapes.add(row[0])
        strings += row[1]
    return ((len(node.items), *next(iter(shapes), ())), strings) if len(shapes) < 2 else None
