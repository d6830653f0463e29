"""GGUF, HDF5 and .keras work wherever the other formats do."""

import gzip
import pickle

import fsspec
import numpy as np
import pytest

import mmstore as mm
from tests.formats.libraries import descriptors, small_gguf, small_hdf5, small_keras
from tests.streams import sources
from tests.system.ntfs import add_posix_rename
from tests.systems import WINDOWS

pytestmark = pytest.mark.usefixtures("hdf5_child")
W = [[0, 1, 2], [3, 4, 5]]


@pytest.fixture(params=[small_gguf, small_hdf5, small_keras])
def file(request, tmp_path):
    return request.param(tmp_path / "model")


def test_pipes_file_objects_gzip_and_urls(tmp_path, file):
    data, expected = file.read_bytes(), repr(mm.load(file, dtype="float32"))
    fsspec.filesystem("memory").pipe(url := f"memory://{tmp_path.name}/model", data)
    (tmp_path / "later").write_bytes(b"start" + data)
    with open(tmp_path / "later", "rb") as later:
        later.seek(5)
        packed = sources(gzip.compress(data), tmp_path, "packed")
        for source in (*sources(data, tmp_path), *packed, url, later):
            assert repr(mm.load(source, dtype="float32")) == expected


def test_a_store_pickles_refreshes_and_lets_go(file, monkeypatch):
    if WINDOWS:  # since the file is replaced while it is open
        add_posix_rename(monkeypatch)
    before = descriptors()
    with mm.open(file) as store:
        assert not store.verify().damaged
        assert pickle.loads(pickle.dumps(store["w"])).numpy().tolist() == W
        with pickle.loads(pickle.dumps(store)) as twin:
            assert list(twin) == list(store)
        mm.save({"new": np.ones(1)}, file)
        kept = store["w"]
        store.refresh()
        assert list(store) == ["new"]
    assert kept.numpy().tolist() == W
    del kept, store, twin
    assert descriptors() == before


def test_private_changes_stay_out_of_the_file(file):
    data = file.read_bytes()
    mm.load(file, mmap=True)["w"][0] = 9
    with pytest.raises(mm.UnsupportedError, match="not a native file"):
        mm.open(file, "r+")
    assert file.read_bytes() == data
