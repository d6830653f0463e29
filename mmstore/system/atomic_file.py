"""Atomic replacement of a file: write a temporary, fsync(2), rename(2), fsync the directory."""

import errno
import gc
import itertools
import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Self

import xxhash

from mmstore.errors import BusyError, Error
from mmstore.system import backend
from mmstore.system.base import os_error
from mmstore.system.file import Directory, File, naming
from mmstore.system.locks import NO_LOCKS, WriterLock

# EINVAL is Python's for what Windows answers on FAT.
NO_LINKS = (errno.EPERM, errno.EOPNOTSUPP, errno.ENOTSUP, errno.ENOSYS, errno.EINVAL)
PATIENCE = 1.0  # seconds for which Windows is asked again to replace a file that is open
SWEEP_GAP = 8  # saves that ran side by side, and ended, leave gaps in the numbers of temporaries
TEMPORARY = re.compile(r"\.mmstore-[0-9a-f]{16}-[0-9]+\.tmp")  # as `hidden_names` makes them

guarding = backend.guarding


def lock_path(path: str, *, brief: bool = False) -> tuple[File, WriterLock]:
    """Open `path` for writing and take its writer lock."""
    while True:
        with guarding(path):
            file = File.open_regular(path, os.O_RDWR)
            lock = WriterLock(file, brief=brief)
        # If a save came in between, commits would go to a file that has no name.
        if file.is_at(path):
            return file, lock
        lock.release()
        file.close()  # before the next wait, since on Windows it would hold up a save


@contextmanager
def taking_turns(path: str) -> Iterator[None]:
    """Hold the lock file `path`, so that no save of several files is mixed with another."""
    lock = None
    while lock is None:
        File.open(path, os.O_CREAT | os.O_RDWR).close()
        try:
            lock = lock_path(path, brief=True)[1]
        except FileNotFoundError:  # the save before this one has just ended
            continue
        except OSError as error:
            if error.errno not in NO_LOCKS:
                raise
            break
    try:
        yield
    finally:
        with suppress(OSError):
            backend.remove(path, None)
        if lock:
            lock.release()


def hidden_names(name: str, suffix: str) -> Iterator[str]:
    """Yield the names under which what will be called `name` may be prepared."""
    # Predictable, so that finding leftovers needs no listing of a large directory.
    stem = xxhash.xxh3_64_hexdigest(os.fsencode(name))
    return (f".mmstore-{stem}-{number}.{suffix}" for number in itertools.count())


def inherit_permissions(new: int | str, old: str) -> None:
    """Give a descriptor or a path the owner and the mode of what is at `old`, if anything is."""
    with suppress(FileNotFoundError):
        backend.copy_permissions(old, new)


class AtomicFile:
    """A context in which `file` is written, and takes the place of `path` at `publish`.

    `exclusive` refuses an existing path. `locked` says that the caller is its writer. On Windows
    the file that is there may have to be closed, the caller's own descriptors included.
    """

    file: File

    def __init__(self, path: str, *, exclusive: bool = False, locked: bool = False) -> None:
        self._path, self._target = path, os.path.realpath(path)
        self._exclusive, self._locked = exclusive, locked
        self._temporary: str | None = None
        self._lock: WriterLock | None = None
        self._is_published = False
        self._is_apart = backend.protects_open_files  # whether `file` may not learn of its new name
        folder, self._name = os.path.split(self._target)
        if path.endswith(os.sep) or os.path.isdir(self._target):
            raise os_error(errno.EISDIR, path)
        if exclusive and os.path.exists(path):
            raise os_error(errno.EEXIST, path)
        if early := self._lock_old():  # to fail now, and not after writing a large file
            early.release()
        with naming(path):
            self._directory = Directory(folder)
            self._sweep()
            try:
                self._create()
            except BaseException:
                self.__exit__()
                raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _kind: object = None, error: object = None, _trace: object = None) -> None:
        try:
            self._remove_temporary()
            if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
                self._give_space_back()
        finally:
            if self._lock:
                self._lock.release()
            if hasattr(self, "file") and not self._is_published:
                self.file.close()  # until which Windows may go on listing it

    def close(self) -> None:
        """End the context early, and close the file. Windows wants that before it is replaced."""
        self.__exit__()
        self.file.close()

    def published(self) -> File:
        """Return the new file as those who open its path get it, to go on using it."""
        # Only a descriptor that was opened by name can tell where its file is moved.
        file = File.open(self._path, os.O_RDWR)
        # On FUSE each hard link can be an inode apart, with its own locks and page cache. Under
        # Wine a handle goes on by the name that it was opened with.
        if self._is_apart and self._lock:
            self._lock.release()
            self._lock = None
        if self._is_apart or os.path.sameopenfile(file.fd, self.file.fd):
            file.name, self.file = self.file.name, file
        return self.file

    def keep(self) -> tuple[File, WriterLock]:
        """Return the published file and its writer lock, which is then the caller's to release."""
        file = self.published()
        if self._lock is None:
            self._lock = WriterLock(file)
            if not file.is_at(self._path):  # commits would go to a file that has no name
                raise BusyError(f"{self._path}: another save has just replaced the new file")
        lock, self._lock = self._lock, None
        lock.open_gate()
        return file, lock

    def publish(self, *, sync: bool = True) -> None:
        """Give the file its name. With `sync`, the name and the bytes outlast a power cut."""
        with naming(self._path):
            if sync:
                # Otherwise a power cut could keep the name and lose the bytes.
                self.file.sync()
            if self._lock:
                self._lock.shut_gate()  # a save that follows at once should wait, not fail
            with guarding(self._path):  # throughout, or a run of other saves could starve this one
                while not self._take_name_patiently():
                    if self._exclusive:
                        raise os_error(errno.EEXIST)
            self.file.path, self._is_published = self._target, True
            if sync:
                self._directory.sync()

    def _take_name_patiently(self) -> bool:
        deadline = None
        while True:
            try:
                return self._take_name()
            except OSError as error:
                if error.errno != errno.EBUSY or not backend.protects_open_files:
                    raise
            if deadline is None:
                gc.collect()  # a cycle, such as a compiler's traceback, may hold the last view
                deadline = time.monotonic() + PATIENCE
            # A load, another save or a virus scanner may be about to close it.
            if time.monotonic() > deadline:
                raise BusyError(
                    f"{self._path}: the file is open or mapped, here or in another program, and "
                    "Windows will not replace it, so it is unchanged. Close it and delete its "
                    "tensors, also those of load(mmap=True), or save to another path. To update "
                    "it under its readers, save into mmstore.open(path, 'r+')"
                )
            time.sleep(PATIENCE / 100)

    def _take_name(self) -> bool:
        """Return `False` if another file took the name just now."""
        if backend.protects_open_files and self._temporary:
            # This needs no lock, since a writer has its file open.
            replace = not self._exclusive
            if self._directory.rename_sparing(self._temporary, self._name, replace=replace):
                self._temporary = None
                return True
            if self._exclusive or not (self._locked or os.path.exists(self._target)):
                raise os_error(errno.EEXIST if self._exclusive else errno.EBUSY)
        old = None if self._exclusive else self._lock_old()
        try:
            if self._exclusive or not os.path.exists(self._target):
                return self._link_first()
            if not (old or self._locked or self._lock is None):
                return False
            for name in hidden_names(self._name, "tmp"):
                if self._temporary:
                    break
                with suppress(FileExistsError):
                    self._directory.link(self.file, name)
                    self._temporary = name
            self._rename()
            return True
        finally:
            if old:
                old.release()

    def _link_first(self) -> bool:
        try:
            self._directory.link(self._temporary or self.file, self._name)
            self._is_apart = self._temporary is not None
        except FileExistsError:
            return False
        except OSError as error:
            if error.errno not in NO_LINKS or not self._temporary:
                raise
            if os.path.exists(self._target):
                return False
            self._rename()
        self._remove_temporary()  # before the directory's sync, or a power cut could bring it back
        return True

    def _remove_temporary(self) -> None:
        name, self._temporary = self._temporary, None
        if name:
            with suppress(OSError):  # the next save sweeps it
                self._directory.remove(name)

    def _give_space_back(self) -> None:
        # The traceback may keep the file open for O_DIRECT, and the error's handler needs the room.
        with suppress(OSError):
            if not self._is_published and not os.fstat(self.file.fd).st_nlink:
                self.file.truncate(0)

    def _rename(self) -> None:
        assert self._temporary
        self._directory.rename(self._temporary, self._name)
        self._temporary = None

    def _lock_old(self) -> WriterLock | None:
        try:
            return None if self._locked else lock_path(self._path, brief=True)[1]
        except OSError as error:
            if error.errno not in (errno.ENOENT, *NO_LOCKS):
                raise
            return None

    def _sweep(self) -> None:
        """Remove the temporaries of killed saves. A running save holds the lock of its own."""
        missing = 0
        for name in hidden_names(self._name, "tmp"):
            try:
                _, lock = lock_path(os.path.join(self._directory.path, name), brief=True)
            except (Error, PermissionError):
                continue
            except OSError:
                if (missing := missing + 1) == SWEEP_GAP:
                    return
                continue
            with suppress(OSError):
                self._directory.remove(name)
            lock.release()

    def _create(self) -> None:
        if (fd := self._directory.create_unnamed()) is not None:
            self._adopt(File(fd, self._path))
            inherit_permissions(self.file.fd, self._target)
            return
        for name in hidden_names(self._name, "tmp"):
            path = os.path.join(self._directory.path, name)
            with suppress(FileExistsError, BusyError):
                self._adopt(File(self._directory.create(name), self._path, path))
                if self.file.is_at(path):  # or another save swept it before it was locked
                    self._temporary = name
                    inherit_permissions(self.file.fd, self._target)
                    return

    def _adopt(self, file: File) -> None:
        self.file = file
        try:
            self._lock = WriterLock(file)
        except OSError as error:
            if error.errno not in NO_LOCKS:
                raise


def sweep_temporaries(directory: str) -> None:
    """Remove what killed saves of any name have left. A running save holds its file's lock."""
    for name in filter(TEMPORARY.fullmatch, os.listdir(directory)):
        with suppress(Error, OSError):
            _, lock = lock_path(os.path.join(directory, name), brief=True)
            try:
                Directory(directory).remove(name)
            finally:
                lock.release()
