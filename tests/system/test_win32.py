"""The Windows back end, where it differs. What Microsoft documents and Wine lets pass is mocked."""

import ctypes
import errno
import os
import pickle
import random
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest

import mmstore as mm
from mmstore.layout.ranges import PAGE, as_ranges, merged
from mmstore.system import atomic_file, backend
from mmstore.system.atomic_directory import replacing_directory
from mmstore.system.file import Directory, File
from mmstore.system.locks import DirectoryLock, ReadLocks, WriterLock, has_writer
from mmstore.system.mmap import address, is_read_only, shared_file_at
from tests.native.helpers import Child, flip, noise, report, run_python, values
from tests.systems import WINDOWS

pytestmark = pytest.mark.windows
if WINDOWS:
    from mmstore.system import kernel32 as k
    from mmstore.system import win32, win32_memory

A = noise(0, 3 * PAGE)
COMMITMENT_LIMIT, FILE_MAP_COPY = 1455, 1
INVALID_FUNCTION, DISK_FULL = 1, 112


def refusing(code):
    def refuse(*_):
        ctypes.set_last_error(code)

    return refuse


@pytest.fixture
def no_posix_rename(monkeypatch):
    """As on exFAT, or on most network shares."""
    monkeypatch.setattr(win32, "_rename_as_posix", lambda *_: False)
    monkeypatch.setattr(atomic_file, "PATIENCE", 0.05)


@pytest.fixture
def no_commit_left(monkeypatch):
    real = k.MapViewOfFileEx

    def map_view(section, access, *rest):
        return (refusing(COMMITMENT_LIMIT) if access == FILE_MAP_COPY else real)(
            section, access, *rest
        )

    monkeypatch.setattr(k, "MapViewOfFileEx", map_view)


HOLDERS = {
    "reader": mm.open,
    "array": lambda path: np.asarray(mm.open(path)["a"]),
    "another program": lambda path: open(path, "rb"),  # noqa: SIM115
}


@pytest.mark.parametrize("hold", HOLDERS.values(), ids=HOLDERS)
def test_a_file_that_cannot_be_replaced_stays_and_its_store_goes_on(path, hold, no_posix_rename):
    mm.save({"a": A}, path)
    held = hold(path)
    for replace in (lambda: mm.save({}, path), lambda: mm.open(path, "w")):
        with pytest.raises(mm.BusyError, match=r"store\.mms: the file is open or mapped"):
            replace()
    with mm.open(path, "r+") as store:
        tensor = store["a"]
        with pytest.raises(mm.BusyError, match="unchanged"):
            store.compact()
        with pytest.raises(mm.BusyError, match="another writer"):
            mm.open(path, "r+")
        tensor[0] = 0
        store["b"] = np.ones(1)
    assert values(path) == {"a": [0, *A[1:]], "b": [1]} and report(path) == ([], [])
    assert os.listdir(path.parent) == [path.name]
    getattr(held, "close", int)()
    del held, tensor
    mm.save({"c": A}, path)
    assert list(mm.load(path)) == ["c"]


def test_compact_closes_the_file_only_if_nothing_views_it(path, no_posix_rename):
    with mm.open(path, "x") as store:
        store.update(a=A, gone=noise(1, 1 << 20))
        tensor, array, gone = store["a"], np.asarray(store["a"]), store["gone"]
        del store["gone"]
        with pytest.raises(mm.BusyError, match="open or mapped"):
            store.compact()
        assert np.array_equal(array, A)
        del array
        with pytest.raises(mm.BusyError, match="open or mapped"):
            store.compact()
        assert np.array_equal(gone, noise(1, 1 << 20))
        del gone
        store.compact()
        tensor[0] = 0
    assert path.stat().st_size < 1 << 16 and values(path) == {"a": [0, *A[1:]]}


def test_no_writer_gets_in_while_compact_has_closed_the_file(path, monkeypatch):
    real, waiting = Directory.rename_sparing, []

    def commit():
        with mm.open(path, "r+") as other:
            other["b"] = A

    def rename(*arguments, **options):
        waiting.append(pool.submit(commit))
        with pytest.raises(TimeoutError):
            waiting[0].result(0.2)
        return real(*arguments, **options)

    with ThreadPoolExecutor(1) as pool, mm.open(path, "x") as store:
        monkeypatch.setattr(Directory, "rename_sparing", rename)
        store.compact()
        with pytest.raises(mm.BusyError, match="another writer"):
            waiting[0].result()


@pytest.mark.parametrize("name", ["a.mms", "a.safetensors", "a.npz"])
def test_the_handler_of_a_failed_load_can_replace_the_file(tmp_path, name):
    def replace_after(call, **options):
        with pytest.raises(mm.Error) as caught:
            call(path, **options)
        (new := tmp_path / "new").write_bytes(path.read_bytes())
        new.replace(path)
        assert caught.value.__traceback__

    mm.save({"a": A}, path := tmp_path / name)
    replace_after(mm.load, into={"a": np.ones(1)})
    replace_after(mm.open, at="missing")
    replace_after(mm.map_tensor)
    if name != "a.safetensors":  # which has no checksums
        flip(path, A)
        replace_after(mm.load, into={"a": np.zeros_like(A)})
    path.write_bytes(path.read_bytes()[:-2000])
    replace_after(mm.load)


def test_a_name_that_means_a_device_is_refused(tmp_path):
    for call in (mm.load, lambda name: mm.save({"a": A}, name)):
        with pytest.raises(OSError, match="for the device"):
            call(tmp_path / "nul")
    mm.save({"a": A}, os.devnull)


def test_a_reference_is_refused_where_another_file_could_have_its_number(path, monkeypatch):
    def on_exfat(*arguments):
        assert real(*arguments) and arguments[-2].value
        arguments[-2].value = "exFAT"

    mm.save({"a": A}, path)
    with mm.open(path) as store:
        sent, real = ForkingPickler.dumps(store["a"]), k.GetVolumeInformationByHandleW
    assert np.array_equal(pickle.loads(sent), A)
    monkeypatch.setattr(k, "GetVolumeInformationByHandleW", on_exfat)
    with pytest.raises(mm.UnsupportedError, match="cannot tell whether"):
        pickle.loads(sent)[0]


def test_a_save_waits_for_a_brief_holder(path):
    mm.save({"a": A}, path)
    with open(path, "rb") as scanner:
        threading.Timer(0.1, scanner.close).start()
        mm.save({"b": A}, path)
    assert list(mm.load(path)) == ["b"]


def test_ntfs_replaces_a_file_under_its_readers_but_not_its_writer(path, posix_rename):
    with mm.open(path, "x") as store:
        store["a"] = A
        array = np.asarray(store["a"])
        with pytest.raises(mm.BusyError, match="another writer"):
            mm.save({}, path)
        store.compact()
        store["b"] = A
    with mm.open(path) as reader:
        mm.save({"c": A}, path)
        assert np.array_equal(reader["b"], A) and np.array_equal(array, A)
    assert list(mm.load(path)) == ["c"]


def test_a_directory_with_files_is_not_replaced(tmp_path):
    (target := tmp_path / "folder").mkdir()
    with replacing_directory(str(target), len) as new:
        open(os.path.join(new, "first"), "x").close()
    with pytest.raises(FileExistsError, match="in one step"), replacing_directory(str(target), len):
        pytest.fail("nothing should have to be written first")
    assert os.listdir(tmp_path) == ["folder"] and os.listdir(target) == ["first"]


def test_an_open_file_gives_up_its_name_and_one_that_cannot_go_keeps_it(path, monkeypatch):
    mm.save({"a": A}, path)
    with mm.open(path) as reader:
        with monkeypatch.context() as patch, pytest.raises(OSError, match="mapped") as caught:
            patch.setattr(k, "DeleteFileW", refusing(k.ACCESS_DENIED))
            Directory(str(path.parent)).remove(path.name)
        assert caught.value.errno == errno.EBUSY and os.listdir(path.parent) == [path.name]
        Directory(str(path.parent)).remove(path.name)
        mm.open(path, "x").close()
        assert np.array_equal(reader["a"], A)
    assert os.listdir(path.parent) == [path.name]


def test_no_lock_lies_on_data_and_none_is_left_to_the_system(path, monkeypatch):
    held, lock, unlock = [], k.LockFileEx, k.UnlockFileEx

    def locking(handle, flags, zero, low, high, place):
        assert 2**62 - 2 <= place[2] < place[2] + (high << 32 | low) < 2**63
        if done := lock(handle, flags, zero, low, high, place):
            held.append((handle, low, high, place[2]))
        return done

    def unlocking(handle, zero, low, high, place):
        if done := unlock(handle, zero, low, high, place):
            held.remove((handle, low, high, place[2]))
        return done

    monkeypatch.setattr(k, "LockFileEx", locking)
    monkeypatch.setattr(k, "UnlockFileEx", unlocking)
    with mm.open(path, "x") as store, mm.open(path) as reader:
        for seed in range(5):
            store["a"] = noise(seed, PAGE)
            reader.refresh()
        assert 0 < len(held) < 5
    assert not held


@pytest.mark.parametrize("seed", range(4))
def test_the_writer_finds_every_pinned_page_and_much_of_what_is_free(path, seed):
    file, rng = File.open(str(path), os.O_RDWR | os.O_CREAT), random.Random(seed)
    file.truncate(4000 * PAGE)
    lock, readers, pinned = WriterLock(file), [ReadLocks(file) for _ in range(3)], set()
    for reader in readers:
        ranges = [
            (n * PAGE + 5, (n + rng.randrange(40)) * PAGE + 9)
            for n in rng.sample(range(1, 3900), 3)
        ]
        pinned.update(page for a, b in ranges for page in range(a // PAGE, b // PAGE + 1))
        reader.hold_all()
        reader.narrow(as_ranges(ranges))
    found = merged(as_ranges(lock.pinned())).tolist()
    pages = {page for start, stop in found for page in range(start // PAGE, -(-stop // PAGE))}
    assert pinned <= pages and len(pages) < len(pinned) + 400
    del readers, reader
    assert lock.pinned() == []


def test_a_reader_that_stays_does_not_make_the_file_grow_for_ever(path):
    with mm.open(path, "x") as store:
        store["a"] = first = noise(0, 100 * PAGE)
        with mm.open(path) as reader:
            for seed in range(1, 30):
                store["a"] = noise(seed, first.size)
            assert np.array_equal(reader["a"], first)
    assert path.stat().st_size < 5 * first.size


def test_asking_for_a_writer_keeps_none_out(path):
    file, done = File.open(str(path), os.O_RDWR | os.O_CREAT), threading.Event()

    def ask():
        answers = set()
        while not done.is_set():
            answers.add(has_writer(file))
        return answers

    with ThreadPoolExecutor(1) as pool:
        asking = pool.submit(ask)
        try:
            for _ in range(300):
                WriterLock(file).release()
        finally:
            done.set()
    assert asking.result() == {False, True}


def test_a_directory_has_one_holder_until_it_is_killed(tmp_path):
    def hold(pause):
        DirectoryLock(str(tmp_path).upper()).acquire()
        pause()

    child, lock = Child(hold).wait_for_pause(), DirectoryLock(str(tmp_path))
    with pytest.raises(BlockingIOError):
        lock.acquire()
    child.kill()
    outer, inner = lock.acquire(), lock.acquire()
    lock.release(inner)
    with pytest.raises(BlockingIOError):
        DirectoryLock(str(tmp_path)).acquire()
    lock.release(outer)
    (other := DirectoryLock(str(tmp_path))).release(other.acquire())


def test_reading_and_closing_need_no_commit_charge(path, no_commit_left):
    with mm.open(path, "x") as store:
        store["a"] = A
        lent = np.asarray(store["a"].numpy())
    assert is_read_only(address(lent)) and np.array_equal(lent, A)
    with mm.open(path) as reader:
        assert np.array_equal(reader["a"], A)
    with mm.open(path, "c") as private, pytest.raises(OSError, match="paging file") as caught:
        private["a"][0] = 1
    assert caught.value.errno == errno.ENOMEM


def test_an_array_that_outlives_its_store_is_written_in_private(path):
    with mm.open(path, "x") as store:
        store["a"] = A
        lent = np.asarray(store["a"].numpy())
        assert shared_file_at([address(lent)])[0].endswith(path.name)
    lent[:2] = 0
    assert shared_file_at([address(lent), address(A)]) == [None, None]
    assert lent[:3].tolist() == [0, 0, A[2]] and np.array_equal(mm.load(path)["a"], A)


def test_a_mapped_file_grows_by_writing_and_shrinks_when_it_can(path, monkeypatch):
    with mm.open(path, "x") as store:
        store["a"] = A
        array = np.asarray(store["a"])
        with monkeypatch.context() as patch:
            patch.setattr(k, "SetFileInformationByHandle", refusing(k.USER_MAPPED_FILE))
            store["b"] = A
            with pytest.raises(KeyError), store.transaction():
                store["c"] = np.ones(1 << 18)
                raise KeyError
        assert path.stat().st_size > 1 << 21 and np.array_equal(store["b"], array)
        tensor = store["b"]
        del array
    assert path.stat().st_size < 1 << 16 and np.array_equal(tensor, A)


def test_a_flush_writes_the_view_back_and_then_syncs_the_file(path, monkeypatch):
    calls = []
    for name in ("FlushViewOfFile", "FlushFileBuffers"):
        real = getattr(k, name)
        monkeypatch.setattr(
            k, name, lambda *a, name=name, real=real: calls.append(name) or real(*a)
        )
    with mm.open(path, "x") as store:
        store["a"] = A
        for tensor in (store["a"], mm.map_tensor(path.with_name("raw"), mm.Desc(4), "x")):
            tensor[0] = 1
            calls.clear()
            tensor.flush()
            assert calls == ["FlushViewOfFile", "FlushFileBuffers"]


@pytest.mark.parametrize(
    ("code", "number"), [(39, errno.ENOSPC), (112, errno.ENOSPC), (1117, errno.EIO)]
)
def test_errors_have_their_errno_and_leave_the_old_file(path, monkeypatch, code, number):
    mm.save({"a": A}, path)
    for call in ("WriteFile", "FlushFileBuffers"):
        with monkeypatch.context() as patch, pytest.raises(OSError, match=path.name) as caught:
            patch.setattr(k, call, refusing(code))
            mm.save({"b": A}, path)
        assert caught.value.errno == number and os.listdir(path.parent) == [path.name]
    assert list(mm.load(path)) == ["a"]


@pytest.mark.parametrize(("found", "asked"), [(0, 0), (0x400, 0x500)], ids=["own", "inherited"])
def test_a_replacement_keeps_the_old_access_list(path, monkeypatch, found, asked):
    mm.save({"a": A}, path)
    given, get, put = [], k.GetFileSecurityW, k.SetFileSecurityW

    def read(name, kind, descriptor, *rest, flags=found):
        done, control = (
            get(name, kind, descriptor, *rest),
            ctypes.c_uint16.from_buffer(descriptor, 2),
        )
        control.value = control.value & ~0x500 | flags
        return done

    monkeypatch.setattr(k, "GetFileSecurityW", read)
    monkeypatch.setattr(k, "SetFileSecurityW", lambda *a: given.append(a[2].raw) or put(*a))
    old, size = ctypes.create_string_buffer(1 << 16), ctypes.c_uint32()
    assert read(str(path), 4, old, len(old), ctypes.byref(size), flags=asked)
    mm.save({"b": A}, path)
    assert [raw[: size.value] for raw in given] == [old.raw[: size.value]]


@pytest.mark.parametrize("exclusive", [False, True])
def test_a_lock_on_every_byte_as_hdf5_takes_is_not_waited_for(path, exclusive):
    mm.save({"a": A}, path)
    with ThreadPoolExecutor(1) as pool, open(path, "rb") as other:
        everything = 0xFFFFFFFF, 0x7FFFFFFF, k.overlapped(0)
        assert k.LockFileEx(k.handle_of(other.fileno()), 1 | 2 * exclusive, 0, *everything)
        with pytest.raises(mm.BusyError):
            pool.submit(mm.save, {}, path).result(10)
    assert list(mm.load(path)) == ["a"]


def test_a_file_system_without_locks_takes_saves_and_new_mappings(path, monkeypatch):
    monkeypatch.setattr(k, "LockFileEx", refusing(INVALID_FUNCTION))
    mm.save({"a": A}, path)
    mm.map_tensor(raw := path.with_name("raw"), mm.Desc(4), "x")[3] = 1
    assert np.array_equal(mm.load(path)["a"], A)
    assert np.fromfile(raw, np.float32).tolist() == [0, 0, 0, 1]


@pytest.mark.parametrize("known", [8, 10], ids=["share", "RAM disk"])
def test_a_save_needs_no_normalised_path(path, monkeypatch, known):
    mm.save({"a": A}, path)
    real, synced = k.GetFinalPathNameByHandleW, []
    flush, create = k.FlushFileBuffers, k.CreateFileW
    writable = set()

    def name(handle, out, size, flags):
        return real(handle, out, size, flags) if flags == known else refusing(5)() or 0

    def opening(name, rights, *rest):
        handle = create(name, rights, *rest)
        (writable.add if rights & 0x40000000 else writable.discard)(handle)
        return handle

    def flushing(handle):
        return (synced.append(handle) or flush(handle)) if handle in writable else refusing(5)()

    def by_letter(fd, any_path=win32._any_path):  # Wine opens nothing by the name of its device
        return re.sub(r"^\\\\\?\\GLOBALROOT\\Device\\\w+", path.drive, any_path(fd))

    monkeypatch.setattr(win32, "_any_path", by_letter)
    monkeypatch.setattr(k, "GetFinalPathNameByHandleW", name)
    monkeypatch.setattr(k, "CreateFileW", opening)
    monkeypatch.setattr(k, "FlushFileBuffers", flushing)
    mm.save({"b": A}, path)
    assert list(mm.load(path)) == ["b"] and len(synced) == 2
    assert File.open(str(path), os.O_RDONLY).available_space()


def test_files_without_numbers_are_not_taken_for_each_other(tmp_path, monkeypatch):
    class Unnumbered:
        st_ino = 0

        def __init__(self, fd, real=os.fstat):
            self.status = real(fd)

        def __getattr__(self, name):
            return getattr(self.status, name)

    arrays = {name: noise(seed, 1 << 20) for seed, name in enumerate("ab")}
    for name, array in arrays.items():
        mm.save({"x": array}, tmp_path / name)
    monkeypatch.setattr(os, "fstat", Unnumbered)
    sent = [ForkingPickler.dumps(mm.open(tmp_path / name)["x"]) for name in arrays]
    received = [np.asarray(pickle.loads(message)) for message in sent]
    assert all(map(np.array_equal, received, arrays.values()))


def test_a_copied_page_is_not_taken_for_a_shared_one(path, monkeypatch):
    def region_at(at, real=win32_memory._region_at):
        if (region := real(at)) and region.protection == 8:  # as Windows has it after a write
            region.protection = 4
        return region

    monkeypatch.setattr(win32_memory, "_region_at", region_at)
    path.write_bytes(bytes(PAGE))
    shared, private = np.memmap(path, mode="r+"), np.memmap(path, mode="c")
    private[0] = 1
    assert list(map(bool, shared_file_at([address(shared), address(private)]))) == [True, False]


def test_a_new_store_that_is_replaced_before_it_is_locked_says_so(path, monkeypatch, posix_rename):
    def published(self, real=atomic_file.AtomicFile.published):
        file = real(self)
        mm.save({"a": A}, path)
        return file

    monkeypatch.setattr(atomic_file.AtomicFile, "published", published)
    with pytest.raises(mm.BusyError, match="just replaced"):
        mm.open(path, "w")
    with mm.open(path, "r+") as store:
        assert list(store) == ["a"]


def test_a_failed_compact_goes_on_holding_the_name(path, monkeypatch):
    with mm.open(path, "x") as store:
        store["a"] = A
        array = np.asarray(store["a"])
        with monkeypatch.context() as patch, pytest.raises(OSError, match=path.name):
            patch.setattr(k, "MoveFileExW", refusing(DISK_FULL))
            store.compact()
        with pytest.raises(PermissionError):
            os.remove(path)
        assert np.array_equal(array, A)


def test_a_new_directory_waits_for_a_scanner(tmp_path, monkeypatch):
    refusals, real = [PermissionError(errno.EACCES, "in use")] * 3, os.rename

    def rename(old, new):
        if refusals:
            raise refusals.pop()
        real(old, new)

    monkeypatch.setattr(os, "rename", rename)
    with replacing_directory(str(tmp_path / "folder"), len) as new:
        open(os.path.join(new, "first"), "x").close()
    assert os.listdir(tmp_path / "folder") == ["first"]


def test_a_named_pipe_carries_a_save():
    import _winapi
    import msvcrt

    name = rf"\\.\pipe\mmstore-test-{os.getpid()}"
    for inbound in (True, False):
        handle = _winapi.CreateNamedPipe(name, 3, 0, 1, 4096, 4096, 0, 0)

        def serve(handle=handle, inbound=inbound):
            with open(msvcrt.open_osfhandle(handle, 0), "r+b", 0) as pipe:
                try:
                    _winapi.ConnectNamedPipe(handle, False)
                except OSError as error:
                    assert error.winerror == _winapi.ERROR_PIPE_CONNECTED
                found = mm.load(pipe) if inbound else mm.save({"a": A}, pipe)
                k.FlushFileBuffers(handle)
                return found

        with ThreadPoolExecutor(1) as pool:
            served = pool.submit(serve)
            found = mm.save({"a": A}, name) if inbound else mm.load(name)
        assert np.array_equal((served.result() or found)["a"], A)


def test_a_failure_at_exit_sets_the_status_and_loses_no_output(path):
    code = """
        import atexit
        from mmstore.system.process import exit_with_failure
        atexit.register(print, "last")
        atexit.register(exit_with_failure)
        log = open(sys.argv[1], "w")
        log.write("buffered")
    """
    assert run_python(code, path, expect=120) == "last\n" and path.read_text() == "buffered"


def test_the_machine_is_described():
    assert 1 <= backend.cpu_count() <= os.cpu_count() and 2**28 < backend.physical_memory() < 2**50
