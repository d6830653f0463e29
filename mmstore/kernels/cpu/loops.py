"""The kernels, as Numba source. Each function here returns one, with its constants bound.

A kernel does the work items `start` to `stop` of a job, at least one. The whole program is repeated
at each of the job's bases. Kernels trust their arguments, which `executor` checks.

Where a vector does not divide a length, the last one overlaps the one before, so nothing is masked.
"""

from mmstore.kernels.cpu import machine as m
from mmstore.kernels.cpu import vectors as v
from mmstore.kernels.cpu.items import header, locate, prefetch_pages, streams, tables
from mmstore.kernels.cpu.processor import copy_streams, unblocking
from mmstore.kernels.cpu.program import (
    ABSENT,
    AHEAD,
    CASTS,
    COLUMNS,
    LINE,
    MOVES,
    NO_MEMORY,
    PAGE,
    ROWS,
    RUN,
    SCALE,
    SEQUENTIAL,
    STAGE_BYTES,
    STATUS,
    STREAM,
    STRIP,
    Kernel,
    Variant,
)
from mmstore.kernels.cpu.rows import rows as gathered_rows
from mmstore.kernels.cpu.tiles import transpose_tile

_BYTES = CASTS.index(MOVES[1])


def elements(variant: Variant) -> Kernel:
    """Copy each cell as one element."""
    cast = CASTS.index(variant.cast)

    def kernel(job: int, start: int, stop: int) -> None:
        row_source, row_target, column_source, column_target = tables(job)
        scale = header(job, SCALE)
        for item in range(start, stop):
            source, target, top, bottom, left, right = locate(job, item)
            for column in range(left, right):
                read = source + m.entry(column_source, column)
                write = target + m.entry(column_target, column)
                for row in range(top, bottom):
                    offset, place = m.entry(row_source, row), write + m.entry(row_target, row)
                    if offset == ABSENT:
                        v.clear(cast, place)
                    else:
                        v.move(cast, 1, read + offset, place, scale, False)

    return kernel


def short_runs(variant: Variant) -> Kernel:
    """Copy each cell as a contiguous run of at least one vector."""
    cast, lanes = CASTS.index(variant.cast), variant.lanes
    read_size, write_size = variant.cast.source_size, variant.cast.target_size

    def kernel(job: int, start: int, stop: int) -> None:
        row_source, row_target, column_source, column_target = tables(job)
        scale, stream, ahead = header(job, SCALE), header(job, STREAM) != 0, header(job, AHEAD)
        last, cell = header(job, RUN) - lanes, header(job, RUN) * read_size
        sequential = stream and header(job, SEQUENTIAL) != 0
        for item in range(start, stop):
            source, target, top, bottom, left, right = locate(job, item)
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
                        v.move(cast, lanes, reads + read, writes + write, scale, whole)
                    continue
                for row in range(top, bottom):
                    read = reads + m.entry(row_source, row)
                    write = writes + m.entry(row_target, row)
                    k = 0
                    while True:
                        if not sequential:
                            m.prefetch(read + k * read_size + ahead)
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
    page, read_bytes, pages = PAGE // read_size, lanes * read_size, copy_streams()

    def kernel(job: int, start: int, stop: int) -> None:
        scale, stream, run = header(job, SCALE), header(job, STREAM) != 0, header(job, RUN)
        lead = 1 + PAGE // (run * read_size)
        for item in range(start, stop):
            source, target, _, _, _, _ = locate(job, item)
            # The hardware cannot guess where later runs are, as in a shuffled batch.
            ahead = locate(job, min(item + lead, stop - 1))[0] - source
            whole, done = stream and target % write_size == 0, -target % LINE // write_size
            if done:
                v.move(cast, lanes, source, target, scale, False)
            while done + pages * page <= run:
                for first in range(done, done + page, lanes):
                    for k in range(first, first + pages * page, page):
                        read = source + k * read_size
                        for part in range(0, read_bytes, LINE):
                            m.prefetch(read + part + pages * PAGE)
                        v.move(cast, lanes, read, target + k * write_size, scale, whole)
                done += pages * page
            while done + lanes <= run:
                read = source + done * read_size
                for part in range(0, read_bytes, LINE):
                    m.prefetch(read + part + ahead)
                v.move(cast, lanes, read, target + done * write_size, scale, whole)
                done += lanes
            if done < run:
                k = run - lanes
                v.move(cast, lanes, source + k * read_size, target + k * write_size, scale, False)

    return kernel


def transpose(variant: Variant) -> Kernel:
    """Copy square tiles, reading vectors along the rows and writing them along the columns.

    The `"staged"` variant is for a large target that is not aligned. It transposes each work item
    into a buffer, and streams that to the target.
    """
    cast, lanes, ragged = CASTS.index(variant.cast), variant.lanes, int(variant.ragged)
    read_size, write_size = variant.cast.source_size, variant.cast.target_size
    strip, tile_lines = max(STRIP, lanes), max(1, lanes * lanes * read_size // LINE)
    staged = variant.kernel == "staged"

    def kernel(job: int, start: int, stop: int) -> None:
        row_source, _, _, column_target = tables(job)
        rows, columns = header(job, ROWS), header(job, COLUMNS)
        scale, stream = header(job, SCALE), header(job, STREAM) != 0
        sequential = stream and header(job, SEQUENTIAL) != 0
        ahead = header(job, AHEAD) if stream and not sequential else 0
        if staged:
            table = m.call("malloc", (8 * lanes + LINE + STAGE_BYTES,))  # and then the stage
            if not table:
                m.set_entry(job, STATUS, NO_MEMORY)
                return
            stage = table + 8 * lanes + LINE - 1 & -LINE
        for item in range(start, stop):
            source, target, top, bottom, left, right = locate(job, item)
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
                    down = m.entry(row_source, first + strip) - m.entry(row_source, first)
                    wrapped += down - width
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
                        transpose_tile(cast, lanes, ragged, read, at, out, to, scale, whole, lead)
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
    tile, (places, lead) = lanes * pitch, unblocking()

    def kernel(job: int, start: int, stop: int) -> None:
        columns, scale, tiles = tables(job)[3], header(job, SCALE), header(job, RUN) // lanes
        length = -(-tiles // places) | 1  # odd, since streams in step would share cache sets
        rows = m.reserve(8 * lanes)
        for k in range(lanes):
            m.set_entry(rows, k, k * pitch)
        for item in range(start, stop):
            source, target, _, _, _, _ = locate(job, item)
            whole = streams(job, target, LINE)
            for turn in range(length * places):
                for k in range(turn * (tile // LINE), (turn + 1) * (tile // LINE)):
                    m.prefetch(source + (k % places * length + lead) * tile + k // places * LINE)
                place = turn % places * length + turn // places
                if place < tiles:
                    read, write = source + place * tile, target + place * lanes * write_size
                    transpose_tile(cast, lanes, ragged, read, rows, write, columns, scale, whole, 0)

    return kernel


def pixels(variant: Variant) -> Kernel:
    """Copy pixels of a few channels, such as RGB, to a plane for each, or `"interleave"` them."""
    cast, lanes, channels = CASTS.index(variant.cast), variant.lanes, variant.channels
    joins = int(variant.kernel == "interleave")
    read_step = variant.cast.source_size * (1 if joins else channels)
    write_step = variant.cast.target_size * (channels if joins else 1)

    def kernel(job: int, start: int, stop: int) -> None:
        row_source, _, _, column_target = tables(job)
        planes, scale = row_source if joins else column_target, header(job, SCALE)
        count = header(job, COLUMNS if joins else ROWS)
        for item in range(start, stop):
            source, target, _, _, _, _ = locate(job, item)
            whole = streams(job, target, LINE)
            for following in range(0, count, lanes):
                k = min(following, count - lanes)
                read, write = source + k * read_step, target + k * write_step
                v.move_pixels(cast, channels, joins, read, write, planes, scale, whole)

    return kernel


KERNELS = {
    **{make.__name__: make for make in (elements, short_runs, long_runs, transpose, unblock)},
    "rows": gathered_rows,
    "staged": transpose,
    "deinterleave": pixels,
    "interleave": pixels,
}
