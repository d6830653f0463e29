"""LLVM IR that casts a vector of elements, with the results that `kernels.casts` defines.

Elements come and go as integers of their own width. Only plain arithmetic is used: LLVM turns
half-precision and rounding instructions into library calls on CPUs that lack them, and Numba
does not link that library.
"""

from typing import Any

from llvmlite import ir

from mmstore.kernels.cpu.machine import F32, F64, I32, I64, Builder, Value
from mmstore.kernels.cpu.program import Cast

_INFINITY = 0x7F800000
_HALF_REBIAS = (127 - 15) << 23
_HALF_MIN_NORMAL = (127 - 14) << 23
_HALF_OVERFLOW = (127 + 16) << 23
_ONE_HALF = 126 << 23  # 0.5, whose last place is float16's smallest subnormal
_ROUNDER = 1.5 * 2**23  # adding this leaves a small number, rounded to even, in the low bits


def convert(b: Builder, bits: Value, cast: Cast, scale: Value) -> Value:
    """Return the bits of `cast` applied to `bits` times `scale`, the bits of a float64."""
    if cast.source == "bits":
        return bits
    if cast.target == "int64":  # never scaled
        return (b.zext if cast.source == "uint8" else b.sext)(bits, _like(bits, I64))
    scale = b.bitcast(scale, F64)
    if cast.source == "float64":
        product = b.fmul(b.bitcast(bits, _like(bits, F64)), _splat(b, scale, bits))
        single = b.fptrunc(product, _like(bits, F32))
    else:
        single = b.fmul(_to_single(b, bits, cast.source), _splat(b, b.fptrunc(scale, F32), bits))
    if cast.target == "float32":
        return _bits(b, single)
    if cast.target == "bfloat16":
        wide = _to_bfloat16(b, single)
    elif cast.target == "float16":
        wide = _to_float16(b, single)
    else:
        wide = _to_byte(b, single, -128 if cast.target == "int8" else 0)
    return b.trunc(wide, _like(bits, ir.IntType(8 * cast.target_size)))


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
