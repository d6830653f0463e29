"""A process group: its collectives, and the save and restore that `Checkpoints` runs on it."""

import dataclasses
import os
import pickle
import secrets
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from mmstore.api.location import reading
from mmstore.contents.encoder import encode_attrs
from mmstore.contents.table import Contents
from mmstore.dcp._plan import plan
from mmstore.dcp._restore import Restoration, check_same
from mmstore.dcp._shares import Share, share_of
from mmstore.dcp._tensors import world_size
from mmstore.errors import BusyError, Error
from mmstore.formats.sharded.index import RankWriter, commit, discard, write_rank
from mmstore.formats.sharded.slices import Checkpoint

T = TypeVar("T")


class Group:
    """The ranks of this job. Each makes one, and then makes the same calls in the same order.

    They talk over a gloo group of their own, so a save on a background thread does not cross
    training's collectives. torch does not know of that group, so the save also outlasts
    `destroy_process_group`. Calls must not overlap. Without a process group there is one rank.
    """

    def __init__(self) -> None:
        self.size = world_size()
        self.rank = dist.get_rank() if self.size > 1 else 0
        self._group: Any = _connect(self.rank, self.size) if self.size > 1 else None

    def together(self, step: Callable[[], T]) -> T:
        """Return the result of `step`, once it has succeeded on every rank."""
        failure = None
        try:
            result = step()
        except Exception as error:
            failure = error
        lowest = torch.tensor([self.rank if failure else self.size], device="cpu")
        if self.size > 1:
            self._group.allreduce(lowest, dist.ReduceOp.MIN).wait()
        if (rank := int(lowest)) == self.size:
            return result
        first = self.broadcast(failure and portable(failure, self.rank), rank)
        if failure and (rank == self.rank or type(failure) is type(first)):
            raise failure
        raise first from failure

    def decided(self, decide: Callable[[], Any]) -> Any:
        """Run `decide` on rank 0 alone, and give every rank its result or its failure."""
        return self.broadcast(self.together(lambda: None if self.rank else decide()))

    def broadcast(self, value: Any, source: int = 0) -> Any:
        """Return the `value` of the rank `source`."""
        if self.size == 1:
            return value
        move = lambda data: self._group.broadcast(data, source)  # noqa: E731
        return _give(value, move) if self.rank == source else _take(move)

    def gather(self, value: Any) -> Any:
        """Return everyone's `value` on rank 0, and `None` elsewhere."""
        if self.rank == 0:
            return [value, *map(self._receive, range(1, self.size))]
        self._send(value, 0)
        return None

    def scatter(self, values: Any) -> Any:
        """Return this rank's one of rank 0's `values`."""
        if self.rank:
            return self._receive(0)
        for rank in range(1, self.size):
            self._send(values[rank], rank)
        return values[0]

    def close(self) -> None:
        """Release the connections."""
        self._group = None

    def _send(self, value: Any, rank: int) -> None:
        _give(value, lambda data: self._group.send([data], rank, 0))

    def _receive(self, rank: int) -> Any:
        return _take(lambda data: self._group.recv([data], rank, 0))


def _connect(rank: int, size: int) -> Any:
    """Return a gloo group that has met under a name which no other has had.

    Not `new_group`: the store can outlive a restart by torchrun, and then has the addresses of
    dead processes under the names that torch would use.
    """
    job: Any = dist
    store = job.PrefixStore("mmstore/groups", job.distributed_c10d._get_default_store())
    name = secrets.token_hex(8)
    if rank:
        store.append("asking", f"{name} ")
        name = store.get(name).decode()
        store.add(name, 1)
    else:
        store.append("asking", "")
        end, told = time.monotonic() + store.timeout.total_seconds(), set[str]()
        while store.add(name, 0) < size - 1:
            if time.monotonic() > end:
                raise BusyError(
                    "not every rank has come to save or restore a state of which each has a part. "
                    "Make the same calls on all ranks"
                )
            for asked in set(store.get("asking").decode().split()) - told:
                store.set(asked, name)
                told.add(asked)
            time.sleep(0.005)
        store.set("asking", "")
    return job.ProcessGroupGloo(job.PrefixStore(name, store), rank, size)


def _give(value: T, move: Callable[[torch.Tensor], Any]) -> T:
    data = torch.frombuffer(bytearray(pickle.dumps(value)), dtype=torch.uint8)
    move(torch.tensor([len(data)], device="cpu")).wait()
    move(data).wait()
    return value


def _take(move: Callable[[torch.Tensor], Any]) -> Any:
    move(size := torch.tensor([0], device="cpu")).wait()
    move(data := torch.empty(int(size), dtype=torch.uint8, device="cpu")).wait()
    return pickle.loads(data.numpy().data)  # from a rank of this job, as in torch's collectives


def portable(error: BaseException, rank: int) -> Exception:
    """Return what the other ranks raise for an error of `rank`."""
    if isinstance(error, OSError) and error.errno:
        return OSError(error.errno, f"{error.strerror} (on rank {rank})", error.filename)
    if isinstance(error, Error):
        return type(error)(f"on rank {rank}: {error}")
    return Error(f"rank {rank} failed with {error!r}")


class Ranks(Group):
    """A group that saves and restores."""

    def stage(self, state: Any, copy: Callable[[Contents], Contents]) -> Share | Exception:
        """Return what `save` takes in place of `state`, which may then change. No rank is asked.

        `copy` puts this rank's slices aside. A failure is returned, so that `save` can raise it
        on every rank.
        """
        try:
            share = share_of(state, self.rank)
            return dataclasses.replace(share, slices=copy(share.slices))
        except Exception as error:
            return error

    def save(
        self,
        state: Any,
        directory: str,
        attrs: Mapping[str, Any] | None = None,
        write: RankWriter | None = None,
        holders: Mapping[str, int] | None = None,
    ) -> None:
        """Replace the checkpoint in `directory` durably, or raise on every rank."""
        directory = os.fspath(directory)

        def describe() -> Share:
            if isinstance(state, Exception):
                raise state
            return state if isinstance(state, Share) else share_of(state, self.rank)

        share = self.together(describe)
        reports = self.gather(self.together(lambda: share.report(self.size)))
        decided = self.together(
            lambda: reports and plan(reports, encode_attrs(attrs), directory, holders)
        )
        names = self.scatter(decided and decided[1])
        written, put = [], write or write_rank
        try:
            self.together(lambda: written.append(put(directory, self.rank, share.chosen(names))))
        except Exception:
            # Safe even if the group has failed: with no word from this rank, there is no commit.
            for file in written:
                discard(directory, self.rank, file.token)
            raise
        files = self.gather(written[0])

        def finish() -> None:
            if decided:
                decided[0].files = files
                commit(directory, decided[0])

        self.together(finish)

    def restore(self, directory: str, into: Any, *, strict: bool = True) -> Any:
        """Fill `into` from a sharded checkpoint or a single file, and return it.

        No rank changes anything until all have matched and verified their parts. If one fails,
        all raise its class of error.
        """
        directory = os.fspath(directory)
        with ExitStack() as stack:

            def prepare() -> tuple[Restoration, object]:
                if not os.path.isdir(directory):
                    return Restoration(stack.enter_context(reading(directory)), into, strict), None
                checkpoint = Checkpoint(directory)
                rank = self.rank if checkpoint.world_size == self.size else None
                return Restoration(
                    checkpoint.contents("r", rank), into, strict
                ), checkpoint.index.files[0]

            restoration, seen = self.together(prepare)
            expected = self.broadcast(seen)
            self.together(lambda: check_same(directory, [seen, expected]))
            return self.together(restoration.apply)
