"""The one writer of a native file: opening and closing it, and what a fork does to it."""

import functools
import os
import sys
import threading
import weakref
from collections.abc import Callable
from contextlib import nullcontext, suppress
from typing import Concatenate, ParamSpec

from mmstore.buffers.base import Buffer
from mmstore.errors import MismatchError
from mmstore.layout.ranges import as_ranges
from mmstore.native.borrowers import Borrowers
from mmstore.native.commit import Committer
from mmstore.native.in_place import Family, LiveBuffer, check_not_lent
from mmstore.native.reader import drop_descriptors
from mmstore.native.superblock import PRUNED
from mmstore.native.transaction import (
    Transaction,
)
from mmstore.system import backend
from mmstore.system.file import File
from mmstore.system.locks import FORK_GUARD, WriterLock
from mmstore.system.process import at_fork

_writers: "weakref.WeakSet[Writer]" = weakref.WeakSet()
# The descriptors of each open writer, by its id. If it is dropped in a cycle, the collector could
# otherwise close them before it has sealed the file.
_descriptors: dict[int, tuple[object, ...]] = {}
P = ParamSpec("P")


class Writer(Committer):
    """A native file open for writing. It becomes a reader when closed, and in a forked child."""

    def __init__(self, file: File, lock: WriterLock) -> None:
        super().__init__()
        self._borrowers = Borrowers()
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
                self.cut_mappings()
                old_local.close()
                self._attach(file, lock)
            except BaseException:
                self.local, self.pins, self.committed = old_local, old_pins, self._tables.manifest
                self._file_lock = None
                _descriptors.pop(id(self), None)
                self._settle()
                old_local.close()
                lock.release()
                raise
            finally:
                old_lock.release()
            self._borrowers.expire_leases()
            for buffer in self._live_buffers():
                buffer.follow()  # or it would have no pin here, and keep the old file on the disk
            drop_descriptors(old_local, old_pins)

    def let_go(self) -> bool:
        """Close the file until `move_to`, if Windows wants that and nothing else has it."""
        with FORK_GUARD:
            assert self._file_lock
            if not backend.protects_open_files or not self._unmap():
                return False
            file = weakref.ref(self.local.file)
            self._use(File(-1, self.local.name, self.local.file.path))
            if in_use := file():  # by another thread
                self._use(in_use)
                return False
            self._file_lock.release()
            self.pins.close()
            return True

    def hold_name(self, *, held: bool) -> None:
        """Say whether Windows is to keep the file from being replaced, moved or removed."""
        if self._file_lock:
            self._file_lock.hold_name(self.local.file if held else None)

    def _use(self, file: File) -> None:
        self.local.file = self.protocol.file = self.freelist.file = self.private_local.file = file
        if self._file_lock:
            _descriptors[id(self)] = file, self._file_lock, self.pins

    def _unmap(self) -> bool:
        """End the mappings that no array needs, and return whether nothing else has the file."""
        with FORK_GUARD:
            self._borrowers.expire_leases()
            idle = {id(buffer.unmap()) for buffer in self._live_buffers()}
            self.local.unmap()
            self.private_local.unmap()
            is_mapped = self.local.is_mapped or self.private_local.is_mapped
            return not is_mapped and idle.issuperset(map(id, self.pins.views()))

    def cut_mappings(self) -> None:
        """Let no write through an array reach the file from now on."""
        self.local.cut_mappings(is_lent=self._borrowers.has_loans())

    def _attach(self, file: File, lock: WriterLock) -> None:
        super()._attach(file, lock)
        _writers.add(self)
        self._use(file)
        self.hold_name(held=True)

    def buffer(self, key: int) -> Buffer:
        if not self._file_lock:
            return super().buffer(key)
        if (family := self._families.get(key)) is None:
            family = self._families[key] = weakref.WeakValueDictionary()
        length = self.manifest.extents[key].length
        if (buffer := family.get(length)) is None:
            buffer = family[length] = LiveBuffer(self, key, family, self._borrowers)
        buffer.follow()  # someone outside the caller's transaction may have made it
        return buffer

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
                for loan in self._borrowers.loans():
                    loan.revoke(f"the store {self.local.name} is closed; open it again")
                self.local.sync_mappings()
                # First, or a write could land in a block after it has been hashed.
                self.cut_mappings()
                if not self.protocol.in_doubt:
                    if sealed:
                        self.seal_all()
                    if backend.protects_open_files:
                        self._unmap()  # or the file could not shrink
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
            self._use(self.local.file)

    def _detach(self) -> None:
        """Stop writing to the file, leaving pins on what is still viewed."""
        with FORK_GUARD:
            lock, self._file_lock = self._file_lock, None
            try:
                self._settle()
                self.cut_mappings()
                self.pins.hold_all()
                super().close()
            finally:
                _descriptors.pop(id(self), None)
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
        _descriptors.pop(id(self), None)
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

    def _begin(self, *, explicit: bool) -> Transaction:
        if explicit:
            self.check_can_begin()
            tables = self.tables
            check_not_lent(tables, tables.unsealed, "begin a transaction", "not be part of it")
        return super()._begin(explicit=explicit)

    def _leave(self, txn: Transaction, kept: bool) -> None:
        self._borrowers.expire_leases()
        keys = {*txn.extents.assigned(), *txn.extents.removed()}
        super()._leave(txn, kept)
        if self._file_lock:
            tables = self._transactions[-1] if self._transactions else self._tables
            for loan in self._borrowers.stranded(tables, keys):
                loan.revoke(
                    f"it has been replaced, deleted or rolled back in {self.local.name}; "
                    "take it from the store again"
                )

    def _live_buffers(self) -> list[LiveBuffer]:
        return [buffer for family in self._families.values() for buffer in family.values()]

    def _catch_up(self, keys: set[int]) -> None:
        for key in keys:
            for buffer in list(self._families.get(key, {}).values()):
                buffer.catch_up()

    def _settle(self) -> None:
        self._borrowers.expire_leases()
        for buffer in self._live_buffers():
            buffer.settle()

    def _become_inherited(self) -> None:
        self.lock, self._transactions, self._file_lock = threading.RLock(), [], None
        _descriptors.pop(id(self), None)
        self._settle()
        cause = (
            f"{self.local.name} was opened before this process was forked, so it is read-only "
            "here; give workers a tensor from the store's share()"
        )
        self.cut_mappings()
        self.local.make_read_only(cause)
        for loan in self._borrowers.loans():
            loan.revoke(cause)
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
