"""Finding the Zarr store behind a path, a URL or one of Zarr's own objects."""

import errno
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import zarr
from zarr.abc.store import ByteRequest, Store
from zarr.core.buffer import Buffer, cpu
from zarr.storage import LocalStore, ZipStore

from mmstore.errors import CorruptError, Error, FormatError, StaleError, UnsupportedError, an
from mmstore.formats.zarr import top_of_archive
from mmstore.formats.zarr.bounds import PastLimitError
from mmstore.formats.zarr.url_store import UrlStore
from mmstore.formats.zarr.zip_store import ArchiveStore
from mmstore.system.file import Identity, identity_at

# Python has no class for these, and some codecs raise a `RuntimeError` for damage.
_NO_THREAD = re.compile("cannot schedule new futures|can't (start|create) new thread")


class Source(NamedTuple):
    """The group or array at `path` in `store`. `origin` identifies a local directory."""

    name: str
    store: Store
    path: str = ""
    origin: tuple[str, Identity] | None = None

    def __repr__(self) -> str:
        return f"Source({self.path!r}, {self.origin})"  # the same in every process

    async def fetch(self, key: str, limit: int, part: ByteRequest | None = None) -> Buffer | None:
        """Return what `key` holds, or a part. A file or a member past `limit` is not read."""
        if isinstance(self.store, LocalStore | ArchiveStore):
            try:
                size = await self.store.getsize(key)
            except (FileNotFoundError, NotADirectoryError):
                return None
            if size > limit:
                raise PastLimitError(f"{key!r} is past the limit of {limit:,} bytes")
            if not size:  # a pipe or a device says so too, and may never end
                return cpu.Buffer.create_zero_length()
        return await self.store.get(key, cpu.buffer_prototype, part)

    @contextmanager
    def reading(self, path: str, error: type[FormatError] = FormatError) -> Iterator[None]:
        """Raise `error` for whatever Zarr or a codec raises on the node at `path`."""
        try:
            yield
        except Error:
            raise
        except ImportError as cause:
            raise UnsupportedError(
                f"{self.name}: a codec of {path!r} needs a package ({cause}). Install it"
            ) from cause
        except Exception as cause:  # each codec has errors of its own, and many are accidents
            if isinstance(cause, RuntimeError) and _NO_THREAD.match(str(cause)):
                raise  # as in an exit handler; the files are not at fault
            # gzip and bz2 raise an OSError too, but with no number.
            if isinstance(cause, ConnectionError | PermissionError | TimeoutError) or (
                isinstance(cause, OSError) and cause.errno not in (None, errno.EINVAL)
            ):
                raise
            raise self.invalid(path, f"{type(cause).__name__}: {cause}"[:300], error) from cause

    def invalid(self, path: str, cause: str, error: type[FormatError] = FormatError) -> FormatError:
        """Return the error for a fault in the node at `path`."""
        inner = path.removeprefix(self.path).strip("/")
        what = "the data" if error is CorruptError else "the Zarr metadata"
        return error(
            f"{self.name}: {what}{f' of {inner!r}' if inner else ''} cannot be read ({cause}). "
            "Copy or write it again"
        )

    @contextmanager
    def unchanged(self) -> Iterator[None]:
        """Raise unless all that the block has read came from the directory that was opened."""
        try:
            yield
        finally:
            if self.origin and identity_at(self.origin[0]) != self.origin[1]:
                raise StaleError(
                    f"{self.name} has been replaced, moved or deleted since it was opened; "
                    "open it again"
                )


def of_path(path: str) -> Source:
    """Return the source for a directory or a zip archive."""
    real = os.path.realpath(path)
    if not os.path.isdir(real):
        archive = ArchiveStore(real)
        return Source(path, archive, top_of_archive(list(archive.keys(""))) or "")
    # The store starts at the outermost group, which may say which chunks there must be.
    top = real
    while os.path.isfile(os.path.join(above := os.path.dirname(top), "zarr.json")) and above != top:
        top = above
    store = LocalStore(top, read_only=True)
    return Source(path, store, real[len(top) :].strip("/"), (real, identity_at(real)))


def of_object(obj: Any) -> Source:
    """Return the source for a URL, or for a Zarr store, group or array."""
    if isinstance(obj, str):
        store = UrlStore.from_url(obj.rstrip("/"), read_only=True)
        store.fs.invalidate_cache()  # a listing from before would hide the arrays added since
        return Source(obj, store)
    if isinstance(obj, zarr.Group | zarr.Array):
        return Source(str(obj.store_path), _readable(obj.store), obj.path)
    if isinstance(obj, Store):
        return Source(str(obj), _readable(obj))
    raise UnsupportedError(f"{an(type(obj).__name__)} is not a Zarr store, group or array")


def _readable(store: Store) -> Store:
    is_archive = isinstance(store, ZipStore) and store.read_only and store.path
    return ArchiveStore(os.path.realpath(store.path)) if is_archive else store  # type: ignore[attr-defined]
