"""Cutting an array into a regular grid of boxes."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeAlias

from mmstore.layout.desc import Desc, Shape

Box: TypeAlias = tuple[slice, ...]


def cell_shape(
    desc: Desc, nbytes: int, unit: Shape | None = None, order: Sequence[int] | None = None
) -> Shape:
    """Return the shape of a cell of at most `nbytes`: a multiple of `unit`, and at least one.

    It fills the axes from the last of `order` to the first, so by default it is one run of a
    row-major array. Cells are of even size, since Zarr pads the last to the size of the others.

    >>> cell_shape(Desc((7, 10, 100), "int8"), 900), cell_shape(Desc((7, 9), "int8"), 40, (2, 9))
    ((1, 5, 100), (4, 9))
    """
    cell = list(unit or [1] * len(desc.shape))
    room = max(1, nbytes // desc.dtype.itemsize // math.prod(cell))
    for axis in reversed(order or range(len(cell))):
        units = max(1, -(-desc.shape[axis] // cell[axis]))
        cuts = -(-units // room)
        cell[axis] *= -(-units // cuts)
        room = max(1, room // units)
    return tuple(cell)


def counts(shape: Shape, cell: Shape) -> Shape:
    """Return the number of cells along each axis."""
    return tuple([-(-size // step) for size, step in zip(shape, cell, strict=True)])


def indices(shape: Shape, cell: Shape) -> Iterator[Shape]:
    """Yield the index of every cell, in row-major order."""
    return itertools.product(*map(range, counts(shape, cell))) if all(shape) else iter(())


def box_at(index: Iterable[int], shape: Shape, cell: Shape) -> Box:
    """Return the part of an array that is in one cell.

    >>> box_at((1,), (5,), (3,))
    (slice(3, 5, None),)
    """
    axes = zip(index, shape, cell, strict=True)
    return tuple([slice(at * step, min(size, (at + 1) * step)) for at, size, step in axes])


def extent(box: Box) -> Shape:
    """Return the shape of a box."""
    return tuple([side.stop - side.start for side in box])
