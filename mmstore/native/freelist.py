"""The freelist, which is never stored: a page is free if no commit, snapshot or reader has it."""

import bisect
import errno
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import numpy as np

from mmstore.errors import FormatError
from mmstore.files.local import LocalFile
from mmstore.layout.dtypes import Array
from mmstore.layout.ranges import PAGE, Range, as_ranges, gaps, merged, round_up
from mmstore.native.manifest import link_ranges, read_manifest
from mmstore.native.superblock import DATA_START, Link
from mmstore.system.file import File
from mmstore.system.locks import FOREVER

InUse: TypeAlias = Callable[[], Array]

# A scan takes time for every range in use, so the file may grow by this much for each between
# scans. That makes the cost per byte written constant.
_BYTES_PER_RANGE = 128
# Rewriting a store needs room for two copies. Within that, records leave large holes whole.
_ROOMY, _LARGE_HOLE = 2.1, 16


class Freelist:
    """Hands out whole pages of a file, with disk space reserved for them.

    A page that was free at a scan stays free, since a reader who comes later reads a later root.
    """

    def __init__(self, file: File, end: int) -> None:
        self.file = file
        self._size = file.size()
        self._holes: list[tuple[int, int]] = []  # (size, start), smallest first
        self._tail = round_up(self._size, PAGE)  # all is free from here on, in the file or past it
        self._taken: list[Range] = []
        self._scanned = False
        self._wait = 0  # bytes of growth until the next scan
        self._used = 0
        self._packs_low = False
        self.end = end

    def allocate(self, nbytes: int, in_use: InUse, *, record: bool = False) -> tuple[int, int]:
        """Return where `nbytes` can be written, and how many of them may hold old data."""
        size = round_up(nbytes, PAGE)
        if self._fit(size) is None and self._wait <= size and not self._scanned:
            self._scan(in_use())
        old_size = self._size
        roomy = self._tail + size <= _ROOMY * self._used and not self._packs_low
        try:
            start = self._take(size, nbytes, _LARGE_HOLE * size if record and roomy else FOREVER)
        except OSError as error:
            if error.errno != errno.ENOSPC:
                raise
            self._size = self.file.size()
            self._scan(in_use())
            start = self._take(size, nbytes, FOREVER)
        return start, max(0, min(nbytes, old_size - start))

    def pack_low(self, in_use: Array) -> None:
        """Until `settle`, hand out the first hole that fits, and not the smallest."""
        self._scan(in_use)
        self._packs_low = True

    def next_start(self, nbytes: int) -> int:
        """Return where `allocate` would put `nbytes`, going by the last scan."""
        index = self._fit(round_up(nbytes, PAGE))
        return self._tail if index is None else self._holes[index][1]

    def extend(self, stop: int, least: int, most: int, in_use: InUse) -> int:
        """Take the free bytes from `stop` up to `most`, if they reach `least`. Return their end."""
        if least > self.end:  # data there could pass for the root of another network
            return stop
        used = np.concatenate([ranges := in_use(), as_ranges(self._taken)])
        following = used[(used[:, 1] > stop) & (used[:, 1] > used[:, 0]), 0]
        if (limit := int(following.min(initial=min(most, self.end)))) < least:
            return stop
        self.file.reserve(stop, limit - stop)
        self._taken.append((stop, limit))
        self._scan(ranges)  # since a hole may have had them
        return limit

    def highest(self) -> int:
        """Return where the file will end if what has been allocated is committed."""
        return max([self.end, *(stop for _, stop in self._taken)])

    def settle(self, end: int) -> None:
        """Forget the allocations of a commit that is now in the manifest, or was abandoned."""
        self.end, self._taken, self._scanned, self._packs_low = end, [], False, False

    def trim(self, held: InUse) -> None:
        """Give back what abandoned commits left past the end, unless someone views it."""
        if self.file.size() > self.end and (keep := int(held().max(initial=self.end))) < FOREVER:
            try:
                self.file.truncate(size := min(keep, self.file.size()))
            except OSError as error:
                if error.errno != errno.EBUSY:
                    raise
                return  # Windows shrinks no file that is mapped, so that is left to a later writer
            self._size = size
            self._holes, self._tail, self._wait = [], round_up(self._size, PAGE), 0

    def _fit(self, size: int) -> int | None:
        index = bisect.bisect_left(self._holes, (size, 0))
        if self._packs_low:
            return min(
                range(index, len(self._holes)), key=lambda i: self._holes[i][1], default=None
            )
        return index if index < len(self._holes) else None

    def _take(self, size: int, nbytes: int, largest_hole: int) -> int:
        index = self._fit(size)
        # Nothing starts at `end`: a root there means that another network follows this one.
        room, start = (0, self.end) if index is None else self._holes[index]
        if index is not None and room <= largest_hole and start != self.end:
            self.file.reserve(start, nbytes)
            del self._holes[index]
            if room > size:
                bisect.insort(self._holes, (room - size, start + size))
        else:
            start = self._tail + PAGE * (self._tail == self.end)
            self.file.reserve(start, nbytes)
            self._tail = start + size
            self._wait -= size
        self._size = max(self._size, start + nbytes)
        self._taken.append((start, start + nbytes))
        return start

    def _scan(self, in_use: Array) -> None:
        used = np.concatenate([in_use, as_ranges(self._taken)]).clip(0, self._size)
        used = used[used[:, 0] < used[:, 1]]
        pages = np.column_stack([used[:, 0] // PAGE * PAGE, -(-used[:, 1] // PAGE) * PAGE])
        self._tail = int(pages.max(initial=DATA_START))
        free = gaps(merged(pages), DATA_START, self._tail).tolist()
        self._holes = sorted((stop - start, start) for start, stop in free)
        self._used = self._tail - sum(size for size, _ in self._holes)
        self._scanned, self._wait = True, _BYTES_PER_RANGE * len(used)


class SnapshotRanges(NamedTuple):
    """The bytes that a snapshot needs, and the starts of its extents."""

    ranges: Array
    starts: Array


def scan_snapshot(local: LocalFile, link: Link, end: int) -> SnapshotRanges:
    """Return what the snapshot at `link` needs, in a file whose data stops at `end`."""
    try:
        manifest, chain = read_manifest(local, link, end)
        extents = manifest.checked_ranges(chain, end)
    except FormatError:
        # Nobody can tell what it needs, so nothing is reused until it is dropped.
        return SnapshotRanges(as_ranges([(0, end)]), np.zeros(1, np.int64))
    ranges = merged(np.concatenate([extents, link_ranges(chain)]))
    return SnapshotRanges(ranges, np.sort(np.append(extents[:, 0], 0)))
