"""Vector operations for the kernels, as Numba intrinsics in LLVM IR that any CPU can run.

Addresses are int64 and need no alignment. `cast` is an index into `CASTS`. Arguments annotated
`int` must be constants where the kernel is compiled. `scale` is the bits of a float64, or where a
cast has a scale for each vector or element, the address of the first.
"""

import contextlib
import functools
from collections.abc import Iterable
from typing import Any, NamedTuple

from llvmlite import ir
from numba.core import cgutils
from numba.core.registry import cpu_target

from mmstore.kernels.cpu.intrinsics import (
    F32,
    F64,
    I32,
    I64,
    IS_X86,
    Builder,
    Value,
    emit_prefetch,
    operation,
    word,
)
from mmstore.kernels.cpu.program import ABSENT, CASTS, LINE, Cast


def vector_of(size: int, lanes: int) -> Any:
    """Return the type of `lanes` elements of `size` bytes."""
    return ir.VectorType(ir.IntType(8 * size), lanes)


def _load(b: Builder, address: Value, kind: Any) -> Value:
    return b.load(b.inttoptr(address, kind.as_pointer()), align=1)


def emit_entry(b: Builder, table: Value, index: int) -> Value:
    """Load one word of an int64 table."""
    return b.load(word(b, table, I64(index)))


def store(b: Builder, vector: Value, address: Value, stream: Value | bool = False) -> None:
    """Store `vector`. If `stream`, bypass the cache, which needs an address aligned to its size."""
    pointer = b.inttoptr(address, vector.type.as_pointer())
    if stream is False:
        b.store(vector, pointer, align=1)
    elif stream is True:
        done = b.store(vector, pointer, align=vector.type.count * vector.type.element.width // 8)
        done.set_metadata("nontemporal", b.module.add_metadata([I32(1)]))
    else:
        with b.if_else(stream) as branches:
            for branch, bypass in zip(branches, (True, False), strict=True):
                with branch:
                    store(b, vector, address, bypass)


def shuffle(b: Builder, first: Value, second: Value, picks: Iterable[int]) -> Value:
    """Pick elements by their places in `first` followed by `second`."""
    picks = list(picks)
    return b.shuffle_vector(first, second, ir.VectorType(I32, len(picks))(picks))


def read(b: Builder, cast: int, lanes: int, address: Value, scale: Value) -> Value:
    """Load `lanes` elements and cast them."""
    bits = _load(b, address, vector_of(CASTS[cast].source_size, lanes))
    return convert(b, bits, CASTS[cast], scale)


@operation
def clear(b: Builder, cast: int, target: Value) -> None:
    """Write one element of zero bytes."""
    store(b, vector_of(CASTS[cast].target_size, 1)(None), target)


@operation
def move(
    b: Builder, cast: int, lanes: int, source: Value, target: Value, scale: Value, stream: Value
) -> None:
    """Copy `lanes` contiguous elements."""
    store(b, read(b, cast, lanes, source, scale), target, stream if lanes > 1 else False)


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
            pixels = _load(b, b.add(source, read), vector_of(kind.source_size, lanes * channels))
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


# Casts, with the results that `kernels.casts` defines. Elements come and go as integers of their
# own width. Only plain arithmetic is used: LLVM turns half-precision and rounding instructions into
# library calls on CPUs that lack them, and Numba does not link that library.


_INFINITY = 0x7F800000
_HALF_REBIAS = (127 - 15) << 23
_HALF_MIN_NORMAL = (127 - 14) << 23
_HALF_OVERFLOW = (127 + 16) << 23
_ONE_HALF = 126 << 23  # 0.5, whose last place is float16's smallest subnormal
_ROUNDER = 1.5 * 2**23  # adding this leaves a small number, rounded to even, in the low bits


def convert(b: Builder, bits: Value, cast: Cast, scale: Value) -> Value:
    """Return the bits of `cast` applied to the elements `bits`, with `scale`."""
    if cast.source == "bits":
        return bits
    if cast.target == "int64":  # never scaled
        return (b.zext if cast.source == "uint8" else b.sext)(bits, _like(bits, I64))
    lanes, count = bits.type.count, bits.type.count * cast.numbers
    single = _scaled(
        b, b.bitcast(bits, vector_of(cast.source_size // cast.numbers, count)), cast, scale
    )
    if cast.target == "float32":
        return _bits(b, single)
    if cast.target == "bfloat16":
        wide = _to_bfloat16(b, single)
    elif cast.target == "float16":
        wide = _to_float16(b, single)
    else:
        wide = _to_byte(b, single, -128 if cast.target == "int8" else 0)
    narrow = b.trunc(wide, vector_of(cast.target_size // cast.numbers, count))
    return b.bitcast(narrow, vector_of(cast.target_size, lanes))


def _scaled(b: Builder, bits: Value, cast: Cast, scale: Value) -> Value:
    """Return the numbers `bits` as float32, with their scales and zero points applied."""
    if cast.source == "float64":
        factor = _splat(b, b.bitcast(scale, F64), bits)
        product = _multiply(b, b.bitcast(bits, factor.type), factor, cast)
        return b.fptrunc(product, _like(bits, F32))
    single = _to_single(b, bits, cast.source)
    if cast.scales == "tensor":
        return _multiply(b, single, _splat(b, b.fptrunc(b.bitcast(scale, F64), F32), bits), cast)
    if cast.scales == "vector":
        places = b.inttoptr(scale, F32.as_pointer())
        factor, zero = (_splat(b, b.load(b.gep(places, [I64(k)])), bits) for k in (0, 1))
    else:
        pairs = _load(b, scale, ir.VectorType(F32, 2 * bits.type.count // cast.numbers))
        picks = [k // cast.numbers * 2 for k in range(bits.type.count)]
        factor, zero = (shuffle(b, pairs, pairs, [n + k for n in picks]) for k in (0, 1))
    if "int" in cast.target:
        return b.fadd(_multiply(b, single, factor, cast), zero)
    return _multiply(b, b.fsub(single, zero), factor, cast)


def _multiply(b: Builder, values: Value, factor: Value, cast: Cast) -> Value:
    """Return the product. Infinity times zero is x86's NaN, whose sign is set, and never ARM's."""
    product = b.fmul(values, factor)
    if IS_X86 or "int" in cast.source or "int" in cast.target:
        return product
    width = 64 if factor.type.element == F64 else 32
    bits = b.bitcast(values, _like(values, ir.IntType(width)))
    # With the sign shifted out, one comparison finds both infinities. No value then equals 1.
    is_zero = b.fcmp_ordered("==", factor, factor.type(None))
    wanted = b.select(is_zero, _all(bits, -1 << (53 if width == 64 else 24)), _all(bits, 1))
    is_invalid = b.icmp_unsigned("==", b.add(bits, bits), wanted)
    nan = _all(bits, -1 << (51 if width == 64 else 22))
    return b.bitcast(b.select(is_invalid, nan, b.bitcast(product, bits.type)), values.type)


def _like(vector: Value, element: Any) -> Any:
    return ir.VectorType(element, vector.type.count)


def _all(vector: Value, number: float) -> Value:
    return vector.type([number] * vector.type.count)


def _splat(b: Builder, scalar: Value, like: Value) -> Value:
    first = b.insert_element(_like(like, scalar.type)(None), scalar, I32(0))
    return b.shuffle_vector(first, first, _like(like, I32)([0] * like.type.count))


def _bits(b: Builder, single: Value) -> Value:
    return b.bitcast(single, _like(single, I32))


def _single(b: Builder, bits: Value) -> Value:
    return b.bitcast(bits, _like(bits, F32))


def _to_single(b: Builder, bits: Value, dtype: str) -> Value:
    if dtype == "float32":
        return _single(b, bits)
    x = (b.sext if dtype == "int8" else b.zext)(bits, _like(bits, I32))
    if dtype in ("int8", "uint8"):
        return b.sitofp(x, _like(x, F32))
    if dtype == "bfloat16":
        return _single(b, b.shl(x, _all(x, 16)))
    size = b.and_(x, _all(x, 0x7FFF))
    shifted = b.shl(size, _all(x, 13))
    small = b.sitofp(size, _like(x, F32))
    subnormal = _bits(b, b.fmul(small, _all(small, 2.0**-24)))
    normal = b.add(shifted, _all(x, _HALF_REBIAS))
    finite = b.select(b.icmp_signed("<", size, _all(x, 0x400)), subnormal, normal)
    special = b.or_(shifted, _all(x, _INFINITY))
    result = b.select(b.icmp_signed("<", size, _all(x, 0x7C00)), finite, special)
    return _single(b, b.or_(result, b.shl(b.xor(x, size), _all(x, 16))))


def _shift_to_even(b: Builder, x: Value, places: int) -> Value:
    """Drop the low `places` bits, rounding to nearest even."""
    odd = b.and_(b.lshr(x, _all(x, places)), _all(x, 1))
    return b.lshr(b.add(b.add(x, _all(x, (1 << places - 1) - 1)), odd), _all(x, places))


def _to_bfloat16(b: Builder, single: Value) -> Value:
    x = _bits(b, single)
    quiet = b.or_(b.lshr(x, _all(x, 16)), _all(x, 0x40))
    return b.select(b.fcmp_unordered("uno", single, single), quiet, _shift_to_even(b, x, 16))


def _to_float16(b: Builder, single: Value) -> Value:
    x = _bits(b, single)
    size = b.and_(x, _all(x, 0x7FFFFFFF))
    subnormal = b.sub(_bits(b, b.fadd(_single(b, size), _all(single, 0.5))), _all(x, _ONE_HALF))
    normal = _shift_to_even(b, b.sub(size, _all(x, _HALF_REBIAS)), 13)
    quiet = b.or_(b.and_(b.lshr(size, _all(x, 13)), _all(x, 0x3FF)), _all(x, 0x7E00))
    result = b.select(b.icmp_signed("<", size, _all(x, _HALF_MIN_NORMAL)), subnormal, normal)
    result = b.select(b.icmp_signed("<", size, _all(x, _HALF_OVERFLOW)), result, _all(x, 0x7C00))
    result = b.select(b.icmp_signed(">", size, _all(x, _INFINITY)), quiet, result)
    return b.or_(result, b.lshr(b.xor(x, size), _all(x, 16)))


def _to_byte(b: Builder, single: Value, least: int) -> Value:
    low, high = _all(single, float(least)), _all(single, least + 255.0)
    x = b.select(b.fcmp_ordered("ord", single, single), single, _all(single, 0.0))
    x = b.select(b.fcmp_ordered("<", x, low), low, x)
    x = b.select(b.fcmp_ordered(">", x, high), high, x)
    return _bits(b, b.fadd(x, _all(x, _ROUNDER)))


# The transpose of one square tile, in vector registers.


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


def _load_band(b: Builder, rows: _Rows, lanes: int) -> list[Value]:
    """Read as many rows as there are elements in a group, and transpose within each group."""
    size = CASTS[rows.cast].target_size
    return _zip(b, [rows.read(b, row, lanes) for row in range(_GROUP // size)], size, _GROUP)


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
