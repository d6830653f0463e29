"""A fresh file, written and read strictly in order, so that a pipe can carry it."""

from collections.abc import Mapping

from mmstore.buffers.base import Buffer, Stored
from mmstore.buffers.lazy import StreamBuffer, receive_all
from mmstore.contents.aliasing import Packing
from mmstore.contents.table import Contents
from mmstore.copy.plan import SUM
from mmstore.copy.write import write_packing
from mmstore.files.local import Writable
from mmstore.files.stream import Stream
from mmstore.layout.desc import MAX_BYTES, Desc
from mmstore.layout.dtypes import Array
from mmstore.layout.ranges import PAGE, round_up
from mmstore.native import records
from mmstore.native.manifest import Manifest, read_linked, split_sums, start_manifest
from mmstore.native.packing import entries, pack
from mmstore.native.records import Extent, Record, encode_record, invalid, read_record
from mmstore.native.structure import Structure
from mmstore.native.superblock import DATA_START, ONE_PASS, Link, Root
from mmstore.system.file import File


def write_one_pass(
    target: Writable,
    contents: Contents,
    layouts: Mapping[str, Desc] | None = None,
    *,
    direct: bool = False,
) -> None:
    """Write the roots, a record of everything, the data, and a record of its checksums."""
    packing = Packing(contents.table, layouts)
    sizes, structure = packing.sizes, Structure.of(contents.structure)
    tensors, attrs = entries(packing, range(len(sizes))), dict(contents.attrs)
    manifest = Manifest(target.name, records.BLOCK, len(sizes), structure, tensors, attrs=attrs)
    offsets, length = pack(sizes)
    # The record says where the data is, and the data comes after it. Leave room until it fits.
    base, needed = 0, DATA_START + PAGE
    while base < needed:
        base = round_up(needed + (2 * len(sizes) if base else 0), PAGE)
        manifest.extents = {k: Extent(base + offsets[k], n, n) for k, n in enumerate(sizes)}
        first = encode_record(manifest.whole(1), target.name)
        needed = DATA_START + len(first)

    def trailer(sums: list[str]) -> bytes:
        parent = Link(DATA_START, len(first), 1)
        return encode_record(Record(2, parent, checksums=dict(enumerate(sums))), target.name)

    # Checksums have a fixed width, so the roots can be written before any is known.
    blank = trailer(["0" * SUM * -(-size // manifest.block) for size in sizes])
    records.check_size(len(first) + len(blank), target.name)
    head = Link(round_up(base + length, PAGE), len(blank), 2)
    root = Root(head, head.start + head.length, ONE_PASS)
    if isinstance(target, File):
        target.reserve(0, root.end)
    target.write(root.encode() * 2 + first, 0)
    starts = {number: base + offset for number, offset in enumerate(offsets)}
    sums = write_packing(target, packing, starts, manifest.block, direct=direct)
    target.write(trailer(sums), head.start)


def read_one_pass(channel: Stream, root: Root) -> Contents:
    """Return the contents of the fresh file whose roots have just been read. No data is taken."""
    if not DATA_START < root.head.start + root.head.length == root.end < MAX_BYTES:
        raise invalid(channel.name, "its last record does not end the file")
    record, first = read_record(channel, DATA_START, root.head.start - DATA_START)
    manifest = start_manifest(record, channel.name)
    manifest.checked_ranges([first, root.head], root.end)
    buffers = {
        k: StreamBuffer(channel.name, e.start, e.length) for k, e in manifest.extents.items()
    }
    contents = manifest.contents(buffers.__getitem__)

    def receive(outs: Mapping[Buffer, Array]) -> None:
        receive_all(channel, outs, root.head.start)
        last = read_linked(channel, root.head, root.end)
        if last != Record(last.generation, tuple(first), checksums=last.checksums):  # type: ignore[arg-type]
            raise invalid(channel.name, "its last record adds more than checksums")
        manifest.apply(last)
        for key, buffer in buffers.items():
            sums = manifest.sums(key)
            buffer.checks = Stored(buffer, 0, split_sums(sums or ""), manifest.block, sums is None)

    contents.receive = receive
    return contents
