"""Python objects to `Contents`."""

import itertools
import types
from collections.abc import Callable, Mapping
from typing import Any

import msgspec

from mmstore.errors import Error, UnsupportedError
from mmstore.memory.atoms import Atom
from mmstore.memory.contents import Contents, Item
from mmstore.memory.exchange import is_array, item_of
from mmstore.memory.structure import Encoder, Node, Pairs, Path, Ref, is_mapping, label
from mmstore.networks.adapters import CONTAINERS, state_of
from mmstore.networks.objects import code_node, opaque_node
from mmstore.networks.states import Open, State, plain_node

_RECIPE_DEPTH = 4  # levels between an object's node and a value in its recipe
# JAX trees are plain containers, so only convention tells what their parts are for.
_JAX_ROLES = {"params": "param", "batch_stats": "aux", "opt_state": "optimizer"}


def flatten(value: Any) -> Contents:
    """Return the contents of `value`, which share its memory. Errors name the place at fault."""
    return Flattened(value).contents


def named(error: Error, path: Path) -> Error:
    """Return `error` with the name of the value that caused it."""
    return type(error)(f"{label(path)!r}: {error}")


class Flattened(Encoder):
    """The `contents` of a value, with the `arrays` that are its own and the `objects` in it."""

    def __init__(self, value: Any) -> None:
        super().__init__()
        self.arrays: dict[str, Any] = {}
        self.objects: dict[int, tuple[Any, State, Path]] = {}
        self._items: dict[str, Item] = {}
        self._owners: list[tuple[State, int]] = []
        self._refuse: Callable[[Any], bool] | None = None
        self.contents = Contents(self._items, _without_plain_names(self.encode(value)))

    def other(self, value: Any, path: Path) -> Node:
        if isinstance(value, Atom):
            return value
        if isinstance(value, Open):
            return self.encode(value.value, path)
        if self._refuse and self._refuse(value):
            raise UnsupportedError(f"{label(path)!r} is saved elsewhere or not at all")
        if self._owners and isinstance(value, types.ModuleType):  # as in `self.xp = numpy`
            return Atom("opaque", value.__name__)
        if id(value) in self.objects:  # the same copies again, so that they stay tied
            return self._object(self.objects[id(value)][1], path)
        try:
            state = state_of(value)
        except Error as error:
            raise named(error, path) from None
        if state:
            self.objects[id(value)] = value, state, path
            return self._object(state, path)
        if is_array(value):
            return self._tensor(value, path)
        if isinstance(value, CONTAINERS):
            if type(value).__module__.startswith("optax."):
                return self._owned(State(value, id, "optimizer"), super().other, path)
        elif node := code_node(value) or (opaque_node(value) if self._owners else None):
            return node
        return super().other(value, path)

    def _owned(self, state: State, encode: Callable[[Any, Path], Node], path: Path) -> Node:
        self._owners.append((state, len(path)))
        try:
            return encode(state.tree, path)
        finally:
            self._owners.pop()

    def _object(self, state: State, path: Path) -> Node:
        node = self._owned(state, self.encode, path)
        if not isinstance(node, Pairs) or not (state.type or state.recipe):
            return node

        def attempt(value: Any, key: str, refuse: Callable[[Any], bool]) -> Node:
            return self._attempt(State(value, id, "aux"), (*path, key), refuse)

        recipe = plain_node(state.recipe(attempt)) if state.recipe else None
        return msgspec.structs.replace(node, type=state.type or node.type, recipe=recipe)

    def _attempt(self, state: State, path: Path, refuse: Callable[[Any], bool]) -> Node:
        outer, counts = self._refuse, [len(table) for table in self._tables()]
        levels = {id(level): level for level in (object() for _ in range(_RECIPE_DEPTH))}
        self._refuse = refuse
        self._open.update(levels)
        try:
            return self._owned(state, self.encode, path)
        except Error:
            for table, count in zip(self._tables(), counts, strict=True):
                while len(table) > count:
                    table.popitem()
            return Atom("opaque", type(state.tree).__qualname__)
        finally:
            self._refuse = outer
            self._open.difference_update(levels)

    def _tables(self) -> tuple[dict[Any, Any], ...]:
        return self._items, self.arrays, self.objects

    def _tensor(self, value: Any, path: Path) -> Ref:
        try:
            item = item_of(value)
        except Error as error:
            raise named(error, path) from None
        kind, role = item.kind, None
        for state, depth in self._owners:
            roles = state.roles
            if isinstance(roles, Mapping):
                roles = roles.get(path[depth]) if depth < len(path) else None
            kind = state.kind or kind
            role = role if role in ("optimizer", "aux") and roles != "optimizer" else roles or role
        if kind == "jax" and role is None:
            role = next((_JAX_ROLES[key] for key in path if key in _JAX_ROLES), None)
        if role == "aux" and kind in ("parameter", "frozen"):
            kind = "torch"
        name = stem = label(path)
        for count in itertools.count(2):
            if name not in self._items:
                break
            name = f"{stem}~{count}"
        self._items[name] = Item(item.view, kind, role or item.role, item.attrs)
        if not any(state.copies for state, _ in self._owners):
            self.arrays[name] = value
        return Ref(name)


def _without_plain_names(node: Node) -> Node:
    """Drop the last keys that only repeat their tensor's name, which is where such names load."""
    if is_mapping(node):
        while node.items and isinstance(key := node.items[-1][0], str):
            if node.items[-1][1] != Ref(key):
                break
            node.items.pop()
    return node
