"""The driver that this process uses, and the calling thread's current device and streams."""

import functools
import sys
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from mmstore.cuda import libcuda
from mmstore.cuda.backends import INSTALL, NO_CUPY, Driver, Stream, find_cupy, find_torch
from mmstore.errors import DeviceError, Error
from mmstore.system.threads import Once

_PER_THREAD = 2  # cudaStreamPerThread

_local = threading.local()
_last_named: int | None = None  # a GPU that is in use, which a new thread's current one may not be


@Once
def cupy_driver() -> Driver | None:
    """Return CuPy's driver, if CuPy is installed and finds a GPU."""
    return find_cupy()


@functools.cache
def driver() -> Driver:
    """Return the best driver, or raise `DeviceError`."""
    if found := cupy_driver() or find_torch():
        return found
    raise DeviceError(
        "device 'cuda' cannot be used: neither CuPy nor torch finds a GPU. "
        f"On a machine with an NVIDIA card and its driver, {INSTALL}"
    )


def has_kernels(index: int | None = None) -> bool:
    """Return whether GPUs can repack. Ask only if it matters: the first answer compiles one."""
    with scope(check_index(_last_named if index is None else index)) as cuda:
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
    global _last_named
    cuda = driver()
    if index is None:
        # torch does not really go back to a GPU that it has never used, so only it knows.
        torch = _started_torch()
        index = int(torch.cuda.current_device()) if torch else cuda.current()
    elif index >= (count := cuda.count()):
        raise DeviceError(f"device 'cuda:{index}' does not exist; the last is 'cuda:{count - 1}'")
    _last_named = index
    return index


def caller_streams(index: int) -> tuple[Stream, ...]:
    """Return the streams on which torch and CuPy would now put this thread's work."""
    global _last_named
    _last_named = index
    return tuple(dict.fromkeys([current() for current in stream_getters(index)]))


def stream_getters(index: int) -> list[Callable[[], Stream]]:
    """Return for each of torch and CuPy, if it is in use, the call that gives its stream."""
    getters: list[Callable[[], Stream]] = []
    if torch := _started_torch():
        of_torch = torch.cuda.current_stream
        getters.append(lambda: _stream(index, (stream := of_torch(index)).cuda_stream, stream))
    if cupy_driver():
        of_cupy = sys.modules["cupy"].cuda.get_current_stream
        getters.append(lambda: _stream(index, (stream := of_cupy(index)).ptr, stream))
    return getters


def reachable(stream: Stream) -> Stream:
    """Return `stream`, or for another thread's own default stream one that is in order with it."""
    if stream.thread is None or stream.thread is _this_thread():
        return stream
    return driver().legacy_stream(stream.index)


def is_captured(stream: Stream) -> bool:
    """Return whether any thread is capturing a graph that work on `stream` would disturb."""
    return libcuda.is_capturing(stream.index, stream.ptr)


def _stream(index: int, ptr: int, owner: Any) -> Stream:
    return Stream(index, ptr, owner, _this_thread() if ptr == _PER_THREAD else None)


def _this_thread() -> object:
    """Return a token that, unlike the thread's identifier, no later thread will have."""
    return vars(_local).setdefault("token", object())


def _started_torch() -> Any:
    torch = sys.modules.get("torch")
    return torch if torch and torch.cuda.is_initialized() else None


class scope:
    """A block in which a GPU is the current one, and what CUDA raises is a `DeviceError`.

    It is `relaxed` too, so keep off a stream that `is_captured`.

    Every piece of a transfer enters two, which is too often for a generator's cost.
    """

    __slots__ = ("_index", "_relaxed", "_selected")

    def __init__(self, index: int) -> None:
        self._index, self._relaxed = index, libcuda.relaxed()
        self._selected: AbstractContextManager[object] | None = None

    def __enter__(self) -> Driver:
        cuda = driver()
        try:
            self._relaxed.__enter__()
            try:
                if cuda.current() != self._index:
                    self._selected = cuda.selected(self._index)
                    self._selected.__enter__()
            except BaseException:
                self._relaxed.__exit__()
                raise
        except (RuntimeError, MemoryError) as error:
            raise failure(self._index, error) from None
        return cuda

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        try:
            self._relaxed.__exit__()
            if self._selected:
                self._selected.__exit__(None, None, None)
        except (RuntimeError, MemoryError) as later:
            raise failure(self._index, later) from None
        if error and isinstance(error, RuntimeError | MemoryError) and not isinstance(error, Error):
            raise failure(self._index, error) from None


def failure(index: int, error: BaseException) -> DeviceError:
    """Return the error to raise in place of one from CuPy, torch or JAX."""
    cause = str(error).partition("\n")[0]
    if "out of memory" not in cause.lower() and "RESOURCE_EXHAUSTED" not in cause:
        return DeviceError(f"cuda:{index} failed: {cause}")
    return DeviceError(
        f"cuda:{index} is out of memory. Free some, load less with `select` or `dtype`, or load "
        f"into tensors that exist with `into` ({cause})"
    )
