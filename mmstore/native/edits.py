"""Changing which tensors a store has: set, create, rename, delete and replace."""

from collections.abc import Iterable, Mapping, Sequence

import msgspec
import numpy as np
import xxhash

from mmstore.contents.aliasing import Packing, Storage
from mmstore.contents.table import Contents, Item
from mmstore.contents.tree import Node, TensorRef
from mmstore.copy.slabs import slabs
from mmstore.copy.write import write_packing
from mmstore.errors import LayoutError, MismatchError, UnsupportedError
from mmstore.layout.desc import Desc
from mmstore.layout.dtypes import native_order
from mmstore.layout.geometry import overlaps_itself, packed
from mmstore.native.commit import seal
from mmstore.native.in_place import check_not_lent
from mmstore.native.packing import LARGE, entries, pack
from mmstore.native.records import Entry, Extent
from mmstore.native.structure import NO_STRUCTURE, Structure
from mmstore.native.superblock import DATA_START
from mmstore.native.transaction import Transaction
from mmstore.native.writer import Writer, operation
from mmstore.system.locks import FORK_GUARD
from mmstore.system.threads import CHUNK

_PACK = 1 << 20  # small extents are packed into runs of this size, which fit ordinary holes


def put_in(writer: Writer, txn: Transaction, items: Mapping[str, Item]) -> None:
    """Bind each name to a copy of its tensor. Ties among `items` are kept."""
    for name in items:
        _check_new_name(txn, name)
    packing = Packing(items)
    keys = write_extents(writer, txn, packing, range(len(packing.sizes)))
    for name, entry in entries(packing, keys).items():
        old = txn.tensors.get(name)
        # A role belongs to the place in the network, which the name still has.
        role = entry.role or (old.role if old else None)
        txn.set_tensor(name, msgspec.structs.replace(entry, role=role))


@operation
def create(writer: Writer, txn: Transaction, name: str, desc: Desc) -> None:
    """Add a tensor of zeros, writing only where the file has held something before."""
    if overlaps_itself(desc):
        raise LayoutError(f"the elements of {desc} share memory, so it could not be written to")
    if not desc.dtype.isnative:
        desc = packed(desc, dtype=native_order(desc.dtype))
    if name in txn.tensors:
        raise MismatchError(
            f"{txn.manifest.name} already has a tensor {name!r}; delete it, or assign to it"
        )
    _check_new_name(txn, name)
    start, stale = writer.allocate(desc.nbytes) if desc.nbytes else (DATA_START, 0)
    write_zeros(writer, start, stale)
    key, extent = writer.new_key(txn), Extent(start, desc.nbytes, desc.nbytes)
    txn.add_extent(key, extent, zero_sums(desc.nbytes, txn.manifest.block))
    txn.set_tensor(name, Entry.of(desc, key, 0))


def write_zeros(writer: Writer, start: int, nbytes: int) -> None:
    """Write `nbytes` zeros at `start`, or none if that is negative."""
    zeros = np.zeros(min(max(nbytes, 0), CHUNK), np.uint8)
    for at in range(0, nbytes, CHUNK):
        writer.local.file.write(zeros[: nbytes - at], start + at)


def zero_sums(nbytes: int, block: int) -> str:
    """Return the checksums of `nbytes` zeros, joined."""
    zeros, (whole, rest) = np.zeros(min(nbytes, block), np.uint8), divmod(nbytes, block)
    sums = [xxhash.xxh3_64_hexdigest(zeros[:n].data) for n in (block, rest)]
    return sums[0] * whole + sums[1] * bool(rest)


@operation
def rename(writer: Writer, txn: Transaction, old: str, new: str) -> None:
    """Give a tensor another name, and the place in the structure that the name spells."""
    manifest = txn.manifest
    entry, refusal = manifest.entry(old), f"{manifest.name}: cannot rename {old!r} to {new!r}"
    if new == old:
        return
    if new in txn.tensors:
        raise MismatchError(
            f"{refusal}, since a tensor has that name. Delete it first; "
            "in a transaction, the two are one commit"
        )
    try:
        manifest.structure = manifest.structure.renamed(old, new)
    except UnsupportedError as error:
        raise UnsupportedError(
            f"{refusal}, since {error}. Load the file, change it, and transfer it back"
        ) from None
    txn.set_tensor(new, entry)  # first, or the extent would go with its last name
    txn.set_tensor(old, None)


@operation
def delete(writer: Writer, txn: Transaction, name: str) -> None:
    """Remove a tensor, and its key from the structure."""
    manifest = txn.manifest
    manifest.entry(name)
    if (structure := manifest.structure).has(name):
        if not structure.needs(name):
            manifest.structure = structure.without([name])
        elif structure.node == TensorRef(name):
            manifest.structure = NO_STRUCTURE
        else:
            raise UnsupportedError(
                f"{manifest.name}: {name!r} is part of a sequence or an object, which cannot "
                "do without it. Load the file, change it, and transfer it back"
            )
    txn.set_tensor(name, None)


@operation
def clear(writer: Writer, txn: Transaction) -> None:
    """Remove every tensor, with the structure around them."""
    txn.set_all({}, NO_STRUCTURE)


@operation
def change_attrs(
    writer: Writer, txn: Transaction, assigned: Mapping[str, Node], removed: Iterable[str]
) -> None:
    """Set and remove attributes of the file."""
    txn.attrs.update(assigned)
    for key in removed:
        del txn.attrs[key]


@operation
def set_tensor_attrs(
    writer: Writer, txn: Transaction, name: str, attrs: Mapping[str, Node]
) -> None:
    """Replace the attributes of a tensor."""
    entry = txn.manifest.entry(name)
    txn.tensors[name] = msgspec.structs.replace(entry, attrs=dict(attrs) or None)


@operation
def replace(
    writer: Writer,
    txn: Transaction,
    contents: Contents,
    packing: Packing,
    *,
    abandon: bool = False,
) -> None:
    """Make the store hold `contents` and nothing else, keeping the extents that already match.

    With `abandon`, writable arrays of the other extents are left behind without a `BusyError`.
    """
    old = txn.base
    kept: dict[int, int] = {}  # extent to storage; equal tensors must not come to share one
    for index, storage in enumerate(packing):
        entry = old.manifest.tensors.get(storage.members[0].name)
        if entry and entry.extent not in kept and _holds(writer, entry.extent, storage):
            kept[entry.extent] = index
    dropped = [] if abandon else [key for key in old.unsealed if key not in kept]
    check_not_lent(old, dropped, "replace the contents")
    keys = {index: key for key, index in kept.items()}
    fresh = [index for index in range(len(packing.sizes)) if index not in keys]
    keys.update(zip(fresh, write_extents(writer, txn, packing, fresh), strict=True))
    tensors = entries(packing, [keys[index] for index in range(len(keys))])
    txn.set_all(tensors, Structure.of(contents.structure))
    txn.attrs.update(contents.attrs)
    # What matched may have been written in place, and must be as safe as what was copied.
    seal(writer, txn, [key for key, state in txn.unsealed.items() if not state.loans])
    if txn.unsealed and not txn.is_changed():
        writer.flush()


def write_extents(
    writer: Writer, txn: Transaction, packing: Packing, numbers: Sequence[int]
) -> list[int]:
    """Write some storages of `packing` to new, sealed extents, and return the keys of those."""
    sizes = [packing.sizes[number] for number in numbers]
    groups = [[index] for index, size in enumerate(sizes) if size >= LARGE]
    groups.sort(key=lambda group: -sizes[group[0]])  # large ones have the fewest holes to choose
    room = 0
    for index, size in enumerate(sizes):
        if 0 < size < LARGE:
            if room <= 0:
                groups.append([])
                room = _PACK
            groups[-1].append(index)
            room -= size
    starts = dict.fromkeys(range(len(sizes)), DATA_START)
    for group in groups:
        offsets, length = pack(sizes[index] for index in group)
        base, _ = writer.allocate(length)
        starts.update((index, base + offset) for index, offset in zip(group, offsets, strict=True))
    order = sorted(starts, key=starts.__getitem__)
    placed = {numbers[index]: starts[index] for index in order}
    sums = write_packing(writer.local.file, packing, placed, txn.manifest.block, direct=True)
    keys = [writer.new_key(txn) for _ in sizes]
    for index, text in zip(order, sums, strict=True):
        txn.add_extent(keys[index], Extent(starts[index], sizes[index], sizes[index]), text)
    return keys


def _holds(writer: Writer, key: int, storage: Storage) -> bool:
    """Return whether an extent has the very bytes of `storage`."""
    extent = writer.manifest.extents.get(key)
    if extent is None or extent.length != storage.nbytes:
        return False
    with FORK_GUARD:
        buffer = writer.buffer(key)
    data, at = buffer.data, 0
    if storage.is_verbatim() and storage.source.address == buffer.address:
        return True
    for slab in slabs(storage):
        for start in range(0, slab.size, CHUNK):
            piece = slab[start : start + CHUNK]
            if not np.array_equal(piece, data[at : at + piece.size]):
                return False
            at += piece.size
    return True


def _check_new_name(txn: Transaction, name: str) -> None:
    manifest = txn.manifest
    if name in manifest.tensors:
        return
    if not (is_free := manifest.structure.has_room_for(name)):
        cause = "does not hold a mapping" if is_free is None else "has another value under that key"
        raise UnsupportedError(
            f"{manifest.name}: cannot add {name!r}, since the file {cause}. "
            "Load the file, change it, and transfer it back"
        )
