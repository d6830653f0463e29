"""Parts of a view: by an index, or as tiles of a bounded size."""

import functools
import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np

from mmstore.buffers.base import View
from mmstore.layout.desc import Desc, Shape, axis_order, digits
from mmstore.layout.dtypes import Array, DType
from mmstore.layout.geometry import axis_offsets, origin, packed, strided
from mmstore.layout.ranges import Range
from mmstore.layout.tags import block_size

# A basic index, spelled out: an int or a range for each axis, and None for each new axis.
Basic: TypeAlias = list[int | range | None]
Box: TypeAlias = tuple[range, ...]
INTEGERS = frozenset([int, *(np.dtype(code).type for code in np.typecodes["AllInteger"])])
SLAB = 32 << 20  # bytes converted at a time, where no smaller buffer sets the limit


def as_basic(key: tuple[Any, ...], shape: Shape) -> Basic | None:
    """Spell out a basic index, or return `None` for an advanced one.

    >>> as_basic((-1, ..., None), (2, 3))
    [1, range(0, 3), None]
    """
    items = [item if _is_marker(item) else _as_integer(item) for item in key]
    if any(item is NotImplemented for item in items):
        return None
    taken = sum(item is not None and item is not ... for item in items)
    if taken > len(shape):
        raise IndexError(f"too many indices: the tensor has {len(shape)} axes, got {taken}")
    if items.count(...) > 1:
        raise IndexError("an index can only have a single ellipsis")
    at = items.index(...) if ... in items else len(items)
    items[at : at + 1] = [slice(None)] * (len(shape) - taken)
    basic: Basic = []
    sizes = enumerate(shape)
    for item in items:
        if item is not None:
            axis, size = next(sizes)
            if isinstance(item, int) and not -size <= item < size:
                raise IndexError(f"index {item} is out of bounds for axis {axis} of size {size}")
            item = range(size)[item]
        basic.append(item)
    return basic


def basic_key(basic: Basic) -> tuple[Any, ...]:
    """Return `basic` as NumPy takes it, with an ellipsis so that it never selects a scalar.

    >>> basic_key([1, range(2, -1, -1)])
    (1, slice(2, None, -1), Ellipsis)
    """
    return (*[_slice(item) if isinstance(item, range) else item for item in basic], ...)


def subview(view: View, basic: Basic) -> View | None:
    """Return the view that `basic` selects, or `None` if it cuts through a block."""
    desc = view.desc
    blocked = {axis for axis, _ in desc.blocks}
    shape: list[int] = []
    strides: list[int] = []
    moved: dict[int, int] = {}
    start, axes = origin(desc), iter(range(len(desc.shape)))
    for item in basic:
        if item is None:
            shape.append(1)
            strides.append(1)
            continue
        axis = next(axes)
        if isinstance(item, int):
            if axis in blocked:
                return None
            start += item * desc.strides[axis]
            continue
        step, block = item.step if len(item) > 1 else 1, block_size(desc.blocks, axis)
        ragged = item.start % block or (
            len(item) % block and item.start + len(item) != desc.shape[axis]
        )
        if (blocked and step < 0) or (axis in blocked and (step != 1 or ragged)):
            return None
        start += item.start // block * desc.strides[axis]
        moved[axis] = len(shape)
        shape.append(len(item))
        strides.append(step * desc.strides[axis])
    blocks = tuple((moved[axis], size) for axis, size in desc.blocks)
    part = strided(tuple(shape), desc.dtype, tuple(strides), blocks)
    start = start - origin(part) if part.nbytes else 0
    return View(part, view.buffer, view.offset + start * desc.dtype.itemsize)


def row_view(view: View, index: int) -> View:
    """Return what an index selects from an unblocked view. It must be in bounds, from 0 on."""
    row, shift, step = row_layout(view.desc)
    return View(row, view.buffer, view.offset + shift + index * step)


def row_layout(desc: Desc) -> tuple[Desc, int, int]:
    """Return a row of an unblocked `desc`, the offset of the first, and the bytes to the next."""
    row, shift, (step,) = _inner(desc.shape, desc.dtype, desc.strides, 1)
    return row, shift, step


def touched_span(view: View, key: Any) -> Range:
    """Return one byte range that covers what `key` selects from an unblocked view."""
    desc, items = view.desc, key if type(key) is tuple else (key,)
    shape, leading = desc.shape, []
    for item, size in zip(items, shape):  # noqa: B905  `strict` would take as long as the loop
        if type(item) not in INTEGERS or not size:
            break
        leading.append(int(item) % size)
    if not leading and shape and items and type(items[0]) is slice:
        if rows := range(shape[0])[items[0]]:
            row, shift, step = row_layout(desc)
            one, other = sorted((rows[0] * step, rows[-1] * step))
            return view.offset + shift + one, view.offset + shift + other + row.nbytes
        return view.offset, view.offset
    part, start, steps = _inner(shape, desc.dtype, desc.strides, len(leading))
    start += view.offset + sum(map(operator.mul, leading, steps))
    return start, start + part.nbytes


@functools.lru_cache(4096)
def _inner(shape: Shape, dtype: DType, strides: Shape, count: int) -> tuple[Desc, int, Shape]:
    """Return what `count` integers select, its offset in bytes if all are 0, and what each adds."""
    part, width = strided(shape[count:], dtype, strides[count:]), dtype.itemsize
    if not part.nbytes:
        return part, 0, (0,) * count
    shift = origin(strided(shape, dtype, strides)) - origin(part)
    return part, shift * width, tuple([stride * width for stride in strides[:count]])


def element_offsets(desc: Desc, keys: Sequence[Any]) -> Array:
    """Return the offset of each element that indexing with `keys`, one after another, selects."""
    total: Any = origin(desc)
    for axis, size in enumerate(desc.shape):
        # An offset is a sum of one term per axis, and indexing distributes over the sum.
        term = axis_offsets(desc, axis).reshape((size,) + (1,) * (len(desc.shape) - axis - 1))
        term = np.broadcast_to(term, desc.shape)
        for key in keys:
            term = term[key]
        total = total + term
    return np.asarray(total)


def selected_shape(shape: Shape, keys: Sequence[Any]) -> Shape:
    """Return the shape that indexing with `keys`, one after another, gives."""
    array = np.broadcast_to(np.False_, shape)
    for key in keys:
        array = array[key]
    return array.shape


def touched_ranges(view: View, key: tuple[Any, ...]) -> list[Range]:
    """Return byte ranges that cover what an advanced index selects: its rows, if it picks some."""
    desc, rows = view.desc, np.asarray(key[0] if key and not _is_marker(key[0]) else 0.0)
    if rows.dtype == bool and rows.ndim == 1:
        rows = np.flatnonzero(rows)
    if rows.dtype.kind in "iu" and desc.nbytes and desc.shape and len(digits(desc)[0]) == 1:
        count, step = desc.shape[0], desc.strides[0] * desc.dtype.itemsize
        length = desc.nbytes - (count - 1) * step
        if 0 < length <= step:
            starts = view.offset + np.unique(rows.astype(np.int64) % count) * step
            return [(start, start + length) for start in starts.tolist()]
    return [(view.offset, view.stop)]


def _is_marker(item: object) -> bool:
    return item is None or item is ... or isinstance(item, slice)


def _as_integer(item: Any) -> Any:
    if type(item) is int:
        return item
    if isinstance(item, bool) or getattr(item, "shape", ()) != ():
        return NotImplemented
    if "bool" in str(getattr(item, "dtype", "")) or not hasattr(item, "__index__"):
        return NotImplemented
    return operator.index(item)


def _slice(indices: range) -> slice:
    if not indices:
        return slice(0, 0)
    return slice(indices.start, indices.stop if indices.stop >= 0 else None, indices.step)


def pieces(lead: View, other: View, limit: int, *, in_order: bool) -> Iterator[tuple[View, View]]:
    """Yield matching parts of two views of one shape, each at most `limit` bytes of `lead` packed.

    Cuts go through the slowest axes of `lead` first, and never through a block, so a part that is
    nothing but blocks may be larger. `in_order` forbids passing over an axis that cannot be cut:
    the parts of a dense `lead` then follow each other in its memory.
    """
    for part, counterpart, _ in located_pieces(lead, other, limit, in_order=in_order):
        yield part, counterpart


def located_pieces(
    lead: View, other: View, limit: int, *, in_order: bool
) -> Iterator[tuple[View, View, Box]]:
    """Yield each of the `pieces` with the indices that it has in the whole."""
    return _pieces(lead, other, tuple(map(range, lead.desc.shape)), limit, in_order)


def _pieces(
    lead: View, other: View, box: Box, limit: int, in_order: bool
) -> Iterator[tuple[View, View, Box]]:
    nbytes, places = packed(lead.desc).nbytes, digits(lead.desc)
    for axis in axis_order(lead.desc) if nbytes > limit else ():
        if places[axis][-1].size > 1:
            if parts := _cut(lead, other, axis, nbytes, limit):
                for part, counterpart, cut in parts:
                    within = (*box[:axis], box[axis][cut], *box[axis + 1 :])
                    yield from _pieces(part, counterpart, within, limit, in_order)
                return
            if in_order:
                break
    yield lead, other, box


def compact_boxes(descs: Sequence[Desc], limit: int) -> Iterator[Box]:
    """Yield boxes that are compact in each layout, and at most `limit` bytes if blocks allow."""
    whole = tuple(map(range, descs[0].shape))
    count = limit // max(desc.dtype.itemsize for desc in descs)
    pending = [whole] if all(whole) else []
    while pending:
        box = pending.pop()
        if math.prod(map(len, box)) > count and (both := halves(box, descs)):
            pending += reversed(both)
        else:
            yield box


def halves(box: Box, descs: Sequence[Desc]) -> tuple[Box, Box] | None:
    """Cut across the axis that leaves the longest runs in the worst layout, if any can be cut."""

    def reach(axis: int) -> float:
        steps = [abs(desc.strides[axis]) / block_size(desc.blocks, axis) for desc in descs]
        return min(steps) * len(box[axis])

    axes = [axis for axis, cut in enumerate(box) if len(cut) > _unit(descs, axis)]
    if not axes:
        return None
    axis = max(axes, key=reach)
    before, cut, after, unit = box[:axis], box[axis], box[axis + 1 :], _unit(descs, axis)
    middle = -(-len(cut) // unit) // 2 * unit
    return (*before, cut[:middle], *after), (*before, cut[middle:], *after)


def _cut(
    lead: View, other: View, axis: int, nbytes: int, limit: int
) -> list[tuple[View, View, slice]]:
    shape = lead.desc.shape
    unit = _unit((lead.desc, other.desc), axis)
    # Equal parts but for the last, so that they share a plan.
    step = unit * max(1, limit * lead.desc.padded_shape[axis] // (nbytes * unit))
    parts = []
    for start in range(0, shape[axis], step) if step < shape[axis] else ():
        basic: Basic = [range(n) for n in shape]
        basic[axis] = range(start, min(start + step, shape[axis]))
        part, counterpart = subview(lead, basic), subview(other, basic)
        if part is None or counterpart is None:
            return []
        parts.append((part, counterpart, slice(start, start + step)))
    return parts


def _unit(descs: Sequence[Desc], axis: int) -> int:
    """Return the fewest indices of `axis` that are whole blocks in every layout."""
    return math.lcm(*[block_size(desc.blocks, axis) for desc in descs])
