"""Who has a writer's bytes at an address, and must be told when that address no longer counts."""

import weakref
from collections.abc import Iterable, Sequence
from typing import Any

from mmstore.buffers.base import Buffer, Lease, View
from mmstore.buffers.loans import RevocableLoan
from mmstore.buffers.slicing import INTEGERS, row_layout, touched_span
from mmstore.layout.desc import Desc
from mmstore.layout.dtypes import Array
from mmstore.layout.ranges import Range
from mmstore.native.commit import Committer
from mmstore.native.transaction import Tables, Transaction, UnsealedExtent, is_outside
from mmstore.system.locks import FORK_GUARD
from mmstore.system.mmap import address, bytes_at


class LiveLease(Lease):
    """An extent where it is now, for the owner of `txn` or for all, until the store next changes.

    With `state`, the blocks that are dirty there may be written.
    """

    __slots__ = ("__weakref__", "_block", "_blocks", "_rows", "_txn", "_writer", "held", "state")

    def __init__(
        self,
        writer: Committer,
        buffer: Buffer,
        txn: Transaction | None,
        state: UnsealedExtent | None,
    ) -> None:
        data, self.place = buffer.data, buffer.place()
        # Only `held` pins the bytes, so an idle tensor does not keep them from being reused.
        self.data = bytes_at(address(data), data.size)
        self.held: Array | None = data
        self._writer, self._txn, self.state = writer, txn, state
        self._block = writer.manifest.block
        self._rows: tuple[Desc | None, int, int, int, int] = None, 1, 0, 0, 0
        self._blocks = -(-data.size // self._block)

    def hold(self) -> Array | None:
        transactions, txn = self._writer._transactions, self._txn
        if transactions and (transactions[-1] is not txn or not is_open_to_caller(transactions)):
            return None
        return self.held

    def write(self, view: View, array: Array, key: Any, value: Any) -> bool:
        writer, state = self._writer, self.state
        with writer.lock:  # so that no other thread seals or moves the extent meanwhile
            if state is None or self.hold() is None or writer.protocol.in_doubt:
                return False
            if not (
                len(dirty := state.dirty) >= self._blocks
                or self._is_in_a_dirty_row(view, key, dirty)
                or self.is_dirty([touched_span(view, key)])
            ):
                return False
            array[key] = value
        return True

    def is_dirty(self, ranges: Sequence[Range]) -> bool:
        """Return whether `ranges` may be written as things are. The caller holds the lock."""
        if self.state is None or self._writer.protocol.in_doubt:
            return False
        block, dirty = self._block, self.state.dirty
        for start, stop in ranges:
            if not dirty.issuperset(range(start // block, -(-stop // block))):
                return False
        return True

    def _is_in_a_dirty_row(self, view: View, key: Any, dirty: set[int]) -> bool:
        """Answer for the usual keys in a third of the time that `touched_span` takes."""
        index, desc = key[0] if type(key) is tuple and key else key, view.desc
        if type(index) not in INTEGERS or not desc.shape:
            return False
        if self._rows[0] is not desc:
            row, shift, step = row_layout(desc)
            self._rows = desc, desc.shape[0] or 1, shift, step, row.nbytes - 1
        _, size, shift, step, reach = self._rows
        start = view.offset + shift + int(index) % size * step
        return (first := start // self._block) == (start + reach) // self._block and first in dirty


def is_open_to_caller(transactions: list[Transaction]) -> bool:
    """Return whether the innermost transaction is the caller's block, and between two changes."""
    txn = transactions[-1]
    return txn.is_open and not txn.has_ended and not is_outside(transactions)


class _Loans(weakref.WeakSet[RevocableLoan]):
    """The loans of one extent. Each of them keeps this set alive."""


class Borrowers:
    """The leases and the writable loans of one writer."""

    def __init__(self) -> None:
        self.leases: weakref.WeakSet[LiveLease] = weakref.WeakSet()
        self._loans: weakref.WeakValueDictionary[int, _Loans] = weakref.WeakValueDictionary()

    def add(self, key: int, loan: RevocableLoan) -> None:
        """Remember a loan of an extent for as long as it lives."""
        with FORK_GUARD:
            loans = self._loans.setdefault(key, _Loans())
            loans.add(loan)
            loan.owner = loan.owner, loans

    def has_loans(self) -> bool:
        """Return whether any array that was lent is alive, even one that has been revoked."""
        return bool(self._loans)

    def expire_leases(self) -> None:
        """Make every tensor ask again where its bytes are."""
        with FORK_GUARD:
            for lease in list(self.leases):
                lease.held = None
            self.leases.clear()

    def stranded(self, tables: Tables, keys: Iterable[int]) -> list[RevocableLoan]:
        """Return the writable loans of some extents whose bytes `tables` no longer has."""
        with FORK_GUARD:
            return [
                loan
                for key in keys
                for loan in self._loans.get(key, ())
                if loan.writable and loan not in getattr(tables.unsealed.get(key), "loans", ())
            ]

    def loans(self) -> list[RevocableLoan]:
        """Return every writable loan."""
        with FORK_GUARD:
            return [loan for loans in self._loans.values() for loan in loans if loan.writable]
