"""What outlives a closed store: it holds no descriptor, and keeps its values and its checks."""

import gc
import gzip
import os
import pickle
import shutil

import numpy as np
import pytest

import mmstore as mm
from mmstore.system import backend, locks
from mmstore.system.file import File
from tests.native.helpers import PAGE, Child, flip, noise, run_python

A = noise(0, 3 * PAGE)


def descriptors():
    """Count them, unless the back end keeps one for each file that is viewed."""
    return len(os.listdir("/proc/self/fd")) if backend.can_populate else 0


@pytest.fixture
def pins_kept(tmp_path):
    """How many descriptors the pins of one file take, which depends on the file system."""
    folder = File(backend.open(str(tmp_path), os.O_RDONLY), "")
    return int(not backend.mappings_hold_locks(folder.fd))


def closed(path, take=lambda tensor: tensor, mode="r"):
    with mm.open(path, mode) as store:
        return take(store["a"])


def churn(path):
    with mm.open(path, "r+") as store:
        for seed in range(1, 12):
            store["a"] = noise(seed, A.size)


def _from_before_compact(path):
    with mm.open(path, "r+") as store:
        array = np.asarray(store["a"])
        store.compact()
    return array


def _from_before_refresh(path):
    with mm.open(path) as store:
        array = np.asarray(store["a"])
        mm.save({"a": A}, path)
        store.refresh()
    return array


TAKERS = {
    "tensor": closed,
    "array": lambda path: closed(path, np.asarray),
    "private": lambda path: closed(path, mm.Tensor.numpy, "c"),
    "writer's tensor": lambda path: closed(path, mode="r+"),
    "writer's array": lambda path: closed(path, mm.Tensor.numpy, "r+"),
    "dropped": lambda path: np.asarray(mm.open(path)["a"]),
    "dropped writer": lambda path: np.asarray(mm.open(path, "r+")["a"]),
    "load": lambda path: mm.load(path, mmap=True)["a"],
    "compact": _from_before_compact,
    "refresh": _from_before_refresh,
}


@pytest.mark.parametrize("take", TAKERS.values(), ids=TAKERS)
def test_no_descriptor_stays_and_the_bytes_are_not_reused(path, take, pins_kept, posix_rename):
    mm.save({"a": A}, path)
    before = descriptors()
    held = take(path)
    assert descriptors() <= before + pins_kept
    churn(path)
    path.unlink()
    assert np.array_equal(mm.transfer(held, np.zeros_like(A)), A) and np.array_equal(held, A)


@pytest.mark.parametrize("name", ["a.safetensors", "a.npz", "packed.npz", "a.params"])
@pytest.mark.parametrize("take", ["tensor", "array", "dropped", "load"])
def test_nor_does_one_for_a_foreign_file(tmp_path, name, take):
    path = tmp_path / name
    np.savez_compressed(path, a=A) if name == "packed.npz" else mm.save({"a": A}, path)
    before = descriptors()
    held = TAKERS[take](path)
    assert descriptors() == before
    path.unlink()
    assert np.array_equal(mm.transfer(held, np.zeros_like(A)), A) and np.array_equal(held, A)


@pytest.mark.parametrize("format", ["native", "safetensors"])
@pytest.mark.parametrize("take", ["tensor", "array", "dropped", "load"])
def test_nor_does_one_for_a_gzip_file(path, format, take, pins_kept):
    mm.save({"a": A}, path, format=format)
    path.write_bytes(gzip.compress(path.read_bytes()))
    before = descriptors()
    held = TAKERS[take](path)
    assert descriptors() <= before + pins_kept
    path.unlink()
    assert np.array_equal(mm.transfer(held, np.zeros_like(A)), A) and np.array_equal(held, A)


def test_the_pins_go_with_the_last_view(path):
    mm.save({"a": A}, path)
    tensor = closed(path)
    lock = locks.WriterLock(File.open(str(path), os.O_RDWR))
    assert lock.pinned()
    del tensor
    assert not lock.pinned()


@pytest.mark.posix
def test_a_forked_child_keeps_them(path):
    mm.save({"a": A}, path)
    held = [closed(path)]

    def work(pause):
        pause()
        assert np.array_equal(held[0], A)

    child = Child(work).wait_for_pause()
    held.clear()
    churn(path)
    child.resume().join()


def test_a_large_tensor_is_read_and_pickled_and_a_stray_write_is_no_damage(path):
    mm.save({"a": (large := noise(1, 9 << 20))}, path)
    tensor = closed(path)
    assert np.array_equal(pickle.loads(pickle.dumps(tensor)), large)
    tensor.torch()[:5] = 0
    assert np.array_equal(mm.repack(tensor, dtype="int16")[5:], large[5:])


def test_private_changes_stay_though_the_file_has_grown(path):
    mm.save({"a": A}, path)
    with mm.open(path, "c") as store:
        store["a"][0] = 0
        churn(path)
        tensor = store["a"]
    assert tensor[0] == 0 and np.array_equal(tensor[1:], A[1:])


def test_damage_is_still_told_from_a_write_in_place(path):
    mm.save({"a": A}, path)
    tensor = closed(path)
    flip(path, A)
    with pytest.raises(mm.CorruptError, match="checksum"):
        mm.transfer(tensor, np.zeros_like(A))
    with mm.open(path, "r+") as store:
        store["grown"] = A
        store["a"][:] = np.ones_like(A)
    with pytest.raises(mm.BusyError, match="in place"):
        mm.transfer(tensor, np.zeros_like(A))


@pytest.mark.posix
def test_a_checked_read_of_a_truncated_file_is_no_bus_error(path):
    mm.save({"a": A}, path)

    def read(_):
        tensor = closed(path)
        os.truncate(path, 0)
        with pytest.raises(mm.CorruptError, match="cut short"):
            mm.transfer(tensor, np.zeros_like(A))

    Child(read).join()


@pytest.mark.filterwarnings("ignore:.*unsealed")
def test_stores_that_outlive_their_modules_at_exit_print_nothing(path):
    mm.save({"a": A}, path)
    code = """
        os.reader, os.writer = mm.open(sys.argv[1]), mm.open(sys.argv[1], "r+")
        os.array = np.asarray(os.reader["a"])
        os.writer["a"][0] = 0
    """
    run_python(code, path)
    assert mm.load(path)["a"][0] == 0


@pytest.mark.posix
def test_a_store_that_is_dropped_after_its_directory_prints_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr("sys.unraisablehook", (errors := []).append)
    (folder := tmp_path / "folder").mkdir()
    store = mm.open(folder / "a.mms", "w")
    store.create("a", mm.Desc(3))[0] = 1
    shutil.rmtree(folder)
    del store
    assert not errors


def test_a_store_that_is_dropped_in_a_cycle_is_sealed(path):
    cycle = [mm.open(path, "w")]
    cycle.append(cycle)
    cycle[0]["x"] = np.ones(3)
    cycle[0]["x"][0] = 2
    del cycle
    gc.collect()
    assert not mm.open(path).verify().unsealed
    mm.open(path, "r+").close()
