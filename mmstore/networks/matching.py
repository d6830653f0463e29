"""Pairing the parts of existing objects with saved ones, before anything is changed."""

import argparse
import sys
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any, NamedTuple, TypeAlias

from mmstore.errors import Error, MismatchError, UnsupportedError
from mmstore.memory.contents import Contents
from mmstore.memory.copying import check_copy
from mmstore.memory.exchange import Target, as_target, is_array
from mmstore.memory.structure import MAX_DEPTH, Path, Ref, children, decode, label
from mmstore.memory.view import address
from mmstore.networks.flatten import named
from mmstore.networks.states import Open, State, state_of

# Given the new arrays by name, puts values in place and returns what the part has become.
Finish: TypeAlias = Callable[[Mapping[str, Any]], Any]

_ABSENT: Any = object()
_CONTAINERS = (Mapping, argparse.Namespace, list, tuple)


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


class Match:
    """What loading `contents` into `target` will do, or a `MismatchError` with every difference.

    `slots` are the arrays to fill in place, each with the name of its source. `fresh` names the
    tensors that need new arrays, and `finish` does the rest. A `partial` source leaves alone the
    values that it lacks.
    """

    def __init__(self, contents: Contents, target: Any, *, strict: bool, partial: bool) -> None:
        self._contents, self._partial = contents, partial
        self._problems: list[str] = []
        self._missing: list[str] = []
        self._unmatched: list[Slot] = []
        self.slots: list[tuple[str, Slot]] = []
        self.fresh: set[str] = set()
        if not (is_array(target) or isinstance(target, _CONTAINERS) or state_of(target)):
            raise UnsupportedError(
                f"cannot load into a {type(target).__name__}; "
                "pass an array, a container or a network"
            )
        saved = decode(contents.whole_structure(), Ref, torch="torch" in sys.modules)
        if is_array(target) and len(contents.items) == 1:
            saved = Ref(*contents.items)
        self.finish = self._match(target, saved, (), 0)
        self._conclude(strict)

    def _match(self, value: Any, saved: Any, path: Path, depth: int) -> Finish:
        if depth > MAX_DEPTH:
            raise UnsupportedError(
                f"{label(path[:8])!r} of the target contains itself, or is nested past the limit "
                f"of {MAX_DEPTH} levels"
            )
        if is_array(value):
            return self._match_array(value, saved, path)
        if isinstance(value, Open):
            return self._take(value.value, saved)
        if state := state_of(value):
            return self._match_state(value, state, saved, path, depth + 1)
        merges = not path or (self._partial and isinstance(value, Mapping))
        if isinstance(value, _CONTAINERS) and (merges or _has_parts(value, depth)):
            return self._match_container(value, saved, path, depth + 1)
        if saved is _ABSENT or any(_references(saved)):
            return lambda _: value
        return lambda _: _refill(value, saved)

    def _match_array(self, value: Any, saved: Any, path: Path) -> Finish:
        try:
            slot = Slot(path, value, as_target(value))
        except Error as error:
            raise named(error, path) from None
        if isinstance(saved, Ref):
            self.slots.append((saved.name, slot))
        else:
            self._unmatched.append(slot)
        return lambda _: value

    def _take(self, value: Any, saved: Any) -> Finish:
        if saved is _ABSENT:
            return lambda _: value
        self.fresh.update(ref.name for ref in _references(saved))
        return lambda arrays: _resolve(saved, arrays)

    def _match_state(self, value: Any, state: State, saved: Any, path: Path, depth: int) -> Finish:
        if isinstance(state.tree, Open) and saved is _ABSENT:
            self._missing.append(f"{label(path)!r}, the state of a {type(value).__name__}")
            return lambda _: value
        if state.objections and saved is not _ABSENT:
            descs = {name: item.view.desc for name, item in self._contents.items.items()}
            objections = state.objections(_resolve(saved, descs))
            self._problems += [f"{label(path)!r}: {objection}" for objection in objections]
        inner = self._match(state.tree, saved, path, depth)

        def finish(arrays: Mapping[str, Any]) -> Any:
            state.restore(inner(arrays))
            return value

        return finish

    def _match_container(self, value: Any, saved: Any, path: Path, depth: int) -> Finish:
        theirs = dict(children(saved)) if isinstance(saved, _CONTAINERS) else {}
        if isinstance(saved, list | tuple) and isinstance(value, list | tuple):
            ours = [key for key, _ in children(value)]
            if not (hasattr(saved, "_fields") and hasattr(value, "_fields")):
                theirs = dict(zip(ours, saved, strict=False))
        if self._partial and isinstance(saved, list | tuple):
            theirs = {key: part for key, part in theirs.items() if part is not None}
        old = dict(children(value))
        parts = {
            key: self._match(part, theirs.get(key, _ABSENT), (*path, key), depth)
            for key, part in old.items()
        }
        extra = {k: v for k, v in theirs.items() if k not in old and not any(_references(v))}

        def finish(arrays: Mapping[str, Any]) -> Any:
            new = {key: part(arrays) for key, part in parts.items()}
            changed = {key: part for key, part in new.items() if part is not old[key]}
            if isinstance(value, MutableMapping | argparse.Namespace):
                store = value if isinstance(value, MutableMapping) else vars(value)
                for key, part in {**changed, **extra}.items():
                    store[key] = part
                if hasattr(saved, "_metadata") and hasattr(value, "_metadata"):
                    value._metadata = saved._metadata
                return value
            return _refill(value, _like(value, new)) if changed else value

        return finish

    def _conclude(self, strict: bool) -> None:
        items = self._contents.items
        unclaimed = items.keys() - {name for name, _ in self.slots} - self.fresh
        lacking = []
        for slot in self._unmatched:  # a flat file may still have it, under its whole name
            if (name := label(slot.path)) in unclaimed:
                unclaimed.remove(name)
                self.slots.append((name, slot))
            else:
                lacking.append(slot)
        # A file that cannot hold ties has only one of their names, which fills them all.
        filled = {slot.identity() for _, slot in self.slots} if lacking else set()
        self._missing += [repr(label(s.path)) for s in lacking if s.identity() not in filled]
        for name, slot in self.slots:
            old, new = items[name].view.desc, slot.target.desc
            if old.shape != new.shape:
                self._problems.append(f"{name!r} has shape {old.shape}, the target {new.shape}")
                continue
            try:
                check_copy(old, new)
            except Error as error:
                raise named(error, slot.path) from None
        lines = [f"misshapen: {problem}" for problem in self._problems]
        if strict:
            lines += [f"missing from the source: {name}" for name in self._missing]
            lines += [f"extra in the source: {name!r}" for name in items if name in unclaimed]
        if lines:
            remedy = "Build the target like the source"
            remedy += "" if self._problems else ", narrow it with `select`, or pass strict=False"
            raise MismatchError(
                f"{self._contents.name} does not match the target, which is unchanged:\n  "
                + "\n  ".join(lines)
                + f"\n{remedy}"
            )


def _has_parts(value: Any, depth: int) -> bool:
    """Return whether a container holds anything that is filled in place."""
    return depth > MAX_DEPTH or any(
        is_array(part)
        or isinstance(part, Open)
        or (_has_parts(part, depth + 1) if type(part) in (dict, list, tuple) else _is_part(part))
        for _, part in children(value)
    )


def _is_part(value: Any) -> bool:
    return state_of(value) is not None or (isinstance(value, _CONTAINERS) and _has_parts(value, 0))


def _references(saved: Any) -> Iterator[Ref]:
    if isinstance(saved, Ref):
        yield saved
    elif isinstance(saved, _CONTAINERS):
        for _, part in children(saved):
            yield from _references(part)


def _resolve(saved: Any, arrays: Mapping[str, Any]) -> Any:
    """Return `saved` with an array in place of each reference."""
    if isinstance(saved, Ref):
        return arrays[saved.name]
    if not any(_references(saved)):
        return saved
    return _like(saved, {key: _resolve(part, arrays) for key, part in children(saved)})


def _like(container: Any, parts: dict[Any, Any]) -> Any:
    """Return a container of the same type that holds `parts`."""
    if isinstance(container, argparse.Namespace):
        return argparse.Namespace(**parts)
    if not isinstance(container, Mapping):
        return getattr(container, "_make", type(container))(parts.values())
    new = type(container)(parts)  # type: ignore[call-arg]
    if hasattr(container, "_metadata"):
        new._metadata = container._metadata  # type: ignore[attr-defined]
    return new


def _refill(value: Any, saved: Any) -> Any:
    """Return `saved`, in `value` itself where others may hold a reference to that."""
    if isinstance(value, list) and isinstance(saved, list):
        value[:] = saved
    elif isinstance(value, dict | set) and isinstance(
        saved, dict if isinstance(value, dict) else set
    ):
        value.clear()
        value.update(saved)
    elif isinstance(value, argparse.Namespace) and isinstance(saved, argparse.Namespace):
        _refill(vars(value), vars(saved))
    elif hasattr(value, "_make") and getattr(saved, "_fields", None) == value._fields:
        return value._make(saved)
    else:
        return saved
    return value
