"""The hand-over between threads, with a Python function in the place of a kernel."""

import ctypes
import os
import platform
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from mmstore import Desc, UnsupportedError
from mmstore.kernels.cpu import compiler, executor, launch, prepare
from mmstore.kernels.cpu.program import ITEM_BYTES, NO_MEMORY, SHARE_BYTES, STATUS, TABLES
from mmstore.kernels.cpu.schedule import Buffers, Step
from mmstore.system.threads import usable_cores
from tests.kernels.checks import check

KERNEL = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64, ctypes.c_int64)
COMPILED = compiler.compiled


@pytest.fixture(autouse=True)
def python_kernels(monkeypatch, three_threads):
    monkeypatch.setattr(compiler, "compiled", lambda work: ctypes.cast(work, ctypes.c_void_p).value)
    monkeypatch.setattr(launch._pool, "expiry", 0)


def run(work, items, item_bytes=1 << 20):
    program, kernel = np.zeros(TABLES, np.int64), KERNEL(work)
    program[ITEM_BYTES] = item_bytes
    call = launch.launcher([Step(kernel, program, items)], None, Buffers(0))
    call(np.zeros(1, np.uint8), np.zeros(1, np.uint8))


def on_each_thread(ask, threads=3):
    """Return what `ask` gives at each item, of a job in which all threads must work at once."""
    together, answers = threading.Barrier(threads, timeout=30), {}

    def work(job, start, stop):
        together.wait()
        answers[start] = ask()

    run(work, threads)
    return [answers[item] for item in range(threads)]


def owners():
    return on_each_thread(threading.get_native_id)


@pytest.mark.parametrize("item_bytes", [1, SHARE_BYTES, 1 << 20, 1 << 30])
@pytest.mark.parametrize("items", [1, 2, 3, 7, 1000])
def test_every_item_is_done_once(items, item_bytes):
    ranges = []
    run(lambda job, start, stop: ranges.append(range(start, stop)), items, item_bytes)
    assert sorted(item for part in ranges for item in part) == list(range(items))
    assert all(ranges)


def test_all_threads_work_at_once_and_each_gets_the_same_part_again():
    first = owners()
    assert len(set(first)) == 3 and first[0] == threading.get_native_id()
    assert [owners() for _ in range(5)] == [first] * 5


def test_idle_workers_fall_asleep_and_wake_again():
    first, deadline = owners(), time.monotonic() + 30

    def busy_share():
        before = time.process_time()
        time.sleep(0.1)
        return (time.process_time() - before) / 0.1

    while busy_share() > 0.02:
        assert time.monotonic() < deadline
    assert owners() == first


def test_a_compiled_kernel_repacks_on_all_threads_at_once(monkeypatch):
    together, seen, kept = threading.Barrier(3, timeout=30), set(), []

    def watched(variant):
        kernel = KERNEL(COMPILED(variant))

        def work(*arguments):
            if threading.get_native_id() not in seen:
                seen.add(threading.get_native_id())
                together.wait()
            kernel(*arguments)

        kept.append(KERNEL(work))
        return ctypes.cast(kept[-1], ctypes.c_void_p).value

    monkeypatch.setattr(compiler, "compiled", watched)
    monkeypatch.setattr(executor, "_prepare", executor._prepare.__wrapped__)
    check(prepare, Desc((768, 1024)), Desc((768, 1024), layout="ba"))
    assert len(seen) == 3 and not together.broken


def test_workers_round_as_their_caller_does():
    if sys.platform == "win32":
        library, toward_zero = ctypes.CDLL("ucrtbase"), 0x300
    else:
        library = ctypes.CDLL(None)
        toward_zero = 0xC00 if platform.machine() == "x86_64" else 0xC00000

    def rounds_up():
        return bool(np.float32(1) + np.float32(0.75 * 2**-23) > 1)

    try:
        for mode in (toward_zero, 0, toward_zero, 0):
            assert library.fesetround(mode) == 0
            assert on_each_thread(rounds_up) == [not mode] * 3
    finally:
        library.fesetround(0)


def test_workers_flush_denormals_only_while_their_caller_does():
    torch = pytest.importorskip("torch")
    denormal = np.uint32([1]).view(np.float32)

    def is_flushed():
        return not (denormal * 2).view(np.uint32)[0]

    try:
        for flush in (True, False, True, False):
            assert torch.set_flush_denormal(flush)
            assert on_each_thread(is_flushed) == [flush] * 3
    finally:
        torch.set_flush_denormal(False)


@pytest.mark.posix
def test_workers_take_no_signals_but_their_own_faults():
    _, *workers = on_each_thread(lambda: signal.pthread_sigmask(signal.SIG_BLOCK, []))
    for blocked in workers:
        assert {signal.SIGINT, signal.SIGTERM, signal.SIGALRM, signal.SIGCHLD} <= blocked
        assert not {signal.SIGSEGV, signal.SIGBUS} & blocked


def test_a_caller_waits_for_a_worker_that_has_begun():
    together, done = threading.Barrier(2, timeout=30), []

    def work(job, start, stop):
        together.wait()
        time.sleep(0.05 * start)
        done.append(start)

    run(work, 2)
    assert sorted(done) == [0, 1]


def test_a_caller_does_without_workers_that_are_busy():
    together, names = threading.Barrier(4, timeout=30), []
    with ThreadPoolExecutor(1) as other:
        blocked = other.submit(run, lambda *_: (together.wait(), together.wait()), 3)
        together.wait()
        run(lambda *_: names.append(threading.get_ident()), 3)
        together.wait()
        blocked.result()
    assert names == [threading.get_ident()] * 3


def test_a_worker_that_finds_no_memory_fails_the_call():
    together = threading.Barrier(2, timeout=30)

    def work(job, start, stop):
        together.wait()
        if start:
            ctypes.c_int64.from_address(job + 8 * STATUS).value = NO_MEMORY

    with pytest.raises(MemoryError):
        run(work, 2)


@pytest.mark.linux
def test_the_default_follows_cpu_affinity(monkeypatch):
    monkeypatch.undo()
    monkeypatch.delenv("MMSTORE_THREADS", raising=False)
    allowed = os.sched_getaffinity(0)
    assert usable_cores() == len(allowed)
    os.sched_setaffinity(0, [min(allowed)])
    try:
        assert usable_cores() == 1
    finally:
        os.sched_setaffinity(0, allowed)


@pytest.mark.parametrize("setting", ["0", "-2", "many", "1.5"])
def test_a_bad_thread_count_is_refused(monkeypatch, setting):
    monkeypatch.setenv("MMSTORE_THREADS", setting)
    with pytest.raises(UnsupportedError, match="MMSTORE_THREADS"):
        run(lambda *_: None, 2)
