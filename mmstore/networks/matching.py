"""Pairing the parts of existing objects with saved ones, before anything is changed."""

import argparse
from collections.abc import Callable, Mapping, MutableMapping, Sized
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from mmstore.errors import Error, MismatchError, UnsupportedError
from mmstore.memory.atoms import scalar_node
from mmstore.memory.contents import Contents, Item
from mmstore.memory.copying import check_copy
from mmstore.memory.exchange import Target, as_target, is_array, source_view
from mmstore.memory.structure import (
    MAX_DEPTH,
    Items,
    Node,
    Pairs,
    Path,
    Ref,
    children,
    label,
    parts,
    references,
)
from mmstore.memory.view import address
from mmstore.networks.adapters import CONTAINERS, state_of
from mmstore.networks.flatten import named
from mmstore.networks.rebuilding import Values
from mmstore.networks.states import ABSENT, Open, State, contains, is_data, is_tensor

# Puts values in place, and returns what the part has become.
Finish: TypeAlias = Callable[[], Any]


class Slot(NamedTuple):
    """An existing array, and the way to fill it."""

    path: Path
    value: Any
    target: Target

    def identity(self) -> object:
        """Return a value that is equal for tied arrays."""
        view = self.target.view
        if self.target.put or not view.desc.nbytes:
            return id(self.value)
        return address(view.bytes()), view.desc


class _Place(NamedTuple):
    path: Path = ()
    depth: int = 0
    in_object: bool = False

    def inside(self, *key: Any) -> "_Place":
        if self.depth > MAX_DEPTH:
            raise UnsupportedError(
                f"{label(self.path[:8])!r} of the target contains itself, or is nested past the "
                f"limit of {MAX_DEPTH} levels"
            )
        return _Place((*self.path, *key), self.depth + 1, self.in_object)


class Match:
    """What loading `contents` into `target` will do, or a `MismatchError` with every difference.

    `slots` are the arrays to fill in place, each with the name of its source in `items`. `fresh`
    names the tensors that need new arrays. Give those to `prepare`, fill the slots, and `finish`.

    A `partial` source leaves alone the values that it lacks. With `spare` it may have more.
    """

    def __init__(
        self,
        contents: Contents,
        target: Any,
        *,
        strict: bool = True,
        partial: bool = False,
        spare: bool = False,
        targets: Callable[[Any], Target] = as_target,
    ) -> None:
        self.items = dict(contents.items)
        self.slots: list[tuple[str, Slot]] = []
        self.fresh: set[str] = set()
        self.states: list[tuple[Any, State, Path]] = []
        self._name, self._partial, self._targets = contents.name, partial, targets
        self._problems: list[str] = []
        self._missing: list[str] = []
        self._unmatched: list[Slot] = []
        self._filled: set[int] = set()
        self._taken: list[tuple[Node, Path]] = []
        self._values: list[Any] = []
        saved = contents.whole_structure()
        state = state_of(target, saved, loading=True)
        if not (is_array(target) or isinstance(target, CONTAINERS) or state):
            raise UnsupportedError(
                f"cannot load into a {type(target).__name__}; pass an array or a network"
            )
        if len(self.items) == 1 and is_array(state.tree if state else target):
            saved = Ref(*self.items)
        self.finish = self._match(target, saved, _Place())
        self._conclude(set(references(saved, recipes=False)), strict, spare)

    def prepare(self, arrays: Mapping[str, Any]) -> None:
        """Make the new values, so that a fault in one shows before the target changes."""
        decoder = Values(arrays.__getitem__)
        self._values = [decoder.decode(node, path) for node, path in self._taken]

    def _match(self, value: Any, saved: Node, place: _Place) -> Finish:
        if isinstance(value, Open):
            if value.fills and self._fits(value.value, saved):
                return self._match_array(value.value, saved, place)
            return self._open(value.value, saved, place)
        if state := state_of(value, saved, loading=True):
            return self._match_state(value, state, saved, place)
        if is_array(value):
            return self._match_array(value, saved, place)
        if isinstance(value, CONTAINERS):
            merges = not place.path or (self._partial and _has_gaps(value, saved))
            if merges or not is_data(saved) or _has_parts(value, place):
                return self._match_container(value, saved, place, self._match)
        elif scalar_node(value) is NotImplemented and not isinstance(value, set | frozenset):
            return lambda: value  # code or a handle
        if not is_data(saved) or (
            contains(saved, is_tensor) and not self._adopts(value, saved, place)
        ):
            return lambda: value
        take = self._take(saved, place)
        return lambda: _refill(value, take())

    def _adopts(self, value: Any, saved: Node, place: _Place) -> bool:
        """Return whether `value` only holds the place of tensors that the first step will make."""
        if isinstance(value, int | float | np.generic):
            return isinstance(saved, Ref) and not self.items[saved.name].view.desc.shape
        return place.in_object and (value is None or (isinstance(value, Sized) and not len(value)))

    def _fits(self, value: Any, saved: Node) -> bool:
        try:
            new = self._targets(value).desc
            old = self.items[saved.name].view.desc if isinstance(saved, Ref) else None
            check_copy(old or new, new)
        except Error:
            return False
        return (
            old is not None and old.dtype == new.dtype and getattr(value, "grad_fn", None) is None
        )

    def _match_array(self, value: Any, saved: Node, place: _Place) -> Finish:
        try:
            slot = Slot(place.path, value, self._targets(value))
        except Error as error:
            raise named(error, place.path) from None
        if (
            isinstance(saved, int | float) and not slot.target.desc.shape
        ):  # a counter, before a step
            name = f"{label(place.path)}\0"
            self.items[name], saved = Item(source_view(np.array(saved))), Ref(name)
        if isinstance(saved, Ref):
            self.slots.append((saved.name, slot))
        else:
            self._unmatched.append(slot)
        return lambda: value

    def _take(self, saved: Node, place: _Place) -> Finish:
        self.fresh.update(references(saved))
        self._taken.append((saved, place.path))
        index = len(self._taken) - 1
        return lambda: self._values[index]

    def _open(self, value: Any, saved: Node, place: _Place) -> Finish:
        """Take all of `saved`, but for the code and the objects in it, which the target has."""
        if is_data(saved):
            return self._take(saved, place)
        if state := state_of(value, saved, loading=True):
            return self._match_state(value, state, saved, place)
        if isinstance(value, CONTAINERS) and isinstance(saved, Items | Pairs):
            return self._match_container(value, saved, place, self._open)
        return lambda: value

    def _match_state(self, value: Any, state: State, saved: Node, place: _Place) -> Finish:
        self.states.append((value, state, place.path))
        if isinstance(state.tree, Open):
            if saved is ABSENT:
                self._missing.append(
                    f"{label(place.path)!r}, the state of a {type(value).__name__}"
                )
                return lambda: value
            if isinstance(saved, Pairs):
                saved = Pairs(saved.type, saved.items, saved.metadata)
        if state.objections and saved is not ABSENT:
            objections = list(state.objections(lambda name: self.items[name].view.desc))
            self._problems += [f"{label(place.path)!r}: {objection}" for objection in objections]
        place = place.inside()._replace(in_object=state.type == "object")
        first = len(self._unmatched)
        saved = saved if state.saved is None else state.saved
        if isinstance(state.tree, dict):
            inner = self._match_container(state.tree, saved, place, self._match)
        else:
            inner = self._match(state.tree, saved, place)
        waiting = self._unmatched[first:]

        def finish() -> Any:
            is_filled = [id(slot.value) in self._filled for slot in waiting]
            # A copy that was not filled holds no values.
            if (saved is ABSENT and not any(is_filled)) or (state.copies and not all(is_filled)):
                return value
            new = state.restore(inner())
            return value if new is None else new

        return finish

    def _match_container(
        self, value: Any, saved: Node, place: _Place, match: Callable[[Any, Node, _Place], Finish]
    ) -> Finish:
        old, theirs = dict(children(value)), parts(saved, place.path)
        if isinstance(saved, Items):
            if isinstance(value, list | tuple) and not (saved.fields and hasattr(value, "_fields")):
                theirs = dict(zip(old, saved.items, strict=False))
            if self._partial:
                theirs = {key: part for key, part in theirs.items() if part is not None}
        finishes = {
            k: match(part, theirs.get(k, ABSENT), place.inside(k)) for k, part in old.items()
        }
        if isinstance(value, MutableMapping | argparse.Namespace) and isinstance(saved, Pairs):
            for key, node in theirs.items():
                if (
                    key not in old
                    and is_data(node)
                    and (match == self._open or not contains(node, is_tensor))
                ):
                    finishes[key] = self._take(node, place.inside(key))

        def finish() -> Any:
            new = {key: part() for key, part in finishes.items()}
            return put_parts(
                value, {k: v for k, v in new.items() if k not in old or v is not old[k]}
            )

        return finish

    def _conclude(self, offered: set[str], strict: bool, spare: bool) -> None:
        unclaimed = offered - {name for name, _ in self.slots} - self.fresh
        lacking = []
        for slot in self._unmatched:  # a flat file may still have it, under its whole name
            if (name := label(slot.path)) in unclaimed:
                unclaimed.remove(name)
                self.slots.append((name, slot))
            else:
                lacking.append(slot)
        # A file that cannot hold ties has only one of their names, which fills them all.
        sources = {slot.identity(): name for name, slot in self.slots} if lacking else {}
        for slot in lacking:
            if slot.identity() in sources:
                self.slots.append((sources[slot.identity()], slot))
            else:
                self._missing.append(repr(label(slot.path)))
        self._filled = {id(slot.value) for _, slot in self.slots}
        for name, slot in self.slots:
            old, new = self.items[name].view.desc, slot.target.desc
            if old.shape != new.shape:
                self._problems.append(f"{name!r} has shape {old.shape}, the target {new.shape}")
                continue
            try:
                check_copy(old, new)
            except Error as error:
                raise named(error, slot.path) from None
        lines = [f"different: {problem}" for problem in self._problems]
        if strict:
            lines += [f"missing from the source: {name}" for name in self._missing]
            extra = [] if spare else [name for name in self.items if name in unclaimed]
            lines += [f"extra in the source: {name!r}" for name in extra]
        if lines:
            remedy = "Build the target like the source"
            remedy += "" if self._problems else ", narrow it with `select`, or pass strict=False"
            raise MismatchError(
                f"{self._name} does not match the target, which is unchanged:\n  "
                + "\n  ".join(lines)
                + f"\n{remedy}"
            )


def put_parts(container: Any, changed: dict[Any, Any]) -> Any:
    """Return `container` with some parts changed: itself if it can change, or else a new one."""
    if not changed:
        return container
    if isinstance(container, MutableMapping | argparse.Namespace | list):
        table = vars(container) if isinstance(container, argparse.Namespace) else container
        for key, part in changed.items():
            table[key] = part
        return container
    new = {**dict(children(container)), **changed}
    if isinstance(container, Mapping):
        return type(container)(new)  # type: ignore[call-arg]
    return getattr(container, "_make", type(container))(new.values())


def _has_parts(container: Any, place: _Place) -> bool:
    """Return whether a container holds anything but plain values."""
    return any(
        _has_parts(part, place.inside(key))
        if isinstance(part, CONTAINERS) and not state_of(part)
        else is_array(part)
        or (scalar_node(part) is NotImplemented and not isinstance(part, set | frozenset))
        for key, part in children(container)
    )


def _has_gaps(container: Any, saved: Node) -> bool:
    """Return whether `select` may have left out some of what `container` holds."""
    return isinstance(container, Mapping) or None in parts(saved).values()


def _refill(value: Any, saved: Any) -> Any:
    """Return `saved`, in `value` itself where others may hold a reference to that."""
    if isinstance(value, list) and isinstance(saved, list):
        value[:] = saved
    elif any(isinstance(value, kind) and isinstance(saved, kind) for kind in (dict, set)):
        value.clear()
        value.update(saved)
    elif isinstance(value, argparse.Namespace) and isinstance(saved, argparse.Namespace):
        _refill(vars(value), vars(saved))
    elif hasattr(value, "_make") and getattr(saved, "_fields", None) == value._fields:
        return value._make(saved)
    else:
        return saved
    return value
