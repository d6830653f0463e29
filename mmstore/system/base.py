"""The interface that every back end has.

A hint may do nothing. Any other call keeps its contract, or says that it cannot, so that its
caller takes a slower way or refuses. Failures are an `OSError` with the errno that POSIX has.
"""

import errno
import mmap
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Literal, NamedTuple, TypeAlias

from mmstore.layout.ranges import Range

Identity: TypeAlias = tuple[int, ...]
# What a write to a mapping does: nothing good, stay in this process, or reach the file.
Access: TypeAlias = Literal["r", "c", "r+"]

FOREVER = 2**63 - 1  # the end of a range that covers whatever a file may grow to


def os_error(code: int, *filename: str) -> OSError:
    """Return the `OSError` for an errno."""
    return OSError(code, os.strerror(code), *filename)


class DiskSpace(NamedTuple):
    """The bytes that any user may still put on a file system, and those that this process may."""

    available: int
    free: int


class Backend(ABC):
    """The calls that differ between platforms. A default is what a system does that lacks one."""

    has_range_locks = False
    has_lasting_identity = False  # whether `identity` still differs once an inode is reused
    has_dir_fd = True  # whether names can be relative to an open directory
    # Whether being open keeps a file from being replaced, and being mapped from being shrunk.
    protects_open_files = False
    can_populate = False
    fsync_covers_mappings = False
    msync_is_durable = True  # or `sync` has to follow `sync_mapping`
    # Whether a mapping shows later writes to its file even where it is private, or was past the
    # end. Only then can a reader's pages be writable, and one mapping serve a file that grows.
    mappings_follow_files = False
    o_nonblock = o_nofollow = 0

    # Files

    @abstractmethod
    def open(self, path: str, flags: int, directory: int | None = None) -> int:
        """Open a file or a directory, which others may still write to, move and remove."""

    @abstractmethod
    def close(self, fd: int) -> None:
        """Close a descriptor, and so drop its locks. It is also called while Python exits."""

    def reopen(self, fd: int, path: str | None, flags: int) -> int | None:
        """Return a new open file description of `fd`, or `None` if `path` no longer finds it."""
        try:
            if path is None or not os.path.samestat(self.status(path), os.fstat(fd)):
                return None
            new = self.open(path, flags)
        except (FileNotFoundError, NotADirectoryError):
            return None
        return self._if_same(new, fd)  # a save may have come in between

    def _if_same(self, new: int, fd: int) -> int | None:
        if os.path.sameopenfile(new, fd):
            return new
        self.close(new)
        return None

    def allows(self, fd: int, flags: int) -> bool:
        """Return whether `fd` itself can stand in for one that `reopen` did not give."""
        return False

    def path_of(self, fd: int) -> str | None:
        """Return where an open file is now, or `None` if it was removed or there is no telling."""
        return None

    @abstractmethod
    def identity(self, fd: int) -> Identity:
        """Return what tells an open file from every other."""

    def status(self, path: str | int) -> os.stat_result:
        """Return an `os.stat` that is sure to have the device and the inode."""
        return os.stat(path)

    def reuses_identities(self, fd: int) -> bool:
        """Return whether this file's file system is an exception to `has_lasting_identity`."""
        return False

    def birth(self, path: str) -> Identity:
        """Return a value that changes when a union file system copies the file at `path` up."""
        return ()

    def may_be_copied_up(self, fd: int) -> bool:
        """Return whether mappings of `fd` may show a lower layer that writes no longer reach."""
        return False

    def check_not_a_device(self, path: str) -> None:
        """Raise if `path` reads like a file's, and the system would take it for a device."""
        return

    def is_pipe_name(self, path: str) -> bool:
        """Return whether `path` is of a pipe that would take even a stat for a connection."""
        return False

    @abstractmethod
    def read(self, fd: int, out: memoryview, offset: int) -> int:
        """Read some bytes at an offset, and return how many: none at the end."""

    @abstractmethod
    def write(self, fd: int, data: memoryview, offset: int) -> int:
        """Write some bytes at an offset, and return how many."""

    @abstractmethod
    def truncate(self, fd: int, size: int) -> None:
        """Set the length. EBUSY says that a mapping prevents it."""

    @abstractmethod
    def sync(self, fd: int) -> None:
        """Return once everything written to a file or a directory is on the disk."""

    @abstractmethod
    def wait_until_ready(self, fd: int, *, write: bool) -> None:
        """Block until a non-blocking pipe or socket is worth another read, or write."""

    # Space

    @abstractmethod
    def disk_space(self, fd: int) -> DiskSpace | None:
        """Return the room on the file system, if it says."""

    def allocate(self, fd: int, offset: int, nbytes: int) -> bool:
        """Grow a file and set disk space aside without writing, or return `False`."""
        return False

    def is_sparse(self, fd: int) -> bool:
        """Return whether a file may have `holes`."""
        return False

    def holes(self, fd: int, start: int, stop: int) -> Iterator[Range]:
        """Yield the ranges among these bytes that have no disk space."""
        return iter(())

    def make_sparse(self, fd: int) -> None:
        """Hint: let what is never written take no space."""
        return

    def shared_bytes(self, fd: int, start: int, stop: int) -> int:
        """Return how many of these bytes may need new blocks to be overwritten, as a reflink's."""
        return stop - start

    def unshare(self, fd: int, offset: int, nbytes: int) -> None:
        """Hint: give these bytes blocks of their own now."""
        return

    # The page cache

    def open_direct(self, fd: int, path: str | None, flags: int) -> int | None:
        """Hint: return a descriptor of the same file that bypasses the page cache."""
        return None

    def drop_cached(self, fd: int, offset: int, nbytes: int) -> None:
        """Hint: evict bytes from the page cache, except those that are dirty or mapped."""
        return

    def cache_in_small_pages(self, fd: int, offset: int, nbytes: int) -> None:
        """Hint: start to read what the page cache lacks of these bytes, into single pages."""
        return

    # Names. They are relative to `directory`, which is `None` unless the system `has_dir_fd`.

    def create_unnamed(self, directory: int | None) -> int | None:
        """Return the descriptor of a new file that has no name, if there are such files."""
        return None

    def link_unnamed(self, fd: int, directory: int | None, name: str) -> None:
        """Give a name to a file from `create_unnamed`."""
        raise os_error(errno.ENOSYS)

    @abstractmethod
    def rename(self, old: str, new: str, directory: int | None) -> None:
        """Move `old` over `new` atomically. EBUSY says that one of them is in use."""

    def rename_sparing(self, old: str, new: str, *, replace: bool) -> bool:
        """Move `old` to `new`, or return `False` if that is open, or exists and not `replace`.

        Only a system that `protects_open_files` can.
        """
        raise os_error(errno.ENOSYS)

    def guarding(self, path: str) -> AbstractContextManager[object]:
        """Keep other threads and processes from locking or replacing the file at `path`.

        It stands in for the writer's lock, where that has to be closed for a rename. It nests.
        """
        return nullcontext()

    def hold_name(self, fd: int) -> int | None:
        """Hint: return a descriptor until whose closing nobody can move or remove the file."""
        return None

    @abstractmethod
    def remove(self, name: str, directory: int | None) -> None:
        """Remove a file's name at once, even if it is open. EBUSY says that it has to stay."""

    def exchange(self, one: str, other: str) -> None:
        """Swap two paths atomically."""
        raise os_error(errno.ENOSYS)

    @abstractmethod
    def copy_permissions(self, old: str, new: int | str) -> None:
        """Give a descriptor or a path the permissions of `old`, if the file system has any."""

    @abstractmethod
    def make_private_directory(self, path: str) -> None:
        """Create a directory, closed to others where that does not pass on to what it holds."""

    @abstractmethod
    def is_ours(self, status: os.stat_result) -> bool:
        """Return whether a file may belong to the user of this process."""

    # Locks. Each belongs to an open file description, and goes when its process dies. A lock that
    # another has raises `BlockingIOError` or `PermissionError`, unless the caller would `wait`.

    @abstractmethod
    def lock_range(
        self, fd: int, start: int, stop: int, *, exclusive: bool, wait: bool = False
    ) -> None:
        """Lock some bytes, which keeps nobody from reading or writing them."""

    @abstractmethod
    def unlock_range(self, fd: int, start: int, stop: int) -> None:
        """Unlock some bytes. The rest of a shared lock stays, with no moment's gap."""

    @abstractmethod
    def is_locked(self, fd: int, byte: int) -> bool:
        """Return whether another has an exclusive lock on a byte."""

    @abstractmethod
    def locked_ranges(self, fd: int, start: int, wanted: Callable[[], list[Range]]) -> list[Range]:
        """Return what others have locked from `start` on, or somewhat more.

        Where asking is slow, the answer covers only the `wanted` ranges.
        """

    def mappings_hold_locks(self, fd: int) -> bool:
        """Return whether a mapping of `fd` keeps its locks once it is closed."""
        return False

    @abstractmethod
    def lock_file(self, fd: int, *, exclusive: bool, wait: bool = False) -> None:
        """Lock a whole file, on which nobody locks ranges."""

    @abstractmethod
    def unlock_file(self, fd: int) -> None:
        """Undo `lock_file`, for every copy of the descriptor."""

    @abstractmethod
    def open_directory_lock(self, path: str, held: int | None) -> int:
        """Return a token for `lock_directory`, which shares the lock of `held` if there is one."""

    @abstractmethod
    def lock_directory(self, token: int) -> None:
        """Lock a directory exclusively."""

    @abstractmethod
    def unlock_directory(self, token: int) -> None:
        """Undo `lock_directory`, for every copy of the token."""

    @abstractmethod
    def close_directory_lock(self, token: int) -> None:
        """Give a token up."""

    # Memory. A range begins at the start of a page, and a file's offset at a multiple of
    # `mmap.ALLOCATIONGRANULARITY`.

    @abstractmethod
    def map(self, fd: int, offset: int, nbytes: int, access: Access) -> int:
        """Map bytes of a file, and return their address."""

    @abstractmethod
    def remap(self, fd: int, offset: int, start: int, nbytes: int, access: Access) -> Access:
        """Give a mapping the access "r" or "c" in place. It gets "r" if "c" cannot be had."""

    @abstractmethod
    def unmap(self, start: int, nbytes: int) -> None:
        """Undo `map`. It is also called while Python exits."""

    @abstractmethod
    def sync_mapping(self, start: int, nbytes: int) -> None:
        """Write back the changed pages of a shared mapping."""

    @abstractmethod
    def map_anonymous(self, nbytes: int) -> mmap.mmap:
        """Return zeroed pages that no other process shares."""

    def map_again(self, start: int, nbytes: int) -> int | None:
        """Hint: return a new mapping of the same bytes of a file. It takes the private pages."""
        return None

    def prefer_huge_pages(self, start: int, nbytes: int) -> None:
        """Hint: back this memory with huge pages."""
        return

    def populate(self, start: int, nbytes: int) -> bool:
        """Fault pages in, and return whether that worked. EFAULT stands in for SIGBUS."""
        return False

    def discard_pages(self, start: int, nbytes: int) -> bool:
        """Make private pages show their file again, or return `False` if they must be remapped."""
        return False

    def residence(self, start: int, nbytes: int) -> bytes:
        """Hint: return 1 for each page that is in memory and 0 for each that is not, or nothing."""
        return b""

    @abstractmethod
    def is_read_only(self, start: int) -> bool:
        """Return whether the byte at an address can be read but not written."""

    def shared_mappings(self) -> list[tuple[int, int, str]]:
        """Return, in order, the address ranges where a write may change a file, and which file."""
        return [(0, 2**64, "a file, for all that this system can tell")]

    # The process

    def cpu_count(self) -> int:
        """Return how many CPUs this process may run on."""
        return os.cpu_count() or 1

    @abstractmethod
    def physical_memory(self) -> int:
        """Return how many bytes of memory the machine has."""

    @abstractmethod
    def exit_with_failure(self) -> None:
        """From an exit handler, make the exit status say failure, and skip no other handler."""

    def boot_id(self) -> str:
        """Hint: return a text that changes when the system starts, or an empty one."""
        return ""

    def is_amd(self) -> bool:
        """Hint: return whether AMD made the processor."""
        return False

    def share_one_heap(self) -> None:
        """Hint: have all threads allocate from one malloc arena."""
        return
