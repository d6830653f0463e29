"""Where Intel's and AMD's processors want different things. Each choice affects only speed."""

import functools
from contextlib import suppress

from mmstore.kernels.cpu.program import STREAMS


@functools.cache
def is_amd() -> bool:
    """Return whether Linux says that AMD made the processor."""
    with suppress(OSError), open("/proc/cpuinfo", "rb") as info:
        return b"AuthenticAMD" in info.read(256)
    return False


def copy_streams() -> int:
    """Return from how many places a pass over contiguous memory should read at once."""
    return 1 if is_amd() else STREAMS  # Zen's prefetcher keeps up with one, and loses by more


def streamed_from() -> int:
    """Return the size from which a target is written faster around the cache than through it."""
    # A Xeon's third level is hardly faster than its memory. Zen's 32 MiB are twice as fast.
    return 10 << 20 if is_amd() else 4 << 20
