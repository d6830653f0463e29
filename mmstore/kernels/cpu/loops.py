"""The kernels, as Numba source. Each function here returns one, with its constants bound.

A kernel does the work items `start` to `stop` of a program. The whole program is repeated for each
`(source, target)` pair of offsets in `bases`. If `stream`, the target is too large for the cache,
and aligned stores go around it. Kernels trust their arguments: `executor` checks them.

Where a vector does not divide a length, the last one overlaps the one before, so nothing is masked.
"""

from collections.abc import Callable
from typing import TypeAlias, TypeVar

from numba import njit

from mmstore.kernels.cpu import vectors as v
from mmstore.kernels.cpu.program import (
    ABSENT,
    AHEAD,
    ALIGNED,
    CASTS,
    COLUMNS,
    ITEM_COLUMNS,
    ITEM_ROWS,
    LINE,
    PAGE,
    ROWS,
    RUN,
    SEQUENTIAL,
    SOURCE,
    STREAMS,
    STRIP,
    TABLES,
    TARGET,
    Variant,
)
from mmstore.layout.dtypes import Array

Kernel: TypeAlias = Callable[[Array, Array, Array, Array, float, bool, int, int], None]

_LONG_RUN = 1024  # bytes; in a shorter run the unaligned ends cost more than streaming saves

_Function = TypeVar("_Function")


def _helper(function: _Function) -> _Function:
    """Compile `function` for kernels to call, without the wrappers that Python would need."""
    options = {"error_model": "numpy", "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    compiled: _Function = njit(**options)(function)
    return compiled


@_helper
def _locate(program: Array, bases: Array, item: int) -> tuple[int, int, int, int, int, int]:
    """Return the source and target offsets of an item's grid, and its rows and columns."""
    rows, columns = program[ROWS], program[COLUMNS]
    height, width = program[ITEM_ROWS], program[ITEM_COLUMNS]
    down, across = (rows + height - 1) // height, (columns + width - 1) // width
    top, left = item % down * height, item // down % across * width
    source, target, index = program[SOURCE], program[TARGET], item // down // across
    for k in range(TABLES + 2 * (rows + columns), len(program), 3):
        source += index % program[k] * program[k + 1]
        target += index % program[k] * program[k + 2]
        index //= program[k]
    source += bases[2 * index]
    target += bases[2 * index + 1]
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


def elements(variant: Variant) -> Kernel:
    """Copy each cell as one element."""
    cast = CASTS.index(variant.cast)

    def kernel(
        src: Array,
        dst: Array,
        program: Array,
        bases: Array,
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


def runs(variant: Variant) -> Kernel:
    """Copy each cell as a contiguous run of at least one vector."""
    cast, lanes = CASTS.index(variant.cast), variant.lanes
    read_size, write_size = variant.cast.source_size, variant.cast.target_size
    width, page = lanes * write_size, PAGE // read_size

    def kernel(
        src: Array,
        dst: Array,
        program: Array,
        bases: Array,
        scale: float,
        stream: bool,
        start: int,
        stop: int,
    ) -> None:
        row_source, row_target, column_source, column_target = _tables(program)
        run, ahead = program[RUN], program[AHEAD]
        long = stream and run * write_size >= _LONG_RUN
        for item in range(start, stop):
            source, target, top, bottom, left, right = _locate(program, bases, item)
            source, target = source + v.address(src), target + v.address(dst)
            whole = stream and program[ALIGNED] != 0 and target % width == 0
            for column in range(left, right):
                for row in range(top, bottom):
                    read = source + v.entry(column_source, column) + v.entry(row_source, row)
                    write = target + v.entry(column_target, column) + v.entry(row_target, row)
                    done, bypass = 0, whole
                    if long and write % write_size == 0:
                        done, bypass = -write % width // write_size, True
                        if done:
                            v.move(cast, lanes, read, write, scale, False)
                        while done + STREAMS * page <= run:
                            for first in range(done, done + page, lanes):
                                for k in range(first, first + STREAMS * page, page):
                                    here = read + k * read_size
                                    for line in range(0, lanes * read_size, LINE):
                                        v.prefetch(here + line + STREAMS * PAGE)
                                    v.move(cast, lanes, here, write + k * write_size, scale, True)
                            done += STREAMS * page
                    while done + lanes <= run:
                        here = read + done * read_size
                        v.prefetch(here + ahead)
                        v.move(cast, lanes, here, write + done * write_size, scale, bypass)
                        done += lanes
                    if done < run:
                        here = read + (run - lanes) * read_size
                        v.move(cast, lanes, here, write + (run - lanes) * write_size, scale, False)
        if stream:
            v.fence()

    return kernel


def transpose(variant: Variant) -> Kernel:
    """Copy square tiles, reading vectors along the rows and writing them along the columns."""
    cast, lanes = CASTS.index(variant.cast), variant.lanes
    read_size, write_size = variant.cast.source_size, variant.cast.target_size
    width, band = lanes * write_size, 16 // write_size
    tile_bytes, tile_lines = lanes * width, max(1, lanes * lanes * read_size // LINE)

    def kernel(
        src: Array,
        dst: Array,
        program: Array,
        bases: Array,
        scale: float,
        stream: bool,
        start: int,
        stop: int,
    ) -> None:
        row_source, _, _, column_target = _tables(program)
        rows, columns, ahead = program[ROWS], program[COLUMNS], program[AHEAD]
        strip, sequential = program[STRIP], stream and program[SEQUENTIAL] != 0
        tile = v.stack_space(tile_bytes)
        for item in range(start, stop):
            source, target, top, bottom, left, right = _locate(program, bases, item)
            source, target = source + v.address(src), target + v.address(dst)
            whole = stream and program[ALIGNED] != 0 and target % width == 0
            for first in range(top, bottom, strip):
                line = first * columns * read_size // LINE
                for next_column in range(left, right, lanes):
                    column = min(next_column, columns - lanes)
                    read = source + column * read_size
                    for next_row in range(first, min(first + strip, bottom), lanes):
                        row = min(next_row, rows - lanes)
                        if sequential:
                            _prefetch_pages(source, line, tile_lines)
                            line += tile_lines
                        for k in range(0, lanes, band):
                            table = row_source + 8 * (row + k)
                            v.load_band(cast, lanes, read, table, tile + k * width, scale, ahead)
                        write = target + row * write_size
                        for k in range(band):
                            table = column_target + 8 * (column + k)
                            v.store_columns(cast, lanes, tile + k * width, write, table, whole)
        if stream:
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
        bases: Array,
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
        bases: Array,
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


KERNELS = {make.__name__: make for make in (elements, runs, transpose, deinterleave, interleave)}
