"""What a cast means, for every pair of dtypes, written in NumPy. Pure."""

import math
import numbers

import numpy as np

from mmstore.errors import UnsupportedError
from mmstore.layout.dtypes import Array, DType, dtype_name, is_float, is_narrow, native_order

_SINGLE, _DOUBLE = np.dtype(np.float32), np.dtype(np.float64)


def product_dtype(source: DType, target: DType) -> DType:
    """Return the type that a scale multiplies in: float32 if it holds every value of both."""
    wide = (
        dtype.itemsize > {"i": 2, "u": 2, "c": 8}.get(dtype.kind, 4) for dtype in (source, target)
    )
    return _DOUBLE if any(wide) else _SINGLE


def check_scale(scale: object, source: DType, target: DType) -> float | None:
    """Return `scale` as a float, or `None` if it changes nothing. Raises `UnsupportedError`."""
    if scale is None:
        return None
    if is_narrow(source):
        raise UnsupportedError(f"{dtype_name(source)} is never cast or scaled; leave out `scale`")
    dtype = product_dtype(source, target)
    if isinstance(scale, numbers.Real):
        try:
            value = float(scale)
        except OverflowError:
            value = math.inf
        if abs(value) <= float(np.finfo(dtype).max):
            return None if value == 1 else value
    raise UnsupportedError(f"scale must be one real number that is finite in {dtype}: {scale!r}")


def cast(values: Array, dtype: DType, scale: float | None = None) -> Array:
    """Return `values * scale` as `dtype`, rounded once to nearest even. Integers saturate.

    >>> cast(np.array([0.5, 1.5, 300, -1, np.nan]), np.dtype("uint8")).tolist()
    [0, 2, 255, 0, 0]
    """
    if not values.dtype.isnative:
        values = values.byteswap().view(native_order(values.dtype))
    with np.errstate(all="ignore"):  # overflow and NaN have defined results here
        if scale is not None:
            values = _scaled(values, scale, product_dtype(values.dtype, dtype))
        values = _convert(values, native_order(dtype))
    return values if dtype.isnative else values.byteswap().view(dtype)


def _scaled(values: Array, scale: float, dtype: DType) -> Array:
    if values.dtype.kind != "c":
        return _multiply(values.astype(dtype), dtype.type(scale))
    # Part by part: a complex product would turn an infinite part into NaN in the other.
    product = values.astype(np.result_type(dtype, np.complex64))
    _multiply(product.real, dtype.type(scale))
    _multiply(product.imag, dtype.type(scale))
    return product


def _multiply(values: Array, factor: float) -> Array:
    """Multiply in place. Infinity times zero is x86's NaN, whose sign is set, and never ARM's."""
    if not factor:
        values[np.isinf(values)] = -math.nan
    values *= factor
    return values


def _convert(values: Array, dtype: DType) -> Array:
    if values.dtype == dtype:
        return values
    # ARM converts float16 in hardware, which quiets a signalling NaN, and x86 in NumPy's software,
    # which does not. A product quiets it on both, as in the kernels.
    quiets = np.float16 in (values.dtype, dtype) and is_float(values.dtype)
    if values.dtype.kind == "b" or (is_float(values.dtype) and values.itemsize < 4):
        values = values.astype(_SINGLE)  # exact
    if dtype.kind in "iu":
        return (
            _round_to_integer(values, dtype) if values.dtype.kind == "f" else _clip(values, dtype)
        )
    if is_float(dtype) and dtype.itemsize < 4:
        values = _sticky_single(values)
    return (values * np.float32(1) if quiets else values).astype(dtype, copy=False)


def _clip(values: Array, dtype: DType) -> Array:
    have, want = np.iinfo(values.dtype), np.iinfo(dtype)
    clipped: Array = values.clip(max(have.min, want.min), min(have.max, want.max))
    return clipped.astype(dtype)


def _round_to_integer(values: Array, dtype: DType) -> Array:
    limits, rounded = np.iinfo(dtype), np.rint(values)
    result: Array = rounded.astype(dtype)
    # The largest integer may not be a float, but the power of two above it always is.
    result[rounded >= float(limits.max + 1)] = limits.max
    result[rounded < float(limits.min)] = limits.min
    result[np.isnan(rounded)] = 0
    return result


def _sticky_single(values: Array) -> Array:
    """Return float32 rounded to odd, from which a narrower float rounds as if directly.

    Rounding to nearest twice is wrong just beside a tie: the first step lands on the tie.
    """
    if product_dtype(values.dtype, _SINGLE) == _SINGLE:
        return values.astype(_SINGLE, copy=False)
    if values.dtype.kind in "iu" and values.itemsize == 8:
        # Past 2**53 even float64 would round, so fold the low 11 bits into one that it keeps.
        folded = (values >> 11 | (values & 0x7FF != 0)) << 11
        values = np.where(np.abs(values.astype(_DOUBLE)) >= 2.0**53, folded, values)
    exact = values.astype(_DOUBLE, copy=False)
    single = exact.astype(_SINGLE)
    inexact, rounded_away = single != exact, np.abs(single) > np.abs(exact)
    bits = single.view(np.uint32)
    bits -= rounded_away
    bits |= inexact
    return single
