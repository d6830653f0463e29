"""What a `Checkpoints` does about the other processes of a `torch.distributed` job."""

import sys
from collections.abc import Callable
from typing import Any, TypeVar

from mmstore import errors

T = TypeVar("T")


def _distributed() -> Any:
    module = sys.modules.get("torch.distributed")
    return module if module and module.is_available() and module.is_initialized() else None


def is_sharded(state: Any) -> bool:
    """Return whether each rank has a part of `state`, so that all must take part in a call."""
    if not _distributed():
        return False
    from mmstore.dcp import _states

    return _states.is_sharded(state)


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

    They hold the same state, so only the lowest writes it. They meet in the job's key-value
    store and never wait for each other, since a script may well make one on a single rank.
    """

    def __init__(self, key: str) -> None:
        self._key = f"mmstore/checkpoints/{key}"
        self._joined: Any = None
        self.join()

    def join(self) -> None:
        """Tell the others of this rank, if the job has started."""
        if (module := _distributed()) and self._joined is not module.group.WORLD:
            module.distributed_c10d._get_default_store().append(self._key, f"{module.get_rank()} ")
            self._joined = module.group.WORLD

    def is_writer(self) -> bool:
        """Return whether no lower rank has joined."""
        self.join()
        if not (module := _distributed()) or module.get_rank() == 0:
            return True
        joined = module.distributed_c10d._get_default_store().get(self._key)
        return bool(min(map(int, joined.split())) == module.get_rank())
