"""Growing a tensor along its first axis, at an amortised cost of only the new rows."""

from mmstore.errors import LayoutError, MismatchError
from mmstore.layout.desc import Desc, axis_order, digits, tag_strides
from mmstore.layout.geometry import is_dense, packed, strided
from mmstore.layout.tags import Tag, parse_tag
from mmstore.memory.contents import Item
from mmstore.memory.copying import check_copy
from mmstore.memory.reading import digest, new_scratch
from mmstore.memory.ties import Bundle
from mmstore.memory.view import View
from mmstore.memory.writing import Run, write_runs
from mmstore.native.draft import Draft
from mmstore.native.edits import put, write_extents
from mmstore.native.in_place import check_blocks, check_not_lent, known_sums, relocate
from mmstore.native.records import Entry, Extent
from mmstore.native.writer import Writer


def append(writer: Writer, name: str, rows: Item) -> None:
    """Add `rows` along the first axis, in spare capacity that doubles when it runs out."""
    with writer.editing() as draft:
        if not rows.view.desc.shape:
            raise MismatchError(f"cannot append a 0-d tensor to {name!r}; give it a first axis")
        if name not in draft.tensors:
            put(writer, {name: rows})
            return
        old = writer.item(name)
        desc, shape = old.view.desc, rows.view.desc.shape
        if len(shape) != len(desc.shape) or shape[1:] != desc.shape[1:]:
            raise MismatchError(
                f"{draft.manifest.name}: cannot append shape {shape} to {name!r} of shape "
                f"{desc.shape}; all but the first axis must be equal"
            )
        if len(digits(desc)[0]) > 1:
            raise LayoutError(
                f"{draft.manifest.name}: cannot append to {name!r}, since its first axis is "
                f"blocked in {desc}; store it in another layout"
            )
        check_copy(rows.view.desc, Desc(shape, desc.dtype))
        if shape[0]:
            _extend(writer, draft, name, old, rows.view)


def _extend(writer: Writer, draft: Draft, name: str, old: Item, rows: View) -> None:
    desc, key = old.view.desc, draft.tensors[name].extent
    count, more = desc.shape[0], rows.desc.shape[0]
    first, tail, grown = (_rows(desc, n) for n in (count, more, count + more))
    alone = draft.users[key] == 1 and desc.nbytes == draft.extents[key].length
    if not (alone and is_dense(desc) and first == desc):
        # Once, for a tensor that is tied or whose first axis is not the slowest.
        check_not_lent(draft, [key], f"append to {name!r}")
        check_blocks(writer, key, [(old.view.offset, old.view.stop)])
        (key,) = write_extents(writer, draft, [Bundle(old.view, first, [])])
    extent, block = draft.extents[key], draft.manifest.block
    if grown.nbytes > extent.capacity or key in writer.spent:
        check_not_lent(draft, [key], f"append to {name!r}")
        relocate(writer, draft, key, max(grown.nbytes, 2 * extent.length, 1))
        writer.spent.discard(key)
        extent = draft.extents[key]
    whole, rest = divmod(extent.length, block)
    check_blocks(writer, key, [(extent.length - rest, extent.length)] if rest else [])
    sums = list(known_sums(draft, key)[:whole])
    run = Run(extent.start + extent.length, tail.nbytes, Bundle(rows, tail, []).slabs)
    write_runs(writer.image.file, [run], block)
    draft.extents[key] = Extent(extent.start, grown.nbytes, extent.capacity)
    if key in draft.exposed:
        draft.exposed[key].dirty.add(whole)
    else:
        scratch = new_scratch()
        for at in range(whole * block, grown.nbytes, block):
            nbytes = min(block, grown.nbytes - at)
            sums.append(digest(writer.image, extent.start + at, nbytes, scratch).hexdigest())
        draft.checksums[key] = "".join(filter(None, sums))
    draft.set_tensor(name, Entry.of(old, grown, key, 0))


def _rows(desc: Desc, count: int) -> Desc:
    """Return `count` rows like those of `desc`, with the first axis slowest."""
    shape = (count, *desc.shape[1:])
    if desc.layout is None or (
        isinstance(desc.layout, str) and parse_tag(desc.layout).order[0] == 0
    ):
        return packed(desc, shape=shape)
    order = (0, *(axis for axis in axis_order(packed(desc)) if axis))
    return strided(shape, desc.dtype, tag_strides(shape, Tag(order, desc.blocks)), desc.blocks)
