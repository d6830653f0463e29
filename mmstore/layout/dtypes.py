"""The element types that mmstore handles, under the names that files store."""

from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

from mmstore.errors import UnsupportedError

DType: TypeAlias = np.dtype[Any]
Array: TypeAlias = np.ndarray[Any, Any]

_NUMPY_FLOATS = ("float16", "float32", "float64")
_NUMPY_OTHERS = (
    "bool",
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
    "complex64",
    "complex128",
)
_EXTENDED_FLOATS = (
    "bfloat16",
    "float8_e3m4",
    "float8_e4m3",
    "float8_e4m3b11fnuz",
    "float8_e4m3fn",
    "float8_e4m3fnuz",
    "float8_e5m2",
    "float8_e5m2fnuz",
    "float8_e8m0fnu",
)

DTYPES: dict[str, DType] = {
    **{name: np.dtype(name) for name in _NUMPY_OTHERS + _NUMPY_FLOATS},
    **{name: np.dtype(getattr(ml_dtypes, name)) for name in _EXTENDED_FLOATS},
}
# `dtype.name` is computed in Python on every call, which shows when there are many tensors.
_NAMES: dict[DType, str] = {
    **{DTYPES[name].newbyteorder(): name for name in _NUMPY_OTHERS + _NUMPY_FLOATS},
    **{dtype: name for name, dtype in DTYPES.items()},
}


def as_dtype(value: Any) -> DType:
    """Return the NumPy dtype for a name, a NumPy type or a torch dtype. Byte order is kept.

    >>> as_dtype("bfloat16").itemsize, as_dtype(">i4").str
    (2, '>i4')
    """
    if type(value).__module__ == "torch":
        value = str(value).removeprefix("torch.")
    try:
        dtype: DType = np.dtype(value)
    except (TypeError, ValueError, SyntaxError):
        pass
    else:
        if value is not None and dtype in _NAMES:
            return DTYPES[_NAMES[dtype]] if dtype.isnative else dtype
    raise UnsupportedError(f"dtype {value!r} is not supported; use one of {', '.join(DTYPES)}")


def dtype_name(dtype: DType) -> str:
    """Return the name of a supported dtype, whatever its byte order."""
    return _NAMES[dtype]


def native_order(dtype: DType) -> DType:
    """Return `dtype` in this machine's byte order."""
    return DTYPES[_NAMES[dtype]]


def is_float(dtype: DType) -> bool:
    """Return whether `dtype` is a real floating type, bfloat16 and the 8-bit floats included."""
    return _NAMES[dtype] in _NUMPY_FLOATS or is_extended(dtype)


def is_extended(dtype: DType) -> bool:
    """Return whether `dtype` comes from ml_dtypes, so that NumPy cannot export it."""
    return _NAMES[dtype] in _EXTENDED_FLOATS


def check_cast(source: DType, target: DType) -> None:
    """Raise `UnsupportedError` for the one cast that is refused: complex to real."""
    if source.kind == "c" and target.kind != "c":
        raise UnsupportedError(
            f"casting {source} to {target} would drop the imaginary part; "
            "take the real part or the magnitude first"
        )
