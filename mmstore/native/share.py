"""One tensor of a store that other processes write to, until its writer seals it.

Each process has a shared mapping of its own. A worker visits the writer's `Gate` before its first
write, and a thread there waits for the gate to shut. It then makes the worker's arrays read-only
and cuts its mapping off the file. Only when every worker has left is the tensor hashed.
"""

import os
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from mmstore.buffers.base import Buffer, Lease, Reference, View
from mmstore.buffers.lazy import check_not_refused
from mmstore.buffers.loans import RevocableLoan
from mmstore.buffers.mapped import FileBuffer, MappedBuffer
from mmstore.errors import BusyError
from mmstore.files.local import open_same
from mmstore.layout.dtypes import Array
from mmstore.layout.ranges import Range
from mmstore.native.commit import seal
from mmstore.native.in_place import LiveBuffer, relocate
from mmstore.native.snapshots import check_no_transaction
from mmstore.native.writer import Writer
from mmstore.system import backend
from mmstore.system.file import File
from mmstore.system.gate import Gate, Visit
from mmstore.system.locks import FORK_GUARD
from mmstore.system.mmap import Loan
from mmstore.system.process import at_fork

PATIENCE = 60.0  # seconds that the end waits for a worker to finish the write that it is in

_by_gate: "weakref.WeakValueDictionary[str, SharedBuffer]" = weakref.WeakValueDictionary()


class SharedBuffer(Buffer):
    """The bytes of `base`, writable in any process while the gate at `gate` is open."""

    __slots__ = (
        *("_base", "_file", "_gate", "_loans", "_lock", "_mapped", "_reference"),
        *("has_ended", "is_admitted", "name"),
    )

    def __init__(self, base: Buffer, file: File, gate: str, name: str) -> None:
        pinned = base.follow()
        assert isinstance(pinned, FileBuffer)
        self._base, self._reference = base, base.reference()
        self._file, self._gate, self.name = file, gate, name
        mapped = MappedBuffer(file, pinned.local.base + pinned.start, pinned.nbytes, "r+")
        self._mapped = mapped
        loan = Loan(mapped.address, mapped.nbytes, (mapped, pinned), writable=True)
        super().__init__(np.asarray(loan))
        self._loans: weakref.WeakSet[RevocableLoan] = weakref.WeakSet()
        self._lock = threading.RLock()  # held during a write, so that the end cannot cut one short
        self.is_admitted = self.has_ended = False
        with FORK_GUARD:
            _by_gate[gate] = self

    @property
    def data(self) -> Array:
        return self._base.data if self.has_ended else self._data

    def why_read_only(self) -> str | None:
        if not (self.is_admitted or self.has_ended):
            self.visit()
        if not self.has_ended:
            return None
        return f"the sharing of {self.name} has ended; finish the workers inside share()'s block"

    def why_copies_are_read_only(self) -> str | None:
        if self.has_ended:
            return None
        return (
            f"it is a pickled copy of the shared {self.name}, and only multiprocessing and joblib "
            "send the tensor itself; use one of them, or write to its copy()"
        )

    @contextmanager
    def writing(self, ranges: Sequence[Range], *, whole: bool = False) -> Iterator[None]:
        with self._lock:
            self.check_writable()
            yield

    def lease(self) -> Lease | None:
        return None if self.has_ended else _SharedLease(self)

    def lend(self, start: int, stop: int) -> Array:
        with self._lock:
            if self.why_read_only():
                return self._base.lend_implicitly(start, stop)
            loan = _SharedLoan(self._data, start, stop, self, writable=True)
            with FORK_GUARD:
                self._loans.add(loan)
            return loan.bytes()

    def follow(self) -> Buffer:
        return self._base.follow()

    def flush(self, start: int, stop: int) -> None:
        with self._lock:
            if not self.has_ended:
                self._mapped.flush(start, stop)

    def place(self) -> tuple[object, int] | None:
        return self._base.place()

    def reference(self) -> Reference | None:
        return self._reference and (find_shared, (self._reference, self._gate, self.name))

    def visit(self) -> None:
        """Get this process the right to write, unless the sharing has ended."""
        with self._lock:
            if self.is_admitted or self.has_ended:
                return
            try:
                visit = Visit(self._gate)
            except FileNotFoundError:
                self.end()
                return
            threading.Thread(target=self._stay, args=[visit], name="mmstore", daemon=True).start()
            self.is_admitted = True

    def end(self) -> None:
        """Refuse writes in this process, and let none through an array reach the file."""
        with self._lock:
            if self.has_ended:
                return
            with FORK_GUARD:
                self.has_ended, loans = True, list(self._loans)
                for loan in loans:
                    loan.revoke(self.why_read_only() or "")
            try:
                if self.is_admitted and not backend.fsync_covers_mappings:
                    self._mapped.flush(0, self._mapped.nbytes)
            finally:
                with FORK_GUARD:
                    self._mapped.cut(self._file, is_lent=bool(loans))
                    self._file.close()

    def _stay(self, visit: Visit) -> None:
        try:
            visit.wait()
        finally:
            self.end()
            visit.leave()

    def _become_inherited(self) -> None:
        self._lock, self.is_admitted = threading.RLock(), False
        if self._loans:  # whose writes would come unannounced
            try:
                self.visit()
            finally:
                if not self.is_admitted:
                    self.end()


class _SharedLoan(RevocableLoan):
    __slots__ = ()
    is_for_workers = True


class _SharedLease(Lease):
    __slots__ = ()
    _buffer: SharedBuffer

    def hold(self) -> Array | None:
        return None if self._buffer.has_ended else self.data

    def write(self, view: View, array: Array, key: Any, value: Any) -> bool:
        with self._buffer._lock:
            return super().write(view, array, key, value)


class _Sharing(RevocableLoan):
    """The writer's loan to all the workers. To revoke it is to stop them."""

    __slots__ = ("stop_workers",)
    stop_workers: Callable[[], None]

    def revoke(self, cause: str) -> None:
        if self.writable:
            super().revoke(cause)
            self.stop_workers()


@contextmanager
def share(writer: Writer, name: str) -> Iterator[View]:
    """Give a view of a tensor that worker processes can write to, and seal it at the end."""
    process, label = os.getpid(), f"{name!r} in {writer.local.name}"
    with writer.lock:
        writer.check_can_begin()
        check_no_transaction(writer, f"share {name!r}")
        view = writer.item(name).view
        check_not_refused(base := view.buffer)
        assert isinstance(base, LiveBuffer)
        with base.writing([(view.offset, view.stop)]):
            gate = Gate()
            try:
                buffer = SharedBuffer(base, writer.local.file.reopen(os.O_RDWR), gate.path, label)
            except BaseException:
                gate.shut(0)
                raise
            buffer.is_admitted = True

            def stop_workers() -> None:
                if os.getpid() == process:  # a forked worker revokes all that it inherits
                    _stop(writer, base.key, buffer, gate)

            loan = _Sharing(base.data, view.offset, view.stop, writer, writable=True)
            loan.stop_workers = stop_workers
            if view.desc.nbytes:
                base.register(loan)
    try:
        yield view._replace(buffer=buffer)
    finally:
        if os.getpid() == process:
            with writer.lock:
                try:
                    loan.revoke("")
                finally:
                    if state := writer.tables.unsealed.get(base.key):
                        state.loans.discard(loan)
                if state and not (state.loans or base.why_read_only()):
                    writer.edit(lambda txn: seal(writer, txn, [base.key]))


def _stop(writer: Writer, key: int, buffer: SharedBuffer, gate: Gate) -> None:
    """Return once no worker can change the extent."""
    have_left = False
    try:
        try:
            buffer.end()
        finally:
            have_left = gate.shut(PATIENCE)
    finally:
        # Out of their reach, or a late write would void the checksums that come next.
        if not have_left and key in writer.manifest.extents:
            writer.edit(lambda txn: relocate(writer, txn, key, txn.extents[key].capacity))
    if not have_left:
        raise BusyError(
            f"a worker is stopped or still writing {PATIENCE:g} s after the sharing of "
            f"{buffer.name} ended, and the rest of its write is lost. Wait for the workers "
            "inside share()'s block"
        )


def find_shared(reference: Reference, gate: str, name: str) -> Buffer:
    """Return the buffer that another process has sent. A process has one for each sharing."""
    if (buffer := _by_gate.get(gate)) is None:
        find, arguments = reference
        base = find(*arguments)
        assert isinstance(base, FileBuffer)
        file = open_same(base.local.file.path or "", base.local.identity).reopen(os.O_RDWR)
        buffer = SharedBuffer(base, file, gate, name)
    return buffer


def _after_fork_in_child() -> None:
    for buffer in list(_by_gate.values()):
        buffer._become_inherited()


at_fork(after_in_child=_after_fork_in_child)
