import dataclasses
import math

import pytest

from mmstore.kernels import cpu
from mmstore.kernels.cpu import executor
from mmstore.kernels.cuda import executor as cuda_executor
from mmstore.system import backend
from tests.kernels.cuda import executors, host


def _on_card(name):
    return pytest.param(name, marks=pytest.mark.gpu)


def _choose(name, monkeypatch, on_host=executors.on_host):
    """Return `prepare` of the executor `name`, which may say which CUDA kernel to prefer."""
    place, _, kernel = name.partition("-")
    if place == "cpu":
        return cpu.prepare
    if kernel:
        least = {"tiles": 0, "elements": math.inf}[kernel]
        monkeypatch.setattr(cuda_executor, "_TILED_ELEMENTS", least)
    if place == "host":
        host.require_compiler()
        return on_host
    executors.require_card()
    return executors.on_card


@pytest.fixture(
    params=["cpu", "host-tiles", "host-elements", _on_card("card-tiles"), _on_card("card-elements")]
)
def prepare(request, monkeypatch):
    """Every executor, with CUDA's two kernels each taking all that they can."""
    return _choose(request.param, monkeypatch)


@pytest.fixture(params=["cpu", "host-elements", _on_card("card")])
def prepare_cast(request, monkeypatch):
    """Every executor, in a form that suits going through hundreds of pairs of dtypes."""
    return _choose(request.param, monkeypatch, executors.on_host_with_few_builds)


@pytest.fixture(params=["host", _on_card("card")])
def prepare_cuda(request, monkeypatch):
    """The CUDA executor as it is shipped."""
    return _choose(request.param, monkeypatch)


@pytest.fixture
def three_threads(monkeypatch):
    """Three threads to a repack, however few CPUs there are."""
    monkeypatch.setattr(type(backend), "cpu_count", lambda _: 8)
    monkeypatch.setenv("MMSTORE_THREADS", "3")


@pytest.fixture
def everything_is_large(monkeypatch):
    """Take the paths of a tensor that outgrows the cache, without needing one."""
    eager = dataclasses.replace(executor.tuning(), non_temporal_bytes=0)
    monkeypatch.setattr(executor, "tuning", lambda: eager)
    executor._prepare.cache_clear()
    yield
    executor._prepare.cache_clear()
