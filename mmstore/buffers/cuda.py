"""`CudaBuffer`: bytes on a GPU, and the streams that may be working on them."""

import copy
import os
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from mmstore.buffers.base import Buffer, View, gpu_index
from mmstore.cuda.backends import Driver, Stream
from mmstore.cuda.driver import (
    caller_streams,
    driver,
    is_captured,
    reachable,
    scope,
    stream_getters,
)
from mmstore.errors import DeviceError
from mmstore.layout.desc import Desc
from mmstore.layout.dtypes import Array
from mmstore.layout.geometry import is_dense

# Dropped buffers that wait for a graph's capture to end, and the streams that have used each.
_held_back: deque[tuple["CudaBuffer", list[Stream]]] = deque()


class CudaBuffer(Buffer):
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

    def span(self, start: int, nbytes: int, owner: object) -> Buffer:
        buffer = copy.copy(self)
        buffer._start, buffer._nbytes, buffer.owner = start, nbytes, owner
        return buffer


def on_gpu(view: View) -> CudaBuffer:
    """Return the buffer of a view that is known to be on a GPU."""
    assert isinstance(view.buffer, CudaBuffer)
    return view.buffer


def streams_of(index: int, buffers: Iterable[CudaBuffer]) -> list[Stream]:
    """Return every stream that work on `buffers` must follow, the caller's own first.

    Call it in a `scope`. Raises `DeviceError` if a graph is being captured on one of them.
    """
    earlier = dict.fromkeys([stream for buffer in buffers for stream in buffer.streams])
    streams = list(dict.fromkeys([*caller_streams(index), *map(reachable, earlier)]))
    if any(map(is_captured, streams)):
        raise DeviceError(
            f"a CUDA graph is being captured on a stream of cuda:{index} that this call needs; "
            "make the call before or after the capture"
        )
    return streams


def check_not_captured(index: int) -> None:
    """Raise `DeviceError` if a graph is being captured on one of the caller's streams."""
    with scope(index):
        streams_of(index, [])


@contextmanager
def in_callers_order(buffers: list[CudaBuffer]) -> Iterator[tuple[Driver, Stream]]:
    """Give a stream for work on one GPU, which then counts as queued on all the caller's."""
    with scope(index := buffers[0].index) as cuda:
        main, *others = streams_of(index, buffers)
        for other in others:
            cuda.wait_event(main, cuda.record_event(other))
        try:
            yield cuda, main
        finally:
            if any(buffer.is_private for buffer in buffers):
                cuda.synchronize(main)
            for other in others:
                cuda.wait_event(other, cuda.record_event(main))


def follow(buffer: CudaBuffer) -> None:
    """Make the caller's streams follow those that `buffer` was made on, and each other."""
    with in_callers_order([buffer]):
        pass


class _Loan:
    """What keeps a `CudaBuffer` alive for an array of another framework."""

    __slots__ = ("__weakref__",)


def hand_over(buffer: CudaBuffer, *more: Stream) -> object:
    """Make `buffer` ready for the caller's streams, and return the owner for an array over it.

    A pool gives a dropped block to its next caller at once, in the order of the one stream that
    it was allocated on. So when the owner goes, that stream is made to wait for the borrower's:
    those that are current now, those that are then, and `more`.
    """
    follow(buffer)
    loan, getters = _Loan(), stream_getters(buffer.index)
    used = [*more, *[current() for current in getters]]
    weakref.finalize(loan, _take_back, buffer, driver(), used, getters, os.getpid()).atexit = False
    return loan


def _take_back(
    buffer: CudaBuffer,
    cuda: Driver,
    used: list[Stream],
    getters: list[Callable[[], Stream]],
    process: int,
) -> None:
    if os.getpid() == process:  # a forked child can make no CUDA call
        with suppress(RuntimeError):  # a GPU that has failed says so at the next call
            _held_back.append((buffer, [*used, *[current() for current in getters]]))
        _release(cuda)


def _release(cuda: Driver) -> None:
    """Let go of each dropped buffer whose streams can now be made to wait for its borrower's."""
    for _ in range(len(_held_back)):
        with suppress(RuntimeError, IndexError):  # the latter if another thread came first
            buffer, used = _held_back.popleft()
            homes, others = set(map(reachable, buffer.streams)), set(map(reachable, used))
            if not (pairs := [(home, other) for home in homes for other in others - {home}]):
                continue
            if any(map(is_captured, homes | others)):
                _held_back.append((buffer, used))
                continue
            with cuda.selected(buffer.index):
                for home, other in pairs:
                    cuda.wait_event(home, cuda.record_event(other))


def allocate(desc: Desc, device: str, *, zeroed: bool = False) -> View:
    """Return a view of new memory on a GPU. Gaps are always zeroed."""
    with scope(index := gpu_index(device)) as cuda:
        streams_of(index, [])  # or a graph that is being captured would lend its own memory
        _release(cuda)
        start, owner = cuda.allocate(desc.nbytes)
    buffer = CudaBuffer(index, start, desc.nbytes, owner)
    if desc.nbytes and (zeroed or not is_dense(desc)):
        with in_callers_order([buffer]) as (cuda, stream):
            cuda.zero(stream, start, desc.nbytes)
    return View(desc, buffer)
