"""A manifest's structure: parsed only on demand, and pruned at a cost of only what is removed."""

import functools
import itertools
import re
from collections.abc import Container, Iterable, Iterator

import msgspec

from mmstore.contents.table import FLAT
from mmstore.contents.tree import (
    MappingNode,
    Node,
    Path,
    SequenceNode,
    TensorRef,
    is_mapping,
    label,
    parts,
    recipe_of,
    references,
)
from mmstore.errors import FormatError, UnsupportedError
from mmstore.layout.ranges import PAGE
from mmstore.native.records import invalid

_NODE = msgspec.json.Decoder(Node)


class Structure:
    """A stored structure. It never changes."""

    def __init__(self, text: msgspec.Raw, name: str = "the structure") -> None:
        self._text, self._name = text, name

    @staticmethod
    def of(node: Node) -> "Structure":
        """Return the stored form of `node`."""
        return Structure(msgspec.Raw(msgspec.json.encode(node)))

    @property
    def text(self) -> msgspec.Raw:
        """The tree as a record holds it."""
        return self._text

    @functools.cached_property
    def node(self) -> Node:
        """The tree."""
        try:
            node: Node = _NODE.decode(self._text)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise invalid(self._name, f"its structure: {error}") from None
        return node

    def has(self, name: str) -> bool:
        """Return whether a tensor is in the tree."""
        return name in self._placed

    def needs(self, name: str) -> bool:
        """Return whether a tensor is part of a sequence or an object, and so cannot be pruned."""
        return name in self._needed

    def has_room_for(self, key: str) -> bool | None:
        """Return whether the top mapping lacks `key`, or `None` if the top is no mapping."""
        return None if self._top is None else key not in self._top

    def without(self, names: Iterable[str]) -> "Structure":
        """Return the structure without the keys of its mappings that hold these tensors."""
        return _Pruned(self, {}, names)

    def renamed(self, old: str, new: str) -> "Structure":
        """Return the structure with a tensor moved to the deepest mapping that `new` spells.

        Raises `UnsupportedError`, with only the cause, if it cannot leave or cannot go there.
        """
        if self.node == TensorRef(old):
            return NO_STRUCTURE
        if self.has(old) and (self.needs(old) or references(self.node).count(old) > 1):
            raise UnsupportedError("it is part of a sequence or an object, where it must stay")
        node = _NODE.decode(self.text)  # a copy, whose lists can be changed
        homes = [home for home in _mappings(node, ()) if new.startswith(home[0])]
        if not homes:
            raise UnsupportedError("the file does not hold a mapping")
        prefix, home = max(homes, key=lambda home: len(home[0]))
        _move(node, home, new.removeprefix(prefix), TensorRef(old), TensorRef(new), not prefix)
        _rename_parameter(node, old, new)
        changed = Structure.of(node)
        return self if bytes(changed.text) == bytes(self.text) else changed

    def pruned_since(self, old: "Structure") -> list[str] | None:
        """Return the tensors whose pruning makes `old` this, unless `text` is the better record."""
        return None

    @functools.cached_property
    def _placed(self) -> frozenset[str]:
        node = self.node
        try:
            return frozenset(references(node))
        except FormatError as error:
            raise invalid(self._name, str(error)) from None

    @functools.cached_property
    def _needed(self) -> frozenset[str]:
        return frozenset(references(_without(self.node, self._placed)))

    @functools.cached_property
    def _top(self) -> dict[str, Node] | None:
        if not is_mapping(self.node):
            return None
        return {key: item for key, item in self.node.items if isinstance(key, str)}


class _Pruned(Structure):
    """`origin` without the first `_count` tensors of `order`, which numbers them.

    One that is pruned further shares `order` and adds to it, so that nothing is copied.
    """

    def __init__(self, origin: Structure, order: dict[str, int], names: Iterable[str]) -> None:
        for name in names:
            order.setdefault(name, len(order))
        self._origin, self._order, self._count = origin, order, len(order)

    @functools.cached_property
    def text(self) -> msgspec.Raw:
        return Structure.of(self.node).text

    @functools.cached_property
    def node(self) -> Node:
        gone = set(filter(self._is_gone, self._origin._placed))  # which has checked the depth
        return _without(self._origin.node, gone)

    def has(self, name: str) -> bool:
        return self._origin.has(name) and not self._is_gone(name)

    def needs(self, name: str) -> bool:
        return self._origin.needs(name)

    def has_room_for(self, key: str) -> bool | None:
        item = (self._origin._top or {}).get(key)
        is_freed = isinstance(item, TensorRef) and self._is_gone(item.name)
        return is_freed or self._origin.has_room_for(key)

    def without(self, names: Iterable[str]) -> Structure:
        order = self._order
        if len(order) > self._count:  # an abandoned transaction has added to it
            order = dict(itertools.islice(order.items(), self._count))
        return _Pruned(self._origin, order, names)

    def pruned_since(self, old: Structure) -> list[str] | None:
        before, count = (old._origin, old._count) if isinstance(old, _Pruned) else (old, 0)
        # A record takes a page anyway, and every release can read one that has the text.
        if before is not self._origin or len(before.text) <= PAGE:
            return None
        skipped = len(self._order) - self._count
        return list(itertools.islice(reversed(self._order), skipped, len(self._order) - count))

    def _is_gone(self, name: str) -> bool:
        return self._order.get(name, self._count) < self._count


NO_STRUCTURE = Structure.of(FLAT)


def _without(node: Node, names: Container[str]) -> Node:
    if is_mapping(node):
        items = [
            (key, _without(item, names))
            for key, item in node.items
            if not (isinstance(item, TensorRef) and item.name in names)
        ]
        return msgspec.structs.replace(node, items=items)
    if isinstance(node, SequenceNode):
        return SequenceNode(node.type, [_without(item, names) for item in node.items], node.fields)
    return node


def _mappings(node: Node, path: Path) -> Iterator[tuple[str, MappingNode]]:
    """Yield each mapping that `_without` can prune, after how the names in it start."""
    if is_mapping(node):
        yield f"{label(path)}/" if path else "", node
    elif not isinstance(node, SequenceNode):
        return
    for key, part in parts(node, path).items():
        if isinstance(part, MappingNode | SequenceNode):
            yield from _mappings(part, (*path, key))


def _move(
    top: Node, home: MappingNode, key: str, old: TensorRef, new: TensorRef, is_top: bool
) -> None:
    """Take `old` out of its mapping, if it has one, and put `new` under `key` in `home`."""
    if any(str(other) == key and part != old for other, part in parts(home).items()):
        raise UnsupportedError("the file has another value under that key")
    for _, mapping in _mappings(top, ()):
        for index, (stored, part) in enumerate(mapping.items):
            if part == old and mapping is home:
                is_number = type(stored) is int and re.fullmatch("0|-?[1-9][0-9]{0,14}", key)
                home.items[index] = (int(key) if is_number else key, new)
                return
    for _, mapping in _mappings(top, ()):
        mapping.items[:] = [pair for pair in mapping.items if pair[1] != old]
    if not is_top:  # where a tensor that no node mentions sits anyway
        home.items.append((key, new))


def _rename_parameter(node: Node, old: str, new: str) -> None:
    """Keep optimizers' lists of their parameters' names true, since their state follows those."""
    if isinstance(names := recipe_of(node).get("names"), SequenceNode):
        names.items[:] = [new if name == old else name for name in names.items]
    for part in parts(node).values():
        if isinstance(part, MappingNode | SequenceNode):
            _rename_parameter(part, old, new)
