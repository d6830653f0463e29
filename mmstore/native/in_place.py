"""Writing to a store's tensors in place: unseal first, and hash again only what was exposed."""

import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from mmstore.errors import BusyError, CorruptError
from mmstore.layout.dtypes import Array
from mmstore.memory.images import ImageMemory
from mmstore.memory.locks import FORK_GUARD
from mmstore.memory.reading import digest, listing, new_scratch, read_blocks
from mmstore.memory.view import Loan, Memory, Range, Reference, Stored, address, borrow
from mmstore.memory.workers import run_all, threads_for
from mmstore.memory.writing import Run, write_runs
from mmstore.native.draft import Draft, Exposure, Tables
from mmstore.native.manifest import split_sums
from mmstore.native.reader import ExtentMemory
from mmstore.native.records import Extent

if TYPE_CHECKING:
    from mmstore.native.writer import Writer


# The memories of one extent, by the length that it had when each was made.
Family: TypeAlias = "weakref.WeakValueDictionary[int, LiveMemory]"


class LiveMemory(Memory):
    """An extent of a writable store, wherever it is now. Once removed, it keeps its last bytes.

    It serves tensors of up to `length` bytes, so it counts as removed where the extent is shorter:
    in other threads while an `append` is uncommitted, and for good if that is abandoned.
    """

    __slots__ = ("_last", "_outside", "_settled", "family", "key", "length", "writer", "written")

    def __init__(self, writer: "Writer", key: int, family: Family) -> None:
        self.writer, self.key, self.family = writer, key, family
        self._last = ExtentMemory(writer, key)
        self._outside: ExtentMemory | None = None
        self.length = self._last.nbytes
        self.written = False  # if so, the checksums that `_last` was made with are void
        self._settled = False

    def _extent(self) -> Extent | None:
        """Return the extent as the calling thread's manifest has it, unless it is removed."""
        extent = None if self._settled else self.writer.manifest.extents.get(self.key)
        return extent if extent is not None and extent.length >= self.length else None

    def follow(self) -> ExtentMemory:
        """Return the extent's bytes as the calling thread's manifest has them."""
        with FORK_GUARD:
            # Those outside a transaction must not move `_last` back from under it.
            outside, extent = self.writer.is_outside(), self._extent()
            last = (self._outside if outside else None) or self._last
            if extent is not None and (
                extent != last.extent or self.writer.image is not last.image
            ):
                last = ExtentMemory(self.writer, self.key)
            self._last, self._outside = (self._last, last) if outside else (last, None)
            return last

    def settle(self) -> None:
        """Keep the present bytes and checksums from now on, as a reader's memory does."""
        if self._extent() is not None:
            if self.follow().sums != self.writer.manifest.checksums.get(self.key):
                self._last = ExtentMemory(self.writer, self.key)
            self.written = False
        self._settled = True
        if self.family.get(self.length) is self:
            del self.family[self.length]

    def catch_up(self) -> None:
        """Follow the extent now that a draft has ended, or settle if it did not survive that."""
        if self._extent() is None:
            self.settle()
        else:
            self.follow()

    def continues(self, other: Memory) -> bool:
        """Return whether `other` is this extent too, perhaps from before an `append`."""
        return (
            isinstance(other, LiveMemory)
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
            image = self.writer.image
            if image.why_read_only() or self._extent() is not None:
                return image.why_read_only()
        return f"it has been replaced or deleted in {image.name}; take it from the store again"

    @contextmanager
    def writing(self, ranges: Sequence[Range], *, whole: bool = False) -> Iterator[None]:
        self.check_writable()
        with self.writer.turn:  # so that no other thread seals or moves the extent meanwhile
            self.check_writable()
            expose(self.writer, [(self, ranges)], whole=whole)
            yield

    def lend(self, start: int, stop: int) -> Array:
        if self.why_read_only() or start == stop:
            return borrow(self.data[start:stop], writable=not self.why_read_only())
        with self.writing([(start, stop)]):
            data = self.data[start:stop]
            # The loan keeps the writer open, or writes would stop reaching the file unannounced.
            loan = Loan(address(data), data.size, (data, self.writer), writable=True)
            self.writer.tables.exposed[self.key].loans.add(loan)
            return np.asarray(loan)

    def lend_unguarded(self, start: int, stop: int) -> Array:
        last = self.follow()
        if not self.why_read_only() or last.image.why_read_only():
            return super().lend_unguarded(start, stop)
        # Removed from a store that is still open. A snapshot may share these very bytes.
        data = ImageMemory(self.writer.private_image, last.start + start, stop - start).data
        return np.asarray(Loan(address(data), data.size, (data, last), writable=True))

    def flush(self, start: int, stop: int) -> None:
        if not self.writer.image.why_read_only():
            self.writer.flush()

    def stored(self) -> Stored | None:
        with FORK_GUARD:
            last, writer = self.follow(), self.writer
            if self._extent() is None:
                return None if self.written else last.stored()._replace(unsealed=False)
            return Stored(
                last.image, last.start, known_sums(writer.tables, self.key), writer.manifest.block
            )

    def is_stale(self) -> bool:
        return bool(self.writer.image.why_read_only()) and self._last.is_stale()

    def place(self) -> tuple[object, int] | None:
        return self.follow().place()

    def reference(self) -> Reference | None:
        with FORK_GUARD:
            last = self.follow()
            # Another process cannot find what a transaction has not committed yet.
            pending = self._extent() not in (None, self.writer.committed.extents.get(self.key))
        return None if pending else last.reference()


def known_sums(tables: Tables, key: int) -> Sequence[str | None]:
    """Return the checksum of each block of an extent, or `None` where it may have changed."""
    manifest = tables.manifest
    if (sums := manifest.sums(key)) is not None:
        return split_sums(sums)
    return tables.exposed[key].known_sums(-(-manifest.extents[key].length // manifest.block))


def names_of(tables: Tables, keys: Iterable[int]) -> str:
    """Return the names of the tensors in some extents, for a message."""
    keys = set(keys)
    return listing([name for name, e in tables.manifest.tensors.items() if e.extent in keys])


def check_not_lent(tables: Tables, keys: Iterable[int], action: str) -> None:
    """Raise `BusyError` if a writable array can still reach one of these extents."""
    if lent := [key for key in keys if key in tables.exposed and tables.exposed[key].loans]:
        raise BusyError(
            f"{tables.manifest.name}: cannot {action} while a writable array of "
            f"{names_of(tables, lent)} is alive, since its writes would no longer reach the "
            "store. Delete what numpy(), torch() or buffer returned"
        )


def check_blocks(writer: "Writer", key: int, ranges: Iterable[Range]) -> None:
    """Raise `CorruptError` for damage in bytes that are about to get a new checksum."""
    with FORK_GUARD:
        memory = writer.memory(key)
    if read_blocks([(memory, start, stop) for start, stop in ranges], {}, verify=True):
        raise would_hide_damage(writer, key)


def would_hide_damage(writer: "Writer", key: int) -> CorruptError:
    """Return the error for a write to a block that fails its checksum."""
    return CorruptError(
        f"{writer.image.name}: the checksum does not match for "
        f"{names_of(writer.tables, [key])}, and a write would hide that. "
        "Assign the whole tensor, or roll back to a snapshot"
    )


def expose(
    writer: "Writer", wanted: Sequence[tuple[LiveMemory, Sequence[Range]]], *, whole: bool = False
) -> None:
    """Make ranges of extents safe to write, in at most one commit. The caller has the turn.

    `whole` promises that every byte of each range will be replaced.
    """
    writer.check_turn()
    tables, transaction, block = writer.tables, writer.transaction(), writer.manifest.block
    touched: dict[int, set[int]] = {}
    moving: set[int] = set()
    for memory, ranges in wanted:
        key, extent = memory.key, tables.manifest.extents[memory.key]
        exposure = tables.exposed.get(key)
        if not (blocks := _blocks(ranges, block)):
            continue
        with FORK_GUARD:
            for relative in memory.family.values():
                relative.written = True
        if transaction and extent.start not in transaction.born:
            moving.add(key)  # the old bytes must survive in case the transaction does not
        elif exposure is None and _is_shared(writer, key, extent):
            moving.add(key)
        if new := blocks - exposure.dirty if exposure else blocks:
            replaced = _blocks(ranges, block, extent.length) if whole else set()
            check_blocks(writer, key, [(i * block, i * block + 1) for i in new - replaced])
        if new or key in moving:
            touched.setdefault(key, set()).update(new)
    check_not_lent(tables, moving, "write in place inside a transaction")
    if moving or any(key not in tables.exposed for key in touched):

        def unseal(draft: Draft) -> None:
            for key in touched:
                _unseal(writer, draft, key, move=key in moving)

        writer.edit(unseal)
    for key, blocks in touched.items():
        extent = writer.manifest.extents[key]
        if blocks:
            # A copied file may be sparse, and a store to a hole on a full disk is a SIGBUS.
            first, last = min(blocks) * block, min((max(blocks) + 1) * block, extent.length)
            writer.image.file.reserve(extent.start + first, last - first)
        writer.tables.exposed[key].dirty |= blocks


def relocate(writer: "Writer", draft: Draft, key: int, capacity: int) -> str:
    """Move an extent to new space, and return the checksums of the bytes as they were copied."""
    with FORK_GUARD:
        old = ExtentMemory(writer, key)
    start, _ = writer.allocate(capacity)
    run = Run(start, old.nbytes, lambda: [old.data])
    (sums,) = write_runs(writer.image.file, [run], draft.manifest.block, direct=True)
    draft.add_extent(key, Extent(start, old.nbytes, capacity))
    if (exposure := draft.exposed.get(key)) is not None:
        draft.exposed[key] = Exposure(exposure.sums, set(exposure.dirty))
    return sums


def seal(writer: "Writer", draft: Draft, keys: Sequence[int]) -> None:
    """Give unsealed extents their checksums, hashing only the blocks that have none."""
    block, sums = draft.manifest.block, {key: list(known_sums(draft, key)) for key in keys}
    missing = [
        (key, draft.extents[key], index)
        for key in keys
        for index, known in enumerate(sums[key])
        if known is None
    ]

    def start_worker() -> Callable[[tuple[int, Extent, int]], None]:
        scratch = new_scratch()

        def work(item: tuple[int, Extent, int]) -> None:
            key, extent, index = item
            start, nbytes = extent.start + index * block, min(block, extent.length - index * block)
            sums[key][index] = digest(writer.image, start, nbytes, scratch).hexdigest()

        return work

    nbytes = sum(min(extent.length, block) for _, extent, _ in missing)
    run_all(start_worker, missing, threads_for(nbytes))
    for key in keys:
        draft.checksums[key] = "".join(filter(None, sums[key]))
        del draft.exposed[key]


def _unseal(writer: "Writer", draft: Draft, key: int, *, move: bool) -> None:
    if move:
        relocate(writer, draft, key, draft.extents[key].capacity)
    if key not in draft.exposed:
        draft.exposed[key] = Exposure(draft.checksums.pop(key))


def _is_shared(writer: "Writer", key: int, extent: Extent) -> bool:
    """Return whether a snapshot, or a tensor that has left the store, has the bytes of `extent`."""
    return writer.revived.get(key) == extent.start or any(
        starts[np.searchsorted(starts, extent.start, "right") - 1] == extent.start
        for _, starts in writer.frozen()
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
