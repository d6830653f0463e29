"""torch has no read-only tensors, so each one of a read-only tensor must have pages of its own."""

import gzip
from pathlib import Path

import numpy as np
import pytest
import torch

import mmstore as mm
from mmstore.buffers import private
from mmstore.system import mmap
from tests.native.helpers import noise

VALUES = noise(0, 300, 4000)  # whose rows share pages, and which is too large to be just copied


def saved(folder, name):
    mm.save({"x": VALUES}, folder / name)
    return mm.open(folder / name)["x"]


def mapped(folder):
    np.save(folder / "x.npy", VALUES)
    return mm.map_tensor(folder / "x.npy", mode="r")


def unlinked(folder):
    tensor = mapped(folder)
    (folder / "x.npy").unlink()
    return tensor


def in_a_writer(folder, then):
    store = mm.open(folder / "x.mms", "x")
    store["x"] = VALUES
    tensor = store["x"]
    then(store)
    return tensor


def compressed(folder):
    np.savez_compressed(folder / "x.npz", x=VALUES)
    return mm.open(folder / "x.npz")["x"]


def gzipped(folder):
    np.save(folder / "x.npy", VALUES)
    (folder / "x.npy.gz").write_bytes(gzip.compress((folder / "x.npy").read_bytes(), 0))
    return mm.open(folder / "x.npy.gz")["tensor"]


SOURCES = {
    "native": lambda folder: saved(folder, "x.mms"),
    "safetensors": lambda folder: saved(folder, "x.safetensors"),
    "mapped": mapped,
    "unlinked": unlinked,
    "closed": lambda folder: in_a_writer(folder, mm.Store.close),
    "deleted": lambda folder: in_a_writer(folder, mm.Store.clear),
    "compressed": compressed,
    "gzipped": gzipped,
}


@pytest.mark.parametrize("can_remap", [True, False])
@pytest.mark.parametrize("source", SOURCES.values(), ids=SOURCES)
def test_each_torch_tensor_starts_from_the_file(tmp_path, monkeypatch, source, can_remap):
    if not can_remap:
        monkeypatch.setattr(mmap.backend, "map_again", lambda *_: None)
    tensor, held = source(tmp_path), []
    for share in (mm.Tensor.torch, torch.from_dlpack):
        for key in (..., 1, 2, 1, np.s_[5:9, ::2]):
            item = share(tensor[key])
            assert np.array_equal(item, VALUES[key])
            held.append(item.fill_(len(held)))
    assert [item.unique().tolist() for item in held] == [[n] for n in range(len(held))]
    mm.save({"x": tensor}, tmp_path / "copy.mms", sync=False)
    assert np.array_equal(tensor, VALUES)
    assert np.array_equal(mm.load(tmp_path / "copy.mms")["x"], VALUES)


def test_it_is_a_view_of_the_file_until_it_is_written(path):
    writable = mm.map_tensor(path, mm.Desc(4), "w")
    seen = mm.map_tensor(path, writable.desc, "r").torch()
    assert not seen.any()
    writable[1] = 3
    assert seen.tolist() == [0, 3, 0, 0]


def test_it_keeps_its_bytes_from_the_writer(path):
    with mm.open(path, "x") as writer:
        writer["x"] = VALUES
        with mm.open(path) as reader:
            held = reader["x"].torch()
        for seed in (1, 2, 3):
            writer["x"] = noise(seed, *VALUES.shape)
    assert np.array_equal(held, VALUES)


def test_in_mode_c_it_is_the_tensors_own_memory(path):
    mm.save({"x": np.zeros(2)}, path)
    with mm.open(path, "c") as store:
        (tensor := store["x"]).torch()[0] = 1
    assert tensor.torch().tolist() == [1, 0]


@pytest.mark.linux
@pytest.mark.parametrize("width", [6, 9000])
def test_many_rows_take_few_mappings(path, monkeypatch, width):
    monkeypatch.setattr(private, "_PLENTY", mmap.mapping_count() + 20)
    mm.save({"x": (values := noise(1, 1000, width))}, path, sync=False)
    tensor, order = mm.open(path)["x"], np.random.default_rng(0).permutation(2000) % 1000
    rows = [tensor[index].torch().add_(1) for index in order]
    assert Path("/proc/self/maps").read_text().count(str(path)) < 100
    assert np.array_equal(torch.stack(rows), values[order] + 1) and np.array_equal(tensor, values)
