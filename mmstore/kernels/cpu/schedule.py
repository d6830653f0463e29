"""Choose the kernel for each box of a plan, and the order in which it meets memory. Pure.

The loops of a box are dealt out to the rows and columns of a `Grid`, which becomes a program.
"""

import operator
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from mmstore.kernels.cpu.program import (
    ABSENT,
    CASTS,
    LINE,
    LOOP_WORDS,
    MOVES,
    PAGE,
    STAGE_BYTES,
    STRIP,
    TABLES,
    Cast,
    Header,
    Variant,
)
from mmstore.kernels.plan import BY_TARGET_STEP, Box, Loop, simplify, split_padding
from mmstore.layout.dtypes import Array

MAX_TABLE = 4096  # entries; a longer loop is split, so that a program is small at any shape
_ORIGIN = np.zeros(1, np.int64)
_NO_COLUMNS = np.full(LINE, ABSENT, np.int64)  # as many as the widest tile has


class Step(NamedTuple):
    """One call of a kernel."""

    variant: Variant
    program: Array
    items: int
    # The channel of each scale that the program wants is a sum of one from each, the last fastest.
    channels: tuple[Array, ...] = ()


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
    for count, _, _, padding, _ in loops:
        places *= count + padding
    return places


@dataclass
class Grid:
    """A box that counts in bytes, with each loop in one of three lists, fastest first."""

    box: Box
    outer: list[Loop]
    rows: list[Loop] = field(default_factory=list)
    columns: list[Loop] = field(default_factory=list)
    run: list[Loop] = field(default_factory=list)  # what makes up each cell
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
        if left:
            loops = (*self.run, *self.rows, *self.columns, *self.outer, loop._replace(count=left))
            self.rest.append(simplify(self.box.moved(loop, groups * size, loops)))
        into.append(loop._replace(count=size))
        self.outer.append(loop.every(size, groups))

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
        run = extent(self.run) * self.run[0].target_step // cast.target_size if self.run else 1
        start = self.box.source + row_start + column_start
        down, across = -(-rows // pace.item_rows), -(-columns // pace.item_columns)
        item_bytes = rows * columns * run * (cast.source_size + cast.target_size) // (down * across)
        length = TABLES + 2 * (rows + columns) + LOOP_WORDS * len(outer)
        sizes = (run, down, across, item_bytes, length)
        channels: list[Array] = []
        pitches = [0] * (3 + len(outer))
        if cast.scales != "tensor":
            sides = [self.rows, self.columns, self.run, *[[loop] for loop in outer]]
            along = _VECTORS_ALONG.get(variant.kernel, 2)
            channels, pitches = _scale_layout(self.box.channel, sides, along, columns)
            if pitches[along]:
                variant = variant._replace(cast=cast._replace(scales="element"))
        grid_pitches = pitches[0], pitches[1], pitches[2]
        header = Header(start, self.box.target, rows, columns, *sizes, *pace, *grid_pitches)
        steps = [(*loop[:3], pitch) for loop, pitch in zip(outer, pitches[3:], strict=True)]
        tables = (row_source, row_target, column_source, absent, column_target, absent)
        parts: Any = (np.fromiter(header, np.int64), *tables, *steps)
        program = np.concatenate(parts, dtype=np.int64)
        return Step(variant, program, extent(outer) * down * across, tuple(channels))


# The side of the grid that a kernel reads its vectors along, if not the cell: rows, or columns.
_VECTORS_ALONG = {"deinterleave": 0, "interleave": 1, "transpose": 1, "staged": 1, "unblock": 1}


def _scale_layout(
    first: int, sides: list[list[Loop]], along: int, columns: int
) -> tuple[list[Array], list[int]]:
    """Return the `channels` of a step, and each side's pitch. The side `along` is the fastest."""
    channels, pitches, pitch = [np.array([first])], [0] * len(sides), 8
    for k in sorted(range(len(sides)), key=lambda k: k != along):
        if any(loop.channel_step for loop in sides[k]):
            offsets = _ORIGIN
            for count, _, _, padding, step in sides[k]:
                steps = np.arange(count + padding).clip(max=count - 1) * step
                offsets = (steps[:, None] + offsets).ravel()
            channels.insert(0, np.resize(offsets, columns) if k == 1 else offsets)
            pitches[k], pitch = pitch, pitch * len(channels[0])
    return channels, pitches


def _tables(loops: list[Loop]) -> tuple[int, Array, Array]:
    """Return the least source offset, the source offsets above it, and the target offsets."""
    least = 0
    source = target = _ORIGIN
    for count, source_step, target_step, padding, _ in loops:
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


_SHORT_TABLE = 12  # entries under which a loop's overhead outweighs its work
_LONG_TABLE = 1024  # entries past which another loop gains nothing
_MIN_VECTOR_ELEMENTS = 2048  # a smaller box takes about a microsecond and is not worth a compile
_MIN_SPLIT_ELEMENTS = 1 << 14  # a smaller box loses more to a second call than wide tiles gain
_ITEM_BYTES = 1 << 17  # enough that finding a work item's place costs nothing
_LONG_RUN_BYTES = 2048  # in a shorter run the unaligned ends cost more than streaming saves
_MAX_RUN_BYTES = 1 << 18  # a longer run is cut up, for threads to share
_UNBLOCK_BYTES = 1 << 20  # read by one work item; each of its streams starts with a stall
_STAGED_RUN, _STAGED_BYTES = 8 * LINE, 1 << 16  # in each row and column of an item, and in all
_CACHED_BYTES = 1 << 18  # a source that is probably in the core's own cache
_MAX_PAGES = 2048  # that one strip writes to; a core's TLB holds no more
_VECTOR_BYTES = (LINE, 32, 16)
_CASTS = frozenset(CASTS)

# A step, if there is one, and the boxes that it leaves to do.
_Choice: TypeAlias = tuple[Step | None, list[Box]]


class Buffers(NamedTuple):
    """What a schedule may assume of the memory that it runs on."""

    readable: int  # a step may read more than its box does, but only below this offset
    repeats: int = 1  # how many bases each step runs at
    stream: bool = False  # whether the target is too large to be worth keeping in the cache
    aligned: bool = True  # whether it starts on a cache line; this only affects speed


def schedule(box: Box, cast: Cast, buffers: Buffers) -> Iterator[Step]:
    """Yield the steps that carry out `box`, which counts in bytes."""
    pending = [(box, cast)]
    while pending:
        box, cast = pending.pop()
        large = extent(box.loops) * buffers.repeats >= _MIN_VECTOR_ELEMENTS and not box.blank
        if large or cast.source == "bits":
            box, cast = _widen(box, cast)
        choice = (_as_runs(box, cast) or _as_tiles(box, cast, buffers)) if large else None
        step, rest = choice or _as_elements(box, cast)
        pending += [(part, cast) for part in rest]
        if step:
            yield step


def _starts_with_run(box: Box, cast: Cast) -> bool:
    return bool(box.loops) and box.loops[0][1:4] == (cast.source_size, cast.target_size, 0)


def _widen(box: Box, cast: Cast) -> tuple[Box, Cast]:
    """Treat a few elements that stay side by side as one, such as the `2i` of `OIhw8i16o2i`."""
    if _starts_with_run(box, cast) and not box.loops[0].channel_step:
        wider = cast.times(box.loops[0].count)
        if wider in _CASTS:
            return box._replace(loops=box.loops[1:]), wider
    return box, cast


def _as_elements(box: Box, cast: Cast) -> _Choice:
    """Copy one element at a time, which serves any box."""
    grid = Grid(box, list(box.loops))
    padded = [loop for loop in box.loops if loop.padding]
    if extent(padded) > MAX_TABLE:
        return None, split_padding(box)
    for loop in padded:
        grid.take(loop, grid.rows)
    _deal_by_locality(grid)
    pace = Pace(*_item_shape(grid, cast.source_size + cast.target_size))
    return grid.step(Variant("elements", cast), pace), grid.rest


def _as_runs(box: Box, cast: Cast) -> _Choice | None:
    """Copy whole vectors, if both layouts have the same fastest loop."""
    if not _starts_with_run(box, cast):
        return None
    grid = Grid(box, list(box.loops))
    grid.take(box.loops[0], grid.run, _MAX_RUN_BYTES // cast.source_size)
    read, written = (extent(grid.run) * size for size in (cast.source_size, cast.target_size))
    for loop in box.loops[1:]:  # only their scales keep such loops apart, as in pixels of RGB
        if extent(grid.run) >= LINE or loop[1:4] != (read, written, 0):
            break
        grid.take(loop, grid.run)
        read, written = (extent(grid.run) * size for size in (cast.source_size, cast.target_size))
    width = next((n for n in _VECTOR_BYTES if n <= written), None)
    if width is None:
        return None
    if any(loop.padding for loop in box.loops):
        return None, split_padding(box)
    unit = MOVES[1] if cast.source == "bits" else cast  # one kernel then serves every dtype
    lanes = width // unit.target_size
    if written >= _LONG_RUN_BYTES:
        return grid.step(Variant("long_runs", unit, lanes), Pace(1, 1)), grid.rest
    _deal_by_locality(grid)
    item_rows, item_columns = _item_shape(grid, read + written)
    ahead = 0  # the same cell in the next work item, or a few columns on if an item has all rows
    if extent(grid.rows) > item_rows:
        ahead = item_rows * grid.rows[0].source_step
    elif grid.columns:
        ahead = 8 * grid.columns[0].source_step
    aligned = _is_aligned(width, written, [*grid.rows, *grid.columns])
    sequential = _is_even([*grid.columns, *grid.rows], "source_step", read)
    sequential = sequential and extent(grid.columns) <= item_columns and not read % LINE
    pace = Pace(item_rows, item_columns, ahead, sequential, aligned and width == LINE)
    return grid.step(Variant("short_runs", unit, lanes), pace), grid.rest


def _as_tiles(box: Box, cast: Cast, buffers: Buffers) -> _Choice | None:
    """Transpose, with rows that are contiguous in the target and columns in the source."""
    grid = _deal_contiguous(box, cast)
    if any(loop.padding for loop in grid.outer):
        return None, split_padding(box)
    rows, columns = extent(grid.rows), extent(grid.columns)
    read_size, write_size = cast.source_size, cast.target_size
    line = LINE // write_size
    sequential = _is_even(grid.rows, "source_step", columns * read_size)
    if sequential and 2 <= columns <= 4 and rows >= line:
        pace = Pace(rows, columns, aligned=_is_aligned(LINE, rows * write_size, grid.columns))
        return grid.step(Variant("deinterleave", cast, line, columns), pace), grid.rest
    interleaved = _is_even(grid.columns, "target_step", rows * write_size)
    in_lines = False  # as in `BA16a64b4a`: pixels fill whole lines, which need not be adjacent
    if rows in (2, 4) and grid.columns and grid.columns[0].target_step == rows * write_size:
        in_lines = _is_aligned(LINE, grid.columns[0].count * rows * write_size, grid.columns[1:])
    if (interleaved or in_lines) and 2 <= rows <= 4 and columns >= line:
        pace = Pace(rows, columns, aligned=in_lines or not columns * write_size % LINE)
        return grid.step(Variant("interleave", cast, line, rows), pace), grid.rest

    # A tile may be wider than the columns, if what it reads past them is still in the buffer.
    last = box.source + sum([max(0, (loop.count - 1) * loop.source_step) for loop in box.loops])
    spare = (buffers.readable - last) // read_size - 1
    widths = [n // write_size for n in _VECTOR_BYTES if columns > 1]
    widths = [lanes for lanes in widths if lanes <= rows and lanes < 8 * columns]
    # As in `Acdb24a`, which oneDNN picks without AVX-512. Two wide tiles would overlap by half.
    if len(widths) > 1 and rows == 3 * widths[1] and not buffers.stream:
        del widths[0]
    # As for a 3x3 window. What is read past the columns is cast too, and then thrown away.
    while len(widths) > 1 and widths[1] >= columns and read_size > write_size:
        del widths[0]
    lanes = next((lanes for lanes in widths if lanes <= columns + spare), None)
    cramped = widths and lanes != widths[0] and extent(box.loops) >= _MIN_SPLIT_ELEMENTS
    if cramped and (parts := _split_off_end(box)):
        return None, parts
    if not lanes:
        return None
    unblocked = buffers.stream and _unblock(box, grid.columns, cast, lanes, buffers)
    return unblocked or (_transpose(grid, cast, lanes, buffers), grid.rest)


def _split_off_end(box: Box) -> list[Box]:
    """Set apart the end of the source, so that all the rest has room to read past its columns."""
    loop = max(box.loops, key=lambda loop: loop.source_step)
    end = LINE if loop.target_step < LINE else 1  # so that the rest keeps whole cache lines
    if loop.padding or loop.count <= end or end * loop.source_step < LINE:
        return []
    others, count = [other for other in box.loops if other is not loop], loop.count - end
    most = box._replace(loops=(*others, loop._replace(count=count)))
    last = box.moved(loop, count, (*others, loop._replace(count=end)))
    return [simplify(most), simplify(last)]


def _unblock(
    box: Box, columns: list[Loop], cast: Cast, lanes: int, buffers: Buffers
) -> _Choice | None:
    """Stream the blocks of a layout such as `nChw16c` out to planes, if each makes whole lines."""
    rows, *others = box.loops
    are_blocks = rows[1:4] == (lanes * cast.source_size, cast.target_size, 0)
    are_blocks &= extent(columns) <= lanes and not any(loop.padding for loop in others)
    whole_lines = buffers.aligned and lanes * cast.target_size == LINE and not box.target % LINE
    whole_lines &= _is_aligned(LINE, rows.count * cast.target_size, others)
    if not (are_blocks and whole_lines and rows.count >= _LONG_TABLE):
        return None
    grid = Grid(box, [loop for loop in box.loops if loop not in columns], columns=columns)
    grid.take(rows, grid.run, _UNBLOCK_BYTES // rows.source_step)
    variant = Variant("unblock", cast, lanes, ragged=extent(columns) < lanes)
    return grid.step(variant, Pace(1, lanes, aligned=True), lanes), grid.rest


def _transpose(grid: Grid, cast: Cast, lanes: int, buffers: Buffers) -> Step:
    read_size, write_size = cast.source_size, cast.target_size
    rows, columns = extent(grid.rows), max(extent(grid.columns), lanes)
    ragged = columns > extent(grid.columns) or any(loop.padding for loop in grid.rows)
    aligned = _is_aligned(lanes * write_size, rows * write_size, [*grid.columns, *grid.outer])
    aligned = aligned and buffers.aligned and not grid.box.target % (lanes * write_size)
    interleaved = _is_even(grid.columns, "target_step", rows * write_size)
    # Bypassing the cache pays only for whole lines, and a narrow vector is part of one.
    whole_lines = aligned and (lanes * write_size == LINE or (interleaved and rows == lanes))
    is_tall = rows * write_size >= _STAGED_RUN
    pitch = columns * read_size
    sequential = pitch <= PAGE // 2 and _is_even(grid.rows, "source_step", pitch)
    # Rows or columns that are whole pages apart compete for the same sets of each cache.
    steps = grid.rows[0].source_step, grid.columns[0].target_step
    is_aliased = is_tall and pitch > PAGE // 2 and not all(step % PAGE for step in steps)
    if buffers.stream and (is_aliased if whole_lines else interleaved or is_tall):
        pace = _staged_pace(rows, cast, lanes, whole_lines, interleaved)
        return grid.step(Variant("staged", cast, lanes, ragged=ragged), pace, lanes)
    tiles_ahead = 2 if write_size >= 4 else 1  # a tile of narrow elements takes long enough
    ahead = max(LINE, tiles_ahead * lanes * read_size)
    if pitch <= ahead and grid.outer:  # past so few columns comes the next grid
        ahead = min(grid.outer, key=BY_TARGET_STEP).source_step
    strip = max(STRIP, lanes)
    item_columns = columns if columns < MAX_TABLE else PAGE // read_size
    if buffers.stream:
        # The next strip writes to the same pages, and should not have to look each up again.
        pages = item_columns * min(PAGE, *[loop.target_step for loop in grid.columns]) // PAGE
        if pages > _MAX_PAGES:
            item_columns = _ceil(item_columns, _ceil(pages, _MAX_PAGES) * lanes) * lanes
    item_rows = strip * max(1, _ITEM_BYTES // (strip * item_columns * (read_size + write_size)))
    if sequential or buffers.readable < _CACHED_BYTES:
        ahead = 0
    pace = Pace(item_rows, item_columns, ahead, sequential and buffers.stream, whole_lines)
    return grid.step(Variant("transpose", cast, lanes, ragged=ragged), pace, lanes)


def _staged_pace(rows: int, cast: Cast, lanes: int, whole_lines: bool, interleaved: bool) -> Pace:
    """Return the smallest work item whose runs are long in both buffers."""
    # The two ends of a column that is not whole lines do not stream, so it had better be long.
    length = _STAGED_RUN if whole_lines else 2 * _STAGED_RUN
    item_rows = rows if rows * cast.target_size <= 2 * length else length // cast.target_size
    length = item_rows * cast.target_size
    # Columns in the stage would share cache sets too, but a gap would part those that are one run.
    is_one_run = interleaved and item_rows == rows and not whole_lines
    gap = 0 if is_one_run or length % (4 * LINE) else LINE
    columns = max(_STAGED_RUN // cast.source_size, _STAGED_BYTES // length, lanes)
    return Pace(item_rows, min(columns, STAGE_BYTES // (length + gap)) // lanes * lanes, gap)


def _deal_contiguous(box: Box, cast: Cast) -> Grid:
    """Give the rows loops that are contiguous in the target, and the columns in the source."""
    grid = Grid(box, list(box.loops))
    while True:
        rows, columns = extent(grid.rows), extent(grid.columns)
        next_write, next_read = rows * cast.target_size, columns * cast.source_size
        options = []
        for loop in grid.outer:
            _, source_step, target_step, padding, _ = loop
            fits = not padding or rows * loop.extent <= MAX_TABLE
            if target_step == next_write and rows < _LONG_TABLE and fits:
                options.append((rows, loop, grid.rows))
            if source_step == next_read and columns < _LONG_TABLE and not padding:
                options.append((columns, loop, grid.columns))
        if not options:
            return grid
        # Both sides may want the same loop, and the shorter needs it more.
        _, loop, side = min(options, key=operator.itemgetter(0))
        grid.take(loop, side)


def _deal_by_locality(grid: Grid) -> None:
    """Give the rows the target's fastest loops, and the columns the source's."""
    while grid.outer and min(extent(grid.rows), extent(grid.columns)) < _SHORT_TABLE:
        if extent(grid.rows) <= extent(grid.columns):
            grid.take(min(grid.outer, key=BY_TARGET_STEP), grid.rows)
        else:
            grid.take(min(grid.outer, key=lambda loop: abs(loop.source_step)), grid.columns)


def _item_shape(grid: Grid, cell_bytes: int) -> tuple[int, int]:
    """Return the rows and columns of a work item for a kernel that goes down each column."""
    rows = min(extent(grid.rows), STRIP) if grid.columns else MAX_TABLE
    return rows, max(1, _ITEM_BYTES // (rows * cell_bytes))


def _ceil(count: int, size: int) -> int:
    return -(-count // size)


def _is_even(loops: Iterable[Loop], side: str, step: int) -> bool:
    """Return whether nested `loops` advance by `step` throughout, on one `side`."""
    for loop in loops:
        if getattr(loop, side) != step or loop.padding:
            return False
        step *= loop.count
    return True


def _is_aligned(width: int, length: int, loops: Sequence[Loop]) -> bool:
    """Return whether `length` bytes at each step of `loops` are whole, aligned vectors."""
    return not length % width and not any(loop.target_step % width for loop in loops)
