"""Pairing the parts of existing objects with saved ones, before anything is changed."""

import argparse
import collections
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import numpy as np

from mmstore.errors import Error, UnsupportedError, an
from mmstore.memory.atoms import scalar_node
from mmstore.memory.collecting import uncollected
from mmstore.memory.contents import Contents, Item
from mmstore.memory.exchange import Target, as_target, is_array, source_view, widened
from mmstore.memory.frameworks import device_of
from mmstore.memory.structure import (
    CONTAINERS,
    Items,
    Node,
    Pairs,
    Path,
    Ref,
    children,
    is_mapping,
    label,
    parts,
    references,
)
from mmstore.memory.torch_exchange import is_ordinary_torch
from mmstore.memory.view import CPU
from mmstore.networks.adapters import state_of
from mmstore.networks.builtin import is_generator
from mmstore.networks.containers import hollow, put_parts, refill
from mmstore.networks.flatten import named
from mmstore.networks.objects import is_same_class
from mmstore.networks.places import Place, Rule
from mmstore.networks.rebuilding import can_make
from mmstore.networks.slots import Slot, Slots
from mmstore.networks.states import (
    ABSENT,
    Known,
    Open,
    State,
    contains,
    is_data,
    is_object,
    is_per_rank,
    is_tensor,
)
from mmstore.networks.taking import Finish, Taken


class Match:
    """What loading `contents` into `target` will do, or a `MismatchError` with every difference.

    `slots` are the arrays to fill in place, each with the name of its source in `items`. `fresh`
    names the tensors that need new arrays, and `devices` says which of those belong on a GPU. Give
    the arrays to `prepare`, fill the slots, and `finish`.

    With `spare` the source may have more. `exact` also restores what a constructor is otherwise
    trusted to have made. To `rewind` is to undo what has grown in the target since it was saved.
    """

    @uncollected
    def __init__(
        self,
        contents: Contents,
        target: Any,
        *,
        strict: bool = True,
        spare: bool = False,
        exact: bool = False,
        rewind: bool = False,
        targets: Callable[[Any], Target] = as_target,
        known: Known | None = None,
    ) -> None:
        self.items = dict(contents.items)
        self.states: list[tuple[Any, State, Path]] = []
        self._rewind, self._exact, self._targets = rewind, exact, targets
        self._users = collections.Counter([item.view.memory for item in self.items.values()])
        self._slots = Slots(self.items)
        self._taken = Taken(self.items, self._slots)
        self._spared: set[str] = set()
        self._known = known or {}
        saved = contents.whole_structure()
        if len(self.items) == 1:
            state = self._state_of(target, ABSENT)
            saved = Ref(*self.items) if is_array(state.tree if state else target) else saved
        finish = self._match(target, saved, Place())
        is_known = self.states or is_array(target) or isinstance(target, CONTAINERS)
        if not (is_known or self._state_of(target, ABSENT)):
            raise UnsupportedError(
                f"cannot load into {an(type(target).__name__)}; pass an array or a network"
            )
        self._slots.conclude(set(references(saved, recipes=False)) - self._spared)
        self._slots.check(contents.name, strict=strict, spare=spare)
        self.slots, self.fresh = self._slots.pairs, self._slots.fresh
        self.devices = self._taken.devices
        self._finish = [finish]

    def prepare(self, arrays: Mapping[str, Any]) -> None:
        """Make the new values, so that a fault in one shows before the target changes."""
        self._taken.make(arrays)

    def finish(self) -> Any:
        """Put the new values in place, and return the target or what replaces it."""
        # The calls refer back to this. Kept, they would hold the tensors until a collection.
        return self._finish.pop()()

    def _state_of(self, value: Any, saved: Node) -> State | None:
        known = self._known.pop(id(value), None)
        return known or state_of(value, saved, lambda name: self.items[name].view.desc)

    def _match(self, value: Any, saved: Node, place: Place) -> Finish:
        is_usual = place.rule is Rule.TARGET and isinstance(saved, Ref) and not self._rewind
        if is_usual and is_ordinary_torch(value):  # where the questions below would lead
            return self._match_array(value, saved, place)
        if isinstance(value, Open):
            if value.derived and not self._exact:
                if saved is None:  # then the source lacks it
                    return self._match(value.value, ABSENT, place)
                saved = ABSENT
            place = place._replace(rule=Rule.SOURCE, optional=value.optional)
            return self._match(value.value, saved, place)
        if is_per_rank(saved):
            return self._taken.add(saved, place)
        if place.rule is Rule.SOURCE:
            return self._follow_source(value, saved, place)
        if state := self._state_of(value, saved):
            return self._match_state(value, state, saved, place)
        if self._rewind and place.path and self._has_changed_form(value, saved):
            take = self._follow_source(value, saved, place)
            return lambda: refill(value, take())
        if is_array(value):
            return self._match_array(value, saved, place)
        if self._is_placeholder(value, saved, place):
            return self._taken.add(saved, place)
        is_plain = is_data(saved) and not contains(saved, is_tensor)
        if isinstance(value, CONTAINERS) and (
            not (place.path and is_plain) or self._has_parts(value, place)
        ):
            return self._match_container(value, saved, place)
        if is_plain and (isinstance(value, CONTAINERS) or _is_scalar(value)):
            take = self._taken.add(saved, place)
            return lambda: refill(value, take())
        return self._keep(value, saved, place)

    def _follow_source(self, value: Any, saved: Node, place: Place) -> Finish:
        """Take all of `saved`, but for what only the target can have: its code and its objects."""
        if saved is ABSENT:
            return lambda: value
        has_class = is_object(saved) or is_generator(saved) or isinstance(value, collections.deque)
        if has_class and (state := self._state_of(value, saved)):
            return self._match_state(value, state, saved, place)
        if is_array(value) and self._must_stay(value, saved):
            return self._match_array(value, saved, place)
        is_sequence = isinstance(saved, Items) and not saved.type.endswith(("set", "Size"))
        alike = (is_sequence or is_mapping(saved)) and isinstance(value, CONTAINERS)
        if alike and (not is_data(saved) or self._has_parts(value, place)):
            return self._follow_container(value, saved, place)
        if not can_make(saved):
            return self._keep(value, saved, place)
        take = self._taken.add(saved, place)
        if is_array(value):
            self._taken.follow_device(value, saved)
            return lambda: widened(take(), value)
        return (lambda: refill(value, take())) if place.optional else take

    def _has_changed_form(self, value: Any, saved: Node) -> bool:
        if saved is ABSENT:
            return False
        if is_array(value):
            desc = self.items[saved.name].view.desc if isinstance(saved, Ref) else None
            return desc is None or desc.shape != tuple(value.shape)
        return isinstance(value, CONTAINERS) and dict(children(value)).keys() != parts(saved).keys()

    def _follow_container(self, value: Any, saved: Node, place: Place) -> Finish:
        old = dict(children(value))
        empty = self._taken.add(hollow(saved), place)
        finishes = {
            key: self._match(old.get(key), node, place.inside(key))
            for key, node in parts(saved, place.path).items()
            if node is not ABSENT or key in old
        }
        # A new container, since `load_state_dict` may clear the old one before it reads this.
        return lambda: put_parts(empty(), {key: part() for key, part in finishes.items()})

    def _must_stay(self, array: Any, saved: Node) -> bool:
        """Return whether others rely on this very array: it is learned, or tied to another.

        An optimizer's state on a GPU stays too, since there may be no room for a second.
        """
        if not isinstance(saved, Ref) or getattr(array, "grad_fn", None) is not None:
            return False
        item = self.items[saved.name]
        shared = getattr(array, "requires_grad", False) or self._users[item.view.memory] > 1
        if not (shared or (item.role == "optimizer" and device_of(array) != CPU)):
            return False
        try:
            desc = self._targets(array).desc
        except Error:
            return False
        return (desc.shape, desc.dtype) == (item.view.desc.shape, item.view.desc.dtype)

    def _is_placeholder(self, value: Any, saved: Node, place: Place) -> bool:
        """Return whether `value` only stands for tensors or objects that a step will make."""
        is_number = isinstance(value, int | float | np.generic)
        if is_number and isinstance(saved, Ref):
            return place.rule is Rule.OBJECT or not self.items[saved.name].view.desc.shape
        is_empty = value is None or (isinstance(value, CONTAINERS) and not list(children(value)))
        if not is_empty or not place.path or not can_make(saved):
            return False
        return place.rule is Rule.OBJECT if contains(saved, is_tensor) else not is_data(saved)

    def _has_parts(self, container: Any, place: Place) -> bool:
        """Return whether a container holds anything but plain values."""
        return any(
            self._has_parts(part, place.inside(key))
            if isinstance(part, CONTAINERS) and not self._state_of(part, ABSENT)
            else not _is_scalar(part)
            for key, part in children(container)
        )

    def _keep(self, value: Any, saved: Node, place: Place) -> Finish:
        """Leave `value` as it is. An object that the source has here is then one too many."""
        if not place.optional and contains(saved, is_object) and not contains(saved, is_tensor):
            self._slots.extra.append(f"{label(place.path)!r}, which holds an object")
        return lambda: value

    def _match_array(self, value: Any, saved: Node, place: Place) -> Finish:
        in_object = place.rule is Rule.OBJECT and isinstance(saved, Ref)
        try:
            slot = Slot(place.path, value, self._targets(value))
        except Error as error:
            if in_object and isinstance(error, UnsupportedError):  # such as a read-only input
                return self._taken.add(saved, place)
            raise named(error, place.path) from None
        if isinstance(saved, int | float) and not slot.target.desc.shape:  # a counter, once
            name = f"{label(place.path)}\0"
            self.items[name], saved = Item(source_view(np.array(saved))), Ref(name)
        source = saved.name if isinstance(saved, Ref) else None
        self._slots.add(slot, source, replaceable=in_object)
        if not in_object or source is None:
            return lambda: value
        self._taken.follow_device(value, saved)
        return lambda: self._taken.arrays[source] if self._slots.is_replaced(slot) else value

    def _match_state(self, value: Any, state: State, saved: Node, place: Place) -> Finish:
        self.states.append((value, state, place.path))
        if isinstance(state.tree, Open) and saved is ABSENT:
            self._slots.missing.append(
                f"{label(place.path)!r}, the state of {an(type(value).__name__)}"
            )
            return lambda: value
        if state.objections and saved is not ABSENT:
            self._slots.problems += [f"{label(place.path)!r}: {o}" for o in state.objections()]
        rule = Rule.OBJECT if state.type == "object" else Rule.TARGET
        place = place.inside()._replace(rule=rule, device=state.device)
        first, node = len(self._slots.unmatched), saved if state.saved is None else state.saved
        if isinstance(state.tree, dict):
            inner = self._match_container(state.tree, node, place, is_same_class(value, saved))
        elif isinstance(state.tree, Open) and state.type:  # a value that is made whole
            inner = self._taken.add(node if is_data(node) else None, place)
        else:
            node = Pairs(node.type, node.items, node.metadata) if isinstance(node, Pairs) else node
            inner = self._match(state.tree, node, place)
        waiting = self._slots.unmatched[first:]

        def finish() -> Any:
            is_filled = list(map(self._slots.is_filled, waiting))
            # A copy that was not filled holds no values.
            if (saved is ABSENT and not any(is_filled)) or (state.copies and not all(is_filled)):
                return value
            new = state.restored(inner(), place.path)
            return value if new is None else new

        return finish

    def _match_container(
        self, value: Any, saved: Node, place: Place, grows: bool = False
    ) -> Finish:
        """Match part by part. A mapping gains the other values, and tensors too if it `grows`."""
        old, theirs = dict(children(value)), parts(saved, place.path)
        if isinstance(saved, Items) and isinstance(value, list | tuple):
            if not (saved.fields and hasattr(value, "_fields")):
                theirs = dict(zip([*old, *range(len(old), len(theirs))], saved.items, strict=False))
            if len(old) != len(theirs) and not contains(saved, is_tensor):
                lacking = self._slots.missing if len(old) > len(theirs) else self._slots.extra
                lacking.append(f"{abs(len(old) - len(theirs))} items of {label(place.path)!r}")
        finishes = {
            key: self._match(part, theirs.get(key, ABSENT), place.inside(key))
            for key, part in old.items()
        }
        can_gain = isinstance(value, MutableMapping | argparse.Namespace) and isinstance(
            saved, Pairs
        )
        for key, node in theirs.items():
            if key in old:
                continue
            if contains(node, is_per_rank):  # leaving it out is how the rest is resharded
                self._spared.update(references(node))
            elif can_gain and is_data(node) and (grows or not contains(node, is_tensor)):
                finishes[key] = self._taken.add(node, place.inside(key))
            else:
                self._keep(None, node, place.inside(key))

        def finish() -> Any:
            new = {key: part() for key, part in finishes.items()}
            return put_parts(
                value, {k: v for k, v in new.items() if k not in old or v is not old[k]}
            )

        return finish


def _is_scalar(value: Any) -> bool:
    return isinstance(value, set | frozenset) or scalar_node(value) is not NotImplemented
