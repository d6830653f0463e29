"""What a `Checkpoints` does about the other processes of a `torch.distributed` job."""

import sys
import time
from collections.abc import Callable
from typing import Any, TypeVar

from mmstore import errors
from mmstore.memory.exchange import is_array
from mmstore.memory.reading import warn
from mmstore.memory.structure import Node, Path
from mmstore.networks.flatten import Flattened

T = TypeVar("T")

# Seconds to wait for ranks that have made no `Checkpoints` yet, and for those that have.
_PATIENCE = 10, 300


def _distributed() -> Any:
    module = sys.modules.get("torch.distributed")
    return module if module and module.is_available() and module.is_initialized() else None


def differs_by_rank(state: Any) -> bool:
    """Return whether each rank has shards or random generators of its own in `state`."""
    if not _distributed():
        return False
    from mmstore.dcp import _states

    return _states.is_sharded(state)


class _Search(Flattened):
    """A walk that reads no tensor, and passes over what cannot be saved."""

    found = False

    def other(self, value: Any, path: Path) -> Node:
        from mmstore.dcp._tensors import is_distributed

        self.found = self.found or is_distributed(value)
        try:
            return None if self.found or is_array(value) else super().other(value, path)
        except errors.Error:
            return None


def has_shards(state: Any) -> bool:
    """Return whether `state` has a tensor of which no rank holds all."""
    return _Search(state).found


def new_ranks() -> Any:
    """Return the ranks of this job, with a process group of their own. Every rank must call."""
    from mmstore.dcp import _states

    return _states.Ranks()


def decided(ranks: Any, decide: Callable[[], T]) -> T:
    """Run `decide` on the coordinator alone, and give every rank its result or its failure."""
    if ranks.is_coordinator:
        try:
            result = decide()
        except Exception as error:
            ranks.broadcast({"failure": _describe(error)})
            raise
        ranks.broadcast({"result": result})
        return result
    answer = ranks.broadcast(None)
    if "result" in answer:
        return answer["result"]  # type: ignore[no-any-return]
    kind, arguments = answer["failure"]
    raise (OSError if kind == "OSError" else getattr(errors, kind))(*arguments)


def _describe(error: Exception) -> tuple[str, list[Any]]:
    if isinstance(error, OSError) and error.errno:
        return "OSError", [error.errno, error.strerror, error.filename and str(error.filename)]
    for kind in type(error).__mro__:
        if getattr(errors, kind.__name__, None) is kind:
            return kind.__name__, [str(error)]
    return "Error", [f"the coordinator failed with {error!r}"]


class Replicas:
    """The ranks that have a `Checkpoints` on the directory that `key` identifies.

    They meet in the job's key-value store and use no collective, since a script may well make one
    on a single rank.
    """

    def __init__(self, key: str) -> None:
        self._key = f"mmstore/checkpoints/{key}"
        self._world: Any = None
        self.join()

    def join(self) -> None:
        """Tell the others of this rank, if the job has started."""
        if (module := _distributed()) and self._world is not module.group.WORLD:
            self._sign("joined")
            self._world = module.group.WORLD

    def is_writer(self) -> bool:
        """Return whether no lower rank has joined. The lowest writes a state that all hold."""
        self.join()
        rank = module.get_rank() if (module := _distributed()) else 0
        return rank == 0 or rank == min(self._signed("joined"))

    def all_save(self, name: str) -> bool:
        """Return whether every rank saves to the directory `name`. All get the same answer."""
        self.join()
        store, verdict, start = _store(), f"{self._key}/verdict", time.monotonic()
        size, gave_up = _distributed().get_world_size(), False
        if not store.check([verdict]):
            self._sign("saving")
        while not store.check([verdict]):
            if len(self._signed("saving")) == size:
                store.compare_set(verdict, "", "all")
            elif time.monotonic() - start > _PATIENCE[len(self._signed("joined")) == size]:
                gave_up = store.compare_set(verdict, "", "one") == b"one"
            else:
                time.sleep(0.05)
        if gave_up:
            warn(
                f"{name}: not every rank saves here, so the checkpoints have the random generators "
                "of one rank only. Call save on all ranks to keep each one's own"
            )
        return bool(store.get(verdict) == b"all")

    def _sign(self, roll: str) -> None:
        _store().append(f"{self._key}/{roll}", f"{_distributed().get_rank()} ")

    def _signed(self, roll: str) -> set[int]:
        return set(map(int, _store().get(f"{self._key}/{roll}").split()))


def _store() -> Any:
    return _distributed().distributed_c10d._get_default_store()
