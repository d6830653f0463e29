"""The route for casts that have no kernel: NumPy converts a box in pieces that fit the cache."""

import math

import numpy as np

from mmstore.kernels.casts import cast
from mmstore.kernels.cpu.pool import spread
from mmstore.kernels.plan import Box
from mmstore.layout.dtypes import Array, DType

_CHUNK = 1 << 16  # elements


def cast_box(
    box: Box,
    dtypes: tuple[DType, DType],
    scale: float | None,
    src: Array,
    dst: Array,
    bases: Array,
) -> None:
    """Carry out `box`, which counts in bytes and has no padding, at each pair in `bases`."""
    loops = box.loops[::-1]
    shape = [loop.count for loop in loops] or [1]
    source_steps = [loop.source_step for loop in loops] or [0]
    target_steps = [loop.target_step for loop in loops] or [0]
    # A piece is a slice of one axis, with all of the axes after it.
    axis = next(k for k in range(len(shape)) if math.prod(shape[k + 1 :]) <= _CHUNK)
    length = _CHUNK // math.prod(shape[axis + 1 :])
    pieces = (len(bases) // 2, *shape[:axis], -(-shape[axis] // length))

    def work(start: int, stop: int) -> None:
        for item in range(start, stop):
            base, *outer, piece = map(int, np.unravel_index(item, pieces))
            index = (*outer, slice(piece * length, (piece + 1) * length))
            source, target = bases[2 * base : 2 * base + 2].tolist()
            write = np.ndarray(shape, dtypes[1], dst, box.target + target, target_steps)[index]
            if box.blank:
                write[...] = np.zeros(1, dtypes[1])  # zero bytes: float8_e8m0fnu has no 0
            else:
                read = np.ndarray(shape, dtypes[0], src, box.source + source, source_steps)[index]
                write[...] = cast(read, dtypes[1], scale)

    size = dtypes[0].itemsize + dtypes[1].itemsize
    spread(work, math.prod(pieces), pieces[0] * math.prod(shape) * size)
