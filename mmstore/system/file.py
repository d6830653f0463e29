"""The file layer. A native file is written, synced and renamed here, so tests can replace it."""

import ctypes
import errno
import fcntl
import os
import re
import stat
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TypeAlias

from mmstore.errors import CorruptError, UnsupportedError
from mmstore.layout.dtypes import Array

Bytes: TypeAlias = bytes | bytearray | memoryview | Array
Identity: TypeAlias = tuple[int, ...]
LIBC = ctypes.CDLL(None, use_errno=True)

_DESCRIPTORS = "/proc/self/fd"
_HIDDEN = re.compile(r"/\.(nfs|fuse_hidden)[0-9a-f]+$")
_FS_IOC_GETVERSION = 0x80087601
AT_FDCWD, _AT_EMPTY_PATH, _STATX_BTIME = -100, 0x1000, 0x800
_LARGE_GROWTH = 64 << 20
_ZEROS_AT_ONCE = 1 << 20
_FALLOC_FL_UNSHARE_RANGE = 0x40
_FS_IOC_FIEMAP, _EXTENT_SHARED, _EXTENTS_AT_ONCE = 0xC020660B, 0x2000, 64
_FIEMAP = struct.Struct("QQIII4x")  # start, length, flags, extents found, room for extents
_FIEMAP_EXTENT = struct.Struct("Q8xQ16xI12x")  # start, length, flags
_SHARED = (
    " to overwrite blocks that the file shares with a copy or a snapshot. "
    "Free some, or use mode 'r' or 'c'"
)
_STATFS = ctypes.c_ulong * 32  # whose first field is the type

EXT4, XFS, BTRFS, TMPFS, OVERLAYFS = 0xEF53, 0x58465342, 0x9123683E, 0x01021994, 0x794C7630

if hasattr(LIBC, "fallocate"):
    LIBC.fallocate.argtypes = [ctypes.c_int, ctypes.c_int, ctypes.c_int64, ctypes.c_int64]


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
        # One call, where `realpath` makes one for each part.
        file.path = file.path_now() or os.path.realpath(path)
        return file

    @classmethod
    def open_regular(cls, path: str, flags: int = os.O_RDONLY) -> "File":
        """Open `path`, and refuse a pipe or a device without waiting for it."""
        try:
            file = cls.open(path, flags | os.O_NONBLOCK)
        except BlockingIOError:  # a file server has a lease, and gives way to one who waits
            file = cls.open(path, flags)
        if not is_regular(file.fd):
            raise UnsupportedError(
                f"{path} is a pipe or a device, and a store needs a regular file. "
                "Stream through it with save and load"
            )
        return file

    @classmethod
    def duplicate(cls, fd: int, name: str) -> "File":
        """Return a dup(2) of someone else's descriptor, which shares its offset and its locks."""
        return cls(os.dup(fd), name)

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

    def current(self) -> "File":
        """Return this file as it is now. After a copy-up, overlayfs still maps the lower one."""
        return self.reopen(os.O_RDONLY) if self.file_system() == OVERLAYFS else self

    def available_space(self) -> int | None:
        """Return how many more bytes any user may put on this file system, if it says."""
        disk = os.fstatvfs(self.fd)
        return disk.f_bavail * disk.f_frsize if disk.f_blocks else None

    def read_some(self, out: memoryview, offset: int) -> int:
        """Make one preadv(2), and return how many bytes it read."""
        return os.preadv(self.fd, [out], offset)

    def path_now(self) -> str | None:
        """Return the file's path, wherever it has been moved, or `None` if that was removed."""
        try:
            path = os.readlink(f"{_DESCRIPTORS}/{self.fd}")
        except OSError:
            return None
        # NFS and FUSE remove an open file by giving it a hidden name until it is closed.
        is_hidden = _HIDDEN.search(path) is not None
        return None if is_hidden or path[0] != "/" or path.endswith(" (deleted)") else path

    def is_at(self, path: str) -> bool:
        """Return whether `path` names this file now."""
        try:
            return os.path.samestat(os.stat(path), os.fstat(self.fd))
        except (FileNotFoundError, NotADirectoryError):
            return False

    def identity(self) -> Identity:
        """Return a value that no other file has, not even a later one with the same inode."""
        status, version = os.fstat(self.fd), bytearray(8)
        # Each file system offers one or both of an inode's version and its time of birth.
        with suppress(OSError):
            fcntl.ioctl(self.fd, _FS_IOC_GETVERSION, version)
        return status.st_dev, status.st_ino, int.from_bytes(version), *birth("", self.fd)

    def file_system(self) -> int:
        """Return the magic number that `statfs` gives for the file system, or 0."""
        status = _STATFS()
        return 0 if LIBC.fstatfs(self.fd, status) else int(status[0])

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

    def reserve(self, offset: int, nbytes: int) -> bool:
        """Grow the file to hold these bytes, and return whether disk space is set aside for them.

        Without `fallocate` none is, and a full disk shows at the write or the sync.
        """
        if not nbytes:
            return True
        with naming(self.name):
            if nbytes >= _LARGE_GROWTH:
                # The kernel would fill the disk before it failed, and others' writes with it.
                self._check_room(min(nbytes, offset + nbytes - self.size()))
            if fallocate(self.fd, 0, offset, nbytes):
                return True
            if self.size() < offset + nbytes:
                # Not `ftruncate`, which would cut off what another process has just added.
                os.pwrite(self.fd, b"\0", offset + nbytes - 1)
        return False

    def reserve_mapped(self, offset: int, nbytes: int) -> None:
        """Like `reserve`, for writes through a mapping, which a full disk answers with SIGBUS."""
        if not self.reserve(offset, nbytes) and self.is_sparse():
            with naming(self.name):
                self._fill_holes(offset, offset + nbytes)
        self.unshare(offset, nbytes)

    def unshare(self, offset: int, nbytes: int) -> None:
        """Make sure of room to overwrite bytes that share their blocks with a reflinked copy."""
        if shared := self._shared_bytes(offset, offset + nbytes):
            with naming(self.name):
                self._check_room(shared, _SHARED)  # which is all that can be done on Btrfs
                fallocate(self.fd, _FALLOC_FL_UNSHARE_RANGE, offset, nbytes)

    def _check_room(self, nbytes: int, cause: str = "") -> None:
        disk = os.fstatvfs(self.fd)
        # What is free and not available is root's on ext4, but nobody's on Btrfs.
        blocks = disk.f_bavail if self.file_system() == BTRFS else disk.f_bfree
        if disk.f_blocks and nbytes > blocks * disk.f_frsize:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC) + cause)

    def _fill_holes(self, start: int, stop: int) -> None:
        while start < stop and (start := os.lseek(self.fd, start, os.SEEK_HOLE)) < stop:
            try:
                end = min(stop, os.lseek(self.fd, start, os.SEEK_DATA))
            except OSError as error:
                if error.errno != errno.ENXIO:  # the hole ends the file
                    raise
                end = stop
            for at in range(start, end, _ZEROS_AT_ONCE):
                self.write(bytes(min(_ZEROS_AT_ONCE, end - at)), at)
            start = max(end, start + 1)

    def _shared_bytes(self, start: int, stop: int) -> int:
        shared, count = 0, _EXTENTS_AT_ONCE
        while start < stop and count == _EXTENTS_AT_ONCE:
            table = bytearray(_FIEMAP.size + _EXTENTS_AT_ONCE * _FIEMAP_EXTENT.size)
            _FIEMAP.pack_into(table, 0, start, stop - start, 0, 0, _EXTENTS_AT_ONCE)
            try:
                fcntl.ioctl(self.fd, _FS_IOC_FIEMAP, table)
            except OSError:  # a file system that lists no extents
                break
            count = _FIEMAP.unpack_from(table)[3]
            extents = table[_FIEMAP.size :][: count * _FIEMAP_EXTENT.size]
            for first, length, flags in _FIEMAP_EXTENT.iter_unpack(extents):
                if flags & _EXTENT_SHARED:
                    shared += min(first + length, stop) - max(first, start)
                start = first + length
        return shared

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

    # The default is there because the module `os` may be empty at exit.
    def close(self, close: Callable[[int], None] = os.close) -> None:
        """Close the descriptor. Mappings and copies of it in other processes live on."""
        fd, self.fd = self.fd, -1
        if fd >= 0:
            close(fd)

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


def is_regular(fd: int) -> bool:
    """Return whether a descriptor is of a regular file, which can be mapped and replaced."""
    return stat.S_ISREG(os.fstat(fd).st_mode)


def birth(path: str, fd: int = AT_FDCWD) -> Identity:
    """Return when the file at `path`, or else `fd`, was created. It is zero if nobody knows."""
    status = ctypes.create_string_buffer(256)
    if hasattr(LIBC, "statx"):
        LIBC.statx(fd, os.fsencode(path), _AT_EMPTY_PATH, _STATX_BTIME, status)
    return struct.unpack_from("qI", status, 80)


def fallocate(fd: int, mode: int, offset: int, nbytes: int) -> bool:
    """Call fallocate(2), and return `False` if the file system cannot do what `mode` asks.

    Where it cannot, glibc's `posix_fallocate` would write a byte to each block, one at a time.
    """
    if not hasattr(LIBC, "fallocate"):
        return False
    while LIBC.fallocate(fd, mode, offset, nbytes):
        if (code := ctypes.get_errno()) in (errno.EOPNOTSUPP, errno.ENOSYS, errno.EINVAL):
            return False
        if code != errno.EINTR:
            raise OSError(code, os.strerror(code))
    return True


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


def makedirs_synced(directory: str) -> None:
    """Create a directory and its parents so that a power cut keeps them. Others may race to."""
    if not os.path.isdir(directory := os.path.realpath(directory)):
        makedirs_synced(parent := os.path.dirname(directory))
        os.makedirs(directory, exist_ok=True)
        Directory(parent).sync()
