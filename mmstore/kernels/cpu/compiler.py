"""Compile each variant of a kernel once, and keep it on disk where that is possible."""

import functools
import hashlib
import importlib.resources
import os
import pickle
import threading

import numba
from numba import types

from mmstore.kernels.cpu.loops import KERNELS, Kernel
from mmstore.kernels.cpu.program import Variant

_READ = types.Array(types.uint8, 1, "C", readonly=True)  # a writable array converts to this
_WRITE, _WORDS = types.uint8[::1], types.int64[::1]
_SIGNATURE = types.void(
    _READ, _WRITE, _WORDS, _WORDS, types.float64, types.boolean, types.int64, types.int64
)
_OPTIONS = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}

_compiling = threading.RLock()
if hasattr(os, "register_at_fork"):
    # A child forked in the middle of a compile would inherit Numba's locks, held for ever.
    os.register_at_fork(
        before=_compiling.acquire,
        after_in_parent=_compiling.release,
        after_in_child=_compiling.release,
    )


def _source_digest() -> str:
    digest = hashlib.sha256()
    for file in sorted(importlib.resources.files(__package__).iterdir(), key=str):
        if file.name.endswith((".py", ".pyc")):
            digest.update(file.read_bytes())
    return digest.hexdigest()[:16]


_SOURCE_DIGEST = _source_digest()


@functools.cache
def compiled(variant: Variant) -> Kernel:
    """Return the machine code for `variant`."""
    function = KERNELS[variant.kernel](variant)
    # Numba names cache files after the function, and watches only the file that defines it. With
    # the digest, an edit to any file here misses the cache. With the variant, two processes that
    # compile different ones at once cannot write over each other's files.
    parts = (variant.kernel, *variant.cast, *variant[2:], _SOURCE_DIGEST)
    function.__qualname__ = "_".join(map(str, parts))
    with _compiling:
        try:
            kernel: Kernel = numba.njit(_SIGNATURE, cache=True, **_OPTIONS)(function)
        except (RuntimeError, OSError, EOFError, pickle.UnpicklingError):
            # No directory is writable, the disk is full, or a cache file is damaged.
            kernel = numba.njit(_SIGNATURE, **_OPTIONS)(function)
    return kernel
