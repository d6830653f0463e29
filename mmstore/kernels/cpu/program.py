"""The data that drives a kernel. Shapes are data, so a new shape compiles nothing.

A kernel sweeps a grid of rows and columns, once for each step of some outer loops. A cell's offset
in either buffer is the sum of its row's and its column's. A program is one int64 array: a `Header`,
four tables (row source, row target, column source and column target offsets), and then the count,
source step, target step and scale step of each outer loop. All offsets are in bytes.

Where channels have their own scales, a word for each follows: a float32 scale and zero point. They
are repeated as need be, so that the cells of a vector find theirs side by side.

A kernel is a C function of the address of a job, which gives a program its buffers, and of the
range of work items to do.
"""

from collections.abc import Callable
from typing import Literal, NamedTuple, TypeAlias, get_args

from mmstore.layout.dtypes import Array

# Where a program is repeated: int64 source indices, the bytes in one, and int64 target offsets.
Bases: TypeAlias = tuple[Array, int, Array]
Gather: TypeAlias = Callable[[Array, Array, Array], None]  # takes `src`, `dst` and such indices
Kernel: TypeAlias = Callable[[int, int, int], None]
Scales: TypeAlias = Literal["tensor", "vector", "element"]

LINE = 64  # bytes in a cache line, and in the widest vector
PAGE = 4096
SLOT = 2 * LINE  # keeps threads' words apart, since CPUs fetch lines in pairs
SHARE_BYTES = 1 << 16  # the least, read plus written, that is worth handing to another thread
# One sequential read stream gets about half of memory's speed, so kernels read this many at once.
STREAMS = 8
STRIP = 32  # rows that are read side by side; the hardware prefetches no more streams than this
STAGE_BYTES = 9 << 15  # each of a thread's two buffers for a staged transpose, at the most
# In place of a row's source offset: write zeros. Of a column's target offset: write nothing.
ABSENT = -1


class Header(NamedTuple):
    """The first words of a program."""

    source: int  # the offsets at which the outer loops start
    target: int
    rows: int
    columns: int
    run: int  # elements in a cell, contiguous in the target
    down: int  # how many work items the grid has each way; they are the unit that threads share
    across: int
    item_bytes: int  # what one of them reads and writes, on average
    length: int  # of the program without its scales, in words
    item_rows: int  # the part of the grid in a work item
    item_columns: int
    ahead: int  # how far past each read to prefetch; if staged, the gap between staged columns
    sequential: int  # whether the grid reads the source as one stream
    aligned: int  # whether every store is aligned if the grid's first is
    row_pitch: int  # from one scale to that of the next row, column, and element of a cell
    column_pitch: int
    run_pitch: int
    # A schedule leaves these to whoever runs it.
    kernel: int = 0  # its address
    scale: int = 0  # the bits of a float64, or the address of the channels' scales
    stream: int = 0  # whether aligned stores go around the cache


TABLES = len(Header._fields)
SOURCE, TARGET, ROWS, COLUMNS, RUN, DOWN, ACROSS, ITEM_BYTES, LENGTH = range(9)
ITEM_ROWS, ITEM_COLUMNS, AHEAD, SEQUENTIAL, ALIGNED = range(9, 14)
ROW_PITCH, COLUMN_PITCH, RUN_PITCH, KERNEL, SCALE, STREAM = range(14, TABLES)
LOOP_WORDS = 4

# The words of a job: the addresses of a program and its buffers, its `Bases`, and a status.
JOB_WORDS = 7
PROGRAM, SRC, DST, INDICES, INDEX_STEP, PLACES, STATUS = range(JOB_WORDS)
DONE, OVERLAP, NO_MEMORY = range(3)


class Cast(NamedTuple):
    """What a kernel does to each element: convert between two dtypes, or move `"bits"`."""

    source: str
    target: str
    source_size: int
    target_size: int
    numbers: int = 1  # in an element; several that stay side by side can be moved as one
    # What has a scale of its own, and a zero point too unless that is the whole tensor.
    scales: Scales = "tensor"

    def times(self, count: int) -> "Cast":
        """Return the cast of `count` adjacent elements as one."""
        source_size, target_size = count * self.source_size, count * self.target_size
        numbers = 1 if self.source == "bits" else count * self.numbers
        return Cast(self.source, self.target, source_size, target_size, numbers, self.scales)


_SIZES = {"uint8": 1, "int8": 1, "float16": 2, "bfloat16": 2, "float32": 4, "float64": 8}
# Each pair is compiled on first use, so only common ones are listed. NumPy does the others.
_FUSED = [
    *((name, "float32") for name in _SIZES),
    *(("float32", name) for name in ("uint8", "int8", "float16", "bfloat16")),
    ("uint8", "float16"),
    ("uint8", "bfloat16"),
    ("float16", "bfloat16"),
    ("bfloat16", "float16"),
]
MOVES = {size: Cast("bits", "bits", size, size) for size in (1, 2, 4, 8)}
FUSED = {(old, new): Cast(old, new, _SIZES[old], _SIZES[new]) for old, new in _FUSED}
# For the labels of a batch, which NumPy would take longer to start on than the images take.
WIDENED = {
    (old, "int64"): Cast(old, "int64", size, 8) for old, size in (("uint8", 1), ("int32", 4))
}
CASTS = (
    *MOVES.values(),
    *WIDENED.values(),
    *(
        cast._replace(scales=scales).times(count)
        for cast in FUSED.values()
        for count in (1, 2, 4)
        for scales in get_args(Scales)
        if count == 1 or count * cast.target_size <= 4  # the words of oneDNN's dot products
    ),
)


class Variant(NamedTuple):
    """One piece of machine code: a kernel, its cast, and the elements in one of its vectors."""

    kernel: str
    cast: Cast
    lanes: int = 1
    channels: int = 0  # for the kernels that interleave
    ragged: bool = False  # whether a transpose has absent rows or columns
