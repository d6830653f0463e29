"""Make the launch of tiles.cu: cut a box into tiles, and lay one out in shared memory.

A box counts in bytes here. A *phase* is an address modulo a chunk, and a *place* is an offset in
the shared memory that holds a tile.
"""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from mmstore.kernels.cuda.program import MAX_AXES, THREADS, Cast, Launch, join_aligned
from mmstore.kernels.plan import Box, Loop
from mmstore.layout.dtypes import Array

CHUNK = 16
_SECTOR = 32  # the least that the card's memory transfers
# Half of this makes the rows of a byte transpose too short, and twice pushes the table out of L1.
_TILE_BYTES = 16384
_SHARED_BYTES = 48000
PADDING = 0x8000  # marks a place, and so limits the places of a padded tile
_ROW_CHUNKS = 4000  # the table has 12 bits for a chunk's number


class Side(NamedTuple):
    """A box in one buffer: the bytes in an element, and the phase of the first."""

    size: int
    phase: int


class Axis(NamedTuple):
    """A loop cut into tiles that are `size` long and start `step` apart."""

    loop: Loop
    size: int
    step: int

    @property
    def reads(self) -> int:
        """The steps of a tile that are not padding."""
        return self.size - self.loop.padding

    @property
    def last(self) -> int:
        """Where the last tile starts, overlapping the one before so as to have the same size."""
        return self.loop.extent - self.size

    @property
    def tiles(self) -> int:
        """How many tiles there are."""
        return -(-self.last // self.step) + 1


class Rows(NamedTuple):
    """A tile in the target: its first `rank` axes make rows of `length` adjacent elements."""

    rank: int
    length: int
    phases: range  # that a row can start at, in elements
    seam: int | None  # the axis along which tiles overlap by a chunk


class Staging(NamedTuple):
    """A tile in shared memory: one strip of `span` source bytes for each index of `across`."""

    span: int
    across: list[int]
    pitches: list[int]  # of every axis
    phases: range  # that the tile's lowest byte can have in the source
    nbytes: int


class Tile(NamedTuple):
    """The form that all tiles of a box have."""

    axes: list[Axis]
    rows: Rows
    staging: Staging
    lowest: int  # the source offset of its lowest byte from its first element


def fit_tile(loops: Sequence[Loop], source: Side, target: Side, *, padded: bool) -> Tile | None:
    """Return the largest tile that fits shared memory, or `None` if the padded loops do not."""
    read, write = source.size, target.size
    elements = 2 * _TILE_BYTES // (read + write)
    room = PADDING if padded else _SHARED_BYTES
    while sizes := _tile_shape(loops, read, write, elements):
        axes, rows = _find_rows(list(map(Axis, loops, sizes, sizes)), target.phase, write)
        lowest = sum([min(0, (axis.reads - 1) * axis.loop.source_step) for axis in axes])
        staging = _stage(axes, source.phase + lowest, read)
        if staging.nbytes <= room and rows.length * write <= _ROW_CHUNKS * CHUNK:
            return Tile(axes, rows, staging, lowest)
        elements //= 2
    return None


def _tile_shape(loops: Sequence[Loop], read: int, write: int, elements: int) -> list[int] | None:
    """Return a tile of about `elements` whose runs of bytes are long in both buffers."""
    # Every tile has the same table, so each must hold the whole of a loop that has padding.
    sizes = [loop.extent if loop.padding else 1 for loop in loops]
    if math.prod(sizes) > elements // 2:
        return None
    in_target = range(len(loops))
    in_source = sorted(in_target, key=lambda k: abs(loops[k].source_step))
    while True:
        choices = []
        for order, run in ((in_source, read), (in_target, write)):
            for k in order:
                run *= sizes[k]
                if sizes[k] < loops[k].extent:
                    grown = loops[k].extent if loops[k].extent <= 3 * sizes[k] else 2 * sizes[k]
                    if math.prod(sizes) // sizes[k] * grown <= 1.25 * elements:
                        choices.append((run, k, grown))
                    break
        if not choices:
            return list(map(_even_out, loops, sizes))
        _, k, sizes[k] = min(choices)  # lengthen the shorter run


def _even_out(loop: Loop, size: int) -> int:
    """Shrink `size` so that the last tile repeats little work, but keep tiles on whole sectors."""
    if size == loop.extent:
        return size
    grain = min(size, _SECTOR // math.gcd(_SECTOR, loop.source_step, loop.target_step))
    tiles = -(-loop.extent // size)
    return -(-loop.extent // (tiles * grain)) * grain


def _phases(start: int, moves: Iterable[int]) -> range:
    """Return every phase that sums of `moves` can lead to from `start`."""
    grain = math.gcd(CHUNK, *moves)
    return range(start % grain, CHUNK, grain)


def _starts(axes: list[Axis]) -> list[tuple[int, Loop]]:
    """Return the distances along each loop that the start of any tile is a sum of."""
    return [(n, axis.loop) for axis in axes if axis.last for n in (axis.step, axis.last)]


def _find_rows(axes: list[Axis], phase: int, write: int) -> tuple[list[Axis], Rows]:
    """Return a tile's rows in the target, and its axes, one of which may have grown."""
    rank, nbytes = 0, write
    for axis in axes:
        if axis.loop.target_step != nbytes:
            break
        rank, nbytes = rank + 1, nbytes * axis.size
        if axis.last:
            break

    def row_phases() -> range:
        moves = [n * loop.target_step for n, loop in _starts(axes)]
        return _phases(phase, moves + [axis.loop.target_step for axis in axes[rank:]])

    seam = None
    if nbytes >= 4 * CHUNK and row_phases()[-1]:
        # Tiles would meet inside a chunk, which each would store element by element. With a
        # chunk of overlap, one of them has it whole.
        seam = rank - 1
        loop, size, step = axes[seam]
        size = min(loop.extent, size + -(-CHUNK // loop.target_step))
        axes = [*axes[:seam], Axis(loop, size, step), *axes[rank:]]
        nbytes = size * loop.target_step
    found = row_phases()
    phases = range(found.start // write, CHUNK // write, found.step // write)
    return axes, Rows(rank, nbytes // write, phases, seam)


def _stage(axes: list[Axis], phase: int, read: int) -> Staging:
    """Lay a tile out in shared memory so that every byte has the same phase in each strip."""
    steps = [axis.loop.source_step for axis in axes]
    phases = _phases(phase, [n * loop.source_step for n, loop in _starts(axes)])
    span = read
    across: list[int] = []
    for k in sorted(range(len(axes)), key=lambda k: abs(steps[k])):
        if axes[k].reads == 1:
            continue
        if across or abs(steps[k]) > span + CHUNK:
            across.append(k)
        else:  # a gap this small is fetched anyway
            span += (axes[k].reads - 1) * abs(steps[k])
    # Strips are fetched as whole chunks, and no two may share one.
    nbytes = span + phases[-1] + (CHUNK - 1) * any(steps[k] % CHUNK for k in across)
    pitches = list(steps)
    for k in across:
        pitch = nbytes + (abs(steps[k]) - nbytes) % CHUNK
        pitches[k] = pitch if steps[k] > 0 else -pitch
        nbytes += (axes[k].reads - 1) * pitch
    return Staging(span, across, pitches, phases, nbytes)


_LINE = 128  # of the cache, and also one row of the banks of shared memory
_WARP = 32
_REACH = 1 << 36  # the table has 36 bits for an offset within a tile
_CHANNEL_REACH = 1 << 32  # and 32 for a channel
_BLOCKS = 1 << 31
_SWIZZLES = np.arange(3, 10)


class Buffers(NamedTuple):
    """All that a launch depends on in the two buffers."""

    source_bytes: int
    source_phase: int
    target_phase: int


class Chunks(NamedTuple):
    """The chunks of a tile's rows, in the order of the table."""

    outer: list[int]  # the axes that count the rows, fastest first
    row: Array  # of each store
    number: Array  # of each store's chunk within its row
    elements: Array  # the index in a row, by phase, chunk and lane


def tile_launch(box: Box, cast: Cast, buffers: Buffers) -> Launch | None:
    """Return the launch that carries out `box`, or `None` if the kernel cannot.

    It cannot if elements are misaligned, if the padded loops do not fit in one tile, or if an
    offset or the grid is too large for its field. The table lacks the channels' `pairs`.
    """
    read, write = cast.source.itemsize, cast.target.itemsize
    if box.blank:  # It fetches nothing, but the kernel still adds the source's phase to places.
        box = box._replace(source=-buffers.source_phase)
    source_phase = buffers.source_phase + box.source
    target_phase = buffers.target_phase + box.target
    if source_phase % read or target_phase % write:
        return None
    loops = box.loops or (Loop(1, 0, write),)
    padded = box.blank or any(loop.padding for loop in loops)
    tile = fit_tile(loops, Side(read, source_phase), Side(write, target_phase), padded=padded)
    if tile is None:
        return None
    axes, rows, staging, lowest = tile

    grid = [k for k, axis in enumerate(axes) if axis.last]
    blocks = math.prod([axis.tiles for axis in axes])
    reach = sum([(a.size - 1) * max(abs(a.loop.source_step), a.loop.target_step) for a in axes])
    channels = [(axis.reads - 1) * axis.loop.channel_step for axis in axes]
    is_too_wide = reach >= _REACH or sum(map(abs, channels)) >= _CHANNEL_REACH
    if len(grid) > MAX_AXES or blocks >= _BLOCKS or is_too_wide:
        return None

    chunks = _chunks(axes, rows, staging, write)
    stores, gathers, swizzle = _stores(tile, chunks, write)
    fetches = _fetches(axes, staging, swizzle)
    if box.blank:
        stores, fetches = stores | PADDING, fetches[:0]
    phases, row_chunks, _ = gathers.shape
    parts = [np.concatenate([stores, fetches]), _by_load(gathers.astype(np.uint16))]

    words = [box.source + lowest, box.target, buffers.source_bytes]
    words += len(stores), len(fetches), phases * row_chunks
    words += rows.length, row_chunks, rows.phases.step.bit_length() - 1, swizzle
    words += grid.index(rows.seam) if rows.seam in grid else -1, len(grid)
    fields = 9 if cast.per_channel else 7
    for k in grid:
        words += _grid_axis(axes[k])[:fields]
    words += [0] * fields * (MAX_AXES - len(grid))
    if cast.per_channel:
        row_channels, lane_channels = _channels(tile, chunks)
        table, ends = join_aligned([*parts, row_channels, _by_load(lane_channels)])
        first = box.channel + sum([min(0, span) for span in channels])
        words += first, lane_channels.shape[-1] == 1, *ends[-3:]
    else:
        table, _ = join_aligned(parts)
    return Launch(
        cast.code("tiles", padded=padded),
        blocks,
        THREADS,
        -(-staging.nbytes // _LINE) * _LINE,  # the swizzle moves chunks within a line
        table,
        cast.params(words),
    )


def _by_load(gathers: Array) -> Array:
    """Cut lanes that are too wide for one load, and put all the first loads before the second."""
    phases, row_chunks, lanes = gathers.shape
    width = min(lanes, CHUNK // gathers.itemsize)
    return gathers.reshape(phases * row_chunks, -1, width).swapaxes(0, 1)


def _offsets(loops: Iterable[tuple[int, int]]) -> Array:
    """Return all offsets of nested `(count, step)` loops, the first fastest, from the lowest."""
    offsets = np.zeros(1, np.int64)
    for count, step in loops:
        offsets = (
            (np.arange(count) * step - min(0, (count - 1) * step))[:, None] + offsets
        ).ravel()
    return offsets


def _places(
    axes: list[Axis], pitches: list[int], which: Iterable[int], fill: int = PADDING
) -> Array:
    """Return the place of each index of the axes `which`, or `fill` if it is padding."""
    which = list(which)
    places = _offsets([(axes[k].reads, pitches[k]) for k in which])
    reads = [axes[k].reads for k in reversed(which)]
    marked = np.full([axes[k].size for k in reversed(which)], fill, np.int64)
    marked[tuple(map(slice, reads))] = places.reshape(reads)
    return marked.ravel()


def _swizzled(places: Array, shift: Array | int) -> Array:
    """Mix higher bits into which chunk of its line a place is in, to spread rows over banks."""
    mixed: Array = places ^ (places >> shift & _LINE - CHUNK)
    return mixed


def _best_swizzle(places: Array) -> int:
    """Return the shift under which warps that read `places` wait the least for a bank."""
    warps = -(-len(places) // _WARP)
    words = np.unique(np.arange(len(places)) // _WARP << 20 | places >> 2)  # a repeat is free
    banks = _swizzled(words << 2 & 0xFFFF, _SWIZZLES[:, None]) >> 2 & 31
    bins = ((_SWIZZLES[:, None] - _SWIZZLES[0]) * warps + (words >> 20)) * 32 + banks
    queues = np.bincount(bins.ravel(), minlength=len(_SWIZZLES) * warps * 32)
    return int(_SWIZZLES[queues.reshape(-1, warps, 32).max(2).sum(1).argmin()])


def _chunks(axes: list[Axis], rows: Rows, staging: Staging, write: int) -> Chunks:
    lanes = CHUNK // write
    outer = sorted(range(rows.rank, len(axes)), key=lambda k: abs(staging.pitches[k]))
    count = math.prod([axes[k].size for k in outer])
    row_chunks = -(-(rows.length + rows.phases[-1]) // lanes)
    # A warp takes one cache line from each of four rows that are neighbours in shared memory.
    # The first chunk of a misaligned row is seldom whole, so it goes last.
    row, chunk = np.divmod(np.arange(count * row_chunks), row_chunks)
    line = (chunk - (rows.phases[-1] > 0)) % row_chunks // (_LINE // CHUNK)
    order = np.argsort(line, kind="stable")
    index = np.arange(row_chunks * lanes) - np.array(rows.phases)[:, None]
    elements = index.clip(0, rows.length - 1).reshape(-1, row_chunks, lanes)
    return Chunks(outer, row[order], chunk[order], elements)


def _stores(tile: Tile, chunks: Chunks, write: int) -> tuple[Array, Array, int]:
    """Return the table's stores, its gathers by phase, chunk and lane, and the swizzle."""
    axes, pitches = tile.axes, tile.staging.pitches
    offsets = _offsets([(axes[k].size, axes[k].loop.target_step // write) for k in chunks.outer])
    row_entries = offsets << 28 | _places(axes, pitches, chunks.outer)
    stores = row_entries[chunks.row] | chunks.number << 16
    gathers = _places(axes, pitches, range(tile.rows.rank))[chunks.elements]
    first = stores[: 2 * _WARP]
    sample = (first & 0xFFFF) + gathers[0, first >> 16 & 0xFFF, 0]
    return stores, gathers, _best_swizzle(sample)


def _channels(tile: Tile, chunks: Chunks) -> tuple[Array, Array]:
    """Return the table's row and lane channels. A chunk has one lane if that serves them all."""
    steps = [axis.loop.channel_step for axis in tile.axes]
    rows = _places(tile.axes, steps, chunks.outer, fill=0)[chunks.row]
    lanes = _places(tile.axes, steps, range(tile.rows.rank), fill=-1)[chunks.elements]
    highest = lanes.max(axis=-1, keepdims=True)
    if ((lanes == highest) | (lanes < 0)).all():  # any channel will do for padding
        lanes = highest
    return rows.astype(np.uint32), lanes.clip(min=0).astype(np.uint32)


def _fetches(axes: list[Axis], staging: Staging, swizzle: int) -> Array:
    """Return the table's fetches: each chunk that a strip touches, at any of its phases."""
    offsets = _offsets([(axes[k].reads, axes[k].loop.source_step) for k in staging.across])[:, None]
    places = _offsets([(axes[k].reads, staging.pitches[k]) for k in staging.across])[:, None]
    starts = np.arange(0, staging.span + 2 * CHUNK, CHUNK) - offsets % CHUNK
    touched = (starts + CHUNK > staging.phases[0]) & (starts < staging.span + staging.phases[-1])
    fetches: Array = ((offsets + starts) << 16 | _swizzled(places + starts, swizzle))[touched]
    return fetches


def _grid_axis(axis: Axis) -> list[int]:
    """Return an `Axis` of tiles.cu, with the fields of a per-channel kernel."""
    # Multiplying and shifting by these divides any number below 2**31 exactly.
    shift = 31 + (axis.tiles - 1).bit_length()
    reciprocal = (1 << shift) // axis.tiles + 1
    steps = axis.loop.source_step, axis.loop.target_step
    moves = [n * step for n in (axis.step, axis.last) for step in steps]
    channels = [n * axis.loop.channel_step for n in (axis.step, axis.last)]
    return [axis.tiles, reciprocal, shift, *moves, *channels]
