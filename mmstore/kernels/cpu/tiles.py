"""The transpose of one square tile, in vector registers. `vectors.py` gives the conventions."""

import contextlib
import functools

from numba.core import cgutils
from numba.core.registry import cpu_target

from mmstore.kernels.cpu.machine import I64, Builder, Value, emit_prefetch, operation
from mmstore.kernels.cpu.program import ABSENT, CASTS, LINE
from mmstore.kernels.cpu.vectors import emit_entry, read, read_row, shuffle, store, vector_of

_GROUP = 16  # bytes; shuffles that stay inside such a group are the cheap ones on every CPU
_REGISTERS = 16  # vectors of a tile that stay in registers; a larger tile goes by the stack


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


def _load_band(
    b: Builder, cast: int, lanes: int, ragged: int, source: Value, rows: Value, scale: Value
) -> list[Value]:
    """Read as many rows as there are elements in a group, and transpose within each group."""
    size = CASTS[cast].target_size
    offsets = [emit_entry(b, rows, row) for row in range(_GROUP // size)]
    if ragged:
        band = [read_row(b, cast, lanes, source, offset, scale) for offset in offsets]
    else:
        band = [read(b, cast, lanes, b.add(source, offset), scale) for offset in offsets]
    return _zip(b, band, size, _GROUP)


def _load_square(
    b: Builder, cast: int, lanes: int, ragged: int, source: Value, rows: Value, scale: Value
) -> list[Value]:
    """Read `lanes` elements of as many rows, and return the columns."""
    size = CASTS[cast].target_size
    tables = [b.add(rows, I64(8 * first)) for first in range(0, lanes, _GROUP // size)]
    bands = [_load_band(b, cast, lanes, ragged, source, table, scale) for table in tables]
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
    stream: Value,
    ahead: Value,
) -> None:
    """Copy a square of `lanes` rows, at the offsets in the table `rows`, to as many `columns`.

    Prefetch `ahead` bytes past each row, unless that is 0.
    """
    size = CASTS[cast].target_size
    width, height = lanes * size, _GROUP // size
    count = lanes // height

    def prefetch(first: int, turn: Value, share: int) -> None:
        table = b.add(rows, b.mul(turn, I64(8 * share)))
        with b.if_then(b.icmp_signed("!=", ahead, I64(0))):
            for row in range(first, first + share):
                emit_prefetch(b, b.add(b.add(source, ahead), emit_entry(b, table, row)))

    def band(k: Value) -> list[Value]:
        table = b.add(rows, b.mul(k, I64(8 * height)))
        return _load_band(b, cast, lanes, ragged, source, table, scale)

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
            start = b.add(source, b.mul(turn, I64(half * CASTS[cast].source_size)))
            upper, lower = (
                _load_square(b, cast, half, ragged, start, b.add(rows, I64(8 * first)), scale)
                for first in (0, half)
            )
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
