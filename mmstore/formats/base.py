"""What a foreign format's module provides."""

from collections.abc import Callable
from typing import Protocol, TypeAlias

from mmstore.layout.desc import Desc
from mmstore.memory.contents import Contents, Item
from mmstore.memory.structure import Ref, label
from mmstore.memory.view import Memory, Readable, View

# Gives the memory for (start, nbytes) of the file, without reading it.
Locate: TypeAlias = Callable[[int, int], Memory]

HEAD = 10  # bytes that tell the formats apart; the shortest valid safetensors file has as many


class Format(Protocol):
    """A format whose header comes first, so that it can also be read from a pipe."""

    def matches(self, head: bytes) -> bool: ...

    def read(self, source: Readable, locate: Locate) -> tuple[Contents, int]: ...


def lone_tensor(name: str, desc: Desc, start: int, locate: Locate) -> tuple[Contents, int]:
    """Return the contents of a file that holds one tensor at `start`, and where it ends."""
    item = Item(View(desc, locate(start, desc.nbytes)))
    return Contents({label(()): item}, Ref(label(())), name=name), start + desc.nbytes
