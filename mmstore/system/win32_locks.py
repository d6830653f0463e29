"""Locks on Windows, with the meaning that they have on POSIX.

`LockFileEx` is mandatory, so each lock lies 2**62 bytes further on, where no file has data. It
cannot be split or queried, so what a descriptor holds is remembered, and others' locks are found
by trying to take them.
"""

import errno
import heapq
import itertools
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import xxhash

from mmstore.layout.ranges import PAGE, Range
from mmstore.system import kernel32 as k
from mmstore.system.base import FOREVER, Backend, os_error

_SHIFT = 2**62
_WHOLE_FILE, _GROWTH, _SPARE = -1, -2, -3  # bytes that no range has
_FAIL_IMMEDIATELY, _EXCLUSIVE = 1, 2
_SPLITS = 64  # how often `locked_ranges` halves a range in which something is locked


@dataclass(eq=False)
class _DirectoryLock:
    name: str
    event: int | None = None


class Win32Locks(Backend):
    """The part of the Windows back end that locks."""

    has_range_locks = True

    def __init__(self) -> None:
        self._held: dict[int, list[Range]] = {}  # by descriptor
        self._directories: dict[int, _DirectoryLock] = {}  # by token
        self._tokens = itertools.count()
        self._growing = threading.RLock()  # threads may share a descriptor, and so its locks
        self._guarded: set[tuple[int, str]] = set()  # each thread with the names that it has

    # The default is there because the module `os` may be empty at exit.
    def close(self, fd: int, close: Callable[[int], None] = os.close) -> None:
        try:
            # Windows takes its time over the locks of a handle that has been closed.
            for held in sorted(self._held.pop(fd, ())):
                _unlock(fd, *held)
        except (AttributeError, TypeError):  # as are the globals here
            pass
        finally:
            close(fd)

    def lock_range(
        self, fd: int, start: int, stop: int, *, exclusive: bool, wait: bool = False
    ) -> None:
        # Nothing but another's probe stands in the way of a shared lock.
        self._lock(fd, start, stop, exclusive=exclusive, wait=wait or not exclusive)

    def _lock(self, fd: int, start: int, stop: int, *, exclusive: bool, wait: bool) -> None:
        held = self._held.setdefault(fd, [])
        if (start, stop) in held:
            return
        inside = [(first, last) for first, last in held if start <= first and last <= stop]
        held.append((start, stop))  # first, so that no interrupt can leave a lock unknown
        try:
            for _ in k.attempts():
                if _try_lock(fd, start, stop, exclusive=exclusive):
                    break
                if not wait or _is_all_locked(fd):
                    raise os_error(errno.EAGAIN)
        except BaseException:
            self._drop(fd, (start, stop))
            raise
        for smaller in inside:
            self._drop(fd, smaller)

    def _drop(self, fd: int, held: Range) -> None:
        _unlock(fd, *held)
        self._held[fd].remove(held)

    def unlock_range(self, fd: int, start: int, stop: int) -> None:
        held = self._held.get(fd, [])
        # Lowest first, so that whoever is let through a writer's gate finds its lock gone too.
        for first, last in sorted((a, b) for a, b in held if a < stop and start < b):
            for rest in (first, start), (stop, last):
                if rest[0] < rest[1]:
                    self.lock_range(fd, *rest, exclusive=False)
            if (first, last) in self._held[fd]:
                self._drop(fd, (first, last))

    def is_locked(self, fd: int, byte: int) -> bool:
        return not _probe(fd, byte, byte + 1, exclusive=False)

    def locked_ranges(self, fd: int, start: int, wanted: Callable[[], list[Range]]) -> list[Range]:
        # A probe says only that some byte is locked, so the largest such range is halved in turn.
        if _probe(fd, start, FOREVER, exclusive=True):
            return []
        size = max(start, os.fstat(fd).st_size)
        if not _probe(fd, size, FOREVER, exclusive=True):
            return [(start, FOREVER)]  # a reader that is about to choose
        doubtful: list[tuple[int, int, int]] = []

        def examine(first: int, last: int) -> None:
            if first < last and not _probe(fd, first, last, exclusive=True):
                heapq.heappush(doubtful, (first - last, first, last))

        for first, last in wanted():
            examine(max(first, start), min(last, size))
        for _ in range(_SPLITS):
            if not doubtful or -doubtful[0][0] < 2 * PAGE:
                break
            _, first, last = heapq.heappop(doubtful)
            middle = (first + last) // 2 // PAGE * PAGE
            examine(first, middle)
            examine(middle, last)
        return [(first, last) for _, first, last in doubtful]

    def lock_file(self, fd: int, *, exclusive: bool, wait: bool = False) -> None:
        self._lock(fd, _WHOLE_FILE, _WHOLE_FILE + 1, exclusive=exclusive, wait=wait)

    def unlock_file(self, fd: int) -> None:
        self.unlock_range(fd, _WHOLE_FILE, _WHOLE_FILE + 1)

    @contextmanager
    def growing(self, fd: int) -> Iterator[bool]:
        """Keep other handles from changing the file's length, and give whether that could be."""
        with self._growing:
            is_alone = True
            try:
                try:
                    self._lock(fd, _GROWTH, _GROWTH + 1, exclusive=True, wait=True)
                except OSError as error:
                    if error.errno != errno.EINVAL:  # no locks, as on the files of WSL
                        raise
                    is_alone = False
                yield is_alone
            finally:
                self.unlock_range(fd, _GROWTH, _GROWTH + 1)

    # A directory or a name cannot be locked. Whoever has created an event that is named after it
    # has its lock, and the event goes with its last handle.

    def open_directory_lock(self, path: str, held: int | None) -> int:
        token = next(self._tokens)
        shared = _DirectoryLock(_event_name("directory", path))
        self._directories[token] = shared if held is None else self._directories[held]
        return token

    def lock_directory(self, token: int) -> None:
        lock = self._directories[token]
        lock.event = lock.event or _claim(lock.name)
        if not lock.event:
            raise os_error(errno.EAGAIN)

    def unlock_directory(self, token: int) -> None:
        lock = self._directories[token]
        event, lock.event = lock.event, None
        if event:
            k.CloseHandle(event)

    def close_directory_lock(self, token: int) -> None:
        lock = self._directories.pop(token)
        if lock.event and lock not in self._directories.values():
            k.CloseHandle(lock.event)

    @contextmanager
    def guarding(self, path: str) -> Iterator[None]:
        key = threading.get_ident(), _event_name("name", path)
        if key in self._guarded:
            yield
            return
        event = None
        try:
            self._guarded.add(key)
            event = next(filter(None, (_claim(key[1]) for _ in k.attempts())))
            yield
        finally:
            if event:
                k.CloseHandle(event)
            self._guarded.discard(key)


def _span(start: int, stop: int) -> tuple[int, int, object]:
    return *k.halves(min(stop, FOREVER - _SHIFT) - start), k.overlapped(_SHIFT + start)


def _try_lock(fd: int, start: int, stop: int, *, exclusive: bool) -> bool:
    flags = _FAIL_IMMEDIATELY | _EXCLUSIVE * exclusive
    if k.LockFileEx(k.handle_of(fd), flags, 0, *_span(start, stop)):
        return True
    if k.last_error() != k.LOCK_VIOLATION:
        raise k.failure()
    return False


def _unlock(fd: int, start: int, stop: int) -> None:
    k.UnlockFileEx(k.handle_of(fd), 0, *_span(start, stop))  # it fails only where there is no lock


def _probe(fd: int, start: int, stop: int, *, exclusive: bool) -> bool:
    """Return whether a lock could be had, and leave none."""
    is_free = True  # if an interrupt comes as the call returns
    try:
        return (is_free := _try_lock(fd, start, stop, exclusive=exclusive))
    finally:
        if is_free:
            _unlock(fd, start, stop)


def _is_all_locked(fd: int) -> bool:
    """Return whether another program has locked every byte, which is not worth waiting for.

    HDF5 does for as long as it has a file open, perhaps in this very thread.
    """
    byte = _SPARE - threading.get_native_id()  # so that no other probe is taken for such a lock
    return not _probe(fd, byte, byte + 1, exclusive=True)


def _event_name(kind: str, path: str) -> str:
    digest = xxhash.xxh3_128_hexdigest(os.fsencode(os.path.normcase(os.path.realpath(path))))
    return f"Global\\mmstore-{kind}-{digest}"


def _claim(name: str) -> int | None:
    """Return a handle of the event `name`, or `None` if it exists."""
    event: int | None = k.CreateEventW(None, False, False, name)
    if not event and k.last_error() != k.ACCESS_DENIED:  # which is how another user's shows
        raise k.failure()
    if event and k.last_error() == k.ALREADY_EXISTS:
        k.CloseHandle(event)
        return None
    return event
