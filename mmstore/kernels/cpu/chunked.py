"""The route for casts that have no kernel: NumPy converts a box in pieces that fit the cache."""

import contextlib
import math
import sys
import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from mmstore.kernels.casts import cast
from mmstore.kernels.plan import Box, Loop
from mmstore.layout.dtypes import Array, DType
from mmstore.system.cpu import usable_cores

_CHUNK = 1 << 16  # elements
_THREAD_BYTES = 2 << 20  # read plus written; starting a thread for less gains nothing


def cast_box(
    box: Box, source: DType, target: DType, scale: float | None, src: Array, dst: Array
) -> None:
    """Carry out `box`, which counts in bytes and has no padding. NumPy checks its bounds."""
    shape, source_steps, target_steps, _ = zip(*box.loops[::-1] or [Loop(1, 0, 0)], strict=True)
    read = np.ndarray(shape, source, src, box.source, source_steps)
    write = np.ndarray(shape, target, dst, box.target, target_steps)
    if box.blank:
        write[...] = np.zeros(1, target)  # zero bytes, since float8_e8m0fnu has no 0
        return
    if read.size <= _CHUNK:
        write[...] = cast(read, target, scale)
        return
    # A piece is a slice of one axis, with all of the axes after it.
    axis = next(k for k in range(len(shape)) if math.prod(shape[k + 1 :]) <= _CHUNK)
    length = _CHUNK // math.prod(shape[axis + 1 :])
    pieces = (*shape[:axis], -(-shape[axis] // length))

    def work(item: int) -> None:
        *outer, piece = np.unravel_index(item, pieces)
        index: Any = (*outer, slice(piece * length, (piece + 1) * length))
        write[index] = cast(read[index], target, scale)

    threads = min(usable_cores(), (read.nbytes + write.nbytes) // _THREAD_BYTES)
    spread(work, math.prod(pieces), threads)


def spread(work: Callable[[int], None], items: int, threads: int) -> None:
    """Call `work` on each of `items`, here and on threads that end with the call.

    The kernels' helpers cannot run Python, and an executor refuses work at interpreter exit.
    """
    waiting = list(reversed(range(items)))
    errors: list[Exception] = []

    def take_part() -> None:
        while True:
            try:
                item = waiting.pop()
            except IndexError:
                return
            try:
                work(item)
            except Exception as error:
                errors.append(error)
                waiting.clear()

    others = [threading.Thread(target=take_part, name="mmstore-cast") for _ in range(threads - 1)]
    try:
        with contextlib.suppress(RuntimeError):  # at exit, or past a limit on threads
            for other in [] if sys.is_finalizing() else others:
                other.start()
        take_part()
    finally:
        waiting.clear()  # after an interrupt too, nothing may be written once the caller has left
        for other in filter(threading.Thread.is_alive, others):
            other.join()
    if errors:
        raise errors[0]
