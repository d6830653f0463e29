"""Pairing the parts of existing objects with saved ones, before anything is changed."""

import collections
import copy
import dataclasses
import functools
import itertools
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import msgspec
import numpy as np

from mmstore.buffers.base import CPU
from mmstore.contents.configs import is_config
from mmstore.contents.moves import is_branch
from mmstore.contents.names import Exclusion
from mmstore.contents.scalars import Scalar
from mmstore.contents.table import Contents, Item
from mmstore.contents.text_arrays import is_text_array
from mmstore.contents.tree import (
    ABSENT,
    CONTAINERS,
    MappingNode,
    Node,
    Path,
    SequenceNode,
    TensorRef,
    children,
    contains,
    decode,
    is_code,
    is_config_node,
    is_data,
    is_mapping,
    is_object,
    is_partial_node,
    is_per_rank,
    is_tensor,
    is_unknown,
    label,
    named,
    parts,
    references,
    unknown_error,
    without_configs,
)
from mmstore.contents.unknown import unknowns
from mmstore.errors import Error, UnsupportedError, an, listing, warn
from mmstore.interop.torch import is_ordinary_torch, using_gpus_of
from mmstore.state import forms
from mmstore.state.adapters.builtin import is_generator
from mmstore.state.adapters.dispatch import state_of
from mmstore.state.adapters.objects import is_handle, is_same_class, package
from mmstore.state.containers import (
    Interpolations,
    alike,
    hollow,
    of_class,
    put_parts,
    refill,
    remade,
    with_alike_parts,
)
from mmstore.state.naming import Naming, as_it_is
from mmstore.state.protocol import Descs, Filled, Replaceable, State
from mmstore.state.report import Match, as_error
from mmstore.state.targets import (
    Assignment,
    Cursor,
    Destination,
    Finish,
    MatchMode,
    NewValues,
    Repeats,
)
from mmstore.state.unflatten import can_make
from mmstore.tensor.arrays import Target, as_target, is_array, source_view, widened

_NUMBERS = (bool, int, float)


class Renaming(NamedTuple):
    """What has been done to the source's names, of which the target's side has to know."""

    exclusion: Exclusion
    is_renamed: bool


class RestorePlan:
    """What loading `contents` into `target` will do, or a `MismatchError` with every difference.

    `dests` are the arrays to fill in place, each with the name of its source in `items`. `fresh`
    names the tensors that need new arrays, and `devices` says which of those belong on a GPU. Give
    the arrays to `prepare`, fill the `dests`, and `finish`.

    With `spare` the source may have more. To `rewind` is to undo what has grown in the target
    since it was saved, and to restore what a constructor is otherwise trusted to have made.
    With `join` the source may lack a fresh optimizer, and then also the values that come with one.
    With a `renaming`, the caller is to raise for its `differences` and `refusals`.
    With `ungroups` grouped weights fit torch's shapes, and the caller is to `fetch_reshaped`.
    """

    def __init__(
        self,
        contents: Contents,
        target: Any,
        *,
        strict: bool = True,
        spare: bool = False,
        rewind: bool = False,
        join: bool = False,
        targets: Callable[[Any], Target] = as_target,
        renaming: Renaming | None = None,
        device: str = CPU,
        ungroups: bool = False,
    ) -> None:
        self.items = contents.table.take(range(len(contents.items)))
        self._descs = Descs(self.items, device, ungroups, contents)
        self.states: list[tuple[Any, State, Path]] = []
        self._source, self._rewind, self._targets = contents.name, rewind, targets
        self._forms = forms.Forms(self.items, targets)
        self._assignment = Assignment(self.items, contents.name, strict=strict, ungroups=ungroups)
        self._new = NewValues(self.items, self._assignment)
        self._repeats = Repeats(self.items)
        self._configs = Interpolations()
        self._spare, self._strict = spare, strict
        self._lacking: list[State] = []
        self._later: list[Callable[[], None]] = []
        self._derived: list[tuple[Path, Callable[[], bool]]] = []
        saved = contents.whole_structure()
        self.contents = dataclasses.replace(contents, items=self.items, structure=saved)
        exclusion, is_renamed = renaming or (Exclusion(()), False)
        self.naming = Naming(saved, self.items, self._assignment, exclusion, is_renamed)
        self._spared = self.naming.spared
        if len(self.items) == 1:
            state = self._state_of(target, ABSENT)
            saved = TensorRef(*self.items) if is_array(state.tree if state else target) else saved
        finish = self._match(target, saved, Cursor())
        while self._later:
            self._later.pop(0)()
        is_known = self.states or is_array(target) or isinstance(target, CONTAINERS)
        if not (is_known or self._state_of(target, ABSENT)):
            raise UnsupportedError(
                f"cannot load into {an(type(target).__name__)}; pass an array or a network"
            )
        if join and any(state.is_fresh for state in self._lacking):
            self._assignment.missing.clear()  # which has no array yet
        self._assignment.conclude(set(references(saved, recipes=False)) - self._spared)
        if self._repeats.exist():
            immutable = [path for _, state, path in self.states if state.foreign and state.copies]
            self._assignment.problems += self._repeats.settle(self._assignment.tied(), immutable)
        self.refusals, self.unmatched = self._assignment.refusals, self._assignment.unmatched
        self.cause = self._assignment.cause
        if not renaming and not (match := self.differences()):
            if self.refusals:
                raise self.refusals[0]
            raise as_error(match) from self.cause
        self.skipped, self.attributes = self._assignment.skipped, self._assignment.attributes()
        self.dests, self.fresh = self._assignment.pairs, self._assignment.fresh
        self.devices, self.loaded = self._new.devices, self._assignment.loaded
        self._finish = [finish]

    def differences(self, *, spare: bool = True, strict: bool = False) -> Match:
        """Return what stands in the way. The arguments may ask for more than the plan does."""
        spare, strict = spare and self._spare, strict or self._strict
        return self._assignment.differences(spare=spare, strict=strict)

    def abandon(self) -> None:
        """Drop the calls that `finish` would make. They refer back to this, and to the file."""
        self._finish, self._derived = [], []

    def prepare(self, arrays: Mapping[str, Any]) -> None:
        """Make the new values, so that a fault in one shows before the target changes."""
        derived, self._derived = self._derived, []
        with self._using_gpus(arrays):
            self._new.make(arrays)
            stale = [label(path) for path, agrees in derived if not agrees()]
        if stale:
            warn(
                f"{self._source}: the target keeps its own {listing(stale)}, which differs from "
                "what was saved. What is not in a state dict is left to the constructor, so "
                "after `to_empty` it holds no values: load into the module while it is on the "
                "meta device. mmstore.register(cls, aux=[...]) always restores it, and "
                "skip=[...] ignores it"
            )

    def finish(self) -> Any:
        """Put the new values in place, and return the target or what replaces it."""
        # The calls refer back to this. Kept, they would hold the tensors until a collection.
        with self._using_gpus(self._new.arrays):
            result = self._finish.pop()()
        self._configs.settle()
        self._assignment.report(
            [label((*path, key)) for _, state, path in self.states for key in state.skipped or ()]
        )
        return result

    def _using_gpus(self, arrays: Mapping[str, Any]) -> AbstractContextManager[None]:
        objects = (value for value, _, _ in self.states)
        return using_gpus_of(itertools.chain(objects, arrays.values()))

    def _state_of(self, value: Any, saved: Node) -> State | None:
        return state_of(value, saved, self._descs)

    def _match(self, value: Any, saved: Node, place: Cursor) -> Finish:
        is_usual = type(saved) is TensorRef and not self._rewind
        # Where the rest would lead, for all but a sparse or quantized tensor.
        if (
            is_usual
            and place.rule is not MatchMode.SOURCE
            and (type(value) is np.ndarray or is_ordinary_torch(value))
        ):
            return self._match_array(value, saved, place)
        if isinstance(value, Replaceable):
            if value.derived and not self._rewind:
                return self._leave_derived(value.value, value.derived, saved, place)
            return self._match(value.value, saved, place._replace(rule=MatchMode.SOURCE))
        if is_unknown(saved):
            return self._keep(value, saved, place)
        if is_per_rank(saved):
            return self._new.add(saved, place)
        if place.rule is MatchMode.SOURCE:
            return self._follow_source(value, saved, place)
        if is_text_array(value):
            return self._match_text(value, saved, place)
        if is_config_node(saved) and (isinstance(value, CONTAINERS) or is_config(value)):
            saved = without_configs(saved)  # the target keeps its own classes and flags
        if saved is None and forms.can_be_none(value, place):
            return lambda: None
        saved = self.naming.for_object(value, saved, place.path)
        if state := self._state_of(value, saved):
            return self._match_state(value, state, saved, place)
        is_table = forms.is_table(value, saved)
        if (self._rewind or is_table) and place.path and self._forms.has_changed_form(value, saved):
            rule = MatchMode.SOURCE if is_table else place.rule
            take = self._follow_source(value, saved, place._replace(rule=rule))
            return lambda: refill(value, take())
        if is_array(value):
            return self._match_array(value, saved, place)
        if self._forms.is_placeholder(value, saved, place) or (
            place.path and forms.lists_enums(value, saved)
        ):
            return self._replace(value, saved, place)
        is_plain = not contains(saved, is_tensor) and is_data(saved)
        if isinstance(value, CONTAINERS) and (
            not (place.path and is_plain)
            or self._forms.has_parts(value, place)
            or (isinstance(saved, MappingNode) and forms.is_settings(value, saved, place))
        ):
            return self._match_container(value, saved, place)
        if is_plain and (isinstance(value, CONTAINERS) or forms.is_scalar(value)):
            return self._replace(value, saved, place)
        return self._keep(value, saved, place)

    def _match_text(self, array: Any, saved: Node, place: Cursor) -> Finish:
        """An array of text is a value, and is replaced. At the top it can only be filled."""
        if contains(saved, is_tensor) or not is_data(saved):
            return self._keep(array, saved, place)
        if place.path:
            return self._new.add(saved, place)
        new: Any = decode(saved) if isinstance(saved, Scalar) else None
        is_alike = is_text_array(new) and (new.shape, new.dtype) == (array.shape, array.dtype)
        if not (is_alike and array.flags.writeable):
            problem = "an array of text takes only one of its shape and dtype, if it is writable"
            self._assignment.problems.append((label(place.path), problem))

        def finish() -> Any:
            array[...] = new
            return array

        return finish

    def _leave_derived(
        self, value: Any, agrees: Callable[[Any], bool], saved: Node, place: Cursor
    ) -> Finish:
        if saved is None:  # then the source lacks it
            return self._match(value, ABSENT, place)
        if value is not None:
            take = self._new.add(saved, place._replace(device=CPU))
            self._derived.append((place.path, lambda: agrees(take())))
        return lambda: value

    def _replace(self, value: Any, saved: Node, place: Cursor) -> Finish:
        """Take `saved` whole. A container stays the same object, and so do those in a mapping."""
        take = self._new.add(saved, place)
        if not isinstance(value, (*CONTAINERS, set)):
            return take
        theirs = parts(saved, place.path) if isinstance(value, forms.MAPPINGS) else {}
        inner = {
            key: self._match(part, theirs[key], place.inside(key))
            for key, part in (children(value) if theirs else ())
            if key in theirs and isinstance(part, (*CONTAINERS, set))
        }
        here = self._repeats.add(value, saved, place)

        def finish() -> Any:
            new = with_alike_parts(value, take())
            new = put_parts(new, {key: part() for key, part in inner.items()})
            return (of_class if here.needs_copy else refill)(value, new)

        return finish

    def _follow_source(self, value: Any, saved: Node, place: Cursor) -> Finish:
        """Take all of `saved`, but for what only the target can have: its code and its objects."""
        if saved is ABSENT:
            return lambda: value
        has_class = is_object(saved) or is_generator(saved) or isinstance(value, collections.deque)
        has_class = has_class or is_partial_node(saved)
        saved = self.naming.for_object(value, saved, place.path) if has_class else saved
        if has_class and saved is not None and (state := self._state_of(value, saved)):
            return self._match_state(value, state, saved, place)
        if is_text_array(value):
            value = None
        if is_array(value) and self._forms.must_stay(value, saved):
            return self._match_array(value, saved, place)
        is_sequence = isinstance(saved, SequenceNode) and not saved.type.endswith(("set", "Size"))
        is_alike = (is_sequence or is_mapping(saved)) and isinstance(value, CONTAINERS)
        is_alike = is_alike and not (is_config_node(saved) and can_make(saved))
        if is_alike and (not is_data(saved) or self._forms.has_parts(value, place)):
            return self._follow_container(value, saved, place)
        if not can_make(saved):
            return self._keep(value, saved, place)
        take = self._new.add(saved, place)
        if is_array(value):
            self._new.follow_device(value, saved)
            return lambda: widened(take(), value)
        return lambda: alike(value, take())

    def _follow_container(self, value: Any, saved: Node, place: Cursor) -> Finish:
        old = dict(children(value))
        empty = self._new.add(hollow(saved), place)
        finishes = {
            key: self._match(old.get(key), node, place.inside(key))
            for key, node in parts(saved, place.path).items()
            if node is not ABSENT or key in old
        }
        # A new container, since `load_state_dict` may clear the old one before it reads this.
        return lambda: of_class(
            value, put_parts(empty(), {key: part() for key, part in finishes.items()})
        )

    def _keep(self, value: Any, saved: Node, place: Cursor) -> Finish:
        """Leave `value` as it is, and account for the data that either side has here."""
        holds_data = not is_handle(value)
        if unknown := list(unknowns(saved, place.path)):
            self._spared.update(references(saved))
            for path, node in unknown:
                error = unknown_error(node, path)
                self._assignment.refuse(label(path), type(error)(f"{self._source}: {error}"))
        elif is_code(saved):
            is_unset = value is None and saved is not ABSENT
            if holds_data and place.selected and not is_unset:
                self._assignment.missing.append(label(place.path))
        elif not holds_data and place.rule is MatchMode.OBJECT and is_partial_node(saved):
            pass  # an object keeps its own code, whatever code the source had
        elif holds_data or not (saved is None or is_same_class(value, saved)):
            self._leave_out(saved, place)
        return lambda: value

    def _leave_out(self, saved: Node, place: Cursor) -> None:
        """Account for what the target has no place for. Tensors are found by their names."""
        if is_code(saved) or contains(saved, is_tensor):
            return
        self._assignment.extra.append(name := label(place.path))
        if note := forms.note_on(saved):
            self._assignment.notes[name] = note

    def _match_array(self, value: Any, saved: Node, place: Cursor) -> Finish:
        in_object = place.rule is MatchMode.OBJECT and isinstance(saved, TensorRef)
        dest, is_number = Destination(place.path, value, self._targets), type(saved) in _NUMBERS
        try:
            shape = dest.target.desc.shape if in_object or is_number else None
        except Error as error:
            if in_object and isinstance(error, UnsupportedError):  # such as a read-only input
                return self._new.add(saved, place)
            raise named(error, place.path) from None
        if is_number and not shape:  # a counter, once
            name = f"{label(place.path)}\0"
            while name in self.items:
                name += "\0"
            self.items.append(name, Item(source_view(np.array(saved))))
            saved = TensorRef(name)
        source = saved.name if isinstance(saved, TensorRef) else None
        is_attribute = place.rule in (MatchMode.OBJECT, MatchMode.SOURCE)
        self._assignment.add(dest, source, replaceable=in_object, is_attribute=is_attribute)
        return dest if source is None or not in_object else self._filled_or_replaced(dest, source)

    def _filled_or_replaced(self, dest: Destination, source: str) -> Finish:
        value = dest.value
        self._new.follow_device(value, TensorRef(source))
        return lambda: self._new.arrays[source] if self._assignment.is_replaced(dest) else value

    def _match_state(self, value: Any, state: State, saved: Node, place: Cursor) -> Finish:
        if state.arranged and saved is not ABSENT:
            return self._match_later(value, state.arranged, saved, place)
        self.states.append((value, state, place.path))
        self._configs.watch(value)
        if isinstance(state.tree, Replaceable) and (saved is ABSENT or is_code(saved)):
            self._lacking.append(state)
            self._assignment.missing.append(name := label(place.path))
            self._assignment.notes[name] = f"the state of {an(type(value).__name__)}"
            return lambda: value
        if state.objections and saved is not ABSENT:
            self._assignment.problems += [(label(place.path), o) for o in state.objections()]
        if state.verdict:
            self._assignment.accept(state.verdict, place.path)
        here, is_plain = None, state.type == "object"
        if (
            is_plain
            or state.is_variable
            or isinstance(state.tree, Replaceable)
            or state.type == "deque"
        ):
            here = self._repeats.add(value, saved, place, can_copy=is_plain)
        rule = MatchMode.OBJECT if is_plain else MatchMode.FIXED
        place = place.inside()._replace(rule=rule, device=state.device)
        first, node = len(self._assignment.unmatched), saved if state.saved is None else state.saved
        if state.ignored and isinstance(node, MappingNode):
            kept = [pair for pair in node.items if pair[0] not in state.ignored]
            self._spared.update(set(references(node)) - set(references(MappingNode("dict", kept))))
            node = msgspec.structs.replace(node, items=kept)
        if isinstance(state.tree, dict):
            grows = is_same_class(value, saved)
            inner = self._match_container(state.tree, node, place, is_tree=True, grows=grows)
        elif isinstance(state.tree, Replaceable) and state.type:  # a value that is made whole
            inner = self._new.add(node if is_data(node) else None, place)
        else:
            node = (
                MappingNode(node.type, node.items, node.metadata)
                if isinstance(node, MappingNode)
                else node
            )
            inner = self._match(state.tree, node, place)
        waiting = self._assignment.unmatched[first:]

        def finish() -> Any:
            is_filled = list(map(self._assignment.is_filled, waiting))
            # A copy that was not filled holds no values.
            if (saved is ABSENT and not any(is_filled)) or (state.copies and not all(is_filled)):
                return value
            owner = copy.copy(value) if here and here.needs_copy else value
            own = state if owner is value else self._state_of(owner, saved) or state
            new = own.restored(inner(), place.path)
            return owner if new is None else new

        return finish

    def _match_later(
        self, value: Any, arranged: Callable[[Filled], State], saved: Node, place: Cursor
    ) -> Finish:
        """Match an optimizer last, when its parameters have their names."""
        finishes: list[Finish] = []

        def match() -> None:
            arrays = {label(dest.path): dest.value for dest in self._assignment.unmatched}
            arrays |= {name: dest.value for name, dest in self._assignment.pairs}
            state = arranged(Filled(arrays, list(self.items)))
            if state.saved is not None:
                state = state._replace(saved=self.naming.without_state(value, state.saved))
            finishes.append(self._match_state(value, state, saved, place))

        self._later.append(match)
        return lambda: finishes[0]()

    def _match_container(
        self, value: Any, saved: Node, place: Cursor, *, is_tree: bool = False, grows: bool = False
    ) -> Finish:
        """Match part by part. A mapping gains the other values, and tensors too if it `grows`.

        What `is_tree` only stands for an object, so it is no value if it is empty.
        """
        old, theirs = dict(children(value)), parts(saved, place.path)
        if not is_tree and isinstance(value, Mapping) and old.keys() != theirs.keys():
            theirs = parts(self.naming.for_keys(old, saved, place.path), place.path)
        is_by_name = isinstance(saved, SequenceNode) and saved.fields and hasattr(value, "_fields")
        if isinstance(saved, SequenceNode) and isinstance(value, list | tuple) and not is_by_name:
            theirs = dict(zip([*old, *range(len(old), len(theirs))], saved.items, strict=False))
        if not isinstance(saved, SequenceNode | MappingNode):
            self._leave_out(saved, place)
        if not old and is_code(saved) and place.selected and not is_tree:
            self._assignment.missing.append(label(place.path))
        if package(type(value)) == "optax":
            place = place._replace(in_optax=True)
        # What the source has as one value, such as a quantized tensor, is nothing in part.
        is_whole = isinstance(saved, MappingNode) and not is_branch(saved)
        excluded = () if is_whole else self.naming.excluded(old, theirs, place.path)
        unselected = place._replace(selected=False)
        finishes = {
            key: functools.partial(as_it_is, part)
            if key in excluded
            else self._match(
                part,
                theirs.get(key, ABSENT),
                (unselected if theirs.get(key) is ABSENT else place).inside(key),
            )
            for key, part in old.items()
        }
        can_gain = forms.can_gain(value, place) and isinstance(saved, MappingNode)
        for key, node in theirs.items():
            if key in old:
                continue
            node = self.naming.closed(node)
            if contains(node, is_per_rank):  # leaving it out is how the rest is resharded
                self._spared.update(references(node))
            elif can_gain and can_make(node) and (grows or not contains(node, is_tensor)):
                finishes[key] = self._new.add(node, place.inside(key))
            else:
                self._leave_out(node, place.inside(key))
        here = None if isinstance(value, tuple) else self._repeats.add(value, saved, place)

        def finish() -> Any:
            new = {key: part() for key, part in finishes.items()}
            if here and here.needs_copy:
                return remade(value, new)
            if is_config(value):  # where a value that is equal now may be computed from others
                new = {k: v for k, v in new.items() if not is_config(v) or v is not old.get(k)}
                return self._configs.fill(value, new)
            changed = {k: v for k, v in new.items() if k not in old or v is not old[k]}
            return put_parts(value, changed)

        return finish
