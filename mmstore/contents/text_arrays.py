"""NumPy's arrays of text and of times, which are values in the structure and not tensors."""

import json
import math
import re
from typing import Any

import numpy as np

from mmstore.contents.standard import TIME_DTYPE
from mmstore.errors import UnsupportedError
from mmstore.layout.dtypes import Array

KINDS = "USTOMm"
MAX_ELEMENTS = 1 << 22
MAX_BYTES = 256 << 20
# Bytes of array for each character of its text. Strings of a fixed width may be mostly padding,
# with which a small file could otherwise fill the memory.
_EXPANSION = 256
_FIXED = re.compile(r"[<>]U\d{1,9}|\|S\d{1,9}|\|O")
_PAIR = re.compile("(?<=[\ud800-\udbff])(?=[\udc00-\udfff])")  # which JSON would make one character


def is_text_array(value: Any) -> bool:
    """Return whether `value` is an array that is saved as a value."""
    return type(value) is np.ndarray and value.dtype.kind in KINDS


def holds_text(array: Array) -> bool:
    """Return whether an array of objects has only strings, with `None` or NaN for missing ones."""
    return all(isinstance(item, str | bytes) or _is_missing(item) for item in array.flat)


def array_text(array: Array) -> str:
    """Return JSON for the dtype, the shape and the elements of `array`.

    >>> array_text(np.array([["a", "bc"]]))
    '["<U2",[1,2],["a","bc"]]'
    """
    _check_size(array.size, array.nbytes)
    dtype, flat = array.dtype, array.reshape(-1)
    if dtype.kind == "O" and not holds_text(flat):
        raise UnsupportedError(
            "an array of dtype object is saved only if it holds strings; save its `tolist()`"
        )
    if dtype.kind in "Mm":
        items = flat.view(f"{dtype.str[0]}i8").tolist()
    else:
        items = list(map(_item, flat.tolist()))
    text = json.dumps([_dtype_form(dtype), array.shape, items], separators=(",", ":"))
    return text.ljust(-(-array.nbytes // _EXPANSION))


def array_value(text: str) -> Array:
    """Return the array that has this text, or raise `ValueError` or the like."""
    form, shape, items = json.loads(text)
    dtype = _dtype_of(form)
    _check_size(len(items), len(items) * dtype.itemsize)
    if len(items) * dtype.itemsize > _EXPANSION * len(text) or min(shape, default=0) < 0:
        raise ValueError("its size does not fit its text")
    if dtype.kind in "Mm":
        counts: Array = np.fromiter(items, f"{dtype.str[0]}i8").view(dtype)
        return counts.reshape(shape)
    values = list(map(_element, items))
    if dtype.kind in "SU" and max(map(len, values), default=0) * dtype.alignment > dtype.itemsize:
        raise ValueError("a string is longer than its dtype")
    return np.array(values, dtype).reshape(shape)


def _check_size(size: int, nbytes: int) -> None:
    if size > MAX_ELEMENTS or nbytes > MAX_BYTES:
        raise UnsupportedError(
            f"an array of text or times is past the limit of {MAX_ELEMENTS:,} elements or "
            f"{MAX_BYTES >> 20} MiB. Save it as numbers, such as its `view('uint8')`"
        )


def _is_missing(item: Any) -> bool:
    return item is None or (type(item) is float and math.isnan(item))


def _item(value: Any) -> Any:
    if isinstance(value, str):
        return value if value.isascii() or len(pieces := _PAIR.split(value)) == 1 else pieces
    return {"bytes": value.hex()} if isinstance(value, bytes) else value and {"float": "nan"}


def _element(item: Any) -> Any:
    match item:
        case str() | None:
            return item
        case list():
            return "".join(item)
        case {"bytes": str(digits)}:
            return bytes.fromhex(digits)
        case {"float": "nan"}:
            return math.nan
    raise ValueError("an element is no string")


def _dtype_form(dtype: Any) -> Any:
    if dtype.kind != "T":
        return dtype.str
    if not hasattr(dtype, "na_object"):
        return {"coerce": dtype.coerce}
    if not (type(dtype.na_object) is str or _is_missing(dtype.na_object)):
        raise UnsupportedError(f"{dtype} is not supported; use None or NaN for missing strings")
    return {"coerce": dtype.coerce, "na_object": _item(dtype.na_object)}


def _dtype_of(form: Any) -> Any:
    if isinstance(form, dict):
        missing = {"na_object": _element(form["na_object"])} if "na_object" in form else {}
        return np.dtypes.StringDType(coerce=bool(form["coerce"]), **missing)
    if not (_FIXED.fullmatch(form) or TIME_DTYPE.fullmatch(form)):
        raise ValueError(f"unknown dtype {form[:40]!r}")
    return np.dtype(form)
