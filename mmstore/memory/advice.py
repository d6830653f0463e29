"""Hints to the kernel about memory that is about to be written. Ignoring one costs only time."""

import ctypes
import mmap

from mmstore.memory.files import LIBC

_LARGE_PAGE = 2 << 20


def prefer_large_pages(start: int, nbytes: int) -> None:
    """Ask for one page fault in 2 MiB, where there would be one in each small page."""
    if nbytes >= _LARGE_PAGE and hasattr(mmap, "MADV_HUGEPAGE"):
        first = start - start % mmap.PAGESIZE
        length = ctypes.c_size_t(start + nbytes - first)
        LIBC.madvise(ctypes.c_void_p(first), length, mmap.MADV_HUGEPAGE)
