"""Setting up the GPUs that a test runs on: simulated ones, or a real card."""

import contextlib
import functools
import gc
import sys
from types import SimpleNamespace

import pytest
import torch

from mmstore.buffers import cuda
from mmstore.copy import pinned, write
from mmstore.cuda import driver, libcuda
from mmstore.native import records
from mmstore.system import backend, nvidia
from tests.gpu import fake_cupy, fake_libcuda, fake_torch
from tests.gpu.card import Card
from tests.kernels.cuda.host import require_compiler

CAPACITY = 64 << 10  # so that small tensors take many pinned buffers, and each is reused


def _forget():
    pinned.POOL.__init__()
    cuda._held_back.clear()
    for cached in (driver.driver, driver.cupy_driver):
        cached.cache_clear()
    driver._last_named = None


def _plug_in(library, patch):
    patch.setattr(nvidia, "load_libcuda", lambda: library)
    for name in ("_library", "_primary_context"):
        patch.setattr(libcuda, name, functools.cache(getattr(libcuda, name).__wrapped__))


@contextlib.contextmanager
def rig(*, real, with_cupy, small):
    """Give `cupy` and the simulated `card`, either of which may be `None`, and the GPU `count`.

    If `small`, pinned buffers hold `CAPACITY` bytes, and not what they do in the product.
    """
    with pytest.MonkeyPatch.context() as patch:
        if real and not torch.cuda.is_available():
            pytest.skip("there is no GPU")
        if not real:
            require_compiler()  # a simulated card runs the real kernels
        card, cupy = None if real else Card(), None
        if with_cupy:
            cupy = pytest.importorskip("cupy") if real else fake_cupy.build(card)
        patch.setitem(sys.modules, "cupy", cupy)  # `None` makes importing it fail
        if not real:
            fake_torch.install(card, patch)
            _plug_in(fake_libcuda.build(card), patch)
        if small:
            patch.setattr(pinned, "CAPACITY", CAPACITY)
            patch.setattr(write, "CHUNK", CAPACITY)
            patch.setattr(records, "BLOCK", CAPACITY)
        _forget()
        try:
            yield SimpleNamespace(cupy=cupy, card=card, count=torch.cuda.device_count())
        finally:
            _forget()


def keep_busy():
    """Hold up torch's current stream on a real card, as the simulated ones always are."""
    torch.cuda._sleep(200_000_000)


def many_threads(monkeypatch):
    """Give a transfer the workers that it would have on a large machine."""
    monkeypatch.setattr(type(backend), "cpu_count", lambda _: 16)
    monkeypatch.delenv("MMSTORE_THREADS", raising=False)


def used(gpu):
    """Return the bytes of the first GPU that tensors hold."""
    gc.collect()
    if gpu.card:
        return gpu.card.used[0]
    pooled = gpu.cupy.get_default_memory_pool().used_bytes() if gpu.cupy else 0
    return pooled + torch.cuda.memory_allocated(0)
