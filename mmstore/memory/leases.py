"""Reading a file through a mapping, with no risk that a truncation kills the process.

While a process holds a read lease, Linux makes whoever would write to the file or truncate it
wait. The holder looks before each piece, and gives way as soon as anyone is waiting.
"""

import ctypes
import fcntl
import os
import signal
import threading
import weakref
from contextlib import suppress
from typing import Self, TypeGuard

from mmstore.memory import advice
from mmstore.memory.files import LIBC, File
from mmstore.memory.images import Image
from mmstore.memory.locks import FORK_GUARD
from mmstore.memory.view import Readable
from mmstore.memory.windows import Window

# ext4, XFS, Btrfs, tmpfs and overlayfs. On a network's file system a writer need not ask us.
_LOCAL = (0xEF53, 0x58465342, 0x9123683E, 0x01021994, 0x794C7630)
MOST_MAPPED = 64 << 20  # by all threads, or what has been read would count as the process's memory
# The signals at which programs save. Asking about all would take a twentieth of a small load.
_WARNINGS = ("SIGHUP", "SIGINT", "SIGQUIT", "SIGTERM", "SIGALRM", "SIGUSR1", "SIGUSR2")

_leased: "weakref.WeakSet[File]" = weakref.WeakSet()


def is_leasable(source: Readable) -> TypeGuard[Image]:
    """Return whether `source` is a file for which a lease can be asked."""
    # Not a subclass, whose file may have only what has been fetched or unpacked so far.
    return type(source) is Image and hasattr(fcntl, "F_SETLEASE")


def runs_handlers() -> bool:
    """Return whether the program has a handler that may save, and would run on this thread.

    Then another must hold the lease, or a save to the same file would wait for itself.
    """
    return threading.current_thread() is threading.main_thread() and any(
        callable(handler) and handler is not signal.default_int_handler
        for handler in [signal.getsignal(signal.Signals[name]) for name in _WARNINGS]
    )


class Lease:
    """One thread's hold on one file at a time, of which it keeps `share` bytes mapped.

    There is none on a file that belongs to another user, or that anyone has open for writing.
    """

    def __init__(self, share: int) -> None:
        self._share = share
        self._source: Readable | None = None
        self._file: File | None = None
        self._window: Window | None = None
        self._mapped = 0  # bytes, since the window was last emptied

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    def locate(self, source: Readable, start: int, stop: int) -> int | None:
        """Return the address of some bytes, good until the next call, or `None`: read them."""
        if source is not self._source:
            self.release()
            self._source = source
            if is_leasable(source):
                with suppress(OSError):
                    self._take(source.file)
        file, window = self._file, self._window
        if file and window and isinstance(source, Image):
            if self._mapped + stop - start > self._share:
                window.forget_writes(0, window.stop)
                self._mapped = 0
            start, stop = source.base + start, source.base + stop
            self._mapped += stop - start
            # Mapping the pages now turns a read error into a refusal, where a fault would kill.
            is_there = stop <= window.stop and advice.populate(window.address(start), stop - start)
            if is_there and fcntl.fcntl(file.fd, fcntl.F_GETLEASE) == fcntl.F_RDLCK:
                return window.address(start)
        self.release()
        return None

    def _take(self, file: File) -> None:
        status = (ctypes.c_ulong * 32)()
        if LIBC.fstatfs(file.fd, status) or status[0] not in _LOCAL:
            return
        # This fails under `mlockall`, where a window would be a copy of all of the file.
        Window(file, 0, 1, shared=False).forget_writes(0, 1)
        with FORK_GUARD:
            _leased.add(own := file.reopen(os.O_RDONLY))
        self._file = own
        # A writer's arrival sends a signal, by default a fatal one. Ours is harmless, then off.
        fcntl.fcntl(own.fd, fcntl.F_SETSIG, signal.SIGURG)
        fcntl.fcntl(own.fd, fcntl.F_SETLEASE, fcntl.F_RDLCK)
        fcntl.fcntl(own.fd, fcntl.F_SETOWN, 0)
        if size := file.size():
            # Not of `own`, which a forked child's copy of the mapping would keep open.
            self._window = window = Window(file, 0, size, shared=False)
            advice.prefer_large_pages(window.address(0), size)

    def release(self) -> None:
        """Let writers in. The same file is not leased again."""
        if file := self._file:
            with suppress(OSError, ValueError):  # closing is not enough if a new child has a copy
                fcntl.fcntl(file.fd, fcntl.F_SETLEASE, fcntl.F_UNLCK)
            file.close()
        self._file, self._window, self._mapped = None, None, 0


def _close_in_child() -> None:
    # Or a parent that is killed would leave a lease that nobody gives up.
    for file in _leased:
        file.close()


os.register_at_fork(after_in_child=_close_in_child)
