"""Hypothesis strategies, and a check that an object survives being saved and loaded."""

import argparse
import collections
import copy
import enum
import io
import itertools
import math
import os
import random
import string
import sys
import tempfile
import types
from collections.abc import Iterator, Mapping, MutableMapping
from typing import Any

import numpy as np
from hypothesis import strategies as st

from mmstore.api.repack import zeros
from mmstore.api.transfers import load, save, transfer
from mmstore.layout.desc import Desc
from mmstore.layout.dtypes import DTYPES, Array, native_order
from mmstore.memory.copying import on_host
from mmstore.memory.exchange import is_array, source_view
from mmstore.memory.frameworks import is_cupy
from mmstore.memory.structure import Path, label
from mmstore.memory.tensor import Tensor
from mmstore.memory.torch_exchange import is_torch

__all__ = ["assert_round_trips", "descs", "networks", "tensors"]

_SHAPES = st.lists(st.sampled_from([1, 2, 3, 4, 5, 7, 0]), max_size=4).map(tuple)
_DTYPES = st.sampled_from(list(DTYPES))
_DESCS = st.deferred(lambda: descs())
_TENSORS = st.deferred(lambda: tensors())
_KEYS = st.sampled_from(["w", "b", "w/b", "", "1", 1]) | st.text(max_size=4) | st.integers()
_VALUES = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(),
    st.floats(),
    st.complex_numbers(),
    st.text(max_size=8),
    st.binary(max_size=8),
)

_SEQUENCES = (list, tuple, collections.deque)
_NAMESPACES = (argparse.Namespace, types.SimpleNamespace)
_NUMPY_RANDOM = (np.random.Generator, np.random.RandomState)
# What loads as its own type. Any other object that has parts loads as a dict.
_KEPT = (
    *_SEQUENCES,
    *_NUMPY_RANDOM,
    random.Random,
    collections.OrderedDict,
    collections.Counter,
    argparse.Namespace,
)


def descs(
    *,
    shapes: st.SearchStrategy[tuple[int, ...]] = _SHAPES,
    dtypes: st.SearchStrategy[Any] = _DTYPES,
) -> st.SearchStrategy[Desc]:
    """Draw row-major, permuted, blocked and strided layouts. No two elements share memory."""
    return shapes.flatmap(lambda shape: st.builds(Desc, st.just(shape), dtypes, _layouts(shape)))


def tensors(*, descs: st.SearchStrategy[Desc] = _DESCS) -> st.SearchStrategy[Tensor]:
    """Draw writable tensors of arbitrary bits, so floats include NaNs. Padding and gaps are 0."""
    return st.builds(_filled, descs, st.integers(0, 2**32))


def networks(
    *,
    tensors: st.SearchStrategy[Tensor] = _TENSORS,
    max_leaves: int = 8,
) -> st.SearchStrategy[dict[Any, Any]]:
    """Draw dicts that nest dicts, lists and tuples of arrays and plain values.

    An array is a NumPy array, or a `Tensor` if it is blocked. Some are tied, and some overlap.
    """

    def nest(parts: st.SearchStrategy[Any]) -> st.SearchStrategy[Any]:
        lists = st.lists(parts, max_size=3)
        return st.dictionaries(_KEYS, parts, max_size=3) | lists | lists.map(tuple)

    def around(bases: list[Tensor]) -> st.SearchStrategy[dict[Any, Any]]:
        arrays = st.sampled_from([alias for base in bases for alias in _aliases(base)])
        parts = arrays | st.recursive(arrays | _VALUES, nest, max_leaves=max_leaves)
        return st.dictionaries(_KEYS, parts, min_size=2, max_size=5)

    return st.lists(tensors, min_size=1, max_size=3).flatmap(around)


def assert_round_trips(obj: Any) -> None:
    """Raise `AssertionError` unless `obj` comes back whole from a path and from a pipe.

    What `load` returns must have the same bits, types, strides and ties. Then a deep copy has its
    arrays, numbers and strings changed, and `load(into=)` must bring back every one. Exempt are
    the plain attributes and non-persistent buffers of torch modules. `obj` is not changed.
    """
    with tempfile.TemporaryDirectory() as folder:
        routes = {"a path": os.path.join(folder, "object.mms"), "a pipe": _Pipe()}
        for route, file in routes.items():
            save(obj, file, sync=False)
            problems = list(_loading_problems(obj, load(file)))
            if is_array(obj) or _parts(obj) is not None:
                save(obj, file, sync=False)
                problems += _filling_problems(obj, load(file, into=_scrambled_copy(obj)))
            if problems:
                heading = f"a {type(obj).__qualname__} does not round-trip through {route}:"
                raise AssertionError("\n  ".join([heading, *problems]))


@st.composite
def _layouts(draw: st.DrawFn, shape: tuple[int, ...]) -> str | tuple[int, ...] | None:
    form = draw(st.sampled_from(["row-major", "permuted", "strided", "blocked"]))
    if not shape or form == "row-major":
        return None
    order = draw(st.permutations(range(len(shape))))
    letters = string.ascii_lowercase[:12]  # a tag has no more
    if form == "strided" or len(shape) > len(letters):
        strides, step = [0] * len(shape), draw(st.integers(1, 2))
        for axis in order:
            strides[axis] = step * draw(st.sampled_from([1, -1]))
            step = step * max(1, shape[axis]) + draw(st.integers(0, 2))
        return tuple(strides)
    block = st.tuples(st.sampled_from([2, 3, 4, 8, 16]), st.sampled_from(order))
    blocks = draw(st.lists(block, min_size=1, max_size=3)) if form == "blocked" else []
    blocked = {axis for _, axis in blocks}
    outer = "".join(letters[a].upper() if a in blocked else letters[a] for a in order)
    return outer + "".join(f"{size}{letters[axis]}" for size, axis in blocks)


def _filled(desc: Desc, seed: int) -> Tensor:
    nbytes = math.prod(desc.shape) * desc.dtype.itemsize
    limit = 2 if desc.dtype.kind == "b" else 256
    tensor = zeros(desc)
    bits = np.random.default_rng(seed).integers(0, limit, nbytes, np.uint8)
    tensor[...] = np.ndarray(desc.shape, desc.dtype, bits)
    return tensor


def _aliases(tensor: Tensor) -> list[Any]:
    if tensor.desc.blocks:
        return [tensor]
    array = tensor.numpy()
    return [array, array.T, *([array[1:], array[::-2]] if array.ndim else [])]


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


def _is_module(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch.nn"), "Module", ()))


def _has_extra_state(module: Any) -> bool:
    return type(module).get_extra_state is not sys.modules["torch.nn"].Module.get_extra_state


def _has_state_dict(value: Any) -> bool:
    return callable(getattr(type(value), "state_dict", None))


def _is_torch_helper(value: Any) -> bool:
    """Return whether `value` is an optimizer or the like, whose attributes are torch's affair."""
    ours = any(cls.__module__.startswith("torch.") for cls in type(value).__mro__)
    return ours and _has_state_dict(value) and not _is_module(value)


def _is_handle(value: Any) -> bool:
    """Return whether a leaf is code, a logger or the like, which has no value to compare."""
    compares = any("__eq__" in vars(cls) for cls in type(value).__mro__[:-1])
    return callable(value) or not (compares or isinstance(value, enum.Enum | None))


def _parts(value: Any) -> dict[Any, Any] | None:
    """Return what `value` really holds, whatever it says of itself, or `None` for a leaf."""
    if is_array(value) or isinstance(value, type | enum.Enum | np.ufunc):
        return None
    if _is_torch_helper(value):
        return {"state_dict()": value.state_dict()}
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, _SEQUENCES):
        return dict(enumerate(value))
    if isinstance(value, (*_NUMPY_RANDOM, random.Random)):
        return {"next draw": copy.deepcopy(value).random()}
    standard = type(value).__module__.partition(".")[0] in sys.stdlib_module_names
    if standard and not isinstance(value, _NAMESPACES):
        return None
    state = object.__getstate__(value) if hasattr(value, "__slots__") else None
    parts = {**getattr(value, "__dict__", {}), **(state[1] if isinstance(state, tuple) else {})}
    if _is_module(value):
        return _module_parts(value)
    return parts if parts or hasattr(value, "__dict__") else None


def _module_parts(module: Any) -> dict[Any, Any]:
    machinery, caches = vars(sys.modules["torch.nn"].Module()), module._non_persistent_buffers_set
    parts = {**module._parameters, **module._buffers, **module._modules, **vars(module)}
    if _has_extra_state(module):
        parts["get_extra_state()"] = module.get_extra_state()
    return {key: part for key, part in parts.items() if key not in machinery and key not in caches}


def _walk(value: Any, path: Path, seen: dict[int, Any]) -> Iterator[tuple[Path, Any]]:
    """Yield everything that `value` holds, entering each object once."""
    yield path, value
    if id(value) not in seen and (parts := _parts(value)) is not None:
        seen[id(value)] = value  # held, so that a temporary's id is not used again
        for key, part in parts.items():
            yield from _walk(part, (*path, key), seen)


def _elements(array: Any) -> Array:
    """Return the values of any array, in its own memory if NumPy can describe that."""
    if isinstance(array, Tensor):
        return np.asarray(array)
    if is_torch(array):
        array = array.dequantize() if array.is_quantized else array.detach().to_dense()
    return on_host(source_view(array)).array()


def _bits(array: Array) -> bytes:
    return array.astype(native_order(array.dtype), copy=False).tobytes()


def _difference(old: Any, new: Any) -> str | None:
    """Return how two leaves differ."""
    if is_array(old):
        a, b = _elements(old), _elements(new)
        if (a.shape, a.dtype.name) != (b.shape, b.dtype.name):
            return f"was {a.dtype.name}{list(a.shape)} and is {b.dtype.name}{list(b.shape)}"
        return None if _bits(a) == _bits(b) else "has other values"
    if isinstance(old, float | complex | np.generic):
        same = np.array(old).tobytes() == np.array(new).tobytes()
    else:
        same = _is_handle(old) or old == new
    return None if same else f"was {old!r} and is {new!r}"


def _may_load_as(old: Any, new: Any, *, in_state: bool) -> bool:
    """Return whether `load` may give `new` for `old`, having no class to rebuild it with."""
    if isinstance(old, Tensor) or (in_state and is_torch(old)):
        return is_array(new) if isinstance(old, Tensor) else is_torch(new)
    if isinstance(old, np.ndarray) or is_cupy(old):
        return type(new) is np.ndarray
    if isinstance(old, tuple) and hasattr(old, "_fields"):
        return bool(getattr(new, "_fields", None) == old._fields)
    if _parts(old) is None:
        return type(new) is type(old) or _is_handle(old)
    return type(new) is (type(old) if isinstance(old, _KEPT) else dict)


def _loading_problems(original: Any, loaded: Any) -> Iterator[str]:
    arrays: list[tuple[str, Array, Array]] = []

    def compare(old: Any, new: Any, path: Path, in_state: bool) -> Iterator[str]:
        name = repr(label(path)) if path else "the object"
        if _has_state_dict(old):
            yield from compare(old.state_dict(), new, path, True)
        elif isinstance(old, enum.Enum):
            yield from compare(old.value, new, path, in_state)
        elif not _may_load_as(old, new, in_state=in_state):
            yield f"{name} was a {type(old).__name__} and loads as a {type(new).__name__}"
        elif (ours := _parts(old)) is not None:
            theirs = _parts(new) or {}
            if repr(list(ours)) != repr(list(theirs)):
                yield f"{name} had the keys {list(ours)} and loads with {list(theirs)}"
                return
            for (key, part), other in zip(ours.items(), theirs.values(), strict=True):
                yield from compare(part, other, (*path, key), in_state)
        elif difference := _difference(old, new):
            yield f"{name} {difference} after loading"
        elif is_array(old):
            a = _elements(old)
            # Blocked, lazy and big-endian arrays are converted, which gives them a new place.
            if a.dtype.isnative and np.may_share_memory(a, _elements(old)):
                arrays.append((name, a, _elements(new)))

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
    seen: dict[tuple[int, int], object] = {}

    def compare(old: Any, new: Any, path: Path) -> Iterator[str]:
        name = repr(label(path)) if path else "the object"
        if type(old) is not type(new) and not _is_alike(old, new):
            yield f"{name} was a {type(old).__name__} and is a {type(new).__name__}"
        elif (ours := _parts(old)) is None:
            if difference := _difference(old, new):
                yield f"{name} {difference}"
        elif (id(old), id(new)) not in seen:
            seen[id(old), id(new)] = old, new
            theirs = _parts(new) or {}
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


def _is_dense(array: Any) -> bool:
    return not is_torch(array) or (str(array.layout) == "torch.strided" and not array.is_quantized)


def _scrambled_copy(original: Any) -> Any:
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
    flips = [(_flipped(_elements(a)), a) for a in ours if is_array(a) and _is_dense(a)]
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
    if id(value) in seen or _is_torch_helper(value) or (parts := _parts(value)) is None:
        return value
    seen[id(value)] = value
    if isinstance(value, (*_NUMPY_RANDOM, random.Random)):
        value.random()
    elif _is_module(value):
        for child in value.children():
            _scrambled(child, seen)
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
