"""The constructors for Python's own data types."""

import argparse
import collections
import pathlib
import random
import types
from collections.abc import Callable
from typing import Any

from mmstore.errors import FormatError
from mmstore.formats.unpickling.building import Constructor, Parts, Table, plain, typed
from mmstore.formats.unpickling.parsing import Span

_MAX_COLLISIONS = 256
_FACTORIES: dict[str | None, Any] = {
    **{f"builtins.{kind.__name__}": kind for kind in (bool, int, float, str)},
    **{f"builtins.{kind.__name__}": kind for kind in (list, tuple, set, frozenset, dict)},
    **{f"collections.{n}": getattr(collections, n) for n in ("deque", "OrderedDict", "Counter")},
    "builtins.long": int,
    "builtins.unicode": str,
}

# Every argument's type is checked before a built-in sees it: `bytearray(n)` allocates, and
# `set(range(n))` counts.


def mapping(kind: type[Any]) -> Constructor:
    """Return the constructor for a dict of this `kind`."""

    def construct(parts: Parts) -> Any:
        (start,) = parts.args or ({},)
        if isinstance(start, list):  # Python 2 gave an OrderedDict a list of pairs
            start = _dict([tuple(typed(pair, list, tuple)) for pair in start])
        made, state = kind({**typed(start, dict), **_dict(parts.pairs)}), parts.state
        if kind is collections.OrderedDict and "_metadata" in (state := attributes(parts)):
            made._metadata = state.pop("_metadata")
        if state:
            parts.builder.dropped.append(state)
        return made

    return construct


def _dict(pairs: list[tuple[Any, ...]]) -> dict[Any, Any]:
    if len(pairs) > _MAX_COLLISIONS:
        _check_hashes([pair[0] for pair in pairs])
    return dict(pairs)


def _check_hashes(keys: list[Any]) -> None:
    """Numbers hash alike in every process, and n keys of one hash take n * n steps to insert."""
    if max(collections.Counter(map(hash, keys)).values()) > _MAX_COLLISIONS:
        raise FormatError(f"more than the limit of {_MAX_COLLISIONS} of its keys have one hash")


def attributes(parts: Parts) -> dict[str, Any]:
    """Return the state of an object that has only attributes."""
    return {typed(name, str): value for name, value in typed(parts.state or {}, dict).items()}


def _collection(kind: Callable[[Any], Any]) -> Constructor:
    def construct(parts: Parts) -> Any:
        (start,) = parts.args or ((),)
        items = [*typed(start, list, tuple), *parts.items]
        if kind in (set, frozenset) and len(items) > _MAX_COLLISIONS:
            _check_hashes(items)
        return kind(items)

    return construct


def _default_dict(parts: Parts) -> Any:
    (name,) = parts.args or (None,)
    return collections.defaultdict(_FACTORIES.get(name), _dict(parts.pairs))


def _deque(parts: Parts) -> Any:
    start, limit = (*parts.args, None)[:2] if parts.args else ((), None)
    return collections.deque([*typed(start, list, tuple), *parts.items], limit)


def _namespace(kind: type[Any]) -> Constructor:
    def construct(parts: Parts) -> Any:
        made = kind()
        vars(made).update(attributes(parts))
        return made

    return construct


def _bytes(value: Any = b"", encoding: Any = "latin1") -> Any:
    if isinstance(value, str) and encoding in ("latin1", "latin-1"):
        return value.encode("latin1")
    return typed(value, bytes, Span)


def _bytearray(*args: Any) -> Any:
    value = _bytes(*args)
    return value if isinstance(value, Span) else bytearray(value)


def _random(parts: Parts) -> random.Random:
    made = random.Random(0)
    made.setstate(typed(parts.state, tuple))
    return made


def _range(*bounds: Any) -> range:
    return range(*[typed(bound, int) for bound in bounds])


def _path(source: type[pathlib.PurePath], target: type[pathlib.PurePath]) -> Constructor:
    return plain(lambda *parts: target(source(*parts).as_posix()))


_PATHS = {
    "PosixPath": _path(pathlib.PurePosixPath, pathlib.Path),
    "WindowsPath": _path(pathlib.PureWindowsPath, pathlib.Path),
    "PurePosixPath": _path(pathlib.PurePosixPath, pathlib.PurePosixPath),
    "PureWindowsPath": _path(pathlib.PureWindowsPath, pathlib.PurePosixPath),
}

TABLE = Table(
    {
        "builtins.dict": mapping(dict),
        "builtins.list": _collection(list),
        "builtins.tuple": _collection(tuple),
        "builtins.set": _collection(set),
        "builtins.frozenset": _collection(frozenset),
        "builtins.bytes": plain(_bytes),
        "builtins.bytearray": plain(_bytearray),
        "builtins.complex": plain(complex),
        "builtins.slice": plain(slice),
        "builtins.range": plain(_range),
        "builtins.xrange": plain(_range),
        "_codecs.encode": plain(_bytes),  # how protocols before 3 spell bytes
        "collections.OrderedDict": mapping(collections.OrderedDict),
        "collections.Counter": mapping(collections.Counter),
        "collections.defaultdict": _default_dict,
        "collections.deque": _deque,
        "argparse.Namespace": _namespace(argparse.Namespace),
        "types.SimpleNamespace": _namespace(types.SimpleNamespace),
        "random.Random": _random,
        **{f"pathlib.{name}": path for name, path in _PATHS.items()},
        **{f"pathlib._local.{name}": path for name, path in _PATHS.items()},  # Python 3.13
    },
    # What a defaultdict may have as its factory.
    {
        f"builtins.{name}": f"builtins.{name}"
        for name in ("bool", "float", "int", "long", "str", "unicode")
    },
)
