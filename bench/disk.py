"""The disk's own rates, and control of what is synced and cached. It needs Linux."""

import itertools
import os
import shutil
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import mmstore as mm

_BLOCKS = (1 << 20, 4 << 20, 16 << 20)
_DEPTHS = (1, 2, 4, 8, 16)
_FINALISTS = 3
_PAGE = 4096


class Direct:
    """Direct writes or reads of one file, with `depth` requests of `block` bytes in flight."""

    def __init__(self, path: Path, block: int, depth: int):
        self.path, self.block, self.depth = path, block, depth
        # In huge pages, so that a request is few segments.
        memory = mm.zeros(mm.Desc(block * depth + _PAGE, "uint8")).numpy()
        memory = memory[-memory.ctypes.data % _PAGE :][: block * depth]
        self._buffers = memory.reshape(depth, block)
        self._buffers[:] = np.random.default_rng(0).integers(0, 256, block, np.uint8)

    def __str__(self) -> str:
        return f"{self.block >> 20} MiB at depth {self.depth}"

    def write(self, nbytes: int) -> None:
        """Make the file durably."""
        with open(os.open(self.path, os.O_WRONLY | os.O_CREAT | os.O_DIRECT), "wb", 0) as file:
            # ext4 takes writes that extend a file one at a time.
            os.posix_fallocate(file.fileno(), 0, nbytes + -nbytes % _PAGE)
            self._move(os.pwritev, file.fileno(), nbytes)
            os.fsync(file.fileno())

    def read(self, nbytes: int) -> None:
        with open(os.open(self.path, os.O_RDONLY | os.O_DIRECT), "rb", 0) as file:
            self._move(os.preadv, file.fileno(), nbytes)

    def _move(self, call: Callable[..., int], descriptor: int, nbytes: int) -> None:
        nbytes += -nbytes % _PAGE
        offsets = iter(range(0, nbytes, self.block))

        def work(buffer: np.ndarray) -> int:
            return sum(call(descriptor, [buffer[: nbytes - at]], at) for at in offsets)

        with ThreadPoolExecutor(self.depth) as pool:
            if (moved := sum(pool.map(work, self._buffers))) != nbytes:
                raise SystemExit(f"the disk moved {moved:,} of {nbytes:,} bytes")


def fastest(path: Path, nbytes: int) -> tuple[Direct, Direct]:
    """Return the settings that write `nbytes` soonest, and those that read them soonest."""
    settings = [
        (block, depth)
        for block, depth in itertools.product(_BLOCKS, _DEPTHS)
        if block * depth <= max(nbytes // 4, _BLOCKS[0])
    ]

    def seconds(setting: tuple[int, int], verb: str) -> float:
        direct = Direct(path, *setting)
        if verb == "write":
            remove(path)
        start = time.perf_counter()
        getattr(direct, verb)(nbytes)
        return time.perf_counter() - start

    def best(verb: str) -> Direct:
        finalists = sorted(settings, key=lambda s: seconds(s, verb))[:_FINALISTS]
        return Direct(path, *min(finalists, key=lambda s: seconds(s, verb) + seconds(s, verb)))

    return best("write"), best("read")


def files(path: Path) -> list[Path]:
    """Return the file itself, or the files under a directory."""
    return [found for found in path.rglob("*") if found.is_file()] if path.is_dir() else [path]


def sync(path: Path) -> None:
    """Make a file or a directory durable, with its name."""
    if path.is_dir():
        os.sync()  # far sooner than each of its files in turn
    else:
        fsync(path)
        fsync(path.parent)


def remove(path: Path) -> None:
    """Remove a file or a directory, and leave no work for the next contender's sync."""
    shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)
    fsync(path.parent)


def evict(path: Path) -> None:
    """Drop a synced file's pages from the cache. Pages that something still maps would stay."""
    for each in files(path):
        with open(each, "rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def cache(path: Path) -> None:
    """Bring a file into the cache, in one way whoever wrote it, so that its pages are alike."""
    evict(path)
    buffer = bytearray(4 << 20)
    for each in files(path):
        with open(each, "rb", 0) as file:
            while file.readinto(buffer):
                pass


def fsync(path: Path) -> None:
    """Sync one file or directory."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
