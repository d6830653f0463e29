"""Streams, several GPUs, failures, and machines that lack a GPU or CuPy."""

import os
import subprocess
import sys
import threading

import numpy as np
import pytest
import torch

import mmstore as mm
from tests.gpu.rigs import keep_busy, used
from tests.gpu.samples import assert_same, moved, saved, state

SHAPE = (300, 400)


def filled_late(value):
    """Return a tensor that the current stream has yet to fill."""
    tensor = torch.zeros(SHAPE).to("cuda")
    keep_busy()
    return tensor.fill_(value)


@pytest.fixture
def two(any_gpu):
    if any_gpu.count < 2:
        pytest.skip("there is only one GPU")
    return any_gpu


@pytest.mark.parametrize("suffix", [".mms", ".safetensors", ".npy"])
def test_a_save_waits_for_torchs_stream(any_gpu, tmp_path, suffix):
    with torch.cuda.stream(torch.cuda.Stream()):
        mm.save(filled_late(7), path := tmp_path / f"x{suffix}")
    assert (mm.load(path, into=np.zeros(SHAPE)) == 7).all()


def test_a_save_waits_for_cupys_stream(gpu, path):
    with gpu.cupy.cuda.Stream(non_blocking=True):
        array = gpu.cupy.asarray(np.zeros(SHAPE))
        array.fill(7)
        mm.save(array, path)
    assert (mm.load(path) == 7).all()


def test_a_load_comes_after_queued_writes_and_before_any_later_read(any_gpu, path):
    mm.save(torch.ones(SHAPE), path)
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        mm.load(path, into=(target := filled_late(7)))
        assert torch.cuda.current_stream().cuda_stream == stream.cuda_stream
    assert (target.cpu() == 1).all()
    stream.synchronize()
    assert (target.cpu() == 1).all()


def test_a_repack_is_ordered_with_the_streams_of_both_frameworks(gpu):
    with torch.cuda.stream(torch.cuda.Stream()), gpu.cupy.cuda.Stream(non_blocking=True):
        assert (mm.repack(filled_late(7), "ba").cupy().get() == 7).all()
        array = gpu.cupy.asarray(np.zeros(SHAPE, np.float32))
        array.fill(8)
        assert (mm.repack(array, "ba").torch().cpu() == 8).all()


def test_sharing_a_tensor_makes_it_ready_for_the_stream_that_is_current_then(gpu):
    for stream, read in (
        (torch.cuda.stream(torch.cuda.Stream()), lambda tensor: tensor.torch().cpu()),
        (gpu.cupy.cuda.Stream(non_blocking=True), lambda tensor: tensor.cupy().get()),
    ):
        tensor = mm.repack(filled_late(7), "ba")
        with stream:
            assert (read(tensor) == 7).all()


def test_a_repack_on_one_gpu_does_not_make_the_caller_wait(simulated):
    with torch.cuda.stream(torch.cuda.Stream()):
        source, target = filled_late(7), torch.empty(SHAPE, device="cuda")
        mm.transfer(source, target)
        assert simulated.card.pending() >= 2
        assert (target.cpu() == 7).all()


def test_a_network_on_the_cpu_and_two_gpus_saves_and_loads_in_one_call(two, path):
    def spread(seed):
        places = ["cpu", "cuda:0", "cuda:1"]
        return {n: t.to(places[k % 3]) for k, (n, t) in enumerate(state(seed).items())}

    mm.save(spread(0), path)
    assert path.read_bytes() == saved(state())
    assert_same(mm.load(path, into=spread(1)), state())
    assert_same(mm.transfer(spread(0), moved(state(1), "cuda:1")), state())
    assert torch.cuda.current_device() == 0


def test_cuda_means_the_current_device(two, path):
    mm.save(state(), path)
    with torch.cuda.device(1):
        assert mm.load(path, device="cuda")["large"].device.index == 1
        assert mm.zeros(mm.Desc(3), "cuda").device == "cuda:1"
        for first in ("cuda:0", 0, torch.device("cuda", 0)):
            assert mm.load(path, device=first)["large"].device.index == 0
        assert torch.cuda.current_device() == 1
    if two.cupy:
        assert mm.zeros(mm.Desc(3), two.cupy.cuda.Device(1)).device == "cuda:1"


@pytest.mark.parametrize("device", ["cuda:99", "cuda:-1", "cuda:", "mps", True])
def test_a_device_that_does_not_exist_is_refused(any_gpu, device):
    with pytest.raises(mm.DeviceError, match=str(device)):
        mm.zeros(mm.Desc(3), device)


@pytest.mark.parametrize("call", ["save", "load"])
def test_a_failed_copy_leaves_the_device_the_file_and_the_pool_in_order(simulated, path, call):
    mm.save(state(), path)
    tensors, card = moved(state(1), "cuda:1"), simulated.card
    card.fail_at = card.calls["upload"] + card.calls["download"] + 6
    with pytest.raises(mm.DeviceError, match="cuda:1 failed"):
        mm.save(tensors, path) if call == "save" else mm.load(path, into=tensors)
    assert (card.device, card.pending()) == (0, 0)
    assert_same(mm.load(path, into=tensors), state())


def test_running_out_of_memory_is_a_clear_error_that_holds_nothing(simulated, path):
    mm.save({str(k): torch.ones(SHAPE) for k in range(8)}, path)
    simulated.card.capacity = 2_000_000
    with pytest.raises(mm.DeviceError, match=r"cuda:1 is out of memory.*`select`") as caught:
        mm.load(path, device="cuda:1")
    assert simulated.card.peak[1] > 1_000_000 and caught.value.__traceback__
    assert (simulated.card.used[1], simulated.card.device) == (0, 0)
    assert (mm.load(path, device="cuda:1", select="3")["3"].cpu() == 1).all()


def test_a_meta_model_that_does_not_fit_is_a_clear_error(simulated, path):
    mm.save(torch.nn.Linear(*SHAPE), path)
    simulated.card.capacity = 1000
    with pytest.raises(mm.DeviceError, match="cuda:0 is out of memory"):
        mm.load(path, into=torch.nn.Linear(*SHAPE, device="meta"), device="cuda")


@pytest.mark.parametrize("pool", ["torch", "cupy"])
def test_what_a_pool_has_spare_is_taken_before_giving_up(simulated_cupy, pool):
    there, card = torch.ones(SHAPE).to("cuda"), simulated_cupy.card
    card.spare[pool] = card.capacity
    assert saved(there, dtype="float16") == saved(torch.ones(SHAPE), dtype="float16")
    card.spare[pool] = card.capacity
    assert np.asarray(mm.repack(there, "ba")).all()


def test_memory_that_training_gives_up_is_not_left_in_cupys_pool(simulated_cupy, tmp_path):
    flat = torch.ones(1000)
    mm.save({"flat": flat, "part": flat[5:]}, path := tmp_path / "overlapping")
    with mm.Checkpoints(tmp_path / "run") as checkpoints:
        checkpoints.save(0, mm.load(path, device="cuda"), wait=False)
    assert used(simulated_cupy) == 0 == simulated_cupy.card.returned["cupy"]


@pytest.mark.posix
def test_a_forked_child_frees_no_pinned_buffer(simulated_cupy):
    saved(moved(state()))
    before = set(simulated_cupy.card.pinned)
    if not (child := os.fork()):
        os._exit(set(simulated_cupy.card.pinned) != before)
    assert before and os.waitpid(child, 0)[1] == 0


def test_cuda_is_the_device_that_torch_has_only_meant_to_go_back_to(simulated_cupy, monkeypatch):
    with monkeypatch.context() as patch, simulated_cupy.card.selected(1):
        patch.setattr(torch.cuda, "current_device", lambda: 0)
        assert mm.zeros(mm.Desc(3), "cuda").device == "cuda:0"


def test_a_torch_without_cuda_is_named_as_the_cause(simulated_cupy, path, monkeypatch):
    mm.save(torch.nn.Linear(2, 2), path)
    with monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "is_available", lambda: False)
        for call in (
            mm.zeros(mm.Desc(3), "cuda").torch,
            lambda: mm.load(path, device="cuda"),
            lambda: mm.load(path, into=torch.nn.Linear(2, 2, device="meta"), device="cuda"),
        ):
            with pytest.raises(mm.DeviceError, match="this build of torch"):
                call()


def test_a_cupy_that_cannot_compile_names_the_extra(simulated_cupy):
    def compile(_):
        raise RuntimeError("Failed to find CUDA headers.")

    simulated_cupy.cupy.RawKernel.compile = compile
    with pytest.raises(mm.DeviceError, match=r"'cuda13'.*Failed to find CUDA headers"):
        mm.repack(np.ones((2, 3)), "ba", device="cuda")


def test_a_tensor_larger_than_the_card_is_a_clear_error(card):
    before = used(card)
    with pytest.raises(mm.DeviceError, match="out of memory"):
        mm.zeros(mm.Desc(1 << 42, "uint8"), "cuda")
    assert used(card) == before
    assert not np.asarray(mm.zeros(mm.Desc(5), "cuda")).any()


def test_threads_share_the_pinned_buffers(any_gpu, tmp_path):
    states, results = [state(seed) for seed in range(6)], {}

    def work(seed):
        mm.save(moved(states[seed]), path := tmp_path / str(seed))
        results[seed] = mm.load(path, device="cuda")

    threads = [threading.Thread(target=work, args=[seed]) for seed in range(6)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for seed, expected in enumerate(states):
        assert_same(results[seed], expected)


def test_without_cupy_a_call_that_needs_a_kernel_names_the_extra(gpu_without_cupy, path):
    host = torch.ones(4, 6)
    there = mm.repack(host, device="cuda")
    assert torch.equal(there.torch().cpu(), host)
    mm.save(host.numpy(), path)
    for call in (
        lambda: mm.repack(there, "ba"),
        lambda: mm.repack(host, dtype="int8", device="cuda"),
        lambda: mm.Repack(there.desc, there.desc, scale=2)(host, there),
        lambda: mm.batches(host, size=2, dtype="float16", device="cuda"),
        lambda: mm.load(path, device="cuda"),
        there.cupy,
    ):
        with pytest.raises(mm.DeviceError, match=r"needs CuPy.*'cuda12' or 'cuda13'"):
            call()


def run(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)


def test_nothing_touches_cuda_until_a_gpu_is_named(path):
    code = f"""if True:
        import os, sys
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        import numpy as np, mmstore as mm
        mm.save(mm.repack(np.ones((2, 3)), "ba", device="cpu"), {str(path)!r})
        list(mm.batches(mm.load({str(path)!r}, device="cpu"), size=1))
        print([name for name in sys.modules if "cupy" in name or "cuda" in name])
        try:
            mm.load({str(path)!r}, device="cuda")
        except mm.DeviceError as error:
            print(error)
    """
    before, error = run(code).stdout.splitlines()
    assert before == "[]"
    assert "neither CuPy nor torch finds a GPU" in error and "'cuda13'" in error


def test_real_cupy_arrays_are_made_and_read_back_as_they_are_described():
    code = """if True:
        import contextlib, cupy, mmstore as mm
        import mmstore.buffers.cuda, mmstore.interop.cuda
        from mmstore import buffers, interop
        from mmstore.buffers.base import View
        interop.cuda.check_cupy, interop.cuda.scope = lambda _: cupy, contextlib.nullcontext
        interop.cuda.hand_over = buffers.cuda.caller_streams = lambda _: ()
        for dtype in ("float32", "bfloat16", "float8_e5m2", "bool", "complex128"):
            for shape, strides in (((3, 4), (-1, 5)), ((), None), ((0, 2), (2, -1))):
                desc = mm.Desc(shape, dtype, strides)
                start = 4096 if desc.nbytes else 0
                buffer = buffers.cuda.CudaBuffer(1, start, desc.nbytes, 0)
                view = interop.cuda.view_of_cupy(interop.cuda.as_cupy(View(desc, buffer)))
                print((view.desc, view.address, view.buffer.device) == (desc, start, "cuda:1"))
    """
    pytest.importorskip("cupy_backends")
    assert run(code).stdout.split() == ["True"] * 15


def test_the_stand_in_for_cupy_has_the_real_names_and_arguments():
    code = """if True:
        import inspect, re, cupy
        from tests.gpu import card, fake_cupy
        fake = fake_cupy.build(card.Card())
        assert all(hasattr(cupy.cuda, name) for name in vars(fake.cuda))
        assert cupy.cuda.compiler.CompileException and cupy.RawKernel.compile
        for name, member in vars(fake_cupy.Runtime).items():
            if name.startswith("_") or isinstance(member, type):
                continue
            real = getattr(cupy.cuda.runtime, name)
            if callable(member):
                listed = real.__doc__.partition(")")[0] + ")"
                names = re.findall(r"(\\w+)(?:=\\w+)?[,)]", listed)
                assert names == list(inspect.signature(member).parameters)[1:], name
            else:
                assert real == member, name
            print(name)
    """
    pytest.importorskip("cupy_backends")
    assert "memcpyAsync" in run(code).stdout
