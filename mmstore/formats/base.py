"""What the readers and writers of foreign formats share."""

from collections.abc import Callable, Collection, Iterator, Mapping
from typing import TypeAlias, cast

from mmstore.buffers.base import Buffer, View
from mmstore.contents.table import Contents, Item
from mmstore.contents.tree import TensorRef, label
from mmstore.copy.aliasing import stored_dtype
from mmstore.layout.desc import Desc

# Gives the memory for (start, nbytes) of the file, without reading it.
Locate: TypeAlias = Callable[[int, int], Buffer]


def lone_tensor(name: str, desc: Desc, start: int, locate: Locate) -> tuple[Contents, int]:
    """Return the contents of a file that holds one tensor at `start`, and where it ends."""
    item = Item(View(desc, locate(start, desc.nbytes)))
    return Contents({label(()): item}, TensorRef(label(())), name=name), start + desc.nbytes


def row_major(item: Item) -> Desc:
    """Return how a format with no layouts holds `item`."""
    desc, dtype = item.view.desc, stored_dtype(item)
    return desc if desc.layout is None and desc.dtype == dtype else Desc(desc.shape, dtype)


class LazyItems(Mapping[str, Item]):
    """Tensors that are each made when first asked for, so that opening a file of many is quick."""

    def __init__(self, names: Collection[str], make: Callable[[str], Item]) -> None:
        self._names, self._make = names, make
        self._made: dict[str, Item] = {}

    def __getitem__(self, name: str) -> Item:
        if name not in self._names:
            raise KeyError(name)
        # If two threads make one, both must get the same, or a tie would come apart.
        return self._made.get(name) or self._made.setdefault(name, self._make(name))

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


def lazy_items(names: Collection[str], make: Callable[[str], Item]) -> dict[str, Item]:
    """Return `LazyItems` for a `Contents`, which become a dict before anyone else is given it."""
    return cast("dict[str, Item]", LazyItems(names, make))
