"""Repack the slices of a tensor that a list of indices picks."""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from mmstore.errors import LayoutError
from mmstore.kernels.cpu.executor import bind, check_buffers, kernel_cast, prepare
from mmstore.kernels.cpu.program import FUSED, WIDENED
from mmstore.kernels.cpu.schedule import Buffers
from mmstore.kernels.plan import check_target, plan_axes
from mmstore.layout.desc import Desc, digits
from mmstore.layout.dtypes import Array
from mmstore.layout.geometry import axis_offsets, packed

Gather: TypeAlias = Callable[[Array, Array, Array], None]


def prepare_gather(source: Desc, target: Desc, axis: int) -> Gather:
    """Return `run(src, dst, indices)`, which repacks the slices at `indices` of `axis`.

    The shapes may differ along `axis` only. All else is as in `prepare`, except that block padding
    past the end of `axis` itself may be left alone.
    """
    gather = prepare_gather_unchecked(source, target, axis)
    length, count = source.shape[axis], target.shape[axis]

    def run(src: Array, dst: Array, indices: Array) -> None:
        src = check_buffers(src, dst, source, target)
        indices = np.ascontiguousarray(indices, np.int64)
        if indices.shape != (count,) or (
            count and not 0 <= indices.min() <= indices.max() < length
        ):
            raise LayoutError(f"a gather needs {count} indices from 0 to {length - 1}: {indices}")
        gather(src, dst, indices)

    return run


def prepare_gather_unchecked(source: Desc, target: Desc, axis: int) -> Gather:
    """Like `prepare_gather`, for arguments that are known to be right, the indices flat int64."""
    count = target.shape[axis]
    if target.shape != (*source.shape[:axis], count, *source.shape[axis + 1 :]):
        raise LayoutError(f"cannot gather {target.shape} along axis {axis} of {source.shape}")
    check_target(target)
    cast = kernel_cast(source.dtype, target.dtype, None, FUSED | WIDENED)
    if cast is None:
        return _gather_then_cast(source, target, axis)
    reads, width = digits(source)[axis], source.dtype.itemsize
    writes = axis_offsets(target, axis) * target.dtype.itemsize
    boxes = plan_axes(source, target, [k for k in range(len(source.shape)) if k != axis])
    furthest = sum(max(0, (size - 1) * step) for size, step in reads) * width
    launch = bind(boxes, source, target, cast, None, Buffers(source.nbytes - furthest, count))
    if len(reads) > 1:  # the axis is blocked
        return lambda src, dst, at: launch(
            src, dst, (axis_offsets(source, axis, at), width, writes)
        )
    step = reads[0].stride * width
    return lambda src, dst, indices: launch(src, dst, (indices, step, writes))


def _gather_then_cast(source: Desc, target: Desc, axis: int) -> Gather:
    middle = packed(target, dtype=source.dtype)
    gather, cast = prepare_gather_unchecked(source, middle, axis), prepare(middle, target)

    def run(src: Array, dst: Array, indices: Array) -> None:
        gathered = np.empty(middle.nbytes, np.uint8)
        gather(src, gathered, indices)
        cast(gathered, dst)

    return run
