"""Bind a plan to kernels, and check the buffers before any kernel sees them."""

import functools
from collections.abc import Callable, Iterable
from typing import TypeAlias

import numpy as np

from mmstore.errors import MismatchError
from mmstore.kernels.casts import check_scale
from mmstore.kernels.cpu.chunked import cast_box
from mmstore.kernels.cpu.pool import ONCE, Launch, check_writable, launcher
from mmstore.kernels.cpu.processor import streamed_from
from mmstore.kernels.cpu.program import FUSED, LINE, MOVES, Bases, Cast
from mmstore.kernels.cpu.schedule import Buffers, schedule
from mmstore.kernels.plan import Box, Loop, plan_repack, simplify, split_padding
from mmstore.layout.desc import Desc
from mmstore.layout.dtypes import Array, DType, check_cast, dtype_name
from mmstore.layout.geometry import padding_key

Run: TypeAlias = Callable[[Array, Array], None]

_BYTE = np.dtype(np.uint8)


def prepare(source: Desc, target: Desc, scale: float | None = None) -> Run:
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
    unchecked = prepare_unchecked(source, target, scale)

    def run(src: Array, dst: Array) -> None:
        check_buffers(src, dst, source, target)
        unchecked(src, dst)

    return run


def prepare_unchecked(source: Desc, target: Desc, scale: float | None = None) -> Run:
    """Like `prepare`, for buffers that are known to be flat bytes of the right lengths."""
    scale = check_scale(scale, source.dtype, target.dtype)
    sign = scale == 0 and repr(scale)  # the two zeros are equal as keys
    return _prepare(source, target, scale, (padding_key(target), sign))


@functools.lru_cache(1024)
def _prepare(source: Desc, target: Desc, scale: float | None, _key: object) -> Run:
    boxes = plan_repack(source, target)
    if cast := kernel_cast(source.dtype, target.dtype, scale, FUSED):
        return bind(boxes, source, target, cast, scale, Buffers(source.nbytes))
    parts = [part for box in boxes for part in split_padding(_in_bytes(box, source, target))]

    def run_in_numpy(src: Array, dst: Array) -> None:
        check_writable(dst)
        src = src.copy() if np.may_share_memory(src, dst) else src
        for part in parts:
            cast_box(part, source.dtype, target.dtype, scale, src, dst)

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
    source: DType, target: DType, scale: float | None, casts: dict[tuple[str, str], Cast]
) -> Cast | None:
    """Return the cast that kernels do this with, if they can. Raises as `check_cast` does."""
    check_cast(source, target)
    if source == target and scale is None:
        return MOVES[min(source.itemsize, 8)]
    if source.isnative and target.isnative:
        return casts.get((dtype_name(source), dtype_name(target)))
    return None


def _in_bytes(box: Box, source: Desc, target: Desc) -> Box:
    read, write = source.dtype.itemsize, target.dtype.itemsize
    loops = [Loop(n, old * read, new * write, padding) for n, old, new, padding in box.loops]
    return Box(box.source * read, box.target * write, tuple(loops), box.blank)


def bind(
    boxes: Iterable[Box],
    source: Desc,
    target: Desc,
    cast: Cast,
    scale: float | None,
    buffers: Buffers,
) -> Launch:
    """Return a call that takes both buffers, and `buffers.repeats` bases to run `boxes` at."""
    boxes = [_in_bytes(box, source, target) for box in boxes]
    if cast.source_size < source.dtype.itemsize:  # complex128 moves as two halves
        boxes = [simplify(box._replace(loops=(Loop(2, 8, 8), *box.loops))) for box in boxes]
    stream = target.nbytes >= streamed_from()

    def for_alignment(aligned: bool) -> Launch:
        known = Buffers(buffers.readable, buffers.repeats, stream, aligned)
        return launcher([s for box in boxes for s in schedule(box, cast, known)], scale, known)

    launches = {True: for_alignment(True)}

    def launch(src: Array, dst: Array, bases: Bases = ONCE) -> None:
        aligned = not dst.ctypes.data % LINE
        if aligned not in launches:
            launches[aligned] = for_alignment(aligned)
        launches[aligned](src, dst, bases)

    return launch if stream else launches[True]
