"""Manifest records: checksummed JSON, each the whole manifest or a change to an earlier one."""

import functools
import struct
from collections.abc import Iterator, Mapping, MutableMapping
from typing import Annotated, Any, Generic, TypeAlias, TypeVar

import msgspec
import xxhash

from mmstore.contents.tree import Node
from mmstore.errors import CorruptError, FormatError, UnsupportedError
from mmstore.files.local import Readable, read_bytes
from mmstore.layout.desc import MAX_BYTES, Desc, assemble
from mmstore.layout.dtypes import DTYPES, dtype_name
from mmstore.layout.geometry import overlaps_itself
from mmstore.layout.ranges import Range
from mmstore.native.superblock import Link

BLOCK = 4 << 20  # bytes under one checksum, in a new file
MAX_MANIFEST = 256 << 20  # bytes in a whole record and the changes that follow it
MAX_CHAIN = 100_000  # records in all

_HEADER = struct.Struct("<8sQ8s")
_MAGIC = b"mms-rec\n"
HEADER_SIZE = _HEADER.size
_NO_STRUCTURE = msgspec.Raw()

E = TypeVar("E")
Size: TypeAlias = Annotated[int, msgspec.Meta(ge=0, lt=MAX_BYTES)]


class Extent(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """`length` bytes of data at `start`, which may grow to `capacity` where they are."""

    start: Size
    length: Size
    capacity: Size


class Entry(msgspec.Struct, omit_defaults=True, frozen=True, gc=False):
    """A tensor: a `Desc` at `offset` in an extent. It is row-major if it has no `strides`."""

    dtype: str
    shape: tuple[int, ...]
    extent: int
    offset: Size = 0
    strides: tuple[int, ...] | None = None
    blocks: tuple[tuple[int, int], ...] = ()
    tag: str | None = None
    nbytes: Size = 0
    kind: str | None = None
    role: str | None = None
    attrs: dict[str, Node] | None = None

    @classmethod
    def of(
        cls,
        desc: Desc,
        extent: int,
        offset: int = 0,
        kind: str | None = None,
        role: str | None = None,
        attrs: Mapping[str, Node] | None = None,
    ) -> "Entry":
        """Return the entry of a tensor that is stored as `desc`."""
        start = (dtype_name(desc.dtype), desc.shape, extent, offset)
        labels = (kind, role, dict(attrs) if attrs else None)
        if desc.layout is None:
            return cls(*start, None, (), None, 0, *labels)
        tag = desc.layout if isinstance(desc.layout, str) else None
        return cls(*start, desc.strides, desc.blocks, tag, desc.nbytes, *labels)

    def desc(self) -> Desc:
        """Return the description, or raise `ValueError` if the fields make none."""
        return _desc(self.dtype, self.shape, self.strides, self.blocks, self.tag, self.nbytes)


class Entries(MutableMapping[str, Entry]):
    """The tensors of the file called `name`, each parsed when it is first used.

    Parsing them all would be a third of the cost of opening a file that has many.
    """

    def __init__(self, texts: dict[str, msgspec.Raw], name: str) -> None:
        self._table: dict[str, Any] = texts
        self._name = name

    def __getitem__(self, name: str) -> Entry:
        entry: Entry | msgspec.Raw | None = self._table[name]
        if isinstance(entry, msgspec.Raw):
            entry = parse_entry(entry, name, self._name)
        if entry is None:
            raise invalid(self._name, f"a whole record removes tensor {name!r}")
        self._table[name] = entry
        return entry

    def parse_all(self) -> list[Entry]:
        """Return every entry, in one call to the parser if all are valid."""
        try:
            return _ENTRIES.decode(msgspec.json.encode(list(self._table.values())))
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            return list(self.values())  # which names the one at fault

    def __setitem__(self, name: str, entry: Entry) -> None:
        self._table[name] = entry

    def __delitem__(self, name: str) -> None:
        del self._table[name]

    def __contains__(self, name: object) -> bool:
        return name in self._table

    def __iter__(self) -> Iterator[str]:
        return iter(self._table)

    def __len__(self) -> int:
        return len(self._table)


class Instant(msgspec.Struct, omit_defaults=True, frozen=True):
    """A mapped network as it was at one commit. `tensors` is a table of entries.

    An extent has `checksums` of its blocks, or else one of `totals` over its pages. Those that are
    `trusted` were not read for this commit. Unless it is `named`, the program did not ask to resume
    from here. See `Manifest` for the last two.
    """

    structure: msgspec.Raw
    tensors: msgspec.Raw
    checksums: dict[int, str] = {}
    totals: dict[int, str] = {}
    trusted: list[int] = []
    named: bool = False
    interval: Size = 0
    blank: bool = False


class Copies(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """Where an extent of `length` bytes has its two copies. A start of 0 means none."""

    length: Size
    base: Size
    shadow: Size


class Journal(msgspec.Struct, frozen=True):
    """The `base` instant, which is on the disk, and two slots of `room` bytes for later ones.

    A slot's entries count only if they have the same `token`. `boot` tells whether the system has
    restarted since.
    """

    token: Size
    slots: Size
    room: Size
    base: Instant
    copies: dict[int, Copies]
    boot: str = ""

    def ranges(self) -> list[Range]:
        """Return the bytes that it takes."""
        places = [(at, at + c.length) for c in self.copies.values() for at in (c.base, c.shadow)]
        return [(self.slots, self.slots + 2 * self.room), *(p for p in places if p[0])]


class Coding(msgspec.Struct, omit_defaults=True, frozen=True, gc=False):
    """An extent that decodes to `length` bytes, from blocks that are stored in `sizes` bytes.

    If any needs a base, the extent is all of `tensor`, whose base is `source` or has its name.
    If that was coded too, it had the `fingerprint`.
    """

    length: Size
    sizes: tuple[Size, ...] = ()
    tensor: str | None = None
    source: str | None = None
    fingerprint: str | None = None


class BaseLink(msgspec.Struct, omit_defaults=True, frozen=True, gc=False):
    """A base file's `path` from its delta's directory, and the snapshot of it. Memory has none."""

    path: str | None = None
    at: str | None = None


class Record(msgspec.Struct, Generic[E], omit_defaults=True):
    """A change to the record at `parent`, or to an empty manifest. `None` in a table removes."""

    generation: Size
    parent: tuple[Size, Size, Size] | None = None
    block: Size = 0
    next_extent: Size = 0
    tensors: dict[str, E] = {}
    extents: dict[int, Extent | None] = {}
    checksums: dict[int, str | tuple[Size, str] | None] = {}
    structure: msgspec.Raw = _NO_STRUCTURE
    pruned: list[str] = []
    attrs: dict[str, Node] = {}
    removed_attrs: list[str] = []
    snapshots: dict[str, tuple[Size, Size, Size] | None] = {}
    journal: Journal | msgspec.UnsetType | None = msgspec.UNSET
    interval: Size | msgspec.UnsetType = msgspec.UNSET
    blank: bool | msgspec.UnsetType = msgspec.UNSET
    coded: dict[int, Coding] = {}
    base: BaseLink | None = None


NewRecord: TypeAlias = Record[Entry | None]
ReadRecord: TypeAlias = Record[msgspec.Raw]

_ENTRIES = msgspec.json.Decoder(list[Entry])
_DECODER = msgspec.json.Decoder(ReadRecord)
_ENTRY: "msgspec.json.Decoder[Entry | None]" = msgspec.json.Decoder(Entry | None)


def parse_entry(text: msgspec.Raw, tensor: str, name: str) -> Entry | None:
    """Return the entry of `tensor` in the file called `name`, or `None` if it is removed."""
    try:
        return _ENTRY.decode(text)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise invalid(name, f"tensor {tensor!r}: {error}") from None


def check_size(nbytes: int, name: str) -> None:
    """Refuse to write a manifest that no reader would take."""
    if nbytes > MAX_MANIFEST:
        raise UnsupportedError(
            f"{name}: the names, structure and attributes take {nbytes:,} bytes, past the "
            f"limit of {MAX_MANIFEST:,}. Keep large values in arrays, or split the file"
        )


def encode_record(record: msgspec.Struct, name: str) -> bytes:
    """Return the bytes of `record` as the file called `name` holds them."""
    body = msgspec.json.encode(record)
    check_size(HEADER_SIZE + len(body), name)
    return _HEADER.pack(_MAGIC, len(body), xxhash.xxh3_64_digest(body)) + body


def read_record(source: Readable, start: int, room: int) -> tuple[ReadRecord, Link]:
    """Return the record at `start`, which may take `room` bytes, and the link to it."""
    if (body := read_body(source, start, room)) is None:
        raise CorruptError(
            f"{source.name}: the manifest record at byte {start:,} is damaged. Copy the file again"
        )
    try:
        record = _DECODER.decode(body)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise invalid(source.name, str(error)) from None
    return record, Link(start, HEADER_SIZE + len(body), record.generation)


def read_body(source: Readable, start: int, room: int) -> bytearray | None:
    """Return the JSON of the record at `start`, or `None` if there is no whole one."""
    magic, length, checksum = _HEADER.unpack(read_bytes(source, start, HEADER_SIZE))
    if magic != _MAGIC or HEADER_SIZE + length > min(room, MAX_MANIFEST):
        return None
    source.read_into(body := bytearray(length), start + HEADER_SIZE)
    return body if xxhash.xxh3_64_digest(body) == checksum else None


def invalid(name: str, cause: str) -> FormatError:
    """Return the error for a manifest that has the right checksum and breaks the rules."""
    return FormatError(f"{name}: the manifest is invalid: {cause}. Save the file again")


@functools.lru_cache(4096)
def _desc(
    dtype: str,
    shape: tuple[int, ...],
    strides: tuple[int, ...] | None,
    blocks: tuple[tuple[int, int], ...],
    tag: str | None,
    nbytes: int,
) -> Desc:
    if dtype not in DTYPES:
        raise ValueError(f"dtype {dtype!r} is unknown")
    if strides is None:
        if blocks or tag is not None:
            raise ValueError("its layout has no strides")
        return Desc(shape, DTYPES[dtype])
    desc = assemble(shape, DTYPES[dtype], strides, blocks, nbytes)
    if blocks and overlaps_itself(desc):
        raise ValueError("its blocks overlap")
    if tag is not None and Desc(shape, desc.dtype, tag) != desc:
        raise ValueError(f"tag {tag!r} disagrees with its strides")
    return desc if tag is None else Desc(shape, desc.dtype, tag)
