"""Each test runs on simulated GPUs, and under the `gpu` marker on a real one."""

import pytest

from tests.gpu.rigs import rig


def _rigs(*kinds):
    simulated = [pytest.param((False, kind), id=f"simulated-{kind}") for kind in kinds]
    real = [pytest.param((True, kind), id=f"card-{kind}", marks=pytest.mark.gpu) for kind in kinds]
    return simulated + real


def _fixture(params):
    @pytest.fixture(params=params)
    def fixture(request):
        real, kind = request.param
        with rig(real=real, with_cupy=kind == "cupy") as gpu:
            yield gpu

    return fixture


gpu = _fixture(_rigs("cupy"))
any_gpu = _fixture(_rigs("cupy", "torch"))
gpu_without_cupy = _fixture(_rigs("torch"))
simulated = _fixture(_rigs("cupy", "torch")[:2])
simulated_cupy = _fixture(_rigs("cupy")[:1])
card = _fixture(_rigs("cupy", "torch")[2:])
