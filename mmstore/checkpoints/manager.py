"""`Checkpoints`: saving a run now and then, and resuming it."""

import errno
import functools
import os
import threading
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any, Self

import msgspec

from mmstore.api.engines import is_zarr
from mmstore.api.sources import reading
from mmstore.api.store import Store
from mmstore.api.targets import write
from mmstore.api.transfers import load, save
from mmstore.checkpoints import ranks
from mmstore.checkpoints.background import Job
from mmstore.checkpoints.catalog import Catalog, Entry
from mmstore.checkpoints.folders import LocalFolder, open_folder
from mmstore.checkpoints.history import History
from mmstore.checkpoints.marks import Mark, as_count, as_metrics, name_of
from mmstore.checkpoints.resuming import accept, choose
from mmstore.checkpoints.retention import Retention
from mmstore.checkpoints.staging import Staging
from mmstore.contents.tree import check_name, encode_attrs
from mmstore.errors import FormatError, UnsupportedError, an
from mmstore.state.flatten import flatten

_Work = Callable[[], object]  # the part of a save that can run in the background


class Checkpoints:
    """The checkpoints of one run, each a file of its own in `directory`, a path or a URL.

    `save` acts on the steps that are multiples of `every`. Once a checkpoint is durable, all but
    the `keep` newest are deleted, except the one whose metric `best` is the least (`mode="min"`)
    or the greatest (`"max"`). A file that no `Checkpoints` wrote is never deleted or replaced.
    To save in a directory that has checkpoints, `restore` or `load` one first.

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
        self._history = History(self._catalog, self._retention)
        self._replicas = ranks.Replicas(self._folder.name, self._folder.key)
        self._staging = Staging()
        self._turn = threading.RLock()  # two threads must not stage into the same buffers
        self._job: Job | None = None
        self._ranks: Any = None
        self._leaving: object = None
        self._closed = self._is_saving = False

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
        self,
        step: int,
        state: Any,
        *,
        metrics: Mapping[str, Any] | None = None,
        wait: bool = True,
        force: bool = False,
    ) -> bool:
        """Save `state`, and then prune. Each rank that calls gets its own values back.

        Args:
            step: The number to save it under.
            state: Anything that `mmstore.save` takes. If it is sharded every rank must call.
            metrics: Numbers by name. A step that is saved again keeps those that are not given.
            wait: If false, return once the state has been copied aside.
            force: Save even if `step` is not a multiple of `every`, as for a run's last.

        Returns:
            Whether this step is saved, and not skipped.

        Raises:
            FileExistsError: The directory has a checkpoint that this object has neither written
                nor seen at a `restore` or `load`.
            BusyError: Another run is saving there.
        """
        step = as_count(step, "step", 0)
        with self._turn:
            if self._closed:
                raise UnsupportedError(f"{self!r} is closed; make a new one")
            if step % self._every and not force:
                # Ranks would hear of a failure at different steps, and fall out of step.
                if self._job and not self._ranks and not self._job.is_running():
                    self.wait()
                return False
            is_nested = self._is_saving  # in a signal handler, which must leave the buffers alone
            try:
                self._is_saving = True
                self._save(step, state, metrics, wait or is_nested)
            finally:
                self._is_saving = is_nested
        return True

    def restore(self, into: Any, step: int | None = None) -> int | None:
        """Fill `into` from the newest checkpoint that verifies, or from `step`; return its step.

        Returns `None` if there is no checkpoint, and raises `CorruptError` if all are damaged.
        One that fails leaves `into` as it was. If `into` is sharded every rank must call.
        """
        if into is None:
            raise UnsupportedError("restore needs the objects to fill; `load` returns new ones")
        if _has_fixed_value(into):
            raise _cannot_change(self._folder.name, into)
        has_others, generators = self._replicas.join(), list[Any]()
        sharded = ranks.own_part(into, generators) == "shards"

        def fill(entry: Entry, path: str) -> None:
            def read() -> Any:
                return self._team().restore(path, into) if sharded else load(path, into=into)

            if has_others:
                from mmstore.checkpoints.own_values import fill_as_rank, keeping

                rank, size = self._replicas.rank, self._replicas.size
                own = functools.partial(fill_as_rank, path, into, rank, size)
                is_own = entry.sharded and not sharded
                filled = keeping(generators, rank, size, entry, path, own if is_own else read)
            else:
                filled = read()
            if filled is not into:
                raise _cannot_change(path, into)

        return self._read(step, fill, sharded)[0]

    def load(self, step: int | None = None) -> Any:
        """Return the state in the newest checkpoint that verifies, or in that of `step`.

        A rank gets its own values, as from `restore`. `mmstore.load` gives those of all ranks.
        """

        def read(entry: Entry, path: str) -> Any:
            if not self._replicas.join():
                return load(path)
            from mmstore.checkpoints.own_values import load_as_rank

            return load_as_rank(entry, path, self._replicas.rank, self._replicas.size)

        found, state = self._read(step, read, False)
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
        scores, own = as_metrics(metrics), ranks.own_part(state)
        is_local = isinstance(self._folder, LocalFolder)
        turn = None if own == "shards" else self._replicas.meet(step, own, is_local=is_local)
        sharded = own == "shards" or (turn is not None and turn.writer is None)
        if sharded:
            work = self._saving_shards(step, state, scores, stage=not wait)
        elif turn is None:
            work = self._saving_file(step, state, scores, stage=not wait)
        elif turn.writer == turn.rank:
            with turn.reporting("file"):
                self._write_first(turn, step)
                put = self._saving_file(step, state, scores, stage=not wait)
            work = functools.partial(turn.announce, "file", put)
        else:
            work = self._following(turn, step, state, scores, stage=not wait)
        if wait:
            work()
        else:
            self._job = Job(work, self._folder.path(name_of(step, sharded=sharded)))

    def _write_first(self, turn: ranks.Turn, step: int) -> None:
        """Prepare to write `step` as one file, to which other ranks may or may not add."""
        from multiprocessing.util import Finalize

        from mmstore.checkpoints.own_values import check_replaceable

        # For a script that never calls `close`. Unlike `atexit`, this runs in a forked worker too.
        self._leaving = self._leaving or Finalize(self, self._replicas.leave, exitpriority=0)
        if isinstance(self._folder, LocalFolder):
            name = name_of(step, sharded=True)
            check_replaceable(self._catalog.look(name), self._folder.path(name), turn)

    def _settled(self) -> list[Entry]:
        with self._turn:
            self.wait()
            return self._catalog.scan()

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

    def _begin(
        self, step: int, scores: dict[str, float], *, sharded: bool
    ) -> tuple[Mark, int | None]:
        """Return the mark for `step` and the directory's lock, or refuse to save it."""
        lock = self._folder.lock()
        try:
            return self._history.make_way(step, scores, sharded=sharded), lock
        except BaseException:
            self._folder.unlock(lock)
            raise

    def _end(self, step: int, lock: int | None, *, sharded: bool) -> None:
        try:
            self._history.conclude(step, sharded=sharded)
        finally:
            self._folder.unlock(lock)

    def _saving_file(
        self, step: int, state: Any, scores: dict[str, float], *, stage: bool
    ) -> _Work:
        copy = None
        if stage:
            # The structure is already a copy: it holds the values that are not tensors.
            with reading(state) if _is_stored(state) else nullcontext(flatten(state)) as contents:
                copy, state = self._staging.stage(contents), None
        mark, lock = self._begin(step, scores, sharded=False)
        attrs = msgspec.structs.replace(mark, ranks=[self._replicas.rank]).attrs()
        path = self._folder.path(name_of(step, sharded=False))

        def work() -> str | None:
            try:
                if copy:
                    write(copy, path, "native", attrs=encode_attrs(attrs))
                else:
                    save(state, path, format="native", attrs=attrs)
                return self._history.record(step, sharded=False)
            finally:
                self._end(step, lock, sharded=False)

        return work

    def _saving_shards(
        self, step: int, state: Any, scores: dict[str, float], *, stage: bool
    ) -> _Work:
        team, path = self._team(), self._folder.path(name_of(step, sharded=True))
        staged = team.stage(state, self._staging.stage) if stage else state
        mark, lock = team.decided(lambda: self._begin(step, scores, sharded=True))

        def work() -> None:
            try:
                team.save(staged, path, mark.attrs())
                fingerprint = team.decided(lambda: self._history.record(step, sharded=True))
            finally:
                if not team.rank:
                    self._end(step, lock, sharded=True)
            if team.rank:
                self._history.adopt([(step, fingerprint)])

        return work

    def _following(
        self, turn: ranks.Turn, step: int, state: Any, scores: dict[str, float], *, stage: bool
    ) -> _Work:
        from mmstore.checkpoints.following import Follower
        from mmstore.dcp._shares import own_contents

        try:
            if _is_stored(state):
                with reading(state) as contents:
                    ours, partitioned = self._staging.stage(contents), list[Any]()
            else:
                ours, partitioned = own_contents(state, turn.rank)
                ours = self._staging.stage(ours) if stage else ours
        except BaseException:
            turn.finish()
            raise
        follower = Follower(self._catalog, turn, step, scores, ours, partitioned)

        def work() -> None:
            try:
                self._history.adopt([(step, follower.save())])
            finally:
                turn.finish()

        return work

    def _read(
        self, step: int | None, read: Callable[[Entry, str], Any], sharded: bool
    ) -> tuple[int | None, Any]:
        """Return the step of the first checkpoint on which `read` succeeds, and its result."""
        step = None if step is None else as_count(step, "step", 0)
        failures: dict[str, str] = {}
        with self._turn:
            self.wait()
            while True:
                entry, seen = self._decide(sharded, lambda: choose(self._catalog, step, failures))
                if entry is None:
                    return None, None
                try:
                    result = read(entry, self._folder.path(entry.name))
                except (FormatError, FileNotFoundError) as error:
                    failures[entry.name] = str(error)
                    continue
                self._decide(sharded, lambda: accept(self._catalog, entry.name, step))  # noqa: B023
                self._history.adopt((other.step, other.fingerprint) for other in seen)
                return entry.step, result


def _is_stored(state: Any) -> bool:
    return isinstance(state, Store) or is_zarr(state)


def _has_fixed_value(into: Any) -> bool:
    """Return whether only tuples lie between `into` and a value that a restore would replace."""
    if isinstance(into, tuple):
        return any(map(_has_fixed_value, into))
    return isinstance(into, int | float | str | bytes)


def _cannot_change(where: str, into: Any) -> UnsupportedError:
    return UnsupportedError(
        f"{where}: {an(type(into).__name__)} cannot be changed in place, and restore returns only "
        "the step. Save and restore a dict that holds it"
    )
