"""Exports whose source changes while they are written, and that other programs change later."""

import io
import zipfile

import numpy as np
import pytest
import zarr

import mmstore as mm
from mmstore.formats import metadata
from mmstore.system.file import File
from tests.bits import assert_same
from tests.streams import Trickle

NAMES = {"npz": "a.npz", "safetensors": "a.safetensors", "tensorflow": "a.index", "zarr": "a.zarr"}
MARK, EDIT = np.float64(1234.5).tobytes(), np.float64(7).tobytes()


def export(folder, format, state):
    mm.save(state, path := folder / NAMES[format], format=format, sync=False)
    return path


def edit(path, name, *, is_last):
    """Make the mark in one of two tensors a 7, and keep the metadata as it is."""
    if path.suffix == ".zarr":
        array = zarr.open_array(path / name)
        array[...] = np.where(array[...] == 1234.5, 7, array[...])
    elif path.suffix == ".npz":
        old = zipfile.ZipFile(io.BytesIO(path.read_bytes()))
        with zipfile.ZipFile(path, "w") as new:
            new.comment = old.comment
            for info in old.infolist():
                data = old.read(info)
                is_named = info.filename == f"{name}.npy"
                new.writestr(info, data.replace(MARK, EDIT) if is_named else data)
    else:
        (file,) = path.parent.glob("a.data-*") if path.suffix == ".index" else [path]
        data = file.read_bytes()
        head, _, tail = data.rpartition(MARK) if is_last else data.partition(MARK)
        file.write_bytes(head + EDIT + tail)


@pytest.mark.parametrize("format", NAMES)
@pytest.mark.parametrize("name", ["embed", "head"])
@pytest.mark.parametrize("view", [np.asarray, np.transpose, lambda base: base[2, ::-1]])
def test_a_tie_that_was_edited_gives_what_each_name_holds(tmp_path, format, name, view):
    base = np.arange(12.0).reshape(3, 4)
    base[2, 1] = 1234.5
    path = export(tmp_path, format, state := {"embed": base, "head": view(base)})
    assert np.shares_memory(*mm.load(path).values())
    edit(path, name, is_last=name == "head")
    expected = {**state, name: np.where(state[name] == 1234.5, 7, state[name])}
    assert_same({key: np.asarray(tensor) for key, tensor in mm.open(path).items()}, expected)
    if format == "tensorflow":  # whose CRC the edit has not kept up
        assert mm.open(path).verify().damaged == [name]
        return
    assert_same(mm.load(path), expected)
    if format != "zarr":
        assert_same(mm.load(Trickle(path.read_bytes())), expected)


@pytest.mark.parametrize("format", NAMES)
def test_a_tie_is_compared_once_and_only_when_it_is_used(tmp_path, format, monkeypatch):
    path = export(tmp_path, format, {"x": np.ones(2), **dict.fromkeys("ab", np.ones(3))})
    calls, is_equal = [], metadata._is_equal
    monkeypatch.setattr(metadata, "_is_equal", lambda *views: calls.append(1) or is_equal(*views))
    store = mm.open(path)
    assert store["x"].shape == (2,) and store["a"].shape == (3,) and not calls
    assert np.shares_memory(*mm.load(store, select=["a", "b"]).values())
    assert store["b"].shape == (3,) and len(calls) == 1


@pytest.mark.parametrize("format", NAMES)
def test_a_private_write_does_not_undo_a_tie(tmp_path, format):
    store = mm.open(export(tmp_path, format, dict.fromkeys("ab", np.ones(3))), "c")
    store["a"][0] = 5
    assert store["b"][0] == 5


def test_plain_values_outlast_a_structure_that_no_longer_fits(tmp_path):
    state = {"net": [np.ones(2), np.zeros(2), "relu"], "config": {"rate": 0.5}}
    path = export(tmp_path, "npz", state)
    old = zipfile.ZipFile(io.BytesIO(path.read_bytes()))
    with zipfile.ZipFile(path, "w") as new:
        new.comment = old.comment
        new.writestr("net/0.npy", old.read("net/0.npy"))
    with pytest.warns(RuntimeWarning, match="lacks 'net/1'"):
        assert_same(mm.load(path), {"net/0": np.ones(2), "net/2": "relu", "config": {"rate": 0.5}})


@pytest.mark.parametrize("format", ["native", "npz", "tensorflow", "zarr"])
@pytest.mark.parametrize("size", [100, 1 << 20])
def test_checksums_hold_although_the_source_changes(tmp_path, format, size, monkeypatch):
    values = np.zeros(size, "i4")

    def then_change(call):
        def changing(*arguments, **options):
            np.add(values, 1, out=values)
            result = call(*arguments, **options)
            np.add(values, 1, out=values)
            return result

        return changing

    monkeypatch.setattr(File, "write", then_change(File.write))
    monkeypatch.setattr(zarr.storage.LocalStore, "set", then_change(zarr.storage.LocalStore.set))
    mm.save({"x": values}, path := tmp_path / NAMES.get(format, "a.mms"), format=format)
    assert values.all() and mm.load(path)["x"].shape == (size,)
