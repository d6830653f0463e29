"""Copying more bytes than the CPU's cache holds."""

import ctypes
from collections.abc import Iterator, Sequence
from typing import TypeAlias

import numpy as np

from mmstore.layout.dtypes import Array
from mmstore.memory.workers import CHUNK, run_all, threads_for

Pair: TypeAlias = tuple[Array, Array]  # flat bytes, and where they go

BULK = 8 << 20  # bytes that would not stay in the cache anyway
_SHARES = 2  # for each thread at least, so that a slow one does not keep the others waiting

copy_briefly = ctypes.PyDLL(None).memmove  # keeps the GIL, which would take longer to get back
copy_briefly.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t]


def copy_bytes(source: Array, target: Array) -> None:
    """Copy flat bytes, which may overlap."""
    if source.size < BULK or np.may_share_memory(source, target):
        np.copyto(target, source)
    else:
        copy_apart([(source, target)])


def copy_apart(pairs: Sequence[Pair]) -> None:
    """Copy each source to its target. No target may overlap anything."""
    nbytes = sum([source.size for source, _ in pairs])
    threads = threads_for(nbytes)

    def work(batch: list[Pair]) -> None:
        for source, target in batch:
            target[:] = source

    # Only in pieces of tens of megabytes does libc's own memmove bypass the cache.
    run_all(lambda: work, list(_batches(pairs, max(CHUNK, nbytes // (threads * _SHARES)))), threads)


def _batches(pairs: Sequence[Pair], share: int) -> Iterator[list[Pair]]:
    """Yield the copies, with those over `share` bytes cut and those under a chunk joined."""
    batch: list[Pair] = []
    size = 0
    for source, target in pairs:
        if source.size > share:
            count = -(-source.size // share)
            pieces = zip(np.array_split(source, count), np.array_split(target, count), strict=True)
            yield from ([pair] for pair in pieces)
            continue
        batch.append((source, target))
        if (size := size + source.size) >= CHUNK:
            yield batch
            batch, size = [], 0
    yield batch
