"""The element types that mmstore handles, under the names that files store.

ml_dtypes is imported when one of its types is first needed. Its release 0.7 takes over half a
second to load, since NumPy compares each ufunc loop that is registered with all before it.
"""

import sys
from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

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

# ml_dtypes gives each value a byte, and so does torch for those that it has too.
_SUB_BYTE = ("float4_e2m1fn", "float6_e2m3fn", "float6_e3m2fn", "int2", "uint2", "int4", "uint4")
# Only torch has these. Each is a structured type of one field, whose name tells it from the others.
_OPAQUE = {
    **dict.fromkeys(("float4_e2m1fn_x2", "bits1x8", "bits2x4", "bits4x2", "bits8"), "V1"),
    **{f"{sign}int{bits}": "V1" for sign in ("", "u") for bits in (1, 3, 5, 6, 7)},
    "bits16": "u2",  # for its alignment
}
# These are stored and moved, and never cast. Their values mean little without a scale, and with no
# infinity an overflow would not show.
NARROW = (*_SUB_BYTE, *_OPAQUE)

_ML_DTYPES = _EXTENDED_FLOATS + _SUB_BYTE
_CASTABLE = _NUMPY_OTHERS + _NUMPY_FLOATS + _EXTENDED_FLOATS
_ALL = frozenset(_CASTABLE + NARROW)
_EXTENDED = frozenset(_EXTENDED_FLOATS + NARROW)


class _ByName(dict[str, DType]):
    def __missing__(self, name: str) -> DType:
        if name not in _ML_DTYPES:
            raise KeyError(name)
        import_extended()
        return self[name]


class _Names(dict[DType, str]):
    def __missing__(self, dtype: DType) -> str:
        if getattr(getattr(dtype, "type", None), "__module__", None) == "ml_dtypes":
            import_extended()
        if dtype not in self:
            raise KeyError(dtype)
        return self[dtype]


class _DTypes(Mapping[str, DType]):
    """Every supported dtype by name, though the `NARROW` ones are not listed.

    Listing or testing the names imports nothing.
    """

    def __getitem__(self, name: str) -> DType:
        return _BY_NAME[name]

    def __contains__(self, name: object) -> bool:
        return name in _ALL

    def __iter__(self) -> Iterator[str]:
        return iter(_CASTABLE)

    def __len__(self) -> int:
        return len(_CASTABLE)


DTYPES: Mapping[str, DType] = _DTypes()
_BY_NAME = _ByName({name: np.dtype(name) for name in _NUMPY_OTHERS + _NUMPY_FLOATS})
# `dtype.name` is computed in Python on every call, which shows when there are many tensors.
_NAMES = _Names(
    {d: name for name, dtype in _BY_NAME.items() for d in (dtype.newbyteorder(), dtype)}
)


def _add(dtypes: Mapping[str, DType]) -> None:
    # Names first, for another thread that finds a dtype and at once asks what it is called.
    _NAMES.update({dtype: name for name, dtype in dtypes.items()})
    _BY_NAME.update(dtypes)


_add({name: np.dtype([(name, code)], align=code != "V1") for name, code in _OPAQUE.items()})


def import_extended() -> None:
    """Import ml_dtypes, and have the names of its types give the real ones."""
    import ml_dtypes

    _add({name: np.dtype(getattr(ml_dtypes, name)) for name in _ML_DTYPES})


def use_stand_ins() -> None:
    """Spare importing ml_dtypes, in a process that will list tensors and never read a value.

    Each of its types becomes an opaque one with the right name and width. A `Desc` that is made
    meanwhile may be cached, so `import_extended` does not undo all of this.
    """
    if "ml_dtypes" not in sys.modules:
        _add({name: np.dtype([(name, f"V{width_of(name)}")]) for name in _ML_DTYPES})


def width_of(name: str) -> int:
    """Return the bytes in one element. Unlike `DTYPES[name]`, this never imports ml_dtypes.

    >>> all(width_of(name) == dtype.itemsize for name, dtype in DTYPES.items())
    True
    """
    if name in _ML_DTYPES:
        return 2 if name == "bfloat16" else 1
    return _BY_NAME[name].itemsize


def as_dtype(value: Any) -> DType:
    """Return the NumPy dtype for a name, a NumPy type or a torch dtype. Byte order is kept.

    >>> as_dtype("bfloat16").itemsize, as_dtype(">i4").str
    (2, '>i4')
    """
    if type(value).__module__ == "torch":
        value = str(value).removeprefix("torch.")
    if isinstance(value, str) and value in _ALL:
        return _BY_NAME[value]
    try:
        dtype: DType = np.dtype(value)
        name = _NAMES[dtype]
    except (TypeError, ValueError, SyntaxError, KeyError):
        pass
    else:
        if value is not None:
            return _BY_NAME[name] if dtype.isnative else dtype
    raise UnsupportedError(f"dtype {value!r} is not supported; use one of {', '.join(DTYPES)}")


def dtype_name(dtype: DType) -> str:
    """Return the name of a supported dtype, whatever its byte order."""
    return _NAMES[dtype]


def native_order(dtype: DType) -> DType:
    """Return `dtype` in this machine's byte order."""
    return _BY_NAME[_NAMES[dtype]]


def is_float(dtype: DType) -> bool:
    """Return whether `dtype` is a real floating type, bfloat16 and the 8-bit floats included."""
    name = _NAMES[dtype]
    return name in _NUMPY_FLOATS or name in _EXTENDED_FLOATS


def is_extended(dtype: DType) -> bool:
    """Return whether `dtype` is not one of NumPy's own, so that NumPy cannot export it."""
    return _NAMES[dtype] in _EXTENDED


def is_narrow(dtype: DType) -> bool:
    """Return whether `dtype` is one of the `NARROW` types."""
    try:
        return _NAMES[dtype] in NARROW
    except KeyError:  # such as text, which NumPy may have made of a list
        return False


def is_opaque(dtype: DType) -> bool:
    """Return whether NumPy knows only the bits of `dtype`, and not its values."""
    return _NAMES[dtype] in _OPAQUE


def as_numbers(values: Array) -> Array:
    """Return an array in a type that NumPy computes with. Of an opaque type that is the bits.

    >>> as_numbers(np.array([0x21], "u1").view(DTYPES["float4_e2m1fn_x2"])).tolist()
    [33]
    """
    if is_opaque(values.dtype):
        return values.view(f"u{values.itemsize}")
    if not is_narrow(values.dtype):
        return values
    return values.astype(np.int8 if "int" in _NAMES[values.dtype] else np.float32)


def dtype_text(dtype: DType) -> str:
    """Return what `str` does, or the name if that would be a list of fields."""
    return _NAMES[dtype] if dtype.names else str(dtype)


def check_cast(source: DType, target: DType) -> None:
    """Raise `UnsupportedError` for the casts that are refused: complex to real, and narrow ones."""
    if source != target and (narrow := [d for d in (source, target) if is_narrow(d)]):
        if dtype_text(source) == "float4_e2m1fn_x2":
            remedy = (
                "for its values, with b = its bytes as uint8, use numpy.stack([b & 15, b >> 4], -1)"
                ".view(ml_dtypes.float4_e2m1fn).astype('float32')"
            )
        elif any(map(is_opaque, narrow)):
            remedy = "`view` its bits as integers"
        else:
            remedy = "convert it as a NumPy array, with `astype`"
        raise UnsupportedError(
            f"cannot cast {dtype_text(source)} to {dtype_text(target)}: packed types and those "
            "narrower than a byte are only kept as they are. Leave the tensor in its own dtype, "
            f"and {remedy}"
        )
    if source.kind == "c" and target.kind != "c":
        raise UnsupportedError(
            f"casting {source} to {target} would drop the imaginary part; "
            "take the real part or the magnitude first"
        )
