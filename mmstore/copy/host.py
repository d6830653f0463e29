"""Copies within host memory."""

from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from mmstore.buffers.base import View, shaped
from mmstore.buffers.overlap import overlaps_unseen
from mmstore.kernels.scaling import Scaling
from mmstore.layout.desc import Desc, axis_order
from mmstore.layout.dtypes import Array, dtype_name
from mmstore.layout.geometry import is_byte_copy
from mmstore.layout.ranges import coalesce, cut
from mmstore.system.threads import CHUNK, parallel_for, threads_for

Pair: TypeAlias = tuple[Array, Array]  # flat bytes, and where they go

BULK = 8 << 20  # bytes that would not stay in the cache anyway
_SHARES = 2  # for each thread at least, so that a slow one does not keep the others waiting
# Below this NumPy transposes a tensor in less time than it takes to plan a repack.
_SMALL = 256 << 10


def copy_on_host(source: View, target: View, scaling: Scaling | None = None) -> None:
    """Give `target` the values of `source`, through a repack kernel where they differ."""
    old, new = source.desc, target.desc
    data = source_bytes(source, target)
    if scaling is None and is_byte_copy(old, new):
        with target.writing(whole=True):
            copy_bytes(data, target.bytes())
    elif scaling is None and _numpy_suffices(old, new):
        with target.writing(whole=True):
            np.copyto(target.array(), shaped(old, data))
    else:
        from mmstore.kernels.cpu import prepare  # Numba is slow to import

        run = prepare(old, new, scaling)
        with target.writing(whole=True):
            run(data, target.bytes())


def copy_bytes(source: Array, target: Array) -> None:
    """Copy flat bytes, which may overlap."""
    if source.size < BULK or np.may_share_memory(source, target):
        np.copyto(target, source)
    else:
        copy_apart([(source, target)])


def copy_apart(pairs: Sequence[Pair]) -> None:
    """Copy each source to its target. No target may overlap anything."""
    sizes = [source.size for source, _ in pairs]
    threads = threads_for(sum(sizes))
    # Only in pieces of tens of megabytes does libc's own memmove use non-temporal stores.
    rows, offsets, lengths = cut(sizes, max(CHUNK, sum(sizes) // (threads * _SHARES)))
    pieces = list(zip(rows.tolist(), offsets.tolist(), (offsets + lengths).tolist(), strict=True))

    def work(batch: slice) -> None:
        for row, start, stop in pieces[batch]:
            source, target = pairs[row]
            target[start:stop] = source[start:stop]

    parallel_for(lambda: work, coalesce(None, lengths, CHUNK), threads)


def source_bytes(source: View, target: View) -> Array:
    """Return the bytes of `source`, copied if `target` is the same part of the same file.

    Two mappings of one file have different addresses, so no later overlap check could tell.
    """
    here, there = source.buffer.place(), target.buffer.place()
    if here and there and here[0] == there[0] and source.buffer is not target.buffer:
        shift = here[1] - there[1]
        if source.offset + shift < target.stop and target.offset < source.stop + shift:
            return source.bytes().copy()
    data = source.bytes()
    return data.copy() if not (here and there) and overlaps_unseen(data, target.bytes()) else data


def _numpy_suffices(source: Desc, target: Desc) -> bool:
    if source.blocks or target.blocks or dtype_name(source.dtype) != dtype_name(target.dtype):
        return False
    if target.nbytes <= _SMALL:
        return True
    moving = [n > 1 and step != 0 for n, step in zip(source.shape, source.strides, strict=True)]
    old, new = ([axis for axis in axis_order(d) if moving[axis]] for d in (source, target))
    return old == new
