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

_OPTIONS = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}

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


def compiled(variant: Variant) -> Kernel:
    """Return the machine code for `variant`. It does not check the types of its arguments."""
    with _compiling:
        # Not the dispatcher itself, whose first call imports modules, outside this lock.
        (overload,) = _dispatcher(variant).overloads.values()
    kernel: Kernel = overload.entry_point
    return kernel


@functools.cache
def _dispatcher(variant: Variant) -> Any:
    from numba import config, njit, types  # slow to import, and many programs never need it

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
    signature = (buffer, buffer, words, words, types.float64, types.boolean, *[types.int64] * 2)
    try:
        return njit(signature, cache=True, **_OPTIONS)(function)
    except (RuntimeError, OSError, EOFError, pickle.UnpicklingError):
        # No directory is writable, the disk is full, or a cache file is damaged.
        return njit(signature, **_OPTIONS)(function)


@functools.cache
def _source_digest() -> str:
    files = importlib.resources.files(__package__).iterdir()
    sources = sorted((file for file in files if file.name.endswith((".py", ".pyc"))), key=str)
    return hashlib.sha256(b"".join(file.read_bytes() for file in sources)).hexdigest()[:16]
