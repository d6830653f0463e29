"""Hierarchies that Zarr, xarray and TensorStore wrote, whole and damaged."""

import copy
import json
import pickle
import random
import shutil
import warnings
from multiprocessing.reduction import ForkingPickler

import ml_dtypes
import numcodecs
import numpy as np
import pytest
import zarr
from zarr.codecs import BloscCodec, BytesCodec, Crc32cCodec, TransposeCodec

import mmstore as mm
from mmstore.formats.zarr import read_object, reader
from tests.bits import assert_same, noise
from tests.streams import run_python

pytestmark = pytest.mark.filterwarnings("ignore:.*not have a Zarr V3 specification")
versions = pytest.mark.parametrize("version", [2, 3])

VALUES = noise((7, 5, 6), "int32")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "data.zarr"


def nest(store, version=3):
    group = zarr.create_group(store, zarr_format=version, attributes={"title": "é", "n": [1, 2]})
    group.create_array("x", data=VALUES, chunks=(3, 2, 4), attributes={"unit": "m"})
    group.create_group("in", attributes={"depth": 1}).create_array("y", data=np.arange(4.0))
    return {"in": {"y": np.arange(4.0)}, "x": VALUES}


def edit(file, **changes):
    file.write_text(json.dumps({**json.loads(file.read_text()), **changes}))


@versions
def test_groups_are_dicts_and_paths_are_names(path, version):
    expected = nest(path, version)
    assert_same(mm.load(path), expected)
    with mm.open(path) as store:
        assert sorted(store) == ["in/y", "x"]
        assert dict(store.attrs) == {"title": "é", "n": [1, 2], "in/depth": 1}
        assert dict(store["x"].attrs) == {"unit": "m"}
        assert_same(store["x"][2:5, 1], VALUES[2:5, 1])
    assert_same(mm.load(path / "in"), expected["in"])
    assert_same(mm.load(path / "x"), VALUES)


@versions
def test_any_store_group_or_array(tmp_path, path, version):
    expected = nest(memory := zarr.storage.MemoryStore(), version)
    assert_same(mm.load(memory), expected)
    assert_same(mm.load(zarr.open_group(memory)["in"]), expected["in"])
    assert_same(mm.load(zarr.open_group(memory)["x"]), VALUES)
    with zarr.storage.ZipStore(tmp_path / "store.bin", mode="w") as archive:
        nest(archive, version)
    assert_same(mm.load(tmp_path / "store.bin"), expected)
    assert_same(mm.load(zarr.storage.ZipStore(tmp_path / "store.bin")), expected)
    nest(path, version)
    assert_same(mm.load(shutil.make_archive(path, "zip", tmp_path, path.name)), expected)


@versions
@pytest.mark.filterwarnings("ignore:Consolidated metadata")
def test_a_store_that_cannot_list_needs_consolidated_metadata(path, version):
    class Blind(zarr.storage.LocalStore):
        supports_listing = False

    class NoIndexPages(zarr.storage.LocalStore):
        def list_dir(self, prefix):
            return super().list_dir("missing")

    expected = nest(path, version)
    for store in (Blind(path), NoIndexPages(path)):
        with pytest.raises(mm.UnsupportedError, match="consolidate"):
            mm.load(store)
    zarr.consolidate_metadata(path)
    assert_same(mm.load(Blind(path)), expected)
    zarr.create_array(path / "z", data=VALUES, zarr_format=version)
    assert list(mm.load(path)) == ["in", "x", "z"]  # which the consolidated form lacks


ENCODINGS = {
    "fortran": {"zarr_format": 2, "order": "F"},
    "big-endian-2": {"zarr_format": 2, "dtype": ">i4"},
    "filters": {
        "zarr_format": 2,
        "filters": [numcodecs.Delta("i4")],
        "compressors": numcodecs.LZ4(),
    },
    "nested": {"zarr_format": 2, "chunk_key_encoding": {"name": "v2", "separator": "/"}},
    "transposed": {"filters": [TransposeCodec(order=(2, 0, 1))]},
    "big-endian-3": {"serializer": BytesCodec(endian="big")},
    "blosc": {"compressors": BloscCodec()},
    "sharded": {"shards": (6, 4, 4)},
    "index-first": {
        "compressors": BloscCodec(),
        "shards": {"shape": (6, 4, 4), "index_location": "start"},
    },
}


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_every_encoding_gives_the_same_values(path, encoding):
    options = {"shape": VALUES.shape, "chunks": (3, 2, 4), "dtype": "i4", **ENCODINGS[encoding]}
    zarr.create_array(path, **options)[...] = VALUES
    assert_same(mm.load(path), VALUES)


@versions
def test_missing_chunks_and_arrays_of_one_or_no_element(path, version):
    group = zarr.create_group(path, zarr_format=version)
    group.create_array("empty", shape=(0, 3), dtype="f4")
    group.create_array("holes", shape=(6,), chunks=(2,), dtype="i2", fill_value=7)[2:4] = 1
    group.create_array("scalar", shape=(), dtype="f8")[...] = 2.5
    group.create_array("unset", shape=(), dtype="u1", fill_value=3)
    expected = {
        "empty": np.empty((0, 3), "f4"),
        "holes": np.array([7, 7, 1, 1, 7, 7], "i2"),
        "scalar": np.array(2.5),
        "unset": np.array(3, "u1"),
    }
    assert_same(mm.load(path), expected)


@versions
@pytest.mark.filterwarnings("ignore:Consolidated metadata")
def test_what_xarray_writes(path, version):
    xr = pytest.importorskip("xarray")
    days = np.arange("2020-01-01", "2020-01-04", dtype="M8[D]").astype("M8[ns]")
    coords = {"time": days, "city": ["Oslo", "Köln"], "who": ("city", np.array(["a", "b"], "O"))}
    values = np.array([[1, 2], [np.nan, 4], [5, 6]])
    data = xr.Dataset({"t": (("time", "city"), values), "p": (("time", "city"), values)}, coords)
    data["q"] = data["t"]
    packing = {"dtype": "i2", "scale_factor": 0.5, "_FillValue": -9}
    data.to_zarr(path, zarr_format=version, encoding={"p": packing, "q": {"_FillValue": -1.5}})
    loaded = mm.load(path)
    assert loaded["city"] == ["Oslo", "Köln"] and loaded["who"] == ["a", "b"]
    assert_same(loaded["t"], values)
    with mm.open(path) as store:
        assert store["time"].attrs["units"].startswith("days since 2020-01-01")
        again = xr.open_zarr(store.as_zarr(), chunks=None)
        xr.testing.assert_equal(again, data.drop_vars(["city", "who"]))
    mm.transfer(path, copy := path.with_name("copy.zarr"))
    again = xr.open_zarr(copy, chunks=None, consolidated=False)
    xr.testing.assert_equal(again, data)
    assert not again.attrs and mm.load(copy)["city"] == ["Oslo", "Köln"]


@versions
def test_arrays_that_are_not_tensors_leave_the_rest_readable(path, version):
    group = zarr.create_group(path, zarr_format=version)
    group.create_array("when", data=np.array([1, 2], "M8[s]"))
    group.create_array("records", shape=(2,), dtype=[("a", "i4"), ("b", "f4")])
    group.create_array("corpus", shape=(10**7,), dtype=str)
    for name in ("corpus", "records"):
        with pytest.raises(mm.UnsupportedError, match=f"'{name}'.*select"):
            mm.load(path, select=name)
    with pytest.raises(mm.UnsupportedError, match="not a tensor"):
        mm.transfer(path, path.with_suffix(".mms"))
    store = mm.open(path)
    assert list(mm.load(path, select="when")) == ["when"] and not store.verify().damaged
    assert store["when"].attrs["dtype"] == "datetime64[s]"
    assert_same(np.asarray(store["when"]), np.array([1, 2]))


@versions
@pytest.mark.filterwarnings("ignore:Numcodecs codecs")
def test_a_codec_that_is_not_installed_is_no_damage(path, version, monkeypatch):
    expected = nest(path, version)
    if version == 2:
        edit(path / "x/.zarray", compressor={"id": "pcodec"})
    else:
        edit(path / "x/zarr.json", codecs=[{"name": "numcodecs.pcodec", "configuration": {}}])
    monkeypatch.delitem(numcodecs.registry.codec_registry, "pcodec", raising=False)
    for into in (None, copy.deepcopy(expected)):
        with pytest.raises(mm.UnsupportedError, match=r"'x' needs.*pip install.*pcodec"):
            mm.load(path, into=into)
    assert_same(mm.load(path, select="in"), {"in": expected["in"]})
    assert mm.open(path)["x"].shape == VALUES.shape and not mm.open(path).verify().damaged


@pytest.mark.parametrize("driver", ["zarr", "zarr3"])
def test_bfloat16_from_tensorstore(path, driver):
    ts = pytest.importorskip("tensorstore")
    values = np.array([1.5, -2, 0, 0], ml_dtypes.bfloat16)
    spec = {"driver": driver, "kvstore": {"driver": "file", "path": str(path)}}
    layout = ts.ChunkLayout(chunk_shape=[2])
    made = ts.open(spec, create=True, dtype=ts.bfloat16, shape=[4], chunk_layout=layout).result()
    made[:2] = values[:2]
    assert_same(mm.load(path), values)


class Counting(zarr.storage.MemoryStore):
    chunks = ()

    async def get(self, key, prototype=None, byte_range=None):
        self.chunks += (key,) * key.startswith("c/")
        return await super().get(key, prototype, byte_range)


@pytest.mark.parametrize("cell", [(3, 2, 4), (1, 1, 6), (1, 5, 1), (7, 1, 1), (9, 9, 9)], ids=str)
@pytest.mark.parametrize("limit", [50, 10_000])
def test_any_range_of_bytes_is_read_through_bands(monkeypatch, cell, limit):
    monkeypatch.setattr(reader, "_BAND", 50)
    monkeypatch.setattr(reader, "_MAX_BAND", limit)
    array = zarr.create_array(store := Counting(), data=VALUES, chunks=cell)
    memory = read_object(store, "r").items["tensor"].view.buffer
    assert not store.chunks
    out = np.zeros(VALUES.nbytes, np.uint8)
    for start in range(0, out.size, 37):
        memory.read_into(out[start : start + 37], start)
    assert out.tobytes() == VALUES.tobytes()
    assert limit == 50 or len(store.chunks) == array.nchunks


def test_a_load_decodes_each_chunk_once_and_verify_uses_the_checksums():
    store = Counting()
    array = zarr.create_array(store, data=VALUES, chunks=(3, 5, 6), compressors=[Crc32cCodec()])
    assert_same(mm.load(store), VALUES)
    assert len(store.chunks) == array.nchunks
    report = mm.open(store).verify()
    assert report.ok and not report.unsealed


def test_an_array_larger_than_any_disk_opens(path):
    zarr.create_array(path, shape=(2**30, 2**20), chunks=(1, 2**20), dtype="f4")
    assert mm.open(path)["tensor"].shape == (2**30, 2**20)


def test_modes_and_pickles(path):
    zarr.create_array(path, data=(values := noise((100, 100))))
    with pytest.raises(mm.UnsupportedError, match="mode"):
        mm.open(path)["tensor"][0] = 1
    private = mm.open(path, "c")["tensor"]
    private[0] = 1
    assert (pickle.loads(pickle.dumps(private))[0] == 1).all()
    sent = ForkingPickler.dumps(mm.open(path)["tensor"])
    assert len(sent) < 2048
    assert_same(np.asarray(pickle.loads(sent)), values)


@pytest.mark.parametrize("where", ["filters", "compressor"])
def test_a_pickle_codec_is_never_run(path, monkeypatch, where):
    zarr.create_array(path, data=np.arange(3), zarr_format=2, compressors=None)
    codec = {"id": "pickle"}
    edit(path / ".zarray", **{where: [codec] if where == "filters" else codec})
    (path / "0").write_bytes(pickle.dumps(np.arange(3)))
    with pytest.raises(mm.FormatError, match="codec 'pickle'"):
        mm.load(path)


@versions
@pytest.mark.parametrize("damage", [b"", b"{", b"[]", b"{}", b"\xff", b"[" * 5000], ids=range(6))
def test_a_damaged_member_is_named_and_not_passed_over(path, version, damage):
    nest(path, version)
    (path / "in/y" / (".zarray" if version == 2 else "zarr.json")).write_bytes(damage)
    with pytest.raises(mm.FormatError, match=r"data\.zarr.*'in/y'"):
        mm.open(path)


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize("keep", [0, 0.5, 0.97])
def test_a_chunk_that_is_cut_short_is_refused(path, encoding, keep):
    group = zarr.create_group(path, zarr_format=ENCODINGS[encoding].get("zarr_format", 3))
    options = {k: v for k, v in ENCODINGS[encoding].items() if k not in ("zarr_format", "dtype")}
    group.create_array("x", data=VALUES, chunks=(3, 2, 4), **options)
    file = min(p for p in (path / "x").rglob("*0") if p.is_file())
    file.write_bytes(file.read_bytes()[: int(file.stat().st_size * keep)])
    with pytest.raises(mm.CorruptError, match="'x'"):
        mm.load(path)
    assert mm.open(path).verify().damaged == ["x"]


def test_paths_in_metadata_do_not_lead_out_of_the_group(tmp_path, path):
    expected = nest(path)
    zarr.create_array(tmp_path / "beside", data=VALUES)
    outside = {"../beside": {}, str(tmp_path / "beside"): {}}
    edit(path / "zarr.json", consolidated_metadata={"metadata": outside})
    assert_same(mm.load(path), expected)


JUNK = [None, True, -1, 0, 3, 2**70, 1.5, "", "x", "../x", "NaN", [], [0], [-1], [2**40], {}, [[]]]


def mutate(document, rng):
    spots = [(document, key) for key in document]
    for holder, key in spots:
        if isinstance(value := holder[key], dict | list):
            spots += [(value, k) for k in (value if isinstance(value, dict) else range(len(value)))]
    holder, key = rng.choice(spots)
    if rng.random() < 0.2:
        del holder[key]
    else:
        holder[key] = copy.deepcopy(rng.choice(JUNK))


@pytest.mark.parametrize("writer", ["2", "3", "mmstore"])
def test_fuzzed_metadata_loads_or_raises_an_error_of_ours(path, writer, rounds=150):
    if writer == "mmstore":
        tree = {"x": VALUES, "y": (VALUES, 1), "..": np.ones(2, ml_dtypes.bfloat16)}
        mm.save(tree, path, attrs={"a": (1,)}, options={"chunk_bytes": 240})
    else:
        nest(path, int(writer))
    files = sorted(p for p in path.rglob("*") if p.name in ("zarr.json", ".zarray", ".zgroup"))
    rng, refused = random.Random(0), 0
    for _ in range(rounds):
        text = (file := rng.choice(files)).read_text()
        mutate(document := json.loads(text), rng)
        file.write_text(json.dumps(document))
        try:
            with warnings.catch_warnings(action="ignore"), mm.open(path) as store:
                if sum(tensor.desc.nbytes for tensor in store.values()) < 1 << 20:
                    mm.load(store)
        except mm.FormatError as error:
            refused += 1
            assert str(path) in str(error)
        except mm.UnsupportedError as error:
            assert "upgrade" in str(error)
        file.write_text(text)
    assert refused > rounds // 3


@pytest.mark.parametrize(
    "call",
    [
        "mm.load, path",
        "mm.load, mm.open(path)",
        "mm.save, {'w': np.zeros(3)}, path",
    ],
)
def test_an_exit_handler_that_gets_no_thread_does_not_blame_the_files(call, tmp_path):
    mm.save({"w": np.ones(3)}, path := tmp_path / "a.zarr")
    code = f"""
        import atexit, sys, numpy as np, mmstore as mm
        path = sys.argv[1]
        atexit.register({call})
    """
    last = run_python(code, path).stderr.splitlines()[-1]
    assert last.startswith("RuntimeError: ") and "shutdown" in last
    assert mm.load(path)["w"].tolist() == [1, 1, 1]
    assert list(tmp_path.iterdir()) == [path]
