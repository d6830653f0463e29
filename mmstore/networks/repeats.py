"""Containers and objects that a target holds in several places, where the source may not."""

import collections
from collections.abc import Hashable, Iterable, Mapping, Set
from dataclasses import dataclass
from typing import Any

from mmstore.memory.contents import Item
from mmstore.memory.structure import Items, Node, Pairs, Path, Ref, label, parts
from mmstore.networks.places import Place
from mmstore.networks.states import ABSENT, recipe_of


@dataclass(slots=True)
class Occurrence:
    """One place of `value`. It `needs_copy` if another place keeps `value`, with other values."""

    value: Any
    saved: Node
    path: Path
    can_copy: bool
    needs_copy: bool = False


class Repeats:
    """The occurrences of each mutable value in a target."""

    def __init__(self, items: Mapping[str, Item]) -> None:
        self._items = items
        self._found: dict[int, list[Occurrence]] = collections.defaultdict(list)

    def add(self, value: Any, saved: Node, place: Place, *, can_copy: bool = True) -> Occurrence:
        """Record that `value` is to be changed in place, to take `saved`."""
        occurrence = Occurrence(value, saved, place.path, can_copy, place.in_optax and can_copy)
        if not occurrence.needs_copy:
            self._found[id(value)].append(occurrence)
        return occurrence

    def exist(self) -> bool:
        """Return whether any value occurs twice."""
        return any(len(places) > 1 for places in self._found.values())

    def settle(self, tied: Set[str], immutable: Iterable[Path]) -> list[str]:
        """Decide which places need a copy, and return a line for each that cannot have one.

        `tied` names the tensors that fill one array, and so are compared by value later.
        `immutable` has the paths of the arrays that are replaced and not filled.
        """
        problems = []
        above = {path[:depth] for path in immutable for depth in range(len(path))}
        for places in self._found.values():
            if len(places) == 1:
                continue
            # A place with no source shares what is filled, and keeps what would be replaced.
            places = [p for p in places if self._has_source(p) or (p.can_copy and p.path in above)]
            # The program's own variable is likeliest to be the one nearest the top.
            places.sort(key=lambda place: len(place.path))
            for other in places[1:]:
                if self._differ(places[0], other, tied):
                    other.needs_copy = other.can_copy
                    if not other.can_copy:
                        problems.append(
                            f"{label(places[0].path)!r} and {label(other.path)!r} are one object "
                            "in the target, and have different values in the source"
                        )
        return problems

    def _has_source(self, place: Occurrence) -> bool:
        if place.saved is not ABSENT:
            return True
        prefix = label(place.path) + "/"  # a flat file has its tensors under their whole names
        return any(name.startswith(prefix) for name in self._items)

    def _differ(self, one: Occurrence, other: Occurrence, tied: Set[str]) -> bool:
        if self._has_source(one) != self._has_source(other):
            return True
        if one.saved is ABSENT or other.saved is ABSENT:
            prefixes = (label(one.path) + "/", label(other.path) + "/")
            return any(name.startswith(prefixes) and name not in tied for name in self._items)
        first, second = (recipe_of(place.saved).get("id") for place in (one, other))
        if first is not None and first == second:
            return False
        return self._digest(one.saved, tied) != self._digest(other.saved, tied)

    def _digest(self, node: Node, tied: Set[str]) -> Hashable:
        if isinstance(node, Ref):
            return None if node.name in tied else self._items[node.name].view
        if isinstance(node, Items | Pairs):
            return node.type, *[(key, self._digest(n, tied)) for key, n in parts(node).items()]
        return repr(node)  # since 1, 1.0 and True are equal
