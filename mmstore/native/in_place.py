"""Writing to a store's tensors in place: unseal first, and hash again only the dirty blocks."""

import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import TypeAlias

import numpy as np

from mmstore.buffers.base import Buffer, Lease, Reference, Stored
from mmstore.buffers.loans import GuardedLoan, RevocableLoan
from mmstore.copy.read import read_blocks
from mmstore.copy.write import Run, write_runs
from mmstore.errors import BusyError, CorruptError, Error, listing
from mmstore.layout.dtypes import Array
from mmstore.layout.ranges import Range, as_ranges, merged
from mmstore.native.borrowers import Borrowers, LiveLease, is_open_to_caller
from mmstore.native.commit import Committer
from mmstore.native.reader import ExtentBuffer
from mmstore.native.records import Extent
from mmstore.native.transaction import Tables, Transaction, UnsealedExtent, known_sums
from mmstore.system.locks import FORK_GUARD
from mmstore.system.mmap import HUGE_PAGE, borrow
from mmstore.system.process import physical_memory

_STRETCH = 256 << 20  # bytes read ahead of their check, which must not outgrow the page cache
# The buffers of one extent, by the length that it had when each was made.
Family: TypeAlias = "weakref.WeakValueDictionary[int, LiveBuffer]"


class LiveBuffer(Buffer):
    """An extent of a writable store, wherever it is now. Once removed, it keeps its last bytes.

    It serves tensors of up to `length` bytes, so it counts as removed where the extent is shorter:
    in other threads while an `append` is uncommitted, and for good if that is abandoned.
    """

    __slots__ = (
        *("_borrowers", "_last", "_lease", "_outside", "_settled"),
        *("family", "key", "length", "writer", "written"),
    )

    def __init__(self, writer: Committer, key: int, family: Family, borrowers: Borrowers) -> None:
        self.writer, self.key, self.family, self._borrowers = writer, key, family, borrowers
        self._lease: LiveLease | None = None
        self._last = ExtentBuffer(writer, key)
        self._outside: ExtentBuffer | None = None
        self.length = self._last.nbytes
        self.written = False  # if so, the checksums that `_last` was made with are void
        self._settled = False

    def _extent(self) -> Extent | None:
        """Return the extent as the calling thread's manifest has it, unless it is removed."""
        extent = None if self._settled else self.writer.manifest.extents.get(self.key)
        return extent if extent is not None and extent.length >= self.length else None

    def follow(self) -> ExtentBuffer:
        """Return the extent's bytes as the calling thread's manifest has them."""
        with FORK_GUARD:
            # Those outside a transaction must not move `_last` back from under it.
            outside, extent = self.writer.is_outside(), self._extent()
            last = (self._outside if outside else None) or self._last
            if extent is not None and (
                extent != last.extent or self.writer.local is not last.local
            ):
                last = ExtentBuffer(self.writer, self.key)
            self._last, self._outside = (self._last, last) if outside else (last, None)
            return last

    def unmap(self) -> ExtentBuffer | None:
        """Let go of the mapping, and return what stands for the extent, unless it is removed."""
        if self._extent() is None:
            return None
        self._last, self._outside, self._lease = ExtentBuffer(self.writer, self.key), None, None
        return self._last

    def settle(self) -> None:
        """Keep the present bytes and checksums from now on, as a reader's buffer does."""
        if self._extent() is not None:
            if self.follow().sums != self.writer.manifest.checksums.get(self.key):
                self._last = ExtentBuffer(self.writer, self.key)
            self.written = False
        self._settled = True
        if self.family.get(self.length) is self:
            del self.family[self.length]

    def catch_up(self) -> None:
        """Follow the extent after a transaction, or settle if it did not survive."""
        if self._extent() is None:
            self.settle()
        else:
            self.follow()

    def continues(self, other: Buffer) -> bool:
        """Return whether `other` is this extent too, perhaps from before an `append`."""
        return (
            isinstance(other, LiveBuffer)
            and other.family is self.family
            and other._extent() is not None
        )

    @property
    def data(self) -> Array:
        held = self._lease.hold() if self._lease else None
        return self.follow().data if held is None else held

    @property
    def nbytes(self) -> int:
        return self.follow().nbytes

    def why_read_only(self) -> str | None:
        if (lease := self._lease) and lease.state and lease.hold() is not None:
            return None
        with FORK_GUARD:
            local = self.writer.local
            if local.why_read_only() or self._extent() is not None:
                return local.why_read_only()
        return f"it has been replaced or deleted in {local.name}; take it from the store again"

    @contextmanager
    def writing(self, ranges: Sequence[Range], *, whole: bool = False) -> Iterator[None]:
        self.check_writable()
        with self.writer.lock:  # so that no other thread seals or moves the extent meanwhile
            if not (isinstance(lease := self.lease(), LiveLease) and lease.is_dirty(ranges)):
                self.check_writable()
                mark_dirty(self.writer, [(self, ranges)], whole=whole)
            yield

    def lease(self) -> Lease | None:
        if (lease := self._lease) is not None and lease.hold() is not None:
            return lease
        with FORK_GUARD:
            writer, transactions = self.writer, self.writer._transactions[:]
            if self._settled:
                return Lease(self)
            if transactions and not is_open_to_caller(transactions):
                return None
            txn, extent = transactions[-1] if transactions else None, self._extent()
            stays = extent is not None and (txn is None or extent.start in txn.born)
            state = writer.tables.unsealed.get(self.key) if stays else None
            lease = self._lease = LiveLease(writer, self.follow(), txn, state)
            self._borrowers.leases.add(lease)
            return lease

    def lend(self, start: int, stop: int) -> Array:
        if self.why_read_only():
            return self._guarded(start, stop)
        if start == stop:
            return borrow(self.data[start:stop], writable=True)
        with self.writing([(start, stop)]):
            # The loan keeps the writer open, or writes would stop reaching the file unannounced.
            loan = RevocableLoan(self.data, start, stop, self.writer, writable=True)
            self.register(loan)
            return loan.bytes()

    def register(self, loan: RevocableLoan) -> None:
        """Keep the extent unsealed and in its place for a loan of dirty blocks. Hold the lock."""
        with FORK_GUARD:
            self.writer.tables.unsealed[self.key].loans.add(loan)
            self._borrowers.add(self.key, loan)

    def lend_implicitly(self, start: int, stop: int) -> Array:
        writer = self.writer
        with FORK_GUARD:
            state = None if self.why_read_only() else writer.tables.unsealed.get(self.key)
            loans = list(state.loans) if state else []
        if any(loan.writable and loan.start < stop and start < loan.stop for loan in loans):
            # NumPy sees an overlap with a writable array only if both are in one mapping. There a
            # write that defeats the flag reaches the file, so the blocks must count as dirty.
            # What cannot be written just now can still be read.
            with suppress(Error, OSError), self.writing([(start, stop)]):
                loan = RevocableLoan(self.data, start, stop, None, writable=False)
                self.register(loan)
                return loan.bytes()
        return self._guarded(start, stop)

    def _guarded(self, start: int, stop: int) -> Array:
        """Return read-only bytes, through which no stray write can reach the file."""
        with FORK_GUARD:
            last = self.follow()
            data = borrow(last.data[start:stop], writable=False)
            if last.local.why_read_only() or start == stop:  # then its mapping is private
                return data
            at, mapping = self.writer.private_local.locate_afresh(last.start + start, stop - start)
        return np.asarray(GuardedLoan(at, data, mapping))

    def flush(self, start: int, stop: int) -> None:
        if not self.writer.local.why_read_only():
            self.writer.flush()

    def stored(self) -> Stored | None:
        with FORK_GUARD:
            last, writer = self.follow(), self.writer
            if self._extent() is None:
                return None if self.written else last.stored()._replace(unsealed=False)
            sums = known_sums(writer.tables, self.key)
            return Stored(last.local, last.start, sums, writer.manifest.block, pin=last)

    def is_stale(self) -> bool:
        return bool(self.writer.local.why_read_only()) and self._last.is_stale()

    def place(self) -> tuple[object, int] | None:
        return self.follow().place()

    def reference(self) -> Reference | None:
        with FORK_GUARD:
            last = self.follow()
            # Another process cannot find what a transaction has not committed yet.
            pending = self._extent() not in (None, self.writer.committed.extents.get(self.key))
        return None if pending else last.reference()


def names_of(tables: Tables, keys: Iterable[int]) -> str:
    """Return the names of the tensors in some extents, for a message."""
    keys = set(keys)
    return listing([name for name, e in tables.manifest.tensors.items() if e.extent in keys])


def check_not_lent(
    tables: Tables, keys: Iterable[int], action: str, fate: str = "no longer reach the store"
) -> None:
    """Raise `BusyError` if a writable array can still reach one of these extents."""
    with FORK_GUARD:
        states = [(key, tables.unsealed[key]) for key in keys if key in tables.unsealed]
        lent = [key for key, state in states if any(loan.writable for loan in state.loans)]
    if lent:
        raise BusyError(
            f"{tables.manifest.name}: cannot {action} while a writable array of "
            f"{names_of(tables, lent)} is alive, since its writes would {fate}. "
            "Delete what numpy(), torch() or buffer returned, or leave the block of share()"
        )


def check_blocks(writer: Committer, key: int, ranges: Iterable[Range]) -> None:
    """Raise `CorruptError` for damage in bytes that are about to get a new checksum."""
    with FORK_GUARD:
        buffer = writer.buffer(key)
    if read_blocks([(buffer, start, stop) for start, stop in ranges], {}, verify=True):
        raise would_hide_damage(writer, key)


def would_hide_damage(writer: Committer, key: int) -> CorruptError:
    """Return the error for a write to a block that fails its checksum."""
    return CorruptError(
        f"{writer.local.name}: the checksum does not match for "
        f"{names_of(writer.tables, [key])}, and a write would hide that. "
        "Assign the whole tensor, or roll back to a snapshot"
    )


def mark_dirty(
    writer: Committer, wanted: Sequence[tuple[LiveBuffer, Sequence[Range]]], *, whole: bool = False
) -> None:
    """Make ranges of extents safe to write, in at most one commit. The caller holds the lock.

    `whole` promises that every byte of each range will be replaced.
    """
    writer.check_can_begin()
    if writer.explicit_transaction() or all(b.key in writer.tables.unsealed for b, _ in wanted):
        _mark_dirty(writer, wanted, whole, is_followed=False)
    else:
        with writer.followers() as is_followed:
            _mark_dirty(writer, wanted, whole, is_followed=is_followed)


def _mark_dirty(
    writer: Committer,
    wanted: Sequence[tuple[LiveBuffer, Sequence[Range]]],
    whole: bool,
    *,
    is_followed: bool,
) -> None:
    tables, transaction, block = writer.tables, writer.explicit_transaction(), writer.manifest.block
    touched: dict[int, set[int]] = {}
    moving: set[int] = set()
    for buffer, ranges in wanted:
        key, extent = buffer.key, tables.manifest.extents[buffer.key]
        state = tables.unsealed.get(key)
        if not (blocks := _blocks(ranges, block)):
            continue
        with FORK_GUARD:
            for relative in buffer.family.values():
                relative.written = True
        if transaction and extent.start not in transaction.born:
            moving.add(key)  # the old bytes must survive in case the transaction does not
        elif state is None and (is_followed or _is_shared(writer, key, extent)):
            moving.add(key)
        if new := blocks - state.dirty if state else blocks:
            replaced = _blocks(ranges, block, extent.length) if whole else set()
            _check_for_writing(writer, key, sorted(new - replaced), stays=key not in moving)
        if new or key in moving:
            touched.setdefault(key, set()).update(new)
    check_not_lent(tables, moving, "write in place inside a transaction")
    if moving or any(key not in tables.unsealed for key in touched):

        def unseal(txn: Transaction) -> None:
            for key in touched:
                _unseal(writer, txn, key, move=key in moving)

        writer.edit(unseal)
    for key, blocks in touched.items():
        extent = writer.manifest.extents[key]
        if blocks:
            # A copied file may be sparse or reflinked, and a full disk would then be a SIGBUS.
            first, last = min(blocks) * block, min((max(blocks) + 1) * block, extent.length)
            writer.local.file.reserve_mapped(extent.start + first, last - first)
        if (whole or key in moving) and len(blocks) * block < physical_memory() // 4:
            # Not anew where they stay, which would read from the disk what is about to be replaced.
            _cache_for_writing(writer, key, sorted(blocks), anew=key in moving)
        writer.tables.unsealed[key].dirty |= blocks


def _check_for_writing(writer: Committer, key: int, blocks: list[int], *, stays: bool) -> None:
    block = writer.manifest.block
    for at in range(0, len(blocks), count := max(1, _STRETCH // block)):
        if stays:
            _cache_for_writing(writer, key, blocks[at : at + count])
        check_blocks(writer, key, [(i * block, i * block + 1) for i in blocks[at : at + count]])


def _cache_for_writing(
    writer: Committer, key: int, blocks: list[int], *, anew: bool = True
) -> None:
    """Get blocks out of the large pages that reading or writing them in order has left.

    One changed row would dirty all of such a page, and each flush would write up to 2 MiB for it.
    """
    extent, block = writer.manifest.extents[key], writer.manifest.block
    if extent.length >= HUGE_PAGE:
        ranges = [(i * block, min((i + 1) * block, extent.length)) for i in blocks]
        for start, stop in merged(as_ranges(ranges)).tolist():
            start, stop = extent.start + start, extent.start + stop
            if anew:  # a page that `np.asarray` has mapped could not be dropped
                writer.private_local.forget_writes(as_ranges([(start, stop)]))
            writer.local.cache_in_small_pages(start, stop - start, anew=anew)


def relocate(writer: Committer, txn: Transaction, key: int, capacity: int) -> str:
    """Move an extent to new space, and return the checksums of the bytes as they were copied."""
    with FORK_GUARD:
        old = ExtentBuffer(writer, key)
    start, _ = writer.allocate(capacity)
    run = Run(start, old.nbytes, lambda: [old.data], allocates=False)
    (sums,) = write_runs(writer.local.file, [run], txn.manifest.block, direct=True)
    txn.add_extent(key, Extent(start, old.nbytes, capacity))
    if (state := txn.unsealed.get(key)) is not None:
        txn.unsealed[key] = UnsealedExtent(state.sums, set(state.dirty))
    return sums


def _unseal(writer: Committer, txn: Transaction, key: int, *, move: bool) -> None:
    if move:
        relocate(writer, txn, key, txn.extents[key].capacity)
    if key not in txn.unsealed:
        txn.unsealed[key] = UnsealedExtent(txn.checksums.pop(key))


def _is_shared(writer: Committer, key: int, extent: Extent) -> bool:
    """Return whether a snapshot, or a tensor that has left the store, has the bytes of `extent`."""
    if writer.revived.get(key) == extent.start or extent.start in writer.shared_bases:
        return True
    return any(
        starts[np.searchsorted(starts, extent.start, "right") - 1] == extent.start
        for _, starts in writer.snapshot_ranges()
    )


def _blocks(ranges: Sequence[Range], block: int, length: int | None = None) -> set[int]:
    """Return the blocks that `ranges` touch, or given the extent's `length`, those they cover."""
    found: set[int] = set()
    for start, stop in ranges:
        if length is not None:
            found.update(
                range(-(-start // block), (stop + (block - 1) * (stop == length)) // block)
            )
        elif start < stop:
            found.update(range(start // block, -(-stop // block)))
    return found
