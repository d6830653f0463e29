"""Cut a box into tiles, and lay one out in shared memory.

A box counts in bytes here. A *phase* is an address modulo a chunk, and a *place* is an offset in
the shared memory that holds a tile.
"""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from mmstore.kernels.plan import Loop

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
