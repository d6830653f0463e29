"""Reading a tensor of any size and layout in boxes, with reads and not through its mapping."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from mmstore.buffers.base import Buffer, View, shaped
from mmstore.buffers.lazy import LazyBuffer
from mmstore.buffers.slicing import Box, compact_boxes, halves, subview
from mmstore.layout.desc import Desc, assemble, digits
from mmstore.layout.dtypes import Array, native_order
from mmstore.layout.geometry import axis_offsets, origin

BOX_BYTES = 16 << 20
_GAP = 4096  # bytes that are cheaper to read than to skip
_NEAR = 256 << 10  # single values within such a stretch share a read


def elements(view: View, indices: Sequence[Sequence[int]]) -> Array:
    """Return the values at a few indices. They are read in the file's order, neighbours together,
    since a compressed file may have to start again for each read.
    """
    desc, width = view.desc, view.desc.dtype.itemsize
    offsets = np.full(len(indices), origin(desc), np.int64)
    for axis, column in enumerate(zip(*indices, strict=True)):
        offsets += axis_offsets(desc, axis, np.array(column, np.int64))
    out, read = np.empty(offsets.size, desc.dtype), _reader(view.buffer)
    stretches = offsets // (_NEAR // width)
    for stretch in sorted(set(stretches.tolist())):
        near = offsets[stretches == stretch]
        first = int(near.min())
        values = np.empty(int(near.max()) + 1 - first, desc.dtype)
        read(values.view(np.uint8), view.offset + first * width)
        out[stretches == stretch] = values[near - first]
    return out


def logical_size(desc: Desc) -> int:
    """Return the bytes in all `boxes`: those of the elements, without gaps or padding."""
    return math.prod(desc.shape) * desc.dtype.itemsize


def boxes(*descs: Desc) -> Iterator[Box]:
    """Return boxes of a size to `gather`, which cover the shape that `descs` share."""
    return compact_boxes(descs, BOX_BYTES)


def gather(view: View, box: Box) -> Array:
    """Return the values in a box of whole blocks, in this machine's byte order and any strides."""
    part = subview(view, list(box))
    assert part is not None
    desc, width = part.desc, view.desc.dtype.itemsize
    runs = _runs(desc)
    count, nbytes = runs.number, runs.length * width
    if count * nbytes > 2 * BOX_BYTES and (both := halves(box, [view.desc])):
        axis = next(axis for axis, cut in enumerate(both[0]) if cut != box[axis])
        return np.concatenate([gather(view, half) for half in both], axis)
    if count > 1 and isinstance(view.buffer, LazyBuffer):
        view.buffer.data  # noqa: B018  # decoded once and kept, or each run would decode afresh
    data, read = np.empty((count, nbytes), np.uint8), _reader(view.buffer)
    for run, start in zip(data, runs.starts(), strict=True):
        read(run, part.offset + start * width)
    joined = assemble(desc.shape, desc.dtype, runs.strides, desc.blocks)
    return _unblocked(joined, data.reshape(-1)).astype(native_order(desc.dtype), copy=False)


def gather_cost(desc: Desc) -> int:
    """Return the length of one read that would take as long as it takes to `gather` `desc`."""
    runs = _runs(desc)
    return runs.number * (runs.length * desc.dtype.itemsize + _GAP)


def _reader(buffer: Buffer) -> Callable[[Array, int], None]:
    """Return what fills flat bytes from an offset on, leaving no page of a file mapped."""
    if (stored := buffer.stored()) and not stored.shadowed:
        return lambda out, offset: stored.source.read_into(out, stored.start + offset)
    data = buffer.data
    return lambda out, offset: np.copyto(out, data[offset : offset + out.size])


class _Runs(NamedTuple):
    """Reads of `length` elements each, as nested loops of a count and a step, innermost first."""

    loops: list[tuple[int, int]]
    length: int
    strides: tuple[int, ...]  # of the values once the runs are joined

    @property
    def number(self) -> int:
        return math.prod(count for count, _ in self.loops)

    def starts(self) -> list[int]:
        starts = np.zeros(1, np.int64)
        for count, step in self.loops:
            starts = np.add.outer(np.arange(count) * step, starts).reshape(-1)
        return list(starts.tolist())


def _runs(desc: Desc) -> _Runs:
    outer = [places[-1] for places in digits(desc)]
    loops: list[tuple[int, int]] = []
    strides, length = list(desc.strides), math.prod(size for _, size in desc.blocks)
    for axis in sorted(range(len(outer)), key=lambda axis: abs(outer[axis].stride)):
        count, step = outer[axis].size, abs(outer[axis].stride)
        if not loops and (step - length) * desc.dtype.itemsize <= _GAP:
            length += (count - 1) * step
        elif count > 1:
            joined = length * math.prod(count for count, _ in loops)
            strides[axis] = joined if strides[axis] > 0 else -joined
            loops.append((count, step))
    return _Runs(loops, length, tuple(strides))


def _unblocked(desc: Desc, data: Array) -> Array:
    if not desc.blocks:
        return shaped(desc, data)
    places = [digit for axis in digits(desc) for digit in reversed(axis) if digit.size > 1]
    steps = [digit.stride * desc.dtype.itemsize for digit in places]
    split: Array = np.ndarray([digit.size for digit in places], desc.dtype, data, 0, steps)
    return split.reshape(desc.padded_shape)[tuple(map(slice, desc.shape))]
