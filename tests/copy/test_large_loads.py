"""Loads of several chunks, beside other programs and threads."""

import gc
import threading
from pathlib import Path

import numpy as np
import pytest

import mmstore as mm
from mmstore.system.file import File
from tests.systems import LINUX_BACK_END

RANDOM = np.random.default_rng(0)
SIZES = (5, 9_000_001, 77, 600_000, 33_000, 12 << 20)
FEW = {str(n): RANDOM.integers(1, 256, n, np.uint8) for n in SIZES}
MANY = FEW | {f"tiny{n}": RANDOM.integers(1, 256, n, np.uint8) for n in range(1, 400)}


def blank(state):
    return {name: np.zeros_like(array) for name, array in state.items()}


def same(found, expected):
    return all(np.array_equal(found[name], array) for name, array in expected.items())


def during_a_read(monkeypatch, call):
    read, calls = File.read_into, [call]

    def interrupted(file, out, offset):
        if offset > 4 << 20 and len(out) > 1 << 16 and calls:
            calls.pop()()
        read(file, out, offset)

    monkeypatch.setenv("MMSTORE_THREADS", "1")
    monkeypatch.setattr(File, "read_into", interrupted)
    return calls


@pytest.mark.parametrize("state", [FEW, MANY], ids=["few", "many"])
def test_a_load_gives_the_values_and_finds_damage(path, state):
    mm.save(state, path, sync=False)
    data = path.read_bytes()
    for verify in (True, False):
        assert same(mm.load(path, verify=verify), state)
        assert same(mm.load(path, into=blank(state), verify=verify), state)
    for name in ("77", "600000", "9000001"):
        damaged = bytearray(data)
        damaged[data.index(state[name][-50:].tobytes()) + 49] ^= 1
        path.write_bytes(damaged)
        for target in (None, untouched := blank(state)):
            with pytest.raises(mm.CorruptError, match=f"for '{name}'\\."):
                mm.load(path, into=target)
        assert same(untouched, blank(state))
    assert not LINUX_BACK_END or str(path) not in Path("/proc/self/maps").read_text()


def test_no_writer_waits_for_a_load_that_has_stopped(path, monkeypatch):
    def write():
        mm.open(path, "r+").close()
        mm.save({"new": np.ones(1)}, path)

    mm.save(FEW, path, sync=False)
    calls = during_a_read(monkeypatch, write)
    assert same(mm.load(path), FEW) and not calls
    assert list(mm.load(path)) == ["new"]


def test_a_file_that_is_truncated_during_a_load_is_an_error_and_no_crash(path, monkeypatch):
    mm.save(FEW, path, sync=False)
    during_a_read(monkeypatch, lambda: path.write_bytes(b""))
    with pytest.raises(mm.CorruptError, match="cut short"):
        mm.load(path)


def test_the_collector_is_left_alone(path, monkeypatch):
    for name in ("set_threshold", "disable", "freeze"):
        monkeypatch.delattr(gc, name)
    mm.save(MANY, path)
    assert same(mm.load(path, into=blank(MANY)), MANY)


@pytest.mark.parametrize("limit", [1, 2])
def test_one_setting_bounds_the_threads(path, monkeypatch, limit):
    counts, start = [0], threading.Thread.start

    def counted(thread):
        start(thread)
        counts.append(sum(t.name == "mmstore-io" for t in {thread, *threading.enumerate()}))

    monkeypatch.setenv("MMSTORE_THREADS", str(limit))
    monkeypatch.setattr(threading.Thread, "start", counted)
    state = {"large": np.ones(64 << 20, np.uint8)}
    for file in (path, f"memory://threads/{limit}.mms"):
        for options in ({}, {"dtype": {"*": "int16"}}):
            mm.save(state, file, **options)
            assert same(mm.load(file), state) and same(mm.load(file, into=blank(state)), state)
    assert max(counts) == limit - 1


@pytest.mark.parametrize("text", ["0", "-1", "many"])
def test_a_bad_setting_is_named(path, monkeypatch, text):
    monkeypatch.setenv("MMSTORE_THREADS", text)
    with pytest.raises(mm.UnsupportedError, match="MMSTORE_THREADS"):
        mm.save(FEW, path)
