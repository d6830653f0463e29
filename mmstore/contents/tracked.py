"""Containers that pass each change on to where their value is kept, or raise and stay as they were.

They are subclasses of the plain ones, so they compare, print and serialise alike. None refers to
its parent, since a cycle would keep a dropped store open until the garbage collector ran.

A plain container cannot be tracked, so one that a user puts in is replaced with a tracked copy. The
two must pass for one object: a change to the copy is repeated on the original, and the copy catches
up with the original whenever it is read or assigned.
"""

import argparse
import collections
import functools
import operator
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field
from typing import Any, Protocol, SupportsIndex, TypeVar

import msgspec

from mmstore.contents.configs import frozen, is_config
from mmstore.contents.encoder import Encoder
from mmstore.contents.text_arrays import is_text_array
from mmstore.contents.tree import SCALARS, Node, Path, SequenceNode, decode, label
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
class _Reading:
    """What the containers of one value share. `node` is the last that was read or written."""

    owner: Owner
    node: Node
    has_copies: bool = False
    is_busy: bool = False  # so that no copy catches up in the middle of a change


@dataclass(slots=True)
class _Link:
    """A container's place in its owner's value. `path` is `None` once it has been taken out."""

    reading: _Reading
    path: Path | None = None
    is_changing: bool = False
    original: Any = None  # what a user put here
    seen: list[Any] = field(default_factory=list)  # what that held when the two last agreed
    pairs: list[tuple[Any, Any]] = field(default_factory=list)  # copies in here, and originals


def track(node: Node, owner: Owner) -> Any:
    """Return the value of `node`, with every container in it tracked."""
    if type(node) in SCALARS:
        return node
    _place(value := _tracked(decode(node), _Reading(owner, node)), ())
    return value


def catch_up(value: Any) -> None:
    """Give each tracked copy in `value` the changes that its original has had."""
    for part in _walk(value):  # which looks inside a part only after this
        link = part._link
        if link.original is None or link.reading.is_busy:
            continue
        now = _items(link.original)
        if len(now) == len(link.seen) and all(map(operator.is_, now, link.seen)):
            continue
        copies = {id(original): own for own, original in link.pairs}
        _fill(items := part._plain(), link.original, part._plain)
        _with_parts(items, lambda item, copies=copies: copies.get(id(item), item))  # type: ignore[misc]
        link.seen = now
        try:
            _change(part, _fill, items, part._plain)
        except Error:  # reading must work, and the next change or assignment says what is wrong
            _fill(part, items, part._plain)
            link.reading.node = None


class _Tracked:
    """What the subclasses share. One that is made by calling its class is just a container."""

    __slots__ = ()
    _plain: type
    _link: _Link

    def _shallow(self) -> Any:
        """Return a plain container with the same items."""
        self._catch_up(self)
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

    def _catch_up(self, value: Any) -> None:
        link = getattr(self, "_link", None)
        if link and link.reading.has_copies and not link.reading.is_busy:
            catch_up(value)


def _change(self: Any, method: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
    """Call a method that changes `self`, and give the owner the result or else undo it."""
    if (link := getattr(self, "_link", None)) is None:
        return method(self, *arguments, **options)
    reading = link.reading
    with reading.owner.lock():
        if link.is_changing:  # as when `update` calls `__setitem__`
            return method(self, *arguments, **options)
        if link.original is not None:
            catch_up(self)
        was_busy, reading.is_busy, link.is_changing = reading.is_busy, True, True
        try:
            if method is list.append and _append(self, *arguments, **options):
                result = None
            else:
                result = _rewrite(self, lambda: method(self, *arguments, **options))
        finally:
            reading.is_busy, link.is_changing = was_busy, False
        if link.original is not None and method is not _fill:
            _repeat_on_original(self, link)
    return result if result is self else plain(result)  # what `pop` gives is the caller's own


def _rewrite(container: Any, change: Callable[[], Any]) -> Any:
    """Make any change, and encode the whole value again. One that was taken out is not kept."""
    link, owner = container._link, container._link.reading.owner
    path, before, inside = link.path, container._shallow(), list(_walk(container))
    whole, stored = (container, container) if path is None else _stored(container, link)
    try:
        result = change()
        if path is not None:
            _fill(stored, container, container._plain)
        node = Encoder().encode(whole, owner.path)
        _adopt(container, before)
        if path is not None:
            # Other parts may have been changed through another reading, unless this is all of it.
            is_known = not path or owner.get() is link.reading.node
            owner.set(node)
            link.reading.node = node if is_known else None
    except BaseException:
        _fill(container, before, container._plain)
        raise
    finally:
        for part in inside:
            part._link.path = None
        if path is not None:
            _place(container, path)
    return result


def _append(container: Any, item: Any, /) -> bool:
    """Append without a visit to the other items, if nobody else has changed the owner's value."""
    link, reading = container._link, container._link.reading
    if link.path is None or link.original is not None:
        return False
    try:
        if reading.owner.get() is not reading.node:
            return False
        path, nested = (*link.path, len(container)), item
        for _ in path:  # at its depth, which has a limit
            nested = [nested]
        Encoder().encode(nested)
        if any(part is container for part in _walk(item)):
            return False
        own = _tracked(item, reading, is_users=True)
        node = _appended(reading.node, path, Encoder().encode(own))
    except (Error, LookupError):  # the long way gives the better message
        return False
    reading.owner.set(node)
    reading.node = node
    list.append(container, own)
    _place(own, path)
    return True


def _appended(node: Any, path: Path, new: Node) -> Any:
    """Return `node` with `new` at `path`, which must be just past the end of a list."""
    items, key = list(node.items), path[0]
    if not isinstance(node, SequenceNode):
        at = {decode(name): at for at, (name, _) in enumerate(items)}[key]
        items[at] = items[at][0], _appended(items[at][1], path[1:], new)
    elif path[1:]:
        items[key] = _appended(items[key], path[1:], new)
    elif key == len(items):
        items.append(new)
    else:  # as after `heapq`
        raise LookupError
    return msgspec.structs.replace(node, items=items)


def _repeat_on_original(container: Any, link: _Link) -> None:
    originals = {id(own): original for own, original in link.pairs}
    items = _with_parts(container._shallow(), lambda item: originals.get(id(item), item))
    if (other := getattr(link.original, "_link", None)) is None:
        _fill(link.original, items, container._plain)
    elif other.reading is link.reading:  # or it is another attribute, which must stay as it is
        with suppress(Error):
            _change(link.original, _fill, items, container._plain)
    link.seen = _items(link.original)


def _items(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else list(container)


def _stored(container: _Tracked, link: _Link) -> tuple[Any, Any]:
    """Return a plain copy of the owner's value, and the part of it that `container` still is."""
    try:
        whole = part = decode(link.reading.owner.get())
        for key in link.path or ():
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
    owner = link.reading.owner
    return f"{owner.where}: {label((*owner.path, *(link.path or ())))!r}"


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

    def reading(method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def call(self: Any, /, *arguments: Any) -> Any:
            # One item of a long list is not worth a visit to the others.
            link = getattr(self, "_link", None)
            if method.__name__ in _SHALLOW_READS and link and link.original is None:
                self._catch_up(result := method(self, *arguments))
                return result
            self._catch_up(self)
            return method(self, *arguments)

        return call

    def decorate(cls: Any) -> Any:
        cls._plain, _CLASSES[kind] = kind, cls
        for name in methods.split():
            setattr(cls, name, wrapped(getattr(kind, name)))
        for name in (*_READS, *_SHALLOW_READS):
            if hasattr(kind, name):
                setattr(cls, name, reading(getattr(kind, name)))
        return cls

    return decorate


_CLASSES: dict[type, type] = {}
_LIST = "__setitem__ __delitem__ __iadd__ __imul__ append clear extend insert pop remove reverse"
_READS = ("__add__", "__eq__", "__iter__", "__ne__", "__or__", "__reversed__", "items", "values")
_SHALLOW_READS = ("__contains__", "__getitem__", "__len__", "count", "get", "index", "keys")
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
            link.reading.owner.lock()
        except Error:  # reading must work, and it is a change to the default that raises
            return _tracked(self.default_factory(), link.reading)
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


def _tracked(value: Any, reading: _Reading, *, is_users: bool = False) -> Any:
    """Return a tracked copy of a value. It has no place yet."""

    def copied(part: Any) -> Any:
        pairs.append((own := _tracked(part, reading, is_users=is_users), part))
        return own

    pairs: list[tuple[Any, Any]] = []
    if isinstance(value, argparse.Namespace):
        object.__setattr__(new := Namespace(), "__dict__", copied(vars(value)))
        return new
    if isinstance(value, tuple):
        return _with_parts(value, copied)
    if (kind := next((kind for kind in type(value).__mro__ if kind in _CLASSES), None)) is None:
        return _read_only(value)
    if (link := getattr(value, "_link", None)) and link.original is not None:
        catch_up(value)
        if _text(link.original) == _text(value):
            value = link.original  # or each swap of two items would lengthen a chain of copies
    _fill(container := _CLASSES[kind](), value, kind)
    _with_parts(container, copied)._link = link = _Link(reading)
    if is_users:
        link.original, link.seen, link.pairs, reading.has_copies = value, _items(value), pairs, True
    return container


def _read_only(value: Any) -> Any:
    """Return `value`, or a read-only copy of an array or a config, whose changes go unseen."""
    if is_text_array(value):
        (value := value.copy()).flags.writeable = False
    return frozen(value) if is_config(value) else value


def _adopt(container: Any, before: Any) -> None:
    """Replace each item that is new in `container` with a tracked copy."""
    link, own = container._link, {id(part) for _, part in _children(before)}
    originals, pairs = {id(part): original for part, original in link.pairs}, []
    for key, part in list(_children(container)):
        original = originals.get(id(part), part)
        if id(part) in own:
            own.remove(id(part))  # one container cannot have two places
        elif type(part) not in SCALARS:
            container[key] = part = _tracked(part, link.reading, is_users=True)
        pairs.append((part, original))
    if link.original is not None:
        link.pairs = pairs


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
    if isinstance(value, _Tracked):  # by the plain methods, which do not catch up
        kind: Any = value._plain
        parts: Iterator[tuple[Any, Any]] = iter(())
        if isinstance(value, dict):
            parts = iter(kind.items(value))
        elif isinstance(value, list):
            parts = enumerate(kind.__iter__(value))
        return parts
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
