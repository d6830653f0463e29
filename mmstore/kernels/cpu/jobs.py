"""How a kernel finds its work in a job and its program, as Numba source."""

from mmstore.kernels.cpu import intrinsics as m
from mmstore.kernels.cpu.intrinsics import I64, Builder, Value, inlined, operation, word
from mmstore.kernels.cpu.program import (
    ACROSS,
    ALIGNED,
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
    PAGE,
    PLACES,
    PROGRAM,
    ROW_PITCH,
    ROWS,
    RUN_PITCH,
    SCALE,
    SOURCE,
    SRC,
    STREAM,
    STREAMS,
    TABLES,
    TARGET,
)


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
