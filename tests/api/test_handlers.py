"""A signal handler that saves, wherever it interrupts, succeeds or is refused. It never hangs."""

import faulthandler
import itertools
import os
import sys
import threading

import numpy as np
import pytest

import mmstore as mm

WAITING = ("locks.py", "atomic_file.py", "background.py", "staging.py", "threading.py", "commit.py")


@pytest.fixture(autouse=True)
def quick_and_bounded(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: None)
    yield
    faulthandler.cancel_dump_traceback_later()


def outcomes(work, handler, stride=11):
    """Run `work` again and again, each time with `handler` at a later point. Yield if it ran well.

    Python runs a handler as a function starts or a built-in one returns. Every such point is tried
    in the files that take locks, and one in `stride` elsewhere.
    """
    for count in itertools.count():
        every, chosen, outcome = itertools.count(), itertools.count(), []

        def watch(frame, event, _, count=count, every=every, chosen=chosen, outcome=outcome):
            is_tried = frame.f_code.co_filename.endswith(WAITING) or not next(every) % stride
            if event in ("call", "c_return") and is_tried and next(chosen) == count:
                try:
                    handler()
                    outcome.append(True)
                except mm.BusyError as error:
                    assert "signal handler" in str(error)
                    outcome.append(False)

        faulthandler.dump_traceback_later(60, exit=True, file=sys.__stderr__)  # if it hangs
        sys.setprofile(watch)
        try:
            work()
        finally:
            sys.setprofile(None)
        if not outcome:
            return
        yield outcome[0]


def state(value):
    return {"a": np.full(3, value), "b": np.full(3, value)}


def values(loaded):
    return {int(value) for name in "ab" for value in loaded[name]}


def test_a_save_in_the_middle_of_a_save_to_the_same_path(path):
    mm.save(state(0), path)
    seen = []
    for outcome in outcomes(lambda: mm.save(state(1), path), lambda: mm.save(state(2), path)):
        assert values(mm.load(path)) in ([{1}, {2}] if outcome else [{1}])
        assert os.listdir(path.parent) == [path.name]
        seen.append(outcome)
    assert 0 < seen.count(False) < seen.count(True)


def test_another_thread_still_waits_for_the_rename(path, monkeypatch):
    mm.save(state(0), path)
    other, rename = threading.Thread(target=mm.save, args=[state(2), path]), os.rename

    def slow_rename(*args, **options):
        if other.ident is None:
            other.start()
            other.join(0.2)
        rename(*args, **options)

    monkeypatch.setattr(os, "rename", slow_rename)
    mm.save(state(1), path)
    other.join()
    assert values(mm.load(path)) == {2}


@pytest.mark.parametrize("wait", [True, False])
def test_a_checkpoint_in_the_middle_of_another(tmp_path, wait):
    run, steps, last = mm.Checkpoints(tmp_path, keep=2), itertools.count(2, 2), [0]

    def work():
        last[0] = next(steps)
        run.save(last[0], state(last[0]), wait=wait)
        run.wait()

    def handler():
        run.save(last[0] + 1, state(last[0] + 1), wait=wait)

    for _ in outcomes(work, handler, 47):
        assert run.latest in (last[0], last[0] + 1)
        assert all(values(run.load(step)) == {step} for step in run.steps)
    assert last[0] > 100


@pytest.mark.parametrize("change", [lambda store: mm.save(state(2), store), mm.Store.flush])
def test_a_store_in_the_middle_of_a_change_does_not_report_a_failure(path, change):
    with mm.open(path, "w") as store:
        new = np.ones(2)
        store["x"] = new
        seen = set(outcomes(lambda: store.update(x=new), lambda: change(store), 3))
        assert seen == {False, True} and store.verify().ok
