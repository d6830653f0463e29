"""The fast paths for elements and rows keep every promise of the slow ones."""

import errno
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import mmstore as mm
from mmstore.native import in_place, records
from mmstore.system.file import File
from tests.native.helpers import PAGE, Child, noise, report
from tests.systems import WINDOWS

KEYS = [3, -1, np.int8(7), (5, 2), (-2, np.uint64(699)), (9, slice(600, None)), np.s_[20:10:-3]]
KEYS += [np.s_[..., 4], np.s_[30:30], ()]


@pytest.fixture
def store(path, monkeypatch):
    monkeypatch.setattr(records, "BLOCK", PAGE)
    with mm.open(path, "x") as store:
        yield store


@pytest.fixture
def tensor(store):
    """One whose elements have just been read and written on the fast paths."""
    tensor = store.create("x", mm.Desc((4, 2)))
    tensor[0] = tensor[0] = 1
    assert tensor[0, 0] == 1
    return tensor


@pytest.mark.parametrize("layout", [None, "ba", (-700, 1), (700, -1)])
@pytest.mark.parametrize("part", [np.s_[...], np.s_[::-1], np.s_[8:, ::-1]])
def test_every_block_that_is_written_is_hashed_again(store, path, layout, part):
    whole, expected = store.create("x", mm.Desc((50, 700), "u1", layout)), np.zeros((50, 700), "u1")
    tensor = whole[part]
    for seed, key in enumerate(KEYS):
        tensor[40, 0] = expected[part][40, 0] = seed  # so that some other block is dirty already
        tensor[key] = expected[part][key] = noise(seed, *expected[part][key].shape)
        assert np.array_equal(tensor[key], expected[part][key])
        store.compact()  # which seals
        assert np.array_equal(mm.load(path)["x"], expected)


def test_they_are_taken(store, tensor, monkeypatch):
    other = store.create("y", tensor.desc)
    monkeypatch.setattr(mm.Tensor, "_part", None)
    monkeypatch.setattr(in_place, "mark_dirty", None)
    tensor[1], tensor[2, 0], tensor[3] = np.array([2, 3]), 4, other[0]
    assert [tensor[1, 1], tensor[2][0], tensor[-1, -1]] == [3, 4, 0]


def test_a_snapshot_is_not_written(store, path, tensor):
    row = tensor[0]
    store.snapshot("kept")
    row[0] = tensor[1, 1] = 2
    assert (tensor[0, 0], row[0]) == (2, 2)
    assert mm.load(path, at="kept")["x"].sum() == 2


@pytest.mark.parametrize("move", [mm.Store.compact, lambda s: s.append("x", np.ones((999, 2)))])
def test_a_tensor_follows_its_bytes(store, path, tensor, move):
    move(store)
    store["x"][1, 0] = 5
    tensor[2, 0] = tensor[1, 0]
    store.close()
    assert mm.load(path)["x"][:3, 0].tolist() == [1, 5, 5]


def test_a_transaction_has_the_writes_and_other_threads_do_not(store, tensor):
    with ThreadPoolExecutor(1) as pool, pytest.raises(KeyError), store.transaction():
        tensor[0] = tensor[0] = 2
        assert (tensor[0, 0], pool.submit(tensor.__getitem__, (0, 0)).result()) == (2, 1)
        with pytest.raises(KeyError), store.transaction():
            tensor[0] = tensor[0] = 3
            raise KeyError
        assert tensor[0, 0] == 2
        raise KeyError
    assert tensor[0, 0] == 1


@pytest.mark.parametrize("end", [mm.Store.close, mm.Store.clear])
def test_a_write_that_would_be_lost_raises(store, tensor, end):
    def refuse(_):
        with pytest.raises(mm.UnsupportedError):
            tensor[0] = 2
        assert tensor[0, 0] == 1

    if not WINDOWS:
        Child(refuse).join()
    end(store)
    refuse(None)


def test_nothing_is_written_after_a_failed_sync(store, tensor, monkeypatch):
    def fail(_):
        raise OSError(errno.EIO, "failed")

    with monkeypatch.context() as patch, pytest.raises(OSError):
        patch.setattr(File, "sync", fail)
        store.flush()
    with pytest.raises(OSError, match="reopened"):
        tensor[0] = 2


def test_a_row_of_another_mapping_may_overlap(path):
    one = mm.map_tensor(path, mm.Desc((2, 600), "i4"), "w")
    one[...] = values = np.arange(1200).reshape(2, 600)
    one[0] = mm.map_tensor(path, one.desc, "r")[0, ::-1]
    assert np.array_equal(one[0], values[0, ::-1])


def dirtied(change, flush):
    def total():
        return int(Path("/proc/self/io").read_text().split("\nwrite_bytes:")[1].split()[0])

    change()
    flush()
    before = total()
    change()
    return total() - before


@pytest.mark.linux
@pytest.mark.parametrize("through", [mm.Tensor.numpy, lambda tensor: tensor])
@pytest.mark.parametrize("origin", ["created", "assigned", "loaded", "snapshot", "read", "filled"])
@pytest.mark.linux
def test_scattered_rows_dirty_only_their_own_pages(path, origin, through):
    desc, rows = mm.Desc((32_768, 128)), np.arange(0, 32_768, 512)
    with mm.open(path, "x") as store:
        store.create("x", desc) if origin in ("created", "filled") else store.update(
            x=mm.zeros(desc)
        )
        if origin == "snapshot":
            store.snapshot("kept")
    if origin == "loaded":
        mm.load(path)
    with mm.open(path, "r+") as store:
        if origin == "read":
            np.asarray(store["x"]).max(), store["x"].max()
        if origin == "filled":
            store["x"][...] = np.ones(desc.shape, desc.dtype)
        table = through(store["x"])

        def change():
            table[rows] += 1

        nbytes = dirtied(change, store.flush)
    if not nbytes:
        pytest.skip("this file system does not count dirty pages")
    assert nbytes <= 4 * PAGE * len(rows) and report(path) == ([], [])


@pytest.mark.filterwarnings("error")
def test_a_broadcast_value_is_assigned_without_a_warning(tensor):
    tensor[:2] = np.broadcast_arrays(np.array([3, 4]), np.zeros((2, 1)))[0]
    assert tensor[1, 1] == 4
