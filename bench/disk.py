"""Control of what is synced, cached and resident before a clock starts. It needs Linux."""

import ctypes
import os
import shutil
from pathlib import Path

import numpy as np

CORES = len(os.sched_getaffinity(0))


def trim() -> None:
    """Give the kernel the freed memory that malloc keeps."""
    ctypes.CDLL(None).malloc_trim(0)


def touch(nbytes: int) -> None:
    """Use and free memory, so that the next `nbytes` of new pages cost no more than usual.

    A virtual machine gives idle memory back to its host, and whoever came first would pay.
    """
    np.empty(nbytes, np.uint8)[::4096] = 1


def scratch(folder: Path, nbytes: int) -> None:
    """Write and delete a file, which does for the page cache what `touch` does for the heap."""
    path, block = folder / "scratch", bytes(min(nbytes, 4 << 20))
    with open(path, "wb", 0) as file:
        for _ in range(0, nbytes, len(block)):
            file.write(block)
    remove(path)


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
