"""The tagged tree that holds plain Python values around tensors, with their types and no pickle."""

import argparse
import collections
import math
import pathlib
import struct
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeAlias, TypeGuard

import msgspec
import numpy as np

from mmstore.errors import Error, FormatError, UnsupportedError
from mmstore.layout.dtypes import DTYPES, as_dtype, dtype_name, native_order
from mmstore.memory.torch_exchange import import_torch

MAX_DEPTH = 100

Path: TypeAlias = tuple[Any, ...]


class Ref(msgspec.Struct, tag="tensor", tag_field="tag", array_like=True, frozen=True, gc=False):
    """The tensor called `name`."""

    name: str


class Atom(msgspec.Struct, tag="value", tag_field="tag", array_like=True, frozen=True, gc=False):
    """A value that JSON has no exact form for."""

    type: str
    text: str


class Items(msgspec.Struct, tag="sequence", tag_field="tag", array_like=True, frozen=True):
    """A list, a tuple or a set. `fields` has a named tuple's name and then its fields."""

    type: str
    items: "list[Node]"
    fields: tuple[str, ...] = ()


class Pairs(msgspec.Struct, tag="mapping", tag_field="tag", array_like=True, frozen=True):
    """A mapping, or an object as the mapping of its parts.

    `metadata` is what torch hangs on a state dict. `recipe` says what the object was, and may
    refer to more tensors.
    """

    type: str
    items: "list[tuple[Node, Node]]"
    metadata: "Node" = None
    recipe: "Node" = None


Node: TypeAlias = bool | int | float | str | Ref | Atom | Items | Pairs | None

_EXACT_INTEGERS = range(-(2**53), 2**53)  # every JSON parser keeps these
_SEQUENCES = {"list": list, "tuple": tuple, "set": set, "frozenset": frozenset}
_MAPPINGS = {"ordered_dict": collections.OrderedDict, "counter": collections.Counter, "dict": dict}


def is_mapping(node: Node) -> TypeGuard[Pairs]:
    """Return whether keys can be added to `node` and removed from it."""
    return isinstance(node, Pairs) and (node.type in _MAPPINGS or node.type == "namespace")


def label(path: Path) -> str:
    """Return the name of the value at `path`.

    >>> label(("model", "fc.weight")), label(())
    ('model/fc.weight', 'tensor')
    """
    text = "/".join(map(str, path)) if path else "tensor"
    return text.encode(errors="backslashreplace").decode()


def check_name(name: object, what: str) -> str:
    """Return `name` if a file can hold it as text."""
    if not isinstance(name, str) or not _is_text(name):
        raise UnsupportedError(f"{what} must be a string of valid Unicode, got {name!r}")
    return str(name)


class Encoder:
    """Turns Python values into nodes. A subclass adds tensors by overriding `other`."""

    def __init__(self) -> None:
        self._open: set[int] = set()

    def encode(self, value: Any, path: Path = ()) -> Node:
        """Return the node for `value`, or raise `UnsupportedError` that names its `path`."""
        if (node := _scalar_node(value, path)) is not NotImplemented:
            return node  # type: ignore[no-any-return]
        if id(value) in self._open:
            raise UnsupportedError(f"{label(path)!r} contains itself; a cycle cannot be saved")
        if len(self._open) >= MAX_DEPTH:
            raise UnsupportedError(
                f"{label(path[:8])!r} is nested past the limit of {MAX_DEPTH} levels"
            )
        self._open.add(id(value))
        try:
            return self.other(value, path)
        finally:
            self._open.remove(id(value))

    def other(self, value: Any, path: Path) -> Node:
        """Return the node for anything but a scalar."""
        if isinstance(value, argparse.Namespace):
            return Pairs("namespace", self._pairs(vars(value), path))
        if isinstance(value, Mapping):
            kind = next((k for k, t in _MAPPINGS.items() if isinstance(value, t)), "dict")
            metadata = getattr(value, "_metadata", None) if kind == "ordered_dict" else None
            return Pairs(kind, self._pairs(value, path), self._plain(metadata, path))
        if isinstance(value, set | frozenset):
            # Sorted, since the order of a set differs from one process to the next.
            members = sorted((self._plain(item, path) for item in value), key=msgspec.json.encode)
            return Items("set" if isinstance(value, set) else "frozenset", members)
        if isinstance(value, list | tuple):
            fields = getattr(value, "_fields", None)
            items = [self.encode(item, (*path, key)) for key, item in children(value)]
            if fields is not None:
                return Items("namedtuple", items, (type(value).__name__, *fields))
            if type(value) is getattr(sys.modules.get("torch"), "Size", None):
                return Items("torch.Size", items)
            return Items("list" if isinstance(value, list) else "tuple", items)
        raise UnsupportedError(
            f"{label(path)!r} is a {type(value).__qualname__}, which cannot be saved here. "
            "Convert it to numbers, strings, bytes or containers of them"
        )

    def _pairs(self, mapping: Mapping[Any, Any], path: Path) -> list[tuple[Node, Node]]:
        return [
            (self._plain(key, path), self.encode(item, (*path, key)))
            for key, item in mapping.items()
        ]

    def _plain(self, value: Any, path: Path) -> Node:
        """Encode a key or the like, which cannot hold a tensor."""
        if value is None or (type(value) is str and value.isascii()):
            return value
        plain = Encoder()
        plain._open = self._open
        return plain.encode(value, path)


def encode_attrs(attrs: Mapping[str, Any] | None) -> dict[str, Node]:
    """Return the nodes for named values that hold no tensors."""
    if not isinstance(attrs, Mapping | None):
        raise UnsupportedError(f"attrs must be a mapping, got a {type(attrs).__name__}")
    return {
        check_name(key, "an attribute's name"): Encoder().encode(value, ("attrs", key))
        for key, value in (attrs or {}).items()
    }


def children(value: Any) -> Iterator[tuple[Any, Any]]:
    """Yield the key and the value of each part of a mapping, a namespace or a sequence."""
    if isinstance(value, Mapping | argparse.Namespace):
        return iter((value if isinstance(value, Mapping) else vars(value)).items())
    return zip(getattr(value, "_fields", range(len(value))), value, strict=True)


def decode(node: Node, tensor: Callable[[str], Any] | None = None, *, torch: bool = True) -> Any:
    """Return the value of `node`. Without `torch`, its types come back as plain ones."""

    def build(node: Node, depth: int) -> Any:
        if isinstance(node, Ref):
            if tensor is None:
                raise FormatError(f"tensor {node.name!r} stands where only plain values can")
            return tensor(node.name)
        if not isinstance(node, Atom | Items | Pairs):
            return node
        check_depth(depth)
        try:
            if isinstance(node, Atom):
                return _atom_value(node, torch)
            if isinstance(node, Items):
                return _sequence(node, [build(item, depth + 1) for item in node.items], torch)
            pairs = {build(key, depth + 1): build(item, depth + 1) for key, item in node.items}
            if len(pairs) < len(node.items):
                raise ValueError("a key is repeated")
            return _mapping(node, pairs, build(node.metadata, depth + 1))
        except Error:
            raise
        except (ValueError, TypeError, LookupError, RuntimeError, struct.error) as error:
            raise FormatError(f"a stored {node.type!r} value is invalid ({error!r})") from None

    return build(node, 0)


def check_depth(depth: int) -> None:
    """Refuse a stored structure that is nested too deeply."""
    if depth > MAX_DEPTH:
        raise FormatError(f"the structure is nested past the limit of {MAX_DEPTH} levels")


def references(node: Node, depth: int = 0, *, recipes: bool = True) -> Iterator[str]:
    """Yield the name of each tensor under `node`, with or without those in recipes."""
    if isinstance(node, Ref):
        yield node.name
    elif isinstance(node, Items | Pairs):
        check_depth(depth)
        for item in node.items:
            part = item[1] if isinstance(item, tuple) else item
            yield from references(part, depth + 1, recipes=recipes)
        if recipes and isinstance(node, Pairs):
            yield from references(node.recipe, depth + 1)


def _is_text(value: str) -> bool:
    return value.isascii() or value == value.encode(errors="replace").decode()


def _hex_text(value: str) -> str:
    return value.encode(errors="surrogatepass").hex()


def _scalar_node(value: Any, path: Path) -> Any:
    kind = type(value)
    if value is None or kind is bool:
        return value
    if kind in (str, np.str_):
        return str(value) if _is_text(value) else Atom("str", _hex_text(value))
    if kind is int:
        return value if value in _EXACT_INTEGERS else Atom("int", f"{value:x}")
    if kind is float:
        return value if math.isfinite(value) else Atom("float", struct.pack("<d", value).hex())
    if kind is complex:
        return Atom("complex", struct.pack("<dd", value.real, value.imag).hex())
    if kind in (bytes, bytearray):
        return Atom(kind.__name__, value.hex())
    if isinstance(value, pathlib.PurePath):
        pure = not isinstance(value, pathlib.Path)
        return Atom("pure_path" if pure else "path", _hex_text(value.as_posix()))
    if kind.__module__ == "torch" and kind.__name__ in ("dtype", "device"):
        return Atom(f"torch.{kind.__name__}", str(value).removeprefix("torch."))
    try:
        if isinstance(value, np.generic):
            return Atom(
                f"numpy.{dtype_name(as_dtype(value.dtype))}", np.array(value).tobytes().hex()
            )
        if isinstance(value, np.dtype):
            order = "" if as_dtype(value).isnative else ">"
            return Atom("dtype", order + dtype_name(value))
        if isinstance(value, type) and issubclass(value, np.generic):
            return Atom("scalar_type", dtype_name(as_dtype(value)))
    except UnsupportedError as error:
        raise UnsupportedError(f"{label(path)!r}: {error}") from None
    return NotImplemented


def _atom_value(node: Atom, torch: bool) -> Any:
    text = node.text
    match node.type.partition("."):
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


def _sequence(node: Items, items: list[Any], torch: bool) -> Any:
    if node.type == "torch.Size":
        return import_torch().Size(items) if torch else tuple(items)
    if node.type == "namedtuple":
        # Finding the original class would take an import, so this is a new one just like it.
        return _namedtuple(node.fields)._make(items)
    return _SEQUENCES[node.type](items)


_namedtuples: dict[tuple[str, ...], Any] = {}


def _namedtuple(fields: tuple[str, ...]) -> Any:
    if fields not in _namedtuples:
        _namedtuples[fields] = collections.namedtuple(fields[0], fields[1:], rename=True)
    return _namedtuples[fields]


def _mapping(node: Pairs, pairs: dict[Any, Any], metadata: Any) -> Any:
    if node.type == "namespace":
        namespace = argparse.Namespace()
        vars(namespace).update(pairs)
        return namespace
    mapping = _MAPPINGS[node.type](pairs)
    if metadata is not None and node.type == "ordered_dict":
        mapping._metadata = metadata
    return mapping
