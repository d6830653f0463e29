"""The calls of CUDA's driver API that CuPy or torch does not offer. Failures are `RuntimeError`."""

import functools
from ctypes import byref, c_int, c_void_p
from typing import Any

from mmstore.system import nvidia

_RELAXED = 2  # CU_STREAM_CAPTURE_MODE_RELAXED
_NON_BLOCKING = 1  # CU_STREAM_NON_BLOCKING
_OUT_OF_MEMORY = 2  # CUDA_ERROR_OUT_OF_MEMORY
_CAPTURE_IMPLICIT = 906  # CUDA_ERROR_STREAM_CAPTURE_IMPLICIT


class context:
    """A block in which a GPU is this thread's. Afterwards the thread has what it had before.

    A new thread has no context, yet reports GPU 0. Going back with `cudaSetDevice` would make one
    there, which takes memory on a card that may be another rank's.
    """

    __slots__ = ("_index",)

    def __init__(self, index: int) -> None:
        self._index = index

    def __enter__(self) -> None:
        _call("cuCtxPushCurrent_v2", _primary_context(self._index))

    def __exit__(self, *_: object) -> None:
        _call("cuCtxPopCurrent_v2", byref(c_void_p()))


class relaxed:
    """A block in which this thread may allocate and wait while a graph is being captured.

    By default CUDA forbids that to every thread, and ends the capture if one tries. The stream
    that is being captured stays out of bounds.
    """

    __slots__ = ("_mode",)

    def __enter__(self) -> None:
        self._mode = c_int(_RELAXED)
        _call("cuThreadExchangeStreamCaptureMode", byref(self._mode))

    def __exit__(self, *_: object) -> None:
        _call("cuThreadExchangeStreamCaptureMode", byref(self._mode))


def is_capturing(index: int, stream: int) -> bool:
    """Return whether work on a stream would join, or break, a graph that is being captured."""
    with context(index):
        result = _library().cuStreamIsCapturing(c_void_p(stream), byref(status := c_int()))
    if result != _CAPTURE_IMPLICIT:  # the legacy stream's answer while a blocking one is captured
        _check("cuStreamIsCapturing", result)
    return bool(result or status.value)


def new_stream(index: int) -> int:
    """Return a stream that does not wait for the default one, and lasts as long as the process."""
    with context(index):
        _call("cuStreamCreate", byref(stream := c_void_p()), _NON_BLOCKING)
    return stream.value or 0


@functools.cache
def _library() -> Any:
    try:
        library = nvidia.load_libcuda()
    except OSError as error:
        raise RuntimeError(f"only NVIDIA's cards can be used, with their driver: {error}") from None
    _check("cuInit", library.cuInit(0))
    return library


@functools.cache
def _primary_context(index: int) -> c_void_p:
    """Return the context that CuPy, torch and JAX share on a GPU."""
    _call("cuDeviceGet", byref(device := c_int()), index)
    _call("cuDevicePrimaryCtxRetain", byref(primary := c_void_p()), device)
    return primary


def _call(name: str, *arguments: Any) -> None:
    _check(name, getattr(_library(), name)(*arguments))


def _check(name: str, result: int) -> None:
    if result:
        cause = "out of memory" if result == _OUT_OF_MEMORY else f"CUresult {result}"
        raise RuntimeError(f"{name} returned {cause}")
