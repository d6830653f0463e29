"""Atomic replacement of a directory, by exchanging it with the new one where the system can.

The work is done in a hidden sibling that holds `new`, `old` and a `lock`. A running save has the
lock, so the next one can tell what a killed save has left, and clears it.
"""

import errno
import fnmatch
import os
import shutil
import stat
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress

from mmstore.errors import BusyError
from mmstore.system import backend
from mmstore.system.atomic_file import PATIENCE, SWEEP_GAP, hidden_names, inherit_permissions
from mmstore.system.file import Directory, File, naming
from mmstore.system.locks import NO_LOCKS, WriterLock
from mmstore.system.threads import parallel_for

_NO_EXCHANGE = (errno.EINVAL, errno.ENOSYS, errno.EOPNOTSUPP, errno.ENOTSUP)
_IMMOVABLE = (
    "The directory is a mount point or lies in a lower layer of overlayfs, such as a container's "
    "image, so it cannot be replaced in one step and is unchanged. Save to another path"
)
_NOT_ON_WINDOWS = (
    "Windows cannot replace a directory in one step, so it is unchanged. Save to another path, "
    "or remove this one first"
)
_SYNC_THREADS = 8  # a journal commits the syncs that are waiting together

exchange = backend.exchange


@contextmanager
def replacing_directory(
    path: str, check: Callable[[str], object], *, sync: bool = True
) -> Iterator[str]:
    """Give an empty directory, which takes the place of `path` if the block ends well.

    `check(old)` raises unless the directory that is there may be deleted. With `sync`, the result
    outlasts a power cut. Where two directories cannot be exchanged in one step, a kill can leave
    nothing at `path`; the old one is then in the hidden sibling, and the next save puts it back.
    Windows never can, so there a directory that has files raises `FileExistsError`.
    """
    target = os.path.realpath(path)
    with naming(path):
        parent = Directory(os.path.dirname(target))
        _sweep(target)
        if os.path.exists(target):
            check(target)  # to fail now, and not after writing
            _check_can_exchange(target)
        work = next(filter(None, (_Work.create(name, target) for name in _names(target))))
    try:
        with naming(path):
            os.mkdir(work.new)
            # At once, so that new files inherit the group. The holder keeps others out.
            inherit_permissions(work.new, target)
        yield work.new
        with naming(path):
            if sync:
                # Otherwise a power cut could keep the name and lose the files.
                _sync_tree(work.new)
            try:
                work.publish(check)
            except OSError as error:
                if error.errno not in (errno.EXDEV, errno.EBUSY):
                    raise
                # To empty it and fill it again would let a kill leave part of each.
                raise OSError(error.errno, _IMMOVABLE) from None
            if sync:
                parent.sync()  # before the old files go, or a power cut could leave neither
    finally:
        work.clear()


def clear_abandoned(parent: str) -> None:
    """Remove what killed saves have left in `parent`, under names that may not be saved again."""
    for name in fnmatch.filter(os.listdir(parent), ".mmstore-*.dir"):
        # One with an `old` has to be put back, and only the next save to its name knows where.
        if not os.path.lexists(os.path.join(path := os.path.join(parent, name), "old")):
            with suppress(FileNotFoundError):
                _clear_if_abandoned(path, os.lstat(path), "")


def files_below(directory: str) -> Iterator[str]:
    """Yield the relative path of everything but directories. A symbolic link is not followed."""
    pending = [""]
    for folder in pending:
        with os.scandir(os.path.join(directory, folder)) as entries:
            for entry in entries:
                if entry.is_dir(follow_symlinks=False):
                    pending.append(f"{folder}{entry.name}/")
                else:
                    yield folder + entry.name


class _Work:
    """The hidden sibling of `target`, locked. Raises `BusyError` if another save has it."""

    def __init__(self, path: str, target: str, *, fresh: bool) -> None:
        self._path, self._target = path, target
        self.new, self._old, self._mark = (os.path.join(path, n) for n in ("new", "old", "lock"))
        self._lock: WriterLock | None = None
        file = File.open(self._mark, os.O_RDWR | os.O_CREAT | backend.o_nofollow)
        try:
            self._lock = WriterLock(file)
        except OSError as error:
            # With no locks there is no telling whether another's is in use.
            if not fresh or error.errno not in NO_LOCKS:
                raise
        if not file.is_at(self._mark):
            raise BusyError(f"{path} has just been cleared by another save")

    @classmethod
    def create(cls, path: str, target: str) -> "_Work | None":
        """Return a new one at `path`, or `None` if another save is using that name."""
        try:
            backend.make_private_directory(path)
        except FileExistsError:
            return None
        with suppress(BusyError, FileNotFoundError):
            return cls(path, target, fresh=True)
        return None

    def publish(self, check: Callable[[str], object]) -> None:
        """Move `new` to the target, and what was there into this directory."""
        if backend.protects_open_files:
            with suppress(OSError):
                os.rmdir(self._target)  # which Windows does not replace even if it is empty
        try:
            _rename_patiently(self.new, self._target)  # never over a directory that has files
            return
        except OSError as error:
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
                raise
        check(self._target)
        _check_can_exchange(self._target)
        try:
            exchange(self.new, self._target)
        except OSError as error:
            if error.errno not in _NO_EXCHANGE:
                raise
            os.rename(self._target, self._old)
            os.rename(self.new, self._target)

    def clear(self) -> None:
        """Remove the directory. What cannot be removed now is left for the next save."""
        try:
            with suppress(OSError):
                # `new` goes last, since `old` beside it means that the target was never replaced.
                if os.path.isdir(self._old):
                    if os.path.isdir(self.new) and not os.path.lexists(self._target):
                        os.rename(self._old, self._target)
                    else:
                        shutil.rmtree(self._old)
                shutil.rmtree(self.new, ignore_errors=True)
                backend.remove(self._mark, None)
        finally:
            if self._lock:
                self._lock.release()
        with suppress(OSError):
            os.rmdir(self._path)


def _rename_patiently(old: str, new: str) -> None:
    # Windows moves no directory while a virus scanner or an indexer is in one of its new files.
    deadline = time.monotonic() + PATIENCE
    while backend.protects_open_files and time.monotonic() < deadline:
        with suppress(PermissionError):
            return os.rename(old, new)
        time.sleep(PATIENCE / 100)
    return os.rename(old, new)


def _check_can_exchange(target: str) -> None:
    if backend.protects_open_files and os.listdir(target):
        raise FileExistsError(errno.EEXIST, _NOT_ON_WINDOWS)


def _names(target: str) -> Iterator[str]:
    folder, name = os.path.split(target)
    return (os.path.join(folder, hidden) for hidden in hidden_names(name, "dir"))


def _sweep(target: str) -> None:
    missing = 0
    for name in _names(target):
        try:
            status = os.lstat(name)
        except OSError:
            if (missing := missing + 1) == SWEEP_GAP:
                return
            continue
        _clear_if_abandoned(name, status, target)


def _clear_if_abandoned(path: str, status: os.stat_result, target: str) -> None:
    if stat.S_ISDIR(status.st_mode) and backend.is_ours(status):
        with suppress(BusyError, OSError):
            _Work(path, target, fresh=False).clear()


def _sync_tree(top: str) -> None:
    def sync(path: str) -> None:
        (Directory(path) if os.path.isdir(path) else File.open(path, os.O_RDONLY)).sync()

    def fail(error: OSError) -> None:
        raise error

    paths = (
        os.path.join(folder, name)
        for folder, _, names in os.walk(top, onerror=fail)
        for name in [*names, ""]
    )
    parallel_for(lambda: sync, paths, _SYNC_THREADS)


def sync_files(paths: Iterable[str]) -> None:
    """Make the regular files among `paths` durable, and their names, whoever has written them."""
    files = {real for path in paths if os.path.isfile(real := os.path.realpath(path))}
    for path in [*files, *set(map(os.path.dirname, files))]:
        try:
            (File.open_regular(path) if path in files else Directory(path)).sync()
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.EROFS, errno.EACCES):  # not ours to write
                raise
