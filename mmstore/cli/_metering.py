"""Tensors that have been verified, as a writer is given them: reading them reports progress."""

from collections.abc import Mapping

from mmstore import progress
from mmstore.buffers.base import Memory, Stored
from mmstore.buffers.lazy import Decoded
from mmstore.buffers.mapped import ImageMemory
from mmstore.contents.table import Item
from mmstore.layout.dtypes import Array


class _MeteredFile(ImageMemory):
    """The bytes of `memory`, which stay pinned, without their checksums."""

    __slots__ = ("_memory", "name")

    def __init__(self, memory: ImageMemory) -> None:
        super().__init__(memory.image, memory.start, memory.nbytes)
        self._memory, self.name = memory, memory.image.name

    def read_into(self, out: Array, offset: int) -> None:
        self.image.read_into(out, offset)
        progress.advance(len(out))

    def stored(self) -> Stored:
        return Stored(self, self.start)


def _metered(memory: Memory) -> Memory:
    if isinstance(memory, ImageMemory):
        return _MeteredFile(memory)
    if not isinstance(memory, Decoded):
        return memory

    def read(out: Array, offset: int) -> None:
        memory.read_into(out, offset)
        progress.advance(out.size)

    counted = Decoded(memory.name, memory.nbytes, "r", read)
    counted.is_whole = memory.is_whole
    return counted


def metered(items: Mapping[str, Item]) -> dict[str, Item]:
    """Return `items` with their ties, and with nothing left for `fetch` to check again."""
    memories = {memory: _metered(memory) for memory in {i.view.memory for i in items.values()}}
    return {
        name: item._replace(view=item.view._replace(memory=memories[item.view.memory]))
        for name, item in items.items()
    }
