"""The one writer of a native file: its lock, its transactions and their commits."""

import collections
import functools
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import Concatenate, ParamSpec

import numpy as np
import xxhash

from mmstore.buffers.base import Buffer
from mmstore.errors import MismatchError, UnsupportedError, warn
from mmstore.files.local import LocalFile
from mmstore.layout.dtypes import Array
from mmstore.layout.ranges import as_ranges
from mmstore.native.commit import CommitProtocol
from mmstore.native.freelist import Freelist, SnapshotRanges, scan_snapshot
from mmstore.native.in_place import seal
from mmstore.native.live import Family, LiveBuffer
from mmstore.native.manifest import Manifest, link_ranges
from mmstore.native.reader import Reader, check_writable, drop_descriptors, read_slots
from mmstore.native.superblock import PRUNED, Link
from mmstore.native.transaction import (
    Tables,
    Transaction,
    UnsealedExtent,
    check_can_begin,
    check_not_interrupting,
    claim,
    is_outside,
    own_transactions,
)
from mmstore.system.file import File
from mmstore.system.locks import FORK_GUARD, WriterLock
from mmstore.system.process import at_fork, uninterrupted

_writers: "weakref.WeakSet[Writer]" = weakref.WeakSet()
P = ParamSpec("P")


class Writer(Reader):
    """A native file open for writing. It becomes a reader when closed, and in a forked child."""

    _file_lock: WriterLock | None = None

    def __init__(self, file: File, lock: WriterLock) -> None:
        self.lock = threading.RLock()  # held by the one thread that is changing the store
        self._transactions: list[Transaction] = []
        self._next_key = 0
        self._families: weakref.WeakValueDictionary[int, Family] = weakref.WeakValueDictionary()
        try:
            with FORK_GUARD:
                self._attach(file, lock)
        except BaseException:
            lock.release()
            raise

    def move_to(self, file: File, lock: WriterLock) -> None:
        """Go on in a copy that has replaced the file, and whose lock this now owns."""
        with FORK_GUARD:
            old_local, old_pins, old_lock = self.local, self.pins, self._file_lock
            assert old_lock
            try:
                # The old file may have another name, and so another writer.
                old_pins.hold_all()
                old_pins.narrow(as_ranges([]))
                old_local.close()
                self._attach(file, lock)
            except BaseException:
                self.local, self.pins, self.committed = old_local, old_pins, self._tables.manifest
                self._file_lock = None
                self._settle()
                old_local.close()
                lock.release()
                raise
            finally:
                old_lock.release()
            for buffer in self._live_buffers():
                buffer.follow()  # or it would have no pin here, and keep the old file on the disk
            drop_descriptors(old_local, old_pins)

    def _attach(self, file: File, lock: WriterLock) -> None:
        super().__init__(LocalFile(file, "r+"))
        check_writable(self)
        self.pins.release()  # the writer accounts for its own needs in `_in_use`
        manifest = self.committed
        manifest.tensors = dict(manifest.tensors)  # every entry is parsed, and so known to be valid
        users = collections.Counter([entry.extent for entry in manifest.tensors.values()])
        unsealed = {
            key: UnsealedExtent() for key in manifest.extents.keys() - manifest.checksums.keys()
        }
        self.protocol = CommitProtocol(file, read_slots(self.local), self.root, self.chain)
        self.freelist = Freelist(file, self.root.end)
        self._tables = Tables(manifest, dict(users), dict(unsealed))
        self.private_local = LocalFile(file)  # whose pages a stray write cannot get through
        self._snapshot_ranges: dict[Link, SnapshotRanges] = {}
        # Extents whose spare capacity may be viewed, though no commit kept what is there.
        self.spent: set[int] = set()
        # Where extents start that a rollback brought back while their old tensors were alive.
        self.revived: dict[int, int] = {}
        # The hash so far of each growing extent's last block, so an append need not reread it.
        self.last_hashers: dict[int, xxhash.xxh3_64] = {}
        self._file_lock = lock
        _writers.add(self)

    @property
    def tables(self) -> Tables:
        """The tables as the calling thread sees them: with its own transactions, and no other's."""
        return next(own_transactions(self._transactions), self._tables)

    @property
    def manifest(self) -> Manifest:
        return self.tables.manifest if self._file_lock else self.committed

    def buffer(self, key: int) -> Buffer:
        if not self._file_lock:
            return super().buffer(key)
        if (family := self._families.get(key)) is None:
            family = self._families[key] = weakref.WeakValueDictionary()
        length = self.manifest.extents[key].length
        if (buffer := family.get(length)) is None:
            buffer = family[length] = LiveBuffer(self, key, family)
        buffer.follow()  # someone outside the caller's transaction may have made it
        return buffer

    def explicit_transaction(self) -> Transaction | None:
        """Return the innermost transaction of the calling thread."""
        return next((txn for txn in own_transactions(self._transactions) if txn.explicit), None)

    def check_open(self) -> None:
        """Raise unless the store can be changed."""
        if self.protocol.in_doubt:  # as it also is during a commit that is going well
            check_not_interrupting(tuple(self._transactions), self.local.name)
        self._check_sound()

    def _check_sound(self) -> None:
        with FORK_GUARD:  # `compact` swaps the image under it
            if cause := self.local.why_read_only():
                raise UnsupportedError(f"cannot change the store: {cause}")
            self.protocol.check()

    def edit(self, change: Callable[[Transaction], object]) -> None:
        """Call `change` on a transaction, and commit that, or add it to the thread's transaction.

        Not a context manager: an interrupt at the edge of a `with` would leave the transaction open, and
        later changes would join it and be lost.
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
        """Return free space for the current transaction, and how many bytes of it may hold old data."""
        return self.freelist.allocate(nbytes, self._in_use, record=record)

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
        if self._tables.unsealed:
            self.edit(lambda txn: seal(self, txn, list(txn.unsealed)))

    def flush(self) -> None:
        """Make every write so far survive a power cut."""
        with self.lock:
            self.check_open()
            self.protocol.check_name()
            self.local.sync_mappings()
            self.protocol.sync()

    def refresh(self) -> None:
        if not self._file_lock:
            super().refresh()

    def close(self, *, sealed: bool = True) -> None:
        """Seal what was written in place, and let the next writer in."""
        if not self._file_lock:
            super().close()
            return
        with self.lock:
            if not self._file_lock:
                return
            try:
                self._transactions.clear()
                self.freelist.settle(self.protocol.root.end)
                self.local.sync_mappings()
                # First, or a write could land in a block after it has been hashed.
                self.local.cut_mappings()
                if not self.protocol.in_doubt:
                    if sealed:
                        self.seal_all()
                    self._trim()
                    if self.protocol.root.read_features & PRUNED:
                        # So that every release can read a closed file. It is whole without this.
                        with suppress(MismatchError, OSError):
                            self.edit(Transaction.restate_structure)
                    self.protocol.sync()
            finally:
                self._detach()

    def drop_descriptors(self) -> None:
        if not self._file_lock:
            super().drop_descriptors()
            self.protocol.file = self.freelist.file = self.private_local.file = self.local.file

    def _detach(self) -> None:
        """Stop writing to the file, leaving pins on what is still viewed."""
        with FORK_GUARD:
            lock, self._file_lock = self._file_lock, None
            try:
                self._settle()
                self.pins.hold_all()
                super().close()
            finally:
                if lock:
                    lock.release()

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        try:
            self._close_dropped()
        except (AttributeError, TypeError):
            # At exit the globals of any module may be `None` by now. The file is as after a kill.
            if not is_finalizing():
                raise

    def _close_dropped(self) -> None:
        if not self._file_lock:
            return
        if sys.is_finalizing():
            # A daemon thread may have been stopped with the guard. Left unsealed, all still loads.
            if not FORK_GUARD.acquire(blocking=False):
                return
            FORK_GUARD.release()
        # Nobody misses the writes to a file that was deleted with its temporary directory.
        path = self.local.file.path
        with nullcontext() if path and os.path.exists(path) else suppress(MismatchError):
            self.close()

    def _live_buffers(self) -> list[LiveBuffer]:
        return [buffer for family in self._families.values() for buffer in family.values()]

    def _settle(self) -> None:
        for buffer in self._live_buffers():
            buffer.settle()

    def is_outside(self) -> bool:
        """Return whether a transaction is open that belongs to another thread or asyncio task."""
        return is_outside(self._transactions)

    def check_can_begin(self) -> None:
        """Raise `BusyError` if `lock` was got only because its holder runs on this same thread."""
        self.check_open()
        if ended := next((txn for txn in self._transactions if txn.has_ended), None):
            self._leave(ended, kept=False)  # an interrupt cut that call short
        # A copy, since a signal handler may start and end a transaction during the call.
        check_can_begin(tuple(self._transactions), self.local.name)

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
                self.local.sync_mappings()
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
            for key in changed:
                for buffer in list(self._families.get(key, {}).values()):
                    buffer.catch_up()
        if not kept:
            self.spent.update(changed)
        if not self._transactions:
            self.freelist.settle(self.protocol.root.end)
            if not kept and not self.protocol.in_doubt:
                with suppress(OSError):  # the failure that led here is the one to report
                    self._trim()

    def _trim(self) -> None:
        self.freelist.trim(self._held)

    def _held(self) -> Array:
        assert self._file_lock
        return np.concatenate([as_ranges(self._file_lock.pinned()), self.pins.viewed()])

    def _in_use(self) -> Array:
        manifest = [self.committed.ranges(), link_ranges(self.protocol.chain.links)]
        return np.concatenate(
            [*manifest, *(f.ranges for f in self.snapshot_ranges()), self._held()]
        )

    def _become_inherited(self) -> None:
        self.lock, self._transactions, self._file_lock = threading.RLock(), [], None
        self._settle()
        self.local.make_read_only(
            f"{self.local.name} was opened before this process was forked, so it is read-only here"
        )
        self.pins.narrow(self.committed.ranges())


def _after_fork_in_child() -> None:
    for writer in list(_writers):
        if writer._file_lock:
            writer._become_inherited()


at_fork(after_in_child=_after_fork_in_child)


def operation(
    change: Callable[Concatenate[Writer, Transaction, P], None],
) -> Callable[Concatenate[Writer, P], None]:
    """Make `change` one atomic edit. Its callers leave out the transaction."""

    def call(writer: Writer, /, *arguments: P.args, **options: P.kwargs) -> None:
        writer.edit(lambda txn: change(writer, txn, *arguments, **options))

    functools.update_wrapper(call, change)
    return call
