"""The index file: LevelDB's sorted table, as blocks of keys that share prefixes.

file     data blocks, an empty block, a block that lists the data blocks, the footer
footer   the handles (offset, size) of those last two, zeros up to byte 40, `MAGIC`
block    entries, u32 offsets of entries that share nothing, their u32 count, a trailer
entry    bytes shared with the last key, new key bytes, value bytes (varints), key, value
trailer  u8 compression, u32 CRC
"""

import itertools
import os
import struct
from collections.abc import Iterator, Mapping

from mmstore.files.local import LocalFile, read_bytes
from mmstore.formats.protobuf import Invalid, read_varint, varint
from mmstore.formats.tensorflow.checksums import extend, masked
from mmstore.native.records import MAX_MANIFEST

MAGIC = struct.pack("<Q", 0xDB4775248B80FB57)

_FOOTER, _TRAILER = 48, 5
_BLOCK_ENTRIES = 2048  # a lookup reads a whole block
_RESTART = 16  # entries that a lookup goes through one by one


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
        if masked(extend(0, data[:-4])) != int.from_bytes(data[-4:], "little"):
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
        out.extend(block + struct.pack("<I", masked(extend(0, bytes(block)))))
        return handle

    ordered, handles = iter(sorted(entries.items())), []
    while pairs := list(itertools.islice(ordered, _BLOCK_ENTRIES)):
        handles.append((pairs[-1][0], add_block(pairs)))
    footer = add_block([]) + add_block(handles)
    return bytes(out) + footer.ljust(_FOOTER - len(MAGIC), b"\0") + MAGIC
