"""The threads of one transfer, which hold raw addresses and so must never outlast it."""

import contextlib
import gc
import itertools
import signal
import threading
import time
import weakref

import numpy as np
import pytest

import mmstore as mm
from mmstore.system import backend
from mmstore.system.threads import parallel_for, reserved_workers
from tests.streams import run_python


@pytest.mark.parametrize("cancel", [None, lambda: None], ids=["working", "waiting"])
@pytest.mark.parametrize("step", ["start", "join"])
@pytest.mark.posix
def test_no_helper_is_at_work_after_ctrl_c(monkeypatch, step, cancel):
    def work(_):
        if threading.current_thread() is threading.main_thread():
            began.wait()
            return
        began.set()
        ready.wait()
        time.sleep(0.02)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        time.sleep(0.05)
        finished.append(True)

    def slow_start(thread):
        start(thread)
        ready.set()
        time.sleep(10)

    def announced_join(thread):
        ready.set()
        join(thread)

    began, ready, finished = threading.Event(), threading.Event(), []
    start, join = threading.Thread.start, threading.Thread.join
    monkeypatch.setattr(threading.Thread, step, slow_start if step == "start" else announced_join)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            parallel_for(lambda: work, [1] if cancel else [1, 2], 1 if cancel else 2, cancel=cancel)
    finally:
        signal.signal(signal.SIGINT, before)
    assert finished


@pytest.mark.parametrize("way", [{}, {"cancel": lambda: None}, {"fed": True}])
def test_the_caller_does_the_work_if_no_thread_can_start(monkeypatch, way):
    def refuse(_):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    done = []
    parallel_for(lambda: done.append, range(5), 3, **way)
    assert done == list(range(5))


def test_fed_workers_get_every_item_from_the_caller_who_keeps_one_ahead():
    def items():
        for item in range(200):
            assert threading.current_thread() is threading.main_thread()
            assert item - len(done) <= 3
            yield item

    def work(item):
        assert threading.current_thread() is not threading.main_thread()
        done.append(item)

    done = []
    parallel_for(lambda: work, items(), 3, fed=True)
    assert sorted(done) == list(range(200))


@pytest.mark.posix
def test_a_forked_child_does_not_wait_for_its_parents_workers():
    code = """
        import os, signal
        from mmstore.system.threads import parallel_for
        def items():
            yield from range(5)
            if os.fork():
                os.wait()
            signal.alarm(20)
            yield from range(5)
        try:
            parallel_for(lambda: abs, items(), 2, fed=True)
            print("done")
        except Exception as error:
            print(error)
    """
    child, parent = run_python(code).stdout.splitlines()
    assert "was forked" in child and parent == "done"


@pytest.mark.parametrize("where", ["items", "start", "one item", "every item"])
def test_a_failure_on_either_side_ends_a_feed(where):
    def fail_if(is_here):
        if is_here:
            raise KeyboardInterrupt

    def items():
        for item in itertools.count():
            fail_if(where == "items" and item == 9)
            yield item

    def start_worker():
        fail_if(where == "start")
        return lambda item: fail_if(where == "every item" or (where == "one item" and item == 9))

    threads = threading.active_count()
    with pytest.raises(KeyboardInterrupt):
        parallel_for(start_worker, items(), 4, fed=True)
    while threading.active_count() > threads:
        time.sleep(0.001)


def spread(work, items, threads):
    parallel_for(lambda: work, range(items), threads)


@pytest.mark.parametrize("items", [1, 2, 3, 7, 1000])
def test_every_item_is_done_once(items):
    done = []
    spread(done.append, items, 3)
    assert sorted(done) == list(range(items))


def test_as_many_threads_work_at_once_as_were_asked_for():
    together, names = threading.Barrier(3, timeout=30), set()

    def work(_):
        names.add(threading.get_ident())
        together.wait()

    spread(work, 3, 3)
    assert len(names) == 3


def test_an_error_on_a_worker_reaches_the_caller():
    together, caller = threading.Barrier(2, timeout=30), threading.get_ident()

    def work(_):
        together.wait()
        if threading.get_ident() != caller:
            raise MemoryError

    with pytest.raises(MemoryError):
        spread(work, 2, 2)


def test_an_interrupted_caller_waits_for_its_workers():
    together, caller, done = threading.Barrier(2, timeout=30), threading.get_ident(), []

    def work(item):
        together.wait()
        if threading.get_ident() == caller:
            raise KeyboardInterrupt
        time.sleep(0.1)
        done.append(item)

    with pytest.raises(KeyboardInterrupt):
        spread(work, 8, 2)
    assert len(done) == 1


@pytest.mark.parametrize("limit", [1, 2, 5])
def test_nested_loops_share_the_limit(monkeypatch, limit):
    monkeypatch.setenv("MMSTORE_THREADS", str(limit))
    before, counts = threading.active_count(), []

    def inner(_):
        time.sleep(0.001)
        counts.append(threading.active_count() - before + 1)

    spread(lambda _: spread(inner, 8, 4), 8, 3)
    assert len(counts) == 64 and max(counts) <= limit and not reserved_workers()


@pytest.mark.parametrize("limit", [1, 3])
def test_a_zarr_export_keeps_the_limit(tmp_path, monkeypatch, limit):
    names, start = set(), threading.Thread.start
    monkeypatch.setattr(threading.Thread, "start", lambda t: names.add(t.name) or start(t))
    monkeypatch.setenv("MMSTORE_THREADS", str(limit))
    mm.save({str(k): np.full(9, k) for k in range(20)}, tmp_path / "a.zarr", sync=False)
    assert sum(name.startswith("mmstore") for name in names) < limit
    assert mm.load(tmp_path / "a.zarr")["19"][0] == 19 and not reserved_workers()


def test_a_repack_leaves_room_for_the_workers_of_a_transfer(monkeypatch):
    from mmstore.kernels.cpu import launch

    monkeypatch.setattr(backend, "cpu_count", lambda: 8)
    monkeypatch.setenv("MMSTORE_THREADS", "4")
    pool, counts = launch._Pool(), set()
    spread(lambda _: counts.add(pool.available()), 6, 3)
    assert (counts, pool.available()) == ({2}, 4)


def test_a_failure_keeps_nothing_alive_until_a_collection():
    def fail(array):
        raise OSError

    alive = weakref.ref(array := np.zeros(1))
    gc.disable()
    try:
        with contextlib.suppress(OSError):
            parallel_for(lambda: fail, [array], 1)
        del array
        assert alive() is None
    finally:
        gc.enable()
