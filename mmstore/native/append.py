"""Growing a tensor along its first axis, at an amortised cost of only the new rows."""

from mmstore.buffers.base import View
from mmstore.contents.aliasing import Packing, Storage
from mmstore.contents.table import Item
from mmstore.copy.casts import Cast, check_casts
from mmstore.copy.plan import SUM
from mmstore.copy.read import digest, new_scratch
from mmstore.copy.write import Run, write_runs
from mmstore.errors import LayoutError, MismatchError
from mmstore.layout.desc import Desc, axis_order, digits, tag_strides
from mmstore.layout.geometry import check_copy, is_dense, packed, strided
from mmstore.layout.tags import Tag, parse_tag
from mmstore.native.edits import put_in, write_extents
from mmstore.native.in_place import check_blocks, check_not_lent, relocate, would_hide_damage
from mmstore.native.records import Entry, Extent
from mmstore.native.transaction import Transaction
from mmstore.native.writer import Writer, operation

_MAX_HASHERS = 1024  # tensors that can be appended to in turn without reading their last blocks
_LOSSY = "Store the tensor in a dtype that holds it, or cast the rows first with mmstore.repack"


@operation
def append(writer: Writer, txn: Transaction, name: str, rows: Item) -> None:
    """Add `rows` along the first axis, in spare capacity that doubles when it runs out."""
    if not rows.view.desc.shape:
        raise MismatchError(
            f"{txn.manifest.name}: cannot append a 0-d tensor to {name!r}; give it a first axis"
        )
    if name not in txn.tensors:
        put_in(writer, txn, {name: rows})
        return
    old = writer.item(name)
    desc, shape = old.view.desc, rows.view.desc.shape
    if len(shape) != len(desc.shape) or shape[1:] != desc.shape[1:]:
        raise MismatchError(
            f"{txn.manifest.name}: cannot append shape {shape} to {name!r} of shape "
            f"{desc.shape}; all but the first axis must be equal"
        )
    if len(digits(desc)[0]) > 1:
        raise LayoutError(
            f"{txn.manifest.name}: cannot append to {name!r}, since its first axis is "
            f"blocked in {desc}; store it in another layout"
        )
    check_copy(rows.view.desc, Desc(shape, desc.dtype))
    check_casts(txn.manifest.name, [Cast(name, rows.view, desc.dtype)], _LOSSY)
    if shape[0]:
        _extend(writer, txn, name, old, rows.view)


def _extend(writer: Writer, txn: Transaction, name: str, old: Item, rows: View) -> None:
    desc, key = old.view.desc, txn.tensors[name].extent
    count, more = desc.shape[0], rows.desc.shape[0]
    first, tail, grown = (_rows(desc, n) for n in (count, more, count + more))
    alone = txn.users[key] == 1 and desc.nbytes == txn.extents[key].length
    if not (alone and is_dense(desc) and first == desc):
        # Once, for a tensor that is tied or whose first axis is not the slowest.
        check_not_lent(txn, [key], f"append to {name!r}")
        check_blocks(writer, key, [(old.view.offset, old.view.stop)])
        (key,) = write_extents(writer, txn, Packing({name: old}, {name: first}), [0])
    extent, block = txn.extents[key], txn.manifest.block
    if key in writer.spent and not _is_room_viewed(writer, extent):
        writer.spent.discard(key)
    if grown.nbytes > extent.capacity or key in writer.spent:
        check_not_lent(txn, [key], f"append to {name!r}")
        relocate(writer, txn, key, max(grown.nbytes, 2 * extent.length, 1))
        writer.spent.discard(key)
        extent = txn.extents[key]
    sealed = key not in txn.unsealed
    if not sealed and extent.length % block:
        check_blocks(writer, key, [(extent.length - 1, extent.length)])
    run = Run.of(extent.start + extent.length, Storage(rows, tail, []))
    write_runs(writer.local.file, [run], block)
    if sealed:
        txn.checksums[key] = _extended_sums(writer, txn, key, grown.nbytes)
    else:
        txn.unsealed[key].dirty.add(extent.length // block)
    txn.extents[key] = Extent(extent.start, grown.nbytes, extent.capacity)
    txn.set_tensor(name, Entry.of(grown, key, 0, old.kind, old.role, old.attrs))


def _is_room_viewed(writer: Writer, extent: Extent) -> bool:
    """Return whether anyone still has rows of an abandoned append in the spare capacity."""
    starts, stops = writer.pins.viewed().T
    return bool(((starts == extent.start) & (stops > extent.start + extent.length)).any())


def _extended_sums(writer: Writer, txn: Transaction, key: int, length: int) -> str:
    """Return the checksums of a sealed extent whose bytes now go on to `length`."""
    extent, block, scratch = txn.extents[key], txn.manifest.block, new_scratch()
    whole, rest = divmod(extent.length, block)
    sums, hasher = txn.manifest.sums(key) or "", writer.last_hashers.pop(key, None)
    if not (rest and hasher and hasher.hexdigest() == sums[whole * SUM :]):
        hasher = digest(writer.local, extent.start + whole * block, rest, scratch)
        if rest and hasher.hexdigest() != sums[whole * SUM :]:
            raise would_hide_damage(writer, key)
    parts, at = [sums[: whole * SUM]], extent.length
    while at < length:
        piece = scratch[: min(length - at, block - at % block)]
        writer.local.read_into(piece, extent.start + at)
        hasher.update(piece.data)
        at += piece.size
        if at % block == 0:
            parts.append(hasher.hexdigest())
            hasher.reset()
    writer.last_hashers[key] = hasher
    if len(writer.last_hashers) > _MAX_HASHERS:
        del writer.last_hashers[next(iter(writer.last_hashers))]
    return "".join(parts) + (hasher.hexdigest() if length % block else "")


def _rows(desc: Desc, count: int) -> Desc:
    """Return `count` rows like those of `desc`, with the first axis slowest."""
    shape = (count, *desc.shape[1:])
    if desc.layout is None or (
        isinstance(desc.layout, str) and parse_tag(desc.layout).order[0] == 0
    ):
        return packed(desc, shape=shape)
    order = (0, *(axis for axis in axis_order(packed(desc)) if axis))
    return strided(shape, desc.dtype, tag_strides(shape, Tag(order, desc.blocks)), desc.blocks)
