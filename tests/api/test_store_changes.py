"""Data sets that change: `rename`, `resize`, and lists and scalars as rows."""

import copy
import enum
import itertools
import pickle

import ml_dtypes
import numpy as np
import pytest
import torch

import mmstore as mm
from mmstore.native import records
from tests.native.helpers import PAGE, flip, noise, report, values


@pytest.fixture
def store(path, monkeypatch):
    monkeypatch.setattr(records, "BLOCK", PAGE)
    monkeypatch.setattr("os.fsync", lambda fd: None)
    with mm.open(path, "x") as store:
        store["a"] = np.arange(1, 5)
        yield store


def test_a_renamed_tensor_keeps_its_bytes_labels_ties_and_handles(store, path):
    store.update(w=(weight := torch.nn.Parameter(torch.zeros(2))), tied=weight)
    tensor = store["w"]
    tensor.attrs["unit"] = "m"
    array = tensor.numpy()
    store.rename("w", "v")
    store.rename("v", "u")
    store.rename("u", "u")
    array[0], tensor[1], tensor.attrs["more"] = 1, 2, 3
    assert (store["u"].role, dict(store["u"].attrs)) == ("param", {"unit": "m", "more": 3})
    assert not store["tied"].attrs
    store.close()
    loaded = mm.load(path)
    assert list(loaded) == ["a", "tied", "u"] and loaded["u"] is loaded["tied"]
    assert type(loaded["u"]) is torch.nn.Parameter and loaded["u"].tolist() == [1, 2]


def test_a_refused_or_abandoned_rename_changes_nothing(store, path):
    store["b"], tensor = 1, store["a"]
    for old, new, error in (
        ("x", "y", KeyError),
        ("a", "b", mm.MismatchError),
        ("a", 3, TypeError),
    ):
        with pytest.raises(error):
            store.rename(old, new)
    with pytest.raises(ZeroDivisionError), store.transaction():
        store.rename("a", "c")
        tensor.attrs["lost"] = 1 / len(tensor.attrs)
    tensor.attrs["kept"] = 1
    assert list(values(path)) == ["a", "b"] and dict(store["a"].attrs) == {"kept": 1}
    with mm.open(path) as reader, pytest.raises(mm.UnsupportedError, match="r\\+"):
        reader.rename("a", "c")


def nest():
    one = [np.array([n]) for n in range(6)]
    model = {"w": one[0], "b": one[1], "lr": 0.5}
    return {"model": model, "layers": [{"w": one[2]}, one[3]], "ids": {0: one[4]}, "x": one[5]}


@pytest.mark.parametrize(
    ("old", "new", "changes"),
    [
        ("model/w", "model/v", {"model": {"v": [0], "b": [1], "lr": 0.5}}),
        ("model/w", "model/fc/w", {"model": {"fc/w": [0], "b": [1], "lr": 0.5}}),
        ("model/w", "ema/w", {"model": {"b": [1], "lr": 0.5}, "ema/w": [0]}),
        ("layers/0/w", "layers/0/v", {"layers": [{"v": [2]}, [3]]}),
        ("layers/0/w", "ids/w", {"layers": [{}, [3]], "ids": {0: [4], "w": [2]}}),
        ("ids/0", "ids/7", {"ids": {7: [4]}}),
        ("x", "model/x", {"model": {"w": [0], "b": [1], "lr": 0.5, "x": [5]}, "x": None}),
    ],
)
def test_a_rename_moves_a_tensor_to_the_place_that_its_name_spells(path, old, new, changes):
    mm.save(nest(), path)
    with mm.open(path, "r+") as store:
        store.snapshot("before")
        store.rename(old, new)
    expected = {key: part for key, part in (nest() | changes).items() if part is not None}
    loaded = mm.load(path)
    assert loaded == expected and list(loaded["model"]) == list(expected["model"])
    assert mm.load(path, at="before") == nest() and mm.load(path, select=new)


def test_a_rename_that_the_structure_cannot_follow_is_refused(path):
    mm.save(nest(), path)
    with mm.open(path, "r+") as store:
        with pytest.raises(mm.UnsupportedError, match=r"'layers/1'.*sequence"):
            store.rename("layers/1", "y")
        for taken in ("model/lr", "model"):
            with pytest.raises(mm.UnsupportedError, match="another value"):
                store.rename("x", taken)
        assert mm.load(path) == nest()
        del store["model/b"]
        store.rename("x", "model/b")
    assert mm.load(path)["model"] == {"w": [0], "lr": 0.5, "b": [5]}
    mm.save([{"w": np.ones(1)}], path)
    with mm.open(path, "r+") as store, pytest.raises(mm.UnsupportedError, match="mapping"):
        store.rename("0/w", "w")
    mm.save(np.ones(1), path)
    with mm.open(path, "r+") as store:
        store.rename("tensor", "w")
    assert mm.load(path) == {"w": [1]}


def test_an_optimizers_state_follows_renamed_parameters(path):
    def new_state(*names):
        model = torch.nn.ParameterDict([(name, torch.zeros(2)) for name in names])
        return {"model": model, "optimizer": torch.optim.SGD(model.parameters(), 1, 0.5)}

    old, new = new_state("p", "q"), new_state("s", "r")
    (old["model"]["p"].sum() + 2 * old["model"]["q"].sum()).backward()
    old["optimizer"].step()
    mm.save(old, path)
    with mm.open(path, "r+") as store:
        store.rename("model/p", "model/r")
        store.rename("model/q", "model/s")
    mm.load(path, into=new)
    momentum = {n: new["optimizer"].state[p]["momentum_buffer"][0] for n, p in new["model"].items()}
    assert momentum == {"r": 1, "s": 2} and new["model"]["s"][0] == -2


@pytest.mark.parametrize("written", [False, True])
def test_resize_across_checksum_blocks(store, path, written):
    store["a"] = expected = noise(0, 5 * PAGE + 7)
    sizes = [5 * PAGE + 1, 5 * PAGE, 2 * PAGE + 9, 2 * PAGE + 10, 4 * PAGE, 9 * PAGE + 1, 1, 0, 3]
    for step, size in enumerate(sizes):
        if written and expected.size:
            store["a"][-1] = store["a"][0] = expected[-1] = expected[0] = step + 1
        store.resize("a", size)
        expected = np.pad(expected[:size], (0, max(size - expected.size, 0)))
        assert np.array_equal(store["a"], expected) and store.verify().ok
    store.append("a", [7])
    store.close()
    assert mm.load(path)["a"].tolist() == [0, 0, 0, 7]


@pytest.mark.parametrize("layout", [None, "nhwc", "chwn", "nChw8c", (24, 8, 4, 2)])
@pytest.mark.parametrize("tied", [False, True])
def test_resize_in_any_layout(store, path, layout, tied):
    rows = noise(0, 5, 3, 2, 2)
    made = store.create("x", mm.Desc(rows.shape, "uint8", layout))
    made[...] = rows
    made.attrs["unit"] = "m"
    if tied:
        store.update(x=made, y=made)
    store.resize("x", 2)
    assert np.array_equal(store["x"], rows[:2])
    assert tied or isinstance(layout, tuple) or store["x"].desc.layout == layout
    store.resize("x", 3)
    assert dict(store["x"].attrs) == {"unit": "m"}
    store.close()
    loaded = mm.load(path)
    assert np.array_equal(loaded["x"], [*rows[:2], 0 * rows[0]])
    assert not tied or np.array_equal(loaded["y"], rows)


def test_a_tie_outlasts_a_shrink_and_ends_with_growth(store, path):
    base = torch.arange(6)
    store.update(whole=base, tail=base[2:])
    store.resize("tail", 2)
    store["tail"][0] = 9
    store.resize("tail", 3)
    store["tail"][1] = 8
    store.update(back=base.numpy()[::-1], front=base.numpy())
    store.resize("back", 2)
    assert store["back"][1] == 4
    del store["front"]
    store.resize("back", 1)
    store.close()
    loaded = mm.load(path)
    assert (loaded["whole"].tolist(), loaded["tail"].tolist()) == ([0, 1, 9, 3, 4, 5], [9, 8, 0])
    assert type(loaded["tail"]) is torch.Tensor and loaded["back"].tolist() == [5]


@pytest.mark.parametrize("size", [100, 40 * PAGE])
@pytest.mark.parametrize("reopen", [False, True])
@pytest.mark.parametrize("viewer", ["tensor", "reader", "snapshot", "transaction"])
def test_whoever_had_the_dropped_rows_keeps_them(store, path, viewer, reopen, size):
    store["a"] = rows = noise(0, size)
    if viewer == "snapshot":
        store.snapshot("kept")
    elif viewer == "transaction":
        with pytest.raises(ZeroDivisionError), store.transaction():
            store.resize("a", size // 2)
            store.append("a", noise(1, 10))
            raise ZeroDivisionError
        assert np.array_equal(mm.load(path)["a"], rows)
    held = store["a"] if viewer == "tensor" else mm.open(path)["a"] if viewer == "reader" else None
    store.resize("a", size // 2)
    if reopen:
        store.close()
    with mm.open(path, "r+") if reopen else store as writer:
        writer.append("a", noise(1, 10))
        writer.resize("a", size)
    assert np.array_equal(
        mm.load(path)["a"], np.pad([*rows[: size // 2], *noise(1, 10)], (0, size // 2 - 10))
    )
    if viewer == "snapshot":
        held = mm.load(path, at="kept")["a"]
    assert held is None or np.array_equal(mm.repack(held), rows)


def test_a_tensor_from_before_a_shrink_keeps_its_values_and_refuses_writes(store):
    old = store["a"]
    store.resize("a", 2)
    store["a"][0] = 9
    with pytest.raises(mm.UnsupportedError, match="take it from the store again"):
        old[0] = 1
    store["b"] = old  # which verifies it
    assert values(store) == {"a": [9, 2], "b": [1, 2, 3, 4]}


def test_new_rows_are_zeros_wherever_the_file_held_data(store):
    for seed in range(3):
        store["junk"] = noise(seed, 9 * PAGE)
    del store["junk"]
    store.resize("a", 100)
    store.resize("a", 101)
    with pytest.raises(ZeroDivisionError), store.transaction():
        store.append("a", [7] * 50)
        raise ZeroDivisionError
    store.resize("a", 190)
    assert values(store)["a"] == [1, 2, 3, 4] + [0] * 186 and store.verify().ok


def test_a_writable_array_outlasts_growth_in_spare_capacity(store, path):
    store.resize("a", 5)
    array = store["a"].numpy()
    store.resize("a", 8)
    array[4] = 5
    store.close()
    assert mm.load(path)["a"].tolist() == [1, 2, 3, 4, 5, 0, 0, 0]


@pytest.mark.parametrize("size", [PAGE + 50, 3 * PAGE])
def test_resize_does_not_hide_damage_in_the_last_block(store, path, size):
    store["a"] = rows = noise(0, PAGE + 100)
    flip(path, rows, PAGE + 10)
    with pytest.raises(mm.CorruptError, match="'a'"):
        store.resize("a", size)
    store.resize("a", PAGE)  # which drops all of the damaged block
    assert report(path) == ([], [])


def test_resize_refuses_what_it_cannot_do(store, path):
    store.create("blocked", mm.Desc((2, 3), "float32", "Ab8a"))
    store["number"] = 1
    before = values(store)
    for name, rows, error in (
        ("missing", 1, KeyError),
        ("a", -1, mm.LayoutError),
        ("a", 2**62, mm.LayoutError),
        ("a", 2.0, mm.UnsupportedError),
        ("a", (2,), mm.UnsupportedError),
        ("blocked", 1, mm.LayoutError),
        ("number", 1, mm.MismatchError),
    ):
        with pytest.raises(error):
            store.resize(name, rows)
    store.resize("a", np.int64(4))
    assert values(path) == before


class Label(enum.IntEnum):
    CAT = 3


@pytest.mark.parametrize(
    ("dtype", "rows", "expected"),
    [
        ("uint16", [1, 2.0, True, Label.CAT, np.int8(4)], [1, 2, 1, 3, 4]),
        ("uint16", range(2), [0, 1]),
        ("uint16", (), []),
        ("uint16", 5, [5]),
        ("uint16", np.float32(5), [5]),
        ("uint16", np.array(5), [5]),
        ("uint16", torch.tensor(5), [5]),
        ("int64", [2**63 - 1, 1.0], [2**63 - 1, 1]),
        ("int64", [np.uint64(2**62 + 1), np.int64(-1)], [2**62 + 1, -1]),
        ("int64", [np.array(2**62 + 1), torch.tensor(1.0), 2], [2**62 + 1, 1, 2]),
        ("uint64", [2**64 - 1, 1], [2**64 - 1, 1]),
        ("float32", [0.1, 2**100, -1], [float(np.float32(0.1)), 2**100, -1]),
        ("bfloat16", [1 + 2**-8 + 2**-40, float("inf")], [1 + 2**-7, float("inf")]),
        ("complex64", [1j, 2], [1j, 2]),
        ("bool", [True, 0], [True, False]),
    ],
)
def test_append_takes_lists_and_scalars_exactly(store, path, dtype, rows, expected):
    store.create("x", mm.Desc(0, dtype))
    store.append("x", rows)
    assert values(path)["x"] == expected and store["x"].dtype == dtype


@pytest.mark.parametrize(
    ("dtype", "rows"),
    [
        ("uint16", [1, 65536]),
        ("uint16", -1),
        ("uint16", [0.5]),
        ("uint16", [float("nan")]),
        ("int64", [2**63]),
        ("uint64", [2**63, -1]),
        ("uint64", [2**64]),
        ("float32", [0.5, 2**24 + 1]),
        ("float64", [0.5, 2**53 + 1]),
        ("float64", [2**70 + 1]),
        ("float64", [10**5000]),
        ("float16", [2**70]),
        ("float16", 1e6),
        ("bool", [2]),
    ],
    ids=itertools.count(),
)
def test_append_refuses_a_value_that_the_dtype_lacks(store, path, dtype, rows):
    store.create("x", mm.Desc(0, dtype))
    with pytest.raises(mm.MismatchError, match=f"{path.name}: 'x'.*{dtype} cannot hold"):
        store.append("x", rows)
    assert values(path)["x"] == []


def test_append_takes_nested_lists_of_anything(store, path):
    store.append("x", [[1, 2]])
    store.append("x", [])
    store.append("x", [(3, 4), range(5, 7)])
    store.append(
        "x", [store["a"][:2], [np.int8(7), 8.0], torch.ones(2), np.arange(4, dtype=">i2")[::-2]]
    )
    store.append("loss", 0.5)
    store.append("loss", 1)
    assert values(path)["x"] == [[1, 2], [3, 4], [5, 6], [1, 2], [7, 8], [1, 1], [3, 1]]
    assert values(path)["loss"] == [0.5, 1]
    with pytest.raises(mm.MismatchError, match=r"pass \[row\]"):
        store.append("x", [1, 2])


def test_what_is_no_array_is_refused(store, path):
    (endless := []).extend([endless, endless])
    (mixed := [1]).append(mixed)
    for bad in ([[1], [1, 2]], [1, [1]], [np.ones(2), np.ones(3)]):
        with pytest.raises(mm.MismatchError, match=r"'a'.*ragged"):
            store.append("a", bad)
    for bad in ("1", ["1"], [None], [np.str_("1")], {1: 2}, endless, mixed, [np.ma.ones(1)]):
        for change in (store.append, store.__setitem__):
            with pytest.raises(mm.UnsupportedError, match="'a'"):
                change("a", bad)
    with pytest.raises(mm.UnsupportedError, match="imaginary"):
        store.append("a", [1j])
    assert values(path) == {"a": [1, 2, 3, 4]}


def test_a_list_of_damaged_rows_is_refused(store, path):
    store["x"] = rows = noise(0, 2, 50)
    flip(path, rows)
    with pytest.raises(mm.CorruptError):
        store["y"] = [store["x"][0]]


@pytest.mark.parametrize(
    "value",
    [3, 0.5, True, 1j, [], [[]], [[1, 2.5]], [True, 2], 2**63, [np.ones(2, ml_dtypes.bfloat16)]],
)
def test_an_assigned_list_or_scalar_is_what_numpy_makes_of_it(store, value):
    store["x"], expected = value, np.array(value)
    assert (store["x"].shape, store["x"].dtype) == (expected.shape, expected.dtype)
    assert np.array_equal(store["x"], expected)


def test_an_assigned_list_loses_no_integer(store, path):
    store["x"] = [2**64 - 1, 1, np.int8(2)]
    assert values(path)["x"] == [2**64 - 1, 1, 2]
    for bad in ([2**63, -1], [2**53 + 1, 0.5], 2**64, [np.uint64(2**63), np.int8(-1)]):
        with pytest.raises(mm.MismatchError, match="cannot hold"):
            store["x"] = bad


@pytest.mark.parametrize(
    ("select", "expected"),
    [
        ("train", ["train/x", "train/deep/y"]),
        ("train/", ["train/x", "train/deep/y"]),
        ("train/deep", ["train/deep/y"]),
        ("t*/deep", ["train/deep/y"]),
        (["fold[0]", "a"], ["a", "fold[0]/x"]),
    ],
)
def test_select_takes_what_is_under_a_name(store, path, select, expected):
    store.update(dict.fromkeys(["train/x", "train/deep/y", "training/x", "fold[0]/x"], 1))
    assert list(mm.load(path, select=select)) == list(mm.load(store, select=select)) == expected
    target = {name: np.array(0) for name in expected if name != "a"} | {"a": np.zeros(4)}
    assert mm.load(path, into=target, select=[*np.atleast_1d(select), "a"])[expected[-1]] == 1
    for wrong in ("trai", "deep", "train/x/y"):
        with pytest.raises(mm.MismatchError, match="matches nothing"):
            mm.load(path, select=["train", wrong])


def test_select_takes_both_a_container_and_the_names_added_under_it(path):
    mm.save({"train": {"x": np.ones(1), "n": 1}, "test": {"x": np.ones(1)}}, path)
    with mm.open(path, "r+") as store:
        store["train/y"] = [2]
    assert mm.load(path, select="train") == {"train": {"x": [1], "n": 1}, "train/y": [2]}
    assert mm.load(path, select="test/") == {"test": {"x": [1]}}


COPIES = {
    "blocked": lambda tensor: mm.repack(tensor, "OIhw16i16o"),
    "cast": lambda tensor: mm.repack(mm.repack(tensor, "nhwc"), dtype="bfloat16", device="cpu"),
    "part": lambda tensor: mm.repack(tensor[:1]),
    "deepcopy": copy.deepcopy,
    "pickle": lambda tensor: mm.repack(pickle.loads(pickle.dumps(tensor))),
}


@pytest.mark.parametrize("make", COPIES.values(), ids=COPIES)
def test_a_repack_keeps_the_kind_the_role_and_the_attributes(store, path, make):
    store["w"] = torch.nn.Parameter(torch.ones(2, 3, 1, 1), requires_grad=False)
    store["w"].attrs["scales"] = [0.5]
    made = make(store["w"])
    made.attrs["scales"].append(2)
    assert store["w"].attrs["scales"] == [0.5] and made.role == "param"
    store["w"] = made
    weight = mm.load(path)["w"]
    assert type(weight) is torch.nn.Parameter and not weight.requires_grad
    assert (store["w"].role, dict(store["w"].attrs)) == ("param", {"scales": [0.5, 2]})


def test_a_notebook_completes_keys(store):
    store.attrs["step"], store["a"].attrs["unit"] = 1, "m"
    owners = store, store.attrs, store["a"].attrs
    assert [owner._ipython_key_completions_() for owner in owners] == [["a"], ["step"], ["unit"]]
    store.close()
    assert store._ipython_key_completions_() == []


def test_a_stale_pickled_store_raises_when_it_is_used(store, path):
    message = pickle.dumps(store)
    store.close()
    mm.save({"a": np.ones(1)}, path)
    with pickle.loads(message) as stale:
        for use in (list, lambda store: store["a"], lambda store: dict(store.attrs)):
            with pytest.raises(mm.MismatchError, match="replaced"):
                use(stale)
