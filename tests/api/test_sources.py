"""Which format a target gets, and sources that are not local files."""

import io
import pickle

import numpy as np
import pytest
import zarr

import mmstore as mm
from tests.memory.bits import assert_same, noise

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
        pickle.loads(data)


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


def test_a_zarr_view_pickles_as_a_path_even_after_close(path):
    mm.save({f"w{index}": np.full(2, index) for index in range(100)}, path)
    with mm.open(path) as store:
        view = store.as_zarr()
    assert len(data := pickle.dumps(view)) < 1024
    assert zarr.open_group(pickle.loads(data), mode="r")["w7"][:].tolist() == [7, 7]


def test_a_store_is_created_beside_an_index_of_the_same_name(tmp_path):
    (tmp_path / "vectors.index").write_bytes(b"another program's")
    with mm.open(tmp_path / "vectors", "a") as store:
        store["w"] = np.ones(2)
    assert list(mm.load(tmp_path / "vectors")) == ["w"]
