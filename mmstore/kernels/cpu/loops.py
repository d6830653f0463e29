"""The kernels, as Numba source. Each function here returns one, with its constants bound.

A kernel does the work items `start` to `stop` of a job, at least one. The whole program is repeated
at each of the job's bases. Kernels trust their arguments, which `executor` checks.

Where a vector does not divide a length, the last one overlaps the one before, so nothing is masked.
"""

import numpy as np

from mmstore.kernels.cpu import intrinsics as m
from mmstore.kernels.cpu import moves, tiles
from mmstore.kernels.cpu.jobs import header, locate, prefetch_pages, scale_pitches, streams, tables
from mmstore.kernels.cpu.program import (
    ABSENT,
    AHEAD,
    CASTS,
    COLUMNS,
    DST,
    INDEX_STEP,
    INDICES,
    LINE,
    PAGE,
    PLACES,
    ROWS,
    RUN,
    SCALE,
    SEQUENTIAL,
    SOURCE,
    SRC,
    STREAM,
    STRIP,
    TARGET,
    Kernel,
    Variant,
)
from mmstore.kernels.cpu.staged import staged
from mmstore.kernels.cpu.tuning import tuning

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
                    moves.move(
                        cast, lanes, read + k * read_size, write + k * write_size, scale, False
                    )
                done += stretch
            _prefetch(ahead + done * read_size, is_near)
            _prefetch(ahead + run * read_size - 1, is_near)
            while done < run:
                k = min(done, run - lanes)
                scale = first + k * pitch
                moves.move(cast, lanes, read + k * read_size, write + k * write_size, scale, False)
                done += lanes

    return kernel


@m.inlined
def _prefetch(address: int, is_near: bool) -> None:
    if is_near:
        m.prefetch_near(address)
    else:
        m.prefetch(address)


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
                        moves.clear(cast, place)
                    else:
                        scale = scales + row * down + column * across
                        moves.move(cast, 1, read + offset, place, scale, False)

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
                        moves.move(cast, lanes, reads + read, writes + write, scale, whole)
                    continue
                for row in range(top, bottom):
                    read = reads + m.entry(row_source, row)
                    write = writes + m.entry(row_target, row)
                    k = 0
                    while True:
                        if not sequential:
                            m.prefetch(read + k * read_size + ahead)
                        scale = scales + row * down + column * across + k * along
                        moves.move(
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
                moves.move(cast, lanes, source, target, scale, False)
            while done + pages * page <= run:
                for first in range(done, done + page, lanes):
                    for k in range(first, first + pages * page, page):
                        read, write = source + k * read_size, target + k * write_size
                        for part in range(0, read_bytes, LINE):
                            m.prefetch(read + part + pages * PAGE)
                        moves.move(cast, lanes, read, write, scale + k * along, whole)
                done += pages * page
            while done + lanes <= run:
                read, write = source + done * read_size, target + done * write_size
                for part in range(0, read_bytes, LINE):
                    m.prefetch(read + part + ahead)
                moves.move(cast, lanes, read, write, scale + done * along, whole)
                done += lanes
            if done < run:
                k = run - lanes
                read, write = source + k * read_size, target + k * write_size
                moves.move(cast, lanes, read, write, scale + k * along, False)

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
                        tiles.transpose_tile(
                            cast, lanes, ragged, read, at, out, to, scale, down, whole, lead
                        )

    return kernel


def unblock(variant: Variant) -> Kernel:
    """Transpose a run of rows that are one vector each, and follow one another in the source.

    Tiles are taken from several places in turn, since reading is what takes the time.
    """
    cast, lanes, ragged = CASTS.index(variant.cast), variant.lanes, int(variant.ragged)
    pitch, write_size = lanes * variant.cast.source_size, variant.cast.target_size
    tile, places, lead = lanes * pitch, tuning().unblock_streams, tuning().unblock_lead
    has_channels = variant.cast.scales != "tensor"

    def kernel(job: int, start: int, stop: int) -> None:
        columns, count = tables(job)[3], header(job, RUN) // lanes
        down = scale_pitches(job, has_channels)[2]
        length = -(-count // places) | 1  # odd, since streams in step would share cache sets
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
                if place < count:
                    read, write = source + place * tile, target + place * lanes * write_size
                    scale = scales + place * lanes * down
                    tiles.transpose_tile(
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
                tiles.split_pixels(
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
                tiles.join_pixels(cast, channels, read, planes, target, at, scale, down, whole)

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
