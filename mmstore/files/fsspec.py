"""Calls to an fsspec file system that do what they say or raise.

fsspec's own do not all: `exists` and `isdir` answer no to any failure, the HTTP `info` calls any
failure a missing file, the generic `mv` reads its paths as globs, and some `mv`s and `rm`s do not
look at the server's answer.
"""

import errno
import itertools
import os
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

from mmstore.optional import if_imported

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
        new = FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), url)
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
