"""Large loads, which read through a mapping while no writer wants the file."""

import fcntl
import itertools
import os
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import mmstore as mm
from mmstore.kernels.cpu import processor
from mmstore.memory import advice, blocks, bulk, leases
from mmstore.memory.files import File
from mmstore.memory.images import Image
from tests.memory.streams import run_python

RANDOM = np.random.default_rng(0)
SIZES = (5, 9_000_001, 77, 600_000, 33_000, 12 << 20)
FEW = {str(n): RANDOM.integers(1, 256, n, np.uint8) for n in SIZES}
MANY = FEW | {f"tiny{n}": RANDOM.integers(1, 256, n, np.uint8) for n in range(1, 400)}


def blank(state):
    return {name: np.zeros_like(array) for name, array in state.items()}


def same(found, expected):
    return all(np.array_equal(found[name], array) for name, array in expected.items())


@pytest.fixture
def mapped(path, monkeypatch):
    """A list that says of each batch whether it was read through a mapping."""
    path.touch()
    with open(path, "rb") as file:
        try:
            fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_RDLCK)
        except OSError:
            pytest.skip("this file system has no leases")
    answers, read = [], leases.Lease.read

    def recorded(*arguments):
        answers.append(is_mapped := read(*arguments))
        return is_mapped

    monkeypatch.setattr(leases.Lease, "read", recorded)
    return answers


def holds_a_lease(path):
    lines = Path("/proc/locks").read_text().splitlines()
    return any("LEASE" in line and f":{path.stat().st_ino} " in line for line in lines)


@pytest.mark.parametrize("state", [FEW, MANY], ids=["few", "many"])
@pytest.mark.parametrize("way", ["memmove", "bypass", "read"])
def test_each_way_gives_the_values_and_finds_damage(path, mapped, monkeypatch, state, way):
    monkeypatch.setattr(bulk, "_COMPILE_AFTER", 0 if way == "bypass" else 1 << 62)
    monkeypatch.setattr(blocks, "_LARGE", 0 if way == "bypass" else 1 << 62)
    monkeypatch.setattr(processor, "is_amd", lambda: False)  # AMD's have no use for our own hash
    mm.save(state, path, sync=False)
    data = path.read_bytes()
    with open(path, "r+b" if way == "read" else "rb"):
        for verify in (True, False):
            assert same(mm.load(path, verify=verify), state)
            assert same(mm.load(path, into=blank(state), verify=verify), state)
        assert set(mapped) == {way != "read"}
        for name in ("77", "600000", "9000001"):
            damaged = bytearray(data)
            damaged[data.index(state[name][-50:].tobytes()) + 49] ^= 1
            path.write_bytes(damaged)
            for target in (None, untouched := blank(state)):
                with pytest.raises(mm.CorruptError, match=f"for '{name}'\\."):
                    mm.load(path, into=target)
            assert same(untouched, blank(state))
    assert not holds_a_lease(path) and str(path) not in Path("/proc/self/maps").read_text()


def test_a_save_over_a_file_that_is_being_loaded_waits_its_turn(path, mapped, monkeypatch):
    mm.save(FEW, path, sync=False)
    saver, take = threading.Thread(target=mm.save, args=[{"new": np.ones(1)}, path]), blocks._take

    def take_after_a_writer_came(*arguments):
        if saver.ident is None:
            saver.start()
            while saver.is_alive() and "BREAKING" not in Path("/proc/locks").read_text():
                time.sleep(0.001)
        return take(*arguments)

    monkeypatch.setattr(blocks, "threads_for", lambda _: 1)
    monkeypatch.setattr(blocks, "_take", take_after_a_writer_came)
    assert same(mm.load(path), FEW) and mapped[0] and not any(mapped[1:])
    saver.join()
    assert list(mm.load(path)) == ["new"]


@pytest.mark.parametrize("when", ["in a batch", "before the lease"])
def test_a_file_that_is_truncated_during_a_load_is_an_error_and_no_crash(path, mapped, when):
    mm.save(FEW, path, sync=False)
    code = """
        import os, subprocess, sys, time, mmstore as mm
        from mmstore.memory import blocks, leases
        path, take, lease = sys.argv[1], blocks._take, leases._Hold.take
        def take_late(*arguments):
            writer = subprocess.Popen([sys.executable, "-c", f"open({path!r}, 'wb')"])
            while writer.poll() is None and "BREAKING" not in open("/proc/locks").read():
                time.sleep(0.001)
            return take(*arguments)
        if sys.argv[2] == "in a batch":
            blocks._take = take_late
        else:
            leases._Hold.take = lambda *arguments: (os.truncate(path, 9000), lease(*arguments))
        read = mm.memory.files.File.read_into
        def read_late(file, out, offset):
            if offset > 4 << 20 and len(out) > 1 << 16:
                open(path, "ab").close()
                while os.path.getsize(path) > 9000:
                    time.sleep(0.001)
            read(file, out, offset)
        mm.memory.files.File.read_into = read_late
        blocks.threads_for = lambda _: 1
        try:
            mm.load(path)
        except mm.CorruptError as error:
            print(error)
    """
    result = run_python(code, path, when)
    assert result.returncode == 0 and "cut short" in result.stdout


def test_a_failure_leaves_no_lease(path, mapped, monkeypatch):
    def interrupted(*_):
        assert holds_a_lease(path)
        raise KeyboardInterrupt

    mm.save(FEW, path, sync=False)
    monkeypatch.setattr(blocks, "_take", interrupted)
    with pytest.raises(KeyboardInterrupt) as kept:
        mm.load(path)
    assert kept.traceback and not holds_a_lease(path)
    os.close(os.open(path, os.O_WRONLY | os.O_NONBLOCK))


def test_pages_that_cannot_be_mapped_are_read_so_that_the_error_is_raised(
    path, mapped, monkeypatch
):
    def failing(file, out, offset):
        if len(out) > 1 << 16:
            raise OSError(5, "Input/output error")
        read(file, out, offset)

    mm.save(FEW, path, sync=False)
    read = File.read_into
    monkeypatch.setattr(leases.advice, "populate", lambda *_: False)
    monkeypatch.setattr(File, "read_into", failing)
    with pytest.raises(OSError, match="Input/output"):
        mm.load(path)


def test_ctrl_c_at_any_step_leaves_no_lease(path, mapped, monkeypatch):
    def watch(frame, event, _):
        code = frame.f_code
        ours = code.co_filename in (leases.__file__, blocks.__file__) or code.co_name == "__exit__"
        if event == "call" and ours and not code.co_flags & 0x20 and not next(calls):
            raise KeyboardInterrupt

    mm.save({"a": np.ones(9 << 20, np.uint8)}, path, sync=False)
    monkeypatch.setattr(blocks, "threads_for", lambda _: 1)
    monkeypatch.setattr(leases, "runs_handlers", lambda: False)
    for count in itertools.count():
        calls = itertools.count(-count)
        sys.setprofile(watch)
        try:
            mm.load(path)
            break
        except KeyboardInterrupt:
            assert not holds_a_lease(path)
        finally:
            sys.setprofile(None)
    assert count > 10 and any(mapped)


def test_a_signal_handler_may_save_over_the_file_that_is_being_loaded(path, mapped, monkeypatch):
    def save(*_):
        assert threading.get_ident() not in holders
        mm.save({"new": np.ones(1)}, path, sync=False)

    def take_at_a_signal(*arguments):
        if not holders:
            holders.append(threading.get_ident())
            signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)
        return take(*arguments)

    mm.save(FEW, path, sync=False)
    holders, take, before = [], blocks._take, signal.signal(signal.SIGUSR1, save)
    monkeypatch.setattr(blocks, "threads_for", lambda _: 1)
    monkeypatch.setattr(blocks, "_take", take_at_a_signal)
    try:
        assert same(mm.load(path), FEW) and mapped[0]
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert list(mm.load(path)) == ["new"]


def test_a_forked_child_does_not_keep_the_lease_of_a_killed_parent(path, mapped):
    mm.save(FEW, path, sync=False)
    code = """
        import os, sys, time, mmstore as mm
        from mmstore.memory import blocks
        def leases():
            inode = f":{os.stat(sys.argv[1]).st_ino} "
            return sum("LEASE" in line and inode in line for line in open("/proc/locks"))
        def fork_and_die(*_):
            parent, before = os.getpid(), leases()
            if not os.fork():
                while os.getppid() == parent:
                    time.sleep(0.001)
                print(before, leases(), flush=True)
            os._exit(0)
        blocks._take, blocks.threads_for = fork_and_die, lambda _: 1
        mm.load(sys.argv[1])
    """
    assert run_python(code, path).stdout == "1 0\n"


def test_a_process_that_locks_its_memory_can_load(path):
    mm.save(state := {"a": np.ones(40 << 20, np.uint8)}, path, sync=False)
    code = """
        import ctypes, mmap, sys, mmstore as mm
        try:
            assert not ctypes.CDLL(None).mlockall(2)
            mmap.mmap(-1, 256 << 20).close()
        except (AssertionError, OSError):
            sys.exit(77)
        print(mm.load(sys.argv[1])["a"].sum())
    """
    if (result := run_python(code, path)).returncode == 77:
        pytest.skip("this user may lock little memory")
    assert result.stdout == f"{state['a'].size}\n"


@pytest.mark.parametrize("format", [None, "safetensors"])
def test_beside_other_threads_only_a_native_file_is_leased(path, mapped, format):
    mm.save(state := FEW | {"empty": np.zeros(0)}, path, format=format, sync=False)
    with ThreadPoolExecutor(1) as pool:
        assert same(pool.submit(mm.load, path, verify=False).result(), state)
    assert any(mapped) == (format is None)


def test_a_fault_in_the_quick_hash_cannot_make_a_good_file_damaged(path, mapped, monkeypatch):
    asked = []
    monkeypatch.setattr(blocks, "hash_for", lambda _: lambda *span: asked.append(span) or 0)
    mm.save(FEW, path, sync=False)
    assert same(mm.load(path, into=blank(FEW)), FEW) and asked


def resident(path):
    entries = Path("/proc/self/smaps").read_text().split(str(path))[1:]
    return sum(int(entry.split("Rss:")[1].split()[0]) << 10 for entry in entries)


@pytest.mark.parametrize("way", ["new", "into, too large to keep", "into"])
def test_what_has_been_read_stays_mapped_only_for_the_copy_after_a_check(
    path, mapped, monkeypatch, way
):
    mm.save(state := MANY | {"a": np.ones(42 << 20, np.uint8)}, path, sync=False)
    sizes, take, unmapped, unmap = [], blocks._take, [], leases._Hold.unmap
    monkeypatch.setattr(leases._Hold, "unmap", lambda h, r: unmapped.extend(r) or unmap(h, r))
    monkeypatch.setattr(blocks, "_MAPPED", 6 << 20)
    monkeypatch.setattr(blocks, "_KEPT_WHOLE", (64 if way == "into" else 60) << 20)
    monkeypatch.setattr(blocks, "threads_for", lambda _: 1)
    monkeypatch.setattr(blocks, "_take", lambda *a: sizes.append(resident(path)) or take(*a))
    monkeypatch.setattr(leases, "runs_handlers", lambda: False)
    assert same(mm.load(path, into=None if way == "new" else blank(state)), state)
    if way == "into":
        assert min(sizes[len(sizes) // 2 :]) > 40 << 20  # of 63; the kernel may unmap some
        assert not unmapped
    else:  # what is kept, one batch, and the large pages at their ends
        assert 8 << 20 <= max(sizes) <= 18 << 20


def test_a_writer_waits_for_the_last_thread_that_reads_the_mapping(path, mapped):
    def while_one_reads(_):
        writer.start()
        while "BREAKING" not in Path("/proc/locks").read_text():
            time.sleep(0.001)
        assert not lease.read(image, 0, 8, pytest.fail)  # as another thread would ask
        assert holds_a_lease(path) and writer.is_alive()

    path.write_bytes(bytes(8))
    image, lease = Image(File.open(str(path), os.O_RDONLY)), leases.Lease(0)
    writer = threading.Thread(target=path.write_bytes, args=[b"12345678"])
    assert lease.read(image, 0, 8, while_one_reads) and not holds_a_lease(path)
    writer.join()
    assert not lease.read(image, 0, 8, pytest.fail)


def test_a_file_is_let_go_once_all_threads_have_moved_on_to_another(path, mapped):
    def held():
        return [holds_a_lease(each) for each in paths]

    paths, lease, seen = [path.with_name(name) for name in "ab"], leases.Lease(0), []
    for each in paths:
        each.write_bytes(bytes(8))
    a, b = (Image(File.open(str(each), os.O_RDONLY)) for each in paths)
    lease.read(a, 0, 8, lambda _: lease.read(b, 0, 8, lambda _: seen.append(held())))
    seen.append(held())
    lease.read(a, 0, 8, lambda _: seen.append(held()))
    lease.release()
    assert [*seen, held()] == [[True, True], [False, True], [True, False], [False, False]]


@pytest.mark.parametrize("has_handlers", [True, False])
def test_no_lease_is_held_while_compiling_or_where_a_handler_may_run(
    path, mapped, monkeypatch, has_handlers
):
    def watch(name):
        def watched(*arguments, **options):
            held.setdefault(name, []).append(holds_a_lease(path))
            return call(*arguments, **options)

        call = getattr(blocks, name)
        monkeypatch.setattr(blocks, name, watched)

    mm.save(MANY, path, sync=False)
    held = {}
    monkeypatch.setattr(leases, "runs_handlers", lambda: has_handlers)
    watch("copy_for"), watch("hash_for"), watch("_sweep")
    assert same(mm.load(path, into=blank(MANY)), MANY) and all(mapped)
    assert held == {"copy_for": [False], "hash_for": [False], "_sweep": [False, not has_handlers]}


def test_each_range_is_unmapped_once_and_many_at_a_time(path, mapped, monkeypatch):
    path.write_bytes(bytes(1000 << 13))
    image, lease, calls = Image(File.open(str(path), os.O_RDONLY)), leases.Lease(99 << 12), []
    monkeypatch.setattr(leases._Hold, "unmap", lambda _, ranges: calls.append(ranges))
    ranges = [(k << 13, (k << 13) + 4096) for k in range(1000)]
    assert all(lease.read(image, *span, lambda _: None) for span in ranges)
    lease.release()
    assert list(filter(None, calls)) == [ranges[k : k + 100] for k in range(0, 1000, 100)]


def test_a_range_is_mapped_again_only_if_the_kernel_has_taken_it_back(path, mapped, monkeypatch):
    with open(path, "wb") as file:
        file.write(bytes(nbytes := 1 << 16))
        os.fsync(file.fileno())
    image, lease, seen = Image(File.open(str(path), os.O_RDONLY)), leases.Lease(1 << 30), []
    assert lease.read(image, 0, nbytes, seen.append)
    monkeypatch.setattr(advice, "populate", lambda *_: False)  # as after a read error
    assert lease.read(image, 0, nbytes, seen.append)
    lease._holds[0].unmap([(0, nbytes)])
    advice.drop_cached(image.file, 0, nbytes)
    if 0 not in advice.residence(seen[0], nbytes):
        pytest.skip("this file system keeps its pages")
    assert not lease.read(image, 0, nbytes, pytest.fail)


def test_ranges_are_unmapped_together_only_across_padding():
    hold, calls = leases._Hold(None), []
    hold._window = SimpleNamespace(forget_writes=lambda *span: calls.append(span))
    hold.unmap([(20_000, 30_000), (4096, 9000), (0, 10), (5000, 6000)])
    assert calls == [(0, 9000), (20_000, 30_000)]
