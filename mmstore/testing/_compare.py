"""How an object differs from what was loaded, or from the copy that it was loaded into."""

import argparse
import collections
import datetime
import decimal
import enum
import itertools
import pickle
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from mmstore.contents.configs import is_config
from mmstore.contents.summary import value_text
from mmstore.contents.text_arrays import is_text_array
from mmstore.contents.tree import Path, label
from mmstore.errors import an, listing
from mmstore.interop.detect import is_cupy, is_jax
from mmstore.interop.torch import is_torch
from mmstore.layout.dtypes import Array, native_order
from mmstore.state.adapters.objects import is_handle
from mmstore.tensor.arrays import is_array
from mmstore.tensor.tensor import Tensor
from mmstore.testing._parts import (
    SEQUENCES,
    elements_of,
    has_state_dict,
    is_any_array,
    is_generator,
    is_key,
    is_opaque,
    parts_of,
    saved_form,
)

# What loads as its own type. Any other object that has parts loads as a dict.
_KEPT = (
    *SEQUENCES,
    collections.OrderedDict,
    collections.Counter,
    argparse.Namespace,
)


def _bits(array: Array) -> bytes:
    return array.astype(native_order(array.dtype), copy=False).tobytes()


def _other_values(old: Array, new: Array) -> str:
    a, b = (np.frombuffer(_bits(array), np.uint8).reshape(old.size, -1) for array in (old, new))
    changed = np.flatnonzero((a != b).any(axis=1))
    first = tuple(map(int, np.unravel_index(changed[0], old.shape)))
    where = f"in {len(changed):,} of {old.size:,} places ({list(first)} " if first else "(it "
    return f"has other values {where}was {old[first]!s} and is {new[first]!s})"


def _other_keys(old: dict[Any, Any], new: dict[Any, Any]) -> str:
    lost, gained = ([key for key in a if key not in b] for a, b in ((old, new), (new, old)))
    changes = [
        f"{how} the keys {listing(k)}" for how, k in (("lost", lost), ("gained", gained)) if k
    ]
    return " and ".join(changes) or f"had the keys {list(old)} and has {list(new)}"


def _difference(old: Any, new: Any) -> str | None:
    """Return how two leaves differ."""
    if is_any_array(old):
        if (is_key(old) or is_key(new)) and old.dtype != new.dtype:
            return f"was of type {old.dtype} and is of type {new.dtype}"
        a, b = elements_of(old), elements_of(new)
        if (a.shape, a.dtype.name) != (b.shape, b.dtype.name):
            return f"was {a.dtype.name}{list(a.shape)} and is {b.dtype.name}{list(b.shape)}"
        return None if _bits(a) == _bits(b) else _other_values(a, b)
    if isinstance(old, float | complex | np.generic):
        same = np.array(old).tobytes() == np.array(new).tobytes()
    elif is_text_array(old):
        same = (old.dtype, old.shape, repr(old.tolist())) == (
            new.dtype,
            new.shape,
            repr(new.tolist()),
        )
    elif isinstance(old, decimal.Decimal | datetime.datetime | datetime.time):
        same = repr(old) == repr(new)  # equal ones may differ in their digits or their zone
    elif is_opaque(old):  # the pickles are only compared
        return None if pickle.dumps(old) == pickle.dumps(new) else "has other data"
    else:
        same = is_handle(old) or old == new
    return None if same else f"was {value_text(old)} and is {value_text(new)}"


def _may_load_as(old: Any, new: Any, *, in_state: bool) -> bool:
    """Return whether `load` may give `new` for `old`, having no class to rebuild it with."""
    if isinstance(old, Tensor) or (in_state and is_torch(old)):
        return is_array(new) if isinstance(old, Tensor) else is_torch(new)
    if is_jax(old):
        return is_jax(new)
    if isinstance(old, np.ndarray) or is_cupy(old):
        return type(new) is np.ndarray
    if isinstance(old, tuple) and hasattr(old, "_fields"):
        return bool(getattr(new, "_fields", None) == old._fields)
    if parts_of(old) is None:
        return type(new) is type(old) or is_handle(old)
    if isinstance(old, collections.defaultdict):  # whose factory may be code
        return type(new) in (collections.defaultdict, dict)
    is_kept = isinstance(old, _KEPT) or is_generator(old) or is_config(old)
    return type(new) is type(old) or (type(new) is dict and not is_kept)


def loading_problems(original: Any, loaded: Any) -> Iterator[str]:
    """Yield how `loaded` differs in bits, types, strides and ties."""
    arrays: list[tuple[str, Array, Array]] = []

    def compare(old: Any, new: Any, path: Path, in_state: bool) -> Iterator[str]:
        name = repr(label(path)) if path else "the object"
        if (form := saved_form(old)) is not old:
            yield from compare(form, new, path, in_state or has_state_dict(old))
        elif isinstance(old, enum.Enum):
            yield from compare(old.value, new, path, in_state)
        elif not _may_load_as(old, new, in_state=in_state):
            yield f"{name} was {an(type(old).__name__)} and loads as {an(type(new).__name__)}"
        elif (ours := parts_of(old)) is not None:
            theirs = parts_of(new) or {}
            if not (isinstance(old, (Mapping, *SEQUENCES)) or is_config(old)):
                # Attributes have no order, and Python's own are not saved.
                ours = {k: ours[k] for k in sorted(ours) if not k.startswith("__") or k in theirs}
                theirs = dict(sorted(theirs.items()))
            if repr(list(ours)) != repr(list(theirs)):
                yield f"{name} {_other_keys(ours, theirs)} after loading"
                return
            for (key, part), other in zip(ours.items(), theirs.values(), strict=True):
                yield from compare(part, other, (*path, key), in_state)
        elif difference := _difference(old, new):
            yield f"{name} {difference} after loading"
        elif is_array(old) and is_any_array(old):
            a = elements_of(old)
            # Blocked, lazy and big-endian arrays are converted, which gives them a new place.
            if a.dtype.isnative and np.may_share_memory(a, elements_of(old)):
                arrays.append((name, a, elements_of(new)))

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


def filling_problems(original: Any, filled: Any) -> Iterator[str]:
    """Yield what loading into a scrambled copy did not bring back."""
    seen: dict[tuple[int, int], object] = {}

    def compare(old: Any, new: Any, path: Path) -> Iterator[str]:
        name = repr(label(path)) if path else "the object"
        if type(old) is not type(new) and not _is_alike(old, new):
            yield f"{name} was {an(type(old).__name__)} and is {an(type(new).__name__)}"
        elif (ours := parts_of(old)) is None:
            if difference := _difference(old, new):
                yield f"{name} {difference}"
        elif (id(old), id(new)) not in seen:
            seen[id(old), id(new)] = old, new
            theirs = parts_of(new) or {}
            # An object may gain attributes, as when one was only its class's default before.
            if not (
                ours.keys() <= theirs.keys() and (has_state_dict(old) or len(ours) == len(theirs))
            ):
                yield f"{name} {_other_keys(ours, theirs)}"
                return
            for key, part in ours.items():
                yield from compare(part, theirs[key], (*path, key))

    for problem in compare(original, filled, ()):
        yield f"{problem} after loading into a changed copy, so it is not saved or not restored"


def _is_alike(old: Any, new: Any) -> bool:
    """Return whether `new` is the copy that `scrambled_copy` or `load` makes of an array."""
    return isinstance(old, Tensor | np.ndarray) and type(new) is np.ndarray
