"""Files at fsspec URLs, through calls that do what they say or raise.

fsspec's own do not all: `exists` and `isdir` answer no to any failure, the HTTP `info` calls any
failure a missing file, the generic `mv` reads its paths as globs, and some `mv`s and `rm`s do not
look at the server's answer. fsspec is imported when a URL is first used.
"""

import errno
import itertools
import os
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

from mmstore.errors import UnsupportedError
from mmstore.files.local import LocalFile
from mmstore.files.remote import RemoteFile
from mmstore.files.stream import Stream
from mmstore.optional import if_imported
from mmstore.system.atomic_file import AtomicFile
from mmstore.system.base import os_error

T = TypeVar("T")

PAUSES = (0.25, 0.5, 1.0, 2.0)  # seconds before each further attempt
_MAX_RETRY_AFTER = 60
_TRANSIENT_STATUS = (408, 429, 500, 502, 503, 504)
_LOST_CONNECTION = (
    ("builtins", "ConnectionError"),
    ("builtins", "TimeoutError"),
    ("aiohttp", "ClientConnectionError"),
    ("aiohttp", "ClientPayloadError"),
    ("requests", "ConnectionError"),
    ("requests", "Timeout"),
    ("requests.exceptions", "ChunkedEncodingError"),
)
# What each kind of storage calls the fields that change when an object is replaced.
_VERSION_FIELDS = re.compile(
    r"size|etag|generation|last.?modified|mtime|created|blob_id|modificationTime|fileId|modify",
    re.I,
)


def retried(url: str, call: Callable[[], T]) -> T:
    """Return the result of a request that is safe to repeat, having waited out transient faults."""
    attempts = itertools.count()
    while True:
        try:
            return call()
        except Exception as error:
            time.sleep(pause_after(url, error, next(attempts)))


def pause_after(url: str, error: Exception, attempt: int) -> float:
    """Return how many seconds to wait before the next attempt, or raise the error for `url`."""
    cause = _unmasked(error)
    status, headers = _response(cause)
    if attempt < len(PAUSES) and (status in _TRANSIENT_STATUS or _is_lost_connection(cause)):
        asked = headers.get("Retry-After", "")
        pause = max(PAUSES[attempt], int(asked) if asked.isdecimal() else 0)
        if pause <= _MAX_RETRY_AFTER:
            return pause
    raise explained(url, error)


def explained(url: str, error: Exception) -> Exception:
    """Return the `OSError` that says what an HTTP client's `error` means, or else `error`."""
    cause = _unmasked(error)
    status, _ = _response(cause)
    new: Exception
    if status in (404, 410) or isinstance(cause, FileNotFoundError):
        new = os_error(errno.ENOENT, url)
    elif status in (401, 403):
        advice = "Check the credentials in fsspec's configuration, and that the URL has not expired"
        new = PermissionError(errno.EACCES, f"The server answered HTTP {status}. {advice}", url)
    elif status in _TRANSIENT_STATUS:
        new = ConnectionError(errno.EIO, f"The server answered HTTP {status}. Try later", url)
    elif status:
        new = OSError(errno.EIO, f"The server answered HTTP {status}. Check the URL", url)
    elif cause is not error or (_is_lost_connection(cause) and not _is_built_in(cause)):
        text = f"The request failed ({type(cause).__name__}: {cause}). Check the URL and network"
        new = ConnectionError(errno.EIO, text, url)
    else:
        return error
    new.__cause__ = cause
    return new


def _unmasked(error: Exception) -> BaseException:
    """Return the failure that a file system has reported as a missing file, or else `error`."""
    cause = error.__cause__
    if isinstance(error, FileNotFoundError) and cause is not None:
        is_aiohttps = isinstance(cause, if_imported("aiohttp", "ClientError"))
        if is_aiohttps or _response(cause)[0] or _is_lost_connection(cause):
            return cause
    return error


def _response(error: BaseException) -> tuple[int | None, Any]:
    """Return the HTTP status and the headers in an error of aiohttp, Requests or HTTPX."""
    if isinstance(error, if_imported("aiohttp", "ClientResponseError")):
        return getattr(error, "status", None), getattr(error, "headers", None) or {}
    response = getattr(error, "response", None)
    return getattr(response, "status_code", None), getattr(response, "headers", {})


def _is_lost_connection(error: BaseException) -> bool:
    return any(isinstance(error, if_imported(*kind)) for kind in _LOST_CONNECTION)


def _is_built_in(error: BaseException) -> bool:
    return type(error).__module__ == "builtins"


def is_object_store(fs: Any) -> bool:
    """Return whether an upload to `fs` appears all at once. The others write in place."""
    return bool(_innermost(fs).async_impl)


def _innermost(fs: Any) -> Any:
    """Return the file system behind those that add a cache or a root directory to it."""
    while hasattr(inner := getattr(fs, "fs", None), "async_impl"):
        fs = inner
    return fs


def uncache(fs: Any, path: str) -> None:
    """Remove the copy that `simplecache::` or the like would serve in place of a new file."""
    if isinstance(fs, if_imported("fsspec.implementations.cached", "CachingFileSystem")):
        cache: Any = fs
        # Not its `pop_from_cache`, which does nothing for `simplecache`.
        with suppress(FileNotFoundError):
            os.remove(os.path.join(cache.storage[-1], cache.hash_name(path)))


def info(fs: Any, path: str, url: str) -> dict[str, Any]:
    """Return fsspec's `info` as it is now. Only what is missing raises `FileNotFoundError`."""
    fs.invalidate_cache(path)  # another process may have replaced it since it was listed
    return dict(retried(url, lambda: fs.info(path)))


def kind_of(fs: Any, path: str, url: str) -> str | None:
    """Return "file", "directory" or another type of fsspec's, or `None` if nothing is there."""
    try:
        return str(info(fs, path, url)["type"])
    except FileNotFoundError:
        return None


def listing(fs: Any, path: str, url: str) -> list[dict[str, Any]]:
    """Return the `info` of what a directory has now, which is nothing if it is missing."""
    fs.invalidate_cache(path)
    try:
        return list(retried(url, lambda: fs.ls(path, detail=True)))
    except FileNotFoundError:
        return []


def remove(fs: Any, path: str, url: str) -> None:
    """Delete the file at `path`, if there is one."""
    with suppress(FileNotFoundError):
        retried(url, lambda: fs.rm_file(path))
    if not is_object_store(fs) and kind_of(fs, path, url):
        raise OSError(errno.EIO, "The server did not delete the file. Check its permissions", url)


def rename(fs: Any, old: str, new: str, url: str) -> None:
    """Give the file `old` the path `new`, which messages call `url`, in place of any file there."""
    if _moved(fs, old, new, url):
        return
    # HDFS, SMB and DBFS do not rename onto a file, so the one there makes way and can come back.
    aside = f"{new}.old-{os.urandom(4).hex()}"
    try:
        if not (
            kind_of(fs, new, url) and _moved(fs, new, aside, url) and _moved(fs, old, new, url)
        ):
            cause = "The server did not rename a file to this name. Check the permissions there"
            raise OSError(errno.EIO, cause, url)
    except BaseException as error:
        is_lost = True
        with suppress(Exception):  # the first failure is the one to report
            is_lost = bool(kind_of(fs, aside, url)) and (
                bool(kind_of(fs, new, url)) or not _moved(fs, aside, new, url)
            )
        if is_lost:
            error.add_note(f"The file that had this name may now be at {aside}")
        raise
    with suppress(OSError):  # the new file is in place, so this is no failure to rename
        remove(fs, aside, url)


def _moved(fs: Any, old: str, new: str, url: str) -> bool:
    """Try to rename a file, and return whether it has happened."""
    from fsspec import AbstractFileSystem

    inner = _innermost(fs)
    try:
        if inner.async_impl or type(inner).mv is AbstractFileSystem.mv:
            # What that `mv` does, less the globs: `layers=[64,64]` matches nothing, or another run.
            fs.cp_file(old, new)
            fs.rm_file(old)
        else:
            fs.mv(old, new)
    except Exception as error:
        if isinstance(error, FileExistsError) or getattr(error, "errno", None) == errno.EEXIST:
            return False
        raise explained(url, error)  # noqa: B904, as it has its cause
    return kind_of(fs, old, url) is None


def filesystem(url: str) -> tuple[Any, str]:
    """Return the fsspec file system of `url`, as fsspec is configured, and the path in it."""
    try:
        import fsspec
    except ModuleNotFoundError as error:
        raise UnsupportedError(
            f'{url}: URLs need fsspec; install it with `pip install "mmstore[fsspec]"`'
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


def remote_file(url: str, receive: Callable[[Stream], LocalFile]) -> LocalFile:
    """Return the object at `url` as a file whose bytes are fetched when they are read.

    An object whose size the server does not give is downloaded at once, by `receive`.
    """
    fs, path = filesystem(url)
    opened = info(fs, path, url)
    if opened["type"] == "directory":
        raise UnsupportedError(
            f"{url} is a directory, and only single files load from a URL; download it first"
        )

    def download() -> LocalFile:
        with fs.open(path, "rb") as file:
            stream = Stream(file, "read")
            stream.name = url
            return receive(stream)

    if opened["size"] is None:  # from a web server that does not say, or that compresses it
        return retried(url, download)

    def is_same() -> bool:
        return version_of(info(fs, path, url)) == version_of(opened)

    def get(start: int, stop: int) -> bytes:
        data: bytes = fs.cat_file(path, start=start, end=stop)
        # The file is not at fault. WebHDFS, for one, returns a data node's error page as data.
        if len(data) not in (stop - start, opened["size"]) and is_same():
            cause = (
                f"The server sent {len(data):,} bytes for a range of {stop - start:,}. Try later"
            )
            raise ConnectionError(errno.EIO, cause, url)
        return data

    return RemoteFile(url, opened["size"], lambda *span: retried(url, lambda: get(*span)), is_same)


def exists(url: str) -> bool:
    """Return whether anything is at `url`, or raise if the server does not say."""
    return kind_of(*filesystem(url), url) is not None


def remove_url(url: str) -> None:
    """Delete the object at `url`, if there is one."""
    remove(*filesystem(url), url)


def rename_url(old: str, new: str) -> None:
    """Move the object at one URL to another of the same file system."""
    rename(*filesystem(old), filesystem(new)[1], new)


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
            with open(replacement.file.fd, "wb", buffering=0, closefd=False) as stream:
                yield stream
            replacement.publish()
        return
    fs, path = filesystem(url)
    try:
        with (_uploading if is_object_store(fs) else _renaming)(fs, path, url) as upload:
            yield upload
    finally:
        uncache(fs, path)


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
    if kind_of(fs, path, url) == "directory":  # a move would put the file inside it
        raise os_error(errno.EISDIR, url)
    try:
        with fs.open(temporary, "wb") as file:
            yield (upload := _Upload(file, url))
        # Not every file system looks at the server's answer to an upload.
        if (size := info(fs, temporary, url)["size"]) not in (upload.sent, None):
            cause = f"The server kept {size:,} of {upload.sent:,} bytes. Check that it has space"
            raise OSError(errno.EIO, cause, url)
        rename(fs, temporary, path, url)
    except BaseException:
        with suppress(Exception):
            fs.rm_file(temporary)
        raise
