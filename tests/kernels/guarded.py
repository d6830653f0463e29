"""Buffers that touch an unreadable page, so that a stray access kills the test."""

import ctypes
import mmap
import sys
from ctypes import c_int, c_size_t, c_uint32, c_void_p

import numpy as np

if sys.platform == "win32":
    _NONE, _READ, _WRITE = 1, 2, 4
    _virtual_protect = ctypes.WinDLL("kernel32").VirtualProtect
    _virtual_protect.argtypes = [c_void_p, c_size_t, c_uint32, c_void_p]

    def _protect(address, nbytes, access):
        assert not nbytes or _virtual_protect(address, nbytes, access, ctypes.byref(c_uint32()))
else:
    _NONE, _READ, _WRITE = 0, mmap.PROT_READ, mmap.PROT_READ | mmap.PROT_WRITE
    _mprotect = ctypes.CDLL(None).mprotect
    _mprotect.argtypes = [c_void_p, c_size_t, c_int]

    def _protect(address, nbytes, access):
        assert not nbytes or _mprotect(address, nbytes, access) == 0


def guarded(data, at_end, writable=True):
    """Return a copy of `data` that ends, or else starts, at a page that cannot be accessed."""
    page = mmap.PAGESIZE
    inner = -(-data.size // page) * page
    pages = np.frombuffer(mmap.mmap(-1, inner + 2 * page), np.uint8)
    start = page + (inner - data.size if at_end else 0)
    copy = pages[start : start + data.size]
    copy[:] = data
    _protect(pages.ctypes.data, pages.size, _NONE)
    _protect(pages.ctypes.data + page, inner, _WRITE if writable else _READ)
    copy.flags.writeable = writable
    return copy
