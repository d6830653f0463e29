"""The CUDA kernels in the form of `kernels.cpu.prepare`, so that the same tests serve for both."""

import ctypes
import functools
import re

import numpy as np
import pytest

from mmstore.cuda.backends import find_cupy
from mmstore.kernels.cuda import launches
from mmstore.kernels.cuda.program import spell_type
from mmstore.layout.dtypes import DTYPES, is_extended
from tests.kernels.cuda.host import load, run_on_host
from tests.kernels.guarded import guarded
from tests.kernels.oracle import GAP

_REAL = [dtype for dtype in DTYPES.values() if dtype.kind != "c"]
_TYPES = [spell_type(d) for d in _REAL + [d.newbyteorder() for d in _REAL if not is_extended(d)]]
_CAST = re.compile(r"#define CAST \(Cast\{(\{.*\}), (\{.*\}), (\d)\}\)")
_ANY_CAST = f"""
constexpr Type TYPES[] = {{{", ".join(_TYPES)}}};
int chosen[3];
#define CAST (Cast{{TYPES[chosen[0]], TYPES[chosen[1]], chosen[2]}})"""


def on_host(source, target, scaling=None, *, adapt=lambda code: code):
    """Run on the host, with each table ending at a guard page."""
    plan = functools.cache(functools.partial(launches, source, target, scaling))
    plan(0, 0)  # errors come from preparing

    def run(src, dst):
        addresses = src.ctypes.data, dst.ctypes.data
        for code, *grid, table, params in plan(*[address % 16 for address in addresses]):
            table = guarded(np.pad(table, (0, -table.size % 16)), at_end=True, writable=False)
            run_on_host(adapt(code), *grid, *addresses, table.ctypes.data, params.tobytes())

    return run


def _with_variable_cast(code):
    source, target, product = _CAST.search(code).groups()
    code = _CAST.sub(_ANY_CAST, code)
    chosen = (ctypes.c_int * 3).in_dll(load(code), "chosen")
    chosen[:] = _TYPES.index(source), _TYPES.index(target), int(product)
    return code


def on_host_with_few_builds(source, target, scaling=None):
    """Make the kernel's constant cast a variable, so one build serves all dtypes of two sizes."""
    return on_host(source, target, scaling, adapt=_with_variable_cast)


def require_card():
    if not pytest.importorskip("cupy").is_available():
        pytest.skip("no CUDA card")
    _card()[0]._plan.cache_clear()  # tests change how launches are planned


@functools.cache
def _card():
    cuda = find_cupy()
    return cuda, cuda.new_stream()


def on_card(source, target, scaling=None):
    """Run through the product's driver, at the host buffers' phases, with guard bytes."""
    import cupy

    cuda, stream = _card()
    launches(source, target, scaling, 0, 0)  # errors come from preparing

    def run(src, dst):
        starts = src.ctypes.data % 16, 256 + dst.ctypes.data % 16
        # compute-sanitizer sees only reads that leave an allocation, so the source gets its own,
        # outside CuPy's pool and no larger than its 16-byte vectors.
        ends = -(starts[0] + src.size) % 16, 256
        with cupy.cuda.using_allocator(None):
            old, new = (
                cupy.asarray(np.pad(buffer, margins, constant_values=GAP))
                for buffer, *margins in zip((src, dst), starts, ends, strict=True)
            )
        cupy.cuda.runtime.deviceSynchronize()
        read, write = old.data.ptr + starts[0], new.data.ptr + starts[1]
        cuda.repack(stream, source, read, target, write, scaling)
        cuda.synchronize(stream)
        before, dst[:], after = np.split(new.get(), [starts[1], -256])
        assert set(before) == set(after) == {GAP}

    return run
