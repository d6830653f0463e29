"""The cycle collector is paused only briefly, and only in the process that paused it."""

import gc
import io

import numpy as np
import pytest

import mmstore as mm
from mmstore.api import transfers
from tests.networks.support import run_python


def watching(monkeypatch, name):
    """Return a list that says, for each call of a step, whether the collector was on."""
    step, seen = getattr(transfers, name), []
    monkeypatch.setattr(
        transfers, name, lambda *a, **k: seen.append(gc.isenabled()) or step(*a, **k)
    )
    return seen


@pytest.mark.parametrize(("floats", "collects"), [(10, False), (100_000, True)])
def test_only_a_small_file_is_moved_without_it(path, floats, collects, monkeypatch):
    monkeypatch.setattr(transfers, "BRIEF", 100_000)
    saves, loads = watching(monkeypatch, "write"), watching(monkeypatch, "fill")
    mm.save(state := [np.ones(floats)], path)
    mm.load(path, into=state)
    assert saves == loads == [collects] and gc.isenabled()


def test_a_channel_is_never_waited_for_without_it(monkeypatch):
    saves, loads = watching(monkeypatch, "write"), watching(monkeypatch, "fill")
    mm.save(state := [np.ones(3)], channel := io.BytesIO())
    mm.load(io.BytesIO(channel.getvalue()), into=state)
    assert saves == loads == [True]


def test_a_large_save_does_not_turn_it_on_for_one_who_turned_it_off(path, monkeypatch):
    monkeypatch.setattr(transfers, "BRIEF", 0)
    try:
        gc.disable()
        mm.save([np.ones(3)], path)
        assert not gc.isenabled()
    finally:
        gc.enable()


FORK_DURING_A_SAVE = """
import gc, io, os, threading
import mmstore as mm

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
    os._exit(gc.isenabled())
print(gc.isenabled(), os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
forked.set()
"""


def test_a_child_forked_during_another_threads_save_collects():
    assert run_python(FORK_DURING_A_SAVE).split() == ["False", "1"]
