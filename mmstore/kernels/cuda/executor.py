"""Turn the planner's boxes into launches, giving each box to the kernel that suits it."""

import functools
import math

import numpy as np

from mmstore.kernels.cuda.program import THREADS, Cast, Launch, join_aligned
from mmstore.kernels.cuda.tiles import Buffers, tile_launch
from mmstore.kernels.plan import Box, Loop, plan_repack, simplify, split_padding
from mmstore.kernels.scaling import Scaling
from mmstore.layout.desc import Desc
from mmstore.layout.dtypes import Array, DType, check_cast, native_order

# A smaller box is over before its table could be made, and can share a launch with others.
_TILED_ELEMENTS = 4096
_BLOCKS_PER_BOX = 2048  # enough to fill any card; the plain kernel loops over the rest
_WORD = 4  # bytes that are moved as one element where they stay together

# The pieces of a tensor differ only in their scales, so the driver's plans do not serve each other.
_shared_tile_launch = functools.lru_cache(16)(tile_launch)


def launches(
    source: Desc, target: Desc, scaling: Scaling | None, source_phase: int, target_phase: int
) -> tuple[Launch, ...]:
    """Return the launches, to run in any order, that write `source`, scaled, as `target`.

    They take the address of the first of each `Desc`'s `nbytes`. The phases are those addresses
    modulo 16, and the two buffers must not overlap. Results and errors are those of
    `kernels.cpu.prepare`, except that a cast may give a NaN of other bits.

    >>> (launch,) = launches(Desc((256, 256)), Desc((256, 256), layout="ba"), None, 0, 0)
    >>> launch.blocks, launch.shared
    (16, 16384)
    """
    boxes = plan_repack(source, target, scaling.steps if scaling else ())
    check_cast(source.dtype, target.dtype)
    cast = _real_cast(source.dtype, target.dtype, scaling)
    pairs = scaling.table(source.dtype, target.dtype) if scaling and cast.per_channel else None
    buffers = Buffers(source.nbytes, source_phase, target_phase)
    pending = [_in_bytes(box, source.dtype, target.dtype, cast) for box in boxes]
    tiled, plain = [], []
    while pending:
        box = pending.pop()
        if _elements(box) < _TILED_ELEMENTS:
            plain.append(box)
        elif launch := _tiled_launch(box, cast, buffers, pairs):
            tiled.append(launch)
        elif any(loop.padding for loop in box.loops):  # perhaps more of it than a tile holds
            pending += split_padding(box)
        else:
            plain.append(box)
    return (*tiled, _ending_with(pairs, _plain_launch(plain, cast))) if plain else tuple(tiled)


def _tiled_launch(box: Box, cast: Cast, buffers: Buffers, pairs: Array | None) -> Launch | None:
    box, cast = _regroup(box, cast, buffers)
    if not cast.per_channel:
        return tile_launch(box, cast, buffers)
    launch = _shared_tile_launch(box, cast, buffers)
    return launch and _ending_with(pairs, launch)


def _ending_with(pairs: Array | None, launch: Launch) -> Launch:
    """Return `launch` with the channels' scales and zero points, if any, after its table."""
    if pairs is None:
        return launch
    return launch._replace(table=np.concatenate([launch.table, pairs.ravel().view(np.uint8)]))


def _elements(box: Box) -> int:
    return math.prod([loop.extent for loop in box.loops])


def _real_cast(source: DType, target: DType, scaling: Scaling | None) -> Cast:
    """Return the cast of a real number, or of either part of a complex one."""
    source, target = (
        np.dtype(f"{dtype.byteorder}f{dtype.itemsize // 2}") if dtype.kind == "c" else dtype
        for dtype in (source, target)
    )
    if scaling:
        return Cast(source, target, scaling.factor, per_channel=scaling.factor is None)
    if native_order(source) != native_order(target):
        return Cast(source, target)
    bits = Cast.move(source.itemsize)  # as integers, so that every NaN stays as it is
    return bits if source == target else bits._replace(target=bits.target.newbyteorder())


def _in_bytes(box: Box, source: DType, target: DType, cast: Cast) -> Box:
    """Return `box` counted in bytes, with a loop over the parts of complex numbers."""
    read, write = source.itemsize, target.itemsize
    box = box.in_bytes(read, write)
    loops = list(box.loops)
    if box.blank:
        loops.append(Loop(write // cast.target.itemsize, 0, cast.target.itemsize))
    elif source.kind == "c":
        loops.append(Loop(2, read // 2, write // 2))
    elif target.kind == "c":
        loops.append(Loop(1, 0, write // 2, padding=1))  # the imaginary part
    return simplify(box._replace(loops=tuple(loops)))


def _regroup(box: Box, cast: Cast, buffers: Buffers) -> tuple[Box, Cast]:
    """Return the same work in the elements that suit it, if it does not look inside them.

    Neighbours that stay neighbours become a word, and a misaligned element becomes its bytes.
    """
    if not (cast.is_move or box.blank):
        return box, cast
    size, reads = cast.target.itemsize, int(not box.blank)
    box = simplify(box._replace(loops=(Loop(size, reads, 1), *box.loops)))
    if not box.loops or (box.loops[0].source_step, box.loops[0].target_step) != (reads, 1):
        return box, Cast.move(1)
    run, *outer = box.loops
    size = math.gcd(
        max(size, _WORD),
        run.count,
        run.padding,
        reads * (buffers.source_phase + box.source),
        buffers.target_phase + box.target,
        *[step for loop in outer for step in (loop.source_step, loop.target_step)],
    )
    run = Loop(run.count // size, reads * size, size, run.padding // size)
    return simplify(box._replace(loops=(run, *outer))), Cast.move(size)


def _plain_launch(boxes: list[Box], cast: Cast) -> Launch:
    """Return the one launch of elements.cu that carries out all of `boxes`."""
    heads: list[int] = []
    loops: list[Loop] = []
    for box in boxes:
        heads += box.source, box.target, _elements(box), box.blank, len(loops), len(box.loops)
        heads += [box.channel] * cast.per_channel
        loops += box.loops
    words = [word for loop in loops for word in loop[: 4 + cast.per_channel]]
    table, ends = join_aligned([np.array(heads + words, np.int64)])
    each = min(-(-max(map(_elements, boxes)) // THREADS), _BLOCKS_PER_BOX)
    params = cast.params([len(boxes), each, *(ends if cast.per_channel else ())])
    return Launch(cast.code("elements"), len(boxes) * each, THREADS, 0, table, params)
