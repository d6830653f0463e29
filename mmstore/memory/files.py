"""The file layer. A native file is written, synced and renamed here, so tests can replace it."""

import ctypes
import errno
import fcntl
import os
import stat
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TypeAlias

from mmstore.errors import CorruptError, UnsupportedError
from mmstore.layout.dtypes import Array

Bytes: TypeAlias = bytes | bytearray | memoryview | Array
Identity: TypeAlias = tuple[int, ...]

PAGE = 4096  # the unit of the file format and of direct writes, whatever the machine's page size
LIBC = ctypes.CDLL(None, use_errno=True)

_DESCRIPTORS = "/proc/self/fd"
_FS_IOC_GETVERSION = 0x80087601
_AT_EMPTY_PATH, _STATX_BTIME = 0x1000, 0x800
_LARGE_GROWTH = 64 << 20


def round_up(value: int, unit: int) -> int:
    """Return the first multiple of `unit` that is at least `value`."""
    return -(-value // unit) * unit


@contextmanager
def naming(path: str) -> Iterator[None]:
    """Put `path` in an `OSError`, which otherwise names a descriptor, a temporary or nothing."""
    try:
        yield
    except OSError as error:
        if error.errno is None:
            raise
        raise OSError(error.errno, error.strerror, path) from None


class File:
    """An open file. `name` is for messages, and `path` is where it was when opened."""

    fd = -1  # for `__del__`, if `__init__` is interrupted

    def __init__(self, fd: int, name: str, path: str | None = None) -> None:
        self.fd = fd
        self.name = name
        self.path = path

    @classmethod
    def open(cls, path: str, flags: int) -> "File":
        """Open `path`, which must not be a directory."""
        file = cls(os.open(path, flags, 0o666), path)
        status = os.fstat(file.fd)
        if stat.S_ISDIR(status.st_mode):
            raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), path)
        try:  # one call, where `realpath` makes one for each part
            file.path = os.readlink(f"{_DESCRIPTORS}/{file.fd}")
        except OSError:
            file.path = ""
        if not file.path.startswith("/") or file.path.endswith(" (deleted)"):
            file.path = os.path.realpath(path)
        return file

    @classmethod
    def behind(cls, fd: int, name: str, flags: int) -> "File":
        """Open the file that someone else's descriptor refers to, without sharing its state."""
        try:
            path = os.path.realpath(f"{_DESCRIPTORS}/{fd}", strict=True)
        except OSError:
            path = None
        return cls(os.dup(fd), name, path).reopen(flags)

    def reopen(self, flags: int) -> "File":
        """Open this file again, with an open file description and so locks of its own."""
        with naming(self.name):
            if os.path.isdir(_DESCRIPTORS):
                return File(os.open(f"{_DESCRIPTORS}/{self.fd}", flags), self.name, self.path)
            if self.path is None or not self.is_at(self.path):
                raise OSError(errno.ESTALE, "The file has been moved or replaced")
            return File(os.open(self.path, flags), self.name, self.path)

    def direct(self, flags: int = os.O_RDWR) -> "File | None":
        """Return this file opened to bypass the page cache, where that is possible."""
        if hasattr(os, "O_DIRECT"):
            with suppress(OSError):
                return self.reopen(flags | os.O_DIRECT)
        return None

    def check_regular(self) -> None:
        """Refuse a pipe or a device, which can be neither mapped nor replaced."""
        if not stat.S_ISREG(os.fstat(self.fd).st_mode):
            raise UnsupportedError(
                f"{self.name} is a pipe or a device, and a store needs a regular file. "
                "Stream through it with save and load"
            )

    def is_at(self, path: str) -> bool:
        """Return whether `path` names this file now."""
        try:
            return os.path.samestat(os.stat(path), os.fstat(self.fd))
        except (FileNotFoundError, NotADirectoryError):
            return False

    def identity(self) -> Identity:
        """Return a value that no other file has, not even a later one with the same inode."""
        status = os.fstat(self.fd)
        version, extended = bytearray(8), ctypes.create_string_buffer(256)
        # Each file system offers one or both of an inode's version and its time of birth.
        with suppress(OSError):
            fcntl.ioctl(self.fd, _FS_IOC_GETVERSION, version)
        if hasattr(LIBC, "statx"):
            LIBC.statx(self.fd, b"", _AT_EMPTY_PATH, _STATX_BTIME, extended)
        born = struct.unpack_from("qI", extended, 80)
        return status.st_dev, status.st_ino, int.from_bytes(version), *born

    def size(self) -> int:
        """Return the length in bytes."""
        return os.fstat(self.fd).st_size

    def is_sparse(self) -> bool:
        """Return whether the file has less disk space than its length."""
        status = os.fstat(self.fd)
        return status.st_blocks * 512 < status.st_size

    def read_into(self, out: Bytes, offset: int) -> None:
        """Fill `out`, or raise `CorruptError` if the file ends first."""
        rest = memoryview(out)  # type: ignore[arg-type]
        while rest:
            try:
                count = os.preadv(self.fd, [rest], offset)
            except OSError:
                with naming(self.name):
                    raise
            if not count:
                raise cut_short(self.name, self.size(), offset + len(rest))
            rest, offset = rest[count:], offset + count

    def write(self, data: Bytes, offset: int) -> None:
        """Write all of `data`."""
        rest = memoryview(data)  # type: ignore[arg-type]
        with naming(self.name):
            while rest:
                count = os.pwrite(self.fd, rest, offset)
                rest, offset = rest[count:], offset + count

    def reserve(self, offset: int, nbytes: int) -> None:
        """Set disk space aside, growing the file if need be, so that no later write can fail."""
        if not nbytes:
            return
        with naming(self.name):
            if nbytes >= _LARGE_GROWTH:
                # The kernel would fill the disk before it failed, and others' writes with it.
                disk, growth = os.fstatvfs(self.fd), min(nbytes, offset + nbytes - self.size())
                if disk.f_blocks and growth > disk.f_bfree * disk.f_frsize:
                    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            if hasattr(os, "posix_fallocate"):
                os.posix_fallocate(self.fd, offset, nbytes)
                return
        for start in range(max(offset, self.size()), offset + nbytes, 1 << 20):
            self.write(bytes(min(1 << 20, offset + nbytes - start)), start)

    def truncate(self, size: int) -> None:
        """Set the length."""
        with naming(self.name):
            os.ftruncate(self.fd, size)

    def sync(self) -> None:
        """Return once everything written is on the disk."""
        with naming(self.name):
            if hasattr(fcntl, "F_FULLFSYNC"):
                fcntl.fcntl(self.fd, fcntl.F_FULLFSYNC)
            else:
                os.fsync(self.fd)

    def close(self) -> None:
        """Close the descriptor. Mappings and copies of it in other processes live on."""
        fd, self.fd = self.fd, -1
        if fd >= 0:
            os.close(fd)

    __del__ = close


class Directory:
    """The directory in which a file is being replaced."""

    def __init__(self, path: str) -> None:
        self.path = path
        self._handle = File(os.open(path, os.O_RDONLY | os.O_DIRECTORY), path)

    def create_unnamed(self) -> int | None:
        """Return the descriptor of a new file that a crash leaves no trace of, if possible."""
        if not hasattr(os, "O_TMPFILE") or not os.path.isdir(_DESCRIPTORS):
            return None
        try:
            return os.open(".", os.O_TMPFILE | os.O_RDWR, 0o666, dir_fd=self._handle.fd)
        except OSError as error:
            if error.errno in (errno.EOPNOTSUPP, errno.EISDIR, errno.EINVAL):
                return None
            raise

    def create(self, name: str) -> int:
        """Return the descriptor of a new file, or raise `FileExistsError`."""
        return os.open(name, os.O_CREAT | os.O_EXCL | os.O_RDWR, 0o666, dir_fd=self._handle.fd)

    def link(self, source: File | str, name: str) -> None:
        """Give a file, unnamed or not, another name, or raise `FileExistsError`."""
        old = source if isinstance(source, str) else f"{_DESCRIPTORS}/{source.fd}"
        # Without a directory descriptor Python calls link(2), which does not follow /proc's links.
        os.link(old, name, src_dir_fd=self._handle.fd, dst_dir_fd=self._handle.fd)

    def rename(self, old: str, new: str) -> None:
        """Move `old` over `new` in one step."""
        os.rename(old, new, src_dir_fd=self._handle.fd, dst_dir_fd=self._handle.fd)

    def remove(self, name: str) -> None:
        """Remove a name."""
        os.unlink(name, dir_fd=self._handle.fd)

    def sync(self) -> None:
        """Return once the names are on the disk."""
        try:
            self._handle.sync()
        except OSError as error:
            if error.errno != errno.EINVAL:  # some network file systems have no such call
                raise


def identity_at(path: str) -> Identity:
    """Return what tells the directory or file at `path` from any other, or `()` if none is."""
    try:
        return File(os.open(path, os.O_RDONLY), path).identity()
    except FileNotFoundError:
        return ()


def cut_short(name: str, size: int, needed: int) -> CorruptError:
    """Return the error for a file of `size` bytes that should have at least `needed`."""
    return CorruptError(
        f"{name}: the file is cut short: it has {size:,} bytes and needs {needed:,}. "
        "Copy or download it again"
    )
