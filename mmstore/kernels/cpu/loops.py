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
def _by_rows(job: int, item: int) -> int:
    """Return the item to do in the place of `item`, so as to go across the grid and then down."""
    down, across = header(job, DOWN), header(job, ACROSS)
    place = item % (down * across)
    return item - place + place % across * down + place // across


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
    """Copy square tiles, reading vectors along the rows and writing them along the columns."""
    cast, lanes, ragged = CASTS.index(variant.cast), variant.lanes, int(variant.ragged)
    read_size, write_size = variant.cast.source_size, variant.cast.target_size
    strip, tile_lines = max(STRIP, lanes), max(1, lanes * lanes * read_size // LINE)
    has_channels = variant.cast.scales != "tensor"

    def kernel(job: int, start: int, stop: int) -> None:
        row_source, _, _, column_target = tables(job)
        rows, columns = header(job, ROWS), header(job, COLUMNS)
        down, across, _ = scale_pitches(job, has_channels)
        sequential, ahead = header(job, SEQUENTIAL) != 0, header(job, AHEAD)
        for item in range(start, stop):
            source, target, scales, top, bottom, left, right = locate(job, item)
            top, left = min(top, rows - lanes), min(left, columns - lanes)
            whole, width = streams(job, target, lanes * write_size), (right - left) * read_size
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
                    read, to = source + column * read_size, column_target + 8 * column
                    lead = ahead if (right - column) * read_size > ahead else wrapped
                    for next_row in range(first, min(first + strip, bottom), lanes):
                        row = min(next_row, bottom - lanes)
                        out, at = target + row * write_size, row_source + 8 * row
                        if sequential:
                            prefetch_pages(source, line, tile_lines)
                            line += tile_lines
                        scale = scales + row * down + column * across
                        v.transpose_tile(
                            cast, lanes, ragged, read, at, out, to, scale, down, whole, lead
                        )

    return kernel


def staged(variant: Variant) -> Kernel:
    """Transpose each work item into a buffer, from which its columns stream to a large target.

    Both buffers of the repack then meet memory in long runs, at any alignment. Between two tiles it
    prefetches part of the next strip and streams part of the last item, so that reading, shuffling
    and writing all overlap.
    """
    cast, lanes, ragged = CASTS.index(variant.cast), variant.lanes, int(variant.ragged)
    read_size, write_size = variant.cast.source_size, variant.cast.target_size
    height = min(lanes, max(8, 16 // write_size))
    reads, writes = (-(-height * lanes * size // LINE) for size in (read_size, write_size))
    has_channels = variant.cast.scales != "tensor"

    def kernel(job: int, start: int, stop: int) -> None:
        row_source, _, _, column_target = tables(job)
        rows, columns = header(job, ROWS), header(job, COLUMNS)
        down, across, _ = scale_pitches(job, has_channels)
        memory = m.call("malloc", (LINE + 2 * STAGE_BYTES,))
        if not memory:
            m.publish(job, STATUS, NO_MEMORY)  # atomic, since other threads may fail too
            return
        drain = m.reserve(8 * _DRAIN_WORDS)
        _start_drain(drain, 0, 0, 0, 0, 0, 0)
        for item in range(start, stop):
            source, target, scales, top, bottom, left, right = locate(job, _by_rows(job, item))
            top, left = min(top, rows - height), min(left, columns - lanes)
            following = _by_rows(job, min(item + 1, stop - 1))
            later, _, _, later_top, _, later_left, _ = locate(job, following)
            stage = (memory + LINE - 1 & -LINE) + item % 2 * STAGE_BYTES
            length, width = (bottom - top) * write_size, (right - left) * read_size
            pitch = length + header(job, AHEAD)
            for next_row in range(top, bottom, height):
                row = min(next_row, bottom - height)
                ahead, wanted, part = source + left * read_size, row + height, 0
                if wanted == bottom:
                    ahead, wanted = later + later_left * read_size, later_top
                for next_column in range(left, right, lanes):
                    budget = reads * LINE
                    while budget > 0:
                        line = ahead + m.entry(row_source, min(wanted, rows - 1))
                        while budget > 0 and part < width:
                            m.prefetch(line + part)
                            part, budget = part + LINE, budget - LINE
                        if part >= width:
                            wanted, part = wanted + 1, 0
                    _drain(drain, writes)
                    column = min(next_column, right - lanes)
                    read, at = source + column * read_size, row_source + 8 * row
                    out = stage + (column - left) * pitch + (row - top) * write_size
                    scale = scales + row * down + column * across
                    v.transpose_band(cast, lanes, height, ragged, read, at, out, pitch, scale, down)
            _drain(drain, STAGE_BYTES)
            places = column_target + 8 * left
            _start_drain(
                drain, stage, pitch, length, target + top * write_size, places, right - left
            )
        _drain(drain, STAGE_BYTES)
        m.call("free", (memory,))

    return kernel


# A drain streams staged columns to the target, a few lines at a time. Its words say where the
# columns that it has not begun are, and what is left of the run that it has.
_DRAIN_WORDS = 9
_STAGE, _PITCH, _LENGTH, _TARGET, _PLACES, _COUNT, _READ, _WRITE, _LINES = range(_DRAIN_WORDS)


@inlined
def _start_drain(
    drain: int, stage: int, pitch: int, length: int, target: int, places: int, count: int
) -> None:
    """Give a drain `count` columns of `length` bytes, for the offsets in the table `places`."""
    for field, value in ((_STAGE, stage), (_PITCH, pitch), (_LENGTH, length), (_TARGET, target)):
        m.set_entry(drain, field, value)
    m.set_entry(drain, _PLACES, places)
    m.set_entry(drain, _COUNT, count)
    m.set_entry(drain, _LINES, 0)


@inlined
def _drain(drain: int, lines: int) -> None:
    """Stream up to so many whole `lines`."""
    while lines and (m.entry(drain, _LINES) or _begin_run(drain)):
        read, write = m.entry(drain, _READ), m.entry(drain, _WRITE)
        count = min(lines, m.entry(drain, _LINES))
        for k in range(0, count * LINE, LINE):
            v.move(_BYTES, LINE, read + k, write + k, 0, True)
        m.set_entry(drain, _READ, read + count * LINE)
        m.set_entry(drain, _WRITE, write + count * LINE)
        m.set_entry(drain, _LINES, m.entry(drain, _LINES) - count)
        lines -= count


@inlined
def _begin_run(drain: int) -> bool:
    """Take the next columns that are adjacent, if any, and copy the parts of lines at each end."""
    read, places, count = m.entry(drain, _STAGE), m.entry(drain, _PLACES), m.entry(drain, _COUNT)
    if not count or m.entry(places, 0) == ABSENT:
        return False
    offset, pitch, length = m.entry(places, 0), m.entry(drain, _PITCH), m.entry(drain, _LENGTH)
    taken = 1
    while pitch == length and taken < count and m.entry(places, taken) == offset + taken * pitch:
        taken += 1
    write, length = m.entry(drain, _TARGET) + offset, taken * length
    if (write | length) % LINE:  # a store that must wait for its line holds up all later ones
        later = m.entry(drain, _TARGET) + m.entry(places, min(taken + 1, count - 1))
        m.prefetch_near(later)
        m.prefetch_near(later + length - 1)
    head = min(-write % LINE, length)
    tail = length - (length - head) % LINE
    m.copy_bytes(read, write, head)
    m.copy_bytes(read + tail, write + tail, length - tail)
    m.set_entry(drain, _STAGE, read + taken * pitch)
    m.set_entry(drain, _PLACES, places + 8 * taken)
    m.set_entry(drain, _COUNT, count - taken)
    m.set_entry(drain, _READ, read + head)
    m.set_entry(drain, _WRITE, write + head)
    m.set_entry(drain, _LINES, (tail - head) // LINE)
    return True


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


def deinterleave(variant: Variant) -> Kernel:
    """Copy pixels of a few channels, such as RGB, to a plane for each."""
    cast, lanes, channels = CASTS.index(variant.cast), variant.lanes, variant.channels
    read_step, write_size = channels * variant.cast.source_size, variant.cast.target_size
    has_channels = variant.cast.scales != "tensor"
    turn = 4 * lanes  # stores around the cache are slow if each goes to another plane

    def kernel(job: int, start: int, stop: int) -> None:
        planes, count = tables(job)[3], header(job, ROWS)
        down, across, _ = scale_pitches(job, has_channels)
        for item in range(start, stop):
            source, target, scales, _, _, _, _ = locate(job, item)
            whole = streams(job, target, LINE)
            for following in range(0, count, turn):
                k = min(following, count - lanes)
                read, write, scale = (
                    source + k * read_step,
                    target + k * write_size,
                    scales + k * down,
                )
                for part in range(0, turn * read_step, LINE):
                    m.prefetch(read + part + PAGE)
                v.split_pixels(
                    cast, channels, min(turn, count - k), read, write, planes, scale, across, whole
                )

    return kernel


def interleave(variant: Variant) -> Kernel:
    """Copy a few planes to pixels that have a channel from each."""
    cast, lanes, channels = CASTS.index(variant.cast), variant.lanes, variant.channels
    read_size, has_channels = variant.cast.source_size, variant.cast.scales != "tensor"

    def kernel(job: int, start: int, stop: int) -> None:
        planes, _, _, column_target = tables(job)
        down, across, _ = scale_pitches(job, has_channels)
        count = header(job, COLUMNS)
        for item in range(start, stop):
            source, target, scales, _, _, _, _ = locate(job, item)
            whole = streams(job, target, LINE)
            for following in range(0, count, lanes):
                k = min(following, count - lanes)
                read, at, scale = source + k * read_size, column_target + 8 * k, scales + k * across
                v.join_pixels(cast, channels, read, planes, target, at, scale, down, whole)

    return kernel


KERNELS = {
    make.__name__: make
    for make in (
        elements,
        short_runs,
        long_runs,
        transpose,
        staged,
        unblock,
        deinterleave,
        interleave,
    )
} | {"rows": gathered_rows}
