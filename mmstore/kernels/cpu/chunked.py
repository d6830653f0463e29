"""The route for casts that have no kernel: NumPy converts a box in pieces that fit the cache."""

import math
from typing import Any

import numpy as np

from mmstore.kernels.casts import cast
from mmstore.kernels.cpu.pool import spread
from mmstore.kernels.plan import Box, Loop
from mmstore.layout.dtypes import Array, DType

_CHUNK = 1 << 16  # elements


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

    def work(start: int, stop: int) -> None:
        for item in range(start, stop):
            *outer, piece = np.unravel_index(item, pieces)
            index: Any = (*outer, slice(piece * length, (piece + 1) * length))
            write[index] = cast(read[index], target, scale)

    spread(work, math.prod(pieces), read.nbytes + write.nbytes)
