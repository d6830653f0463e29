"""A parsed pickle to `Contents`, through a fixed table of constructors and within fixed limits."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from mmstore.buffers.base import View, view_of_array
from mmstore.buffers.lazy import LazyBuffer
from mmstore.contents.scalars import Scalar
from mmstore.contents.table import Contents
from mmstore.contents.tree import MAX_DEPTH, Node, Path, SequenceNode, label
from mmstore.errors import CorruptError, Error, FormatError, UnsupportedError, an
from mmstore.files.local import LocalFile
from mmstore.formats.unpickling.parser import PERSISTENT, Call, Name, Parsed, Span
from mmstore.state.adapters.builtin import whole
from mmstore.state.flatten import Flattened
from mmstore.tensor.tensor import Tensor

CONTAINER = 4  # values that one takes the memory of
_MAX_DEPTH = MAX_DEPTH + 20  # a tensor's arguments lie a few levels below the tensor
_SIMPLE = frozenset([type(None), bool, float, Span])
_BAD_DATA = (ValueError, TypeError, LookupError, AttributeError, ArithmeticError)
_SINGLE = (str, bytes, int, float)


class Parts(NamedTuple):
    """What a pickle gives to the constructor called `name`, already built."""

    name: str
    args: tuple[Any, ...]
    items: list[Any]
    pairs: list[tuple[Any, Any]]
    state: Any
    builder: "Builder"


Constructor: TypeAlias = Callable[[Parts], Any]


class Table(NamedTuple):
    """All the globals that a pickle may name: those that it calls, and those that are values.

    An instance of one of the `wrappers` stands for the attribute named there. The rest of it is
    never looked at.
    """

    constructors: Mapping[str, Constructor]
    constants: Mapping[str, Any] = {}
    wrappers: Mapping[str, str] = {}

    def join(self, other: "Table") -> "Table":
        """Return a table that has the entries of both."""
        return Table(
            {**self.constructors, **other.constructors},
            {**self.constants, **other.constants},
            {**self.wrappers, **other.wrappers},
        )


def plain(function: Callable[..., Any]) -> Constructor:
    """Return the constructor for a value that is made from its arguments alone."""

    def construct(parts: Parts) -> Any:
        if parts.items or parts.pairs or parts.state is not None:
            raise ValueError("it takes no items or state")
        return function(*parts.args)

    return construct


def typed(value: Any, *kinds: type) -> Any:
    """Return `value` if it is one of `kinds`."""
    if not isinstance(value, kinds):
        raise TypeError(f"{an(type(value).__name__)} stands for {an(kinds[0].__name__)}")
    return value


class Builder:
    """Builds the values of one pickle. Errors name the place in it, and not the file.

    `remedy` says what to do about a global that is not in `table`. `dropped` gathers what the
    values leave out.
    """

    def __init__(self, parsed: Parsed, table: Table, remedy: str) -> None:
        self._table, self._remedy = table, remedy
        self._limit = parsed.limits.most_values()
        self.dropped: list[Any] = []
        self._spent = 0
        self._deepest = 0
        # By the id of what was parsed: its value, its cost, and how many levels it has.
        self._built: dict[int, tuple[Any, int, int] | None] = {}

    def spend(self, cost: int) -> None:
        """Count `cost` values against the limit."""
        self._spent += cost
        if self._spent > self._limit:
            raise FormatError(
                f"its pickle repeats its parts until they are past the limit of {self._limit:,} "
                "values for one of its size"
            )

    def build(self, raw: Any, path: Path = (), depth: int = 0) -> Any:
        """Return the value of `raw`, which is part of the pickle. What was shared stays shared."""
        kind = type(raw)
        self._spent += 1
        if kind in _SIMPLE:
            return raw
        if kind is int:
            self._spent += raw.bit_length() >> 6
            return raw
        if kind is Name:
            return self._constant(raw, path)
        if kind is not Call and kind is not tuple and kind is not list:
            self.spend(len(raw) >> 3)
            return raw
        if id(raw) in self._built:
            if (known := self._built[id(raw)]) is None:
                raise UnsupportedError(
                    f"{label(path)!r} contains itself, and a cycle cannot be read. {self._remedy}"
                )
            self.spend(known[1])
            self._reach(depth + known[2], path)
            return known[0]
        self._built[id(raw)] = None
        spent, deepest, self._deepest = self._spent, self._deepest, 0
        self._reach(depth, path)
        if kind is Call:
            value = self._call(raw, path, depth + 1)
        else:
            value = kind([self.build(part, (*path, at), depth + 1) for at, part in enumerate(raw)])
        self.spend(CONTAINER)
        self._built[id(raw)] = value, self._spent - spent, self._deepest - depth
        self._deepest = max(deepest, self._deepest)
        return value

    def _reach(self, depth: int, path: Path) -> None:
        if depth > _MAX_DEPTH:
            raise FormatError(f"{label(path[:8])!r} is nested past the limit of {MAX_DEPTH} levels")
        self._deepest = max(depth, self._deepest)

    def _constant(self, name: Name, path: Path) -> Any:
        if name in self._table.constants:
            return self._table.constants[name]
        if name in self._table.constructors or name in self._table.wrappers:
            return name
        raise self._unknown(name, path)

    def _unknown(self, name: str, path: Path, what: str = "needs") -> UnsupportedError:
        place = f"{label(path)!r:.200}" if path else "it"
        return UnsupportedError(
            f"{place} {what} {name!r:.200}, which is not one of the data types that mmstore reads "
            f"from a pickle; code is never imported or run. {self._remedy}"
        )

    def _call(self, call: Call, path: Path, depth: int) -> Any:
        constructor = self._table.constructors.get(call.name)
        if constructor is None and call.name != PERSISTENT:
            flat = call.state.pairs if type(call.state) is Call else []
            self.spend(len(flat))
            own = {k: v for k, v in zip(flat[::2], flat[1::2], strict=False) if type(k) is str}
            if (inner := self._table.wrappers.get(call.name)) in own:
                self.dropped += [part for key, part in own.items() if key != inner]
                return self.build(own[inner], path, depth)
            what = "is a whole pickled module," if "_modules" in own else "needs"
            raise self._unknown(call.name, path, what)
        args = tuple([self.build(arg, path, depth) for arg in call.args])
        items = [self.build(item, (*path, at), depth) for at, item in enumerate(call.items)]
        try:
            pairs = self._pairs(call.pairs, path, depth) if call.pairs else []
            if type(call.state) is tuple:  # whose positions would mean nothing in a message
                state = tuple([self.build(part, path, depth) for part in call.state])
            else:
                state = self.build(call.state, path, depth)
            if constructor is None:
                raise TypeError("there is no such thing in this format")
            try:
                return constructor(Parts(call.name, args, items, pairs, state, self))
            except CorruptError:
                raise
            except Error as error:
                raise type(error)(f"{label(path)!r}: {error}") from None
        except Error:
            raise
        except _BAD_DATA as error:
            raise FormatError(
                f"the {call.name} at {label(path)!r} is invalid ({error!r:.200}). "
                "Copy or download it again"
            ) from None

    def _pairs(self, flat: list[Any], path: Path, depth: int) -> list[tuple[Any, Any]]:
        pairs = []
        for raw_key, raw_value in zip(flat[::2], flat[1::2], strict=True):
            start = self._spent
            key = self.build(raw_key, path, depth)
            middle = self._spent
            pairs.append((key, self.build(raw_value, (*path, key), depth)))
            # A long key is repeated in the name of everything below it.
            self.spend(((middle - start) >> 6) * (self._spent - middle))
        return pairs


class Size(tuple[int, ...]):
    """A `torch.Size`."""

    __slots__ = ()


@dataclasses.dataclass(frozen=True, slots=True, eq=False)
class Whole:
    """A value of a framework that is stored as `fields`, such as a sparse tensor."""

    kind: str
    fields: dict[str, Any]


def contents_of(value: Any, source: LocalFile) -> Contents:
    """Return the contents of what was unpickled from `source`, whose tensors are `Tensor`s."""
    try:
        return dataclasses.replace(_Unpickled(value, source).contents, name=source.name)
    except Error:
        raise
    except ValueError as error:  # such as a key with more digits than Python will print
        raise FormatError(f"its structure is invalid ({error!r:.200})") from None


def held(data: Any, source: LocalFile, start: int = 0, nbytes: int = -1) -> LazyBuffer:
    """Return a buffer for bytes that came out of `source`, which is as writable as that is."""
    return LazyBuffer.holding(
        source.name, np.frombuffer(data, np.uint8, nbytes, start), source.mode
    )


@contextmanager
def naming(source: LocalFile) -> Iterator[None]:
    """Put the name of `source` before any error that lacks it."""
    try:
        yield
    except Error as error:
        if not str(error).startswith(source.name):
            error.args = (f"{source.name}: {error}",)
        raise


class _Unpickled(Flattened):
    locates = False

    def __init__(self, value: Any, source: LocalFile) -> None:
        self._source = source
        self._tensors: dict[int, Tensor] = {}
        super().__init__(value)

    def other(self, value: Any, path: Path) -> Node:
        if isinstance(value, Tensor):
            return self._tensor(value, path)
        if isinstance(value, Size):
            return SequenceNode("torch.Size", [self.encode(size, path) for size in value])
        if isinstance(value, Whole):
            return self._object(value, whole(value.kind, value.fields, id, None), path)
        if isinstance(value, np.ndarray):
            if id(value) not in self._tensors:
                view = view_of_array(value)
                buffer = held(view.bytes(), self._source)
                self._tensors[id(value)] = Tensor(View(view.desc, buffer))
            return self._tensor(self._tensors[id(value)], path)
        return super().other(value, path)

    def _plain(self, value: Any, path: Path) -> Node:
        return value if isinstance(value, Scalar) else super()._plain(value, path)


@dataclasses.dataclass(slots=True)
class Pickled(Contents):
    """The contents of a pickle, with the text and the numbers that have no place in them."""

    left_out: tuple[Any, ...] = ()


def with_leftovers(contents: Contents, dropped: Iterable[Any]) -> Contents:
    """Return `contents` with each single value in what was `dropped`, parsed or built."""
    found: dict[int, Any] = {}
    seen: set[int] = set()
    pending = list(dropped)[::-1]
    while pending:
        if type(value := pending.pop()) in _SINGLE:
            found[id(value)] = value
        elif id(value) not in seen:
            seen.add(id(value))
            pending += _inside(value)[::-1]
    if not found:
        return contents
    fields = {field.name: getattr(contents, field.name) for field in dataclasses.fields(contents)}
    return Pickled(**fields, left_out=tuple(found.values()))


def _inside(value: Any) -> list[Any]:
    if type(value) is Call:
        is_storage = value.name == PERSISTENT
        return [] if is_storage else [*value.args, *value.items, *value.pairs, value.state]
    if isinstance(value, dict):
        return [part for pair in value.items() for part in pair]
    return list(value) if isinstance(value, list | tuple) else []
