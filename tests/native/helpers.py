"""What the tests of the store share."""

import os
import subprocess
import sys
import textwrap
import traceback
import warnings
from pathlib import Path

import numpy as np

import mmstore as mm
from tests.systems import WINDOWS

ROOT = Path(__file__).parents[2]
PAGE = 4096


def noise(seed, *shape):
    """Return bytes that no other seed gives, so that a misplaced or stale one shows."""
    return np.random.default_rng(seed).integers(1, 256, shape, np.uint8)


def values(source, at=None):
    """Return the tensors of a store or a path as lists, without verifying them."""
    if isinstance(source, mm.Store):
        return {name: np.asarray(tensor).tolist() for name, tensor in source.items()}
    with mm.open(source, at=at) as store:
        return values(store)


def report(path):
    """Return the damaged and the unsealed names."""
    with mm.open(path) as store:
        found = store.verify()
    return found.damaged, found.unsealed


def write_at(file, data, offset):
    file.seek(offset)
    file.write(data)
    file.flush()


def flip(path, needle, offset=0):
    """Flip a bit of the one place in a file that has the bytes of the array `needle`."""
    data = Path(path).read_bytes()
    assert data.count(needle.tobytes()) == 1
    at = data.index(needle.tobytes()) + offset
    with open(path, "r+b") as file:
        write_at(file, bytes([data[at] ^ 1]), at)


def run_python(code, *arguments, expect=0):
    """Run `code` in a new interpreter that has `mm`, `np`, `os` and `sys`; return its output."""
    source = "import os, sys, numpy as np, mmstore as mm\n" + textwrap.dedent(code)
    command = [sys.executable, "-c", source, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT, timeout=240)
    assert (done.returncode, done.stderr) == (expect, "")
    return done.stdout


class Forked:
    """A forked process that runs `function(pause)`, where `pause()` waits for `resume()`."""

    def __init__(self, function):
        self._paused, reached = os.pipe()
        go, self._go = os.pipe()
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            self.pid = os.fork()
        if self.pid:
            os.close(reached)
            os.close(go)
            return

        def pause():
            os.write(reached, b".")
            assert os.read(go, 1), "the test has ended"

        try:
            os.close(self._go)
            function(pause)
            os._exit(0)
        except BaseException:
            os.write(2, traceback.format_exc().encode())
        finally:
            os._exit(1)

    def wait_for_pause(self):
        assert os.read(self._paused, 1), "the child failed"
        return self

    def resume(self):
        os.write(self._go, b".")
        return self

    def join(self, expect=0):
        status = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
        os.close(self._paused)
        os.close(self._go)
        assert status == expect

    def kill(self):
        os.kill(self.pid, 9)
        self.join(-9)


class Spawned:
    """The same in a new interpreter, which gets a pickled copy of what `function` refers to."""

    CODE = """
import pickle, sys
def pause():
    sys.stdout.buffer.write(b".")
    sys.stdout.flush()
    assert sys.stdin.buffer.read(1), "the test has ended"
pickle.load(sys.stdin.buffer)(pause)
"""

    def __init__(self, function):
        import cloudpickle

        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self._process = subprocess.Popen([sys.executable, "-c", self.CODE], cwd=ROOT, **pipes)
        self.pid = self._process.pid
        self._send(cloudpickle.dumps(function))

    def _send(self, data):
        self._process.stdin.write(data)
        self._process.stdin.flush()
        return self

    def wait_for_pause(self):
        assert self._process.stdout.read(1), "the child failed"
        return self

    def resume(self):
        return self._send(b".")

    def join(self, expect=0):
        with self._process:
            assert self._process.wait() == expect

    def kill(self):
        self._process.kill()
        self.join(1 if WINDOWS else -9)


Child = Spawned if WINDOWS else Forked
