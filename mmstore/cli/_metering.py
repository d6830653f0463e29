"""Tensors that have been verified, as a writer is given them: reading them reports progress."""

from collections.abc import Mapping

from mmstore import progress
from mmstore.buffers.base import Buffer, Stored
from mmstore.buffers.lazy import LazyBuffer
from mmstore.buffers.mapped import FileBuffer
from mmstore.contents.table import Item
from mmstore.layout.dtypes import Array


class _MeteredFile(FileBuffer):
    """The bytes of `buffer`, which stay pinned, without their checksums."""

    __slots__ = ("_buffer", "name")

    def __init__(self, buffer: FileBuffer) -> None:
        super().__init__(buffer.local, buffer.start, buffer.nbytes)
        self._buffer, self.name = buffer, buffer.local.name

    def read_into(self, out: Array, offset: int) -> None:
        self.local.read_into(out, offset)
        progress.advance(len(out))

    def stored(self) -> Stored:
        return Stored(self, self.start)


def _metered(buffer: Buffer) -> Buffer:
    if isinstance(buffer, FileBuffer):
        return _MeteredFile(buffer)
    if not isinstance(buffer, LazyBuffer):
        return buffer

    def read(out: Array, offset: int) -> None:
        buffer.read_into(out, offset)
        progress.advance(out.size)

    counted = LazyBuffer(buffer.name, buffer.nbytes, "r", read)
    counted.is_whole = buffer.is_whole
    return counted


def metered(items: Mapping[str, Item]) -> dict[str, Item]:
    """Return `items` with their ties, and with nothing left for `fetch` to check again."""
    buffers = {buffer: _metered(buffer) for buffer in {i.view.buffer for i in items.values()}}
    return {
        name: item._replace(view=item.view._replace(buffer=buffers[item.view.buffer]))
        for name, item in items.items()
    }
