"""Mappings on Windows, where a view can be neither split nor mapped over."""

import ctypes
import errno
import functools
import mmap
import operator
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from ctypes import byref, c_size_t, c_uint32, c_uint64

from mmstore.system import kernel32 as k
from mmstore.system.base import Access, Backend

_READONLY, _READWRITE, _WRITECOPY, _NO_ACCESS = 2, 4, 8, 1
_EXECUTE_READ, _EXECUTE_WRITECOPY = 0x20, 0x80
_SECTIONS = {"r": _READONLY, "c": _WRITECOPY, "r+": _READWRITE}
_VIEWS = {"r": 4, "c": 1, "r+": 2}  # FILE_MAP_READ, FILE_MAP_COPY and FILE_MAP_WRITE
_RESERVE_TOP_DOWN, _RELEASE, _MAPPED = 0x2000 | 0x100000, 0x8000, 0x40000
_MAX_PATH = 32768
_COMMIT_LIMIT = (
    "Windows counts all of a copy-on-write mapping against memory and the paging file, which have "
    "no room for {:,} bytes. Use mode 'r' or 'r+', or enlarge the paging file"
)


class _Region(ctypes.Structure):
    """MEMORY_BASIC_INFORMATION."""

    _fields_ = (
        *(("start", c_size_t), ("allocation", c_size_t), ("first_protection", c_uint32)),
        *(("nbytes", c_size_t), ("state", c_uint32), ("protection", c_uint32), ("kind", c_uint32)),
    )


class Win32Memory(Backend):
    """The part of the Windows back end that maps."""

    msync_is_durable = False
    _placing = threading.RLock()  # so that no new view takes the place of one that is being swapped

    def map(self, fd: int, offset: int, nbytes: int, access: Access) -> int:
        with _section(fd, access) as section, self._placing:
            # Windows hands addresses out from the bottom. Up here, nothing else comes to take the
            # place of a shared view during `remap`.
            at = _free_at_the_top(nbytes) if access == "r+" else None
            view = functools.partial(k.MapViewOfFileEx, section, *_span(offset, nbytes, access))
            if base := view(at) or (at and view(None)):
                return int(base)
            error = k.failure()
        if error.errno == errno.ENOMEM and access == "c":
            raise OSError(errno.ENOMEM, _COMMIT_LIMIT.format(nbytes))
        raise error

    def remap(self, fd: int, offset: int, start: int, nbytes: int, access: Access) -> Access:
        # First, so that the file is out of reach whatever comes next.
        k.check(k.VirtualProtect(start, nbytes, _READONLY, byref(c_uint32())))
        if access == "r":
            return "r"
        with _section(fd, "c") as section, self._placing:
            if not (trial := k.MapViewOfFileEx(section, *_span(offset, nbytes, "c"), None)):
                return "r"  # the commit limit has no room for it
            k.UnmapViewOfFile(trial)
            steps = [
                functools.partial(k.unmap_with_gil, start),
                functools.partial(k.map_with_gil, section, *_span(offset, nbytes, "c"), start),
            ]
            # No bytecode runs between the two, and so no other Python thread or signal handler.
            if list(map(operator.call, steps))[-1]:
                return "c"
            k.check(k.MapViewOfFileEx(section, *_span(offset, nbytes, "r"), start))
        return "r"

    # The default is there because module globals may be gone at exit.
    def unmap(self, start: int, nbytes: int, unmap: Callable[..., int] = k.UnmapViewOfFile) -> None:
        unmap(start)

    def sync_mapping(self, start: int, nbytes: int) -> None:
        for _ in k.attempts(10):
            # NTFS answers so while it is itself writing some of the pages back.
            if k.FlushViewOfFile(start, nbytes):
                return
            if k.last_error() != k.LOCK_VIOLATION:
                break
        raise k.failure()

    def map_anonymous(self, nbytes: int) -> mmap.mmap:
        return mmap.mmap(-1, nbytes)

    def is_read_only(self, start: int) -> bool:
        region = _region_at(start)
        return region is not None and region.protection & 0xFF in (_READONLY, _EXECUTE_READ)

    def shared_mappings(self) -> list[tuple[int, int, str]]:
        found, at, name = [], 0, ctypes.create_unicode_buffer(_MAX_PATH)
        while region := _region_at(at):
            at = region.start + region.nbytes
            # A page of a copy-on-write view is called writable too, once it has been copied.
            is_private = region.first_protection in (_WRITECOPY, _EXECUTE_WRITECOPY)
            is_shared = region.kind == _MAPPED and region.protection == _READWRITE
            # Memory that processes share is a view too, but has no file.
            if (
                is_shared
                and not is_private
                and k.GetMappedFileNameW(k.GetCurrentProcess(), region.start, name, len(name))
            ):
                found.append((region.start, at, name.value))
        return found

    def physical_memory(self) -> int:
        status = (c_uint64 * 8)(64)  # MEMORYSTATUSEX, which starts with its own size
        k.check(k.GlobalMemoryStatusEx(status))
        return int(status[1])


@contextmanager
def _section(fd: int, access: Access) -> Iterator[int]:
    """Give a file mapping object of the whole file. Its views keep it."""
    section = k.check(k.CreateFileMappingW(k.handle_of(fd), None, _SECTIONS[access], 0, 0, None))
    try:
        yield section
    finally:
        k.CloseHandle(section)


def _span(offset: int, nbytes: int, access: Access) -> tuple[int, int, int, int]:
    low, high = k.halves(offset)
    return _VIEWS[access], high, low, nbytes


def _free_at_the_top(nbytes: int) -> int | None:
    at: int | None = k.VirtualAlloc(None, nbytes, _RESERVE_TOP_DOWN, _NO_ACCESS)
    if at:
        k.VirtualFree(at, 0, _RELEASE)
    return at


def _region_at(address: int) -> _Region | None:
    region = _Region()
    return region if k.VirtualQuery(address, byref(region), ctypes.sizeof(region)) else None
