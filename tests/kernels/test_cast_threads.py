import threading
import time

import pytest

from mmstore.kernels.cpu.executor import spread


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
