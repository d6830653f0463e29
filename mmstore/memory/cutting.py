"""Cutting tensors of one shape into parts that fit a buffer, and never through a block.

`pieces` follows the order of one layout, for a copy that writes or reads it as a stream.
`compact_boxes` favours none, for a reader that seeks in all of them.
"""

import math
from collections.abc import Iterator, Sequence
from typing import TypeAlias

from mmstore.layout.desc import Desc, axis_order, digits
from mmstore.layout.geometry import packed
from mmstore.layout.tags import block_size
from mmstore.memory.indexing import Basic, subview
from mmstore.memory.view import View

Box: TypeAlias = tuple[range, ...]

SLAB = 32 << 20  # bytes converted at a time, where no smaller buffer sets the limit


def pieces(lead: View, other: View, limit: int, *, in_order: bool) -> Iterator[tuple[View, View]]:
    """Yield matching parts of two views of one shape, each at most `limit` bytes of `lead` packed.

    Cuts go through the slowest axes of `lead` first, and never through a block, so a part that is
    nothing but blocks may be larger. `in_order` forbids passing over an axis that cannot be cut:
    the parts of a dense `lead` then follow each other in its memory.
    """
    nbytes, places = packed(lead.desc).nbytes, digits(lead.desc)
    for axis in axis_order(lead.desc) if nbytes > limit else ():
        if places[axis][-1].size > 1:
            if parts := _cut(lead, other, axis, nbytes, limit):
                for part, counterpart in parts:
                    yield from pieces(part, counterpart, limit, in_order=in_order)
                return
            if in_order:
                break
    yield lead, other


def compact_boxes(descs: Sequence[Desc], limit: int) -> Iterator[Box]:
    """Yield boxes that are compact in each layout, and at most `limit` bytes if blocks allow."""
    whole = tuple(map(range, descs[0].shape))
    count = limit // max(desc.dtype.itemsize for desc in descs)
    pending = [whole] if all(whole) else []
    while pending:
        box = pending.pop()
        if math.prod(map(len, box)) > count and (both := halves(box, descs)):
            pending += reversed(both)
        else:
            yield box


def halves(box: Box, descs: Sequence[Desc]) -> tuple[Box, Box] | None:
    """Cut across the axis that leaves the longest runs in the worst layout, if any can be cut."""

    def reach(axis: int) -> float:
        steps = [abs(desc.strides[axis]) / block_size(desc.blocks, axis) for desc in descs]
        return min(steps) * len(box[axis])

    axes = [axis for axis, cut in enumerate(box) if len(cut) > _unit(descs, axis)]
    if not axes:
        return None
    axis = max(axes, key=reach)
    before, cut, after, unit = box[:axis], box[axis], box[axis + 1 :], _unit(descs, axis)
    middle = -(-len(cut) // unit) // 2 * unit
    return (*before, cut[:middle], *after), (*before, cut[middle:], *after)


def _cut(lead: View, other: View, axis: int, nbytes: int, limit: int) -> list[tuple[View, View]]:
    shape = lead.desc.shape
    unit = _unit((lead.desc, other.desc), axis)
    # Equal parts but for the last, so that they share a plan.
    step = unit * max(1, limit * lead.desc.padded_shape[axis] // (nbytes * unit))
    parts = []
    for start in range(0, shape[axis], step) if step < shape[axis] else ():
        basic: Basic = [range(n) for n in shape]
        basic[axis] = range(start, min(start + step, shape[axis]))
        part, counterpart = subview(lead, basic), subview(other, basic)
        if part is None or counterpart is None:
            return []
        parts.append((part, counterpart))
    return parts


def _unit(descs: Sequence[Desc], axis: int) -> int:
    """Return the fewest indices of `axis` that are whole blocks in every layout."""
    return math.lcm(*[block_size(desc.blocks, axis) for desc in descs])
