import errno
import subprocess
import sys
import textwrap
import threading
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings

import mmstore as mm
from mmstore.system.file import File
from mmstore.testing import networks
from tests.checkpoints.support import file_of, get, resumed, state_at, steps_in
from tests.streams import run_python
from tests.systems import WINDOWS

FAILED = 120 if WINDOWS else 1  # the exit status


@pytest.fixture
def gate(monkeypatch):
    """Holds back a background save, before it has read any tensor, until it is set."""
    event, reserve = threading.Event(), File.reserve

    def held(*arguments):
        assert threading.current_thread() is threading.main_thread() or event.wait(60)
        reserve(*arguments)

    monkeypatch.setattr(File, "reserve", held)
    yield event
    event.set()


@pytest.fixture
def full_disk(monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(File, "reserve", refuse)


def awkward_state():
    torch = pytest.importorskip("torch")
    base = np.arange(3_000_000, dtype="float32")
    tied, raw = torch.arange(12.0).reshape(3, 4), np.arange(64, dtype="uint8")
    return {
        "large": base.copy(),
        "overlapping": [base[:100], base[50:200]],
        "mixed": [raw[3:20], raw[8:].view("int64")],
        "tied": [tied, tied.T, tied],
        "strided": base[1000:9000].reshape(80, 100)[::-2, ::3],
        "big-endian": np.arange(5, dtype=">i4"),
        "blocked": mm.repack(np.ones((2, 5, 3, 3), "float32"), "nChw8c"),
        "sparse": torch.eye(3).to_sparse(),
        "empty": np.ones((0, 3)),
        "history": [1.0, {"seen": {1}}, bytearray(b"ab")],
        "rng": np.random.default_rng(0),
    }


def test_the_saved_state_is_the_one_at_the_call(tmp_path, gate):
    state = awkward_state()
    mm.Checkpoints(tmp_path / "plain").save(1, state)
    with mm.Checkpoints(tmp_path / "run") as checkpoints:
        checkpoints.save(1, state, wait=False)
        for name in ("large", "strided", "big-endian", "blocked"):
            state[name][...] = 0
        for name in ("overlapping", "mixed", "tied"):
            state[name][1][...] = 0
        state["sparse"].values().zero_()
        state["history"][1]["seen"].add(2)
        state["history"][2][0] = 0
        state["history"].append(state["rng"].random())
        assert steps_in(tmp_path / "run") == []
        gate.set()
    assert get(file_of(tmp_path / "run", 1)) == get(file_of(tmp_path / "plain", 1))


@settings(max_examples=30)
@given(networks())
def test_a_background_save_writes_what_a_plain_one_does(tmp_path_factory, state):
    folders = [tmp_path_factory.mktemp("run") for _ in range(2)]
    for folder, wait in zip(folders, (True, False), strict=True):
        with mm.Checkpoints(folder) as checkpoints:
            checkpoints.save(1, state, wait=wait)
    assert get(file_of(folders[0], 1)) == get(file_of(folders[1], 1))


def test_the_buffers_are_reused_grown_and_freed(tmp_path):
    state = {"w": np.ones(16 << 20, "uint8")}
    tracemalloc.start()
    try:
        with mm.Checkpoints(tmp_path) as checkpoints:
            checkpoints.save(1, state_at(1), wait=False)
            checkpoints.save(2, state, wait=False)
            held = tracemalloc.get_traced_memory()[0]
            tracemalloc.clear_traces()
            checkpoints.save(3, state, wait=False)
            assert held > 16 << 20 and tracemalloc.get_traced_memory()[1] < 1 << 20
            checkpoints.save(4, {**state, "more": np.ones(1000)}, wait=False)
            assert tracemalloc.get_traced_memory()[0] > 16 << 20
        assert tracemalloc.get_traced_memory()[0] < 1 << 20
    finally:
        tracemalloc.stop()
    assert resumed(checkpoints, 1) == 1 and checkpoints.load()["more"].all()


def test_the_next_save_waits_for_the_one_in_flight_and_a_skipped_one_does_not(tmp_path, gate):
    checkpoints = mm.Checkpoints(tmp_path, every=2)
    checkpoints.save(2, state_at(2), wait=False)
    checkpoints.save(3, state_at(3), wait=False)
    second = threading.Thread(target=lambda: checkpoints.save(4, state_at(4), wait=False))
    second.start()
    second.join(0.2)
    assert second.is_alive()
    gate.set()
    second.join()
    assert [resumed(checkpoints, step) for step in checkpoints.steps] == [2, 4]


CALLS = {
    "save": lambda checkpoints: checkpoints.save(4, {}, wait=False),
    "skipped-save": lambda checkpoints: checkpoints.save(3, {}),
    "restore": resumed,
    "latest": lambda checkpoints: checkpoints.latest,
    "wait": mm.Checkpoints.wait,
    "close": mm.Checkpoints.close,
}


@pytest.mark.parametrize("call", CALLS)
def test_a_failure_is_raised_once_by_the_next_call(tmp_path, full_disk, call):
    checkpoints = mm.Checkpoints(tmp_path, every=2)
    checkpoints.save(2, state_at(2), wait=False)
    for thread in threading.enumerate():
        if thread.name == "mmstore-save":
            thread.join()
    with pytest.raises(OSError, match=r"(?s)No space.*background save of .*002.mms"):
        CALLS[call](checkpoints)
    checkpoints.close()
    assert checkpoints.steps == []


def test_another_run_is_refused_while_a_save_is_in_flight(tmp_path, gate):
    with mm.Checkpoints(tmp_path) as first:
        first.save(1, state_at(1), wait=False)
        with pytest.raises(mm.BusyError, match="another Checkpoints is saving"):
            mm.Checkpoints(tmp_path).save(1, state_at(2))
        gate.set()
    assert resumed(second := mm.Checkpoints(tmp_path)) == 1 and second.save(2, state_at(2))


def test_what_cannot_be_saved_is_refused_at_the_call(tmp_path):
    with pytest.raises(mm.UnsupportedError, match="'names'"):
        mm.Checkpoints(tmp_path).save(1, {"names": iter(["a"])}, wait=False)


def test_damage_in_a_mapped_source_gets_no_new_checksum(tmp_path, path):
    mm.save(state_at(1), path)
    path.write_bytes(path.read_bytes().replace(np.float32(1).tobytes() * 9, bytes(36), 1))
    with mm.open(path) as store, pytest.raises(mm.CorruptError):
        mm.Checkpoints(tmp_path).save(1, {"w": store["w"]}, wait=False)


SLOW = """
        import atexit, os, signal, sys, time, numpy as np, mmstore as mm
        from mmstore.system.file import File
        reserve = File.reserve
        File.reserve = lambda *arguments: (time.sleep(0.3), reserve(*arguments))
        checkpoints = mm.Checkpoints(sys.argv[1])
        state = lambda step: {"w": np.full(5000, step, "float32"), "step": step}
"""


def test_a_normal_exit_waits_even_for_a_save_begun_while_exiting(tmp_path):
    code = """
        checkpoints.save(1, state(1), wait=False)
        atexit.register(checkpoints.save, 2, state(2), wait=False)
    """
    done = run_python(SLOW + code, tmp_path)
    assert (done.returncode, done.stderr, steps_in(tmp_path)) == (0, "", [1, 2])


def test_a_failure_that_nobody_asked_for_is_shown_at_exit(tmp_path):
    code = """
        reserve = lambda *_: os.stat("/no/such/disk")
        checkpoints.save(1, state(1), wait=False)
        del checkpoints
        atexit.register(print, "handled")
        log = open(sys.argv[1] + "/log", "w")
        log.write("buffered")
    """
    done = run_python(SLOW + code, tmp_path)
    shown = done.stderr
    assert (done.returncode, done.stdout) == (FAILED, "handled\n")
    assert (tmp_path / "log").read_text() == "buffered"
    assert "a checkpoint was not saved" in shown and "/no/such/disk" in shown and "001.mms" in shown


def test_a_failure_in_a_spawned_worker_or_an_exit_handler_reaches_the_exit_status(tmp_path):
    code = """
        import multiprocessing
        reserve = lambda *_: os.stat("/no/such/disk")
        def save():
            checkpoints.save(1, state(1), wait=False)
        if __name__ == "__main__":
            (worker := multiprocessing.get_context("spawn").Process(target=save)).start()
            worker.join()
            print(worker.exitcode)
            atexit.register(save)
    """
    (script := tmp_path / "script.py").write_text(textwrap.dedent(SLOW + code))
    done = subprocess.run([sys.executable, script, tmp_path], capture_output=True, text=True)
    assert (done.returncode, int(done.stdout)) == (FAILED, FAILED)


@pytest.mark.posix
def test_a_failure_in_a_worker_or_an_exit_handler_reaches_the_exit_status(tmp_path):
    code = """
        import multiprocessing
        reserve = lambda *_: os.stat("/no/such/disk")
        save = lambda: checkpoints.save(1, state(1), wait=False)
        (worker := multiprocessing.get_context("fork").Process(target=save)).start()
        worker.join()
        print(worker.exitcode)
        atexit.register(save)
    """
    done = run_python(SLOW + code, tmp_path)
    assert (done.returncode, done.stdout) == (1, "1\n")


@pytest.mark.posix
def test_ctrl_c_in_a_wait_leaves_the_save_in_flight(tmp_path):
    code = """
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        checkpoints.save(1, state(1), wait=False)
        try:
            signal.setitimer(signal.ITIMER_REAL, 0.05)
            checkpoints.wait()
            time.sleep(60)
        except KeyboardInterrupt:
            checkpoints.save(2, state(2), wait=False)
    """
    assert run_python(SLOW + code, tmp_path).stderr == ""
    assert [resumed(mm.Checkpoints(tmp_path), step) for step in (1, 2)] == [1, 2]


@pytest.mark.posix
def test_a_forked_child_neither_waits_for_nor_spoils_the_save_of_its_parent(tmp_path):
    code = """
        checkpoints.save(1, state(1), wait=False)
        if not os.fork():
            checkpoints.save(2, state(2), wait=False)
            sys.exit()
        checkpoints.close()
        assert os.wait()[1] == 0
    """
    done = run_python(
        "\n        import warnings; warnings.simplefilter('ignore')" + SLOW + code, tmp_path
    )
    assert (done.returncode, done.stderr) == (0, "")
    assert [resumed(mm.Checkpoints(tmp_path), step) for step in (1, 2)] == [1, 2]
