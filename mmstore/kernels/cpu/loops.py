"""The kernels, as Numba source. Each function here returns one, with its constants bound.

A kernel does the work items `start` to `stop` of a job, at least one. The whole program is repeated
at each of the job's bases. Kernels trust their arguments, which `executor` checks.

Where a vector does not divide a length, the last one overlaps the one before, so nothing is masked.
"""

import numpy as np

from mmstore.kernels.cpu import intrinsics as m
from mmstore.kernels.cpu import vectors as v
from mmstore.kernels.cpu.intrinsics import I64, Builder, Value, inlined, operation, word
from mmstore.kernels.cpu.program import (
    ABSENT,
    ACROSS,
    AHEAD,
    ALIGNED,
    CASTS,
    COLUMN_PITCH,
    COLUMNS,
    DOWN,
    DST,
    INDEX_STEP,
    INDICES,
    ITEM_COLUMNS,
    ITEM_ROWS,
    LENGTH,
    LINE,
    LOOP_WORDS,
    MOVES,
    NO_MEMORY,
    PAGE,
    PLACES,
    PROGRAM,
    ROW_PITCH,
    ROWS,
    RUN,
    RUN_PITCH,
    SCALE,
    SEQUENTIAL,
    SOURCE,
    SRC,
    STAGE_BYTES,
    STATUS,
    STREAM,
    STREAMS,
    STRIP,
    TABLES,
    TARGET,
    Kernel,
    Variant,
)
from mmstore.kernels.cpu.tuning import tuning


@operation  # an inlined function would be compiled once for each field
def header(b: Builder, job: Value, field: Value) -> Value:
    """Return a field of the `Header` of a job's program."""
    return b.load(word(b, b.load(word(b, job, I64(PROGRAM))), field))


@inlined
def tables(job: int) -> tuple[int, int, int, int]:
    """Return the addresses of the row source, row target, column source and column target."""
    first = m.entry(job, PROGRAM) + 8 * TABLES
    rows, columns = header(job, ROWS), header(job, COLUMNS)
    return first, first + 8 * rows, first + 16 * rows, first + 16 * rows + 8 * columns


@inlined
def scale_pitches(job: int, has_channels: bool) -> tuple[int, int, int]:
    """Return what a row, a column and an element of a cell add to `scale`. Zeros compile away."""
    if not has_channels:
        return 0, 0, 0
    return header(job, ROW_PITCH), header(job, COLUMN_PITCH), header(job, RUN_PITCH)


@inlined
def locate(job: int, item: int) -> tuple[int, int, int, int, int, int, int]:
    """Return the source, the target and the scale of an item's grid, and its rows and columns."""
    rows, columns = header(job, ROWS), header(job, COLUMNS)
    height, width = header(job, ITEM_ROWS), header(job, ITEM_COLUMNS)
    index, down = _divide(item, header(job, DOWN))
    index, across = _divide(index, header(job, ACROSS))
    source, target, scale = header(job, SOURCE), header(job, TARGET), header(job, SCALE)
    for k in range(TABLES + 2 * (rows + columns), header(job, LENGTH), LOOP_WORDS):
        index, place = _divide(index, header(job, k))
        source += place * header(job, k + 1)
        target += place * header(job, k + 2)
        scale += place * header(job, k + 3)
    source += m.entry(job, SRC) + m.entry(m.entry(job, INDICES), index) * m.entry(job, INDEX_STEP)
    target += m.entry(job, DST) + m.entry(m.entry(job, PLACES), index)
    top, left = down * height, across * width
    return source, target, scale, top, min(top + height, rows), left, min(left + width, columns)


@inlined
def streams(job: int, target: int, width: int) -> bool:
    """Return whether stores of `width` bytes to the grid at `target` go around the cache."""
    return header(job, STREAM) != 0 and header(job, ALIGNED) != 0 and target % width == 0


@inlined
def prefetch_pages(start: int, first: int, count: int) -> None:
    """Prefetch lines of a sequential read, reordered so that several pages load side by side."""
    lines = PAGE // LINE
    for n in range(first + STREAMS * lines, first + STREAMS * lines + count):
        line = (n & -STREAMS * lines) + (n & STREAMS - 1) * lines + (n // STREAMS & lines - 1)
        m.prefetch(start + line * LINE)


@inlined
def _divide(index: int, count: int) -> tuple[int, int]:
    """Return `divmod`, whose cost would show where items are short rows of a batch."""
    return (index, 0) if count == 1 else (index // count, index % count)


_ONE = int(np.float64(1).view(np.int64))
_WRITE_AHEAD = 16 * LINE  # stores fetch their lines one by one, and prefetches side by side


def gathered_rows(variant: Variant) -> Kernel:
    """Copy one run of at least a vector at each base, and prefetch the run `AHEAD` bases on.

    It spends next to nothing on finding a row, which the general kernels cannot: they take a
    quarter longer over a batch of small images.
    """
    cast, lanes = CASTS.index(variant.cast), variant.lanes
    read_size, write_size = variant.cast.source_size, variant.cast.target_size
    has_channels = variant.cast.scales != "tensor"
    stretch = max(lanes, LINE // read_size)  # the elements in a line or two of the source
    # A known scale compiles to nothing. A float is still multiplied, which quiets a NaN.
    is_unscaled = "int" in variant.cast.source and not has_channels
    is_near = tuning().prefetches_near

    def kernel(job: int, start: int, stop: int) -> None:
        run, lead = header(job, RUN), header(job, AHEAD)
        first = _ONE if is_unscaled else header(job, SCALE)
        pitch = scale_pitches(job, has_channels)[2]
        source = m.entry(job, SRC) + header(job, SOURCE)
        target = m.entry(job, DST) + header(job, TARGET)
        indices, places = m.entry(job, INDICES), m.entry(job, PLACES)
        step = m.entry(job, INDEX_STEP)
        for item in range(start, min(start + lead, stop)):  # no earlier row asks for these
            for part in range(0, run * read_size, LINE):
                m.prefetch(source + m.entry(indices, item) * step + part)
        for item in range(start, stop):
            read, write = source + m.entry(indices, item) * step, target + m.entry(places, item)
            ahead = source + m.entry(indices, min(item + lead, stop - 1)) * step
            done = 0
            while done + stretch < run:
                for part in range(0, stretch * read_size, LINE):
                    _prefetch(ahead + done * read_size + part, is_near)
                for part in range(0, stretch, lanes):
                    k = done + part
                    scale = first + k * pitch
                    m.prefetch_near(write + k * write_size + _WRITE_AHEAD)
                    v.move(cast, lanes, read + k * read_size, write + k * write_size, scale, False)
                done += stretch
            _prefetch(ahead + done * read_size, is_near)
            _prefetch(ahead + run * read_size - 1, is_near)
            while done < run:
                k = min(done, run - lanes)
                scale = first + k * pitch
                v.move(cast, lanes, read + k * read_size, write + k * write_size, scale, False)
                done += lanes

    return kernel


@m.inlined
def _prefetch(address: int, is_near: bool) -> None:
    if is_near:
        m.prefetch_near(address)
    else:
        m.prefetch(address)


_BYTES = CASTS.index(MOVES[1])


def elements(variant: Variant) -> Kernel:
    """Copy each cell as one element."""
    cast, has_channels = CASTS.index(variant.cast), variant.cast.scales != "tensor"

    def kernel(job: int, start: int, stop: int) -> None:
        row_source, row_target, column_source, column_target = tables(job)
        down, across, _ = scale_pitches(job, has_channels)
        for item in range(start, stop):
            source, target, scales, top, bottom, left, right = locate(job, item)
            for column in range(left, right):
                read = source + m.entry(column_source, column)
                write = target + m.entry(column_target, column)
                for row in range(top, bottom):
                    offset, place = m.entry(row_source, row), write + m.entry(row_target, row)
                    if offset == ABSENT:
                        v.clear(cast, place)
                    else:
                        scale = scales + row * down + column * across
                        v.move(cast, 1, read + offset, place, scale, False)

    return kernel


def short_runs(variant: Variant) -> Kernel:
    """Copy each cell as a contiguous run of at least one vector."""
    cast, lanes = CASTS.index(variant.cast), variant.lanes
    read_size, write_size = variant.cast.source_size, variant.cast.target_size
    has_channels = variant.cast.scales != "tensor"

    def kernel(job: int, start: int, stop: int) -> None:
        row_source, row_target, column_source, column_target = tables(job)
        stream, ahead = header(job, STREAM) != 0, header(job, AHEAD)
        down, across, along = scale_pitches(job, has_channels)
        last, cell = header(job, RUN) - lanes, header(job, RUN) * read_size
        sequential = stream and header(job, SEQUENTIAL) != 0
        for item in range(start, stop):
            source, target, scales, top, bottom, left, right = locate(job, item)
            whole = streams(job, target, lanes * write_size)
            line, lines = top * header(job, COLUMNS) * cell // LINE, (bottom - top) * cell // LINE
            for column in range(left, right):
                reads = source + m.entry(column_source, column)
                writes = target + m.entry(column_target, column)
                if sequential:
                    prefetch_pages(source, line + column * lines, lines)
                if not last:  # the cells of a blocked layout
                    for row in range(top, bottom):
                        read, write = m.entry(row_source, row), m.entry(row_target, row)
                        if stream and not sequential:
                            m.prefetch(reads + read + ahead)
                        scale = scales + row * down + column * across
                        v.move(cast, lanes, reads + read, writes + write, scale, whole)
                    continue
                for row in range(top, bottom):
                    read = reads + m.entry(row_source, row)
                    write = writes + m.entry(row_target, row)
                    k = 0
                    while True:
                        if not sequential:
                            m.prefetch(read + k * read_size + ahead)
                        scale = scales + row * down + column * across + k * along
                        v.move(
                            cast, lanes, read + k * read_size, write + k * write_size, scale, whole
                        )
                        if k == last:
                            break
                        k = min(k + lanes, last)

    return kernel


def long_runs(variant: Variant) -> Kernel:
    """Copy one run of many cache lines for each work item, with its stores aligned."""
    cast, lanes = CASTS.index(variant.cast), variant.lanes
    read_size, write_size = variant.cast.source_size, variant.cast.target_size
    page, read_bytes, pages = PAGE // read_size, lanes * read_size, tuning().copy_streams
    has_channels = variant.cast.scales != "tensor"

    def kernel(job: int, start: int, stop: int) -> None:
        stream, run = header(job, STREAM) != 0, header(job, RUN)
        lead, along = 1 + PAGE // (run * read_size), scale_pitches(job, has_channels)[2]
        for item in range(start, stop):
            source, target, scale, _, _, _, _ = locate(job, item)
            # The hardware cannot guess where later runs are, as in a shuffled batch.
            ahead = locate(job, min(item + lead, stop - 1))[0] - source
            whole, done = stream and target % write_size == 0, -target % LINE // write_size
            if done:
                v.move(cast, lanes, source, target, scale, False)
            while done + pages * page <= run:
                for first in range(done, done + page, lanes):
                    for k in range(first, first + pages * page, page):
                        read, write = source + k * read_size, target + k * write_size
                        for part in range(0, read_bytes, LINE):
                            m.prefetch(read + part + pages * PAGE)
                        v.move(cast, lanes, read, write, scale + k * along, whole)
                done += pages * page
            while done + lanes <= run:
                read, write = source + done * read_size, target + done * write_size
                for part in range(0, read_bytes, LINE):
                    m.prefetch(read + part + ahead)
                v.move(cast, lanes, read, write, scale + done * along, whole)
                done += lanes
            if done < run:
                k = run - lanes
                read, write = source + k * read_size, target + k * write_size
                v.move(cast, lanes, read, write, scale + k * along, False)

    return kernel


def transpose(variant: Variant) -> Kernel:
    """Copy square tiles, reading vectors along the rows and writing them along the columns.

    The `"staged"` variant is for a large target that is not aligned. It transposes each work item
    into a buffer, and streams that to the target.
    """
    cast, lanes, ragged = CASTS.index(variant.cast), variant.lanes, int(variant.ragged)
    read_size, write_size = variant.cast.source_size, variant.cast.target_size
    strip, tile_lines = max(STRIP, lanes), max(1, lanes * lanes * read_size // LINE)
    staged, has_channels = variant.kernel == "staged", variant.cast.scales != "tensor"

    def kernel(job: int, start: int, stop: int) -> None:
        row_source, _, _, column_target = tables(job)
        rows, columns = header(job, ROWS), header(job, COLUMNS)
        stream = header(job, STREAM) != 0
        down, across, _ = scale_pitches(job, has_channels)
        sequential = stream and header(job, SEQUENTIAL) != 0
        ahead = header(job, AHEAD) if stream and not sequential else 0
        if staged:
            table = m.call("malloc", (8 * lanes + LINE + STAGE_BYTES,))  # and then the stage
            if not table:
                m.publish(job, STATUS, NO_MEMORY)  # atomic, since other threads may fail too
                return
            stage = table + 8 * lanes + LINE - 1 & -LINE
        for item in range(start, stop):
            source, target, scales, top, bottom, left, right = locate(job, item)
            top, left = min(top, rows - lanes), min(left, columns - lanes)
            whole = not staged and streams(job, target, lanes * write_size)
            pitch, width = (bottom - top) * write_size, (right - left) * read_size
            if staged:
                for k in range(lanes):
                    m.set_entry(table, k, k * pitch)
            for first in range(top, bottom, strip):
                line = first * columns * read_size // LINE
                # The last tiles of a strip prefetch the first of the strip below, unless the item
                # has every row, since the next one is then beside it.
                wrapped = ahead
                if 0 < ahead < width and first + strip < rows and bottom - top < rows:
                    below = m.entry(row_source, first + strip) - m.entry(row_source, first)
                    wrapped += below - width
                for next_column in range(left, right, lanes):
                    column = min(next_column, right - lanes)
                    read = source + column * read_size
                    lead = ahead if (right - column) * read_size > ahead else wrapped
                    if staged:
                        writes, to = stage + (column - left) * pitch - top * write_size, table
                    else:
                        writes, to = target, column_target + 8 * column
                    for next_row in range(first, min(first + strip, bottom), lanes):
                        row = min(next_row, bottom - lanes)
                        out, at = writes + row * write_size, row_source + 8 * row
                        if sequential:
                            prefetch_pages(source, line, tile_lines)
                            line += tile_lines
                        scale = scales + row * down + column * across
                        v.transpose_tile(
                            cast, lanes, ragged, read, at, out, to, scale, down, whole, lead
                        )
            if staged:
                places = column_target + 8 * left
                _stream_columns(stage, pitch, target + top * write_size, places, right - left)
        if staged:
            m.call("free", (table,))

    return kernel


@m.inlined
def _stream_columns(stage: int, pitch: int, target: int, table: int, count: int) -> None:
    """Copy columns of `pitch` bytes from `stage` to the offsets in `table`, around the cache."""
    column = 0
    while column < count and m.entry(table, column) != ABSENT:
        read, offset, length = stage + column * pitch, m.entry(table, column), 0
        while column < count and m.entry(table, column) == offset + length:
            column, length = column + 1, length + pitch
        write = target + offset
        head = min(-write % LINE, length)
        tail = length - (length - head) % LINE
        for k in range(head, tail, LINE):
            v.move(_BYTES, LINE, read + k, write + k, 0, True)
        m.copy_bytes(read, write, head)
        m.copy_bytes(read + tail, write + tail, length - tail)


def unblock(variant: Variant) -> Kernel:
    """Transpose a run of rows that are one vector each, and follow one another in the source.

    Tiles are taken from several places in turn, since reading is what takes the time.
    """
    cast, lanes, ragged = CASTS.index(variant.cast), variant.lanes, int(variant.ragged)
    pitch, write_size = lanes * variant.cast.source_size, variant.cast.target_size
    tile, places, lead = lanes * pitch, tuning().unblock_streams, tuning().unblock_lead
    has_channels = variant.cast.scales != "tensor"

    def kernel(job: int, start: int, stop: int) -> None:
        columns, tiles = tables(job)[3], header(job, RUN) // lanes
        down = scale_pitches(job, has_channels)[2]
        length = -(-tiles // places) | 1  # odd, since streams in step would share cache sets
        rows = m.reserve(8 * lanes)
        for k in range(lanes):
            m.set_entry(rows, k, k * pitch)
        for item in range(start, stop):
            source, target, scales, _, _, _, _ = locate(job, item)
            whole = streams(job, target, LINE)
            for turn in range(length * places):
                for k in range(turn * (tile // LINE), (turn + 1) * (tile // LINE)):
                    m.prefetch(source + (k % places * length + lead) * tile + k // places * LINE)
                place = turn % places * length + turn // places
                if place < tiles:
                    read, write = source + place * tile, target + place * lanes * write_size
                    scale = scales + place * lanes * down
                    v.transpose_tile(
                        cast, lanes, ragged, read, rows, write, columns, scale, down, whole, 0
                    )

    return kernel


def pixels(variant: Variant) -> Kernel:
    """Copy pixels of a few channels, such as RGB, to a plane for each, or `"interleave"` them."""
    cast, lanes, channels = CASTS.index(variant.cast), variant.lanes, variant.channels
    joins, has_channels = variant.kernel == "interleave", variant.cast.scales != "tensor"
    read_step = variant.cast.source_size * (1 if joins else channels)
    write_size = variant.cast.target_size

    def kernel(job: int, start: int, stop: int) -> None:
        row_source, _, _, column_target = tables(job)
        down, across, _ = scale_pitches(job, has_channels)
        count = header(job, COLUMNS if joins else ROWS)
        for item in range(start, stop):
            source, target, scales, _, _, _, _ = locate(job, item)
            whole = streams(job, target, LINE)
            for following in range(0, count, lanes):
                k = min(following, count - lanes)
                read = source + k * read_step
                if joins:
                    places, scale = column_target + 8 * k, scales + k * across
                    v.join_pixels(
                        cast, channels, read, row_source, target, places, scale, down, whole
                    )
                else:
                    write, scale = target + k * write_size, scales + k * down
                    v.split_pixels(cast, channels, read, write, column_target, scale, across, whole)

    return kernel


KERNELS = {
    **{make.__name__: make for make in (elements, short_runs, long_runs, transpose, unblock)},
    "rows": gathered_rows,
    "staged": transpose,
    "deinterleave": pixels,
    "interleave": pixels,
}
