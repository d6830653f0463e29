"""Making the instant that a journal gives the state of its file."""

from mmstore.errors import MismatchError
from mmstore.native.journal import Recover, digest_extent, resolve
from mmstore.native.manifest import Manifest, split_sums
from mmstore.native.pages import Move, mirror
from mmstore.native.records import Extent
from mmstore.native.transaction import Transaction
from mmstore.native.writer import Writer


def recover(writer: Writer, how: Recover) -> None:
    """If a journal was left in the file, commit the state that it gives."""
    if writer.manifest.journal is None:
        return
    found, doubt = resolve(writer.local, writer.manifest, how)
    if doubt:
        raise MismatchError(doubt)
    found.checked_ranges(writer.protocol.chain.links, writer.end)
    checksums, tensors = dict(found.checksums), dict(found.tensors)
    extents = {key: _write_back(writer, found, key) for key in found.extents}

    def change(txn: Transaction) -> None:
        txn.extents.update(extents)
        txn.checksums.update(checksums)
        for key in checksums.keys() & txn.unsealed.keys():
            del txn.unsealed[key]
        txn.set_all(tensors, found.structure)
        txn.manifest.journal, txn.manifest.interval = None, found.interval
        txn.manifest.blank = found.blank

    writer.edit(change)
    writer.has_recovered = True


def _write_back(writer: Writer, found: Manifest, key: int) -> Extent:
    """Return where an extent is to be: in its live place if it can, where readers have it mapped.

    Its copy is not changed, so the journal still gives the same instant if this is cut short.
    """
    copy, live, block = found.extents[key], writer.manifest.extents.get(key), found.block
    is_free = live is not None and key in writer.tables.unsealed  # a snapshot may share any other
    if not (live and is_free and live.length == copy.length and live.start != copy.start):
        return copy
    have, _ = digest_extent(writer.local, live.start, live.length, block, False)
    pairs = zip(split_sums(have), split_sums(found.sums(key) or ""), strict=True)
    stale = [index * block for index, (old, new) in enumerate(pairs) if old != new]
    writer.local.file.reserve_mapped(live.start, live.length)
    moves = [Move(copy.start + at, live.start + at, min(block, live.length - at)) for at in stale]
    mirror(writer.local, moves, pad=False)
    return live
