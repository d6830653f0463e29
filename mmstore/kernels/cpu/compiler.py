"""Compile each variant of a kernel once, and keep it on disk where that is possible."""

import ctypes
import functools
import hashlib
import importlib.resources
import logging  # noqa: F401  # for the order of fork hooks, below
import pickle
import threading
from collections.abc import Callable
from typing import Any, TypeVar

from mmstore.errors import UnsupportedError
from mmstore.kernels.cpu.program import Variant
from mmstore.layout.dtypes import Array
from mmstore.system.c_threads import C_THREADS
from mmstore.system.process import at_fork

# Without Numba's runtime, a call does not allocate a reference count for each array.
_OPTIONS = {"error_model": "numpy", "_nrt": False}

_Kept = TypeVar("_Kept")

COMPILING = threading.RLock()
# A child forked during a compile, or an import for one, would inherit locks held for ever.
# The last hook registered runs first. This one must wait before logging's takes a lock that
# the compile needs in order to finish.
at_fork(
    before=COMPILING.acquire, after_in_parent=COMPILING.release, after_in_child=COMPILING.release
)


@functools.cache
def compiled(variant: Variant) -> int:
    """Return the address of the kernel for `variant`."""
    with COMPILING:
        from mmstore.kernels.cpu.loops import KERNELS  # Numba is slow to import

        name = "_".join(map(str, (variant.kernel, *variant.cast, *variant[2:])))
        return _c_function(KERNELS[variant.kernel](variant), name)


@functools.cache
def worker() -> int:
    """Return the address of `thread_pool.serve`."""
    with COMPILING:
        from mmstore.kernels.cpu.thread_pool import serve

        return _c_function(serve, "serve")


@functools.cache
def runner() -> Callable[..., int]:
    """Return `thread_pool.run`, which does not check the types of its arguments."""
    with COMPILING:
        from numba import int64, types, uint8

        from mmstore.kernels.cpu.thread_pool import run

        buffer, words = uint8[::1], int64[::1]
        bases = types.Tuple((words, int64, words))
        signature = (int64, int64, buffer, buffer, words, bases, int64, int64)
        # Not a dispatcher, whose first call imports modules, outside this lock.
        entry: Callable[..., int] = _overload(run, "run", signature, "cfunc").entry_point
    return entry


@functools.cache
def codec_kernel(name: str, width: int = 1, transform: int = 0) -> Callable[..., Any]:
    """Return one of `planes.KERNELS`, which does not check the types of its arguments."""
    with COMPILING:
        from numba import int64, types, uint8

        from mmstore.kernels.cpu import planes

        function = planes.KERNELS[name](width, int(transform))
        kinds = {int: int64, Array: uint8[::1], planes.Planes: types.UniTuple(uint8[::1], width)}
        signature = tuple(kinds[v] for k, v in function.__annotations__.items() if k != "return")
        label, nogil = f"{name}_{width}_{transform:d}", name not in planes.BRIEF
        entry: Callable[..., Any] = _overload(
            function, label, signature, "cfunc", nogil
        ).entry_point
    return entry


def immortal(value: _Kept) -> _Kept:
    """Never free `value`, which a worker may still be using while the interpreter exits."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))
    return value


def _c_function(function: Callable[..., None], name: str) -> int:
    from numba import int64

    overload = _overload(function, name, (int64,) * function.__code__.co_argcount, "cpython")
    return int(overload.library.get_pointer_to_function(overload.fndesc.llvm_cfunc_wrapper_name))


def _overload(
    function: Any, name: str, signature: tuple[Any, ...], unwanted_wrapper: str, nogil: bool = True
) -> Any:
    """Return the machine code of `function`, which lasts as long as the process."""
    from numba import config, njit
    from numba.core.registry import cpu_target

    if config.DISABLE_JIT:
        raise UnsupportedError(
            "repack and codec kernels exist only compiled; unset NUMBA_DISABLE_JIT"
        )
    # Numba names cache files after the function, and watches only the file that defines it. With
    # the digest, an edit to any file here misses the cache. With the name and the target, two
    # processes that compile different variants, or for different machines, at once cannot write
    # over each other's files. It is short, since a path on Windows may have only 260 characters.
    target = cpu_target.target_context.codegen().magic_tuple()
    key = repr((name, target, C_THREADS, _source_digest()))
    function.__qualname__ = f"{name[:10]}_{hashlib.sha256(key.encode()).hexdigest()[:16]}"
    options = {**_OPTIONS, "nogil": nogil, f"no_{unwanted_wrapper}_wrapper": True}
    try:
        dispatcher = njit(signature, cache=True, **options)(function)
    except (RuntimeError, OSError, EOFError, pickle.UnpicklingError):
        # No directory is writable, the disk is full, or a cache file is damaged.
        dispatcher = njit(signature, **options)(function)
    return immortal(dispatcher.overloads[signature])


@functools.cache
def _source_digest() -> str:
    files = importlib.resources.files(__package__).iterdir()
    sources = sorted((file for file in files if file.name.endswith((".py", ".pyc"))), key=str)
    return hashlib.sha256(b"".join(file.read_bytes() for file in sources)).hexdigest()
