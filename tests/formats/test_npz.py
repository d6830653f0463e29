"""`.npz` and `.npy` files to and from NumPy itself."""

import gzip
import io
import pickle
import tracemalloc
import zipfile
from pathlib import PureWindowsPath

import ml_dtypes
import numpy as np
import pytest

import mmstore as mm
from tests.bits import DTYPES, NUMPY_DTYPES, assert_same, noise
from tests.formats.optional import torch
from tests.streams import Trickle, saved, sources

ARRAYS = {
    **{name: noise((2, 3), name) for name in NUMPY_DTYPES},
    "é/./columns": np.asfortranarray(noise((3, 4, 2))),
    "big": noise(5, ">f8"),
    "0-d": np.array(3),
    "empty": np.zeros((0, 2)),
}
WRITERS = pytest.mark.parametrize("savez", [np.savez, np.savez_compressed])


def npz_bytes(savez, **arrays):
    savez(stream := io.BytesIO(), **arrays)
    return stream.getvalue()


@pytest.fixture
def file(tmp_path):
    return tmp_path / "arrays.npz"


@WRITERS
@pytest.mark.parametrize("arrays", [ARRAYS, {}], ids=["many", "none"])
def test_whatever_numpy_writes_loads(tmp_path, savez, arrays):
    data = npz_bytes(savez, **arrays)
    for content in (data, gzip.compress(data)):
        for source in sources(content, tmp_path):
            assert_same(mm.load(source), arrays)
    with mm.open(tmp_path / "file.bin") as store:
        assert_same(dict(store), arrays)
        assert (store.verify().damaged, store.verify().unsealed) == ([], [])


def test_zip64_loads(file, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(zipfile, "ZIP64_LIMIT", 10)
        patch.setattr(zipfile, "ZIP_FILECOUNT_LIMIT", 2)
        np.savez(file, **ARRAYS)
    assert b"PK\6\6" in file.read_bytes()
    assert_same(mm.load(file), ARRAYS)


def test_a_stored_member_is_mapped(file):
    np.savez(file, w=np.full(4, 7, "u1"))
    tensor = mm.open(file)["w"]
    with open(file, "r+b") as stream:
        stream.seek(file.read_bytes().index(bytes([7] * 4)))
        stream.write(b"\1")
    assert tensor.numpy().tolist() == pickle.loads(pickle.dumps(tensor)).numpy().tolist()
    assert tensor.numpy().tolist() == [1, 7, 7, 7]


@WRITERS
def test_modes_and_close(file, savez):
    savez(file, w=np.zeros(3))
    with pytest.raises(mm.UnsupportedError, match="mode 'r'"):
        mm.open(file)["w"][0] = 1
    with mm.open(file, "c") as store:
        store["w"][0] = 1
        store.refresh()
        tensor = store["w"]
        assert mm.load(store)["w"].tolist() == [1, 0, 0]
    with pytest.raises(mm.UnsupportedError, match="closed"):
        tensor[1] = 1
    assert (tensor.numpy().tolist(), np.load(file)["w"].any()) == ([1, 0, 0], False)


@WRITERS
def test_a_bad_crc_is_found_before_the_target_changes(file, path, savez):
    arrays = {"a": np.ones(3), "b": noise(20_000, "u1")}
    data = bytearray(npz_bytes(savez, **arrays))
    data[15_000] ^= 1
    file.write_bytes(data)
    target = {name: np.zeros_like(array) for name, array in arrays.items()}
    for call in (mm.load, lambda f: mm.load(f, into=target), lambda f: mm.transfer(f, path)):
        with pytest.raises(mm.CorruptError, match="'b"):
            call(file)
    assert not target["a"].any() and not path.exists()
    assert mm.open(file).verify().damaged == ["b"]
    assert_same(mm.load(file, select="a"), {"a": arrays["a"]})


@WRITERS
def test_text_loads_as_values_and_objects_are_never_unpickled(file, savez):
    words = np.array([["a", "é"]])
    savez(file, w=np.ones(2), title="run", words=words, data=b"x", config={"rate": 1})
    with pytest.raises(mm.UnsupportedError, match=r"config.*pickled.*select"):
        mm.load(file)
    loaded = mm.load(file, select=["w*", "title", "data"])
    assert_same(loaded, {"w": np.ones(2), "title": "run", "words": [["a", "é"]], "data": b"x"})
    assert mm.open(file).verify().unsealed == ["config"]


def test_text_that_is_added_to_an_export_hides_nothing_of_it(file):
    def save_and_add(state):
        mm.save(state, file)
        with zipfile.ZipFile(file, "a") as archive, archive.open("title.npy", "w") as member:
            np.save(member, "run")

    save_and_add(state := {"model": {"w": noise(3, "bfloat16")}, "step": 3})
    assert_same(mm.load(file), {**state, "title": "run"})
    save_and_add({"0": (half := state["model"]["w"])})
    assert list(mm.load(file)) == ["0", "title"]
    for state in ([half], {"0": half, "title": 1}):
        save_and_add(state)
        with pytest.warns(RuntimeWarning, match="no place for 'title'"):
            assert_same(mm.load(file), {"0": half, "title": "run"})


TEXTS = {
    "labels": np.array(["cat", "é", ""]),
    "format": np.array(b"csr"),
    "grid": np.array([["a", "b"], ["c", "d"]], ">U7"),
    "none": np.zeros((0, 2), "S3"),
}


@WRITERS
def test_text_and_other_members_are_copied_for_numpy(file, tmp_path, savez):
    savez(file, **TEXTS, w=np.ones(1))
    with zipfile.ZipFile(file, "a") as archive:
        archive.writestr("notes.txt", b"hello\0")
    mm.transfer(file, native := tmp_path / "between.mms")
    for source in (file, native):
        mm.transfer(source, copy := tmp_path / "copy.npz")
        assert_same(mm.load(copy), mm.load(file))
        old, new = dict(np.load(file)), dict(np.load(copy))
        assert list(new) == list(old) and new["notes.txt"] == mm.load(copy)["notes.txt"]
        for name in [*TEXTS, "w"]:
            np.testing.assert_array_equal(new[name], old[name], strict=True)


def test_only_text_that_numpy_would_not_change_becomes_a_member(file):
    exact = {"title": "run", "words": [[b"a"], [b"bc"]]}
    rest = {"nul": "a\0", "mixed": ["a", b"b"], "ragged": ["a", ["b"]], "tuple": ("a",), "no": []}
    mm.save(state := {**exact, **rest, "long": ["x" * 5000] + [""] * 5000, 1: "one"}, file)
    assert {name: array.tolist() for name, array in np.load(file).items()} == exact
    assert_same(mm.load(file), state)


def test_no_name_leads_out_of_the_archive_or_to_another_array(file):
    unsafe = ["../../up", "/abs", "a/../../b", "..", "..\\b", "C:/x", "\\x", "_../../up"]
    safe = ["_/abs", "w", "w.npy", "a..b", "x:0", "__mmstore__.json.npy"]
    names = [*unsafe, *safe, "v", "v.npy", "v.npy.npy", "__mmstore__.json"]
    state = {name: np.array([index]) for index, name in enumerate(names)}
    for order in (state, dict(reversed(state.items())), {"w": state["w"], **state}):
        mm.save(whole := {**order, "../text": "a"}, file)
        assert_same(mm.load(file), whole)
        for member in map(PureWindowsPath, zipfile.ZipFile(file).namelist()):
            assert ".." not in member.parts and not member.root
        theirs = dict(np.load(file))
        assert_same({name: theirs[name] for name in safe}, {name: state[name] for name in safe})
        assert len({theirs[key].tobytes() for key in theirs}) == len(whole)


def test_a_member_is_not_inflated_past_the_size_that_it_states(file):
    np.save(text := io.BytesIO(), "a")
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("t.npy", text.getvalue() + bytes(64 << 20))
        archive.getinfo("t.npy").file_size = text.tell()
    tracemalloc.start()
    try:
        with pytest.raises(mm.CorruptError):
            mm.load(file)
        assert tracemalloc.get_traced_memory()[1] < 8 << 20
    finally:
        tracemalloc.stop()


def test_numpy_reads_what_is_written(file):
    state = {**ARRAYS, "blocked": mm.repack(noise((2, 20)), "aB16b"), "torch": torch.ones(2)}
    mm.save(state, file, attrs={"note": 1})
    mm.save(state, pipe := Trickle(), format="npz")
    for source in (file, io.BytesIO(pipe.held)):
        loaded = dict(np.load(source))
        assert_same(loaded, state)
        assert loaded["é/./columns"].flags.f_contiguous
    assert_same(mm.load(pipe), state)
    assert not any(t.buffer.ctypes.data % 64 for t in mm.open(file).values() if t.desc.nbytes)


@pytest.mark.parametrize("note", ["short", "long" * 20_000], ids=["comment", "member"])
def test_structure_ties_and_every_dtype_come_back(file, note):
    weight = np.asfortranarray(noise((2, 3), "bfloat16"))
    state = {"all": [noise(3, name) for name in DTYPES], 1: (weight, weight), "t": torch.ones(1)}
    mm.save(state, file, attrs={"note": note})
    loaded = mm.load(file)
    assert_same(loaded, state)
    assert loaded[1][0] is loaded[1][1] and type(loaded["t"]) is torch.Tensor
    assert dict(mm.open(file).attrs) == {"note": note}
    assert_same(np.load(file)["1/0"].view(ml_dtypes.bfloat16), weight)


@pytest.mark.filterwarnings("ignore:Duplicate name")
def test_a_member_that_was_replaced_is_no_longer_tied(file):
    mm.save(dict.fromkeys("ab", np.ones(2)), file)
    with zipfile.ZipFile(file, "a") as archive, archive.open("b.npy", "w") as member:
        np.save(member, np.zeros(2))
    assert_same(mm.load(file), {"a": np.ones(2), "b": np.zeros(2)})


def test_bare_bytes_are_not_taken_for_integers(file):
    np.savez(file, w=np.ones(2, ml_dtypes.bfloat16))
    with pytest.raises(mm.UnsupportedError, match="V2"):
        mm.load(file)


@pytest.mark.parametrize("name", ARRAYS)
def test_a_npy_file_is_what_numpy_writes(name):
    array = ARRAYS[name]
    np.save(expected := io.BytesIO(), array.astype(array.dtype.newbyteorder("=")))
    assert saved(array, format="npy") == expected.getvalue()


def test_a_npy_file_says_what_it_cannot_hold(tmp_path):
    file = tmp_path / "a.npy"
    with pytest.raises(mm.UnsupportedError, match="cannot record bfloat16"):
        mm.save(np.ones(2), file, dtype="bfloat16")
    with pytest.raises(mm.UnsupportedError, match="one tensor, and there are 2"):
        mm.save([np.ones(2), np.ones(2)], file)
    with pytest.raises(mm.UnsupportedError, match="no attributes"):
        mm.save(np.ones(2), file, attrs={"note": 1})
    assert not file.exists()
    with pytest.warns(RuntimeWarning, match="structure around 'w'"):
        mm.save({"w": noise(2, "bfloat16")}, file, dtype="float32")
    assert np.load(file).dtype == np.float32


def test_an_export_that_has_lost_the_end_of_its_comment_is_refused():
    data = saved({"w": np.ones(2), "step": 7}, format="npz")
    comment = zipfile.ZipFile(io.BytesIO(data)).comment
    for lost in (1, len(comment) - 3, len(comment)):
        with pytest.raises(mm.CorruptError, match="cut short"):
            mm.load(io.BytesIO(data[:-lost]))


@pytest.mark.parametrize("length", [4092, 9000, 65531])
def test_the_first_name_may_be_as_long_as_any(length):
    arrays = {"x" * length: np.ones(2)}
    for data in (saved(arrays, format="npz"), npz_bytes(np.savez, **arrays)):
        assert_same(mm.load(io.BytesIO(data)), arrays)
