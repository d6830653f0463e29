"""Questions about the form of a value and of its saved node, which decide how they match."""

import argparse
import collections
import enum
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import numpy as np

from mmstore.buffers.base import CPU
from mmstore.contents.configs import is_config
from mmstore.contents.scalars import scalar_node
from mmstore.contents.table import Table
from mmstore.contents.text_arrays import is_text_array
from mmstore.contents.tree import (
    ABSENT,
    CONTAINERS,
    MappingNode,
    Node,
    SequenceNode,
    TensorRef,
    children,
    contains,
    is_data,
    is_mapping,
    is_object,
    is_tensor,
    parts,
    recipe_of,
    unknown_parts,
)
from mmstore.contents.unknown import unknowns
from mmstore.errors import Error, an
from mmstore.interop.detect import device_of
from mmstore.state.adapters.dispatch import state_of
from mmstore.state.adapters.objects import is_handle
from mmstore.state.protocol import Descs
from mmstore.state.targets import (
    Cursor,
    MatchMode,
)
from mmstore.state.unflatten import can_make
from mmstore.tensor.arrays import Target, is_array

MAPPINGS = (Mapping, argparse.Namespace)


class Forms:
    """The questions that take the source's `items`. `targets` gives the way to fill an array."""

    def __init__(self, items: Table, targets: Callable[[Any], Target]) -> None:
        self._items, self._targets = items, targets
        self._users = collections.Counter(items.numbers)

    def has_changed_form(self, value: Any, saved: Node) -> bool:
        """Return whether an array has another shape than was saved, or a container other keys."""
        if saved is ABSENT:
            return False
        if is_array(value):
            desc = self._items.desc(saved.name) if isinstance(saved, TensorRef) else None
            return desc is None or desc.shape != tuple(value.shape)
        return isinstance(value, CONTAINERS) and dict(children(value)).keys() != parts(saved).keys()

    def must_stay(self, array: Any, saved: Node) -> bool:
        """Return whether others rely on this very array: it is learned, or tied to another.

        An optimizer's state on a GPU stays too, since there may be no room for a second.
        """
        if not isinstance(saved, TensorRef) or getattr(array, "grad_fn", None) is not None:
            return False
        table, row = self._items, self._items.rows[saved.name]
        shared = getattr(array, "requires_grad", False) or self._users[table.numbers[row]] > 1
        if not (shared or (table.roles[row] == "optimizer" and device_of(array) != CPU)):
            return False
        try:
            desc = self._targets(array).desc
        except Error:
            return False
        return (desc.shape, desc.dtype) == (table.descs[row].shape, table.descs[row].dtype)

    def is_placeholder(self, value: Any, saved: Node, place: Cursor) -> bool:
        """Return whether `value` only stands for tensors or objects that a step will make."""
        is_number = isinstance(value, int | float | np.generic)
        if is_number and isinstance(saved, TensorRef):
            return place.rule is MatchMode.OBJECT or not self._items.desc(saved.name).shape
        is_unset = is_scalar(value) if is_enum(saved) else value is None or is_empty(value)
        if not is_unset or not place.path or not can_make(saved):
            return False
        return (
            place.rule is not MatchMode.FIXED if contains(saved, is_tensor) else not is_data(saved)
        )

    def has_parts(self, container: Any, place: Cursor) -> bool:
        """Return whether a container holds anything but plain values."""
        return any(
            self.has_parts(part, place.inside(key))
            if isinstance(part, CONTAINERS) and not state_of(part, ABSENT, Descs(self._items))
            else not is_scalar(part)
            for key, part in children(container)
        )


def is_scalar(value: Any) -> bool:
    """Return whether `value` is a plain value that has no parts with names."""
    if is_text_array(value):
        return True
    return isinstance(value, set | frozenset) or scalar_node(value) is not NotImplemented


def is_empty(value: Any) -> bool:
    """Return whether `value` is a container with nothing in it."""
    return isinstance(value, CONTAINERS) and next(children(value), None) is None


def is_enum(saved: Node) -> bool:
    """Return whether `saved` was a member of an enum."""
    return isinstance(saved, MappingNode) and saved.type == "enum"


def lists_enums(value: Any, saved: Node) -> bool:
    """Return whether both sides are sequences of enums and plain values, of any length."""
    if type(value) not in (list, tuple) or not isinstance(saved, SequenceNode):
        return False
    is_plain = all(isinstance(part, enum.Enum) or is_scalar(part) for part in value)
    return is_plain and can_make(saved) and not contains(saved, is_tensor)


def is_table(value: Any, saved: Node) -> bool:
    """Return whether `value` is a `defaultdict` of data, whose keys are whichever were used."""
    is_one = type(value) is collections.defaultdict and is_mapping(saved)
    return is_one and not any(hasattr(part, "state_dict") for part in value.values())


def can_be_none(value: Any, place: Cursor) -> bool:
    """Return whether a saved `None` replaces `value`. A model would go on with its parameter."""
    if not place.path or place.rule is MatchMode.FIXED or is_handle(value):
        return False
    return place.rule is MatchMode.OBJECT or not getattr(value, "requires_grad", False)


def can_gain(value: Any, place: Cursor) -> bool:
    """Return whether a container of the target may take keys that only the source has."""
    is_mapping = isinstance(value, MutableMapping | argparse.Namespace)
    return is_mapping and place.rule is not MatchMode.FIXED and not is_config(value, "struct")


def is_settings(value: Any, saved: Node, place: Cursor) -> bool:
    """Return whether a mapping of plain values is to be matched by name, and not taken whole.

    Counts, and the entries of a dict in an attribute, come and go.
    """
    is_table = isinstance(value, collections.Counter | collections.defaultdict) or (
        place.rule is MatchMode.OBJECT and type(value) in (dict, collections.OrderedDict)
    )
    if is_table or not isinstance(value, MAPPINGS):
        return False
    theirs = parts(saved, place.path)
    return is_config(value) or any(type(k) is str and k not in theirs for k, _ in children(value))


def note_on(saved: Node) -> str | None:
    """Return why a saved value that the target has no place for cannot be added to it."""
    if found := next(unknowns(saved), None):
        return f"which needs {unknown_parts(found[1])[0]}"
    if is_object(saved) and getattr(saved, "type", None) in ("object", "enum"):
        kind = recipe_of(saved).get("class")
        return f"{an(kind)}, which can be made once it is given to mmstore.register"
    return "which holds an object" if contains(saved, is_object) else None
