"""Each test runs on simulated GPUs, and under the `gpu` marker on a real one.

A real one runs it with pinned buffers of their real size, and again with small ones.
"""

import pytest

from tests.gpu.rigs import rig


def _rigs(*kinds):
    return _simulated(*kinds) + _real(*kinds) + _real(*kinds, small=True)


def _simulated(*kinds):
    return [pytest.param((False, kind, True), id=f"simulated-{kind}") for kind in kinds]


def _real(*kinds, small=False):
    name = "card-{}-small" if small else "card-{}"
    return [pytest.param((True, k, small), id=name.format(k), marks=pytest.mark.gpu) for k in kinds]


def _fixture(params):
    @pytest.fixture(params=params)
    def fixture(request):
        real, kind, small = request.param
        with rig(real=real, with_cupy=kind == "cupy", small=small) as gpu:
            yield gpu

    return fixture


gpu = _fixture(_rigs("cupy"))
any_gpu = _fixture(_rigs("cupy", "torch"))
gpu_without_cupy = _fixture(_rigs("torch"))
simulated = _fixture(_simulated("cupy", "torch"))
simulated_cupy = _fixture(_simulated("cupy"))
card = _fixture(_real("cupy", "torch"))
card_cupy = _fixture(_real("cupy"))
