"""`__cuda_array_interface__`, and what CuPy can be given."""

import numpy as np
import pytest
import torch

import mmstore as mm
from tests.gpu.rigs import keep_busy

VALUES = np.arange(24, dtype=np.float32).reshape(4, 6)


@pytest.mark.parametrize("key", [..., np.s_[1:, ::2], np.s_[2, 3, ...]], ids=str)
def test_torch_shares_the_memory(any_gpu, key):
    there = mm.repack(VALUES, device="cuda")
    shared = torch.as_tensor(there[key], device="cuda:0")
    np.testing.assert_array_equal(shared.cpu(), VALUES[key])
    shared.fill_(-1)
    (expected := VALUES.copy())[key] = -1
    np.testing.assert_array_equal(there, expected)


def test_the_fields_are_those_of_version_3(gpu):
    there = mm.repack(VALUES, device="cuda")
    fields = {"version": 3, "shape": (4, 6), "typestr": "<f4", "strides": None, "stream": None}
    assert there.__cuda_array_interface__ == fields | {"data": (there.cupy().data.ptr, False)}
    assert there.T.__cuda_array_interface__["strides"] == (4, 24)
    assert there[2:2].__cuda_array_interface__["data"] == (0, False)


def test_the_values_are_ready_for_a_stream_that_mmstore_never_sees(any_gpu):
    with torch.cuda.stream(torch.cuda.Stream()):
        source = torch.zeros(1000).to("cuda")
        keep_busy()
        there = mm.repack(source.fill_(7))
        shared = torch.as_tensor(there, device="cuda:0")
    with torch.cuda.stream(torch.cuda.Stream()):
        assert (shared.cpu() == 7).all()


def test_the_memory_outlasts_the_stream_that_reads_it(any_gpu):
    def full(value):
        return mm.repack(np.full(1000, value, np.float32), device="cuda")

    out, there = torch.empty(1000, device="cuda"), full(7)
    full(0)  # or pinning the second buffer would wait for every stream
    with torch.cuda.stream(side := torch.cuda.Stream()):
        shared = torch.as_tensor(there, device="cuda:0")
        keep_busy()
        out.copy_(shared, non_blocking=True)
    del there, shared
    _reused = full(-1), full(-1)
    side.synchronize()
    assert (out.cpu() == 7).all()


def test_what_it_cannot_describe_has_none(gpu):
    there = mm.repack(VALUES, device="cuda")
    for tensor, cause in (
        (mm.repack(VALUES), "on the CPU"),
        (mm.repack(there, "aB4b"), "blocked"),
        (mm.repack(there, "aB4b")[:, 1:], "blocked"),
        (mm.repack(there, dtype="bfloat16"), "dtype"),
        (mm.repack(there, dtype=">f4"), "big-endian"),
        (there[::-1], "negative stride"),
    ):
        with pytest.raises(AttributeError, match=cause):
            _ = tensor.__cuda_array_interface__


def test_cupy_shares_the_memory(card_cupy):
    there = mm.repack(VALUES, device="cuda")
    card_cupy.cupy.asarray(there[:, ::2])[...] += 1
    np.testing.assert_array_equal(there, VALUES + np.resize([1, 0], 6))


def test_a_cupy_without_float8_names_the_release_that_has_it(simulated_cupy, monkeypatch):
    def ndarray(*_):
        raise ValueError("Unsupported dtype float8_e4m3fn")

    there = mm.zeros(mm.Desc(3, "float8_e4m3fn"), "cuda")
    monkeypatch.setattr(simulated_cupy.cupy.ndarray, "__init__", ndarray)
    with pytest.raises(mm.DeviceError, match=r"float8_e4m3fn.*14\.0\.1"):
        there.cupy()
