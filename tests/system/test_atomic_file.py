"""Replacing a file, with each way that a file system may allow."""

import errno
import os
import stat
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import mmstore as mm
from mmstore.system import atomic_file
from mmstore.system.file import Directory, File
from tests.native.helpers import Child, values
from tests.systems import WINDOWS


def _refuse(code):
    def refuse(*_, **__):
        raise OSError(code, os.strerror(code))

    return refuse


@pytest.fixture(autouse=True, params=["named"] if WINDOWS else ["unnamed", "named", "no_links"])
def way(request, monkeypatch):
    if request.param != "unnamed":
        monkeypatch.delattr(os, "O_TMPFILE", raising=False)
    if request.param == "no_links":
        monkeypatch.setattr(os, "link", _refuse(errno.EPERM))
    return request.param


def save(path, value=1):
    mm.save({"a": np.array([value])}, path)


def _compact(path):
    with mm.open(path, "r+") as store:
        store.compact()


REPLACERS = {"save": save, "w": lambda path: mm.open(path, "w").close(), "compact": _compact}


@pytest.mark.parametrize("replace", REPLACERS.values(), ids=REPLACERS)
@pytest.mark.posix
def test_permissions_owner_and_symbolic_link_are_kept(path, replace):
    (folder := path.parent / "elsewhere").mkdir()
    path.symlink_to(target := folder / "real.mms")
    save(path)  # through a link that dangles
    target.chmod(0o640)
    if os.geteuid() == 0:
        os.chown(target, 12345, 54321)
    old = target.stat()
    with open(target, "rb"):  # or the inode's number could be used again
        replace(path)
    new = target.stat()
    assert path.is_symlink() and os.listdir(folder) == ["real.mms"] and new.st_ino != old.st_ino
    assert (new.st_mode, new.st_uid, new.st_gid) == (old.st_mode, old.st_uid, old.st_gid)


@pytest.mark.posix
def test_a_new_file_obeys_the_umask(path):
    old = os.umask(0o027)
    try:
        save(path)
    finally:
        os.umask(old)
    assert stat.S_IMODE(path.stat().st_mode) == 0o640


def _stopped_save(path):
    """Return a process whose save has a temporary and is about to rename it."""

    def work(pause):
        Directory.rename = Directory.rename_sparing = lambda *_, **__: pause()
        mm.save({"a": np.array([2])}, path)

    return Child(work).wait_for_pause()


def test_the_next_save_removes_what_a_killed_one_left(path):
    save(path)
    _stopped_save(path).kill()
    assert len(os.listdir(path.parent)) == 2 and values(path) == {"a": [1]}
    save(path, 3)
    assert os.listdir(path.parent) == [path.name]


def test_litter_is_found_past_the_temporary_of_a_save_that_ended(path):
    save(path)
    _stopped_save(path).kill()
    (litter,) = path.parent.glob(".*-0.tmp")
    litter.rename(str(litter).replace("-0.tmp", "-2.tmp"))
    save(path)
    assert os.listdir(path.parent) == [path.name]


@pytest.mark.posix
def test_a_full_disk_gets_its_space_back_while_the_file_is_still_open(path):
    with pytest.raises(OSError), atomic_file.AtomicFile(str(path)) as atomic:
        atomic.file.write(bytes(9999), 0)
        direct = atomic.file.reopen(os.O_RDWR)
        _refuse(errno.ENOSPC)()
    assert direct.size() == 0 and not os.listdir(path.parent)


def test_saves_side_by_side_all_succeed(path):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda value: save(path, value), range(60)))
    assert os.listdir(path.parent) == [path.name] and mm.load(path)["a"][0] in range(60)


def _during_the_first_sync(monkeypatch, action):
    real = File.sync

    def sync(file):
        monkeypatch.setattr(File, "sync", real)
        action()
        real(file)

    monkeypatch.setattr(File, "sync", sync)


def test_a_writer_that_comes_during_a_save_keeps_its_file(path, monkeypatch):
    save(path)
    stores = []
    _during_the_first_sync(monkeypatch, lambda: stores.append(mm.open(path, "r+")))
    with pytest.raises(mm.BusyError):
        save(path, 2)
    with stores[0] as store:
        store["b"] = np.ones(1)
    assert values(path) == {"a": [1], "b": [1]} and os.listdir(path.parent) == [path.name]


def test_creation_never_overwrites_a_file_that_came_meanwhile(path, monkeypatch):
    _during_the_first_sync(monkeypatch, lambda: save(path))
    with pytest.raises(FileExistsError):
        mm.open(path, "x")
    path.unlink()
    _during_the_first_sync(monkeypatch, lambda: save(path))
    with mm.open(path, "a") as store:
        assert values(store) == {"a": [1]}
    assert os.listdir(path.parent) == [path.name]


def test_a_writer_does_not_lock_a_file_that_has_just_been_replaced(path, monkeypatch, posix_rename):
    save(path)
    real = atomic_file.WriterLock

    def lock_late(file, **options):
        monkeypatch.setattr(atomic_file, "WriterLock", real)
        save(path, 2)
        return real(file, **options)

    monkeypatch.setattr(atomic_file, "WriterLock", lock_late)
    with mm.open(path, "r+") as store:
        store["b"] = np.ones(1)
    assert values(path) == {"a": [2], "b": [1]}


@pytest.mark.posix
def test_a_file_system_without_locks_still_saves_and_loads(path, monkeypatch):
    monkeypatch.setattr("fcntl.fcntl", _refuse(errno.ENOLCK))
    save(path)
    save(path, 2)
    assert mm.load(path)["a"][0] == 2
    with pytest.raises(OSError, match=path.name):
        mm.open(path, "r+")


@pytest.mark.posix
def test_a_file_system_that_cannot_sync_a_directory(path, monkeypatch):
    def fsync(fd):
        if stat.S_ISDIR(os.fstat(fd).st_mode):
            _refuse(errno.EINVAL)()

    monkeypatch.setattr(os, "fsync", fsync)
    with mm.open(path, "x") as store:
        store["a"] = np.ones(1)
    assert values(path) == {"a": [1]}
