"""Turning tensors into extents: which share one, what they are stored as, and where each goes."""

from collections.abc import Iterable, Mapping

from mmstore.layout.dtypes import DType, native_order
from mmstore.memory.contents import Item
from mmstore.memory.files import PAGE, round_up
from mmstore.memory.ties import Bundle, bundles
from mmstore.memory.view import CACHE_LINE
from mmstore.native.records import Entry

LARGE = 64 << 10  # an extent of this many bytes starts on a page


def stored_dtype(item: Item) -> DType:
    """Return the dtype of `item` in a copy."""
    return native_order(item.view.desc.dtype if item.cast is None else item.cast)


def to_bundles(items: Mapping[str, Item]) -> list[Bundle]:
    """Return the contents of each extent that `items` need."""
    views = {name: item.view for name, item in items.items()}
    return bundles(views, {name: stored_dtype(item) for name, item in items.items()}, {})


def entries(items: Mapping[str, Item], placed: Iterable[tuple[int, Bundle]]) -> dict[str, Entry]:
    """Return the entries of `items`, in their order, given the number of each bundle's extent."""
    found = {
        name: Entry.of(items[name], desc, key, offset)
        for key, bundle in placed
        for name, desc, offset in bundle.members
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
