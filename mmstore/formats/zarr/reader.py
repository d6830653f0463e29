"""A Zarr hierarchy as `Contents`: groups are dicts, and arrays are tensors named by their paths."""

import base64
import dataclasses
import struct
from typing import Any

import numpy as np

from mmstore.errors import CorruptError, LayoutError, UnsupportedError
from mmstore.formats.extras import add_texts, apply_extras
from mmstore.formats.zarr import attributes
from mmstore.formats.zarr.arrays import foreign_codec, open_array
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
from mmstore.layout.desc import Desc
from mmstore.layout.dtypes import native_order
from mmstore.memory.contents import Contents, Item
from mmstore.memory.reading import listing, warn
from mmstore.memory.structure import Encoder, Node, Pairs, Ref, encode_attrs, label
from mmstore.memory.view import View

# Text is read when the hierarchy is opened, so there is a limit to it.
_MAX_STRINGS, _MAX_TEXT = 1 << 16, 16 << 20


def read(source: Source, mode: str) -> Contents:
    """Return the contents of `source`, having read no chunk of any tensor."""
    with source.unchanged():
        nodes, record = walk(source)
        reader = _Reader(source, mode)
        for node in nodes:
            with source.reading(node.path):
                reader.add(node)
    if reader.left_out:
        warn(
            f"{source.name}: {listing(reader.left_out)} left out, being neither numbers nor a "
            "little text. Read them with Zarr"
        )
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
        self.left_out: list[str] = []

    def add(self, node: ZarrNode) -> None:
        path = node.path[len(self.source.path) :].lstrip("/")
        attrs = self._attrs(node)
        if not (node.is_array and path):
            self.attrs.update({join(path, key): value for key, value in attrs.items()})
        name = label((path,) if path else ())
        value = self._array(node, name, attrs) if node.is_array else Pairs("dict", [])
        if value is None:
            if not path:
                raise UnsupportedError(
                    f"{self.source.name} holds neither numbers nor a little text; read it with Zarr"
                )
            self.left_out.append(path)
            return
        self.values[path] = value
        parent, _, key = path.rpartition("/")
        if path and isinstance(group := self.values[parent], Pairs):
            group.items.append((Encoder().encode(key), value))

    def _attrs(self, node: ZarrNode) -> dict[str, Node]:
        try:
            return encode_attrs(node.document["attributes"])
        except UnsupportedError as error:
            raise self.source.invalid(node.path, str(error)) from None

    def _array(self, node: ZarrNode, name: str, attrs: dict[str, Node]) -> Node:
        """Return what stands for an array in the structure, or `None` if nothing can."""
        source, document = self.source, node.document
        if codec := foreign_codec(document):
            if document.get("dtype") == "|O":
                return None
            raise source.invalid(node.path, f"the codec {codec!r} is not one that mmstore runs")
        array = open_array(source, node)
        dtype = array.dtype
        if dtype.kind in "OSTU":
            return self._text(node, name, array)
        if dtype.kind in "Mm":
            attrs, dtype = {**attrs, "dtype": dtype.name}, np.dtype(np.int64)
        try:
            desc = Desc(array.shape, native_order(dtype))
        except KeyError:
            return None
        except LayoutError as error:
            raise source.invalid(node.path, str(error)) from None
        if (names := document.get("dimension_names")) and names != default_dimensions(desc):
            attrs = {**encode_attrs({DIMENSIONS: names}), **attrs}
        attrs = {**_mask(document, array), **attrs}
        memory = ArrayMemory(source, node, array, desc, self.mode, self.last)
        self.items[name] = Item(View(desc, memory), attrs=attrs)
        return Ref(name)

    def _text(self, node: ZarrNode, name: str, array: Any) -> Node:
        size = np.prod([n or 1 for n in array.shape], dtype=float)
        if size > _MAX_STRINGS or size * array.dtype.itemsize > _MAX_TEXT:
            return None
        with self.source.reading(node.path, CorruptError):
            self.texts[name] = Encoder().encode(np.asarray(array[...]).tolist())
        return self.texts[name]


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
    if record.extras is not None:
        saved = apply_extras(saved, record.extras)
    if left := add_texts(saved, texts):
        warn(f"{saved.name}: what was saved has no place for {listing(left)}, which is left out")
    items = {
        name: item._replace(attrs=attributes.merge(found[name].attrs, item.attrs))
        for name, item in saved.items.items()
    }
    attrs = attributes.merge(contents.attrs, saved.attrs)
    return dataclasses.replace(saved, items=items, attrs=attrs)
