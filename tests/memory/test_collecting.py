"""The cycle collector is paused only briefly, and only in the process that paused it."""

import gc
import io
import threading

import numpy as np
import pytest

import mmstore as mm
from mmstore.api import loading, transfers
from tests.networks.support import run_python

USUAL = gc.get_threshold()


def is_collecting():
    """Return whether a few thousand cycles are enough to have the first of them freed."""
    freed = []

    class Cycle:
        def __del__(self):
            freed.append(True)

    for _ in range(3 * USUAL[0]):
        cycle = Cycle()
        cycle.itself = cycle
    return bool(freed)


@pytest.fixture(autouse=True)
def usual_settings():
    yield
    gc.enable()
    gc.set_threshold(*USUAL)


def watching(monkeypatch, module, name):
    """Return a list that says, for each call of a step, whether garbage was being collected."""
    step, seen = getattr(module, name), []
    monkeypatch.setattr(module, name, lambda *a, **k: seen.append(is_collecting()) or step(*a, **k))
    return seen


class Running:
    """An object whose `code` runs when it gives or takes its state."""

    def __init__(self, code):
        self.code = code

    def state_dict(self):
        self.code()
        return {}

    def load_state_dict(self, state):
        self.code()


@pytest.mark.parametrize(("floats", "collects"), [(10, False), (100_000, True)])
def test_only_a_small_file_is_moved_without_it(path, floats, collects, monkeypatch):
    monkeypatch.setattr(transfers, "BRIEF", 100_000)
    monkeypatch.setattr(loading, "BRIEF", 100_000)
    saves, loads = watching(monkeypatch, transfers, "write"), watching(monkeypatch, loading, "fill")
    mm.save(state := [np.ones(floats)], path)
    mm.load(path, into=state)
    assert saves == loads == [collects] and is_collecting()


def test_a_channel_is_never_waited_for_without_it(monkeypatch):
    saves, loads = watching(monkeypatch, transfers, "write"), watching(monkeypatch, loading, "fill")
    mm.save(state := [np.ones(3)], channel := io.BytesIO())
    mm.load(io.BytesIO(channel.getvalue()), into=state)
    assert saves == loads == [True]


def test_a_large_save_does_not_turn_it_on_for_one_who_turned_it_off(path, monkeypatch):
    monkeypatch.setattr(transfers, "BRIEF", 0)
    gc.disable()
    mm.save([np.ones(3)], path)
    assert not gc.isenabled()


@pytest.mark.parametrize("threshold", [0, 50_000, 10**9])
@pytest.mark.parametrize("call", [mm.save, lambda state, path: mm.load(path, into=state)])
def test_settings_that_are_made_during_a_pause_stay(path, call, threshold):
    mm.save(Running(int), path)
    call(Running(lambda: (gc.disable(), gc.set_threshold(threshold))), path)
    assert not gc.isenabled() and gc.get_threshold() == (threshold, *USUAL[1:])


def test_it_can_be_turned_off_while_another_thread_saves(path):
    turns = threading.Barrier(2, timeout=60)
    state = Running(lambda: (turns.wait(), turns.wait()))
    (saver := threading.Thread(target=mm.save, args=[state, path])).start()
    turns.wait()
    gc.disable()
    turns.wait()
    saver.join()
    assert not gc.isenabled() and gc.get_threshold() == USUAL


def test_an_exception_ends_the_pause(path):
    with pytest.raises(ZeroDivisionError):
        mm.save(Running(lambda: 1 / 0), path)
    assert is_collecting() and gc.get_threshold() == USUAL


FORK_DURING_A_SAVE = """
import gc, io, os, threading
import mmstore as mm

usual = gc.get_threshold()
inside, forked = threading.Event(), threading.Event()

class Slow:
    def state_dict(self):
        inside.set()
        forked.wait()
        return {}

    def load_state_dict(self, state): ...

threading.Thread(target=mm.save, args=[Slow(), io.BytesIO()]).start()
inside.wait()
if not (child := os.fork()):
    os._exit(gc.get_threshold() == usual)
print(gc.get_threshold() == usual, os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
forked.set()
"""


def test_a_child_forked_during_another_threads_save_collects():
    assert run_python(FORK_DURING_A_SAVE).split() == ["False", "1"]
