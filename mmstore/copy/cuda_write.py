"""Copies from GPUs to a file, which is written straight from pinned buffers."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np

from mmstore.buffers.base import View
from mmstore.buffers.cuda import on_gpu
from mmstore.buffers.slicing import pieces
from mmstore.contents.aliasing import Storage
from mmstore.copy import pinned
from mmstore.copy.pinned import Transfer
from mmstore.copy.slabs import slabs, slabs_as
from mmstore.layout.desc import Desc
from mmstore.layout.dtypes import Array
from mmstore.layout.geometry import is_dense


@dataclass(frozen=True, slots=True)
class Pending:
    """The bytes in `span` of what `source` is as `form`. They are still on the GPU."""

    source: View
    form: Desc
    span: range

    @property
    def size(self) -> int:
        """The number of bytes, as for an array."""
        return len(self.span)

    def __getitem__(self, part: slice) -> "Pending":
        return replace(self, span=self.span[part])


class Outflow(Transfer):
    """A `Transfer` that lends its pinned buffers to a writer, filled from the GPUs."""

    def __init__(self, storages: Iterable[Storage], threads: int) -> None:
        super().__init__([on_gpu(storage.source) for storage in storages], threads)

    def slabs(self, storage: Storage) -> Iterator[Array | Pending]:
        """Yield what `storage.slabs` does, leaving on the GPU all that can be fetched in ranges."""
        if storage.has_gaps():  # which only the host zeroes
            yield from slabs(storage)
            return
        if storage.is_verbatim():
            source = storage.source.flat()
            yield Pending(source, source.desc, range(storage.nbytes))
            return
        if not is_dense(storage.desc) or not self.has_kernels:
            yield from slabs(storage)
            return
        yield np.zeros(storage.lead, np.uint8)
        whole = View(storage.desc, storage.source.buffer)  # only for its shape
        for (form, _, _), source in pieces(whole, storage.source, pinned.CAPACITY, in_order=True):
            if form.nbytes <= pinned.CAPACITY:
                yield Pending(source, form, range(form.nbytes))
            else:
                yield from slabs_as(source, form)

    @contextmanager
    def fetched(self, placed: Iterable[tuple[int, Sequence[Array | Pending]]]) -> Iterator[Array]:
        """Lend a buffer with each `Pending` in its place, given slabs that follow an offset."""
        with self.borrow() as staged:
            for at, parts in placed:
                for slab in parts:
                    if isinstance(slab, Pending) and slab.size:
                        out = staged.data[at : at + slab.size]
                        self.receive(staged, out, slab.source, slab.form, slab.span.start, None)
                    at += slab.size
            staged.synchronize()
            yield staged.data
