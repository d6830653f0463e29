"""Reading a `.params` file, with the symbol that lies beside it."""

import dataclasses
import io
import json
import os
import re
from typing import Any

from mmstore.contents.table import Contents
from mmstore.contents.tree import Node, encode_attrs
from mmstore.errors import Error, warn
from mmstore.files.local import LocalFile
from mmstore.files.stream import FileStream, on_disk
from mmstore.formats.base import Locate
from mmstore.formats.mxnet import MAGIC
from mmstore.formats.mxnet.records import Records, invalid
from mmstore.formats.unpickling.flattening import contents_of

ROLES = {"arg:": "param", "aux:": "aux"}
MAX_NAME = 1 << 20  # bytes
_MAX_SYMBOL = 100_000_000
_BAD_SYMBOL = (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError, Error)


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
