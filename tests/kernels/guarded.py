"""Buffers that touch an unreadable page, so that a stray access kills the test."""

import ctypes
import mmap

import numpy as np

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mprotect.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


def guarded(data, at_end, writable=True):
    """Return a copy of `data` that ends, or else starts, at a page that cannot be accessed."""
    page = mmap.PAGESIZE
    inner = -(-data.size // page) * page
    pages = np.frombuffer(mmap.mmap(-1, inner + 2 * page), np.uint8)
    start = page + (inner - data.size if at_end else 0)
    copy = pages[start : start + data.size]
    copy[:] = data
    access = mmap.PROT_READ | (mmap.PROT_WRITE if writable else 0)
    assert _libc.mprotect(pages.ctypes.data, pages.size, 0) == 0
    assert _libc.mprotect(pages.ctypes.data + page, inner, access) == 0
    copy.flags.writeable = writable
    return copy
