"""CUDA through CuPy, which compiles and launches the repack kernels."""

import functools
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import cupy
import numpy as np

from mmstore.cuda.driver import INSTALL, Stream, torch_driver
from mmstore.errors import DeviceError
from mmstore.layout.desc import Desc
from mmstore.layout.dtypes import Array
from mmstore.layout.geometry import padding_key
from mmstore.system.mmap import Loan, address

_runtime = cupy.cuda.runtime
_PLANS = 512  # kept, with their tables on the device


class _Bound(NamedTuple):
    kernel: Any
    grid: tuple[int]
    block: tuple[int]
    shared: int
    table: Any
    params: Array


class Driver:
    """See `drivers.Driver`."""

    def why_no_kernels(self) -> str | None:
        return self._obstacle

    @functools.cached_property
    def _obstacle(self) -> str | None:
        """Found out with a kernel of its own, so that no transfer has to stop half way."""
        from mmstore.kernels.cuda.program import Cast

        try:
            _kernel(Cast.move(4).code("elements"), self.current())
        except DeviceError as error:
            if "out of memory" in str(error).lower():  # which may pass
                raise
            return f"needs CuPy to compile a kernel, but {error}"
        return None

    def count(self) -> int:
        try:
            return int(_runtime.getDeviceCount())
        except _runtime.CUDARuntimeError:  # no card, or no driver
            return 0

    def current(self) -> int:
        return int(_runtime.getDevice())

    @contextmanager
    def selected(self, index: int) -> Iterator[None]:
        before = self.current()
        _runtime.setDevice(index)
        try:
            yield
        finally:
            # A new thread starts on device 0. Going back would take memory there for a context.
            if not threading.current_thread().name.startswith("mmstore"):
                _runtime.setDevice(before)

    def room(self) -> tuple[int, int]:
        free, total = _runtime.memGetInfo()
        return free, total

    def allocate(self, nbytes: int) -> tuple[int, object]:
        pointer = _claim(cupy.cuda.alloc, nbytes)
        return pointer.ptr, pointer

    def reserve(self, stream: Stream, nbytes: int) -> tuple[int, object]:
        # Not from the pool, whose blocks may still be in use on the stream that gave them back.
        memory = _claim(cupy.cuda.Buffer, nbytes)
        return memory.ptr, memory

    def pin(self, nbytes: int) -> Array:
        start = _runtime.hostAlloc(nbytes, _runtime.hostAllocPortable)
        loan = Loan(start, nbytes, None, writable=True)
        weakref.finalize(loan, _runtime.freeHost, start).atexit = False
        return np.asarray(loan)

    def new_stream(self) -> Stream:
        return Stream(self.current(), _runtime.streamCreateWithFlags(_runtime.streamNonBlocking), 0)

    def mark(self, stream: Stream) -> Any:
        event = cupy.cuda.Event(disable_timing=True)
        _runtime.eventRecord(event.ptr, stream.ptr)
        return event

    def wait(self, stream: Stream, mark: Any) -> None:
        _runtime.streamWaitEvent(stream.ptr, mark.ptr)

    def finish(self, stream: Stream) -> None:
        _runtime.streamSynchronize(stream.ptr)

    def upload(self, stream: Stream, source: int, target: int, nbytes: int) -> None:
        _runtime.memcpyAsync(target, source, nbytes, _runtime.memcpyHostToDevice, stream.ptr)

    def download(self, stream: Stream, source: int, target: Array) -> None:
        way = _runtime.memcpyDeviceToHost
        _runtime.memcpyAsync(address(target), source, target.size, way, stream.ptr)

    def copy(self, stream: Stream, source: int, target: int, nbytes: int) -> None:
        _runtime.memcpyAsync(target, source, nbytes, _runtime.memcpyDeviceToDevice, stream.ptr)

    def zero(self, stream: Stream, target: int, nbytes: int) -> None:
        _runtime.memsetAsync(target, 0, nbytes, stream.ptr)

    def repack(
        self, stream: Stream, old: Desc, source: int, new: Desc, target: int, scale: float | None
    ) -> None:
        if self._obstacle:
            self._repack_with_torch(stream, old, source, new, target, scale)
            return
        fine_print = padding_key(new), repr(scale)  # equal scales may differ in their sign
        plan = _plan(self, stream.index, old, new, scale, source % 16, target % 16, fine_print)
        for kernel, grid, block, shared, table, params in plan:
            arguments = np.uint64(source), np.uint64(target), np.uint64(table.ptr), params
            kernel(grid, block, arguments, shared_mem=shared, stream=stream)

    def _repack_with_torch(
        self, stream: Stream, old: Desc, source: int, new: Desc, target: int, scale: float | None
    ) -> None:
        if not (plain := torch_driver()):
            raise DeviceError(f"repacking {old} as {new} on a GPU {self._obstacle}")
        current = sys.modules["torch"].cuda.current_stream(stream.index)
        self.wait(own := Stream(stream.index, current.cuda_stream, current), self.mark(stream))
        plain.repack(own, old, source, new, target, scale)
        self.wait(stream, self.mark(own))


def _claim(allocator: Callable[[int], Any], nbytes: int) -> Any:
    """Allocate, if need be from what the pools have spare: in training that is all of the card."""
    with suppress(MemoryError, _runtime.CUDARuntimeError):
        return allocator(nbytes)
    cupy.get_default_memory_pool().free_all_blocks()
    if torch := sys.modules.get("torch"):
        torch.cuda.empty_cache()
    return allocator(nbytes)


@functools.lru_cache(_PLANS)
def _plan(
    cuda: Driver,
    index: int,
    old: Desc,
    new: Desc,
    scale: float | None,
    source_phase: int,
    target_phase: int,
    _key: object,
) -> list[_Bound]:
    from mmstore.kernels.cuda import launches

    # Other streams will use the tables, so they must be there first. On a stream of their own that
    # does not make the caller wait for its queue. Freeing one waits for the kernels that read it.
    stream, plan = _table_stream(cuda, index), []
    for launch in launches(old, new, scale, source_phase, target_phase):
        start, table = cuda.reserve(stream, launch.table.size)
        cuda.upload(stream, address(launch.table), start, launch.table.size)
        cuda.finish(stream)
        params = launch.params.view(f"V{launch.params.size}")
        shape = (launch.blocks,), (launch.threads,), launch.shared
        plan.append(_Bound(_kernel(launch.code, index), *shape, table, params))
    return plan


@functools.cache
def _table_stream(cuda: Driver, _index: int) -> Stream:
    return cuda.new_stream()


@functools.cache
def _kernel(code: str, index: int) -> Any:
    from mmstore.kernels.cuda import ENTRY, OPTIONS

    kernel = cupy.RawKernel(code, ENTRY, options=OPTIONS)
    try:
        kernel.compile()
    except Exception as error:  # NVRTC, its loader and the disk cache each have their own
        raise DeviceError(
            f"the repack kernel does not compile for cuda:{index}. It needs compute capability 7.5 "
            f"or later, CUDA's headers and an NVRTC that knows the card; {INSTALL} ({error})"
        ) from None
    return kernel
