"""The file layer. A native file is written, synced and renamed here, so tests can replace it."""

import errno
import functools
import os
import stat
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import ParamSpec, TypeAlias, TypeVar

from mmstore.errors import CorruptError, Error, UnsupportedError
from mmstore.layout.dtypes import Array
from mmstore.system import backend
from mmstore.system.base import Identity as Identity
from mmstore.system.base import os_error

Bytes: TypeAlias = bytes | bytearray | memoryview | Array

P = ParamSpec("P")
T = TypeVar("T")

_LARGE_GROWTH = 64 << 20
_ZEROS_AT_ONCE = 1 << 20
_MAX_TRANSFER = 1 << 30  # Darwin answers EINVAL to a read or a write of 2 GiB
_SHARED = (
    " to overwrite blocks that the file may share with a copy or a snapshot. "
    "Free some, or use mode 'r' or 'c'"
)

birth = backend.birth
status_of = backend.status
wait_until_ready = backend.wait_until_ready


@contextmanager
def naming(path: str) -> Iterator[None]:
    """Put `path` in an `OSError`, which otherwise names a descriptor, a temporary or nothing."""
    try:
        yield
    except OSError as error:
        if error.errno is None:
            raise
        raise OSError(error.errno, error.strerror, path) from None


def closing_on_error(call: Callable[P, T]) -> Callable[P, T]:
    """On Windows, end the traceback of a refusal at `call`, since its frames hold files open.

    Whoever handles the error is likely to replace or remove one of them.
    """
    if not backend.protects_open_files:
        return call

    @functools.wraps(call)
    def wrapper(*arguments: P.args, **options: P.kwargs) -> T:
        handled = sys.exception()  # whose frames are the caller's business
        try:
            return call(*arguments, **options)
        except (Error, OSError) as error:
            cause: BaseException | None = error
            while cause and cause is not handled:
                # To clear the frames is not enough, since each keeps its function's closure.
                cause.__traceback__, cause = None, cause.__context__
            raise

    return wrapper


class File:
    """An open file. `name` is for messages, and `path` is where it was when opened."""

    fd = -1  # for `__del__`, if `__init__` is interrupted
    is_duplicate = False  # whether another descriptor shares its open file description

    def __init__(self, fd: int, name: str, path: str | None = None) -> None:
        self.fd = fd
        self.name = name
        self.path = path

    @classmethod
    def open(cls, path: str, flags: int) -> "File":
        """Open `path`, which must not be a directory."""
        file = cls(backend.open(path, flags), path)
        status = os.fstat(file.fd)
        if stat.S_ISDIR(status.st_mode):
            raise os_error(errno.EISDIR, path)
        # One call, where `realpath` makes one for each part.
        file.path = file.path_now() or os.path.realpath(path)
        return file

    @classmethod
    def open_regular(cls, path: str, flags: int = os.O_RDONLY) -> "File":
        """Open `path`, and refuse a pipe or a device without waiting for it."""
        try:
            file = cls.open(path, flags | backend.o_nonblock)
        except BlockingIOError:  # a file server has a lease, and gives way to one who waits
            file = cls.open(path, flags)
        if not is_regular(file.fd):
            raise UnsupportedError(
                f"{path} is a pipe or a device, and a store needs a regular file. "
                "Stream through it with save and load"
            )
        return file

    @classmethod
    def duplicate(cls, fd: int, name: str, path: str | None = None) -> "File":
        """Return a dup(2) of someone else's descriptor, which shares its offset and its locks."""
        file = cls(os.dup(fd), name, path)
        file.is_duplicate = True
        return file

    @classmethod
    def temporary(cls, name: str) -> "File":
        """Return an empty file in `TMPDIR` that vanishes with its last descriptor or mapping."""
        import tempfile  # few programs need it, and it imports every compressor

        with tempfile.TemporaryFile() as handle:
            backend.make_sparse(handle.fileno())
            return cls(os.dup(handle.fileno()), name)

    @classmethod
    def behind(cls, fd: int, name: str, flags: int) -> "File":
        """Open the file that someone else's descriptor refers to, and that may be at `name`."""
        file = cls.duplicate(fd, name)
        file.path = file.path_now()
        with suppress(OSError):
            if file.path is None and file.is_at(name):
                file.path = os.path.realpath(name)
        return file.reopen(flags)

    def reopen(self, flags: int) -> "File":
        """Open this file again, with an open file description and so locks of its own.

        Where only its path could do that and no longer does, the result `is_duplicate`.
        """
        with naming(self.name):
            if (fd := backend.reopen(self.fd, self.path, flags)) is not None:
                return File(fd, self.name, self.path)
            if not backend.allows(self.fd, flags):
                cause = "The file is not at its path, and this system has no other way to reopen it"
                raise OSError(errno.ESTALE, cause)
            return File.duplicate(self.fd, self.name, self.path)

    def direct(self, flags: int = os.O_RDWR) -> "File | None":
        """Return this file opened with O_DIRECT, to bypass the page cache, if possible."""
        fd = backend.open_direct(self.fd, self.path, flags)
        return None if fd is None else File(fd, self.name, self.path)

    def current(self) -> "File":
        """Return this file as it is now. After a copy-up, overlayfs still maps the lower one."""
        return self.reopen(os.O_RDONLY) if backend.may_be_copied_up(self.fd) else self

    def available_space(self) -> int | None:
        """Return how many more bytes any user may put on this file system, if it says."""
        disk = backend.disk_space(self.fd)
        return disk.available if disk else None

    def path_now(self) -> str | None:
        """Return the file's path, wherever it has been moved, or `None` if it cannot be found."""
        return backend.path_of(self.fd)

    def is_at(self, path: str) -> bool:
        """Return whether `path` names this file now."""
        try:
            return os.path.samestat(status_of(path), os.fstat(self.fd))
        except (FileNotFoundError, NotADirectoryError):
            return False

    def identity(self) -> Identity:
        """Return a value that no other file has, not even a later one with the same inode."""
        return backend.identity(self.fd)

    def stamp(self) -> Identity:
        """Return a value that changes when the file is written, and that no other file has."""
        status = os.fstat(self.fd)
        return *self.identity(), status.st_size, status.st_mtime_ns

    def size(self) -> int:
        """Return the length in bytes."""
        return os.fstat(self.fd).st_size

    def is_sparse(self) -> bool:
        """Return whether the file has less disk space than its length."""
        return backend.is_sparse(self.fd)

    def read_some(self, out: memoryview, offset: int) -> int:
        """Make one preadv(2), and return how many bytes it read."""
        return backend.read(self.fd, out, offset)

    def read_into(self, out: Bytes, offset: int) -> None:
        """Fill `out`, or raise `CorruptError` if the file ends first."""
        rest = memoryview(out)  # type: ignore[arg-type]
        while rest:
            try:
                count = backend.read(self.fd, rest[:_MAX_TRANSFER], offset)
            except OSError:
                with naming(self.name):
                    raise
            if not count:
                raise cut_short(self.name, self.size(), offset + len(rest))
            rest, offset = rest[count:], offset + count

    def write(self, data: Bytes, offset: int) -> None:
        """Write all of `data`, with pwrite(2)."""
        rest = memoryview(data)  # type: ignore[arg-type]
        with naming(self.name):
            while rest:
                count = backend.write(self.fd, rest[:_MAX_TRANSFER], offset)
                rest, offset = rest[count:], offset + count

    def reserve(self, offset: int, nbytes: int) -> bool:
        """Grow the file to hold these bytes, and return whether disk space is set aside for them.

        Without fallocate(2) none is, and a full disk shows at the write or the sync.
        """
        if not nbytes:
            return True
        with naming(self.name):
            if nbytes >= _LARGE_GROWTH:
                # The kernel would fill the disk before it failed, and others' writes with it.
                self._check_room(min(nbytes, offset + nbytes - self.size()))
            if backend.allocate(self.fd, offset, nbytes):
                return True
            if self.size() < offset + nbytes:
                # Not `ftruncate`, which would cut off what another process has just added.
                backend.write(self.fd, memoryview(b"\0"), offset + nbytes - 1)
        return False

    def reserve_mapped(self, offset: int, nbytes: int) -> None:
        """Like `reserve`, for writes through a mapping, which a full disk answers with SIGBUS."""
        if not self.reserve(offset, nbytes) and self.is_sparse():
            with naming(self.name):
                self._fill_holes(offset, offset + nbytes)
        self.unshare(offset, nbytes)

    def unshare(self, offset: int, nbytes: int) -> None:
        """Make sure of room to overwrite bytes that share their blocks with a reflinked copy."""
        if shared := backend.shared_bytes(self.fd, offset, offset + nbytes):
            with naming(self.name):
                self._check_room(shared, _SHARED)  # which is all that can be done on Btrfs
                backend.unshare(self.fd, offset, nbytes)

    def _check_room(self, nbytes: int, cause: str = "") -> None:
        if (disk := backend.disk_space(self.fd)) and nbytes > disk.free:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC) + cause)

    def _fill_holes(self, start: int, stop: int) -> None:
        for first, last in backend.holes(self.fd, start, stop):
            for at in range(first, last, _ZEROS_AT_ONCE):
                self.write(bytes(min(_ZEROS_AT_ONCE, last - at)), at)

    def drop_cached(self, offset: int, nbytes: int) -> None:
        """Evict some bytes from the page cache, except those that are dirty or mapped."""
        if nbytes:
            backend.drop_cached(self.fd, offset, nbytes)

    def cache_in_small_pages(self, offset: int, nbytes: int) -> None:
        """Call this before reading bytes in order that will then be written here and there.

        Such a read fills the page cache with large pages, and one changed byte dirties all of one.
        """
        backend.cache_in_small_pages(self.fd, offset, nbytes)

    def truncate(self, size: int) -> None:
        """Set the length. On Windows a mapped file cannot shrink, which raises EBUSY."""
        with naming(self.name):
            backend.truncate(self.fd, size)

    def sync(self) -> None:
        """Return once everything written is on the disk: fsync(2)."""
        with naming(self.name):
            backend.sync(self.fd)

    # The default is there because module globals may be gone at exit.
    def close(self, close: Callable[[int], None] = backend.close) -> None:
        """Close the descriptor. Mappings and copies of it in other processes live on."""
        fd, self.fd = self.fd, -1
        if fd >= 0:
            close(fd)

    __del__ = close


class Directory:
    """The directory in which a file is being replaced."""

    def __init__(self, path: str) -> None:
        self.path = path
        handle = self._open()
        # On Windows, nothing above a directory that is open can be renamed.
        self._handle = handle if backend.has_dir_fd else None
        self._fd = handle.fd if backend.has_dir_fd else None

    def _open(self) -> File:
        with naming(self.path):
            handle = File(backend.open(self.path, os.O_RDONLY | backend.o_nonblock), self.path)
        if not stat.S_ISDIR(os.fstat(handle.fd).st_mode):
            raise os_error(errno.ENOTDIR, self.path)
        return handle

    def _at(self, name: str) -> str:
        return name if self._handle else os.path.join(self.path, name)

    def create_unnamed(self) -> int | None:
        """Return the descriptor of an O_TMPFILE, which a crash leaves no trace of, if possible."""
        return backend.create_unnamed(self._fd)

    def create(self, name: str) -> int:
        """Return the descriptor of a new file, or raise `FileExistsError`."""
        return backend.open(self._at(name), os.O_CREAT | os.O_EXCL | os.O_RDWR, self._fd)

    def link(self, source: File | str, name: str) -> None:
        """Give a file, unnamed or not, another name, or raise `FileExistsError`."""
        if isinstance(source, str):
            os.link(self._at(source), self._at(name), src_dir_fd=self._fd, dst_dir_fd=self._fd)
        else:
            backend.link_unnamed(source.fd, self._fd, name)

    def rename(self, old: str, new: str) -> None:
        """Move `old` over `new` atomically. On Windows, EBUSY says that one of them is in use."""
        backend.rename(self._at(old), self._at(new), self._fd)

    def rename_sparing(self, old: str, new: str, *, replace: bool) -> bool:
        """On Windows, rename unless `new` is open, or exists and not `replace`. Return whether."""
        return backend.rename_sparing(self._at(old), self._at(new), replace=replace)

    def remove(self, name: str) -> None:
        """Remove a name. On Windows, EBUSY says that the file is in use and stays."""
        backend.remove(self._at(name), self._fd)

    def sync(self) -> None:
        """Return once the names are on the disk."""
        try:
            (self._handle or self._open()).sync()
        except OSError as error:
            if error.errno != errno.EINVAL:  # some network file systems have no such call
                raise


def is_regular(fd: int) -> bool:
    """Return whether a descriptor is of a regular file, which can be mapped and replaced."""
    return stat.S_ISREG(os.fstat(fd).st_mode)


def is_special(path: str) -> bool:
    """Return whether `path` is of a pipe or a device."""
    backend.check_not_a_device(path)
    if backend.is_pipe_name(path):
        return True
    try:
        mode = os.stat(path).st_mode
    except OSError:
        return False
    return not stat.S_ISREG(mode) and not stat.S_ISDIR(mode)


def identity_at(path: str) -> Identity:
    """Return what tells the directory or file at `path` from any other, or `()` if none is."""
    try:
        return File(backend.open(path, os.O_RDONLY), path).identity()
    except FileNotFoundError:
        return ()


def stamp_at(path: str) -> Identity:
    """Return the `stamp` of the file at `path`, or `()` if none there can be read."""
    try:
        return File(backend.open(path, os.O_RDONLY | backend.o_nonblock), path).stamp()
    except (FileNotFoundError, NotADirectoryError, PermissionError):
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
