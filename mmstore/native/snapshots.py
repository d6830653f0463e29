"""Snapshots: sealed manifests in the same file, which share the extents that have not changed."""

import msgspec

from mmstore.errors import UnsupportedError
from mmstore.native import twins
from mmstore.native.commit import seal
from mmstore.native.in_place import check_not_lent, relocate
from mmstore.native.manifest import Manifest, read_manifest, split_sums
from mmstore.native.records import Extent, invalid
from mmstore.native.superblock import PRUNED
from mmstore.native.transaction import Transaction, known_sums
from mmstore.native.writer import Writer, operation


def check_no_transaction(writer: Writer, action: str) -> None:
    """Refuse an operation that works on committed state only."""
    if writer.explicit_transaction():
        raise UnsupportedError(
            f"{writer.local.name}: cannot {action} inside a transaction; do it after the block"
        )


def read_snapshot(writer: Writer, label: str) -> Manifest:
    """Return the manifest of a snapshot."""
    end = writer.protocol.root.end
    manifest, chain = read_manifest(writer.local, writer.manifest.snapshot(label), end)
    manifest.checked_ranges(chain, end)
    return manifest


@operation
def snapshot(writer: Writer, txn: Transaction, label: str) -> None:
    """Keep the present state under `label`."""
    check_no_transaction(writer, "take a snapshot")
    lent = [key for key, state in txn.unsealed.items() if state.loans]
    seal(writer, txn, list(txn.unsealed.keys() - set(lent)))
    # The snapshot's record is a branch off the store's chain, so it costs only what differs.
    branch = Transaction(txn.base)
    branch.checksums.update(txn.checksums.assigned())
    shared = _shared(writer, set(lent)) if lent else {}
    for key in lent:  # an array could change these at any time
        if twin := shared.get(key):
            branch.extents[key], branch.checksums[key] = twin.extent, twin.sums
            continue
        known = known_sums(txn, key)
        copied = split_sums(relocate(writer, branch, key, branch.extents[key].length))
        branch.checksums[key] = "".join(a or b for a, b in zip(known, copied, strict=True))
    if (
        writer.protocol.root.read_features & PRUNED
    ):  # the root speaks only for the store's own state
        branch.restate_structure()
    txn.snapshots[label], *_ = writer.write_record(branch)


def _shared(writer: Writer, lent: set[int]) -> dict[int, twins.Twin]:
    """Return the copies that the file has already of extents that have writable arrays."""
    bases = list(twins.in_journal(writer))
    taken = [extent.start for extent in writer.manifest.extents.values()]
    found = twins.confirmed(writer, [*twins.in_newest_snapshot(writer), *bases], lent, taken)
    starts = {twin.extent.start for twin in found.values()}
    writer.shared_bases |= starts.intersection([twin.extent.start for twin in bases])
    return found


@operation
def drop_snapshot(writer: Writer, txn: Transaction, label: str) -> None:
    """Forget a snapshot, which frees what only it needed."""
    txn.manifest.snapshot(label)
    del txn.snapshots[label]


@operation
def rollback(writer: Writer, txn: Transaction, label: str) -> None:
    """Make the tensors, the structure and the attributes those of a snapshot. No data is copied."""
    saved = read_snapshot(writer, label)
    check_not_lent(txn, txn.unsealed, "roll back")
    keys, viewed = {}, set(writer.pins.viewed()[:, 0].tolist())
    for key, extent in saved.extents.items():
        if (sums := saved.sums(key)) is None:
            raise invalid(saved.name, f"snapshot {label!r} is not sealed")
        keys[key] = key
        if (txn.extents.get(key), txn.checksums.get(key)) != (extent, sums):
            # A new number, since tensors that have the old one hold other bytes. No spare
            # capacity, since a later snapshot or a reader may have rows there.
            keys[key] = writer.new_key(txn)
            txn.extents[keys[key]] = Extent(extent.start, extent.length, extent.length)
            txn.checksums[keys[key]] = sums
            if extent.start in viewed:
                writer.revived[keys[key]] = extent.start
    if any(entry.extent not in keys for entry in saved.tensors.values()):
        raise invalid(saved.name, f"a tensor of snapshot {label!r} has no extent")
    renumbered = {
        name: msgspec.structs.replace(entry, extent=keys[entry.extent])
        for name, entry in saved.tensors.items()
    }
    txn.set_all(renumbered, saved.structure)
    txn.set_attrs(saved.attrs)
