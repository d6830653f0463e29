"""The constructors for Python's data types, and NumPy's arrays, scalars, dtypes and generators."""

import argparse
import collections
import math
import pathlib
import random
import re
import types
from collections.abc import Callable
from typing import Any

import numpy as np

from mmstore.contents.scalars import scalar_node
from mmstore.contents.standard import TIME_DTYPE
from mmstore.contents.text_arrays import holds_text, is_text_array
from mmstore.errors import FormatError, UnsupportedError
from mmstore.formats.unpickling.builder import (
    CONTAINER,
    Builder,
    Constructor,
    Parts,
    Table,
    plain,
    typed,
)
from mmstore.formats.unpickling.parser import Name, Span
from mmstore.formats.unpickling.values import VALUES
from mmstore.layout.dtypes import DTYPES, Array, DType, as_dtype
from mmstore.state.adapters import builtin

_MAX_COLLISIONS = 256
_FACTORIES: dict[str | None, Any] = {
    **{f"builtins.{kind.__name__}": kind for kind in (bool, int, float, str)},
    **{f"builtins.{kind.__name__}": kind for kind in (list, tuple, set, frozenset, dict)},
    **{f"collections.{n}": getattr(collections, n) for n in ("deque", "OrderedDict", "Counter")},
}
_EXTENDED = [f"ml_dtypes.{name}" for name in DTYPES if not hasattr(np, name)]
_LONG_DOUBLES = ("f12", "f16", "c24", "c32")
_BIT_GENERATORS = {
    "_mt19937.MT19937",
    "_pcg64.PCG64",
    "_pcg64.PCG64DXSM",
    "_philox.Philox",
    "_sfc64.SFC64",
}

# Every argument's type is checked before a built-in sees it: `bytearray(n)` allocates, and
# `set(range(n))` counts.


def mapping(kind: type[Any]) -> Constructor:
    """Return the constructor for a dict of this `kind`."""

    def construct(parts: Parts) -> Any:
        (start,) = parts.args or ({},)
        if isinstance(start, list):  # Python 2 gave an OrderedDict a list of pairs
            start = dict_of([tuple(typed(pair, list, tuple)) for pair in start])
        made, state = kind({**typed(start, dict), **dict_of(parts.pairs)}), parts.state
        if kind is collections.OrderedDict and "_metadata" in (state := attributes(parts)):
            made._metadata = state.pop("_metadata")
        if state:
            parts.builder.dropped.append(state)
        return made

    return construct


def dict_of(pairs: list[tuple[Any, ...]]) -> dict[Any, Any]:
    """Return the dict of some pairs, unless their keys were chosen to make that slow."""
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
    name = typed(name, str, type(None))
    return collections.defaultdict(_FACTORIES.get(name), dict_of(parts.pairs))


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

PYTHON = Table(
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
        **{f"builtins.{n}": Name(f"builtins.{n}") for n in ("bool", "float", "int", "str")},
        "builtins.long": Name("builtins.int"),  # as protocol 2, torch's default, spells them
        "builtins.unicode": Name("builtins.str"),
    },
).join(VALUES)


def _dtype(parts: Parts) -> DType:
    code, order = parts.args[0], parts.state[1]
    if code in _EXTENDED:
        return DTYPES[code.removeprefix("ml_dtypes.")]
    if code in ("M8", "m8"):
        unit, count = parts.state[8][1][:2]
        unit = unit.decode() if isinstance(unit, bytes) else typed(unit, str)
        code = f"<{code}" if unit == "generic" else f"<{code}[{typed(count, int)}{unit}]"
    if code in _LONG_DOUBLES:
        raise UnsupportedError(
            f"NumPy's dtype {code!r} is a long double, which is not supported, since its bits "
            "differ between machines; save it as float64"
        )
    if not (re.fullmatch(r"[biufcSUO]\d{1,9}", code) or TIME_DTYPE.fullmatch(code)):
        raise UnsupportedError(
            f"NumPy's dtype {code!r:.40} is not supported; save arrays of numbers or of text"
        )
    dtype: DType = np.dtype("O" if code[0] == "O" else code)
    return dtype.newbyteorder(">" if order == ">" else "<")


def _string_dtype(coerce: Any, *missing: Any) -> Any:
    named = {"na_object": typed(missing[0], str, float, type(None))} if missing else {}
    return np.dtypes.StringDType(coerce=bool(typed(coerce, int)), **named)


def _flat(data: Any, dtype: Any) -> Array:
    data = data.encode() if isinstance(data, str) else typed(data, bytes, bytearray)
    flat: Array = np.frombuffer(data, typed(dtype, np.dtype))
    if dtype.kind == "U" and np.frombuffer(data, f"{dtype.byteorder}u4").max(initial=0) > 0x10FFFF:
        raise ValueError("its text is not Unicode")
    return flat


def _check_shape(flat: Array, shape: Any) -> None:
    if len(typed(shape, tuple)) > 64 or math.prod([typed(n, int) for n in shape]) != flat.size:
        raise ValueError("its shape does not fit its data")


def _shaped(flat: Array, shape: Any, order: Any, builder: Builder) -> Any:
    """Return an array of numbers as it is, and the node of one of text, and objects in lists."""
    _check_shape(flat, shape)
    array = flat.reshape(shape, order=order)
    if is_text_array(array):
        lists = sum([math.prod(array.shape[:axis]) for axis in range(array.ndim)])
        builder.spend(array.size and array.size + CONTAINER * lists)
        if array.dtype.kind == "O" and not holds_text(array):
            return array.tolist()
        builder.spend(array.nbytes >> 3)
        return scalar_node(array)
    as_dtype(array.dtype)
    return array


def _array(parts: Parts) -> Any:
    shape, dtype, is_fortran, data = parts.state[-4:]
    is_objects = typed(dtype, np.dtype).kind in "OT"
    flat = np.fromiter(typed(data, list), object) if is_objects else _flat(data, dtype)
    if dtype.kind == "T":
        if not holds_text(flat):
            raise TypeError("an element is no string")
        flat = flat.astype(dtype)
    # A list of objects is in row-major order, whatever the array's was.
    order = "F" if typed(is_fortran, int) and not is_objects else "C"
    return _shaped(flat, shape, order, parts.builder)


def _from_buffer(parts: Parts) -> Any:
    data, dtype, shape, order, *axes = parts.args
    flat = _flat(data, dtype)
    if order != "K":
        return _shaped(flat, shape, order, parts.builder)
    _check_shape(flat, shape)
    array = flat.reshape(shape).transpose(*axes)
    return _shaped(array, array.shape, "C", parts.builder)


def _scalar(dtype: Any, data: Any) -> Any:
    if typed(dtype, np.dtype).kind in "SU" and not dtype.itemsize:
        return dtype.type().item()
    (scalar,) = _flat(data, dtype)
    return scalar.item() if dtype.kind in "SU" else scalar


def _generator(kind: str) -> Constructor:
    def construct(parts: Parts) -> Any:
        # NumPy 2 pairs a bit generator's state with its seed, and gives a Generator none.
        state, seeds = parts.state if isinstance(parts.state, tuple) else (parts.state, None)
        if state is None:
            state, seeds = parts.args[0].state, parts.args[0].seed_seq
        fields = dict(typed(state, dict))
        if seeds is not None and kind != "numpy.RandomState":
            fields["seed_seq"] = typed(seeds, np.random.SeedSequence).state
        if (made := builtin.build(kind, fields)) is fields:
            raise UnsupportedError("its bit generator is not one of NumPy's; save its `state`")
        return made

    return construct


def _seed_sequence(parts: Parts) -> Any:
    # Cython pickles the fields in the order of their names.
    entropy, spawned, _, size, key = typed(parts.state or parts.args[2], tuple)
    parts.builder.spend(abs(typed(size, int)) * (abs(size) + np.size(entropy) + len(key)))  # to mix
    fields = {"entropy": entropy, "spawn_key": key, "pool_size": size}
    return builtin.build("numpy.SeedSequence", {**fields, "n_children_spawned": spawned})


_CORE = {
    "multiarray._reconstruct": _array,
    "multiarray.scalar": plain(_scalar),
    "numeric._frombuffer": _from_buffer,
    "_internal._convert_to_stringdtype_kwargs": plain(_string_dtype),
}


NUMPY = Table(
    {
        "numpy.dtype": _dtype,
        **{f"numpy.{core}.{n}": made for core in ("core", "_core") for n, made in _CORE.items()},
        "numpy.random._pickle.__randomstate_ctor": _generator("numpy.RandomState"),
        "numpy.random._pickle.__generator_ctor": _generator("numpy.Generator"),
        "numpy.random._pickle.__bit_generator_ctor": _generator("numpy.BitGenerator"),
        "numpy.random.bit_generator.__pyx_unpickle_SeedSequence": _seed_sequence,
    },
    {
        **{f"numpy.{name}": np.dtype(name).type for name in DTYPES if hasattr(np, name)},
        **{name: name for name in _EXTENDED},  # as text, since importing ml_dtypes is slow
        "numpy.bool_": np.bool_,
        "numpy.ndarray": "numpy.ndarray",
        "numpy.random.bit_generator.SeedSequence": "numpy.random.SeedSequence",
        **{f"numpy.random.{name}": f"numpy.random.{name}" for name in _BIT_GENERATORS},
    },
)
