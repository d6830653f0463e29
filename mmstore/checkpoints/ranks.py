"""Which ranks of a `torch.distributed` job write a state that is not sharded."""

import collections
import sys
import time
from contextlib import suppress
from typing import Any, Literal, TypeAlias

from mmstore.memory.reading import warn

Writer: TypeAlias = Literal["all", "this", "other"]

# Seconds to wait. Long for a lower rank, which may be evaluating while the rest have nothing to
# do. Short for the higher ones, since many scripts save on rank 0 only.
_FOR_LOWER, _FOR_HIGHER = 300.0, 20.0
_calls: collections.Counter[tuple[str, int]] = collections.Counter()  # a step may be saved again


def _distributed() -> Any:
    module = sys.modules.get("torch.distributed")
    return module if module and module.is_available() and module.is_initialized() else None


def own_part(state: Any) -> str | None:
    """Return `"shards"` or `"generators"` if each rank has its own in `state`."""
    if not _distributed():
        return None
    from mmstore.dcp import _differences

    return _differences.own_part(state)


class Replicas:
    """The ranks that have a `Checkpoints` on the directory `name`, which `key` identifies.

    They sign rolls in the job's key-value store and use no collective, since a script may well
    save on only some of them.
    """

    def __init__(self, name: str, key: str) -> None:
        self._name, self._key = name, f"mmstore/checkpoints/{key}"
        self._world: Any = None
        self._lowest = self._rank = 0
        self._is_settled = False
        self.join()

    def join(self) -> bool:
        """Tell the others of this rank, and return whether there are any."""
        job = _distributed()
        if not job or job.get_world_size() == 1:
            return False
        if self._world is not job.group.WORLD:
            self._world, self._rank = job.group.WORLD, job.get_rank()
            self._store = job.PrefixStore(self._key, self._world.get_group_store())
            self._lowest, self._is_settled = self._rank, False
            with suppress(job.DistError):
                self._sign("joined")
                self._lowest = min(self._signed("joined"))
        return True

    def writer(self, step: int, *, together: bool) -> Writer:
        """Return who writes `step`. Only to do it `together` does a rank wait for another."""
        if not self.join():
            return "this"
        if self._is_settled and not together:
            return "other" if self._rank else "this"
        with suppress(_distributed().DistError):  # the store was rank 0's, which has finished
            self._lowest, saving = min(self._signed("joined")), self._signed("saving")
            self._is_settled = 0 in saving  # no lower rank can join
            if self._rank not in saving:
                self._sign("saving")
            if together:
                return self._meet(step)
            if self._rank in saving:
                self._check(saving)
        return "this" if self._rank == self._lowest else "other"

    def leave(self) -> None:
        """Warn if other ranks have left the writing to this one in vain."""
        if self.join() and self._rank == self._lowest:
            with suppress(_distributed().DistError):
                self._check(self._signed("saving"))

    def _check(self, saving: set[int]) -> None:
        if saving and self._lowest not in saving:
            warn(
                f"{self._name}: what rank {min(saving)} saves is not written. That is left to rank "
                f"{self._lowest}, the lowest with a Checkpoints here, which has never called save. "
                "Call it there too, or give each rank a directory"
            )

    def _meet(self, step: int) -> Writer:
        """The last rank to come decides, or the first to tire. Either way the step is written."""
        store, rank, size = self._store, self._rank, self._world.size()
        _calls[self._key, step] += 1
        verdict = f"{step}.{_calls[self._key, step]}"
        if store.add(f"{verdict}/callers", 1) == size:
            store.compare_set(verdict, "", "all")
        patience = _FOR_HIGHER if rank == self._lowest else _FOR_LOWER
        if rank in self._signed("tired") and len(self._signed("saving")) < size:
            patience = 0
        end, pause = time.monotonic() + patience, 0.0002
        while time.monotonic() < end and not store.check([verdict]):
            time.sleep(pause := min(2 * pause, 0.05))
        found = store.compare_set(verdict, "", str(rank)).decode()
        if found == "all":
            return "all"
        if patience and int(found) == rank:
            self._sign("tired")
            warn(
                f"{self._name}: not every rank came to save step {step} within {patience:g} s, so "
                f"it has the random generators of rank {rank} only. Call save on all ranks to keep "
                "each one's own"
            )
        return "this" if rank in (int(found), self._lowest) else "other"

    def _sign(self, roll: str) -> None:
        self._store.append(roll, f"{self._rank} ")

    def _signed(self, roll: str) -> set[int]:
        return set(map(int, self._store.get(roll).split())) if self._store.check([roll]) else set()
