"""The portable back end, on which those for Linux and macOS build."""

import ctypes
import errno
import fcntl
import mmap
import os
import re
import select
import stat
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress

from mmstore.layout.ranges import Range
from mmstore.system.base import FOREVER, Access, Backend, DiskSpace, Identity, os_error

LIBC = ctypes.CDLL(None, use_errno=True)
# NFS and FUSE remove an open file by giving it such a name until it is closed.
HIDDEN_NAME = re.compile(r"/\.(nfs|fuse_hidden)[0-9a-f]+$")

_POINTER, _SIZE, _INT = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
# Files are mapped through libc, since `mmap.mmap` costs a descriptor each and has no MAP_FIXED.
LIBC.mmap.argtypes = [_POINTER, _SIZE, _INT, _INT, _INT, ctypes.c_int64]
LIBC.mmap.restype = _POINTER
LIBC.munmap.argtypes = [_POINTER, _SIZE]
LIBC.msync.argtypes = [_POINTER, _SIZE, _INT]

_MAP_FIXED, _MAP_FAILED = 0x10, ctypes.c_void_p(-1).value
_HAS_PREADV = hasattr(os, "preadv")  # POSIX has none, nor has a Python built for macOS 10
_COPIED_AT_ONCE = 1 << 20
_LOW_BIT = b"\0\1" * 128
_NO_MODES = (errno.EPERM, errno.EOPNOTSUPP, errno.ENOTSUP, errno.ENOSYS, errno.EACCES, errno.EINVAL)


class Posix(Backend):
    """The calls that differ between platforms, made with what any POSIX system has."""

    has_lasting_identity = hasattr(os.stat_result, "st_birthtime")
    o_nonblock, o_nofollow = os.O_NONBLOCK, os.O_NOFOLLOW
    map_flags = 0
    ms_sync = {"freebsd": 0, "openbsd": 2}.get(sys.platform.rstrip("0123456789"), 4)
    poll_timeout: int | None = None  # milliseconds after which another try is worth it anyway

    # Files

    def open(self, path: str, flags: int, directory: int | None = None) -> int:
        return os.open(path, flags, 0o666, dir_fd=directory)

    # The default is there because the module `os` may be empty at exit.
    def close(self, fd: int, close: Callable[[int], None] = os.close) -> None:
        close(fd)

    def allows(self, fd: int, flags: int) -> bool:
        have = fcntl.fcntl(fd, fcntl.F_GETFL)
        # With O_APPEND, pwrite(2) may ignore its offset.
        is_misled = flags != os.O_RDONLY and have & os.O_APPEND
        return have & os.O_ACCMODE in (flags, os.O_RDWR) and not is_misled

    def identity(self, fd: int) -> Identity:
        status = os.fstat(fd)
        born = int(getattr(status, "st_birthtime", 0) * 1e6)
        return status.st_dev, status.st_ino, getattr(status, "st_gen", 0), born

    def read(self, fd: int, out: memoryview, offset: int) -> int:
        if _HAS_PREADV:
            return os.preadv(fd, [out], offset)
        data = os.pread(fd, min(len(out), _COPIED_AT_ONCE), offset)
        out[: len(data)] = data
        return len(data)

    def write(self, fd: int, data: memoryview, offset: int) -> int:
        return os.pwrite(fd, data, offset)

    def truncate(self, fd: int, size: int) -> None:
        os.ftruncate(fd, size)

    def sync(self, fd: int) -> None:
        os.fsync(fd)

    def wait_until_ready(self, fd: int, *, write: bool) -> None:
        poller = select.poll()
        poller.register(fd, select.POLLOUT if write else select.POLLIN)
        poller.poll(self.poll_timeout)

    # Space. Nothing is allocated, since posix_fallocate(3) may write a byte to each block, and
    # race with writers.

    def disk_space(self, fd: int) -> DiskSpace | None:
        if not (disk := os.fstatvfs(fd)).f_blocks:
            return None
        return DiskSpace(disk.f_bavail * disk.f_frsize, self.free_blocks(fd, disk) * disk.f_frsize)

    def free_blocks(self, fd: int, disk: os.statvfs_result) -> int:
        """Return how many blocks this process can count on."""
        return disk.f_bavail

    def is_sparse(self, fd: int) -> bool:
        status = os.fstat(fd)
        return status.st_blocks * 512 < status.st_size

    def holes(self, fd: int, start: int, stop: int) -> Iterator[Range]:
        while start < stop and (start := os.lseek(fd, start, os.SEEK_HOLE)) < stop:
            try:
                end = min(stop, os.lseek(fd, start, os.SEEK_DATA))
            except OSError as error:
                if error.errno != errno.ENXIO:  # the hole ends the file
                    raise
                end = stop
            yield start, end
            start = max(end, start + 1)

    # Names

    def rename(self, old: str, new: str, directory: int | None) -> None:
        os.rename(old, new, src_dir_fd=directory, dst_dir_fd=directory)

    def remove(self, name: str, directory: int | None) -> None:
        os.unlink(name, dir_fd=directory)

    def copy_permissions(self, old: str, new: int | str) -> None:
        status = os.stat(old)
        with suppress(OSError):
            os.chown(new, status.st_uid if os.geteuid() == 0 else -1, status.st_gid)
        try:
            os.chmod(new, stat.S_IMODE(status.st_mode))
        except OSError as error:
            if error.errno not in _NO_MODES:
                raise

    def make_private_directory(self, path: str) -> None:
        os.mkdir(path, 0o700)

    def is_ours(self, status: os.stat_result) -> bool:
        return status.st_uid == os.geteuid()

    # Locks. The classic ones of fcntl(2) will not do for ranges: a process loses them all when it
    # closes any descriptor of the file. A system that `has_range_locks` supplies the first two.

    def set_lock(self, fd: int, kind: int, start: int, stop: int, *, wait: bool = False) -> None:
        """Set a range to `F_RDLCK`, `F_WRLCK` or `F_UNLCK`."""
        raise os_error(errno.ENOSYS)

    def find_lock(self, fd: int, start: int, stop: int) -> Range | None:
        """Return one range that another description has locked and that overlaps this one."""
        raise os_error(errno.ENOSYS)

    def lock_range(
        self, fd: int, start: int, stop: int, *, exclusive: bool, wait: bool = False
    ) -> None:
        self.set_lock(fd, fcntl.F_WRLCK if exclusive else fcntl.F_RDLCK, start, stop, wait=wait)

    def unlock_range(self, fd: int, start: int, stop: int) -> None:
        self.set_lock(fd, fcntl.F_UNLCK, start, stop)

    def is_locked(self, fd: int, byte: int) -> bool:
        return self.find_lock(fd, byte, byte + 1) is not None

    def locked_ranges(self, fd: int, start: int, wanted: Callable[[], list[Range]]) -> list[Range]:
        held, unknown = [], [(start, FOREVER)]
        while unknown:
            start, stop = unknown.pop()
            if found := self.find_lock(fd, start, stop):
                held.append(found)
                first, last = found
                unknown += [(a, b) for a, b in ((start, first), (last, stop)) if a < b]
        return held

    def lock_file(self, fd: int, *, exclusive: bool, wait: bool = False) -> None:
        kind = fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH
        fcntl.flock(fd, kind if wait else kind | fcntl.LOCK_NB)

    def unlock_file(self, fd: int) -> None:
        fcntl.flock(fd, fcntl.LOCK_UN)

    def open_directory_lock(self, path: str, held: int | None) -> int:
        return os.open(path, os.O_RDONLY) if held is None else os.dup(held)

    def lock_directory(self, token: int) -> None:
        self.lock_file(token, exclusive=True)

    def unlock_directory(self, token: int) -> None:
        self.unlock_file(token)

    def close_directory_lock(self, token: int) -> None:
        os.close(token)

    # Memory

    def map(self, fd: int, offset: int, nbytes: int, access: Access) -> int:
        return self._map(fd, offset, None, nbytes, access)

    def remap(self, fd: int, offset: int, start: int, nbytes: int, access: Access) -> Access:
        self._map(fd, offset, start, nbytes, access)
        return access

    def _map(self, fd: int, offset: int, at: int | None, nbytes: int, access: Access) -> int:
        protection = mmap.PROT_READ if access == "r" else mmap.PROT_READ | mmap.PROT_WRITE
        flags = (mmap.MAP_PRIVATE if access == "c" else mmap.MAP_SHARED) | self.map_flags
        base: int = LIBC.mmap(at, nbytes, protection, flags | _MAP_FIXED * bool(at), fd, offset)
        if base == _MAP_FAILED:
            raise os_error(ctypes.get_errno())
        return base

    # The default is there because module globals may be gone at exit.
    def unmap(self, start: int, nbytes: int, munmap: Callable[..., int] = LIBC.munmap) -> None:
        munmap(start, nbytes)

    def sync_mapping(self, start: int, nbytes: int) -> None:
        if LIBC.msync(start, nbytes, self.ms_sync):
            raise os_error(ctypes.get_errno())

    def map_anonymous(self, nbytes: int) -> mmap.mmap:
        return mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE)

    def residence(self, start: int, nbytes: int) -> bytes:
        states = ctypes.create_string_buffer(-(-nbytes // mmap.PAGESIZE))
        failed = LIBC.mincore(ctypes.c_void_p(start), ctypes.c_size_t(nbytes), states)
        return b"" if failed else states.raw.translate(_LOW_BIT)

    def is_read_only(self, start: int) -> bool:
        # The kernel answers EFAULT where a store would be SIGSEGV. The byte keeps its value.
        byte, (source, sink) = (ctypes.c_void_p(start), ctypes.c_size_t(1)), os.pipe()
        try:
            return bool(LIBC.write(sink, *byte) == 1 and LIBC.read(source, *byte) != 1)
        finally:
            os.close(source)
            os.close(sink)

    # The process

    def physical_memory(self) -> int:
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")

    def exit_with_failure(self) -> None:
        # `os._exit` would lose what open files have buffered. C's handlers run after Python's,
        # the newest first.
        LIBC["__cxa_atexit"](LIBC["_exit"], ctypes.c_void_p(1), None)
        LIBC["__cxa_atexit"](LIBC["fflush"], None, None)
