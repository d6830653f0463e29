"""The memory of a writable store's tensors, which follows its extent from commit to commit."""

import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from mmstore.buffers.base import Buffer, Reference, Stored
from mmstore.layout.dtypes import Array
from mmstore.layout.ranges import Range
from mmstore.native.in_place import known_sums, mark_dirty
from mmstore.native.reader import ExtentBuffer
from mmstore.native.records import Extent
from mmstore.system.locks import FORK_GUARD
from mmstore.system.mmap import Loan, address, borrow

if TYPE_CHECKING:
    from mmstore.native.writer import Writer


# The memories of one extent, by the length that it had when each was made.
Family: TypeAlias = "weakref.WeakValueDictionary[int, LiveBuffer]"


class LiveBuffer(Buffer):
    """An extent of a writable store, wherever it is now. Once removed, it keeps its last bytes.

    It serves tensors of up to `length` bytes, so it counts as removed where the extent is shorter:
    in other threads while an `append` is uncommitted, and for good if that is abandoned.
    """

    __slots__ = ("_last", "_outside", "_settled", "family", "key", "length", "writer", "written")

    def __init__(self, writer: "Writer", key: int, family: Family) -> None:
        self.writer, self.key, self.family = writer, key, family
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

    def settle(self) -> None:
        """Keep the present bytes and checksums from now on, as a reader's memory does."""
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
        return self.follow().data

    @property
    def nbytes(self) -> int:
        return self.follow().nbytes

    def why_read_only(self) -> str | None:
        with FORK_GUARD:
            local = self.writer.local
            if local.why_read_only() or self._extent() is not None:
                return local.why_read_only()
        return f"it has been replaced or deleted in {local.name}; take it from the store again"

    @contextmanager
    def writing(self, ranges: Sequence[Range], *, whole: bool = False) -> Iterator[None]:
        self.check_writable()
        with self.writer.lock:  # so that no other thread seals or moves the extent meanwhile
            self.check_writable()
            mark_dirty(self.writer, [(self, ranges)], whole=whole)
            yield

    def lend(self, start: int, stop: int) -> Array:
        if self.why_read_only() or start == stop:
            return borrow(self.data[start:stop], writable=not self.why_read_only())
        with self.writing([(start, stop)]):
            data = self.data[start:stop]
            # The loan keeps the writer open, or writes would stop reaching the file unannounced.
            loan = Loan(address(data), data.size, (data, self.writer), writable=True)
            self.writer.tables.unsealed[self.key].loans.add(loan)
            return np.asarray(loan)

    def lend_unguarded(self, start: int, stop: int) -> Array:
        last = self.follow()
        if not self.why_read_only() or last.local.why_read_only():
            return super().lend_unguarded(start, stop)
        # Removed from a store that is still open. A snapshot may share these very bytes.
        at, mapping = self.writer.private_local.locate(last.start + start, stop - start)
        return np.asarray(Loan(at, stop - start, (mapping, last), writable=True))

    def flush(self, start: int, stop: int) -> None:
        if not self.writer.local.why_read_only():
            self.writer.flush()

    def stored(self) -> Stored | None:
        with FORK_GUARD:
            last, writer = self.follow(), self.writer
            if self._extent() is None:
                return None if self.written else last.stored()._replace(unsealed=False)
            return Stored(
                last.local, last.start, known_sums(writer.tables, self.key), writer.manifest.block
            )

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
