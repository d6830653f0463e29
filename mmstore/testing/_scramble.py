"""A deep copy in which every array, number and string has another value."""

import collections
import copy
import datetime
import decimal
import enum
import fractions
import io
import operator
import pathlib
import sys
import uuid
from collections.abc import Iterator, Mapping, MutableMapping
from typing import Any

import numpy as np

from mmstore.api.transfer import transfer
from mmstore.contents.configs import config_like, is_config
from mmstore.contents.text_arrays import is_text_array
from mmstore.contents.tree import Path
from mmstore.interop.detect import is_jax
from mmstore.interop.torch import is_torch
from mmstore.layout.dtypes import DTYPES, Array
from mmstore.optional import if_imported
from mmstore.state.adapters.torch_subclass import remade
from mmstore.testing._parts import (
    draw,
    elements_of,
    has_extra_state,
    is_any_array,
    is_composite,
    is_generator,
    is_key,
    is_module,
    is_nnx_module,
    is_opaque,
    is_torch_helper,
    is_variable,
    marked,
    parts_of,
)

# Two values of each type, of which at least one differs from any given.
_PAIRS: dict[type, list[Any]] = {
    datetime.date: [datetime.date.min, datetime.date.max],
    datetime.datetime: [datetime.datetime.min, datetime.datetime.max],
    uuid.UUID: [uuid.UUID(int=1), uuid.UUID(int=2)],
    **{
        kind: [kind(1), kind(2)]
        for kind in (datetime.time, datetime.timedelta, decimal.Decimal, fractions.Fraction)
    },
}


def _walk(value: Any, path: Path, seen: dict[int, Any]) -> Iterator[tuple[Path, Any]]:
    """Yield everything that `value` holds, entering each object once."""
    yield path, value
    if is_composite(value) and not is_torch(value):
        return  # a deep copy of prepacked weights shares their biases with the original
    if id(value) not in seen and (parts := parts_of(value)) is not None:
        seen[id(value)] = value  # held, so that a temporary's id is not used again
        for key, part in parts.items():
            yield from _walk(part, (*path, key), seen)


def _is_dense(array: Any) -> bool:
    return not is_torch(array) or (str(array.layout) == "torch.strided" and not array.is_quantized)


def _values_of(array: Any) -> Any:
    """Return the stored values of a sparse tensor, or else `array`."""
    if not (is_torch(array) and "sparse" in str(array.layout)):
        return array
    return array.detach()._values() if array.is_sparse else array.detach().values()


def scrambled_copy(original: Any) -> Any:
    """Return the copy. `original` is left as it is."""
    theirs = {id(value): value for _, value in _walk(original, (), {})}
    memo: dict[int, Any] = {}
    for key, value in reversed(theirs.items()):  # a wrapper after the tensors in it
        # torch will not deep-copy some tensors, and keeps an expanded one unwritable.
        if is_torch(value) and is_composite(value):
            memo[key] = new = remade(value, lambda part: copy.deepcopy(part, memo))
            vars(new).update(copy.deepcopy(vars(value), memo))
            new.requires_grad_(value.requires_grad)
        elif is_torch(value) and (value.grad_fn or not _is_dense(value) or 0 in value.stride()):
            clone = value.detach().clone()
            is_parameter = isinstance(value, sys.modules["torch.nn"].Parameter)
            memo[key] = type(value)(clone, value.requires_grad) if is_parameter else clone
        elif is_variable(value):  # which hands `__deepcopy__` on to its array
            memo[key] = sys.modules["jax"].tree.map(copy.deepcopy, value)
    clone = copy.deepcopy(original, memo)
    # What a deep copy still shares with the original is left alone.
    ours = [value for _, value in _walk(clone, (), dict(theirs)) if id(value) not in theirs]
    # All are read before any is written, or tied arrays would be flipped back.
    arrays = [_values_of(a) for a in ours if is_any_array(a) and not is_jax(a)]
    flips = [(_flipped(elements_of(a)), a) for a in arrays if _is_dense(a)]
    for values, array in flips:
        transfer(values, array)
    return _scrambled(clone, theirs)


def _flipped(array: Array) -> Array:
    return np.ndarray(array.shape, array.dtype, np.frombuffer(array.tobytes(), np.uint8) ^ 1)


def _flipped_jax(array: Any) -> Any:
    jax, values = sys.modules["jax"], _flipped(elements_of(array))
    if is_key(array):
        values = jax.random.wrap_key_data(values, impl=jax.random.key_impl(array))
    return jax.device_put(values, array.sharding if array.committed else None)


def _other_scalar(value: Any) -> Any:
    """Return another value of the same type, or `value` if it is no number, string or the like."""
    kind = type(value)
    if kind in (str, bytes):
        return value + ("?" if kind is str else b"?")
    if kind is bytearray:
        return value + b"?"
    if kind in (set, frozenset):
        return value ^ {next(iter(value), "?")}
    if isinstance(value, enum.Enum):
        return next((member for member in kind if member is not value), value)
    if kind in (bool, int):
        return value ^ True
    if kind in (float, complex):
        return kind(0.5 if value == 0.25 else 0.25)
    if isinstance(value, np.generic) and (
        value.dtype.kind in "Mm" or value.dtype in DTYPES.values()
    ):
        return _flipped(np.array(value))[()]
    if is_text_array(value):
        if value.dtype.kind in "Mm":
            return _flipped(value)
        return np.where(value == np.full_like(value, "?"), "!", "?").astype(value.dtype)
    if isinstance(value, pathlib.PurePath):
        return value / "?"
    return next((other for other in _PAIRS.get(kind, ()) if repr(other) != repr(value)), value)


def _scrambled(value: Any, seen: dict[int, Any], settings: bool = True) -> Any:
    """Return `value` with other JAX arrays, changed in place wherever it can be.

    With `settings`, its numbers and strings change too.
    """
    if is_jax(value):
        return _flipped_jax(value)
    if settings and (other := _other_scalar(value)) is not value:
        return other
    if isinstance(value, tuple):
        items = [_scrambled(part, seen, settings) for part in value]
        is_same = all(map(operator.is_, items, value))
        return value if is_same else getattr(value, "_make", type(value))(items)
    if is_opaque(value) and id(value) not in seen:
        return _spoiled(value) if settings else value
    is_sealed = is_torch_helper(value) or is_composite(value)
    if id(value) in seen or is_sealed or (parts := parts_of(value)) is None:
        return value
    seen[id(value)] = value
    if is_generator(value):
        draw(value)
    elif is_module(value):
        _scramble_module(value, parts, seen)
    elif is_variable(value):
        value.set_raw_value(_scrambled(parts["value"], seen))
    elif is_config(value):  # which may be read-only
        changed = {key: _scrambled(part, seen, settings) for key, part in parts.items()}
        sequence = tuple if type(value).__name__ == "TupleConfig" else list
        return config_like(
            value, changed if isinstance(value, Mapping) else sequence(changed.values())
        )
    elif isinstance(value, if_imported("flax.core", "FrozenDict")):
        return value.copy({key: _scrambled(part, seen, settings) for key, part in parts.items()})
    else:
        for key, part in parts.items():
            new = _scrambled(part, seen, settings and not is_nnx_module(value))
            if new is part:
                continue
            if is_nnx_module(value):
                vars(value)[key] = new
            elif isinstance(value, MutableMapping | list | collections.deque):
                value[key] = new
            elif not isinstance(value, Mapping):
                object.__setattr__(value, key, new)  # a frozen dataclass too
    return value


def _scramble_module(module: Any, parts: dict[Any, Any], seen: dict[int, Any]) -> None:
    for child in module.children():
        _scrambled(child, seen)
    for key, part in vars(module).items():
        if key in parts and (key in marked(module) or is_opaque(part) or is_generator(part)):
            vars(module)[key] = _scrambled(part, seen)
    if has_extra_state(module):
        module.set_extra_state(_scrambled(copy.deepcopy(module.get_extra_state()), seen))


def _spoiled(value: Any) -> Any:
    """Return an opaque leaf in another state, or `None` if there is no way to change it."""
    if isinstance(value, io.BytesIO | io.StringIO):
        value.write(b"?" if isinstance(value, io.BytesIO) else "?")  # type: ignore[arg-type]
    elif isinstance(value, Iterator):
        next(value, None)
    else:
        return None
    return value
