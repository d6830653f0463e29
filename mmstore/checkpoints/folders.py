"""Where checkpoints are kept: a directory, or a prefix on object storage."""

import os
import stat
from contextlib import suppress
from typing import NamedTuple, TypeAlias

from mmstore.api import remote
from mmstore.errors import UnsupportedError, an
from mmstore.memory.channels import is_url
from mmstore.memory.files import Directory, File
from mmstore.memory.images import Image
from mmstore.memory.making import make_durably


class Listed(NamedTuple):
    """A name in a folder. `version` changes when its bytes may have."""

    version: object
    is_directory: bool = False
    is_link: bool = False


class LocalFolder:
    """A directory, which is made if it is missing. `key` is the same for all who share it."""

    def __init__(self, path: str) -> None:
        self.name = os.path.realpath(path)  # the process may change its directory during a save
        make_durably(self.name)
        # The inode tells apart the disks of two machines that have the same path.
        self.key = f"{os.stat(self.name).st_ino}:{self.name!a}"

    def path(self, name: str) -> str:
        """Return what `save` and `load` call a file."""
        return os.path.join(self.name, name)

    def listing(self, prefix: str) -> dict[str, Listed]:
        """Return what is there now, of the names that start with `prefix`."""
        found = {}
        for name in os.listdir(self.name):
            if name.startswith(prefix) and (listed := self._look(name)):
                found[name] = listed
        return found

    def image(self, name: str) -> Image:
        """Open a file for reading."""
        file = File.open(self.path(name), os.O_RDONLY | os.O_NONBLOCK)
        file.check_regular()
        return Image(file)

    def remove(self, name: str) -> None:
        """Delete a file."""
        with suppress(FileNotFoundError):
            Directory(self.name).remove(name)

    def rename(self, old: str, new: str) -> None:
        """Give a file or a directory another name."""
        Directory(self.name).rename(old, new)

    def _look(self, name: str) -> Listed | None:
        path = self.path(name)
        try:
            status = os.stat(path)
        except FileNotFoundError:  # pruned just now, or a link that leads nowhere
            return Listed(None, is_link=True) if os.path.islink(path) else None
        version = status.st_ino, status.st_size, status.st_ctime_ns
        return Listed(version, stat.S_ISDIR(status.st_mode), os.path.islink(path))


class RemoteFolder:
    """The objects under a URL. See `LocalFolder` for the calls."""

    def __init__(self, url: str) -> None:
        self.name = self.key = url if url.endswith("://") else url.rstrip("/")
        fs, path = remote.filesystem(self.name)
        if not fs.async_impl:  # an object store has no directories, and would make a bucket
            fs.makedirs(path, exist_ok=True)

    def path(self, name: str) -> str:
        return f"{self.name}/{name}"

    def listing(self, prefix: str) -> dict[str, Listed]:
        fs, path = remote.filesystem(self.name)  # each time, since it does not survive a fork
        fs.invalidate_cache(path)
        try:
            objects = fs.ls(path, detail=True)
        except FileNotFoundError:
            return {}
        return {
            name: Listed(
                remote.version_of(details),
                details["type"] == "directory",
                details["type"] == "link",
            )
            for details in objects
            if (name := details["name"].rstrip("/").rpartition("/")[2]).startswith(prefix)
        }

    def image(self, name: str) -> Image:
        return remote.url_image(self.path(name))

    def remove(self, name: str) -> None:
        fs, path = remote.filesystem(self.path(name))
        with suppress(FileNotFoundError):
            fs.rm_file(path)

    def rename(self, old: str, new: str) -> None:
        fs, path = remote.filesystem(self.path(old))
        fs.mv(path, remote.filesystem(self.path(new))[1])


Folder: TypeAlias = LocalFolder | RemoteFolder


def open_folder(directory: object) -> Folder:
    """Return the folder that a path or a URL names."""
    if not isinstance(directory, str | os.PathLike):
        raise UnsupportedError(
            f"`directory` must be a path or a URL, got {an(type(directory).__name__)}"
        )
    name = os.fsdecode(directory)
    path = remote.local_path(name) if is_url(name) else name
    return RemoteFolder(name) if path is None else LocalFolder(path)
