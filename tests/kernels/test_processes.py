"""Kernels under threads, forks, shutdown, other CPUs and awkward installations."""

import os
import platform
import shutil
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import mmstore
from mmstore import Desc
from mmstore.kernels.cpu import prepare

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="counts threads in /proc")
on_x86 = pytest.mark.skipif(
    platform.machine() not in ("x86_64", "AMD64"), reason="names x86 instruction sets"
)

PRELUDE = """
import os, signal, sys, threading
import numpy as np
from mmstore import Desc
from mmstore.kernels.cpu import prepare
from mmstore.system import backend

type(backend).cpu_count = lambda _: 8  # so that MMSTORE_THREADS is the bound

def repack(values, dtype, layout):
    target = Desc(values.shape, dtype, layout)
    dst = np.empty(target.nbytes, np.uint8)
    prepare(Desc(values.shape, values.dtype), target)(values.ravel().view(np.uint8), dst)
    return dst.view(target.dtype)

def transposes(side=1024):
    values = np.arange(side * side, dtype=np.float32).reshape(side, side)
    return np.array_equal(repack(values, "float32", "ba"), values.T.ravel())

def threads():
    return len(os.listdir("/proc/self/task"))

def in_child(check):
    if (child := os.fork()) == 0:
        signal.alarm(60)
        os._exit(0 if check() else 1)
    return os.waitpid(child, 0)[1] == 0
"""


def run(code, cwd=None, **settings):
    env = {**os.environ, "MMSTORE_THREADS": "3", **settings}
    command = [sys.executable, "-W", "ignore", "-c", PRELUDE + textwrap.dedent(code)]
    result = subprocess.run(command, env=env, cwd=cwd, capture_output=True, text=True, timeout=200)
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout.split()


@pytest.fixture
def install(tmp_path):
    """A copy of the package, which a process that starts in the returned directory imports."""
    skip = shutil.ignore_patterns("__pycache__")
    shutil.copytree(Path(mmstore.__file__).parent, tmp_path / "mmstore", ignore=skip)
    return tmp_path


def test_threads_share_a_plan(three_threads):

    def work(seed):
        values = np.random.default_rng(seed).random((1024, 1040), np.float32)
        target = np.empty((1040, 1024), np.float32)
        plan = prepare(Desc(values.shape), Desc(values.shape, layout="ba"))
        plan(values.ravel().view(np.uint8), target.ravel().view(np.uint8))
        return np.array_equal(target, values.T)

    with ThreadPoolExecutor(6) as callers:
        assert all(callers.map(work, range(36)))


@on_linux
def test_a_child_forked_while_the_pool_is_busy_gets_a_pool_of_its_own():
    code = """
    def keep_busy():
        while not stop.is_set():
            results.append(transposes())

    stop, results = threading.Event(), [transposes()]
    (busy := threading.Thread(target=keep_busy)).start()
    print(all(in_child(lambda: transposes() and threads() == 3) for _ in range(15)))
    stop.set()
    busy.join()
    print(all(results))
    """
    assert run(code) == ["True", "True"]


@on_linux
@pytest.mark.parametrize("limit", [1, 3])
def test_the_one_setting_bounds_the_threads_of_repacks_and_batches(limit):
    code = """
    import mmstore

    def start(thread, start=threading.Thread.start):
        started.append(thread)
        start(thread)

    started, threading.Thread.start = [], start
    values = np.ones((2048, 1024), np.float32)
    before = threads()
    transposes()
    list(mmstore.batches(values, size=1024, layout="ba"))
    print(threads() - before)
    repack(values, "float8_e4m3fn", "ba")  # no kernel has this cast
    print(len(started))
    """
    found = run(code, MMSTORE_THREADS=str(limit), NUMBA_NUM_THREADS="2", OPENBLAS_NUM_THREADS="1")
    assert found == [str(limit - 1)] * 2


@on_linux
def test_workers_need_a_quarter_of_the_stack_that_macos_gives_them():
    code = """
    import ctypes
    values = np.random.default_rng(0).integers(0, 256, (2048, 2048), np.uint8)  # the largest tiles
    libc, settings, before = ctypes.CDLL(None), ctypes.create_string_buffer(256), threads()
    libc.pthread_attr_init(settings)
    print(libc.pthread_attr_setstacksize(settings, ctypes.c_size_t(128 << 10)))
    libc.pthread_setattr_default_np(settings)
    print(all(np.array_equal(repack(values, "u1", "ba"), values.T.ravel()) for _ in range(20)))
    print(threads() - before)
    """
    assert run(code, OPENBLAS_NUM_THREADS="1") == ["0", "True", "2"]


@on_linux
def test_a_repack_goes_on_if_no_thread_can_be_started():
    code = """
    import ctypes
    transposes(4)
    libc, settings, before = ctypes.CDLL(None), ctypes.create_string_buffer(256), threads()
    libc.pthread_attr_init(settings)
    libc.pthread_attr_setstacksize(settings, ctypes.c_size_t(1 << 60))
    libc.pthread_setattr_default_np(settings)
    print(transposes(), transposes(), threads() - before)
    """
    assert run(code) == ["True", "True", "0"]


@pytest.mark.posix
def test_an_interrupt_leaves_no_thread_writing():
    code = """
    import time
    values, dst = np.ones(1 << 23, np.uint8), np.empty(1 << 23, np.uint8)
    plan = prepare(Desc((1024, 2048)), Desc((1024, 2048), layout="ba"))
    plan(values, dst)
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    for _ in range(10):
        try:
            signal.setitimer(signal.ITIMER_REAL, 0.003)
            while True:
                plan(values, dst)
        except KeyboardInterrupt:
            dst[:] = 0
        time.sleep(0.002)
        assert not dst.any()
    print(transposes())
    """
    assert run(code) == ["True"]


@on_linux
def test_a_signal_that_the_program_blocks_waits_for_it():
    code = """
    signal.pthread_sigmask(signal.SIG_SETMASK, [signal.SIGUSR1])
    print(transposes(), threads())
    print(signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM]) == {signal.SIGUSR1})
    os.kill(os.getpid(), signal.SIGTERM)
    print(signal.sigwait([signal.SIGTERM]) == signal.SIGTERM)
    """
    assert run(code, OPENBLAS_NUM_THREADS="1") == ["True", "3", "True", "True"]


@pytest.mark.posix
def test_a_child_forked_during_a_compile_can_compile(tmp_path):
    code = """
    from numba.core import event

    class Notice(event.Listener):
        def on_start(self, _): compiling.set()
        def on_end(self, _): pass

    compiling = threading.Event()
    event.register("numba:compile", Notice())
    threading.Thread(target=transposes, args=[4]).start()
    compiling.wait()
    print(in_child(lambda: repack(np.uint8([[1, 2], [3, 4]]), "u1", "ba").tolist() == [1, 3, 2, 4]))
    """
    assert run(code, NUMBA_CACHE_DIR=str(tmp_path)) == ["True"]


@pytest.mark.parametrize("before", ["", "transposes()"])
def test_repack_works_while_the_interpreter_exits(before):
    assert run(f"import atexit; atexit.register(lambda: print(transposes())); {before}") == ["True"]


@pytest.mark.posix  # Windows gives every user a cache folder, which no variable moves
def test_an_install_with_no_writable_directory(install):
    # Permissions do not stop root, but a file in the place of each directory stops anyone.
    for package in install.rglob("__init__.py"):
        package.with_name("__pycache__").touch()
    (install / "file").touch()
    nowhere = dict.fromkeys(["HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"], str(install / "file/x"))
    code = "print(transposes(4), sys.modules['mmstore'].__file__.startswith(os.getcwd()))"
    assert run(code, install, **nowhere) == ["True", "True"]
    assert not list(install.rglob("*.nb?"))


def test_the_disk_cache_is_used_but_never_when_stale_or_damaged(install):
    code = """
    from numba.core import event

    with event.install_recorder("numba:compile") as compiles:
        print(repack(np.float32([200]), "int8", None)[0])
    print(int(not compiles.buffer))
    """
    cache = {"NUMBA_CACHE_DIR": str(install / "cache"), "PYTHONDONTWRITEBYTECODE": "1"}
    assert run(code, install, **cache) == ["127", "0"]
    assert run(code, install, **cache) == ["127", "1"]
    # With the folder of a Python from Microsoft's store, a longer name would pass MAX_PATH.
    assert max(len(file.name) for file in install.rglob("*.nbc")) <= 60
    for file in install.rglob("*.nbc"):
        file.write_bytes(file.read_bytes()[:100])
    assert run(code, install, **cache) == ["127", "0"]
    casts = install / "mmstore/kernels/cpu/moves.py"
    shutil.rmtree(install / "cache")
    run(code, install, **cache)
    casts.write_text(casts.read_text().replace("least + 255.0", "least + 250.0"))
    assert run(code, install, **cache) == ["122", "0"]


def test_turning_off_numba_gives_a_clear_error():
    code = """
    try:
        transposes(4)
    except ValueError as error:
        print(error)
    """
    assert "NUMBA_DISABLE_JIT" in run(code, NUMBA_DISABLE_JIT="1")


@on_x86
@pytest.mark.parametrize(("cpu", "features"), [("x86-64", ""), ("x86-64", "+avx,+avx2")])
def test_kernels_run_without_avx512(cpu, features):
    code = """
    image = np.random.default_rng(0).normal(size=(128, 192)).astype(np.float32) * 100
    print(transposes())
    print(np.array_equal(repack(image, "float16", "ab"), image.astype(np.float16).ravel()))
    print(np.array_equal(repack(image, "int8", "ba"), np.rint(image).clip(-128, 127).T.ravel()))
    """
    assert run(code, NUMBA_CPU_NAME=cpu, NUMBA_CPU_FEATURES=features) == ["True"] * 3


@on_x86
def test_tiles_taken_in_halves_without_avx512_match_the_oracle():
    code = """
    from mmstore.kernels.cpu import tiles
    from tests.kernels.checks import check

    assert not tiles._line_fits_a_register()
    for channels in (3, 8, 9, 16, 27, 48):  # padding that ends in either half of a tile, or none
        shape = (4, channels, 40, 37)
        for old, new in [("abcd", "aBcd16b"), ("aBcd16b", "abcd"), ("abcd", "acdb")]:
            check(prepare, Desc(shape, "float32", old), Desc(shape, "float32", new))
        check(prepare, Desc(shape, "uint8"), Desc(shape, "float32", "aBcd16b"), -2.0)
    check(prepare, Desc((2064, 2064)), Desc((2064, 2064), layout="ba"))  # around the cache
    print("ok")
    """
    target = {"NUMBA_CPU_NAME": "x86-64", "NUMBA_CPU_FEATURES": "+avx,+avx2"}
    assert run(code, Path(__file__).parents[2], **target) == ["ok"]
