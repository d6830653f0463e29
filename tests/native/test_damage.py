"""Damaged and crafted files give the right values or an mmstore error, and nothing else."""

import os
from contextlib import suppress

import numpy as np
import pytest

import mmstore as mm
from mmstore.native import records
from tests.native.fuzzing import chain, sample_store, with_records, with_root
from tests.native.helpers import PAGE, flip, noise, report, run_python, values, write_at

LINE = 64
A, B, ROWS = noise(1, 300), noise(2, 40), noise(3, 20)


def fresh(path):
    mm.save({"a": A, "b": B}, path)
    return {None: {"a": A, "b": B}}


def modified(path):
    mm.save({"a": A}, path)
    with mm.open(path, "r+") as store:
        store.snapshot("old")
        with store.transaction():
            store["b"] = B
            store.append("a", ROWS)
    return {None: {"a": np.append(A, ROWS), "b": B}, "old": {"a": A}}


def is_refused(path, states):
    """Return whether any state fails to load, having checked that the others are right."""
    refused = False
    for label, expected in states.items():
        try:
            loaded = mm.load(path, at=label)
        except mm.FormatError as error:
            assert str(path) in str(error)
            refused = True
        else:
            assert loaded.keys() == expected.keys()
            assert all(np.array_equal(loaded[name], expected[name]) for name in expected)
    return refused


@pytest.mark.parametrize("make", [fresh, modified])
def test_each_byte_flipped(path, make):
    states, refusals = make(path), 0
    data = path.read_bytes()
    with open(path, "r+b") as file:
        for at, byte in enumerate(data):
            if at % 7 and not any(data[max(0, at - LINE) : at + LINE]):
                continue  # deep in padding, which is most of a small file
            write_at(file, bytes([byte ^ 1 << at % 8]), at)
            if is_refused(path, states):
                refusals += 1
                assert at >= 2 * PAGE, "either root slot is enough"
                with suppress(mm.FormatError):
                    assert report(path)[0], "verify must find what load does"
            write_at(file, bytes([byte]), at)
    assert refusals > A.size + B.size


@pytest.mark.parametrize("make", [fresh, modified])
def test_each_truncation(path, make):
    make(path)
    for size in reversed(range(path.stat().st_size)):
        os.truncate(path, size)
        with pytest.raises(mm.FormatError, match=path.name):
            mm.open(path)
        if size % 61 == 1:
            with pytest.raises((mm.FormatError, mm.UnsupportedError)):
                mm.open(path, "a")
            assert path.stat().st_size == size


def test_fuzzed_manifests(tmp_path):
    code = """
        from tests.native.fuzzing import fuzz
        os.fsync = lambda fd: None
        print(fuzz(sys.argv[1], 2500))
    """
    # Some changes must be harmless, or the mutants would not be getting past the checksum.
    assert 20 < int(run_python(code, tmp_path)) < 2000


def test_verify_names_the_damaged_tensor_and_the_snapshots_that_share_it(path):
    with mm.open(path, "x") as store:
        store.update(a=A, b=B)
        store.snapshot("kept")
    flip(path, B)
    assert report(path) == (["b", "b@kept"], [])
    with pytest.raises(mm.CorruptError, match="'b'"):
        mm.load(path)
    assert mm.load(path, select="a")["a"].tolist() == A.tolist()


def test_damage_in_a_snapshot_record_spares_the_store(path):
    with mm.open(path, "x") as store:
        store.update(a=A)
        store.snapshot("kept")
        store.update(a=B)
    start = chain(path.read_bytes())[-2]["snapshots"]["kept"][0]
    with open(path, "r+b") as file:
        write_at(file, b"!", start + 30)
    assert report(path) == (["@kept"], [])
    with mm.open(path, "r+") as store:
        with pytest.raises(mm.CorruptError):
            store.rollback("kept")
        store["b"] = A
        store.drop_snapshot("kept")
        assert store.verify().ok and values(store) == {"a": B.tolist(), "b": A.tolist()}


HIDING = {
    "assign": lambda store: store["a"].__setitem__(1, 0),
    "add": lambda store: store["a"].__iadd__(1),
    "lend": lambda store: store["a"].numpy(),
    "append": lambda store: store.append("a", ROWS),
    "copy": lambda store: store.update(b=store["a"]),
    "append_to_another": lambda store: store.append("b", store["a"]),
}


@pytest.mark.parametrize("change", HIDING.values(), ids=HIDING)
def test_no_write_gives_damage_a_new_checksum(path, change):
    fresh(path)
    flip(path, A, 200)
    with mm.open(path, "r+") as store, pytest.raises(mm.CorruptError, match=r"'[ab]'"):
        change(store)
    assert report(path) == (["a"], [])


def test_damage_in_another_block_stays_visible_through_every_copy(path, monkeypatch):
    monkeypatch.setattr(records, "BLOCK", PAGE)
    mm.save({"a": (array := noise(4, 3 * PAGE + 5))}, path)
    flip(path, array, PAGE + 1)
    with mm.open(path, "r+") as store:
        store["a"][0] = 0
        store.append("a", ROWS)
        head = store["a"][:10].numpy()
        store.snapshot("kept")
        del head
        store.compact()
    assert report(path) == (["a", "a@kept"], [])


def test_assigning_everything_repairs_a_tensor(path):
    fresh(path)
    flip(path, A)
    flip(path, B)
    with mm.open(path, "r+") as store:
        store["a"][...] = A
        store["b"] = B
    assert not is_refused(path, {None: {"a": A, "b": B}})


def test_a_damaged_newest_record_is_an_error_and_not_a_step_back(path):
    with mm.open(path, "x") as store:
        store["a"] = A
        store.attrs["marker"] = 1
    flip(path, np.frombuffer(b"marker", np.uint8))
    for mode in ("r", "r+", "a"):
        with pytest.raises(mm.CorruptError, match="manifest record"):
            mm.open(path, mode)


@pytest.mark.parametrize("slot", [0, PAGE])
def test_a_writer_mends_a_rotted_root_slot(path, slot):
    states = modified(path)
    for offset in (slot, PAGE - slot):
        with open(path, "r+b") as file:
            write_at(file, bytes(PAGE), offset)
        mm.open(path, "r+").close()
    assert not is_refused(path, states)


def _root(data):
    return np.frombuffer(data, "<u8", 4, 24).tolist()


@pytest.mark.parametrize("header", [(2, 0, 0, 0), (1, 8, 0, 0)])
def test_a_later_format_is_refused(path, header):
    fresh(path)
    data = path.read_bytes()
    path.write_bytes(with_root(data, *_root(data), header=header))
    with pytest.raises(mm.UnsupportedError, match="Upgrade mmstore"):
        mm.open(path)


def test_a_feature_that_only_writers_need_leaves_the_file_readable(path):
    states = fresh(path)
    data = path.read_bytes()
    path.write_bytes(with_root(data, *_root(data), header=(1, 0, 8, 0)))
    assert not is_refused(path, states)
    with pytest.raises(mm.UnsupportedError, match="mode 'r'"):
        mm.open(path, "r+")


def _nested(depth):
    return ["sequence", "list", [_nested(depth - 1)]] if depth else 0


CRAFTED = {
    "overlap": lambda r: r["extents"].update({"1": r["extents"]["0"]}),
    "over_the_roots": lambda r: r["extents"].update({"0": [0, 110, 110]}),
    "past_the_end": lambda r: r["extents"].update({"0": [2**40, 110, 110]}),
    "outside_its_extent": lambda r: r["tensors"]["a"].update(offset=1),
    "no_extent": lambda r: r["tensors"]["a"].update(extent=99),
    "overflow": lambda r: r["tensors"]["a"].update(shape=[2**62, 4]),
    "rank": lambda r: r["tensors"]["a"].update(shape=[1] * 33),
    "dtype": lambda r: r["tensors"]["a"].update(dtype="object"),
    "checksums": lambda r: r["checksums"].update({"0": ""}),
    "block": lambda r: r.update(block=1),
    "dangling_name": lambda r: r.update(structure=["tensor", "missing"]),
    "nesting": lambda r: r.update(structure=["mapping", "dict", [["k", _nested(150)]]]),
}


@pytest.mark.parametrize("craft", CRAFTED.values(), ids=CRAFTED)
def test_a_manifest_that_breaks_a_rule_is_refused(path, craft):
    sample_store(path)
    data = path.read_bytes()
    bodies = chain(data)
    path.write_bytes(with_records(data, bodies))
    mm.load(path)
    craft(bodies[0])
    path.write_bytes(with_records(data, bodies))
    with pytest.raises(mm.FormatError) as caught:
        mm.load(path)
    assert not isinstance(caught.value, mm.CorruptError)
