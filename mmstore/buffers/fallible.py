"""Decoded bytes whose faults show only in the decoding, which a load must not meet halfway."""

from collections.abc import Iterable

from mmstore.buffers.base import Buffer
from mmstore.buffers.lazy import LazyBuffer
from mmstore.system.threads import parallel_for, threads_for


class FallibleBuffer(LazyBuffer):
    """Bytes that may fail to decode, though no checksum says so beforehand."""

    def rehearse(self, verify: bool) -> None:
        """Raise what reading every byte would. Damage is looked for only with `verify`."""
        if verify:
            self.try_decoding()


def rehearse_all(buffers: Iterable[Buffer], *, verify: bool) -> None:
    """Rehearse each buffer that needs it, before any of them is copied to an existing array."""
    if found := [buffer for buffer in buffers if isinstance(buffer, FallibleBuffer)]:
        threads = threads_for(sum([buffer.nbytes for buffer in found]))
        parallel_for(lambda: lambda buffer: buffer.rehearse(verify), found, threads)
