"""What a foreign format's module provides.

`detect` imports a module only when it is needed, and uses whichever of these it defines:

- `matches(head) -> bool` tells the format by the start of a file.
- `read(source, locate) -> (contents, end)` reads one file. `source` is an `Image`, unless the
  module sets `STREAMS`, which says that the header comes first and a pipe can be read as it is.
- `matches_path(path) -> bool` and `read_path(path, mode) -> contents` do the same for a directory,
  a prefix or an index of several files.
- `write(contents, target, floats)` writes one stream, at offsets that only go forward.
- `write_path(contents, path, floats, *, sync, **options)` writes several files, and replaces what
  is there only once they are complete.
"""

from collections.abc import Callable
from typing import TypeAlias

from mmstore.layout.desc import Desc
from mmstore.memory.contents import Contents, Item
from mmstore.memory.structure import Ref, label
from mmstore.memory.view import Memory, View

# Gives the memory for (start, nbytes) of the file, without reading it.
Locate: TypeAlias = Callable[[int, int], Memory]

HEAD = 10  # bytes that tell the formats apart; the shortest valid safetensors file has as many


def lone_tensor(name: str, desc: Desc, start: int, locate: Locate) -> tuple[Contents, int]:
    """Return the contents of a file that holds one tensor at `start`, and where it ends."""
    item = Item(View(desc, locate(start, desc.nbytes)))
    return Contents({label(()): item}, Ref(label(())), name=name), start + desc.nbytes
