"""Files on object storage, named by fsspec URLs. fsspec is imported when one is first used."""

import builtins
import dataclasses
import errno
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from mmstore.errors import UnsupportedError
from mmstore.memory.contents import Contents
from mmstore.memory.images import BytesImage, Image, ImageMemory
from mmstore.memory.mirror import Mirror
from mmstore.memory.reading import Incoming
from mmstore.memory.replacing import Replacement
from mmstore.memory.view import Memory
from mmstore.native.reader import ExtentMemory

# What each kind of storage calls the fields that change when an object is replaced.
_VERSION_FIELDS = re.compile(r"size|etag|generation|last.?modified|mtime|created|blob_id", re.I)


def filesystem(url: str) -> tuple[Any, str]:
    """Return the fsspec file system of `url`, as fsspec is configured, and the path in it."""
    try:
        import fsspec
    except ModuleNotFoundError as error:
        raise UnsupportedError(
            f"{url}: URLs need fsspec; install it with `pip install 'mmstore[fsspec]'`"
        ) from error
    for part in url.split("::"):
        protocol = part.partition("://")[0]
        try:
            fsspec.get_filesystem_class(protocol)
        except (ImportError, ValueError) as error:
            raise UnsupportedError(
                f"{url}: {protocol}:// needs a package of its own beside mmstore[fsspec]: {error}"
            ) from error
    fs, path = fsspec.url_to_fs(url)
    return fs, path


def local_path(url: str) -> str | None:
    """Return the path that a `file://` URL names, or `None` for any other URL."""
    return filesystem(url)[1] if url.startswith(("file://", "local://")) else None


def version_of(details: dict[str, Any]) -> dict[str, Any]:
    """Return the part of fsspec's `info` that tells an object from the one that replaces it."""
    return {key: value for key, value in details.items() if _VERSION_FIELDS.fullmatch(key)}


def url_image(url: str) -> Image:
    """Return the object at `url` as a file whose bytes are fetched when they are read."""
    fs, path = filesystem(url)

    def details() -> dict[str, Any]:
        fs.invalidate_cache(path)  # another process may have replaced it since it was listed
        try:
            return dict(fs.info(path))
        except FileNotFoundError as error:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), url) from error

    opened = details()
    if opened["type"] == "directory":
        raise UnsupportedError(
            f"{url} is a directory, and only single files load from a URL; download it first"
        )
    if opened["size"] is None:  # from a web server that does not say
        return BytesImage(fs.cat_file(path), url, 0)
    return Mirror(
        url,
        opened["size"],
        lambda start, stop: fs.cat_file(path, start=start, end=stop),
        lambda: version_of(details()) == version_of(opened),
    )


def incoming(contents: Contents, mirror: Image) -> Contents:
    """Let the tensors that are wanted be fetched all at once, if they are plain ranges of bytes."""
    if not isinstance(mirror, Mirror):
        return contents
    memories: dict[Memory, Incoming] = {}
    for old in {item.view.memory for item in contents.items.values()}:
        if not (isinstance(old, ExtentMemory) or type(old) is ImageMemory):
            return contents
        if old.image is not mirror or (stored := old.stored()) is None:
            return contents
        new = memories[old] = Incoming(mirror.name, old.start, old.nbytes)
        new.checks = stored._replace(source=new, start=0)
    items = {
        name: item._replace(view=item.view._replace(memory=memories[item.view.memory]))
        for name, item in contents.items.items()
    }
    return dataclasses.replace(contents, items=items, receive=mirror.receive)


class _Upload:
    """An fsspec file that messages call by its URL."""

    def __init__(self, file: Any, name: str) -> None:
        self.write, self.name = file.write, name


@contextmanager
def writing_url(url: str) -> Iterator[Any]:
    """Give a binary stream whose bytes replace the object at `url` if the block ends well."""
    if path := local_path(url):
        with Replacement(path) as replacement:
            with builtins.open(replacement.file.fd, "wb", buffering=0, closefd=False) as stream:
                yield stream
            replacement.publish()
        return
    fs, path = filesystem(url)
    # The asynchronous file systems are the object stores. The others write in place, as disks do.
    with (_uploading if fs.async_impl else _renaming)(fs, path) as file:
        yield _Upload(file, url)


@contextmanager
def _uploading(fs: Any, path: str) -> Iterator[Any]:
    file = fs.open(path, "wb")
    try:
        yield file
        file.close()
    except BaseException:
        try:
            with suppress(Exception):  # the first failure is the one to report
                file.discard()
        finally:
            file.closed = True  # or collecting it would publish the part that was written
        raise


@contextmanager
def _renaming(fs: Any, path: str) -> Iterator[Any]:
    folder, slash, _ = path.rpartition("/")
    temporary = f"{folder}{slash}.mmstore-{os.urandom(8).hex()}.tmp"
    if fs.isdir(path):  # a move would put the file inside it
        raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), fs.unstrip_protocol(path))
    try:
        with fs.open(temporary, "wb") as file:
            yield file
        fs.mv(temporary, path)
    except BaseException:
        with suppress(Exception):
            fs.rm_file(temporary)
        raise
