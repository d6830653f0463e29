"""What mmstore's threads do while a CUDA graph is captured, and calls from inside the capture."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import mmstore as mm
from mmstore.copy import pinned
from mmstore.cuda import libcuda
from mmstore.interop.cuda import new_torch
from mmstore.interop.torch import view_of_torch
from tests.gpu.rigs import many_threads, used
from tests.gpu.samples import assert_same, moved, state

VALUES = np.arange(120_000, dtype=np.float32).reshape(300, 400)


@contextlib.contextmanager
def capturing(gpu, stream=None):
    """Capture a graph as torch does by default, and fail if it is spoilt."""
    stream = stream or torch.cuda.Stream()
    if gpu.card:
        gpu.card.synchronize_all()
        with torch.cuda.stream(stream), gpu.card.capturing(stream.queue):
            yield
        return
    graph, count = torch.cuda.CUDAGraph(), torch.zeros(1, device="cuda").add_(0)
    with torch.cuda.graph(graph, stream=stream):
        count.add_(1)
        yield
        count.add_(1)
    graph.replay()
    assert count.item() == 2


@pytest.fixture
def gate(monkeypatch):
    """An event without which no thread but this one gets a pinned buffer."""
    opened, caller, take = threading.Event(), threading.get_ident(), pinned.PinnedPool.take

    def gated(*arguments):
        assert threading.get_ident() == caller or opened.wait(60)
        return take(*arguments)

    monkeypatch.setattr(pinned.PinnedPool, "take", gated)
    return opened


def test_a_background_save_goes_on_during_a_capture(any_gpu, tmp_path, gate):
    with mm.Checkpoints(tmp_path) as checkpoints:
        checkpoints.save(0, moved(state()), wait=False)
        with capturing(any_gpu):
            gate.set()
            checkpoints.wait()
        assert_same(checkpoints.load(0), state())


def test_the_next_batch_is_sent_during_a_capture(any_gpu, gate, monkeypatch):
    def watched(transfer, *error):
        finish(transfer, *error)
        gate.clear()
        sent.release()

    many_threads(monkeypatch)
    sent, finish = threading.Semaphore(0), pinned.Transfer.__exit__
    monkeypatch.setattr(pinned.Transfer, "__exit__", watched)
    # The last batch is shorter, so with a cast it needs a plan of its own.
    dtype = "float64" if any_gpu.cupy else None
    steps = mm.batches(VALUES[:30], size=20, dtype=dtype, device="cuda")
    gate.set()
    first = next(steps)
    assert sent.acquire(timeout=60)
    with capturing(any_gpu):
        gate.set()
        assert sent.acquire(timeout=60)
    np.testing.assert_array_equal(np.concatenate([first, *steps]), VALUES[:30])


def test_a_users_thread_may_save_and_load_during_a_capture(any_gpu, path):
    def work():
        mm.save(source, path)
        return mm.load(path, into=target)

    source, target = moved(state()), moved(state(1))
    with ThreadPoolExecutor(1) as pool, capturing(any_gpu):
        pool.submit(work).result()
    assert_same(target, state())


class Cached(torch.nn.Module):
    """Has what torch itself works on: a buffer to compare, and hooks that wait for the GPU."""

    def __init__(self, value):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.full((3,), value))
        self.register_buffer("table", torch.ones(2), persistent=False)
        self.register_state_dict_pre_hook(self.wait)
        self.register_load_state_dict_post_hook(self.wait)

    @staticmethod
    def wait(module, *_):
        if module.table.is_cuda:
            module.table.cpu()


def test_what_torch_does_for_a_save_and_a_load_goes_on_during_a_capture(any_gpu, path):
    def work():
        mm.save(source, path)
        mm.load(path, into=target)
        mm.load(path, into=hollow, device="cuda")

    source, target, hollow = Cached(1.0).to("cuda"), Cached(2.0).to("cuda"), Cached(3.0).to("meta")
    with ThreadPoolExecutor(1) as pool, capturing(any_gpu):
        pool.submit(work).result()
    assert target.weight.cpu().tolist() == hollow.weight.cpu().tolist() == [1, 1, 1]


def test_a_call_from_inside_a_capture_is_refused_before_torch_works(any_gpu, tmp_path):
    model, tensors, path = Cached(1.0).to("cuda"), moved(state()), tmp_path / "model.mms"
    mm.save(model, path)
    with mm.Checkpoints(tmp_path / "run") as checkpoints, capturing(any_gpu):
        for call in (
            lambda: mm.save(model, path),
            lambda: mm.load(path, into=model),
            lambda: new_torch(mm.Desc(3), "cuda:0"),
            lambda: checkpoints.save(0, tensors, wait=False),
        ):
            with pytest.raises(mm.DeviceError, match=r"being captured.*before or after"):
                call()


def test_a_model_on_the_cpu_needs_no_call_of_cuda(simulated, path, monkeypatch):
    monkeypatch.setattr(libcuda, "_library", pytest.fail)
    mm.save(Cached(1.0), path)
    assert mm.load(path, into=Cached(2.0)).weight.tolist() == [1, 1, 1]


def test_a_worker_keeps_off_the_default_stream_which_a_capture_by_cupy_forbids(
    simulated_cupy, tmp_path, gate, monkeypatch
):
    def compile(_):
        raise RuntimeError("Failed to find CUDA headers.")

    card = simulated_cupy.card
    monkeypatch.setattr(simulated_cupy.cupy.RawKernel, "compile", compile)  # so torch repacks
    wide = torch.zeros(30, 800).to("cuda")
    transfer = pinned.Transfer([(target := view_of_torch(wide[:, ::2])).buffer], 1)

    def work():
        with transfer, transfer.borrow() as staged:
            staged.data[: 30 * 1600] = VALUES[:30].view(np.uint8).ravel()
            transfer.send(staged, 0, mm.Desc((30, 400)), target, None)

    gate.set()
    with ThreadPoolExecutor(1) as pool, card.capturing(card.new_queue(), blocking=True):
        pool.submit(work).result()
        with pytest.raises(mm.DeviceError, match="being captured"):
            pool.submit(mm.save, wide, tmp_path / "wide").result()
    np.testing.assert_array_equal(wide.cpu()[:, ::2], VALUES[:30])


def test_a_call_that_needs_the_captured_stream_is_refused_and_spoils_nothing(any_gpu, path):
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        there = mm.repack(VALUES, device="cuda")
    with ThreadPoolExecutor(1) as pool, capturing(any_gpu, stream):
        for call in (
            lambda: mm.save(there, path),
            lambda: mm.zeros(mm.Desc(3), "cuda"),
            there.torch,
            lambda: pool.submit(mm.save, there, path).result(),
        ):
            with pytest.raises(mm.DeviceError, match=r"being captured.*before or after"):
                call()
    assert not path.exists()
    np.testing.assert_array_equal(there, VALUES)


def test_a_tensor_that_is_dropped_during_a_capture_is_released_after_it(any_gpu):
    before = used(any_gpu)
    lent = mm.repack(VALUES, device="cuda").torch()
    with capturing(any_gpu):
        del lent
    assert used(any_gpu) - before >= VALUES.nbytes
    mm.zeros(mm.Desc(0), "cuda")
    assert used(any_gpu) - before < VALUES.nbytes
