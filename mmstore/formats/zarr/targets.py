"""Where an export goes, and what it may take the place of."""

import errno
import os
import re
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import msgspec
from zarr.abc.store import Store
from zarr.storage import FsspecStore, LocalStore

from mmstore.errors import UnsupportedError
from mmstore.formats.zarr import MARKERS
from mmstore.formats.zarr.attributes import RECORD
from mmstore.formats.zarr.hierarchy import VERSION, Record, encode, group_document
from mmstore.formats.zarr.paths import METADATA
from mmstore.memory.channels import is_url
from mmstore.memory.directories import files_below, replacing_directory

# A chunk in either version, one that Zarr was killed while writing, or a file manager's note.
_DISPOSABLE = re.compile(r"c|(c\.)?\d+(\.\d+)*|.*\.[0-9a-f]{32}\.partial|\.DS_Store|Thumbs\.db")


@contextmanager
def replacing(path: str, *, sync: bool) -> Iterator[Store]:
    """Give an empty store, which is what `path` holds if the block ends well."""
    if path.lower().endswith(".zip"):
        raise UnsupportedError(f"{path}: a Zarr is written as a directory; save it, then zip that")
    if is_url(path):
        import fsspec

        fs, inner = fsspec.url_to_fs(path)
        if "file" not in fs.protocol:
            with _replacing_remote(path.rstrip("/"), fs, inner.rstrip("/")) as store:
                yield store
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


@contextmanager
def _replacing_remote(url: str, fs: Any, root: str) -> Iterator[Store]:
    """Object storage cannot rename, so the root says that it is incomplete until it is not."""
    fs.invalidate_cache()
    found = fs.find(root, detail=True)  # some servers list folders too
    old = [path for path in found if found[path]["type"] != "directory" and path[-1] != "/"]
    _check(url, [path.removeprefix(root).lstrip("/") for path in old])
    top, record = f"{root}/zarr.json", Record(VERSION, complete=False)
    unfinished = encode(group_document({RECORD: msgspec.to_builtins(record)}))
    if not old:
        fs.pipe_file(top, unfinished)
        yield FsspecStore.from_url(url)
        return
    # The old one may be the source, and is worth more than a save that fails half way.
    with tempfile.TemporaryDirectory(prefix="mmstore-") as staged:
        yield LocalStore(staged)
        fs.pipe_file(top, unfinished)
        for path in old:
            if path != top:
                fs.rm_file(path)
        for key in sorted(files_below(staged), key="zarr.json".__eq__):
            fs.put_file(os.path.join(staged, key), f"{root}/{key}")
