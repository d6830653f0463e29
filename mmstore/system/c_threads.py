"""The C functions with which compiled code starts threads, waits and tells the time.

This follows the platform and not `MMSTORE_SYSTEM`, since it depends only on the C library.
"""

import ctypes
import signal
import sys
import time
from typing import NamedTuple


class CThreads(NamedTuple):
    """What the kernels' thread pool compiles in. Each call takes whole words as its arguments."""

    is_win32: bool  # whether to start threads and read the clock by Microsoft's calls, or POSIX's
    give_way: str  # lets any thread that is ready have this core
    nap: str  # the same, for a thread that would rather be woken too late than keep the core
    nap_arguments: tuple[int, ...] = ()
    monotonic_clock: int = 0
    set_mask: int = 0
    # Those that a thread raises itself, which `faulthandler` could not report if it blocked them.
    fault_signals: tuple[int, ...] = ()


SIGSET_BYTES = 128  # Linux's `sigset_t`, which is the largest

if sys.platform == "win32":
    # The shortest `Sleep` lasts until the timer's next tick, which is 15.6 ms apart by default.
    C_THREADS = CThreads(is_win32=True, give_way="SwitchToThread", nap="SwitchToThread")
    _LIBRARIES = {
        "kernel32": "CloseHandle QueryPerformanceCounter QueryPerformanceFrequency SwitchToThread",
        "ucrtbase": "_beginthreadex fegetenv fesetenv",
    }
else:
    C_THREADS = CThreads(
        is_win32=False,
        give_way="sched_yield",
        nap="usleep",
        nap_arguments=(50,),
        monotonic_clock=time.CLOCK_MONOTONIC,
        set_mask=int(signal.SIG_SETMASK),
        fault_signals=tuple(
            map(int, (signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGFPE))
        ),
    )
    _LIBRARIES: dict[str, str] = {}


def ambiguous_symbols() -> dict[str, int]:
    """Return the address of each of the pool's functions that its name alone would not find.

    Windows has no one table of symbols, and a process often has a second C runtime loaded.
    """
    return {
        name: ctypes.cast(ctypes.CDLL(library)[name], ctypes.c_void_p).value or 0
        for library, names in _LIBRARIES.items()
        for name in names.split()
    }
