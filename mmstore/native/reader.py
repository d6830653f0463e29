"""Reading a native file at one generation, with its bytes pinned against the writer."""

import copy
import shlex
import weakref
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

from mmstore.buffers.base import Buffer, Reference, Stored
from mmstore.buffers.mapped import FileBuffer
from mmstore.contents.table import Contents, Item
from mmstore.contents.tree import Node
from mmstore.copy.read import read_blocks
from mmstore.errors import MismatchError, UnsupportedError
from mmstore.files.local import LocalFile, open_same, read_bytes
from mmstore.layout.ranges import as_ranges, merged
from mmstore.native.journal import Recover, as_written, newest_sequence, resolve
from mmstore.native.manifest import Manifest, read_manifest, split_sums
from mmstore.native.records import Journal
from mmstore.native.superblock import (
    CODED,
    DATA_START,
    ROOT_SIZE,
    Link,
    Root,
    decode_slots,
    is_root,
    newest,
)
from mmstore.system.file import Identity, cut_short
from mmstore.system.locks import FORK_GUARD, ReadLocks, has_writer

_RECHECKS = 3  # of a failed checksum, in a file whose writer keeps committing


def read_slots(local: LocalFile) -> list[Root | None]:
    """Return the root in each slot, or `None` where it is damaged."""
    slots = decode_slots(read_bytes(local, 0, DATA_START), local.name)
    # A read that straddles a commit can catch both slots while they are being written.
    return slots if any(slots) else decode_slots(read_bytes(local, 0, DATA_START), local.name)


def read_root(local: LocalFile) -> Root:
    """Return the root that counts, having checked that the file is as long as it says."""
    root = newest(read_slots(local), local.name)
    if local.size() < root.end:
        raise cut_short(local.name, local.size(), root.end)
    return root


def has_later_file(local: LocalFile, end: int) -> bool:
    """Return whether another native file starts where the data of this one ends."""
    return local.size() >= end + ROOT_SIZE and is_root(read_bytes(local, end, ROOT_SIZE))


def not_writable(name: str) -> UnsupportedError:
    """Return the error for an attempt to change a coded file."""
    return UnsupportedError(
        f"{name} is compressed or a delta, so it opens only with mode 'r' or 'c'. "
        f"Expand it with `mmstore convert {shlex.quote(name)} whole.mms`"
    )


class ExtentBuffer(FileBuffer):
    """One extent as one generation has it. Its bytes stay pinned for as long as it lives."""

    __slots__ = ("_block", "_doubt", "_pins", "_snapshot", "_stored", "extent", "key", "sums")

    def __init__(self, reader: "Reader", key: int) -> None:
        manifest = reader.manifest
        self.key, self.extent = key, manifest.extents[key]
        super().__init__(reader.local, self.extent.start, self.extent.length)
        self.sums, self._block = manifest.sums(key), manifest.block
        self._pins, self._snapshot = reader.pins, reader.snapshot_in_view
        self._doubt = None if self.sums is not None else reader.doubt
        self._stored: Stored | None = None
        self._pins.add_view(self)

    def stored(self) -> Stored:
        if self._stored is None:
            sums, private = split_sums(self.sums or ""), self.local.mode == "c"
            state = self.sums is None, private
            self._stored = Stored(
                self.local, self.start, sums, self._block, *state, doubt=self._doubt
            )
        return self._stored

    def is_only_in_file(self) -> bool:
        return type(self.local) is LocalFile and self.local.mode == "r" and not self.local.is_mapped

    def is_stale(self) -> bool:
        if (local := self.local.live()) is None:
            return False
        for _ in range(_RECHECKS):
            now = Reader(local)
            if self._snapshot:
                label, generation = self._snapshot
                link = now.manifest.snapshots.get(label)
                return link is None or link.generation != generation
            extent = now.manifest.extents.get(self.key)
            if extent != self.extent or now.manifest.sums(self.key) != self.sums:
                return True
            # A writer may have changed the bytes, put them back and sealed them meanwhile.
            if not read_blocks([(self, 0, self.nbytes)], {}, verify=True):
                return True
            if read_root(local) == now.root:
                break
        return False

    def reference(self) -> Reference | None:
        local = self.local
        if super().reference() is None:
            return None
        return find_extent, (local.file.path, local.identity, local.base, self._snapshot, self.key)


class Resolved(NamedTuple):
    """The state that a manifest gives, as of the commit `sequence` of its journal.

    `copies` stand in for some of its extents.
    """

    manifest: Manifest
    doubt: str | None = None
    sequence: int = 0
    copies: Mapping[int, Buffer] = {}


# Resolves the journal of a trainer that is alive, or returns `None` to have the root read again.
Catch: TypeAlias = Callable[[LocalFile, Root, Manifest], Resolved | None]


class Reader:
    """A native file, or its snapshot `at`, as it was when opened or last refreshed.

    Of a mapped network that was not closed, it has the state that `resolve` finds.
    """

    doubt: str | None = None  # why that is not one that its program had
    journal: Journal | None = None  # as the file has it, whether or not its trainer is alive
    sequence = 0  # of the commit in that
    _copies: Mapping[int, Buffer] = {}

    def __init__(self, local: LocalFile, at: str | None = None, recover: Recover = None) -> None:
        self.local, self.at, self._recover = local, at, recover
        self.pins = ReadLocks(local.file if local.file.fd >= 0 else None, local.base)
        self._buffers: weakref.WeakValueDictionary[int, Buffer] = weakref.WeakValueDictionary()
        self.snapshot_in_view: tuple[str, int] | None = None
        self._read()

    @property
    def manifest(self) -> Manifest:
        """The tables as the calling thread sees them."""
        return self.committed

    @property
    def end(self) -> int:
        """Where the file's data stops."""
        return self.root.end

    def names(self) -> list[str]:
        """Return the names of the tensors."""
        with FORK_GUARD:
            return list(self.manifest.tensors)

    def count(self) -> int:
        """Return the number of tensors."""
        with FORK_GUARD:
            return len(self.manifest.tensors)

    def has(self, name: str) -> bool:
        """Return whether there is a tensor of this name."""
        with FORK_GUARD:
            return name in self.manifest.tensors

    def item(self, name: str) -> Item:
        """Return one tensor, or raise a `KeyError`."""
        with FORK_GUARD:
            return self.manifest.item(name, self.buffer)

    def contents(self) -> Contents:
        """Return every tensor, with the structure and the attributes."""
        with FORK_GUARD:
            # A writer's extents move, and private writes hide those of the file.
            if type(self) is not Reader or self.local.mode != "r":
                return self.manifest.contents(self.buffer)
            return self.manifest.contents(_Generation(self), self.local)

    def attrs(self) -> dict[str, Node]:
        """Return the file's attributes."""
        with FORK_GUARD:
            return dict(self.manifest.attrs)

    def snapshots(self) -> list[str]:
        """Return the labels of the snapshots, oldest first."""
        with FORK_GUARD:
            links = self.manifest.snapshots
            return sorted(links, key=lambda label: links[label].generation)

    def buffer(self, key: int) -> Buffer:
        """Return an extent. Tensors that share one get the same object."""
        if (buffer := self._copies.get(key) or self._buffers.get(key)) is None:
            buffer = self._buffers[key] = ExtentBuffer(self, key)
        return buffer

    def refresh(self) -> None:
        """Move on to the newest commit. Tensors that were taken before keep their bytes."""
        with FORK_GUARD:
            if self.at is not None or not self._may_be_behind():
                self.pins.narrow()
                return
            old = self.committed
            self._read()
            self._buffers = weakref.WeakValueDictionary()
            sums = self.committed.checksums
            changed = [
                (extent.start, extent.start + extent.length)
                for key, extent in self.committed.extents.items()
                if extent != old.extents.get(key) or sums.get(key) != old.checksums.get(key)
            ]
            self.local.forget_writes(merged(as_ranges(changed)))

    def hold(self, catch: Catch) -> bool:
        """Keep writers from changing what is sealed, and return whether that can be done.

        It moves on to the newest commit, so no tensor may have been taken yet.
        """
        is_held = self.pins.follow()
        if self.committed.journal or read_root(self.local) != self.root:
            self._read(catch)
        return is_held

    def close(self) -> None:
        """Unpin all that nobody views."""
        self.local.close()
        self.pins.narrow(as_ranges([]))
        if self.local.is_mapped:  # or it would only slow a load, whose views are about to go
            self.drop_descriptors()

    def drop_descriptors(self) -> None:
        """Keep what is viewed readable and pinned with no descriptor. No more will be read."""
        drop_descriptors(self.local, self.pins)

    def _may_be_behind(self) -> bool:
        # A journal moves on without the root.
        return bool(self.journal) or self.local.mode == "c" or read_root(self.local) != self.root

    def _resolved(self, root: Root, manifest: Manifest, catch: Catch | None) -> Resolved | None:
        local = self.local
        if not manifest.journal or self.at is not None or local.mode == "r+":
            return Resolved(manifest)
        sequence = newest_sequence(local, manifest.journal)  # first, so that none is passed over
        if not has_writer(local.file, of_journal=True):
            return Resolved(*resolve(local, manifest, self._recover), sequence)
        if catch:
            return catch(local, root, manifest)
        return Resolved(as_written(local, manifest), None, sequence)

    def _read(self, catch: Catch | None = None) -> None:
        # Pin first: the writer may reuse the pages of any generation but the newest.
        self.pins.hold_all()
        ranges = None
        try:
            while True:
                root = read_root(self.local)
                if root.read_features & CODED:
                    raise not_writable(self.local.name)
                stored, chain = read_manifest(self.local, root.head, root.end)
                if (found := self._resolved(root, stored, catch)) is None:
                    continue
                manifest = found.manifest
                # A new writer commits before it changes what has just been checked.
                is_recovered = manifest is not stored and not manifest.journal
                if not is_recovered or read_root(self.local) == root:
                    break
            if self.at is not None:
                link, snapshots = manifest.snapshot(self.at), manifest.snapshots
                manifest, chain = read_manifest(self.local, link, root.end)
                manifest.snapshots = snapshots
                self.snapshot_in_view = (self.at, link.generation)
            ranges = manifest.checked_ranges(chain, root.end)
            _, self.doubt, self.sequence, self._copies = found
            self.journal = stored.journal
            self.root: Root = root
            self.committed: Manifest = manifest
            self.chain: list[Link] = chain
        finally:
            self.pins.narrow(ranges)


class _Generation:
    """Gives the extents that a reader has now, whenever it is called, and keeps them pinned."""

    def __init__(self, reader: Reader) -> None:
        self._reader, self.start, self.nbytes = copy.copy(reader), 0, reader.end
        reader.pins.add_view(self)

    def __call__(self, key: int) -> Buffer:
        with FORK_GUARD:
            return self._reader.buffer(key)


def drop_descriptors(local: LocalFile, pins: ReadLocks) -> None:
    """Let mappings stand in for the descriptors of a file, if any view would keep those open."""
    if local.file.fd >= 0 and len(viewed := pins.viewed()):
        local.drop_descriptor(int(viewed.max()))
        pins.drop_descriptor()


_readers: "weakref.WeakValueDictionary[Any, Reader]" = weakref.WeakValueDictionary()


class _Found(ExtentBuffer):
    """An extent of an unpickled tensor. It keeps its reader, for the next tensor to share."""

    __slots__ = ("reader",)
    reader: Reader


def find_extent(
    path: str, identity: Identity, base: int, snapshot: tuple[str, int] | None, key: int
) -> Buffer:
    """Return the extent that a pickled tensor refers to, read-only, or raise if it is gone."""
    file = open_same(path, identity)
    with FORK_GUARD:
        if (reader := _readers.get((identity, base, snapshot))) is None:
            reader = Reader(LocalFile(file, "r", base), snapshot and snapshot[0])
            _readers[identity, base, snapshot] = reader
        reader.refresh()
        if reader.snapshot_in_view != snapshot or key not in reader.manifest.extents:
            raise MismatchError(
                f"{path}: this tensor has been replaced or deleted since it was pickled. Take it "
                "from the store again, or send `copy.deepcopy(tensor)`, which carries its values"
            )
        buffer = _Found(reader, key)
        buffer.reader = reader
        return buffer


def check_writable(reader: Reader) -> None:
    """Raise `UnsupportedError` if the file can be read, but a commit would harm it."""
    local, root = reader.local, reader.root
    if root.write_features:
        raise UnsupportedError(
            f"{local.name}: writing to the file takes features {root.write_features:#x}, which "
            "this release lacks. Open it with mode 'r', or upgrade mmstore"
        )
    if has_later_file(local, root.end):
        raise UnsupportedError(
            f"{local.name}: another network follows the first in this file, and a commit would "
            "overwrite it. Load them in turn from the open file, and save each to its own"
        )
