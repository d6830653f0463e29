"""Finding bytes that a file already keeps unchanged, to share in place of another copy."""

from collections.abc import Iterable, Iterator, Set
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from mmstore.errors import FormatError
from mmstore.native.commit import Committer
from mmstore.native.manifest import read_manifest
from mmstore.native.packing import LARGE
from mmstore.native.records import Extent
from mmstore.system.threads import CHUNK


class Twin(NamedTuple):
    """Sealed bytes elsewhere in the file that may equal the live extent `key`."""

    key: int
    extent: Extent
    sums: str


def in_newest_snapshot(writer: Committer) -> list[Twin]:
    """Return what the newest snapshot has under the names of the live tensors.

    A frozen tensor is in that one if it is in any.
    """
    live, end = writer.committed, writer.protocol.root.end
    if not live.snapshots:
        return []
    link = max(live.snapshots.values(), key=lambda link: link.generation)
    with suppress(FormatError):  # a damaged one has nothing to share
        saved, chain = read_manifest(writer.local, link, end)
        saved.checked_ranges(chain, end)
        names = [name for name in live.tensors if name in saved.tensors]
        pairs = {live.tensors[name].extent: saved.tensors[name].extent for name in names}
        return [
            _twin(key, saved.extents[old].start, saved.extents[old].length, sums)
            for key, old in pairs.items()
            if old in saved.extents and (sums := saved.sums(old))
        ]
    return []


def in_journal(writer: Committer) -> Iterator[Twin]:
    """Yield the base copies that have their pages to themselves, with no shadow beside them."""
    if journal := writer.committed.journal:
        for key, copies in journal.copies.items():
            if copies.base and copies.length >= LARGE:
                yield _twin(key, copies.base, copies.length, journal.base.checksums[key])


def confirmed(
    writer: Committer, candidates: Iterable[Twin], keys: Set[int], taken: Iterable[int]
) -> dict[int, Twin]:
    """Return for each of `keys` its first candidate with the very same bytes, if it has one.

    No two get the same, and none gets one that starts at an offset in `taken`.
    """
    found, starts = dict[int, Twin](), set(taken)
    ours, theirs = np.empty(CHUNK, np.uint8), np.empty(CHUNK, np.uint8)

    def is_equal(live: Extent, other: Extent) -> bool:
        for at in range(0, live.length, CHUNK) if live.start != other.start else ():
            writer.local.read_into(one := ours[: live.length - at], live.start + at)
            writer.local.read_into(two := theirs[: live.length - at], other.start + at)
            if not np.array_equal(one, two):
                return False
        return True

    for twin in candidates:
        if twin.key in keys and twin.key not in found and twin.extent.start not in starts:
            live = writer.committed.extents[twin.key]
            if live.length == twin.extent.length and is_equal(live, twin.extent):
                found[twin.key] = twin
                starts.add(twin.extent.start)
    return found


def _twin(key: int, start: int, length: int, sums: str) -> Twin:
    return Twin(key, Extent(start, length, length), sums)
