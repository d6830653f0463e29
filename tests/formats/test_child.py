"""The child process that runs a C library: its channel, its limit of time, and its end."""

import os
import subprocess
import sys
import time

import pytest

from mmstore.system.child import Child

PROGRAM = """
import os, re
def main(channel, allow):
    while True:
        request = channel.receive()
        allow(0.25, 256 << 20)
        if request == "loop":
            re.match("(a|aa)*b", "a" * 99)  # which never lets go of the GIL
        elif request == "crash":
            os.abort()
        elif request == "ask":
            channel.send(None)
            request = channel.receive()
        elif request == "allocate":
            try:
                request = len(bytearray(400 << 20))
            except MemoryError:
                request = "refused"
        print("noise", flush=True)
        allow(0, 0)
        channel.send(request)
"""


@pytest.fixture
def program(tmp_path):
    (path := tmp_path / "program.py").write_text(PROGRAM)
    return str(path)


def test_bytes_pass_unchanged_whatever_is_printed_and_however_slow_the_host(program, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("print('hello', flush=True)")
    child = Child(program, {"PYTHONPATH": str(tmp_path)})
    child.send("ask")
    child.receive()
    time.sleep(1.5)
    child.send(data := bytes(range(256)) * 10_000 + b"\r\n\x1a")
    assert child.receive() == data


@pytest.mark.parametrize("fault", ["loop", "crash"])
def test_a_child_that_loops_or_crashes_has_gone(program, fault):
    child = Child(program, {})
    child.send(fault)
    with pytest.raises(EOFError):
        child.receive()
    child._process.wait()
    with pytest.raises(EOFError):
        child.send("more")


@pytest.mark.skipif(sys.platform != "linux", reason="neither macOS nor Wine enforces the limit")
def test_memory_is_limited(program):
    child = Child(program, {})
    child.send("allocate")
    assert child.receive() == "refused"


def test_a_child_ends_with_a_host_that_is_killed(program, tmp_path):
    ended = tmp_path / "ended"
    with open(program, "a") as file:
        file.write(f"import atexit; atexit.register(os.mkdir, {str(ended)!r})")
    code = (
        "import runpy, sys; child = runpy.run_path(sys.argv[1])['Child'](sys.argv[2], {}); "
        "print(flush=True); input()"
    )
    command = [sys.executable, "-c", code, sys.modules[Child.__module__].__file__, program]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as host:
        assert host.stdout.readline() and not ended.exists()
        host.kill()
    deadline = time.monotonic() + 30
    while not os.path.exists(ended):
        assert time.monotonic() < deadline
        time.sleep(0.02)
