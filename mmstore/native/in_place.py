"""Writing to a store's tensors in place: unseal first, and hash again only what was exposed."""

from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from mmstore.copy.read import digest, new_scratch, read_blocks
from mmstore.copy.write import Run, write_runs
from mmstore.errors import BusyError, CorruptError, listing
from mmstore.layout.ranges import Range
from mmstore.native.manifest import split_sums
from mmstore.native.reader import ExtentBuffer
from mmstore.native.records import Extent
from mmstore.native.transaction import Tables, Transaction, UnsealedExtent
from mmstore.system.locks import FORK_GUARD
from mmstore.system.threads import parallel_for, threads_for

if TYPE_CHECKING:
    from mmstore.native.live import LiveBuffer
    from mmstore.native.writer import Writer


def known_sums(tables: Tables, key: int) -> Sequence[str | None]:
    """Return the checksum of each block of an extent, or `None` where it may have changed."""
    manifest = tables.manifest
    if (sums := manifest.sums(key)) is not None:
        return split_sums(sums)
    return tables.unsealed[key].known_sums(-(-manifest.extents[key].length // manifest.block))


def names_of(tables: Tables, keys: Iterable[int]) -> str:
    """Return the names of the tensors in some extents, for a message."""
    keys = set(keys)
    return listing([name for name, e in tables.manifest.tensors.items() if e.extent in keys])


def check_not_lent(tables: Tables, keys: Iterable[int], action: str) -> None:
    """Raise `BusyError` if a writable array can still reach one of these extents."""
    if lent := [key for key in keys if key in tables.unsealed and tables.unsealed[key].loans]:
        raise BusyError(
            f"{tables.manifest.name}: cannot {action} while a writable array of "
            f"{names_of(tables, lent)} is alive, since its writes would no longer reach the "
            "store. Delete what numpy(), torch() or buffer returned"
        )


def check_blocks(writer: "Writer", key: int, ranges: Iterable[Range]) -> None:
    """Raise `CorruptError` for damage in bytes that are about to get a new checksum."""
    with FORK_GUARD:
        buffer = writer.buffer(key)
    if read_blocks([(buffer, start, stop) for start, stop in ranges], {}, verify=True):
        raise would_hide_damage(writer, key)


def would_hide_damage(writer: "Writer", key: int) -> CorruptError:
    """Return the error for a write to a block that fails its checksum."""
    return CorruptError(
        f"{writer.local.name}: the checksum does not match for "
        f"{names_of(writer.tables, [key])}, and a write would hide that. "
        "Assign the whole tensor, or roll back to a snapshot"
    )


def mark_dirty(
    writer: "Writer", wanted: Sequence[tuple["LiveBuffer", Sequence[Range]]], *, whole: bool = False
) -> None:
    """Make ranges of extents safe to write, in at most one commit. The caller has the turn.

    `whole` promises that every byte of each range will be replaced.
    """
    writer.check_can_begin()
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
        elif state is None and _is_shared(writer, key, extent):
            moving.add(key)
        if new := blocks - state.dirty if state else blocks:
            replaced = _blocks(ranges, block, extent.length) if whole else set()
            check_blocks(writer, key, [(i * block, i * block + 1) for i in new - replaced])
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
        writer.tables.unsealed[key].dirty |= blocks


def relocate(writer: "Writer", txn: Transaction, key: int, capacity: int) -> str:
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


def seal(writer: "Writer", txn: Transaction, keys: Sequence[int]) -> None:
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


def _unseal(writer: "Writer", txn: Transaction, key: int, *, move: bool) -> None:
    if move:
        relocate(writer, txn, key, txn.extents[key].capacity)
    if key not in txn.unsealed:
        txn.unsealed[key] = UnsealedExtent(txn.checksums.pop(key))


def _is_shared(writer: "Writer", key: int, extent: Extent) -> bool:
    """Return whether a snapshot, or a tensor that has left the store, has the bytes of `extent`."""
    return writer.revived.get(key) == extent.start or any(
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
