"""`Checkpoints`: saving a run now and then, and resuming it."""

import dataclasses
import errno
import os
import threading
from collections.abc import Callable, Mapping
from contextlib import nullcontext, suppress
from typing import Any, Self

from mmstore.api.engines import is_zarr
from mmstore.api.sources import reading
from mmstore.api.store import Store
from mmstore.api.targets import write
from mmstore.api.transfers import load, save
from mmstore.checkpoints import ranks
from mmstore.checkpoints.background import Job
from mmstore.checkpoints.catalog import Catalog, Entry
from mmstore.checkpoints.folders import LocalFolder, open_folder
from mmstore.checkpoints.marks import Mark, as_count, as_metrics, name_of
from mmstore.checkpoints.resuming import accept, choose
from mmstore.checkpoints.retention import Retention
from mmstore.checkpoints.staging import Staging
from mmstore.errors import FormatError, UnsupportedError, an
from mmstore.memory.reading import warn
from mmstore.memory.structure import check_name, encode_attrs
from mmstore.networks.flatten import flatten


class Checkpoints:
    """The checkpoints of one run, each a file of its own in `directory`, a path or a URL.

    `save` acts on the steps that are multiples of `every`. Once a checkpoint is durable, all but
    the `keep` newest are deleted, except the one whose metric `best` is the least (`mode="min"`)
    or the greatest (`"max"`). A file that no `Checkpoints` wrote is never deleted or replaced.

    Every call but a skipped `save` first waits for the save in flight, and raises its failure.
    """

    def __init__(
        self,
        directory: str | os.PathLike[str],
        *,
        keep: int | None = None,
        every: int = 1,
        best: str | None = None,
        mode: str = "min",
    ) -> None:
        if mode not in ("min", "max"):
            raise UnsupportedError(f"mode {mode!r} is not 'min' or 'max'")
        self._every = as_count(every, "every", 1)
        self._retention = Retention(
            None if keep is None else as_count(keep, "keep", 1),
            None if best is None else check_name(best, "`best`, the name of a metric,"),
            mode,
        )
        self._folder = open_folder(directory)
        self._catalog = Catalog(self._folder)
        self._replicas = ranks.Replicas(self._folder.name, self._folder.key)
        self._staging = Staging()
        self._turn = threading.RLock()  # two threads must not stage into the same buffers
        self._job: Job | None = None
        self._ranks: Any = None
        self._closed = self._is_saving = self._has_begun = self._has_warned = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Checkpoints {self._folder.name!r}>"

    @property
    def steps(self) -> list[int]:
        """The steps that have a checkpoint in which no damage has been found, in order."""
        return sorted({entry.step for entry in self._settled() if entry.is_sound})

    @property
    def latest(self) -> int | None:
        """The newest of `steps`. That is the highest, unless the run has gone back from it."""
        return next((entry.step for entry in self._settled() if entry.is_sound), None)

    @property
    def best_step(self) -> int | None:
        """The step with the best metric. NaN is never the best, and a tie goes to the oldest."""
        return next((entry.step for entry in self._retention.ranking(self._settled())), None)

    def save(
        self, step: int, state: Any, *, metrics: Mapping[str, Any] | None = None, wait: bool = True
    ) -> None:
        """Save `state` if `step` is a multiple of `every`, and then prune.

        Without `wait`, return once the state has been copied aside. If it is sharded every rank
        must call. Of ranks that hold the same state and share the directory, the lowest writes.
        """
        step = as_count(step, "step", 0)
        with self._turn:
            if self._closed:
                raise UnsupportedError(f"{self!r} is closed; make a new one")
            if step % self._every:
                # Ranks would hear of a failure at different steps, and fall out of step.
                if self._job and not self._ranks and not self._job.is_running():
                    self.wait()
                return
            is_nested = self._is_saving  # in a signal handler, which must leave the buffers alone
            try:
                self._is_saving = True
                self._save(step, state, metrics, wait or is_nested)
            finally:
                self._is_saving = is_nested

    def restore(self, into: Any, step: int | None = None) -> int | None:
        """Fill `into` from the newest checkpoint that verifies, or from `step`; return its step.

        Returns `None` if there is no checkpoint, and raises `CorruptError` if all are damaged.
        One that fails leaves `into` as it was. If `into` is sharded every rank must call.
        """
        if into is None:
            raise UnsupportedError("restore needs the objects to fill; `load` returns new ones")
        self._replicas.join()
        own = ranks.own_part(into)
        sharded = own == "shards" or (
            own == "generators" and any(e.sharded and e.mark for e in self._settled())
        )

        def fill(path: str) -> None:
            filled = self._team().restore(path, into) if sharded else load(path, into=into)
            if filled is not into:
                raise UnsupportedError(
                    f"{path}: {an(type(into).__name__)} cannot be changed in place, and restore "
                    "returns only the step. Save and restore a dict that holds it"
                )

        return self._read(step, fill, sharded)[0]

    def load(self, step: int | None = None) -> Any:
        """Return the state in the newest checkpoint that verifies, or in that of `step`."""
        found, state = self._read(step, load, False)
        if found is None:
            raise FileNotFoundError(errno.ENOENT, "There is no checkpoint", self._folder.name)
        return state

    def wait(self) -> None:
        """Return once the save in flight is durable, or raise its failure."""
        with self._turn:
            if self._job:
                self._job.wait()

    def close(self) -> None:
        """Wait, and free the buffers. The checkpoints can still be listed and read."""
        with self._turn:
            try:
                self.wait()
            finally:
                if not (self._job and self._job.is_running()):  # as it is after Ctrl-C
                    self._closed = True
                    self._staging.close()
                    team, self._ranks = self._ranks, None
                    if team:
                        team.close()
                    self._replicas.leave()

    def _save(self, step: int, state: Any, metrics: Mapping[str, Any] | None, wait: bool) -> None:
        self.wait()
        scores = as_metrics(metrics)
        writer = self._writer(step, state)
        if writer == "other":
            # A `state_dict` may be a collective. What it raises is the writer's to report.
            with suppress(Exception):
                flatten(state)
            return
        sharded = writer == "all"
        put = (self._putting_shards if sharded else self._putting_file)(state, stage=not wait)
        name = name_of(step, sharded=sharded)

        def work() -> None:
            branch = self._decide(sharded, lambda: self._make_way(step, sharded))
            put(self._folder.path(name), Mark(step, branch, scores).attrs())
            self._decide(sharded, lambda: self._prune(name))

        if wait:
            work()
        else:
            self._job = Job(work, self._folder.path(name))

    def _settled(self) -> list[Entry]:
        with self._turn:
            self.wait()
            return self._catalog.scan()

    def _writer(self, step: int, state: Any) -> ranks.Writer:
        own, is_local = ranks.own_part(state), isinstance(self._folder, LocalFolder)
        if own == "shards":
            return "all"
        writer = self._replicas.writer(step, together=bool(own) and is_local)
        if own and not is_local and writer == "other":
            warn(
                f"{self._folder.name}: a checkpoint at a URL has only one rank's random "
                "generators. To keep each one's own, save to a directory that all ranks share"
            )
        return writer

    def _team(self) -> Any:
        if not isinstance(self._folder, LocalFolder):
            raise UnsupportedError(
                f"{self._folder.name}: a sharded state needs a directory that all ranks share, "
                "not a URL. Save there and upload it, or gather the state on one rank"
            )
        from mmstore.dcp._states import Ranks

        self._ranks = self._ranks or Ranks()
        return self._ranks

    def _decide(self, sharded: bool, decide: Callable[[], Any]) -> Any:
        return self._team().decided(decide) if sharded else decide()

    def _putting_file(self, state: Any, *, stage: bool) -> Callable[[str, dict[str, Any]], None]:
        if not stage:
            return lambda path, attrs: save(state, path, format="native", attrs=attrs)
        is_stored = isinstance(state, Store) or is_zarr(state)
        with reading(state) if is_stored else nullcontext(flatten(state)) as contents:
            # The structure is already a copy: it holds the values that are not tensors.
            copy = self._staging.stage(contents)
        return lambda path, attrs: write(
            dataclasses.replace(copy, attrs={**copy.attrs, **encode_attrs(attrs)}), path, "native"
        )

    def _putting_shards(self, state: Any, *, stage: bool) -> Callable[[str, dict[str, Any]], None]:
        team = self._team()
        staged = team.stage(state, self._staging.stage) if stage else state
        return lambda path, attrs: team.save(staged, path, attrs)

    def _make_way(self, step: int, sharded: bool) -> int:
        if not self._has_begun:
            self._has_begun = True
            newest = next((entry for entry in self._catalog.scan() if entry.mark), None)
            if newest and newest.step > step and self._retention.keep:
                warn(
                    f"{self._folder.name} has checkpoints up to step {newest.step}, and step "
                    f"{step} is being saved with none of them restored. They now count as older, "
                    "and will be pruned. To keep them, restore first or use another directory"
                )
        return self._catalog.make_way(step, sharded=sharded)

    def _prune(self, name: str) -> None:
        entries = self._catalog.scan()
        new = next((entry for entry in entries if entry.name == name and entry.mark), None)
        if new is None or new.mark is None:  # another writer has been here, and it prunes
            return
        new.verified = True
        best = self._retention.best
        unscored = best and not any(e.mark and best in e.mark.metrics for e in entries)
        if unscored and new.mark.metrics and not self._has_warned:
            self._has_warned = True
            warn(
                f"{self._folder.name}: no checkpoint has the metric {best!r} yet, so none is kept "
                f"as the best; step {new.step} has {', '.join(map(repr, new.mark.metrics))}"
            )
        # The same step may be there in its other form, sharded or not.
        twins = [entry for entry in entries if entry.step == new.step and entry is not new]
        others = [entry for entry in entries if entry not in twins]
        for entry in twins + self._retention.surplus(others, self._catalog.verifies):
            self._catalog.remove(entry)

    def _read(
        self, step: int | None, read: Callable[[str], Any], sharded: bool
    ) -> tuple[int | None, Any]:
        """Return the step of the first checkpoint on which `read` succeeds, and its result."""
        step = None if step is None else as_count(step, "step", 0)
        failures: dict[str, str] = {}
        with self._turn:
            self.wait()
            while choice := self._decide(sharded, lambda: choose(self._catalog, step, failures)):
                name, found = choice
                try:
                    result = read(self._folder.path(name))
                except (FormatError, FileNotFoundError) as error:
                    failures[name] = str(error)
                    continue
                self._decide(sharded, lambda: accept(self._catalog, name, step))  # noqa: B023
                self._has_begun = True
                return found, result
        return None, None
