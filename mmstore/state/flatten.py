"""Python objects to `Contents`."""

import argparse
import collections
import functools
import inspect
import itertools
import random
import re
import sys
import types
from collections.abc import Callable, Container, Hashable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import msgspec
import numpy as np

from mmstore.buffers.base import lent_buffer
from mmstore.contents.configs import Config, is_config
from mmstore.contents.encoder import Encoder
from mmstore.contents.partials import is_partial
from mmstore.contents.scalars import Scalar, scalar_node
from mmstore.contents.table import NO_ATTRS, Buffers, Contents, Item, Table
from mmstore.contents.text_arrays import KINDS
from mmstore.contents.tree import (
    BARE,
    CONTAINERS,
    MAX_DEPTH,
    SCALARS,
    MappingNode,
    Node,
    Path,
    SequenceNode,
    TensorRef,
    children,
    is_mapping,
    label,
    named,
    plain_node,
    references,
)
from mmstore.errors import Error, UnsupportedError, an
from mmstore.optional import if_imported
from mmstore.state.adapters.dispatch import state_of
from mmstore.state.adapters.objects import code_node, holds_array, is_handle, opaque_node
from mmstore.state.protocol import Replaceable, State, tensor_key
from mmstore.state.registry import registration
from mmstore.tensor.arrays import is_array, item_of, locate

_RECIPE_DEPTH = 4  # levels between an object's node and a value in its recipe
_IN_RECIPE = State(None, id, "aux", type="object")
# JAX trees are plain containers, so only convention tells what their parts are for.
_JAX_ROLES = {"params": "param", "batch_stats": "aux", "opt_state": "optimizer"}


class _Leaf(msgspec.Struct, gc=False):
    """An array under one name. It has an `item` unless it is an ordinary one."""

    array: Any
    kind: str | None
    role: str | None
    item: Item | None


def flatten(value: Any) -> Contents:
    """Return the contents of `value`, which share its memory. Errors name the place at fault."""
    return Flattened(value).contents


class Flattened(Encoder):
    """The `contents` of a value, with the `arrays` that are its own and the `objects` in it."""

    locates = True  # whether ordinary arrays are described all at once, and not by `item_of`

    def __init__(self, value: Any, taken: Container[str] = (), first_id: int = 0) -> None:
        super().__init__()
        self.arrays: dict[str, Any] = {}
        self.objects: dict[int, tuple[Any, State, Path]] = {}
        self._leaves: dict[str, _Leaf] = {}
        self._taken = taken  # names that are not to be used
        self._seen: dict[int, tuple[Item, Any]] = {}
        self._torch = (*if_imported("torch", "Tensor"), *if_imported("torch.nn", "Parameter"))
        self._strided = getattr(sys.modules.get("torch"), "strided", None)
        self._first_id = first_id
        self._numbers: dict[int, tuple[int, Any]] = {}
        self._path: Path = ()  # of the object whose recipe is being written
        self._owners: list[tuple[State, int]] = []
        self._refuse: Callable[[Any], bool] | None = None
        self._unnamed: list[tuple[Sequence[Any], SequenceNode]] = []
        self._partials: list[tuple[functools.partial[Any], Path]] = []
        structure = _without_plain_names(self.encode(value))
        self.contents = Contents(self.table(), structure)
        self._check_partials()
        self._name_parameters()

    def table(self) -> Table:
        """Return the tensors that have been encoded."""
        names, leaves = list(self._leaves), list(self._leaves.values())
        # One buffer for one array, wherever it occurs.
        ids = list(map(id, [leaf.array for leaf in leaves]))
        distinct = dict(zip(ids, [None if x.item else x.array for x in leaves], strict=True))
        found, addresses, owners = locate(list(distinct.values()))
        sizes = [desc.nbytes if desc else 0 for desc in found]
        buffers = Buffers(
            addresses, sizes, lambda k: lent_buffer(addresses[k], sizes[k], owners[k])
        )
        number_of = dict(zip(distinct, itertools.count()))
        numbers = [number_of[key] for key in ids]
        descs, offsets = [found[number] for number in numbers], [0] * len(names)
        for row in [row for row, number in enumerate(numbers) if not addresses[number]]:
            view = self._item(leaves[row].array, (names[row],)).view
            descs[row], buffer, offsets[row] = view
            numbers[row] = buffers.add(buffer)
        kinds, roles = [leaf.kind for leaf in leaves], [leaf.role for leaf in leaves]
        attrs = [leaf.item.attrs if leaf.item else NO_ATTRS for leaf in leaves]
        return Table(
            buffers, names, descs, numbers, offsets, kinds, roles, attrs, [None] * len(ids)
        )

    def encode(self, value: Any, path: Path = ()) -> Node:
        kind = type(value)
        is_ordinary = (kind is np.ndarray and value.dtype.kind not in KINDS) or (
            kind in self._torch and value.layout is self._strided and not value.is_quantized
        )
        if is_ordinary and not self._refuse and len(self._open) < MAX_DEPTH:
            return self._leaf(value, path, None) if self.locates else self._tensor(value, path)
        return super().encode(value, path)

    def other(self, value: Any, path: Path) -> Node:
        if type(value) in BARE:
            return super().other(value, path)
        if isinstance(value, Scalar):
            return value
        if isinstance(value, Replaceable):
            return self.encode(value.value, path)
        if self._refuse and self._refuse(value):
            raise UnsupportedError(f"{label(path)!r} is saved elsewhere or not at all")
        if is_config(value) or type(value) is Config or self._is_value(value):
            return super().other(value, path)
        if id(value) in self.objects:  # the same copies again, so that they stay tied
            return self._object(*self.objects[id(value)][:2], path)
        try:
            state = state_of(value)
        except Error as error:
            raise named(error, path) from None
        if state:
            if state.type in ("deque", "random.Random") and value is not random:
                _check_no_attributes(value, path)
            self.objects[id(value)] = value, state, path
            return self._object(value, state, path)
        if is_array(value):
            return self._tensor(value, path)
        if isinstance(value, CONTAINERS):
            _check_no_attributes(value, path)
            if type(value).__module__.startswith("optax."):
                return self._owned(State(None, id, "optimizer"), super().other, value, path)
        elif node := code_node(value) or self._handle(value):
            if isinstance(value, functools.partial) and not self._refuse:
                self._partials.append((value, path))
            return node
        return super().other(value, path)

    def _is_value(self, value: Any) -> bool:
        """Return whether `value` is a partial to save. An object's may bind its other parts."""
        if not (isinstance(value, functools.partial) and is_partial(value)):
            return False
        try:
            return not self._owners or bool(Encoder().encode(value))
        except UnsupportedError:
            return False

    def _owned(
        self, state: State, encode: Callable[[Any, Path], Node], value: Any, path: Path
    ) -> Node:
        self._owners.append((state, len(path)))
        try:
            return encode(value, path)
        finally:
            self._owners.pop()

    def _handle(self, value: Any) -> Scalar | None:
        """Leave out what an object holds of the running program. A state dict has only code."""
        is_code = inspect.isroutine(value) or inspect.ismodule(value)
        is_left_out = self._owners and (self._is_in_object() or is_code) and is_handle(value)
        return opaque_node(value) if is_left_out else None

    def _check_partials(self) -> None:
        """A partial is left out as code, so the objects that it binds must be saved elsewhere."""
        saved = set(map(tensor_key, self.arrays.values())) if self._partials else set()
        for partial, path in self._partials:
            bound = [partial.func, *partial.args, *partial.keywords.values()]
            others = [part for part in bound if id(part) not in self.objects]
            with suppress(Error):
                flat = _Bound(types.SimpleNamespace(bound=others))
                if saved >= {tensor_key(flat.arrays.get(name)) for name in flat.contents.items}:
                    continue
            raise UnsupportedError(
                f"{label(path)!r} is a partial that holds data, which would be lost. Keep that in "
                "an attribute too, or if it is not state, use mmstore.register(cls, skip=[...])"
            )

    def _is_in_object(self) -> bool:
        return bool(self._owners) and self._owners[-1][0].type == "object"

    def remedy(self) -> str:
        if not self._is_in_object():
            return super().remedy()
        return (
            "Keep its data in arrays and plain values, or give its owner `state_dict` and "
            "`load_state_dict`. If it is not state, use mmstore.register(cls, skip=[...])"
        )

    def _object(self, value: Any, state: State, path: Path) -> Node:
        node = self._owned(state, self.encode, state.tree, path)
        if not isinstance(node, MappingNode) or not (state.type or state.recipe):
            return node
        outer, self._path = self._path, path
        try:
            recipe = {**(state.recipe(self) if state.recipe else {}), "id": self.identify(value)}
        finally:
            self._path = outer
        return MappingNode(state.type or node.type, node.items, node.metadata, plain_node(recipe))

    def identify(self, value: Any) -> int:
        """Return a number that is the same wherever this object occurs."""
        return self._numbers.setdefault(id(value), (self._first_id + len(self._numbers), value))[0]

    def names_of(self, parameters: Sequence[Any]) -> Node:
        """Return a list that will have the name of each of `parameters` that is saved."""
        self._unnamed.append((parameters, node := SequenceNode("list", [])))
        return node

    def _name_parameters(self) -> None:
        """Fill in those lists, now that a model that comes after its optimizer has been seen."""
        if not self._unnamed:
            return
        listed = references(self.contents.whole_structure(), recipes=False)
        names: dict[Hashable, str] = {
            tensor_key(self.arrays[name]): name
            for name in reversed(listed)
            if name in self.arrays and self._leaves[name].role != "optimizer"
        }
        for parameters, node in self._unnamed:
            node.items.extend([names.get(tensor_key(p)) for p in parameters])

    def attempt(self, value: Any, key: str, refuse: Callable[[Any], bool] | None) -> Node:
        """Encode what belongs under `key`, as an opaque node if it holds anything to `refuse`."""
        if type(value) in SCALARS:
            return self.encode(value)
        is_shallow = len(self._open) + _RECIPE_DEPTH < MAX_DEPTH
        if type(value) is tuple and is_shallow and SCALARS.issuperset(map(type, value)):
            return SequenceNode(
                "tuple", list(map(scalar_node, value))
            )  # as most settings of a layer are
        tables: list[dict[Any, Any]] = [self._leaves, self.arrays, self.objects]
        outer, counts = self._refuse, list(map(len, tables))
        # Numbers that are no object's id, and that no outer call has taken.
        levels = range(-len(self._open) - _RECIPE_DEPTH, -len(self._open))
        self._refuse = refuse
        self._open.update(levels)
        try:
            return self._owned(_IN_RECIPE, self.encode, value, (*self._path, key))
        except Error:
            if refuse is None:
                raise
            for table, count in zip(tables, counts, strict=True):
                while len(table) > count:
                    table.popitem()
            return Scalar("opaque", type(value).__qualname__)
        finally:
            self._refuse = outer
            self._open.difference_update(levels)

    def item_of(self, array: Any) -> Item:
        """Return what stands for an array. A subclass overrides this for distributed ones."""
        return item_of(array)

    def _item(self, array: Any, path: Path) -> Item:
        try:
            if id(array) not in self._seen:  # one view for one array, wherever it occurs
                self._seen[id(array)] = self.item_of(array), array
        except Error as error:
            raise named(error, path) from None
        return self._seen[id(array)][0]

    def _tensor(self, value: Any, path: Path) -> TensorRef:
        return self._leaf(value, path, self._item(value, path))

    def _leaf(self, value: Any, path: Path, item: Item | None) -> TensorRef:
        if item:
            kind, own_role = item.kind, item.role
        elif type(value) is np.ndarray:
            kind, own_role = None, None
        elif type(value) is self._torch[0]:
            kind, own_role = "torch", None
        else:
            kind, own_role = "parameter" if value.requires_grad else "frozen", "param"
        role, is_copy = None, False
        for state, depth in self._owners:
            roles, is_copy = state.roles, is_copy or state.copies
            if isinstance(roles, dict):
                roles = roles.get(path[depth]) if depth < len(path) else None
                kind = "torch" if roles == "aux" and kind in ("parameter", "frozen") else kind
            kind = state.kind or kind
            role = role if role in ("optimizer", "aux") and roles != "optimizer" else roles or role
        if kind == "jax" and role is None:
            role = next((_JAX_ROLES[key] for key in path if key in _JAX_ROLES), None)
        role = "param" if kind in ("parameter", "frozen") and role == "aux" else role
        if (name := label(path)) in self._leaves or name in self._taken:
            names = (f"{name}~{count}" for count in itertools.count(2))
            name = next(
                free for free in names if free not in self._leaves and free not in self._taken
            )
        self._leaves[name] = _Leaf(value, kind, role or own_role, item)
        if not is_copy:
            self.arrays[name] = value
        return TensorRef(name)


class _Bound(Flattened):
    """Finds the data that a partial binds. What cannot be saved and has no state is its code."""

    def encode(self, value: Any, path: Path = ()) -> Node:
        if isinstance(value, re.Pattern | np.dtype | type):
            return None
        return super().encode(list(value) if type(value) in (set, frozenset) else value, path)


def _check_no_attributes(value: Any, path: Path) -> None:
    """Refuse a container or a generator of a class that keeps data beside what is saved."""
    if not (own := getattr(value, "__dict__", None)) or isinstance(value, argparse.Namespace):
        return
    keys = dict(children(value)) if isinstance(value, CONTAINERS) else {}
    listed = set(map(id, keys.values()))
    # A mapping that is no dict has its items in its attributes too.
    is_wrapper = isinstance(value, Mapping) and not isinstance(value, dict)
    tables = [k for k, p in own.items() if is_wrapper and type(p) is dict and p.keys() == set(keys)]
    known = {*tables[:1], *registration(type(value)).skip}
    known |= {"_metadata"} if isinstance(value, collections.OrderedDict) else set()
    known |= {"gauss_next"} if isinstance(value, random.Random) else set()
    for name, part in own.items():
        is_public = not (name.startswith("_") or part is None or is_handle(part))
        if is_wrapper:
            is_data = is_array(part) or (is_public and (tables or type(part) in SCALARS))
        else:
            is_data = is_public or type(part) in (int, float)
            is_data = is_data or holds_array(part) or hasattr(part, "state_dict")
        # Small numbers are one object wherever they occur, so only their name can tell.
        is_item = name in keys if type(part) in SCALARS else id(part) in listed
        if is_data and not is_item and name not in known:
            raise UnsupportedError(
                f"{label(path)!r} is {an(type(value).__name__)} that would lose its attribute "
                f"{name!r}. Give the class `state_dict` and `load_state_dict`, or if that is not "
                "state, use mmstore.register(cls, skip=[...])"
            )


def _without_plain_names(node: Node) -> Node:
    """Drop the last keys that only repeat their tensor's name, which is where such names load."""
    if is_mapping(node):
        while node.items and isinstance(key := node.items[-1][0], str):
            if node.items[-1][1] != TensorRef(key):
                break
            node.items.pop()
    return node
