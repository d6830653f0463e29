import os
import threading
import time

import pytest

from mmstore import UnsupportedError
from mmstore.kernels.cpu.pool import SHARE_BYTES, spread, thread_count


@pytest.mark.parametrize("items", [1, 2, 3, 7, 1000])
def test_every_item_is_done_once(monkeypatch, items):
    monkeypatch.setenv("MMSTORE_THREADS", "3")
    done = []
    spread(lambda start, stop: done.extend(range(start, stop)), items, 100 * SHARE_BYTES)
    assert sorted(done) == list(range(items))


def test_as_many_threads_work_at_once_as_were_asked_for(monkeypatch):
    monkeypatch.setenv("MMSTORE_THREADS", "3")
    together, names = threading.Barrier(3, timeout=30), set()

    def work(start, stop):
        names.add(threading.get_ident())
        together.wait()

    spread(work, 3, 3 * SHARE_BYTES)
    assert len(names) == 3


def test_an_error_on_a_helper_reaches_the_caller(monkeypatch):
    monkeypatch.setenv("MMSTORE_THREADS", "2")
    together, caller = threading.Barrier(2, timeout=30), threading.get_ident()

    def work(start, stop):
        together.wait()
        if threading.get_ident() != caller:
            raise MemoryError

    with pytest.raises(MemoryError):
        spread(work, 2, 2 * SHARE_BYTES)


def test_an_interrupted_caller_waits_for_its_helpers(monkeypatch):
    monkeypatch.setenv("MMSTORE_THREADS", "2")
    together, caller, done = threading.Barrier(2, timeout=30), threading.get_ident(), []

    def work(start, stop):
        together.wait()
        if threading.get_ident() == caller:
            raise KeyboardInterrupt
        time.sleep(0.1)
        done.append(start)

    with pytest.raises(KeyboardInterrupt):
        spread(work, 8, 8 * SHARE_BYTES)
    assert len(done) == 1


def test_the_default_follows_cpu_affinity(monkeypatch):
    monkeypatch.delenv("MMSTORE_THREADS", raising=False)
    allowed = os.sched_getaffinity(0)
    assert thread_count() == len(allowed)
    os.sched_setaffinity(0, [min(allowed)])
    try:
        assert thread_count() == 1
    finally:
        os.sched_setaffinity(0, allowed)


@pytest.mark.parametrize("setting", ["0", "-2", "many", "1.5"])
def test_a_bad_thread_count_is_refused(monkeypatch, setting):
    monkeypatch.setenv("MMSTORE_THREADS", setting)
    with pytest.raises(UnsupportedError, match="MMSTORE_THREADS"):
        thread_count()
