"""The statistics and the histogram of a tensor of any size, in two passes over its boxes."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from mmstore import progress
from mmstore.buffers.base import View
from mmstore.copy.gather import boxes, gather
from mmstore.layout.dtypes import Array, is_extended

PASSES = 2
_STEP = 1 << 16  # values worked on at a time, so that the temporaries stay in the cache
_SAFE_EXPONENT = 400  # within this, the sum of the squares of float64 values stays in range


@dataclass
class Statistics:
    """Counts of all values, and the rest of the finite ones. A complex value is its magnitude.

    Bin `i` has `counts[i]` values from `edges[i]` up to `edges[i + 1]`. The last bin of floating
    values includes its end.
    """

    count: int = 0
    nan: int = 0
    infinite: int = 0
    zero: int = 0
    min: float | None = None
    max: float | None = None
    mean: float | None = None
    std: float | None = None
    edges: list[float] = field(default_factory=list)
    counts: list[int] = field(default_factory=list)


def measure(view: View, bins: int) -> Statistics:
    """Return the statistics of `view`, with at most `bins` bins. Integers are counted exactly."""
    found = Statistics()
    for values in _steps(view):
        finite = _finite(values)
        nan = 0 if finite is values else int(np.count_nonzero(np.isnan(values)))
        found.count += values.size
        found.nan += nan
        found.infinite += values.size - finite.size - nan
        found.zero += int(np.count_nonzero(finite == 0))
        if finite.size:
            low, high = finite.min().item(), finite.max().item()
            found.min = low if found.min is None else min(found.min, low)
            found.max = high if found.max is None else max(found.max, high)
    if found.min is not None and found.max is not None:
        _spread(view, found, found.min, found.max, bins)
    return found


def _spread(view: View, found: Statistics, low: float, high: float, bins: int) -> None:
    exponent = math.frexp(max(abs(low), abs(high)))[1]
    exponent = exponent if abs(exponent) > _SAFE_EXPONENT else 0
    if isinstance(low, int) and isinstance(high, int):
        width = (high - low) // bins + 1
        found.edges = list(range(low, high + width + 1, width))
    else:
        first, last = math.ldexp(low, -exponent), math.ldexp(high, -exponent)
        # Values that are a few steps of a float apart leave no room for every edge.
        edges = np.unique(np.linspace(first, last, bins + 1))
        found.edges = np.ldexp(edges, exponent).tolist() if edges.size > 1 else [low, high]
    counts = np.zeros(len(found.edges) - 1, np.int64)
    seen, mean, squares = 0, 0.0, 0.0
    for values in map(_finite, _steps(view)):
        if not values.size:
            continue
        if isinstance(low, int):  # the distance from the least always fits 64 unsigned bits
            offsets = values.astype(np.uint64) - np.uint64(low % 2**64)
            index = offsets // np.uint64(min(width, 2**64 - 1))
            counts += np.bincount(
                np.minimum(index, counts.size - 1).astype(np.intp), minlength=counts.size
            )
            values = offsets.astype(np.float64)
        else:
            values = values.astype(np.float64)
            values = np.ldexp(values, -exponent) if exponent else values
            counts += np.histogram(values, edges)[0] if edges.size > 1 else values.size
        # The mean and the squared deviations of two sets give those of their union.
        part = float(values.mean())
        values -= part
        shift, total = part - mean, seen + values.size
        squares += float(np.square(values).sum()) + shift * shift * seen * values.size / total
        seen, mean = total, mean + shift * (values.size / total)
    found.counts = counts.tolist()
    found.mean = low + mean if isinstance(low, int) else math.ldexp(mean, exponent)
    found.std = math.ldexp(math.sqrt(squares / seen), exponent)


def _steps(view: View) -> Iterator[Array]:
    """Yield all values, in any order, as integers, float32 or float64."""
    for box in boxes(view.desc):
        flat = gather(view, box).ravel("K")
        for start in range(0, flat.size, _STEP):
            yield _real(flat[start : start + _STEP])
        progress.advance(flat.nbytes)


def _real(values: Array) -> Array:
    if values.dtype.kind == "c":
        # A NaN in either part is a NaN, though the magnitude of inf + nan*j is infinite.
        return np.where(np.isnan(values), np.nan, np.abs(values.astype(np.complex128)))
    if values.dtype.kind == "b":
        return values.astype(np.uint8)
    narrow = is_extended(values.dtype) or values.dtype == np.float16
    return values.astype(np.float32) if narrow else values


def _finite(values: Array) -> Array:
    if values.dtype.kind != "f" or (finite := np.isfinite(values)).all():
        return values
    return values[finite]
