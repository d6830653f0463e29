"""The kernels, as Numba source. Each function here returns one, with its constants bound.

A kernel does the work items `start` to `stop` of a program, at least one. The whole program is
repeated at each of `bases`. If `stream`, the target is too large for the cache, and aligned stores
go around it. Kernels trust their arguments, which `executor` checks.

Where a vector does not divide a length, the last one overlaps the one before, so nothing is masked.
"""

from typing import TypeVar

from numba import njit

from mmstore.kernels.cpu import vectors as v
from mmstore.kernels.cpu.program import (
    ABSENT,
    ACROSS,
    AHEAD,
    ALIGNED,
    CASTS,
    COLUMNS,
    DOWN,
    ITEM_COLUMNS,
    ITEM_ROWS,
    LINE,
    MOVES,
    PAGE,
    ROWS,
    RUN,
    SEQUENTIAL,
    SOURCE,
    STAGE_BYTES,
    STREAMS,
    STRIP,
    TABLES,
    TARGET,
    Bases,
    Kernel,
    Variant,
)
from mmstore.layout.dtypes import Array

_BYTES = CASTS.index(MOVES[1])

_Function = TypeVar("_Function")


def _helper(function: _Function) -> _Function:
    """Compile `function` for kernels to call, without the wrappers that Python would need."""
    options = {"error_model": "numpy", "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    compiled: _Function = njit(forceinline=True, **options)(function)
    return compiled


@_helper
def _divide(index: int, count: int) -> tuple[int, int]:
    """Return `divmod`, whose cost would show where items are short rows of a batch."""
    return (index, 0) if count == 1 else (index // count, index % count)


@_helper
def _locate(program: Array, bases: Bases, item: int) -> tuple[int, int, int, int, int, int]:
    """Return the source and target offsets of an item's grid, and its rows and columns."""
    rows, columns = program[ROWS], program[COLUMNS]
    height, width = program[ITEM_ROWS], program[ITEM_COLUMNS]
    index, down = _divide(item, program[DOWN])
    index, across = _divide(index, program[ACROSS])
    source, target, top, left = program[SOURCE], program[TARGET], down * height, across * width
    for k in range(TABLES + 2 * (rows + columns), len(program), 3):
        index, place = _divide(index, program[k])
        source += place * program[k + 1]
        target += place * program[k + 2]
    indices, step, places = bases
    source += indices[index] * step
    target += places[index]
    return source, target, top, min(top + height, rows), left, min(left + width, columns)


@_helper
def _tables(program: Array) -> tuple[int, int, int, int]:
    """Return the addresses of the row source, row target, column source and column target."""
    first, rows, columns = v.address(program) + 8 * TABLES, program[ROWS], program[COLUMNS]
    return first, first + 8 * rows, first + 16 * rows, first + 16 * rows + 8 * columns


@_helper
def _prefetch_pages(start: int, first: int, count: int) -> None:
    """Prefetch lines of a sequential read, reordered so that several pages load side by side."""
    lines = PAGE // LINE
    for n in range(first + STREAMS * lines, first + STREAMS * lines + count):
        line = (n & -STREAMS * lines) + (n & STREAMS - 1) * lines + (n // STREAMS & lines - 1)
        v.prefetch(start + line * LINE)


@_helper
def _prefetch_rows(start: int, table: int, count: int) -> None:
    for row in range(count):
        v.prefetch(start + v.entry(table, row))


@_helper
def _stream_columns(stage: int, pitch: int, target: int, table: int, count: int) -> None:
    """Copy columns of `pitch` bytes from `stage` to the offsets in `table`, around the cache."""
    column = 0
    while column < count and v.entry(table, column) != ABSENT:
        read, offset, length = stage + column * pitch, v.entry(table, column), 0
        while column < count and v.entry(table, column) == offset + length:
            column, length = column + 1, length + pitch
        write = target + offset
        head = min(-write % LINE, length)
        tail = length - (length - head) % LINE
        for k in range(head, tail, LINE):
            v.move(_BYTES, LINE, read + k, write + k, 1.0, True)
        v.copy_bytes(read, write, head)
        v.copy_bytes(read + tail, write + tail, length - tail)


def elements(variant: Variant) -> Kernel:
    """Copy each cell as one element."""
    cast = CASTS.index(variant.cast)

    def kernel(
        src: Array,
        dst: Array,
        program: Array,
        bases: Bases,
        scale: float,
        stream: bool,
        start: int,
        stop: int,
    ) -> None:
        row_source, row_target, column_source, column_target = _tables(program)
        for item in range(start, stop):
            source, target, top, bottom, left, right = _locate(program, bases, item)
            for column in range(left, right):
                read = v.address(src) + source + v.entry(column_source, column)
                write = v.address(dst) + target + v.entry(column_target, column)
                for row in range(top, bottom):
                    offset, place = v.entry(row_source, row), write + v.entry(row_target, row)
                    if offset == ABSENT:
                        v.clear(cast, place)
                    else:
                        v.move(cast, 1, read + offset, place, scale, False)

    return kernel


def short_runs(variant: Variant) -> Kernel:
    """Copy each cell as a contiguous run of at least one vector."""
    cast, lanes = CASTS.index(variant.cast), variant.lanes
    read_size, write_size = variant.cast.source_size, variant.cast.target_size

    def kernel(
        src: Array,
        dst: Array,
        program: Array,
        bases: Bases,
        scale: float,
        stream: bool,
        start: int,
        stop: int,
    ) -> None:
        row_source, row_target, column_source, column_target = _tables(program)
        last, ahead, cell = program[RUN] - lanes, program[AHEAD], program[RUN] * read_size
        sequential = stream and program[SEQUENTIAL] != 0
        for item in range(start, stop):
            source, target, top, bottom, left, right = _locate(program, bases, item)
            source, target = source + v.address(src), target + v.address(dst)
            whole = stream and program[ALIGNED] != 0 and target % (lanes * write_size) == 0
            line, lines = top * program[COLUMNS] * cell // LINE, (bottom - top) * cell // LINE
            for column in range(left, right):
                reads = source + v.entry(column_source, column)
                writes = target + v.entry(column_target, column)
                if sequential:
                    _prefetch_pages(source, line + column * lines, lines)
                if not last and (sequential or not stream):  # the cells of a blocked layout
                    for row in range(top, bottom):
                        read, write = v.entry(row_source, row), v.entry(row_target, row)
                        v.move(cast, lanes, reads + read, writes + write, scale, whole)
                    continue
                for row in range(top, bottom):
                    read = reads + v.entry(row_source, row)
                    write = writes + v.entry(row_target, row)
                    k = 0
                    while True:
                        if not sequential:
                            v.prefetch(read + k * read_size + ahead)
                        v.move(
                            cast, lanes, read + k * read_size, write + k * write_size, scale, whole
                        )
                        if k == last:
                            break
                        k = min(k + lanes, last)
        if stream:
            v.fence()

    return kernel


def long_runs(variant: Variant) -> Kernel:
    """Copy one run of many cache lines for each work item, with its stores aligned."""
    cast, lanes = CASTS.index(variant.cast), variant.lanes
    read_size, write_size = variant.cast.source_size, variant.cast.target_size
    page, read_bytes = PAGE // read_size, lanes * read_size

    def kernel(
        src: Array,
        dst: Array,
        program: Array,
        bases: Bases,
        scale: float,
        stream: bool,
        start: int,
        stop: int,
    ) -> None:
        run = program[RUN]
        lead = 1 + PAGE // (run * read_size)
        for item in range(start, stop):
            source, target, _, _, _, _ = _locate(program, bases, item)
            # The hardware cannot guess where later runs are, as in a shuffled batch.
            ahead = _locate(program, bases, min(item + lead, stop - 1))[0] - source
            source, target = source + v.address(src), target + v.address(dst)
            whole, done = stream and target % write_size == 0, -target % LINE // write_size
            if done:
                v.move(cast, lanes, source, target, scale, False)
            while done + STREAMS * page <= run:
                for first in range(done, done + page, lanes):
                    for k in range(first, first + STREAMS * page, page):
                        read = source + k * read_size
                        for part in range(0, read_bytes, LINE):
                            v.prefetch(read + part + STREAMS * PAGE)
                        v.move(cast, lanes, read, target + k * write_size, scale, whole)
                done += STREAMS * page
            while done + lanes <= run:
                read = source + done * read_size
                for part in range(0, read_bytes, LINE):
                    v.prefetch(read + part + ahead)
                v.move(cast, lanes, read, target + done * write_size, scale, whole)
                done += lanes
            if done < run:
                k = run - lanes
                v.move(cast, lanes, source + k * read_size, target + k * write_size, scale, False)
        if stream:
            v.fence()

    return kernel


def transpose(variant: Variant) -> Kernel:
    """Copy square tiles, reading vectors along the rows and writing them along the columns."""
    cast, lanes, ragged = CASTS.index(variant.cast), variant.lanes, int(variant.ragged)
    read_size, write_size = variant.cast.source_size, variant.cast.target_size
    strip, tile_lines = max(STRIP, lanes), max(1, lanes * lanes * read_size // LINE)

    def kernel(
        src: Array,
        dst: Array,
        program: Array,
        bases: Bases,
        scale: float,
        stream: bool,
        start: int,
        stop: int,
    ) -> None:
        row_source, _, _, column_target = _tables(program)
        rows, columns, ahead = program[ROWS], program[COLUMNS], program[AHEAD]
        sequential = program[SEQUENTIAL] != 0
        for item in range(start, stop):
            source, target, top, bottom, left, right = _locate(program, bases, item)
            source, target = source + v.address(src), target + v.address(dst)
            whole = stream and program[ALIGNED] != 0 and target % (lanes * write_size) == 0
            for first in range(top, bottom, strip):
                line = first * columns * read_size // LINE
                for next_column in range(left, right, lanes):
                    column = min(next_column, columns - lanes)
                    read, to = source + column * read_size, column_target + 8 * column
                    for next_row in range(first, min(first + strip, bottom), lanes):
                        row = min(next_row, rows - lanes)
                        write, at = target + row * write_size, row_source + 8 * row
                        if stream:
                            if sequential:
                                _prefetch_pages(source, line, tile_lines)
                                line += tile_lines
                            else:
                                _prefetch_rows(read + ahead, at, lanes)
                        v.transpose_tile(cast, lanes, ragged, read, at, write, to, scale, whole)
        if stream:
            v.fence()

    return kernel


def staged(variant: Variant) -> Kernel:
    """Transpose each work item into a buffer, and stream that to a target that is not aligned."""
    cast, lanes, ragged = CASTS.index(variant.cast), variant.lanes, int(variant.ragged)
    read_size, write_size = variant.cast.source_size, variant.cast.target_size
    strip, tile_lines = max(STRIP, lanes), max(1, lanes * lanes * read_size // LINE)

    def kernel(
        src: Array,
        dst: Array,
        program: Array,
        bases: Bases,
        scale: float,
        stream: bool,
        start: int,
        stop: int,
    ) -> None:
        row_source, _, _, column_target = _tables(program)
        rows, columns, ahead = program[ROWS], program[COLUMNS], program[AHEAD]
        sequential = program[SEQUENTIAL] != 0
        to = v.allocate(8 * lanes + LINE + STAGE_BYTES)  # a table of columns, and then the stage
        if not to:
            raise MemoryError
        stage = to + 8 * lanes + LINE - 1 & -LINE
        for item in range(start, stop):
            source, target, top, bottom, left, right = _locate(program, bases, item)
            source, target = source + v.address(src), target + v.address(dst)
            top, left = min(top, rows - lanes), min(left, columns - lanes)
            pitch = (bottom - top) * write_size
            for k in range(lanes):
                v.set_entry(to, k, k * pitch)
            for first in range(top, bottom, strip):
                line = first * columns * read_size // LINE
                for next_column in range(left, right, lanes):
                    column = min(next_column, right - lanes)
                    read = source + column * read_size
                    for next_row in range(first, min(first + strip, bottom), lanes):
                        row = min(next_row, bottom - lanes)
                        write = stage + (column - left) * pitch + (row - top) * write_size
                        at = row_source + 8 * row
                        if sequential:
                            _prefetch_pages(source, line, tile_lines)
                            line += tile_lines
                        else:
                            _prefetch_rows(read + ahead, at, lanes)
                        v.transpose_tile(cast, lanes, ragged, read, at, write, to, scale, False)
            places = column_target + 8 * left
            _stream_columns(stage, pitch, target + top * write_size, places, right - left)
        v.release(to)
        v.fence()

    return kernel


def deinterleave(variant: Variant) -> Kernel:
    """Copy rows of a few channels, such as RGB pixels, to one plane for each channel."""
    cast, lanes, channels = CASTS.index(variant.cast), variant.lanes, variant.channels
    pixel, write_size = channels * variant.cast.source_size, variant.cast.target_size

    def kernel(
        src: Array,
        dst: Array,
        program: Array,
        bases: Bases,
        scale: float,
        stream: bool,
        start: int,
        stop: int,
    ) -> None:
        planes, pixels = _tables(program)[3], program[ROWS]
        for item in range(start, stop):
            source, target, top, bottom, _, _ = _locate(program, bases, item)
            source, target = source + v.address(src), target + v.address(dst)
            whole = stream and program[ALIGNED] != 0 and target % LINE == 0
            for following in range(top, bottom, lanes):
                k = min(following, pixels - lanes)
                read, write = source + k * pixel, target + k * write_size
                v.split_channels(cast, lanes, channels, read, write, planes, scale, whole)
        if stream:
            v.fence()

    return kernel


def interleave(variant: Variant) -> Kernel:
    """Copy a few planes to pixels that have one channel from each."""
    cast, lanes, channels = CASTS.index(variant.cast), variant.lanes, variant.channels
    read_size, pixel = variant.cast.source_size, channels * variant.cast.target_size

    def kernel(
        src: Array,
        dst: Array,
        program: Array,
        bases: Bases,
        scale: float,
        stream: bool,
        start: int,
        stop: int,
    ) -> None:
        planes, pixels = _tables(program)[0], program[COLUMNS]
        for item in range(start, stop):
            source, target, _, _, left, right = _locate(program, bases, item)
            source, target = source + v.address(src), target + v.address(dst)
            whole = stream and program[ALIGNED] != 0 and target % LINE == 0
            for following in range(left, right, lanes):
                k = min(following, pixels - lanes)
                read, write = source + k * read_size, target + k * pixel
                v.join_channels(cast, lanes, channels, read, write, planes, scale, whole)
        if stream:
            v.fence()

    return kernel


KERNELS = {
    make.__name__: make
    for make in (elements, short_runs, long_runs, transpose, staged, deinterleave, interleave)
}
