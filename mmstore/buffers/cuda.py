"""`DeviceMemory`: bytes on a GPU, and the streams that may be working on them."""

import copy
import os
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from mmstore.buffers.base import Memory, View
from mmstore.cuda.driver import Driver, Stream, caller_streams, driver, scope, stream_getters
from mmstore.errors import DeviceError
from mmstore.layout.desc import Desc
from mmstore.layout.dtypes import Array
from mmstore.layout.geometry import is_dense


class DeviceMemory(Memory):
    """`nbytes` at `start` on the GPU `index`, which last as long as `owner`.

    `streams` were the current ones when this was made. Streams belong to a thread, so another
    thread that reads the bytes could not find them.
    """

    __slots__ = ("_nbytes", "_start", "device", "index", "owner", "streams")

    # Whether the owner may use the bytes on a stream that is unknown here.
    is_private = False
    # Whether all work on the bytes is known to be over.
    is_settled = False

    def __init__(self, index: int, start: int, nbytes: int, owner: Any) -> None:
        self.index, self.device, self.owner = index, f"cuda:{index}", owner
        self._start, self._nbytes = start, nbytes
        self.streams = caller_streams(index)

    @property
    def data(self) -> Array:
        raise DeviceError(
            f"the tensor is on {self.device}, and this needs host memory; "
            "copy it with mmstore.repack(tensor, device='cpu')"
        )

    @property
    def nbytes(self) -> int:
        return self._nbytes

    @property
    def address(self) -> int:
        return self._start

    def why_read_only(self) -> str | None:
        return None

    def span(self, start: int, nbytes: int, owner: object) -> Memory:
        memory = copy.copy(self)
        memory._start, memory._nbytes, memory.owner = start, nbytes, owner
        return memory


def on_gpu(view: View) -> DeviceMemory:
    """Return the memory of a view that is known to be on a GPU."""
    assert isinstance(view.memory, DeviceMemory)
    return view.memory


def streams_of(index: int, memories: Iterable[DeviceMemory]) -> list[Stream]:
    """Return every stream that work on `memories` must follow, the caller's own first."""
    earlier = [stream for memory in memories for stream in memory.streams]
    return list(dict.fromkeys([*caller_streams(index), *earlier]))


@contextmanager
def in_callers_order(memories: list[DeviceMemory]) -> Iterator[tuple[Driver, Stream]]:
    """Give a stream for work on one GPU, which then counts as queued on all the caller's."""
    with scope(index := memories[0].index) as cuda:
        main, *others = streams_of(index, memories)
        for other in others:
            cuda.wait(main, cuda.mark(other))
        try:
            yield cuda, main
        finally:
            if any(memory.is_private for memory in memories):
                cuda.finish(main)
            for other in others:
                cuda.wait(other, cuda.mark(main))


def follow(memory: DeviceMemory) -> None:
    """Make the caller's streams follow those that `memory` was made on, and each other."""
    with in_callers_order([memory]):
        pass


class _Loan:
    """What keeps `DeviceMemory` alive for an array of another framework."""

    __slots__ = ("__weakref__",)


def hand_over(memory: DeviceMemory) -> object:
    """Make `memory` ready for the caller's streams, and return the owner for an array over it.

    A pool gives a dropped block to its next caller at once, in the order of the one stream that
    it was allocated on. So when the owner goes, that stream is made to wait for the borrower's:
    those that are current now, and those that are then.
    """
    follow(memory)
    loan, getters = _Loan(), stream_getters(memory.index)
    used = [current() for current in getters]
    weakref.finalize(loan, _take_back, memory, driver(), used, getters, os.getpid()).atexit = False
    return loan


def _take_back(
    memory: DeviceMemory,
    cuda: Driver,
    used: list[Stream],
    getters: list[Callable[[], Stream]],
    process: int,
) -> None:
    if os.getpid() != process:  # a forked child can make no CUDA call
        return
    with suppress(RuntimeError):  # a GPU that has failed says so at the next call
        streams = {*used, *[current() for current in getters]}
        if pairs := [(home, other) for home in memory.streams for other in streams - {home}]:
            with cuda.selected(memory.index):
                for home, other in pairs:
                    cuda.wait(home, cuda.mark(other))


def allocate(desc: Desc, device: str, *, zeroed: bool = False) -> View:
    """Return a view of new memory on a GPU. Gaps are always zeroed."""
    with scope(index := gpu_index(device)) as cuda:
        start, owner = cuda.allocate(desc.nbytes)
    memory = DeviceMemory(index, start, desc.nbytes, owner)
    if desc.nbytes and (zeroed or not is_dense(desc)):
        with in_callers_order([memory]) as (cuda, stream):
            cuda.zero(stream, start, desc.nbytes)
    return View(desc, memory)


def gpu_index(device: str) -> int:
    """Return the number in a GPU's name from `as_device`."""
    return int(device.removeprefix("cuda:"))
