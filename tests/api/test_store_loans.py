"""A write through anything that a store has handed out reaches the file, or raises."""

import copy
import pickle
import warnings

import numpy as np
import pytest
import torch

import mmstore as mm
from tests.native.helpers import Child, report

START = np.arange(12.0).reshape(3, 4)

HANDLES = {
    "numpy": lambda x: x.numpy(),
    "buffer": lambda x: x.buffer,
    "part": lambda x: x[1:].numpy(),
    "row": lambda x: x.numpy()[0],
    "chain": lambda x: x.numpy().T[1:].T.view("i8"),
    "reshape": lambda x: x.numpy().reshape(-1),
    "split": lambda x: np.split(x.buffer.view("f8"), 2)[1],
    "iteration": lambda x: next(iter(x.numpy())),
    "torch": lambda x: x.torch(),
}
each_handle = pytest.mark.parametrize("take", HANDLES.values(), ids=HANDLES)


@pytest.fixture
def store(path):
    with mm.open(path, "x") as store:
        store["a"] = START
        yield store


def assert_refuses_writes(array):
    before = array.tolist()
    for target in (array, array[...], array[1:]):
        with pytest.raises(
            ValueError, match=r"read-only|cannot write to this tensor: .*store\.mms"
        ):
            target[...] = 77
        with pytest.raises(ValueError):
            target += 1
    assert array.tolist() == before


def defeat(array):
    with warnings.catch_warnings(action="ignore"):
        torch.from_numpy(array).add_(100)


@each_handle
@pytest.mark.parametrize(
    "end",
    [
        mm.Store.close,
        mm.Store.clear,
        lambda store: store.pop("a"),
        lambda store: store.update(a=np.zeros((3, 4))),
    ],
    ids=["close", "clear", "delete", "rebind"],
)
def test_an_array_turns_read_only_when_the_store_lets_go(store, path, take, end):
    array = take(store["a"])
    array[0] += 1
    assert not np.array_equal(mm.open(path)["a"], START)
    end(store)
    assert_refuses_writes(array)
    assert report(path) == ([], [])


@pytest.mark.posix
def test_in_a_forked_child_all_of_them_are_read_only(store):
    arrays = [take(store["a"]) for take in HANDLES.values()]
    Child(lambda _: list(map(assert_refuses_writes, arrays))).join()
    for array in arrays:
        array[0] += 1


def test_an_array_cannot_be_made_writable_again(store):
    row = store["a"].numpy()[0]
    store.close()
    with pytest.raises(ValueError):
        row.flags.writeable = True


def test_an_array_stays_writable_through_changes_that_leave_its_bytes(store, path):
    store["tied"] = START
    store.update(a=(both := START.copy()), tied=both)
    array = store["a"].numpy()
    store["other"], store["a"].attrs["unit"] = START, "m"
    store.snapshot("kept")
    del store["a"]
    array[0, 0] = 9
    store.close()
    assert (mm.load(path)["tied"][0, 0], mm.load(path, at="kept")["tied"][0, 0]) == (9, 0)


def test_what_is_computed_from_an_array_belongs_to_the_caller(store):
    array = store["a"].numpy()
    computed = [array + 0, array.sum(0), pickle.loads(pickle.dumps(array)), array @ array.T]
    copied = [array.copy(), array[[0, 1]], array[:, [1, 0]], array.astype("f4"), copy.copy(array)]
    assert all(type(result) is np.ndarray for result in computed)
    assert type(array.sum()) is np.float64 and repr(array) == repr(START)
    alias = array
    alias += 1
    assert (
        alias is array is np.modf(array, out=(None, array))[1] is np.clip(array, 0, 99, out=array)
    )
    np.add.at(array, (0, 0), 5)
    assert store["a"][0, 0] == 6 and np.ma.is_masked(array + np.ma.masked_less(START, 1))
    store.close()
    assert all(result.flags.writeable for result in (*computed, *copied, array.copy()))


def test_an_array_is_saved_and_filled_like_any_other(store, tmp_path):
    array = store["a"].numpy()
    mm.save({"a": array, "b": array * 2}, file := tmp_path / "other.mms")
    assert type(mm.load(file)["a"]) is np.ndarray
    mm.load(file, into={"b": array}, select="b")
    assert np.array_equal(store["a"], 2 * START)


def test_a_torch_tensor_of_a_closed_store_reads_as_before(store, tmp_path):
    tensor = store["a"].torch()
    store.close()
    mm.save({"a": tensor}, file := tmp_path / "other.mms")
    for write in (
        tensor.zero_,
        tensor.T.zero_,
        tensor.data.zero_,
        tensor.unbind()[1].zero_,
        lambda: tensor.numpy().fill(0),
        lambda: torch.add(tensor, 1, out=tensor),
        lambda: torch._foreach_zero_([tensor]),
        lambda: torch.nn.init.uniform_(tensor),
        lambda: torch.nn.functional.relu(tensor, inplace=True),
        lambda: mm.load(file, into={"a": tensor}),
    ):
        with pytest.raises(ValueError, match=r"closed|read-only"):
            write()
    results = [
        tensor + 0,
        tensor.clone(),
        copy.deepcopy(tensor),
        pickle.loads(pickle.dumps(tensor)),
    ]
    for result in [*results, torch.zeros(3, 4).add_(tensor)]:
        assert type(result) is torch.Tensor and result.mul_(2).tolist() == (2 * START).tolist()
    assert repr(tensor) == repr(torch.tensor(START)) and np.array_equal(tensor, START)
    weight = torch.ones(4, dtype=torch.float64, requires_grad=True)
    (tensor @ weight).sum().backward()
    assert weight.grad.tolist() == START.sum(0).tolist()
    tensor.data = tensor.clone()
    assert not tensor.zero_().any()


@each_handle
def test_a_transaction_does_not_begin_while_an_array_could_write_past_it(store, take):
    array = take(store["a"])
    with pytest.raises(mm.BusyError, match=r"begin a transaction.*'a'"), store.transaction():
        pytest.fail("it has begun")
    del array
    with store.transaction():
        array = take(store["a"])
        with pytest.raises(mm.BusyError, match="'a'"), store.transaction():
            pytest.fail("the inner one has begun")
    array[0] += 1
    assert not np.array_equal(store["a"], START)


@each_handle
def test_an_array_of_an_abandoned_transaction_turns_read_only(store, take):
    with pytest.raises(KeyError), store.transaction():
        array = take(store["a"])
        array[0] += 1
        raise KeyError
    assert_refuses_writes(array)
    assert np.array_equal(store["a"], START)


@pytest.mark.parametrize("neighbour_is_lent", [False, True])
@pytest.mark.linux
def test_defeating_the_flag_of_asarray_changes_nothing(store, path, neighbour_is_lent):
    store.update(a=START + 0, b=START + 0)
    store.snapshot("kept")
    neighbour = store["b"].numpy() if neighbour_is_lent else None
    defeat(np.asarray(store["a"]))
    assert store["a"][0, 0] == np.asarray(store["a"])[0, 0] == 0
    removed = store.pop("a")
    for array in (np.asarray(removed), removed.numpy(), removed.buffer):
        defeat(array)
    assert np.array_equal(removed, START)
    del neighbour
    store.close()
    assert report(path) == ([], []) and np.array_equal(mm.load(path, at="kept")["a"], START)


def test_nor_does_it_break_a_checksum_beside_a_writable_array(store, path):
    row = store["a"][0].numpy()
    view = np.asarray(store["a"])
    assert np.shares_memory(row, view) and not view.flags.writeable
    del row
    store.snapshot("kept")
    defeat(view)
    store.resize("a", 2)
    with store.transaction():
        store["b"] = START
    defeat(view)
    store.close()
    defeat(view)
    assert report(path) == ([], []) and np.array_equal(mm.load(path, at="kept")["a"], START)


def test_asarray_follows_writes_and_unseals_nothing(store, path):
    view = np.asarray(store["a"])
    assert report(path) == ([], [])
    store["a"][0] = 7
    assert view[0, 0] == 7
    tensor = store["a"]
    store["a"] = view
    tensor[0] = 8
    assert np.shares_memory(view, tensor) and np.shares_memory(view, tensor.numpy())


def with_earlier_view(tensor, assign):
    source = np.asarray(tensor)[:-1]
    assign(tensor.numpy()[1:], source)


@pytest.mark.parametrize(
    "shift",
    [
        lambda x: x.__setitem__(np.s_[1:], np.asarray(x)[:-1]),
        lambda x: x.numpy().__setitem__(np.s_[1:], x[:-1]),
        lambda x: np.add(np.asarray(x)[:-1], 0, out=x[1:]),
        lambda x: np.copyto(x[1:], np.asarray(x)[:-1]),
        lambda x: with_earlier_view(x, lambda to, source: to.__setitem__(..., source)),
        lambda x: with_earlier_view(x, lambda to, source: np.add(source, 0, out=to)),
        lambda x: with_earlier_view(x, np.copyto),
        lambda x: mm.transfer(np.asarray(x)[:-1], x[1:]),
    ],
)
def test_an_overlap_with_asarray_is_seen(store, shift):
    values = np.arange(4000.0).reshape(-1, 4)
    store["a"] = values
    for _ in range(2):  # while sealed, and then on the fast path
        shift(store["a"][:, ::2])
        values[1:, ::2] = values[:-1, ::2]
        assert np.array_equal(store["a"], values)


def test_scikit_learn_works_in_place_only_when_asked(store, path):
    preprocessing = pytest.importorskip("sklearn.preprocessing")
    store["blocked"] = mm.repack(START, "aB2b")
    for tensor in store.values():
        pytest.importorskip("sklearn.linear_model").LinearRegression().fit(tensor, [1, 2, 4])
        preprocessing.normalize(tensor)
        assert np.array_equal(tensor, START) and report(path) == ([], [])
    for change in (
        lambda x: preprocessing.normalize(x, copy=False),
        lambda x: preprocessing.minmax_scale(x, copy=False),
        preprocessing.StandardScaler(copy=False).fit_transform,
    ):
        store["a"], expected = START, START.copy()
        change(expected)
        result = change(store["a"])
        assert np.array_equal(mm.open(path)["a"], expected)
        with pytest.raises(mm.LayoutError, match="copy=True"):
            change(store["blocked"])
    store.close()
    assert report(path) == ([], []) and not result.flags.writeable
