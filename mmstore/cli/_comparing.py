"""Comparing the values of two tensors of one shape, in any layouts and dtypes, box by box."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import msgspec
import numpy as np

from mmstore import progress
from mmstore.buffers.base import View
from mmstore.contents.summary import plain
from mmstore.contents.tree import Node
from mmstore.copy.gather import boxes, elements, gather
from mmstore.layout.dtypes import Array, DType

_STEP = 1 << 16  # values widened at a time, so that the temporaries stay in the cache


class Tolerance(NamedTuple):
    """`a` and `b` count as equal if `|a - b| <= atol + rtol * |b|`."""

    rtol: float = 0.0
    atol: float = 0.0


@dataclass
class Difference:
    """How many values differ, the largest gap, where that is, and the two values there.

    A NaN opposite anything else is an infinite gap.
    """

    count: int
    max_gap: float
    index: tuple[int, ...]
    a: Any
    b: Any


def compare(a: View, b: View, tolerance: Tolerance) -> Difference | None:
    """Return how the values differ, if they do. A NaN equals a NaN, and 0.0 equals -0.0."""
    count = 0
    largest: tuple[float, tuple[int, ...]] = (-1.0, ())
    for box in boxes(a.desc, b.desc):
        x, y = gather(a, box), gather(b, box)
        bits = f"u{min(x.itemsize, 8)}"
        x, y = (np.ascontiguousarray(values).reshape(-1) for values in (x, y))
        for start in range(0, x.size, _STEP):
            left, right = x[start : start + _STEP], y[start : start + _STEP]
            if x.dtype == y.dtype and np.array_equal(left.view(bits), right.view(bits)):
                continue
            where, gaps = _unequal(left, right, tolerance)
            count += where.size
            if where.size and (gap := float(gaps.max())) > largest[0]:
                within = np.unravel_index(start + where[gaps.argmax()], list(map(len, box)))
                largest = gap, tuple(cut[at] for cut, at in zip(box, within, strict=True))
        progress.advance(x.nbytes)
    gap, index = largest
    if not count:
        return None
    return Difference(count, gap, index, *[elements(view, [index]).item() for view in (a, b)])


def are_close(a: Node, b: Node, tolerance: Tolerance) -> bool:
    """Return whether two plain values are equal, the floats in them to within `tolerance`."""
    # As stored, a NaN equals itself even in a key, a set or a namespace.
    is_same = msgspec.json.encode(a) == msgspec.json.encode(b)
    return is_same or _close(plain(a), plain(b), tolerance)


def _close(a: Any, b: Any, tolerance: Tolerance) -> bool:
    if type(a) is not type(b):
        return False
    if isinstance(a, list | tuple):
        return len(a) == len(b) and all(_close(*pair, tolerance) for pair in zip(a, b, strict=True))
    if isinstance(a, Mapping):
        return a.keys() == b.keys() and all(_close(a[key], b[key], tolerance) for key in a)
    if isinstance(a, float | complex):
        return not _unequal(np.array([a]), np.array([b]), tolerance)[0].size
    return bool(a == b)


def _unequal(a: Array, b: Array, tolerance: Tolerance) -> tuple[Array, Array]:
    """Return where flat arrays differ, and by how much."""
    wide = _holding(a.dtype, b.dtype)
    a, b = a.astype(wide), b.astype(wide)
    gaps = np.abs(a - b)
    unequal = gaps > (
        tolerance.atol + tolerance.rtol * np.abs(b) if tolerance.rtol else tolerance.atol
    )
    if not (finite := np.isfinite(gaps)).all():
        odd = ~finite
        same = _same(a.real[odd], b.real[odd]) & _same(a.imag[odd], b.imag[odd])
        unequal[odd], gaps[odd] = ~same, math.inf
    where = np.flatnonzero(unequal)
    return where, gaps[where]


def _same(a: Array, b: Array) -> Array:
    same: Array = (a == b) | (np.isnan(a) & np.isnan(b))
    return same


def _holding(*dtypes: DType) -> type[np.inexact[Any]]:
    """Return a floating type that has every value of `dtypes`."""
    # On Linux a long double has at least the 64 bits that such an integer needs.
    long = any(dtype.kind in "iu" and dtype.itemsize == 8 for dtype in dtypes)
    if any(dtype.kind == "c" for dtype in dtypes):
        return np.clongdouble if long else np.complex128
    return np.longdouble if long else np.float64
