"""Roles and attributes for a checkpoint's tensors, from its object graph or else from their names.

A checkpoint does not say what is trained, so roles follow what optimizers hold, and convention.
"""

import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from mmstore.contents.table import Item
from mmstore.contents.tree import Node
from mmstore.formats.protobuf import Invalid, Message
from mmstore.layout.dtypes import is_float

_STATISTICS = {"moving_mean", "moving_variance", "moving_stddev", "global_step"}
_TRAINED = {"_trainable_variables", "trainable_variables"}
_UNTRAINED = {"_non_trainable_variables", "non_trainable_variables"}
# What the optimizers of each generation of TensorFlow and Keras count their steps in.
_COUNTERS = {"_iterations", "iterations", "iter"}
_SLOT = re.compile(
    r"(Adadelta|Adagrad|AdagradDA|Adam|AdamW|Ftrl|Momentum|ProximalAdagrad|RMSProp)(_\d+)?|adam_[mv]"
)
_POWER = re.compile(r"beta[12]_power(_\d+)?")


class _Object(NamedTuple):
    children: dict[str, int]
    keys: dict[str, str]  # the variable's own name for each checkpoint key
    slots: list[tuple[int, str, int]]  # the variable, the slot's name, the slot


def labelled(items: Mapping[str, Item], graph: bytes | None) -> dict[str, Item]:
    """Return `items` with the roles and attributes that they do not have already."""
    roles, attrs = _by_name(items) if graph is None else _by_graph(items, _objects(graph))
    return {
        key: Item(view, kind, role or roles.get(key), {**attrs.get(key, {}), **own})
        for key, (view, kind, role, own, _) in items.items()
    }


_Labels = tuple[dict[str, str], dict[str, dict[str, Node]]]


def _by_name(items: Mapping[str, Item]) -> _Labels:
    roles: dict[str, str] = {}
    attrs: dict[str, dict[str, Node]] = {}
    for key in items:
        variable, _, last = key.rpartition("/")
        if variable in items and _SLOT.fullmatch(last):
            roles[key], attrs[key] = "optimizer", {"slot": last, "slot_of": variable}
            roles.setdefault(variable, "param")
        elif _POWER.fullmatch(last):
            roles[key] = "optimizer"
        elif last in _STATISTICS:
            roles[key] = "aux"
    return roles, attrs


def _objects(graph: bytes) -> list[_Object]:
    objects = [
        _Object(
            {child.text(2): child.integer(1) for child in node.messages(1)},
            {value.text(3): value.text(2) for value in node.messages(2)},
            [(slot.integer(1), slot.text(2), slot.integer(3)) for slot in node.messages(3)],
        )
        for node in Message(graph).messages(1)
    ]
    for children, _, slots in objects:
        numbers = [*children.values(), *(max(variable, slot) for variable, _, slot in slots)]
        if max(numbers, default=0) >= len(objects):
            raise Invalid(f"its object graph refers to object {max(numbers):,}, which it lacks")
    return objects


def _by_graph(items: Mapping[str, Item], objects: list[_Object]) -> _Labels:
    def called(names: set[str]) -> set[int]:
        return {n for owner in objects for name, n in owner.children.items() if name in names}

    def within(owners: set[int]) -> Iterator[int]:
        return (n for owner in owners for n in objects[owner].children.values())

    slots = {slot: (name, of) for owner in objects for of, name, slot in owner.slots}
    trained = {of for _, of in slots.values()}.union(within(called(_TRAINED)))
    untrained = called(_STATISTICS).union(within(called(_UNTRAINED)))
    # A Keras metric is a running total and a count.
    untrained.update(
        within({n for n, o in enumerate(objects) if {"total", "count"} <= {*o.children}})
    )
    optimizers = called({"optimizer"}).union(n for n, o in enumerate(objects) if _is_optimizer(o))
    held = set(within(optimizers))
    held.update(within(held.copy()), slots)  # Keras keeps moments in lists, and not as slots
    roles: dict[str, str] = {}
    attrs: dict[str, dict[str, Node]] = {}
    for number, owner in enumerate(objects):
        for key, name in owner.keys.items():
            if key not in items:
                continue
            dtype = items[key].view.desc.dtype
            learns = (is_float(dtype) or dtype.kind == "c") and number not in untrained
            learns = learns and name.rpartition("/")[2] not in _STATISTICS
            if number in held and number not in trained:
                roles[key] = "optimizer"
            else:
                roles[key] = "param" if learns or number in trained else "aux"
            attrs[key] = {"name": name} if name else {}
            if number in slots:
                attrs[key]["slot"], of = slots[number]
                if objects[of].keys:
                    attrs[key]["slot_of"] = next(iter(objects[of].keys))
    return roles, attrs


def _is_optimizer(owner: _Object) -> bool:
    has_rate = "learning_rate" in owner.children or "_learning_rate" in owner.children
    # A model may have a counter too, and all its variables would then pass for an optimizer's.
    has_more = has_rate or "_trainable_variables" in owner.children
    return bool(owner.slots) or (has_more and not _COUNTERS.isdisjoint(owner.children))
