"""What a cast means, for every pair of dtypes, written in NumPy. Pure."""

import math

import numpy as np

from mmstore.layout.dtypes import Array, DType, is_float, native_order

_SINGLE, _DOUBLE = np.dtype(np.float32), np.dtype(np.float64)


def product_dtype(source: DType, target: DType) -> DType:
    """Return the type that a scale multiplies in: float32 if it holds every value of both."""
    wide = (
        dtype.itemsize > {"i": 2, "u": 2, "c": 8}.get(dtype.kind, 4) for dtype in (source, target)
    )
    return _DOUBLE if any(wide) else _SINGLE


def quantizes(source: DType, target: DType) -> bool:
    """Return whether a zero point is the target's. In any other cast it is the source's."""
    return is_float(source) and target.kind in "iu"


def cast(
    values: Array,
    dtype: DType,
    scale: float | Array | None = None,
    zero_point: float | Array | None = None,
) -> Array:
    """Return `values` as `dtype`, rounded to nearest even. Integers saturate.

    With a scale, what is cast is `values * scale + zero_point` if this `quantizes`, and otherwise
    `(values - zero_point) * scale`. Each of the two operations rounds to `product_dtype`.

    >>> cast(np.array([0.5, 1.5, 300, -1, np.nan]), np.dtype("uint8")).tolist()
    [0, 2, 255, 0, 0]
    """
    if not values.dtype.isnative:
        values = values.byteswap().view(native_order(values.dtype))
    with np.errstate(all="ignore"):  # overflow and NaN have defined results here
        if scale is not None:
            values = _scaled(values, scale, zero_point, dtype)
        values = _convert(values, native_order(dtype))
    return values if dtype.isnative else values.byteswap().view(dtype)


def _scaled(
    values: Array, scale: float | Array, zero_point: float | Array | None, target: DType
) -> Array:
    dtype = product_dtype(values.dtype, target)
    factor = np.asarray(scale, dtype)
    if values.dtype.kind == "c":
        # Part by part: a complex product would turn an infinite part into NaN in the other.
        product = values.astype(np.result_type(dtype, np.complex64))
        _multiply(product.real, factor)
        _multiply(product.imag, factor)
        return product
    is_added, product = quantizes(values.dtype, target), values.astype(dtype)
    if zero_point is not None and not is_added:
        product -= np.asarray(zero_point, dtype)
    _multiply(product, factor)
    if zero_point is not None and is_added:
        product += np.asarray(zero_point, dtype)
    return product


def _multiply(values: Array, factor: Array) -> None:
    """Multiply in place. Infinity times zero is x86's NaN, whose sign is set, and never ARM's."""
    if not factor.all():
        values[np.isinf(values) & (factor == 0)] = -math.nan
    values *= factor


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
