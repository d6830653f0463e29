"""A `Tensor` on a GPU, `repack`, `transfer` and `batches`."""

import copy
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import mmstore as mm
from mmstore.copy import pinned, write
from mmstore.native import records
from tests.gpu.rigs import keep_busy
from tests.gpu.samples import saved

IMAGES = np.random.default_rng(0).integers(0, 256, (21, 19, 24, 25), np.uint8)


def on_gpu(tensor):
    """Return a tensor with the same description and bytes, gaps and padding included."""
    there = mm.zeros(tensor.desc, "cuda")
    flat = mm.Tensor(there._view._replace(desc=mm.Desc(tensor.desc.nbytes, "uint8")))
    mm.transfer(tensor.buffer, flat)
    return there


def physical(tensor):
    flat = mm.Tensor(tensor._view._replace(desc=mm.Desc(tensor.desc.nbytes, "uint8")))
    return np.asarray(flat).tobytes()


def noise(desc, seed):
    tensor = mm.zeros(desc)
    tensor.buffer[:] = np.random.default_rng(seed).integers(0, 64, desc.nbytes)  # so no NaN
    return tensor


@settings(max_examples=60)
@given(st.data(), st.sampled_from(["float32", "float16"]))
def test_every_route_writes_the_bytes_that_the_cpu_does(gpu, monkeypatch, data, dtype):
    """With pinned buffers so small that most tensors are cut into many parts."""
    for module, name in ((pinned, "CAPACITY"), (write, "CHUNK"), (records, "BLOCK")):
        monkeypatch.setattr(module, name, 4096)
    shape = data.draw(st.lists(st.integers(1, 40), min_size=2, max_size=3).map(tuple))
    old, new = (mm.Desc(shape, d, data.draw(layouts(shape))) for d in ("float32", dtype))
    source = noise(old, 1)
    expected = physical(mm.transfer(source, noise(new, 2)))
    assert physical(mm.transfer(source, on_gpu(noise(new, 2)))) == expected
    assert physical(mm.transfer(on_gpu(source), noise(new, 2))) == expected
    assert physical(mm.transfer(on_gpu(source), on_gpu(noise(new, 2)))) == expected
    options = {"dtype": dtype, "layouts": {"*": new.layout or "C"}}
    assert saved(on_gpu(source), **options) == saved(source, **options)


@st.composite
def layouts(draw, shape):
    order = draw(st.permutations(range(len(shape))))
    if draw(st.booleans()):
        blocks = draw(
            st.lists(st.tuples(st.sampled_from(order), st.sampled_from([2, 3, 8])), max_size=2)
        )
        letters = ["ABC"[a] if a in dict(blocks) else "abc"[a] for a in order]
        return "".join(letters + [f"{size}{'abc'[axis]}" for axis, size in blocks])
    strides, step = [0] * len(shape), draw(st.sampled_from([1, 1, 2]))
    for axis in order:
        strides[axis] = step * draw(st.sampled_from([1, 1, -1]))
        step = step * shape[axis] + draw(st.sampled_from([0, 0, 5]))
    return tuple(strides)


def test_repack_moves_between_devices_and_keeps_the_device(gpu):
    there = mm.repack(IMAGES, "nChw16c", "float16", "cuda")
    assert there.device == mm.repack(there, "nhwc").device == "cuda:0"
    assert "cuda:0" in repr(there) and "cuda:0" in there._repr_html_()
    assert there.buffer.get().tobytes() == mm.repack(IMAGES, "nChw16c", "float16").buffer.tobytes()
    np.testing.assert_array_equal(mm.repack(there, "C", device="cpu").numpy(), IMAGES)
    np.testing.assert_array_equal(mm.transfer(there, np.empty(IMAGES.shape, np.float16)), IMAGES)


@pytest.mark.parametrize("start", ["cpu", "cuda"])
@pytest.mark.parametrize("end", ["cpu", "cuda"])
def test_a_plan_scales_on_any_route(gpu, start, end):
    plan = mm.Repack(
        mm.Desc(IMAGES.shape, "uint8"), mm.Desc(IMAGES.shape, "float16", "nhwc"), scale=2
    )
    target = plan(mm.repack(IMAGES, device=start), mm.zeros(plan._target, end))
    np.testing.assert_array_equal(target, IMAGES * 2.0)


def test_a_copy_may_overlap_its_source(any_gpu):
    values = torch.arange(90_000.0).reshape(300, 300)
    there = values.to("cuda")
    mm.transfer(there.T, there)
    mm.transfer(there[:-1], there[1:])
    assert torch.equal(there.cpu(), torch.cat([values.T[:1], values.T[:-1]]))


@pytest.mark.parametrize("layout", ["C", "nChw16c"])
def test_indexing_and_operators_work_as_on_the_cpu(gpu, layout):
    values = IMAGES[:3].astype(np.float32)
    there = mm.repack(values, layout, device="cuda")
    for array in (values, there):
        array[0] *= 2
        array[1][3:7, ::-1] = 5
        array[[2, 0], 1] = np.arange(25)
        array[2] = array[1]
    np.testing.assert_array_equal(there, values)
    np.testing.assert_array_equal(there[[1, 2], 4] + 1, values[[1, 2], 4] + 1)
    assert there[2, 18, 3, 4] == values[2, 18, 3, 4] and there[:, 3].device == "cuda:0"
    assert copy.deepcopy(there[:, 3]).device == "cuda:0"
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(there)).buffer, there.buffer.get())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float8_e5m2])
def test_memory_is_shared_with_torch_cupy_and_dlpack(gpu, dtype):
    there = mm.repack(torch.zeros(4, 6, dtype=dtype).T, device="cuda")
    mm.transfer(torch.ones(4, dtype=dtype), there.torch()[2])
    mm.transfer(torch.full((4,), 2, dtype=dtype), there.cupy()[3])
    assert there.cupy().dtype == there.dtype and there.__dlpack_device__() == (2, 0)
    assert np.asarray(there).astype(int).sum(1).tolist() == [0, 0, 4, 8, 0, 0]
    shared = torch.from_dlpack(there.__dlpack__())
    assert (shared.dtype, shared.data_ptr()) == (dtype, there.torch().data_ptr())


def test_memory_on_the_wrong_side_points_to_repack(gpu):
    for call in (mm.zeros(mm.Desc(3), "cuda").numpy, mm.zeros(mm.Desc(3)).cupy):
        with pytest.raises(mm.DeviceError, match=r"mmstore\.repack"):
            call()


def test_zeros_are_zero_in_reused_memory(any_gpu):
    desc = mm.Desc((3, 5), "int8", "aB4b")
    for _ in range(2):
        assert physical(mm.zeros(desc, "cuda")) == bytes(desc.nbytes)
        on_gpu(noise(desc, 0))


@pytest.mark.parametrize(("start", "end"), [("cpu", "cuda"), ("cuda", None), ("cuda", "cpu")])
def test_batches_are_those_of_the_cpu(gpu, start, end):
    options = {"size": 8, "shuffle": True, "seed": 3, "layout": "nChw16c", "dtype": "float16"}
    labels = np.arange(len(IMAGES))
    sources = mm.repack(IMAGES, device=start), mm.repack(labels, device=start)
    held = list(mm.batches(*sources, device=end, **options))
    for ours, theirs in zip(held, mm.batches(IMAGES, labels, **options), strict=True):
        assert {part.device for part in ours} == {"cpu" if end == "cpu" else "cuda:0"}
        assert list(map(physical, ours)) == list(map(physical, theirs))


def test_the_next_batch_is_read_ahead_and_spares_one_that_is_still_in_use(any_gpu, monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: {0, 1})
    monkeypatch.setenv("MMSTORE_THREADS", "2")
    source = IMAGES.copy()
    copies = torch.empty((7, 3, *IMAGES.shape[1:]), dtype=torch.uint8, device="cuda")
    with torch.cuda.stream(torch.cuda.Stream()):
        for step, batch in enumerate(mm.batches(source, size=3, device="cuda")):
            keep_busy()
            copies[step].copy_(batch.torch(), non_blocking=True)
        assert torch.equal(copies.cpu().flatten(0, 1), torch.from_numpy(IMAGES))
    if card := any_gpu.card:
        before, steps = card.calls["upload"], mm.batches(source, size=3, device="cuda")
        next(steps)
        steps.close()
        assert card.calls["upload"] == before + 2


def test_batches_for_a_gpu_start_no_thread_if_one_is_the_limit(any_gpu, monkeypatch):
    monkeypatch.setenv("MMSTORE_THREADS", "1")
    monkeypatch.setattr("threading.Thread.start", lambda thread: pytest.fail(thread.name))
    found = [batch.torch().cpu() for batch in mm.batches(IMAGES, size=3, device="cuda")]
    assert torch.equal(torch.cat(found), torch.from_numpy(IMAGES))
