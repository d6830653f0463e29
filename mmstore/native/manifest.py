"""The manifest: what a file holds at one generation, and reading it from a chain of records."""

import itertools
import operator
from collections.abc import Callable, MutableMapping
from dataclasses import dataclass, field
from typing import Any

import msgspec
import numpy as np

from mmstore.buffers.base import Buffer, View
from mmstore.buffers.lazy import RefusedBuffer
from mmstore.contents.table import NO_ATTRS, Buffers, Contents, Item, Table
from mmstore.contents.tree import Node
from mmstore.copy.plan import SUM
from mmstore.errors import CorruptError, FormatError, UnknownNameError, listing
from mmstore.files.local import Readable
from mmstore.files.stream import GunzippedFile, check_metadata
from mmstore.layout.desc import Desc
from mmstore.layout.dtypes import DTYPES, Array
from mmstore.layout.ranges import PAGE, as_ranges
from mmstore.native import records
from mmstore.native.records import (
    BaseLink,
    Coding,
    Entries,
    Entry,
    Extent,
    Journal,
    NewRecord,
    ReadRecord,
    Record,
    invalid,
    parse_entry,
    read_record,
)
from mmstore.native.structure import NO_STRUCTURE, Structure
from mmstore.native.superblock import DATA_START, Link

_MAX_BLOCK = 64 << 20


@dataclass
class Manifest:
    """The tables of the file called `name`. An extent is sealed if it has checksums."""

    name: str
    block: int
    next_extent: int = 0
    structure: Structure = NO_STRUCTURE
    tensors: MutableMapping[str, Entry] = field(default_factory=dict)
    extents: MutableMapping[int, Extent] = field(default_factory=dict)
    checksums: MutableMapping[int, str] = field(default_factory=dict)
    attrs: MutableMapping[str, Node] = field(default_factory=dict)
    snapshots: MutableMapping[str, Link] = field(default_factory=dict)
    journal: Journal | None = field(default=None, kw_only=True)
    # The most optimizer steps between two calls of `commit` by the last program to train here.
    # It is 0 if that made no call.
    interval: int = field(default=0, kw_only=True)
    # Whether a program has started the file to train in it, and may not have set the weights yet.
    blank: bool = field(default=False, kw_only=True)
    # Only in a coded file, whose `extents` and `checksums` are those of the stored blocks.
    coded: dict[int, Coding] = field(default_factory=dict, kw_only=True)
    base: BaseLink | None = field(default=None, kw_only=True)

    def apply(self, record: ReadRecord) -> None:
        """Make the changes that `record` holds. Its tables may become this manifest's."""
        self.next_extent = max(self.next_extent, record.next_extent)
        if len(record.structure):
            self.structure = Structure(record.structure.copy(), self.name)
        if record.pruned:
            self.structure = self.structure.without(record.pruned)
        sums: dict[int, Any] = record.checksums
        if tuple in set(map(type, sums.values())):
            for key in [key for key, value in sums.items() if type(value) is tuple]:
                kept, rest = sums[key]
                sums[key] = self.checksums.get(key, "")[: kept * SUM] + rest
        if record.parent is None:
            self.tensors = Entries(record.tensors, self.name)
        else:
            entries = {k: parse_entry(text, k, self.name) for k, text in record.tensors.items()}
            self.tensors = _updated(self.tensors, entries)
        self.extents = _updated(self.extents, record.extents)
        self.checksums = _updated(self.checksums, sums)
        self.attrs = _updated(self.attrs, dict.fromkeys(record.removed_attrs))
        self.attrs.update(record.attrs)
        links = {label: link and Link(*link) for label, link in record.snapshots.items()}
        self.snapshots = _updated(self.snapshots, links)
        if record.journal is not msgspec.UNSET:
            self.journal = record.journal
        if record.interval is not msgspec.UNSET:
            self.interval = record.interval
        if record.blank is not msgspec.UNSET:
            self.blank = record.blank

    def whole(self, generation: int) -> NewRecord:
        """Return the record that holds all of this manifest."""
        return Record(
            generation,
            block=self.block,
            next_extent=self.next_extent,
            tensors=dict(self.tensors),
            extents=dict(self.extents),
            checksums=dict(self.checksums),
            structure=self.structure.text,
            attrs=dict(self.attrs),
            snapshots=dict(self.snapshots),
            journal=self.journal or msgspec.UNSET,
            interval=self.interval or msgspec.UNSET,
            blank=self.blank or msgspec.UNSET,
            coded=self.coded,
            base=self.base,
        )

    def entry(self, name: str) -> Entry:
        """Return the entry of a tensor, or raise a `KeyError`."""
        if (entry := self.tensors.get(name)) is None:
            raise UnknownNameError(f"{self.name} has no tensor {name!r}")
        return entry

    def snapshot(self, label: str) -> Link:
        """Return the link to a snapshot's record, or raise a `KeyError`."""
        if (link := self.snapshots.get(label)) is None:
            known = listing(list(self.snapshots)) or "none"
            raise UnknownNameError(f"{self.name} has no snapshot {label!r}; it has {known}")
        return link

    def sums(self, key: int) -> str | None:
        """Return the checksums of an extent's blocks, joined, or `None` if it is unsealed."""
        text = self.checksums.get(key)
        if text is not None and len(text) != SUM * -(-self.extents[key].length // self.block):
            raise invalid(self.name, f"extent {key} has the wrong number of checksums")
        return text

    def desc(self, name: str) -> Desc:
        """Return a tensor's description."""
        entry = self.entry(name)
        try:
            return entry.desc()
        except ValueError as error:
            raise self._unusable(name, entry, error) from None

    def _unusable(self, name: str, entry: Entry, error: ValueError) -> FormatError:
        if entry.dtype in DTYPES:
            return invalid(self.name, f"tensor {name!r}: {error}")
        return FormatError(
            f"{self.name}: tensor {name!r}: dtype {entry.dtype[:80]!r} is unknown to this release. "
            "Upgrade mmstore, or leave it out with `select` or `exclude`"
        )

    def item(self, name: str, buffer: Callable[[int], Buffer]) -> Item:
        """Return a tensor, checked to lie inside the extent that `buffer` gives."""
        entry = self.entry(name)
        try:
            desc = entry.desc()
        except ValueError as error:
            cause = self._unusable(name, entry, error)
            if entry.dtype in DTYPES or entry.extent not in self.extents:
                raise cause from None
            refused = RefusedBuffer(self.name, 1, str(cause), FormatError)
            return Item(View(Desc(1, "uint8"), refused))
        extent = self.extents.get(entry.extent)
        if extent is None or entry.offset + desc.nbytes > extent.length:
            raise invalid(self.name, f"tensor {name!r} lies outside its extent")
        view = View(desc, buffer(entry.extent), entry.offset)
        return Item(view, entry.kind, entry.role, entry.attrs or {})

    def contents(self, buffer: Callable[[int], Buffer], file: Readable | None = None) -> Contents:
        """Return everything, over the extents that `buffer` gives.

        Sealed extents that can be read from `file` are located there, and asked for only later.
        """
        tensors, keys, extents = self.tensors, list(self.extents), list(self.extents.values())
        entries = tensors.parse_all() if isinstance(tensors, Entries) else list(tensors.values())
        sizes, sums = [e.length for e in extents], [self.checksums.get(key) for key in keys]
        starts = [
            e.start if file and text and len(text) == SUM * -(-e.length // self.block) else 0
            for e, text in zip(extents, sums, strict=True)
        ]
        number_of = dict(zip(keys, itertools.count()))
        offsets = [entry.offset for entry in entries]
        try:
            descs, numbers = [e.desc() for e in entries], [number_of[e.extent] for e in entries]
            rows = zip(descs, numbers, offsets, strict=True)
            is_valid = all([offset + desc.nbytes <= sizes[k] for desc, k, offset in rows])  # noqa: C419
        except (ValueError, KeyError):
            is_valid = False
        if not is_valid:  # `item` names the one at fault, or stands in for one of an unknown dtype
            items = {name: self.item(name, buffer) for name in tensors}
            return Contents(items, self.structure.node, dict(self.attrs), self.name)
        texts = [text or "" for text in sums]
        buffers = Buffers(starts, sizes, lambda k: buffer(keys[k]), file, texts, self.block)
        kinds, roles = [e.kind for e in entries], [e.role for e in entries]
        names, attrs = list(tensors), [e.attrs or NO_ATTRS for e in entries]
        table = Table(
            buffers, names, descs, numbers, offsets, kinds, roles, attrs, [None] * len(names)
        )
        table.unlocated()  # which makes those now, while `buffer` gives what this manifest has
        return Contents(table, self.structure.node, dict(self.attrs), self.name)

    def ranges(self) -> Array:
        """Return the byte range of each extent, spare capacity included."""
        starts = self._column("start")
        return np.column_stack([starts, starts + self._column("capacity")])

    def _column(self, name: str) -> Array:
        values = map(operator.attrgetter(name), self.extents.values())
        return np.fromiter(values, np.int64, len(self.extents))

    def checked_ranges(self, chain: list[Link], end: int) -> Array:
        """Return `ranges`, having checked that they lie in the file, apart from each other."""
        ranges = self.ranges()
        used = np.concatenate([ranges[ranges[:, 0] < ranges[:, 1]], link_ranges(chain)])
        edges = np.concatenate([[DATA_START], used[np.argsort(used[:, 0])].ravel(), [end]])
        if (np.diff(edges) < 0).any() or ranges.max(initial=0) > end:
            raise invalid(self.name, "its extents overlap or lie outside the file")
        if (self._column("length") > ranges[:, 1] - ranges[:, 0]).any():
            raise invalid(self.name, "an extent is longer than its capacity")
        if max(self.extents, default=-1) >= self.next_extent:
            raise invalid(self.name, "an extent's number is out of range")
        return ranges


def split_sums(text: str) -> list[str]:
    """Return the checksums that are joined in `text`."""
    if len(text) == SUM:
        return [text]
    return [text[at : at + SUM] for at in range(0, len(text), SUM)]


def link_ranges(links: list[Link]) -> Array:
    """Return the byte range of each record."""
    return as_ranges([(link.start, link.start + link.length) for link in links])


def start_manifest(record: ReadRecord, name: str) -> Manifest:
    """Return the manifest that a whole record holds."""
    if record.parent or not PAGE <= record.block <= _MAX_BLOCK:
        raise invalid(name, f"a checksum's block must have {PAGE:,} to {_MAX_BLOCK:,} bytes")
    manifest = Manifest(name, record.block, coded=record.coded, base=record.base)
    manifest.apply(record)
    return manifest


def read_linked(source: Readable, link: Link, end: int) -> ReadRecord:
    """Return the record that `link` names, in a file whose data stops at `end`."""
    if not DATA_START <= link.start <= end - link.length:
        raise invalid(source.name, "a record lies outside the file")
    record, found = read_record(source, link.start, link.length)
    if found != link:
        raise CorruptError(
            f"{source.name}: the manifest record at byte {link.start:,} is not the one that "
            "belongs there. Copy the file again"
        )
    return record


def read_manifest(source: Readable, head: Link, end: int) -> tuple[Manifest, list[Link]]:
    """Return the manifest whose newest record is `head`, and its records, oldest first."""
    chain: list[Link] = []
    changes: list[ReadRecord] = []
    link, size = head, 0
    while True:
        size += link.length
        if len(chain) == records.MAX_CHAIN or size > records.MAX_MANIFEST:
            raise invalid(
                source.name,
                f"it is past the limit of {records.MAX_CHAIN:,} records "
                f"or {records.MAX_MANIFEST:,} bytes",
            )
        if isinstance(source, GunzippedFile):
            check_metadata(source.name, size, source)
        record = read_linked(source, link, end)
        chain.append(link)
        if record.parent is None:
            break
        changes.append(record)
        link = Link(*record.parent)
        if link.generation >= record.generation:
            raise invalid(source.name, "a record is no newer than its parent")
    manifest = start_manifest(record, source.name)
    for change in reversed(changes):
        manifest.apply(change)
    return manifest, chain[::-1]


def _updated(table: MutableMapping[Any, Any], changes: dict[Any, Any]) -> MutableMapping[Any, Any]:
    # Opening is mostly this, so a whole record's table is neither copied nor walked in Python.
    if table:
        table.update(changes)
    else:
        table = changes
    if not all(changes.values()):
        for key in [key for key, value in changes.items() if value is None]:
            del table[key]
    return table
