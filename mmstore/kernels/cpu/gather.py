"""Repack the slices of a tensor that a list of indices picks."""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from mmstore.errors import LayoutError
from mmstore.kernels.cpu.executor import bind, check_buffers, kernel_cast, prepare
from mmstore.kernels.cpu.program import FUSED, WIDENED
from mmstore.kernels.cpu.schedule import Buffers
from mmstore.kernels.plan import check_target, plan_axes
from mmstore.layout.desc import Desc, Digit, digits
from mmstore.layout.dtypes import Array
from mmstore.layout.geometry import packed

Gather: TypeAlias = Callable[[Array, Array, Array], None]


def prepare_gather(source: Desc, target: Desc, axis: int) -> Gather:
    """Return `run(src, dst, indices)`, which repacks the slices at `indices` of `axis`.

    The shapes may differ along `axis` only. All else is as in `prepare`, except that block padding
    past the end of `axis` itself may be left alone.
    """
    length, count = source.shape[axis], target.shape[axis]
    if target.shape != (*source.shape[:axis], count, *source.shape[axis + 1 :]):
        raise LayoutError(f"cannot gather {target.shape} along axis {axis} of {source.shape}")
    check_target(target)
    cast = kernel_cast(source.dtype, target.dtype, None, FUSED | WIDENED)
    if cast is None:
        return _gather_then_cast(source, target, axis)
    reads = [Digit(n, step * source.dtype.itemsize) for n, step in digits(source)[axis]]
    writes = (
        _offsets(np.arange(count, dtype=np.int64), digits(target)[axis]) * target.dtype.itemsize
    )
    boxes = plan_axes(source, target, [k for k in range(len(source.shape)) if k != axis])
    furthest = sum(max(0, (size - 1) * step) for size, step in reads)
    launch = bind(boxes, source, target, cast, None, Buffers(source.nbytes - furthest, count))

    def run(src: Array, dst: Array, indices: Array) -> None:
        src = check_buffers(src, dst, source, target)
        indices = np.ascontiguousarray(indices, np.int64)
        if not _are_indices(indices, count, length):
            raise LayoutError(f"a gather needs {count} indices from 0 to {length - 1}: {indices}")
        if len(reads) == 1:
            launch(src, dst, (indices, reads[0].stride, writes))
        else:
            launch(src, dst, (_offsets(indices, reads), 1, writes))

    return run


def _gather_then_cast(source: Desc, target: Desc, axis: int) -> Gather:
    middle = packed(target, dtype=source.dtype)
    gather, cast = prepare_gather(source, middle, axis), prepare(middle, target)

    def run(src: Array, dst: Array, indices: Array) -> None:
        gathered = np.empty(middle.nbytes, np.uint8)
        gather(src, gathered, indices)
        cast(gathered, dst)

    return run


def _are_indices(indices: Array, count: int, length: int) -> bool:
    if indices.shape != (count,):
        return False
    # Seen as unsigned, a negative index is too large. `argmax` starts far faster than `max`.
    return not count or 0 <= indices.item(indices.view(np.uint64).argmax()) < length


def _offsets(indices: Array, axis: list[Digit]) -> Array:
    size, stride = axis[0]
    if len(axis) == 1:
        return indices * stride
    higher, value = np.divmod(indices, size)
    return _offsets(higher, axis[1:]) + _offsets(value, axis[:1])
