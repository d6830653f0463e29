"""MXNet's `row_sparse` and `csr` arrays as dense ones, any range of which can be decoded."""

import functools
import math
from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from mmstore.buffers.base import View
from mmstore.buffers.lazy import LazyBuffer
from mmstore.errors import FormatError
from mmstore.files.local import LocalFile
from mmstore.layout.desc import Desc
from mmstore.layout.dtypes import Array

_PIECE = 1 << 20  # elements placed at a time, since each needs an index of 8 bytes

# For some rows: which stored values they have, and where each lies in the whole flat array.
_Places: TypeAlias = Callable[[int, int], tuple[slice, Array]]


def densified(source: LocalFile, desc: Desc, values: View, indices: list[View]) -> View:
    """Return the array `desc` that has `values` at `indices`, or raise `ValueError`.

    One index array means `row_sparse`, and two `csr`. Their values are checked on first use.
    """
    shapes = [view.desc.shape for view in (values, *indices)]
    count = shapes[0][:1]
    if len(indices) == 1:
        fits = bool(desc.shape) and shapes == [count + desc.shape[1:], count]
    else:  # an array of zeros may leave out the starts of its rows
        starts = (desc.shape[0] + 1,) if len(desc.shape) == 2 else None
        fits = shapes == [count, starts, count] or (shapes == [(0,)] * 3 and starts is not None)
    if not count or not fits or any(view.desc.dtype.kind != "i" for view in indices):
        raise ValueError(f"has shape {desc.shape}, which does not fit its sparse parts, {shapes}")
    width, itemsize = math.prod(desc.shape[1:]), desc.dtype.itemsize

    @functools.cache
    def finder() -> _Places:
        arrays = [view.array().astype(np.int64, copy=False) for view in indices]
        found = (_rows if len(arrays) == 1 else _entries)(desc.shape[0], width, *arrays)
        if found is None:
            raise FormatError(
                f"{source.name}: invalid MXNet file: the indices of a sparse array of shape "
                f"{desc.shape} are out of range or out of order. Copy or download it again"
            )
        return found

    def read(out: Array, offset: int) -> None:
        out[:] = 0
        if not values.desc.nbytes:
            return
        stored = values.bytes().view(f"u{itemsize}")
        for at in range(0, out.size, _PIECE * itemsize):
            part = out[at : at + _PIECE * itemsize]
            first, skipped = divmod(offset + at, itemsize)
            piece = np.zeros(-(-(skipped + part.size) // itemsize), stored.dtype)
            span, places = finder()(first // width, (first + piece.size - 1) // width + 1)
            inside = (places >= first) & (places < first + piece.size)
            piece[places[inside] - first] = stored[span][inside]
            part[:] = piece.view(np.uint8)[skipped : skipped + part.size]

    return View(desc, LazyBuffer(source.name, desc.nbytes, source.mode, read))


def _rows(height: int, width: int, rows: Array) -> _Places | None:
    if rows[0] < 0 or rows[-1] >= height or (rows[1:] <= rows[:-1]).any():
        return None

    def places(start: int, stop: int) -> tuple[slice, Array]:
        first, last = np.searchsorted(rows, [start, stop]).tolist()
        found = rows[first:last, None] * width + np.arange(width)
        return slice(first * width, last * width), found.ravel()

    return places


def _entries(height: int, width: int, starts: Array, columns: Array) -> _Places | None:
    if starts[0] or starts[height] != columns.size or (starts[1:] < starts[:-1]).any():
        return None
    if columns.min() < 0 or columns.max() >= width:
        return None

    def places(start: int, stop: int) -> tuple[slice, Array]:
        span = slice(starts[start], starts[stop])
        rows = np.repeat(np.arange(start, stop), np.diff(starts[start : stop + 1]))
        return span, rows * width + columns[span]

    return places
