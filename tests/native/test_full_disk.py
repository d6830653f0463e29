"""A real file system that has run out of space."""

import errno
import os
import shutil
import subprocess
from contextlib import contextmanager, suppress

import numpy as np
import pytest

import mmstore as mm
from mmstore.system import backend
from mmstore.system.linux import Linux
from tests.native.helpers import PAGE, Child, noise, report, values

SIZE = 1 << 20
A, LARGE = noise(0, 100_000), noise(1, 2 * SIZE)


@pytest.fixture
def path(tmp_path):
    if not shutil.which("mount"):
        pytest.skip("there is no mount command")
    command = ["mount", "-t", "tmpfs", "-o", f"size={SIZE}", "tmpfs", tmp_path]
    if (done := subprocess.run(command, capture_output=True, text=True)).returncode:
        pytest.skip(f"mounting a tmpfs is not permitted: {done.stderr.strip()}")
    try:
        mm.save({"a": A}, tmp_path / "store.mms")
        yield tmp_path / "store.mms"
    finally:
        subprocess.run(["umount", "--lazy", tmp_path], check=True)


@contextmanager
def filled(path, spare=0):
    """Take all but `spare` pages of the disk."""
    with open(filler := path.with_name("filler"), "wb", buffering=0) as file:
        with suppress(OSError):
            while True:
                file.write(bytes(SIZE))
        file.truncate(max(0, file.tell() - spare * PAGE))
    yield
    filler.unlink()


@contextmanager
def no_space(path):
    with pytest.raises(OSError, match=path.name) as caught:
        yield
    assert caught.value.errno == errno.ENOSPC


def _transaction(store):
    with store.transaction():
        for index in range(20):
            store[str(index)] = A


TOO_LARGE = {
    "assign": lambda store: store.update(a=LARGE),
    "create": lambda store: store.create("b", mm.Desc((2 * SIZE,), "uint8")),
    "append": lambda store: store.append("a", LARGE),
    "transfer": lambda store: mm.transfer({"b": LARGE}, store),
    "transaction": _transaction,
}


@pytest.mark.parametrize("change", TOO_LARGE.values(), ids=TOO_LARGE)
def test_too_much_data_is_refused_and_its_space_given_back(path, change):
    if change is TOO_LARGE["create"] and not isinstance(backend, Linux):
        pytest.skip("without fallocate the refusal comes at the first write")
    free = shutil.disk_usage(path).free
    with mm.open(path, "r+") as store:
        with no_space(path):
            change(store)
        assert shutil.disk_usage(path).free == free and values(path) == {"a": A.tolist()}
        store["b"] = A
    assert list(mm.load(path)) == ["a", "b"]


@pytest.mark.parametrize("unnamed", [True, False])
def test_a_save_that_does_not_fit_leaves_the_old_file_alone(path, monkeypatch, unnamed):
    if not unnamed:
        monkeypatch.delattr(os, "O_TMPFILE")
    with no_space(path):
        mm.save({"a": LARGE}, path)
    assert os.listdir(path.parent) == [path.name] and np.array_equal(mm.load(path)["a"], A)


CHANGES = {
    "assign": lambda store: store.update(b=A[:9000]),
    "append": lambda store: store.append("a", A[:10]),
    "attrs": lambda store: store.attrs.update(k=1),
    "snapshot": lambda store: store.snapshot("later"),
    "write": lambda store: store["a"].__setitem__(0, 0),
    "compact": lambda store: store.compact(),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_the_disk_fills_at_each_page_of_a_change(path, change):
    for spare in range(100):
        mm.save({"a": A}, path)
        with mm.open(path, "r+") as store:
            store.snapshot("kept")
            with filled(path, spare):
                try:
                    change(store)
                    break
                except OSError as error:
                    assert error.errno == errno.ENOSPC
                assert np.array_equal(mm.load(path)["a"], A) and list(store) == ["a"]
            change(store)
        assert report(path) == ([], [])
    assert 0 < spare < 99 and report(path) == ([], [])


def test_a_close_that_has_no_room_to_seal_keeps_the_writes_and_the_lock_is_free(path):
    store = mm.open(path, "r+")
    store["a"][0] = 0
    with filled(path), no_space(path):
        store.close()
    assert report(path) == ([], ["a"])
    mm.open(path, "r+").close()
    assert mm.load(path)["a"][0] == 0


def test_a_full_disk_is_never_a_bus_error(path):
    with mm.open(path, "r+") as store:
        store.create("zeros", mm.Desc((300_000,), "uint8"))
    sparse = path.with_name("sparse.mms")
    subprocess.run(["cp", "--sparse=always", path, sparse], check=True)

    def write(_):
        with mm.open(path, "r+") as store, mm.open(sparse, "r+") as copy:
            array = store["zeros"].numpy()
            with filled(path):
                array[:] = 1
            with filled(path, spare=4), no_space(sparse):
                copy["zeros"][:] = 1

    Child(write).join()
    assert mm.load(path)["zeros"].all() and not mm.load(sparse)["zeros"].any()
