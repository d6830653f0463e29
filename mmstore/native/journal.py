"""Reading the journal of a mapped network: finding the newest instant whose bytes are all there.

Commits between two flushes are not synced, so after a power cut any part of one may be missing.
An instant counts if its checksums hold, whichever kind of crash there was.
"""

import dataclasses
from collections.abc import Callable, Iterator, Set
from typing import Literal, NamedTuple, TypeAlias

import msgspec
import numpy as np
import xxhash

from mmstore.contents.tree import references
from mmstore.errors import listing
from mmstore.files.local import Readable, read_bytes
from mmstore.layout.ranges import PAGE
from mmstore.native.manifest import Manifest
from mmstore.native.pages import differing_pages, page_total
from mmstore.native.records import (
    HEADER_SIZE,
    Copies,
    Entry,
    Extent,
    Instant,
    Journal,
    Size,
    invalid,
    read_body,
)
from mmstore.native.structure import Structure
from mmstore.native.superblock import DATA_START
from mmstore.system.process import boot_id
from mmstore.system.threads import CHUNK, parallel_for, threads_for

Recover: TypeAlias = Literal["commit", "latest"] | None
Heads: TypeAlias = dict[int, tuple[bytes, int]]  # by a slot's start, its header and its sequence
MODULUS = 2**64

_ENTRIES = msgspec.json.Decoder(dict[str, Entry])


class SlotEntry(msgspec.Struct, omit_defaults=True):
    """The `instant` that starts a slot, or the `pages` that a step after it is about to change.

    `None` in place of an extent's pages stands for all of them.
    """

    token: Size
    sequence: Size
    instant: Instant | None = None
    pages: dict[int, list[Size] | None] = {}


_SLOT_ENTRY = msgspec.json.Decoder(SlotEntry)


class _Slot(NamedTuple):
    sequence: int
    instant: Instant
    announced: dict[int, set[int] | None]


class Place(NamedTuple):
    """Where an extent's bytes have been found."""

    extent: Extent
    sums: str


def as_written(source: Readable, manifest: Manifest) -> Manifest:
    """Return the tensors as they are in place, with the plain values of the newest instant."""
    assert manifest.journal
    for slot in _read_slots(source, manifest.journal)[:1]:
        # Or the network has gained tensors since, and the manifest has newer values.
        if entries_of(slot.instant, manifest.name).keys() == _network_names(manifest):
            structure = Structure(slot.instant.structure.copy(), manifest.name)
            return dataclasses.replace(manifest, structure=structure)
    return manifest


def newest_instant(source: Readable, journal: Journal) -> tuple[int, Instant]:
    """Return the last commit, after its `sequence`. That of the base is 0."""
    found = [(0, journal.base)]
    for start in (journal.slots, journal.slots + journal.room):
        head = next(_slot_entries(source, start, start + journal.room), None)
        if head and head.token == journal.token and head.instant:
            found.append((head.sequence, head.instant))
    return max(found, key=lambda pair: pair[0])


def newest_sequence(source: Readable, journal: Journal, seen: Heads | None = None) -> int:
    """Return the number of the last commit. A caller that polls keeps `seen`, to read less."""
    seen, newest = {} if seen is None else seen, 0
    for start in (journal.slots, journal.slots + journal.room):
        # It has the checksum of the entry, so it stands for all of that.
        header = read_bytes(source, start, HEADER_SIZE)
        if start not in seen or seen[start][0] != header:
            if (head := next(_slot_entries(source, start, start + journal.room), None)) is None:
                continue
            seen[start] = header, head.sequence if head.token == journal.token else 0
        newest = max(newest, seen[start][1])
    return newest


def base_place(journal: Journal, instant: Instant, key: int) -> Place | None:
    """Return where the base has an extent as it was at `instant`, if it does."""
    copies, is_total = journal.copies.get(key, Copies(0, 0, 0)), key in instant.totals
    expected = instant.totals[key] if is_total else instant.checksums[key]
    is_same = copies.base and not is_total and expected == journal.base.checksums.get(key)
    if copies.length and not is_same:
        return None
    return Place(Extent(copies.base or DATA_START, copies.length, copies.length), expected)


def resolve(source: Readable, manifest: Manifest, recover: Recover) -> tuple[Manifest, str | None]:
    """Return the state to resume from, with no journal.

    If there is a choice that only `recover` can make, return the tensors as they are, and why.
    """
    doubt = None
    if recover != "latest":
        found, doubt = _newest(source, manifest, is_forced=recover == "commit")
        if found:
            return found, None
    return dataclasses.replace(as_written(source, manifest), journal=None, blank=False), doubt


def _newest(
    source: Readable, manifest: Manifest, *, is_forced: bool
) -> tuple[Manifest | None, str | None]:
    journal, name = manifest.journal, manifest.name
    assert journal
    # Or a small file could have the same bytes hashed any number of times.
    if (np.diff(np.ravel(sorted(journal.ranges()))) < 0).any():
        raise invalid(name, "the copies in its journal overlap")
    slots = _read_slots(source, journal)
    is_named = any(i.named for i in (journal.base, *(slot.instant for slot in slots)))
    for _, instant, announced in [*slots, _Slot(0, journal.base, {})]:
        if (places := _locate(source, manifest, instant)) is None:
            continue
        tensors = entries_of(instant, name)
        if not (is_named or is_forced) and (
            tensors.keys() != _network_names(manifest)
            or places.keys() - manifest.extents.keys()
            or _changed(source, manifest, places, {})
        ):
            return None, (
                f"{name} was not closed, and its program never called commit(), so the tensors "
                "are newer than the plain values. Pass map_network recover='latest' to take them "
                "as they are, or recover='commit' for the whole state at the last snapshot or "
                "opening"
            )
        trusted = {key: places[key] for key in instant.trusted if key in places}
        if not (unseen := _changed(source, manifest, trusted, announced)):
            return manifest_of(manifest, instant, tensors, places), None
        # After a power cut the live pages may be older or newer than their announcements.
        if not is_forced and journal.boot in ("", boot_id()):
            names = listing([n for n, entry in tensors.items() if entry.extent in unseen])
            return None, (
                f"{name} was not closed, and {names} has changed outside an optimizer's step, "
                "perhaps before the last commit and unseen by it. Pass map_network "
                "recover='latest' to take the tensors as they are, or recover='commit' for the "
                "newest state that is sure to be whole, which may be that of the last flush"
            )
    raise invalid(name, "its journal lacks a copy of an extent")


def _read_slots(source: Readable, journal: Journal) -> list[_Slot]:
    """Return the slots that are whole, newest first."""
    slots = []
    for start in (journal.slots, journal.slots + journal.room):
        entries = _slot_entries(source, start, start + journal.room)
        if (head := next(entries, None)) and head.token == journal.token and head.instant:
            slots.append(slot := _Slot(head.sequence, head.instant, {}))
            for entry in entries:
                if (entry.token, entry.sequence) != (head.token, head.sequence):
                    break  # left from an earlier use of the slot
                for key, pages in entry.pages.items():
                    known = slot.announced.setdefault(key, set())
                    if pages is None or known is None:
                        slot.announced[key] = None
                    else:
                        known.update(pages)
    return sorted(slots, key=lambda slot: -slot.sequence)


def _slot_entries(source: Readable, start: int, stop: int) -> Iterator[SlotEntry]:
    while start + HEADER_SIZE < stop and (body := read_body(source, start, stop - start)):
        try:
            yield _SLOT_ENTRY.decode(body)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            return  # a record that had these pages before
        start += HEADER_SIZE + len(body)


def entries_of(instant: Instant, name: str) -> dict[str, Entry]:
    """Return the tensors of an instant of the file called `name`."""
    try:
        return _ENTRIES.decode(instant.tensors)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise invalid(name, f"its journal: {error}") from None


def _network_names(manifest: Manifest) -> Set[str]:
    """Return the tensors in the structure. Any other was put in the store by hand."""
    return set(references(manifest.structure.node))


def _locate(source: Readable, manifest: Manifest, instant: Instant) -> dict[int, Place] | None:
    """Return where each extent of `instant` is, or `None` if one is nowhere."""
    journal, places = manifest.journal, {}
    assert journal
    for key, expected in (instant.checksums | instant.totals).items():
        if place := base_place(journal, instant, key):
            # It was synced, so a checksum that fails is damage, which a load reports.
            places[key] = place
            continue
        length, _, shadow = msgspec.structs.astuple(journal.copies[key])
        is_total = key in instant.totals
        # While the shadow was being written, the live bytes were still those of the instant.
        live = manifest.extents.get(key)
        for start in filter(None, (shadow, live.start if live and live.length == length else 0)):
            sums, total = digest_extent(source, start, length, manifest.block, is_total)
            if expected == (total if is_total else sums):
                places[key] = Place(Extent(start, length, length), sums)
                break
        else:
            return None
    return places


def digest_extent(
    source: Readable, start: int, length: int, block: int, wants_total: bool
) -> tuple[str, str]:
    """Return the checksums of an extent's blocks, and the total of its pages."""
    sums: dict[int, str] = {}
    totals: list[int] = []

    def start_worker() -> Callable[[int], None]:
        scratch = np.empty(min(block, length), np.uint8)

        def work(at: int) -> None:
            source.read_into(data := scratch[: length - at], start + at)
            sums[at] = xxhash.xxh3_64_hexdigest(data.data)
            if wants_total:
                totals.append(page_total(data.data, range(-(-data.size // PAGE)), at // PAGE))

        return work

    parallel_for(start_worker, range(0, length, block), threads_for(length))
    return "".join([sums[at] for at in sorted(sums)]), f"{sum(totals) % MODULUS:016x}"


def _changed(
    source: Readable,
    manifest: Manifest,
    places: dict[int, Place],
    announced: dict[int, set[int] | None],
) -> set[int]:
    """Return the extents whose live bytes differ from their copy, outside the `announced` pages."""
    found, one, other = set(), np.empty(CHUNK, np.uint8), np.empty(CHUNK, np.uint8)
    for key, (copy, _) in places.items():
        live, pages = manifest.extents.get(key), announced.get(key, set())
        if live is None or pages is None or live.start == copy.start:
            continue
        for at in range(0, copy.length, CHUNK):
            source.read_into(ours := one[: copy.length - at], live.start + at)
            source.read_into(theirs := other[: copy.length - at], copy.start + at)
            if not pages.issuperset([at // PAGE + page for page in differing_pages(ours, theirs)]):
                found.add(key)
                break
    return found


def manifest_of(
    live: Manifest, instant: Instant, tensors: dict[str, Entry], places: dict[int, Place]
) -> Manifest:
    """Return `live` with the network as it was at `instant`."""
    if not places.keys() >= {entry.extent for entry in tensors.values()}:
        raise invalid(live.name, "a tensor of its journal has no extent")
    network = _network_names(live) | tensors.keys()
    added = {name: entry for name, entry in live.tensors.items() if name not in network}
    keys = {entry.extent for entry in added.values()}
    extents = {key: extent for key, extent in live.extents.items() if key in keys}
    checksums = {key: sums for key, sums in live.checksums.items() if key in keys}
    return dataclasses.replace(
        live,
        structure=Structure(instant.structure.copy(), live.name),
        tensors=tensors | added,
        extents=extents | {key: place.extent for key, place in places.items()},
        checksums=checksums | {key: place.sums for key, place in places.items()},
        journal=None,
        interval=instant.interval,
        blank=instant.blank,
    )
