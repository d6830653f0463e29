"""A copy across the bus as parts that each fit a slot. Pure."""

from collections.abc import Iterator
from typing import NamedTuple

from mmstore.layout.desc import Desc
from mmstore.layout.geometry import is_dense, packed, strided
from mmstore.memory.copying import is_byte_copy
from mmstore.memory.cutting import pieces
from mmstore.memory.view import View


class Part(NamedTuple):
    """Matching parts of a source and a target, and the `form` in which they cross the bus."""

    source: View
    form: Desc
    target: View


def is_elementwise(old: Desc, new: Desc) -> bool:
    """Return whether both have the same elements in the same places, and nothing else."""
    if old == new or old.shape != new.shape:
        return is_byte_copy(old, new)
    return is_dense(old) and is_byte_copy(packed(old, dtype=new.dtype), new)


def parts(source: View, target: View, limit: int, *, as_source: bool) -> Iterator[Part]:
    """Yield parts whose form is that of the source or else the target, in at most `limit` bytes."""
    lead, other = (source, target) if as_source else (target, source)
    if not lead.desc.nbytes:
        return
    if is_elementwise(source.desc, target.desc):
        cuts = _runs(lead, other, limit)
    else:
        cuts = pieces(lead, other, limit, in_order=False)
    for part, counterpart in cuts:
        form = packed(part.desc)
        yield Part(part, form, counterpart) if as_source else Part(counterpart, form, part)


def _runs(lead: View, other: View, limit: int) -> Iterator[tuple[View, View]]:
    """Cut at every `limit` bytes of `lead`, which is where a file has its checksums."""
    ours, theirs = lead.desc.dtype, other.desc.dtype
    count, step = lead.desc.nbytes // ours.itemsize, limit // ours.itemsize
    for at in range(0, count, step):
        shape = (min(step, count - at),)
        yield (
            View(strided(shape, ours, (1,)), lead.memory, lead.offset + at * ours.itemsize),
            View(strided(shape, theirs, (1,)), other.memory, other.offset + at * theirs.itemsize),
        )
