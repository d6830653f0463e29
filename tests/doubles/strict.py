"""Linux, less what POSIX does not promise.

Two things stay that the portable back end uses on Linux to agree with other processes: open file
description locks, and a file's generation and time of birth. That fsync(2) does not cover a mapping
shows only after a power cut, so it is in `tests/native/disk.py`.
"""

import builtins
import ctypes
import errno
import itertools
import mmap
import os
import types

INT_MAX = 2**31 - 1
MAP_FIXED, MADV_POPULATE_WRITE, FAILED = 0x10, 23, 2**64 - 1
LARGEST_SNAPSHOT = 256 << 20  # the rest of a private mapping follows its file, to spare memory

# By their first letters.
NOT_IN_OS = (
    *("O_TMPFILE", "O_DIRECT", "O_PATH", "O_NOATIME", "O_LARGEFILE", "RWF_", "POSIX_FADV_"),
    *("posix_fallocate", "posix_fadvise", "fdatasync", "sched_getaffinity", "sched_setaffinity"),
    *("memfd_create", "copy_file_range", "splice", "sendfile", "eventfd", "pidfd_", "pipe2"),
    *("getxattr", "setxattr", "listxattr", "removexattr"),
)
NOT_IN_MMAP = ("MADV_HUGEPAGE", "MADV_NOHUGEPAGE", "MADV_DONTFORK", "MADV_REMOVE", "MAP_POPULATE")

REAL = ctypes.CDLL(None, use_errno=True)
_POINTER, _SIZE, _INT = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
REAL.mmap.argtypes = [_POINTER, _SIZE, _INT, _INT, _INT, ctypes.c_int64]
REAL.mmap.restype = _POINTER
REAL.munmap.argtypes = [_POINTER, _SIZE]
for _call in (REAL.madvise, REAL.mprotect, REAL.msync):
    _call.argtypes = [_POINTER, _SIZE, _INT]


def error(code):
    return OSError(code, os.strerror(code))


def fail(code, result=-1):
    """Return as a C function does that has failed."""
    ctypes.set_errno(code)
    return result


def round_up(number, unit):
    return -(-number // unit) * unit


def module(real, hidden=(), **replaced):
    """Return a view of a module. What a test patches in the real one shows through it."""

    def look_up(name):
        if name.startswith(hidden) and name != "O_DIRECTORY":
            raise AttributeError(f"this system has no {real.__name__}.{name}")
        return getattr(real, name)

    view = types.ModuleType(real.__name__)
    vars(view).update(replaced, __getattr__=look_up)
    return view


def is_hidden(path):
    """Return whether a path is in one of the trees that only Linux has."""
    return isinstance(path, str | os.PathLike) and os.fspath(path).startswith(("/proc/", "/sys/"))


def without_proc(owner, name):
    def call(path, *arguments, **options):
        if is_hidden(path):
            raise error(errno.ENOENT)
        return getattr(owner, name)(path, *arguments, **options)

    return call


class Library:
    """A C library that has only the functions that it is given."""

    def __init__(self, **functions):
        for name, function in functions.items():
            setattr(self, name, self._settable(function))

    @staticmethod
    def _settable(function):
        """A method would refuse `argtypes`."""
        is_method = isinstance(function, types.MethodType)
        return (lambda *arguments: function(*arguments)) if is_method else function

    def __getitem__(self, name):
        return getattr(self, name)


class System:
    """`modules` and `open` are what `mmstore.system` gets."""

    back_end = "posix"
    real_functions = ("munmap", "msync", "mincore", "read", "write", "statx", "fstatfs")

    def __init__(self):
        self._transfers = itertools.count()
        self.open = without_proc(builtins, "open")
        self.libc = Library(**self.functions())
        path = module(
            os.path,
            exists=lambda name: not is_hidden(name) and os.path.exists(name),
            isdir=lambda name: not is_hidden(name) and os.path.isdir(name),
        )
        by_path = ("open", "stat", "lstat", "readlink", "listdir", "scandir", "link")
        calls = {name: without_proc(os, name) for name in by_path}
        calls |= {"pread": self.pread, "preadv": self.preadv, "pwrite": self.pwrite}
        self.modules = {
            "os": module(os, NOT_IN_OS, path=path, **calls),
            "mmap": module(mmap, NOT_IN_MMAP),
            "ctypes": module(ctypes, CDLL=lambda *_, **__: self.libc),
        }

    def functions(self):
        """Return the C library."""
        names = (*self.real_functions, "__cxa_atexit", "_exit", "fflush")
        found = {name: getattr(REAL, name) for name in names}
        return found | {"mmap": self.mmap, "madvise": lambda *_: 0}

    def _allowed(self, nbytes):
        """Return how much of a transfer happens. Every third is short, at no round number."""
        if nbytes > INT_MAX:
            raise error(errno.EINVAL)
        return nbytes if next(self._transfers) % 3 else nbytes - nbytes * 3 // 7

    def pread(self, fd, nbytes, offset):
        return os.pread(fd, self._allowed(nbytes), offset)

    def preadv(self, fd, buffers, offset):
        (out,) = map(memoryview, buffers)
        return os.preadv(fd, [out.cast("B")[: self._allowed(out.nbytes)]], offset)

    def pwrite(self, fd, data, offset):
        data = memoryview(data).cast("B")
        return os.pwrite(fd, data[: self._allowed(len(data))], offset)

    def mmap(self, at, nbytes, protection, flags, fd, offset):
        """Only the page that holds the end of the file can still show what is added to it."""
        if (base := REAL.mmap(at, nbytes, protection, flags, fd, offset)) == FAILED:
            return base
        inside = min(nbytes, round_up(max(0, os.fstat(fd).st_size - offset), mmap.PAGESIZE))
        if flags & mmap.MAP_PRIVATE and (copied := min(inside, LARGEST_SNAPSHOT)):
            # A write fault gives each page its own copy.
            assert not REAL.mprotect(base, copied, mmap.PROT_READ | mmap.PROT_WRITE)
            assert not REAL.madvise(base, copied, MADV_POPULATE_WRITE)
            assert not REAL.mprotect(base, copied, protection)
        if inside < nbytes:
            empty, start = os.memfd_create("past the end"), base + inside
            flags = mmap.MAP_SHARED | MAP_FIXED
            assert REAL.mmap(start, nbytes - inside, protection, flags, empty, 0) == start
            os.close(empty)
        return base
