"""The pinned slots through which every byte crosses the bus, and one transfer's use of them."""

import queue
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, Self

from mmstore.buffers.base import View
from mmstore.buffers.cuda import CudaBuffer, on_gpu, streams_of
from mmstore.cuda.driver import Driver, Stream, has_kernels, scope
from mmstore.errors import LayoutError
from mmstore.layout.desc import Desc
from mmstore.layout.dtypes import Array
from mmstore.layout.geometry import is_byte_copy, is_dense
from mmstore.layout.ranges import PAGE
from mmstore.system import threads as workers
from mmstore.system.mmap import address

SLOT = workers.CHUNK  # bytes of data in one. With 1 MiB, threads mostly wait for the GIL
MAX_THREADS = 16  # one copies from the page cache at a sixteenth of what the bus takes
_SPARE = 3 * PAGE  # to start on a page, and for a direct read to overshoot at both ends


class PinnedBuffer:
    """Pinned memory that starts on a page, with a stream and scratch memory on each GPU used.

    Pinning takes far longer than a copy, so slots are kept for the life of the process. A forked
    child keeps them too: freeing one is a CUDA call, which it cannot make.
    """

    def __init__(self, index: int) -> None:
        with scope(index) as cuda:
            pinned = cuda.pin(SLOT + _SPARE)
        self.data = pinned[-address(pinned) % PAGE :]
        self.address = address(self.data)  # NumPy is slow to tell
        self.busy: set[Stream] = set()
        self._streams: dict[int, Stream] = {}
        self._scratch: dict[int, tuple[int, object]] = {}

    def stream(self, cuda: Driver, index: int) -> Stream:
        """Return the stream for work on this slot, which must then `settle` before it is reused."""
        if index not in self._streams:
            self._streams[index] = cuda.new_stream()
        self.busy.add(self._streams[index])
        return self._streams[index]

    def scratch(self, cuda: Driver, stream: Stream) -> int:
        """Return the address of `SLOT` bytes on the GPU, for use on `stream` alone."""
        if stream.index not in self._scratch:
            self._scratch[stream.index] = cuda.reserve(stream, SLOT)
        return self._scratch[stream.index][0]

    def settle(self) -> None:
        """Return once no copy is using `data`."""
        _finish(self.busy)
        self.busy.clear()


class _Ring:
    """The free slots, oldest first: that one's copy is the most likely to be over."""

    def __init__(self) -> None:
        self.free: queue.SimpleQueue[PinnedBuffer] = queue.SimpleQueue()
        self._all: list[PinnedBuffer] = []
        self._growing = threading.Lock()

    @property
    def nbytes(self) -> int:
        return len(self._all) * (SLOT + _SPARE)

    def take(self, wanted: int, index: int) -> PinnedBuffer:
        with self._growing:
            if len(self._all) < (2 * MAX_THREADS if self.free.empty() else wanted):
                self._all.append(PinnedBuffer(index))
                return self._all[-1]
        return self.free.get()


RING = _Ring()


class Transfer:
    """A block in which `threads` move bytes to or from `buffers`. It ends when the bytes have.

    Make it on the caller's thread. Its work follows all that the caller has queued until then.
    """

    def __init__(self, buffers: Iterable[CudaBuffer], threads: int) -> None:
        buffers = list(buffers)
        self._wanted = 2 * threads  # a thread fills one while another crosses the bus
        self._used: set[Stream] = set()
        self._marks: dict[int, list[Any]] = {}
        for buffer in buffers:
            _ = buffer.address  # a JAX array is waited for, or made, here and not in a worker
        for index in {buffer.index for buffer in buffers}:
            busy = [buffer for buffer in buffers if buffer.index == index and not buffer.is_settled]
            with scope(index) as cuda:
                self._marks[index] = list(map(cuda.mark, streams_of(index, busy) if busy else ()))

    @property
    def has_kernels(self) -> bool:
        """Whether the GPUs convert, and not the host."""
        return has_kernels(min(self._marks))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        _finish(self._used)  # after a failure too, since the memory may be freed next

    @contextmanager
    def slot(self) -> Iterator[PinnedBuffer]:
        """Lend a slot. A thread holds one at a time, or two threads could wait for each other."""
        slot = RING.take(self._wanted, min(self._marks))
        try:
            slot.settle()
            yield slot
        finally:
            RING.free.put(slot)

    def send(
        self, slot: PinnedBuffer, at: int, form: Desc, target: View, scale: float | None
    ) -> None:
        """Queue the copy of a tensor that lies `at` bytes into `slot` as `form`."""
        index = on_gpu(target).index
        if scale is None and self._is_verbatim(form, target.desc):
            self.send_bytes(slot, at, form.nbytes, index, target.address)
            return
        with scope(index) as cuda:
            scratch = slot.scratch(cuda, stream := self._stream(cuda, slot, index))
            cuda.upload(stream, slot.address + at, scratch, form.nbytes)
            cuda.repack(stream, form, scratch, target.desc, target.address, scale)

    def send_bytes(self, slot: PinnedBuffer, at: int, nbytes: int, index: int, target: int) -> None:
        """Queue the copy of bytes in `slot` to an address on the GPU `index`."""
        with scope(index) as cuda:
            cuda.upload(self._stream(cuda, slot, index), slot.address + at, target, nbytes)

    def receive(
        self,
        slot: PinnedBuffer,
        out: Array,
        source: View,
        form: Desc,
        start: int,
        scale: float | None,
    ) -> None:
        """Queue filling `out`, in `slot`, with the bytes of `source` as `form` from `start` on."""
        with scope(index := on_gpu(source).index) as cuda:
            stream, first = self._stream(cuda, slot, index), source.address
            if not (scale is None and self._is_verbatim(source.desc, form)):
                scratch = slot.scratch(cuda, stream)
                cuda.repack(stream, source.desc, first, check_fits(form), scratch, scale)
                first = scratch
            cuda.download(stream, first + start, out)

    def _is_verbatim(self, old: Desc, new: Desc) -> bool:
        # Without kernels the host converts, and it has zeroed the padding or will.
        return is_byte_copy(old, new) or (old == new and is_dense(new) and not self.has_kernels)

    def _stream(self, cuda: Driver, slot: PinnedBuffer, index: int) -> Stream:
        stream = slot.stream(cuda, index)
        if stream not in self._used:
            for mark in self._marks[index]:
                cuda.wait(stream, mark)
            self._used.add(stream)  # only now, since torch may give two slots the same stream
        return stream


def check_fits(form: Desc) -> Desc:
    """Return a piece of a tensor, or raise if its blocks have made it too large for a slot."""
    if form.nbytes > SLOT:
        raise LayoutError(
            f"{form} cannot be cut into pieces of {SLOT:,} bytes without cutting through a block. "
            "Move it in the layout that it has, and repack it afterwards"
        )
    return form


def threads_for(nbytes: int) -> int:
    """Return how many threads should move `nbytes`."""
    usual = workers.threads_for(nbytes // SLOT * workers.CHUNK)
    return min(2 * usual, MAX_THREADS) if usual > 1 else 1  # half will be waiting for the bus


def _finish(streams: Iterable[Stream]) -> None:
    for stream in streams:
        with scope(stream.index) as cuda:
            cuda.finish(stream)
