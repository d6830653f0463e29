"""Files on object storage, named by fsspec URLs. fsspec is imported when one is first used."""

import builtins
import dataclasses
import errno
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

from mmstore.buffers.base import Buffer
from mmstore.buffers.lazy import StreamBuffer, arrivals
from mmstore.buffers.mapped import FileBuffer
from mmstore.contents.table import Contents
from mmstore.errors import UnsupportedError
from mmstore.files import fsspec as urls
from mmstore.files.local import LocalFile
from mmstore.files.remote import RemoteFile
from mmstore.files.stream import Channel
from mmstore.formats import gzip as gzipped
from mmstore.formats.raw import Template
from mmstore.layout.dtypes import Array
from mmstore.native.reader import ExtentBuffer
from mmstore.system.atomic_file import AtomicFile

# What each kind of storage calls the fields that change when an object is replaced.
_VERSION_FIELDS = re.compile(
    r"size|etag|generation|last.?modified|mtime|created|blob_id|modificationTime|fileId|modify",
    re.I,
)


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


def url_file(url: str, raw: Template | None = None) -> LocalFile:
    """Return the object at `url` as a file whose bytes are fetched when they are read.

    `raw` is what may take it as raw bytes.
    """
    fs, path = filesystem(url)
    opened = urls.info(fs, path, url)
    if opened["type"] == "directory":
        raise UnsupportedError(
            f"{url} is a directory, and only single files load from a URL; download it first"
        )

    def download() -> LocalFile:
        with fs.open(path, "rb") as file:
            channel = Channel(file, "read")
            channel.name = url
            return gzipped.receive(channel, raw)

    if opened["size"] is None:  # from a web server that does not say, or that compresses it
        return urls.retried(url, download)

    def is_same() -> bool:
        return version_of(urls.info(fs, path, url)) == version_of(opened)

    def get(start: int, stop: int) -> bytes:
        data: bytes = fs.cat_file(path, start=start, end=stop)
        # The file is not at fault. WebHDFS, for one, returns a data node's error page as data.
        if len(data) not in (stop - start, opened["size"]) and is_same():
            cause = (
                f"The server sent {len(data):,} bytes for a range of {stop - start:,}. Try later"
            )
            raise ConnectionError(errno.EIO, cause, url)
        return data

    return RemoteFile(
        url, opened["size"], lambda *span: urls.retried(url, lambda: get(*span)), is_same
    )


def exists(url: str) -> bool:
    """Return whether anything is at `url`, or raise if the server does not say."""
    return urls.kind_of(*filesystem(url), url) is not None


def remove(url: str) -> None:
    """Delete the object at `url`, if there is one."""
    urls.remove(*filesystem(url), url)


def rename(old: str, new: str) -> None:
    """Move the object at one URL to another of the same file system."""
    urls.rename(*filesystem(old), filesystem(new)[1], new)


def incoming(contents: Contents, mirror: LocalFile) -> Contents:
    """Let the tensors that are wanted be fetched all at once, if they are plain ranges of bytes."""
    if not isinstance(mirror, RemoteFile):
        return contents
    buffers: dict[Buffer, StreamBuffer] = {}
    for old in {item.view.buffer for item in contents.items.values()}:
        if not (isinstance(old, ExtentBuffer) or type(old) is FileBuffer):
            return contents
        if old.local is not mirror or (stored := old.stored()) is None:
            return contents
        new = buffers[old] = StreamBuffer(mirror.name, old.start, old.nbytes)
        new.checks = stored._replace(source=new, start=0)
    items = {
        name: item._replace(view=item.view._replace(buffer=buffers[item.view.buffer]))
        for name, item in contents.items.items()
    }

    def receive(outs: Mapping[Buffer, Array]) -> None:
        mirror.read_ranges(arrivals(outs))

    return dataclasses.replace(contents, items=items, receive=receive)


class _Upload:
    """An fsspec file that messages call by its URL."""

    def __init__(self, file: Any, name: str) -> None:
        self._file, self.name, self.sent = file, name, 0

    def write(self, data: bytes) -> int:
        count = self._file.write(data)
        count = len(data) if count is None else int(count)  # paramiko's files do not count
        self.sent += count
        return count


@contextmanager
def writing_url(url: str) -> Iterator[Any]:
    """Give a binary stream whose bytes replace the object at `url` if the block ends well."""
    if path := local_path(url):
        with AtomicFile(path) as replacement:
            with builtins.open(replacement.file.fd, "wb", buffering=0, closefd=False) as stream:
                yield stream
            replacement.publish()
        return
    fs, path = filesystem(url)
    try:
        with (_uploading if urls.is_object_store(fs) else _renaming)(fs, path, url) as upload:
            yield upload
    finally:
        urls.uncache(fs, path)


@contextmanager
def _uploading(fs: Any, path: str, url: str) -> Iterator[_Upload]:
    try:
        file = fs.open(path, "wb")
    except NotImplementedError:
        raise UnsupportedError(f"{url} can only be read; save to a path, and upload that") from None
    try:
        yield _Upload(file, url)
        file.close()
    except BaseException:
        try:
            with suppress(Exception):  # the first failure is the one to report
                file.discard()
        finally:
            file.closed = True  # or collecting it would publish the part that was written
        raise


@contextmanager
def _renaming(fs: Any, path: str, url: str) -> Iterator[_Upload]:
    folder, slash, _ = path.rpartition("/")
    temporary = f"{folder}{slash}.mmstore-{os.urandom(8).hex()}.tmp"
    if urls.kind_of(fs, path, url) == "directory":  # a move would put the file inside it
        raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), url)
    try:
        with fs.open(temporary, "wb") as file:
            yield (upload := _Upload(file, url))
        # Not every file system looks at the server's answer to an upload.
        if (size := urls.info(fs, temporary, url)["size"]) not in (upload.sent, None):
            cause = f"The server kept {size:,} of {upload.sent:,} bytes. Check that it has space"
            raise OSError(errno.EIO, cause, url)
        urls.rename(fs, temporary, path, url)
    except BaseException:
        with suppress(Exception):
            fs.rm_file(temporary)
        raise
