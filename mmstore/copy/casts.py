"""Refusing a cast that would do more than round one floating type to another."""

import functools
import importlib
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from mmstore.buffers.base import CPU, View
from mmstore.buffers.lazy import LazyBuffer
from mmstore.buffers.slicing import Box, compact_boxes, subview
from mmstore.contents.table import Contents
from mmstore.copy.gather import BOX_BYTES, gather, logical_size
from mmstore.copy.run import converted
from mmstore.errors import MismatchError, listing
from mmstore.kernels.casts import cast
from mmstore.layout.desc import Desc
from mmstore.layout.dtypes import (
    Array,
    DType,
    check_cast,
    dtype_name,
    is_extended,
    is_float,
    native_order,
)
from mmstore.layout.geometry import is_dense
from mmstore.system.threads import parallel_for, threads_for

_PART = 1 << 20  # bytes that are still in the cache when they are looked at
_STEP = 1 << 16  # values compared at a time, since each takes several float64 temporaries
_DOUBLE = np.dtype(np.float64)
_INTO = "Give the target a dtype that holds it, or cast on purpose with mmstore.repack"
_CHOSEN = "Choose a wider type, or give `dtype` name globs that leave it out"


class Cast(NamedTuple):
    """The values of the tensor `name`, which are to become `dtype`."""

    name: str
    source: View
    dtype: DType


def check_casts(where: str, casts: Iterable[Cast], remedy: str = _INTO) -> None:
    """Raise `MismatchError` if a value would overflow or lose its fraction, or an integer change.

    The sources must have been fetched. One is read, a part at a time, only if `may_lose` says so.
    """
    risky = [
        Cast(name, _compact(source), dtype)
        for name, source, dtype in casts
        if source.desc.dtype != dtype and may_lose(source.desc.dtype, dtype)
    ]
    if not risky:
        return
    found: dict[int, list[Any]] = {}

    def scan(job: tuple[int, Sequence[Box]]) -> None:
        index, boxes = job
        for box in boxes:
            if index in found:
                return
            if lost := _first_lost(_read(risky[index].source, box), risky[index].dtype):
                found[index] = lost

    jobs: list[tuple[int, Sequence[Box]]] = []
    for index, (_, source, _) in enumerate(risky):
        if source.buffer.device != CPU:  # only the caller's thread knows the caller's stream
            scan((index, _boxes(source.desc, BOX_BYTES)))
        elif isinstance(source.buffer, LazyBuffer):  # out of order, a decoder may start again
            jobs.append((index, _boxes(source.desc, BOX_BYTES)))
        elif source.desc.nbytes <= _PART:  # threads would only take turns at the Python
            scan((index, _boxes(source.desc, _PART)))
        else:
            jobs += [(index, [box]) for box in _boxes(source.desc, _PART)]
    if jobs:
        parallel_for(
            lambda: scan, jobs, threads_for(sum([logical_size(c.source.desc) for c in risky]))
        )
    if found:
        name, source, dtype = risky[min(found)]
        others = list({risky[i].name: None for i in sorted(found) if risky[i].name != name})
        raise MismatchError(
            f"{where}: {name!r} has the {dtype_name(source.desc.dtype)} value "
            f"{found[min(found)][0]!r}, which {dtype_name(dtype)} cannot hold"
            f"{f' (and so for {listing(others, 5)})' if others else ''}. "
            f"Nothing was changed. {remedy}"
        )


def check_chosen(contents: Contents) -> None:
    """Call `check_casts` for each tensor that has a `cast`."""
    table = contents.table
    rows = [(row, cast) for row, cast in enumerate(table.casts) if cast is not None]
    casts = [Cast(table.names[row], table.view(row), cast) for row, cast in rows]
    check_casts(contents.name, casts, _CHOSEN)


@functools.cache
def may_lose(old: DType, new: DType) -> bool:
    """Return whether `old` has a value that `check_casts` would refuse to make `new`.

    >>> may_lose(np.dtype("int16"), np.dtype("float32")), may_lose(np.dtype("f4"), np.dtype("f2"))
    (False, True)
    """
    old, new = _real(old), _real(new)
    check_cast(old, new)
    if old == new:
        return False
    if not is_float(old):  # the largest has every bit set, so it also tries the precision
        return bool(_lost(np.array([0, *_limits(old)], old), new).any())
    if old.itemsize == 1:
        return bool(_lost(np.arange(256, dtype=np.uint8).view(old), new).any())
    infinity = np.array([np.inf], old).view(f"u{old.itemsize}")
    largest = (infinity - 1).view(old)[0]
    return bool(_lost(np.array([0, largest, -largest, np.inf, np.nan], old), new).any())


def _compact(view: View) -> View:
    """Return a view of the same values in any order, which is a vector if they have no gaps."""
    desc = view.desc
    if desc.blocks or not desc.nbytes:
        return view
    if is_dense(desc):
        return View(_vector(desc.nbytes, desc.dtype), view.buffer, view.offset)
    # A broadcast axis, which a few bytes can make endless, has nothing new past its first index.
    cuts = [range(n if step else 1) for n, step in zip(desc.shape, desc.strides, strict=True)]
    return subview(view, list(cuts)) or view


@functools.lru_cache(256)
def _vector(nbytes: int, dtype: DType) -> Desc:
    return Desc(nbytes // dtype.itemsize, dtype)


def _boxes(desc: Desc, limit: int) -> list[Box]:
    if desc.layout is not None or len(desc.shape) != 1:
        return list(compact_boxes([desc], limit))
    (count,), step = desc.shape, limit // desc.dtype.itemsize
    return [(range(start, min(start + step, count)),) for start in range(0, count, step)]


def _read(view: View, box: Box) -> Array:
    """Return the values in a box, in any order and in this machine's byte order."""
    desc, buffer = view.desc, view.buffer
    if buffer.device != CPU:
        part = subview(view, list(box))
        assert part is not None
        return converted(part, Desc(part.desc.shape, native_order(desc.dtype))).array()
    if desc.layout is not None or len(box) != 1:
        return gather(view, box)
    start, nbytes = (
        view.offset + box[0].start * desc.dtype.itemsize,
        len(box[0]) * desc.dtype.itemsize,
    )
    if (stored := buffer.stored()) and not stored.shadowed:  # and so no page stays mapped
        stored.source.read_into(data := np.empty(nbytes, np.uint8), stored.start + start)
    else:
        data = buffer.data[start : start + nbytes]
    return data.view(desc.dtype).astype(native_order(desc.dtype), copy=False)


def _first_lost(values: Array, dtype: DType) -> list[Any]:
    """Return a value that does not survive as `dtype`, in a list that is otherwise empty."""
    values, dtype = values.ravel("K").view(_real(values.dtype)), _real(dtype)
    if is_float(dtype) or not is_float(values.dtype):
        low, high = _safe_range(dtype, rounding=is_float(values.dtype))
        if all(low <= end <= high for end in _ends(values)):
            return []
    for start in range(0, values.size, _STEP):
        part = values[start : start + _STEP]
        if (lost := _lost(part, dtype)).any():
            return [part[lost][0].item()]
    return []


def _ends(values: Array) -> list[Any]:
    """Return a few values between which all lie, or some that include a NaN."""
    if not is_float(values.dtype) or values.itemsize > 2:
        return [values.min().item(), values.max().item()]
    # NumPy is slow to compare these. Their bits sort by sign, and then by magnitude.
    signed, bits = values.view(f"i{values.itemsize}"), values.view(f"u{values.itemsize}")
    ends = np.array([signed.min(), signed.max()]).view(bits.dtype)
    return list(np.array([*ends, bits.min(), bits.max()]).view(values.dtype).tolist())


@functools.cache
def _safe_range(dtype: DType, *, rounding: bool) -> tuple[float, float]:
    """Return bounds within which `dtype` has every integer, or with `rounding` every float."""
    if not is_float(dtype):
        return _limits(dtype)
    finfo = importlib.import_module("ml_dtypes").finfo if is_extended(dtype) else np.finfo
    low, high = float(finfo(dtype).min), float(finfo(dtype).max)
    whole = 2 ** (int(finfo(dtype).nmant) + 1)
    return (low, high) if rounding else (max(low, -whole), min(high, whole))


def _lost(values: Array, dtype: DType) -> Array:
    """Return which of some real values do not survive as a real `dtype`."""
    with np.errstate(all="ignore"):
        if not is_float(dtype):
            return ~_are_integers(values, dtype)
        new = cast(values, dtype).astype(_DOUBLE)
        if is_float(values.dtype):
            old = values.astype(_DOUBLE)
            lost = (np.isinf(old) != np.isinf(new)) | (np.isnan(old) != np.isnan(new))
        else:  # compared as integers, since float64 would round the large ones on both sides alike
            lost = ~_are_integers(new, values.dtype) | (new.astype(values.dtype) != values)
    return np.asarray(lost)


def _are_integers(values: Array, dtype: DType) -> Array:
    """Return which of `values` an integer or boolean `dtype` has."""
    low, high = _limits(dtype)
    if not is_float(values.dtype):
        least, most = _limits(values.dtype)
        return (values >= max(low, least)) & (values <= min(high, most))
    values = values.astype(_DOUBLE, copy=False)
    # The largest integer may not be a float, but the power of two above it always is.
    are: Array = (values >= float(low)) & (values < float(high + 1)) & (np.rint(values) == values)
    return are


def _limits(dtype: DType) -> tuple[int, int]:
    return (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)


def _real(dtype: DType) -> DType:
    """Return the type of a complex number's parts, or else `dtype`, in this machine's order."""
    return np.dtype(f"f{dtype.itemsize // 2}") if dtype.kind == "c" else native_order(dtype)
