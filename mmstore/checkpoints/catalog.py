"""The checkpoints in a folder: their names, their metadata, and which are damaged."""

import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import msgspec
import xxhash

from mmstore.api.location import reading
from mmstore.checkpoints import bases
from mmstore.checkpoints.folders import Folder, Listed, LocalFolder
from mmstore.contents.tree import decode
from mmstore.copy.read import fetch
from mmstore.errors import FormatError, WrongBaseError, warn
from mmstore.files.local import LocalFile
from mmstore.formats import native
from mmstore.formats.registry import head_of
from mmstore.native.manifest import Manifest, read_manifest
from mmstore.native.reader import read_root
from mmstore.native.records import read_record
from mmstore.native.superblock import DATA_START, MAGIC
from mmstore.system.threads import parallel_for

_INSPECTORS = 8  # threads; on object storage each file takes a few round trips
PREFIX = "step-"
STEP_DIGITS = 12
_NAME = re.compile(rf"{PREFIX}([0-9]{{{STEP_DIGITS}}})(\.mms)?")
ATTRIBUTE = "mmstore.checkpoint"


class CheckpointInfo(msgspec.Struct, frozen=True):
    """What a checkpoint says of itself. `branch` counts the times that its run has gone back.

    `ranks` are those that saved it, unless all did or it does not say. A directory that was made
    from one rank's file has the fingerprint of the file that it `replaces`. `best` and `mode` are
    those of the `Checkpoints`, for whoever has only the directory.
    """

    step: int
    branch: int
    metrics: dict[str, float]
    ranks: list[int] | None = None
    replaces: str | None = None
    # Unset, they are not encoded, so the fingerprint of a checkpoint without them stays the same.
    best: str | msgspec.UnsetType = msgspec.UNSET
    mode: str | msgspec.UnsetType = msgspec.UNSET

    def attrs(self) -> dict[str, Any]:
        """Return the attributes of the file."""
        fields = msgspec.structs.asdict(self).items()
        return {ATTRIBUTE: {k: v for k, v in fields if v not in (None, msgspec.UNSET)}}


def parse_info(value: object, step: int) -> CheckpointInfo | None:
    """Parse a checkpoint's attribute, unless it is that of a copy of another step."""
    try:
        info = msgspec.convert(value, CheckpointInfo)
    except msgspec.ValidationError:
        return None
    return info if info.step == step else None


def name_of(step: int, *, sharded: bool) -> str:
    """Return the name of a step's file, or of its directory.

    >>> name_of(1500, sharded=False)
    'step-000000001500.mms'
    """
    return f"{PREFIX}{step:0{STEP_DIGITS}}{'' if sharded else '.mms'}"


def parse_name(name: str) -> tuple[int, bool] | None:
    """Return the arguments for which `name_of` gives `name`, if there are any."""
    found = _NAME.fullmatch(name)
    return (int(found[1]), not found[2]) if found else None


@dataclass
class Entry:
    """Something that has a checkpoint's name.

    With `info` it is one. With only `damage` it may have been one, and if it is a `wreck` it
    looks it. An `unfinished` directory has no index yet. Anything else is someone else's.

    The `fingerprint` tells it from another checkpoint of its step, and outlasts a copy or a chmod.
    `bases` are the names of the base files that it needs, which lie beside it.
    """

    name: str
    step: int
    sharded: bool
    listed: Listed
    info: CheckpointInfo | None = None
    fingerprint: str | None = None
    damage: str | None = None
    wreck: bool = False
    unfinished: bool = False
    verified: bool = False
    nbytes: int | None = None
    ranks: int | None = None  # that have a file, if it is sharded
    bases: tuple[str, ...] = ()
    bases_listed: tuple[Listed | None, ...] = ()

    @property
    def identity(self) -> object:
        """What changes if the step is saved again, after which its old base may be gone."""
        return self.name, self.fingerprint, self.bases

    @property
    def is_sound(self) -> bool:
        """Whether it is a checkpoint in which no damage has been found."""
        return self.info is not None and self.damage is None

    @property
    def is_ours(self) -> bool:
        """Whether it may be replaced or deleted. A link leads to the checkpoint of another run."""
        return (self.info is not None or self.unfinished) and not self.listed.is_link


class Catalog:
    """The entries of `folder`. Each is read once, and again only if it or its base changes."""

    def __init__(self, folder: Folder) -> None:
        self.folder = folder
        self.entries: dict[str, Entry] = {}  # as they were last seen
        self.bases: dict[str, Listed] = {}
        # Those that were there at the first scan, have been named by a step, or are our own.
        self.familiar: set[str] = set()
        self.verdicts: dict[str, str | None] = {}  # by path: the damage in a base, during one save
        self._has_scanned = False

    def scan(self) -> list[Entry]:
        """Return what is there now, newest first: by branch, and within one by step."""
        entries, fresh, listing = {}, [], self.folder.listing((PREFIX, bases.PREFIX))
        self.bases = {k: v for k, v in listing.items() if bases.first_step(k) is not None}
        if not self._has_scanned:
            self.familiar.update(self.bases)
            self._has_scanned = True
        for name, listed in listing.items():
            entry = self.entries.get(name)
            if entry and self._is_current(entry, listed):
                entries[name] = entry
            elif parsed := parse_name(name):
                fresh.append(Entry(name, *parsed, listed))
        self.entries = entries = entries | self._inspected(fresh)
        branch = max((e.info.branch for e in entries.values() if e.info), default=0)
        return sorted(
            [entry for entry in entries.values() if not self.is_replaced(entry)],
            key=lambda entry: (entry.info.branch if entry.info else branch, entry.step, entry.name),
            reverse=True,
        )

    def look(self, name: str) -> Entry | None:
        """Return what has a checkpoint's `name` now."""
        entry, listed, parsed = self.entries.get(name), self.folder.look(name), parse_name(name)
        if not (entry and listed and self._is_current(entry, listed)):
            found = self._inspected([Entry(name, *parsed, listed)] if listed and parsed else [])
            self.entries.pop(name, None)
            self.entries.update(found)
            entry = found.get(name)
        return entry

    def before(self, step: int, *, ranks: int | None) -> Entry | None:
        """Return the checkpoint of as many `ranks` whose base `step` may share, as last seen.

        It is never a higher step, so no step needs a base that was written with a higher one.
        """
        found = [
            ((entry.step < step, entry.info.branch, entry.step), entry)
            for entry in self.entries.values()
            if entry.info and entry.is_sound and entry.is_ours
            if entry.step <= step and entry.ranks == ranks
            if not any(listed and listed.is_link for listed in entry.bases_listed)
        ]
        return max(found, key=lambda pair: pair[0])[1] if found else None

    def base_paths(self, entry: Entry) -> list[str]:
        """Return where the bases of a checkpoint are. Those of a link are beside its target."""
        if entry.listed.is_link and isinstance(self.folder, LocalFolder):
            home = os.path.dirname(os.path.realpath(self.folder.path(entry.name)))
            return [os.path.join(home, name) for name in entry.bases]
        return [self.folder.path(name) for name in entry.bases]

    def note(self, verdicts: Mapping[str, str | None]) -> None:
        """Take in what is wrong with some bases, if anything is, and so with their steps."""
        self.verdicts.update(verdicts)
        for path, cause in verdicts.items():
            sound = [entry for entry in self.entries.values() if entry.is_sound] if cause else []
            if harmed := [entry for entry in sound if path in self.base_paths(entry)]:
                for entry in harmed:
                    entry.damage = cause
                steps = ", ".join(map(str, sorted([entry.step for entry in harmed])[-20:]))
                warn(f"a base is damaged, and so are the steps that need it ({steps}): {cause}")

    def is_replaced(self, entry: Entry) -> bool:
        """Return whether this is one rank's file, of which a directory for all has been made."""
        other = None if entry.sharded else self.entries.get(entry.name.removesuffix(".mms"))
        return bool(other and other.info and other.fingerprint == entry.fingerprint)

    def verifies(self, entry: Entry) -> bool:
        """Return whether a checkpoint is sound, reading it unless this process already has.

        A sharded one is only opened, since its data is too much for one rank to read. A base
        stands for many steps and for long, so it is read again in each save.
        """
        for path in self.base_paths(entry):
            if entry.is_sound:
                known = self.verdicts.copy()  # which a save in a signal handler clears
                self.note({path: known[path] if path in known else bases.damage_in(path)})
        if entry.is_sound and not entry.verified:
            try:
                if entry.sharded:
                    from mmstore.formats.sharded.slices import Checkpoint

                    Checkpoint(self.folder.path(entry.name)).check_files()
                else:
                    with reading(self.folder.path(entry.name)) as contents:
                        fetch(contents)
                entry.verified = True
            except FileNotFoundError:
                return False
            except (FormatError, WrongBaseError) as error:
                entry.damage = str(error)
                warn(f"step {entry.step} is damaged, so an older checkpoint is kept: {error}")
        return entry.is_sound

    def remove(self, entry: Entry) -> None:
        """Delete a checkpoint, unless it is not ours to delete."""
        if entry.is_ours and entry.sharded:
            from mmstore.formats import sharded

            sharded.remove(self.folder.path(entry.name))
        elif entry.is_ours:
            self.folder.remove(entry.name)
        if entry.is_ours:
            self.entries.pop(entry.name, None)

    def _inspected(self, fresh: Sequence[Entry]) -> dict[str, Entry]:
        entries = {entry.name: entry for entry in fresh}

        def inspect(entry: Entry) -> None:
            try:
                self.inspect(entry)
                self._find_bases(entry)
            except FormatError as error:
                entry.damage = str(error)
            except FileNotFoundError:
                entry.damage = f"{self.folder.path(entry.name)} is a link that leads nowhere"
                if not entry.listed.is_link:  # its writer has just pruned it
                    del entries[entry.name]

        parallel_for(lambda: inspect, fresh, min(len(fresh), _INSPECTORS))
        return entries

    def _is_current(self, entry: Entry, listed: Listed) -> bool:
        # A directory's own times can be too coarse to show that its index has come.
        is_same = entry.listed == listed and not entry.unfinished
        return is_same and entry.bases_listed in ((), tuple(map(self.bases.get, entry.bases)))

    def _find_bases(self, entry: Entry) -> None:
        """Raise `FormatError` if a checkpoint needs a file that is no base, or is not there."""
        path = self.folder.path(entry.name)
        if entry.info and any(bases.first_step(name) is None for name in entry.bases):
            entry.info = None  # so that it stays: another program has made it
            raise FormatError(f"{path} is a delta against a file that is no base of this run")
        if entry.info is None or entry.listed.is_link:
            return
        self.familiar.update(entry.bases)
        for name in entry.bases:  # it may have come since the listing
            if name not in self.bases and (listed := self.folder.look(name)):
                self.bases[name] = listed
        entry.bases_listed = tuple(map(self.bases.get, entry.bases))
        if missing := [name for name in entry.bases if name not in self.bases]:
            if self.folder.look(entry.name) is None:
                raise FileNotFoundError(path)
            raise FormatError(f"{path}: its base {missing[0]} is missing. Copy that beside it")

    def inspect(self, entry: Entry) -> None:
        """Fill in what a file or a directory says of itself, or raise if that is damaged."""
        if not entry.sharded and not entry.listed.is_directory:
            _inspect_file(entry, self.folder.local(entry.name))
        elif entry.sharded and entry.listed.is_directory and isinstance(self.folder, LocalFolder):
            from mmstore.formats import sharded

            path = self.folder.path(entry.name)
            entry.unfinished = not sharded.matches_path(path)
            if not entry.unfinished:
                entry.wreck = True
                index = sharded.read_index(path)
                entry.info = parse_info(decode(index.attrs.get(ATTRIBUTE)), entry.step)
                entry.fingerprint = (entry.info and entry.info.replaces) or index.files[0].token
                entry.wreck, entry.ranks = False, len(index.files)
                entry.nbytes = sum([file.nbytes for file in index.files])
                entry.bases = tuple([file.base for file in index.files if file.base])


def read_head(entry: Entry, local: LocalFile) -> Manifest:
    """Return the manifest of a file, or note in `entry` what is left of it and raise."""
    head, entry.nbytes = head_of(local), local.size()
    if not native.matches(head):
        entry.wreck = MAGIC.startswith(head) or not any(head)
        raise FormatError(f"{local.name} does not start as a checkpoint does")
    try:
        root = read_root(local)
        return read_manifest(local, root.head, root.end)[0]
    except FormatError:
        entry.wreck = True
        with suppress(FormatError):  # a file that is cut short still has its first record
            record, _ = read_record(local, DATA_START, local.size() - DATA_START)
            entry.info = parse_info(decode(record.attrs.get(ATTRIBUTE)), entry.step)
            entry.wreck = False
        raise


def _inspect_file(entry: Entry, local: LocalFile) -> None:
    manifest = read_head(entry, local)
    entry.bases = (manifest.base.path or "",) if manifest.base else ()
    entry.info = parse_info(decode(manifest.attrs.get(ATTRIBUTE)), entry.step)
    held = entry.info, manifest.structure.text or None, list(manifest.checksums.values())
    entry.fingerprint = xxhash.xxh3_64_hexdigest(msgspec.json.encode(held))
