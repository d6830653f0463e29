"""The portable back end, and so the interface that every back end has.

A hint may do nothing. Any other call keeps its contract, or says that it cannot, so that its
caller takes a slower way or refuses.
"""

import ctypes
import errno
import fcntl
import os
import sys
from typing import TypeAlias

from mmstore.layout.ranges import Range

Identity: TypeAlias = tuple[int, ...]

FOREVER = 2**63 - 1  # the end of a range that covers whatever a file may grow to
LIBC = ctypes.CDLL(None, use_errno=True)


def os_error(code: int, *filename: str) -> OSError:
    """Return the `OSError` for an errno."""
    return OSError(code, os.strerror(code), *filename)


class Posix:
    """The calls that differ between platforms, made with what any POSIX system has."""

    has_range_locks = False  # whether `lock_range` and `find_lock` work
    has_lasting_identity = hasattr(os.stat_result, "st_birthtime")  # once an inode is reused
    can_populate = False
    fsync_covers_mappings = False
    map_flags = 0
    ms_sync = {"darwin": 0x10, "freebsd": 0, "openbsd": 2}.get(sys.platform.rstrip("0123456789"), 4)

    # Files

    def path_of(self, fd: int) -> str | None:
        """Return where an open file is now, or `None` if it was removed or there is no telling."""
        return None

    def reopen(self, fd: int, path: str | None, flags: int) -> int | None:
        """Return a new open file description of `fd`, or `None` if `path` no longer finds it."""
        try:
            if path is None or not os.path.samestat(os.stat(path), os.fstat(fd)):
                return None
            new = os.open(path, flags)
        except (FileNotFoundError, NotADirectoryError):
            return None
        if os.path.sameopenfile(new, fd):  # a save may have come in between
            return new
        os.close(new)
        return None

    def identity(self, fd: int) -> Identity:
        """Return what tells an open file from every other."""
        status = os.fstat(fd)
        born = int(getattr(status, "st_birthtime", 0) * 1e6)
        return status.st_dev, status.st_ino, getattr(status, "st_gen", 0), born

    def birth(self, path: str) -> Identity:
        """Return a value that changes when a union file system copies the file at `path` up."""
        return ()

    def may_be_copied_up(self, fd: int) -> bool:
        """Return whether mappings of `fd` may show a lower layer that writes no longer reach."""
        return False

    def free_blocks(self, fd: int, disk: os.statvfs_result) -> int:
        """Return how many blocks this process can count on."""
        return disk.f_bavail

    def allocate(self, fd: int, offset: int, nbytes: int) -> bool:
        """Grow a file and set disk space aside without writing, or return `False`."""
        return False  # posix_fallocate(3) may write a byte to each block, and race with writers

    def shared_bytes(self, fd: int, start: int, stop: int) -> int:
        """Return how many of these bytes may share their blocks with a reflinked copy."""
        return stop - start

    def unshare(self, fd: int, offset: int, nbytes: int) -> None:
        """Hint: give these bytes blocks of their own now."""

    def open_direct(self, fd: int, path: str | None, flags: int) -> int | None:
        """Hint: return a descriptor of the same file that bypasses the page cache."""
        return None

    def drop_cached(self, fd: int, offset: int, nbytes: int) -> None:
        """Hint: evict bytes from the page cache, except those that are dirty or mapped."""

    def cache_in_small_pages(self, fd: int, offset: int, nbytes: int) -> None:
        """Hint: start to read what the page cache lacks of these bytes, into single pages."""

    def sync(self, fd: int) -> None:
        """Return once everything written is on the disk. Darwin's fsync(2) stops at its cache."""
        if hasattr(fcntl, "F_FULLFSYNC"):
            fcntl.fcntl(fd, fcntl.F_FULLFSYNC)
        else:
            os.fsync(fd)

    # Names

    def create_unnamed(self, directory: int) -> int | None:
        """Return the descriptor of a new file that has no name, if there are such files."""
        return None

    def link_unnamed(self, fd: int, directory: int, name: str) -> None:
        """Give a name to a file from `create_unnamed`."""
        raise os_error(errno.ENOSYS)

    def exchange(self, one: str, other: str) -> None:
        """Swap two paths atomically."""
        raise os_error(errno.ENOSYS)

    # Locks that belong to an open file description. The classic ones of fcntl(2) will not do:
    # a process loses them all when it closes any descriptor of the file.

    def lock_range(self, fd: int, kind: int, start: int, stop: int, *, wait: bool = False) -> None:
        """Set a range to `F_RDLCK`, `F_WRLCK` or `F_UNLCK`."""
        raise os_error(errno.ENOSYS)

    def find_lock(self, fd: int, start: int, stop: int) -> Range | None:
        """Return one range that another description has locked and that overlaps this one."""
        raise os_error(errno.ENOSYS)

    def mappings_hold_locks(self, fd: int) -> bool:
        """Return whether a mapping of `fd` keeps its locks once it is closed."""
        return False

    # Memory. A range begins at the start of a page.

    def prefer_huge_pages(self, start: int, nbytes: int) -> None:
        """Hint: back this memory with huge pages."""

    def populate(self, start: int, nbytes: int) -> bool:
        """Fault pages in, and return whether that worked. EFAULT stands in for SIGBUS."""
        return False

    def discard_pages(self, start: int, nbytes: int) -> bool:
        """Make private pages show their file again, or return `False` if they must be remapped."""
        return False

    def map_again(self, start: int, nbytes: int) -> int | None:
        """Hint: return a new mapping of the same bytes of a file. It takes the private pages."""
        return None

    def is_read_only(self, start: int) -> bool:
        """Return whether the byte at an address can be read but not written."""
        # The kernel answers EFAULT where a store would be SIGSEGV. The byte keeps its value.
        byte, (source, sink) = (ctypes.c_void_p(start), ctypes.c_size_t(1)), os.pipe()
        try:
            return bool(LIBC.write(sink, *byte) == 1 and LIBC.read(source, *byte) != 1)
        finally:
            os.close(source)
            os.close(sink)

    def shared_mappings(self) -> list[tuple[int, int, str]]:
        """Return, in order, the address ranges where a write may change a file, and which file."""
        return [(0, 2**64, "a file, for all that the posix back end can tell")]

    # The process

    def cpu_count(self) -> int:
        """Return how many CPUs this process may run on."""
        return os.cpu_count() or 1

    def boot_id(self) -> str:
        """Hint: return a text that changes when the system starts, or an empty one."""
        return ""

    def is_amd(self) -> bool:
        """Hint: return whether AMD made the processor."""
        return False

    def share_one_heap(self) -> None:
        """Hint: have all threads allocate from one malloc arena."""
