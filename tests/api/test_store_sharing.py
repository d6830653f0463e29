"""One file among readers, threads, forked children and unpickled references."""

import io
import os
import pickle
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest

import mmstore as mm
from mmstore.system import backend
from mmstore.system.file import File
from tests.native.helpers import PAGE, Child, noise, report, run_python, values
from tests.systems import LINUX_BACK_END, WINDOWS

FIRST = noise(0, 3 * PAGE)


@pytest.fixture
def store(path):
    with mm.open(path, "x") as store:
        store["a"] = FIRST
        yield store


def churn(store):
    """Commit until any page that is not pinned has been reused."""
    for seed in range(1, 12):
        store["a"] = noise(seed, 3 * PAGE)
    return noise(11, 3 * PAGE)


def churn_in_next_writer(path):
    with mm.open(path, "r+") as store:
        return churn(store)


def test_there_is_one_writer(store, path):
    link = path.with_name("link.mms")
    (link.hardlink_to if WINDOWS else link.symlink_to)(path)
    for name in (path, link):
        for mode in ("r+", "a", "w"):
            with pytest.raises(mm.BusyError, match=f"{name.name}.*another writer"):
                mm.open(name, mode)
        with pytest.raises(mm.BusyError):
            mm.save({}, name)
    view = np.asarray(store["a"])
    store.close()
    churn_in_next_writer(path)
    assert np.array_equal(view, FIRST)


def test_a_reader_sees_writes_in_place_at_once_and_commits_at_refresh(store, path):
    with mm.open(path) as reader:
        store["a"][0] = 0
        store["b"] = np.ones(1)
        assert reader["a"][0] == 0 and "b" not in reader
        old = reader["a"]
        last = churn(store)
        reader.refresh()
        churn(store)
        assert np.array_equal(reader["a"], last) and np.array_equal(old[1:], FIRST[1:])


def test_a_reader_that_never_looked_still_has_its_generation(store, path):
    with mm.open(path) as reader:
        churn(store)
        assert np.array_equal(mm.load(reader)["a"], FIRST)


def test_without_range_locks_nothing_is_reused(path, monkeypatch):
    monkeypatch.setattr(backend, "has_range_locks", False)
    mm.save({"a": FIRST}, path)
    with mm.open(path, "r+") as store, mm.open(path) as reader:
        with pytest.raises(mm.BusyError):
            mm.open(path, "r+")
        churn(store)
        assert np.array_equal(reader["a"], FIRST)


@pytest.mark.symlinks
def test_refresh_follows_a_replaced_file_and_a_redirected_link(path, posix_rename):
    mm.save({"a": np.ones(1)}, path)
    mm.save({"c": np.ones(1)}, other := path.with_name("other.mms"))
    (link := path.with_name("latest")).symlink_to(path)
    with mm.open(link) as reader:
        old = reader["a"]
        mm.save({"b": np.ones(1)}, path)
        reader.refresh()
        assert list(reader) == ["b"] and old[0] == 1
        link.unlink()
        reader.refresh()
        assert list(reader) == ["b"]
        link.symlink_to(other)
        reader.refresh()
        assert list(reader) == ["c"]


@pytest.mark.parametrize("label", ["kept", ""])
def test_a_reader_of_a_snapshot_stays_there(store, path, label, posix_rename):
    store.snapshot(label)
    with mm.open(path, at=label) as reader:
        store.drop_snapshot(label)
        churn(store)
        store.compact()
        reader.refresh()
        assert np.array_equal(mm.load(reader)["a"], FIRST)


@pytest.mark.parametrize("at", [None, "kept"])
def test_a_write_in_place_is_not_mistaken_for_damage(store, path, at):
    store.snapshot("kept")
    with mm.open(path, at=at) as reader:
        store.drop_snapshot("kept")
        store["a"][0] = 0
        store.close()
        with pytest.raises(mm.BusyError, match="'a' in place"):
            mm.load(reader)


def test_nor_is_one_that_was_undone_during_the_read(store, path, monkeypatch):
    real = File.read_into

    def read_during_a_write(file, out, offset):
        if len(out) != FIRST.size:
            return real(file, out, offset)
        monkeypatch.undo()
        store["a"][0] = 0
        real(file, out, offset)
        store["a"][0] = FIRST[0]
        store.close()

    monkeypatch.setattr(File, "read_into", read_during_a_write)
    assert np.array_equal(mm.load(path)["a"], FIRST) and "closed" in repr(store)


def test_torch_cannot_harm_a_read_only_store_or_a_snapshot(store, path):
    torch = pytest.importorskip("torch")
    store.snapshot("kept")
    old = store["a"]
    store["a"] = FIRST
    old.torch().zero_()
    assert np.array_equal(mm.load(path, at="kept")["a"], FIRST)
    with mm.open(path) as reader, warnings.catch_warnings(action="ignore"):
        reader["a"].torch().zero_()
        if LINUX_BACK_END:  # elsewhere the pages are read-only
            torch.from_numpy(np.asarray(reader["a"])).add_(1)
        assert np.array_equal(mm.load(path)["a"], FIRST)
        for _ in range(3):  # until the scribbled pages are reused
            last = churn(store)
            reader.refresh()
            assert np.array_equal(reader["a"], last)
            reader["a"].torch().zero_()
        store["a"][:] = 5
        store.close()
        reader.refresh()
        assert np.asarray(reader["a"]).min() == 5


def test_other_threads_see_committed_state_and_wait_to_write(store):
    with ThreadPoolExecutor(1) as pool:
        with store.transaction():
            store["b"] = np.zeros(1)
            store["a"][0] = 0
            store.append("a", FIRST)
            longer = store["a"]
            assert pool.submit(values, store).result() == {"a": FIRST.tolist()}
            assert pool.submit(lambda: np.asarray(longer).size).result() == 2 * FIRST.size
            later = pool.submit(store.append, "b", np.ones(1))
        later.result()
    assert values(store)["b"] == [0, 1] and longer[0] == 0


def test_threads_share_a_store(store, path, posix_rename):
    store.update(x=np.zeros(2000), y=np.zeros(2000), counts=np.zeros(4))
    done = threading.Event()

    def write(index):
        for _ in range(20):
            with store.transaction():
                store["x"] = store["x"] + 1
                store["y"] += 1
            store.append("log", np.array([index]))
            store["counts"][index] += 1
        store.compact() if index % 2 else store.snapshot(str(index))

    def read():
        while not done.wait(0.001):
            for name in "xy":
                assert np.ptp(np.array(store[name])) == 0
            assert store.verify().ok

    with ThreadPoolExecutor(5) as pool:
        reading = pool.submit(read)
        try:
            list(pool.map(write, range(4)))
        finally:
            done.set()
        reading.result()
    store.close()
    loaded = mm.load(path)
    assert loaded["x"][0] == loaded["y"][0] == 80
    assert loaded["counts"].tolist() == np.bincount(loaded["log"]).tolist() == [20] * 4


@pytest.mark.posix
def test_an_inherited_store_is_read_only_and_so_are_its_arrays(store, path):
    array = store["a"].numpy()

    def work(pause):
        with pytest.raises(ValueError, match="read-only"):
            array[0] = 0
        for call in (lambda: store.update(b=FIRST), lambda: store["a"].__setitem__(1, 0)):
            with pytest.raises(mm.UnsupportedError, match="forked"):
                call()
        with pytest.raises(mm.BusyError):
            mm.open(path, "r+")
        pause()
        store.refresh()
        assert "b" in store
        store.close()

    child = Child(work).wait_for_pause()
    store["b"] = np.ones(1)
    child.resume().join()
    assert np.array_equal(array, FIRST) and report(path) == ([], ["a"])
    with pytest.raises(mm.BusyError):
        mm.open(path, "r+")


@pytest.mark.parametrize("mode", ["r", "r+"])
@pytest.mark.posix
def test_a_forked_worker_outlives_close(path, mode):
    mm.save({"a": FIRST, "b": FIRST + 1}, path)
    store = mm.open(path, mode)
    held = [np.asarray(store["a"])]

    def work(pause):
        pause()
        assert np.array_equal(held[0], FIRST) and np.array_equal(store["b"], FIRST + 1)

    child = Child(work).wait_for_pause()
    held.clear()
    store.close()
    with mm.open(path, "r+") as later:
        later.clear()
        churn(later)
    child.resume().join()


@pytest.mark.posix
def test_a_forked_worker_outlives_its_parent(path):
    mm.save({"a": FIRST}, path)
    (go, proceed), (answer, reply) = os.pipe(), os.pipe()

    def parent(pause):
        tensor = mm.open(path, "r+")["a"]
        if not os.fork():
            os.close(proceed)
            os.write(reply, b".")
            os.read(go, 1)
            os.write(reply, b"y" if np.array_equal(tensor, FIRST) else b"n")
            os._exit(0)
        pause()

    child = Child(parent).wait_for_pause()
    os.close(reply)
    try:
        os.read(answer, 1)
        child.kill()
        churn_in_next_writer(path)
    finally:
        os.close(proceed)
    assert os.read(answer, 1) == b"y"
    os.close(go)
    os.close(answer)


@pytest.mark.posix
def test_a_child_forked_in_a_transaction_has_the_committed_state(store, path):
    tensor = store["a"]

    def work(pause):
        pause()
        assert list(store) == ["a"]
        store.close()
        pause()
        assert np.array_equal(tensor, FIRST)

    with store.transaction():
        tensor[0] = 0
        store["b"] = np.ones(1)
        child = Child(work).wait_for_pause()
    child.resume().wait_for_pause()
    churn(store)
    child.resume().join()
    assert "b" in values(path)


def test_a_tensor_and_a_store_reach_a_worker_by_reference(store):
    store.snapshot("kept")
    message = bytes(ForkingPickler.dumps((store["a"][5:], store)))
    assert len(message) < 1024
    code = """
        import pickle
        tensor, store = pickle.loads(bytes.fromhex(sys.argv[1]))
        print(np.asarray(tensor).sum(), tensor.numpy().flags.writeable, *store, *store.snapshots)
    """
    assert run_python(code, message.hex()).split() == [str(FIRST[5:].sum()), "False", "a", "kept"]

    def work(_):
        assert np.array_equal(pickle.loads(message)[0], FIRST[5:])

    Child(work).join()


def test_an_unpickled_tensor_is_pinned_and_a_stale_pickle_raises(store, path):
    store.snapshot("kept")
    message, frozen = map(ForkingPickler.dumps, (store["a"], mm.open(path, at="kept")["a"]))
    tensor = pickle.loads(message)
    churn(store)
    assert np.array_equal(pickle.loads(frozen), FIRST)
    store.drop_snapshot("kept")
    churn(store)
    assert np.array_equal(tensor, FIRST)
    for stale in (message, frozen):
        found = pickle.loads(stale)
        with pytest.raises(mm.MismatchError):
            found[0]


def test_a_pickle_raises_if_the_file_has_been_replaced(store, path, posix_rename):
    messages = [ForkingPickler.dumps(store["a"]), pickle.dumps(store)]
    store.close()
    mm.save({"a": FIRST}, path)
    for message in messages:
        with pytest.raises(mm.MismatchError, match="replaced"):
            list(pickle.loads(message))


def test_what_is_not_committed_pickles_by_value(store):
    with store.transaction():
        store["a"][0] = 0
        store["b"] = np.ones(1)
        sent = ForkingPickler.dumps(list(store.values()))
        assert [t[0] for t in pickle.loads(sent)] == [0, 1]


def test_a_store_in_use_can_be_sent_down_a_channel(store):
    store["a"][0] = 0
    channel = mm.transfer(store, io.BytesIO())
    assert mm.load(io.BytesIO(channel.getvalue()))["a"][:2].tolist() == [0, FIRST[1]]
