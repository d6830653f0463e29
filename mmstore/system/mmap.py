"""File mappings, made through libc: `mmap.mmap` costs a descriptor each, and cannot be remapped."""

import bisect
import ctypes
import mmap
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mmstore.layout.dtypes import Array
from mmstore.layout.ranges import CACHE_LINE
from mmstore.system.file import LIBC, File, Identity

_MAP_FIXED = 0x10
# Without it a private mapping counts against memory, and a file larger than that cannot be mapped.
_MAP_NORESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000 if sys.platform == "linux" else 0)
_MS_SYNC = 4 if sys.platform == "linux" else 0x10
_FAILED = ctypes.c_void_p(-1).value

_POINTER, _SIZE, _INT = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
LIBC.mmap.argtypes = [_POINTER, _SIZE, _INT, _INT, _INT, ctypes.c_int64]
LIBC.mmap.restype = _POINTER
LIBC.munmap.argtypes = [_POINTER, _SIZE]
LIBC.msync.argtypes = LIBC.madvise.argtypes = [_POINTER, _SIZE, _INT]
PAGE_SIZE, HUGE_PAGE = mmap.PAGESIZE, 2 << 20
_MADV_POPULATE_READ, _MADV_POPULATE_WRITE = 22, 23
_LOW_BIT = b"\0\1" * 128
# Memory that processes share has a name too: Python's own, or one that has been unlinked.
_SHARED_MEMORY, _UNLINKED = b"/dev/shm/psm_", b" (deleted)"
copy_briefly = ctypes.PyDLL(None).memmove  # keeps the GIL, which would take longer to get back


class _Shown(NamedTuple):
    """`nbytes` of a file from `start` on, which are mapped at `base`."""

    base: int
    nbytes: int
    identity: Identity
    start: int
    shared: bool


_shown: dict[int, _Shown] = {}  # by address, the windows that users may have arrays over


def shared_files() -> set[Identity]:
    """Return the files that a write to an array in this process could change."""
    return {shown.identity for shown in _shown.copy().values() if shown.shared}


def place_finder() -> Callable[[int], tuple[Identity, int] | None]:
    """Return a function from an address to the file and the offset that are mapped there."""
    found = sorted(_shown.copy().values())

    def find(address: int) -> tuple[Identity, int] | None:
        if index := bisect.bisect(found, address, key=lambda shown: shown.base):
            base, nbytes, identity, start, _ = found[index - 1]
            if address < base + nbytes:
                return identity, start + address - base
        return None

    return find


class FileMapping:
    """Bytes `start` to `stop` of a file, mapped for as long as this object lives.

    The pages are always writable, since torch ignores read-only flags and would crash. Unless
    the window is `shared`, a write stays in this process. It may reach past the end of the file.
    With the file's `identity`, a bare array over the window can be traced back to it.
    """

    _base: int | None = None

    def __init__(
        self, file: File, start: int, stop: int, *, shared: bool, identity: Identity | None = None
    ) -> None:
        self.start, self.stop = start - start % mmap.PAGESIZE, max(stop, start + 1)
        self._name = file.name
        self._base = self._map(file, mmap.MAP_SHARED if shared else mmap.MAP_PRIVATE)
        if identity:
            nbytes = self.stop - self.start
            _shown[self._base] = _Shown(self._base, nbytes, identity, self.start, shared)

    def address(self, offset: int) -> int:
        """Return where the file's byte at `offset` is."""
        assert self._base is not None
        return self._base + offset - self.start

    def make_private(self, file: File) -> None:
        """Keep every address valid, and stop writes from reaching the file."""
        self._map(file, mmap.MAP_PRIVATE | _MAP_FIXED)

    def sync(self, start: int, stop: int) -> None:
        """Return once changes to these bytes are on the disk."""
        if LIBC.msync(*self._pages(start, stop), _MS_SYNC):
            raise self._error()

    def forget_writes(self, start: int, stop: int) -> None:
        """Make the private pages that hold these bytes show the file again."""
        if LIBC.madvise(*self._pages(start, stop), mmap.MADV_DONTNEED):
            raise self._error()

    def _pages(self, start: int, stop: int) -> tuple[int, int]:
        start = min(start, self.stop - 1)
        start -= start % mmap.PAGESIZE
        return self.address(start), min(stop, self.stop) - start

    def _map(self, file: File, flags: int) -> int:
        access, length = mmap.PROT_READ | mmap.PROT_WRITE, self.stop - self.start
        base: int = LIBC.mmap(
            self._base, length, access, flags | _MAP_NORESERVE, file.fd, self.start
        )
        if base == _FAILED:
            raise self._error()
        return base

    def _error(self) -> OSError:
        code = ctypes.get_errno()
        return OSError(code, os.strerror(code), self._name)

    # The defaults are there because module globals may be gone at exit.
    def __del__(self, munmap: object = LIBC.munmap, shown: dict[int, _Shown] = _shown) -> None:
        if self._base is not None and callable(munmap):
            shown.pop(self._base, None)
            munmap(self._base, self.stop - self.start)


def staging_buffer(nbytes: int) -> Array:
    """Return zeroed, page-aligned bytes in an anonymous mapping, as O_DIRECT needs them."""
    buffer = np.frombuffer(mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE), np.uint8)
    prefer_huge_pages(address(buffer), nbytes)  # a direct write takes one segment for each page
    return buffer


def prefer_huge_pages(start: int, nbytes: int) -> None:
    """Ask for one page fault in 2 MiB, where there would be one in each small page."""
    if nbytes >= HUGE_PAGE and hasattr(mmap, "MADV_HUGEPAGE"):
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


def shared_file_at(addresses: Sequence[int]) -> list[str | None]:
    """Return the path of the file that a write to each of `addresses` would change, or `None`."""
    spans = []
    for line in Path("/proc/self/maps").read_bytes().splitlines():
        bounds, access, *_, path = line.split(maxsplit=5)
        is_file = path.startswith(b"/") and not path.startswith(_SHARED_MEMORY)
        if is_file and access.endswith(b"s") and not path.endswith(_UNLINKED):
            start, stop = (int(bound, 16) for bound in bounds.split(b"-"))
            spans.append((start, stop, os.fsdecode(path)))

    def find(address: int) -> str | None:
        index = bisect.bisect(spans, address, key=lambda span: span[0])
        return spans[index - 1][2] if index and address < spans[index - 1][1] else None

    return list(map(find, addresses))


copy_briefly.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t]


class Loan:
    """The base object of an array over foreign bytes. It lives as long as any array made of it."""

    __slots__ = ("__array_interface__", "__weakref__", "owner")

    def __init__(self, start: int, nbytes: int, owner: object, *, writable: bool) -> None:
        self.owner = owner
        self.__array_interface__ = {
            "version": 3,
            "shape": (nbytes,),
            "typestr": "|u1",
            # NumPy takes a null pointer to mean "no memory", even for zero bytes.
            "data": (start or CACHE_LINE, not writable),
        }


def address(array: Array) -> int:
    """Return the address of element zero."""
    return array.ctypes.data


def bytes_at(start: int, nbytes: int) -> Array:
    """Return the bytes at an address, which the caller keeps alive."""
    return np.asarray(Loan(start, nbytes, None, writable=True))


def borrow(data: Array, *, writable: bool) -> Array:
    """Return `data` under a new `Loan`. NumPy will not let a read-only one be made writable."""
    return np.asarray(Loan(address(data), data.size, data, writable=writable))
