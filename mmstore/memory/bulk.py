"""Copying and hashing more bytes than the CPU's cache holds."""

import ctypes
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

import numpy as np

from mmstore.layout.dtypes import Array
from mmstore.memory.view import address
from mmstore.memory.workers import CHUNK, run_all, threads_for

Copy: TypeAlias = Callable[[int, int, int], object]  # as memmove
Hash: TypeAlias = Callable[[int, int], int]  # XXH3 of the bytes at an address, 1 KiB or more
Pair: TypeAlias = tuple[Array, Array]  # flat bytes, and where they go

BULK = 8 << 20  # bytes that would not stay in the cache anyway
_COMPILE_AFTER = 1 << 30  # bytes on which the faster copy saves the time that compiling it takes
_SMALL = 64 << 10  # NumPy copies this in about the time that it takes to get two addresses
_SHARES = 2  # for each thread at least, so that a slow one does not keep the others waiting

_copied = 0  # in bulk, by this process

copy_briefly = ctypes.PyDLL(None).memmove  # keeps the GIL, which would take longer to get back
copy_briefly.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t]


def copy_for(nbytes: int) -> Copy:
    """Return the best copy for the pieces of a transfer of `nbytes`, none of which may overlap."""
    global _copied
    is_worth_it = _is_worth_compiling(nbytes)
    _copied += nbytes if nbytes >= BULK else 0
    if not is_worth_it:
        return ctypes.memmove
    from mmstore.kernels.cpu.bypass import bypassing_copy

    return bypassing_copy()


def hash_for(nbytes: int) -> Hash | None:
    """Return a hash for the pieces of `nbytes` in main memory, if it would beat the library's."""
    if not _is_worth_compiling(nbytes):
        return None
    from mmstore.kernels.cpu.checksum import streamed_hash

    return streamed_hash()


def _is_worth_compiling(nbytes: int) -> bool:
    return nbytes >= BULK and _copied + nbytes >= _COMPILE_AFTER and not sys.is_finalizing()


def copy_bytes(source: Array, target: Array) -> None:
    """Copy flat bytes, which may overlap."""
    if source.size < BULK or np.may_share_memory(source, target):
        np.copyto(target, source)
    else:
        copy_apart([(source, target)])


def copy_apart(pairs: Sequence[Pair]) -> None:
    """Copy each source to its target. No target may overlap anything."""
    nbytes = sum([source.size for source, _ in pairs])
    threads, copy = threads_for(nbytes), copy_for(nbytes)

    def work(batch: list[Pair]) -> None:
        for source, target in batch:
            size = source.size
            if _SMALL < size == target.size and source.flags.c_contiguous and target.flags.carray:
                copy(address(target), address(source), size)
            else:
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
