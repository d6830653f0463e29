"""A Zarr hierarchy as `Contents`: groups are dicts, and arrays are tensors named by their paths."""

import base64
import dataclasses
import functools
import math
import struct
import threading
import weakref
from contextlib import suppress
from typing import Any

import numpy as np
import zarr
from zarr.core.buffer import cpu

from mmstore.buffers.base import Reference, View
from mmstore.buffers.lazy import LazyBuffer
from mmstore.contents.encoder import Encoder, encode_attrs
from mmstore.contents.table import Contents, Item
from mmstore.contents.tree import MappingNode, Node, TensorRef, label
from mmstore.errors import CorruptError, FormatError, LayoutError, UnsupportedError
from mmstore.formats.base import lazy_items, refused
from mmstore.formats.metadata import NO_EXTRAS, apply_extras
from mmstore.formats.zarr.codecs import PastLimitError, Room, bounded
from mmstore.formats.zarr.metadata import (
    DIMENSIONS,
    MAX_STRINGS,
    STRINGS,
    XARRAY_DIMENSIONS,
    Box,
    Document,
    Record,
    box_at,
    box_shape,
    cell_shape,
    default_dimensions,
    merge_attrs,
)
from mmstore.formats.zarr.nodes import (
    MAX_TEXT,
    ZarrNode,
    chunk_shape,
    foreign_codec,
    has_checksums,
    missing_codec,
    open_array,
    walk,
    without_codecs,
)
from mmstore.formats.zarr.paths import join
from mmstore.formats.zarr.stores import StoreRef
from mmstore.layout.desc import Desc, Shape
from mmstore.layout.dtypes import Array, native_order

_BAND = 16 << 20  # bytes decoded at a time, if the chunks allow
_MAX_BAND = 128 << 20  # past this, chunks are decoded once for each band that they reach into


class LastBand:
    """The one band that a hierarchy keeps, for the next read, which is likely to go on in it."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.key: object = None
        self.data = np.empty(0, np.uint8)


class _Bands:
    """Serves `LazyBuffer`. A band is one run of the bytes, and is of whole chunks if they fit."""

    def __init__(
        self, source: StoreRef, path: str, array: "zarr.Array[Any]", desc: Desc, last: LastBand
    ) -> None:
        self._source, self._path, self._array = source, path, array
        self._desc, self._last = desc, last

    def __call__(self, out: Array, offset: int) -> None:
        desc, width, last = self._desc, self._desc.dtype.itemsize, self._last
        cell = self._band_shape(out.size)
        while out.size:
            element = np.unravel_index(offset // width, desc.shape)
            box = box_at(map(int, np.floor_divide(element, cell)), desc.shape, cell)
            start = sum([side.start * step for side, step in zip(box, desc.strides, strict=True)])
            skip, nbytes = offset - start * width, math.prod(box_shape(box)) * width
            part = out[: nbytes - skip]
            if part.size == nbytes:
                self._decode(box, part)
            else:
                with last.lock:
                    if last.key != (self._path, box):
                        last.key, last.data = None, np.empty(nbytes, np.uint8)
                        self._decode(box, last.data)
                        last.key = self._path, box
                    np.copyto(part, last.data[skip : skip + part.size])
            out, offset = out[part.size :], offset + part.size

    def _band_shape(self, wanted: int) -> Shape:
        desc = self._desc
        chunk = tuple(map(min, chunk_shape(self._array), desc.shape))
        axis = next((axis for axis, size in enumerate(chunk) if size > 1), len(chunk))
        row = Desc((*chunk[: axis + 1], *desc.shape[axis + 1 :]), desc.dtype)
        if row.nbytes > max(_MAX_BAND, wanted):
            return cell_shape(desc, _MAX_BAND)
        return cell_shape(desc, _BAND, row.shape)

    @functools.cached_property
    def _bounded(self) -> "zarr.Array[Any]":
        return bounded(self._array)

    def _decode(self, box: Box, out: Array) -> None:
        array = self._array
        target = out.view(array.dtype.newbyteorder("=")).reshape(box_shape(box))
        with self._source.unchanged(), self._source.reading(self._path, CorruptError):
            buffer = cpu.NDBuffer.from_numpy_array(target)
            self._bounded.get_basic_selection(box, out=buffer, prototype=cpu.buffer_prototype)


class ArrayBuffer(LazyBuffer):
    """The bytes of `array`, which `open_array` made of `node`, as the row-major `desc`."""

    def __init__(
        self,
        source: StoreRef,
        node: ZarrNode,
        array: "zarr.Array[Any]",
        desc: Desc,
        mode: str,
        last: LastBand,
    ) -> None:
        super().__init__(
            source.name, desc.nbytes, mode, _Bands(source, node.path, array, desc, last)
        )
        self._origin = source, node, desc
        if has_checksums(node.document):
            # For `Store.verify` alone. `fetch` calls a `check` that the class has, which would
            # decode each chunk twice, since decoding is what checks it.
            self.check = functools.partial(_decodes, weakref.proxy(self))  # type: ignore[method-assign]

    def reference(self) -> Reference | None:
        return None if self.mode == "c" else (_find, self._origin)


def _decodes(buffer: LazyBuffer) -> bool:
    buffer.try_decoding()
    return True


def _find(source: StoreRef, node: ZarrNode, desc: Desc) -> ArrayBuffer:
    with source.unchanged():
        return ArrayBuffer(source, node, open_array(source, node), desc, "r", LastBand())


def read(source: StoreRef, mode: str) -> Contents:
    """Return the contents of `source`, having read no chunk of any tensor."""
    with source.unchanged():
        nodes, record = walk(source)
        reader = _Reader(source, mode)
        for node in nodes:
            with source.reading(node.path):
                reader.add(node)
    if reader.text_attrs:
        reader.attrs[STRINGS] = MappingNode("dict", reader.text_attrs)
    contents = Contents(reader.items, reader.values.get(""), reader.attrs, source.name)
    if record is None:
        return contents
    with source.reading(source.path):
        return _restored(contents, record, reader.texts)


class _Reader:
    """Gathers nodes, each after its parent. Paths here count from the source's own."""

    def __init__(self, source: StoreRef, mode: str) -> None:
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
            item = Item(View(desc, ArrayBuffer(source, node, array, desc, self.mode, self.last)))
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
        return item._replace(attrs=merge_attrs(found[name].attrs, item.attrs))

    attrs = merge_attrs(contents.attrs, saved.attrs)
    return dataclasses.replace(saved, items=lazy_items(saved.items, labelled), attrs=attrs)
