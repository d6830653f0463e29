"""Zeroing the bytes that lie between the elements of some tensors, and belong to none of them."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from mmstore.layout.desc import Desc, Digit, digits
from mmstore.layout.dtypes import Array

_PIECE = 4 << 20


class Lattice(NamedTuple):
    """The bytes at `start` plus any sum of multiples of the strides. The first stride is 1."""

    start: int
    axes: list[Digit]

    @property
    def stop(self) -> int:
        """The offset just past the last byte."""
        return self.start + 1 + sum([(size - 1) * stride for size, stride in self.axes])


def lattices(desc: Desc, offset: int) -> Iterator[Lattice]:
    """Yield the bytes of the elements of a tensor whose lowest byte is at `offset`.

    >>> list(lattices(Desc((5, 2), "int16", (10, 1)), 6))
    [Lattice(start=6, axes=[Digit(size=4, stride=1), Digit(size=5, stride=20)])]
    """
    width = desc.dtype.itemsize
    for parts in itertools.product(*map(_unpadded, desc.shape, digits(desc))):
        axes = [Digit(width, 1)]
        for stride, size in sorted((abs(s) * width, n) for _, part in parts for n, s in part):
            last = axes[-1]
            # Joining these also keeps a sliding window from costing a step for each element.
            if not stride % last.stride and stride <= last.size * last.stride:
                axes[-1] = Digit(last.size + (size - 1) * stride // last.stride, last.stride)
            elif size > 1:
                axes.append(Digit(size, stride))
        yield Lattice(offset + sum([start for start, _ in parts]) * width, axes)


def may_leave_gaps(kept: Iterable[Lattice], nbytes: int) -> bool:
    """Return whether the contiguous ones among `kept` fail to cover `nbytes`."""
    reach = 0
    for start, stop in sorted((one.start, one.stop) for one in kept if len(one.axes) == 1):
        if start > reach:
            break
        reach = max(reach, stop)
    return reach < nbytes


def zero_gaps(slabs: Iterable[Array], kept: Sequence[Lattice]) -> Iterator[Array]:
    """Yield a copy of a stream of bytes, with zeros for all but those that are `kept`."""
    starts, stops = np.array([(one.start, one.stop) for one in kept]).T
    at = 0
    for slab in slabs:
        for first in range(0, slab.size, _PIECE):
            piece = slab[first : first + _PIECE]
            out = np.zeros_like(piece)
            for index in np.flatnonzero((starts < at + piece.size) & (stops > at)).tolist():
                _copy(piece, out, Lattice(kept[index].start - at, kept[index].axes))
            at += piece.size
            yield out


def _unpadded(length: int, axis: list[Digit]) -> Iterator[tuple[int, list[Digit]]]:
    """Yield the start and the digits of each box that the first `length` indices make up."""
    weights = list(itertools.accumulate([size for size, _ in axis], int.__mul__, initial=1))
    start = 0
    for place in reversed(range(len(axis))) if length else ():
        count, length = divmod(length, weights[place])
        if count:
            yield start, [*axis[:place], Digit(count, axis[place].stride)]
            start += count * axis[place].stride


def _copy(source: Array, out: Array, lattice: Lattice) -> None:
    """Copy the part of `lattice` that lies inside the two arrays."""
    (start, axes), stop = lattice, lattice.stop
    if start >= 0 and stop <= out.size:
        shape, strides = ([axis[k] for axis in reversed(axes[1:])] for k in (0, 1))
        old, new = (np.ndarray(shape, f"V{axes[0].size}", a, start, strides) for a in (source, out))
        new[...] = old
    elif start < out.size and stop > 0:
        longest = max(range(len(axes)), key=lambda k: (axes[k].size - 1) * axes[k].stride)
        size, stride = axes[longest]
        for skip, count in ((0, size // 2), (size // 2, size - size // 2)):
            half = [*axes[:longest], Digit(count, stride), *axes[longest + 1 :]]
            _copy(source, out, Lattice(start + skip * stride, half))
