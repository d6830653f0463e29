"""The two root slots, which say where a file's newest manifest record is."""

import struct
from typing import NamedTuple

import xxhash

from mmstore.errors import CorruptError, UnsupportedError
from mmstore.layout.ranges import PAGE

MAGIC = b"\x89MMS\r\n\x1a\n"  # as in PNG, a text-mode copy visibly damages it
VERSION = 1
SLOTS = (0, PAGE)
DATA_START = 2 * PAGE

ONE_PASS = 1  # a flag: the first record describes all data, and the last adds only checksums
PRUNED = 1  # a feature to read: the structure is right only with the records' `pruned` applied
JOURNAL = 2  # a feature to read: the state is the one that the manifest's `journal` gives
CODED = 4  # a feature to read: the extents are coded blocks, some of which may need a base
_KNOWN = PRUNED | JOURNAL | CODED

_FIELDS = struct.Struct("<8sIIIIQQQQ")
ROOT_SIZE = _FIELDS.size + 8


class Link(NamedTuple):
    """Where a record is, and the generation that it must have."""

    start: int
    length: int
    generation: int


class Root(NamedTuple):
    """One state of the file, which uses no byte from `end` on."""

    head: Link
    end: int
    flags: int = 0
    write_features: int = 0
    read_features: int = 0

    def encode(self) -> bytes:
        """Return a whole slot."""
        start, length, generation = self.head
        bits = self.read_features, self.write_features, self.flags
        fields = _FIELDS.pack(MAGIC, VERSION, *bits, generation, start, length, self.end)
        return (fields + xxhash.xxh3_64_digest(fields)).ljust(PAGE, b"\0")


def is_root(slot: bytes) -> bool:
    """Return whether `slot` starts with a whole root, of any version."""
    fields, checksum = slot[: _FIELDS.size], slot[_FIELDS.size : ROOT_SIZE]
    return fields.startswith(MAGIC) and xxhash.xxh3_64_digest(fields) == checksum


def decode_slots(data: bytes, name: str) -> list[Root | None]:
    """Return the root in each slot of a file that starts with `data`, or `None` if damaged."""
    return [_decode(data[at : at + ROOT_SIZE], name) for at in SLOTS]


def newest(slots: list[Root | None], name: str) -> Root:
    """Return the root that counts."""
    valid = [root for root in slots if root]
    if not valid:
        raise CorruptError(f"{name}: both root slots are damaged. Copy the file again")
    return max(valid, key=lambda root: root.head.generation)


def _decode(slot: bytes, name: str) -> Root | None:
    if not is_root(slot):
        return None
    _, version, to_read, to_write, flags, generation, start, length, end = _FIELDS.unpack_from(slot)
    if version != VERSION or to_read & ~_KNOWN:
        raise UnsupportedError(
            f"{name}: the file has format version {version} with features {to_read:#x}, and this "
            f"release reads version {VERSION} with {_KNOWN:#x}. Upgrade mmstore"
        )
    return Root(Link(start, length, generation), end, flags, to_write, to_read)
