"""The copy that goes around the cache."""

import ctypes
import platform

import numpy as np
import pytest

from mmstore.kernels.cpu import bypass, processor
from mmstore.memory.view import address

SOURCE = np.random.default_rng(0).integers(1, 256, 200_000, np.uint8)


@pytest.mark.parametrize("is_amd", [False, True])
@pytest.mark.parametrize("nbytes", [0, 1, 63, 64, 65, 4096, 32767, 32768, 32831, 32832, 131_101])
def test_it_copies_these_bytes_and_no_others_at_any_alignment(monkeypatch, nbytes, is_amd):
    monkeypatch.setattr(processor, "is_amd", lambda: is_amd)
    copy = bypass.bypassing_copy.__wrapped__()
    assert (copy is ctypes.memmove) == (platform.machine() != "x86_64")
    for shift in range(65):
        target, start = np.zeros(nbytes + 200, np.uint8), shift * 7 % 64
        expected = target.copy()
        expected[shift : shift + nbytes] = SOURCE[start : start + nbytes]
        copy(address(target) + shift, address(SOURCE) + start, nbytes)
        assert np.array_equal(target, expected)


def test_a_process_that_may_not_compile_gets_memmove(monkeypatch):
    def refuse():
        raise PermissionError("cannot allocate executable memory")

    monkeypatch.setattr("llvmlite.binding.check_jit_execution", refuse)
    assert bypass.bypassing_copy.__wrapped__() is ctypes.memmove
