"""The check that an object survives being saved and loaded.

It inspects objects by itself, and does not take the walk that `save` makes.
"""

import argparse
import collections
import copy
import enum
import io
import itertools
import os
import pickle
import random
import sys
import tempfile
import types
from collections.abc import Iterator, Mapping, MutableMapping
from typing import Any

import numpy as np

from mmstore.api.load import load
from mmstore.api.save import save
from mmstore.api.transfer import transfer
from mmstore.contents.tree import Path, label
from mmstore.copy.run import on_host
from mmstore.errors import UnsupportedError, an
from mmstore.interop.detect import is_cupy
from mmstore.interop.torch import is_torch
from mmstore.layout.dtypes import DTYPES, Array, native_order
from mmstore.optional import if_imported
from mmstore.state.adapters.objects import has_hidden_state, is_handle
from mmstore.state.registry import registration
from mmstore.tensor.arrays import is_array, source_view
from mmstore.tensor.tensor import Tensor


class _RefusedError(AssertionError, UnsupportedError):
    """An object holds data that cannot be saved. Callers catch one of its bases."""


def assert_round_trips(obj: Any) -> None:
    """Raise `AssertionError` unless `obj` comes back whole from a path and from a pipe.

    What `load` returns must have the same bits, types, strides and ties. Then a deep copy has its
    arrays, numbers and strings changed, and `load(into=)` must bring back every one. Exempt are
    the unmarked settings and non-persistent buffers of torch modules. `obj` is not changed.
    """
    with tempfile.TemporaryDirectory() as folder:
        routes = {"a path": os.path.join(folder, "object.mms"), "a pipe": _Pipe()}
        for route, file in routes.items():
            try:
                save(obj, file, sync=False)
            except UnsupportedError as error:
                raise _RefusedError(str(error)) from None
            problems = list(_loading_problems(obj, load(file)))
            if is_array(obj) or _parts_of(obj) is not None:
                save(obj, file, sync=False)
                problems += _filling_problems(obj, load(file, into=_scrambled_copy(obj)))
            if problems:
                heading = f"{an(type(obj).__qualname__)} does not round-trip through {route}:"
                raise AssertionError("\n  ".join([heading, *problems]))


class _Pipe(io.RawIOBase):
    """A channel that cannot seek, and moves bytes in short pieces of an awkward size."""

    _PIECE = 4093

    def __init__(self) -> None:
        self._held = bytearray()

    def readable(self) -> bool:
        return True

    def writable(self) -> bool:
        return True

    def write(self, data: Any, /) -> int:
        self._held += data[: self._PIECE]
        return min(len(data), self._PIECE)

    def readinto(self, out: Any, /) -> int:
        count = min(len(out), len(self._held), self._PIECE)
        out[:count] = self._held[:count]
        del self._held[:count]
        return count


# What an object really holds.

_SEQUENCES = (list, tuple, collections.deque)
_NAMESPACES = (argparse.Namespace, types.SimpleNamespace)
_NUMPY_RANDOM = (np.random.Generator, np.random.RandomState)


def _is_module(value: Any) -> bool:
    """Return whether `value` is a torch module, without importing torch."""
    return isinstance(value, if_imported("torch.nn", "Module"))


def _marked(module: Any) -> set[str]:
    """Return the ordinary attributes of a torch module that are registered as state."""
    return set(vars(module)) & registration(type(module)).aux


def _has_extra_state(module: Any) -> bool:
    """Return whether a torch module has its own `get_extra_state`."""
    return type(module).get_extra_state is not sys.modules["torch.nn"].Module.get_extra_state


def _has_state_dict(value: Any) -> bool:
    """Return whether the class of `value` has a `state_dict` method."""
    return callable(getattr(type(value), "state_dict", None))


def _is_torch_helper(value: Any) -> bool:
    """Return whether `value` is an optimizer or the like, whose attributes are torch's affair."""
    ours = any(cls.__module__.startswith("torch.") for cls in type(value).__mro__)
    return ours and _has_state_dict(value) and not _is_module(value)


def _is_opaque(value: Any) -> bool:
    """Return whether a leaf holds data that `==` cannot see, as an iterator or a C++ tree does."""
    compares = any("__eq__" in vars(cls) for cls in type(value).__mro__[:-1])
    is_constant = isinstance(value, enum.Enum | None) or type(value).__module__ == "torch"
    return not (compares or is_constant or is_handle(value)) and _parts_of(value) is None


def _is_generator(value: Any) -> bool:
    """Return whether `value` is a random generator of Python, NumPy or torch."""
    return isinstance(value, (*_NUMPY_RANDOM, random.Random, *if_imported("torch", "Generator")))


def _draw(generator: Any) -> Any:
    """Return the next number of a random generator."""
    if isinstance(generator, (*_NUMPY_RANDOM, random.Random)):
        return generator.random()
    return sys.modules["torch"].rand((), generator=generator, device=generator.device).item()


def _parts_of(value: Any) -> dict[Any, Any] | None:
    """Return what `value` really holds, whatever it says of itself, or `None` for a leaf."""
    if is_array(value) or isinstance(value, enum.Enum) or is_handle(value):
        return None
    if _is_torch_helper(value):
        return {"state_dict()": value.state_dict()}
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, _SEQUENCES):
        return dict(enumerate(value))
    if _is_generator(value):
        return {"next draw": _draw(copy.deepcopy(value))}
    if _is_module(value):
        return _module_parts(value)
    standard = type(value).__module__.partition(".")[0] in sys.stdlib_module_names
    if (standard or has_hidden_state(type(value))) and not isinstance(value, _NAMESPACES):
        return None
    state = object.__getstate__(value) if hasattr(value, "__slots__") else None
    parts = {**getattr(value, "__dict__", {}), **(state[1] if isinstance(state, tuple) else {})}
    return parts if parts or hasattr(value, "__dict__") else None


def _module_parts(module: Any) -> dict[Any, Any]:
    machinery, caches = vars(sys.modules["torch.nn"].Module()), module._non_persistent_buffers_set
    parts = {**module._parameters, **module._buffers, **module._modules, **vars(module)}
    if _has_extra_state(module):
        parts["get_extra_state()"] = module.get_extra_state()
    return {key: part for key, part in parts.items() if key not in machinery and key not in caches}


def _elements_of(array: Any) -> Array:
    """Return the values of any array, in its own memory if NumPy can describe that."""
    if isinstance(array, Tensor):
        return np.asarray(array)
    if is_torch(array):
        array = array.dequantize() if array.is_quantized else array.detach().to_dense()
    return on_host(source_view(array)).array()


# A deep copy in which every array, number and string has another value.


def _walk(value: Any, path: Path, seen: dict[int, Any]) -> Iterator[tuple[Path, Any]]:
    """Yield everything that `value` holds, entering each object once."""
    yield path, value
    if id(value) not in seen and (parts := _parts_of(value)) is not None:
        seen[id(value)] = value  # held, so that a temporary's id is not used again
        for key, part in parts.items():
            yield from _walk(part, (*path, key), seen)


def _is_dense(array: Any) -> bool:
    return not is_torch(array) or (str(array.layout) == "torch.strided" and not array.is_quantized)


def _scrambled_copy(original: Any) -> Any:
    """Return the copy. `original` is left as it is."""
    theirs = {id(value): value for _, value in _walk(original, (), {})}
    memo: dict[int, Any] = {}
    for key, value in theirs.items():
        # torch will not deep-copy some tensors, and keeps an expanded one unwritable.
        if is_torch(value) and (value.grad_fn or not _is_dense(value) or 0 in value.stride()):
            clone = value.detach().clone()
            is_parameter = isinstance(value, sys.modules["torch.nn"].Parameter)
            memo[key] = type(value)(clone, value.requires_grad) if is_parameter else clone
    clone = copy.deepcopy(original, memo)
    # What a deep copy still shares with the original is left alone.
    ours = [value for _, value in _walk(clone, (), dict(theirs)) if id(value) not in theirs]
    # All are read before any is written, or tied arrays would be flipped back.
    flips = [(_flipped(_elements_of(a)), a) for a in ours if is_array(a) and _is_dense(a)]
    for values, array in flips:
        transfer(values, array)
    return _scrambled(clone, theirs)


def _flipped(array: Array) -> Array:
    return np.ndarray(array.shape, array.dtype, np.frombuffer(array.tobytes(), np.uint8) ^ 1)


def _scrambled(value: Any, seen: dict[int, Any]) -> Any:
    """Return `value` with other numbers and strings, changed in place wherever it can be."""
    if type(value) in (str, bytes):
        return value + ("?" if isinstance(value, str) else b"?")
    if type(value) in (bool, int):
        return value ^ True
    if type(value) in (float, complex):
        return type(value)(0.5 if value == 0.25 else 0.25)
    if isinstance(value, np.generic) and value.dtype in DTYPES.values():
        return _flipped(np.array(value))[()]
    if isinstance(value, tuple):
        items = [_scrambled(part, seen) for part in value]
        return getattr(value, "_make", type(value))(items)
    if _is_opaque(value) and id(value) not in seen:
        return _spoiled(value)
    if id(value) in seen or _is_torch_helper(value) or (parts := _parts_of(value)) is None:
        return value
    seen[id(value)] = value
    if _is_generator(value):
        _draw(value)
    elif _is_module(value):
        for child in value.children():
            _scrambled(child, seen)
        for key, part in vars(value).items():
            if key in _marked(value) or _is_opaque(part) or _is_generator(part):
                vars(value)[key] = _scrambled(part, seen)
        if _has_extra_state(value):
            value.set_extra_state(_scrambled(copy.deepcopy(value.get_extra_state()), seen))
    else:
        for key, part in parts.items():
            if (new := _scrambled(part, seen)) is part:
                continue
            if isinstance(value, MutableMapping | list | collections.deque):
                value[key] = new
            elif not isinstance(value, Mapping):
                object.__setattr__(value, key, new)  # a frozen dataclass too
    return value


def _spoiled(value: Any) -> Any:
    """Return an opaque leaf in another state, or `None` if there is no way to change it."""
    if isinstance(value, io.BytesIO | io.StringIO):
        value.write(b"?" if isinstance(value, io.BytesIO) else "?")  # type: ignore[arg-type]
    elif isinstance(value, Iterator):
        next(value, None)
    else:
        return None
    return value


# How an object differs from what was loaded, or from the copy that it was loaded into.

# What loads as its own type. Any other object that has parts loads as a dict.
_KEPT = (
    *_SEQUENCES,
    collections.OrderedDict,
    collections.Counter,
    argparse.Namespace,
)


def _bits(array: Array) -> bytes:
    return array.astype(native_order(array.dtype), copy=False).tobytes()


def _difference(old: Any, new: Any) -> str | None:
    """Return how two leaves differ."""
    if is_array(old):
        a, b = _elements_of(old), _elements_of(new)
        if (a.shape, a.dtype.name) != (b.shape, b.dtype.name):
            return f"was {a.dtype.name}{list(a.shape)} and is {b.dtype.name}{list(b.shape)}"
        return None if _bits(a) == _bits(b) else "has other values"
    if isinstance(old, float | complex | np.generic):
        same = np.array(old).tobytes() == np.array(new).tobytes()
    elif _is_opaque(old):  # the pickles are only compared
        return None if pickle.dumps(old) == pickle.dumps(new) else "has other data"
    else:
        same = is_handle(old) or old == new
    return None if same else f"was {old!r} and is {new!r}"


def _may_load_as(old: Any, new: Any, *, in_state: bool) -> bool:
    """Return whether `load` may give `new` for `old`, having no class to rebuild it with."""
    if isinstance(old, Tensor) or (in_state and is_torch(old)):
        return is_array(new) if isinstance(old, Tensor) else is_torch(new)
    if isinstance(old, np.ndarray) or is_cupy(old):
        return type(new) is np.ndarray
    if isinstance(old, tuple) and hasattr(old, "_fields"):
        return bool(getattr(new, "_fields", None) == old._fields)
    if _parts_of(old) is None:
        return type(new) is type(old) or is_handle(old)
    if isinstance(old, collections.defaultdict):  # whose factory may be code
        return type(new) in (collections.defaultdict, dict)
    return type(new) is (type(old) if isinstance(old, _KEPT) or _is_generator(old) else dict)


def _loading_problems(original: Any, loaded: Any) -> Iterator[str]:
    """Yield how `loaded` differs in bits, types, strides and ties."""
    arrays: list[tuple[str, Array, Array]] = []

    def compare(old: Any, new: Any, path: Path, in_state: bool) -> Iterator[str]:
        name = repr(label(path)) if path else "the object"
        if _has_state_dict(old):
            yield from compare(old.state_dict(), new, path, True)
        elif isinstance(old, enum.Enum):
            yield from compare(old.value, new, path, in_state)
        elif not _may_load_as(old, new, in_state=in_state):
            yield f"{name} was {an(type(old).__name__)} and loads as {an(type(new).__name__)}"
        elif (ours := _parts_of(old)) is not None:
            theirs = _parts_of(new) or {}
            if repr(list(ours)) != repr(list(theirs)):
                yield f"{name} had the keys {list(ours)} and loads with {list(theirs)}"
                return
            for (key, part), other in zip(ours.items(), theirs.values(), strict=True):
                yield from compare(part, other, (*path, key), in_state)
        elif difference := _difference(old, new):
            yield f"{name} {difference} after loading"
        elif is_array(old):
            a = _elements_of(old)
            # Blocked, lazy and big-endian arrays are converted, which gives them a new place.
            if a.dtype.isnative and np.may_share_memory(a, _elements_of(old)):
                arrays.append((name, a, _elements_of(new)))

    yield from compare(original, loaded, (), False)
    for name, a, b in arrays:
        dense = a.transpose(np.argsort(a.strides)).flags.f_contiguous
        if dense and any(
            n > 1 and s != t for n, s, t in zip(a.shape, a.strides, b.strides, strict=True)
        ):
            yield f"{name} had the strides {a.strides} and loads with {b.strides}"
    for (one, a, b), (other, c, d) in itertools.combinations(arrays, 2):
        if (shared := np.shares_memory(a, c)) != np.shares_memory(b, d):
            yield f"{one} and {other} {'no longer' if shared else 'now'} share memory"


def _filling_problems(original: Any, filled: Any) -> Iterator[str]:
    """Yield what loading into a scrambled copy did not bring back."""
    seen: dict[tuple[int, int], object] = {}

    def compare(old: Any, new: Any, path: Path) -> Iterator[str]:
        name = repr(label(path)) if path else "the object"
        if type(old) is not type(new) and not _is_alike(old, new):
            yield f"{name} was {an(type(old).__name__)} and is {an(type(new).__name__)}"
        elif (ours := _parts_of(old)) is None:
            if difference := _difference(old, new):
                yield f"{name} {difference}"
        elif (id(old), id(new)) not in seen:
            seen[id(old), id(new)] = old, new
            theirs = _parts_of(new) or {}
            # An object may gain attributes, as when one was only its class's default before.
            if not (
                ours.keys() <= theirs.keys() and (_has_state_dict(old) or len(ours) == len(theirs))
            ):
                yield f"{name} had the keys {list(ours)} and has {list(theirs)}"
                return
            for key, part in ours.items():
                yield from compare(part, theirs[key], (*path, key))

    for problem in compare(original, filled, ()):
        yield f"{problem} after loading into a changed copy, so it is not saved or not restored"


def _is_alike(old: Any, new: Any) -> bool:
    """Return whether `new` is the copy that `_scrambled_copy` or `load` makes of an array."""
    return isinstance(old, Tensor | np.ndarray) and type(new) is np.ndarray
