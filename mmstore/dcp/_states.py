"""Saving and restoring whole training states on all ranks together, for `Checkpoints`."""

import dataclasses
import os
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.distributed.fsdp import FSDPModule

from mmstore.api.sources import reading
from mmstore.dcp._plan import plan
from mmstore.dcp._restoring import Restoration, check_same
from mmstore.dcp._shares import Share, share_of
from mmstore.dcp._tensors import is_distributed, world_size
from mmstore.errors import Error
from mmstore.formats.sharded.directory import commit, discard, write_rank
from mmstore.formats.sharded.slices import Checkpoint
from mmstore.memory.contents import Contents
from mmstore.memory.exchange import is_array
from mmstore.memory.structure import CONTAINERS, Pairs, children, encode_attrs
from mmstore.networks.adapters import state_of
from mmstore.networks.builtin import is_generator
from mmstore.networks.states import Open

T = TypeVar("T")


def is_sharded(state: Any) -> bool:
    """Return whether each rank has something of its own in `state`. No other rank is asked.

    That is a distributed tensor, an FSDP module, or in a job of several ranks a random generator.
    """
    waiting, seen = [state], {}
    while waiting:
        value = waiting.pop()
        if is_distributed(value) or isinstance(value, FSDPModule):
            return True
        if is_array(value) or id(value) in seen:
            continue
        seen[id(value)] = value  # held, or its id could come again
        if isinstance(value, Open):
            waiting.append(value.value)
        elif isinstance(value, torch.nn.Module):  # its state dict would take longer
            waiting += [*value._buffers.values(), *value._parameters.values(), *value.children()]
        elif isinstance(value, torch.optim.Optimizer):  # which may have no state yet
            waiting += [group["params"] for group in value.param_groups]
        elif found := state_of(value):
            if world_size() > 1 and is_generator(Pairs(found.type or "", [])):
                return True
            waiting.append(found.tree)
        elif isinstance(value, CONTAINERS):
            waiting += reversed([part for _, part in children(value)])
    return False


class Ranks:
    """The ranks of this job. Each makes one, and then makes the same calls in the same order.

    They talk over a gloo group of their own, so a save on a background thread does not cross
    training's collectives. Calls must not overlap. Without a process group there is one rank.
    """

    def __init__(self) -> None:
        self._group: Any = dist.new_group(backend="gloo") if dist.is_initialized() else None
        self._rank, self._size = dist.get_rank() if self._group else 0, world_size()
        self.is_coordinator = self._rank == 0

    def broadcast(self, value: Any) -> Any:
        """Return the coordinator's `value`."""
        box = [value]
        if self._size > 1:
            dist.broadcast_object_list(box, 0, self._group)
        return box[0]

    def stage(self, state: Any, copy: Callable[[Contents], Contents]) -> Share | Exception:
        """Return what `save` takes in place of `state`, which may then change. No rank is asked.

        `copy` puts this rank's slices aside. A failure is returned, so that `save` can raise it
        on every rank.
        """
        try:
            share = share_of(state, self._rank)
            return dataclasses.replace(share, slices=copy(share.slices))
        except Exception as error:
            return error

    def save(self, state: Any, directory: str, attrs: Mapping[str, Any] | None = None) -> None:
        """Replace the checkpoint in `directory` durably, or raise on every rank."""
        directory = os.fspath(directory)

        def describe() -> Share:
            if isinstance(state, Exception):
                raise state
            return state if isinstance(state, Share) else share_of(state, self._rank)

        share = self._together(describe)
        reports = self._gather(self._together(share.report))
        decided = self._together(lambda: reports and plan(reports, encode_attrs(attrs), directory))
        names = self._scatter(decided and decided[1])
        written = []
        try:
            self._together(
                lambda: written.append(write_rank(directory, self._rank, share.chosen(names)))
            )
        except Exception:
            # Safe even if the group has failed: with no word from this rank, there is no commit.
            for file in written:
                discard(directory, self._rank, file.token)
            raise
        files = self._gather(written[0])

        def finish() -> None:
            if decided:
                decided[0].files = files
                commit(directory, decided[0])

        self._together(finish)

    def restore(self, directory: str, into: Any) -> Any:
        """Fill `into` from a sharded checkpoint or a single file, and return it.

        No rank changes anything until all have matched and verified their parts. If one fails,
        all raise its class of error.
        """
        directory = os.fspath(directory)
        with ExitStack() as stack:

            def prepare() -> tuple[Restoration, object]:
                if not os.path.isdir(directory):
                    return Restoration(stack.enter_context(reading(directory)), into), None
                checkpoint = Checkpoint(directory)
                rank = self._rank if checkpoint.world_size == self._size else None
                return Restoration(checkpoint.contents("r", rank), into), checkpoint.index.files[0]

            restoration, seen = self._together(prepare)
            expected = self.broadcast(seen)
            self._together(lambda: check_same(directory, [seen, expected]))
            return self._together(restoration.apply)

    def close(self) -> None:
        """Release the group, unless the job has ended it already."""
        group, self._group = self._group, None
        if group is not None and group in dist.distributed_c10d._world.pg_map:
            dist.destroy_process_group(group)

    def _together(self, step: Callable[[], T]) -> T:
        """Return the result of `step`, once it has succeeded on every rank."""
        failure = None
        try:
            result = step()
        except Exception as error:
            failure = error
        lowest = torch.tensor([self._rank if failure else self._size], device="cpu")
        if self._size > 1:
            dist.all_reduce(lowest, dist.ReduceOp.MIN, self._group)
        if (rank := int(lowest)) == self._size:
            return result
        box = [failure and _portable(failure, self._rank)]
        if self._size > 1:
            dist.broadcast_object_list(box, rank, self._group)
        assert box[0]
        if failure and (rank == self._rank or type(failure) is type(box[0])):
            raise failure
        raise box[0] from failure

    def _gather(self, value: Any) -> Any:
        """Return everyone's `value` on the coordinator, and `None` elsewhere."""
        values = [value] * self._size if self.is_coordinator else None
        if self._size > 1:
            dist.gather_object(value, values, 0, self._group)
        return values

    def _scatter(self, values: Any) -> Any:
        """Return this rank's one of the coordinator's `values`."""
        box = [values and values[0]]
        if self._size > 1:
            dist.scatter_object_list(box, values, 0, self._group)
        return box[0]


def _portable(error: Exception, rank: int) -> Exception:
    """Return what the other ranks raise for an error of `rank`."""
    if isinstance(error, OSError) and error.errno:
        return OSError(error.errno, f"{error.strerror} (on rank {rank})", error.filename)
    if isinstance(error, Error):
        return type(error)(f"on rank {rank}: {error}")
    return Error(f"rank {rank} failed with {error!r}")
