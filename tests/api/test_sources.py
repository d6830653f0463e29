"""Which format a target gets, and sources that are not local files."""

import io
import pickle
import sys
from pathlib import Path

import numpy as np
import pytest
import zarr

import mmstore as mm
from tests.bits import assert_same, noise

STATE = {"a": noise((2, 3)), "b": noise(2, "int32")}
FORMATS = {
    "a.pt": "native",
    "a.SafeTensors": "safetensors",
    "a.npz": "npz",
    "a.params": "mxnet",
    "a.zarr": "zarr",
}


@pytest.mark.parametrize("name", FORMATS)
def test_the_suffix_chooses_the_format_unless_one_is_named(tmp_path, path, name):
    mm.save(STATE, path)
    assert_same(mm.load(mm.transfer(path, tmp_path / name), format=FORMATS[name]), STATE)
    mm.save(STATE, other := tmp_path / f"other-{name}", format="native")
    assert_same(mm.load(other, format="native"), STATE)


def test_a_prefix_opens_pickles_and_refreshes(tmp_path):
    mm.save(STATE, prefix := tmp_path / "model", format="tensorflow")
    store = mm.open(prefix)
    assert_same(dict(pickle.loads(data := pickle.dumps(store))), STATE)
    mm.save({"c": np.ones(1)}, prefix, format="tensorflow")
    store.refresh()
    assert list(store) == ["c"]
    with pytest.raises(mm.MismatchError, match="replaced"):
        list(pickle.loads(data))


def test_a_format_that_does_not_suit_the_target_is_refused(path):
    with mm.open(path, "w") as store, pytest.raises(mm.UnsupportedError, match="stays native"):
        mm.save(STATE, store, format="npz")
    with pytest.raises(mm.UnsupportedError, match="several files"):
        mm.save(STATE, io.BytesIO(), format="zarr")
    with pytest.raises(mm.UnsupportedError, match="cannot be written"):
        mm.save(STATE, path, format="pytorch")


def test_objects_of_zarrs_are_sources_and_not_targets(path):
    group = zarr.create_group(zarr.storage.MemoryStore())
    array = group.create_array("a", data=STATE["a"])
    for source in (group, group.store):
        assert_same(mm.load(source), {"a": STATE["a"]})
        assert_same(dict(pickle.loads(pickle.dumps(mm.open(source)))), {"a": STATE["a"]})
    assert_same(mm.transfer(array, np.zeros((2, 3), "f4")), STATE["a"])
    mm.save(group, path)
    assert_same(mm.load(path), {"a": STATE["a"]})
    for call in (lambda: mm.transfer(path, group), lambda: mm.open(group, "r+")):
        with pytest.raises(mm.UnsupportedError):
            call()


@pytest.mark.parametrize("name", FORMATS)
def test_a_url_is_saved_to_and_loaded_but_never_mapped(tmp_path, name):
    mm.save(STATE, url := f"memory://{tmp_path.name}/{name}")
    assert_same(mm.load(url), STATE)
    calls = (
        mm.open,
        mm.map_tensor,
        lambda u: mm.load(u, mmap=True),
        lambda u: mm.map_network(u, {}),
    )
    for call in calls:
        with pytest.raises(mm.UnsupportedError, match="`load`"):
            call(url)


def test_raw_bytes_load_from_a_url(tmp_path):
    mm.save(STATE, url := f"memory://{tmp_path.name}/raw", format="raw")
    target = {name: np.zeros_like(array) for name, array in STATE.items()}
    assert_same(mm.load(url, into=target, format="raw"), STATE)
    assert_same(mm.load(url, into={n: mm.Desc(a.shape, a.dtype) for n, a in STATE.items()}), STATE)


def test_a_url_is_held_to_the_format_that_is_named(tmp_path):
    mm.save(STATE, url := f"memory://{tmp_path.name}/a.npz")
    with pytest.raises(mm.FormatError, match="has format 'npz', not 'native'"):
        mm.load(url, format="native")


def test_a_zarr_url_without_fsspec_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "fsspec", None)
    for call in (mm.load, lambda url: mm.save(STATE, url)):
        with pytest.raises(mm.UnsupportedError, match=r"mmstore\[fsspec\]"):
            call("memory://nowhere/a.zarr")


def test_a_zarr_view_pickles_as_a_path_even_after_close(path):
    mm.save({f"w{index}": np.full(2, index) for index in range(100)}, path)
    with mm.open(path) as store:
        view = store.as_zarr()
    assert len(data := pickle.dumps(view)) < 1024
    assert zarr.open_group(pickle.loads(data), mode="r")["w7"][:].tolist() == [7, 7]


def test_a_store_is_created_beside_an_index_of_the_same_name(tmp_path):
    (tmp_path / "vectors.index").write_bytes(b"another program's")
    with pytest.raises(FileNotFoundError):
        mm.load(tmp_path / "vectors")
    with mm.open(tmp_path / "vectors", "a") as store:
        store["w"] = np.ones(2)
    assert list(mm.load(tmp_path / "vectors")) == ["w"]


def test_a_checkpoints_usual_suffix_gets_a_native_file(tmp_path):
    for name in ("a.pt", "a.pth", "a.ckpt", "a.bin"):
        mm.save(STATE, tmp_path / name)
        assert_same(mm.load(tmp_path / name, format="native"), STATE)


def test_a_tensorflow_index_without_its_path_asks_for_it(tmp_path):
    mm.save(STATE, ours := tmp_path / "a.index", format="tensorflow")
    for index in (ours, Path(__file__).parents[1] / "data/tensorflow/two_shards.index"):
        with pytest.raises(mm.FormatError, match=r"TensorFlow checkpoint.*Pass its path"):
            mm.load(io.BytesIO(index.read_bytes()))


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        (None, r"no Zarr store.*It is empty"),
        ("notes.txt", r"no Zarr store.*'notes\.txt'"),
        ("rank-00000-0123456789abcdef.mms", "save did not finish"),
        ("__0_0.distcp", "has no .metadata"),
    ],
)
def test_a_directory_of_no_format_says_what_was_expected(tmp_path, entry, message):
    if entry:
        (tmp_path / entry).touch()
    with pytest.raises(IsADirectoryError, match=message) as raised:
        mm.load(tmp_path)
    assert isinstance(raised.value, mm.FormatError) and raised.value.filename == str(tmp_path)
    assert str(pickle.loads(pickle.dumps(raised.value))) == str(raised.value)


def test_a_zarr_opens_by_its_metadata_file(tmp_path):
    mm.save(STATE, tmp_path / "a.zarr")
    assert_same(mm.load(tmp_path / "a.zarr/zarr.json"), STATE)


def test_a_change_to_a_foreign_store_points_to_converting_it(tmp_path):
    mm.save(STATE, tmp_path / "a.npz")
    with pytest.raises(mm.UnsupportedError, match="Convert it"):
        mm.open(tmp_path / "a.npz")["c"] = np.ones(1)
