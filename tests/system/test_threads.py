"""The threads of one transfer, which hold raw addresses and so must never outlast it."""

import itertools
import signal
import threading
import time

import pytest

from mmstore.system.threads import parallel_for
from tests.streams import run_python


@pytest.mark.parametrize("cancel", [None, lambda: None], ids=["working", "waiting"])
@pytest.mark.parametrize("step", ["start", "join"])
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
