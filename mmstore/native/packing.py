"""Turning tensors into extents: which share one, what they are stored as, and where each goes."""

from collections.abc import Iterable, Mapping

from mmstore.contents.table import Item
from mmstore.copy.aliasing import Storage
from mmstore.layout.ranges import CACHE_LINE, PAGE, round_up
from mmstore.native.records import Entry

LARGE = 64 << 10  # an extent of this many bytes starts on a page


def entries(items: Mapping[str, Item], placed: Iterable[tuple[int, Storage]]) -> dict[str, Entry]:
    """Return the entries of `items`, in their order, given the number of each bundle's extent."""
    found = {
        name: Entry.of(items[name], desc, key, offset)
        for key, storage in placed
        for name, desc, offset in storage.members
    }
    return {name: found[name] for name in items}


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
