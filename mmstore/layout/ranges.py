"""Ranges of bytes."""

from typing import TypeAlias

import numpy as np

from mmstore.layout.dtypes import Array

Range: TypeAlias = tuple[int, int]
CACHE_LINE = 64
PAGE = 4096  # the unit of the file format and of direct writes, whatever the machine's page size


def round_up(value: int, unit: int) -> int:
    """Return the first multiple of `unit` that is at least `value`."""
    return -(-value // unit) * unit


def as_ranges(pairs: list[Range]) -> Array:
    """Return `(start, stop)` pairs as an array of two columns."""
    return np.array(pairs, np.int64).reshape(-1, 2)


def merged(ranges: Array, limit: int | None = None, *, least_gap: int = 1) -> Array:
    """Return sorted, disjoint ranges that cover `ranges`, closing small gaps to meet `limit`.

    >>> merged(as_ranges([(9, 12), (0, 4), (2, 6), (20, 21)]), 2).tolist()
    [[0, 12], [20, 21]]
    """
    ranges = ranges[ranges[:, 0] < ranges[:, 1]]
    if not len(ranges):
        return ranges
    starts, stops = np.sort(ranges[:, 0]), np.sort(ranges[:, 1])
    widths = starts[1:] - stops[:-1]
    cuts = np.flatnonzero(widths >= least_gap)
    if limit and len(cuts) >= limit:
        cuts = np.sort(cuts[np.argpartition(-widths[cuts], limit - 1)[: limit - 1]])
    return np.column_stack([starts[np.append(0, cuts + 1)], stops[np.append(cuts, -1)]])


def gaps(ranges: Array, start: int, stop: int) -> Array:
    """Return the parts of `start` to `stop` that sorted, disjoint `ranges` leave."""
    edges = np.concatenate([[start], ranges.ravel().clip(start, stop), [stop]]).reshape(-1, 2)
    found: Array = edges[edges[:, 0] < edges[:, 1]]
    return found
