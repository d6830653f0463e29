"""Vector operations for the kernels, as Numba intrinsics in LLVM IR that any CPU can run.

Addresses are int64 and need no alignment. `cast` is an index into `CASTS`. Arguments annotated
`int` must be constants where the kernel is compiled.
"""

import contextlib
from collections.abc import Iterable
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from mmstore.kernels.cpu.convert import convert
from mmstore.kernels.cpu.machine import I32, I64, Builder, Value, emit_prefetch, operation, word
from mmstore.kernels.cpu.program import ABSENT, CASTS, LINE

_GROUP = 16  # bytes; shuffles that stay inside such a group are the cheap ones on every CPU
_REGISTERS = 16  # vectors of a tile that stay in registers; a larger tile goes by the stack


def _vector(size: int, lanes: int) -> Any:
    return ir.VectorType(ir.IntType(8 * size), lanes)


def _load(b: Builder, address: Value, kind: Any) -> Value:
    return b.load(b.inttoptr(address, kind.as_pointer()), align=1)


def _entry(b: Builder, table: Value, index: int) -> Value:
    return b.load(word(b, table, I64(index)))


def _store(b: Builder, vector: Value, address: Value, stream: Value | bool = False) -> None:
    """Store `vector`. If `stream`, bypass the cache, which needs an address aligned to its size."""
    pointer = b.inttoptr(address, vector.type.as_pointer())
    if stream is False:
        b.store(vector, pointer, align=1)
    elif stream is True:
        store = b.store(vector, pointer, align=vector.type.count * vector.type.element.width // 8)
        store.set_metadata("nontemporal", b.module.add_metadata([I32(1)]))
    else:
        with b.if_else(stream) as branches:
            for branch, bypass in zip(branches, (True, False), strict=True):
                with branch:
                    _store(b, vector, address, bypass)


def _shuffle(b: Builder, first: Value, second: Value, picks: Iterable[int]) -> Value:
    picks = list(picks)
    return b.shuffle_vector(first, second, ir.VectorType(I32, len(picks))(picks))


def _read(b: Builder, cast: int, lanes: int, address: Value, scale: Value) -> Value:
    bits = _load(b, address, _vector(CASTS[cast].source_size, lanes))
    return convert(b, bits, CASTS[cast], scale)


@operation
def clear(b: Builder, cast: int, target: Value) -> None:
    """Write one element of zero bytes."""
    _store(b, _vector(CASTS[cast].target_size, 1)(None), target)


@operation
def move(
    b: Builder, cast: int, lanes: int, source: Value, target: Value, scale: Value, stream: Value
) -> None:
    """Copy `lanes` contiguous elements."""
    _store(b, _read(b, cast, lanes, source, scale), target, stream if lanes > 1 else False)


@operation
def move_pixels(
    b: Builder,
    cast: int,
    channels: int,
    joins: int,
    source: Value,
    target: Value,
    planes: Value,
    scale: Value,
    stream: Value,
) -> None:
    """Write a line for each channel, to the planes at the offsets in the table `planes`.

    If `joins`, the planes are read instead, and the lines are those of interleaved pixels.
    """
    lanes = LINE // CASTS[cast].target_size
    offsets = [_entry(b, planes, channel) for channel in range(channels)]
    if joins:
        lines = _join(b, [_read_row(b, cast, lanes, source, offset, scale) for offset in offsets])
        offsets = [I64(k * LINE) for k in range(channels)]
    else:
        pixels = _load(b, source, _vector(CASTS[cast].source_size, lanes * channels))
        picks = [range(channel, lanes * channels, channels) for channel in range(channels)]
        lines = [convert(b, _shuffle(b, pixels, pixels, k), CASTS[cast], scale) for k in picks]
    for line, offset in zip(lines, offsets, strict=True):
        _store(b, line, b.add(target, offset), stream)


def _join(b: Builder, planes: list[Value]) -> list[Value]:
    """Interleave the elements of two to four vectors."""
    lanes, channels, four = planes[0].type.count, len(planes), (planes * 2)[:4]
    low, high = (_shuffle(b, four[k], four[k + 1], range(2 * lanes)) for k in (0, 2))
    picks = [channel * lanes + pixel for pixel in range(lanes) for channel in range(channels)]
    return [_shuffle(b, low, high, picks[k : k + lanes]) for k in range(0, len(picks), lanes)]


def _read_row(
    b: Builder, cast: int, lanes: int, source: Value, offset: Value, scale: Value
) -> Value:
    # An absent row reads the row at offset 0, which always exists, and discards it after the
    # cast: zeros that went through a negative scale would come out as -0.0.
    absent = b.icmp_signed("==", offset, I64(ABSENT))
    row = _read(b, cast, lanes, b.add(source, b.select(absent, I64(0), offset)), scale)
    return b.select(absent, row.type(None), row)


def _zip(b: Builder, vectors: list[Value], unit: int, span: int) -> list[Value]:
    """Transpose `unit`-byte pieces between `vectors`, separately in each `span` bytes."""
    size = vectors[0].type.count * vectors[0].type.element.width // 8
    piles = [vectors]
    while len(piles[0]) > 1:
        width = min(unit, 8)  # LLVM has no good lowering for wider elements
        kind, count, half = _vector(width, size // width), size // width, span // width // 2
        low = [
            side * count + start + piece + k
            for start in range(0, count, 2 * half)
            for piece in range(0, half, unit // width)
            for side in (0, 1)
            for k in range(unit // width)
        ]
        piles = [
            [
                _shuffle(b, b.bitcast(first, kind), b.bitcast(second, kind), picks)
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
    offsets = [_entry(b, rows, row) for row in range(_GROUP // size)]
    if ragged:
        read = [_read_row(b, cast, lanes, source, offset, scale) for offset in offsets]
    else:
        read = [_read(b, cast, lanes, b.add(source, offset), scale) for offset in offsets]
    return _zip(b, read, size, _GROUP)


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
                        _store(b, vector, b.add(target, offset), bypass)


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
                emit_prefetch(b, b.add(b.add(source, ahead), _entry(b, table, row)))

    def band(k: Value) -> list[Value]:
        table = b.add(rows, b.mul(k, I64(8 * height)))
        return _load_band(b, cast, lanes, ragged, source, table, scale)

    def finish(k: Value, vectors: list[Value]) -> None:
        table = b.add(columns, b.mul(k, I64(8)))
        offsets = [_entry(b, table, place * height) for place in range(count)]
        _store_columns(b, _zip(b, vectors, _GROUP, width), offsets, target, ragged, stream)

    if lanes <= _REGISTERS:
        prefetch(0, I64(0), lanes)
        bands = [band(I64(k)) for k in range(count)]
        for k in range(height):
            finish(I64(k), [vectors[k] for vectors in bands])
        return
    # Numba's own `alloca_once` also zeroes the memory, which takes LLVM many seconds to compile.
    with b.goto_entry_block():
        spill = b.alloca(_vector(8, width // 8), lanes)
    # A core has too few slots to await all these rows at once, and would stall with no shuffle to
    # do meanwhile. So each turn of both loops prefetches its share.
    with cgutils.for_range(b, I64(count)) as loop:
        prefetch(lanes // 2, loop.index, height // 2)
        for k, vector in enumerate(band(loop.index)):
            slot = b.gep(spill, [b.add(loop.index, I64(k * count))])
            b.store(b.bitcast(vector, _vector(8, width // 8)), slot)
    with cgutils.for_range(b, I64(height)) as loop:
        prefetch(0, loop.index, count // 2)
        first = b.gep(spill, [b.mul(loop.index, I64(count))])
        finish(loop.index, [b.load(b.gep(first, [I64(k)])) for k in range(count)])
