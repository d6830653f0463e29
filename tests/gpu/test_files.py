"""Files to GPUs and back."""

import io
import os

import numpy as np
import pytest
import torch

import mmstore as mm
from mmstore.copy import pinned, readahead
from tests.gpu.rigs import CAPACITY, used
from tests.gpu.samples import assert_same, moved, saved, state


def flip(path, name, offset):
    with mm.open(path) as store:
        start = store[name]._view.buffer.place()[1]
    with open(path, "r+b") as file:
        file.seek(start + offset)
        byte = file.read(1)[0]
        file.seek(start + offset)
        file.write(bytes([byte ^ 1]))


def test_a_file_from_a_gpu_is_the_file_from_the_cpu(any_gpu, path):
    mm.save(moved(state()), path)
    assert path.read_bytes() == saved(state()) == saved(moved(state()))


@pytest.mark.parametrize("verify", [True, False])
def test_load_gives_tensors_on_the_device(any_gpu, path, verify):
    mm.save(state(), path)
    loaded = mm.load(path, device="cuda", verify=verify)
    assert {str(tensor.device) for tensor in loaded.values()} == {"cuda:0"}
    assert loaded["last"].stride() == state()["last"].stride()
    assert_same(loaded, state())


@pytest.mark.parametrize("source", ["path", "bytes", "pipe", "store", "snapshot", "safetensors"])
def test_load_into_fills_in_place(any_gpu, path, source):
    expected, target = state(), moved(state(1))
    pointers = [tensor.data_ptr() for tensor in target.values()]
    file, options = path, {}
    mm.save(expected, path)
    if source == "bytes":
        file = io.BytesIO(path.read_bytes())
    elif source == "pipe":
        file = io.BufferedReader(io.BytesIO(path.read_bytes()))
    elif source == "store":
        file = mm.open(path)
    elif source == "snapshot":
        with mm.open(path, "w") as store:
            mm.transfer(moved(expected), store).snapshot("best")
            mm.transfer(moved(state(2)), store)
        options = {"at": "best"}
    elif source == "safetensors":
        del expected["complex"], target["complex"], pointers[5]
        safetensors = pytest.importorskip("safetensors.torch")
        safetensors.save_file({n: t.contiguous() for n, t in expected.items()}, path)
    assert mm.load(file, into=target, **options) is target
    assert [tensor.data_ptr() for tensor in target.values()] == pointers
    assert_same(target, expected)


def test_safetensors_go_to_the_gpu_and_come_back(any_gpu, tmp_path):
    safetensors = pytest.importorskip("safetensors.torch")
    path, expected = tmp_path / "model.safetensors", state()
    del expected["complex"]
    mm.save(moved(expected), path)
    assert_same({n: safetensors.load_file(path)[n] for n in expected}, expected)
    assert_same(mm.load(path, device="cuda", framework="torch"), expected)


def test_casts_and_layouts_give_what_the_cpu_gives(any_gpu, path):
    floats = {name: state()[name] for name in ("large", "last", "small3", "scalar")}
    options = {"dtype": "bfloat16", "layouts": {"last": "nChw16c", "large": "ba"}}
    mm.save(moved(floats), path, **options)
    assert path.read_bytes() == saved(floats, **options)
    assert_same(mm.load(path, device="cuda", dtype="float32"), mm.load(path, dtype="float32"))
    target = moved({name: torch.zeros_like(tensor) for name, tensor in floats.items()})
    assert_same(mm.load(path, into=target), mm.load(path, dtype="float32"))
    if any_gpu.card:
        assert bool(any_gpu.card.calls["kernel"]) == bool(any_gpu.cupy)


def test_slices_are_packed_and_their_gaps_left_alone(any_gpu, path):
    base = torch.randn(600, 200)
    mm.save(base.to("cuda")[::2, 3:150], path)
    assert path.read_bytes() == saved(base[::2, 3:150])
    target, expected = torch.ones(600, 200).to("cuda"), torch.ones(600, 200)
    mm.load(path, into=target[300:, 50:197])
    expected[300:, 50:197] = base[::2, 3:150]
    assert torch.equal(target.cpu(), expected)


def test_ties_and_overlaps_are_kept(any_gpu, path):
    def tied(flat):
        return {"a": flat, "b": flat.detach(), "part": flat[5:30_000].view(5, -1)}

    flat = torch.randn(50_000)
    mm.save(tied(flat.to("cuda")), path)
    assert path.read_bytes() == saved(tied(flat))
    loaded = mm.load(path, device="cuda")
    assert loaded["a"] is loaded["b"]
    assert loaded["part"].data_ptr() == loaded["a"].data_ptr() + 20
    assert_same(loaded, tied(flat))


def test_overlapping_views_that_a_card_cannot_use_are_copied(any_gpu, path):
    base = np.arange(16, dtype=np.complex128).view(np.uint8)
    views = {"odd": base[1:17].view("f4"), "pair": base[4:20].view("c8"), "back": base[::-1]}
    mm.save({"base": base, **views}, path)
    for framework in ("torch", "numpy") if any_gpu.cupy else ("torch",):
        loaded = mm.load(path, device="cuda", framework=framework)
        for name, view in views.items():
            array = loaded[name]
            start = array.data_ptr() if framework == "torch" else array.data.ptr
            assert not start % view.itemsize
            assert mm.transfer(array, np.empty(view.shape, view.dtype)).tobytes() == view.tobytes()


@pytest.mark.parametrize("dtype", [None, "bfloat16"])
@pytest.mark.parametrize(("name", "offset"), [("large", 5 * CAPACITY + 1), ("small7", 2)])
def test_damage_is_refused(any_gpu, path, name, offset, dtype):
    mm.save({name: state()[name] for name in ("large", "small6", "small7")}, path)
    flip(path, name, offset)
    with pytest.raises(mm.CorruptError, match=f"for '{name}'\\."):
        mm.load(path, device="cuda", dtype=dtype)
    mm.load(path, device="cuda", dtype=dtype, verify=False)


def test_damage_leaves_a_target_untouched(any_gpu, path):
    mm.save(state(), path)
    flip(path, "half", CAPACITY)
    target = moved(state(1))
    with pytest.raises(mm.CorruptError, match="half"):
        mm.load(path, into=target)
    assert_same(target, state(1))


def test_a_verified_load_reads_the_file_once(any_gpu, path, monkeypatch):
    mm.save(state(), path)
    counts, preadv = [], os.preadv
    monkeypatch.setattr(os, "preadv", lambda *a: counts.append(n := preadv(*a)) or n)
    mm.load(path, device="cuda")
    assert sum(counts) < 1.05 * path.stat().st_size
    assert len(counts) < 40  # fewer than there are small tensors


@pytest.mark.linux
@pytest.mark.parametrize("format", ["native", "safetensors"])
def test_only_an_uncached_file_is_read_directly(any_gpu, path, monkeypatch, format):
    import fcntl

    expected = {"odd": torch.ones(3, dtype=torch.uint8), "large": state()["large"]}
    mm.save(expected, path, format=format)
    direct, preadv = [], os.preadv

    def recording(fd, *arguments):
        count = preadv(fd, *arguments)
        direct.append(bool(os.O_DIRECT & fcntl.fcntl(fd, fcntl.F_GETFL)))
        return count

    monkeypatch.setattr(readahead, "_WORTH_ASKING", CAPACITY)
    monkeypatch.setattr(os, "preadv", recording)
    path.read_bytes()
    assert_same(mm.load(path, device="cuda", framework="torch"), expected)
    assert not any(direct)
    monkeypatch.setattr(readahead, "_is_cached", lambda *_: False)
    assert_same(mm.load(path, device="cuda", framework="torch"), expected)
    assert sum(direct) >= max(1, expected["large"].nbytes // pinned.CAPACITY)


def test_arrays_without_a_framework_are_cupys(gpu, path):
    values = np.arange(60_000, dtype=np.float32).reshape(200, 300)
    array = gpu.cupy.asarray(values)
    source = {"a": array, "same": array, "turned": gpu.cupy.asarray(values).transpose()[::-1]}
    mm.save(source, path)
    assert type(mm.load(path)["a"]) is np.ndarray
    loaded = mm.load(path, device="cuda")
    assert type(loaded["a"]) is gpu.cupy.ndarray and loaded["a"] is loaded["same"]
    np.testing.assert_array_equal(loaded["turned"].get(), values.T[::-1])
    target = {name: gpu.cupy.asarray(np.zeros(a.shape, np.float32)) for name, a in source.items()}
    np.testing.assert_array_equal(mm.load(path, into=target)["same"].get(), values)


def test_a_store_takes_gpu_tensors(any_gpu, path):
    rows = torch.randn(500, 70)
    with mm.open(path, "w") as store:
        store["rows"] = rows.to("cuda")
        store.append("rows", rows.to("cuda")[:100])
        store["rows"][0] = rows.to("cuda")[1]
        np.testing.assert_array_equal(store["rows"], torch.cat([rows[1:2], rows[1:], rows[:100]]))
        mm.transfer(moved(state()), store)
        size = path.stat().st_size
        mm.transfer(moved(state()), store)
        assert path.stat().st_size < size + CAPACITY  # nothing was rewritten
    assert_same(mm.load(path), state())


def test_extra_memory_does_not_grow_with_the_model(simulated, path):
    large = {"a": torch.randn(1500, 1000), "b": torch.randn(1000, 1500).T}
    target = moved({name: torch.zeros(t.shape).bfloat16() for name, t in large.items()})
    before = used(simulated)
    mm.save(large, path)
    mm.load(path, into=target)
    mm.save(target, path, dtype="float32")
    most = 2 * pinned.MAX_THREADS
    assert simulated.card.peak[0] - before <= most * CAPACITY + (256 << 10) < large["a"].nbytes / 2
    assert len(simulated.card.pinned) <= most


def test_the_pinned_buffers_at_their_real_size_are_within_the_limit():
    assert 2 * pinned.MAX_THREADS * (pinned.CAPACITY + pinned._SPARE) <= 256 << 20


@pytest.mark.parametrize(("limit", "expected"), [(1, 1), (2, 2), (5, 5), (64, pinned.MAX_THREADS)])
def test_a_transfer_keeps_to_the_limit_on_threads(monkeypatch, limit, expected):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: set(range(64)))
    monkeypatch.setenv("MMSTORE_THREADS", str(limit))
    assert pinned.threads_for(1 << 30) == expected


def test_small_tensors_share_a_read(simulated_cupy, path, monkeypatch):
    mm.save(expected := {str(k): torch.randn(k + 1) for k in range(40)}, path)
    reads, read = [], readahead.PageReader.read
    monkeypatch.setattr(readahead.PageReader, "read", lambda *a: reads.append(read(*a)))
    assert_same(mm.load(path, device="cuda"), expected)
    assert len(reads) == 1


def test_bytes_between_views_do_not_reach_the_file(any_gpu, path):
    table = torch.ones(1000, 10)
    table[:, 9] = 1234.5
    there = table.to("cuda")
    mm.save({"x": there[:, 0:2], "y": there[:, 1:3]}, path)
    assert np.float32(1234.5).tobytes() not in path.read_bytes()
    assert_same(mm.load(path), {"x": table[:, 0:2], "y": table[:, 1:3]})


def test_a_delta_is_made_on_a_gpu_and_applied_there(any_gpu, path):
    pytest.importorskip("zstandard")  # which a machine with a card and no network may lack
    old, new = state(), state()
    for tensor in list(new.values())[::2]:
        tensor[(0,) * tensor.dim() if tensor.numel() else ...] = 1
    mm.save(moved(new), path, base=moved(old))
    assert path.read_bytes() == saved(new, base=old) and path.stat().st_size < len(saved(new))
    assert_same(mm.load(path, base=old, device="cuda"), new)
    assert_same(mm.load(path, into=moved(old)), new)
