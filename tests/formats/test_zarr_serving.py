"""`Store.as_zarr()` under Zarr, xarray and Dask."""

import asyncio
import pickle
import warnings

import numpy as np
import pytest
import zarr
from hypothesis import given, settings
from zarr.abc.store import OffsetByteRequest, RangeByteRequest, Store, SuffixByteRequest
from zarr.core.buffer import default_buffer_prototype

import mmstore as mm
from mmstore.contents.table import Contents
from mmstore.formats.zarr import as_zarr, mapped_store
from mmstore.tensor.arrays import item_of
from mmstore.testing import tensors
from tests.bits import DTYPES, assert_same, noise
from tests.system.ntfs import add_posix_rename
from tests.systems import WINDOWS

PROTOTYPE = default_buffer_prototype()


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(mapped_store, "_CHUNK", 400)
    mapped_store._chunk_shape.cache_clear()
    yield
    mapped_store._chunk_shape.cache_clear()


def served(tree, path, **options):
    mm.save(tree, path, **options)
    with mm.open(path) as store:
        return store.as_zarr()


def get(store, key, request=None):
    return asyncio.run(store.get(key, PROTOTYPE, request))


def listed(keys):
    async def gather():
        return sorted([key async for key in keys])

    return asyncio.run(gather())


def test_every_dtype_and_rank(path):
    tree = {f"{d}{len(s)}": noise(s, d) for d in DTYPES for s in [(), (0, 2), (2, 3, 4)]}
    group = zarr.open_group(served(tree, path), mode="r")
    assert_same({name: np.asarray(group[name][...]) for name in tree}, tree)


@pytest.mark.parametrize("layout", [None, "nhwc", "dcba", "nChw16c", "OIhw4i4o"])
def test_every_layout_over_many_chunks(path, small_chunks, layout):
    values = noise((5, 19, 3, 7))
    array = zarr.open_group(served({"x": values}, path, layouts={"x": layout}), mode="r")["x"]
    assert array.nchunks > 4
    assert_same(array[...], values)
    assert_same(array[1:4, 17:, 2, ::2], values[1:4, 17:, 2, ::2])


@settings(max_examples=40)
@given(tensors())
def test_any_description(small_chunks, tensor):
    store = as_zarr(Contents({"x": item_of(tensor)}))
    assert_same(np.asarray(zarr.open_array(store, path="x", mode="r")[...]), np.asarray(tensor))


def test_foreign_files(tmp_path, small_chunks):
    values = noise((41, 100), "int32")
    np.save(tmp_path / "a.npy", np.asfortranarray(values.astype(">i4")))
    zarr.create_array(tmp_path / "a.zarr", data=values, chunks=(7, 7))
    np.savez_compressed(tmp_path / "a.npz", tensor=values)
    for name in ("a.npy", "a.npz", "a.zarr"):
        sent = pickle.dumps(mm.open(tmp_path / name).as_zarr())
        assert len(sent) < 2048
        assert_same(zarr.open_array(pickle.loads(sent), path="tensor", mode="r")[...], values)


def test_names_structure_and_attributes(path):
    x = np.arange(3)
    tree = {"model": {"fc.weight": x, "..": x}, "a": x + 1, "a/b": x + 2, "step": (1, 2)}
    store = served(tree, path, attrs={"title": "t"})
    for consolidated in (True, False):
        group = zarr.open_group(store, mode="r", use_consolidated=consolidated)
        assert sorted(group) == ["a", "a~2", "model"] and group.attrs["title"] == "t"
        assert_same(group["model/fc.weight"][...], x)
    assert_same(mm.load(store), tree)


def test_a_chunk_is_the_mapped_bytes(path):
    with mm.open(path, "w") as store:
        x = store.create("x", mm.Desc((4096, 1024), "float32"))
        view = store.as_zarr()
        array = zarr.open_array(view, path="x", mode="r")
        assert array.chunks == (1024, 1024)
        x[3000, 5] = 2
        assert array[3000, 5] == 2
        chunk = get(view, "x/c/2/0").as_numpy_array()
        assert np.shares_memory(chunk, np.asarray(x)) and not chunk.flags.writeable
        store["x"] = np.zeros(2)
    assert array[3000, 5] == 2


def test_listing_and_byte_ranges(path, small_chunks):
    values = noise((2, 101))
    store = served({"g": {"x": values, "s": np.array(1)}}, path)
    assert isinstance(store, Store) and store.read_only and store.supports_listing
    chunks = [f"g/x/c/{row}/{column}" for row in "01" for column in "01"]
    keys = ["g/s/c", "g/s/zarr.json", *chunks, "g/x/zarr.json", "g/zarr.json", "zarr.json"]
    assert listed(store.list()) == keys
    for prefix in ("g/", "g/x", "g/x/c/1/", "zarr", "nothing"):
        assert listed(store.list_prefix(prefix)) == [k for k in keys if k.startswith(prefix)]
    below = {"": ["g", "zarr.json"], "g/x/": ["c", "zarr.json"], "g/x/c": ["0", "1"], "no": []}
    assert {prefix: listed(store.list_dir(prefix)) for prefix in below} == below
    for key in keys:
        whole = get(store, key).to_bytes()
        assert asyncio.run(store.exists(key)) and asyncio.run(store.getsize(key)) == len(whole)
        requests = [RangeByteRequest(1, 6), OffsetByteRequest(3), *map(SuffixByteRequest, (0, 2))]
        requests.append(SuffixByteRequest(10**6))
        parts = asyncio.run(store.get_partial_values(PROTOTYPE, [(key, r) for r in requests]))
        assert [p.to_bytes() for p in parts] == [whole[1:6], whole[3:], b"", whole[-2:], whole]
    assert get(store, "g/x/c/1/0").to_bytes() == values[1, :51].tobytes()
    for key in ("", "g", "g/x/c", "g/x/c/2/0", "g/x/c/00/0", "g/x/c/-1/0", "g/s/c/0", "/zarr.json"):
        assert get(store, key) is None and not asyncio.run(store.exists(key))


def test_it_is_read_only(path):
    store = served({"x": np.ones(3)}, path)
    array = zarr.open_array(store, path="x", mode="r")
    for change in (
        lambda: array.__setitem__(0, 5),
        lambda: array.attrs.update({"a": 1}),
        lambda: zarr.open_group(store, mode="w"),
        lambda: asyncio.run(store.delete("x/c/0")),
        lambda: store.with_read_only(False),
    ):
        with pytest.raises(ValueError, match="read-only"):
            change()
    assert_same(mm.load(path), {"x": np.ones(3)})


def test_a_pickle_is_a_reference(path, monkeypatch):
    if WINDOWS:  # since the file is replaced while it is open
        add_posix_rename(monkeypatch)
    store = served({"x": (values := noise((500, 500)))}, path)
    sent = pickle.dumps(store)
    assert len(sent) < 1024 and pickle.loads(sent) == store
    assert_same(zarr.open_array(pickle.loads(sent), path="x", mode="r")[...], values)
    assert served({"x": values}, path) != store
    with pytest.raises(mm.MismatchError, match="replaced"):
        pickle.loads(sent)


def test_a_pickle_of_many_tensors_is_as_small_and_notices_a_commit(path):
    sent = pickle.dumps(served({f"t{n}": np.array([n]) for n in range(300)}, path))
    assert len(sent) < 1024
    assert zarr.open_array(pickle.loads(sent), path="t299", mode="r")[0] == 299
    with mm.open(path, "r+") as store:
        store["t1"] = np.array([5])
    with pytest.raises(mm.MismatchError, match="as_zarr"):
        pickle.loads(sent)


def test_private_changes_go_with_a_pickle(path):
    mm.save({"x": np.ones(3)}, path)
    store = mm.open(path, "c")
    store["x"][0] = 7
    copy = pickle.loads(pickle.dumps(store.as_zarr()))
    assert zarr.open_array(copy, path="x", mode="r")[...].tolist() == [7, 1, 1]


def test_xarray(tmp_path, path):
    xr = pytest.importorskip("xarray")
    x = np.arange(12).reshape(4, 3)
    mm.save({"x": x, "tied": x, "y": np.arange(4), "t": np.ones(3), "g": {"z": np.ones(2)}}, path)
    with mm.open(path, "r+") as store, warnings.catch_warnings(action="error"):
        store["t"].attrs["dimension_names"] = ["t"]
        store.attrs["title"] = "mine"
        data = xr.open_zarr(store.as_zarr(), chunks=None)
        assert xr.open_zarr(store.as_zarr(), group="g", chunks=None)["z"].sum() == 2
    assert data.attrs == {"title": "mine"} and list(data.coords) == ["t"]
    assert_same((data["x"] + data["y"]).values, x + np.arange(4)[:, None])
    # What is computed from it must not inherit its ties or its list of arrays.
    data.assign(tied=data["x"] * 2).drop_vars("y").to_zarr(tmp_path / "b.zarr", consolidated=False)
    assert_same(mm.load(tmp_path / "b.zarr")["tied"], x * 2)


def test_a_dask_cluster_reduces_a_tensor(tmp_path, path):
    distributed, da = pytest.importorskip("distributed"), pytest.importorskip("dask.array")
    values = np.random.default_rng(0).integers(0, 100, (3001, 1000), "i4")
    store = served({"x": values, "half": values[:9].astype("bfloat16")}, path)
    x, half = (da.from_zarr(store, component=name) for name in ("x", "half"))
    assert x.npartitions == 3
    cluster = distributed.LocalCluster(
        n_workers=2,
        threads_per_worker=1,
        processes=True,
        host="127.0.0.1",
        scheduler_port=0,
        dashboard_address=None,
        scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
        local_directory=str(tmp_path),
    )
    with cluster, distributed.Client(cluster):
        assert_same(x.sum(axis=0).compute(), values.sum(axis=0))
        assert half.astype("f8").sum().compute() == values[:9].sum()
