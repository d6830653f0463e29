"""Compile each variant of a kernel once, and keep it on disk where that is possible."""

import functools
import hashlib
import importlib.resources
import logging  # noqa: F401  # for the order of fork hooks, below
import os
import pickle
import threading
from typing import Any

from mmstore.errors import UnsupportedError
from mmstore.kernels.cpu.program import Kernel, Variant

# Without Numba's runtime, a call does not allocate a reference count for each array.
_OPTIONS = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True, "_nrt": False}

_compiling = threading.RLock()
if hasattr(os, "register_at_fork"):
    # A child forked during a compile, or an import for one, would inherit locks held for ever.
    # The last hook registered runs first. This one must wait before logging's takes a lock that
    # the compile needs in order to finish.
    os.register_at_fork(
        before=_compiling.acquire,
        after_in_parent=_compiling.release,
        after_in_child=_compiling.release,
    )


@functools.cache
def compiled(variant: Variant) -> Kernel:
    """Return the machine code for `variant`. It does not check the types of its arguments."""
    with _compiling:
        # Not a dispatcher, whose first call imports modules, outside this lock.
        kernel: Kernel = _overload(variant).entry_point
    return kernel


@functools.cache
def _overload(variant: Variant) -> Any:
    from numba import config, njit, types  # slow to import, and many programs never need it
    from numba.core.compiler_lock import global_compiler_lock

    from mmstore.kernels.cpu.loops import KERNELS

    if config.DISABLE_JIT:
        raise UnsupportedError("repack kernels exist only compiled; unset NUMBA_DISABLE_JIT")
    function = KERNELS[variant.kernel](variant)
    # Numba names cache files after the function, and watches only the file that defines it. With
    # the digest, an edit to any file here misses the cache. With the variant, two processes that
    # compile different ones at once cannot write over each other's files.
    parts = (variant.kernel, *variant.cast, *variant[2:], _source_digest())
    function.__qualname__ = "_".join(map(str, parts))
    buffer, words = types.uint8[::1], types.int64[::1]
    bases = types.Tuple((words, types.int64, words))
    signature = (buffer, buffer, words, bases, types.float64, types.boolean, *[types.int64] * 2)
    try:
        dispatcher = njit(cache=True, **_OPTIONS)(function)
        # `compile` would first import all that Numba can compile, SciPy included, even to load
        # a kernel from disk. That takes twice as long as importing Numba.
        with global_compiler_lock:
            if overload := dispatcher._cache._load_overload(signature, dispatcher.targetctx):
                return overload
        dispatcher.compile(signature)
    except (RuntimeError, OSError, EOFError, pickle.UnpicklingError):
        # No directory is writable, the disk is full, or a cache file is damaged.
        dispatcher = njit(signature, **_OPTIONS)(function)
    return dispatcher.overloads[signature]


@functools.cache
def _source_digest() -> str:
    files = importlib.resources.files(__package__).iterdir()
    sources = sorted((file for file in files if file.name.endswith((".py", ".pyc"))), key=str)
    return hashlib.sha256(b"".join(file.read_bytes() for file in sources)).hexdigest()[:16]
