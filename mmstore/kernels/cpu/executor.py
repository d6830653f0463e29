"""Bind a plan to kernels, and check the buffers before any kernel sees them."""

import functools
from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from mmstore.errors import LayoutError, MismatchError, UnsupportedError
from mmstore.kernels.casts import check_scale
from mmstore.kernels.cpu.chunked import cast_box
from mmstore.kernels.cpu.pool import SHARE_BYTES, spread
from mmstore.kernels.cpu.program import FUSED, MOVES, Cast
from mmstore.kernels.cpu.schedule import Step, schedule
from mmstore.kernels.plan import Box, Loop, check_repack, plan_axes, simplify, split_padding
from mmstore.layout.desc import Desc, Digit, digits
from mmstore.layout.dtypes import Array, DType, check_cast, dtype_name
from mmstore.layout.geometry import overlaps_itself

# Takes the two buffers, and a flat array of (source, target) byte offsets to repeat the work at.
_Action: TypeAlias = Callable[[Array, Array, Array], None]

_BYTE = np.dtype(np.uint8)
_ONCE = np.zeros(2, np.int64)
_STREAM_BYTES = 4 << 20  # a target this large would only push everything else out of the cache


def prepare(
    source: Desc, target: Desc, scale: float | None = None
) -> Callable[[Array, Array], None]:
    """Return `run(src, dst)`, which writes `source` times `scale` in the form of `target`.

    `src` and `dst` are flat uint8 arrays of each `Desc`'s `nbytes`, at any alignment, and may
    overlap. Block padding in `dst` becomes zero, and gaps between its strides are left alone.
    Raises `LayoutError` if the shapes differ or `target` overlaps itself, and `UnsupportedError`
    for a complex to real cast or a scale that is not finite.

    >>> dst = np.empty(4, np.uint8)
    >>> prepare(Desc((2, 2), "uint8"), Desc((2, 2), "uint8", "ba"))(np.uint8([1, 2, 3, 4]), dst)
    >>> dst.tolist()
    [1, 3, 2, 4]
    """
    # Equal descriptions place their elements alike, but may differ in what is padding or a gap.
    padding = (target.strides, target.blocks) if target.blocks else None
    return _prepare(source, target, check_scale(scale, source.dtype, target.dtype), padding)


@functools.lru_cache(1024)
def _prepare(
    source: Desc, target: Desc, scale: float | None, _padding: object
) -> Callable[[Array, Array], None]:
    check_repack(source, target)
    boxes = plan_axes(source, target, range(len(source.shape)))
    actions = _bind(boxes, source, target, scale, source.nbytes)

    def run(src: Array, dst: Array) -> None:
        src = _check_buffers(src, dst, source, target)
        for action in actions:
            action(src, dst, _ONCE)

    return run


def prepare_gather(source: Desc, target: Desc, axis: int) -> Callable[[Array, Array, Array], None]:
    """Return `run(src, dst, indices)`, which repacks the slices at `indices` of `axis`.

    The shapes may differ along `axis` only. All else is as in `prepare`, except that block padding
    past the end of `axis` itself is left alone.
    """
    others = [k for k in range(len(source.shape)) if k != axis]
    length, count = source.shape[axis], target.shape[axis]
    if target.shape != (*source.shape[:axis], count, *source.shape[axis + 1 :]):
        raise LayoutError(f"cannot gather {target.shape} along axis {axis} of {source.shape}")
    if overlaps_itself(target):
        check_repack(target, target)
    reads, size = digits(source)[axis], source.dtype.itemsize
    furthest = sum(max(0, (digit.size - 1) * digit.stride) for digit in reads) * size
    actions = _bind(
        plan_axes(source, target, others), source, target, None, source.nbytes - furthest
    )
    writes = _offsets(np.arange(count), digits(target)[axis]) * target.dtype.itemsize

    def run(src: Array, dst: Array, indices: Array) -> None:
        src = _check_buffers(src, dst, source, target)
        indices = indices.astype(np.int64, casting="safe")  # a copy, which nothing else can change
        if indices.shape != (count,) or (
            count and not 0 <= indices.min() <= indices.max() < length
        ):
            raise LayoutError(f"a gather needs {count} indices from 0 to {length - 1}: {indices}")
        bases = np.empty(2 * count, np.int64)
        bases[::2], bases[1::2] = _offsets(indices, reads) * size, writes
        for action in actions:
            action(src, dst, bases)

    return run


def _offsets(indices: Array, axis: list[Digit]) -> Array:
    offsets = 0
    for size, stride in axis[:-1]:
        indices, value = np.divmod(indices, size)
        offsets += value * stride
    return offsets + indices * axis[-1].stride


def _check_buffers(src: Array, dst: Array, source: Desc, target: Desc) -> Array:
    """Raise unless kernels may use both buffers. Return `src`, copied if `dst` overlaps it."""
    for role, buffer, desc in (("source", src, source), ("target", dst, target)):
        if buffer.shape != (desc.nbytes,) or buffer.dtype != _BYTE or not buffer.flags.c_contiguous:
            raise MismatchError(
                f"the {role} {desc} needs {desc.nbytes:,} contiguous bytes, but its buffer is "
                f"{buffer.dtype} with shape {buffer.shape} and strides {buffer.strides}"
            )
    if not dst.flags.writeable:
        raise UnsupportedError("the target is read-only; map it in a writable mode, or copy it")
    return src.copy() if np.may_share_memory(src, dst) else src


def _bind(
    boxes: tuple[Box, ...], source: Desc, target: Desc, scale: float | None, readable: int
) -> list[_Action]:
    check_cast(source.dtype, target.dtype)
    dtypes = source.dtype, target.dtype
    cast = _kernel_cast(*dtypes, scale)
    actions: list[_Action] = []
    for box in boxes:
        box = _in_bytes(box, source.dtype.itemsize, target.dtype.itemsize)
        if cast is None:
            actions += [functools.partial(cast_box, p, dtypes, scale) for p in split_padding(box)]
            continue
        if cast.source_size < source.dtype.itemsize:  # complex128 moves as two halves
            box = simplify(box._replace(loops=(Loop(2, 0 if box.blank else 8, 8), *box.loops)))
        stream = target.nbytes >= _STREAM_BYTES
        actions += [_launcher(step, scale, stream) for step in schedule(box, cast, readable)]
    return actions


def _kernel_cast(source: DType, target: DType, scale: float | None) -> Cast | None:
    if source == target and scale is None:
        return MOVES[min(source.itemsize, 8)]
    if source.isnative and target.isnative:
        return FUSED.get((dtype_name(source), dtype_name(target)))
    return None


def _in_bytes(box: Box, read: int, write: int) -> Box:
    loops = [Loop(n, source * read, target * write, pad) for n, source, target, pad in box.loops]
    return Box(box.source * read, box.target * write, tuple(loops), box.blank)


def _launcher(step: Step, scale: float | None, stream: bool) -> _Action:
    from mmstore.kernels.cpu.compiler import compiled  # Numba is slow to import

    kernel, factor = compiled(step.variant), 1.0 if scale is None else scale
    _, program, items, nbytes = step

    def launch(src: Array, dst: Array, bases: Array) -> None:
        repeats = len(bases) // 2
        if repeats * nbytes < 2 * SHARE_BYTES:
            kernel(src, dst, program, bases, factor, stream, 0, repeats * items)
        else:
            work = functools.partial(kernel, src, dst, program, bases, factor, stream)
            spread(work, repeats * items, repeats * nbytes)

    return launch
