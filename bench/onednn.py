"""Real oneDNN through its C API, from the library that `ONEDNN_LIB` names.

Import this before NumPy, which would load a libstdc++ that is too old for some oneDNN builds.
"""

import ctypes
import functools
import os
from collections.abc import Callable, Sequence
from typing import Any

_PATH = os.environ.get("ONEDNN_LIB")
LIBRARY: Any = ctypes.CDLL(_PATH) if _PATH else None

_DTYPES = {"float16": 1, "bfloat16": 2, "float32": 3, "int32": 4, "int8": 5, "uint8": 6}
_CPU, _IN_ORDER, _INFERENCE, _DIRECT = 1, 1, 96, 1
_SOURCE, _TARGET, _WEIGHTS = 1, 17, 33
_FIRST_TAG, _TAG_LIMIT = 2, 1024


def set_threads(count: int) -> None:
    LIBRARY.omp_set_num_threads(count)


def describe(shape: Sequence[int], dtype: str, tag: str) -> ctypes.c_void_p:
    """Return a memory descriptor. `tag` is spelled in the letters a, b, c and so on."""
    return _new(
        "memory_desc_create_with_tag", len(shape), _dims(shape), _DTYPES[dtype], _tags()[tag]
    )


def reorder(source: tuple[Any, int], target: tuple[Any, int]) -> Callable[[], None]:
    """Return a call that runs a reorder. Each operand is a descriptor and an address."""
    plan = _new("reorder_primitive_desc_create", source[0], _engine(), target[0], _engine(), None)
    return _bind(plan, {_SOURCE: source, _TARGET: target})


def convolution(
    source: tuple[Any, int], weights: tuple[Any, int], target: tuple[Any, int], padding: int
) -> Callable[[], None]:
    """Return a call that runs a 2-D convolution of stride 1 on exactly these layouts."""
    operands = (source[0], weights[0], None, target[0])
    geometry = (_dims([1, 1]), _dims([0, 0]), _dims([padding] * 2), _dims([padding] * 2))
    create = "convolution_forward_primitive_desc_create"
    plan = _new(create, _engine(), _INFERENCE, _DIRECT, *operands, *geometry, None)
    return _bind(plan, {_SOURCE: source, _WEIGHTS: weights, _TARGET: target})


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


def _bind(plan: ctypes.c_void_p, operands: dict[int, tuple[Any, int]]) -> Callable[[], None]:
    primitive, stream = _new("primitive_create", plan), _new("stream_create", _engine(), _IN_ORDER)
    words = []
    for role, (descriptor, address) in operands.items():
        words += [
            role,
            _new("memory_create", descriptor, _engine(), ctypes.c_void_p(address)).value,
        ]
    arguments = (ctypes.c_uint64 * len(words))(*words)
    execute, count = LIBRARY.dnnl_primitive_execute, len(operands)
    return lambda: _check("primitive_execute", execute(primitive, stream, count, arguments))
