"""Cutting a copy into pieces that each fit a buffer."""

import math
from collections.abc import Iterator

from mmstore.layout.desc import Desc, axis_order, digits
from mmstore.layout.geometry import packed
from mmstore.memory.indexing import Basic, subview
from mmstore.memory.view import View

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


def _cut(lead: View, other: View, axis: int, nbytes: int, limit: int) -> list[tuple[View, View]]:
    shape = lead.desc.shape
    unit = math.lcm(_block(lead.desc, axis), _block(other.desc, axis))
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


def _block(desc: Desc, axis: int) -> int:
    return math.prod(size for blocked, size in desc.blocks if blocked == axis)
