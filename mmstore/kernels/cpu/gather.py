"""Repack the slices of a tensor that a list of indices picks."""

import functools
from collections.abc import Sequence

import numpy as np

from mmstore.errors import LayoutError
from mmstore.kernels.cpu.executor import bind, check_buffers, kernel_cast, prepare
from mmstore.kernels.cpu.grid import Grid, Pace, Step
from mmstore.kernels.cpu.pool import brief_gather, check_writable, launcher
from mmstore.kernels.cpu.processor import bytes_in_flight
from mmstore.kernels.cpu.program import FUSED, LINE, MOVES, WIDENED, Cast, Gather, Variant
from mmstore.kernels.cpu.schedule import Buffers
from mmstore.kernels.plan import Box, Loop, check_target, plan_axes
from mmstore.layout.desc import Desc, digits
from mmstore.layout.dtypes import Array
from mmstore.layout.geometry import axis_offsets, packed, padding_key

_MAX_KEPT_INDICES = 4096  # a plan has an offset for each
# A smaller batch stays in the caller's own cache. Another core would speed up the gather, but the
# loop would lose more than that in fetching that core's half.
_MIN_SHARED_BYTES = 1 << 19
_MAX_BATCH_BYTES = 4 << 20  # a larger batch is streamed past the cache
_MAX_ROW_BYTES = 1 << 14  # beside a longer row, finding it costs nothing


def prepare_gather(source: Desc, target: Desc, axis: int) -> Gather:
    """Return `run(src, dst, indices)`, which repacks the slices at `indices` of `axis`.

    The shapes may differ along `axis` only. All else is as in `prepare`, except that block padding
    past the end of `axis` itself may be left alone.
    """
    gather = prepare_gather_unchecked(source, target, axis)
    length, count = source.shape[axis], target.shape[axis]

    def run(src: Array, dst: Array, indices: Array) -> None:
        check_buffers(src, dst, source, target)
        check_writable(dst)
        indices = np.ascontiguousarray(indices, np.int64)
        if indices.shape != (count,) or (
            count and not 0 <= indices.min() <= indices.max() < length
        ):
            raise LayoutError(f"a gather needs {count} indices from 0 to {length - 1}: {indices}")
        gather(src.copy() if np.may_share_memory(src, dst) else src, dst, indices)

    return run


def prepare_gather_unchecked(source: Desc, target: Desc, axis: int) -> Gather:
    """Like `prepare_gather`, for right arguments: buffers that are apart, and flat int64s."""
    plan = _plan if target.shape[axis] <= _MAX_KEPT_INDICES else _plan.__wrapped__
    return plan(source, target, axis, padding_key(target))


@functools.lru_cache(64)
def _plan(source: Desc, target: Desc, axis: int, _key: object) -> Gather:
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
    buffers = Buffers(source.nbytes - furthest, count)
    rows = _as_rows(boxes, source, target, cast)
    if rows and len(reads) == 1 and target.nbytes < _MIN_SHARED_BYTES:
        return brief_gather(rows, reads[0].stride * width, writes)
    if rows:
        launch = launcher([rows], None, buffers)
    else:
        launch = bind(boxes, source, target, cast, None, buffers)
    if len(reads) > 1:  # the axis is blocked
        return lambda src, dst, at: launch(
            src, dst, (axis_offsets(source, axis, at), width, writes)
        )
    step = reads[0].stride * width
    return lambda src, dst, indices: launch(src, dst, (indices, step, writes))


def _as_rows(boxes: Sequence[Box], source: Desc, target: Desc, cast: Cast) -> Step | None:
    """Return the step for slices that are each one short run in both layouts, if these are."""
    if len(boxes) != 1 or len(boxes[0].loops) > 1 or target.nbytes >= _MAX_BATCH_BYTES:
        return None
    (box,), read, write = boxes, source.dtype.itemsize, target.dtype.itemsize
    (run,) = box.loops or [Loop(1, 1, 1)]
    if box.blank or run != Loop(run.count, 1, 1) or run.count * read > _MAX_ROW_BYTES:
        return None
    lanes = 1
    if run.count * write >= LINE:
        cast = MOVES[1] if cast.source == "bits" else cast  # one kernel then serves every dtype
        lanes = LINE // cast.target_size
    elif run.count * write > cast.target_size:  # neither a vector, nor one number such as a label
        return None
    grid = Grid(Box(box.source * read, box.target * write, ()), [])
    grid.run.append(Loop(run.count * write // cast.target_size, cast.source_size, cast.target_size))
    lead = 1 + bytes_in_flight() // max(run.count * read, LINE)
    return grid.step(Variant("rows", cast, lanes), Pace(1, 1, lead))


def _gather_then_cast(source: Desc, target: Desc, axis: int) -> Gather:
    middle = packed(target, dtype=source.dtype)
    gather, cast = prepare_gather_unchecked(source, middle, axis), prepare(middle, target)

    def run(src: Array, dst: Array, indices: Array) -> None:
        gathered = np.empty(middle.nbytes, np.uint8)
        gather(src, gathered, indices)
        cast(gathered, dst)

    return run
