"""Refusing a cast that would do more than round one floating type to another."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from mmstore.errors import MismatchError
from mmstore.kernels.casts import cast
from mmstore.layout.desc import Desc
from mmstore.layout.dtypes import Array, DType, dtype_name, is_float, native_order
from mmstore.memory.boxes import BOX_BYTES, gather, logical_size
from mmstore.memory.contents import Contents
from mmstore.memory.copying import converted
from mmstore.memory.cutting import Box, compact_boxes
from mmstore.memory.decoded import Decoded
from mmstore.memory.indexing import subview
from mmstore.memory.reading import listing
from mmstore.memory.view import CPU, Memory, View
from mmstore.memory.workers import run_all, threads_for

_PART = 2 << 20  # bytes that are still in the cache when they are looked at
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
        Cast(name, _unexpanded(source), dtype)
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
        if source.memory.device != CPU:  # only the caller's thread knows the caller's stream
            scan((index, list(compact_boxes([source.desc], BOX_BYTES))))
        elif isinstance(source.memory, Decoded):  # out of order, a decoder may start again
            jobs.append((index, list(compact_boxes([source.desc], BOX_BYTES))))
        else:
            jobs += [(index, [box]) for box in compact_boxes([source.desc], _PART)]
    if jobs:
        run_all(lambda: scan, jobs, threads_for(sum([logical_size(c.source.desc) for c in risky])))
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
    casts = [Cast(n, i.view, i.cast) for n, i in contents.items.items() if i.cast is not None]
    check_casts(contents.name, casts, _CHOSEN)


@functools.cache
def may_lose(old: DType, new: DType) -> bool:
    """Return whether `old` has a value that `check_casts` would refuse to make `new`.

    >>> may_lose(np.dtype("int16"), np.dtype("float32")), may_lose(np.dtype("f4"), np.dtype("f2"))
    (False, True)
    """
    old, new = _real(old), _real(new)
    if old == new:
        return False
    if not is_float(old):  # the largest has every bit set, so it also tries the precision
        return bool(_lost(np.array([0, *_limits(old)], old), new).any())
    if old.itemsize == 1:
        return bool(_lost(np.arange(256, dtype=np.uint8).view(old), new).any())
    infinity = np.array([np.inf], old).view(f"u{old.itemsize}")
    largest = (infinity - 1).view(old)[0]
    return bool(_lost(np.array([0, largest, -largest, np.inf, np.nan], old), new).any())


def _unexpanded(view: View) -> View:
    """Return `view` with one index for each broadcast axis, which a few bytes can make endless."""
    desc = view.desc
    if desc.blocks or all(desc.strides):
        return view
    cuts = [
        range(n if step else min(n, 1)) for n, step in zip(desc.shape, desc.strides, strict=True)
    ]
    return subview(view, list(cuts)) or view


def _read(view: View, box: Box) -> Array:
    """Return the values in a box, in any order and in this machine's byte order."""
    desc, memory = view.desc, view.memory
    if memory.device == CPU and (type(memory) is not Memory or desc.blocks):
        return gather(view, box)
    part = view if tuple(map(len, box)) == desc.shape else subview(view, list(box))
    assert part is not None
    if memory.device != CPU:
        part = converted(part, Desc(part.desc.shape, desc.dtype))
    return part.array().astype(native_order(desc.dtype), copy=False)


def _first_lost(values: Array, dtype: DType) -> list[Any]:
    """Return a value that does not survive as `dtype`, in a list that is otherwise empty."""
    values, dtype = values.ravel("K").view(_real(values.dtype)), _real(dtype)
    if is_float(values.dtype) == is_float(dtype):
        values = _ends(values)
    for start in range(0, values.size, _STEP):
        part = values[start : start + _STEP]
        if (lost := _lost(part, dtype)).any():
            return [part[lost][0].item()]
    return []


def _ends(values: Array) -> Array:
    """Return those of `values` that are the first to leave another type's range.

    Where an infinity or a NaN hides the finite ends, that takes all of them.
    """
    if not is_float(values.dtype) or values.itemsize > 2:
        ends = np.array([values.min(), values.max()])
    elif values.itemsize == 2:  # NumPy is slow to compare these, and their bits sort by magnitude
        bits = values.view(np.uint16)
        highest = values.view(np.int16).max().view(np.uint16)
        ends = np.array([highest, bits.max(), bits.min()]).view(values.dtype)
    else:
        ends = np.flatnonzero(np.bincount(values.view(np.uint8))).astype(np.uint8)
        return ends.view(values.dtype)
    return ends if np.isfinite(ends).all() else values


def _lost(values: Array, dtype: DType) -> Array:
    """Return which of some real values do not survive as a real `dtype`."""
    with np.errstate(all="ignore"):
        if not is_float(dtype):
            return ~_are_integers(values, dtype)
        new = cast(values, dtype).astype(_DOUBLE)
        if is_float(values.dtype):
            old = values.astype(_DOUBLE)
            return (np.isinf(old) != np.isinf(new)) | (np.isnan(old) != np.isnan(new))
        # Compared as integers, since float64 would round the large ones on both sides alike.
        return ~_are_integers(new, values.dtype) | (new.astype(values.dtype) != values)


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
