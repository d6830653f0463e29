"""The strict double withholds what it says, and so catches what counts on Linux."""

import errno
import mmap
import os
import signal
import subprocess
import sys
from contextlib import nullcontext

import numpy as np
import pytest

import mmstore as mm
from mmstore.system import backend
from mmstore.system import file as file_layer
from mmstore.system.file import Directory, File
from mmstore.system.mmap import PAGE_SIZE, FileMapping, bytes_at
from tests import doubles
from tests.native.disk import Disk
from tests.native.helpers import Child, noise, run_python

pytestmark = pytest.mark.skipif(not doubles.NAME, reason=f"needs {doubles.VARIABLE}")


@pytest.fixture
def file(path):
    path.write_bytes(b"\1" * PAGE_SIZE)
    return File.open(str(path), os.O_RDWR)


@pytest.fixture
def posix():
    return sys.modules["mmstore.system.posix"]


def first_byte(mapping, offset=0):
    return int(bytes_at(mapping.address(offset), 1)[0])


def dies_of_sigbus(function):
    def run(pause):
        import faulthandler
        import resource

        faulthandler.disable()
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        function()

    Child(run).join(-signal.SIGBUS)


def test_a_private_mapping_is_a_snapshot(file):
    private, shared = (FileMapping(file, 0, 1, access) for access in ("c", "r"))
    real = mmap.mmap(file.fd, 1, mmap.MAP_PRIVATE)
    file.write(b"\2", 0)
    assert (first_byte(private), first_byte(shared), real[0]) == (1, 2, 2)


@pytest.mark.parametrize("access", ["r", "c", "r+"])
def test_pages_past_the_end_never_show_growth(file, access):
    base = backend.map(file.fd, 0, 2 * PAGE_SIZE, access)
    file.write(b"\2", PAGE_SIZE)
    assert bytes_at(base, 1)[0] == 1
    dies_of_sigbus(lambda: bytes_at(base + PAGE_SIZE, 1)[0])
    backend.unmap(base, 2 * PAGE_SIZE)


def test_madvise_does_nothing(file, posix):
    mapping = FileMapping(file, 0, 1, "c")
    bytes_at(mapping.address(0), 1)[0] = 7
    assert posix.LIBC.madvise(mapping.address(0), PAGE_SIZE, mmap.MADV_DONTNEED) == 0
    assert first_byte(mapping) == 7


def test_linux_s_own_names_are_missing(posix):
    for name in ("O_TMPFILE", "O_DIRECT", "posix_fallocate", "posix_fadvise", "sched_getaffinity"):
        assert hasattr(os, name) and not hasattr(posix.os, name)
    for name in ("fallocate", "renameat2", "mremap", "mallopt"):
        assert not hasattr(posix.LIBC, name)
    assert not hasattr(posix.mmap, "MADV_HUGEPAGE") and posix.os.O_DIRECTORY == os.O_DIRECTORY


def test_the_linux_back_end_finds_no_proc(file):
    from mmstore.system.linux import Linux

    linux = Linux()
    assert (linux.path_of(file.fd), linux.boot_id()) == (None, "")
    assert linux.reopen(file.fd, None, os.O_RDONLY) is None
    with pytest.raises(FileNotFoundError):
        linux.shared_mappings()


def test_transfers_may_be_short(file):
    data = memoryview(bytearray(1000))
    for transfer in (backend.write, backend.read):
        counts = {transfer(file.fd, data, 0) for _ in range(3)}
        assert 0 < min(counts) < max(counts) == 1000


def test_2_gib_are_refused_in_one_call_and_fine_in_several(file, monkeypatch):
    large = mmap.mmap(-1, 2**31, mmap.MAP_PRIVATE)
    with pytest.raises(mm.CorruptError, match="cut short"):
        file.read_into(large, 0)
    monkeypatch.setattr(file_layer, "_MAX_TRANSFER", 2**40)
    for transfer in (file.read_into, file.write):
        with pytest.raises(OSError) as caught:
            transfer(large, 0)
        assert caught.value.errno == errno.EINVAL


@pytest.mark.parametrize("calls", ["", "fsync", "msync", "fsync msync", "msync fsync"])
def test_a_write_through_a_mapping_needs_msync_and_then_fsync(tmp_path, monkeypatch, calls):
    disk = Disk(monkeypatch, lambda _: None)
    file = File(Directory(str(tmp_path)).create("file"), "file")
    file.write(b"oooo", 0)
    file.sync()
    mapping = FileMapping(file, 0, 4, "r+")
    bytes_at(mapping.address(0), 4)[:] = ord("n")
    file.write(b"w", 1)
    for call in calls.split():
        file.sync() if call == "fsync" else mapping.sync(0, 4)
    ((synced, pending),) = disk.moment().files.values()
    disk.close()
    expected = b"nwnn" if calls == "msync fsync" else b"owoo" if "fsync" in calls else b"oooo"
    assert synced == expected and bool(pending) == (calls != "msync fsync")
    if "fsync" in calls:  # what is left must not undo the later write
        assert all(1 not in range(w.offset, w.offset + len(w.data)) for w in pending)


def test_children_are_behind_the_double_too():
    code = """
        from mmstore.system import backend, posix
        print(type(backend), hasattr(posix.os, "O_DIRECT"))
    """
    assert run_python(code) == f"{type(backend)} False\n"


def test_a_double_that_cannot_be_had_stops_the_interpreter():
    command = [sys.executable, "-c", "print('real')"]
    done = subprocess.run(command, env=doubles.environment("dos"), capture_output=True, text=True)
    assert done.returncode and not done.stdout and "could not be installed" in done.stderr


@pytest.mark.parametrize("is_faulty", [False, True])
def test_a_reader_with_private_pages_is_caught(path, monkeypatch, is_faulty):
    if is_faulty:
        real = backend.map
        monkeypatch.setattr(
            backend, "map", lambda *call: real(*call[:3], "c" if call[3] == "r" else call[3])
        )
    mm.save({"a": np.zeros(3)}, path)
    with mm.open(path) as reader, mm.open(path, "r+") as writer:
        seen = reader["a"].numpy()
        writer["a"][1] = 5
        with pytest.raises(AssertionError) if is_faulty else nullcontext():
            assert seen.tolist() == [0, 5, 0]


def test_a_mapping_that_waits_for_its_file_to_grow_is_caught(path, monkeypatch):
    def grow():
        with mm.open(path, "w") as store:
            for seed in range(8):
                store[str(seed)] = noise(seed, 5 * PAGE_SIZE)
                assert np.array_equal(store[str(seed)], noise(seed, 5 * PAGE_SIZE))

    grow()
    monkeypatch.setattr(backend, "mappings_follow_files", True)
    dies_of_sigbus(grow)
