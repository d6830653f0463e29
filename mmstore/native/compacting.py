"""Rewriting a store into a new file that has no free space."""

import dataclasses

from mmstore.errors import MismatchError
from mmstore.memory.files import PAGE, round_up
from mmstore.memory.images import ImageMemory
from mmstore.memory.interrupts import uninterrupted
from mmstore.memory.replacing import Replacement
from mmstore.memory.writing import Run, write_runs
from mmstore.native.in_place import check_not_lent
from mmstore.native.manifest import Manifest
from mmstore.native.packing import pack
from mmstore.native.records import Extent, encode_record
from mmstore.native.roots import DATA_START, Link, Root
from mmstore.native.snapshots import check_no_transaction, read_snapshot
from mmstore.native.writer import Writer


def compact(writer: Writer) -> None:
    """Replace the file with one that holds the same tensors and snapshots, and go on in that."""
    with writer.turn:
        writer.check_open()
        check_no_transaction(writer, "compact")
        check_not_lent(writer.tables, writer.tables.exposed, "compact")
        path = writer.image.file.path
        if path is None or not writer.image.file.is_at(path):
            raise MismatchError(
                f"{writer.image.name}: the file has been moved since it was opened; open it again"
            )
        writer.seal_all()
        with Replacement(path, locked=True) as replacement:
            replacement.file.name = writer.image.name
            _copy(writer, replacement)
            try:
                with uninterrupted():
                    replacement.publish()
                    writer.move_to(replacement.file, replacement.keep_lock())
            except BaseException:
                # If the name has moved, further commits to the old file would be lost.
                writer.journal.in_doubt = not writer.image.file.is_at(path)
                raise


def _copy(writer: Writer, replacement: Replacement) -> None:
    live, file = writer.manifest, replacement.file
    saved = {label: read_snapshot(writer, label) for label in live.snapshots}
    lengths: dict[int, int] = {}  # after an append, a snapshot shares the start of an extent
    for manifest in (live, *saved.values()):
        for extent in manifest.extents.values():
            if extent.length:
                lengths[extent.start] = max(extent.length, lengths.get(extent.start, 0))
    offsets, size = pack(lengths.values())
    moved = {old: DATA_START + offset for old, offset in zip(lengths, offsets, strict=True)}
    file.reserve(0, DATA_START + size)

    def run(old: int) -> Run:
        return Run(
            moved[old], lengths[old], lambda: [ImageMemory(writer.image, old, lengths[old]).data]
        )

    # The old checksums are kept, not the new ones, so that damage stays visible.
    write_runs(file, list(map(run, lengths)), live.block, direct=True)
    end = DATA_START + size

    def write(manifest: Manifest, generation: int, snapshots: dict[str, Link]) -> Link:
        nonlocal end
        extents = {
            key: Extent(moved[e.start] if e.length else DATA_START, e.length, e.length)
            for key, e in manifest.extents.items()
        }
        copy = dataclasses.replace(manifest, extents=extents, snapshots=snapshots)
        data = encode_record(copy.whole(generation), file.name)
        link = Link(round_up(end, PAGE), len(data), generation)
        file.write(data, link.start)
        end = link.start + link.length
        return link

    links = {
        label: write(saved[label], link.generation, {}) for label, link in live.snapshots.items()
    }
    head = write(live, writer.journal.root.head.generation + 1, links)
    file.write(Root(head, end).encode() * 2, 0)
