"""Bind the plan of a repack or a gather to kernels, and check the buffers before any sees them."""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np

from mmstore.errors import LayoutError, MismatchError
from mmstore.kernels.casts import cast as numpy_cast
from mmstore.kernels.cpu.launch import ONCE, Launch, brief_gather, check_writable, launcher
from mmstore.kernels.cpu.program import FUSED, LINE, MOVES, WIDENED, Bases, Cast, Gather, Variant
from mmstore.kernels.cpu.schedule import Buffers, Grid, Pace, Step, schedule
from mmstore.kernels.cpu.tuning import tuning
from mmstore.kernels.plan import (
    Box,
    Loop,
    check_target,
    plan_axes,
    plan_repack,
    simplify,
    split_padding,
)
from mmstore.kernels.scaling import Scaling
from mmstore.layout.desc import Desc, digits
from mmstore.layout.dtypes import Array, DType, check_cast, dtype_name
from mmstore.layout.geometry import axis_offsets, packed, padding_key
from mmstore.system.threads import parallel_for, usable_cores

Run: TypeAlias = Callable[[Array, Array], None]

_BYTE = np.dtype(np.uint8)
_FEW_SCALES, _MAX_REPEATS = 1 << 17, LINE  # a MiB, and as often as a short run repeats one
_MAX_KEPT_CHANNELS = 16  # enough for images; a weight's own scales would never be met again


def prepare(source: Desc, target: Desc, scaling: Scaling | None = None) -> Run:
    """Return `run(src, dst)`, which writes `source`, scaled, in the form of `target`.

    `src` and `dst` are flat uint8 arrays of each `Desc`'s `nbytes`, at any alignment, and may
    overlap. Block padding in `dst` becomes zero, and gaps between its strides are left alone.
    Raises `LayoutError` if the shapes differ or `target` overlaps itself, and `UnsupportedError`
    for a complex to real cast.

    >>> dst = np.empty(4, np.uint8)
    >>> prepare(Desc((2, 2), "uint8"), Desc((2, 2), "uint8", "ba"))(np.uint8([1, 2, 3, 4]), dst)
    >>> dst.tolist()
    [1, 3, 2, 4]
    """
    return checked(prepare_unchecked(source, target, scaling), source, target)


def checked(unchecked: Run, source: Desc, target: Desc) -> Run:
    """Return what `prepare` does, given what `prepare_unchecked` does."""

    def run(src: Array, dst: Array) -> None:
        check_buffers(src, dst, source, target)
        unchecked(src, dst)

    return run


def prepare_unchecked(source: Desc, target: Desc, scaling: Scaling | None = None) -> Run:
    """Like `prepare`, for buffers that are known to be flat bytes of the right lengths."""
    plan = _prepare if _is_small(scaling) else _prepare.__wrapped__
    return plan(source, target, scaling, padding_key(target))


def _is_small(scaling: Scaling | None) -> bool:
    """Return whether a plan with `scaling` is small enough to keep."""
    return scaling is None or scaling.channels <= _MAX_KEPT_CHANNELS


@functools.lru_cache(1024)
def _prepare(source: Desc, target: Desc, scaling: Scaling | None, _key: object) -> Run:
    boxes = plan_repack(source, target, scaling.steps if scaling else ())
    cast = kernel_cast(source.dtype, target.dtype, scaling, FUSED)
    if cast and (launch := bind(boxes, source, target, cast, scaling, Buffers(source.nbytes))):
        return launch
    sizes = source.dtype.itemsize, target.dtype.itemsize
    parts = [part for box in boxes for part in split_padding(box.in_bytes(*sizes))]
    table = scaling.table(source.dtype, target.dtype) if scaling else None

    def run_in_numpy(src: Array, dst: Array) -> None:
        check_writable(dst)
        src = src.copy() if np.may_share_memory(src, dst) else src
        for part in parts:
            cast_box(part, source.dtype, target.dtype, table, src, dst)

    return run_in_numpy


def check_buffers(src: Array, dst: Array, source: Desc, target: Desc) -> None:
    """Raise `MismatchError` unless both buffers are flat bytes of the right lengths."""
    if src.shape != (source.nbytes,) or src.dtype != _BYTE or not src.flags.c_contiguous:
        raise _wrong_buffer("source", source, src)
    if dst.shape != (target.nbytes,) or dst.dtype != _BYTE or not dst.flags.c_contiguous:
        raise _wrong_buffer("target", target, dst)


def _wrong_buffer(role: str, desc: Desc, buffer: Array) -> MismatchError:
    return MismatchError(
        f"the {role} {desc} needs {desc.nbytes:,} contiguous bytes, but its buffer is "
        f"{buffer.dtype} with shape {buffer.shape} and strides {buffer.strides}"
    )


def kernel_cast(
    source: DType, target: DType, scaling: Scaling | None, casts: dict[tuple[str, str], Cast]
) -> Cast | None:
    """Return the cast that kernels do this with, if they can. Raises as `check_cast` does."""
    check_cast(source, target)
    if source == target and scaling is None:
        return MOVES[min(source.itemsize, 8)]
    if not (source.isnative and target.isnative):
        return None
    cast = casts.get((dtype_name(source), dtype_name(target)))
    if cast is None or scaling is None or scaling.factor is not None:
        return cast
    return _with_channels(cast)


def _with_channels(cast: Cast) -> Cast | None:
    """Return `cast` with its scales in a table, whose float32 would not do for 64-bit numbers."""
    return cast._replace(scales="vector") if max(cast.source_size, cast.target_size) < 8 else None


def bind(
    boxes: Iterable[Box],
    source: Desc,
    target: Desc,
    cast: Cast,
    scaling: Scaling | None,
    buffers: Buffers,
) -> Launch | None:
    """Return a call that takes both buffers, and `buffers.repeats` bases to run `boxes` at.

    There is none if the kernels would want the scales repeated too many times.
    """
    boxes = [box.in_bytes(source.dtype.itemsize, target.dtype.itemsize) for box in boxes]
    if cast.source_size < source.dtype.itemsize:  # complex128 moves as two halves
        boxes = [simplify(box._replace(loops=(Loop(2, 8, 8), *box.loops))) for box in boxes]
    stream = target.nbytes >= tuning().non_temporal_bytes

    def for_alignment(aligned: bool) -> Launch | None:
        known = Buffers(buffers.readable, buffers.repeats, stream, aligned)
        steps = [step for box in boxes for step in schedule(box, cast, known)]
        if scaling:
            scales = sum([math.prod(map(len, step.channels)) for step in steps])
            if scales > _FEW_SCALES + _MAX_REPEATS * scaling.channels:
                return None
        return launcher(steps, scaling, known)

    if not (usual := for_alignment(True)):
        return None
    launches = {True: usual}

    def launch(src: Array, dst: Array, bases: Bases = ONCE) -> None:
        aligned = not dst.ctypes.data % LINE
        if aligned not in launches:
            launches[aligned] = for_alignment(aligned) or usual
        launches[aligned](src, dst, bases)

    return launch if stream else usual


# A gather repacks the slices of a tensor that a list of indices picks.


_MAX_KEPT_INDICES = 4096  # a plan has an offset for each
# A smaller batch stays in the caller's own cache. Another core would speed up the gather, but the
# loop would lose more than that in fetching that core's half.
_MIN_SHARED_BYTES = 1 << 19
_MAX_BATCH_BYTES = 4 << 20  # a larger batch is streamed past the cache
_MAX_ROW_BYTES = 1 << 14  # beside a longer row, finding it costs nothing


def prepare_gather(source: Desc, target: Desc, axis: int, scaling: Scaling | None = None) -> Gather:
    """Return `run(src, dst, indices)`, which repacks the slices at `indices` of `axis`.

    The shapes may differ along `axis` only. All else is as in `prepare`, except that block padding
    past the end of `axis` itself may be left alone, and that `scaling` may not vary along `axis`.
    """
    gather = prepare_gather_unchecked(source, target, axis, scaling)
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


def prepare_gather_unchecked(
    source: Desc, target: Desc, axis: int, scaling: Scaling | None = None
) -> Gather:
    """Like `prepare_gather`, for right arguments: buffers that are apart, and flat int64s."""
    is_kept = target.shape[axis] <= _MAX_KEPT_INDICES and _is_small(scaling)
    plan = _plan_gather if is_kept else _plan_gather.__wrapped__
    return plan(source, target, axis, scaling, padding_key(target))


@functools.lru_cache(64)
def _plan_gather(
    source: Desc, target: Desc, axis: int, scaling: Scaling | None, _key: object
) -> Gather:
    count = target.shape[axis]
    if target.shape != (*source.shape[:axis], count, *source.shape[axis + 1 :]):
        raise LayoutError(f"cannot gather {target.shape} along axis {axis} of {source.shape}")
    check_target(target)
    cast = kernel_cast(source.dtype, target.dtype, scaling, FUSED | WIDENED)
    if cast and scaling:  # even for one scale, since `gathered_rows` takes none from its header
        cast = _with_channels(cast)
    if cast is None:
        return _gather_then_cast(source, target, axis, scaling)
    reads, width = digits(source)[axis], source.dtype.itemsize
    writes = axis_offsets(target, axis) * target.dtype.itemsize
    others = [k for k in range(len(source.shape)) if k != axis]
    boxes = plan_axes(source, target, others, scaling.steps if scaling else ())
    furthest = sum(max(0, (size - 1) * step) for size, step in reads) * width
    buffers = Buffers(source.nbytes - furthest, count)
    rows = _as_rows(boxes, source, target, cast)
    if rows and len(reads) == 1 and target.nbytes < _MIN_SHARED_BYTES:
        return brief_gather(rows, scaling, reads[0].stride * width, writes)
    if rows:
        launch = launcher([rows], scaling, buffers)
    elif bound := bind(boxes, source, target, cast, scaling, buffers):
        launch = bound
    else:
        return _gather_then_cast(source, target, axis, scaling)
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
    if box.blank or run[1:4] != (1, 1, 0) or run.count * read > _MAX_ROW_BYTES:
        return None
    lanes = 1
    if run.count * write >= LINE:
        cast = MOVES[1] if cast.source == "bits" else cast  # one kernel then serves every dtype
        lanes = LINE // cast.target_size
    elif run.count * write > cast.target_size:  # neither a vector, nor one number such as a label
        return None
    grid, count = Grid(box.in_bytes(read, write), []), run.count * write // cast.target_size
    grid.run.append(Loop(count, cast.source_size, cast.target_size, 0, run.channel_step))
    lead = 1 + tuning().bytes_in_flight // max(run.count * read, LINE)
    return grid.step(Variant("rows", cast, lanes), Pace(1, 1, lead))


def _gather_then_cast(source: Desc, target: Desc, axis: int, scaling: Scaling | None) -> Gather:
    middle = packed(target, dtype=source.dtype)
    gather, cast = prepare_gather_unchecked(source, middle, axis), prepare(middle, target, scaling)

    def run(src: Array, dst: Array, indices: Array) -> None:
        gathered = np.empty(middle.nbytes, np.uint8)
        gather(src, gathered, indices)
        cast(gathered, dst)

    return run


# The route for casts that have no kernel: NumPy converts a box in pieces that fit the cache.


_CHUNK = 1 << 16  # elements
_THREAD_BYTES = 2 << 20  # read plus written; starting a thread for less gains nothing


def cast_box(
    box: Box, source: DType, target: DType, table: Array | None, src: Array, dst: Array
) -> None:
    """Carry out `box`, which counts in bytes and has no padding. NumPy checks its bounds.

    `table` is that of a `Scaling`.
    """
    loops = box.loops[::-1] or [Loop(1, 0, 0)]
    shape, source_steps, target_steps, _, channel_steps = zip(*loops, strict=True)
    read = np.ndarray(shape, source, src, box.source, source_steps)
    write = np.ndarray(shape, target, dst, box.target, target_steps)
    if box.blank:
        write[...] = np.zeros(1, target)  # zero bytes, since float8_e8m0fnu has no 0
        return
    factors = []
    if table is not None:
        pitch, size = table.strides
        start, steps = box.channel * pitch, [step * pitch for step in channel_steps]
        factors = [np.ndarray(shape, table.dtype, table, start + k, steps) for k in (0, size)]
    if read.size <= _CHUNK:
        write[...] = numpy_cast(read, target, *factors)
        return
    # A piece is a slice of one axis, with all of the axes after it.
    axis = next(k for k in range(len(shape)) if math.prod(shape[k + 1 :]) <= _CHUNK)
    length = _CHUNK // math.prod(shape[axis + 1 :])
    pieces = (*shape[:axis], -(-shape[axis] // length))

    def work(item: int) -> None:
        *outer, piece = np.unravel_index(item, pieces)
        index: Any = (*outer, slice(piece * length, (piece + 1) * length))
        write[index] = numpy_cast(read[index], target, *[factor[index] for factor in factors])

    threads = min(usable_cores(), (read.nbytes + write.nbytes) // _THREAD_BYTES)
    parallel_for(lambda: work, range(math.prod(pieces)), max(1, min(threads, math.prod(pieces))))
