"""Turning tensors into extents: which share one, what they are stored as, and where each goes."""

from collections.abc import Iterable, Sequence

from mmstore.contents.aliasing import Packing
from mmstore.layout.ranges import CACHE_LINE, PAGE, round_up
from mmstore.native.records import Entry

LARGE = 64 << 10  # an extent of this many bytes starts on a page


def entries(packing: Packing, keys: Sequence[int]) -> dict[str, Entry]:
    """Return the entry of each tensor, given the number of each storage's extent."""
    table = packing.table
    columns = packing.descs, packing.numbers, packing.offsets, table.kinds, table.roles, table.attrs
    return {
        name: Entry.of(desc, keys[number], offset, kind, role, attrs)
        for name, desc, number, offset, kind, role, attrs in zip(table.names, *columns, strict=True)
    }


def pack(sizes: Iterable[int]) -> tuple[list[int], int]:
    """Return the offset of each extent from the start of a page, and where the last one ends.

    >>> pack([10, 100, LARGE])
    ([0, 64, 4096], 69632)
    """
    offsets, end = [], 0
    for size in sizes:
        offsets.append(round_up(end, PAGE if size >= LARGE else CACHE_LINE))
        end = offsets[-1] + size
    return offsets, end
