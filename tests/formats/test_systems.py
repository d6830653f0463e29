"""Where Linux, macOS and Windows differ: names, paths, files in use, and the widths of C types."""

import errno
import hashlib
import io
import json
import os
import pathlib
import pickle
import shutil
import subprocess
import sys
import warnings
import zipfile

import h5py
import numpy as np
import pytest
import zarr

import mmstore as mm
from mmstore.formats.links import Trail, link_to
from mmstore.native.records import BaseLink
from mmstore.system.file import Directory
from tests.bits import assert_same, noise
from tests.streams import saved
from tests.systems import WINDOWS

DATA = pathlib.Path(__file__).parents[1] / "data"
INDEX = "model.safetensors.index.json"
SEVERAL = {"hub": (INDEX, {"max_shard_size": 16}), "tensorflow": ("model.index", None)}


def numbered(*names, start=0):
    return {name: np.full(4, at, "f4") for at, name in enumerate(names, start)}


def save_several(state, folder, format, spell=str):
    name, options = SEVERAL[format]
    mm.save(state, path := folder / spell(name), format=format, options=options, sync=False)
    return path


# As Linux on x86-64 writes them.
DIGESTS = {
    "a.safetensors": "298aa583d936bb69",
    "a.npz": "943850d5da2b5ba9",
    "a.params": "1a46b65552540acf",
    "a.index": "b04115b7e644f2b5",
    INDEX: "cbae139a0a1a0e1a",
    "a.zarr": "40b9f6b38d19b762",
}


@pytest.mark.parametrize("name", DIGESTS)
def test_every_system_writes_the_same_bytes(tmp_path, name):
    state = {"a\\b": np.arange(3, dtype=np.intc), "a/b": np.arange(3), "é\n": np.ones((2, 2), "f2")}
    options = {"compression": None} if name == "a.zarr" else None
    format = "tensorflow" if name == "a.index" else None
    mm.save(state, tmp_path / name, format=format, options=options, sync=False)
    assert_same(
        dict(sorted(mm.load(tmp_path / name, framework="numpy").items())),
        dict(sorted(state.items())),
    )
    files = {p.relative_to(tmp_path).as_posix(): p for p in tmp_path.rglob("*") if p.is_file()}
    data = b"".join([key.encode() + files[key].read_bytes() for key in sorted(files)])
    assert hashlib.sha256(data).hexdigest()[:16] == DIGESTS[name]


# Zarr


@pytest.mark.parametrize("name", ["kernel:0", "C:x", "aux/w", "a/NUL.bias", "com1", "w.", "w /b"])
def test_a_zarr_keeps_a_name_that_windows_reserves_or_is_not_written(tmp_path, name):
    state = numbered("w", name)
    if WINDOWS:
        with pytest.raises(mm.UnsupportedError, match=r"none can be called.*Rename it"):
            mm.save(state, tmp_path / "a.zarr")
        assert not os.listdir(tmp_path)
    else:
        mm.save(state, tmp_path / "a.zarr", sync=False)
        assert zarr.open(tmp_path / "a.zarr")[name][0] == 1


def test_names_that_a_file_system_may_take_for_one_stay_apart_in_a_zarr(tmp_path):
    state = numbered("w", "W", "\xe9", "e\u0301", "auxiliary", "weight_ih", "weight~1", 'a*?"<>|\\')
    mm.save(state, tmp_path / "a.zarr", sync=False)
    assert_same(mm.load(tmp_path / "a.zarr", framework="numpy"), state)


def test_names_that_a_file_system_does_take_for_one_are_refused(tmp_path, monkeypatch):
    mkdir = os.mkdir
    monkeypatch.setattr(os, "mkdir", lambda p, *a: mkdir(str(p).replace("\u0131", "i"), *a))
    with pytest.raises(mm.UnsupportedError, match="takes '\u0131' for that of another"):
        mm.save(numbered("i", "\u0131"), tmp_path / "a.zarr")
    assert not os.listdir(tmp_path)


def test_a_zarr_may_have_long_paths_and_opens_at_a_nested_group(tmp_path):
    mm.save(numbered(f"a/b/{'x' * 150}/{'y' * 150}", start=1), tmp_path / "a.zarr", sync=False)
    assert mm.load(tmp_path / "a.zarr/a/b")["x" * 150]["y" * 150].tolist() == [1] * 4


def test_consolidated_names_find_nothing_that_a_directory_does_not_list(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    zarr.save_array("outside", np.ones(1))
    zarr.save_group("a.zarr", w=np.ones(1))
    document = json.loads((top := tmp_path / "a.zarr/zarr.json").read_text())
    names = ["W", "w.", f"{tmp_path.drive}outside"]
    document["consolidated_metadata"] = {"metadata": {name: {} for name in names}}
    top.write_text(json.dumps(document))
    assert list(mm.load("a.zarr")) == ["w"]


# Paths that a file states


@pytest.mark.windows
@pytest.mark.parametrize(
    "form", ["..\\{}", "{0}", "\\{1}", "Z:{}", "sub\\..\\..\\{}", "CON", "w:{}"]
)
def test_no_shard_is_opened_outside_the_directory_of_its_index(tmp_path, form):
    mm.save(numbered("w"), outside := tmp_path / "w.safetensors")
    name = (
        form.format(outside, outside.relative_to(outside.anchor))
        if "{}" not in form
        else form.format(outside.name)
    )
    (folder := tmp_path / "model").mkdir()
    (folder / INDEX).write_text(json.dumps({"weight_map": {"w": name}}))
    with pytest.raises(mm.FormatError, match="outside its directory"):
        mm.load(folder)


@pytest.mark.windows
@pytest.mark.parametrize("start", [b"..\\", b"Z:\\"])
def test_no_data_of_distcp_is_opened_outside_its_directory(tmp_path, start):
    folder = shutil.copytree(DATA / "distcp/four_ranks", tmp_path / "ranks")
    data = (folder / ".metadata").read_bytes()
    (folder / ".metadata").write_bytes(data.replace(b"__0_0.distcp", start + b"_0.distcp"))
    with pytest.raises(mm.FormatError, match="outside its directory"):
        mm.load(folder)


def test_tensorflows_state_file_does_not_lead_to_a_drive(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    os.mkdir("run")
    mm.save(numbered("outside"), "model", format="tensorflow")
    mm.save(numbered("inside"), "run/model", format="tensorflow")
    pathlib.Path("run/checkpoint").write_text(f'model_checkpoint_path: "{tmp_path.drive}\\\\model"')
    assert list(mm.load("run")) == ["inside"]


def test_a_delta_records_its_base_with_slashes(tmp_path):
    (tmp_path / "old").mkdir()
    mm.save(state := {"w": noise(9999)}, base := tmp_path / "old/a.mms")
    mm.save(state, tmp_path / "b.mms", base=base)
    assert link_to(str(base), str(tmp_path / "b.mms")).path == "old/a.mms"
    assert_same(mm.load(tmp_path / "b.mms"), state)


@pytest.mark.windows
def test_a_base_on_another_drive_is_recorded_by_its_name_and_never_followed(tmp_path):
    other = "Y:" if tmp_path.drive.upper() != "Y:" else "X:"
    delta = str(tmp_path / "b.mms")
    assert link_to(f"{other}\\old\\a.mms", delta).path == "a.mms"
    for path in (f"{other}a.mms", f"{other}/a.mms", "//./C:/a.mms", "CON"):
        assert Trail("b.mms", BaseLink(path), delta, None).paths() == []


@pytest.mark.parametrize("name", ["a b.mms", "a.safetensors", "a.zarr"])
def test_a_file_url_may_have_a_drive(tmp_path, name):
    url = f"file:///{tmp_path.as_posix().lstrip('/')}/{name}"
    mm.save(state := numbered("a", "b"), url)
    assert os.listdir(tmp_path) == [name]
    assert_same(mm.load(url, framework="numpy"), state)


# Several files


@pytest.mark.parametrize("format", SEVERAL)
def test_old_data_files_that_cannot_be_removed_leave_a_whole_new_save(
    tmp_path, format, monkeypatch
):
    def remove(directory, name, remove=Directory.remove):
        if name in held:  # as Windows answers for a mapped file, and Wine does not
            raise OSError(errno.EBUSY, "in use")
        remove(directory, name)

    path = save_several(numbered("a", "b"), tmp_path, format)
    before = sorted(os.listdir(tmp_path))
    held = [next(name for name in before if name != path.name)]
    monkeypatch.setattr(Directory, "remove", remove)
    for start in (5, 7):
        with pytest.warns(RuntimeWarning, match=f"is whole.*{held[0]}.*open or mapped"):
            save_several(new := numbered("a", "b", start=start), tmp_path, format)
        assert_same(mm.load(path, framework="numpy"), new)
    held.clear()
    save_several(new := numbered("a", "b", start=9), tmp_path, format)
    assert_same(mm.load(path, framework="numpy"), new)
    assert sorted(os.listdir(tmp_path)) == before


@pytest.mark.parametrize("format", SEVERAL)
def test_a_save_over_mapped_files_is_whole_and_leaves_their_values(tmp_path, format):
    path = save_several(old := numbered("a", "b"), tmp_path, format)
    mapped = mm.load(path, framework="numpy", mmap=True)
    with warnings.catch_warnings(action="ignore" if WINDOWS else "error"):
        save_several(new := numbered("a", "b", start=5), tmp_path, format)
    assert_same(mapped, old)
    assert_same(mm.load(path, framework="numpy"), new)


@pytest.mark.windows
@pytest.mark.parametrize("format", SEVERAL)
def test_an_index_that_another_program_has_open_keeps_the_old_save(tmp_path, format):
    path = save_several(old := numbered("a", "b"), tmp_path, format)
    before = sorted(os.listdir(tmp_path))
    with open(path, "rb"), pytest.raises(mm.BusyError, match="unchanged"):
        save_several(numbered("a", "b", start=5), tmp_path, format)
    assert_same(mm.load(path, framework="numpy"), old)
    assert sorted(os.listdir(tmp_path)) == before


@pytest.mark.parametrize("format", SEVERAL)
def test_only_a_save_after_a_killed_one_sweeps_the_directory(tmp_path, format):
    # With no lock, as that of a running save looks where each machine has its own locks.
    (temporary := tmp_path / ".mmstore-0123456789abcdef-0.tmp").touch()
    save_several(numbered("a", "b"), tmp_path, format)
    assert temporary.exists()
    (lock := tmp_path / ".model.lock").touch()
    save_several(numbered("a", "b"), tmp_path, format)
    assert not temporary.exists() and not lock.exists()


@pytest.mark.parametrize("has_library", [True, False])
def test_tensorflows_crc_is_compiled_only_without_googles_library(tmp_path, has_library):
    path = save_several(numbered("a", "b"), tmp_path, "tensorflow")
    code = f"""if True:
        import sys
        if not {has_library}:
            sys.modules["google_crc32c"] = None
        import mmstore
        print(mmstore.load(sys.argv[1])["b"].sum(), "llvmlite" in sys.modules)
    """
    printed = subprocess.check_output([sys.executable, "-c", code, path], text=True)
    assert printed.split() == ["4.0", str(not has_library)]


@pytest.mark.parametrize("format", SEVERAL)
def test_a_save_needs_no_hard_links_on_fat(tmp_path, format, monkeypatch):
    def link(*_, **__):
        raise OSError(errno.EINVAL, "Incorrect function")

    monkeypatch.setattr(Directory, "create_unnamed", lambda _: None)
    monkeypatch.setattr(os, "link", link)
    for start in (0, 5):
        path = save_several(new := numbered("a", "b", start=start), tmp_path, format)
        assert_same(mm.load(path, framework="numpy"), new)


@pytest.mark.parametrize("format", SEVERAL)
def test_a_failed_save_under_another_case_keeps_the_old_one(tmp_path, format, monkeypatch):
    def rename(directory, old, new, *, real, **options):
        if "index" in new:
            raise OSError(errno.EIO, "failed")
        return real(directory, old, new, **options)

    path = save_several(old := numbered("a", "b"), tmp_path, format, str.capitalize)
    if not (tmp_path / path.name.lower()).exists():
        pytest.skip("this file system tells cases apart")
    with monkeypatch.context() as patch, pytest.raises(OSError, match="failed"):
        for name in ("rename", "rename_sparing"):
            real = getattr(Directory, name)
            patch.setattr(Directory, name, lambda *a, real=real, **k: rename(*a, real=real, **k))
        save_several(numbered("a", "b", start=5), tmp_path, format)
    assert_same(mm.load(path, framework="numpy"), old)
    save_several(new := numbered("a", start=7), tmp_path, format)
    assert_same(mm.load(path, framework="numpy"), new)
    assert len(os.listdir(tmp_path)) == 2


# C types


def pickled(data):
    with zipfile.ZipFile(stream := io.BytesIO(), "w") as archive:
        archive.writestr("x/data.pkl", data)
    return io.BytesIO(stream.getvalue())


@pytest.mark.parametrize("format", ["native", "safetensors", "npz", "tensorflow"])
def test_c_types_are_saved_by_their_width(tmp_path, format):
    state = {code: np.arange(3).astype(code) for code in "iIlLqQp"}
    mm.save(state, tmp_path / "a", format=format, sync=False)
    for code, found in mm.load(tmp_path / "a", framework="numpy").items():
        assert (found.dtype.str, found.tolist()) == (np.dtype(code).str, [0, 1, 2])


@pytest.mark.parametrize(("code", "name"), [(b"f16", "float128"), (b"c32", "complex256")])
def test_a_long_double_of_any_machine_is_refused_alone(code, name):
    other = np.ones(1, b"S" + code[1:])
    np.save(stream := io.BytesIO(), other)
    data = stream.getvalue().replace(b"|S" + code[1:], b"<" + code)
    with pytest.raises(mm.UnsupportedError, match=name):
        mm.load(io.BytesIO(data))
    with zipfile.ZipFile(stream := io.BytesIO(saved(numbered("w"), format="npz")), "a") as archive:
        archive.writestr("long.npy", data)
    state = pickle.dumps({"w": np.zeros(4), "long": other}, 2).replace(b"S" + code[1:], code)
    for file in (stream.getvalue(), pickled(state).getvalue()):
        assert mm.load(io.BytesIO(file), select="w")["w"].tolist() == [0] * 4
        with pytest.raises(mm.UnsupportedError, match=f"long.*({name}|{code.decode()})"):
            mm.load(io.BytesIO(file))


@pytest.mark.parametrize(
    "fields", [(79, 64, 15, 0, 64), (127, 112, 15, 0, 112)], ids=["x86", "arm"]
)
def test_a_long_double_in_hdf5_is_refused_alone(tmp_path, fields, hdf5_child):
    wide = h5py.h5t.IEEE_F64LE.copy()
    wide.set_size(16)
    wide.set_precision(fields[0] + 1)
    wide.set_fields(*fields)
    wide.set_ebias(16383)
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        file["w"] = np.ones(1)
        h5py.h5d.create(file.id, b"long", wide, space := h5py.h5s.create_simple((1,)))
        h5py.h5a.create(file.id, b"note", wide, space)
    with mm.open(path) as store:
        assert store.attrs == {"note": None} and store["w"].numpy().tolist() == [1]
        with pytest.raises(mm.UnsupportedError, match=r"'long' has .*type"):
            mm.load(store)


def test_a_pickled_path_of_either_system_is_read():
    pure = [pathlib.PureWindowsPath("C:\\runs\\a"), pathlib.PurePosixPath("/runs/a")]
    found = mm.load(pickled(pickle.dumps(pure, 2).replace(b"\nPure", b"\n")))
    assert found == [pathlib.Path("C:/runs/a"), pathlib.Path("/runs/a")]
