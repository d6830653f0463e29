"""How the ranks of a `torch.distributed` job agree on a save of a state that is not sharded.

They use the job's key-value store and no collective, since a script may well save on only some of
them. No rank can tell one that is late from one that will never come. So one rank writes its file
without the others, and they add what they have of their own whenever they do come.
"""

import collections
import os
import pickle
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from mmstore.errors import BusyError

# Seconds to wait.
_FOR_HIGHER = 2.0  # only to spare ranks that differ the writing of one file first
_FOR_ABSENT = 20.0  # for a rank that may never come
_FOR_LOWER = 300.0  # it may be evaluating, while the rest have nothing to do
_FOR_WORK = 3600.0  # for a rank that has come, and is writing

_PROCESS = os.urandom(8).hex()
_calls: collections.Counter[tuple[str, int]] = collections.Counter()  # a step may be saved again


def _distributed() -> Any:
    module = sys.modules.get("torch.distributed")
    return module if module and module.is_available() and module.is_initialized() else None


def own_part(state: Any, generators: list[Any] | None = None) -> str | None:
    """Return what shows that each rank has its own in `state`, and collect its `generators`."""
    if not _distributed():
        return None
    from mmstore.dcp import _tensors

    return _tensors.own_part(state, generators)


class JobStore:
    """The keys of a store under `prefix`. Some hold a set of ranks."""

    def __init__(self, job: Any, prefix: str, store: Any) -> None:
        self.store = job.PrefixStore(prefix, store)

    def add_rank(self, key: str, rank: int) -> None:
        """Add `rank` to the set at `key`."""
        self.store.append(key, f"{rank} ")

    def ranks_in(self, key: str) -> set[int]:
        """Return the set of ranks at `key`."""
        return set(map(int, self.store.get(key).split())) if self.has(key) else set()

    def has(self, key: str) -> bool:
        """Return whether anyone has set `key`."""
        return bool(self.store.check([key]))

    def agree(self, key: str, proposal: str) -> str:
        """Return the first proposal that any rank has made for `key`."""
        return str(self.store.compare_set(key, "", proposal).decode())


class Replicas:
    """The ranks that have a `Checkpoints` on the directory `name`, which `key` identifies.

    Without a job this is `rank` 0 of a `size` of 1. `gone` is what a store raises once the process
    that served it has ended.
    """

    def __init__(self, name: str, key: str) -> None:
        self.name, self._key = name, key
        self.rank, self.size = 0, 1
        self._joined: tuple[object, str] | None = None  # the job, and its attempt
        self._written: SaveRound | None = None
        self._saves = 0
        self.join()

    def join(self) -> bool:
        """Tell the others of this rank, and return whether there are any."""
        job = _distributed()
        if not job or job.get_world_size() == 1:
            self.rank, self.size, self._joined = 0, 1, None
            return False
        self.rank, self.size = job.get_rank(), job.get_world_size()
        self.gone: type[Exception] = job.DistError
        root = JobStore(job, "mmstore/checkpoints", job.distributed_c10d._get_default_store())
        attempt = self._joined[1] if self._joined else "0"
        with suppress(self.gone):
            attempt = _attempt(root, self.rank)
        if self._joined != (job.group.WORLD, attempt):
            self._joined, self.lowest = (job.group.WORLD, attempt), self.rank
            self.everywhere = JobStore(job, attempt, root.store)
            self.kv = JobStore(job, self._key, self.everywhere.store)
            with suppress(self.gone):
                self.kv.add_rank("joined", self.rank)
                self.everywhere.add_rank("joined", self.rank)
                self.lowest = min(self.kv.ranks_in("joined"))
        return True

    def meet(self, step: int, own: str | None, *, is_local: bool) -> "SaveRound | None":
        """Agree on who writes `step`, unless there is no other rank. `own` is from `own_part`."""
        if not self.join():
            return None
        if self._written and self._written.step == step:  # they may be adding to that file
            self._written.wait_for("joined" if self._saves == 1 else "saving")
        _calls[self._key, step] += 1
        kv = JobStore(_distributed(), f"{step}.{_calls[self._key, step]}", self.kv.store)
        writer: int | None = self.lowest
        with suppress(self.gone):
            kv.add_rank("callers", self.rank)
            if self.rank not in (saving := self.kv.ranks_in("saving")):
                self.kv.add_rank("saving", self.rank)
            self.lowest = min(self.kv.ranks_in("joined"))
            if self.rank == self.lowest:
                proposal = "all" if is_local and self._all_come(kv, own) else str(self.rank)
            else:  # it stands in for a lowest rank that does not come
                timeout = _FOR_LOWER if self.lowest in saving or not is_local else _FOR_ABSENT
                timeout *= self.lowest in saving or not self._written
                _poll(lambda: kv.has("writer"), timeout)
                proposal = str(self.rank)
            found = kv.agree("writer", proposal)
            writer = None if found == "all" else int(found)
        round = SaveRound(self, kv, step, writer)
        self._saves += 1
        self._written = round if writer == self.rank else None
        return round

    def leave(self) -> None:
        """Let the others finish with what this rank wrote last, since it may serve the store."""
        round, self._written = self._written, None
        if round and self.rank == 0:
            round.wait_for("joined")

    def _all_come(self, kv: JobStore, own: str | None) -> bool:
        """Return whether every rank is here to write its own part, if they are likely to differ."""
        differ = self.kv.has("differ")
        if not (differ or own == "optimizer" or (own and not self._saves)):
            return False
        timeout = _FOR_ABSENT if own == "optimizer" else _FOR_HIGHER  # one rank would be refused
        _poll(lambda: kv.has("writer") or len(kv.ranks_in("callers")) == self.size, timeout)
        if all_came := len(kv.ranks_in("callers")) == self.size:
            self.kv.store.set("differ", "yes")
        elif differ:
            self.kv.store.delete_key("differ")
        return all_came


class SaveRound:
    """One save. Its `writer` is the rank that writes one file, or `None` if all write shards."""

    def __init__(self, replicas: Replicas, kv: JobStore, step: int, writer: int | None) -> None:
        self._replicas, self.kv, self.step, self.writer = replicas, kv, step, writer
        self.rank, self.size, self.gone = replicas.rank, replicas.size, replicas.gone

    def absent(self, ranks: set[int]) -> set[int]:
        """Wait for `ranks` to call, and return those that do not."""
        _poll(lambda: ranks <= self.kv.ranks_in("callers"), _FOR_ABSENT)
        return ranks - self.kv.ranks_in("callers")

    def wait_for(self, key: str) -> None:
        """Wait a little for the ranks at `key` to call, and then for all callers to finish."""
        ranks_in = self.kv.ranks_in
        with suppress(self.gone):
            expected = self._replicas.kv.ranks_in(key)
            _poll(lambda: expected <= ranks_in("callers"), _FOR_HIGHER)
            _poll(lambda: ranks_in("callers") <= {self.rank, *ranks_in("done")}, _FOR_LOWER)

    def publish(self, key: str, work: Callable[[], Any]) -> None:
        """Do `work`, and let the other ranks `receive` its result or its failure."""
        with self.reporting(key):
            result = work()
        with suppress(self.gone):
            self.kv.store.set(key, pickle.dumps(result))

    @contextmanager
    def reporting(self, key: str) -> Iterator[None]:
        """Let the other ranks `receive` a failure in this context."""
        from mmstore.dcp._group import portable

        try:
            yield
        except BaseException as error:
            with suppress(self.gone):
                self.kv.store.set(key, pickle.dumps(portable(error, self.rank)))
            raise

    def receive(self, key: str) -> Any:
        """Return what another rank publishes, or raise its failure."""
        if not _poll(lambda: self.kv.has(key), _FOR_WORK):
            raise BusyError(
                f"{self._replicas.name}: the rank that writes this step has not finished in "
                f"{_FOR_WORK:g} s. Look for the cause in its output"
            )
        result = pickle.loads(self.kv.store.get(key))  # from this job, as in torch's collectives
        if isinstance(result, Exception):
            raise result
        return result

    def offer(self, token: str) -> None:
        """Name the file that has this rank's own values, or none if it has only the writer's."""
        self.kv.store.append("offers", f"{self.rank}:{token} ")

    def offers(self) -> dict[int, str]:
        """Wait for the ranks that may yet come, and return the offers that all agree to take."""
        replicas, kv = self._replicas, self.kv

        def offered() -> str:
            return str(kv.store.get("offers").decode())

        def have_come(ranks: set[int]) -> bool:
            awaited = ranks - {self.writer, *_parsed(offered()), *kv.ranks_in("done")}
            return not awaited or kv.has("taken")

        def likely() -> set[int]:
            if replicas.kv.has("settled"):
                return replicas.kv.ranks_in("saving")
            elsewhere = replicas.everywhere.ranks_in("joined") - replicas.kv.ranks_in("joined")
            return set(range(self.size)) - elsewhere

        if not replicas.kv.has("settled") or replicas.lowest in likely():
            _poll(lambda: have_come({replicas.lowest}), _FOR_LOWER)
        if not _poll(lambda: have_come(likely()), _FOR_ABSENT):
            replicas.kv.store.set("settled", "yes")
        _poll(lambda: have_come(kv.ranks_in("callers")), _FOR_WORK)
        taken = _parsed(kv.agree("taken", offered()))
        if len(taken) == self.size - 1:
            replicas.kv.store.set("differ", "yes")
        return taken

    def finish(self) -> None:
        """Say that this rank has no more use for the store."""
        with suppress(self.gone):
            self.kv.add_rank("done", self.rank)


def _attempt(root: JobStore, rank: int) -> str:
    """Return a number that grows when the job is restarted, as torchrun may do on the same store.

    Its own count of restarts can differ between machines.
    """
    while True:
        attempt = root.agree("attempt", "0")
        if root.agree(f"{attempt}/rank{rank}", _PROCESS) == _PROCESS:
            return attempt
        root.store.compare_set("attempt", attempt, str(int(attempt) + 1))


def _parsed(offers: str) -> dict[int, str]:
    return {int(rank): token for rank, token in (offer.split(":") for offer in offers.split())}


def _poll(condition: Callable[[], bool], timeout: float) -> bool:
    end, pause = time.monotonic() + timeout, 0.0001
    while not condition():
        if time.monotonic() >= end:
            return False
        time.sleep(pause := min(2 * pause, 0.05))
    return True
