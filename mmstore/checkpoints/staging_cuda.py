"""Snapshots of GPU tensors for an async save."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress

from mmstore.buffers.base import Buffer, View
from mmstore.buffers.cuda import CudaBuffer, check_not_captured, in_callers_order, on_gpu
from mmstore.contents.aliasing import Storage
from mmstore.copy.cuda import copy_all
from mmstore.cuda.driver import caller_streams, scope
from mmstore.errors import DeviceError
from mmstore.layout.geometry import is_byte_copy
from mmstore.layout.ranges import round_up

_ALIGNMENT = 256
_HEADROOM = 10  # a buffer on the card must leave one part in this many free, for training


class _Settled(CudaBuffer):
    """A buffer that nothing is queued on, so its reader need not wait for the training's steps."""

    __slots__ = ()
    is_settled = True


class CudaStaging:
    """One buffer for each GPU, reused by every save: on the card if it fits, else pinned."""

    def __init__(self) -> None:
        self._buffers: dict[int, Buffer] = {}

    def copy(self, storages: Sequence[Storage]) -> list[View]:
        """Return a copy of each storage, as its `desc`. It overwrites the previous copies."""
        sizes: dict[int, int] = defaultdict(int)
        places = []
        for storage in storages:
            index = on_gpu(storage.source).index
            places.append((index, sizes[index]))
            sizes[index] += round_up(storage.desc.nbytes, _ALIGNMENT)
        for index, nbytes in sizes.items():
            if index not in self._buffers or self._buffers[index].nbytes < nbytes:
                self._buffers.pop(index, None)  # first, so that its memory counts as free
                self._buffers[index] = _new_buffer(index, max(nbytes, 1))
        views = [
            View(storage.desc, self._buffers[index], at)
            for storage, (index, at) in zip(storages, places, strict=True)
        ]
        pairs = [(b.source, view) for b, view in zip(storages, views, strict=True) if b.desc.nbytes]
        for index in sizes:
            self._fill(index, [pair for pair in pairs if on_gpu(pair[0]).index == index])
        return views

    def close(self) -> None:
        """Let go of the buffers."""
        self._buffers.clear()

    def _fill(self, index: int, pairs: Sequence[tuple[View, View]]) -> None:
        if not pairs:
            return
        buffer = self._buffers[index]
        plain = [(old, new) for old, new in pairs if is_byte_copy(old.desc, new.desc)]
        copy_all([(old, new) for old, new in pairs if not is_byte_copy(old.desc, new.desc)])
        with in_callers_order([on_gpu(source) for source, _ in pairs]) as (cuda, stream):
            for source, target in plain:
                if isinstance(buffer, CudaBuffer):
                    cuda.copy(stream, source.address, target.address, target.desc.nbytes)
                else:
                    cuda.download(stream, source.address, target.bytes())
            cuda.synchronize(stream)  # the caller may go on to change the state from any stream


def _new_buffer(index: int, nbytes: int) -> Buffer:
    check_not_captured(index)
    # Others may take the memory in the meantime, and a process may be held to a share of the card.
    with suppress(DeviceError), scope(index) as cuda:
        free, total = cuda.mem_get_info()
        if free - nbytes >= total // _HEADROOM:
            start, owner = cuda.reserve(caller_streams(index)[0], nbytes)
            return _Settled(index, start, nbytes, owner)
    with scope(index) as cuda:
        return Buffer(cuda.pin(nbytes))
