"""`Driver`, the CUDA calls that mmstore makes, with a back end on torch and one on CuPy."""

import importlib
import os
import sys
import weakref
from collections import defaultdict
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np

from mmstore.cuda import libcuda
from mmstore.errors import DeviceError
from mmstore.kernels.scaling import Scaling
from mmstore.layout.desc import Desc
from mmstore.layout.dtypes import Array
from mmstore.layout.geometry import origin, padding_key
from mmstore.optional import import_torch
from mmstore.system.mmap import Loan, address, bytes_at
from mmstore.system.threads import Once

INSTALL = "install mmstore's extra 'cuda12' or 'cuda13', whichever matches the CUDA version"
NO_CUPY = f"needs CuPy, which is missing or finds no GPU; {INSTALL}"
_FEW_CHANNELS, _LARGE_PLANS = 4096, 4  # a plan holds its scales, so few with more are kept
_PLANS = 512  # kept, with their tables on the device
_BITS = {1: "uint8", 2: "int16", 4: "int32", 8: "int64", 16: "complex128"}  # torch's, by width


@dataclass(frozen=True, slots=True)
class Stream:
    """A CUDA stream of the GPU `index`, kept alive by `owner`.

    The per-thread default stream has one `ptr` for all threads, so `thread` tells them apart.
    """

    index: int
    ptr: int
    owner: Any = field(compare=False)
    thread: object = None


class Driver(Protocol):
    """CUDA, as seen from the current device. Work that is given a stream only joins its queue."""

    def why_no_kernels(self) -> str | None:
        """Return the cause and the remedy if `repack` can only change strides."""

    def count(self) -> int:
        """Return the number of GPUs."""

    def current(self) -> int:
        """Return the index of this thread's device."""

    def selected(self, index: int) -> AbstractContextManager[object]:
        """Make a device this thread's for a block."""

    def mem_get_info(self) -> tuple[int, int]:
        """Return the free and the total bytes of the device."""

    def allocate(self, nbytes: int) -> tuple[int, object]:
        """Return the address and the owner of memory for use after the caller's streams."""

    def reserve(self, stream: Stream, nbytes: int) -> tuple[int, object]:
        """Like `allocate`, for use on `stream` at once. When it is dropped, torch can have it."""

    def pin(self, nbytes: int) -> Array:
        """Return pinned (page-locked) host memory, which every device can use."""

    def new_stream(self) -> Stream:
        """Return a stream that nobody else has, and that does not wait for the default one."""

    def legacy_stream(self, index: int) -> Stream:
        """Return the default stream, which is in order with each thread's own default stream."""

    def record_event(self, stream: Stream) -> Any:
        """Return an event that stands for all that is now queued on `stream`."""

    def wait_event(self, stream: Stream, event: Any) -> None:
        """Hold back later work on `stream` until `event` is reached."""

    def synchronize(self, stream: Stream) -> None:
        """Return once `stream` has done all its work."""

    def upload(self, stream: Stream, source: int, target: int, nbytes: int) -> None:
        """Copy bytes from the host, where they should be pinned."""

    def download(self, stream: Stream, source: int, target: Array) -> None:
        """Fill pinned bytes from an address."""

    def copy(self, stream: Stream, source: int, target: int, nbytes: int) -> None:
        """Copy between ranges that do not overlap."""

    def zero(self, stream: Stream, target: int, nbytes: int) -> None:
        """Clear a range."""

    def repack(
        self,
        stream: Stream,
        old: Desc,
        source: int,
        new: Desc,
        target: int,
        scaling: Scaling | None,
    ) -> None:
        """Repack between ranges that do not overlap. Without kernels only strides may change."""


class TorchDriver:
    """A `Driver` on torch's own copies. It has no kernels, for the reason `obstacle`."""

    def __init__(self, torch: Any, obstacle: str) -> None:
        self._torch, self._cuda, self._obstacle = torch, torch.cuda, obstacle

    def why_no_kernels(self) -> str | None:
        return self._obstacle

    def count(self) -> int:
        return self._cuda.device_count() if self._cuda.is_available() else 0

    def current(self) -> int:
        return int(self._cuda.current_device())

    def selected(self, index: int) -> AbstractContextManager[object]:
        # Going back with `set_device` would take memory for a context on a GPU that is not in use.
        block: AbstractContextManager[object] = self._cuda.device(index)
        return block

    def mem_get_info(self) -> tuple[int, int]:
        free, total = self._cuda.mem_get_info()
        return free, total

    def allocate(self, nbytes: int) -> tuple[int, object]:
        tensor = self._torch.empty(nbytes, dtype=self._torch.uint8, device=f"cuda:{self.current()}")
        return tensor.data_ptr(), tensor

    def reserve(self, stream: Stream, nbytes: int) -> tuple[int, object]:
        # All on one stream, since torch sets 20 MiB aside for each stream that allocates.
        with self._cuda.stream(default := self._cuda.default_stream(stream.index)):
            found = self.allocate(nbytes)
        self.wait_event(stream, default.record_event())
        return found

    def pin(self, nbytes: int) -> Array:
        tensor = self._torch.empty(nbytes, dtype=self._torch.uint8, device="cpu", pin_memory=True)
        return np.asarray(tensor.numpy())

    def new_stream(self) -> Stream:
        # `torch.cuda.Stream` deals out the same 32 in turn, to FSDP and to graph capture too.
        return _torch_stream(index := self.current(), libcuda.new_stream(index))

    def legacy_stream(self, index: int) -> Stream:
        return Stream(index, 0, self._cuda.default_stream(index))

    def record_event(self, stream: Stream) -> Any:
        return stream.owner.record_event()

    def wait_event(self, stream: Stream, event: Any) -> None:
        stream.owner.wait_event(event)

    def synchronize(self, stream: Stream) -> None:
        stream.owner.synchronize()

    def upload(self, stream: Stream, source: int, target: int, nbytes: int) -> None:
        host = self._torch.from_numpy(bytes_at(source, nbytes))
        self._copy(stream, host, flat_torch(stream.index, target, nbytes))

    def download(self, stream: Stream, source: int, target: Array) -> None:
        self._copy(
            stream, flat_torch(stream.index, source, target.size), self._torch.from_numpy(target)
        )

    def copy(self, stream: Stream, source: int, target: int, nbytes: int) -> None:
        self._copy(stream, *(flat_torch(stream.index, start, nbytes) for start in (source, target)))

    def zero(self, stream: Stream, target: int, nbytes: int) -> None:
        with self._cuda.stream(stream.owner):
            flat_torch(stream.index, target, nbytes).zero_()

    def repack(
        self,
        stream: Stream,
        old: Desc,
        source: int,
        new: Desc,
        target: int,
        scaling: Scaling | None,
    ) -> None:
        is_strided = not (old.blocks or new.blocks or origin(old) or origin(new))
        if not is_strided or old.dtype != new.dtype or scaling is not None:
            raise DeviceError(f"repacking {old} as {new} on a GPU {self._obstacle}")
        # As integers, so that every bit is kept whatever torch makes of the dtype.
        bits = getattr(self._torch, _BITS[old.dtype.itemsize])
        read, write = (
            shaped_torch(desc, flat_torch(stream.index, start, desc.nbytes), bits)
            for desc, start in ((old, source), (new, target))
        )
        self._copy(stream, read, write)

    def _copy(self, stream: Stream, source: Any, target: Any) -> None:
        with self._cuda.stream(stream.owner):
            target.copy_(source, non_blocking=True)


def _torch_stream(index: int, ptr: int) -> Stream:
    cuda = import_torch().cuda
    # For 0, `ExternalStream` would give one from torch's pool.
    return Stream(
        index, ptr, cuda.ExternalStream(ptr, index) if ptr else cuda.default_stream(index)
    )


class _Launch(NamedTuple):
    """A compiled kernel, and all its arguments but the source and the target."""

    kernel: Any
    grid: tuple[int]
    block: tuple[int]
    shared: int
    table: Any
    params: Array


class _Event:
    """An event of CuPy's, which goes back to `spare` when dropped.

    Destroying it would be a CUDA call, on a thread that may have no context and would get GPU 0's.
    """

    __slots__ = ("_event", "_spare", "ptr")

    def __init__(self, event: Any, spare: list[Any]) -> None:
        self._event, self._spare, self.ptr = event, spare, event.ptr

    def __del__(self) -> None:
        self._spare.append(self._event)


class _Memory:
    """The owner of memory at `ptr`, which is freed as if inside a `scope` of its GPU."""

    __slots__ = ("__weakref__", "ptr")

    def __init__(self, index: int, ptr: int, free: Callable[[int], None]) -> None:
        self.ptr = ptr
        weakref.finalize(self, _free, index, ptr, free, os.getpid()).atexit = False


def _free(index: int, ptr: int, free: Callable[[int], None], process: int) -> None:
    if os.getpid() != process:  # a forked child can make no CUDA call
        return
    # A GPU that has failed says so later.
    with suppress(RuntimeError), libcuda.relaxed(), libcuda.context(index):
        free(ptr)


class CupyDriver:
    """A `Driver` on CuPy, which compiles and launches the repack kernels."""

    def __init__(self, cupy: Any) -> None:
        self._cupy, self._runtime = cupy, cupy.cuda.runtime
        self._plan = Once(self._make_plan, _PLANS)
        self._large_plan = Once(self._make_plan, _LARGE_PLANS)
        self._kernel = Once(self._compile)
        self._obstacle = Once(self._find_obstacle)
        self._table_stream = Once(lambda _index: self.new_stream())
        self._spare_events: dict[int, list[Any]] = defaultdict(list)

    def why_no_kernels(self) -> str | None:
        return self._obstacle()

    def _find_obstacle(self) -> str | None:
        """Found out with a kernel of its own, so that no transfer has to stop half way."""
        from mmstore.kernels.cuda.program import Cast

        try:
            self._kernel(Cast.move(4).code("elements"), self.current())
        except DeviceError as error:
            if "out of memory" in str(error).lower():  # which may pass
                raise
            return f"needs CuPy to compile a kernel, but {error}"
        return None

    def count(self) -> int:
        try:
            return int(self._runtime.getDeviceCount())
        except self._runtime.CUDARuntimeError:  # no card, or no driver
            return 0

    def current(self) -> int:
        return int(self._runtime.getDevice())

    def selected(self, index: int) -> AbstractContextManager[object]:
        return libcuda.context(index)

    def mem_get_info(self) -> tuple[int, int]:
        free, total = self._runtime.memGetInfo()
        return free, total

    def allocate(self, nbytes: int) -> tuple[int, object]:
        pointer = self._claim(self._cupy.cuda.alloc, nbytes)
        return pointer.ptr, pointer

    def reserve(self, stream: Stream, nbytes: int) -> tuple[int, object]:
        # Not from the pool, whose blocks may still be in use on the stream that gave them back.
        start = self._claim(self._runtime.malloc, nbytes)
        return start, _Memory(stream.index, start, self._runtime.free)

    def pin(self, nbytes: int) -> Array:
        start = self._runtime.hostAlloc(nbytes, self._runtime.hostAllocPortable)
        owner = _Memory(self.current(), start, self._runtime.freeHost)
        return np.asarray(Loan(start, nbytes, owner, writable=True))

    def new_stream(self) -> Stream:
        return Stream(index := self.current(), libcuda.new_stream(index), None)

    def legacy_stream(self, index: int) -> Stream:
        return Stream(index, 0, None)

    def record_event(self, stream: Stream) -> Any:
        spare = self._spare_events[stream.index]
        try:
            event = _Event(spare.pop(), spare)  # a wait that is queued keeps to the older record
        except IndexError:
            event = _Event(self._cupy.cuda.Event(disable_timing=True), spare)
        self._runtime.eventRecord(event.ptr, stream.ptr)
        return event

    def wait_event(self, stream: Stream, event: Any) -> None:
        self._runtime.streamWaitEvent(stream.ptr, event.ptr)

    def synchronize(self, stream: Stream) -> None:
        self._runtime.streamSynchronize(stream.ptr)

    def upload(self, stream: Stream, source: int, target: int, nbytes: int) -> None:
        self._runtime.memcpyAsync(
            target, source, nbytes, self._runtime.memcpyHostToDevice, stream.ptr
        )

    def download(self, stream: Stream, source: int, target: Array) -> None:
        way = self._runtime.memcpyDeviceToHost
        self._runtime.memcpyAsync(address(target), source, target.size, way, stream.ptr)

    def copy(self, stream: Stream, source: int, target: int, nbytes: int) -> None:
        self._runtime.memcpyAsync(
            target, source, nbytes, self._runtime.memcpyDeviceToDevice, stream.ptr
        )

    def zero(self, stream: Stream, target: int, nbytes: int) -> None:
        self._runtime.memsetAsync(target, 0, nbytes, stream.ptr)

    def repack(
        self,
        stream: Stream,
        old: Desc,
        source: int,
        new: Desc,
        target: int,
        scaling: Scaling | None,
    ) -> None:
        if self._obstacle():
            self._repack_with_torch(stream, old, source, new, target, scaling)
            return
        find = self._large_plan if scaling and scaling.channels > _FEW_CHANNELS else self._plan
        plan = find(stream.index, old, new, scaling, source % 16, target % 16, padding_key(new))
        for kernel, grid, block, shared, table, params in plan:
            arguments = np.uint64(source), np.uint64(target), np.uint64(table.ptr), params
            kernel(grid, block, arguments, shared_mem=shared, stream=stream)

    def _repack_with_torch(
        self,
        stream: Stream,
        old: Desc,
        source: int,
        new: Desc,
        target: int,
        scaling: Scaling | None,
    ) -> None:
        if not (plain := find_torch(str(self._obstacle()))):
            raise DeviceError(f"repacking {old} as {new} on a GPU {self._obstacle()}")
        with plain.selected(stream.index):
            plain.repack(_torch_stream(stream.index, stream.ptr), old, source, new, target, scaling)

    def _claim(self, allocator: Callable[[int], Any], nbytes: int) -> Any:
        """Allocate, if need be from the pools' caches, which in training fill the card."""
        with suppress(MemoryError, self._runtime.CUDARuntimeError):
            return allocator(nbytes)
        self._cupy.get_default_memory_pool().free_all_blocks()
        if torch := sys.modules.get("torch"):
            torch.cuda.empty_cache()
        return allocator(nbytes)

    def _make_plan(
        self,
        index: int,
        old: Desc,
        new: Desc,
        scaling: Scaling | None,
        source_phase: int,
        target_phase: int,
        _key: object,
    ) -> list[_Launch]:
        from mmstore.kernels.cuda import launches

        # Other streams will use the tables, so they must be there first. A stream of their own
        # spares the caller a wait for its queue. Freeing one waits for the kernels that read it.
        stream, plan = self._table_stream(index), []
        for launch in launches(old, new, scaling, source_phase, target_phase):
            start, table = self.reserve(stream, launch.table.size)
            self.upload(stream, address(launch.table), start, launch.table.size)
            self.synchronize(stream)
            params = launch.params.view(f"V{launch.params.size}")
            shape = (launch.blocks,), (launch.threads,), launch.shared
            plan.append(_Launch(self._kernel(launch.code, index), *shape, table, params))
        return plan

    def _compile(self, code: str, index: int) -> Any:
        from mmstore.kernels.cuda import ENTRY, OPTIONS

        kernel = self._cupy.RawKernel(code, ENTRY, options=OPTIONS)
        try:
            kernel.compile()
        except Exception as error:  # NVRTC, its loader and the disk cache each have their own
            raise DeviceError(
                f"the repack kernel does not compile for cuda:{index}. It needs compute "
                "capability 7.5 or later, CUDA's headers and an NVRTC that knows the card; "
                f"{INSTALL} ({error})"
            ) from None
        return kernel


def find_cupy() -> Driver | None:
    """Return a new driver on CuPy, if CuPy is installed and finds a GPU."""
    return _find("cupy", CupyDriver)


def find_torch(obstacle: str = NO_CUPY) -> Driver | None:
    """Return a new driver on torch, if torch is installed and finds a GPU."""
    return _find("torch", lambda torch: TorchDriver(torch, obstacle))


def _find(package: str, make: Callable[[Any], Driver]) -> Driver | None:
    try:
        module = importlib.import_module(package)
    except (ImportError, OSError, RuntimeError):  # the last two from one that lacks a library
        return None
    return found if (found := make(module)).count() else None


class _Bytes:
    """Flat bytes on a GPU, in the form that torch takes without a copy and then holds on to."""

    def __init__(self, start: int, nbytes: int, owner: object) -> None:
        self.owner = owner
        fields = {"shape": (nbytes,), "typestr": "|u1", "data": (start, False), "version": 2}
        self.__cuda_array_interface__ = fields


def flat_torch(index: int, start: int, nbytes: int, owner: object = None) -> Any:
    """Return a torch tensor of uint8 over bytes on a GPU."""
    return import_torch().as_tensor(_Bytes(start, nbytes, owner), device=f"cuda:{index}")


def shaped_torch(desc: Desc, flat: Any, dtype: Any) -> Any:
    """Return the tensor of torch's `dtype` that `desc` describes over `flat`."""
    return flat.view(dtype).as_strided(desc.shape, tuple(map(abs, desc.strides)))
