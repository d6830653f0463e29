"""The processor and the memory of this machine."""

import functools
import os
import sys
from contextlib import suppress

from mmstore.errors import UnsupportedError


@functools.cache
def is_amd() -> bool:
    """Return whether Linux says that AMD made the processor."""
    with suppress(OSError), open("/proc/cpuinfo", "rb") as info:
        return b"AuthenticAMD" in info.read(256)
    return False


def usable_cores() -> int:
    """Return the number of CPUs that this process may run on, within `thread_limit`."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, thread_limit())


def thread_limit() -> int:
    """Return how many threads may work on one call, the caller's included."""
    text = os.environ.get("MMSTORE_THREADS") or str(sys.maxsize)
    if not text.isdecimal() or not int(text):
        raise UnsupportedError(f"MMSTORE_THREADS must be a whole number from 1 up, got {text!r}")
    return int(text)


def physical_memory() -> int:
    """Return how many bytes of memory the machine has."""
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
