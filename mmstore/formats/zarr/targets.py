"""Where an export goes, and what it may take the place of."""

import errno
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import msgspec
from zarr.abc.store import Store
from zarr.storage import LocalStore

from mmstore.errors import UnsupportedError
from mmstore.files import fsspec as urls
from mmstore.files.stream import is_url
from mmstore.formats.zarr import MARKERS
from mmstore.formats.zarr.attributes import RECORD
from mmstore.formats.zarr.hierarchy import VERSION, Record, encode, group_document
from mmstore.formats.zarr.paths import METADATA
from mmstore.formats.zarr.url_store import UrlStore
from mmstore.system.atomic_directory import files_below, replacing_directory

# A chunk in either version, one that Zarr was killed while writing, or a file manager's note.
_DISPOSABLE = re.compile(r"c|(c\.)?\d+(\.\d+)*|.*\.[0-9a-f]{32}\.partial|\.DS_Store|Thumbs\.db")


@contextmanager
def replacing(path: str, *, sync: bool) -> Iterator[Store]:
    """Give an empty store, which is what `path` holds if the block ends well."""
    if path.lower().endswith(".zip"):
        raise UnsupportedError(f"{path}: a Zarr is written as a directory; save it, then zip that")
    if is_url(path):
        import fsspec
        from fsspec.implementations.local import LocalFileSystem

        fs, inner = fsspec.url_to_fs(path)
        if not isinstance(fs, LocalFileSystem):
            yield _new_remote(path.rstrip("/"), fs, inner.rstrip("/"))
            return
        path = inner
    with replacing_directory(path, _check_directory, sync=sync) as new:
        yield LocalStore(new)


def _check_directory(path: str) -> None:
    if not os.path.isdir(path):
        cause = "Not replacing a file with a Zarr directory. Choose another path, or remove it"
        raise FileExistsError(errno.EEXIST, cause, path)
    _check(path, files_below(path))


def _check(name: str, keys: Iterable[str]) -> None:
    """Refuse to delete anything but a Zarr."""
    keys = list(keys)
    if keys and set(MARKERS).isdisjoint(keys):
        cause = "Not replacing a directory that is not a Zarr. Choose another path, or remove it"
        raise FileExistsError(errno.EEXIST, cause, name)
    for key in keys:
        last = key.rpartition("/")[2]
        if last not in METADATA and not _DISPOSABLE.fullmatch(last):
            cause = f"Not replacing a Zarr that also holds {key!r}. Move that out of it first"
            raise FileExistsError(errno.EEXIST, cause, name)


def _new_remote(url: str, fs: Any, root: str) -> Store:
    """Return the store for a new group, whose root says that it is incomplete until it is not.

    Object storage cannot exchange two directories, so a failure would lose a group that is there.
    Only what an unfinished save has left is cleared.
    """
    top, record = f"{root}/zarr.json", Record(VERSION, complete=False)
    unfinished = encode(group_document({RECORD: msgspec.to_builtins(record)}))
    old = _files_below(fs, root, url)
    _check(url, [path.removeprefix(root).lstrip("/") for path in old])
    if old and (top not in old or urls.retried(url, lambda: fs.cat_file(top)) != unfinished):
        cause = (
            "Not replacing a Zarr at a URL, since a failure would lose both the old and the new. "
            "Choose another URL, or remove it first"
        )
        raise FileExistsError(errno.EEXIST, cause, url)
    for path in old:
        if path != top:
            urls.remove(fs, path, url)
    urls.retried(url, lambda: fs.pipe_file(top, unfinished))
    return UrlStore.from_url(url)


def _files_below(fs: Any, root: str, url: str) -> list[str]:
    """Not fsspec's `find`, which on most file systems takes a failed listing for an empty one."""
    files, folders = [], [root]
    for folder in folders:
        for entry in urls.listing(fs, folder, url):
            name = entry["name"]
            if entry["type"] != "directory" and not name.endswith("/"):
                files.append(name)
            elif name.rstrip("/") != folder:  # some servers list a folder in itself
                folders.append(name.rstrip("/"))
    return files
