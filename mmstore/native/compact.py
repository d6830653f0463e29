"""Giving free space back: by cutting it off the end, or by rewriting the store to a new file."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import msgspec
import numpy as np

from mmstore import progress
from mmstore.copy.write import Run, write_runs
from mmstore.errors import BusyError, MismatchError
from mmstore.layout.dtypes import Array
from mmstore.layout.ranges import PAGE, round_up
from mmstore.native import twins
from mmstore.native.commit import Chain
from mmstore.native.in_place import check_not_lent, relocate
from mmstore.native.manifest import Manifest
from mmstore.native.packing import LARGE, pack
from mmstore.native.records import Extent, Record, encode_record
from mmstore.native.snapshots import check_no_transaction, read_snapshot
from mmstore.native.superblock import DATA_START, Link, Root
from mmstore.native.transaction import Tables, Transaction
from mmstore.native.writer import Writer
from mmstore.system.atomic_file import AtomicFile, guarding, lock_path
from mmstore.system.locks import FORK_GUARD
from mmstore.system.process import uninterrupted
from mmstore.system.threads import CHUNK


def shrink(writer: Writer, *, move: bool) -> None:
    """Let the file end with its last extent, having first moved some into holes if asked to.

    All extents must be sealed. `close` cuts off the rest.
    """

    def top() -> int:
        used = [writer.manifest.ranges(), *(found.ranges for found in writer.snapshot_ranges())]
        return int(np.concatenate(used).max(initial=DATA_START))

    def move_down(txn: Transaction) -> None:
        writer.pack_low()
        for key, extent in sorted(txn.extents.items(), key=lambda pair: -pair[1].start):
            if not extent.length or writer.freelist.next_start(extent.capacity) > extent.start:
                break
            relocate(writer, txn, key, extent.capacity)

    def restate(txn: Transaction) -> None:
        writer.pack_low()
        # Not on a page, where a tensor's old bytes could look like another network's root.
        writer.freelist.end = top() + 1
        attrs = dict(txn.attrs)
        txn.attrs.clear()  # which makes the record whole, and so frees the chain
        txn.attrs.update(attrs)

    needed = sum([round_up(extent.capacity, PAGE) for extent in writer.manifest.extents.values()])
    # A snapshot stays where it is, and may share what would be moved.
    if move and not writer.manifest.snapshots and top() > needed + max(needed // 8, LARGE):
        writer.edit(move_down)
    if top() + PAGE < writer.end:
        writer.edit(restate)


def compact(writer: Writer) -> None:
    """Replace the file with one that holds the same tensors and snapshots, and go on in that."""
    with writer.lock:
        writer.check_open()
        check_no_transaction(writer, "compact")
        check_not_lent(writer.tables, writer.tables.unsealed, "compact")
        if writer.manifest.journal:
            raise BusyError(f"{writer.local.name}: close the mapped network, and then compact")
        path = writer.local.file.path
        if path is None or not writer.local.file.is_at(path):
            raise MismatchError(
                f"{writer.local.name}: the file has been moved since it was opened; open it again"
            )
        writer.seal_all()
        with AtomicFile(path, locked=True) as replacement:
            replacement.file.name = writer.local.name
            _copy(writer, replacement)
            try:
                with uninterrupted(), guarding(path):
                    _publish(writer, replacement, path)
            except BaseException:
                # If the name has moved, further commits to the old file would be lost.
                file = writer.local.file
                writer.protocol.in_doubt = file.fd < 0 or not file.is_at(path)
                raise


def _publish(writer: Writer, replacement: AtomicFile, path: str) -> None:
    with FORK_GUARD:
        if writer.let_go():  # and no thread can read until it has a file again
            try:
                replacement.publish()
            except BaseException:
                replacement.close()
                writer.move_to(*lock_path(path))
                raise
            writer.move_to(*replacement.keep())
            return
    writer.hold_name(held=False)
    try:
        replacement.publish()
    except BaseException:
        writer.hold_name(held=True)
        raise
    writer.move_to(*replacement.keep())


def _sharing(writer: Writer) -> Manifest:
    """Return the manifest, with the newest snapshot's extents where a mapped network had copies."""
    live = writer.manifest
    alike = [t for t in twins.in_newest_snapshot(writer) if t.sums == live.sums(t.key)]
    taken = [extent.start for extent in live.extents.values()]
    found = twins.confirmed(writer, alike, live.extents.keys(), taken)
    extents = {**live.extents, **{key: twin.extent for key, twin in found.items()}}
    return dataclasses.replace(live, extents=extents)


def _copy(writer: Writer, replacement: AtomicFile) -> None:
    live, file = _sharing(writer), replacement.file
    saved = {label: read_snapshot(writer, label) for label in live.snapshots}
    lengths: dict[int, int] = {}  # after an append, a snapshot shares the start of an extent
    for manifest in (live, *saved.values()):
        for extent in manifest.extents.values():
            if extent.length:
                lengths[extent.start] = max(extent.length, lengths.get(extent.start, 0))
    offsets, size = pack(lengths.values())
    moved = {old: DATA_START + offset for old, offset in zip(lengths, offsets, strict=True)}
    file.reserve(0, DATA_START + size)

    def slabs(old: int) -> Iterator[Array]:
        for at in range(0, lengths[old], CHUNK):
            slab = np.empty(min(CHUNK, lengths[old] - at), np.uint8)
            writer.local.read_into(slab, old + at)
            progress.advance(slab.size)
            yield slab

    runs = [Run(moved[old], n, functools.partial(slabs, old)) for old, n in lengths.items()]
    progress.begin("Compacting", sum(lengths.values()))
    # The old checksums are kept, not the new ones, so that damage stays visible.
    write_runs(file, runs, live.block, direct=True)
    end = DATA_START + size

    def placed(manifest: Manifest, snapshots: dict[str, Link]) -> Manifest:
        extents = {
            key: Extent(moved[e.start] if e.length else DATA_START, e.length, e.length)
            for key, e in manifest.extents.items()
        }
        return dataclasses.replace(manifest, extents=extents, snapshots=snapshots)

    def write(data: bytes, generation: int) -> Link:
        nonlocal end
        link = Link(round_up(end, PAGE), len(data), generation)
        file.write(data, link.start)
        end = link.start + link.length
        return link

    links: dict[str, Link] = {}
    previous, chain = live, Chain()
    for label in writer.snapshots():  # each as a change to the one before, while that pays
        manifest, generation = placed(saved[label], {}), live.snapshots[label].generation
        change = _difference(previous, manifest, chain.links[-1], generation) if links else None
        data, whole = chain.encode_next(change, manifest, generation, file.name)
        previous, links[label] = manifest, write(data, generation)
        chain.add(links[label], whole=whole)
    generation = writer.protocol.root.head.generation + 1
    head = write(encode_record(placed(live, links).whole(generation), file.name), generation)
    file.write(Root(head, end).encode() * 2, 0)


def _difference(old: Manifest, new: Manifest, parent: Link, generation: int) -> Record[Any] | None:
    """Return the record that turns `old`, whose record is `parent`, into `new`, if one can."""
    txn = Transaction(Tables(old, {}, {}))
    for key, extent in new.extents.items():
        if (extent, sums := new.sums(key)) != (old.extents.get(key), old.checksums.get(key)):
            txn.add_extent(key, extent, sums)
    txn.set_all(dict(new.tensors), new.structure)
    txn.set_attrs(new.attrs)
    txn.manifest.next_extent = new.next_extent
    change = txn.change(parent) if parent.generation < generation else None
    return change and msgspec.structs.replace(change, generation=generation)
