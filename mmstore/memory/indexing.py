"""NumPy's indexing rules, in logical coordinates, for every layout."""

import operator
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from mmstore.layout.desc import Desc, Shape, digits
from mmstore.layout.dtypes import Array
from mmstore.layout.geometry import axis_offsets, origin, strided
from mmstore.layout.tags import block_size
from mmstore.memory.view import Range, View

# A basic index, spelled out: an int or a range for each axis, and None for each new axis.
Basic: TypeAlias = list[int | range | None]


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
    return View(part, view.memory, view.offset + start * desc.dtype.itemsize)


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
