"""Opening one array with Zarr, behind the checks that Zarr does not make."""

import math
from typing import Any

import zarr
from zarr.abc.store import ByteRequest, RangeByteRequest
from zarr.core.buffer import Buffer, BufferPrototype, cpu
from zarr.storage import StorePath

from mmstore.errors import CorruptError
from mmstore.formats.zarr import dtypes as dtypes  # registers them
from mmstore.formats.zarr import grid
from mmstore.formats.zarr.attributes import RECORD
from mmstore.formats.zarr.hierarchy import Document
from mmstore.formats.zarr.nodes import Node
from mmstore.formats.zarr.sources import Source
from mmstore.formats.zarr.stores import ReadOnlyStore
from mmstore.layout.desc import Shape
from mmstore.layout.dtypes import Array

_MAX_IN_SHARD = 1 << 24  # chunks; Zarr builds a table of them
_CHECKSUMS = {"adler32", "crc32", "crc32c", "fletcher32", "jenkins_lookup3"}
# Codecs that only turn bytes into bytes or numbers. Any other could import or run something.
_CODECS = {
    *("bytes", "endian", "sharding_indexed", "transpose", "vlen-bytes", "vlen-utf8"),
    *("blosc", "bz2", "gzip", "lz4", "lzma", "pcodec", "zfpy", "zlib", "zstd"),
    *_CHECKSUMS,
    *("astype", "base64", "bitround", "cast_value", "categorize", "delta", "fixedscaleoffset"),
    *("packbits", "quantize", "scale_offset", "shuffle"),
}


def _codecs(document: Document, *keys: str) -> list[str]:
    names, pending = [], [document.get(key) for key in ("compressor", "filters", "codecs")]
    for entry in pending:
        if isinstance(entry, list):
            pending += entry
        elif isinstance(entry, dict):
            inner = entry.get("configuration", {})
            pending += [entry.get("id"), entry.get("name"), *map(inner.get, ["id", *keys])]
        elif entry is not None:
            names.append(str(entry).removeprefix("numcodecs."))
    return names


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

    async def get(
        self, key: str, prototype: BufferPrototype, byte_range: ByteRequest | None = None
    ) -> Buffer | None:
        source, path = self._source, self._node.path
        data = await source.store.get(f"{path}/{key}" if path else key, prototype, byte_range)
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
    """Return how long a chunk says that it is. Blosc would read that far, past the buffer."""
    last = document.get("compressor") or (document.get("codecs") or [{}])[-1]
    if _codecs({"codecs": last})[:1] == ["blosc"]:
        return max(16, int.from_bytes(data[12:16].tobytes(), "little"))
    shard = last.get("configuration", {}) if isinstance(last, dict) else {}
    if shard.get("index_location") != "start":  # an index at the end is lost with the end
        return 0
    cell = document["chunk_grid"]["configuration"].get("chunk_shape", shard["chunk_shape"])
    endian = shard["index_codecs"][0].get("configuration", {}).get("endian")
    count = math.prod(grid.counts(cell, shard["chunk_shape"]))
    starts, lengths = data[: 16 * count].view(">i8" if endian == "big" else "<i8").reshape(-1, 2).T
    return int((starts + lengths).max())  # both are -1 for a chunk that is left out
