"""Committing transactions, in an order of writes and syncs that no power cut can tear."""

import collections
import errno
import os
import threading
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress

import numpy as np
import xxhash

from mmstore.copy.read import digest, new_scratch
from mmstore.errors import MismatchError, UnsupportedError, warn
from mmstore.files.local import LocalFile
from mmstore.layout.dtypes import Array
from mmstore.layout.ranges import PAGE, as_ranges, round_up
from mmstore.native import records
from mmstore.native.freelist import Freelist, SnapshotRanges, scan_snapshot
from mmstore.native.manifest import Manifest, link_ranges
from mmstore.native.reader import Reader, check_writable, read_slots
from mmstore.native.records import Extent, NewRecord, encode_record
from mmstore.native.superblock import JOURNAL, PRUNED, SLOTS, Link, Root
from mmstore.native.transaction import (
    Tables,
    Transaction,
    UnsealedExtent,
    check_can_begin,
    check_not_interrupting,
    claim,
    is_outside,
    known_sums,
    own_transactions,
)
from mmstore.system.file import Directory, File
from mmstore.system.locks import FORK_GUARD, WriterLock
from mmstore.system.process import uninterrupted
from mmstore.system.threads import parallel_for, threads_for

_SPARE_RECORDS = 16  # changes allowed beyond those that the whole record's size pays for


class Chain:
    """The `links` of a whole record and of the changes that follow it."""

    def __init__(self) -> None:
        self.links: list[Link] = []
        self._bytes = self._change_pages = 0

    def add(self, link: Link, *, whole: bool) -> None:
        """Add a change, or start anew with a whole record."""
        if whole:
            self.links, self._bytes, self._change_pages = [link], link.length, 0
        else:
            self.links.append(link)
            self._bytes += link.length
            self._change_pages += round_up(link.length, PAGE)

    def encode_next(
        self, change: NewRecord | None, manifest: Manifest, generation: int, name: str
    ) -> tuple[bytes, bool]:
        """Return the record of `manifest`, as `change` if it may be, and whether it is whole."""
        if change and self._can_extend(len(data := encode_record(change, name))):
            return data, False
        return encode_record(manifest.whole(generation), name), True

    def _can_extend(self, nbytes: int) -> bool:
        """Return whether the next record may be a change of `nbytes`, and need not be whole.

        A whole record is due once the changes take as much room as the last whole one, which keeps
        both the cost of a commit and the cost of opening in proportion.
        """
        budget = self.links[0].length + _SPARE_RECORDS * PAGE
        return (
            self._change_pages + round_up(nbytes, PAGE) <= budget
            and self._bytes + nbytes <= records.MAX_MANIFEST
            and len(self.links) < records.MAX_CHAIN
        )


class CommitProtocol:
    """The roots and the record chain of a file that is open for writing."""

    def __init__(self, file: File, slots: list[Root | None], root: Root, chain: list[Link]) -> None:
        self.file = file
        self.root, self.chain = root, Chain()
        for link in chain:
            self.chain.add(link, whole=link is chain[0])
        self.in_doubt = False
        self._name_is_durable = self._aligned = False
        # One that never had a name, such as a memfd, has none to lose.
        self._path = file.path if file.path and file.is_at(file.path) else None
        for offset, slot in zip(SLOTS, slots, strict=True):
            if slot != root:
                self._align(offset)

    def check(self) -> None:
        """Raise `OSError` if an earlier failure has left unknown what the disk holds."""
        if self.in_doubt:
            cause = (
                "A commit or sync failed or was cut short, so the store must be closed and reopened"
            )
            raise OSError(errno.EIO, cause, self.file.name)

    def check_name(self) -> None:
        """Raise `MismatchError` if whoever opens the file's path would not find a commit.

        A file that has only been moved takes its commits along.
        """
        file, path = self.file, self._path
        with suppress(PermissionError):  # the process has given up the right to look
            if path is None or file.is_at(path):
                return
            is_replaced = os.path.exists(path)
            if is_replaced or not ((moved := file.path_now()) and file.is_at(moved)):
                fate = "replaced" if is_replaced else "removed from its path"
                raise MismatchError(
                    f"{file.name}: the file has been {fate} "
                    "since it was opened, so changes to this store do not reach that path. Open it "
                    "again; until this store is closed, mmstore.save(store, path) can copy it"
                )

    def _align(self, offset: int) -> None:
        """Make both slots hold the newest root on the disk, by writing the one that may not."""
        # A killed writer may have left the other slot unsynced, and both could then tear.
        self.sync()
        self.file.write(self.root.encode(), offset)
        # If that writer's sync failed, the other slot is right in memory only, and the disk has a
        # root whose pages are about to be reused.
        self.sync()
        self._aligned = True

    def publish(self, head: Link, end: int, *, whole: bool, features: int) -> None:
        """Make the record at `head`, which has been written with its data, the file's state.

        This leaves `in_doubt` set. The caller clears it once its own state agrees with the disk's.
        """
        root = Root(head, end, read_features=features)
        if not self._aligned:
            # The slots read alike, but an earlier writer's failed sync may have dropped the copy.
            self._align(SLOTS[1])
        # Or a power cut could leave a root that points at bytes which never arrived.
        self.sync()
        self.in_doubt = True
        self.file.write(root.encode(), SLOTS[0])
        # The commit is durable here. The other slot must not be touched before, or both could tear.
        self.file.sync()
        # The copy lets either slot rot. The next commit's first sync covers it.
        self.file.write(root.encode(), SLOTS[1])
        self.root = root
        self.chain.add(head, whole=whole)

    def sync(self) -> None:
        """Sync the file. After a failure the kernel has dropped the pages, so a retry would lie."""
        self.check()
        try:
            self.file.sync()
            if not self._name_is_durable and self.file.path:
                # Whoever made the file may not have synced its name, and commits would go with it.
                with suppress(PermissionError, FileNotFoundError):
                    Directory(os.path.dirname(self.file.path)).sync()
                self._name_is_durable = True
        except OSError:
            self.in_doubt = True
            raise


class Committer(Reader):
    """Runs the transactions of a file that is open for writing, and allocates its space.

    It is of no use before `_attach`. `Writer` adds opening, closing and the tensors' buffers.
    """

    has_recovered = False  # whether the file was opened with a journal that a crash had left
    _file_lock: WriterLock | None = None

    def __init__(self) -> None:
        self.lock = threading.RLock()  # held by the one thread that is changing the store
        self._transactions: list[Transaction] = []
        self._next_key = 0

    def _attach(self, file: File, lock: WriterLock) -> None:
        super().__init__(LocalFile(file, "r+"))  # which leaves a journal to `recover`
        check_writable(self)
        self.pins.release()  # the writer accounts for its own needs in `_in_use`
        manifest = self.committed
        manifest.tensors = dict(manifest.tensors)  # every entry is parsed, and so known to be valid
        users = collections.Counter([entry.extent for entry in manifest.tensors.values()])
        unsealed = {
            key: UnsealedExtent() for key in manifest.extents.keys() - manifest.checksums.keys()
        }
        if unsealed:  # or they could be sealed with bytes that a killed writer left only in memory
            self.local.sync_earlier_mappings()
        self.protocol = CommitProtocol(file, read_slots(self.local), self.root, self.chain)
        self.freelist = Freelist(file, self.root.end)
        self._tables = Tables(manifest, dict(users), dict(unsealed))
        self.private_local = LocalFile(file)  # whose pages a stray write cannot get through
        self._snapshot_ranges: dict[Link, SnapshotRanges] = {}
        # Extents whose spare capacity may be viewed, though no commit kept what is there.
        self.spent: set[int] = set()
        # Where extents start that a rollback brought back while their old tensors were alive.
        self.revived: dict[int, int] = {}
        # Where base copies of the journal start that a snapshot has had too. It may have been
        # dropped since, with a reader still in it, so these are never written again.
        self.shared_bases: set[int] = set()
        # The hash so far of each growing extent's last block, so an append need not reread it.
        self.last_hashers: dict[int, xxhash.xxh3_64] = {}
        self._file_lock = lock

    @property
    def tables(self) -> Tables:
        """The tables as the calling thread sees them: with its own transactions, and no other's."""
        return next(own_transactions(self._transactions), self._tables)

    @property
    def manifest(self) -> Manifest:
        return self.tables.manifest if self._file_lock else self.committed

    def explicit_transaction(self) -> Transaction | None:
        """Return the innermost `transaction` block of the calling thread."""
        return next((txn for txn in own_transactions(self._transactions) if txn.explicit), None)

    def is_outside(self) -> bool:
        """Return whether a transaction is open that belongs to another thread or asyncio task."""
        return is_outside(self._transactions)

    def check_open(self) -> None:
        """Raise unless the store can be changed."""
        if self.protocol.in_doubt:  # as it also is during a commit that is going well
            check_not_interrupting(tuple(self._transactions), self.local.name)
        self._check_sound()

    def check_can_begin(self) -> None:
        """Raise `BusyError` if `lock` was got only because its holder runs on this same thread."""
        self.check_open()
        if ended := next((txn for txn in self._transactions if txn.has_ended), None):
            self._leave(ended, kept=False)  # an interrupt cut that call short
        # A copy, since a signal handler may start and end a transaction during the call.
        check_can_begin(tuple(self._transactions), self.local.name)

    def edit(self, change: Callable[[Transaction], object]) -> None:
        """Call `change` on a new transaction, and commit that, or merge it into the thread's.

        Not a context manager: an interrupt at the edge of a `with` would leave the transaction
        open, and later changes would join it and be lost.
        """
        with self.lock:
            txn, kept = self._begin(explicit=False), False
            try:
                self._transactions.append(txn)
                change(txn)
                kept = self._keep(txn)
            finally:
                txn.has_ended = True  # before any call, where an interrupt can come
                self._leave(txn, kept)

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """Like `edit`, for a user's block."""
        with self.lock:
            txn, kept = self._begin(explicit=True), False
            try:
                self._transactions.append(txn)
                yield
                txn.is_open = False
                kept = self._keep(txn)
            except GeneratorExit:
                if txn.is_changed():
                    warn(f"{self.local.name}: a transaction never ended, so its changes are gone")
                raise
            finally:
                txn.has_ended = True
                self._leave(txn, kept)

    def new_key(self, txn: Transaction) -> int:
        """Return a number that no extent of this file has had, even an uncommitted one."""
        key = max(self._next_key, txn.manifest.next_extent)
        self._next_key = txn.manifest.next_extent = key + 1
        return key

    def allocate(self, nbytes: int, *, record: bool = False) -> tuple[int, int]:
        """Return where `nbytes` can be written, and how many of them may hold old data."""
        return self.freelist.allocate(nbytes, self._in_use, record=record)

    def widened(self, extent: Extent, least: int, most: int) -> Extent:
        """Return `extent` with `least` to `most` bytes of capacity, if what follows it is free."""
        start = extent.start
        stop = self.freelist.extend(
            start + extent.capacity, start + least, start + most, self._in_use
        )
        return Extent(start, extent.length, stop - start)

    def write_record(self, txn: Transaction) -> tuple[Link, bool, int]:
        """Write the record for `txn`. Return where, whether it is whole, and its features."""
        head, features = self.protocol.root.head, self.protocol.root.read_features
        change = txn.change(head)
        data, whole = self.protocol.chain.encode_next(
            change, txn.manifest, head.generation + 1, self.local.name
        )
        if whole or change is None or len(change.structure):
            features &= ~PRUNED
        elif change.pruned:
            features |= PRUNED
        features = features | JOURNAL if txn.manifest.journal else features & ~JOURNAL
        start, _ = self.allocate(len(data), record=True)
        self.local.file.write(data, start)
        return Link(start, len(data), head.generation + 1), whole, features

    def snapshot_ranges(self) -> list[SnapshotRanges]:
        """Return what each committed snapshot needs."""
        known, end = self._snapshot_ranges, self.protocol.root.end
        links = self.committed.snapshots.values()
        self._snapshot_ranges = {
            link: known.get(link) or scan_snapshot(self.local, link, end) for link in links
        }
        return list(self._snapshot_ranges.values())

    def seal_all(self) -> None:
        """Give checksums to every unsealed extent. No writable array may be able to reach one."""
        # With a journal they may hold part of a step, and the next opening resumes from it.
        if self._tables.unsealed and not self.committed.journal:
            self.edit(lambda txn: seal(self, txn, list(txn.unsealed)))

    def claim_journal(self) -> None:
        """Tell readers that the journal is not one that a kill has left."""
        assert self._file_lock
        self._file_lock.claim_journal()

    def followers(self) -> AbstractContextManager[bool]:
        """Give whether a server counts on sealed bytes to stay. Commit inside the block."""
        assert self._file_lock
        return self._file_lock.followers()

    def pack_low(self) -> None:
        """Until the transaction ends, allocate as near the start of the file as possible."""
        self.freelist.pack_low(self._in_use())

    def flush(self) -> None:
        """Make every write so far survive a power cut."""
        with self.lock:
            self.check_open()
            self.protocol.check_name()
            self.sync_mappings()
            self.protocol.sync()

    def sync_mappings(self) -> None:
        """Call msync(2) where it is needed. As with a sync, a retry after a failure could lie."""
        try:
            self.local.sync_mappings()
        except OSError:
            self.protocol.in_doubt = True
            raise

    def _check_sound(self) -> None:
        with FORK_GUARD:  # `compact` swaps the file under it
            if cause := self.local.why_read_only():
                raise UnsupportedError(f"cannot change the store: {cause}")
            self.protocol.check()

    def _begin(self, *, explicit: bool) -> Transaction:
        self.check_can_begin()
        txn = Transaction(self.tables, explicit=explicit)
        if not self._transactions:
            claim(txn)
        return txn

    def _keep(self, txn: Transaction) -> bool:
        self._check_sound()
        if not self._transactions or self._transactions[-1] is not txn:
            raise UnsupportedError(
                f"{self.local.name}: two transactions of one thread overlapped, so both "
                "are abandoned. End the inner one before the outer"
            )
        if txn.base is not self._tables:
            with uninterrupted():
                self._merge(txn)
            return True
        self.protocol.check_name()
        if txn.explicit:
            new = [k for k, extent in txn.extents.assigned().items() if extent.start in txn.born]
            seal(self, txn, [k for k in new if k in txn.unsealed and not txn.unsealed[k].loans])
        record = self.write_record(txn) if txn.is_changed() else None
        with uninterrupted():  # or Ctrl-C would leave the handle in doubt
            if record:
                self.sync_mappings()
                head, whole, features = record
                self.protocol.publish(head, self.freelist.highest(), whole=whole, features=features)
            self._merge(txn)
        return True

    def _merge(self, txn: Transaction) -> None:
        with FORK_GUARD:
            self.protocol.in_doubt = True
            txn.merge()
            self.root, self.protocol.in_doubt = self.protocol.root, False

    def _leave(self, txn: Transaction, kept: bool) -> None:
        with FORK_GUARD:
            depth = next((i for i, other in enumerate(self._transactions) if other is txn), None)
            if depth is None:
                return  # the store was closed, or this is a forked child
            # Any transaction that is still open on top of this one has lost its base.
            self._transactions, ended = self._transactions[:depth], self._transactions[depth:]
            changed = {key for other in ended for key in other.extents.assigned()}
            if not kept:  # these may have grown or moved before they were removed
                changed.update(key for other in ended for key in other.extents.removed())
            self._catch_up(changed)
        if not kept:
            self.spent.update(changed)
        if not self._transactions:
            self.freelist.settle(self.protocol.root.end)
            if not kept and not self.protocol.in_doubt:
                with suppress(OSError):  # the failure that led here is the one to report
                    self._trim()

    @abstractmethod
    def _catch_up(self, keys: set[int]) -> None:
        """Update the buffers of the extents that a transaction changed, now that it has ended."""

    def _trim(self) -> None:
        self.freelist.trim(lambda: self._with_held(as_ranges([(0, self.freelist.end)])))

    def _with_held(self, own: Array) -> Array:
        """Return `own` and the ranges that views and readers hold."""
        assert self._file_lock
        known = np.concatenate([own, self.pins.viewed()])
        return np.concatenate([known, as_ranges(self._file_lock.pinned(known))])

    def _in_use(self) -> Array:
        manifest = [self.committed.ranges(), link_ranges(self.protocol.chain.links)]
        if journal := self.committed.journal:
            manifest.append(as_ranges(journal.ranges()))
        snapshots = [found.ranges for found in self.snapshot_ranges()]
        return self._with_held(np.concatenate([*manifest, *snapshots]))


def seal(writer: Committer, txn: Transaction, keys: Sequence[int]) -> None:
    """Give unsealed extents their checksums, hashing only the blocks that have none."""
    block, sums = txn.manifest.block, {key: list(known_sums(txn, key)) for key in keys}
    missing = [
        (key, txn.extents[key], index)
        for key in keys
        for index, known in enumerate(sums[key])
        if known is None
    ]

    def start_worker() -> Callable[[tuple[int, Extent, int]], None]:
        scratch = new_scratch()

        def work(item: tuple[int, Extent, int]) -> None:
            key, extent, index = item
            start, nbytes = extent.start + index * block, min(block, extent.length - index * block)
            sums[key][index] = digest(writer.local, start, nbytes, scratch).hexdigest()

        return work

    nbytes = sum(min(extent.length, block) for _, extent, _ in missing)
    parallel_for(start_worker, missing, threads_for(nbytes))
    for key in keys:
        txn.checksums[key] = "".join(filter(None, sums[key]))
        del txn.unsealed[key]
