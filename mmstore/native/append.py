"""Changing a tensor's first axis, at an amortised cost of only the new rows."""

from mmstore.buffers.base import View
from mmstore.buffers.lazy import check_not_refused
from mmstore.buffers.slicing import subview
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
from mmstore.native.commit import seal
from mmstore.native.edits import put_in, write_extents, write_zeros, zero_sums
from mmstore.native.in_place import check_blocks, check_not_lent, relocate, would_hide_damage
from mmstore.native.packing import LARGE
from mmstore.native.records import Entry, Extent
from mmstore.native.superblock import DATA_START
from mmstore.native.transaction import Transaction, UnsealedExtent, known_sums
from mmstore.native.writer import Writer, operation

_MAX_HASHERS = 1024  # tensors that can be appended to in turn without reading their last blocks
_BYTES_PER_LOOK = 256  # that can be copied in the time that it takes to look at one extent
_LOSSY = "Store the tensor in a dtype that holds it, or cast the rows first with mmstore.repack"


@operation
def append(writer: Writer, txn: Transaction, name: str, rows: Item) -> None:
    """Add `rows` along the first axis, in spare capacity that doubles when it runs out.

    A scalar counts as a vector of one element.
    """
    given = rows.view.desc.shape
    if not given:
        rows = rows._replace(view=rows.view._replace(desc=Desc(1, rows.view.desc.dtype)))
    if name not in txn.tensors:
        put_in(writer, txn, {name: rows})
        return
    old, action = writer.item(name), f"append to {name!r}"
    check_not_refused(old.view.buffer)
    desc, shape = old.view.desc, rows.view.desc.shape
    _check_first_axis(txn, desc, action)
    if shape[1:] != desc.shape[1:]:
        # Taking a bare row would be a trap: under a new name, it would start a vector.
        remedy = "; for one row, pass [row] or row[None]" if given == desc.shape[1:] else ""
        raise MismatchError(
            f"{txn.manifest.name}: cannot append shape {given} to {name!r} of shape "
            f"{desc.shape}, since all but the first axis must be equal{remedy}"
        )
    check_copy(rows.view.desc, Desc(shape, desc.dtype))
    check_casts(txn.manifest.name, [Cast(name, rows.view, desc.dtype)], _LOSSY)
    if shape[0]:
        _grow(writer, txn, name, desc.shape[0] + shape[0], rows.view, action)


@operation
def resize(writer: Writer, txn: Transaction, name: str, count: int) -> None:
    """Give the first axis `count` rows, by dropping the last ones or by adding zeros."""
    desc, action = txn.manifest.desc(name), f"resize {name!r}"
    if desc.shape[:1] == (count,):
        return
    _check_first_axis(txn, desc, action)
    if count > desc.shape[0]:
        _grow(writer, txn, name, count, None, action)
    else:
        _shrink(writer, txn, name, count, action)


def _check_first_axis(txn: Transaction, desc: Desc, action: str) -> None:
    if not desc.shape:
        raise MismatchError(
            f"{txn.manifest.name}: cannot {action}, since it is 0-d; assign it with a first axis"
        )
    if len(digits(desc)[0]) > 1:
        raise LayoutError(
            f"{txn.manifest.name}: cannot {action}, since its first axis is "
            f"blocked in {desc}; store it in another layout"
        )


def _grow(
    writer: Writer, txn: Transaction, name: str, count: int, rows: View | None, action: str
) -> None:
    """Bring a tensor to `count` rows by adding `rows`, or zeros."""
    old, key = writer.item(name), txn.tensors[name].extent
    desc = old.view.desc
    first, grown = _rows(desc, desc.shape[0]), _rows(desc, count)
    alone = txn.users[key] == 1 and desc.nbytes == txn.extents[key].length
    if not (alone and is_dense(desc) and first == desc):
        # Once, for a tensor that is tied or whose first axis is not the slowest.
        key = _copy(writer, txn, name, old.view, first, action)
    extent, block = txn.extents[key], txn.manifest.block
    used = writer.local.file.size() if rows is None else 0  # what the file gains is zeros already
    if key in writer.spent and not _is_room_viewed(writer, extent):
        writer.spent.discard(key)
    capacity = max(grown.nbytes, 2 * extent.length, 1)
    # As after a shrink. Looking takes time for every extent, so a small one is just copied.
    is_worth_looking = extent.length >= max(LARGE, _BYTES_PER_LOOK * len(writer.committed.extents))
    if grown.nbytes > extent.capacity and key not in writer.spent and is_worth_looking:
        extent = writer.widened(extent, grown.nbytes, capacity)
    if grown.nbytes > extent.capacity or key in writer.spent:
        check_not_lent(txn, [key], action)
        relocate(writer, txn, key, capacity)
        writer.spent.discard(key)
        extent = txn.extents[key]
    sealed, end = key not in txn.unsealed, extent.start + extent.length
    if not sealed and extent.length % block:
        check_blocks(writer, key, [(extent.length - 1, extent.length)])
    if rows is None:
        write_zeros(writer, end, min(extent.start + grown.nbytes, used) - end)
    else:
        tail = _rows(desc, rows.desc.shape[0])
        write_runs(writer.local.file, [Run.of(end, Storage(rows, tail, []))], block)
    if sealed:
        txn.checksums[key] = _extended_sums(writer, txn, key, grown.nbytes, zeros=rows is None)
    else:
        txn.unsealed[key].dirty.add(extent.length // block)
    txn.extents[key] = Extent(extent.start, grown.nbytes, extent.capacity)
    _rebind(txn, name, grown, key)


def _shrink(writer: Writer, txn: Transaction, name: str, count: int, action: str) -> None:
    entry = txn.tensors[name]
    desc, key = entry.desc(), entry.extent
    shape = (count, *desc.shape[1:])
    is_prefix = is_dense(desc) and _rows(desc, desc.shape[0]) == desc
    # Even a read-only loan could be written to, which must not void the new checksums.
    is_lent = key in txn.unsealed and txn.unsealed[key].loans
    if is_prefix and txn.users[key] == 1 and not (entry.offset or is_lent):
        kept = _rows(desc, count)
        _rebind(txn, name, kept, _truncated(writer, txn, key, kept.nbytes, action))
        return
    head = subview(writer.item(name).view, list(map(range, shape)))
    assert head is not None  # the first axis has no blocks to cut through
    if txn.users[key] > 1:  # the others need these bytes anyway, so the rows that stay stay tied
        _rebind(txn, name, _rows(desc, count) if is_prefix else head.desc, key, head.offset)
    else:
        kept = packed(desc, shape=shape)
        _rebind(txn, name, kept, _copy(writer, txn, name, head, kept, action))


def _truncated(writer: Writer, txn: Transaction, key: int, length: int, action: str) -> int:
    """Return a new, sealed extent that is the first `length` bytes of another, where they are.

    It has a new number, since the tensors that have the old one keep their rows. It has no spare
    capacity, since those, a snapshot or a reader may see the rest, even under a later writer.
    """
    check_not_lent(txn, [key], action)
    start, new = txn.extents[key].start if length else DATA_START, writer.new_key(txn)
    whole, rest = divmod(length, txn.manifest.block)
    sums = known_sums(txn, key)[:whole]
    if length and (writer.pins.viewed()[:, 0] == start).any():
        writer.revived[new] = start
    if rest:
        check_blocks(writer, key, [(length - 1, length)])
    txn.extents[new] = Extent(start, length, length)
    dirty = {index for index, text in enumerate(sums) if text is None}
    txn.unsealed[new] = UnsealedExtent("".join([text or "0" * SUM for text in sums]), dirty)
    seal(writer, txn, [new])
    return new


def _copy(writer: Writer, txn: Transaction, name: str, view: View, desc: Desc, action: str) -> int:
    """Return a new extent that has `view`, which is all or part of tensor `name`, as `desc`."""
    key = txn.tensors[name].extent
    check_not_lent(txn, [key], action)
    check_blocks(writer, key, [(view.offset, view.stop)])
    return write_extents(writer, txn, Packing({name: Item(view)}, {name: desc}), [0])[0]


def _rebind(txn: Transaction, name: str, desc: Desc, key: int, offset: int = 0) -> None:
    old = txn.tensors[name]
    txn.set_tensor(name, Entry.of(desc, key, offset, old.kind, old.role, old.attrs))


def _is_room_viewed(writer: Writer, extent: Extent) -> bool:
    """Return whether anyone still has rows of an abandoned append in the spare capacity."""
    starts, stops = writer.pins.viewed().T
    return bool(((starts == extent.start) & (stops > extent.start + extent.length)).any())


def _extended_sums(writer: Writer, txn: Transaction, key: int, length: int, *, zeros: bool) -> str:
    """Return the checksums of a sealed extent that goes on to `length`, perhaps with `zeros`."""
    extent, block, scratch = txn.extents[key], txn.manifest.block, new_scratch()
    whole, rest = divmod(extent.length, block)
    sums, hasher = txn.manifest.sums(key) or "", writer.last_hashers.pop(key, None)
    if not (rest and hasher and hasher.hexdigest() == sums[whole * SUM :]):
        hasher = digest(writer.local, extent.start + whole * block, rest, scratch)
        if rest and hasher.hexdigest() != sums[whole * SUM :]:
            raise would_hide_damage(writer, key)
    parts, at = [sums[: whole * SUM]], extent.length
    if zeros:
        scratch[: length - at] = 0
    while at < length:
        if zeros and at % block == 0 and (skipped := (length - at) // block * block):
            parts.append(zero_sums(skipped, block))
            at += skipped
            continue
        piece = scratch[: min(length - at, block - at % block)]
        if not zeros:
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
