"""Writing the journal of a mapped network, so that some copy of it is whole at every moment.

Each extent has up to three places. The program changes the *live* one. A commit records the live
checksums in a slot and then brings the *shadow* up to date, so one of the two always matches. A
flush syncs the shadow and swaps it with the *base*, which is not written until the next flush.
A base that a snapshot or a follower may have is never written again: a new shadow takes its place.
"""

from collections.abc import Mapping, Set
from dataclasses import dataclass, field
from typing import NamedTuple

import msgspec
import numpy as np
import xxhash

from mmstore.buffers.mapped import FileBuffer
from mmstore.layout.dtypes import Array
from mmstore.layout.ranges import PAGE, round_up
from mmstore.native import twins
from mmstore.native.commit import seal
from mmstore.native.edits import zero_sums
from mmstore.native.journal import MODULUS, SlotEntry
from mmstore.native.manifest import split_sums
from mmstore.native.packing import LARGE, pack
from mmstore.native.pages import (
    Move,
    copy_pages,
    mirror,
    page_total,
    same_pages,
    share_out,
)
from mmstore.native.records import Copies, Instant, Journal, encode_record
from mmstore.native.structure import Structure
from mmstore.native.transaction import Transaction
from mmstore.native.writer import Writer
from mmstore.system.mmap import HUGE_PAGE
from mmstore.system.process import boot_id

SMALL = 1 << 20  # an extent below this is not worth trusting
_ALWAYS_READ = 8 << 20  # bytes of trusted extents that are checked anyway, the smallest first
_PROBES = 256  # words of a trusted extent that each commit looks at, which shows a dense update
_BACKOFF = 8  # a trusted extent is read in full at commits 1, 8, 64 and so on
_ANNOUNCEMENTS = 128 << 10  # bytes of a slot that are set aside for them at first


class NetworkState(NamedTuple):
    """What a commit records besides the bytes. See `Instant` and `Manifest` for the last three.

    `tables` are the extents that change by rows, with `announce`. The `frozen` ones get no shadow
    until they do change. A commit that `is_idle` follows no step, so it shows nothing to be frozen.
    """

    structure: Structure
    names: list[str]
    tables: Set[int]
    frozen: Set[int]
    is_idle: bool
    named: bool
    interval: int
    blank: bool


@dataclass(eq=False)
class _Tracked:
    """A live extent, and what the last commit found there."""

    key: int
    live: Array
    sums: list[str] = field(default_factory=list)  # as of the last time that it was read in full
    total: int | None = None  # if it is a table
    pages: set[int] = field(default_factory=set)  # announced since the last commit
    is_suspect: bool = False  # whether one of those had changed before
    is_foreseen: bool = False  # whether a table has been read, and changed only in those
    # The pages in which a table may differ from its base, if that is known.
    since_flush: set[int] | None = None
    probes: Array | None = None
    quiet: int = 0  # commits since it was found to have changed unannounced
    due: int = 1
    strikes: int = 0

    @property
    def probe_step(self) -> int:
        return self.live.size // 8 // _PROBES | 1

    def probe(self) -> Array:
        words = self.live[: self.live.size // 8 * 8].view(np.uint64)
        return words[:: self.probe_step].copy()

    def can_be_trusted(self) -> bool:
        # An average that is updated now and then is not frozen, but a table stays worth trusting.
        is_restless = self.strikes > 1 and self.total is None
        if is_restless or self.probes is None or self.quiet + 1 >= self.due:
            return False
        moved = np.flatnonzero(self.probe() != self.probes) * 8 * self.probe_step
        return self.pages.issuperset((moved // PAGE).tolist())


class Shadow:
    """The journal of the file that `writer` has open. Its callers hold the writer's lock."""

    def __init__(self, writer: Writer) -> None:
        self._writer, self._block = writer, writer.manifest.block
        self._tracked: dict[int, _Tracked] = {}
        self._tensors = msgspec.Raw()
        self._generation = -1  # of the manifest that those two are from
        # The checksum of each block of a copy, by its start. It is empty where none is known.
        self._held: dict[int, list[str]] = {}
        self._instant: Instant | None = None
        self._is_current = False  # whether the copies have all that `_tracked` says
        self._sequence = 0
        self._slot = bytearray()  # the entries of the newest slot

    def commit(self, state: NetworkState, trusted: Set[int] = frozenset()) -> None:
        """Make this the instant to resume from after a kill. It syncs only to allocate space.

        The `trusted` extents are not known to have changed but for what was announced.
        """
        self._writer.check_can_begin()
        self._writer.protocol.check_name()
        self._follow(state.names)
        skipped = self._skippable(state, trusted)
        instant = self._examine(state, skipped)
        entry = SlotEntry(self._journal.token, self._sequence + 1, instant)
        data = encode_record(entry, self._writer.local.name)
        if self._unshadowed(self._journal) or len(data) > self._journal.room:
            self._writer.edit(lambda txn: self._extend(txn, len(data)))
        try:
            self._record(entry, data, skipped)
        except BaseException:
            # The live bytes may be the only whole ones by now, and the program is about to go on.
            self._record(entry, data, skipped)
            raise

    def flush(self, state: NetworkState) -> None:
        """Make this the instant to resume from after a power cut too. The first call starts it."""
        if self._writer.manifest.journal:
            self.commit(state)
        else:
            self._writer.claim_journal()
            self._follow(state.names)
            self._instant = self._examine(state, set())
        with self._writer.followers() as is_followed:
            self._writer.edit(lambda txn: self._swap(txn, state, is_followed))
        self._slot.clear()
        self._is_current = False
        copies = self._journal.copies
        self._held = {at: self._held[at] for at, _ in self._journal.ranges()[1:]}
        tables = [t for t in self._tracked.values() if t.total is not None]
        for table in tables:  # whose new shadows must be whole before they are changed by pages
            if table.since_flush is not None:
                self._copy_pages(table, copies[table.key].shadow, table.since_flush)
                self._held[copies[table.key].shadow] = list(table.sums)
        self._mirror(tables, copies)
        for table in tables:
            table.since_flush = set()
        self._is_current = True

    def announce(self, changes: Mapping[int, Set[int] | None]) -> None:
        """Say which pages of some extents a step is about to write. `None` is all of them.

        What is not announced and differs after a kill must have changed unseen. So a page that
        differs already is left out, or the step would hide that.
        """
        trusted = self._instant.trusted if self._instant and self._slot else ()
        found: dict[int, list[int] | None] = {}
        for key in changes.keys() & self._tracked.keys():
            tracked, pages = self._tracked[key], changes[key]
            if pages is None:
                tracked.probes = None
                if key in trusted and not tracked.is_suspect and self._is_as_committed(tracked):
                    found[key] = None
            elif tracked.total is not None:
                new = pages - tracked.pages
                tracked.pages |= new
                if key in trusted and new:
                    copy = self._bytes(self._journal.copies[key].shadow, tracked.live.size)
                    found[key] = same = same_pages(tracked.live, copy, sorted(new))
                    tracked.is_suspect |= len(same) < len(new)
        if found:
            entry = SlotEntry(self._journal.token, self._sequence, pages=found)
            data = encode_record(entry, self._writer.local.name)
            if (nbytes := len(self._slot) + len(data)) > self._journal.room:
                self._writer.edit(lambda txn: self._extend(txn, nbytes))
            at = _slot_start(self._journal, self._sequence) + len(self._slot)
            self._writer.local.file.write(data, at)
            self._slot += data

    def has_changed(self, names: list[str]) -> bool:
        """Return whether any of these tensors is no longer as the last commit found it."""
        self._follow(names)
        return not all(map(self._is_as_committed, self._tracked.values()))

    def end(self, structure: Structure, interval: int) -> None:
        """Seal the live extents as the file's state, and free the copies."""
        writer = self._writer

        def change(txn: Transaction) -> None:
            txn.manifest.structure, txn.manifest.interval = structure, interval
            txn.manifest.journal, txn.manifest.blank = None, False
            seal(writer, txn, list(txn.unsealed))

        writer.sync_mappings()
        writer.cut_mappings()  # or a write could land in a block after it has been hashed
        writer.edit(change)
        self._tracked.clear()
        writer.shared_bases.clear()

    @property
    def _journal(self) -> Journal:
        assert self._writer.manifest.journal
        return self._writer.manifest.journal

    def _bytes(self, start: int, nbytes: int) -> Array:
        return FileBuffer(self._writer.local, start, nbytes).data

    def _follow(self, names: list[str]) -> None:
        """Track the extents that the manifest now has for these tensors."""
        writer = self._writer
        if self._generation != writer.root.head.generation:
            entries = {name: writer.manifest.tensors[name] for name in names}
            old, self._tracked = self._tracked, {}
            for key in dict.fromkeys([entry.extent for entry in entries.values()]):
                extent = writer.manifest.extents[key]
                live = self._bytes(extent.start, extent.length)
                self._tracked[key] = old.get(key) or _Tracked(key, live)
                self._tracked[key].live = live
            self._tensors = msgspec.Raw(msgspec.json.encode(entries))
            self._generation = writer.root.head.generation

    def _skippable(self, state: NetworkState, trusted: Set[int]) -> set[int]:
        """Return the extents that this commit need not read."""
        skipped, nbytes = set(), 0
        found = [self._tracked[key] for key in trusted] if self._is_current else []
        for tracked in sorted(found, key=lambda tracked: tracked.live.size):
            nbytes += tracked.live.size * (tracked.live.size >= SMALL)
            is_known = (tracked.key in state.tables) == (tracked.total is not None)
            if nbytes > _ALWAYS_READ and is_known and tracked.can_be_trusted():
                skipped.add(tracked.key)
        return skipped

    def _examine(self, state: NetworkState, skipped: Set[int]) -> Instant:
        """Work out the checksums of the live extents, and return the instant that has them."""
        was_current, self._is_current = self._is_current, False
        for tracked in self._tracked.values():
            tracked.total = self._expected_total(tracked) if was_current else tracked.total
            tracked.quiet += not state.is_idle
        read = [tracked for key, tracked in self._tracked.items() if key not in skipped]
        for tracked, sums, total in zip(read, *self._hash(read, state.tables), strict=True):
            is_same = sums == tracked.sums if total is None else total == tracked.total
            if not (is_same and was_current):
                tracked.strikes += bool(tracked.sums)
                tracked.quiet, tracked.due, tracked.since_flush = 0, 1, None
            tracked.is_foreseen = is_same and was_current and total is not None
            tracked.sums, tracked.total = sums, total
        checksums, totals = {}, {}
        for key, tracked in self._tracked.items():
            tracked.due *= _BACKOFF if tracked.quiet >= tracked.due else 1
            if key in skipped and tracked.total is not None:
                totals[key] = f"{tracked.total:016x}"
            else:
                checksums[key] = "".join(tracked.sums)
        labels = sorted(skipped), state.named, state.interval, state.blank
        return Instant(state.structure.text, self._tensors, checksums, totals, *labels)

    def _hash(
        self, extents: list[_Tracked], tables: Set[int], starts: Mapping[int, int] | None = None
    ) -> tuple[list[list[str]], list[int | None]]:
        """Return the checksums of the live extents or of the copies at `starts`, and the totals."""
        block = self._block
        arrays = [self._bytes(starts[t.key], t.live.size) if starts else t.live for t in extents]
        sums = [[""] * -(-data.size // block) for data in arrays]
        totals: list[list[int]] = [[] for _ in extents]

        def work(item: tuple[int, int]) -> None:
            number, index = item
            data, key = (
                arrays[number][index * block : (index + 1) * block].data,
                extents[number].key,
            )
            if key in tables:
                start = self._writer.manifest.extents[key].start + index * block
                self._writer.local.file.cache_in_small_pages(start, len(data))
                pages = range(-(-len(data) // PAGE))
                totals[number].append(page_total(data, pages, index * block // PAGE))
            if len(data) < LARGE:
                sums[number][index] = xxhash.xxh3_64_hexdigest(data)
            else:  # which lets go of the GIL
                (hasher := xxhash.xxh3_64()).update(data)
                sums[number][index] = hasher.hexdigest()

        blocks = [(number, index) for number, part in enumerate(sums) for index in range(len(part))]
        share_out(work, {(n, i): min(block, arrays[n].size - i * block) for n, i in blocks})
        found = zip(extents, totals, strict=True)
        return sums, [sum(parts) % MODULUS if t.key in tables else None for t, parts in found]

    def _is_as_committed(self, tracked: _Tracked) -> bool:
        tables = set() if tracked.total is None else {tracked.key}
        (sums,), (total,) = self._hash([tracked], tables)
        return total == self._expected_total(tracked) and (bool(tables) or sums == tracked.sums)

    def _expected_total(self, tracked: _Tracked) -> int | None:
        """Return the total of a table, if only its announced pages have changed."""
        if tracked.total is None or not tracked.pages:
            return tracked.total
        shadow = self._bytes(self._journal.copies[tracked.key].shadow, tracked.live.size)
        new, old = (page_total(data.data, tracked.pages) for data in (tracked.live, shadow))
        return (tracked.total + new - old) % MODULUS

    def _is_in_base(self, tracked: _Tracked, journal: Journal | None) -> bool:
        sums = journal.base.checksums.get(tracked.key) if journal else None
        return not tracked.live.size or (tracked.total is None and sums == "".join(tracked.sums))

    def _unshadowed(self, journal: Journal | None) -> list[_Tracked]:
        """Return the extents that need a shadow and have none."""
        copies = journal.copies if journal else {}
        lacking = [t for k, t in self._tracked.items() if not (k in copies and copies[k].shadow)]
        return [tracked for tracked in lacking if not self._is_in_base(tracked, journal)]

    def _allocate(self, extents: list[_Tracked], copies: dict[int, Copies]) -> None:
        """Give each of `extents` a shadow in `copies`."""
        local, places = self._writer.local, self._writer.manifest.extents
        # In the same order, so that neighbours are copied together.
        extents = sorted(extents, key=lambda tracked: places[tracked.key].start)
        small = [tracked for tracked in extents if tracked.live.size < LARGE]
        groups = [[tracked] for tracked in extents if tracked.live.size >= LARGE]
        for group in [*groups, small] if small else groups:
            offsets, nbytes = pack(tracked.live.size for tracked in group)
            start, stale = self._writer.allocate(nbytes)
            local.file.reserve_mapped(start, nbytes)
            if local.has_huge_pages(places[group[0].key].start, nbytes):
                local.cache_in_huge_pages(start, nbytes)
            elif nbytes >= HUGE_PAGE:
                local.cache_in_small_pages(start, nbytes, anew=bool(stale))
            for tracked, offset in zip(group, offsets, strict=True):
                length, old = tracked.live.size, copies.get(tracked.key)
                copies[tracked.key] = Copies(length, old.base if old else 0, start + offset)
                self._held[start + offset] = [
                    "" if offset + index * self._block < stale else zeros
                    for index, zeros in enumerate(split_sums(zero_sums(length, self._block)))
                ]

    def _extend(self, txn: Transaction, nbytes: int) -> None:
        """Add shadows, and make room for `nbytes` in a slot. The newest instant stays whole."""
        journal = txn.manifest.journal
        assert journal and self._instant
        needed = {*journal.base.checksums, *self._instant.checksums, *self._tracked}
        needed |= self._instant.totals.keys()
        copies = {key: places for key, places in journal.copies.items() if key in needed}
        self._allocate(self._unshadowed(journal), copies)
        journal = msgspec.structs.replace(journal, copies=copies)
        if nbytes > journal.room:
            slots, room = self._new_slots(nbytes)
            journal = msgspec.structs.replace(journal, slots=slots, room=room)
            self._writer.local.file.write(self._slot, _slot_start(journal, self._sequence))
        txn.manifest.journal = journal

    def _new_slots(self, nbytes: int) -> tuple[int, int]:
        room = round_up(2 * nbytes, PAGE)
        return self._writer.allocate(2 * room)[0], room

    def _record(self, entry: SlotEntry, data: bytes, skipped: Set[int]) -> None:
        """Write the slot, and then the shadows. To do so again does no harm."""
        journal = self._journal
        self._writer.local.file.write(data, _slot_start(journal, entry.sequence))
        self._instant, self._sequence, self._slot = entry.instant, entry.sequence, bytearray(data)
        changed = []
        for key, tracked in self._tracked.items():
            if tracked.pages and tracked.total is not None:
                self._copy_pages(tracked, journal.copies[key].shadow, tracked.pages)
                if tracked.since_flush is not None:
                    tracked.since_flush |= tracked.pages
            if key in skipped:
                continue
            if tracked.is_foreseen:
                self._held[journal.copies[key].shadow] = list(tracked.sums)
            elif not self._is_in_base(tracked, journal):
                changed.append(tracked)
        self._mirror(changed, journal.copies)
        for tracked in self._tracked.values():
            tracked.pages, tracked.is_suspect = set(), False
            tracked.probes = tracked.probe() if tracked.live.size >= SMALL else None
        self._is_current = True

    def _copy_pages(self, table: _Tracked, start: int, pages: Set[int]) -> None:
        for index in {page * PAGE // self._block for page in pages}:
            self._held[start][index] = ""
        copy_pages(table.live, self._bytes(start, table.live.size), pages)

    def _mirror(self, extents: list[_Tracked], copies: Mapping[int, Copies]) -> None:
        """Make the shadows equal to the live extents, and dirty no page that is equal already."""
        block, moves = self._block, list[Move]()
        for tracked in extents:
            source = self._writer.manifest.extents[tracked.key].start
            target, nbytes = copies[tracked.key].shadow, tracked.live.size
            for index, known in enumerate(held := self._held[target]):
                if known != tracked.sums[index]:
                    held[index], at = "", index * block
                    moves.append(Move(source + at, target + at, min(block, nbytes - at)))
                    if tracked.total is not None:
                        self._writer.local.file.cache_in_small_pages(*moves[-1][1:])
        mirror(self._writer.local, moves, pad=True)
        for tracked in extents:
            self._held[copies[tracked.key].shadow] = list(tracked.sums)

    def _share_bases(self, copies: dict[int, Copies]) -> list[_Tracked]:
        """Start with a snapshot's copy as the base where it is equal, and return those extents."""
        dense = {key: "".join(t.sums) for key, t in self._tracked.items() if t.total is None}
        owners = {extent.start: key for key, extent in self._writer.manifest.extents.items()}
        alike = [
            twin
            for twin in twins.in_newest_snapshot(self._writer)
            if twin.sums == dense.get(twin.key)
            and owners.get(twin.extent.start) in (None, twin.key)
        ]
        found = twins.confirmed(self._writer, alike, dense.keys(), ())
        for key, extent, sums in found.values():
            copies[key] = Copies(extent.length, extent.start, 0)
            self._held[extent.start] = split_sums(sums)
            self._writer.shared_bases.add(extent.start)
        return [self._tracked[key] for key in found]

    def _swap(self, txn: Transaction, state: NetworkState, is_followed: bool) -> None:
        """Make the shadows that have the newest instant its base. The commit syncs them."""
        journal, instant = txn.manifest.journal, self._instant
        assert instant
        old = journal.copies if journal else {}
        copies = {key: old.get(key, Copies(0, 0, 0)) for key in self._tracked}
        changed = [t for t in self._tracked.values() if not self._is_in_base(t, journal)]
        shared = [] if journal else self._share_bases(copies)
        if journal is None:
            changed = [tracked for tracked in changed if not copies[tracked.key].base]
            self._allocate(changed, copies)
            self._mirror(changed, copies)
        # Another thread may have written between the hash and the copy, and the base must verify.
        dense = [tracked for tracked in changed if tracked.total is None]
        starts = {key: places.shadow for key, places in copies.items()}
        for tracked, sums in zip(dense, self._hash(dense, set(), starts)[0], strict=True):
            tracked.sums, self._held[starts[tracked.key]] = sums, list(sums)
        for tracked in changed:
            length, base, shadow = msgspec.structs.astuple(copies[tracked.key])
            base = 0 if is_followed or base in self._writer.shared_bases else base
            copies[tracked.key] = Copies(length, shadow, base)
            tracked.since_flush = tracked.since_flush if base else None
        lacking = [tracked for tracked in [*changed, *shared] if not copies[tracked.key].shadow]
        self._allocate([t for t in lacking if t.key not in state.frozen], copies)
        checksums = {key: "".join(tracked.sums) for key, tracked in self._tracked.items()}
        instant = msgspec.structs.replace(instant, checksums=checksums)
        nbytes = len(msgspec.json.encode(instant)) + _ANNOUNCEMENTS * bool(state.tables)
        slots = (journal.slots, journal.room) if journal else self._new_slots(nbytes)
        token = self._writer.root.head.generation + 1
        txn.manifest.journal = Journal(token, *slots, instant, copies, boot_id())


def _slot_start(journal: Journal, sequence: int) -> int:
    return journal.slots + sequence % 2 * journal.room
