"""The back end for macOS, behind the imitation: `MMSTORE_TEST_DOUBLE=darwin pytest`."""

import ctypes
import errno
import os
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import numpy as np
import pytest

import mmstore as mm
from mmstore.system import backend
from mmstore.system.atomic_directory import replacing_directory
from mmstore.system.base import FOREVER
from mmstore.system.file import File
from mmstore.system.mmap import PAGE_SIZE, FileMapping, residence, shared_file_at
from tests import doubles
from tests.native.helpers import ROOT, noise, run_python, values

if doubles.NAME != "darwin":
    pytest.skip(f"needs {doubles.VARIABLE}=darwin", allow_module_level=True)

from mmstore.system import darwin, posix
from tests.doubles import darwin as xnu

MIB = 1 << 20


@pytest.fixture
def mac(monkeypatch):
    for name, value in {"refusals": {}, "free_blocks": None, "cloned": 0, "syncs": []}.items():
        monkeypatch.setattr(doubles.system, name, value)
    return doubles.system


@pytest.fixture
def file(path):
    return File.open(str(path), os.O_RDWR | os.O_CREAT)


def raises(code):
    return pytest.raises(OSError, match=rf"\[Errno {code}\]")


def test_macos_gets_this_back_end_and_the_quickstart_runs():
    assert type(backend) is darwin.Darwin and PAGE_SIZE == 16384
    command = [sys.executable, ROOT / "docs/examples/quickstart.py"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0 and "file channel" in done.stdout, done.stderr


def test_the_structs_have_the_sizes_that_the_kernel_copies():
    ours = darwin._FLOCK, darwin._FSTORE, darwin._STATFS, darwin._ATTRLIST, darwin._REGION
    theirs = xnu.Flock, xnu.Fstore, xnu.Statfs, xnu.Attrlist, xnu.RegionWithPath
    assert [layout.size for layout in ours] == list(map(ctypes.sizeof, theirs))


def test_posix_on_a_mac_is_as_durable_and_sees_the_writer(path, monkeypatch):
    monkeypatch.setenv("MMSTORE_SYSTEM", "posix")
    code = """
        import pytest
        from mmstore.system import backend
        from tests.doubles import system
        pytest.raises(mm.BusyError, mm.open, sys.argv[1], "r+")
        mm.map_tensor(sys.argv[1] + ".bin", mm.Desc(4, "uint8"), "w").flush()
        print(type(backend).__name__, *system.syncs[-2:])
    """
    with mm.open(path, "w"):
        assert run_python(code, path) == "PosixOnDarwin msync F_FULLFSYNC\n"


def test_a_flush_reaches_past_the_drive_s_cache(path, mac):
    mm.save({"a": np.zeros(3)}, path)
    with mm.open(path, "r+") as store:
        store["a"][0] = 1
        store.flush()
        assert mac.syncs[-2:] == ["msync", "F_FULLFSYNC"] and "fsync" not in mac.syncs


@pytest.mark.parametrize("code", [xnu.ENOTSUP, errno.EOPNOTSUPP, errno.ENOTTY, errno.EINVAL])
def test_fsync_stands_in_where_there_is_no_full_one(file, mac, code):
    mac.refusals[xnu.F_FULLFSYNC] = code
    file.sync()
    assert mac.syncs == ["fsync"]


@pytest.mark.parametrize("code", [errno.EIO, errno.ENOSPC, errno.ENXIO])
def test_a_failed_full_sync_is_not_tried_again(file, mac, code):
    mac.refusals[xnu.F_FULLFSYNC] = code
    with raises(code):
        file.sync()
    assert not mac.syncs


def test_a_moved_file_is_found_and_takes_its_commits_along(path):
    with mm.open(path, "w") as store:
        path.rename(moved := path.with_name("é moved.mms"))
        store["a"] = np.ones(1)
    assert values(moved) == {"a": [1]}


def test_a_moved_file_is_reopened_with_locks_of_its_own(file, path):
    path.rename(moved := path.with_name("moved"))
    again = file.reopen(os.O_RDWR)
    backend.lock_range(again.fd, 0, 1, exclusive=True)
    assert file.path_now() == str(moved) and backend.is_locked(file.fd, 0)


@pytest.mark.parametrize("is_replaced", [False, True])
def test_the_last_name_of_a_removed_file_is_not_believed(file, path, mac, is_replaced):
    path.unlink()
    if is_replaced:
        path.write_bytes(b"another")
    assert mac.fcntl(file.fd, xnu.F_GETPATH, bytes(1024)).startswith(bytes(path))
    assert file.path_now() is None and backend.reopen(file.fd, str(path), os.O_RDONLY) is None


def test_compacting_replaces_the_hard_link_that_was_opened(path):
    mm.save({"a": np.ones(1)}, path)
    os.link(path, other := path.with_name("other.mms"))
    with mm.open(path, "r+") as store:
        store.compact()
        store["b"] = np.ones(1)
    assert (list(values(path)), list(values(other))) == (["a", "b"], ["a"])


def test_open_files_are_channels(path):
    with open(path, "wb") as stream:
        mm.save({"a": np.ones(2)}, stream)
    with open(os.open(path, os.O_RDONLY), "rb") as nameless:
        assert mm.load(nameless)["a"].tolist() == [1, 1]
        assert not File.behind(nameless.fileno(), "3", os.O_RDWR).is_duplicate
    source, sink = (File(fd, "pipe") for fd in os.pipe())
    assert source.path_now() is None is sink.path_now()


def test_range_locks(file):
    other = file.reopen(os.O_RDWR)
    backend.lock_range(other.fd, 10, FOREVER, exclusive=False)
    backend.unlock_range(other.fd, 20, 2**40)
    file.reopen(os.O_RDONLY).close()  # which would drop a classic lock
    assert sorted(backend.locked_ranges(file.fd, 0, list)) == [(10, 20), (2**40, FOREVER)]
    backend.lock_range(file.fd, 15, 16, exclusive=False)
    with pytest.raises(BlockingIOError):
        backend.lock_range(file.fd, 19, 21, exclusive=True)
    threading.Timer(0.05, other.close).start()
    backend.lock_range(file.fd, 19, 21, exclusive=True, wait=True)


def test_a_save_does_not_wait_for_a_library_s_flock(file, path):
    backend.lock_file(file.fd, exclusive=False)
    # Or a save that waited would hang the test.
    (timer := threading.Timer(20, backend.unlock_file, [file.fd])).start()
    try:
        with pytest.raises(mm.BusyError):
            mm.save({"a": np.ones(1)}, path)
    finally:
        timer.cancel()


def test_a_network_volume_has_saves_and_readers_but_no_writer(path, mac):
    mac.refusals |= dict.fromkeys([*xnu.LINUX_LOCKS, xnu.F_PREALLOCATE], xnu.ENOTSUP)
    for value in (1, 2):
        mm.save({"a": np.full(1, value)}, path)
    with raises(xnu.ENOTSUP):
        mm.open(path, "r+")
    assert values(path) == {"a": [2]} and os.listdir(path.parent) == [path.name]


def test_growth_is_given_space_once(file, path):
    for stop in range(100, 20_000, 100):
        assert file.reserve(stop - 100, 100) and file.size() == stop
    assert file.reserve(0, MIB) and file.reserve(0, 100) and path.read_bytes() == bytes(MIB)
    assert MIB <= path.stat().st_blocks * 512 < MIB + 4 * xnu.BLOCK


def test_growth_spares_what_another_process_has_just_added(file, path, mac, monkeypatch):
    def race(*call, real=mac._preallocate):
        path.write_bytes(b"x" * 9000)
        return real(*call)

    monkeypatch.setattr(mac, "_preallocate", race)
    file.reserve(0, 5000)
    assert path.read_bytes() == b"x" * 9000


def test_growth_without_room_is_refused_unless_it_can_be_a_hole(file, mac):
    mac.free_blocks = 10
    with raises(errno.ENOSPC):
        file.reserve(0, MIB)
    assert file.size() == 0
    assert not file.reserve(MIB, 1) and file.size() == MIB + 1


@pytest.mark.parametrize("code", [xnu.ENOTSUP, errno.EINVAL])
def test_a_file_grows_where_nothing_can_be_preallocated(file, mac, code):
    mac.refusals[xnu.F_PREALLOCATE] = code
    assert not file.reserve(0, MIB) and file.size() == MIB


def test_data_that_passes_for_a_hole_is_not_overwritten(file, path):
    file.write(b"data", 0)
    file.truncate(MIB)
    assert list(posix.Posix().holes(file.fd, 0, MIB)) == [(0, MIB)]
    assert bytes(mm.map_tensor(path, mm.Desc(MIB, "uint8"), "r+").numpy()[:4]) == b"data"


@pytest.mark.parametrize(
    ("cloned", "hole", "refusal", "fits"),
    [
        (0, 0, None, True),
        (None, 0, None, True),
        (10 * xnu.BLOCK, 0, None, True),
        (MIB // 2, 0, None, False),
        (0, MIB // 2, None, False),
        (None, MIB // 2, None, False),
        (0, 0, errno.EINVAL, False),
    ],
)
def test_a_writable_view_needs_room_only_for_clones_and_holes(
    path, mac, cloned, hole, refusal, fits
):
    path.write_bytes(b"x" * (MIB - hole))
    os.truncate(path, MIB)
    mac.free_blocks, mac.cloned, mac.refusals["fgetattrlist"] = 10, cloned, refusal
    if fits:
        mm.map_tensor(path, mm.Desc(MIB, "uint8"), "r+")
    else:
        with raises(errno.ENOSPC):
            mm.map_tensor(path, mm.Desc(MIB, "uint8"), "r+")


def test_the_room_on_a_large_volume_does_not_wrap(file, mac):
    mac.free_blocks = 2**32 + 1
    assert file.available_space() == (2**32 + 1) * xnu.BLOCK


@pytest.mark.parametrize("refusal", [None, xnu.ENOTSUP])
def test_a_directory_is_swapped_in_one_step_if_the_volume_can(tmp_path, mac, monkeypatch, refusal):
    (target := tmp_path / "folder").mkdir()
    (target / "old").touch()
    mac.refusals["renamex_np"], moved, rename = refusal, [], os.rename
    monkeypatch.setattr(os, "rename", lambda old, new: rename(old, new) or moved.append(old))
    with replacing_directory(str(target), lambda _: None) as new:
        Path(new, "new").touch()
    assert os.listdir(target) == ["new"] and (str(target) in moved) == bool(refusal)


def test_shared_mappings_of_files_are_told_from_other_memory(path, mac):
    path.write_bytes(b"ab")
    with tempfile.TemporaryFile() as removed:
        arrays = [np.memmap(path, mode="r+"), np.memmap(path, mode="c"), np.ones(9)]
        arrays.append(np.memmap(removed, mode="w+", shape=1))
    addresses = [array.ctypes.data for array in arrays]
    assert shared_file_at(addresses) == [str(path), None, None, None]
    for code in (errno.EPERM, errno.EINVAL):
        mac.refusals["proc_pidinfo"] = code
        assert all(shared_file_at(addresses))


def test_pages_have_16_kib(file, path):
    file.write((data := noise(0, 3 * PAGE_SIZE)), 0)
    tensor = mm.map_tensor(path, mm.Desc(PAGE_SIZE, "uint8"), "r+", offset=4097)
    assert np.array_equal(tensor, data[4097:][:PAGE_SIZE])
    tensor[8192:].flush()
    mapping = FileMapping(file, 0, data.size, "r")
    assert residence(mapping.address(0), data.size) == b"\1\1\1"


def test_the_boot_has_an_id():
    assert backend.boot_id().lower() == Path("/proc/sys/kernel/random/boot_id").read_text().strip()


def test_a_wait_for_a_pipe_ends_without_an_event():
    source, _sink = (File(fd, "pipe") for fd in os.pipe())
    waiter = threading.Thread(
        target=lambda: backend.wait_until_ready(source.fd, write=False), daemon=True
    )
    waiter.start()
    waiter.join(20)
    assert not waiter.is_alive()


def test_a_python_without_preadv_reads(file, monkeypatch):
    file.write(data := noise(0, 3 * MIB), 0)
    monkeypatch.setattr(posix, "_HAS_PREADV", False)
    monkeypatch.delattr(os, "preadv")
    file.read_into(out := np.empty(data.size - 5, np.uint8), 5)
    assert np.array_equal(out, data[5:])
