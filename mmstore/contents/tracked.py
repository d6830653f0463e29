"""Containers that pass each change on to where their value is kept, or raise and stay as they were.

They are subclasses of the plain ones, so they compare, print and serialise alike. None refers to
its parent, since a cycle would keep a dropped store open until the garbage collector ran.
"""

import argparse
import collections
import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol, SupportsIndex, TypeVar

import msgspec

from mmstore.contents.tree import SCALARS, Encoder, Node, Path, decode, label
from mmstore.errors import Error, MismatchError

_Class = TypeVar("_Class", bound=type)


class Owner(Protocol):
    """Where a value is kept. Messages call the file `where`, and the value `path`."""

    @property
    def where(self) -> str: ...

    @property
    def path(self) -> Path: ...

    def lock(self) -> AbstractContextManager[object]:
        """Return what keeps other threads from changing the value, or raise why nobody can."""

    def get(self) -> Node:
        """Return the value as it is now, or raise a `KeyError`."""

    def set(self, node: Node) -> None:
        """Replace the value."""


@dataclass(slots=True)
class _Link:
    """A container's place in its owner's value. `path` is `None` once it has been taken out."""

    owner: Owner
    path: Path | None = None
    is_changing: bool = False
    copied: tuple[Any, bytes] | None = None  # what a user put here, and what that held then


def track(node: Node, owner: Owner) -> Any:
    """Return the value of `node`, with every container in it tracked."""
    if type(node) in SCALARS:
        return node
    _place(value := _tracked(decode(node), owner), ())
    return value


def check_no_lost_change(value: Any) -> None:
    """Raise if something was changed after a copy of it had been put into the tracked `value`."""
    for part in _walk(value) if isinstance(value, _Tracked | Namespace) else ():
        link = part._link
        if link.copied and _text(link.copied[0]) != link.copied[1]:
            raise MismatchError(
                f"{_title(link)} is a copy of an object that has been changed since, and would "
                "lose that change. Put the object in after its last change"
            )


class _Tracked:
    """What the subclasses share. One that is made by calling its class is just a container."""

    __slots__ = ()
    _plain: type
    _link: _Link

    def _shallow(self) -> Any:
        """Return a plain container with the same items."""
        _fill(new := self._plain(), self, self._plain)
        return new

    def copy(self) -> Any:
        """Return a plain copy, which has no tracked container at any depth."""
        return plain(self)

    __copy__ = copy

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        shallow = self._shallow()
        if self._plain is list:
            return list, (), None, iter(shallow)
        if self._plain is dict:
            return dict, (), None, None, iter(shallow.items())
        return shallow.__reduce_ex__(protocol)

    def __repr__(self) -> str:
        return repr(self._shallow())


def _change(self: Any, method: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
    """Call a method that changes `self`, and give the owner the result or else undo it."""
    if (link := getattr(self, "_link", None)) is None:
        return method(self, *arguments, **options)
    with link.owner.lock():
        if link.is_changing:  # as when `update` calls `__setitem__`
            return method(self, *arguments, **options)
        path, before = link.path, self._shallow()
        whole, stored = _stored(self, link)
        inside = list(_walk(self))
        try:
            link.is_changing = True
            result = method(self, *arguments, **options)
            _fill(stored, self, self._plain)
            node = Encoder().encode(whole, link.owner.path)
            _adopt(self, before, link.owner)
            link.owner.set(node)
        except BaseException:
            _fill(self, before, self._plain)
            raise
        finally:
            link.is_changing = False
            for part in inside:
                part._link.path = None
            _place(self, path)
    return result if result is self else plain(result)  # what `pop` gives is the caller's own


def _stored(container: _Tracked, link: _Link) -> tuple[Any, Any]:
    """Return a plain copy of the owner's value, and the part of it that `container` still is."""
    try:
        if link.path is not None:
            whole = part = decode(link.owner.get())
            for key in link.path:
                part = dict(_children(part))[key]
            part = vars(part) if isinstance(part, argparse.Namespace) else part
            if _text(part) == _text(container):
                return whole, part
    except KeyError:
        pass
    raise MismatchError(
        f"{_title(link)} has been changed or removed since this value was read, so a change to "
        "this one would not reach the file. Read it again, or change a copy.deepcopy of it"
    )


def _title(link: _Link) -> str:
    return f"{link.owner.where}: {label((*link.owner.path, *(link.path or ())))!r}"


def _text(value: Any) -> bytes:
    """Return what tells values apart exactly, as `==` does not for NaN, or for 1 and `True`."""
    return msgspec.json.encode(Encoder().encode(value))


def _tracking(kind: type, methods: str) -> Callable[[_Class], _Class]:
    """Make a class the tracked form of `kind`, whose `methods` are those that change it."""

    def wrapped(method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def call(self: Any, /, *arguments: Any, **options: Any) -> Any:
            return _change(self, method, *arguments, **options)

        return call

    def decorate(cls: Any) -> Any:
        cls._plain, _CLASSES[kind] = kind, cls
        for name in methods.split():
            setattr(cls, name, wrapped(getattr(kind, name)))
        return cls

    return decorate


_CLASSES: dict[type, type] = {}
_LIST = "__setitem__ __delitem__ __iadd__ __imul__ append clear extend insert pop remove reverse"
_DICT = "__setitem__ __delitem__ __ior__ clear popitem update"


class _TrackedMapping(_Tracked):
    __slots__ = ()

    def setdefault(self: Any, key: Any, default: Any = None) -> Any:
        """Return the value for `key`, which is a tracked copy of `default` if there was none."""
        if key not in self:
            self[key] = default
        return self[key]

    def pop(self: Any, key: Any, *arguments: Any, **options: Any) -> Any:
        """Remove `key`, and return a plain copy of its value."""
        if key not in self:  # which changes nothing, so it works in a read-only store
            return self._plain.pop(self, key, *arguments, **options)
        return _change(self, self._plain.pop, key, *arguments, **options)


@_tracking(list, f"{_LIST} sort")
class TrackedList(_Tracked, list[Any]):
    __slots__ = ("_link",)


@_tracking(bytearray, _LIST)
class TrackedBytes(_Tracked, bytearray):
    __slots__ = ("_link",)

    __str__ = _Tracked.__repr__


@_tracking(
    set,
    "__iand__ __ior__ __isub__ __ixor__ add clear difference_update discard intersection_update "
    "pop remove symmetric_difference_update update",
)
class TrackedSet(_Tracked, set[Any]):
    __slots__ = ("_link",)


@_tracking(dict, _DICT)
class TrackedDict(_TrackedMapping, dict[Any, Any]):
    __slots__ = ("_link",)


@_tracking(collections.OrderedDict, f"{_DICT} move_to_end")
class TrackedOrderedDict(_TrackedMapping, collections.OrderedDict[Any, Any]):
    __slots__ = ("_link",)


@_tracking(collections.Counter, f"{_DICT} __iadd__ __iand__ __isub__ subtract")
class TrackedCounter(_TrackedMapping, collections.Counter[Any]):
    __slots__ = ("_link",)


@_tracking(collections.defaultdict, _DICT)
class TrackedDefaultDict(_TrackedMapping, collections.defaultdict[Any, Any]):
    __slots__ = ("_link",)

    def __missing__(self, key: Any) -> Any:
        if not (self.default_factory and (link := getattr(self, "_link", None))):
            return super().__missing__(key)
        try:
            link.owner.lock()
        except Error:  # reading must work, and it is a change to the default that raises
            return _tracked(self.default_factory(), link.owner)
        return self.setdefault(key, self.default_factory())


class Namespace(argparse.Namespace):
    """A namespace whose `__dict__` is tracked. It prints the name of its class."""

    def __setattr__(self, name: str, value: Any) -> None:
        vars(self)[name] = value

    def __delattr__(self, name: str) -> None:
        if name not in vars(self):
            raise AttributeError(name)
        del vars(self)[name]

    def __copy__(self) -> Any:
        return plain(self)

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        return argparse.Namespace, (), dict(vars(self))


def plain(value: Any) -> Any:
    """Return `value` with a plain copy in place of each tracked container."""
    if isinstance(value, Namespace):
        vars(new := argparse.Namespace()).update(plain(vars(value)))
        return new
    if isinstance(value, _Tracked):
        return _with_parts(value._shallow(), plain)
    return _with_parts(value, plain) if isinstance(value, tuple) else value


def _tracked(value: Any, owner: Owner) -> Any:
    """Return a tracked copy of a value that has just been decoded. It has no place yet."""
    if isinstance(value, argparse.Namespace):
        object.__setattr__(new := Namespace(), "__dict__", _tracked(vars(value), owner))
        return new
    value = _with_parts(value, lambda part: _tracked(part, owner))
    if (kind := _CLASSES.get(type(value))) is None:
        return value
    _fill(container := kind(), value, type(value))
    container._link = _Link(owner)
    return container


def _adopt(container: Any, before: Any, owner: Owner) -> None:
    """Replace each item that is new in `container` with a tracked copy."""
    own = {id(part) for _, part in _children(before)}
    for key, part in list(_children(container)):
        if id(part) in own:
            own.remove(id(part))  # one container cannot have two places
        elif type(part) not in SCALARS:
            node = Encoder().encode(part)
            container[key] = new = _tracked(decode(node), owner)
            if next(_walk(part), None) is None and (first := next(_walk(new), None)) is not None:
                first._link.copied = part, msgspec.json.encode(node)


def _fill(target: Any, source: Any, kind: Any) -> None:
    """Give `target` the items of `source`, by the methods of the plain `kind`."""
    kind.clear(target)
    if isinstance(source, dict):
        for key, part in source.items():
            kind.__setitem__(target, key, part)
        for name in ("default_factory", "_metadata"):
            if hasattr(source, name):
                setattr(target, name, getattr(source, name))
    else:
        (kind.update if kind is set else kind.extend)(target, source)


def _with_parts(value: Any, change: Callable[[Any], Any]) -> Any:
    """Return a plain container with `change` applied to its parts: in place, unless a tuple."""
    parts = {key: change(part) for key, part in _children(value) if type(part) not in SCALARS}
    if not isinstance(value, tuple):
        for key, part in parts.items():
            value[key] = part
    elif parts:
        items = [parts.get(index, part) for index, part in enumerate(value)]
        return getattr(value, "_make", type(value))(items)
    return value


def _children(value: Any) -> Iterator[tuple[Any, Any]]:
    """Yield the parts that can be or hold containers, which the members of a set cannot."""
    if isinstance(value, argparse.Namespace):
        return iter(vars(value).items())
    if isinstance(value, dict):
        return iter(value.items())
    return enumerate(value if isinstance(value, list | tuple) else ())


def _placed(value: Any, path: Path) -> Iterator[tuple[Any, Path]]:
    """Yield each tracked container in `value`, with its path."""
    value = vars(value) if isinstance(value, Namespace) else value
    if isinstance(value, _Tracked) and hasattr(value, "_link"):
        yield value, path
    for key, part in _children(value):
        if type(part) not in SCALARS:
            yield from _placed(part, (*path, key))


def _walk(value: Any) -> Iterator[Any]:
    return (part for part, _ in _placed(value, ()))


def _place(value: Any, path: Path) -> None:
    for part, own in _placed(value, path):
        part._link.path = own
