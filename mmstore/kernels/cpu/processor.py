"""Where Intel's and AMD's processors want different things. Each choice affects only speed."""

from mmstore.kernels.cpu.program import STREAMS
from mmstore.system.cpu import is_amd


def copy_streams() -> int:
    """Return from how many places a pass over contiguous memory should read at once."""
    return 1 if is_amd() else STREAMS  # Zen's prefetcher keeps up with one, and loses by more


def copy_lead() -> int:
    """Return how many bytes ahead such a pass should prefetch, or 0 if it should not."""
    return 8192 if is_amd() else 0


def unblocking() -> tuple[int, int]:
    """Return from how many places to read a blocked layout, and how many tiles to prefetch."""
    return (2, 2) if is_amd() else (STREAMS, 1)


def streamed_from() -> int:
    """Return the size from which a target is written faster around the cache than through it."""
    # A Xeon's third level is hardly faster than its memory. Zen's 32 MiB are twice as fast.
    return 10 << 20 if is_amd() else 4 << 20


def bytes_in_flight() -> int:
    """Return about how much a core can have on its way from memory."""
    return 6144 if is_amd() else 3072


def prefetches_near() -> bool:
    """Return whether a gather should prefetch its rows as far as the first-level cache."""
    return not is_amd()  # Zen is faster if they go only to its second
