"""The bare steps that each kind of save or load cannot do without, on one buffer.

They have no file format and no Python for each tensor, and use no code of mmstore.
"""

import functools
import mmap
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from io import FileIO
from pathlib import Path

import numpy as np
import xxhash

from bench import disk

State = dict[str, np.ndarray]

_PIECE, _HUGE_PAGE, _BLOCK = 512 << 10, 2 << 20, 4 << 20
_DEPTH = 8  # direct requests in flight


def state(nbytes: int) -> State:
    """Return the one buffer, in whole pages as `O_DIRECT` needs."""
    return {"data": np.empty((nbytes + -nbytes % mmap.PAGESIZE) // 4, np.float32)}


def library() -> dict[str, dict[str, Callable]]:
    """Return the ways to do each row, as `libraries` does."""
    way = functools.partial
    return {
        "unsynced": {
            "512 KiB pieces": way(_save, size=_PIECE, threads=disk.CORES, direct=False),
            "2 MiB pieces": way(_save, size=_HUGE_PAGE, threads=disk.CORES, direct=False),
        },
        "durable": {"": way(_save, size=_BLOCK, threads=_DEPTH, direct=True)},
        "uncached": {"": way(_load, size=_BLOCK, threads=_DEPTH, direct=True)},
        "new": {"": way(_load, size=_HUGE_PAGE, threads=disk.CORES, direct=False)},
        "into": {"": way(_fill, verify=True)},
        "unverified": {"": way(_fill, verify=False)},
    }


def write_directly(path: Path, nbytes: int) -> None:
    """Write one block over and over, and sync: the disk's own rate."""
    block = _aligned(_BLOCK)
    block[:] = np.random.default_rng(0).integers(0, 256, _BLOCK, np.uint8)
    starts = range(0, nbytes, _BLOCK)
    with _created(path, len(starts) * _BLOCK, True) as file, ThreadPoolExecutor(_DEPTH) as pool:
        list(pool.map(functools.partial(os.pwrite, file.fileno(), block), starts))
        os.fsync(file.fileno())


def _save(state: State, path: Path, size: int, threads: int, direct: bool) -> None:
    # A direct write needs aligned memory, which a tensor's is not. And a checksum is that of the
    # file only if it is of a copy that no other thread can change.
    def work(staging: np.ndarray) -> None:
        for at in starts:
            (held := staging[: source.size - at])[:] = source[at : at + size]
            xxhash.xxh3_64_digest(held)
            os.pwrite(file.fileno(), held, at)

    source, temporary = state["data"].view(np.uint8), path.with_suffix(".new")
    starts = iter(range(0, source.size, size))
    with _created(temporary, source.size, direct) as file, ThreadPoolExecutor(threads) as pool:
        list(pool.map(work, _aligned(threads * size).reshape(threads, size)))
        if direct:
            os.fsync(file.fileno())
    temporary.rename(path)
    if direct:
        disk.fsync(path.parent)


def _load(path: Path, size: int, threads: int, direct: bool) -> State:
    def work(_: int) -> None:
        for at in starts:
            os.preadv(file.fileno(), [block := kept[at : at + size]], at)
            xxhash.xxh3_64_digest(block)

    kept = _aligned(path.stat().st_size)
    starts = iter(range(0, kept.size, size))
    descriptor = os.open(path, os.O_RDONLY | os.O_DIRECT * direct)
    with FileIO(descriptor) as file, ThreadPoolExecutor(threads) as pool:
        list(pool.map(work, range(threads)))
    return {"data": kept.view(np.float32)}


def _fill(path: Path, target: State, verify: bool) -> None:
    with open(path, "rb") as file:
        mapping = mmap.mmap(file.fileno(), 0, mmap.MAP_PRIVATE, mmap.PROT_READ)
    sources = np.array_split(np.frombuffer(mapping, np.float32), disk.CORES)
    with ThreadPoolExecutor(disk.CORES) as pool:
        if verify:
            list(pool.map(xxhash.xxh3_64_digest, sources))
        list(pool.map(np.copyto, np.array_split(target["data"], disk.CORES), sources))


def _created(path: Path, nbytes: int, direct: bool) -> FileIO:
    file = FileIO(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_DIRECT * direct, 0o666), "w")
    os.posix_fallocate(file.fileno(), 0, nbytes)  # ext4 takes extending writes one at a time
    return file


def _aligned(nbytes: int) -> np.ndarray:
    """Return new memory in huge pages, so that it has few faults and a request few segments."""
    memory = mmap.mmap(-1, nbytes + _HUGE_PAGE, mmap.MAP_PRIVATE)
    memory.madvise(mmap.MADV_HUGEPAGE)
    array = np.frombuffer(memory, np.uint8)
    return array[-array.ctypes.data % _HUGE_PAGE :][:nbytes]
