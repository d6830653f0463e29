"""Finding the groups and arrays of a hierarchy, and opening an array behind checks.

Zarr's own walk passes over a member whose metadata is damaged, and builds whatever codec a file
names, `pickle` included. So the documents are read here, and Zarr gets only those that pass.
"""

import asyncio
import collections
import functools
import json
import math
import os
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import msgspec
import numcodecs
import numpy as np
import zarr
from numcodecs import blosc
from zarr.abc.store import ByteRequest, RangeByteRequest
from zarr.core.buffer import Buffer, BufferPrototype, cpu
from zarr.core.sync import sync
from zarr.registry import get_codec_class
from zarr.storage import LocalStore, StorePath

from mmstore.contents.tree import MAX_DEPTH
from mmstore.errors import CorruptError, FormatError, UnsupportedError, listing
from mmstore.formats.zarr import dtypes as dtypes  # registers them
from mmstore.formats.zarr.codecs import MAX_PADDING, MAX_WIDTH, PaddingError, encoded_limit
from mmstore.formats.zarr.metadata import (
    MAX_DOCUMENT,
    RECORD,
    VERSION,
    Document,
    Record,
    cell_counts,
    codec,
    fill_value,
)
from mmstore.formats.zarr.paths import METADATA, ancestors, join
from mmstore.formats.zarr.stores import ReadOnlyStore, StoreRef
from mmstore.layout.desc import Shape
from mmstore.layout.dtypes import DTYPES, Array
from mmstore.system.names import is_reserved

_MAX_GROUPS = 100_000  # that only a listing names, which a server may go on with for ever
_MAX_VISITS = 32  # paths to one directory; below the 40 links that Linux follows in a path
_AT_ONCE = 32  # requests in flight
_MAX_IN_SHARD = 1 << 24  # chunks; Zarr builds a table of them
MAX_TEXT = 64 << 20  # bytes in all the strings of a hierarchy, which are read when it is opened
_WASTE = 16 << 20  # what a shard may hold beside its chunks
_CHECKSUMS = {"adler32", "crc32", "crc32c", "fletcher32", "jenkins_lookup3"}
# Codecs that only turn bytes into bytes or numbers. Any other could import or run something.
_CODECS = {
    *("bytes", "endian", "sharding_indexed", "transpose", "vlen-bytes", "vlen-utf8"),
    *("blosc", "bz2", "gzip", "lz4", "lzma", "pcodec", "zfpy", "zlib", "zstd"),
    *_CHECKSUMS,
    *("astype", "base64", "bitround", "cast_value", "categorize", "delta", "fixedscaleoffset"),
    *("packbits", "quantize", "scale_offset", "shuffle"),
}


class ZarrNode(NamedTuple):
    """A group or an array. In either version, `document` has its `attributes`.

    `is_complete` says that mmstore wrote the array, and so every one of its chunks.
    """

    path: str
    document: Document
    is_array: bool
    is_complete: bool


def walk(source: StoreRef) -> tuple[list[ZarrNode], Record | None]:
    """Return every node, parents first, and the record of the first, or raise `FormatError`."""
    return sync(_Walk(source).run())


class _Walk:
    def __init__(self, source: StoreRef) -> None:
        self.source = source
        self.records: dict[str, Record] = {}
        self.written: set[str] = set()
        self.known: dict[str, set[str]] = {}  # members by group, for a store that cannot list
        self.visits: collections.Counter[str] = collections.Counter()
        self.listed = 0

    async def run(self) -> tuple[list[ZarrNode], Record | None]:
        source = self.source
        await source.store._ensure_open()
        for path in ancestors(source.path):
            with suppress(FormatError):  # they are not what was asked for
                await self.node(path, 3)
        top = await self.node(source.path, 3) or await self.node(source.path, 2)
        if top is None:
            raise FormatError(
                f"{source.name} is not a Zarr group or array: it has no zarr.json, .zgroup or "
                ".zarray. Check the path, and that whatever wrote it has finished"
            )
        version = top.document["zarr_format"]
        with source.reading(top.path):
            await self.note_consolidated(top)
        nodes, level = [top], [top]
        for _ in range(MAX_DEPTH):
            paths = [p for node in level if not node.is_array for p in await self.members(node)]
            level = []
            for start in range(0, len(paths), _AT_ONCE):
                batch = [self.node(path, version) for path in paths[start : start + _AT_ONCE]]
                level += filter(None, await asyncio.gather(*batch))
            nodes += level
        if level:
            raise source.invalid(top.path, f"groups are nested past the limit of {MAX_DEPTH}")
        self.check_written(nodes)
        return nodes, self.records.get(top.path)

    def check_written(self, nodes: list[ZarrNode]) -> None:
        start = f"{self.source.path}/".lstrip("/")
        expected = {path for path in self.written if path.startswith(start)}
        if lost := expected - {node.path for node in nodes if node.is_array}:
            raise CorruptError(
                f"{self.source.name}: mmstore wrote {listing(sorted(lost))} here, which cannot be "
                f"found. Copy it again; if that is meant, delete the group's {RECORD!r} attribute"
            )

    async def document(self, path: str, name: str) -> Document | None:
        with self.source.reading(path):
            data = await self.source.fetch(join(path, name), MAX_DOCUMENT)
            if data is None:
                return None
            if len(data) > MAX_DOCUMENT:
                raise self.source.invalid(
                    path, f"{name} is past the limit of {MAX_DOCUMENT:,} bytes"
                )
            document = json.loads(data.to_bytes())  # not msgspec: Zarr's users write NaN
        if not isinstance(document, dict):
            raise self.source.invalid(path, f"{name} is not a JSON object")
        return document

    async def node(self, path: str, version: int) -> ZarrNode | None:
        kind: Any
        if version == 3:
            if (document := await self.document(path, "zarr.json")) is None:
                return None
            kind = document.get("node_type")
        else:
            kind, document = "array", await self.document(path, ".zarray")
            if document is None:
                kind, document = "group", await self.document(path, ".zgroup")
            if document is None:
                return None
            document["attributes"] = await self.document(path, ".zattrs")
        if document.get("zarr_format") != version or kind not in ("array", "group"):
            raise self.source.invalid(path, f"it is not an array or a group of version {version}")
        if document.get("attributes") is None:
            document["attributes"] = {}
        if not isinstance(document["attributes"], dict):
            raise self.source.invalid(path, "its attributes are not a JSON object")
        if kind == "group" and RECORD in document["attributes"]:
            self.note_record(path, document["attributes"].pop(RECORD))
        # An array that another program has put in place of ours may well leave chunks out.
        dtype = DTYPES.get(str(document.get("data_type"))) if path in self.written else None
        ours = dtype is not None and document.get("fill_value") == fill_value(dtype)
        ours = ours or (path in self.written and document.get("data_type") == "string")
        return ZarrNode(path, document, kind == "array", ours)

    def note_record(self, path: str, value: object) -> None:
        name = self.source.name
        with self.source.reading(path):
            record = self.records[path] = msgspec.convert(value, Record)
        if record.version != VERSION:
            raise UnsupportedError(
                f"{name}: its mmstore metadata has version {record.version}; upgrade mmstore"
            )
        if not record.complete:
            raise CorruptError(f"{name}: a save to it has not finished. Wait, or save it again")
        self.written.update([join(path, array) for array in record.arrays])
        self.note_paths(path, record.arrays)

    async def note_consolidated(self, top: ZarrNode) -> None:
        """Take paths from consolidated metadata, and nothing else, since it may be out of date."""
        if top.document["zarr_format"] == 3:
            paths = list((top.document.get("consolidated_metadata") or {}).get("metadata", ()))
        else:
            keys = (await self.document(top.path, ".zmetadata") or {}).get("metadata", ())
            paths = [key.rpartition("/")[0] for key in keys]
        self.note_paths(top.path, paths)

    def note_paths(self, group: str, paths: list[str]) -> None:
        for path in paths:
            parent = group
            for name in path.split("/")[: MAX_DEPTH + 1]:
                self.known.setdefault(parent, set()).add(name)
                parent = join(parent, name)

    def count(self, group: ZarrNode) -> None:
        """Refuse a hierarchy that has no end, or that links have multiplied."""
        source = self.source
        self.listed += group.path not in self.known
        if self.listed > _MAX_GROUPS:
            raise FormatError(
                f"{source.name} is past the limit of {_MAX_GROUPS:,} groups. Open one of them"
            )
        if isinstance(source.store, LocalStore):
            self.visits[real := os.path.realpath(source.store.root / group.path)] += 1
            if self.visits[real] > _MAX_VISITS:
                raise FormatError(
                    f"{source.name}: symbolic links, as in {group.path!r}, lead to {real} "
                    f"past the limit of {_MAX_VISITS} times. Remove those that make a loop"
                )

    async def members(self, group: ZarrNode) -> list[str]:
        self.count(group)
        store, names = self.source.store, set(self.known.get(group.path, ()))
        listed = []
        if store.supports_listing:
            with self.source.reading(group.path):
                listed = [name.rstrip("/") async for name in store.list_dir(group.path)]
        if isinstance(store, LocalStore):
            # A name that is not listed may still open something: "A" for "a", or the drive "C:".
            names = set() if listed else {name for name in names if not is_reserved(name)}
        names.update(listed)
        # A group has its own metadata at least, but a web server with no index pages lists nothing.
        if not (listed or self.known or self.records):
            raise UnsupportedError(
                f"{self.source.name} cannot be listed, and has no consolidated metadata; "
                "pass one array of it, or run zarr.consolidate_metadata"
            )
        # Names come from a file or a server, and must not lead out of the group.
        safe = {name for name in names if name.strip(".") and not set(name) & set("/\\\0")}
        return [join(group.path, name) for name in sorted(safe.difference(METADATA))]


def _entries(document: Document, *keys: str) -> Iterator[Any]:
    """Yield the codecs, with those under the `keys` of a shard's."""
    pending = [document.get(key) for key in ("compressor", "filters", "codecs")]
    for entry in pending:
        if isinstance(entry, list):
            pending += entry
        elif entry is not None:
            yield entry
            if isinstance(entry, dict):
                inner = entry.get("configuration", {})
                pending += [entry.get("id"), entry.get("name"), *map(inner.get, ["id", *keys])]


def _codecs(document: Document, *keys: str) -> list[str]:
    names = [entry for entry in _entries(document, *keys) if not isinstance(entry, dict)]
    return [str(name).removeprefix("numcodecs.") for name in names]


def _options(document: Document, *keys: str) -> list[Any]:
    """Return the values that any of the codecs has for some options."""
    codecs = [entry for entry in _entries(document, "codecs") if isinstance(entry, dict)]
    found = [codec.get("configuration", codec).get(key) for codec in codecs for key in keys]
    return [value for value in found if value is not None]


def _widest(document: Document) -> int:
    """Return the bytes in the widest element that a filter takes or gives."""
    dtypes = _options(document, "dtype", "astype", "encode_dtype", "decode_dtype")
    return max([np.dtype(dtype).itemsize for dtype in dtypes], default=0)


def missing_codec(document: Document) -> str | None:
    """Return what has to be installed to decode an array's chunks, if anything."""
    for name in _codecs(document, "codecs", "index_codecs"):
        if name not in numcodecs.registry.codec_registry and not _is_zarrs(name):
            remedy = f"numcodecs[{name}]" if name in ("pcodec", "zfpy") else "zarr"
            return f'the codec {name!r}. Run `pip install --upgrade "{remedy}"`'
    if "snappy" in _options(document, "cname") and "snappy" not in blosc.list_compressors():
        return "Blosc's 'snappy'. Install a numcodecs that was built with it"
    return None


@functools.cache
def _is_zarrs(codec: str) -> bool:
    try:
        return bool(get_codec_class(codec))
    except (KeyError, ValueError):
        return False


def without_codecs(node: ZarrNode) -> ZarrNode:
    """Return an array that Zarr can describe, whatever is installed, but must not read."""
    plain = {"codecs": [codec("bytes", endian="little")]}
    changes = plain if "codecs" in node.document else {"compressor": None, "filters": None}
    return node._replace(document={**node.document, **changes})


def foreign_codec(document: Document) -> str | None:
    """Return the first codec in an array's metadata that must not be built."""
    return next((n for n in _codecs(document, "codecs", "index_codecs") if n not in _CODECS), None)


def has_checksums(document: Document) -> bool:
    """Return whether decoding an array's chunks checks their data."""
    return not _CHECKSUMS.isdisjoint(_codecs(document, "codecs"))


def open_array(source: StoreRef, node: ZarrNode) -> "zarr.Array[Any]":
    """Return Zarr's array for `node`, whose codecs have passed."""
    store = _Chunks(source, node)
    array = zarr.Array.from_dict(StorePath(store), dict(node.document))
    chunks = chunk_shape(array)
    if all(array.shape) and not all(chunks):
        raise source.invalid(node.path, f"its chunks have the shape {chunks}")
    shard = node.document.get("chunk_grid", {}).get("configuration", {}).get("chunk_shape", chunks)
    if all(chunks) and math.prod(cell_counts(shard, chunks)) > _MAX_IN_SHARD:
        raise source.invalid(node.path, f"a shard is past the limit of {_MAX_IN_SHARD:,} chunks")
    # Zarr 2's filters are checked as they run, since one of them makes text.
    if (widest := _widest(node.document)) > MAX_WIDTH and node.document["zarr_format"] == 3:
        raise source.invalid(node.path, f"a filter's elements take {widest:,} bytes")
    width = max(array.dtype.itemsize, min(widest, MAX_WIDTH))
    store.padding = (math.prod(chunks) - math.prod(map(min, chunks, array.shape))) * width
    is_regular = "chunk_shapes" not in node.document.get("chunk_grid", {}).get("configuration", {})
    count = math.prod(shard) if is_regular else array.size + MAX_PADDING
    nbytes = count * width + (MAX_TEXT if array.dtype.kind in "OT" else 0)
    cells = _options(node.document, "chunk_shape")  # of the chunks in a shard
    store.limit = _WASTE + encoded_limit(
        nbytes, count // max(1, min(map(math.prod, cells), default=count))
    )
    return array


def chunk_shape(array: "zarr.Array[Any]") -> Shape:
    """Return the shape of what is decoded as one piece, or ones if the chunks differ in shape."""
    try:
        return array.chunks
    except NotImplementedError:
        return (1,) * array.ndim


class _Chunks(ReadOnlyStore):
    """The keys of one array. Zarr takes a chunk that is lost or cut to nothing for fill values."""

    def __init__(self, source: StoreRef, node: ZarrNode) -> None:
        super().__init__()
        self._source, self._node = source, node
        self.limit = 0  # the most bytes under a key
        self.padding = 0  # the bytes of a chunk that lie outside the array

    async def get(
        self, key: str, prototype: BufferPrototype, byte_range: ByteRequest | None = None
    ) -> Buffer | None:
        source, path = self._source, self._node.path
        data = await source.fetch(f"{path}/{key}" if path else key, self.limit, byte_range)
        if data is not None and self.padding > MAX_PADDING:
            raise PaddingError(
                f"{source.name}: a chunk{f' of {path!r}' if path else ''} is larger than its array "
                f"by more than the limit of {MAX_PADDING:,} bytes. Read it with Zarr"
            )
        if data is None and self._node.is_complete:
            raise CorruptError(
                f"{source.name}: the chunk {key!r} of {path!r} is missing. Copy it again; or, if "
                f"fill values are meant there, delete the group's {RECORD!r} attribute"
            )
        least = byte_range.end - byte_range.start if isinstance(byte_range, RangeByteRequest) else 1
        if data is not None and byte_range is None:
            least = max(1, _stated_length(self._node.document, data.as_numpy_array()))
        if data is not None and len(data) < least:
            raise source.invalid(path, f"the chunk {key!r} is cut short", CorruptError)
        return data

    async def exists(self, key: str) -> bool:
        return await self.get(key, cpu.buffer_prototype) is not None


def _stated_length(document: Document, data: Array) -> int:
    """Return how long a shard's index says that it is."""
    last = (document.get("codecs") or [{}])[-1]
    shard = last.get("configuration", {}) if isinstance(last, dict) else {}
    if shard.get("index_location") != "start":  # an index at the end is lost with the end
        return 0
    cell = document["chunk_grid"]["configuration"].get("chunk_shape", shard["chunk_shape"])
    endian = shard["index_codecs"][0].get("configuration", {}).get("endian")
    count = math.prod(cell_counts(cell, shard["chunk_shape"]))
    starts, lengths = data[: 16 * count].view(">i8" if endian == "big" else "<i8").reshape(-1, 2).T
    return int((starts + lengths).max())  # both are -1 for a chunk that is left out
