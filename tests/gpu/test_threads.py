"""Calls from other threads: their contexts, their streams, and what they share."""

import gc
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import mmstore as mm
from mmstore.copy import pinned
from mmstore.cuda import driver
from tests.gpu.rigs import many_threads
from tests.gpu.samples import assert_same, moved, saved, state

VALUES = np.arange(120_000, dtype=np.float32).reshape(300, 400)


def in_thread(call, name="user"):
    with ThreadPoolExecutor(1, name) as pool:
        return pool.submit(call).result()


def test_a_thread_that_uses_one_gpu_makes_no_context_on_another(simulated, tmp_path):
    def work():
        mm.save(VALUES, path := tmp_path / "values")
        there = mm.load(path, device="cuda:1", framework="torch", dtype="float64")
        mm.save(there, path, dtype="float32")
        with mm.Checkpoints(tmp_path / "run") as checkpoints:
            checkpoints.save(0, {"there": there}, wait=False)
        if simulated.cupy:
            turned = mm.repack(there, "ba")
            with simulated.card.selected(1), torch.cuda.stream(torch.cuda.Stream()):
                turned.torch()
            list(mm.batches(VALUES, size=200, dtype="float64", device="cuda:1"))
        pinned.POOL.__init__()  # which frees its memory
        gc.collect()

    gc.collect()  # what earlier tests have left
    simulated.card.contexts.clear()
    in_thread(work)
    assert simulated.card.contexts == {1}


def test_torch_makes_no_tensor_in_a_pushed_context(simulated_cupy, path, monkeypatch):
    """Its device guard would forget a current device that has no context yet."""

    def watched(call):
        def make(*arguments, **options):
            depths.append(len(simulated_cupy.card.current("driver")["contexts"]))
            return call(*arguments, **options)

        return make

    mm.save(VALUES, path)
    there, depths = mm.repack(VALUES, device="cuda:1"), []
    for name in ("empty_strided", "as_tensor"):
        monkeypatch.setattr(torch, name, watched(getattr(torch, name)))
    mm.load(path, device="cuda:1", framework="torch")
    there.torch()
    assert depths == [0, 0] and torch.cuda.current_device() == 0


@pytest.mark.parametrize("name", ["user", "mmstore-user"])
def test_a_thread_keeps_its_device_whatever_its_name(any_gpu, name):
    def work():
        there = mm.repack(VALUES, device=any_gpu.count - 1)
        return np.asarray(there), torch.cuda.current_device()

    values, device = in_thread(work, name)
    assert device == 0 and (values == VALUES).all()


def test_threads_that_need_the_same_kernel_compile_it_once(gpu, monkeypatch):
    def counting(code, *arguments, **options):
        compiled.append(code)
        time.sleep(0.05)  # so that the others come while this is under way
        return kernel(code, *arguments, **options)

    def work(columns):
        start.wait()
        return np.asarray(mm.repack(VALUES[:, :columns].copy(), dtype="float64", device="cuda"))

    compiled, kernel, start = [], gpu.cupy.RawKernel, threading.Barrier(16)
    monkeypatch.setattr(gpu.cupy, "RawKernel", counting)
    widths = [20, 21] * 8
    with ThreadPoolExecutor(16) as pool:
        for columns, found in zip(widths, pool.map(work, widths), strict=True):
            np.testing.assert_array_equal(found, VALUES[:, :columns])
    assert len(compiled) == len(set(compiled)) == 2  # one only shows that CuPy can compile
    assert not gpu.card or gpu.card.calls["upload"] == 16 + 2  # and each plan's table goes up once


def test_no_stream_of_a_pinned_buffer_is_one_that_torch_deals_out(any_gpu, monkeypatch):
    many_threads(monkeypatch)
    assert saved(moved(state())) == saved(state())
    ours = {staged.stream(driver.driver(), 0).ptr for staged in pinned.POOL._all}
    theirs = {torch.cuda.Stream().cuda_stream for _ in range(64)}
    assert len(ours) == len(pinned.POOL._all) and len(theirs) == 32 and not ours & theirs


@pytest.fixture
def late(gpu, monkeypatch):
    """A tensor that this thread's own default stream has yet to fill with 7."""
    monkeypatch.setattr(driver, "_started_torch", lambda: None)  # or torch's stream would help
    with gpu.cupy.cuda.Stream.ptds:
        np.asarray(tensor := mm.zeros(mm.Desc(VALUES.shape), "cuda"))  # which pins the buffers
        (array := tensor.cupy()).fill(1)  # which compiles CuPy's kernel
        if not gpu.card:
            torch_stream = torch.cuda.ExternalStream(gpu.cupy.cuda.Stream.ptds.ptr, 0)
            with torch.cuda.stream(torch_stream):
                torch.cuda._sleep(400_000_000)
        array.fill(7)
        yield tensor


@pytest.mark.parametrize("way", ["download", "cupy", "repack"])
def test_another_thread_sees_what_a_per_thread_default_stream_writes(gpu, late, way):
    def read():
        with gpu.cupy.cuda.Stream.ptds:
            if way == "cupy":
                return late.cupy().get()
            return np.asarray(mm.repack(late, "ba") if way == "repack" else late)

    assert (in_thread(read) == 7).all()


def test_memory_that_another_threads_default_stream_reads_is_not_reused(gpu, late):
    def borrow():
        with cupy.cuda.Stream.ptds:
            return held.pop().cupy().take(cupy.asarray(np.arange(5)), 0)

    cupy, held = gpu.cupy, [mm.repack(late)]
    taken = in_thread(borrow)
    np.asarray(mm.repack(np.full(VALUES.shape, -1, np.float32), device="cuda"))
    assert (in_thread(taken.get) == 7).all()


def test_sixteen_workers_go_round_the_pinned_buffers(card, path, monkeypatch):
    many_threads(monkeypatch)
    tensors = {"a": torch.randn(9000, 8000), "b": torch.randn(5000, 3001).T, **state()}
    floats = {name: tensors[name] for name in "ab"}
    mm.save(moved(tensors), path)
    assert path.read_bytes() == saved(tensors)
    assert_same(mm.load(path, device="cuda"), tensors)
    assert_same(
        mm.load(path, into=moved({n: t.new_zeros(t.shape) for n, t in tensors.items()})), tensors
    )
    mm.save(moved(floats), path, dtype="bfloat16")
    assert path.read_bytes() == saved(floats, dtype="bfloat16")
    assert_same(mm.load(path, device="cuda", dtype="float32"), mm.load(path, dtype="float32"))
    assert pinned.POOL.nbytes > 2 * pinned.MAX_THREADS * (4 << 20)
