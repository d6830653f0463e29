"""Taking one whole commit from the journal of a trainer that goes on writing.

What is as it was at the last flush is mapped from its base copy, which the trainer leaves alone
for a follower. The rest is copied to the heap, and counts only if the commit's checksums hold.
"""

import dataclasses
import time
from collections.abc import Set

from mmstore.buffers.base import Buffer, Stored
from mmstore.buffers.devices import aligned_bytes
from mmstore.copy.read import read_blocks
from mmstore.errors import CorruptError, listing
from mmstore.files.local import LocalFile
from mmstore.layout.dtypes import Array
from mmstore.layout.ranges import PAGE
from mmstore.native.journal import (
    MODULUS,
    Place,
    base_place,
    entries_of,
    manifest_of,
    newest_instant,
    newest_sequence,
)
from mmstore.native.manifest import Manifest, split_sums
from mmstore.native.pages import page_total
from mmstore.native.reader import Resolved, read_root
from mmstore.native.records import Extent, Instant, invalid
from mmstore.native.superblock import Root
from mmstore.system.mmap import borrow
from mmstore.system.process import physical_memory

# A trainer that overtakes the copy this often, and for this long, is too fast to follow.
_TRIES, _SECONDS = 3, 2.0

Copies = dict[tuple[int, str], Buffer]  # by the extent's number and its checksums


class _Changing(Buffer):
    """Bytes of a file that may have the checksums in `stored` just now."""

    __slots__ = ("_nbytes", "_stored")

    def __init__(self, stored: Stored, nbytes: int) -> None:
        self._stored, self._nbytes = stored, nbytes

    @property
    def nbytes(self) -> int:
        return self._nbytes

    def stored(self) -> Stored:
        return self._stored


class Catcher:
    """Gets the `wanted` tensors of the newest commit, in as many tries as that takes.

    It uses `earlier` copies again where it can. After a call, `copies` has those of the commit,
    and `loose` the extents that were not wanted, which are left as the trainer is writing them.
    """

    def __init__(self, wanted: Set[str], earlier: Copies) -> None:
        self.wanted, self.copies, self.loose = wanted, Copies(), set[int]()
        self.is_outrun = False  # whether it has had to settle for the last flush
        self._earlier = earlier
        self._spaces: dict[int, Array] = {}
        self._filled: dict[int, str] = {}  # the checksums of what each space has, if it is whole
        self._misses, self._deadline = 0, time.monotonic() + _SECONDS

    def __call__(self, local: LocalFile, root: Root, live: Manifest) -> Resolved | None:
        """Return the newest commit, or `None` if `root` is out of date. All must be pinned."""
        journal = live.journal
        assert journal
        while not self.is_outrun:
            sequence, instant = newest_instant(local, journal)
            if read_root(local) != root:  # then the slots or the shadows may be elsewhere
                self._miss()
                return None
            entries = entries_of(instant, live.name)
            keys = {entry.extent for name, entry in entries.items() if name in self.wanted}
            if not (failed := self._copy(local, live, instant, keys)):
                if not self.is_outrun:
                    return self._resolved(live, instant, sequence)
            elif newest_sequence(local, journal) == sequence and read_root(local) == root:
                names = [name for name, entry in entries.items() if entry.extent in failed]
                raise CorruptError(
                    f"{live.name}: the checksum of the last commit does not match for "
                    f"{listing(names)}. Another thread of the trainer may have written during it"
                )
            self._miss()
        self.copies = {}
        return self._resolved(live, journal.base, 0)

    def _miss(self) -> None:
        self._misses += 1
        self.is_outrun |= self._misses >= _TRIES and time.monotonic() > self._deadline

    def _copy(self, local: LocalFile, live: Manifest, instant: Instant, keys: set[int]) -> set[int]:
        """Set `copies` to those of `keys` that are not in the base, and return any that fail."""
        journal = live.journal
        assert journal
        expected = {
            key: text
            for key, text in (instant.checksums | instant.totals).items()
            if key in keys and not base_place(journal, instant, key)
        }
        if sum([journal.copies[key].length for key in expected]) > physical_memory() // 2:
            self.is_outrun = True
            return set()
        new = {key for key, text in expected.items() if (key, text) not in self._earlier}
        lacking = {key for key in new if self._filled.get(key) != expected[key]}
        # The live bytes are the commit's until the shadow is, so one of these reads is in time.
        for is_live in (False, True, False):
            sources = {}
            for key in lacking:
                copies, extent = journal.copies[key], live.extents.get(key)
                start = copies.shadow
                if is_live:
                    start = extent.start if extent and extent.length == copies.length else 0
                if start:
                    sums = split_sums(instant.checksums.get(key, ""))
                    if key not in instant.totals and len(sums) != -(-copies.length // live.block):
                        raise invalid(live.name, f"extent {key} has the wrong number of checksums")
                    sources[key] = _Changing(Stored(local, start, sums, live.block), copies.length)
            for key, data in self._read(sources).items():
                if key not in instant.totals or _total(data) == expected[key]:
                    self._filled[key] = expected[key]
                    lacking.remove(key)
        if not lacking:
            made = {key: Buffer(borrow(self._spaces[key], writable=False)) for key in new}
            self.copies = {p: made.get(p[0]) or self._earlier[p] for p in expected.items()}
        return lacking

    def _read(self, sources: dict[int, _Changing]) -> dict[int, Array]:
        """Return the bytes of those of `sources` that have their checksums."""
        for key, source in sources.items():
            self._filled.pop(key, None)
            if key not in self._spaces or self._spaces[key].size != source.nbytes:
                self._spaces[key] = aligned_bytes(source.nbytes)
        outs: dict[Buffer, Array] = {source: self._spaces[key] for key, source in sources.items()}
        failed = read_blocks([(source, 0, source.nbytes) for source in outs], outs, verify=True)
        return {key: outs[source] for key, source in sources.items() if source not in failed}

    def _resolved(self, live: Manifest, instant: Instant, sequence: int) -> Resolved:
        journal, places = live.journal, {}
        assert journal
        buffers = {key: buffer for (key, _), buffer in self.copies.items()}
        keys = (instant.checksums | instant.totals).keys()
        entries = entries_of(instant, live.name)
        self.loose = keys - {entry.extent for name, entry in entries.items() if name in self.wanted}
        for key in keys:
            if (place := base_place(journal, instant, key)) is None:
                copies = journal.copies[key]
                place = Place(Extent(copies.shadow, copies.length, copies.length), "")
            # A pin on a copy that nobody needs would keep the trainer from using its space again.
            extent = live.extents.get(key) if key in self.loose else None
            is_live = extent and extent.length == place.extent.length
            places[key] = Place(extent, "") if extent and is_live else place
        found = manifest_of(live, instant, entries, places)
        for key in self.loose | buffers.keys():
            del found.checksums[key]
        return Resolved(dataclasses.replace(found, journal=journal), None, sequence, buffers)


def _total(data: Array) -> str:
    return f"{page_total(data.data, range(-(-data.size // PAGE))) % MODULUS:016x}"
