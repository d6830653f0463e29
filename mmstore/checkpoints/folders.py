"""Where checkpoints are kept: a directory, or a prefix on object storage."""

import errno
import os
import re
import stat
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple, TypeAlias

from mmstore.errors import BusyError, UnsupportedError, an
from mmstore.files import fsspec as urls
from mmstore.files.local import LocalFile
from mmstore.files.stream import is_url
from mmstore.formats.open import url_file
from mmstore.system.atomic_file import TEMPORARY, hidden_names, sweep_temporaries
from mmstore.system.file import Directory, File, makedirs_synced, status_of
from mmstore.system.locks import DirectoryLock

_REMOTE_TEMPORARY = re.compile(r"\.mmstore-[0-9a-f]{16}\.tmp")


@contextmanager
def unless_in_use() -> Iterator[None]:
    """Pass over a file that Windows will not remove just now. A later save tries again."""
    try:
        yield
    except OSError as error:
        if error.errno != errno.EBUSY:
            raise


def discard(directory: str, name: str) -> None:
    """Remove a file's name, even if it is mapped. `sweep_temporaries` then frees its space.

    Raises EBUSY on Windows if a program has opened it without letting others move it.
    """
    with suppress(FileNotFoundError):
        with unless_in_use():
            Directory(directory).remove(name)
            return
        Directory(directory).rename(name, next(hidden_names(os.urandom(8).hex(), "tmp")))


class Listed(NamedTuple):
    """A name in a folder. `version` changes when its bytes may have."""

    version: object
    is_directory: bool = False
    is_link: bool = False


class LocalFolder:
    """A directory, which is made if it is missing. `key` is the same for all who share it."""

    def __init__(self, path: str) -> None:
        self.name = os.path.realpath(path)  # the process may change its directory during a save
        makedirs_synced(self.name)
        # The inode tells apart the disks of two machines that have the same path.
        self.key = f"{os.stat(self.name).st_ino}:{self.name!a}"
        self._lock = DirectoryLock(self.name)

    def path(self, name: str) -> str:
        """Return what `save` and `load` call a file."""
        return os.path.join(self.name, name)

    def listing(self, prefix: str | tuple[str, ...]) -> dict[str, Listed]:
        """Return what is there now, of the names that start with `prefix`."""
        found = {}
        for name in os.listdir(self.name):
            if TEMPORARY.fullmatch(name):
                continue  # Windows refuses a look at one that is being deleted
            if name.startswith(prefix) and (listed := self.look(name)):
                found[name] = listed
        return found

    def local(self, name: str) -> LocalFile:
        """Open a file for reading."""
        return LocalFile(File.open_regular(self.path(name)))

    def remove(self, name: str) -> None:
        """Delete a file."""
        discard(self.name, name)

    def rename(self, old: str, new: str) -> None:
        """Give a file or a directory another name."""
        Directory(self.name).rename(old, new)

    def sync(self, directories: Iterable[str]) -> None:
        """Make the names here, and those in some `directories` here, outlast a power cut."""
        for name in directories:
            with suppress(FileNotFoundError):
                Directory(self.path(name)).sync()
        Directory(self.name).sync()

    def version(self) -> object:
        """Return a value that changes when a name comes or goes, or `None` if there is none."""
        return os.stat(self.name).st_mtime_ns

    def sweep(self) -> None:
        """Remove the temporaries of killed saves."""
        sweep_temporaries(self.name)

    def lock(self) -> int | None:
        """Keep other saves on this machine out until `unlock`, which takes the result."""
        try:
            return self._lock.acquire()
        except BlockingIOError:
            raise BusyError(
                f"{self.name}: another Checkpoints is saving here, so nothing was saved. "
                "Give each run a directory of its own"
            ) from None

    def unlock(self, fd: int | None) -> None:
        """Undo `lock`."""
        self._lock.release(fd)

    def look(self, name: str) -> Listed | None:
        """Return what has this name now."""
        path = self.path(name)
        try:
            status = status_of(path)
        except OSError as error:
            if os.path.islink(path):  # that leads nowhere, or to where we may not look
                return Listed(None, is_link=True)
            if isinstance(error, FileNotFoundError):  # pruned just now
                return None
            raise
        version = status.st_ino, status.st_size, status.st_ctime_ns, status.st_mtime_ns
        return Listed(version, stat.S_ISDIR(status.st_mode), os.path.islink(path))


class RemoteFolder:
    """The objects under a URL. See `LocalFolder` for the calls."""

    def __init__(self, url: str, *, create: bool = True) -> None:
        self.name = self.key = url if url.endswith("://") else url.rstrip("/")
        fs, path = urls.filesystem(self.name)
        if create and not urls.is_object_store(fs):  # which has no directories, only buckets
            fs.makedirs(path, exist_ok=True)
        # A temporary has no lock here. It is a killed save's if every listing has shown it alike.
        self._litter: dict[str, Listed] = {}
        self._listings = 0

    def path(self, name: str) -> str:
        return f"{self.name}/{name}"

    def listing(self, prefix: str | tuple[str, ...]) -> dict[str, Listed]:
        fs, path = urls.filesystem(self.name)  # each time, since it does not survive a fork
        found = {
            details["name"].rstrip("/").rpartition("/")[2]: Listed(
                urls.version_of(details),
                details["type"] == "directory",
                details["type"] == "link",
            )
            for details in urls.listing(fs, path, self.name)
        }
        self._litter = {
            name: listed
            for name, listed in found.items()
            if _REMOTE_TEMPORARY.fullmatch(name)
            and (not self._listings or self._litter.get(name) == listed)
        }
        self._listings += 1
        return {name: listed for name, listed in found.items() if name.startswith(prefix)}

    def local(self, name: str) -> LocalFile:
        return url_file(self.path(name))

    def remove(self, name: str) -> None:
        urls.remove_url(self.path(name))

    def rename(self, old: str, new: str) -> None:
        urls.rename_url(self.path(old), self.path(new))

    def sync(self, directories: Iterable[str]) -> None:
        pass

    def version(self) -> object:
        return None

    def sweep(self) -> None:
        while self._litter and self._listings > 1:
            self.remove(self._litter.popitem()[0])

    def lock(self) -> int | None:
        return None

    def unlock(self, fd: int | None) -> None:
        pass

    def look(self, name: str) -> Listed | None:
        return self.listing(name).get(name)


Folder: TypeAlias = LocalFolder | RemoteFolder


def open_folder(directory: object) -> Folder:
    """Return the folder that a path or a URL names."""
    if not isinstance(directory, str | os.PathLike):
        raise UnsupportedError(
            f"`directory` must be a path or a URL, got {an(type(directory).__name__)}"
        )
    name = os.fsdecode(directory)
    path = urls.local_path(name) if is_url(name) else os.path.expanduser(name)
    return RemoteFolder(name) if path is None else LocalFolder(path)
