"""Where Intel's and AMD's processors want different things. Each choice affects only speed."""

from dataclasses import dataclass

from mmstore.kernels.cpu.program import STREAMS
from mmstore.system.process import is_amd


@dataclass(frozen=True, slots=True)
class Tuning:
    """How the kernels meet memory on one vendor's processors."""

    copy_streams: int  # from how many places a pass over contiguous memory reads at once
    unblock_streams: int  # the same, for a blocked layout
    unblock_lead: int  # how many tiles of that to prefetch
    non_temporal_bytes: int  # from this size a target is written faster around the cache
    bytes_in_flight: int  # about how much a core can have on its way from memory
    prefetches_near: bool  # whether a gather prefetches its rows as far as the L1 cache


_INTEL = Tuning(
    copy_streams=STREAMS,
    unblock_streams=STREAMS,
    unblock_lead=1,
    non_temporal_bytes=4 << 20,  # a Xeon's L3 cache is hardly faster than its memory
    bytes_in_flight=3072,
    prefetches_near=True,
)
_AMD = Tuning(
    copy_streams=1,  # Zen's prefetcher keeps up with one, and loses by more
    unblock_streams=2,
    unblock_lead=2,
    non_temporal_bytes=10 << 20,  # its 32 MiB of L3 are twice as fast as memory
    bytes_in_flight=6144,
    prefetches_near=False,
)


def tuning() -> Tuning:
    """Return the record for this processor. Every vendor but AMD gets Intel's."""
    return _AMD if is_amd() else _INTEL
