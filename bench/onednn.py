"""Real oneDNN through its C API, from the library that `ONEDNN_LIB` names.

Import this before NumPy, which would load a libstdc++ that is too old for some oneDNN builds.
"""

import ctypes
import functools
import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

_PATH = os.environ.get("ONEDNN_LIB")
LIBRARY: Any = ctypes.CDLL(_PATH) if _PATH else None

_DTYPES = {"float16": 1, "bfloat16": 2, "float32": 3, "int32": 4, "int8": 5, "uint8": 6}
_CPU, _IN_ORDER, _INFERENCE, _DIRECT = 1, 1, 96, 1
_SOURCE, _TARGET, _WEIGHTS = 1, 17, 33
_SCALES, _ZERO_POINTS = 4096, 8192
_FIRST_TAG, _TAG_LIMIT, _ANY_TAG = 2, 1024, 1
_QUERY_WEIGHTS = 131
_CACHE_CAPACITY = 1024  # oneDNN's default


class Factors(NamedTuple):
    """Scales (float32) or zero points (int32) in a NumPy array, for the axes in `mask`.

    Bit `k` of `mask` is set if they vary along axis `k`.
    """

    values: Any
    mask: int = 0


def set_threads(count: int) -> None:
    LIBRARY.omp_set_num_threads(count)


def describe(shape: Sequence[int], dtype: str, tag: str) -> ctypes.c_void_p:
    """Return a memory descriptor. `tag` is "any", or in the letters a, b, c and so on."""
    number = _ANY_TAG if tag == "any" else _tags()[tag]
    return _new("memory_desc_create_with_tag", len(shape), _dims(shape), _DTYPES[dtype], number)


def reorder(
    source: tuple[Any, int],
    target: tuple[Any, int],
    *,
    scales: Factors | None = None,
    source_zero_points: Factors | None = None,
    target_zero_points: Factors | None = None,
) -> Callable[[], None]:
    """Return a call that runs a reorder. Each operand is a descriptor and an address.

    The target gets `(source - source_zero_points) * scales + target_zero_points`. oneDNN 3.13
    reads only the first zero point, whatever the mask.
    """
    factors = {
        _SCALES | _SOURCE: scales,
        _ZERO_POINTS | _SOURCE: source_zero_points,
        _ZERO_POINTS | _TARGET: target_zero_points,
    }
    ends = source[0], _engine(), target[0], _engine()
    plan = _new("reorder_primitive_desc_create", *ends, _attributes(factors))
    return _bind(plan, {_SOURCE: source, _TARGET: target}, factors)


def reorders(pairs: Sequence[tuple[tuple[Any, int], tuple[Any, int]]]) -> Callable[[], None]:
    """Return a call that creates and runs a reorder for each pair of operands."""
    engine = _engine()
    stream = _new("stream_create", engine, _IN_ORDER)
    jobs = [(old[0], new[0], _arguments({_SOURCE: old, _TARGET: new})) for old, new in pairs]

    def run() -> None:
        for source, target, arguments in jobs:
            plan = _new("reorder_primitive_desc_create", source, engine, target, engine, None)
            primitive = _new("primitive_create", plan)
            status = LIBRARY.dnnl_primitive_execute(primitive, stream, 2, arguments)
            _check("primitive_execute", status)
            LIBRARY.dnnl_primitive_destroy(primitive)
            LIBRARY.dnnl_primitive_desc_destroy(plan)

    return run


def forget_primitives() -> None:
    """Empty oneDNN's cache, so that each primitive is created as if for the first time."""
    for capacity in (0, _CACHE_CAPACITY):
        _check("set_primitive_cache_capacity", LIBRARY.dnnl_set_primitive_cache_capacity(capacity))


def picked_weights(shape: Sequence[int], side: int, stride: int) -> ctypes.c_void_p:
    """Return the descriptor that oneDNN picks for float32 weights, given one square image."""
    outputs, inputs, window, _ = shape
    source, weights, target = (
        describe(dims, "float32", "any")
        for dims in ((1, inputs, side, side), shape, (1, outputs, side // stride, side // stride))
    )
    return weights_for(source, weights, target, window // 2, stride=stride)


def weights_for(
    source: Any,
    weights: Any,
    target: Any,
    padding: int,
    *,
    stride: int = 1,
    scales: Factors | None = None,
    source_zero_points: Factors | None = None,
) -> ctypes.c_void_p:
    """Return the descriptor that a 2-D convolution picks for `weights`, whose tag is "any"."""
    factors = {_SCALES | _WEIGHTS: scales, _ZERO_POINTS | _SOURCE: source_zero_points}
    plan = _convolution(source, weights, target, stride, padding, factors)
    query = LIBRARY.dnnl_primitive_desc_query_md
    query.restype = ctypes.c_void_p
    return ctypes.c_void_p(query(plan, _QUERY_WEIGHTS, 0))


def convolution(
    source: tuple[Any, int],
    weights: tuple[Any, int],
    target: tuple[Any, int],
    padding: int,
    *,
    scales: Factors | None = None,
) -> Callable[[], None]:
    """Return a call that runs a 2-D convolution of stride 1 on exactly these layouts.

    `scales` are those that the weights are multiplied by.
    """
    factors = {_SCALES | _WEIGHTS: scales}
    plan = _convolution(source[0], weights[0], target[0], 1, padding, factors)
    return _bind(plan, {_SOURCE: source, _WEIGHTS: weights, _TARGET: target}, factors)


def _convolution(
    source: Any,
    weights: Any,
    target: Any,
    stride: int,
    padding: int,
    factors: dict[int, Factors | None],
) -> Any:
    geometry = [_dims([value] * 2) for value in (stride, 0, padding, padding)]
    create = "convolution_forward_primitive_desc_create"
    operands = (source, weights, None, target)
    return _new(create, _engine(), _INFERENCE, _DIRECT, *operands, *geometry, _attributes(factors))


def _attributes(factors: dict[int, Factors | None]) -> ctypes.c_void_p:
    attributes = _new("primitive_attr_create")
    for role, given in factors.items():
        if given:
            name = f"primitive_attr_set_{'scales' if role & _SCALES else 'zero_points'}_mask"
            operand = role & ~(_SCALES | _ZERO_POINTS)
            _check(name, getattr(LIBRARY, f"dnnl_{name}")(attributes, operand, given.mask))
    return attributes


def _check(name: str, status: int) -> None:
    if status:
        raise RuntimeError(f"oneDNN's dnnl_{name} failed with status {status}")


def _new(name: str, *arguments: Any) -> ctypes.c_void_p:
    handle = ctypes.c_void_p()
    _check(name, getattr(LIBRARY, f"dnnl_{name}")(ctypes.byref(handle), *arguments))
    return handle


def _dims(values: Sequence[int]) -> Any:
    return (ctypes.c_int64 * 12)(*values)


@functools.cache
def _engine() -> ctypes.c_void_p:
    return _new("engine_create", _CPU, ctypes.c_size_t(0))


@functools.cache
def _tags() -> dict[str, int]:
    name = LIBRARY.dnnl_fmt_tag2str
    name.restype = ctypes.c_char_p
    return {name(value).decode(): value for value in range(_FIRST_TAG, _TAG_LIMIT)}


def _arguments(operands: dict[int, tuple[Any, int]]) -> Any:
    words: list[Any] = []
    for role, (descriptor, address) in operands.items():
        memory = _new("memory_create", descriptor, _engine(), ctypes.c_void_p(address))
        words += [role, memory.value]
    return (ctypes.c_uint64 * len(words))(*words)


def _bind(
    plan: ctypes.c_void_p, operands: dict[int, tuple[Any, int]], factors: dict[int, Factors | None]
) -> Callable[[], None]:
    arrays = {
        role: given.values.astype("float32" if role & _SCALES else "int32", "C", "equiv")
        for role, given in factors.items()
        if given
    }
    operands = operands | {
        role: (describe([array.size], array.dtype.name, "a"), array.ctypes.data)
        for role, array in arrays.items()
    }
    primitive, stream = _new("primitive_create", plan), _new("stream_create", _engine(), _IN_ORDER)
    execute, count, arguments = LIBRARY.dnnl_primitive_execute, len(operands), _arguments(operands)

    def run(_kept: object = arrays) -> None:  # oneDNN has only their addresses
        _check("primitive_execute", execute(primitive, stream, count, arguments))

    return run
