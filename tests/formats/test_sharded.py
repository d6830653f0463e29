"""The sharded directory, read on one machine. Nothing here needs torch."""

import itertools
import os
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import msgspec
import numpy as np
import pytest
import xxhash
from hypothesis import given
from hypothesis import strategies as st

import mmstore as mm
from mmstore.contents.tree import MappingNode, TensorRef
from mmstore.formats import sharded
from mmstore.formats.sharded.index import (
    INDEX,
    Entry,
    Index,
    Slice,
    commit,
    read_index,
    slice_name,
    tiling_fault,
    write_rank,
)
from mmstore.system.file import File
from mmstore.tensor.arrays import item_of

ROOT = Path(__file__).parents[2]
RELEASED = ROOT / "tests/data/sharded-1/checkpoint"
A, B = np.arange(24, dtype=np.int32).reshape(6, 4), np.arange(5.0)


def grid(*edges):
    """Return the slices between the edges of each axis, one for each rank."""
    spans = itertools.product(*(itertools.pairwise(axis) for axis in edges))
    return tuple(
        Slice(rank, tuple(a for a, _ in span), tuple(b - a for a, b in span))
        for rank, span in enumerate(spans)
    )


def write(directory, **tensors):
    """Save each `name=(array, slices)`."""
    held = [{} for _ in range(max(len(slices) for _, slices in tensors.values()))]
    for name, (array, slices) in tensors.items():
        for piece in slices:
            key = tuple(slice(at, at + n) for at, n in zip(piece.start, piece.shape, strict=True))
            held[piece.rank][slice_name(name, piece.start)] = item_of(array[(*key, ...)])
    index = Index(
        [write_rank(str(directory), rank, items) for rank, items in enumerate(held)],
        [slices for _, slices in tensors.values()],
        {n: Entry(a.dtype.name, a.shape, k) for k, (n, (a, _)) in enumerate(tensors.items())},
        MappingNode("dict", [(name, TensorRef(name)) for name in tensors]),
    )
    commit(str(directory), index)
    return directory


@pytest.fixture
def saved(tmp_path):
    return write(tmp_path / "saved", a=(A, grid([0, 2, 6], [0, 1, 4])), b=(B, grid([0, 3, 5])))


def rank_file(directory, rank):
    (path,) = directory.glob(f"rank-{rank:05}-*")
    return path


def flip(path, offset):
    data = bytearray(path.read_bytes())
    data[offset] ^= 1
    path.write_bytes(data)


def test_the_released_checkpoint_opens():
    found = mm.load(RELEASED, framework="numpy")
    assert found.pop("tied") is found["rows"]
    assert found["grid"].dtype == ml_dtypes.bfloat16 and found["nothing"].shape == (0, 2)
    np.testing.assert_equal(
        found,
        {
            "rows": np.arange(15.0).reshape(5, 3),
            "grid": np.arange(20).reshape(4, 5).astype(ml_dtypes.bfloat16),
            "scalar": 7,
            "nothing": np.zeros((0, 2)),
            "state": {0: (0.9, "text")},
            "position": {0: 0, 1: 10, 2: 20, 3: 30},
            "seed": {0: [0], 1: [0], 2: [1], 3: [1]},
            "stage0": 0,
            "stage1": 1,
        },
    )
    assert sharded.read_attrs(RELEASED) == {"step": 3}
    with mm.open(RELEASED) as store:
        assert store.verify().ok and store.attrs["step"] == 3
        assert np.asarray(store["rows"][1:3, 2]).tolist() == [5, 8]


@pytest.mark.parametrize(
    "step", [RELEASED, ROOT / "tests/data/incremental-1/sharded/step-000000000002"]
)
def test_the_reader_in_the_manual_reads_it(step):
    found = runpy.run_path(str(ROOT / "docs/examples/reader.py"))["read_sharded"](step)
    with mm.open(step) as store:
        np.testing.assert_equal(found, {name: np.asarray(store[name]) for name in store})


def test_reading_imports_no_framework():
    code = (
        f"import sys, mmstore as mm; mm.load({str(RELEASED)!r}, framework='numpy');"
        f"mm.open({str(RELEASED)!r})['grid'].numpy();"
        "print({'torch', 'numba'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_a_target_that_wants_a_value_of_each_rank_is_refused():
    def target():
        arrays = {"rows": (5, 3), "tied": (5, 3), "grid": (4, 5), "scalar": (), "nothing": (0, 2)}
        return {name: np.zeros(shape) for name, shape in arrays.items()}

    for key, value in (("position", 0), ("seed", np.zeros(1))):
        with pytest.raises(mm.MismatchError, match=f"'{key}' had its own value on each rank"):
            mm.load(RELEASED, into={**target(), key: value})
    found = mm.load(RELEASED, into=target())
    assert found["rows"][4, 2] == 14 and not {"position", "seed"} & found.keys()


@given(st.data())
def test_any_bytes_of_any_grid_agree_with_numpy(tmp_path_factory, data):
    shape = data.draw(st.lists(st.integers(1, 4), max_size=3))
    array = np.arange(np.prod(shape), dtype=np.int16).reshape(shape) * np.int16(257)
    array = np.array(array, order=data.draw(st.sampled_from("CF")))
    edges = [sorted({0, n, data.draw(st.integers(0, n))}) for n in shape]
    directory = write(tmp_path_factory.mktemp("grid"), x=(array, grid(*edges)))
    start, stop = sorted(data.draw(st.integers(0, array.nbytes)) for _ in range(2))
    memory = sharded.read_path(str(directory), "r").items["x"].view.buffer
    memory.read_into(out := bytearray(stop - start), start)
    assert out == array.tobytes()[start:stop]


@given(st.lists(st.tuples(*[st.integers(0, 2)] * 4), max_size=5))
def test_a_tiling_is_valid_if_it_covers_each_element_once(corners):
    boxes = [sorted(c[:2]) + sorted(c[2:]) for c in corners if c[0] != c[1] and c[2] != c[3]]
    counts = np.zeros((2, 2), int)
    for top, bottom, left, right in boxes:
        counts[top:bottom, left:right] += 1
    slices = [Slice(0, (a, c), (b - a, d - c)) for a, b, c, d in boxes]
    assert (tiling_fault((2, 2), slices) is None) == (counts == 1).all()


def test_only_the_files_of_what_is_asked_for_are_read(saved, monkeypatch):
    names, read = set(), File.read_into

    def recorded(file, out, offset):
        names.add(os.path.basename(file.name)[:10])
        read(file, out, offset)

    monkeypatch.setattr(File, "read_into", recorded)
    with mm.open(saved) as store:
        assert store["a"].shape == (6, 4) and names == {INDEX}
    assert mm.load(saved, select="b")["b"].tolist() == B.tolist()
    assert names == {INDEX, "rank-00000", "rank-00001"}


@pytest.mark.posix
def test_there_may_be_more_ranks_than_descriptors(tmp_path):
    write(tmp_path, x=(np.arange(100), grid(range(101))))
    code = (
        "import resource, mmstore as mm; resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64));"
        f"print(mm.load({str(tmp_path)!r})['x'].tolist() == list(range(100)))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "True\n"


def test_it_converts_to_one_file_and_takes_private_writes(saved, tmp_path):
    mm.transfer(saved, tmp_path / "one.mms")
    with mm.open(saved, "c") as store:
        store["a"][0] = -1
        assert store["a"][0, 3] == -1
    for source in (saved, tmp_path / "one.mms"):
        np.testing.assert_equal(mm.load(source), {"a": A, "b": B})


def test_a_flipped_bit_of_data_is_named(saved):
    path = rank_file(saved, 3)
    flip(path, path.read_bytes().index(A[2:, 1:].tobytes()))
    target = {"a": np.zeros_like(A), "b": np.zeros_like(B)}
    with pytest.raises(mm.CorruptError, match="'a'"):
        mm.load(saved, into=target)
    assert not target["a"].any() and not target["b"].any()
    with mm.open(saved) as store:
        assert store.verify().damaged == ["a"] and store["b"][4] == 4
        with pytest.raises(mm.CorruptError, match=r"rank-00003.*'a'"):
            store["a"].numpy()
    assert (mm.load(saved, verify=False)["a"] != A).sum() == 1


def test_any_damage_to_the_index_is_found(saved):
    whole = (saved / INDEX).read_bytes()
    for at in range(len(whole)):
        for damaged in (whole[:at], whole[:at] + bytes([whole[at] ^ 4]) + whole[at + 1 :]):
            (saved / INDEX).write_bytes(damaged)
            with pytest.raises(mm.CorruptError, match="the index is damaged"):
                read_index(str(saved))


def test_a_file_that_is_missing_short_or_of_another_save_is_named(saved, tmp_path):
    other = write(tmp_path / "other", a=(A + 1, grid([0, 2, 6], [0, 1, 4])), b=(B, grid([0, 3, 5])))
    shutil.copy(rank_file(other, 2), path := rank_file(saved, 2))
    with pytest.raises(mm.CorruptError, match=r"rank-00002.*not the file that was saved"):
        mm.load(saved)
    os.truncate(path, 9000)
    with pytest.raises(mm.CorruptError, match=r"rank-00002.*cut short"):
        mm.open(saved)
    path.unlink()
    with pytest.raises(mm.CorruptError, match=r"rank-00002.*is missing"):
        mm.open(saved)


def test_a_later_version_is_refused(saved):
    checked = (3).to_bytes(4, "little") + b"anything"
    magic = (saved / INDEX).read_bytes()[:8]
    (saved / INDEX).write_bytes(magic + xxhash.xxh3_64_digest(checked) + checked)
    with pytest.raises(mm.UnsupportedError, match=r"version 3.*Upgrade"):
        mm.load(saved)
    # Were it taken for damage, a run would go back to an older step and move this one away.
    with mm.Checkpoints(saved.parent / "run") as checkpoints:
        checkpoints.save(1, {})
        saved.rename(saved.parent / "run" / "step-000000000002")
        with pytest.raises(mm.UnsupportedError, match="Upgrade"):
            checkpoints.restore({})


FAULTS = {
    "gap": lambda index: index["tilings"][0].pop(),
    "overlap": lambda index: index["tilings"][0].append(index["tilings"][0][0]),
    "outside": lambda index: index["tensors"]["b"].update(shape=[4]),
    "rank": lambda index: index["files"].pop(),
    "dtype": lambda index: index["tensors"]["a"].update(dtype="object"),
    "other dtype": lambda index: index["tensors"]["a"].update(dtype="float32"),
    "tiling": lambda index: index["tensors"]["a"].update(tiling=2),
    "huge": lambda index: index["tensors"]["a"].update(shape=[2**40, 2**40]),
    "source": lambda index: index["tensors"]["a"].update(source="c"),
    "path": lambda index: index["files"][0].__setitem__(0, "../../0123456789"),
    "reference": lambda index: index["tensors"].pop("b"),
    "ranks": lambda index: index.update(structure=["mapping", "per_rank", [["x", 1]]]),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_an_index_that_breaks_the_rules_is_refused(saved, fault):
    data = (saved / INDEX).read_bytes()
    FAULTS[fault](index := msgspec.json.decode(data[20:]))
    checked = data[16:20] + msgspec.json.encode(index)
    (saved / INDEX).write_bytes(data[:8] + xxhash.xxh3_64_digest(checked) + checked)
    with pytest.raises(mm.FormatError, match="the index is invalid"):
        mm.load(saved)


def test_saving_and_removing_touch_only_the_checkpoints_own_files(saved):
    (saved / "rank-notes.mms").write_text("mine")
    write(saved, b=(B + 1, grid([0, 5])))
    assert len(os.listdir(saved)) == 3 and mm.load(saved)["b"][0] == 1
    sharded.remove(str(saved))
    assert os.listdir(saved) == ["rank-notes.mms"] and not sharded.matches_path(saved)
    (saved / "rank-notes.mms").unlink()
    write_rank(str(saved), 0, {})  # as a killed save leaves it
    sharded.remove(str(saved))
    assert not saved.exists()


def test_one_file_is_not_taken_for_a_directory(tmp_path):
    mm.save({"a": A}, tmp_path / "step.mms")
    with pytest.raises(mm.FormatError, match="is one file, not a sharded checkpoint"):
        read_index(str(tmp_path / "step.mms"))
