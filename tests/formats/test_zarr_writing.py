"""Exports, as mmstore, Zarr, xarray and TensorStore read them, and how they replace each other."""

import errno
import os
import re
import shutil
import signal
import subprocess
import sys
import tracemalloc
import uuid
from pathlib import Path
from unittest.mock import Mock

import ml_dtypes
import numpy as np
import pytest
import zarr

import mmstore as mm
from mmstore.formats.zarr import writer
from mmstore.system import atomic_directory
from mmstore.system import file as files
from mmstore.system.names import verbatim
from tests.bits import DTYPES, assert_same, noise
from tests.formats.optional import symlink
from tests.systems import WINDOWS

OLD, NEW = {"old": np.arange(5)}, {"a": np.ones(3), "b": {"c": np.zeros(2)}}
SMALL = {"chunk_bytes": 100, "shard_bytes": 400}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "out.zarr"


def tensorstore_reads(path):
    ts = pytest.importorskip("tensorstore")
    spec = {"driver": "zarr3", "kvstore": {"driver": "file", "path": str(path)}}
    return ts.open(spec).result().read().result()


def test_every_dtype_keeps_its_bits(path):
    tree = {f"{d}{len(s)}": noise(s, d) for d in DTYPES for s in [(), (0, 2), (9, 15)]}
    mm.save(tree, path, options=SMALL, sync=False)
    assert_same(mm.load(path), tree)
    group = zarr.open_group(path, mode="r")
    assert_same({name: np.asarray(group[name][...]) for name in tree}, tree)


@pytest.mark.parametrize("compression", ["zstd", "blosc", "gzip", None])
@pytest.mark.parametrize("shard_bytes", [400, None])
def test_tensorstore_reads_bfloat16(path, compression, shard_bytes):
    values = noise((7, 9, 11), "bfloat16")
    options = {"compression": compression, "chunk_bytes": 100, "shard_bytes": shard_bytes}
    mm.save({"w": values}, path, options=options, sync=False)
    assert (zarr.open_array(path / "w").shards is None) == (shard_bytes is None)
    assert_same(mm.load(path)["w"], values)
    assert_same(tensorstore_reads(path / "w"), values)


def test_zarr_itself_can_write_the_registered_types(path):
    values = np.array([1.5, -2, 0.25], ml_dtypes.bfloat16)
    zarr.create_array(path, shape=(4,), dtype=values.dtype, fill_value=np.inf)[:3] = values
    assert tensorstore_reads(path).tolist() == [1.5, -2, 0.25, np.inf]
    assert mm.load(path).tolist() == [1.5, -2, 0.25, np.inf]


@pytest.mark.skipif(zarr.__version__.startswith("3.1."), reason="it loads no data type plug-ins")
def test_zarr_finds_the_types_through_an_entry_point(tmp_path, path):
    mm.save({"plain": np.ones(1), "x": np.array([1.5], ml_dtypes.float8_e4m3fn)}, path)
    (info := tmp_path / "plug_in-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: plug-in\nVersion: 1\n")
    target = "mmstore.formats.zarr.dtypes:BFloat16"
    (info / "entry_points.txt").write_text(f"[zarr.data_type]\nbfloat16 = {target}\n")
    script = f"""
import sys
sys.path.append({str(tmp_path)!r})
import zarr
zarr.open_array({str(path / "plain")!r})[0]
assert "ml_dtypes" not in sys.modules  # which is slow to import
assert zarr.open_array({str(path / "x")!r})[0] == 1.5
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_the_defaults_compress_shard_and_checksum(path):
    mm.save({"x": np.zeros((3000, 1000), "f4")}, path)
    array = zarr.open_array(path / "x")
    assert array.metadata.zarr_format == 3 and array.nbytes_stored() < 100_000
    assert array.chunks == (250, 1000) and array.shards == (3000, 1000)
    assert [codec.to_dict()["name"] for codec in array.compressors] == ["zstd", "crc32c"]


def test_any_layout_and_a_cast(path):
    x = np.arange(2 * 20 * 3 * 5, dtype="f4").reshape(2, 20, 3, 5)
    tree = {
        "fortran": np.asfortranarray(x),
        "reversed": x.copy()[::-1, ::3],
        "broadcast": np.broadcast_to(x.copy()[:1], x.shape),
        "big": x.astype(">f4"),
        "blocked": mm.repack(x, layout="nChw16c"),
    }
    expected = {name: np.array(value) for name, value in tree.items()}
    mm.save(tree, path, options=SMALL, sync=False)
    assert_same({name: zarr.open_array(path / name)[...] for name in tree}, expected)
    shutil.rmtree(path)
    mm.save({"x": x, "n": np.arange(3)}, path, dtype="float16")
    assert_same(mm.load(path), {"x": x.astype("f2"), "n": np.arange(3)})


def test_structure_ties_and_attributes(tmp_path, path):
    base = np.arange(12.0).reshape(3, 4)
    tree = {"z": base, 1: (base, [base[1], None]), "1": {}, "big": 2**100, "nan": float("inf")}
    attrs = {"plain": {"a": [1, None]}, "pair": (1, 2), "raw": b"\0", "_nc_mmstore": "mine"}
    mm.save(tree, tmp_path / "first.mms", attrs=attrs)
    with mm.open(tmp_path / "first.mms", "r+") as store:
        store["z"].attrs.update(attrs, dimension_names=["y", "x"])
        mm.save(store, path)
    assert_same(loaded := mm.load(path), tree)
    assert np.shares_memory(loaded["z"], loaded[1][0]) and isinstance(loaded[1], tuple)
    assert np.shares_memory(loaded["z"], loaded[1][1][0])
    with mm.open(path) as store:
        assert dict(store.attrs) == attrs and not store["1/0"].attrs
        assert dict(store["z"].attrs) == {**attrs, "dimension_names": ["y", "x"]}
    group = zarr.open_group(path)
    assert dict(group["z"].attrs) == {"plain": {"a": [1, None]}, "pair": [1, 2]}
    assert group["z"].metadata.dimension_names == ("y", "x")
    assert_same(group["1/0"][...], base)


def test_a_torch_model_keeps_its_kinds_and_roles(path):
    torch = pytest.importorskip("torch")
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2)).bfloat16()
    mm.save({"model": model}, path)
    assert_same(dict(mm.load(path)["model"]), dict(model.state_dict()))
    assert isinstance(mm.load(path)["model"]["0.weight"], torch.Tensor)
    assert mm.open(path)["model/1.running_var"].role == "aux"
    assert zarr.open_group(path)["model/0.weight"].shape == (2, 2)


NAMES = [
    *("..", ".", "", " ", "/", "../../up", "/abs", "a//b", "a/", "a\\b", "nul\0", "a*", "%2e"),
    *("zarr.json", "ZARR.JSON", "g/zarr.json", ".zarray", "__x", "_x", "_", "w", "W", "G/x"),
    *("x" * 300, "x" * 301, "é" * 200, "\u00e9", "e\u0301", "d/" * 200, "/".join(["p" * 199] * 30)),
    *("a", "a/b", "a/b/c", "a~2", "a/c/0", "arg:fc_weight", "model/fc.weight", "层/权重 1"),
]
if WINDOWS:  # which refuses a name with a colon, and one that ends in a dot or a space
    NAMES = [name for name in NAMES if not re.search(r":|[. ](/|$)", name)]


def test_names_stay_text(tmp_path, path):
    tree = {name: np.array([index]) for index, name in enumerate(NAMES)}
    mm.save(tree, path, sync=False)
    assert_same(mm.load(path), tree)
    assert list(mm.open(path)) == NAMES and os.listdir(tmp_path) == [path.name]
    path = Path(verbatim(str(path)))
    keys = [str(file) for file in path.rglob("*")]
    assert len({key.casefold() for key in keys}) == len(keys)
    members = dict(zarr.open_group(path).members(max_depth=None))
    arrays = {p: int(a[0]) for p, a in members.items() if isinstance(a, zarr.Array)}
    assert sorted(arrays.values()) == list(range(len(NAMES)))
    assert all(NAMES[arrays[name]] == name for name in [*NAMES[NAMES.index("a/b/c") :], "_x", "w"])


def test_what_zarr_changes_in_an_export_is_seen(path):
    mm.save({"x": np.ones(4), "step": 3}, path, attrs={"pair": (1, 2), "gone": (3,)})
    group = zarr.open_group(path)
    group["x"][:] = 0
    group["x"].append(np.ones(2))
    group.attrs["pair"] = [5]
    del group.attrs["gone"]
    group.create_array("new", shape=(2,), dtype="i8")
    group.create_array("note", data=np.array(["hi"], "T"))
    loaded = mm.load(path)
    assert (loaded["x"].tolist(), loaded["new"].tolist()) == ([0, 0, 0, 0, 1, 1], [0, 0])
    assert (loaded["step"], loaded["note"]) == (3, ["hi"])
    assert dict(mm.open(path).attrs) == {"pair": [5]}


@pytest.mark.parametrize("dtype", ["f4", "i4"])
@pytest.mark.parametrize("damage", ["lost", "emptied", "flipped"])
def test_a_damaged_chunk_never_reads_as_zeros(path, damage, dtype):
    tree = {"g": {"x": np.zeros(300, dtype)}, "y": np.ones(2)}
    mm.save(tree, path, options={**SMALL, "compression": None}, sync=False)
    assert (report := mm.open(path).verify()).ok and not report.unsealed
    file = path / "g/x/c/1"
    if damage == "lost":
        file.unlink()
        assert zarr.open_array(path / "g/x")[150] != 0
    else:
        file.write_bytes(b"" if damage == "emptied" else b"\1" + file.read_bytes()[1:])
    for source in (path, path / "g", path / "g/x", zarr.open_group(path)["g/x"]):
        with pytest.raises(mm.CorruptError, match="x"):
            mm.load(source)
    assert mm.open(path).verify().damaged == ["g/x"]
    assert_same(mm.load(path, select="y")["y"], tree["y"])


def test_a_lost_array_is_an_error_with_a_way_out(path):
    mm.save(NEW, path)
    shutil.rmtree(path / "b")
    with pytest.raises(mm.CorruptError, match=r"'b/c'.*_nc_mmstore"):
        mm.open(path)
    del zarr.open_group(path).attrs["_nc_mmstore"]
    assert_same(mm.load(path), {"a": NEW["a"]})


@pytest.mark.parametrize(
    "options",
    [
        {"chunks": 5},
        {"compression": "rar"},
        {"compression": []},
        {"level": 99},
        {"level": 1, "compression": None},
        {"chunk_bytes": 0},
        {"chunk_bytes": (2, 2)},
        {"shard_bytes": True},
    ],
    ids=str,
)
def test_bad_options_are_refused_by_name(tmp_path, path, options):
    with pytest.raises(mm.UnsupportedError, match=f"out.zarr.*'{next(iter(options))}'"):
        mm.save(NEW, path, options=options)
    assert not os.listdir(tmp_path)


def test_a_large_tensor_is_streamed_out_and_back(tmp_path, path, monkeypatch):
    monkeypatch.setattr(writer, "_IN_FLIGHT", 8 << 20)
    with mm.open(tmp_path / "big.mms", "w") as store:
        store.create("x", mm.Desc((3, 100, 1 << 20), "uint8"))[2, 99, -1] = 7
    tracemalloc.start()
    try:
        mm.save(mm.open(tmp_path / "big.mms"), path, options={"shard_bytes": 4 << 20}, sync=False)
        out = tracemalloc.get_traced_memory()[1]
        copy = tmp_path / "copy.zarr"
        mm.save(mm.open(path), copy, options={"shard_bytes": 4 << 20}, sync=False)
        back = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert out < 100 << 20 and back < 200 << 20
    assert zarr.open_array(copy / "x")[2, 99, -2:].tolist() == [0, 7]


@pytest.fixture(params=["exchange", "two renames"])
def renames(request, monkeypatch):
    def unsupported(*_):
        raise OSError(errno.EINVAL, "Invalid argument")

    if request.param != "exchange":
        monkeypatch.setattr(atomic_directory, "exchange", unsupported)


@pytest.mark.posix
def test_replacing_keeps_links_and_permissions_and_leaves_nothing(tmp_path, path, renames):
    zarr.create_array(path, data=np.ones((2, 2)), zarr_format=2)
    path.chmod(0o750)
    symlink(link := tmp_path / "link.zarr", path)
    mm.save(NEW, f"{link}/")
    assert_same(mm.load(path), NEW)
    assert link.is_symlink() and path.stat().st_mode & 0o777 == 0o750
    assert sorted(os.listdir(path)) == ["a", "b", "zarr.json"] and len(os.listdir(tmp_path)) == 2


def test_an_open_store_never_mixes_two_saves(path):
    mm.save({"x": np.ones(3)}, path)
    store = mm.open(path)
    if WINDOWS:
        path.rename(path.with_name("old.zarr"))
    mm.save({"x": np.zeros(3)}, path)
    with pytest.raises(mm.BusyError, match="replaced"):
        np.asarray(store["x"])
    store.refresh()
    assert_same(np.asarray(store["x"]), np.zeros(3))


@pytest.mark.parametrize("precious", ["notes.txt", "other.zarr/zarr.json", "0", "a/notes.txt", ""])
def test_only_a_zarr_is_ever_deleted(tmp_path, path, precious):
    if precious.startswith("a/"):
        mm.save(NEW, path)
    (path / precious).parent.mkdir(parents=True, exist_ok=True)
    (path / precious).write_text("mine")
    with pytest.raises(FileExistsError, match=r"out\.zarr"):
        mm.save(OLD, path)
    assert (path / precious).read_text() == "mine" and os.listdir(tmp_path) == [path.name]


def test_a_failed_save_leaves_the_old_one(tmp_path, path, monkeypatch):
    async def full(self, key, value, set=zarr.storage.LocalStore.set):
        if key.startswith("b/c/c"):
            raise OSError(errno.ENOSPC, "No space left on device")
        await set(self, key, value)

    mm.save(OLD, path)
    monkeypatch.setattr(zarr.storage.LocalStore, "set", full)
    with pytest.raises(OSError, match="Windows cannot replace" if WINDOWS else "No space"):
        mm.save(NEW, path)
    assert_same(mm.load(path), OLD)
    assert os.listdir(tmp_path) == [path.name]


@pytest.mark.linux
def test_everything_is_synced_before_the_exchange_and_the_parent_after(tmp_path, path, monkeypatch):
    mm.save(OLD, path)
    events, exchange = [], atomic_directory.exchange
    monkeypatch.setattr(files.File, "sync", lambda file: events.append(os.fstat(file.fd).st_ino))
    monkeypatch.setattr(atomic_directory, "exchange", lambda *a: events.append(exchange(*a)))
    mm.save(NEW, path)
    assert set(events[:-2]) == {file.stat().st_ino for file in [path, *path.rglob("*")]}
    assert events[-2:] == [None, tmp_path.stat().st_ino]
    events.clear()
    mm.save(NEW, path, sync=False)
    assert events == [None]


KILLED = """
import errno, os, signal, sys
from mmstore.system import atomic_directory
path, can_exchange = sys.argv[1], sys.argv[2] == "True"
def hook(event, _):
    global left
    if event in ("os.mkdir", "os.rename", "os.remove", "os.rmdir") and (left := left - 1) == 0:
        os.kill(os.getpid(), signal.SIGKILL)
def unsupported(*_):
    raise OSError(errno.EINVAL, "")
if not can_exchange:
    atomic_directory.exchange = unsupported
for step in range(1, 20):
    if not os.fork():
        left = step
        sys.addaudithook(hook)
        with atomic_directory.replacing_directory(f"{path}/{step}/d", len, sync=False) as new:
            for name in "ab":
                os.mkdir(f"{new}/new-{name}")
        os._exit(0)
    print(os.waitstatus_to_exitcode(os.wait()[1]))
"""


@pytest.mark.posix
@pytest.mark.parametrize("can_exchange", [pytest.param(True, marks=pytest.mark.linux), False])
def test_a_kill_at_any_step_leaves_old_or_new_and_the_next_save_tidies(tmp_path, can_exchange):
    targets = [tmp_path / f"{step}/d" for step in range(1, 20)]
    for target in targets:
        for name in "ab":
            (target / f"old-{name}").mkdir(parents=True)
    command = [sys.executable, "-c", KILLED, tmp_path, str(can_exchange)]
    codes = subprocess.run(command, capture_output=True, check=True).stdout.split()
    assert int(codes[0]) == -signal.SIGKILL and int(codes[-1]) == 0
    assert all(target.exists() for target in targets) == can_exchange
    for target in targets:
        with (
            pytest.raises(ZeroDivisionError),
            atomic_directory.replacing_directory(str(target), len),
        ):
            raise ZeroDivisionError
        assert sorted(os.listdir(target)) in (["old-a", "old-b"], ["new-a", "new-b"])
        assert os.listdir(target.parent) == ["d"]


@pytest.mark.posix
def test_a_running_save_is_not_swept_by_another(tmp_path, path):
    with atomic_directory.replacing_directory(str(path), len) as first:
        os.mkdir(f"{first}/first")
        mm.save(NEW, path)
        assert_same(mm.load(path), NEW)
    assert os.listdir(path) == ["first"] and os.listdir(tmp_path) == [path.name]


def test_a_zarr_at_a_url_is_never_lost_to_another(path, monkeypatch):
    fs = pytest.importorskip("fsspec").filesystem("memory")
    url = f"memory://{uuid.uuid4()}/layers=[64,64].zarr"
    pipe = type(fs).pipe_file

    def failing(self, key, value, **options):
        if key.endswith("old/c/0"):
            raise OSError(errno.ENOSPC, "No space left on device")
        pipe(self, key, value, **options)

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(type(fs), "pipe_file", failing)
        mm.save(OLD, url)
    with pytest.raises(mm.CorruptError, match="not finished"):
        mm.load(url)
    mm.save(NEW, url)  # over what has never been whole
    assert not fs.exists(f"{url}/old/zarr.json")
    with pytest.raises(FileExistsError, match="remove it first"):
        mm.save(OLD, url)
    with pytest.raises(FileExistsError, match="not a Zarr"):
        mm.save(OLD, url.rpartition("/")[0], format="zarr")
    with monkeypatch.context() as patch, pytest.raises(PermissionError):
        patch.setattr(type(fs), "ls", Mock(side_effect=PermissionError))
        mm.save(OLD, url)
    assert_same(mm.load(url), NEW)
    for state in (NEW,) if WINDOWS else (OLD, NEW):
        mm.save(state, path.as_uri())
    assert_same(mm.load(path.as_uri()), NEW)


def test_lists_of_strings_are_arrays_where_they_can_be(path):
    arrays = {"labels": ["cat", "", "é\0"], "g": {"grid": [["a"], ["b"]]}, "w": np.ones(1)}
    rest = {
        "one": "a",
        "..": ["a"],
        "W": ["a"],
        "g/grid": ["c"],
        "bytes": [b"a"],
        "odd": ["\ud800"],
    }
    mm.save(state := {**arrays, **rest, "in": [["a"], 1], 1: ["a"]}, path)
    assert_same(mm.load(path), state)
    group = zarr.open_group(path)
    assert sorted(dict(group.members(max_depth=None))) == ["g", "g/grid", "labels", "w"]
    assert group["labels"][...].tolist() == arrays["labels"]
    group["g/grid"][0, 0] = "new"
    assert mm.load(path)["g"]["grid"] == [["new"], ["b"]]
    (path / "labels/c/0").unlink()
    with pytest.raises(mm.CorruptError, match="labels"):
        mm.load(path)


def test_text_that_zarr_adds_comes_last_or_is_reported(path):
    def save_and_add(state):
        mm.save(state, path)
        zarr.open_group(path).create_array("title", shape=(1,), dtype=str)[0] = "run"

    save_and_add({"w": np.ones(2)})
    assert list(loaded := mm.load(path)) == ["w", "title"] and loaded["title"] == ["run"]
    shutil.rmtree(path)
    save_and_add([np.ones(2), np.ones(3)])
    with pytest.warns(RuntimeWarning, match="no place for 'title'"):
        assert_same(mm.load(path), {"0": np.ones(2), "1": np.ones(3), "title": ["run"]})
