"""A gate that one process holds open for others, and shuts only once they have all left.

It is two locked files in a temporary directory, so a process that dies leaves or shuts it.
The keeper holds one exclusively while the gate is open, and each visitor shares the other.
"""

import os
import time
import weakref
from contextlib import suppress

from mmstore.system import backend
from mmstore.system.file import File
from mmstore.system.locks import FORK_GUARD
from mmstore.system.process import at_fork

_NAMES = "open", "inside"
_POLL = 0.001  # seconds

_locks: "weakref.WeakSet[File]" = weakref.WeakSet()


class Gate:
    """The keeper's side. `path` is what a `Visit` needs."""

    def __init__(self) -> None:
        import tempfile  # few programs need it, and it imports every compressor

        self.path = tempfile.mkdtemp(prefix="mmstore-share-")
        self._open, self._inside = _lock_files(self.path, os.O_CREAT)
        backend.lock_file(self._open.fd, exclusive=True, wait=True)

    def shut(self, timeout: float) -> bool:
        """Tell the visitors to leave, and return whether all have within `timeout` seconds."""
        deadline = time.monotonic() + timeout
        try:
            _unlock(self._open)
            while not (is_empty := _try_lock(self._inside, exclusive=True)):
                if time.monotonic() > deadline:
                    break
                time.sleep(_POLL)
            return is_empty
        finally:
            _unlock(self._inside)
            _remove(self.path)


class Visit:
    """Another process's side. Raises `FileNotFoundError` if the gate is shut."""

    def __init__(self, path: str) -> None:
        self._path, self._is_shut = path, False
        self._open, self._inside = _lock_files(path, 0)
        # In this order, or the keeper could find nobody inside between the two.
        if not _try_lock(self._inside, exclusive=False) or _try_lock(self._open, exclusive=False):
            self.leave()
            raise FileNotFoundError(path)

    def wait(self) -> None:
        """Return when it is time to leave."""
        backend.lock_file(self._open.fd, exclusive=False, wait=True)
        self._is_shut = True
        _remove(self._path)  # the keeper may have been killed

    def leave(self) -> None:
        """Let the keeper go on."""
        _unlock(self._inside)
        _unlock(self._open)
        if self._is_shut:
            _remove(self._path)  # Windows keeps a directory while its files are open


def _lock_files(path: str, flags: int) -> list[File]:
    with FORK_GUARD:
        files = [File.open(os.path.join(path, name), os.O_RDWR | flags) for name in _NAMES]
        _locks.update(files)
    return files


def _remove(path: str) -> None:
    for name in _NAMES:
        with suppress(OSError):  # another process was first
            backend.remove(os.path.join(path, name), None)
    with suppress(OSError):
        os.rmdir(path)


def _try_lock(file: File, *, exclusive: bool) -> bool:
    try:
        backend.lock_file(file.fd, exclusive=exclusive)
    except BlockingIOError:
        return False
    return True


def _unlock(file: File) -> None:
    # Closing is not enough while a child that has just been forked still has a copy.
    with suppress(OSError, ValueError):
        backend.unlock_file(file.fd)
    file.close()


def _close_copies() -> None:
    for file in _locks:
        file.close()  # or its lock would outlive the process that took it


at_fork(after_in_child=_close_copies)
