"""Calls that would misread a file, give it a misleading name, or destroy it."""

import gzip
import io
import os
import struct
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import torch

import mmstore as mm
from tests.streams import run_python, saved
from tests.systems import WINDOWS

ONES = np.ones((4, 3), "float32")
CONTAINERS = {
    "a.npz": lambda path: np.savez(path, x=ONES),
    "packed.npz": lambda path: np.savez_compressed(path, x=ONES),
    "a.pt": lambda path: torch.save(torch.ones(4, 3), path),
    "old.pt": lambda path: torch.save(torch.ones(3), path, _use_new_zipfile_serialization=False),
    "a.params": lambda path: mm.save({"x": ONES}, path),
    "a.safetensors": lambda path: mm.save(ONES, path),
    "a.mms": lambda path: mm.save(ONES, path),
    "gzipped": lambda path: path.write_bytes(gzip.compress(saved(ONES, format="npy"))),
    "tf.index": lambda path: mm.save({"x": ONES}, path, format="tensorflow"),
}


@pytest.mark.parametrize("name", CONTAINERS)
def test_map_tensor_refuses_what_open_reads(tmp_path, name):
    CONTAINERS[name](path := tmp_path / name)
    assert len(mm.open(path)) == 1
    for size in (12, path.stat().st_size):
        with pytest.raises(mm.FormatError, match=r"mmstore\.open"):
            mm.map_tensor(path, mm.Desc(size, "uint8"))
    with path.open("r+b") as file, pytest.raises(mm.FormatError, match=r"mmstore\.open"):
        mm.map_tensor(file, mm.Desc(3))


@pytest.mark.parametrize(
    "start",
    [struct.pack("<3q", 274, 0, 5000), struct.pack("<2q", 5000, 123), b"\x1f\x8b\x08\xff", b"{}\n"],
    ids=["mxnet", "safetensors", "gzip", "text"],
)
def test_map_tensor_takes_numbers_that_only_start_like_a_format(tmp_path, start):
    (path := tmp_path / "tokens.bin").write_bytes(data := start.ljust(64, b"\7"))
    assert mm.map_tensor(path, mm.Desc(32, "uint8")).buffer.tobytes() == data[:32]


@pytest.mark.parametrize("name", ["a.h5", "a.ONNX", "a.npy.gz", "a.zarr.zip", "a.pth.tar"])
def test_another_programs_suffix_takes_a_named_format(tmp_path, path, name):
    mm.save(ONES, path)
    many = {str(index): np.ones(1) for index in range(100)}
    for target in (tmp_path / name, f"memory://{tmp_path.name}/{name}"):
        for call, source in ((mm.save, ONES), (mm.save, many), (mm.transfer, path)):
            with pytest.raises(mm.UnsupportedError, match="suffix"):
                call(source, target)
        assert os.listdir(tmp_path) == [path.name]
    mm.save(ONES, tmp_path / name, format="native")
    assert mm.load(tmp_path / name).sum() == 12


@pytest.mark.parametrize("name", ["typo.pt", Path("typo.pt"), ""])
def test_a_bare_name_is_not_saved(path, name):
    mm.save(ONES, path)
    for file in (path, io.BytesIO()):
        with pytest.raises(mm.UnsupportedError, match="would save the name"):
            mm.save(name, file)
    assert mm.load(path).sum() == 12


def test_a_file_is_not_copied_onto_itself(tmp_path, path):
    with mm.open(path, "w") as store:
        store["w"] = ONES
        store.snapshot("best")
    link = tmp_path / "link.mms"
    (link.hardlink_to if WINDOWS else link.symlink_to)(path)
    with mm.open(path) as store, path.open("rb") as file:
        for source in (path, link, f"file://{path}", store, file):
            for target in (str(path), link, f"file://{path}"):
                with pytest.raises(mm.UnsupportedError, match="source itself"):
                    mm.transfer(source, target)
        with pytest.raises(mm.UnsupportedError, match="source itself"):
            mm.save(store, path, dtype="float16")
    with mm.open(path, "r+") as store:
        mm.save(store, store, dtype="float16")
        assert (store["w"].dtype, store.snapshots) == ("float16", ["best"])
    mm.save(ONES, url := f"memory://{tmp_path.name}/a.mms")
    with pytest.raises(mm.UnsupportedError, match="source itself"):
        mm.transfer(url, url)


def test_several_saves_in_one_file_are_not_cut_to_the_first(tmp_path, path):
    path.write_bytes(saved({"a": ONES}) + saved({"b": ONES}))
    for call in (mm.load, lambda source: mm.transfer(source, tmp_path / "copy.mms")):
        with pytest.raises(mm.UnsupportedError, match="several saves"):
            call(path)
    with path.open("rb") as file:
        assert [list(mm.load(file)) for _ in range(2)] == [["a"], ["b"]]


@contextmanager
def piped(data):
    reader, writer = os.pipe()
    os.write(writer, data)
    os.close(writer)
    with open(reader, "rb") as pipe:
        yield pipe


@pytest.mark.parametrize("channel", [io.BytesIO, piped])
def test_nor_are_they_in_a_channel_that_is_read_to_its_end(channel):
    def load(format, pack=gzip.compress):
        data = b"".join([saved(ONES * n, format=format) for n in (1, 2)])
        with channel(pack(data)) as stream:
            return mm.load(stream)

    assert [array.sum() for array in load("npy")] == [12, 24]
    with pytest.raises(mm.UnsupportedError, match=r"several saves.*gzip\.open"):
        load("native")
    with pytest.raises(mm.FormatError, match="accounts for"):
        load("safetensors")
    if channel is piped:
        with pytest.raises(mm.FormatError, match="accounts for"):
            load("mxnet", bytes)


@pytest.mark.parametrize(
    "save",
    [
        lambda x, file: np.savez(file, x=x),
        lambda x, file: mm.save({"x": x}, file, format="npz"),
        lambda x, file: torch.save({"x": torch.from_numpy(x)}, file),
    ],
    ids=["numpy", "mmstore", "torch"],
)
def test_several_zip_archives_are_not_cut_to_the_last(path, save):
    with path.open("wb") as file:
        save(ONES, file)
        start = file.tell()
        save(2 * ONES, file)
    for call in (mm.load, mm.open):
        with pytest.raises(mm.UnsupportedError, match=f"several saves.* byte {start:,}"):
            call(path)
    with path.open("rb") as file:
        file.seek(start)
        assert mm.load(file)["x"].sum() == 24


def test_a_file_is_not_overwritten_through_a_channel_while_it_is_read(path):
    mm.save({"w": ONES}, path)
    before = path.read_bytes()
    with mm.open(path) as store, path.open("r+b") as file:
        for source in (path, store, file):
            with pytest.raises(mm.UnsupportedError, match="source itself"):
                mm.transfer(source, file)
    with path.open("ab") as file:
        mm.transfer(path, file)
    assert path.read_bytes() == 2 * before


def test_raw_bytes_go_into_no_container_of_flax_or_keras(monkeypatch, tmp_path):
    if not find_spec("jax"):
        pytest.skip("JAX is not installed")
    monkeypatch.setenv("KERAS_BACKEND", "jax")
    monkeypatch.setenv("KERAS_HOME", str(tmp_path))
    code = """
        import io, jax.numpy as jnp, keras, numpy as np, pytest, mmstore as mm
        from flax import nnx

        def load(into):
            data = np.arange(8, dtype="float32").tobytes()
            return mm.load(io.BytesIO(data), into=into, format="raw")

        dense = keras.layers.Dense(2)
        dense.build((1, 3))
        params = {"bias": jnp.zeros(2), "kernel": jnp.zeros((3, 2))}
        for target in (nnx.Linear(3, 2, rngs=nnx.Rngs(0)), params, [params], dense):
            with pytest.raises(mm.UnsupportedError, match="list of Descs"):
                load(target)
        assert load([jnp.zeros(6), jnp.zeros(2)])[1].tolist() == [6, 7]
    """
    result = run_python(code)
    assert result.returncode == 0, result.stderr


class Counted(torch.nn.Module):
    def __init__(self, kept):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(2))
        if isinstance(kept, torch.Tensor):
            self.register_buffer("kept", kept, persistent=False)
        else:
            self.kept = kept


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("format", ["npy", "mxnet", "raw"])
@pytest.mark.parametrize("kept", [7, [torch.ones(3)], torch.ones(3)])
def test_a_format_with_no_metadata_drops_no_marked_state(path, format, kept):
    mm.register(Counted, aux=["kept"])
    model = torch.nn.Sequential(Counted(kept))
    if format == "raw" and isinstance(kept, int):
        assert saved(model, format=format) == saved(torch.ones(2), format=format)
        return
    with pytest.raises(mm.UnsupportedError, match="marked attributes 'kept'"):
        mm.save({"model": model}, path, format=format)
    assert not path.exists()
    mm.save(model.state_dict(), path, format=format)
