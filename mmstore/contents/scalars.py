"""Single values in a stored structure: numbers, text, dtypes and the like, kept exactly."""

import enum
import math
import pathlib
import struct
from typing import Any

import msgspec
import numpy as np

from mmstore.contents.partials import (
    NamedFunction,
    function_named,
    functions_in,
    name_of,
    with_functions,
)
from mmstore.contents.standard import STANDARD, member_text, standard_text, standard_value
from mmstore.contents.text_arrays import array_text, array_value, is_text_array
from mmstore.errors import UnsupportedError
from mmstore.layout.dtypes import DTYPES, as_dtype, dtype_name, native_order
from mmstore.optional import import_torch

_EXACT_INTEGERS = range(-(2**53), 2**53)  # every JSON parser keeps these


class Scalar(msgspec.Struct, tag="value", tag_field="tag", array_like=True, frozen=True, gc=False):
    """A value that JSON has no exact form for."""

    type: str
    text: str


def is_text(value: str) -> bool:
    """Return whether `value` has no lone surrogate, which UTF-8 cannot hold."""
    return value.isascii() or value == value.encode(errors="replace").decode()


def _hex_text(value: str) -> str:
    return value.encode(errors="surrogatepass").hex()


def scalar_node(value: Any) -> Any:
    """Return the node for a value that has no parts, or else `NotImplemented`."""
    kind = type(value)
    if value is None or kind is bool:
        return value
    if isinstance(value, str) and not isinstance(value, enum.Enum):  # such as torch.__version__
        return str.__str__(value) if is_text(value) else Scalar("str", _hex_text(value))
    if kind is int:
        return value if value in _EXACT_INTEGERS else Scalar("int", f"{value:x}")
    if kind is float:
        return value if math.isfinite(value) else Scalar("float", struct.pack("<d", value).hex())
    if kind is complex:
        return Scalar("complex", struct.pack("<dd", value.real, value.imag).hex())
    # A store's attributes give a subclass of bytearray, which has nothing but its bytes.
    if kind is bytes or (isinstance(value, bytearray) and not hasattr(value, "__dict__")):
        return Scalar("bytes" if kind is bytes else "bytearray", value.hex())
    if kind in (range, slice):
        bounds = (value.start, value.stop, value.step)
        if all(type(bound) in (int, type(None)) for bound in bounds):
            return Scalar(kind.__name__, ":".join("" if b is None else str(b) for b in bounds))
    if isinstance(value, pathlib.PurePath):
        pure = not isinstance(value, pathlib.Path)
        return Scalar("pure_path" if pure else "path", _hex_text(value.as_posix()))
    if kind.__module__ == "torch" and kind.__name__ in ("dtype", "device"):
        return Scalar(f"torch.{kind.__name__}", str(value).removeprefix("torch."))
    if found := standard_text(value):
        return Scalar(*found)
    if kind is np.ndarray and is_text_array(value):
        return Scalar("array", array_text(value))
    if kind is NamedFunction and not value.lacks:
        return Scalar("function", value.name)
    if isinstance(value, np.generic):
        return Scalar(f"numpy.{dtype_name(as_dtype(value.dtype))}", np.array(value).tobytes().hex())
    if isinstance(value, np.dtype):
        order = "" if as_dtype(value).isnative else ">"
        return Scalar("dtype", order + dtype_name(value))
    if isinstance(value, type) and issubclass(value, np.generic):
        return Scalar("scalar_type", dtype_name(as_dtype(value)))
    return NotImplemented


def partial_parts(partial: Any) -> dict[str, Any]:
    """Return what is saved of a partial, with names for the functions and enums in it."""

    def by_name(value: Any) -> Any:
        if isinstance(value, enum.Enum):
            return Scalar("enum_member", member_text(value))
        is_function = scalar_node(value) is NotImplemented and (name := name_of(value))
        return NamedFunction(str(name)) if is_function else value

    try:
        for name, found in functions_in(partial).items():
            if len(found) > 1:
                raise UnsupportedError(f"a partial has several functions called {name}; rename one")
        args, keywords = with_functions((partial.args, partial.keywords), by_name)
    except RecursionError:
        raise UnsupportedError("a partial contains itself, and a cycle cannot be saved") from None
    return {"func": name_of(partial.func), "args": args, "keywords": keywords}


def scalar_value(node: Scalar, torch: bool) -> Any:
    """Return the value of `node`. Without `torch`, its types come back as plain ones."""
    text = node.text
    match node.type.partition("."):
        case "callable" | "opaque", "", "":  # code is not in the file
            return text if node.type == "callable" else None
        case name, "", "" if name in STANDARD:
            return standard_value(name, text)
        case "array", "", "":
            return array_value(text)
        case "function", "", "":
            return function_named(text, torch)
        case "range" | "slice", "", "":
            bounds = [int(bound) if bound else None for bound in text.split(":")]
            return (range if node.type == "range" else slice)(*bounds)  # type: ignore[arg-type]
        case "int", "", "":
            return int(text, 16)
        case "float", "", "":
            return struct.unpack("<d", bytes.fromhex(text))[0]
        case "complex", "", "":
            return complex(*struct.unpack("<dd", bytes.fromhex(text)))
        case "bytes" | "bytearray", "", "":
            return (bytes if node.type == "bytes" else bytearray).fromhex(text)
        case "str" | "path" | "pure_path", "", "":
            make = {"str": str, "path": pathlib.Path, "pure_path": pathlib.PurePosixPath}[node.type]
            return make(bytes.fromhex(text).decode(errors="surrogatepass"))
        case "dtype", "", "":
            dtype = DTYPES[text.removeprefix(">")]
            return as_dtype(dtype.newbyteorder(">")) if text.startswith(">") else dtype
        case "scalar_type", "", "":
            return DTYPES[text].type
        case "numpy", ".", name:
            (scalar,) = np.frombuffer(bytes.fromhex(text), native_order(DTYPES[name]))
            return scalar
        case "torch", ".", "dtype" | "device" if not torch:
            return DTYPES.get(text, text)
        case "torch", ".", "device":
            return import_torch().device(text)
        case "torch", ".", "dtype":
            module = import_torch()
            # Not getattr, which would let a file choose one of torch's lazy imports.
            if isinstance(found := vars(module).get(text), module.dtype):
                return found
    raise ValueError(f"unknown type or text {text[:40]!r}")
