"""`Checkpoints`: saving a run now and then, and resuming it."""

import errno
import functools
import numbers
import operator
import os
import reprlib
import threading
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any, Literal, Self

import msgspec

from mmstore.api.load import load
from mmstore.api.location import is_stored, reading
from mmstore.api.save import save
from mmstore.checkpoints import bases, ranks
from mmstore.checkpoints.background import BackgroundSave
from mmstore.checkpoints.catalog import STEP_DIGITS, Catalog, CheckpointInfo, Entry, name_of
from mmstore.checkpoints.folders import LocalFolder, open_folder
from mmstore.checkpoints.history import History, Retention, accept_checkpoint, choose_checkpoint
from mmstore.checkpoints.incremental import StepWriter
from mmstore.checkpoints.staging import Staging
from mmstore.contents.encoder import check_name, encode_attrs
from mmstore.contents.table import Contents
from mmstore.errors import BusyError, MismatchError, UnsupportedError, an
from mmstore.state.flatten import flatten

_Work = Callable[[], object]  # the part of a save that can run in the background
_NO_NAMES = (
    "`restore` has no such options: give the path above to mmstore.load, or nest the target as "
    "the saved state is, with strict=False if it is only a part"
)


class Checkpoints:
    """The checkpoints of one run, each a file of its own. It is a context manager.

    Old ones are deleted only once a new one is durable. A file that no `Checkpoints` wrote is never
    deleted or replaced. To save in a directory that has checkpoints, `restore` or `load` one first.
    Every call but a skipped `save` first waits for the save in flight, and raises its failure.

    Args:
        directory: A path, which is made if it is missing, or an fsspec URL.
        keep: How many of the newest checkpoints stay. `None` keeps all.
        every: `save` acts on the steps that are multiples of this.
        best: The name of a metric. The checkpoint with its best value stays as well.
        mode: Whether the best value is the `"min"` or the `"max"`.
        incremental: Store weights that do not change once, in a base file that the steps share.
        compress: Compress what is stored, with no loss. Any `Checkpoints` reads either kind.

    Raises:
        UnsupportedError: `keep` or `every` is not a positive integer.

    >>> import mmstore as mm, numpy as np
    >>> state = {"weight": np.zeros(2)}
    >>> with mm.Checkpoints("run", every=10, keep=2) as checkpoints:
    ...     for step in range(1, 36):
    ...         state["weight"] += 1
    ...         saved = checkpoints.save(step, state, wait=False)
    ...     checkpoints.steps, checkpoints.restore(state), state["weight"].tolist()
    ([20, 30], 30, [30.0, 30.0])
    """

    def __init__(
        self,
        directory: str | os.PathLike[str],
        *,
        keep: int | None = None,
        every: int = 1,
        best: str | None = None,
        mode: Literal["min", "max"] = "min",
        incremental: bool = False,
        compress: bool = False,
    ) -> None:
        if mode not in ("min", "max"):
            raise UnsupportedError(f"mode {mode!r} is not 'min' or 'max'")
        for name, flag in (("incremental", incremental), ("compress", compress)):
            if flag not in (True, False):
                raise UnsupportedError(f"`{name}` must be True or False, got {reprlib.repr(flag)}")
        self._every = _as_count(every, "every", 1)
        self._retention = Retention(
            None if keep is None else _as_count(keep, "keep", 1),
            None if best is None else check_name(best, "`best`, the name of a metric,"),
            mode,
        )
        self._folder = open_folder(directory)
        self._catalog = Catalog(self._folder)
        self._history = History(self._catalog, self._retention)
        self._writer = StepWriter(
            self._catalog, self._retention.keep, incremental=incremental, compress=compress
        )
        self._replicas = ranks.Replicas(self._folder.name, self._folder.key)
        self._staging = Staging()
        self._lock = threading.RLock()  # two threads must not stage into the same buffers
        self._in_flight: BackgroundSave | None = None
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
        step = _as_count(step, "step", 0)
        with self._lock:
            if self._closed:
                raise UnsupportedError(f"{self!r} is closed; make a new one")
            if step % self._every and not force:
                # Ranks would hear of a failure at different steps, and fall out of step.
                if self._in_flight and not self._ranks and not self._in_flight.is_running():
                    self.wait()
                return False
            is_nested = self._is_saving  # in a signal handler, which must leave the buffers alone
            try:
                self._is_saving = True
                self._save(step, state, metrics, wait or is_nested)
            finally:
                self._is_saving = is_nested
        return True

    def restore(self, into: Any, step: int | None = None, *, strict: bool = True) -> int | None:
        """Fill `into` from the newest checkpoint that verifies, and warn of any that is damaged.

        Args:
            into: The objects to fill, as for `mmstore.load`. A checkpoint that fails leaves them as
                they were. If they are sharded every rank must call.
            step: The checkpoint to take, in place of the newest.
            strict: If false, `into` may have more or less than the checkpoint.

        Returns:
            The step, or `None` if there is no checkpoint.

        Raises:
            CorruptError: Every checkpoint is damaged, or that of `step` is.
            MismatchError: The checkpoint does not fit `into`.
            FileNotFoundError: `step` has no checkpoint.
            UnsupportedError: `into` cannot change in place, as a JAX array cannot. Use a dict.
        """
        if into is None:
            raise UnsupportedError("restore needs the objects to fill; `load` returns new ones")
        if _has_fixed_value(into):
            raise _cannot_change(self._folder.name, into)
        has_others, generators = self._replicas.join(), list[Any]()
        sharded = ranks.own_part(into, generators) == "shards"

        def fill(entry: Entry, path: str) -> None:
            def read() -> Any:
                if sharded:
                    return self._group().restore(path, into, strict=strict)
                try:
                    # Named, or `into` would be taken for a base that is missing.
                    return load(path, into=into, strict=strict, base=self._base_of(entry))
                except MismatchError as error:
                    if "mmstore.load takes it" in str(error):
                        error.args = (f"{error}. {_NO_NAMES}",)
                    raise

            if has_others:
                from mmstore.checkpoints.per_rank import fill_as_rank, keep_generators

                rank, size = self._replicas.rank, self._replicas.size
                own = functools.partial(fill_as_rank, path, into, rank, size, strict)
                is_own = entry.sharded and not sharded
                filled = keep_generators(
                    generators, rank, size, entry, path, own if is_own else read
                )
            else:
                filled = read()
            if filled is not into:
                raise _cannot_change(path, into)

        return self._read(step, fill, sharded)[0]

    def load(self, step: int | None = None) -> Any:
        """Read the newest checkpoint that verifies, as new objects.

        Args:
            step: The checkpoint to take, in place of the newest.

        Returns:
            The state. A rank gets its own values, where `mmstore.load` gives those of all ranks.

        Raises:
            FileNotFoundError: There is no such checkpoint.
            CorruptError: Every checkpoint is damaged, or that of `step` is.
        """

        def read(entry: Entry, path: str) -> Any:
            if not self._replicas.join():
                return load(path, base=self._base_of(entry))
            from mmstore.checkpoints.per_rank import load_as_rank

            rank, size = self._replicas.rank, self._replicas.size
            return load_as_rank(entry, path, self._base_of(entry), rank, size)

        found, state = self._read(step, read, False)
        if found is None:
            raise FileNotFoundError(errno.ENOENT, "There is no checkpoint", self._folder.name)
        return state

    def wait(self) -> None:
        """Return once the save in flight is durable, or raise its failure."""
        with self._lock:
            if self._in_flight:
                self._in_flight.wait()

    def close(self) -> None:
        """Wait, and free the buffers. The checkpoints can still be listed and read."""
        with self._lock:
            try:
                self.wait()
            finally:
                if not (self._in_flight and self._in_flight.is_running()):  # as it is after Ctrl-C
                    self._closed = True
                    self._staging.close()
                    group, self._ranks = self._ranks, None
                    if group:
                        group.close()
                    self._replicas.leave()
                    self._tidy()

    def _tidy(self) -> None:
        """Free the base of a file from which other ranks have made a directory, if they have."""
        if self._leaving and self._writer.incremental and isinstance(self._folder, LocalFolder):
            with suppress(BusyError, OSError):  # the next save tries again
                lock = self._folder.lock()
                try:
                    self._history.tidy()
                finally:
                    self._folder.unlock(lock)

    def _save(self, step: int, state: Any, metrics: Mapping[str, Any] | None, wait: bool) -> None:
        self.wait()
        self._catalog.verdicts.clear()
        scores, own = _as_metrics(metrics), ranks.own_part(state)
        is_local = isinstance(self._folder, LocalFolder)
        round = None if own == "shards" else self._replicas.meet(step, own, is_local=is_local)
        sharded = own == "shards" or (round is not None and round.writer is None)
        if sharded:
            work = self._prepare_shards(step, state, scores, stage=not wait)
        elif round is None:
            work = self._prepare_file(step, state, scores, stage=not wait)
        elif round.writer == round.rank:
            with round.reporting("file"):
                self._write_first(round, step)
                put = self._prepare_file(step, state, scores, stage=not wait)
            work = functools.partial(round.publish, "file", put)
        else:
            work = self._prepare_follower(round, step, state, scores, stage=not wait)
        if wait:
            work()
        else:
            self._in_flight = BackgroundSave(
                work, self._folder.path(name_of(step, sharded=sharded))
            )

    def _write_first(self, round: ranks.SaveRound, step: int) -> None:
        """Prepare to write `step` as one file, to which other ranks may or may not add."""
        from multiprocessing.util import Finalize

        from mmstore.checkpoints.per_rank import check_replaceable

        # For a script that never calls `close`. Unlike `atexit`, this runs in a forked worker too.
        self._leaving = self._leaving or Finalize(self, self._replicas.leave, exitpriority=0)
        if isinstance(self._folder, LocalFolder):
            name = name_of(step, sharded=True)
            check_replaceable(self._catalog.look(name), self._folder.path(name), round)

    def _base_of(self, entry: Entry) -> str | None:
        return None if entry.sharded else next(iter(self._catalog.base_paths(entry)), None)

    def _settled(self) -> list[Entry]:
        with self._lock:
            self.wait()
            return self._catalog.scan()

    def _group(self) -> Any:
        if not isinstance(self._folder, LocalFolder):
            raise UnsupportedError(
                f"{self._folder.name}: a sharded state needs a directory that all ranks share, "
                "not a URL. Save there and upload it, or gather the state on one rank"
            )
        from mmstore.dcp._group import Ranks

        self._ranks = self._ranks or Ranks()
        return self._ranks

    def _decide(self, sharded: bool, decide: Callable[[], Any]) -> Any:
        return self._group().decided(decide) if sharded else decide()

    def _begin(
        self, step: int, scores: dict[str, float], *, ranks: int | None
    ) -> tuple[CheckpointInfo, Entry | None, int | None]:
        """Return the info for `step`, the step before it and the directory's lock, or refuse."""
        lock, is_incremental = self._folder.lock(), self._writer.incremental
        try:
            info = self._history.make_way(step, scores, sharded=ranks is not None)
            return info, self._catalog.before(step, ranks=ranks) if is_incremental else None, lock
        except BaseException:
            self._folder.unlock(lock)
            raise

    def _end(self, step: int, lock: int | None, *, sharded: bool) -> None:
        try:
            self._history.conclude(step, sharded=sharded)
        finally:
            self._folder.unlock(lock)

    def _prepare_file(
        self, step: int, state: Any, scores: dict[str, float], *, stage: bool
    ) -> _Work:
        copy = None
        if stage:
            # The structure is already a copy: it holds the values that are not tensors.
            with _contents_of(state) as contents:
                copy, state = self._staging.stage(contents), None
        info, before, lock = self._begin(step, scores, ranks=None)
        attrs = msgspec.structs.replace(info, ranks=[self._replicas.rank]).attrs()
        path = self._folder.path(name_of(step, sharded=False))
        is_coded = self._writer.incremental or self._writer.compress

        def put(contents: Contents) -> None:
            added = encode_attrs(attrs)
            if is_coded and self._replicas.size > 1:
                from mmstore.dcp._replicas import checksum_attrs

                added = {**added, **checksum_attrs(contents)}
            self._writer.write_file(contents, step, before, added)

        def work() -> str | None:
            try:
                if copy or is_coded:
                    with nullcontext(copy) if copy else _contents_of(state) as contents:
                        put(contents)
                else:
                    save(state, path, format="native", attrs=attrs)
                return self._history.record(step, sharded=False)
            finally:
                self._end(step, lock, sharded=False)

        return work

    def _prepare_shards(
        self, step: int, state: Any, scores: dict[str, float], *, stage: bool
    ) -> _Work:
        group, path = self._group(), self._folder.path(name_of(step, sharded=True))
        staged = group.stage(state, self._staging.stage) if stage else state
        info, before, lock = group.decided(lambda: self._begin(step, scores, ranks=group.size))

        def work() -> None:
            try:
                holders = None if group.rank else self._writer.holders(before)
                write = self._writer.rank_writer(step, before)
                group.save(staged, path, info.attrs(), write, holders)
                self._history.check_bases(group)
                fingerprint = group.decided(lambda: self._history.record(step, sharded=True))
            finally:
                if not group.rank:
                    self._end(step, lock, sharded=True)
            if group.rank:
                self._history.adopt([(step, fingerprint)])

        return work

    def _prepare_follower(
        self,
        round: ranks.SaveRound,
        step: int,
        state: Any,
        scores: dict[str, float],
        *,
        stage: bool,
    ) -> _Work:
        from mmstore.checkpoints.per_rank import Follower
        from mmstore.dcp._shares import own_contents

        try:
            if is_stored(state):
                with reading(state) as contents:
                    ours, partitioned = self._staging.stage(contents), list[Any]()
            else:
                ours, partitioned = own_contents(state, round.rank)
                ours = self._staging.stage(ours) if stage else ours
        except BaseException:
            round.finish()
            raise
        follower = Follower(self._catalog, self._writer, round, step, scores, ours, partitioned)

        def work() -> None:
            try:
                self._history.adopt([(step, follower.save())])
            finally:
                round.finish()

        return work

    def _read(
        self, step: int | None, read: Callable[[Entry, str], Any], sharded: bool
    ) -> tuple[int | None, Any]:
        """Return the step of the first checkpoint on which `read` succeeds, and its result."""
        step = None if step is None else _as_count(step, "step", 0)
        failures: dict[object, str] = {}
        with self._lock:
            self.wait()
            while True:
                entry, seen = self._decide(
                    sharded, lambda: choose_checkpoint(self._catalog, step, failures)
                )
                if entry is None:
                    return None, None
                try:
                    result = read(entry, self._folder.path(entry.name))
                except bases.DAMAGE as error:
                    failures[entry.identity] = str(error)
                    continue
                self._decide(sharded, lambda: accept_checkpoint(self._catalog, entry.name, step))  # noqa: B023
                self._history.adopt((other.step, other.fingerprint) for other in seen)
                return entry.step, result


def _contents_of(state: Any) -> AbstractContextManager[Contents]:
    return reading(state) if is_stored(state) else nullcontext(flatten(state))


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


def _as_count(value: Any, what: str, least: int) -> int:
    """Return a whole number that has room in a name. It may come as a scalar of any framework."""
    try:
        count = operator.index(value)
    except TypeError:
        count = least - 1
    if isinstance(value, bool) or not least <= count < 10**STEP_DIGITS:
        raise UnsupportedError(
            f"`{what}` must be an integer from {least} to {10**STEP_DIGITS - 1:,}, "
            f"got {reprlib.repr(value)}"
        )
    return count


def _as_metrics(metrics: Mapping[str, Any] | None) -> dict[str, float]:
    """Return each metric as a float. It may come as a tensor of one element."""
    if not isinstance(metrics, Mapping | None):
        raise UnsupportedError(
            f"`metrics` must map names to numbers, got {an(type(metrics).__name__)}"
        )
    return {check_name(k, "a metric's name"): _number(k, v) for k, v in (metrics or {}).items()}


def _number(name: str, value: Any) -> float:
    try:
        number = value.item() if hasattr(value, "item") else value
    except (ValueError, RuntimeError) as error:
        raise UnsupportedError(
            f"metric {name!r} must be one number; reduce it first, as with mean() ({error})"
        ) from error
    if not isinstance(number, numbers.Real):
        raise UnsupportedError(
            f"metric {name!r} must be a real number, got {an(type(number).__name__)}; "
            "other values belong in the state"
        )
    return float(number)
