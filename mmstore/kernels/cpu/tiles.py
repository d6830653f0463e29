"""Numba intrinsics that transpose a tile, or a few channels of pixels, in vector registers.

They cast as they read, and `cast` and `scale` are as in `moves`.
"""

import contextlib
import functools
from typing import NamedTuple

from numba.core import cgutils
from numba.core.registry import cpu_target

from mmstore.kernels.cpu.intrinsics import (
    I64,
    Builder,
    Value,
    emit_prefetch,
    operation,
)
from mmstore.kernels.cpu.moves import convert, read
from mmstore.kernels.cpu.program import ABSENT, CASTS, LINE
from mmstore.kernels.cpu.vectors import emit_entry, filled, load, shuffle, store, vector_of

_GROUP = 16  # bytes; shuffles that stay inside such a group are the cheap ones on every CPU
_REGISTERS = 16  # vectors of a tile that stay in registers; a larger tile goes by the stack


class _Rows(NamedTuple):
    """Vectors to read and cast, at the offsets from `source` that are in `table`."""

    cast: int
    ragged: int  # whether an offset may be `ABSENT`, for a row of zeros
    source: Value
    table: Value
    scale: Value
    pitch: Value  # from one row's scale to the next

    def below(self, b: Builder, rows: Value) -> "_Rows":
        """Return what is left without the first `rows`."""
        table, scale = b.add(self.table, b.mul(rows, I64(8))), b.mul(rows, self.pitch)
        return self._replace(table=table, scale=b.add(self.scale, scale))

    def beside(self, b: Builder, columns: Value) -> "_Rows":
        """Return what is left without the first `columns`."""
        cast = CASTS[self.cast]
        source = b.add(self.source, b.mul(columns, I64(cast.source_size)))
        scale = b.add(self.scale, b.mul(columns, I64(8 * (cast.scales == "element"))))
        return self._replace(source=source, scale=scale)

    def read(self, b: Builder, row: int, lanes: int) -> Value:
        """Load the first `lanes` elements of a row, and cast them."""
        offset, scale = emit_entry(b, self.table, row), self.below(b, I64(row)).scale
        if not self.ragged:
            return read(b, self.cast, lanes, b.add(self.source, offset), scale)
        # An absent row reads the row at offset 0, which always exists, and discards it after the
        # cast: zeros that went through a negative scale would come out as -0.0.
        absent = b.icmp_signed("==", offset, I64(ABSENT))
        address = b.add(self.source, b.select(absent, I64(0), offset))
        values = read(b, self.cast, lanes, address, scale)
        return b.select(absent, values.type(None), values)


def _line_fits_a_register() -> bool:
    # Numba's target, and not the processor: it is what the cache on disk is keyed by.
    _, _, features = cpu_target.target_context.codegen().magic_tuple()
    return "+avx512f" in features.split(",")


def _zip(b: Builder, vectors: list[Value], unit: int, span: int) -> list[Value]:
    """Transpose `unit`-byte pieces between `vectors`, separately in each `span` bytes."""
    size = vectors[0].type.count * vectors[0].type.element.width // 8
    piles = [vectors]
    while len(piles[0]) > 1:
        width = min(unit, 8)  # LLVM has no good lowering for wider elements
        kind, count, half = vector_of(width, size // width), size // width, span // width // 2
        low = [
            side * count + start + piece + k
            for start in range(0, count, 2 * half)
            for piece in range(0, half, unit // width)
            for side in (0, 1)
            for k in range(unit // width)
        ]
        piles = [
            [
                shuffle(b, b.bitcast(first, kind), b.bitcast(second, kind), picks)
                for first, second in zip(pile[::2], pile[1::2], strict=True)
            ]
            for pile in piles
            for picks in (low, [pick + half for pick in low])
        ]
        unit *= 2
    return [vector for (vector,) in piles]


def _load_band(b: Builder, rows: _Rows, lanes: int) -> list[Value]:
    """Read as many rows as there are elements in a group, and transpose within each group."""
    size = CASTS[rows.cast].target_size
    band = [rows.read(b, row, lanes) for row in range(_GROUP // size)]
    if lanes * size > _GROUP or size > 1 or CASTS[rows.cast].source != "float32":
        return _zip(b, band, size, _GROUP)
    # Each byte is still in the word of its float, so shifts can do what takes many more shuffles.
    words = [b.zext(row, vector_of(4, lanes)) for row in band]
    words = [b.shl(row, filled(row, k % 4 * 8)) for k, row in enumerate(words)]
    fours = _zip(b, [functools.reduce(b.or_, words[k : k + 4]) for k in range(0, 16, 4)], 4, _GROUP)
    fours = [b.bitcast(four, vector_of(4, lanes)) for four in fours]
    return [shuffle(b, four, four, range(k, k + 4)) for k in range(0, 16, 4) for four in fours]


def _load_square(b: Builder, rows: _Rows, lanes: int) -> list[Value]:
    """Read `lanes` elements of as many rows, and return the columns."""
    size = CASTS[rows.cast].target_size
    bands = [_load_band(b, rows.below(b, I64(k)), lanes) for k in range(0, lanes, _GROUP // size)]
    zipped = [_zip(b, list(vectors), _GROUP, lanes * size) for vectors in zip(*bands, strict=True)]
    return [column for group in zip(*zipped, strict=True) for column in group]


def _store_columns(
    b: Builder,
    vectors: list[Value],
    offsets: list[Value],
    target: Value,
    ragged: int,
    stream: Value,
) -> None:
    with b.if_else(stream) as branches:
        for branch, bypass in zip(branches, (True, False), strict=True):
            with branch:
                for vector, offset in zip(vectors, offsets, strict=True):
                    present = b.icmp_signed("!=", offset, I64(ABSENT))
                    with b.if_then(present) if ragged else contextlib.nullcontext():
                        store(b, vector, b.add(target, offset), bypass)


@operation
def transpose_tile(
    b: Builder,
    cast: int,
    lanes: int,
    ragged: int,
    source: Value,
    rows: Value,
    target: Value,
    columns: Value,
    scale: Value,
    pitch: Value,
    stream: Value,
    ahead: Value,
) -> None:
    """Copy a square of `lanes` rows, at the offsets in the table `rows`, to as many `columns`.

    Prefetch `ahead` bytes past each row, unless that is 0. `pitch` leads to the next row's scale.
    """
    size = CASTS[cast].target_size
    width, height = lanes * size, _GROUP // size
    count, tile = lanes // height, _Rows(cast, ragged, source, rows, scale, pitch)

    def prefetch(first: int, turn: Value, share: int) -> None:
        table = b.add(rows, b.mul(turn, I64(8 * share)))
        with b.if_then(b.icmp_signed("!=", ahead, I64(0))):
            for row in range(first, first + share):
                emit_prefetch(b, b.add(b.add(source, ahead), emit_entry(b, table, row)))

    def band(k: Value) -> list[Value]:
        return _load_band(b, tile.below(b, b.mul(k, I64(height))), lanes)

    def finish(k: Value, vectors: list[Value]) -> None:
        table = b.add(columns, b.mul(k, I64(8)))
        offsets = [emit_entry(b, table, place * height) for place in range(count)]
        _store_columns(b, _zip(b, vectors, _GROUP, width), offsets, target, ragged, stream)

    def half_of_the_columns(turn: Value) -> None:
        half = lanes // 2
        prefetch(0, turn, half)
        table = b.add(columns, b.mul(turn, I64(8 * half)))
        offsets = [emit_entry(b, table, k) for k in range(half)]
        wanted = b.icmp_signed("!=", functools.reduce(b.and_, offsets), I64(ABSENT))  # all ones
        with b.if_then(wanted) if ragged else contextlib.nullcontext():
            part = tile.beside(b, b.mul(turn, I64(half)))
            upper, lower = (_load_square(b, part.below(b, I64(k)), half) for k in (0, half))
            pairs = zip(upper, lower, strict=True)
            # Each line is stored whole, since stores around the cache are slow in halves.
            lines = [shuffle(b, *pair, range(2 * pair[0].type.count)) for pair in pairs]
            _store_columns(b, lines, offsets, target, ragged, stream)

    if lanes == _REGISTERS and width == LINE and not _line_fits_a_register():
        # The whole tile would take twice the registers that AVX2 has.
        with cgutils.for_range(b, I64(2)) as loop:
            half_of_the_columns(loop.index)
        return
    if lanes <= _REGISTERS:
        prefetch(0, I64(0), lanes)
        bands = [band(I64(k)) for k in range(count)]
        for k in range(height):
            finish(I64(k), [vectors[k] for vectors in bands])
        return
    # Numba's own `alloca_once` also zeroes the memory, which takes LLVM many seconds to compile.
    with b.goto_entry_block():
        spill = b.alloca(vector_of(8, width // 8), lanes)
    # A core has too few slots to await all these rows at once, and would stall with no shuffle to
    # do meanwhile. So each turn of both loops prefetches its share.
    with cgutils.for_range(b, I64(count)) as loop:
        prefetch(lanes // 2, loop.index, height // 2)
        for k, vector in enumerate(band(loop.index)):
            slot = b.gep(spill, [b.add(loop.index, I64(k * count))])
            b.store(b.bitcast(vector, vector_of(8, width // 8)), slot)
    with cgutils.for_range(b, I64(height)) as loop:
        prefetch(0, loop.index, count // 2)
        first = b.gep(spill, [b.mul(loop.index, I64(count))])
        finish(loop.index, [b.load(b.gep(first, [I64(k)])) for k in range(count)])


@operation
def transpose_band(
    b: Builder,
    cast: int,
    lanes: int,
    height: int,
    ragged: int,
    source: Value,
    rows: Value,
    target: Value,
    step: Value,
    scale: Value,
    pitch: Value,
) -> None:
    """Copy `lanes` elements of `height` rows to columns that are `step` apart, a group at a time.

    It is for a target in the cache, and reads fewer rows at once than `transpose_tile`.
    """
    size, band = CASTS[cast].target_size, _Rows(cast, ragged, source, rows, scale, pitch)
    group = _GROUP // size
    part = min(lanes, 2 * group)  # which keeps even bytes within AVX2's registers
    for top in range(0, height, group):
        for left in range(0, lanes, part):
            vectors = _load_band(b, band.below(b, I64(top)).beside(b, I64(left)), part)
            for k, vector in enumerate(vectors):
                vector = b.bitcast(vector, vector_of(size, part))
                for first in range(0, part, group):
                    place = b.add(b.mul(step, I64(left + first + k)), I64(top * size))
                    piece = shuffle(b, vector, vector, range(first, first + group))
                    store(b, piece, b.add(target, place))


@operation
def split_pixels(
    b: Builder,
    cast: int,
    channels: int,
    count: Value,
    source: Value,
    target: Value,
    planes: Value,
    scale: Value,
    pitch: Value,
    stream: Value,
) -> None:
    """Copy `count` pixels, a line or more, to each plane at the offsets in `planes` in turn.

    `pitch` leads from one plane's scale to the next.
    """
    kind = CASTS[cast]
    lanes, steps = LINE // kind.target_size, (channels * kind.source_size, kind.target_size)
    last = b.sub(count, I64(lanes))
    for k in range(channels):
        plane, first = b.add(target, emit_entry(b, planes, k)), b.add(scale, b.mul(pitch, I64(k)))
        with cgutils.for_range_slice(b, I64(0), count, I64(lanes)) as (following, _):
            at = b.select(b.icmp_signed("<", following, last), following, last)
            read, write = (b.mul(at, I64(step)) for step in steps)
            pixels = load(b, b.add(source, read), vector_of(kind.source_size, lanes * channels))
            picked = shuffle(b, pixels, pixels, range(k, lanes * channels, channels))
            factors = b.add(first, b.mul(at, I64(8 * (kind.scales == "element"))))
            store(b, convert(b, picked, kind, factors), b.add(plane, write), stream)


@operation
def join_pixels(
    b: Builder,
    cast: int,
    channels: int,
    source: Value,
    planes: Value,
    target: Value,
    places: Value,
    scale: Value,
    pitch: Value,
    stream: Value,
) -> None:
    """The reverse of `split_pixels`. The table `places` has each pixel's offset in the target."""
    lanes, rows = LINE // CASTS[cast].target_size, _Rows(cast, True, source, planes, scale, pitch)
    lines = _join(b, [rows.read(b, channel, lanes) for channel in range(channels)])
    starts = [divmod(k * lanes, channels) for k in range(channels)]  # a pixel, and a channel of it
    size = CASTS[cast].target_size
    offsets = [b.add(emit_entry(b, places, pixel), I64(k * size)) for pixel, k in starts]
    _store_columns(b, lines, offsets, target, 0, stream)


def _join(b: Builder, planes: list[Value]) -> list[Value]:
    """Interleave the elements of two to four vectors."""
    lanes, channels, four = planes[0].type.count, len(planes), (planes * 2)[:4]
    low, high = (shuffle(b, four[k], four[k + 1], range(2 * lanes)) for k in (0, 2))
    picks = [channel * lanes + pixel for pixel in range(lanes) for channel in range(channels)]
    return [shuffle(b, low, high, picks[k : k + lanes]) for k in range(0, len(picks), lanes)]
