"""Taking batches from a view on the host, into memory that is used again once it is dropped."""

import functools
import weakref
from collections import deque
from collections.abc import Callable

import numpy as np

from mmstore.buffers.base import Buffer, View
from mmstore.buffers.devices import allocate
from mmstore.buffers.mapped import FileBuffer, MappedBuffer
from mmstore.kernels.scaling import Scaling
from mmstore.layout.desc import Desc
from mmstore.layout.dtypes import Array
from mmstore.layout.geometry import is_dense

_BYTE = np.dtype(np.uint8)


class _Batch(Buffer):
    """Writable bytes that are nobody else's, so they are lent without a `Loan`, which is slow."""

    __slots__ = ()

    def lend(self, start: int, stop: int) -> Array:
        return self._data[start:stop]

    lend_unguarded = lend


def host_gatherer(
    view: View, axis: int, desc: Desc, scaling: Scaling | None
) -> Callable[[Array], View]:
    """Return the function that takes indices of `axis` from `view`, into new memory as `desc`.

    It trusts that they are flat int64, within the axis, and as many as `desc` has.
    """
    from mmstore.kernels.cpu import executor  # a fifth of the time to import mmstore

    read: Callable[[], Array]
    if isinstance(view.buffer, FileBuffer | MappedBuffer) or type(view.buffer) in (Buffer, _Batch):
        read = functools.cache(view.bytes)
        run = executor.prepare_gather_unchecked(view.desc, desc, axis, scaling)
    else:  # a writable store may move its bytes between two batches
        read, run = view.bytes, executor.prepare_gather(view.desc, desc, axis, scaling)
    zeroed = desc.padded_shape[axis] > desc.shape[axis]  # a gather leaves that padding alone
    is_reusable = is_dense(desc) and not zeroed  # whatever a user wrote there will be replaced
    # The bytes of the last two batches, each with the array through which its users hold them. The
    # system takes longer to supply new pages than a gather takes to fill them.
    recent: deque[tuple[memoryview, weakref.ref[Array]]] = deque(maxlen=2)

    def take(indices: Array) -> View:
        if len(recent) == 2 and recent[0][1]() is None:
            buffer = recent[0][0]
        else:
            buffer = allocate(desc, zeroed=zeroed).bytes().data
        # Every view of an array that was made from a memoryview keeps that array alive.
        data = np.frombuffer(buffer, _BYTE)
        if is_reusable:
            recent.append((buffer, weakref.ref(data)))
        run(read(), data, indices)
        return View(desc, _Batch(data))

    return take
