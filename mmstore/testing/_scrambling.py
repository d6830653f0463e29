"""A deep copy in which every array, number and string has another value."""

import collections
import copy
import io
import sys
from collections.abc import Iterator, Mapping, MutableMapping
from typing import Any

import numpy as np

from mmstore.api.transfers import transfer
from mmstore.layout.dtypes import DTYPES, Array
from mmstore.memory.exchange import is_array
from mmstore.memory.structure import Path
from mmstore.memory.torch_exchange import is_torch
from mmstore.testing._inspecting import (
    draw,
    elements_of,
    has_extra_state,
    is_generator,
    is_module,
    is_opaque,
    is_torch_helper,
    marked,
    parts_of,
)


def _walk(value: Any, path: Path, seen: dict[int, Any]) -> Iterator[tuple[Path, Any]]:
    """Yield everything that `value` holds, entering each object once."""
    yield path, value
    if id(value) not in seen and (parts := parts_of(value)) is not None:
        seen[id(value)] = value  # held, so that a temporary's id is not used again
        for key, part in parts.items():
            yield from _walk(part, (*path, key), seen)


def _is_dense(array: Any) -> bool:
    return not is_torch(array) or (str(array.layout) == "torch.strided" and not array.is_quantized)


def scrambled_copy(original: Any) -> Any:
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
    flips = [(_flipped(elements_of(a)), a) for a in ours if is_array(a) and _is_dense(a)]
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
    if is_opaque(value) and id(value) not in seen:
        return _spoiled(value)
    if id(value) in seen or is_torch_helper(value) or (parts := parts_of(value)) is None:
        return value
    seen[id(value)] = value
    if is_generator(value):
        draw(value)
    elif is_module(value):
        for child in value.children():
            _scrambled(child, seen)
        for key, part in vars(value).items():
            if key in marked(value) or is_opaque(part) or is_generator(part):
                vars(value)[key] = _scrambled(part, seen)
        if has_extra_state(value):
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
