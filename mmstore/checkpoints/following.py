"""What a rank does with its own values when another has written the step as one file."""

import errno
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

import msgspec

from mmstore.api.sources import reading
from mmstore.checkpoints.catalog import Catalog, Entry
from mmstore.checkpoints.folders import LocalFolder
from mmstore.checkpoints.marks import Mark, name_of
from mmstore.checkpoints.ranks import Turn
from mmstore.contents.table import Contents
from mmstore.contents.tree import Path, contains, references
from mmstore.dcp._replicas import combine, differences, same_tensors, write_own
from mmstore.errors import BusyError, Error, UnsupportedError, listing, warn
from mmstore.formats.sharded.per_rank import is_statistic
from mmstore.state.adapters.builtin import is_generator


@dataclass(frozen=True)
class Follower:
    """A rank whose state at `step` is `ours`. The writer has all of what is `partitioned`."""

    catalog: Catalog
    turn: Turn
    step: int
    metrics: Mapping[str, float]
    ours: Contents
    partitioned: Sequence[Path]

    def save(self) -> str | None:
        """Return the step's fingerprint, once the checkpoint has this rank's values."""
        fingerprint = None
        with suppress(self.turn.gone):  # then the writer has ended, and its file is there
            fingerprint = self.turn.hear("file")
        entry = self._entry()
        if entry and entry.mark and fingerprint in (None, entry.fingerprint):
            try:
                with reading(self.catalog.folder.path(entry.name)) as file:
                    self._add(file, entry, entry.mark)
                return entry.fingerprint
            except (Error, FileNotFoundError):
                if not self._is_outdated(entry.fingerprint):
                    raise
        elif not self._is_outdated(fingerprint):
            cause = (
                f"Rank {self.turn.rank} cannot see the step that rank {self.turn.writer} wrote, so "
                "its own values were not saved. Give the ranks a directory that they share"
            )
            raise FileNotFoundError(errno.ENOENT, cause, self._path(sharded=False))
        return fingerprint

    def _entry(self) -> Entry | None:
        file, directory = (name_of(self.step, sharded=form) for form in (False, True))
        return self.catalog.look(file) or self.catalog.look(directory)

    def _path(self, *, sharded: bool) -> str:
        return self.catalog.folder.path(name_of(self.step, sharded=sharded))

    def _is_outdated(self, fingerprint: str | None) -> bool:
        """Return whether the writer has run ahead, and has pruned this save or made it again."""
        if (entry := self._entry()) and entry.mark:
            return entry.fingerprint != fingerprint
        return any(entry.mark and entry.step > self.step for entry in self.catalog.scan())

    def _add(self, file: Contents, entry: Entry, mark: Mark) -> None:
        if entry.sharded:
            raise self._too_late()
        turn, structure = self.turn, self.ours.whole_structure()
        same = same_tensors(self.ours, file)
        is_lowest = turn.rank < (turn.writer or 0)
        metrics = {**mark.metrics, **self.metrics} if is_lowest else mark.metrics

        def own(same: set[str]) -> list[str]:
            found = list(differences(structure, file.whole_structure(), same, self.partitioned))
            return found + ["metrics"] * (repr(metrics) != repr(mark.metrics))

        if not isinstance(self.catalog.folder, LocalFolder):
            statistics = {n for n, item in self.ours.items.items() if is_statistic(n, item.role)}
            self._check_nothing_is_lost(own(same | statistics), own(same))
        # Even generators that are equal, or the checkpoint would not say that they are ours too.
        elif own(same) or contains(structure, is_generator):
            kept = [name for name in references(structure) if name in same]
            token = write_own(self._path(sharded=True), turn.rank, self.ours, kept)
            try:
                turn.offer(token)
                self._combine(file, entry, msgspec.structs.replace(mark, metrics=metrics))
            except turn.gone:
                raise self._too_late() from None
        else:
            with suppress(turn.gone):
                turn.offer("")

    def _combine(self, file: Contents, entry: Entry, mark: Mark) -> None:
        turn, tokens = self.turn, self.turn.offers()
        if turn.rank not in tokens:
            raise self._too_late()
        if turn.rank != min(rank for rank, token in tokens.items() if token):
            turn.hear("directory")
            return
        ranks = sorted({*tokens, *(mark.ranks or ())})
        mark = msgspec.structs.replace(
            mark, ranks=ranks if len(ranks) < turn.size else None, replaces=entry.fingerprint
        )

        def work() -> None:
            combine(self._path(sharded=True), file, tokens, turn.size, mark.attrs())
            if (now := self.catalog.look(entry.name)) and now.fingerprint == entry.fingerprint:
                self.catalog.remove(now)

        turn.announce("directory", work)

    def _check_nothing_is_lost(self, values: Sequence[str], with_statistics: Sequence[str]) -> None:
        where = f"{self._path(sharded=False)}: a checkpoint at a URL has only one rank's"
        if values:
            raise UnsupportedError(
                f"{where} values, and rank {self.turn.rank} has its own {listing(values)}. Save "
                "to a directory that all ranks share, or on one rank alone"
            )
        if with_statistics:
            warn(f"{where} running statistics, so rank {self.turn.writer}'s stand for all")

    def _too_late(self) -> BusyError:
        return BusyError(
            f"{self.catalog.folder.name}: the other ranks have finished step {self.step} without "
            f"the values of rank {self.turn.rank}. Put a barrier before `save`, and close the "
            "Checkpoints before rank 0 ends"
        )
