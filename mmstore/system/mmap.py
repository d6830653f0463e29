"""Memory: file mappings, anonymous mappings, and NumPy arrays over raw addresses."""

import bisect
import ctypes
import errno
import functools
import mmap
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from mmstore.errors import CorruptError
from mmstore.layout.dtypes import Array
from mmstore.layout.ranges import CACHE_LINE
from mmstore.system import backend
from mmstore.system.base import Access
from mmstore.system.file import Bytes, File, Identity, cut_short, naming

# memmove(3), keeping the GIL, which would take longer to get back.
copy_briefly = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)(
    ctypes.cast(ctypes.memmove, ctypes.c_void_p).value or 0
)

PAGE_SIZE, HUGE_PAGE = mmap.PAGESIZE, 2 << 20
_GRANULE = mmap.ALLOCATIONGRANULARITY  # a mapping starts at a multiple of this in its file


class _Placement(NamedTuple):
    """`nbytes` of a file from `start` on, which are mapped at `base`."""

    base: int
    nbytes: int
    identity: Identity
    start: int
    shared: bool


_placements: dict[int, _Placement] = {}  # by address, the mappings that users may have arrays over
_edition = [object()]  # replaced after each change to `_placements`


def mapping_count() -> int:
    """Return how many mappings there are that users may have arrays over."""
    return len(_placements)


def shared_files() -> set[Identity]:
    """Return the files that a write to an array in this process could change."""
    return {placed.identity for placed in _placements.copy().values() if placed.shared}


def place_finder() -> Callable[[int], tuple[Identity, int] | None]:
    """Return a function from an address to the file and the offset that are mapped there."""
    return _finder(_edition[0])


@functools.lru_cache(1)
def _finder(edition: object) -> Callable[[int], tuple[Identity, int] | None]:
    found = sorted(_placements.copy().values())
    bases = [placed.base for placed in found]

    def find(address: int) -> tuple[Identity, int] | None:
        if index := bisect.bisect(bases, address):
            base, nbytes, identity, start, _ = found[index - 1]
            if address < base + nbytes:
                return identity, start + address - base
        return None

    return find


class FileMapping:
    """Bytes `start` to `stop` of a file, mapped for as long as this object lives.

    With `access` "r+" a write reaches the file, and with "c" it stays in this process. With "r" it
    does as with "c" where `backend.mappings_follow_files`, and is a segmentation fault elsewhere.
    Only there does the mapping reach past the end of the file: elsewhere `stop` is lowered to it.
    With the file's `identity`, a bare array over the mapping can be traced back to it.
    """

    _base: int | None = None  # or nothing is mapped

    def __init__(
        self, file: File, start: int, stop: int, access: Access, identity: Identity | None = None
    ) -> None:
        self.start, self.stop = start - start % _GRANULE, max(stop, start + 1)
        self._name, self.access = file.name, access
        if not backend.mappings_follow_files:
            self.stop = max(self.start, min(self.stop, file.size()))
        if nbytes := self.stop - self.start:
            with naming(file.name):
                self._base = base = backend.map(file.fd, self.start, nbytes, access)
            if identity:
                _placements[base] = _Placement(base, nbytes, identity, self.start, access == "r+")
                _edition[0] = object()

    def covers(self, start: int, stop: int) -> bool:
        """Return whether these bytes of the file are mapped."""
        return self.start <= start and stop <= self.stop

    def address(self, offset: int) -> int:
        """Return where the file's byte at `offset` is."""
        return (self._base or _GRANULE) + offset - self.start

    def read_into(self, out: Bytes, offset: int) -> None:
        """Fill `out` from a private mapping, with no descriptor. Needs `backend.can_populate`."""
        stop = offset + len(out)
        if stop > self.stop:
            raise cut_short(self._name, self.stop, stop)
        pages = self._pages(offset, stop)
        # Faulting the pages in first turns a truncation or a read error into EFAULT, not SIGBUS.
        if not backend.populate(*pages) and ctypes.get_errno() == errno.EFAULT:
            raise CorruptError(
                f"{self._name}: the file has been cut short since it was closed, or the disk "
                "cannot read it. Copy it again"
            )
        np.copyto(np.frombuffer(out, np.uint8), bytes_at(self.address(offset), len(out)))
        backend.discard_pages(*pages)  # mapped pages count as the process's memory

    def again(self, start: int, stop: int, identity: Identity) -> "FileMapping | None":
        """Map part of a private mapping anew with no descriptor, if the system can.

        Private writes to those pages are lost, here too.
        """
        assert self.access != "r+"
        at, nbytes = self._pages(start, stop)
        if (base := backend.map_again(at, nbytes)) is None:
            return None
        backend.discard_pages(base, nbytes)
        new = object.__new__(FileMapping)
        new.start, new.stop = start - start % PAGE_SIZE, stop
        new._name, new.access, new._base = self._name, "c", base
        _placements[base] = _Placement(base, nbytes, identity, new.start, False)
        _edition[0] = object()
        return new

    def release_pages(self, start: int, stop: int) -> None:
        """Unmap the pages of a shared mapping until their next use, so that they can be evicted."""
        if self.access == "r+" and start < self.stop:
            backend.discard_pages(*self._pages(start, stop))

    def detach(self, file: File, access: Access) -> None:
        """Keep every address valid, and stop writes from reaching the file.

        The access "c" may end up as "r": Windows needs memory or a paging file for all of it.
        """
        if self._base is not None:
            with naming(self._name):
                nbytes = self.stop - self.start
                access = backend.remap(file.fd, self.start, self._base, nbytes, access)
        self.access = access

    def sync(self, start: int, stop: int) -> None:
        """Write back the changes to these bytes, as msync(2) does."""
        if self._base is not None:
            with naming(self._name):
                backend.sync_mapping(*self._pages(start, stop))

    def forget_writes(self, file: File, start: int, stop: int) -> None:
        """With the access "r", make the pages that hold these bytes show the file again."""
        if self.access != "r+" and backend.mappings_follow_files:  # or none can have been written
            at, nbytes = self._pages(start, stop)
            if nbytes and not backend.discard_pages(at, nbytes):
                with naming(self._name):
                    backend.remap(file.fd, at - self.address(0), at, nbytes, "r")

    def _pages(self, start: int, stop: int) -> tuple[int, int]:
        start = max(self.start, min(start, self.stop - 1))
        return _whole_pages(self.address(start), min(stop, self.stop) - start)

    # The defaults are there because module globals may be gone at exit.
    def __del__(
        self,
        unmap: Callable[[int, int], None] = backend.unmap,
        placed: dict[int, _Placement] = _placements,
        edition: list[object] = _edition,
    ) -> None:
        if self._base is not None:
            if placed.pop(self._base, None):
                edition[0] = object()
            unmap(self._base, self.stop - self.start)


def staging_buffer(nbytes: int) -> Array:
    """Return zeroed, page-aligned bytes in an anonymous mapping, as O_DIRECT needs them."""
    buffer = np.frombuffer(backend.map_anonymous(nbytes), np.uint8)
    prefer_huge_pages(address(buffer), nbytes)  # a direct write takes one segment for each page
    return buffer


def prefer_huge_pages(start: int, nbytes: int) -> None:
    """Ask for transparent huge pages: one page fault in 2 MiB, not one in each small page."""
    if nbytes >= HUGE_PAGE:
        backend.prefer_huge_pages(*_whole_pages(start, nbytes))


def populate(start: int, nbytes: int) -> bool:
    """Fault a file's pages in now, and return whether that worked. A read error is no SIGBUS."""
    return backend.populate(*_whole_pages(start, nbytes))


def residence(start: int, nbytes: int) -> bytes:
    """Return 1 for each page of a mapped range that is in memory, and 0 for each that is not.

    It is empty if the system does not tell.
    """
    return backend.residence(*_whole_pages(start, nbytes))


def is_read_only(start: int) -> bool:
    """Return whether the kernel says that the byte at `start` can be read but not written."""
    return backend.is_read_only(start)


def _whole_pages(start: int, nbytes: int) -> tuple[int, int]:
    lead = start % PAGE_SIZE
    return start - lead, nbytes + lead


def shared_file_at(addresses: Sequence[int]) -> list[str | None]:
    """Return the path of the file that a write to each of `addresses` may change, or `None`."""
    spans = backend.shared_mappings()

    def find(address: int) -> str | None:
        index = bisect.bisect(spans, address, key=lambda span: span[0])
        return spans[index - 1][2] if index and address < spans[index - 1][1] else None

    return list(map(find, addresses))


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
