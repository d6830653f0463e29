"""Reading a `.params` file with the symbol beside it, and writing one that MXNet 1.x loads."""

import dataclasses
import io
import json
import os
import re
import struct
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from mmstore.buffers.base import View, view_of_array
from mmstore.contents.aliasing import Packing, stored_dtype
from mmstore.contents.encoder import encode_attrs
from mmstore.contents.table import Contents, Item
from mmstore.contents.tree import (
    MappingNode,
    Node,
    SequenceNode,
    TensorRef,
    is_mapping,
    parts,
    references,
)
from mmstore.copy.write import write_in_order
from mmstore.errors import Error, UnsupportedError, an, listing, warn
from mmstore.files.local import LocalFile, Writable
from mmstore.files.stream import FileStream, on_disk
from mmstore.formats.base import Locate
from mmstore.formats.metadata import plain_values
from mmstore.formats.mxnet.records import DTYPE_NAMES, MAGIC, V2, V3, Records, invalid
from mmstore.formats.unpickling.builder import contents_of
from mmstore.layout.desc import Desc
from mmstore.layout.dtypes import DTYPES, DType, dtype_name, is_float

ROLES = {"arg:": "param", "aux:": "aux"}
MAX_NAME = 1 << 20  # bytes
_MAX_SYMBOL = 100_000_000
_BAD_SYMBOL = (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError, Error)
# MXNet 1.x lacks these, and the types beside them hold every value exactly.
_WIDER = {"int16": "int32", "uint16": "int32", "uint32": "int64"}
_CPU = (1, 0)


def read(source: LocalFile, locate: Locate) -> tuple[Contents, int]:
    """Return a dict of the arrays, or a list if they have no names, and where the file ends."""
    stream = io.BufferedReader(FileStream(source), 1024)
    records = Records(source, stream, source.size(), locate)
    records.take(len(MAGIC))
    arrays = [records.array() for _ in range(*records.numbers("Q"))]
    (count,) = records.numbers("Q")
    if not count:
        return contents_of([make and make(None, {}) for make in arrays], source), stream.tell()
    if count != len(arrays):
        raise invalid(f"it has {len(arrays):,} arrays and {count:,} names")
    names = [_name(records) for _ in arrays]
    if len(set(names)) < count:
        raise invalid("two of its arrays have the same name")
    attrs, multipliers = _symbol(source) if any(name[:4] in ROLES for name in names) else ({}, {})
    tensors = {
        name: make and make(ROLES.get(name[:4]), multipliers.get(name, {}))
        for name, make in zip(names, arrays, strict=True)
    }
    return dataclasses.replace(contents_of(tensors, source), attrs=attrs), stream.tell()


def _name(records: Records) -> str:
    (length,) = records.numbers("Q")
    if length > MAX_NAME:
        raise invalid(f"a name of {length:,} bytes is past the limit of {MAX_NAME:,}")
    try:
        return records.take(length).decode()
    except UnicodeDecodeError as error:
        raise invalid(f"the name {error.object!r:.100} is not UTF-8") from None


def _symbol(source: LocalFile) -> tuple[dict[str, Node], dict[str, dict[str, float]]]:
    """Return the graph as attributes, and the multipliers of each array that has any."""
    own = on_disk(source).file.path
    # The name that was given first: a cache may keep its files under hashes, behind links.
    stems = [re.sub(r"(-\d+)?\.params(\.gz)?\Z", "", name) for name in (source.name, own or "")]
    paths = [f"{stem}-symbol.json" for stem in stems if own]
    if (path := next(filter(os.path.isfile, paths), None)) is None:
        return {}, {}
    try:
        if os.path.getsize(path) > _MAX_SYMBOL:
            raise ValueError(f"it is past the limit of {_MAX_SYMBOL:,} bytes")
        with open(path, "rb") as file:
            graph = json.load(file)
        variables = [node for node in graph["nodes"] if node["op"] == "null"]
        found = {role + node["name"]: _multipliers(node) for node in variables for role in ROLES}
        return encode_attrs({"symbol": graph}), found
    except _BAD_SYMBOL as error:
        warn(
            f"{path} is not a symbol that can be read ({error!r:.200}), so {source.name} comes "
            "without its graph and multipliers. Copy it again"
        )
        return {}, {}


def _multipliers(node: dict[str, Any]) -> dict[str, float]:
    attrs = {**node.get("attr", {}), **node.get("attrs", {})}  # the first before MXNet 1.0
    return {
        name: float(attrs[key])
        for name in ("lr_mult", "wd_mult")
        for key in (name, f"__{name}__")
        if key in attrs
    }


def write(contents: Contents, target: Writable) -> None:
    """Write the tensors row-major under their names, or without names if they are a list."""
    structure = contents.whole_structure()
    if values := [name for name, node in plain_values(structure) if _holds_a_value(node)]:
        raise UnsupportedError(
            f"{target.name}: a .params file holds only tensors, and would lose {listing(values)}. "
            "Leave that out, or use the native format"
        )
    # What only a recipe has, such as a buffer that is not persistent, is not in a state dict.
    items = {name: contents.items[name] for name in references(structure, recipes=False)}
    dtypes = {name: stored_dtype(item) for name, item in items.items()}
    descs = {
        name: Desc(item.view.desc.shape, _writable_dtype(dtypes[name], name, target))
        for name, item in items.items()
    }
    is_list = isinstance(structure, SequenceNode) and structure.items == list(map(TensorRef, items))
    names = [] if is_list else [_encoded(name, target) for name in items]
    widened = [name for name, desc in descs.items() if desc.dtype != dtypes[name]]
    # MXNet takes a V2 record of no axes for a missing array, and one version for the whole file.
    scalars = [name for name, desc in descs.items() if not desc.shape]
    lost = "; ".join([*_lost_structure(structure, is_list), *_losses(contents, items, widened)])
    notes = [f"a .params file cannot hold {lost}. The native format can"] if lost else []
    if scalars:
        notes.append(f"MXNet loads it only under `mx.np_shape()`, since {listing(scalars)} is 0-d")
    if notes:
        warn(f"{target.name}: {'. '.join(notes)}")
    version = V3 if scalars else V2
    pieces: list[tuple[View, Desc]] = []
    for name, desc in descs.items():
        rank, code = len(desc.shape), DTYPE_NAMES.index(dtype_name(desc.dtype))
        head = struct.pack(f"<Iii{rank}qiii", version, 0, rank, *desc.shape, *_CPU, code)
        pieces += [_verbatim(head), (items[name].view, desc)]
    table = [struct.pack("<Q", len(names)), *[struct.pack("<Q", len(n)) + n for n in names]]
    pieces.append(_verbatim(b"".join(table)))
    write_in_order(target, MAGIC + struct.pack("<Q", len(items)), pieces, direct=False)


def _holds_a_value(node: Node) -> bool:
    """Return whether `node` is more than empty containers and the `None` of a selection."""
    if isinstance(node, SequenceNode | MappingNode):
        return any(map(_holds_a_value, parts(node).values()))
    return node is not None


def _verbatim(data: bytes) -> tuple[View, Desc]:
    view = view_of_array(np.frombuffer(data, np.uint8))
    return view, view.desc


def _encoded(name: str, target: Writable) -> bytes:
    if len(data := name.encode()) > MAX_NAME:
        raise UnsupportedError(
            f"{target.name}: the name of tensor {name[:80]!r} is past the limit of {MAX_NAME:,} "
            "bytes. Rename it"
        )
    return data


def _writable_dtype(dtype: DType, name: str, target: Writable) -> DType:
    own = dtype_name(dtype)
    if is_float(dtype) and dtype.itemsize == 1:
        return DTYPES["float32"]
    if own == "uint64" or own not in DTYPE_NAMES:
        raise UnsupportedError(
            f"{target.name}: tensor {name!r} is {own}, which MXNet does not have. "
            "Convert it, leave it out, or use another format"
        )
    return DTYPES[_WIDER.get(own, own)]


def _lost_structure(top: Node, is_list: bool) -> Iterator[str]:
    """Yield what `top` has beyond a list of arrays, or a dict of them under their own names."""
    is_flat = is_mapping(top) and all(type(k) is str and v == TensorRef(k) for k, v in top.items)
    if not (is_list or is_flat or isinstance(top, TensorRef)):
        yield "nesting"
    elif isinstance(top, MappingNode) and not top.items:  # with no names to tell it by
        yield "an empty dict, which loads as a list"
    elif isinstance(top, SequenceNode | MappingNode) and top.type not in (
        "list",
        "dict",
        "ordered_dict",
    ):
        yield f"{an(top.type)}, which loads as a {'list' if is_list else 'dict'}"
    if isinstance(top, MappingNode) and top.metadata is not None:
        yield "the `_metadata` of a state dict"
    if isinstance(top, MappingNode) and top.recipe is not None:
        yield "what an object has outside its state dict"


def _losses(contents: Contents, items: Mapping[str, Item], widened: list[str]) -> Iterator[str]:
    if tied := [member.name for storage in Packing(items) for member in storage.members[1:]]:
        yield f"the ties of {listing(tied)}, which are written as copies"
    if widened:
        yield f"the dtypes of {listing(widened)}, which are widened"
    # An array with no prefix is taken for a parameter anyway.
    if roles := [
        n for n, item in items.items() if item.role not in (None, ROLES.get(n[:4], "param"))
    ]:
        yield f"the roles of {listing(roles)}"
    if attrs := sorted({*contents.attrs, *(key for item in items.values() for key in item.attrs)}):
        yield f"the attributes {listing(attrs)}"
