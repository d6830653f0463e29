"""The writer's lock and the readers' pins, which the kernel drops when their process dies.

Both are open file description locks (F_OFD_SETLK, or LockFileEx), and a pin is a shared lock on a
range that the writer must not reuse. Such a lock lasts as long as any copy or mapping of its
descriptor, so each sits on a descriptor of its own, and a forked child gives up its copies.

On a system that has none, the writer takes flock(2) and treats the whole file as pinned.
"""

import errno
import os
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Protocol

import numpy as np

from mmstore.errors import BusyError
from mmstore.layout.dtypes import Array
from mmstore.layout.ranges import PAGE, Range, as_ranges, gaps, merged
from mmstore.system import backend
from mmstore.system.base import FOREVER as FOREVER
from mmstore.system.file import File, naming
from mmstore.system.mmap import FileMapping
from mmstore.system.process import at_fork, interrupting

# Held across a fork. State that a child must find whole is changed only under it.
FORK_GUARD = threading.RLock()

NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP, errno.ENOTSUP, errno.EINVAL)

_WRITER, _GATE, _JOURNAL, _FOLLOWERS, _FIRST_PIN = 0, 1, 2, 3, PAGE  # bytes of the file
_MAX_PINS = 64  # the kernel walks every lock of a file on each call

_writer_locks: "weakref.WeakSet[WriterLock]" = weakref.WeakSet()
_all_pins: "weakref.WeakSet[ReadLocks]" = weakref.WeakSet()
_directory_locks: "weakref.WeakSet[DirectoryLock]" = weakref.WeakSet()
_for_child: list[tuple["ReadLocks", File | None]] = []


class WriterLock:
    """The right to commit to a file or to replace it. Raises `BusyError` if someone has it.

    Whoever asks passes through a gate. A `brief` holder, such as a rename, keeps the gate shut,
    so that others wait the moment out and are refused only for a writer that stays.
    """

    def __init__(self, file: File, *, brief: bool = False) -> None:
        self._is_held = False
        self._name: File | None = None
        self._keeper: int | None = None  # the thread that has shut the gate, or is about to
        with FORK_GUARD:
            self._file = file.reopen(os.O_RDWR)
            _writer_locks.add(self)
        try:
            with naming(file.name):
                self._acquire(brief)
        except BaseException:
            self.release()
            raise

    def _acquire(self, brief: bool) -> None:
        try:
            if not backend.has_range_locks:
                backend.lock_file(self._file.fd, exclusive=True)
            else:
                self.shut_gate()
                self._claim()
        except (BlockingIOError, PermissionError):
            if any(lock._is_held for lock in self._siblings()):
                cause = (
                    "another writer in this process has the file open, perhaps from an earlier "
                    "run of a notebook's cell. Call close() on that store or mapped network first"
                )
            else:
                cause = "another writer has the file open. Close that store first"
            raise BusyError(
                f"{self._file.name}: {cause}; until then the file can only be read"
            ) from None
        self._is_held = True
        if not brief:
            self.open_gate()

    def _claim(self) -> None:
        while True:
            try:
                return self._lock(_WRITER)
            except (BlockingIOError, PermissionError):
                # On Windows a reader asks about a lock by sharing it for a moment.
                if backend.is_locked(self._file.fd, _WRITER):
                    raise

    def _lock(self, byte: int, *, wait: bool = False) -> None:
        backend.lock_range(self._file.fd, byte, byte + 1, exclusive=True, wait=wait)

    def hold_name(self, file: File | None) -> None:
        """Keep others from moving or removing the locked `file` on Windows, or with `None` stop.

        A file that has been removed can stay at its path there until it is closed, so no commit
        could tell that it is about to be lost.
        """
        fd = backend.hold_name(file.fd) if file else None
        self._name = None if fd is None else File(fd, self._file.name)

    def claim_journal(self) -> None:
        """Tell readers that the file's journal is this writer's, and not one left by a kill."""
        if backend.has_range_locks:
            with naming(self._file.name):
                self._lock(_JOURNAL, wait=True)

    @contextmanager
    def followers(self) -> Iterator[bool]:
        """Give whether any reader has called `follow`. If none has, one waits for the block."""
        if not backend.has_range_locks:
            yield False
            return
        fd, is_followed = self._file.fd, False
        try:
            try:
                with naming(self._file.name):
                    self._lock(_FOLLOWERS)
            except (BlockingIOError, PermissionError):
                is_followed = True
            yield is_followed
        finally:
            if self._file.fd == fd:  # or it has been released meanwhile
                backend.unlock_range(fd, _FOLLOWERS, _FOLLOWERS + 1)

    def shut_gate(self) -> None:
        """Make others wait for the lock, where they would be refused it."""
        if not backend.has_range_locks:
            return
        self._keeper = threading.get_ident()
        try:
            self._lock(_GATE)
        except (BlockingIOError, PermissionError):
            if any(lock._keeper == self._keeper for lock in self._siblings()):
                raise interrupting(self._file.name, "the file") from None
            self._lock(_GATE, wait=True)

    def _siblings(self) -> "list[WriterLock]":
        """Return the other locks of this process on the same file."""
        found = []
        with FORK_GUARD:
            for lock in _writer_locks:
                with suppress(OSError):  # it has been released
                    if lock is not self and os.path.sameopenfile(lock._file.fd, self._file.fd):
                        found.append(lock)
        return found

    def open_gate(self) -> None:
        """Undo `shut_gate`."""
        if backend.has_range_locks:
            backend.unlock_range(self._file.fd, _GATE, _GATE + 1)
        self._keeper = None

    def pinned(self, known: Array | None = None) -> list[Range]:
        """Return the ranges that readers hold, which is all of them if there is no telling.

        The answer may leave out what is `known` to be in use.
        """
        if not backend.has_range_locks:
            return [(_FIRST_PIN, FOREVER)]

        def wanted() -> list[Range]:
            used = merged(as_ranges([]) if known is None else known, least_gap=PAGE)
            return [(start, stop) for start, stop in gaps(used, _FIRST_PIN, FOREVER).tolist()]

        return backend.locked_ranges(self._file.fd, _FIRST_PIN, wanted)

    def release(self) -> None:
        """Give the lock up."""
        self._name = None
        # Closing is not enough while a child that has just been forked still has a copy.
        with suppress(OSError, ValueError):
            if backend.has_range_locks:
                backend.unlock_range(self._file.fd, 0, FOREVER)
            else:
                backend.unlock_file(self._file.fd)
        self._keeper, self._is_held = None, False
        self._file.close()


def has_writer(file: File, *, of_journal: bool = False) -> bool:
    """Return whether a writer is known to be alive, or to have called `claim_journal`."""
    byte = _JOURNAL if of_journal else _WRITER
    with suppress(OSError):  # where locks do not work there is no writer either
        return file.fd >= 0 and backend.is_locked(file.fd, byte)
    return False


class Viewed(Protocol):
    """Bytes of a file that someone in this process may still read."""

    start: int

    @property
    def nbytes(self) -> int: ...


class ReadLocks:
    """The ranges of a file that its writer must not reuse: those kept, and those viewed.

    Offsets count from byte `base`.
    """

    def __init__(self, file: File | None, base: int = 0) -> None:
        self._base = base
        self._is_following = False
        self._kept: Array | None = None
        self._views: weakref.WeakSet[Viewed] = weakref.WeakSet()
        with FORK_GUARD:
            self._file = file.reopen(os.O_RDONLY) if file and backend.has_range_locks else None
            _all_pins.add(self)

    def add_view(self, view: Viewed) -> None:
        """Keep `view` pinned for as long as it lives. It must be pinned already."""
        with FORK_GUARD:
            self._views.add(view)

    def viewed(self) -> Array:
        """Return the ranges of the live views."""
        with FORK_GUARD:
            return as_ranges([(view.start, view.start + view.nbytes) for view in self._views])

    def hold_all(self) -> None:
        """Pin the whole file, so that the root and the manifest can be read without a race."""
        if self._file:
            try:
                backend.lock_range(self._file.fd, _FIRST_PIN, FOREVER, exclusive=False)
            except OSError as error:
                # Where locks do not work there is no writer either.
                if error.errno not in NO_LOCKS:
                    with naming(self._file.name):
                        raise
                self._file = None

    def follow(self) -> bool:
        """Ask writers to copy sealed bytes before they change them in place, while the pins last.

        Returns `False` if there is no way to ask. It holds for what is read after the call.
        """
        if file := self._file:
            self._is_following = True  # first, for a child that another thread forks
            with naming(file.name):
                backend.lock_range(file.fd, _FOLLOWERS, _FOLLOWERS + 1, exclusive=False, wait=True)
        return self._is_following

    def drop_descriptor(self) -> None:
        """Keep the pins as they are for as long as this object lives, here or in a forked child."""
        with FORK_GUARD, suppress(OSError):  # then the descriptor stays
            if self._file and backend.mappings_hold_locks(self._file.fd):
                self._holder = FileMapping(self._file, 0, 1, "r")
                self._file = None

    def close(self) -> None:
        """Unpin everything for good, and close the descriptor."""
        with FORK_GUARD:
            self._file = None

    def views(self) -> "list[Viewed]":
        """Return the live views."""
        with FORK_GUARD:
            return list(self._views)

    def release(self) -> None:
        """Unpin everything. A child forked after this holds the whole file until it narrows."""
        with FORK_GUARD:
            self.narrow(as_ranges([]))
            self._kept = None

    def narrow(self, kept: Array | None = None) -> None:
        """Unpin all but the views and `kept`, which is remembered. What stays must be pinned."""
        with FORK_GUARD:
            if kept is not None:
                # A writer takes only whole pages, and each gap costs a call.
                self._kept = merged(kept, _MAX_PINS, least_gap=PAGE)
            # The pins of a duplicate are someone else's too, so they stay until it is closed.
            if self._file and self._kept is not None and not self._file.is_duplicate:
                ranges = self._kept
                if self._views:
                    ranges = merged(np.concatenate([ranges, self.viewed()]), _MAX_PINS)
                for start, stop in gaps(ranges + self._base, _FIRST_PIN, FOREVER).tolist():
                    backend.unlock_range(self._file.fd, start, stop)


class DirectoryLock:
    """An exclusive lock on a directory, such as flock(2), where the file system has one."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._tokens: list[int] = []  # one for each `acquire` that has not been released
        self._is_held_by_parent = False
        _directory_locks.add(self)

    def acquire(self) -> int | None:
        """Return a token for `release`, or raise `BlockingIOError` if another has the lock."""
        if self._is_held_by_parent:
            return None
        # A save in a signal handler shares the lock of the one that it has interrupted.
        token = backend.open_directory_lock(self._path, next(iter(self._tokens), None))
        self._tokens.append(token)
        try:
            backend.lock_directory(token)
        except OSError as error:
            if error.errno not in (errno.EBADF, *NO_LOCKS):  # NFS may want a writable descriptor
                self.release(token)
                raise
        return token

    def release(self, token: int | None) -> None:
        """Undo `acquire`."""
        if token in self._tokens:
            # A child that has just been forked may have a copy. First, so that a signal handler's
            # save finds the lock either shared or free.
            if len(self._tokens) == 1:
                with suppress(OSError):
                    backend.unlock_directory(token)
            self._tokens.remove(token)
            backend.close_directory_lock(token)


def _before_fork() -> None:
    FORK_GUARD.acquire()
    # The child's pins are taken here, or the parent could drop its own before the child runs.
    for pins in _all_pins:
        successor = None
        with suppress(OSError):
            if pins._file:
                successor = pins._file.reopen(os.O_RDONLY)
                backend.lock_range(successor.fd, _FIRST_PIN, FOREVER, exclusive=False)
                pins._file.is_duplicate |= successor.is_duplicate
                if pins._is_following:
                    backend.lock_range(successor.fd, _FOLLOWERS, _FOLLOWERS + 1, exclusive=False)
        _for_child.append((pins, successor))


def _after_fork_in_parent() -> None:
    _for_child.clear()
    FORK_GUARD.release()


def _after_fork_in_child() -> None:
    FORK_GUARD.release()
    for lock in _writer_locks:
        lock._keeper = None
        lock._file.close()  # not `release`: that would unlock for the parent too
    # The copy in a data loader's worker would keep the lock after the run had been killed.
    for directory in _directory_locks:
        while directory._tokens:
            directory._is_held_by_parent = True
            backend.close_directory_lock(directory._tokens.pop())
    while _for_child:
        pins, successor = _for_child.pop()
        pins._file = successor
        pins.narrow()


at_fork(
    before=_before_fork, after_in_parent=_after_fork_in_parent, after_in_child=_after_fork_in_child
)
