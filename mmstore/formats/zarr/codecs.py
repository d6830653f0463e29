"""Decoding a chunk within a limit, where Zarr's codecs would make whatever its bytes ask for."""

import asyncio
import dataclasses
import gzip
import io
import math
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any

import numcodecs
import numpy as np
import zarr
from numcodecs.compat import ensure_contiguous_ndarray
from zarr.abc.codec import BytesBytesCodec
from zarr.codecs import ShardingCodec

from mmstore.errors import FormatError
from mmstore.layout.dtypes import Array

MAX_PADDING = 128 << 20  # bytes by which a chunk may be larger than its array
MAX_WIDTH = 16  # bytes in the widest number
_SLACK = 64 << 10  # for the headers and checksums of the codecs in between
_PER_CHUNK = 128  # the same for a chunk in a shard, with its place in the index
_ZSTD_BLOCK = 128 << 10
_COMPRESSORS = ("blosc", "bz2", "gzip", "lz4", "lzma", "zlib", "zstd")
_SERIALIZERS = ("pcodec", "vlen-bytes", "vlen-utf8", "zfpy")


class PastLimitError(ValueError):
    """A chunk stands for more bytes than it may."""


class PaddingError(PastLimitError, FormatError):
    """Most of a huge chunk lies outside its array, which is no sign of damage."""


@dataclasses.dataclass
class Room:
    """The bytes that chunks of strings may still take, since no shape says how long those are."""

    left: int


def encoded_limit(nbytes: int, chunks: int = 1) -> int:
    """Return the most that `nbytes` of elements, in so many chunks, take between two codecs."""
    return 2 * nbytes + _PER_CHUNK * chunks + _SLACK


def check_size(nbytes: int, limit: int) -> None:
    """Raise unless a chunk of `nbytes` is within `limit`."""
    if nbytes > limit:
        raise PastLimitError(f"a chunk expands past the limit of {limit:,} bytes for its shape")


def bounded(array: "zarr.Array[Any]", room: Room | None = None) -> "zarr.Array[Any]":
    """Return `array` with codecs that stop at its chunks' size, or for strings at the `room`."""
    metadata: Any = array.metadata
    most = array.size + MAX_PADDING // max(1, array.dtype.itemsize)

    def limit(shape: Iterable[int], width: int, chunks: int) -> int:
        return encoded_limit(room.left if room else min(math.prod(shape), most) * width, chunks)

    def chain(codecs: Iterable[Any]) -> Iterator[Any]:
        cell = 0
        for codec in codecs:
            document = codec.to_dict()
            name = document["name"].removeprefix("numcodecs.")
            if isinstance(codec, ShardingCodec):
                cell = math.prod(codec.chunk_shape)
                yield dataclasses.replace(codec, codecs=tuple(chain(codec.codecs)))
            elif name in _COMPRESSORS:
                options = document.get("configuration", {}) if name == "lzma" else {}
                yield _Step(_Bounded(numcodecs.get_codec({**options, "id": name})).run, limit, cell)
            else:
                yield codec
                if name in _SERIALIZERS:  # decoding goes backwards, so this comes before it
                    yield _Step(lambda data, n, name=name: _checked(name, data, n, room), limit)

    if metadata.zarr_format == 3:
        metadata = dataclasses.replace(metadata, codecs=tuple(chain(metadata.codecs)))
    else:
        filters = metadata.filters or ()
        width = max([array.dtype.itemsize, *[min(_widths(f)[0], MAX_WIDTH) for f in filters]])
        *filters, compressor = [
            codec and _Bounded(codec, lambda: limit(array.chunks, width, 1), room)
            for codec in (*filters, metadata.compressor)
        ]
        metadata = dataclasses.replace(metadata, filters=filters or None, compressor=compressor)
    return zarr.Array(zarr.AsyncArray(metadata, array.store_path))


@dataclasses.dataclass(frozen=True)
class _Step(BytesBytesCodec):
    """A codec of Zarr 3 that calls `run(bytes, limit)`. `cell` counts a shard's chunk, if any."""

    run: Callable[..., Any]
    limit: Callable[[Iterable[int], int, int], int]
    cell: int = 0

    is_fixed_size = False

    async def _decode_single(self, chunk_data: Any, chunk_spec: Any) -> Any:
        shape, width = chunk_spec.shape, chunk_spec.dtype.to_native_dtype().itemsize
        limit = self.limit(shape, width, math.prod(shape) // self.cell if self.cell else 1)
        data = await asyncio.to_thread(self.run, chunk_data.as_numpy_array(), limit)
        return chunk_spec.prototype.buffer.from_bytes(data)

    def compute_encoded_size(self, input_byte_length: int, chunk_spec: Any) -> int:
        raise NotImplementedError


class _Bounded(numcodecs.abc.Codec):  # type: ignore[misc]
    """A codec of numcodecs within a limit. Zarr 2 has these as they are."""

    codec_id = "bounded"

    def __init__(
        self, codec: Any, limit: Callable[[], int] = int, room: Room | None = None
    ) -> None:
        self._codec, self._limit, self._room = codec, limit, room

    def encode(self, buf: Any) -> Any:
        raise NotImplementedError

    def decode(self, buf: Any, out: None = None) -> Any:
        return self.run(buf, self._limit())

    def run(self, buf: Any, limit: int) -> Any:
        codec, name = self._codec, self._codec.codec_id
        data = ensure_contiguous_ndarray(buf).view(np.uint8)
        if name in ("bz2", "gzip", "lzma", "zlib"):  # which do not say how much they hold
            check_size(len(result := _unpacked(codec, data, limit + 1)), limit)
            return result
        if name in _SERIALIZERS:
            _checked(name, data, limit, self._room)
        elif name == "zstd":
            # Without a stated size, every block counts as full, and some encoders write small ones.
            stated, unstated = _zstd_sizes(data.data)
            check_size(stated + unstated // 16, limit)
        elif name == "blosc":
            # Blosc would read as far as its header says, past the buffer.
            if data.size < max(16, _integer(data.data, 12, 4)):
                raise EOFError("a chunk is cut short")
            check_size(_integer(data.data, 4, 4), limit)
        elif name == "lz4":
            check_size(_integer(data.data, 0, 4), limit)
        else:
            packed, plain = _widths(codec)
            check_size(data.size // max(1, packed) * plain, limit)
        return codec.decode(buf)


def _widths(codec: Any) -> tuple[int, int]:
    """Return how many bytes a filter takes and gives for each element, as it decodes."""
    for names in (("astype", "dtype"), ("encode_dtype", "decode_dtype")):
        if hasattr(codec, names[0]):
            return getattr(codec, names[0]).itemsize, getattr(codec, names[1]).itemsize
    return (1, 8) if codec.codec_id == "packbits" else (1, 1)


def _unpacked(codec: Any, data: Array, most: int) -> bytes:
    """Return at most the first `most` bytes of a compressed stream."""
    if codec.codec_id == "zlib":
        result = (stream := zlib.decompressobj()).decompress(data.data, most)
        if len(result) < most and not stream.eof:
            raise EOFError("a chunk is cut short")
        return result
    file = io.BytesIO(data.data)
    if codec.codec_id == "gzip":
        return gzip.GzipFile(fileobj=file).read(most)
    if codec.codec_id == "bz2":
        import bz2  # Python may be built without this and lzma

        return bz2.BZ2File(file).read(most)
    import lzma

    return lzma.LZMAFile(file, format=codec.format, filters=codec.filters).read(most)


def _checked(name: str, data: Array, limit: int, room: Room | None) -> Array:
    """Return `data` if the codec that makes an array of it will stay within `limit`."""
    if name == "zfpy":
        import zfpy

        header = zfpy.header(data.tobytes())
        count = math.prod([header[axis] or 1 for axis in ("nx", "ny", "nz", "nw")])
        check_size(count * np.dtype(header["type"]).itemsize, limit)
    elif name == "pcodec":
        check_size(0 if _pcodec_fits(data.tobytes(), limit) else limit + 1, limit)
    else:
        # Strings: a count, and then each after its length.
        if 4 * _integer(data.data, 0, 4) > data.size:
            raise EOFError("a chunk is cut short")
        if room:
            check_size(data.size, room.left)
            room.left -= data.size
    return data


def _pcodec_fits(data: bytes, limit: int) -> bool:
    """Only decoding tells, and that takes an array of the type that the data has."""
    from pcodec.standalone import simple_decompress_into

    for code in ("f4", "f8", "f2", "i4", "i8", "i2", "u4", "u8", "u2", "i1", "u1"):
        with suppress(RuntimeError, TypeError):
            out = np.empty(limit // np.dtype(code).itemsize, code)
            return bool(simple_decompress_into(data, out).finished)
    raise ValueError("a chunk is not in pcodec's format")


def _zstd_sizes(data: memoryview) -> tuple[int, int]:
    """Return the size that the frames state, and the most that those which state none can hold."""
    at = stated = unstated = 0
    while at < len(data):
        magic, flags = _integer(data, at, 4), _integer(data, at + 4, 1)
        if magic >> 4 == 0x184D2A5:  # a frame to be skipped
            at += 8 + _integer(data, at + 4, 4)
            continue
        if magic != 0xFD2FB528:
            raise ValueError("a chunk is not in Zstandard's format")
        is_one_segment = flags >> 5 & 1
        width = (is_one_segment, 2, 4, 8)[flags >> 6]
        at += 6 - is_one_segment + (0, 1, 2, 4)[flags & 3]
        stated += _integer(data, at, width) + 256 * (width == 2)
        at, block = at + width, 0
        while not block & 1 and at < len(data):
            block = _integer(data, at, 3)
            kind, size = block >> 1 & 3, block >> 3
            at += 3 + (1 if kind == 1 else size)
            if not width and kind == 2:
                unstated += _ZSTD_BLOCK
            elif not width:  # stored, or one byte repeated
                stated += size
        at += 4 * (flags >> 2 & 1)
    return stated, unstated


def _integer(data: memoryview, at: int, width: int) -> int:
    return int.from_bytes(data[at : at + width], "little")
