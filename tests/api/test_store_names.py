"""A store whose file is removed, replaced or moved while it is open for writing."""

import os
import shutil

import numpy as np
import pytest

import mmstore as mm
from tests.native.helpers import report, values
from tests.systems import PORTABLE_BACK_END


@pytest.fixture(params=["created", "opened", "compacted"])
def store(path, request):
    store = mm.open(path, "w")
    store["a"] = np.zeros(1)
    if request.param == "opened":
        store.close()
        store = mm.open(path, "r+")
    elif request.param == "compacted":
        store.compact()
    with store:
        yield store


def _replace(path):
    os.replace(shutil.copy(path, path.with_name("copy")), path)


def _replace_with_backup(path):
    shutil.copy(path.rename(path.with_name("backup")), path)


def _replace_with_link(path):
    os.link(path, path.with_name("link"))
    _replace(path)


def _remove_as_nfs_does(path):
    path.rename(path.with_name(".nfs00000000000a1b2c00000001"))


def _transaction(store):
    with store.transaction():
        store["b"] = np.ones(1)


CHANGES = [
    lambda store: store.update(b=np.ones(1)),
    lambda store: store.append("a", np.ones(1)),
    lambda store: store.attrs.update(step=1),
    lambda store: store.snapshot("kept"),
    lambda store: store["a"].__setitem__(0, 1),
    lambda store: mm.transfer({"a": np.zeros(1)}, store),  # which finds nothing to write
    _transaction,
    mm.Store.clear,
    mm.Store.flush,
]


@pytest.mark.parametrize(
    "lose", [os.unlink, _remove_as_nfs_does, _replace, _replace_with_backup, _replace_with_link]
)
@pytest.mark.posix
def test_a_change_to_a_file_that_has_lost_its_name_raises(store, path, lose):
    lose(path)
    cause = "replaced" if path.exists() else "removed"
    for change in CHANGES:
        with pytest.raises(mm.MismatchError, match=f"{path.name}.*{cause}"):
            change(store)
    mm.save(store, path)  # as the message advises
    assert values(path) == values(store) == {"a": [0]}


@pytest.mark.windows
@pytest.mark.parametrize("lose", [os.unlink, _replace, _replace_with_backup])
def test_windows_keeps_the_name_of_a_file_that_has_a_writer(store, path, lose):
    with pytest.raises(PermissionError):
        lose(path)
    store["b"] = np.ones(1)
    assert values(path) == {"a": [0], "b": [1]}
    store.close()
    lose(path)


@pytest.mark.posix
def test_close_raises_for_writes_in_place_that_the_path_lacks(store, path):
    array = store["a"].numpy()
    _replace(path)
    array[0] = 1
    with pytest.raises(mm.MismatchError, match="replaced"):
        store.close()


@pytest.mark.posix
@pytest.mark.skipif(PORTABLE_BACK_END, reason="it cannot find a file that has been moved")
def test_commits_follow_a_file_that_is_moved(store, path, tmp_path):
    (tmp_path / "before").mkdir()
    path.rename(tmp_path / "before" / "b.mms")
    store["b"] = np.ones(1)
    (tmp_path / "before").rename(tmp_path / "after")
    store["a"][0] = 2
    store.close()
    moved = tmp_path / "after" / "b.mms"
    assert values(moved) == {"a": [2], "b": [1]} and report(moved) == ([], [])


@pytest.mark.linux
def test_a_file_that_never_had_a_name_takes_commits(path):
    mm.save({}, path)
    with open(os.memfd_create("store"), "wb", buffering=0) as file:
        file.write(path.read_bytes())
        with mm.open(name := f"/proc/self/fd/{file.fileno()}", "r+") as store:
            store["a"] = np.ones(1)
        assert values(name) == {"a": [1]}
