"""Reading a file through a mapping, with no risk that a truncation kills the process.

While a process holds a read lease, Linux makes whoever would write to the file or truncate it
wait. The holder looks before each piece, and gives way as soon as anyone is waiting.
"""

import fcntl
import os
import signal
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import TypeGuard

from mmstore.memory import advice
from mmstore.memory.files import BTRFS, EXT4, OVERLAYFS, PAGE, TMPFS, XFS, File
from mmstore.memory.images import Image
from mmstore.memory.locks import FORK_GUARD
from mmstore.memory.view import Range, Readable
from mmstore.memory.windows import Window

_LOCAL = (EXT4, XFS, BTRFS, TMPFS, OVERLAYFS)  # on a network's, a writer need not ask us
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
    """A load's hold on the file that it has come to, which its threads share.

    There is none on a file that belongs to another user, or that anyone has open for writing.
    Up to `kept` bytes stay mapped after they have been read.
    """

    def __init__(self, kept: float) -> None:
        self._kept, self._turn = kept, threading.Lock()
        self._holds: list[_Hold] = []  # the last, and earlier ones that a thread is still reading

    def read(self, source: Readable, start: int, stop: int, use: Callable[[int], object]) -> bool:
        """Call `use` with the address of some bytes, or return `False` if they must be read."""
        with self._turn:
            if (hold := next((h for h in self._holds if h.source is source), None)) is None:
                self._holds.append(hold := _Hold(source))
                self._give_way()
                with suppress(OSError):
                    hold.take()
            hold.readers += 1
        try:
            if (at := hold.locate(start, stop)) is not None:
                use(at)
                with self._turn:
                    spent = hold.finish(start, stop, self._kept)
                hold.unmap(spent)
            return at is not None
        finally:
            with self._turn:
                hold.readers -= 1
                self._give_way()

    def release(self) -> None:
        """Let writers in. No thread may be reading."""
        for hold in self._holds:
            hold.release()
        self._holds = []

    def _give_way(self) -> None:
        for hold in [hold for hold in self._holds if not hold.readers]:
            if hold is not self._holds[-1]:
                hold.release()
                self._holds.remove(hold)
            elif hold.is_over:
                hold.release()  # it stays in the list, so that the file is not leased again


class _Hold:
    """The lease on one file, and the window through which `readers` threads are reading it."""

    def __init__(self, source: Readable) -> None:
        self.source, self.readers, self.is_over = source, 0, False
        self._base = 0
        self._file: File | None = None
        self._window: Window | None = None
        self._finished: dict[Range, None] = {}  # and still mapped
        self._nbytes = 0  # of those

    def take(self) -> None:
        source = self.source
        if not is_leasable(source):
            return
        file, self._base = source.file, source.base
        if file.file_system() not in _LOCAL:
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

    def locate(self, start: int, stop: int) -> int | None:
        """Return the address of some bytes, or `None` from now on, as when a writer is waiting."""
        file, window, start, stop = self._file, self._window, self._base + start, self._base + stop
        if file and window and not self.is_over:
            is_there = stop <= window.stop and self._map(window.address(start), start, stop)
            if is_there and fcntl.fcntl(file.fd, fcntl.F_GETLEASE) == fcntl.F_RDLCK:
                return window.address(start)
        self.is_over = True
        return None

    def _map(self, at: int, start: int, stop: int) -> bool:
        # Asking about pages that were mapped a moment ago is far quicker than mapping them again.
        pages = advice.residence(at, stop - start) if (start, stop) in self._finished else b""
        # Mapping the pages now turns a read error into a refusal, where a fault would kill.
        return (bool(pages) and 0 not in pages) or advice.populate(at, stop - start)

    def finish(self, start: int, stop: int, kept: float) -> list[Range]:
        """Say that some bytes have been read, and give up all that have if they pass `kept`."""
        self._finished[self._base + start, self._base + stop] = None
        self._nbytes += stop - start
        if self._nbytes <= kept:
            return []
        spent, self._finished, self._nbytes = list(self._finished), {}, 0
        return spent

    def unmap(self, ranges: list[Range]) -> None:
        if self._window and ranges:
            # With the padding between them, since each call interrupts every core. `merged` would
            # run from a cold cache, and take longer than the call.
            first = reach = min(ranges)[0]
            for start, stop in sorted(ranges):
                if start - reach >= PAGE:
                    self._window.forget_writes(first, reach)
                    first = start
                reach = max(reach, stop)
            self._window.forget_writes(first, reach)

    def release(self) -> None:
        if file := self._file:
            with suppress(OSError, ValueError):  # closing is not enough if a new child has a copy
                fcntl.fcntl(file.fd, fcntl.F_SETLEASE, fcntl.F_UNLCK)
            file.close()
        window, self._file, self._window = self._window, None, None
        if window:  # the slow part of unmapping, since Ctrl-C during a `__del__` is lost
            with suppress(OSError):
                window.forget_writes(0, window.stop)


def _close_in_child() -> None:
    # Or a parent that is killed would leave a lease that nobody gives up.
    for file in _leased:
        file.close()


os.register_at_fork(after_in_child=_close_in_child)
