"""Taking the tensors of one file to another a slab at a time, without mapping or keeping them."""

import itertools
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from mmstore.buffers.base import Buffer, Stored, View, view_of_array
from mmstore.buffers.lazy import LazyBuffer, new_space
from mmstore.buffers.mapped import FileBuffer
from mmstore.buffers.slicing import pieces
from mmstore.contents.table import Item, Table
from mmstore.copy.aliasing import Packing, Storage, arranged
from mmstore.copy.gather import gather, gather_cost
from mmstore.copy.run import converted
from mmstore.copy.write import Run, write_runs
from mmstore.files.local import Writable
from mmstore.layout.desc import Desc
from mmstore.layout.dtypes import Array
from mmstore.layout.geometry import is_dense
from mmstore.system.file import File
from mmstore.system.threads import CHUNK

_SLAB = 16 << 20  # bytes read at a time
# Turning a tall matrix reads all of it for each few columns. Past this, its mapping is far quicker.
_MAX_PASSES = 16
_MAX_PART = 64 << 20  # a larger one, which blocks kept from being cut, would be held twice


class Streamed(Storage):
    """A bundle that reads a source in a file, where a `Storage` would map it or keep it decoded."""

    __slots__ = ()

    def allocates(self) -> bool:
        return isinstance(self.source.buffer, FileBuffer | LazyBuffer) or super().allocates()

    def _source_slabs(self) -> Iterator[Array]:
        old, buffer, offset = self.source
        stored = buffer.stored() if isinstance(buffer, FileBuffer | LazyBuffer) else None
        if stored is None or stored.shadowed or not old.nbytes:
            yield from super()._source_slabs()
        elif self._keeps_order() and not (isinstance(buffer, LazyBuffer) and buffer.is_whole):
            yield from self._read_in_order(stored)
        elif isinstance(buffer, LazyBuffer) or old.nbytes <= 4 * _SLAB:
            data = new_space(stored.source.name, old.nbytes)
            stored.source.read_into(data, stored.start + offset)
            yield from Storage(View(old, Buffer(data)), self.desc, [], self.lead)._source_slabs()
        else:
            yield from self._gathered() or super()._source_slabs()

    def _keeps_order(self) -> bool:
        """Return whether each element stays where it is, whatever happens to its type."""
        old, new = self.source.desc, self.desc
        plain = not (self.lead or old.blocks or new.blocks) and is_dense(old)
        return self.is_verbatim() or (plain and old.strides == new.strides)

    def _gathered(self) -> Iterator[Array] | None:
        """Return slabs that are each read from all over the source, if that is worth it."""
        if not is_dense(self.desc):
            return None
        whole = View(self.desc, self.source.buffer)
        parts = list(pieces(whole, self.source, 2 * _SLAB, in_order=True))
        if max([part.desc.nbytes for part, _ in parts]) > _MAX_PART:
            return None
        cost = sum([gather_cost(source.desc) for _, source in parts])
        if cost > _MAX_PASSES * self.source.desc.nbytes:
            return None

        def slab(part: View, source: View) -> Array:
            values = gather(source, tuple(map(range, source.desc.shape)))
            return converted(view_of_array(values), part.desc).bytes()

        return itertools.chain([np.zeros(self.lead, np.uint8)], itertools.starmap(slab, parts))

    def _read_in_order(self, stored: Stored) -> Iterator[Array]:
        old, new = self.source.desc, self.desc
        for start in range(0, old.nbytes, _SLAB):
            data = np.empty(min(_SLAB, old.nbytes - start), np.uint8)
            stored.source.read_into(data, stored.start + self.source.offset + start)
            if old.dtype == new.dtype:
                yield data
            else:
                count = data.size // old.dtype.itemsize
                source = View(Desc(count, old.dtype), Buffer(data))
                yield from Storage(source, Desc(count, new.dtype), []).slabs()


def file_packing(items: Mapping[str, Item], layouts: Mapping[str, Desc] | None = None) -> Packing:
    """Return where a new file puts `items`, without decoding any to learn its address."""

    def arrange(others: Table) -> list[Storage]:
        rest = dict(others)
        lazy = {name: i for name, i in rest.items() if isinstance(i.view.buffer, LazyBuffer)}
        found = arranged({name: i for name, i in rest.items() if name not in lazy}, layouts)
        return [Streamed(*s) for s in found + arranged(lazy, layouts, from_file=True)]

    table = Table.of(items)
    return Packing(table, arrange, avoid=table.rows if table.buffers.file else layouts or ())


def write_in_order(
    target: Writable, header: bytes, tensors: Sequence[tuple[View, Desc]], *, direct: bool
) -> None:
    """Write `header` and then each view as its `Desc`, with nothing in between."""

    def slabs() -> Iterator[Array]:
        yield np.frombuffer(header, np.uint8)
        for part in parts:
            yield from part.slabs()

    parts = [Streamed(view, desc, []) for view, desc in tensors if desc.nbytes]
    nbytes = len(header) + sum([desc.nbytes for _, desc in tensors])
    if isinstance(target, File):
        target.reserve(0, nbytes)
    # As one run, its chunks start on pages wherever the tensors do, which direct writes need.
    run = Run(0, nbytes, slabs, allocates=any(map(Streamed.allocates, parts)))
    write_runs(target, [run], CHUNK, direct=direct)
