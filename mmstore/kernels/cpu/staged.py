"""The kernel that transposes a large tensor by way of a buffer in the cache, as Numba source."""

from mmstore.kernels.cpu import intrinsics as m
from mmstore.kernels.cpu import moves, tiles
from mmstore.kernels.cpu.intrinsics import inlined
from mmstore.kernels.cpu.jobs import header, locate, scale_pitches, tables
from mmstore.kernels.cpu.program import (
    ABSENT,
    ACROSS,
    AHEAD,
    CASTS,
    COLUMNS,
    DOWN,
    LINE,
    MOVES,
    NO_MEMORY,
    ROWS,
    STAGE_BYTES,
    STATUS,
    Kernel,
    Variant,
)

_BYTES = CASTS.index(MOVES[1])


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
                    tiles.transpose_band(
                        cast, lanes, height, ragged, read, at, out, pitch, scale, down
                    )
            _drain(drain, STAGE_BYTES)
            places = column_target + 8 * left
            _start_drain(
                drain, stage, pitch, length, target + top * write_size, places, right - left
            )
        _drain(drain, STAGE_BYTES)
        m.call("free", (memory,))

    return kernel


@inlined
def _by_rows(job: int, item: int) -> int:
    """Return the item to do in the place of `item`, so as to go across the grid and then down."""
    down: int = header(job, DOWN)
    across: int = header(job, ACROSS)
    place = item % (down * across)
    return item - place + place % across * down + place // across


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
            moves.move(_BYTES, LINE, read + k, write + k, 0, True)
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
