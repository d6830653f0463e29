"""Taking batches from a view on the host, into memory that is used again once it is dropped."""

import functools
from collections.abc import Callable
from sys import getrefcount
from typing import TypeAlias

import numpy as np

from mmstore.layout.desc import Desc
from mmstore.layout.dtypes import Array
from mmstore.layout.geometry import is_dense
from mmstore.memory.images import ImageMemory
from mmstore.memory.mapped import MappedMemory
from mmstore.memory.view import Memory, View, allocate

# Whoever can reach a batch's bytes holds a reference to one of these.
_Parts: TypeAlias = tuple[View, Memory, Array]

_BYTE = np.dtype(np.uint8)


class _Batch(Memory):
    """Writable bytes that are nobody else's, so they are lent without a `Loan`, which is slow."""

    __slots__ = ()

    def lend(self, start: int, stop: int) -> Array:
        return self._data[start:stop]

    lend_unguarded = lend


def host_gatherer(view: View, axis: int, desc: Desc) -> Callable[[Array], View]:
    """Return the function that takes indices of `axis` from `view`, into new memory as `desc`.

    It trusts that they are flat int64, within the axis, and as many as `desc` has.
    """
    from mmstore.kernels.cpu import gather  # a fifth of the time to import mmstore

    read: Callable[[], Array]
    if isinstance(view.memory, ImageMemory | MappedMemory) or type(view.memory) in (Memory, _Batch):
        read = functools.cache(view.bytes)
        run = gather.prepare_gather_unchecked(view.desc, desc, axis)
    else:  # a writable store may move its bytes between two batches
        read, run = view.bytes, gather.prepare_gather(view.desc, desc, axis)
    zeroed = desc.padded_shape[axis] > desc.shape[axis]  # a gather leaves that padding alone
    is_reusable = is_dense(desc) and not zeroed  # whatever a user wrote there will be replaced
    # The last two batches. The system takes longer to supply new pages than a gather takes to fill
    # them, and these may be in the cache. Even new objects for them would show in a small batch.
    older: _Parts | None = None
    newer = older

    def take(indices: Array) -> View:
        nonlocal older, newer
        parts = older if older and _references(older) == _UNHELD else _new_parts(desc, zeroed)
        if is_reusable:
            older, newer = newer, parts
        run(read(), parts[2], indices)
        return parts[0]

    return take


def _new_parts(desc: Desc, zeroed: bool) -> _Parts:
    # Every view of an array that was made from a memoryview refers to that array.
    data = np.frombuffer(allocate(desc, zeroed=zeroed).bytes().data, _BYTE)
    return View(desc, memory := _Batch(data)), memory, data


def _references(parts: tuple[object, object, object]) -> int:
    # In this order a thread that lets go of one for the next is always seen to hold something.
    return getrefcount(parts[0]) + getrefcount(parts[1]) + getrefcount(parts[2])


# The view refers to the memory, and that to the array. It is not measured on a real batch, whose
# count a profiler can raise by holding a frame.
_UNHELD = _references((object(), object(), object())) + 2
