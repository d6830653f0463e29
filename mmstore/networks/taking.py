"""The account of the saved values that a target takes as new objects."""

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

from mmstore.memory.contents import Item
from mmstore.memory.frameworks import device_of
from mmstore.memory.structure import Node, Path, label, references
from mmstore.memory.view import CPU
from mmstore.networks.building import TORCH_KINDS
from mmstore.networks.places import Place
from mmstore.networks.rebuilding import Rebuilder
from mmstore.networks.slots import Slots
from mmstore.networks.states import contains, is_per_rank

# Puts values in place, and returns what the part has become.
Finish: TypeAlias = Callable[[], Any]


class Taken:
    """Nodes to be made anew. Their tensors are `fresh` in `slots`, and some go to `devices`."""

    def __init__(self, items: Mapping[str, Item], slots: Slots) -> None:
        self._items, self._slots = items, slots
        self.devices: dict[str, str] = {}
        self.arrays: dict[str, Any] = {}
        self._nodes: list[tuple[Node, Path]] = []
        self._values: list[Any] = []

    def add(self, saved: Node, place: Place) -> Finish:
        """Return a call that gives the value of `saved`, once `make` has made it."""
        if contains(saved, is_per_rank):
            self._slots.problems.append(
                f"{label(place.path)!r} had its own value on each rank, so it takes as many ranks "
                "as saved it. Leave it out of the target, and set it anew"
            )
        self._slots.fresh.update(names := references(saved))
        for name in names if place.device != CPU else ():
            item = self._items[name]
            # torch keeps an optimizer's step count on the CPU unless it is told otherwise.
            if item.kind in TORCH_KINDS and (item.view.desc.shape or item.role != "optimizer"):
                self.devices[name] = place.device
        self._nodes.append((saved, place.path))
        index = len(self._nodes) - 1
        return lambda: self._values[index]

    def follow_device(self, old: Any, saved: Node) -> None:
        """Put what replaces the array `old` where that is."""
        for name in references(saved):
            self.devices.pop(name, None)
            if (device := device_of(old)) != CPU:
                self.devices[name] = device

    def make(self, arrays: Mapping[str, Any]) -> None:
        """Make every value, around the new `arrays`."""
        self.arrays = {**arrays, **self._slots.aliases}
        decoder = Rebuilder(self.arrays.__getitem__)
        self._values = [decoder.decode(node, path) for node, path in self._nodes]
