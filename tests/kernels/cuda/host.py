"""Run the real CUDA source with no card: g++ compiles it, with its undefined-behaviour sanitizer.

A misaligned access, or one past the shared memory that was asked for, ends the process.
"""

import ctypes
import functools
import hashlib
import os
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import numpy as np
import pytest

from tests.kernels.guarded import guarded

_HERE = Path(__file__).parent
_BUILDS = _HERE.parents[2] / ".pytest_cache" / "d" / "cuda_on_host"
_COMPILER = (
    *("g++", "-std=c++17", "-O1", "-shared", "-fPIC", "-fno-strict-aliasing"),
    "-ffp-contract=off",  # what host.h stands in for never fuses
    *("-fsanitize=undefined,float-cast-overflow", "-fno-sanitize-recover=all"),
    *("-fno-gnu-unique", "-Wl,-Bsymbolic"),  # every variant has the same names
)
_SHARED_LIMIT = 48 << 10
_running = threading.Lock()  # a kernel's thread and block numbers are globals


def require_compiler():
    """Skip the test if this machine cannot build a library that this process can load."""
    if reason := _obstacle():
        pytest.skip(reason)


@functools.cache
def _obstacle():
    if sys.platform != "linux":
        return "running CUDA source on the host needs g++ on Linux"
    built_for = subprocess.check_output([_COMPILER[0], "-dumpmachine"], text=True)
    return None if built_for.startswith(os.uname().machine) else "g++ builds for another processor"


@functools.cache
def load(code):
    """Return a library that holds the kernel `code`, and `launch` from launcher.h."""
    require_compiler()
    text = (_HERE / "host.h").read_text() + code + (_HERE / "launcher.h").read_text()
    path = _BUILDS / f"{hashlib.sha256(repr((_COMPILER, text)).encode()).hexdigest()}.so"
    if not path.exists():
        _BUILDS.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=_BUILDS) as folder:
            built = f"{folder}/kernel.so"
            subprocess.run([*_COMPILER, "-xc++", "-", "-o", built], input=text.encode(), check=True)
            os.replace(built, path)  # another process may be building it too
    library, number, pointer = ctypes.CDLL(str(path)), ctypes.c_uint, ctypes.c_void_p
    library.launch.argtypes = [number, number, pointer, number, *[pointer] * 4, number]
    library.launch.restype = ctypes.c_char_p
    return library


@functools.cache
def _shared_memory():
    return guarded(np.zeros(_SHARED_LIMIT, np.uint8), at_end=True)


def run_on_host(code, blocks, threads, shared, src, dst, table, params):
    """Do what a launch does. `src`, `dst` and `table` are host addresses, and `params` is bytes."""
    assert 0 < blocks < 2**31 and 0 <= shared <= _SHARED_LIMIT
    with _running:
        tile = _shared_memory().ctypes.data + _SHARED_LIMIT - shared
        launch = load(code).launch
        fault = launch(blocks, threads, tile, shared, src, dst, table, params, len(params))
    assert fault is None, fault.decode()
