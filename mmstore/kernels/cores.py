"""How many cores there are, and of what make."""

import functools
import os
from contextlib import suppress


@functools.cache
def is_amd() -> bool:
    """Return whether Linux says that AMD made the processor."""
    with suppress(OSError), open("/proc/cpuinfo", "rb") as info:
        return b"AuthenticAMD" in info.read(256)
    return False


def usable_cores() -> int:
    """Return the number of CPUs that this process may run on."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
