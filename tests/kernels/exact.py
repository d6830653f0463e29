"""Casts of single numbers in exact rational arithmetic."""

import math
from fractions import Fraction

import ml_dtypes
import numpy as np


def to_python(array):
    """Return the exact values of `array` as Python numbers."""
    with np.errstate(all="ignore"):
        return (array if array.dtype.kind in "biuc" else array.astype(np.float64)).tolist()


def cast(number, dtype):
    if dtype.kind == "b":
        return bool(number)
    if dtype.kind == "c":
        part = np.dtype(f"f{dtype.itemsize // 2}")
        return complex(to_float(number.real, part), to_float(number.imag, part))
    if dtype.kind not in "iu":
        return to_float(number, dtype)
    if number != number:
        return 0
    limits = np.iinfo(dtype)
    return round(min(max(number, limits.min), limits.max))


def to_float(number, dtype):
    info = ml_dtypes.finfo(dtype.name)
    powers_only = "e8m0" in dtype.name
    if number != number or (powers_only and number <= 0):
        return math.nan
    size = abs(number)
    if size not in (0, math.inf):
        exact = Fraction(size)
        exponent = exact.numerator.bit_length() - exact.denominator.bit_length()
        step = Fraction(2) ** (max(exponent, info.minexp) - info.nmant)
        size = round(exact / step) * step
    if size > float(info.max):
        size = math.nan if "fn" in dtype.name else math.inf
    if size == 0 and dtype.name.endswith("uz"):
        return 0.0
    return math.copysign(float(size), number)
