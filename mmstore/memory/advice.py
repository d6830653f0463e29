"""Hints to the kernel about pages. A kernel that ignores one costs only time."""

import ctypes
import mmap
import os
import sys

from mmstore.memory.files import LIBC, File

LARGE_PAGE = 2 << 20
_MADV_POPULATE_READ, _MADV_POPULATE_WRITE = 22, 23
_LOW_BIT = b"\0\1" * 128


def prefer_large_pages(start: int, nbytes: int) -> None:
    """Ask for one page fault in 2 MiB, where there would be one in each small page."""
    if nbytes >= LARGE_PAGE and hasattr(mmap, "MADV_HUGEPAGE"):
        _advise(start, nbytes, mmap.MADV_HUGEPAGE)


def drop_cached(file: File, offset: int, nbytes: int) -> None:
    """Take bytes out of the page cache, except those that are changed or mapped."""
    if hasattr(os, "posix_fadvise"):
        os.posix_fadvise(file.fd, offset, nbytes, os.POSIX_FADV_DONTNEED)


def populate(start: int, nbytes: int) -> bool:
    """Map a file's pages now, and return whether that worked. A read error here is no SIGBUS."""
    return sys.platform == "linux" and _advise(start, nbytes, _MADV_POPULATE_READ)


def residence(start: int, nbytes: int) -> bytes:
    """Return 1 for each page of a mapped range that is in memory, and 0 for each that is not.

    It is empty if the kernel does not tell.
    """
    first = start - start % mmap.PAGESIZE
    length = start + nbytes - first
    states = ctypes.create_string_buffer(-(-length // mmap.PAGESIZE))
    failed = LIBC.mincore(ctypes.c_void_p(first), ctypes.c_size_t(length), states)
    return b"" if failed else states.raw.translate(_LOW_BIT)


def is_read_only(start: int) -> bool:
    """Return whether the kernel says that the byte at `start` can be read but not written."""
    is_refused = sys.platform == "linux" and not _advise(start, 1, _MADV_POPULATE_WRITE)
    return is_refused and populate(start, 1)


def _advise(start: int, nbytes: int, advice: int) -> bool:
    first = start - start % mmap.PAGESIZE
    return not LIBC.madvise(ctypes.c_void_p(first), ctypes.c_size_t(start + nbytes - first), advice)
