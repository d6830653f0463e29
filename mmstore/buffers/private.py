"""Bytes for a user that ignores read-only flags, as torch does: each loan gets pages of its own."""

import bisect
import errno
import weakref
from collections import deque

import numpy as np

from mmstore.buffers.base import Buffer, View
from mmstore.buffers.devices import aligned_bytes
from mmstore.buffers.mapped import FileBuffer, is_misaligned, realign
from mmstore.layout.dtypes import Array
from mmstore.system import backend
from mmstore.system.locks import FORK_GUARD
from mmstore.system.mmap import PAGE_SIZE, Loan, mapping_count

# Linux allows a process 65,530 mappings. With this many alive, loans share them or are copies.
_PLENTY = 1024
_SMALL = 2 * PAGE_SIZE  # bytes that are copied then, since they share pages with their neighbours
_LOANS_PER_LANE = 256  # which bounds the written pages that a lane keeps for loans that are gone
_LANES = 4  # a row shares pages with two others, so three lanes have room for rows in any order


class _Lane:
    """A private mapping of a whole buffer, for loans that have no page in common."""

    def __init__(self, start: int, mapping: object) -> None:
        self.start, self._mapping = start, mapping
        self._edges: list[int] = []  # the first page of each loan, and the one after its last

    def take(self, start: int, stop: int) -> bool:
        """Reserve the pages of some bytes for good, or return `False` if there is no room."""
        first, last = (self.start + start) // PAGE_SIZE, -(-(self.start + stop) // PAGE_SIZE)
        edges = self._edges
        at = bisect.bisect(edges, first)
        if at % 2 or (at < len(edges) and edges[at] < last) or len(edges) >= 2 * _LOANS_PER_LANE:
            return False
        edges[at:at] = first, last
        return True


_lanes: "weakref.WeakKeyDictionary[Buffer, deque[weakref.ref[_Lane]]]" = weakref.WeakKeyDictionary()


def lend_unguarded(view: View) -> Array:
    """Return the bytes of `view`, always writable.

    If its buffer is read-only they start as the buffer's, and nothing else sees a write to them.
    They are then aligned too. Any others are if that can be done without losing a write.
    """
    buffer, start, stop = view.buffer, view.offset, view.stop
    if not buffer.why_read_only():
        realign(view, is_fresh=False)
        if (data := buffer.lend(start, stop)).flags.writeable:
            return data
    buffer = buffer.follow()
    if is_misaligned(view):
        if isinstance(buffer, FileBuffer) and buffer.local.mode == "r":
            return buffer.read_aligned(start, stop)
    elif start < stop and (found := _mapped(buffer, start, stop)):
        # The buffer keeps the bytes pinned, which a page that was never written still shows.
        return np.asarray(Loan(found[0], stop - start, (found[1], buffer), writable=True))
    np.copyto(data := aligned_bytes(stop - start), buffer.data[start:stop])
    return data


def _mapped(buffer: Buffer, start: int, stop: int) -> tuple[int, object] | None:
    try:
        if mapping_count() < _PLENTY:
            return buffer.map_privately(start, stop)
        if stop - start <= _SMALL:
            return None
        if not backend.mappings_follow_files:  # then a lane could show what the file had before
            return buffer.map_privately(start, stop)
        return _in_a_lane(buffer, start, stop)
    except OSError as error:
        if error.errno != errno.ENOMEM:  # no mappings are left, or no addresses
            raise
    return None


def _in_a_lane(buffer: Buffer, start: int, stop: int) -> tuple[int, object] | None:
    with FORK_GUARD:
        lanes = _lanes.setdefault(buffer, deque(maxlen=_LANES))
        for reference in tuple(lanes):
            if (lane := reference()) and lane.take(start, stop):
                return lane.start + start, lane
    if not (whole := buffer.map_privately(0, buffer.nbytes)):
        return None
    lane = _Lane(*whole)
    lane.take(start, stop)
    lanes.append(weakref.ref(lane))
    return lane.start + start, lane
