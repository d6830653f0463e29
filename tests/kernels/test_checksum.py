"""The compiled hash, on either maker's processor."""

import platform

import numpy as np
import pytest
import xxhash

from mmstore.kernels.cpu import processor
from mmstore.kernels.cpu.checksum import streamed_hash
from mmstore.memory.view import address
from tests.kernels.guarded import guarded

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="it is not built here")
RANDOM = np.random.default_rng(0).integers(0, 256, (4 << 20) + 1, np.uint8)


@pytest.fixture(params=[False, True], ids=["intel", "amd"])
def xxh3(request, monkeypatch):
    monkeypatch.setattr(processor, "is_amd", lambda: request.param)
    return streamed_hash.__wrapped__()


@pytest.mark.parametrize("around", [1300, 4 << 10, 32 << 10, 64 << 10, 97 << 10])
def test_it_is_xxh3_at_every_length_and_alignment(xxh3, around):
    for nbytes in range(around - 1059, around + 1100):
        data = RANDOM[nbytes % 67 :][:nbytes]
        assert xxh3(address(data), nbytes) == xxhash.xxh3_64_intdigest(data)


@pytest.mark.parametrize("at_end", [False, True])
@pytest.mark.parametrize("nbytes", [241, 32 << 10, (32 << 10) + 1, 4 << 20, (4 << 20) + 1])
def test_it_reads_nothing_outside_its_bytes(xxh3, nbytes, at_end):
    for values in (RANDOM[:nbytes], np.full(nbytes, 255, np.uint8)):
        data = guarded(values, at_end=at_end, writable=False)
        assert xxh3(address(data), nbytes) == xxhash.xxh3_64_intdigest(values)
