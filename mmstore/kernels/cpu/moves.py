"""Numba intrinsics that move a vector and cast it, with the results that `kernels.casts` defines.

`cast` is an index into `CASTS`. `scale` is the bits of a float64, or where a cast has a scale for
each vector or element, the address of the first. Elements come and go as integers of their own
width. Only plain arithmetic is used: LLVM turns half-precision and rounding instructions into
library calls on CPUs that lack them, and Numba does not link that library.
"""

from typing import Any

from llvmlite import ir

from mmstore.kernels.cpu.intrinsics import (
    F32,
    F64,
    I32,
    I64,
    IS_X86,
    Builder,
    Value,
    operation,
)
from mmstore.kernels.cpu.program import CASTS, Cast
from mmstore.kernels.cpu.vectors import filled, load, shuffle, store, vector_of

_INFINITY = 0x7F800000
_HALF_REBIAS = (127 - 15) << 23
_HALF_MIN_NORMAL = (127 - 14) << 23
_HALF_OVERFLOW = (127 + 16) << 23
_ONE_HALF = 126 << 23  # 0.5, whose last place is float16's smallest subnormal
_ROUNDER = 1.5 * 2**23  # adding this leaves a small number, rounded to even, in the low bits


def read(b: Builder, cast: int, lanes: int, address: Value, scale: Value) -> Value:
    """Load `lanes` elements and cast them."""
    bits = load(b, address, vector_of(CASTS[cast].source_size, lanes))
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
        pairs = load(b, scale, ir.VectorType(F32, 2 * bits.type.count // cast.numbers))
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
    wanted = b.select(is_zero, filled(bits, -1 << (53 if width == 64 else 24)), filled(bits, 1))
    is_invalid = b.icmp_unsigned("==", b.add(bits, bits), wanted)
    nan = filled(bits, -1 << (51 if width == 64 else 22))
    return b.bitcast(b.select(is_invalid, nan, b.bitcast(product, bits.type)), values.type)


def _like(vector: Value, element: Any) -> Any:
    return ir.VectorType(element, vector.type.count)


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
        return _single(b, b.shl(x, filled(x, 16)))
    size = b.and_(x, filled(x, 0x7FFF))
    shifted = b.shl(size, filled(x, 13))
    small = b.sitofp(size, _like(x, F32))
    subnormal = _bits(b, b.fmul(small, filled(small, 2.0**-24)))
    normal = b.add(shifted, filled(x, _HALF_REBIAS))
    finite = b.select(b.icmp_signed("<", size, filled(x, 0x400)), subnormal, normal)
    special = b.or_(shifted, filled(x, _INFINITY))
    result = b.select(b.icmp_signed("<", size, filled(x, 0x7C00)), finite, special)
    return _single(b, b.or_(result, b.shl(b.xor(x, size), filled(x, 16))))


def _shift_to_even(b: Builder, x: Value, places: int) -> Value:
    """Drop the low `places` bits, rounding to nearest even."""
    odd = b.and_(b.lshr(x, filled(x, places)), filled(x, 1))
    return b.lshr(b.add(b.add(x, filled(x, (1 << places - 1) - 1)), odd), filled(x, places))


def _to_bfloat16(b: Builder, single: Value) -> Value:
    x = _bits(b, single)
    quiet = b.or_(b.lshr(x, filled(x, 16)), filled(x, 0x40))
    return b.select(b.fcmp_unordered("uno", single, single), quiet, _shift_to_even(b, x, 16))


def _to_float16(b: Builder, single: Value) -> Value:
    x = _bits(b, single)
    size = b.and_(x, filled(x, 0x7FFFFFFF))
    subnormal = b.sub(_bits(b, b.fadd(_single(b, size), filled(single, 0.5))), filled(x, _ONE_HALF))
    normal = _shift_to_even(b, b.sub(size, filled(x, _HALF_REBIAS)), 13)
    quiet = b.or_(b.and_(b.lshr(size, filled(x, 13)), filled(x, 0x3FF)), filled(x, 0x7E00))
    result = b.select(b.icmp_signed("<", size, filled(x, _HALF_MIN_NORMAL)), subnormal, normal)
    result = b.select(
        b.icmp_signed("<", size, filled(x, _HALF_OVERFLOW)), result, filled(x, 0x7C00)
    )
    result = b.select(b.icmp_signed(">", size, filled(x, _INFINITY)), quiet, result)
    return b.or_(result, b.lshr(b.xor(x, size), filled(x, 16)))


def _to_byte(b: Builder, single: Value, least: int) -> Value:
    low, high = filled(single, float(least)), filled(single, least + 255.0)
    x = b.select(b.fcmp_ordered("ord", single, single), single, filled(single, 0.0))
    x = b.select(b.fcmp_ordered("<", x, low), low, x)
    x = b.select(b.fcmp_ordered(">", x, high), high, x)
    return _bits(b, b.fadd(x, filled(x, _ROUNDER)))
