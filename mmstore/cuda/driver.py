"""What the pipelines ask of CUDA, and the choice between CuPy and torch to provide it."""

import functools
import importlib
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from typing import Any, Protocol

from mmstore.errors import DeviceError, Error
from mmstore.layout.desc import Desc
from mmstore.layout.dtypes import Array
from mmstore.optional import import_torch

INSTALL = "install mmstore's extra 'cuda12' or 'cuda13', whichever matches the CUDA version"
NO_CUPY = f"needs CuPy, which is missing or finds no GPU; {INSTALL}"


@dataclass(frozen=True, slots=True)
class Stream:
    """A CUDA stream of the GPU `index`, kept alive by `owner`."""

    index: int
    ptr: int
    owner: Any = field(compare=False)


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

    def room(self) -> tuple[int, int]:
        """Return the free and the total bytes of the device."""

    def allocate(self, nbytes: int) -> tuple[int, object]:
        """Return the address and the owner of memory for use after the caller's streams."""

    def reserve(self, stream: Stream, nbytes: int) -> tuple[int, object]:
        """Like `allocate`, for use on `stream` at once. When it is dropped, torch can have it."""

    def pin(self, nbytes: int) -> Array:
        """Return page-locked host memory, which every device can use."""

    def new_stream(self) -> Stream:
        """Return a stream that does not wait for the default one."""

    def mark(self, stream: Stream) -> Any:
        """Return an event that stands for all that is now queued on `stream`."""

    def wait(self, stream: Stream, mark: Any) -> None:
        """Hold back later work on `stream` until `mark` is reached."""

    def finish(self, stream: Stream) -> None:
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
        self, stream: Stream, old: Desc, source: int, new: Desc, target: int, scale: float | None
    ) -> None:
        """Repack between ranges that do not overlap. Without kernels only strides may change."""


@functools.cache
def cupy_driver() -> Driver | None:
    """Return CuPy's driver, if CuPy is installed and finds a GPU."""
    return _working("cupy")


def torch_driver() -> Driver | None:
    """Return torch's driver, if torch is installed and finds a GPU."""
    return _working("torch")


@functools.cache
def driver() -> Driver:
    """Return the best driver, or raise `DeviceError`."""
    if found := cupy_driver() or torch_driver():
        return found
    raise DeviceError(
        "device 'cuda' cannot be used: neither CuPy nor torch finds a GPU. "
        f"On a machine with an NVIDIA card and its driver, {INSTALL}"
    )


def _working(package: str) -> Driver | None:
    try:
        importlib.import_module(package)
    except (ImportError, OSError, RuntimeError):  # the last two from one that lacks a library
        return None
    found: Driver = importlib.import_module(f"mmstore.cuda.{package}_driver").Driver()
    return found if found.count() else None


def has_kernels(index: int | None = None) -> bool:
    """Return whether GPUs can repack. Ask only if it matters: the first answer compiles one."""
    with scope(check_index(index)) as cuda:
        return cuda.why_no_kernels() is None


def check_kernels(what: str) -> None:
    """Raise `DeviceError` for `what` unless GPUs can repack."""
    if not has_kernels():
        raise DeviceError(f"{what} {driver().why_no_kernels()}")


def check_cupy(what: str) -> Any:
    """Return the CuPy module, or raise `DeviceError` for `what`."""
    if not cupy_driver():
        raise DeviceError(f"{what} {NO_CUPY}")
    return sys.modules["cupy"]


def check_index(index: int | None) -> int:
    """Return `index`, or that of the current GPU for `None`. Raises `DeviceError`."""
    cuda = driver()
    if index is None:
        # torch does not really go back to a GPU that it has never used, so only it knows.
        torch = _started_torch()
        return int(torch.cuda.current_device()) if torch else cuda.current()
    if index >= (count := cuda.count()):
        raise DeviceError(f"device 'cuda:{index}' does not exist; the last is 'cuda:{count - 1}'")
    return index


def caller_streams(index: int) -> tuple[Stream, ...]:
    """Return the streams on which torch and CuPy would now put this thread's work."""
    return tuple(dict.fromkeys([current() for current in stream_getters(index)]))


def stream_getters(index: int) -> list[Callable[[], Stream]]:
    """Return for each of torch and CuPy, if it is in use, the call that gives its stream."""
    getters: list[Callable[[], Stream]] = []
    if torch := _started_torch():
        of_torch = torch.cuda.current_stream
        getters.append(lambda: Stream(index, (stream := of_torch(index)).cuda_stream, stream))
    if cupy_driver():
        of_cupy = sys.modules["cupy"].cuda.get_current_stream
        getters.append(lambda: Stream(index, (stream := of_cupy(index)).ptr, stream))
    return getters


def _started_torch() -> Any:
    torch = sys.modules.get("torch")
    return torch if torch and torch.cuda.is_initialized() else None


@contextmanager
def scope(index: int) -> Iterator[Driver]:
    """Give a block in which a GPU is the current one, and what CUDA raises is a `DeviceError`."""
    cuda = driver()
    try:
        if cuda.current() == index:
            yield cuda
        else:
            with cuda.selected(index):
                yield cuda
    except Error:
        raise
    except (RuntimeError, MemoryError) as error:
        raise failure(index, error) from None


def failure(index: int, error: BaseException) -> DeviceError:
    """Return the error to raise in place of one from CuPy, torch or JAX."""
    cause = str(error).partition("\n")[0]
    if "out of memory" not in cause.lower() and "RESOURCE_EXHAUSTED" not in cause:
        return DeviceError(f"cuda:{index} failed: {cause}")
    return DeviceError(
        f"cuda:{index} is out of memory. Free some, load less with `select` or `dtype`, or load "
        f"into tensors that exist with `into` ({cause})"
    )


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
