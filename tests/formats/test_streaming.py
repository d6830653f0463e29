"""gzip around any format, and bytes that are decoded only as they are needed."""

import gzip
import pickle
import tracemalloc

import numpy as np
import pytest

import mmstore as mm
from mmstore.buffers import lazy
from mmstore.buffers.lazy import LazyBuffer
from mmstore.copy import slabs, write
from tests.bits import assert_same, noise
from tests.streams import Trickle, saved, sources
from tests.system.ntfs import add_posix_rename
from tests.systems import WINDOWS

STATE = {"w": noise((3, 2)), "b": noise(2, "int8")}


@pytest.mark.parametrize("format", ["native", "safetensors", "npz", "mxnet"])
def test_gzip_around_a_file_is_unpacked(tmp_path, format, monkeypatch):
    if WINDOWS:  # since the file is replaced while it is open
        add_posix_rename(monkeypatch)
    data = saved(STATE, format=format)
    file, stream, pipe = sources(gzip.compress(data[:9]) + gzip.compress(data[9:]), tmp_path)
    for source in (file, stream, pipe):
        assert_same(mm.load(source), STATE)
    assert stream.read() == b""
    store = mm.open(file, "c")
    store["b"][0] = 1
    assert store["b"].numpy()[0] == 1 and store.verify().ok
    assert_same(dict(pickle.loads(pickle.dumps(store))), STATE)
    assert_same(pickle.loads(pickle.dumps(mm.open(file)["w"])), STATE["w"])
    mm.save({"new": np.ones(1)}, file)
    store.refresh()
    assert list(store) == ["new"]


def test_damaged_gzip_is_refused_and_no_gzip_is_mapped(tmp_path):
    data = gzip.compress(saved(np.ones(9), format="npy"))
    for damaged in (data[:-9], data[:-8] + bytes(8), data + b"more"):
        for source in sources(damaged, tmp_path):
            with pytest.raises(mm.CorruptError, match="gzip"):
                mm.load(source)
    (file := tmp_path / "a.npy.gz").write_bytes(data)
    with pytest.raises(mm.FormatError, match="cannot be mapped"):
        mm.map_tensor(file)
    with pytest.raises(mm.UnsupportedError, match="not a native file"):
        mm.open(file, "r+")


@pytest.mark.parametrize("suffix", ["mms", "safetensors", "npz", "params"])
@pytest.mark.parametrize("dtype", [None, "float64"])
def test_converting_a_compressed_file_holds_only_slabs(tmp_path, monkeypatch, suffix, dtype):
    state = {"long": np.arange(6 << 20, dtype="f4") // 1000, "columns": np.eye(300, order="F")}
    np.savez_compressed(source := tmp_path / "source.npz", **state)
    monkeypatch.setattr(slabs, "_READ", 1 << 18)
    monkeypatch.setattr(write, "CHUNK", 1 << 20)
    monkeypatch.setattr(LazyBuffer, "data", property(lambda _: pytest.fail("all of it was kept")))
    mm.repack(np.ones(2, "f4"), dtype=dtype)  # so that imports do not count
    mm.repack(np.eye(300, order="F"), "C")
    tracemalloc.start()
    try:
        mm.save(mm.open(source), target := tmp_path / f"target.{suffix}", dtype=dtype, sync=False)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 20 << 20
    assert_same(mm.load(target), {n: a.astype(dtype or a.dtype) for n, a in state.items()})


@pytest.mark.parametrize("heap", [0, 1 << 30], ids=["temporary file", "heap"])
def test_decoded_bytes_are_made_once_and_only_when_used(monkeypatch, heap):
    monkeypatch.setattr(lazy, "_HEAP", heap)
    values, calls = noise(100_000, "u1"), []

    def fill(out):
        calls.append(out.size)
        out[:] = values

    memory = LazyBuffer.whole("file", values.size, "r", fill)
    assert (memory.nbytes, calls) == (values.size, [])
    memory.read_into(part := np.empty(5, "u1"), 7)
    assert_same([part, memory.data], [values[7:12], values])
    assert calls == [values.size]
    assert isinstance(memory.data.base, np.ndarray) == bool(heap)


def test_a_pipe_is_not_believed_about_more_than_fits_in_memory(monkeypatch):
    with pytest.raises(mm.CorruptError, match="cut short"):
        mm.load(Trickle(b"\0\0\x08\2" + b"\x7f\0\0\0" * 2 + b"data"))
    monkeypatch.setattr("mmstore.formats.open.physical_memory", lambda: 10)
    state = {**STATE, "tied": STATE["w"]}
    pipe = Trickle(saved(state, format="safetensors") + b"rest")
    assert_same(loaded := mm.load(pipe), state)
    assert loaded["tied"] is loaded["w"] and pipe.held == b"rest"
