"""The pool of pinned buffers through which bytes cross the bus, and one transfer's use of it."""

import queue
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, Self

from mmstore.buffers.base import View
from mmstore.buffers.cuda import CudaBuffer, on_gpu, streams_of
from mmstore.cuda.backends import Driver, Stream
from mmstore.cuda.driver import has_kernels, scope
from mmstore.errors import LayoutError
from mmstore.kernels.scaling import Scaling
from mmstore.layout.desc import Desc
from mmstore.layout.dtypes import Array
from mmstore.layout.geometry import is_byte_copy, is_dense
from mmstore.layout.ranges import PAGE
from mmstore.system import threads
from mmstore.system.mmap import address

CAPACITY = threads.CHUNK  # bytes of data in a buffer. With 1 MiB, threads mostly wait for the GIL
MAX_THREADS = 16  # one copies from the page cache at a sixteenth of what the bus takes
_SPARE = 3 * PAGE  # to start on a page, and for a direct read to overshoot at both ends


class PinnedBuffer:
    """Pinned memory that starts on a page, with a stream and scratch memory on each GPU used.

    Pinning takes far longer than a copy, so these are kept for the life of the process. A forked
    child keeps them too: freeing one is a CUDA call, which it cannot make.
    """

    def __init__(self, index: int) -> None:
        with scope(index) as cuda:
            pinned = cuda.pin(CAPACITY + _SPARE)
        self.data = pinned[-address(pinned) % PAGE :]
        self.address, self.bytes = address(self.data), self.data.data  # NumPy is slow to give them
        self.busy: set[Stream] = set()
        self._streams: dict[int, Stream] = {}
        self._scratch: dict[int, tuple[int, object]] = {}

    def stream(self, cuda: Driver, index: int) -> Stream:
        """Return the stream for work on this buffer, which must `synchronize` before reuse."""
        if index not in self._streams:
            self._streams[index] = cuda.new_stream()
        self.busy.add(self._streams[index])
        return self._streams[index]

    def scratch(self, cuda: Driver, stream: Stream) -> int:
        """Return the address of `CAPACITY` bytes on the GPU, for use on `stream` alone."""
        if stream.index not in self._scratch:
            self._scratch[stream.index] = cuda.reserve(stream, CAPACITY)
        return self._scratch[stream.index][0]

    def synchronize(self) -> None:
        """Return once no copy is using `data`."""
        _synchronize(self.busy)
        self.busy.clear()


class PinnedPool:
    """Pinned buffers, lent oldest first: that one's copy is the most likely to be over."""

    def __init__(self) -> None:
        self._free: queue.SimpleQueue[PinnedBuffer] = queue.SimpleQueue()
        self._all: list[PinnedBuffer] = []
        self._growing = threading.Lock()

    @property
    def nbytes(self) -> int:
        """The pinned memory that the pool has taken so far."""
        return len(self._all) * (CAPACITY + _SPARE)

    def take(self, wanted: int, index: int) -> PinnedBuffer:
        """Return a buffer, a new one if there are fewer than `wanted` or all are in use."""
        with self._growing:
            if len(self._all) < (2 * MAX_THREADS if self._free.empty() else wanted):
                self._all.append(PinnedBuffer(index))
                return self._all[-1]
        return self._free.get()

    def give_back(self, buffer: PinnedBuffer) -> None:
        """Return a buffer to the pool. Its copies may still be queued."""
        self._free.put(buffer)


POOL = PinnedPool()


class Transfer:
    """A block in which `workers` move bytes to or from `buffers`. It ends when the bytes have.

    Make it on the caller's thread. Its work follows all that the caller has queued until then.
    """

    def __init__(self, buffers: Iterable[CudaBuffer], workers: int) -> None:
        buffers = list(buffers)
        self._wanted = 2 * workers  # a thread fills one while another crosses the bus
        self._used: set[Stream] = set()
        self._events: dict[int, list[Any]] = {}
        for buffer in buffers:
            _ = buffer.address  # a JAX array is waited for, or made, here and not in a worker
        for index in {buffer.index for buffer in buffers}:
            busy = [buffer for buffer in buffers if buffer.index == index and not buffer.is_settled]
            with scope(index) as cuda:
                streams = streams_of(index, busy) if busy else []
                self._events[index] = list(map(cuda.record_event, streams))

    @property
    def has_kernels(self) -> bool:
        """Whether the GPUs convert, and not the host."""
        return has_kernels(min(self._events))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        _synchronize(self._used)  # after a failure too, since the memory may be freed next

    @contextmanager
    def borrow(self) -> Iterator[PinnedBuffer]:
        """Lend a pinned buffer. A thread that held two could deadlock with another."""
        staged = POOL.take(self._wanted, min(self._events))
        try:
            staged.synchronize()
            yield staged
        finally:
            POOL.give_back(staged)

    def send(
        self, staged: PinnedBuffer, at: int, form: Desc, target: View, scaling: Scaling | None
    ) -> None:
        """Queue the copy of a tensor that lies `at` bytes into `staged` as `form`."""
        index = on_gpu(target).index
        if scaling is None and self._is_verbatim(form, target.desc):
            self.send_bytes(staged, at, form.nbytes, index, target.address)
            return
        with scope(index) as cuda:
            scratch = staged.scratch(cuda, stream := self._stream(cuda, staged, index))
            cuda.upload(stream, staged.address + at, scratch, form.nbytes)
            cuda.repack(stream, form, scratch, target.desc, target.address, scaling)

    def send_bytes(
        self, staged: PinnedBuffer, at: int, nbytes: int, index: int, target: int
    ) -> None:
        """Queue the copy of bytes in `staged` to an address on the GPU `index`."""
        with scope(index) as cuda:
            cuda.upload(self._stream(cuda, staged, index), staged.address + at, target, nbytes)

    def receive(
        self,
        staged: PinnedBuffer,
        out: Array,
        source: View,
        form: Desc,
        start: int,
        scaling: Scaling | None,
    ) -> None:
        """Queue filling `out`, in `staged`, with `source` as `form`, from byte `start` on."""
        with scope(index := on_gpu(source).index) as cuda:
            stream, first = self._stream(cuda, staged, index), source.address
            if not (scaling is None and self._is_verbatim(source.desc, form)):
                scratch = staged.scratch(cuda, stream)
                cuda.repack(stream, source.desc, first, check_fits(form), scratch, scaling)
                first = scratch
            cuda.download(stream, first + start, out)

    def _is_verbatim(self, old: Desc, new: Desc) -> bool:
        # Without kernels the host converts, and it has zeroed the padding or will.
        return is_byte_copy(old, new) or (old == new and is_dense(new) and not self.has_kernels)

    def _stream(self, cuda: Driver, staged: PinnedBuffer, index: int) -> Stream:
        stream = staged.stream(cuda, index)
        if stream not in self._used:
            for event in self._events[index]:
                cuda.wait_event(stream, event)
            self._used.add(stream)
        return stream


def check_fits(form: Desc) -> Desc:
    """Return a piece of a tensor, or raise if its blocks make it exceed a pinned buffer."""
    if form.nbytes > CAPACITY:
        raise LayoutError(
            f"{form} cannot be cut into pieces of {CAPACITY:,} bytes without cutting through a "
            "block. Move it in the layout that it has, and repack it afterwards"
        )
    return form


def threads_for(nbytes: int) -> int:
    """Return how many threads should move `nbytes`."""
    usual = threads.threads_for(nbytes // CAPACITY * threads.CHUNK)
    # Twice the usual number, since half will be waiting for the bus.
    return min(2 * usual, MAX_THREADS, threads.thread_limit()) if usual > 1 else 1


def _synchronize(streams: Iterable[Stream]) -> None:
    for stream in streams:
        with scope(stream.index) as cuda:
            cuda.synchronize(stream)
