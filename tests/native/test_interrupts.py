"""An interrupt anywhere in a change never makes a later change vanish."""

import itertools
import os
import signal
import sys
from pathlib import Path

import numpy as np
import pytest

import mmstore as mm

PACKAGE = str(Path(mm.__file__).parent)


def in_a_transaction(store):
    with store.transaction():
        store["b"] = np.ones(2)


CHANGES = {
    "set": lambda store: store.update(b=np.ones(2)),
    "append": lambda store: store.append("a", np.ones(1)),
    "in place": lambda store: store["a"].__setitem__(1, 5),
    "rollback": lambda store: store.rollback("s"),
    "compact": lambda store: store.compact(),
    "transaction": in_a_transaction,
}


def interrupted(change, store, count, interrupt):
    """Call `interrupt` where mmstore enters its function number `count`, if it gets that far."""
    calls, reached = itertools.count(), []

    def watch(frame, event, _):
        code = frame.f_code
        # Python drops what a finalizer raises, and a generator may be running one.
        is_final = code.co_name in ("close", "unmap", "__del__")
        ours = code.co_filename.startswith(PACKAGE) and not is_final
        if event == "call" and ours and not code.co_flags & 0x20 and next(calls) == count:
            reached.append(True)
            interrupt()

    sys.setprofile(watch)
    try:
        change(store)
    except KeyboardInterrupt:
        pass
    finally:
        sys.setprofile(None)
    return bool(reached)


def raise_at_once():
    raise KeyboardInterrupt


def ctrl_c():
    signal.getsignal(signal.SIGINT)(signal.SIGINT, None)


@pytest.fixture(autouse=True)
def default_handler():
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    assert signal.signal(signal.SIGINT, before) is signal.default_int_handler


@pytest.mark.parametrize("interrupt", [ctrl_c, raise_at_once])
@pytest.mark.parametrize("name", CHANGES)
def test_a_change_after_an_interrupt_is_kept_or_refused(name, interrupt, path, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: None)
    for count in itertools.count():
        with mm.open(path, "w") as store:
            store["a"] = np.zeros(2)
            store.snapshot("s")
            reached = interrupted(CHANGES[name], store, count, interrupt)
            try:
                store["later"] = np.ones(1)
                store["a"][0] = 7
            except (OSError, mm.UnsupportedError):
                assert interrupt is not ctrl_c, count
                continue
        loaded = mm.load(path)
        assert "later" in loaded and loaded["a"][0] == 7, count
        if not reached:
            break
    assert count > 20


def test_a_change_from_a_signal_handler_is_refused_and_harms_nothing(path):
    refusals = []

    def save_now():
        try:
            store["handler"] = np.ones(1)
        except (mm.BusyError, OSError):
            refusals.append(count)

    for count in range(0, 150, 3):
        with mm.open(path, "w") as store:
            reached = interrupted(CHANGES["set"], store, count, save_now)
        assert set(mm.load(path)) == {"b"} | (
            {"handler"} if reached and count not in refusals else set()
        )
    assert refusals
