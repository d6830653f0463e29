"""The back end for Linux."""

import ctypes
import errno
import fcntl
import mmap
import os
import struct
from contextlib import suppress

from mmstore.layout.ranges import Range
from mmstore.system.base import FOREVER, Access, Identity, os_error
from mmstore.system.posix import HIDDEN_NAME, LIBC, Posix

_DESCRIPTORS = "/proc/self/fd"
# Memory that processes share has a name too: Python's own, or one that has been unlinked.
_SHARED_MEMORY, _UNLINKED = "/dev/shm/psm_", " (deleted)"

_EXT4, _XFS, _BTRFS, _TMPFS, _OVERLAYFS = 0xEF53, 0x58465342, 0x9123683E, 0x01021994, 0x794C7630
_AT_FDCWD, _AT_EMPTY_PATH, _STATX_BTIME = -100, 0x1000, 0x800
_FS_IOC_GETVERSION, _FS_IOC_FIEMAP = 0x80087601, 0xC020660B
_EXTENT_SHARED, _EXTENTS_AT_ONCE = 0x2000, 64
_FALLOC_FL_UNSHARE_RANGE = 0x40
_RENAME_EXCHANGE = 2
_MADV_POPULATE_READ, _MADV_POPULATE_WRITE = 22, 23
_MREMAP_AND_KEEP = 1 | 4  # MREMAP_MAYMOVE and MREMAP_DONTUNMAP
_M_ARENA_MAX = -8
_READ_AHEAD = 128 << 10  # the kernel cuts longer advice short, to a limit of the device's

_FIEMAP = struct.Struct("QQIII4x")  # start, length, flags, extents found, room for extents
_FIEMAP_EXTENT = struct.Struct("Q8xQ16xI12x")  # start, length, flags
_FLOCK = struct.Struct("hhqqi4x")  # type, whence, start, length, process
_STATFS = ctypes.c_ulong * 32  # whose first field is the type


class PosixOnLinux(Posix):
    """The portable back end, with what all processes that share a file on Linux must agree on.

    flock(2) and range locks ignore each other here, so two kinds of lock would admit two writers.
    Identities travel between processes in pickles, and overlayfs copies up under any reader.
    """

    has_range_locks = has_lasting_identity = True
    # Without it a private mapping counts against memory, so a larger file could not be mapped.
    map_flags = getattr(mmap, "MAP_NORESERVE", 0x4000)

    def identity(self, fd: int) -> Identity:
        status, version = os.fstat(fd), bytearray(8)
        # Each file system offers one or both of an inode's generation and its time of birth.
        with suppress(OSError):
            fcntl.ioctl(fd, _FS_IOC_GETVERSION, version)
        return status.st_dev, status.st_ino, int.from_bytes(version), *_birth_time(fd, "")

    def birth(self, path: str) -> Identity:
        return _birth_time(_AT_FDCWD, path)

    def may_be_copied_up(self, fd: int) -> bool:
        return _file_system(fd) == _OVERLAYFS

    def set_lock(self, fd: int, kind: int, start: int, stop: int, *, wait: bool = False) -> None:
        request = _FLOCK.pack(kind, os.SEEK_SET, start, 0 if stop == FOREVER else stop - start, 0)
        fcntl.fcntl(fd, fcntl.F_OFD_SETLKW if wait else fcntl.F_OFD_SETLK, request)

    def find_lock(self, fd: int, start: int, stop: int) -> Range | None:
        request = _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, start, stop - start, 0)
        kind, _, first, length, _ = _FLOCK.unpack(fcntl.fcntl(fd, fcntl.F_OFD_GETLK, request))
        return None if kind == fcntl.F_UNLCK else (first, first + length if length else FOREVER)


class Linux(PosixOnLinux):
    """Adds /proc, O_TMPFILE, O_DIRECT, fallocate(2), renameat2(2) and madvise(2)."""

    can_populate = fsync_covers_mappings = mappings_follow_files = True

    def path_of(self, fd: int) -> str | None:
        try:
            path = os.readlink(f"{_DESCRIPTORS}/{fd}")
        except OSError:
            return None
        is_hidden = HIDDEN_NAME.search(path) is not None
        return None if is_hidden or path[0] != "/" or path.endswith(_UNLINKED) else path

    def reopen(self, fd: int, path: str | None, flags: int) -> int | None:
        try:
            return os.open(f"{_DESCRIPTORS}/{fd}", flags)
        except FileNotFoundError:
            if os.path.isdir(_DESCRIPTORS):
                raise
        return super().reopen(fd, path, flags)

    def free_blocks(self, fd: int, disk: os.statvfs_result) -> int:
        # What is free and not available is root's on ext4, but nobody's on Btrfs.
        return disk.f_bavail if _file_system(fd) == _BTRFS else disk.f_bfree

    def allocate(self, fd: int, offset: int, nbytes: int) -> bool:
        return fallocate(fd, 0, offset, nbytes)

    def shared_bytes(self, fd: int, start: int, stop: int) -> int:
        shared, count = 0, _EXTENTS_AT_ONCE
        while start < stop and count == _EXTENTS_AT_ONCE:
            table = bytearray(_FIEMAP.size + _EXTENTS_AT_ONCE * _FIEMAP_EXTENT.size)
            _FIEMAP.pack_into(table, 0, start, stop - start, 0, 0, _EXTENTS_AT_ONCE)
            try:
                fcntl.ioctl(fd, _FS_IOC_FIEMAP, table)
            except OSError:  # a file system that lists no extents
                break
            count = _FIEMAP.unpack_from(table)[3]
            extents = table[_FIEMAP.size :][: count * _FIEMAP_EXTENT.size]
            for first, length, flags in _FIEMAP_EXTENT.iter_unpack(extents):
                if flags & _EXTENT_SHARED:
                    shared += min(first + length, stop) - max(first, start)
                start = first + length
        return shared

    def unshare(self, fd: int, offset: int, nbytes: int) -> None:
        fallocate(fd, _FALLOC_FL_UNSHARE_RANGE, offset, nbytes)

    def open_direct(self, fd: int, path: str | None, flags: int) -> int | None:
        with suppress(OSError):
            return self.reopen(fd, path, flags | os.O_DIRECT)
        return None

    def drop_cached(self, fd: int, offset: int, nbytes: int) -> None:
        os.posix_fadvise(fd, offset, nbytes, os.POSIX_FADV_DONTNEED)

    def cache_in_small_pages(self, fd: int, offset: int, nbytes: int) -> None:
        for at in range(offset, offset + nbytes, _READ_AHEAD):
            os.posix_fadvise(fd, at, min(_READ_AHEAD, offset + nbytes - at), os.POSIX_FADV_WILLNEED)

    def create_unnamed(self, directory: int | None) -> int | None:
        if not hasattr(os, "O_TMPFILE") or not os.path.isdir(_DESCRIPTORS):
            return None
        try:
            return os.open(".", os.O_TMPFILE | os.O_RDWR, 0o666, dir_fd=directory)
        except OSError as error:
            if error.errno in (errno.EOPNOTSUPP, errno.EISDIR, errno.EINVAL):
                return None
            raise

    def link_unnamed(self, fd: int, directory: int | None, name: str) -> None:
        # Without a directory descriptor Python calls link(2), which does not follow /proc's links.
        os.link(f"{_DESCRIPTORS}/{fd}", name, src_dir_fd=directory, dst_dir_fd=directory)

    def exchange(self, one: str, other: str) -> None:
        if not hasattr(LIBC, "renameat2"):
            raise os_error(errno.ENOSYS)
        old, new = os.fsencode(one), os.fsencode(other)
        if LIBC.renameat2(_AT_FDCWD, old, _AT_FDCWD, new, _RENAME_EXCHANGE):
            raise os_error(ctypes.get_errno())

    def mappings_hold_locks(self, fd: int) -> bool:
        # On overlayfs a mapping holds the underlying file's description, and on FUSE it may.
        return _file_system(fd) in (_EXT4, _XFS, _BTRFS, _TMPFS)

    def _map(self, fd: int, offset: int, at: int | None, nbytes: int, access: Access) -> int:
        # torch ignores read-only flags, and would crash on pages that cannot be written.
        return super()._map(fd, offset, at, nbytes, "c" if access == "r" else access)

    def prefer_huge_pages(self, start: int, nbytes: int) -> None:
        if hasattr(mmap, "MADV_HUGEPAGE"):
            _madvise(start, nbytes, mmap.MADV_HUGEPAGE)

    def populate(self, start: int, nbytes: int) -> bool:
        return _madvise(start, nbytes, _MADV_POPULATE_READ)

    def discard_pages(self, start: int, nbytes: int) -> bool:
        return _madvise(start, nbytes, mmap.MADV_DONTNEED)

    def map_again(self, start: int, nbytes: int) -> int | None:
        remap, size = LIBC["mremap"], ctypes.c_size_t(nbytes)
        remap.restype = ctypes.c_ssize_t
        # Since Linux 5.13 this moves only the pages, and leaves the old range mapped.
        base: int = remap(ctypes.c_void_p(start), size, size, _MREMAP_AND_KEEP, None)
        return None if base == -1 else base

    def is_read_only(self, start: int) -> bool:
        page = start - start % mmap.PAGESIZE
        return not _madvise(page, 1, _MADV_POPULATE_WRITE) and self.populate(page, 1)

    def shared_mappings(self) -> list[tuple[int, int, str]]:
        found = []
        with open("/proc/self/maps", "rb") as maps:
            for line in maps.read().splitlines():
                bounds, access, *_, name = line.split(maxsplit=5)
                if name.startswith(b"/") and access.endswith(b"s"):
                    path = os.fsdecode(name)
                    if not path.startswith(_SHARED_MEMORY) and not path.endswith(_UNLINKED):
                        start, stop = (int(bound, 16) for bound in bounds.split(b"-"))
                        found.append((start, stop, path))
        return found

    def cpu_count(self) -> int:
        return len(os.sched_getaffinity(0))

    def boot_id(self) -> str:
        with suppress(OSError), open("/proc/sys/kernel/random/boot_id") as text:
            return text.read().strip()
        return ""

    def is_amd(self) -> bool:
        with suppress(OSError), open("/proc/cpuinfo", "rb") as info:
            return b"AuthenticAMD" in info.read(256)
        return False

    def share_one_heap(self) -> None:
        if hasattr(LIBC, "mallopt"):
            LIBC.mallopt(_M_ARENA_MAX, 1)


def fallocate(fd: int, mode: int, offset: int, nbytes: int) -> bool:
    """Call fallocate(2), and return `False` if the file system cannot do what `mode` asks."""
    while LIBC.fallocate(fd, mode, ctypes.c_int64(offset), ctypes.c_int64(nbytes)):
        if (code := ctypes.get_errno()) in (errno.EOPNOTSUPP, errno.ENOSYS, errno.EINVAL):
            return False
        if code != errno.EINTR:
            raise os_error(code)
    return True


def _birth_time(fd: int, path: str) -> Identity:
    """Return the `stx_btime` of statx(2), which is zero if the file system keeps none."""
    status = ctypes.create_string_buffer(256)
    if hasattr(LIBC, "statx"):
        LIBC.statx(fd, os.fsencode(path), _AT_EMPTY_PATH, _STATX_BTIME, status)
    return struct.unpack_from("qI", status, 80)


def _file_system(fd: int) -> int:
    """Return the magic number that fstatfs(2) gives, or 0."""
    status = _STATFS()
    return 0 if LIBC.fstatfs(fd, status) else int(status[0])


def _madvise(start: int, nbytes: int, advice: int) -> bool:
    return not LIBC.madvise(ctypes.c_void_p(start), ctypes.c_size_t(nbytes), advice)
