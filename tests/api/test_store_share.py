"""`Store.share`: workers fill one tensor, and none can write to it afterwards."""

import multiprocessing
import os
import pickle
import signal
import tempfile
import threading
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest

import mmstore as mm
from mmstore.native import share
from tests.native.helpers import Child, Spawned, report, run_python
from tests.systems import WINDOWS

CONTEXT = multiprocessing.get_context("spawn" if WINDOWS else "fork")
ROWS = [[n + 1] * 3 for n in range(6)]


@pytest.fixture
def store(path, tmp_path_factory, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(folder := tmp_path_factory.mktemp("gates")))
    with mm.open(path, "x") as store:
        store.create("x", mm.Desc((6, 3), "int32"))
        store.snapshot("empty")
        yield store
    assert not list(folder.glob("mmstore-*"))


def assert_sealed(path, expected):
    assert report(path) == ([], []) and mm.load(path)["x"].tolist() == expected
    assert not mm.load(path, at="empty")["x"].any()


@pytest.mark.posix
def test_forked_workers_fill_what_they_inherit(store, path):
    with store.share("x") as x:
        array, row = x.numpy(), x[5]
        writes = [
            lambda _: x.__setitem__(0, 1),
            lambda _: x[1].numpy().fill(2),
            lambda _: x[2].torch().__setitem__(..., 3),
            lambda _: np.asarray(x)[3].fill(4),
            lambda _: array[4].fill(5),
            lambda _: np.add(row, 6, out=row),
        ]
        for child in [Child(write) for write in writes]:
            child.join()
        assert np.asarray(x).tolist() == np.asarray(store["x"]).tolist() == ROWS
    assert_sealed(path, ROWS)
    for target in (x, row, array):
        with pytest.raises(ValueError, match=r"sharing of 'x' in .* has ended|read-only"):
            target[0] = 9
    store["x"][0] = 7
    assert x[0, 0] == 7


@pytest.mark.parametrize("layout", [None, "Ab4a"])
def test_a_pool_from_before_fills_its_arguments(store, path, layout):
    del store["x"]
    store.create("x", mm.Desc((6, 3), "int32", layout))
    with ProcessPoolExecutor(2, CONTEXT) as pool:
        pool.submit(int).result()
        for _ in range(2):
            with store.share("x") as x:
                list(pool.map(mm.Tensor.__setitem__, x, [...] * 6, ROWS))
                sent = ForkingPickler.dumps(x)
            assert_sealed(path, ROWS)
            for late in (x, pickle.loads(sent)):
                assert pool.submit(np.sum, late).result() == 63
                with pytest.raises(mm.UnsupportedError, match="has ended"):
                    pool.submit(mm.Tensor.__setitem__, late, 0, 9).result()


def test_spawned_workers_fill_it(store, path):
    store.close()
    code = """
        import multiprocessing
        with mm.open(sys.argv[1], "r+") as store, store.share("x") as x:
            with multiprocessing.get_context("spawn").Pool(2) as pool:
                pool.starmap(np.copyto, [(x[n], n + 1) for n in range(6)])
    """
    run_python(code, path)
    assert_sealed(path, ROWS)


@pytest.mark.parametrize("end", ["block", "error", "close", "rebind"])
@pytest.mark.posix
def test_a_worker_that_lives_on_cannot_write_afterwards(store, path, end):
    def work(pause):
        targets = [x, x.numpy(), x.numpy()[1:], np.asarray(x), x.torch(), inherited]
        unseen = np.asarray(x)[1:]
        x[...] = ROWS
        pause()
        for target in targets:
            with pytest.raises(ValueError, match=r"has ended|read-only"):
                target[0] = 9
        unseen[...] = 9

    with pytest.raises(KeyError) if end == "error" else nullcontext(), store.share("x") as x:
        inherited = x.numpy()
        child = Child(work).wait_for_pause()
        if end == "error":
            raise KeyError
        if end != "block":
            store.close() if end == "close" else store.update(x=np.array(ROWS))
            child.resume().join()
    if end in ("block", "error"):
        child.resume().join()
    assert_sealed(path, ROWS)


@pytest.mark.posix
def test_a_stopped_worker_is_reported_and_cannot_break_the_checksum(store, path, monkeypatch):
    monkeypatch.setattr(share, "PATIENCE", 0.05)
    monkeypatch.setattr(share.SharedBuffer, "_stay", lambda *_: threading.Event().wait())

    def work(pause):
        x[...] = ROWS
        pause()
        x[...] = 9

    with pytest.raises(mm.BusyError, match="still writing"), store.share("x") as x:
        child = Child(work).wait_for_pause()
    store.close()
    child.resume().join()
    assert_sealed(path, ROWS)


@pytest.mark.posix
def test_a_killed_worker_does_not_hold_up_the_end(store, path):
    def work(pause):
        x[...] = ROWS
        pause()

    with store.share("x") as x:
        Child(work).wait_for_pause().kill()
    assert_sealed(path, ROWS)


@pytest.mark.posix
def test_the_writers_death_ends_it(store, path):
    store.close()
    (answer, reply), (ready, tell) = os.pipe(), os.pipe()

    def writer(pause):
        def work(_):
            signal.alarm(60)  # in case it never learns
            x[0] = 1
            os.write(tell, b".")
            with pytest.raises(mm.UnsupportedError, match="has ended"):
                while True:
                    x[0] = 1
            os.write(reply, b"y")

        with mm.open(path, "r+") as own, own.share("x") as x:
            Child(work)
            os.read(ready, 1)
            pause()

    Child(writer).wait_for_pause().kill()
    os.close(reply)
    assert os.read(answer, 1) == b"y" and report(path) == ([], ["x"])
    for fd in (answer, ready, tell):
        os.close(fd)


@pytest.mark.parametrize("end", ["lives", "is killed"])
def test_a_spawned_worker_cannot_write_afterwards_or_hold_up_the_end(store, path, end):
    def work(pause):
        x = pickle.loads(sent)
        array = x.numpy()
        unseen = np.asarray(array)[1:]
        x[...] = ROWS
        pause()
        for target in (x, array):
            with pytest.raises(ValueError, match=r"has ended|read-only"):
                target[0] = 9
        unseen[...] = 9

    with store.share("x") as x:
        sent = bytes(ForkingPickler.dumps(x))
        child = Spawned(work).wait_for_pause()
        if end == "is killed":
            child.kill()
    if end == "lives":
        child.resume().join()
    assert_sealed(path, ROWS)


def test_what_cannot_be_done_meanwhile(store, path):
    with store.transaction(), pytest.raises(mm.UnsupportedError, match="inside a transaction"):
        store.share("x").__enter__()
    with store.share("x") as x:
        for change in (store.transaction().__enter__, store.compact, lambda: store.append("x", x)):
            with pytest.raises(mm.BusyError, match="'x'"):
                change()
        with pytest.raises(mm.UnsupportedError, match="only multiprocessing"):
            pickle.loads(pickle.dumps(x))[0] = 1
        assert not pickle.loads(ForkingPickler.dumps(x.numpy()[1:])).flags.writeable
        store.snapshot("empty")
        x[...] = ROWS
    assert_sealed(path, ROWS)


def test_an_empty_tensor_and_one_with_another_array(store, path):
    store.create("none", mm.Desc((0, 3)))
    array = store["x"].numpy()
    with store.share("none") as none, store.share("x") as x:
        none[...] = x[...] = 1
    array[...] = ROWS
    store.close()
    assert_sealed(path, ROWS)
