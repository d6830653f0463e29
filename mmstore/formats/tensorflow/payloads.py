"""Payloads that are not plain arrays, whose checksums are not those of their stored bytes.

    strings   a varint length for each, a u32 CRC so far, then all of their bytes
    variants  for each a varint length, its bytes, and a u32 CRC so far

The CRC takes each length as a fixed-width integer in the writer's byte order.
"""

import itertools
import math
import struct
from collections.abc import Iterator, Sequence

from mmstore.contents.scalars import Scalar
from mmstore.contents.tree import Node, SequenceNode
from mmstore.files.local import Readable, read_bytes
from mmstore.formats.checked import PIECE
from mmstore.formats.protobuf import Invalid, read_varint, varint
from mmstore.formats.tensorflow.checksums import extend, extend_from, masked
from mmstore.formats.tensorflow.entries import STRING, VARIANT, Entry
from mmstore.layout.desc import Shape

_LONGEST_VARINT = 10


def checksum(entry: Entry, source: Readable, order: str = "<") -> int | None:
    """Return the CRC that `entry` should have, or `None` if its bytes are not well formed."""
    try:
        if entry.code == STRING:
            return masked(_string_crc(entry, source, order))
        if entry.code == VARIANT:
            return masked(_variant_crc(entry, source, order))
    except Invalid:
        return None
    return masked(extend_from(0, source, entry.offset, entry.size))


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
    mark = struct.pack(order + "I", masked(crc))
    if read_bytes(source, at, 4) != mark:
        raise Invalid("a checksum within it does not match")
    return extend(crc, mark)


def _string_crc(entry: Entry, source: Readable, order: str) -> int:
    crc, total, at = 0, 0, entry.offset
    for batch, end in _lengths(entry, source):
        crc, total, at = extend(crc, _widened(batch, order)), total + sum(batch), end
    if at + 4 + total != entry.offset + entry.size:
        raise Invalid("its lengths do not add up")
    return extend_from(_past_mark(crc, source, at, order), source, at + 4, total)


def _variant_crc(entry: Entry, source: Readable, order: str) -> int:
    crc, at, stop = 0, entry.offset, entry.offset + entry.size
    for _ in range(math.prod(entry.shape)):
        data = read_bytes(source, at, min(stop - at, _LONGEST_VARINT))
        length, used = read_varint(data, 0, len(data))
        if at + used + length + 4 > stop:
            raise Invalid("its lengths do not add up")
        crc = extend_from(extend(crc, struct.pack(order + "Q", length)), source, at + used, length)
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
    mark = struct.pack("<I", masked(extend(0, _widened(lengths, "<"))))
    return b"".join([*map(varint, lengths), mark, *strings])


def nested(shape: Shape, strings: Iterator[bytes]) -> Node:
    """Return a string tensor as a value: `bytes`, in lists as deep as it has axes."""
    if not shape:
        return Scalar("bytes", next(strings).hex())
    return SequenceNode("list", [nested(shape[1:], strings) for _ in range(shape[0])])


def unnested(node: Node, depth: int) -> tuple[Shape, list[bytes]] | None:
    """Undo `nested`, or return `None` if `node` is no such value of at most `depth` axes."""
    if isinstance(node, Scalar) and node.type == "bytes":
        return (), [bytes.fromhex(node.text)]
    if not depth or not isinstance(node, SequenceNode) or node.type != "list":
        return None
    shapes, strings = set(), []
    for item in node.items:
        if (row := unnested(item, depth - 1)) is None:
            return None
        shapes.add(row[0])
        strings += row[1]
    return ((len(node.items), *next(iter(shapes), ())), strings) if len(shapes) < 2 else None
