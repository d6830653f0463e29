"""The threads of one transfer, which hold raw addresses and so must never outlast it."""

import signal
import threading
import time

import pytest

from mmstore.memory.workers import run_all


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
            run_all(lambda: work, [1] if cancel else [1, 2], 1 if cancel else 2, cancel=cancel)
    finally:
        signal.signal(signal.SIGINT, before)
    assert finished


@pytest.mark.parametrize("cancel", [None, lambda: None], ids=["working", "waiting"])
def test_the_caller_does_the_work_if_no_thread_can_start(monkeypatch, cancel):
    def refuse(_):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    done = []
    run_all(lambda: done.append, range(5), 3, cancel=cancel)
    assert done == list(range(5))
