"""Opening one array with Zarr, behind the checks that Zarr does not make."""

import functools
import math
from collections.abc import Iterator
from typing import Any

import numcodecs
import numpy as np
import zarr
from numcodecs import blosc
from zarr.abc.store import ByteRequest, RangeByteRequest
from zarr.core.buffer import Buffer, BufferPrototype, cpu
from zarr.registry import get_codec_class
from zarr.storage import StorePath

from mmstore.errors import CorruptError
from mmstore.formats.zarr import dtypes as dtypes  # registers them
from mmstore.formats.zarr import grid
from mmstore.formats.zarr.attributes import RECORD
from mmstore.formats.zarr.bounds import MAX_PADDING, MAX_WIDTH, PaddingError, encoded_limit
from mmstore.formats.zarr.hierarchy import Document, codec
from mmstore.formats.zarr.nodes import Node
from mmstore.formats.zarr.sources import Source
from mmstore.formats.zarr.stores import ReadOnlyStore
from mmstore.layout.desc import Shape
from mmstore.layout.dtypes import Array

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
            return f"the codec {name!r}. Run `pip install --upgrade '{remedy}'`"
    if "snappy" in _options(document, "cname") and "snappy" not in blosc.list_compressors():
        return "Blosc's 'snappy'. Install a numcodecs that was built with it"
    return None


@functools.cache
def _is_zarrs(codec: str) -> bool:
    try:
        return bool(get_codec_class(codec))
    except (KeyError, ValueError):
        return False


def without_codecs(node: Node) -> Node:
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


def open_array(source: Source, node: Node) -> "zarr.Array[Any]":
    """Return Zarr's array for `node`, whose codecs have passed."""
    store = _Chunks(source, node)
    array = zarr.Array.from_dict(StorePath(store), dict(node.document))
    chunks = chunk_shape(array)
    if all(array.shape) and not all(chunks):
        raise source.invalid(node.path, f"its chunks have the shape {chunks}")
    shard = node.document.get("chunk_grid", {}).get("configuration", {}).get("chunk_shape", chunks)
    if all(chunks) and math.prod(grid.counts(shard, chunks)) > _MAX_IN_SHARD:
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

    def __init__(self, source: Source, node: Node) -> None:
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
    count = math.prod(grid.counts(cell, shard["chunk_shape"]))
    starts, lengths = data[: 16 * count].view(">i8" if endian == "big" else "<i8").reshape(-1, 2).T
    return int((starts + lengths).max())  # both are -1 for a chunk that is left out
