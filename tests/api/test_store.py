"""Each method of `Store`, used as a dict of tensors."""

import copy

import ml_dtypes
import numpy as np
import pytest

import mmstore as mm
from mmstore.native import records
from tests.native.helpers import PAGE, noise, report, values
from tests.systems import WINDOWS


@pytest.fixture
def store(path):
    with mm.open(path, "x") as store:
        store.update(a=np.arange(4), b=np.ones((2, 2)))
        yield store


START = {"a": [0, 1, 2, 3], "b": [[1, 1], [1, 1]]}


def test_a_store_is_a_mapping(store, path):
    assert (list(store), len(store), "a" in store, 3 in store) == (["a", "b"], 2, True, False)
    assert store.get("c") is None and "2 tensors" in repr(store)
    assert np.asarray(store.setdefault("a", np.zeros(1))).tolist() == START["a"]
    assert store.setdefault("c", np.zeros(1)).shape == (1,)
    assert np.asarray(store.pop("a")).tolist() == START["a"]
    assert store.popitem()[0] == "b"
    assert values(path) == {"c": [0]}
    store.clear()
    assert values(path) == {}


def test_a_missing_name_is_a_key_error_that_names_the_file(store, path):
    for call in (store.__getitem__, store.__delitem__, store.rollback, store.drop_snapshot):
        with pytest.raises(KeyError, match=f"{path.name}.*'missing'"):
            call("missing")


@pytest.mark.parametrize("name", ["", "../x", "a/b", "a~2", "é\0\n", "n" * 10_000])
def test_any_text_is_a_name(store, path, name):
    store[name] = np.arange(2)
    assert mm.load(path)[name].tolist() == [0, 1]


@pytest.mark.parametrize("bad", [{3: np.ones(1)}, {"\ud800": np.ones(1)}, {"c": object()}])
def test_a_refused_update_changes_nothing(store, path, bad):
    with pytest.raises(mm.UnsupportedError):
        store.update({"a": np.ones(1), **bad})
    assert values(store) == values(path) == START


@pytest.mark.parametrize(
    "array",
    [
        np.array(3.5),
        np.zeros((0, 3)),
        np.arange(6).reshape(2, 3).T,
        np.arange(9)[::-2],
        np.broadcast_to(np.arange(2), (3, 2)),
        np.arange(3, dtype=">i4"),
        np.arange(3).astype(ml_dtypes.bfloat16),
        np.array([True, False]),
    ],
)
def test_any_array_can_be_assigned_and_then_written(store, path, array):
    store["c"] = array
    assert np.array_equal(mm.load(path)["c"], array)
    store["c"][...] = 1
    store.close()
    assert np.array_equal(mm.load(path)["c"], np.ones_like(array))


def test_a_large_write_shows_in_pages_that_were_mapped_before(store, path):
    array = np.arange(5_000_001)  # enough to bypass the page cache
    for step in range(3):
        store["c"] = array + step
        assert np.array_equal(store["c"], array + step)
    assert store.verify().ok and path.stat().st_size < 2.1 * array.nbytes
    store.close()
    path.unlink()


def test_assignment_copies(store):
    store["c"] = store["a"]
    store["c"][0] = 9
    assert values(store)["a"] == START["a"]


def test_ties_within_an_update_are_kept_until_one_name_is_rebound(store, path):
    base = np.arange(6)
    store.update(whole=base, tail=base[3:])
    store["tail"][0] = 9
    assert values(path)["whole"] == [0, 1, 2, 9, 4, 5]
    del store["whole"]
    store["tail"][1] = 8
    assert values(path)["tail"] == [9, 8, 5]


def test_augmented_assignment_keeps_the_tensor(store, path):
    tensor = store["a"]
    store["a"] += 1
    tensor[0] = 7
    assert values(path)["a"] == [7, 2, 3, 4]


def test_a_rebound_tensor_keeps_its_bytes_and_refuses_writes(store):
    old, view = store["a"], np.asarray(store["a"])
    for step in range(30):
        store["a"] = np.full(4, step)
    assert np.asarray(old).tolist() == view.tolist() == START["a"]
    with pytest.raises(mm.UnsupportedError, match="take it from the store again"):
        old[0] = 1
    assert not old.numpy().flags.writeable


def test_create_gives_zeros_even_where_the_file_held_data(store, path):
    for seed in range(3):
        store["c"] = noise(seed, 5 * PAGE)
    del store["c"]
    size = path.stat().st_size
    tensor = store.create("c", mm.Desc((5 * PAGE,), "uint8"))
    assert not np.asarray(tensor).any() and store.verify().ok
    assert path.stat().st_size < size + 5 * PAGE


def test_create_takes_any_layout(store, path):
    desc = mm.Desc((1, 3, 2, 2), "float32", "nChw8c")
    store.create("c", desc)[0, 2] = 5
    with mm.open(path) as reader:
        assert reader["c"].desc == desc and np.asarray(reader["c"]).sum() == 20


def test_create_refuses_what_it_cannot_make(store, path):
    with pytest.raises(mm.MismatchError, match="already has"):
        store.create("a", mm.Desc((1,)))
    with pytest.raises(mm.UnsupportedError, match="Desc"):
        store.create("c", (2, 3))
    with pytest.raises(mm.LayoutError, match="share memory"):
        store.create("c", mm.Desc((2, 2), "float32", (0, 1)))
    with pytest.raises(OSError, match=path.name):
        store.create("c", mm.Desc((2**58,), "uint8"))
    assert values(store) == START and path.stat().st_size < 1 << 20


def test_append_casts_keeps_attributes_and_leaves_old_tensors_live(store, path):
    old = store["a"]
    old.attrs["unit"] = "m"
    for _ in range(3):
        store.append("a", np.array([4.0, 5.0]))
    old[0] = 9
    old.attrs["more"] = 1
    store.append("new", np.ones((1, 2)))
    assert values(path)["a"] == [9, 1, 2, 3, 4, 5, 4, 5, 4, 5] and old.shape == (4,)
    assert dict(store["a"].attrs) == {"unit": "m", "more": 1} and store["new"].shape == (1, 2)


@pytest.mark.parametrize("layout", [None, "nhwc", "chwn", "nChw8c"])
def test_append_to_any_layout(store, path, layout):
    rows = noise(0, 7, 3, 2, 2)
    store.create("c", mm.Desc((2, 3, 2, 2), "uint8", layout))[...] = rows[:2]
    store.append("c", rows[2:3])
    store.append("c", rows[:0])
    store.append("c", rows[3:])
    store.close()
    assert np.array_equal(mm.load(path)["c"], rows)


def test_append_across_checksum_blocks(path, monkeypatch):
    monkeypatch.setattr(records, "BLOCK", PAGE)
    data, at = noise(0, 9 * PAGE), 0
    with mm.open(path, "x") as store:
        for size in (0, 1, PAGE - 1, PAGE, 5, 3 * PAGE, PAGE - 5, 1):
            store.append("log", data[at : (at := at + size)])
            assert np.array_equal(mm.load(path)["log"], data[:at])


def test_append_a_tensor_to_itself_and_to_a_tied_one(store, path):
    store.append("a", store["a"])
    store.update(x=(shared := np.arange(2)), y=shared)
    store.append("x", np.array([2]))
    assert values(path) == START | {"a": START["a"] * 2, "x": [0, 1, 2], "y": [0, 1]}


def test_append_refuses_rows_that_do_not_fit(store):
    store.create("blocked", mm.Desc((2, 3, 1, 1), "float32", "Abcd8a"))
    for rows in (np.ones(2), np.ones((1, 3)), np.array(1.0)):
        with pytest.raises(mm.MismatchError, match="'b'"):
            store.append("b", rows)
    with pytest.raises(mm.LayoutError, match="first axis is blocked"):
        store.append("blocked", np.ones((1, 3, 1, 1)))


MOVES = {
    "append": lambda store: store.append("a", np.arange(9)),
    "grow": lambda store: store.resize("a", 9),
    "shrink": lambda store: store.resize("a", 3),
    "compact": lambda store: store.compact(),
    "rollback": lambda store: store.rollback("kept"),
    "transfer": lambda store: mm.transfer({"a": np.ones(4)}, store),
}


@pytest.mark.parametrize("move", MOVES.values(), ids=MOVES)
def test_bytes_never_move_from_under_a_writable_array(store, path, move):
    store.snapshot("kept")
    part = store["a"].numpy()[1:]
    with pytest.raises(mm.BusyError, match="'a'"):
        move(store)
    part[0] = 9
    assert values(path)["a"] == [0, 9, 2, 3]
    del part
    move(store)


def test_attrs(store, path):
    plain = {"n": None, "nested": {"t": (1, 2.5, b"x")}, "big": 2**80}
    for attrs, read in (
        (store.attrs, lambda s: s.attrs),
        (store["a"].attrs, lambda s: s["a"].attrs),
    ):
        attrs.update(plain, gone=1)
        del attrs["gone"]
        copy.deepcopy(attrs["nested"])["t"] = "a change to a copy"
        with pytest.raises(KeyError):
            del attrs["gone"]
        with pytest.raises(mm.UnsupportedError):
            attrs["bad"] = object()
        with mm.open(path) as reader:
            assert dict(read(reader)) == plain == copy.deepcopy(attrs) and len(attrs) == 3
            attrs.clear()
            reader.refresh()
            assert repr(read(reader)) == "{}"


def test_the_attrs_of_a_rebound_tensor_are_readable_and_frozen(store):
    old = store["a"]
    old.attrs["unit"] = "m"
    store["a"] = np.ones(1)
    assert (dict(old.attrs), dict(store["a"].attrs)) == ({"unit": "m"}, {})
    with pytest.raises(mm.UnsupportedError, match="replaced"):
        old.attrs["unit"] = "s"


def test_the_structure_follows_the_names(path):
    mm.save({"model": {"w": np.ones(1), "b": np.ones(1)}, "pair": [np.ones(1)], "step": 7}, path)
    with mm.open(path, "r+") as store:
        store["model/w"] = np.zeros(1)
        del store["model/b"]
        store["model/new"] = np.zeros(1)
        with pytest.raises(mm.UnsupportedError, match="sequence"):
            del store["pair/0"]
        with pytest.raises(mm.UnsupportedError, match="another value"):
            store["step"] = np.ones(1)
    assert mm.load(path) == {"model": {"w": [0]}, "pair": [[1]], "step": 7, "model/new": [0]}


def test_a_lone_tensor_has_no_room_for_another_until_it_is_deleted(path):
    mm.save(np.ones(1), path)
    with mm.open(path, "r+") as store:
        with pytest.raises(mm.UnsupportedError, match="mapping"):
            store["other"] = np.ones(1)
        del store["tensor"]
        store["other"] = np.ones(1)
    assert mm.load(path) == {"other": [1]}


def test_transfer_replaces_the_tensors_and_keeps_attrs_and_snapshots(store, path):
    store.attrs["note"] = 1
    store.snapshot("before")
    kept = store["a"]
    kept[0] = 5
    mm.transfer({"z": np.ones(1), "a": np.array([5, 1, 2, 3]), "step": 2}, store)
    assert report(path) == ([], []) and list(mm.load(path)) == ["z", "a", "step"]
    kept[1] = 6
    assert values(path) == {"z": [1], "a": [5, 6, 2, 3]} and values(path, "before") == START
    assert dict(store.attrs) == {"note": 1}


def test_transfer_unties_tensors_that_are_merely_equal(store):
    mm.transfer({"x": (shared := np.zeros(2)), "y": shared}, store)
    mm.transfer({"x": np.zeros(2), "y": np.zeros(2)}, store)
    store["x"][0] = 1
    assert values(store) == {"x": [1, 0], "y": [0, 0]}


def test_a_transaction_is_invisible_until_it_ends(store, path):
    with store.transaction() as same:
        assert same is store
        store["c"] = np.ones(1)
        store["a"][0] = 9
        store.append("a", np.array([4]))
        del store["b"]
        store.attrs["step"] = 1
        assert values(path) == START
    assert values(path) == {"a": [9, 1, 2, 3, 4], "c": [1]} and report(path) == ([], [])


def test_an_abandoned_transaction_leaves_nothing(store, path):
    size, tensor = path.stat().st_size, store["a"]
    with pytest.raises(KeyboardInterrupt), store.transaction():
        store["large"] = np.ones(1 << 16)
        tensor[0] = 9
        del store["b"]
        store.attrs["step"] = 1
        raise KeyboardInterrupt
    assert values(store) == START and not store.attrs and tensor[0] == 0
    if WINDOWS:  # which shrinks no file that is mapped
        store.close()
    assert path.stat().st_size == size


def test_an_inner_transaction_is_a_savepoint(store, path):
    with store.transaction():
        store["a"][0] = 8
        with pytest.raises(ZeroDivisionError), store.transaction():
            store["a"][1] = 9
            raise ZeroDivisionError
        with store.transaction():
            del store["b"]
        assert values(path) == START
    assert values(path) == {"a": [8, 1, 2, 3]}


@pytest.mark.parametrize("deleted", [False, True])
def test_a_tensor_with_rows_that_were_abandoned_keeps_them(store, deleted):
    store.append("a", np.array([4]))  # which leaves spare capacity
    with pytest.raises(ZeroDivisionError), store.transaction():
        store.append("a", np.array([5]))
        longer = store["a"]
        if deleted:
            del store["a"]
        raise ZeroDivisionError
    store.append("a", np.array([6]))
    assert (longer[-1], store["a"][-1]) == (5, 6)
    with pytest.raises(mm.UnsupportedError):
        longer[0] = 1


def test_transactions_that_overlap_are_both_refused(store, path):
    outer, inner = store.transaction(), store.transaction()
    outer.__enter__()
    inner.__enter__()
    del store["a"]
    for context in (outer, inner):
        with pytest.raises(mm.UnsupportedError, match="overlapped"):
            context.__exit__(None, None, None)
    assert values(store) == values(path) == START


def test_what_a_transaction_cannot_hold(store):
    with store.transaction():
        for call in (lambda: store.snapshot("x"), store.compact):
            with pytest.raises(mm.UnsupportedError, match="inside a transaction"):
                call()


def test_closing_inside_a_transaction_abandons_it(store, path):
    with pytest.raises(mm.UnsupportedError, match="closed"), store.transaction():
        (tensor := store["a"])[0] = 9
        store.close()
    with mm.open(path, "r+") as later:
        assert values(later) == START
        for step in range(9):
            later["a"] = np.full(4, step)
    assert np.asarray(tensor).tolist() == START["a"]


def test_rollback_restores_everything_and_keeps_every_snapshot(store, path):
    store.attrs["step"] = 1
    store.snapshot("first")
    store["a"][0] = 9
    store.append("b", np.zeros((1, 2)))
    store.attrs.update(step=2, more=3)
    later = values(store)
    store.snapshot("second")
    store.rollback("first")
    assert values(path) == START and dict(store.attrs) == {"step": 1}
    store.append("b", np.full((1, 2), 7))
    assert store.snapshots == ["first", "second"] and values(path, "second") == later


def test_a_label_that_exists_is_replaced(store, path):
    store.snapshot("best")
    store.snapshot("other")
    del store["b"]
    store.snapshot("best")
    assert store.snapshots == ["other", "best"] and list(values(path, "best")) == ["a"]
    store.drop_snapshot("best")
    with pytest.raises(KeyError, match="it has 'other'"):
        mm.open(path, at="best")


def test_a_snapshot_shares_nothing_with_a_writable_array(store, path):
    array = store["a"].numpy()
    array[0] = 8
    store.snapshot("kept")
    array[0] = 9
    assert (mm.load(path, at="kept")["a"][0], values(path)["a"][0]) == (8, 9)


def test_a_rebound_tensor_keeps_its_bytes_when_a_rollback_brings_them_back(store):
    old = store["a"]
    store.snapshot("kept")
    store["a"] = np.ones(1)
    store.rollback("kept")
    store.drop_snapshot("kept")
    store["a"][0] = 9
    assert old[0] == 0


def test_compact_shrinks_the_file_and_keeps_everything(store, path, posix_rename):
    store["large"] = noise(0, 1 << 18)
    store.snapshot("kept")
    store["larger"] = noise(1, 1 << 20)
    (tensor := store["a"])[0] = 8
    view = np.asarray(store["larger"])
    del store["larger"]
    store.compact()
    assert path.stat().st_size < (1 << 18) + 8 * PAGE
    tensor[1] = 9
    with pytest.raises(mm.BusyError):
        mm.open(path, "r+")
    store.close()
    assert mm.load(path)["a"].tolist() == [8, 9, 2, 3] and values(path, "kept")["a"] == START["a"]
    assert np.array_equal(view, noise(1, 1 << 20))


def test_a_tensor_from_before_a_compact_outlasts_the_next_writer(store, path):
    store["c"] = noise(0, 3 * PAGE)
    tensor = store["c"]
    store.compact()
    store.close()
    with mm.open(path, "r+") as later:
        for seed in range(1, 9):
            later["c"] = noise(seed, PAGE)
    assert np.array_equal(tensor, noise(0, 3 * PAGE))


@pytest.mark.linux
def test_compact_refuses_a_file_that_has_been_moved(store, path):
    path.rename(moved := path.with_name("moved.mms"))
    with pytest.raises(mm.MismatchError, match="moved"):
        store.compact()
    del store["b"]
    assert list(values(moved)) == ["a"] and not path.exists()


def test_reading_unseals_nothing_and_close_seals(store, path):
    assert np.asarray(store["a"]).sum() == 6 and store["b"][0, 0] == 1
    assert report(path) == ([], [])
    store["a"][0] = 9
    store["a"].flush()
    found = store.verify()
    assert (found.ok, found.damaged, found.unsealed) == (True, [], ["a"])
    store.close()
    assert report(path) == ([], [])


def test_after_close_arrays_can_be_read_and_everything_else_refuses(store, path):
    array, tensor = store["a"].numpy(), store["b"]
    array[0] = 8
    store.close()
    store.close()
    assert array.tolist() == mm.load(path)["a"].tolist() == [8, 1, 2, 3]
    assert np.asarray(tensor).tolist() == START["b"] and "closed" in repr(store)
    calls = [store.flush, store.refresh, store.verify, store.compact, store.clear, store.__len__]
    for call in [*calls, lambda: store["a"], lambda: tensor.__setitem__(0, 1)]:
        with pytest.raises(mm.UnsupportedError, match="closed"):
            call()


def test_an_array_outlives_its_store_and_its_file(path):
    mm.save({"a": np.arange(4)}, path)
    array = np.asarray(mm.open(path)["a"])
    path.unlink()
    assert array.tolist() == START["a"]


def test_an_array_of_a_tensor_assigned_to_its_own_name_stays_bound(store):
    store["own"] = np.zeros(2)
    array = store["own"].numpy()
    store["own"] = array
    array[0] = 50
    assert store["own"][0] == 50
