"""The bytes of a TensorFlow bundle: its index, the entries in that, and the payloads.

The index is LevelDB's sorted table, as blocks of keys that share prefixes. It has a header under
the empty key, and an entry for each tensor and slice.

    file     data blocks, an empty block, a block that lists the data blocks, the footer
    footer   the handles (offset, size) of those last two, zeros up to byte 40, `MAGIC`
    block    entries, u32 offsets of entries that share nothing, their u32 count, a trailer
    entry    bytes shared with the last key, new key bytes, value bytes (varints), key, value
    trailer  u8 compression, u32 CRC

The CRC-32C of these payloads is not that of their stored bytes:

    strings   a varint length for each, a u32 CRC so far, then all of their bytes
    variants  for each a varint length, its bytes, and a u32 CRC so far

The CRC takes each length as a fixed-width integer in the writer's byte order.
"""

import functools
import itertools
import math
import os
import struct
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from types import ModuleType
from typing import NamedTuple

from mmstore.contents.scalars import Scalar
from mmstore.contents.tree import Node, SequenceNode
from mmstore.files.local import LocalFile, Readable, read_bytes
from mmstore.formats.base import PIECE, read_pieces
from mmstore.formats.protobuf import Invalid, Message, field, fixed32, read_varint, signed, varint
from mmstore.layout.desc import MAX_RANK, Shape
from mmstore.layout.dtypes import Array
from mmstore.native.records import MAX_MANIFEST

MAGIC = struct.pack("<Q", 0xDB4775248B80FB57)
_FOOTER, _TRAILER = 48, 5
_BLOCK_ENTRIES = 2048  # a lookup reads a whole block
_RESTART = 16  # entries that a lookup goes through one by one
STRING, VARIANT = 7, 21
VERSION = 1
GRAPH = "_CHECKPOINTABLE_OBJECT_GRAPH"
# A tensor's attributes for what mmstore has no dtype for.
TRUE_DTYPE, TRUE_SHAPE = "tensorflow_dtype", "tensorflow_shape"
PLAIN = {
    1: "float32",
    2: "float64",
    3: "int32",
    4: "uint8",
    5: "int16",
    6: "int8",
    8: "complex64",
    9: "int64",
    10: "bool",
    14: "bfloat16",
    17: "uint16",
    18: "complex128",
    19: "float16",
    22: "uint32",
    23: "uint64",
    24: "float8_e5m2",
    25: "float8_e4m3fn",
    26: "float8_e4m3fnuz",
    27: "float8_e4m3b11fnuz",
    28: "float8_e5m2fnuz",
}
# Integers under another name, which is theirs with a "q" in front.
QUANTIZED = {11: "int8", 12: "uint8", 13: "int32", 15: "int16", 16: "uint16"}
# These are kept as their stored bytes. So is any code that is not known, under its number.
OPAQUE = {
    STRING: "string",
    20: "resource",
    VARIANT: "variant",
    29: "int4",
    30: "uint4",
    31: "int2",
    32: "uint2",
    33: "float4_e2m1fn",
}
# Protobuf readers skip a field that they do not know, so TensorFlow never sees this one.
_EXTRAS_FIELD = 28013
_LONGEST_VARINT = 10


def extend_crc(crc: int, data: bytes | Array) -> int:
    """Return the CRC of what gave `crc`, followed by `data`."""
    # Every release takes bytes and contiguous arrays; older ones refuse a memoryview or bytearray.
    return int(_crc_library().extend(crc, data))


@functools.cache
def _crc_library() -> ModuleType:
    """Return Google's where it is installed, since ours takes a sixth of a second to start."""
    with suppress(ImportError):
        import google_crc32c

        if google_crc32c.implementation == "c":
            return google_crc32c
    from mmstore.kernels.cpu import crc32c

    return crc32c


def masked_crc(crc: int) -> int:
    """Return a CRC as files store it, scrambled so that bytes which hold CRCs still sum well."""
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def extend_crc_from(crc: int, source: Readable, start: int, nbytes: int) -> int:
    """Like `extend_crc`, for bytes that are streamed from a file."""
    return functools.reduce(extend_crc, read_pieces(source, start, nbytes), crc)


class Table:
    """The keys and values of a table, in order. All of it unpacked may take `MAX_MANIFEST`."""

    def __init__(self, local: LocalFile) -> None:
        self._local, self._left = local, MAX_MANIFEST

    def __iter__(self) -> Iterator[tuple[bytes, bytes]]:
        end = self._local.size() - _FOOTER
        footer = read_bytes(self._local, end, _FOOTER) if end >= 0 else b""
        if not footer.endswith(MAGIC):
            raise Invalid("its index lacks the footer, and so is cut short or is no index")
        _, _, at = _handle(footer, 0)
        start, size, _ = _handle(footer, at)
        floor, last = 0, None
        for _, handle in self._block(start, size, 0, end):
            offset, nbytes, _ = _handle(handle, 0)
            for key, value in self._block(offset, nbytes, floor, start):
                if last is not None and key <= last:
                    raise Invalid(f"key {key[:200]!r} is repeated or out of order")
                last = key
                yield key, value
            floor = offset + nbytes + _TRAILER

    def _spend(self, nbytes: int) -> None:
        self._left -= nbytes
        if self._left < 0:
            raise Invalid(f"its index takes more than the limit of {MAX_MANIFEST:,} bytes")

    def _block(self, start: int, size: int, floor: int, end: int) -> Iterator[tuple[bytes, bytes]]:
        if start < floor or start + size + _TRAILER > end:
            raise Invalid(f"its index has no room for a block of {size:,} bytes at {start:,}")
        self._spend(size)
        data = read_bytes(self._local, start, size + _TRAILER)
        if masked_crc(extend_crc(0, data[:-4])) != int.from_bytes(data[-4:], "little"):
            raise Invalid(f"the checksum does not match for the index block at byte {start:,}")
        data, compression = data[:size], data[size]
        if compression == 1:  # TensorFlow 1.1 and before asked for Snappy
            self._spend(read_varint(data, 0, size)[0])
            data = unsnap(data)
        elif compression:
            raise Invalid(f"an index block has the unknown compression {compression}")
        stop = len(data) - 4 - 4 * int.from_bytes(data[-4:], "little")
        if stop < 0:
            raise Invalid("an index block is too short for its restart points")
        at, key = 0, b""
        while at < stop:
            shared, at = read_varint(data, at, stop)
            fresh, at = read_varint(data, at, stop)
            nbytes, at = read_varint(data, at, stop)
            if shared > len(key) or at + fresh + nbytes > stop:
                raise Invalid("an entry does not fit its index block")
            self._spend(shared)
            key, at = key[:shared] + data[at : at + fresh], at + fresh + nbytes
            yield key, data[at - nbytes : at]


def _handle(data: bytes, at: int) -> tuple[int, int, int]:
    offset, at = read_varint(data, at, len(data))
    return offset, *read_varint(data, at, len(data))


def unsnap(data: bytes) -> bytes:
    """Return what a raw Snappy block holds: literals, and copies of what came before.

    >>> unsnap(b"\\x07\\x04ab\\x05\\x02")
    b'abababa'
    """
    total, at = read_varint(data, 0, len(data))
    out = bytearray()
    while at < len(data) and len(out) < total:
        kind, size = data[at] & 3, data[at] >> 2
        width = (max(0, size - 59), 1, 2, 4)[kind]
        number, at = int.from_bytes(data[at + 1 : at + 1 + width], "little"), at + 1 + width
        if kind == 0:
            size = (number if width else size) + 1
            out += data[at : at + size]
            at += size
            continue
        back, size = (number | size >> 3 << 8, (size & 7) + 4) if kind == 1 else (number, size + 1)
        if not 0 < back <= len(out):
            raise Invalid("a compressed index block copies from before its start")
        # A copy may run into its own output, and then repeats.
        out += (out[len(out) - back : len(out) - back + size] * -(-size // back))[:size]
    if at != len(data) or len(out) != total:
        raise Invalid("a compressed index block does not have the length that it states")
    return bytes(out)


def encode_table(entries: Mapping[bytes, bytes]) -> bytes:
    """Return the file that holds `entries`."""
    out = bytearray()

    def add_block(pairs: list[tuple[bytes, bytes]]) -> bytes:
        block, restarts, last = bytearray(), [0], b""
        for count, (key, value) in enumerate(pairs):
            if count and not count % _RESTART:
                restarts.append(len(block))
                last = b""
            shared = len(os.path.commonprefix([last, key]))  # noqa: RUF071
            block += b"".join(map(varint, (shared, len(key) - shared, len(value))))
            block += key[shared:] + value
            last = key
        block += struct.pack(f"<{len(restarts) + 1}IB", *restarts, len(restarts), 0)
        handle = varint(len(out)) + varint(len(block) - 1)
        out.extend(block + struct.pack("<I", masked_crc(extend_crc(0, bytes(block)))))
        return handle

    ordered, handles = iter(sorted(entries.items())), []
    while pairs := list(itertools.islice(ordered, _BLOCK_ENTRIES)):
        handles.append((pairs[-1][0], add_block(pairs)))
    footer = add_block([]) + add_block(handles)
    return bytes(out) + footer.ljust(_FOOTER - len(MAGIC), b"\0") + MAGIC


class Header(NamedTuple):
    """`order` is the data's byte order, as NumPy spells it. `extras` is mmstore's own metadata."""

    shards: int
    order: str = "<"
    min_consumer: int = 0
    extras: bytes = b""

    @classmethod
    def parse(cls, value: bytes) -> "Header":
        """Return the header that `value` encodes."""
        message = Message(value)
        shards, endianness = message.integer(1), message.integer(2)
        if shards >> 31 or endianness > 1:
            raise Invalid(f"its header states {shards:,} data files and byte order {endianness}")
        consumer = signed(message.message(3).integer(2))
        return cls(shards, "<>"[endianness], consumer, message.blob(_EXTRAS_FIELD))

    def encode(self) -> bytes:
        """Return the value for little-endian data."""
        extras = field(_EXTRAS_FIELD, self.extras) if self.extras else b""
        return field(1, self.shards) + field(3, field(1, VERSION)) + extras


class Entry(NamedTuple):
    """Where a tensor's bytes are, or which `slices` have them.

    A slice has a (start, length) for each axis, where a length of -1 means all of it.
    """

    code: int
    shape: Shape
    shard: int = 0
    offset: int = 0
    size: int = 0
    crc: int = 0
    slices: tuple[tuple[tuple[int, int], ...], ...] = ()

    @classmethod
    def parse(cls, value: bytes) -> "Entry":
        """Return the entry that `value` encodes."""
        message = Message(value)
        axes = message.message(2)
        shape = tuple([signed(axis.integer(1)) for axis in axes.messages(2)])
        if len(shape) > MAX_RANK:
            raise Invalid(f"it has {len(shape):,} axes, past the limit of {MAX_RANK}")
        if axes.integer(3) or min(shape, default=0) < 0 or not message.integer(1):
            raise Invalid("its dtype or shape is unknown")
        slices = tuple(
            tuple(
                (signed(extent.integer(1)), signed(extent.integer(2)) if extent.has(2) else -1)
                for extent in piece.messages(1)
            )
            for piece in message.messages(7)
        )
        shard, offset, size = message.integer(3), message.integer(4), message.integer(5)
        crc = int.from_bytes(message.fixed(6, 4), "little")
        return cls(message.integer(1), shape, shard, offset, size, crc, slices)

    def encode(self) -> bytes:
        """Return the value for a tensor that is not sliced."""
        shape = b"".join([field(2, field(1, size)) for size in self.shape])
        place = field(3, self.shard) + field(4, self.offset) + field(5, self.size)
        return field(1, self.code) + field(2, shape) + place + fixed32(6, self.crc)


def checksum(entry: Entry, source: Readable, order: str = "<") -> int | None:
    """Return the CRC that `entry` should have, or `None` if its bytes are not well formed."""
    try:
        if entry.code == STRING:
            return masked_crc(_string_crc(entry, source, order))
        if entry.code == VARIANT:
            return masked_crc(_variant_crc(entry, source, order))
    except Invalid:
        return None
    return masked_crc(extend_crc_from(0, source, entry.offset, entry.size))


def _lengths(entry: Entry, source: Readable) -> Iterator[tuple[list[int], int]]:
    """Yield the lengths of the strings in batches, each with where it ends in the file."""
    at, stop, left = entry.offset, entry.offset + entry.size, math.prod(entry.shape)
    while left:
        count, used, batch = min(left, PIECE // _LONGEST_VARINT), 0, []
        data = read_bytes(source, at, min(stop - at, count * _LONGEST_VARINT))
        for _ in range(count):
            length, used = read_varint(data, used, len(data))
            batch.append(length)
        at, left = at + used, left - count
        yield batch, at


def _widened(lengths: Sequence[int], order: str) -> bytes:
    return struct.pack(order + "".join(["Q" if n >> 32 else "I" for n in lengths]), *lengths)


def _past_mark(crc: int, source: Readable, at: int, order: str) -> int:
    """Return `crc` extended by its own value, which must be what the file has at `at`."""
    mark = struct.pack(order + "I", masked_crc(crc))
    if read_bytes(source, at, 4) != mark:
        raise Invalid("a checksum within it does not match")
    return extend_crc(crc, mark)


def _string_crc(entry: Entry, source: Readable, order: str) -> int:
    crc, total, at = 0, 0, entry.offset
    for batch, end in _lengths(entry, source):
        crc, total, at = extend_crc(crc, _widened(batch, order)), total + sum(batch), end
    if at + 4 + total != entry.offset + entry.size:
        raise Invalid("its lengths do not add up")
    return extend_crc_from(_past_mark(crc, source, at, order), source, at + 4, total)


def _variant_crc(entry: Entry, source: Readable, order: str) -> int:
    crc, at, stop = 0, entry.offset, entry.offset + entry.size
    for _ in range(math.prod(entry.shape)):
        data = read_bytes(source, at, min(stop - at, _LONGEST_VARINT))
        length, used = read_varint(data, 0, len(data))
        if at + used + length + 4 > stop:
            raise Invalid("its lengths do not add up")
        crc = extend_crc_from(
            extend_crc(crc, struct.pack(order + "Q", length)), source, at + used, length
        )
        crc, at = _past_mark(crc, source, at + used + length, order), at + used + length + 4
    return crc


def read_strings(entry: Entry, source: Readable) -> list[bytes]:
    """Return the elements of a string tensor whose `checksum` has matched."""
    lengths = [length for batch, _ in _lengths(entry, source) for length in batch]
    data = read_bytes(source, entry.offset + entry.size - sum(lengths), sum(lengths))
    return [data[a:b] for a, b in itertools.pairwise(itertools.accumulate(lengths, initial=0))]


def encode_strings(strings: Sequence[bytes]) -> bytes:
    """Return the payload of a string tensor."""
    lengths = list(map(len, strings))
    mark = struct.pack("<I", masked_crc(extend_crc(0, _widened(lengths, "<"))))
    return b"".join([*map(varint, lengths), mark, *strings])


def nested(shape: Shape, strings: Iterator[bytes]) -> Node:
    """Return a string tensor as a value: `bytes`, in lists as deep as it has axes."""
    if not shape:
        return Scalar("bytes", next(strings).hex())
    return SequenceNode("list", [nested(shape[1:], strings) for _ in range(shape[0])])
