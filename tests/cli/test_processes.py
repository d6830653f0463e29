"""What only a real process shows: pipes, terminals, signals, imports and memory."""

import functools
import io
import json
import os
import signal
import subprocess
import sys
from contextlib import redirect_stderr, redirect_stdout, suppress

import numpy as np
import pytest

import mmstore as mm
from mmstore import progress
from mmstore.cli._main import run
from tests.bits import assert_same, noise
from tests.formats.optional import HAS_TORCH, torch
from tests.streams import run_python
from tests.systems import WINDOWS

MMSTORE = [sys.executable, "-m", "mmstore"]
PIPES = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
STATE = {"w": noise((300, 300)), "step": 3}


@pytest.fixture(autouse=True)
def source(cli):
    mm.save(STATE, "a.mms")


def on_a_terminal(command, **environment):
    ours, theirs = os.openpty()
    env = {k: v for k, v in os.environ.items() if k != "NO_COLOR"} | {"TERM": "xterm"}
    streams = dict.fromkeys(["stdin", "stdout", "stderr"], theirs)
    with subprocess.Popen(command, env=env | environment, **streams) as process:
        os.close(theirs)
        text = b""
        with suppress(OSError):  # how Linux says that the other end has closed
            while piece := os.read(ours, 1 << 16):
                text += piece
    os.close(ours)
    return process.returncode, text.decode()


def test_a_file_goes_through_pipes_and_redirections():
    with open("a.mms", "rb") as file:
        first = subprocess.Popen(
            [*MMSTORE, "convert", "-", "-"], stdin=file, stdout=subprocess.PIPE
        )
    with first, open("b.mms", "wb") as file:
        command = [*MMSTORE, "convert", "-", "-" if WINDOWS else "/dev/stdout"]
        second = subprocess.run(command, stdin=first.stdout, stdout=file, stderr=subprocess.PIPE)
    assert (first.returncode, second.returncode, second.stderr) == (0, 0, b"")
    assert_same(mm.load("b.mms"), STATE)


def test_a_piped_store_keeps_its_snapshots(cli, monkeypatch):
    with mm.open("a.mms", "r+") as store:
        store.snapshot("best")
    command = [
        sys.executable,
        "-c",
        "import sys; sys.stdout.buffer.write(open('a.mms', 'rb').read())",
    ]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as cat:
        monkeypatch.setattr(sys, "stdin", cat.stdout)
        assert cli("verify", "-", "--json").json["snapshots"] == ["best"]


def test_a_closed_pipe_ends_the_command_quietly():
    with subprocess.Popen([*MMSTORE, "convert", "a.mms", "-"], **PIPES) as process:
        process.stdout.read(10)
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 141)


def test_text_for_a_reader_that_has_gone_ends_the_command_quietly():
    out, into = os.pipe()
    os.close(out)
    with open(into, "wb") as pipe:
        command = [*MMSTORE, "verify", "a.mms", "a.mms"]
        result = subprocess.run(command, stdout=pipe, stderr=subprocess.PIPE)
    assert (result.stderr, result.returncode) == (b"", 141)


def test_the_null_device_is_no_terminal_and_not_standard_output():
    result = subprocess.run([*MMSTORE, "convert", "a.mms", "-"], stdout=subprocess.DEVNULL)
    assert result.returncode == 0
    null = "NUL" if WINDOWS else os.devnull
    result = subprocess.run([*MMSTORE, "convert", "a.mms", null, "--json"], **PIPES)
    assert (result.stderr, json.loads(result.stdout)["tensors"]) == (b"", 1)


@pytest.mark.windows
def test_no_file_is_written_to_the_console(cli):
    assert "CON" in cli("convert", "a.mms", "CON").error  # a terminal, or there is none to open
    assert os.listdir() == ["a.mms"]


def test_wildcards_are_expanded_where_the_shell_does_not(cli):
    mm.save(STATE, "[b].mms")
    if WINDOWS:
        assert cli("verify", "*.mms").out == cli("verify", "[b].mms", "a.mms").out != ""
        assert cli("verify", "[b]*").out == cli("verify", "[b].mms").out
    else:
        assert "No such file" in cli("verify", "*.mms").error


@pytest.mark.parametrize(
    "line",
    [
        "info 重.mms",
        "show 重.mms",
        "diff 重.mms a.mms",
        "verify 重.mms",
        "info 重.mms --json",
        "info 重",
    ],
)
def test_what_the_code_page_lacks_is_spelled_out(line):
    mm.save({"é": {"重": np.arange(99.0)}}, "重.mms")
    stream = io.TextIOWrapper(io.BytesIO(), "cp1252", write_through=True)
    with redirect_stdout(stream), redirect_stderr(stream):
        assert run(line.split()) == {"diff 重.mms a.mms": 1, "info 重": 2}.get(line, 0)
    text = stream.buffer.getvalue().decode("cp1252")
    assert "\\u91cd" in text and "?" not in text
    if "--json" in line:
        assert json.loads(text)["file"] == "重.mms"


@pytest.mark.posix
def test_a_closed_standard_error_changes_no_answer():
    for file, status in (("a.mms", 0), ("missing.mms", 2)):
        command = ["sh", "-c", '"$@" 2>&-', "sh", *MMSTORE, "verify", file, "--json"]
        result = subprocess.run(command, **PIPES)
        assert (result.returncode, result.stdout[:1]) == (status, b"" if status else b"{")


def test_a_closed_standard_output_is_refused_before_any_work(cli):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "stdout", None)
        assert "standard output is closed" in cli("convert", "a.mms", "b.mms").error
    assert os.listdir() == ["a.mms"]


@pytest.mark.posix
def test_ctrl_c_gives_one_line_and_no_file():
    command = [*MMSTORE, "convert", "-", "b.mms"]
    heed = functools.partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # a background job won't
    with subprocess.Popen(command, stdin=subprocess.PIPE, preexec_fn=heed, **PIPES) as process:
        with open("a.mms", "rb") as file:  # more than a pipe holds, so it has started to read
            process.stdin.write(file.read(200_000))
        process.stdin.flush()
        process.send_signal(signal.SIGINT)
        process.stdin.close()
        assert (process.stderr.read(), process.wait()) == (b"mmstore: error: interrupted\n", 130)
    assert os.listdir() == ["a.mms"]


@pytest.mark.posix
def test_a_terminal_gets_colour_and_a_bar_and_never_a_file():
    code = """if True:
        import threading
        from mmstore.cli import _main, _terminal, _verify
        shown, show, report = threading.Event(), _terminal._Bar.show, _verify.read_slots
        _terminal._Bar.show = lambda bar: (show(bar), shown.set())
        _verify.read_slots = lambda local: shown.wait() and report(local)  # work that is long
        for line in ("verify a.mms", "convert a.mms -", "convert a.mms /dev/stderr", "info -"):
            print("status", _main.run(line.split()))
    """
    _, text = on_a_terminal([sys.executable, "-c", code])
    assert "Verifying" in text and "360.0/360.0 kB" in text and "\x1b[1;32mok\x1b[0m" in text
    assert text.count("is a terminal") == 2 and "pipe or redirect" in text
    assert text.count("status 2") == 3 and "MMS" not in text


@pytest.mark.parametrize(
    ("files", "slow"),
    [
        (f"b.mms b.safetensors b.npz {'b.pt' * HAS_TORCH} b.params b.tf", ""),
        ("b.zarr", "ml_dtypes zarr"),
        ("scalar.mms", "ml_dtypes"),
    ],
)
def test_info_lists_bfloat16_the_same_without_slow_imports(cli, files, slow):
    state = {"w": noise((3, 2), "bfloat16")}
    for file in files.split():
        if file == "b.pt":
            torch.save({"w": torch.ones(3, 2, dtype=torch.bfloat16), "type": torch.bfloat16}, file)
        elif file.endswith(".mms"):
            value = state["w"][0, 0] if file == "scalar.mms" else state["w"].dtype
            mm.save(state | {"f": noise(3, "float8_e5m2"), "value": value}, file)
        else:
            mm.save(state, file, format="tensorflow" if file == "b.tf" else None)
    code = """
        import contextlib, sys, mmstore.cli
        for file in sys.argv[1:]:
            sys.argv = ["mmstore", "info", file]
            with contextlib.suppress(SystemExit):
                mmstore.cli.main()
        print(*sorted({"ml_dtypes", "numba", "torch", "zarr"} & set(sys.modules)))
    """
    expected = "".join(cli("info", file).out for file in files.split())
    assert expected.count("(3, 2)  bfloat16") == len(files.split())
    result = run_python(code, *files.split())
    assert (result.stderr, result.stdout) == ("", f"{expected}{slow}\n")


@pytest.mark.skipif(sys.platform != "linux", reason="it reads its peak of memory from /proc")
def test_a_large_tensor_is_streamed():
    with mm.open("big.mms", "w") as store:
        store.create("x", mm.Desc((12_000, 8_000)))  # 384 MB
    code = """
        import sys
        from mmstore.cli._main import run, share_one_heap
        share_one_heap()
        for line in ("verify big.mms", "convert big.mms o.safetensors", "diff big.mms big.mms",
                     "show big.mms", "compact big.mms"):
            assert run(line.split()) == 0
            peak = open("/proc/self/status").read().split("VmHWM:")[1].split()[0]
            print(line.split()[0], int(peak) >> 10, file=sys.stderr)
    """
    result = run_python(code)
    for name in ("big.mms", "o.safetensors"):
        os.remove(name)
    peaks = dict(line.split() for line in result.stderr.splitlines())
    assert len(peaks) == 5 and max(map(int, peaks.values())) < 300, peaks


@pytest.mark.parametrize(
    "line", ["verify a.mms", "show a.mms", "diff a.mms a.mms", "compact a.mms", "convert a.mms o"]
)
def test_progress_adds_up_to_what_was_announced(cli, line):
    stages = []

    class Listener:
        def begin(self, title, nbytes):
            stages.append([nbytes, 0])

        def advance(self, nbytes):
            stages[-1][1] += nbytes

    with progress.reporting_to(Listener()):
        assert cli(*line.split()).status == 0
    assert max(stages)[0] >= STATE["w"].nbytes and all(total == done for total, done in stages)
