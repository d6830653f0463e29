"""A run's checkpoints: which are its own, which to resume from, and which to prune."""

import errno
import itertools
import math
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any

from mmstore.checkpoints.bases import damage_in
from mmstore.checkpoints.catalog import Catalog, CheckpointInfo, Entry, name_of
from mmstore.checkpoints.collector import collect
from mmstore.checkpoints.folders import unless_in_use
from mmstore.errors import CorruptError, warn

# A directory's time can be too coarse, or too stale, to show a change. So saves list it even when
# it looks unchanged, but no more often than comes to this many names for each save.
_NAMES_PER_SAVE = 32


@dataclass(frozen=True, slots=True)
class Retention:
    """Keep the `keep` newest, and the one whose metric `best` is the "min" or the "max"."""

    keep: int | None
    best: str | None
    mode: str

    def ranking(self, entries: Sequence[Entry]) -> list[Entry]:
        """Return the sound entries that have the metric, best first. A tie goes to the oldest."""
        sign = 1 if self.mode == "min" else -1
        scored = [
            (sign * entry.info.metrics.get(self.best, math.nan), entry)
            for entry in reversed(entries)
            if self.best is not None and entry.info and entry.is_sound
        ]
        numbers = [pair for pair in scored if not math.isnan(pair[0])]
        return [entry for _, entry in sorted(numbers, key=lambda pair: pair[0])]

    def surplus(self, entries: Sequence[Entry], verifies: Callable[[Entry], bool]) -> list[Entry]:
        """Return the entries that may go, of some that are in order, newest first.

        Only one that `verifies` takes a place, or good checkpoints would go for damaged ones.
        """
        if self.keep is None or not any(entry.is_ours for entry in entries[self.keep :]):
            return []
        newest = list(islice(filter(verifies, entries), self.keep))
        if len(newest) < self.keep:
            return []
        best = next(filter(verifies, self.ranking(entries)), None)
        older = entries[entries.index(newest[-1]) + 1 :]
        return [entry for entry in reversed(older) if entry is not best]


class History:
    """The checkpoints that this run has written, or has seen when it read one."""

    def __init__(self, catalog: Catalog, retention: Retention) -> None:
        self._catalog, self._folder, self._retention = catalog, catalog.folder, retention
        self._own: dict[int, set[str | None]] = defaultdict(set)  # fingerprints, by step
        self._writing: set[int] = set()
        self._saves = 0  # in flight: a signal handler or a forked child may begin a second
        self._version: object = None  # of the folder, when it held nothing of another run
        self._unlisted = 0  # saves since the last listing
        self._newest: CheckpointInfo | None = None
        self._is_scored = self._has_warned = False

    def adopt(self, checkpoints: Iterable[tuple[int, str | None]]) -> None:
        """Count as this run's own the checkpoints with these steps and fingerprints."""
        for step, fingerprint in checkpoints:
            self._own[step].add(fingerprint)
        self._version = None

    def make_way(self, step: int, metrics: Mapping[str, float], *, sharded: bool) -> CheckpointInfo:
        """Return the info for `step`, having seen that saving it harms no other run or file."""
        names = [name_of(step, sharded=form) for form in (sharded, not sharded)]
        self._unlisted += 1
        if self._may_have_changed(names):
            self._scan(step)
        old, twin = map(self._catalog.entries.get, names)
        if old and not old.is_ours:
            self._move_aside(old)
        earlier = {k: v for e in (twin, old) if e and e.info for k, v in e.info.metrics.items()}
        newest = self._newest
        if not self._saves:
            collect(self._catalog)  # or each kill before a step is written would leave one more
        self._writing.add(step)
        self._saves += 1
        branch = newest.branch + (step < newest.step) if newest else 0
        scores, rule = {**earlier, **metrics}, self._retention
        if rule.best is None:
            return CheckpointInfo(step, branch, scores)
        return CheckpointInfo(step, branch, scores, best=rule.best, mode=rule.mode)

    def check_bases(self, group: Any) -> None:
        """Before `record`, tell rank 0 of damage in the bases that stay. Each rank reads some."""
        catalog, path = self._catalog, self._folder.path

        def learn(gathered: list[dict[str, str | None]] | None) -> None:
            for verdicts in gathered or ():  # by name, since each may have its own mount point
                catalog.note({path(name): cause for name, cause in verdicts.items()})

        own = group.gather({os.path.basename(k): v for k, v in catalog.verdicts.items()})
        group.together(lambda: learn(own))
        if names := group.decided(self._unchecked_bases):
            share = names[group.rank :: group.size]
            rest = group.gather(group.together(lambda: {n: damage_in(path(n)) for n in share}))
            group.together(lambda: learn(rest))

    def record(self, step: int, *, sharded: bool) -> str | None:
        """Take in the checkpoint that is now durable, prune, and return its fingerprint."""
        name = name_of(step, sharded=sharded)
        self._catalog.entries.pop(name, None)  # its times may be those of the one it replaced
        new = self._catalog.look(name)
        if new is None or new.info is None:  # someone has taken it away
            return None
        if new.damage:  # where there is no lock, another run may have removed its base
            raise CorruptError(new.damage)
        new.verified = True
        self._own[step].add(new.fingerprint)
        self._writing.discard(step)
        self._note([new.info])
        if twin := self._catalog.entries.get(name_of(step, sharded=not sharded)):
            self._catalog.remove(twin)
        self._prune(new.info)
        self._collect()
        self._version = self._folder.version()
        return new.fingerprint

    def conclude(self, step: int, *, sharded: bool) -> None:
        """End a save. One that has failed may have got as far as giving its checkpoint a name."""
        try:
            if step in self._writing:
                with suppress(OSError):
                    if left := self._catalog.look(name_of(step, sharded=sharded)):
                        self.adopt([(step, left.fingerprint)] if left.info else [])
                    self._writing.discard(step)
                    self._sweep()  # that may be what has filled the disk
                    self._catalog.scan()
                    self._collect()
        finally:
            self._saves -= 1

    def tidy(self) -> None:
        """Free the base of a file that other ranks have made a directory of since the last save."""
        if not self._saves:
            self._catalog.scan()
            collect(self._catalog)

    def _collect(self) -> None:
        if self._saves == 1:  # another's step does not name its base yet
            collect(self._catalog)

    def _unchecked_bases(self) -> list[str]:
        """Return the bases that pruning would have to read."""
        catalog, kept = self._catalog, list[Entry]()

        def verifies(entry: Entry) -> bool:
            kept.append(entry)
            return entry.is_sound

        if catalog.bases and len(catalog.entries) >= (self._retention.keep or math.inf):
            self._retention.surplus(catalog.scan(), verifies)
        names = {name: None for e in kept if e.is_sound and e.is_ours for name in e.bases}
        return [name for name in names if self._folder.path(name) not in catalog.verdicts]

    def _may_have_changed(self, names: list[str]) -> bool:
        entries = self._catalog.entries
        return (
            self._version is None
            or self._version != self._folder.version()
            or self._unlisted * _NAMES_PER_SAVE >= len(entries)
            or any(name in entries or self._folder.look(name) for name in names)
        )

    def _scan(self, step: int) -> None:
        self._version = None
        entries = self._catalog.scan()
        if other := next(filter(self._is_of_another_run, entries), None):
            cause = (
                f"Step {step} was not saved, since it would replace or outrank a checkpoint that "
                "this Checkpoints has neither written nor seen at its own `restore` or `load`. To "
                "carry on from that run, call one of them first. Otherwise use another directory"
            )
            raise FileExistsError(errno.EEXIST, cause, self._folder.path(other.name))
        self._newest, self._is_scored, self._unlisted = None, False, 0
        self._note([entry.info for entry in entries if entry.info])

    def _is_of_another_run(self, entry: Entry) -> bool:
        if entry.info is None or entry.step in self._writing:
            return False
        own = self._own.get(entry.step)
        return not own or entry.fingerprint not in (None, *own)  # damage may have taken it

    def _note(self, infos: list[CheckpointInfo]) -> None:
        self._is_scored |= any(self._retention.best in info.metrics for info in infos)
        infos += [self._newest] if self._newest else []
        self._newest = max(infos, key=lambda info: (info.branch, info.step), default=None)

    def _move_aside(self, old: Entry) -> None:
        if not old.wreck or old.listed.is_link:
            cause = "Checkpoints did not write this, and will not replace it; move it away"
            raise FileExistsError(errno.EEXIST, cause, self._folder.path(old.name))
        taken = self._folder.listing(old.name)
        names = (f"{old.name}.damaged{k}" for k in itertools.count(1))
        self._folder.rename(old.name, aside := next(n for n in names if n not in taken))
        warn(f"{old.damage}. It has been renamed {aside}, to make way for step {old.step}")

    def _sweep(self) -> None:
        """Remove what killed saves have left."""
        self._folder.sweep()
        for entry in list(self._catalog.entries.values()):
            # Beside a file of this run, other ranks may be making the directory just now.
            is_litter = entry.unfinished and entry.step not in self._own
            if is_litter or self._catalog.is_replaced(entry):
                with unless_in_use():
                    self._catalog.remove(entry)

    def _prune(self, new: CheckpointInfo) -> None:
        catalog, keep, best = self._catalog, self._retention.keep, self._retention.best
        if not self._unlisted:
            self._sweep()
        is_full = keep is not None and len(catalog.entries) > keep
        if best is not None and not self._is_scored:
            if (new.metrics or is_full) and not self._has_warned:
                self._has_warned = True
                warn(
                    f"{self._folder.name}: no checkpoint has the metric {best!r} yet, so nothing "
                    f"is pruned; step {new.step} has {', '.join(map(repr, new.metrics)) or 'none'}"
                )
        elif is_full:
            entries = [entry for entry in catalog.scan() if not self._is_of_another_run(entry)]
            for entry in self._retention.surplus(entries, catalog.verifies):
                with unless_in_use():
                    catalog.remove(entry)


def choose_checkpoint(
    catalog: Catalog, step: int | None, failures: Mapping[object, str]
) -> tuple[Entry | None, Sequence[Entry]]:
    """Return the next checkpoint to try and all that there are, or raise if none is left."""
    entries = [entry for entry in catalog.scan() if entry.info or entry.damage]
    for entry in entries:
        entry.damage = failures.get(entry.identity, entry.damage)
    wanted = [entry for entry in entries if step in (None, entry.step)]
    if sound := next((entry for entry in wanted if entry.is_sound), None):
        return sound, entries
    if wanted:
        what = "every checkpoint is" if step is None else f"step {step} is"
        causes = "".join(f"\n  {entry.damage}" for entry in wanted[:20])
        raise CorruptError(
            f"{catalog.folder.name}: {what} damaged. Copy the files again, or move them away "
            f"to start afresh:{causes}"
        )
    if step is not None:
        there = ", ".join(str(entry.step) for entry in entries[:20] if entry.is_sound) or "none"
        cause = f"Step {step} has no checkpoint; the newest are {there}"
        raise FileNotFoundError(errno.ENOENT, cause, catalog.folder.name)
    return None, entries


def accept_checkpoint(catalog: Catalog, name: str, step: int | None) -> None:
    """Note that `name` has been read, and warn of the newer ones that could not be."""
    entries = catalog.scan()
    if read := next((entry for entry in entries if entry.name == name), None):
        read.verified = True
        for newer in entries[: entries.index(read)] if step is None else []:
            if newer.damage:
                warn(f"step {newer.step} is damaged, so step {read.step} is used: {newer.damage}")
