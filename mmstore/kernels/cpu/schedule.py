"""Choose a kernel for each box of a plan, and write its program. Pure."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from mmstore.kernels.cpu.program import (
    ABSENT,
    LINE,
    MOVES,
    PAGE,
    STREAMS,
    Cast,
    Header,
    Variant,
)
from mmstore.kernels.plan import Box, Loop, simplify, split_padding
from mmstore.layout.dtypes import Array

_MAX_TABLE = 4096  # entries; a longer loop is split, so that a program is small at any shape
_LONG_TABLE = 1024  # entries past which another loop gains nothing
_MIN_VECTOR_ELEMENTS = 2048  # a smaller box takes about a microsecond and is not worth a compile
_ITEM_BYTES = 1 << 16
_VECTOR_BYTES = (LINE, 32, 16)


class Step(NamedTuple):
    """One call of a kernel."""

    variant: Variant
    program: Array
    items: int
    nbytes: int  # read and written


@dataclass
class _Grid:
    """A box whose loops are being dealt out to rows, columns and the outer loops."""

    box: Box
    outer: list[Loop]
    rows: list[Loop] = field(default_factory=list)
    columns: list[Loop] = field(default_factory=list)
    rest: list[Box] = field(default_factory=list)  # the parts of the box that the grid leaves out
    cell: tuple[Loop, ...] = ()  # the contiguous loop, if a cell is more than one element

    def take(self, loop: Loop, table: list[Loop]) -> None:
        """Move `loop` from the outer loops to `table`, or as much of it as fits."""
        self.outer.remove(loop)
        room = _MAX_TABLE // _extent(table)
        if loop.extent <= room:
            table.append(loop)
            return
        size = 1 << room.bit_length() - 1  # a power of two keeps whole cache lines whole
        groups, left = divmod(loop.count, size)
        _, source_step, target_step, _ = loop
        if left:
            others = (*self.cell, *self.rows, *self.columns, *self.outer)
            source = self.box.source + groups * size * source_step
            target = self.box.target + groups * size * target_step
            loops = (*others, loop._replace(count=left))
            self.rest.append(simplify(Box(source, target, loops, self.box.blank)))
        table.append(loop._replace(count=size))
        self.outer.append(Loop(groups, size * source_step, size * target_step))


def schedule(box: Box, cast: Cast, readable: int) -> Iterator[Step]:
    """Yield the steps that carry out `box`, which counts in bytes.

    A step may read more than `box` does, but nothing at or past the offset `readable`.
    """
    pending = [box]
    while pending:
        box, unit = _widen(pending.pop(), cast)
        choice = None
        if not box.blank and _extent(box.loops) * unit.target_size >= _vector_threshold(cast):
            choice = _as_runs(box, unit) or _as_tiles(box, unit, readable)
        grid, variant = choice or _as_elements(box, unit)
        if unit != cast:  # what is left over goes back to elements of the original size
            inner = Loop(unit.source_size // cast.source_size, cast.source_size, cast.target_size)
            grid.rest = [simplify(b._replace(loops=(inner, *b.loops))) for b in grid.rest]
        pending += grid.rest
        if variant:
            yield _write_step(grid, variant)


def _vector_threshold(cast: Cast) -> int:
    return _MIN_VECTOR_ELEMENTS * cast.target_size


def _extent(loops: list[Loop] | tuple[Loop, ...]) -> int:
    return math.prod([loop.count + loop.padding for loop in loops])


def _is_run(loop: Loop, cast: Cast) -> bool:
    return loop[1:] == (cast.source_size, cast.target_size, 0)


def _widen(box: Box, cast: Cast) -> tuple[Box, Cast]:
    """Treat a few elements that stay side by side as one, such as the `2i` of `OIhw8i16o2i`."""
    if cast.source == "bits" and box.loops and _is_run(box.loops[0], cast):
        wider = MOVES.get(box.loops[0].count * cast.source_size)
        if wider:
            return box._replace(loops=box.loops[1:]), wider
    return box, cast


def _without_padding(box: Box) -> tuple[_Grid, None]:
    return _Grid(box, [], rest=split_padding(box)), None


def _as_runs(box: Box, cast: Cast) -> tuple[_Grid, Variant | None] | None:
    """Copy whole vectors, if both layouts have the same fastest loop."""
    if not box.loops or not _is_run(box.loops[0], cast):
        return None
    run, *outer = box.loops
    width = next((n for n in _VECTOR_BYTES if n <= run.count * cast.target_size), None)
    if width is None:
        return None
    if any(loop.padding for loop in outer):
        return _without_padding(box)
    if cast.source == "bits":  # so that one kernel serves every dtype
        run, cast = Loop(run.count * cast.source_size, 1, 1), MOVES[1]
    grid = _Grid(box, outer, cell=box.loops[:1])
    piece = STREAMS * PAGE * 8 // cast.source_size
    if run.count >= 2 * piece:  # cut up, for threads to share
        pieces, left = divmod(run.count, piece)
        source_step, target_step = piece * cast.source_size, piece * cast.target_size
        source_size, target_size = box.loops[0][1:3]
        if left:
            tail = Loop(left * cast.source_size // source_size, source_size, target_size)
            start = (box.source + pieces * source_step, box.target + pieces * target_step)
            grid.rest.append(simplify(Box(*start, (tail, *outer))))
        grid.cell = (Loop(source_step // source_size, source_size, target_size),)
        grid.outer.insert(0, Loop(pieces, source_step, target_step))
    else:
        _deal_by_locality(grid, 16)
    return grid, Variant("runs", cast, width // cast.target_size)


def _as_tiles(box: Box, cast: Cast, readable: int) -> tuple[_Grid, Variant | None] | None:
    """Transpose square tiles, with rows contiguous in the target and columns in the source."""
    grid = _Grid(box, list(box.loops))
    while True:
        rows, columns = _extent(grid.rows), _extent(grid.columns)
        options = [
            (rows, loop, grid.rows)
            for loop in grid.outer
            if loop.target_step == rows * cast.target_size
            and (not loop.padding or rows * loop.extent <= _MAX_TABLE)
        ] + [
            (columns, loop, grid.columns)
            for loop in grid.outer
            if loop.source_step == columns * cast.source_size and not loop.padding
        ]
        options = [option for option in options if option[0] < _LONG_TABLE]
        if not options:
            break
        grid.take(*min(options, key=lambda option: option[0])[1:])  # the shorter side first
    if any(loop.padding for loop in grid.outer):
        return _without_padding(box)

    line = LINE // cast.target_size
    if 2 <= columns <= 4 and rows >= line and _steps_evenly(grid.rows, 1, columns * cast[2]):
        return grid, Variant("deinterleave", cast, line, columns)
    if 2 <= rows <= 4 and columns >= line and _steps_evenly(grid.columns, 2, rows * cast[3]):
        return grid, Variant("interleave", cast, line, rows)
    last = box.source + sum([max(0, (loop.count - 1) * loop.source_step) for loop in box.loops])
    spare = (readable - last) // cast.source_size - 1
    for width in _VECTOR_BYTES:
        lanes = width // cast.target_size
        # A tile may be wider than the columns, if what it reads past them is in the buffer.
        fits = columns >= lanes or (columns > lanes // 8 + 1 and columns + spare >= lanes)
        if rows >= lanes and fits:
            return grid, Variant("transpose", cast, lanes)
    return None


def _steps_evenly(loops: list[Loop], side: int, step: int) -> bool:
    """Return whether `loops` advance by `step` throughout, in the source (1) or target (2)."""
    for loop in loops:
        if loop[side] != step or loop.padding:
            return False
        step *= loop.count
    return True


def _as_elements(box: Box, cast: Cast) -> tuple[_Grid, Variant | None]:
    """Copy one element at a time, which serves any box."""
    grid = _Grid(box, list(box.loops))
    padded = [loop for loop in box.loops if loop.padding]
    if _extent(padded) > _MAX_TABLE:
        return _without_padding(box)
    for loop in padded:
        grid.take(loop, grid.rows)
    _deal_by_locality(grid, 16)
    return grid, Variant("elements", cast)


def _deal_by_locality(grid: _Grid, enough: int) -> None:
    """Give the rows the target's fastest loops, and the columns the source's."""
    while grid.outer and _extent(grid.rows) < enough:
        grid.take(min(grid.outer, key=lambda loop: loop.target_step), grid.rows)
    while grid.outer and _extent(grid.columns) < 4 * enough:
        grid.take(min(grid.outer, key=lambda loop: abs(loop.source_step)), grid.columns)


def _tables(loops: list[Loop]) -> tuple[int, Array, Array]:
    """Return the least source offset, the source offsets above it, and the target offsets."""
    least = 0
    source = target = np.zeros(1, np.int64)
    for count, source_step, target_step, padding in loops:
        index = np.arange(count + padding, dtype=np.int64)[:, None]
        back = min(0, (count - 1) * source_step)
        least += back
        grown = index * source_step - back + source
        if padding:
            grown[count:] = ABSENT
        if source[-1] == ABSENT:
            grown[:, source == ABSENT] = ABSENT
        source, target = grown.ravel(), (index * target_step + target).ravel()
    return least, source, target


def _write_step(grid: _Grid, variant: Variant) -> Step:
    kernel, cast, lanes, _ = variant
    row_least, row_source, row_target = _tables(grid.rows)
    column_least, column_source, column_target = _tables(grid.columns)
    rows, columns = len(row_source), len(column_source)
    outer = sorted((loop[:3] for loop in grid.outer if loop.count > 1), key=lambda loop: loop[2])
    run = math.prod([loop.count * loop.source_step // cast.source_size for loop in grid.cell])
    cell_bytes = run * (cast.source_size + cast.target_size)
    nbytes = rows * columns * cell_bytes * math.prod([loop[0] for loop in outer])
    if grid.box.blank:
        row_source = np.full_like(row_source, ABSENT)

    width, row_bytes = lanes * cast.target_size, columns * cast.source_size
    strip, ahead, sequential = 32, 0, False
    steps = [loop.target_step for loop in grid.columns] + [rows * cast.target_size]
    if kernel == "transpose":
        # More rows at once than the hardware can prefetch would stall on every one.
        strip = max(strip, lanes)
        ahead = 2 * lanes * cast.source_size if cast.target_size >= 4 else 0
        pitch = max(columns, lanes) * cast.source_size
        sequential = pitch <= PAGE // 2 and _steps_evenly(grid.rows, 1, pitch)
        if columns < lanes:
            column_source = np.resize(column_source, lanes)
            column_target = np.append(column_target, [ABSENT] * (lanes - columns))
            columns = lanes
    elif kernel == "interleave":
        steps = [columns * cast.target_size]
    elif kernel == "runs":
        steps = [loop.target_step for loop in (*grid.rows, *grid.columns)]
        steps.append(run * cast.target_size)
        if rows > strip:
            ahead = strip * grid.rows[0].source_step
        elif grid.columns:
            ahead = 8 * grid.columns[0].source_step
    del row_bytes
    item_columns = min(columns, _MAX_TABLE)
    item_rows = strip * max(1, _ITEM_BYTES // (strip * item_columns * cell_bytes))
    if kernel == "deinterleave":
        item_rows = rows
    elif kernel == "runs" and strip * columns * cell_bytes > 16 * _ITEM_BYTES:
        item_columns = max(1, 16 * _ITEM_BYTES // (min(strip, rows) * cell_bytes))
    header = Header(
        source=grid.box.source + row_least + column_least,
        target=grid.box.target,
        rows=rows,
        columns=columns,
        item_rows=item_rows,
        item_columns=item_columns,
        strip=strip,
        run=run,
        ahead=ahead,
        sequential=sequential,
        aligned=not any(step % width for step in steps),
    )
    parts: tuple[Any, ...] = (header, row_source, row_target, column_source, column_target, *outer)
    items = math.prod([loop[0] for loop in outer]) * -(-rows // item_rows)
    items *= -(-columns // item_columns)
    return Step(variant, np.concatenate(parts, dtype=np.int64), items, nbytes)
