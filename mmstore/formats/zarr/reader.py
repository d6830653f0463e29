"""A Zarr hierarchy as `Contents`: groups are dicts, and arrays are tensors named by their paths."""

import base64
import dataclasses
import math
import struct
from contextlib import suppress
from typing import Any

import numpy as np

from mmstore.buffers.base import View
from mmstore.contents.table import Contents, Item
from mmstore.contents.tree import Encoder, MappingNode, Node, TensorRef, encode_attrs, label
from mmstore.errors import CorruptError, FormatError, LayoutError, UnsupportedError
from mmstore.formats.base import lazy_items
from mmstore.formats.checked import refused
from mmstore.formats.extras import NO_EXTRAS, apply_extras
from mmstore.formats.zarr import attributes
from mmstore.formats.zarr.arrays import (
    MAX_TEXT,
    foreign_codec,
    missing_codec,
    open_array,
    without_codecs,
)
from mmstore.formats.zarr.bounds import PastLimitError, Room, bounded
from mmstore.formats.zarr.chunks import ArrayMemory, LastBand
from mmstore.formats.zarr.hierarchy import (
    DIMENSIONS,
    XARRAY_DIMENSIONS,
    Document,
    Record,
    default_dimensions,
)
from mmstore.formats.zarr.nodes import Node as ZarrNode
from mmstore.formats.zarr.nodes import walk
from mmstore.formats.zarr.paths import join
from mmstore.formats.zarr.sources import Source
from mmstore.formats.zarr.strings import MAX_STRINGS
from mmstore.layout.desc import Desc
from mmstore.layout.dtypes import native_order


def read(source: Source, mode: str) -> Contents:
    """Return the contents of `source`, having read no chunk of any tensor."""
    with source.unchanged():
        nodes, record = walk(source)
        reader = _Reader(source, mode)
        for node in nodes:
            with source.reading(node.path):
                reader.add(node)
    if reader.text_attrs:
        reader.attrs[attributes.STRINGS] = MappingNode("dict", reader.text_attrs)
    contents = Contents(reader.items, reader.values.get(""), reader.attrs, source.name)
    if record is None:
        return contents
    with source.reading(source.path):
        return _restored(contents, record, reader.texts)


class _Reader:
    """Gathers nodes, each after its parent. Paths here count from the source's own."""

    def __init__(self, source: Source, mode: str) -> None:
        self.source, self.mode, self.last = source, mode, LastBand()
        self.items: dict[str, Item] = {}
        self.values: dict[str, Node] = {}
        self.texts: dict[str, Node] = {}
        self.attrs: dict[str, Node] = {}
        self.text_attrs: list[tuple[Node, Node]] = []
        self.room = Room(MAX_TEXT)

    def add(self, node: ZarrNode) -> None:
        path = node.path[len(self.source.path) :].lstrip("/")
        attrs = self._attrs(node)
        if not (node.is_array and path):
            self.attrs.update({join(path, key): value for key, value in attrs.items()})
        name = label((path,) if path else ())
        value = self._array(node, name, attrs) if node.is_array else MappingNode("dict", [])
        self.values[path] = value
        parent, _, key = path.rpartition("/")
        if path and isinstance(group := self.values[parent], MappingNode):
            group.items.append((Encoder().encode(key), value))

    def _attrs(self, node: ZarrNode) -> dict[str, Node]:
        try:
            return encode_attrs(node.document["attributes"])
        except UnsupportedError as error:
            raise self.source.invalid(node.path, str(error)) from None

    def _array(self, node: ZarrNode, name: str, attrs: dict[str, Node]) -> Node:
        """Return what stands for an array in the structure."""
        source, document = self.source, node.document
        if codec := foreign_codec(document):
            if document.get("dtype") == "|O":
                return self._refused(name, "holds objects")
            raise FormatError(
                f"{source.name}: {name!r} has the codec {codec!r}, which is not one that mmstore "
                "runs. If you trust it, read it with Zarr"
            )
        missing = missing_codec(document)
        array = open_array(source, without_codecs(node) if missing else node)
        dtype = array.dtype
        if dtype.kind in "OSTU":
            return (
                self._refused(name, f"needs {missing}")
                if missing
                else self._text(node, name, array, attrs)
            )
        if dtype.kind in "Mm":
            attrs, dtype = {**attrs, "dtype": dtype.name}, np.dtype(np.int64)
        try:
            desc = Desc(array.shape, native_order(dtype))
        except KeyError:
            return self._refused(name, f"has dtype {dtype}")
        except LayoutError as error:
            raise source.invalid(node.path, str(error)) from None
        attrs = {**_mask(document, array), **_dimensions(document, desc), **attrs}
        if missing:
            item = refused(source.name, desc, f"{source.name}: tensor {name!r} needs {missing}")
        else:
            item = Item(View(desc, ArrayMemory(source, node, array, desc, self.mode, self.last)))
        self.items[name] = item._replace(attrs=attrs)
        return TensorRef(name)

    def _text(self, node: ZarrNode, name: str, array: Any, attrs: dict[str, Node]) -> Node:
        size = math.prod([n or 1 for n in array.shape])
        cost = size * (array.dtype.itemsize + len(str(node.document.get("fill_value") or "")))
        if size <= MAX_STRINGS and cost <= self.room.left:
            self.room.left -= cost
            room = self.room if array.dtype.kind in "OT" else None
            with self.source.reading(node.path, CorruptError), suppress(PastLimitError):
                self.texts[name] = Encoder().encode(np.asarray(bounded(array, room)[...]).tolist())
                if attrs := {**_dimensions(node.document, Desc(array.shape)), **attrs}:
                    self.text_attrs.append((name, MappingNode("dict", list(attrs.items()))))
                return self.texts[name]
        limits = f"{MAX_STRINGS:,} strings in an array or {MAX_TEXT:,} bytes in all"
        return self._refused(name, f"holds text past the limit of {limits}")

    def _refused(self, name: str, what: str) -> Node:
        cause = (
            f"{self.source.name}: {name!r} {what}, so it is not a tensor. Read it with Zarr, "
            "and leave it out here with `select`"
        )
        self.items[name] = refused(self.source.name, Desc(1, "uint8"), cause)
        return TensorRef(name)


def _dimensions(document: Document, desc: Desc) -> dict[str, Node]:
    names = document.get("dimension_names")
    return encode_attrs({DIMENSIONS: names} if names and names != default_dimensions(desc) else {})


def _mask(document: Document, array: Any) -> dict[str, Node]:
    """Return xarray's mark for missing values as Zarr 3 has it. In Zarr 2 it is the fill value."""
    is_xarrays = document["zarr_format"] == 2 and XARRAY_DIMENSIONS in document["attributes"]
    if not is_xarrays or document.get("fill_value") in (None, "NaN"):
        return {}
    if array.dtype.kind == "f":
        return {"_FillValue": base64.b64encode(struct.pack("<d", array.fill_value)).decode()}
    return encode_attrs({"_FillValue": int(array.fill_value)}) if array.dtype.kind in "iu" else {}


def _restored(contents: Contents, record: Record, texts: dict[str, Node]) -> Contents:
    """Return what was saved, given what Zarr holds. Arrays added since go at the top."""
    paths = dict.fromkeys([*filter(contents.items.__contains__, record.arrays), *contents.items])
    found: dict[str, Item] = {}
    for path in paths:
        name = record.names.get(path, path)
        while name in found:
            name += "~2"
        found[name] = contents.items[path]
    saved = Contents({name: Item(item.view) for name, item in found.items()}, name=contents.name)
    saved = apply_extras(saved, record.extras or NO_EXTRAS, texts=texts)

    def labelled(name: str) -> Item:
        item = saved.items[name]
        return item._replace(attrs=attributes.merge(found[name].attrs, item.attrs))

    attrs = attributes.merge(contents.attrs, saved.attrs)
    return dataclasses.replace(saved, items=lazy_items(saved.items, labelled), attrs=attrs)
