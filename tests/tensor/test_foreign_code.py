"""Other libraries' arrays, callbacks and workers: each write is exact, or raises."""

import copy
import operator
import pickle
import warnings
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
import torch
from numpy.lib.stride_tricks import as_strided, sliding_window_view

import mmstore as mm

pd, joblib = pytest.importorskip("pandas"), pytest.importorskip("joblib")

START = np.arange(16.0).reshape(4, 4)


@pytest.fixture
def store(tmp_path):
    with mm.open(tmp_path / "store.mms", "x") as store:
        store["x"] = START
        yield store


def mapped(folder, layout=None):
    tensor = mm.map_tensor(folder / "raw", mm.Desc((4, 4), "f8", layout), "w")
    tensor[:] = START
    return tensor


def defeat(array):
    with warnings.catch_warnings(action="ignore"):
        torch.from_numpy(np.asarray(array)).add_(100)
    return 0


SOURCES = {
    "plain": lambda a: a[::-1],
    "masked": lambda a: np.ma.array(a)[::-1],
    "matrix": lambda a: a.view(np.matrix)[::-1],
    "frame": lambda a: pd.DataFrame(a, copy=False)[::-1],
    "strided": lambda a: as_strided(a)[::-1],
    "window": lambda a: sliding_window_view(a, 1, 0)[::-1, :, 0],
    "memoryview": lambda a: memoryview(a[::-1]),
}
WRITES = {
    "assign": lambda x, v: operator.setitem(x, slice(None), v),
    "index": lambda x, v: operator.setitem(x, [0, 1, 2, 3], v),
    "ufunc": lambda x, v: np.add(v, 0, out=x),
    "copyto": np.copyto,
}


@pytest.mark.parametrize("source", SOURCES.values(), ids=SOURCES)
@pytest.mark.parametrize("target", ["tensor", "array", "shared", "other mapping"])
def test_a_source_in_another_mapping_of_the_file_may_overlap(store, tmp_path, target, source):
    def check(x, array):
        for name, write in WRITES.items():
            x[:] = START
            write(x, source(array))
            assert x.tolist() == START[::-1].tolist(), name

    array = np.asarray(store["x"])
    if target == "shared":
        with store.share("x") as x:
            check(x, array)
    elif target == "other mapping":
        check(mapped(tmp_path), mm.map_tensor(tmp_path / "raw", mm.Desc((4, 4), "f8")).numpy())
    else:
        check(store["x"] if target == "tensor" else store["x"].numpy(), array)


def test_a_transfer_allows_for_such_an_overlap(store):
    mm.transfer(as_strided(store["x"])[::-1], store["x"])
    assert store["x"].tolist() == START[::-1].tolist()


class Meddler:
    def __radd__(self, array):
        return defeat(array)

    def __array_ufunc__(self, ufunc, method, *inputs, **options):
        return defeat(inputs[0])


def out_of_band(x):
    pickle.dumps(x, 5, buffer_callback=lambda buffer: defeat(np.frombuffer(buffer, "f8")))


@pytest.mark.parametrize(
    "call",
    [
        lambda x: np.apply_along_axis(defeat, 1, x),
        lambda x: np.apply_over_axes(lambda a, axis: a + defeat(a), x, 0),
        lambda x: x + Meddler(),
        lambda x: np.add(x, Meddler()),
        out_of_band,
    ],
)
@pytest.mark.linux
def test_code_that_defeats_the_flag_breaks_no_checksum(store, call):
    call(store["x"])
    report = store.verify()
    assert report.ok and not report.unsealed and store["x"].tolist() == START.tolist()


@pytest.mark.parametrize("backend", ["loky", "multiprocessing"])
def test_joblib_workers_fill_the_file_or_raise(store, tmp_path, backend):
    def fill(x):
        joblib.Parallel(2, backend)(joblib.delayed(operator.setitem)(x, i, -1) for i in range(4))

    try:
        with store.share("x") as x:
            fill(x)
        assert (store["x"] == -1).all()
        with pytest.raises(mm.UnsupportedError, match="cannot write"):
            fill(mapped(tmp_path))
    finally:
        if backend == "loky":  # which would keep its workers for later
            joblib.externals.loky.get_reusable_executor(reuse=True).shutdown()


def test_a_workers_copy_of_an_uncommitted_tensor_is_read_only(store):
    with store.transaction():
        store["new"] = START
        sent = pickle.loads(ForkingPickler.dumps(store["new"]))
    with pytest.raises(mm.UnsupportedError, match=r"Store\.share"):
        sent[0] = 1
    assert sent.tolist() == START.tolist()


def test_at_raises_on_an_array_that_cannot_reach_the_file(store, tmp_path):
    blocked, x = mapped(tmp_path, "aB4b"), store["x"]
    arrays = [blocked.reshape(-1), np.ravel(blocked), np.flip(blocked)[0], np.asanyarray(blocked)]
    arrays += [np.asanyarray(x)[0], x.diagonal(), x.numpy(), x.numpy()[0]]
    store.close()
    for array in (*arrays, x.numpy()):
        with pytest.raises(ValueError, match="read-only"):
            np.add.at(array, [0, 0], 1)
        np.add.at(mine := array.copy(), [0, 0], 1)
        assert (mine[0] == array[0] + 2).all()


def test_require_gives_no_copy_in_place_of_a_writable_array(store, tmp_path):
    for x in (store["x"], mapped(tmp_path, "aB4b")):
        with pytest.raises(mm.UnsupportedError, match=r"numpy\(\)"):
            np.require(x, requirements=["C", "WRITEABLE"])
        assert (np.require(x, requirements="CA") == START).all()
        assert np.require(x, "f4", "W").flags.writeable and type(np.asarray(x)) is np.ndarray
    assert not store.verify().unsealed


@pytest.mark.parametrize(
    "expression",
    [
        "r = x * m",
        "r = m * x",
        "r = list(bytes(x.view('u2')[1]))",
        "sliding_window_view(x[0], 2, writeable=True)[0] = 1",
        "np.broadcast_arrays(x, m)[0][0] = 9",
    ],
)
@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")
def test_it_agrees_with_a_memmap(store, tmp_path, expression):
    def run(x):
        scope = {**globals(), "x": x, "m": START.view(np.matrix), "r": 0}
        exec(expression, scope)
        return np.asarray(scope["r"]).tolist(), x.tolist()

    (memmap := np.memmap(tmp_path / "memmap", "f8", "w+", shape=(4, 4)))[:] = START
    assert run(memmap) == run(store["x"]) == run(mapped(tmp_path))


def test_a_callback_changes_a_raw_tensor(tmp_path):
    np.apply_along_axis(lambda row: row.fill(1) or 0, 1, x := mapped(tmp_path))
    assert (x == 1).all()


def test_a_frozen_torch_tensor_reads_like_a_plain_one(store):
    frozen, plain = store["x"].torch(), torch.tensor(START)
    store.close()
    for read in (lambda t: f"{t[0, 1]:.2f} {t[1, 1]} {t}", lambda t: type(copy.deepcopy(t))):
        assert read(frozen) == read(plain)
    frozen.label = "w"
    frozen.requires_grad_().sum().backward()
    whole, row = copy.deepcopy([frozen, frozen.detach()[0]])
    assert whole.label == "w" and whole.grad.sum() == 16 and whole.data_ptr() == row.data_ptr()
    with pytest.raises(ValueError, match="closed"):
        copy.copy(frozen.detach()).add_(1)


def test_a_torch_tensor_that_torch_moves_off_its_file_refuses_writes(store, tmp_path):
    for x in (store["x"], mapped(tmp_path)):
        moved, repointed = x.torch(), x.torch()
        moved[0].share_memory_()  # as `multiprocessing` does
        with pytest.raises(ValueError, match="shared memory"):
            moved += 1
        repointed.data = torch.zeros(1)
        repointed += 1
        assert moved.tolist() == x.tolist() == START.tolist()


def test_pandas_does_not_keep_a_tensors_memory(tmp_path):
    x = mm.map_tensor(tmp_path / "x.bin", mm.Desc(3), "w")
    kept = [pd.Series(x), pd.Index(x), pd.DataFrame(x), pd.DataFrame({"a": x})]
    x[0] = 5
    assert [np.asarray(part).sum() for part in kept] == [0] * 4
    with pytest.raises(ValueError, match="read-only"):
        kept[0][1] = 7
