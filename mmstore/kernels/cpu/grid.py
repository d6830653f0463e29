"""Deal the loops of a box out to the rows and columns of a grid, and write it as a program."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from mmstore.kernels.cpu.program import ABSENT, LINE, TABLES, Header, Variant
from mmstore.kernels.plan import BY_TARGET_STEP, Box, Loop, simplify
from mmstore.layout.dtypes import Array

MAX_TABLE = 4096  # entries; a longer loop is split, so that a program is small at any shape
_ORIGIN = np.zeros(1, np.int64)
_NO_COLUMNS = np.full(LINE, ABSENT, np.int64)  # as many as the widest tile has


class Step(NamedTuple):
    """One call of a kernel."""

    variant: Variant
    program: Array
    items: int


class Pace(NamedTuple):
    """How a kernel goes through its grid. `Header` explains the fields."""

    item_rows: int
    item_columns: int
    ahead: int = 0
    sequential: bool = False
    aligned: bool = False


def extent(loops: Sequence[Loop]) -> int:
    """Return how many places in the target nested `loops` write."""
    places = 1
    for count, _, _, padding in loops:
        places *= count + padding
    return places


@dataclass
class Grid:
    """A box that counts in bytes, with each loop in one of three lists, fastest first."""

    box: Box
    outer: list[Loop]
    rows: list[Loop] = field(default_factory=list)
    columns: list[Loop] = field(default_factory=list)
    run: list[Loop] = field(default_factory=list)  # one loop that makes up each cell
    rest: list[Box] = field(default_factory=list)  # the parts of the box that are left out

    def take(self, loop: Loop, into: list[Loop], limit: int = MAX_TABLE) -> None:
        """Move as much of an outer loop `into` another list as keeps that within `limit`.

        A loop with padding must fit whole.
        """
        self.outer.remove(loop)
        room = limit // extent(into)
        if loop.extent <= room:
            into.append(loop)
            return
        size = 1 << room.bit_length() - 1  # a power of two keeps whole cache lines whole
        groups, left = divmod(loop.count, size)
        source_step, target_step = size * loop.source_step, size * loop.target_step
        if left:
            loops = (*self.run, *self.rows, *self.columns, *self.outer, loop._replace(count=left))
            source = self.box.source + groups * source_step
            target = self.box.target + groups * target_step
            self.rest.append(simplify(Box(source, target, loops, self.box.blank)))
        into.append(loop._replace(count=size))
        self.outer.append(Loop(groups, source_step, target_step))

    def step(self, variant: Variant, pace: Pace, least_columns: int = 1) -> Step:
        """Return the step that sweeps the grid, with absent columns up to `least_columns`."""
        cast = variant.cast
        row_start, row_source, row_target = _tables(self.rows)
        column_start, column_source, column_target = _tables(self.columns)
        if self.box.blank:
            row_source = np.full_like(row_source, ABSENT)
        rows, columns = len(row_source), max(len(column_source), least_columns)
        absent = _NO_COLUMNS[: columns - len(column_source)]
        outer = sorted([loop for loop in self.outer if loop.count > 1], key=BY_TARGET_STEP)
        run = self.run[0].count * self.run[0].target_step // cast.target_size if self.run else 1
        start = self.box.source + row_start + column_start
        down, across = -(-rows // pace.item_rows), -(-columns // pace.item_columns)
        item_bytes = rows * columns * run * (cast.source_size + cast.target_size) // (down * across)
        sizes = (run, down, across, item_bytes, TABLES + 2 * (rows + columns) + 3 * len(outer))
        header = Header(start, self.box.target, rows, columns, *sizes, *pace)
        tables = (row_source, row_target, column_source, absent, column_target, absent)
        parts: Any = (np.fromiter(header, np.int64), *tables, *[loop[:3] for loop in outer])
        return Step(variant, np.concatenate(parts, dtype=np.int64), extent(outer) * down * across)


def _tables(loops: list[Loop]) -> tuple[int, Array, Array]:
    """Return the least source offset, the source offsets above it, and the target offsets."""
    least = 0
    source = target = _ORIGIN
    for count, source_step, target_step, padding in loops:
        back = min(0, (count - 1) * source_step)
        least += back
        reads = _progression(-back, source_step, count + padding)
        writes = _progression(0, target_step, count + padding)
        if source is not _ORIGIN:
            reads, writes = reads[:, None] + source, writes[:, None] + target
            if source[-1] == ABSENT:
                reads[:, source == ABSENT] = ABSENT
        if padding:
            reads[count:] = ABSENT
        source, target = reads.ravel(), writes.ravel()
    return least, source, target


def _progression(start: int, step: int, count: int) -> Array:
    if not step:
        return np.full(count, start, np.int64)
    return np.arange(start, start + count * step, step, dtype=np.int64)
