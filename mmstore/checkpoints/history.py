"""Which checkpoints a run may call its own, and what a save does to them."""

import errno
import itertools
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress

from mmstore.checkpoints.catalog import Catalog, Entry
from mmstore.checkpoints.marks import Mark, name_of
from mmstore.checkpoints.retention import Retention
from mmstore.errors import warn

# A directory's time can be too coarse, or too stale, to show a change. So saves list it even when
# it looks unchanged, but no more often than comes to this many names for each save.
_NAMES_PER_SAVE = 32


class History:
    """The checkpoints that this run has written, or has seen when it read one."""

    def __init__(self, catalog: Catalog, retention: Retention) -> None:
        self._catalog, self._folder, self._retention = catalog, catalog.folder, retention
        self._own: dict[int, set[str | None]] = defaultdict(set)  # fingerprints, by step
        self._writing: set[int] = set()
        self._version: object = None  # of the folder, when it held nothing of another run
        self._unlisted = 0  # saves since the last listing
        self._newest: Mark | None = None
        self._is_scored = self._has_warned = False

    def adopt(self, checkpoints: Iterable[tuple[int, str | None]]) -> None:
        """Count as this run's own the checkpoints with these steps and fingerprints."""
        for step, fingerprint in checkpoints:
            self._own[step].add(fingerprint)
        self._version = None

    def make_way(self, step: int, metrics: Mapping[str, float], *, sharded: bool) -> Mark:
        """Return the mark for `step`, having seen that saving it harms no other run or file."""
        names = [name_of(step, sharded=form) for form in (sharded, not sharded)]
        self._unlisted += 1
        if self._may_have_changed(names):
            self._survey(step)
        old, twin = map(self._catalog.entries.get, names)
        if old and not old.is_ours:
            self._move_aside(old)
        earlier = {k: v for e in (twin, old) if e and e.mark for k, v in e.mark.metrics.items()}
        newest = self._newest
        self._writing.add(step)
        branch = newest.branch + (step < newest.step) if newest else 0
        return Mark(step, branch, {**earlier, **metrics})

    def record(self, step: int, *, sharded: bool) -> str | None:
        """Take in the checkpoint that is now durable, prune, and return its fingerprint."""
        name = name_of(step, sharded=sharded)
        self._catalog.entries.pop(name, None)  # its times may be those of the one it replaced
        new = self._catalog.look(name)
        if new is None or new.mark is None:  # someone has taken it away
            return None
        new.verified = True
        self._own[step].add(new.fingerprint)
        self._writing.discard(step)
        self._note([new.mark])
        if twin := self._catalog.entries.get(name_of(step, sharded=not sharded)):
            self._catalog.remove(twin)
        self._prune(new.mark)
        self._version = self._folder.version()
        return new.fingerprint

    def conclude(self, step: int, *, sharded: bool) -> None:
        """End a save. One that has failed may have got as far as giving its checkpoint a name."""
        if step in self._writing:
            with suppress(OSError):
                if left := self._catalog.look(name_of(step, sharded=sharded)):
                    self.adopt([(step, left.fingerprint)] if left.mark else [])
                self._writing.discard(step)
                self._sweep()  # that may be what has filled the disk

    def _may_have_changed(self, names: list[str]) -> bool:
        entries = self._catalog.entries
        return (
            self._version is None
            or self._version != self._folder.version()
            or self._unlisted * _NAMES_PER_SAVE >= len(entries)
            or any(name in entries or self._folder.look(name) for name in names)
        )

    def _survey(self, step: int) -> None:
        self._version = None
        entries = self._catalog.scan()
        if other := next(filter(self._is_of_another_run, entries), None):
            cause = (
                f"Step {step} was not saved, since it would replace or outrank a checkpoint that "
                "this Checkpoints has neither written nor seen at a `restore` or `load`. To carry "
                "on from that run, call one of them first. Otherwise use another directory"
            )
            raise FileExistsError(errno.EEXIST, cause, self._folder.path(other.name))
        self._newest, self._is_scored, self._unlisted = None, False, 0
        self._note([entry.mark for entry in entries if entry.mark])

    def _is_of_another_run(self, entry: Entry) -> bool:
        if entry.mark is None or entry.step in self._writing:
            return False
        own = self._own.get(entry.step)
        return not own or entry.fingerprint not in (None, *own)  # damage may have taken it

    def _note(self, marks: list[Mark]) -> None:
        self._is_scored |= any(self._retention.best in mark.metrics for mark in marks)
        marks += [self._newest] if self._newest else []
        self._newest = max(marks, key=lambda mark: (mark.branch, mark.step), default=None)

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
                self._catalog.remove(entry)

    def _prune(self, new: Mark) -> None:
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
                catalog.remove(entry)
