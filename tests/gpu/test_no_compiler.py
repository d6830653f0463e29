"""A CuPy that cannot compile, as without NVRTC or CUDA's headers, does all that no CuPy does."""

import numpy as np
import pytest
import torch

import mmstore as mm
from tests.gpu.samples import assert_same, moved, saved, state


@pytest.fixture(params=[RuntimeError, OSError])
def attempts(simulated_cupy, monkeypatch, request):
    """A list that grows with each attempt to compile."""
    seen = []

    class RawKernel:
        def __init__(self, *_, **__):
            pass

        def compile(self):
            seen.append(self)
            raise request.param("libnvrtc.so is missing")

    monkeypatch.setattr(simulated_cupy.cupy, "RawKernel", RawKernel)
    return seen


def test_what_only_moves_bytes_compiles_nothing(attempts, path):
    mm.save(moved(state()), path)
    assert_same(mm.load(path, device="cuda"), state())
    assert_same(mm.load(path, into=moved(state(1))), state())
    assert_same(mm.transfer(state(), moved(state(1))), state())
    assert_same(mm.transfer(moved(state()), moved(state(1))), state())
    assert not attempts


def test_casts_and_strides_are_done_without_kernels(attempts, path):
    values = {"a": torch.randn(300, 257), "b": torch.randn(300, 257), "c": torch.randn(40, 9)}
    halves = {name: tensor.half() for name, tensor in values.items()}
    mm.save(values, path)
    assert_same(mm.load(path, device="cuda", dtype="float16"), halves)
    assert saved(moved(values), dtype="float16") == saved(values, dtype="float16")
    wide = torch.zeros(40, 18).to("cuda")
    target = {"a": values["b"].to("cuda"), "b": halves["a"].to("cuda"), "c": wide[:, ::2]}
    assert_same(mm.load(path, into=target), {**values, "b": halves["b"]})
    assert not wide.cpu()[:, 1::2].any()
    assert saved(wide[:, ::2]) == saved(values["c"])
    assert len(attempts) == 1


def test_damage_is_still_found_when_the_host_casts(attempts, path):
    mm.save(torch.ones(100_000), path)
    data = bytearray(path.read_bytes())
    data[200_000] ^= 1
    path.write_bytes(data)
    with pytest.raises(mm.CorruptError):
        mm.load(path, device="cuda", dtype="float16")


def test_a_target_that_needs_a_kernel_is_refused_before_any_is_filled(attempts, path):
    mm.save({"a": np.ones(100_000, "f4"), "z": np.ones(4, "f4")}, path)
    target = {n: mm.zeros(mm.Desc(size), "cuda") for n, size in (("a", 100_000), ("z", 4))}
    with pytest.raises(mm.DeviceError, match=r"needs CuPy to compile.*'cuda13'.*libnvrtc"):
        mm.load(path, into={**target, "z": target["z"][::-1]})
    assert not any(np.asarray(tensor).any() for tensor in target.values())
