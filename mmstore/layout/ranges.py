"""Ranges of bytes."""

import bisect
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from mmstore.layout.dtypes import Array

Range: TypeAlias = tuple[int, int]
Column: TypeAlias = Sequence[int] | Array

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


def cut(sizes: Column, step: int) -> tuple[Array, Array, Array]:
    """Cut ranges at every `step` bytes. Returns the row, the offset and the size of each piece.

    >>> [column.tolist() for column in cut([5, 0, 2], 4)]
    [[0, 0, 2], [0, 4, 0], [4, 1, 2]]
    """
    sizes = np.asarray(sizes, np.int64)
    counts = -(-sizes // step)
    rows = np.repeat(np.arange(len(sizes)), counts)
    offsets = (np.arange(len(rows)) - (np.cumsum(counts) - counts)[rows]) * step
    return rows, offsets, np.minimum(step, sizes[rows] - offsets)


def coalesce(
    starts: Column | None,
    sizes: Column,
    limit: int,
    *,
    gap: Column | int = 0,
    keys: Column | None = None,
    align: int = 1,
) -> list[slice]:
    """Return batches of consecutive rows, each of which one read or write can serve.

    A row joins the one before if it starts at most `gap` bytes after that and has the same key,
    up to a span of `limit` bytes. A longer row is alone. Where it can, a full batch ends before a
    row that starts on a multiple of `align`. Without `starts` the rows lie end to end.

    >>> [(rows.start, rows.stop) for rows in coalesce([0, 4, 9, 20], [4, 4, 4, 4], 9, gap=1)]
    [(0, 2), (2, 3), (3, 4)]
    """
    if len(sizes) < 2:  # as in most commits, for which NumPy's calls would cost the most
        return [slice(0, 1)] * len(sizes)
    sizes = np.asarray(sizes, np.int64)
    starts = np.cumsum(sizes) - sizes if starts is None else np.asarray(starts, np.int64)
    stops = starts + sizes
    widths = np.append(starts[1:], 0) - stops
    ends = (widths < 0) | (widths > gap)
    ends[-1:] = True
    if keys is not None:
        ends[:-1] |= np.diff(keys) != 0
    aligned, reach = np.flatnonzero(starts % align == 0).tolist(), stops.tolist()
    batches, first = [], 0
    for end in (np.flatnonzero(ends) + 1).tolist():
        while first < end:
            stop = bisect.bisect(reach, int(starts[first]) + limit, first + 1, end)
            if (
                stop < end
                and (index := bisect.bisect(aligned, stop))
                and aligned[index - 1] > first
            ):
                stop = aligned[index - 1]
            batches.append(slice(first, stop))
            first = stop
    return batches
