"""The way from a GPU, through pinned slots to host memory or to a file."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace

import numpy as np

from mmstore.layout.desc import Desc
from mmstore.layout.dtypes import Array
from mmstore.layout.geometry import is_dense
from mmstore.memory.copying import copy, is_byte_copy
from mmstore.memory.cutting import pieces
from mmstore.memory.files import round_up
from mmstore.memory.gpu import slots
from mmstore.memory.gpu.buffers import on_gpu
from mmstore.memory.gpu.parts import Part, parts
from mmstore.memory.gpu.slots import Transfer, check_fits
from mmstore.memory.ties import Bundle
from mmstore.memory.view import CACHE_LINE, Memory, View
from mmstore.memory.workers import run_all


def download(pairs: Sequence[tuple[View, View]], scale: float | None = None) -> None:
    """Copy sources on GPUs to targets on the host."""
    threads = slots.threads_for(sum([target.desc.nbytes for _, target in pairs]))
    with ExitStack() as stack:
        transfer = stack.enter_context(Transfer([on_gpu(source) for source, _ in pairs], threads))
        for _, target in pairs:
            stack.enter_context(target.writing(whole=True))

        def work(chunk: list[tuple[Part, int]]) -> None:
            with transfer.slot() as slot:
                for part, at in chunk:
                    out = slot.data[at : at + part.form.nbytes]
                    transfer.receive(slot, out, part.source, part.form, 0, scale)
                slot.settle()
                for part, at in chunk:
                    copy(View(part.form, Memory(slot.data), at), part.target)

        plain = [(source, View(target.desc, Memory(target.bytes()))) for source, target in pairs]
        is_plain = all(is_byte_copy(source.desc, target.desc) for source, target in pairs)
        as_source = not (is_plain or transfer.has_kernels)
        cut = (part for pair in plain for part in parts(*pair, slots.SLOT, as_source=as_source))
        run_all(lambda: work, _chunks(cut), threads)


def _chunks(parts: Iterable[Part]) -> Iterator[list[tuple[Part, int]]]:
    chunk: list[tuple[Part, int]] = []
    filled = 0
    for part in parts:
        if filled + check_fits(part.form).nbytes > slots.SLOT:
            yield chunk
            chunk, filled = [], 0
        chunk.append((part, filled))
        filled = round_up(filled + part.form.nbytes, CACHE_LINE)
    if chunk:
        yield chunk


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
    """A transfer from GPUs to a file, which is written straight from the slots."""

    def __init__(self, bundles: Iterable[Bundle], threads: int) -> None:
        super().__init__([on_gpu(bundle.source) for bundle in bundles], threads)

    def slabs(self, bundle: Bundle) -> Iterator[Array | Pending]:
        """Yield what `bundle.slabs` does, leaving on the GPU all that can be fetched in ranges."""
        if bundle.has_gaps():  # which only the host zeroes
            yield from bundle.slabs()
            return
        if bundle.is_verbatim():
            source = bundle.source.flat()
            yield Pending(source, source.desc, range(bundle.nbytes))
            return
        if not is_dense(bundle.desc) or not self.has_kernels:
            yield from bundle.slabs()
            return
        yield np.zeros(bundle.lead, np.uint8)
        whole = View(bundle.desc, bundle.source.memory)  # only for its shape
        for (form, _, _), source in pieces(whole, bundle.source, slots.SLOT, in_order=True):
            if form.nbytes <= slots.SLOT:
                yield Pending(source, form, range(form.nbytes))
            else:
                yield from Bundle(source, form, []).slabs()

    @contextmanager
    def fetched(self, placed: Iterable[tuple[int, Sequence[Array | Pending]]]) -> Iterator[Array]:
        """Lend a buffer with each `Pending` in its place, given slabs that follow an offset."""
        with self.slot() as slot:
            for at, slabs in placed:
                for slab in slabs:
                    if isinstance(slab, Pending) and slab.size:
                        out = slot.data[at : at + slab.size]
                        self.receive(slot, out, slab.source, slab.form, slab.span.start, None)
                    at += slab.size
            slot.settle()
            yield slot.data
