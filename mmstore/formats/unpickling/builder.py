"""A parsed pickle to `Contents`, through a fixed table of constructors and within fixed limits."""

import argparse
import collections
import dataclasses
import functools
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from mmstore.buffers.base import View, view_of_array
from mmstore.buffers.lazy import LazyBuffer
from mmstore.contents.configs import Config
from mmstore.contents.encoder import Encoder
from mmstore.contents.scalars import Scalar
from mmstore.contents.table import Contents
from mmstore.contents.tree import (
    CONTAINERS,
    MAX_DEPTH,
    MappingNode,
    Node,
    Path,
    SequenceNode,
    label,
    named,
    unknown_parts,
)
from mmstore.contents.unknown import unknown_node, unknowns
from mmstore.errors import CorruptError, Error, FormatError, UnsupportedError, an
from mmstore.files.local import LocalFile
from mmstore.formats.unpickling.parser import PERSISTENT, Call, Name, Parsed, Span
from mmstore.state.adapters.builtin import whole
from mmstore.state.flatten import Flattened
from mmstore.state.protocol import RecipeWriter
from mmstore.tensor.tensor import Tensor

CONTAINER = 4  # values that one takes the memory of
_MAX_DEPTH = MAX_DEPTH + 20  # a tensor's arguments lie a few levels below the tensor
_MAX_NAME = 1024  # of a tensor in an unknown object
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

    A constant that is `None` is unknown as a value, though it may be called. One of the `readers`
    takes a call as it was parsed, with its path and depth, and builds only the parts that it needs.
    """

    constructors: Mapping[str, Constructor]
    constants: Mapping[str, Any] = {}
    readers: Mapping[str, Callable[[Call, "Builder", Path, int], Any]] = {}

    def join(self, other: "Table") -> "Table":
        """Return a table that has the entries of both."""
        return Table(
            {**self.constructors, **other.constructors},
            {**self.constants, **other.constants},
            {**self.readers, **other.readers},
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


@dataclasses.dataclass(frozen=True, slots=True, eq=False)
class Unknown:
    """The record of something that a pickle names, and that cannot be made.

    `parts` is what the pickle gave to it, already built, or `None` for a class or a function that
    is only named. `reason` follows the place in the error. A repeat counts as one value against
    the limit, so code that unfolds one must `spend` its `cost`.
    """

    name: str
    reason: str
    parts: Parts | None = None
    cost: int = 1
    is_global: bool = False


class _Built(NamedTuple):
    """A container's `value`, its `cost` in values, its `levels`, and what is `unknown` in it."""

    value: Any
    cost: int
    levels: int
    unknown: Unknown | None


class Builder:
    """Builds the values of one pickle. Errors name the place in it, and not the file.

    A global that is not in `table` gives an `Unknown`, and `remedy` says what to do about one.
    So does a constructor that raises `UnsupportedError`, or fails on an `Unknown`.
    `dropped` gathers what the values leave out.
    """

    def __init__(self, parsed: Parsed, table: Table, remedy: str) -> None:
        self._table, self._remedy = table, remedy
        self._limit = parsed.limits.most_values()
        self.dropped: list[Any] = []
        self._spent = 0
        self._deepest = 0
        self._built: dict[int, _Built | None] = {}  # by the id of what was parsed
        self._met: list[Unknown] = []
        self._inside_unknown = 0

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
            return self._constant(raw)
        if kind is not Call and kind is not tuple and kind is not list:
            self.spend(len(raw) >> 3)
            return raw
        if id(raw) in self._built:
            return self._again(raw, path, depth)
        if depth > _MAX_DEPTH and self._inside_unknown:
            return self._too_deep()
        self._built[id(raw)] = None
        spent, met, deepest, self._deepest = self._spent, len(self._met), self._deepest, 0
        self._reach(depth, path)
        if kind is Call:
            value = self._call(raw, path, depth + 1)
        else:
            value = kind([self.build(part, (*path, at), depth + 1) for at, part in enumerate(raw)])
        self.spend(CONTAINER)
        if type(value) is Unknown:
            self._built[id(raw)], self._deepest = _Built(value, 0, 0, value), deepest
            return value
        unknown = self._met[met] if len(self._met) > met else None
        self._built[id(raw)] = _Built(value, self._spent - spent, self._deepest - depth, unknown)
        self._deepest = max(deepest, self._deepest)
        return value

    def unknown(self, name: str, parts: Parts | None = None, cost: int = 1) -> Unknown:
        """Return the record of a class or a function that is not in the table."""
        is_module = parts and isinstance(parts.state, dict) and "_modules" in parts.state
        reason = (
            f"{'is a whole pickled module,' if is_module else 'needs'} {name!r:.200}, which is "
            "not one of the data types that mmstore reads from a pickle; code is never imported "
            f"or run. {self._remedy}"
        )
        return self._meet(Unknown(str(name), reason, parts, cost))

    def _meet(self, unknown: Unknown) -> Unknown:
        self._met.append(unknown)
        if unknown.parts:
            self.dropped.append(unknown)
        return unknown

    def _again(self, raw: Any, path: Path, depth: int) -> Any:
        if (known := self._built[id(raw)]) is None:
            name = raw.name if type(raw) is Call else f"builtins.{type(raw).__name__}"
            if type(raw) is Call and name not in self._table.constructors:
                return self.unknown(name)
            reason = f"contains itself, and a cycle cannot be read. {self._remedy}"
            return self._meet(Unknown(name, reason))
        if depth + known.levels > _MAX_DEPTH and self._inside_unknown:
            return self._too_deep()
        self.spend(known.cost)
        self._reach(depth + known.levels, path)
        if known.unknown:
            self._meet(known.unknown)
        return known.value

    def _too_deep(self) -> Unknown:
        """Objects that link to each other go on for ever, and are no reason to refuse the file."""
        return self._meet(Unknown("nesting", f"is nested past the limit of {MAX_DEPTH} levels"))

    def _reach(self, depth: int, path: Path) -> None:
        if depth > _MAX_DEPTH:
            raise FormatError(f"{label(path[:8])!r} is nested past the limit of {MAX_DEPTH} levels")
        self._deepest = max(depth, self._deepest)

    def _constant(self, name: Name) -> Any:
        if name in self._table.constants:
            if (constant := self._table.constants[name]) is not None:
                return constant
        elif name in self._table.constructors or name in self._table.readers:
            return name
        return self._meet(dataclasses.replace(self.unknown(name), is_global=True))

    def _call(self, call: Call, path: Path, depth: int) -> Any:
        constructor = self._table.constructors.get(call.name)
        spent, met = self._spent, len(self._met)
        if call.name == PERSISTENT:
            match call.args:
                case [("module", Name() as name, *_)]:  # a class that torch saved with its source
                    return self.unknown(name)
        is_unknown = constructor is None and call.name != PERSISTENT
        parts = None
        try:
            if reader := self._table.readers.get(call.name):
                parts = Parts(call.name, (), [], [], None, self)
                return reader(call, self, path, depth)
            self._inside_unknown += is_unknown
            parts = self._parts(call, path, depth)
            self._inside_unknown -= is_unknown
            if is_unknown:
                return self.unknown(call.name, parts, self._spent - spent)
            if constructor is None:
                raise TypeError("there is no such thing in this format")
            return constructor(parts)
        except CorruptError:
            raise
        except (Error, *_BAD_DATA) as error:
            if parts and (record := self._failed(parts, error, self._met[met : met + 1], spent)):
                return record
            if not isinstance(error, Error):
                raise FormatError(
                    f"the {call.name} at {label(path)!r} is invalid ({error!r:.200}). "
                    "Copy or download it again"
                ) from None
            raise (named(error, path) if parts else error) from None

    def _failed(
        self, parts: Parts, error: Exception, met: list[Unknown], spent: int
    ) -> Unknown | None:
        """Return the record of a constructor that has failed, unless the file is at fault."""
        self.spend(0)
        if met:
            name, reason = met[0].name, met[0].reason
        elif isinstance(error, UnsupportedError) or self._inside_unknown:
            name, reason = parts.name, f"is not supported: {error}"
        else:
            return None
        return self._meet(Unknown(str(name), reason, parts, self._spent - spent))

    def _parts(self, call: Call, path: Path, depth: int) -> Parts:
        args = tuple([self.build(arg, path, depth) for arg in call.args])
        items = [self.build(item, (*path, at), depth) for at, item in enumerate(call.items)]
        pairs = self._pairs(call.pairs, path, depth) if call.pairs else []
        if type(call.state) is tuple:  # whose positions would mean nothing in a message
            state = tuple([self.build(part, path, depth) for part in call.state])
        else:
            state = self.build(call.state, path, depth)
        return Parts(call.name, args, items, pairs, state, self)

    def _pairs(self, flat: list[Any], path: Path, depth: int) -> list[tuple[Any, Any]]:
        pairs = []
        for raw_key, raw_value in zip(flat[::2], flat[1::2], strict=True):
            start = self._spent
            key = self.build(raw_key, path, depth)
            if isinstance(key, Tensor):  # as in the state of a whole optimizer
                key = self._meet(Unknown("a tensor", f"has a tensor as its key. {self._remedy}"))
            middle = self._spent
            step = f"<{key.name}>" if type(key) is Unknown else key
            pairs.append((key, self.build(raw_value, (*path, step), depth)))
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
    recipe: Callable[[RecipeWriter], Mapping[str, Any]] | None = None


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


class Untensored(Encoder):
    """Encodes what was unpickled, where there can be no tensor."""

    def other(self, value: Any, path: Path) -> Node:
        if isinstance(value, Unknown):
            return unknown_node(value.name, value.reason)
        if not isinstance(value, (*CONTAINERS, set, frozenset, Scalar, Config, functools.partial)):
            kind = type(value).__name__
            return unknown_node(kind, f"has {an(kind)} where only plain values can be")
        return super().other(value, path)

    def _plain_encoder(self) -> Encoder:
        return Untensored()

    def _pairs(self, mapping: Mapping[Any, Any], path: Path) -> list[tuple[Node, Node]]:
        """An entry whose key cannot be read is itself unreadable, under the name of that."""
        pairs: list[tuple[Node, Node]] = []
        for key, item in mapping.items():
            node = self._plain(key, path)
            if type(node) is not str and (found := next(unknowns(node), None)):
                name, reason = unknown_parts(found[1])
                key = f"<{name[1:-1]} {len(pairs)}>"
                while key in mapping:
                    key += "~"
                parts = Parts(name, (), [], [], item, None)  # type: ignore[arg-type]
                node, item = key, Unknown(name[1:-1], reason, parts)
            pairs.append((node, self.encode(item, (*path, key))))
        return pairs


class _Unpickled(Flattened):
    locates = False
    _plain_encoder, _pairs = Untensored._plain_encoder, Untensored._pairs

    def __init__(self, value: Any, source: LocalFile) -> None:
        self._source = source
        self._tensors: dict[int, Tensor] = {}
        self._listed: dict[int, Any] = {}
        super().__init__(value)

    def other(self, value: Any, path: Path) -> Node:
        if isinstance(value, Unknown):
            tensors = {name: self.other(t, (*path, name)) for name, t in self._tensors_in(value)}
            return unknown_node(value.name, value.reason, tensors.items())
        if isinstance(value, slice):  # whose bounds are not integers
            return Untensored().other(value, path)
        if isinstance(value, Tensor):
            return self._tensor(value, path)
        if isinstance(value, Size):
            return SequenceNode("torch.Size", [self.encode(size, path) for size in value])
        if isinstance(value, Whole):
            state = whole(value.kind, value.fields, id, None)
            return self._object(value, state._replace(recipe=value.recipe), path)
        if isinstance(value, np.ndarray):
            if id(value) not in self._tensors:
                view = view_of_array(value)
                buffer = held(view.bytes(), self._source)
                self._tensors[id(value)] = Tensor(View(view.desc, buffer))
            return self._tensor(self._tensors[id(value)], path)
        node = super().other(value, path)
        if isinstance(node, MappingNode) and (odd := next(unknowns(node.metadata), None)):
            return MappingNode(node.type, [*node.items, ("_metadata", odd[1])])  # where it is seen
        return node

    def _tensors_in(self, unknown: Unknown) -> Iterator[tuple[str, Any]]:
        """Yield the tensors in `unknown` that no earlier one has, named as a state dict would."""
        pending: list[tuple[str, Any]] = [("", unknown)]
        counts: dict[str, int] = collections.Counter()
        while pending:
            name, value = pending.pop()
            if isinstance(value, Tensor | np.ndarray):
                counts[name := name or "tensor"] += 1
                yield (name if counts[name] == 1 else f"{name}~{counts[name]}"), value
            elif id(value) not in self._listed and (inside := _inside(value)):
                self._listed[id(value)] = value
                pending += [(_dotted(name, key), part) for key, part in reversed(inside)]


def _dotted(name: str, key: Any) -> str:
    is_named = type(key) is str or (type(key) is int and key.bit_length() < 64)
    if not is_named or key in ("_modules", "_parameters", "_buffers"):
        return name
    return label((f"{name}.{key!s:.200}" if name else key,))[-_MAX_NAME:]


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
            has_keys = isinstance(value, dict | Unknown)
            pending += [p for pair in _inside(value) for p in pair[not has_keys :]][::-1]
    if not found:
        return contents
    fields = {field.name: getattr(contents, field.name) for field in dataclasses.fields(contents)}
    return Pickled(**fields, left_out=tuple(found.values()))


def _inside(value: Any) -> list[tuple[Any, Any]]:
    """Return the parts of what was parsed or built, with their keys or else `None`."""
    if type(value) is Call:
        own = [*value.args, *value.items, *value.pairs, value.state]
        return [] if value.name == PERSISTENT else [(None, part) for part in own]
    if type(value) is Unknown and (parts := value.parts):
        states = parts.state if type(parts.state) is tuple else [parts.state]
        unnamed = [(None, part) for part in (*parts.args, *states)]
        return [*unnamed, *enumerate(parts.items), *parts.pairs]
    if isinstance(value, functools.partial):
        return [*enumerate(value.args), *value.keywords.items()]
    if type(value) is Config:
        return value.items()
    if isinstance(value, Whole | argparse.Namespace | types.SimpleNamespace):
        value = value.fields if isinstance(value, Whole) else vars(value)
    if isinstance(value, dict):
        return list(value.items())
    is_sequence = isinstance(value, list | tuple | set | frozenset | collections.deque)
    return list(enumerate(value)) if is_sequence else []
