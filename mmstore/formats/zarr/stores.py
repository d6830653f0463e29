"""The Zarr store behind a path, a zip archive, a URL or one of Zarr's own objects."""

import asyncio
import errno
import itertools
import os
import re
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, Self, TypeVar

import zarr
from zarr.abc.store import (
    ByteRequest,
    OffsetByteRequest,
    RangeByteRequest,
    Store,
    SuffixByteRequest,
)
from zarr.core.buffer import Buffer, BufferPrototype, cpu
from zarr.storage import FsspecStore, LocalStore, ZipStore

from mmstore.errors import CorruptError, Error, FormatError, StaleError, UnsupportedError, an
from mmstore.files.fsspec import pause_after
from mmstore.files.local import LocalFile, read_bytes
from mmstore.files.stream import check_metadata
from mmstore.formats.zarr.codecs import PastLimitError
from mmstore.formats.zarr.paths import METADATA, top_of_archive
from mmstore.formats.zip import Archive
from mmstore.system.file import File, Identity, identity_at
from mmstore.system.names import verbatim

T = TypeVar("T")
# Python has no class for these, and some codecs raise a `RuntimeError` for damage.
_NO_THREAD = re.compile("cannot schedule new futures|can't (start|create) new thread")


def as_slice(request: ByteRequest | None, size: int) -> slice:
    """Return the part of `size` bytes that Zarr asks for."""
    if request is None:
        return slice(None)
    if isinstance(request, RangeByteRequest):
        return slice(request.start, request.end)
    offset = request.offset if isinstance(request, OffsetByteRequest) else size - request.suffix
    return slice(max(0, offset), None)


class ReadOnlyStore(Store):
    """A subclass gives `get` and `exists`, and `keys` and `children` if it can be listed."""

    supports_writes = supports_deletes = supports_partial_writes = False
    supports_listing: bool = False

    def __init__(self) -> None:
        super().__init__(read_only=True)

    def __eq__(self, other: object) -> bool:
        return self is other

    __hash__ = object.__hash__

    def keys(self, prefix: str) -> Iterator[str]:
        """Yield the keys that start with `prefix`."""
        raise NotImplementedError

    def children(self, path: str) -> Iterable[str]:
        """Return the names of the keys and the prefixes that are directly below `path`."""
        raise NotImplementedError

    def with_read_only(self, read_only: bool = False) -> Self:
        if not read_only:
            self._check_writable()
        return self

    def _check_writable(self) -> None:
        raise UnsupportedError(
            f"{self} is read-only, and does not support writing. Write through the mmstore "
            "store, or export it with mmstore.save(store, 'new.zarr')"
        )

    async def get_partial_values(
        self, prototype: BufferPrototype, key_ranges: Iterable[tuple[str, ByteRequest | None]]
    ) -> list[Buffer | None]:
        return [await self.get(key, prototype, part) for key, part in key_ranges]

    async def set(self, key: str, value: Buffer) -> None:
        self._check_writable()

    async def set_partial_values(self, key_start_values: object) -> None:
        self._check_writable()  # abstract in Zarr 3.1.0, and since removed

    async def delete(self, key: str) -> None:
        self._check_writable()

    async def delete_dir(self, prefix: str) -> None:
        self._check_writable()

    async def clear(self) -> None:
        self._check_writable()

    async def list_prefix(self, prefix: str) -> AsyncIterator[str]:
        for key in self.keys(prefix):
            yield key

    async def list_dir(self, prefix: str) -> AsyncIterator[str]:
        for name in self.children(prefix.strip("/")):
            yield name

    def list(self) -> AsyncIterator[str]:
        return self.list_prefix("")


class UrlStore(FsspecStore):
    """An `FsspecStore` that waits out transient faults, and reads a server that ignores Range."""

    _whole: tuple[str, Buffer] | None = None  # the last shard that came whole for a part of it

    async def get(
        self, key: str, prototype: BufferPrototype, byte_range: ByteRequest | None = None
    ) -> Buffer | None:
        get = super().get
        if isinstance(byte_range, RangeByteRequest):
            part, nbytes = (
                slice(byte_range.start, byte_range.end),
                byte_range.end - byte_range.start,
            )
        elif isinstance(byte_range, SuffixByteRequest):
            part, nbytes = slice(-byte_range.suffix, None), byte_range.suffix
        else:
            return await self._retried(key, lambda: get(key, prototype, byte_range))
        if (whole := self._whole) and whole[0] == key:
            return whole[1][part]
        data = await self._retried(key, lambda: get(key, prototype, byte_range))
        if data is None or len(data) <= nbytes:
            return data
        self._whole = key, data
        return data[part]

    async def list_dir(self, prefix: str) -> AsyncIterator[str]:
        list_dir = super().list_dir

        async def names() -> list[str]:
            return [name async for name in list_dir(prefix)]

        for name in await self._retried(prefix, names):
            yield name

    async def _retried(self, key: str, call: Callable[[], Awaitable[T]]) -> T:
        attempts = itertools.count()
        while True:
            try:
                return await call()
            except Exception as error:
                await asyncio.sleep(pause_after(f"{self.path}/{key}", error, next(attempts)))


class ArchiveStore(ReadOnlyStore):
    """The members of the archive at `path`, whose sizes are known before they are read.

    Zarr's own `ZipStore` inflates a member whatever size the archive states.
    """

    supports_listing = True

    def __init__(self, path: str) -> None:
        super().__init__()
        self._path = path
        local = LocalFile(File.open(path, os.O_RDONLY))
        self._members = members = Archive(local).members
        documents = [key for key in members if key.rpartition("/")[2] in METADATA]
        check_metadata(path, sum([members[key].size for key in documents]), local)
        self._children: dict[str, set[str]] = defaultdict(set)
        for key in self._members:
            while key:
                key, _, name = key.rpartition("/")
                if name in self._children[key]:
                    break
                self._children[key].add(name)

    def __reduce__(self) -> tuple[Any, ...]:
        return ArchiveStore, (self._path,)

    async def get(
        self, key: str, prototype: BufferPrototype, byte_range: ByteRequest | None = None
    ) -> Buffer | None:
        if (member := self._members.get(key)) is None:
            return None
        if byte_range is None:
            return prototype.buffer.from_bytes(member.read_all())
        part = range(member.size)[as_slice(byte_range, member.size)]
        return prototype.buffer.from_bytes(read_bytes(member, part.start, len(part)))

    async def exists(self, key: str) -> bool:
        return key in self._members

    async def getsize(self, key: str) -> int:
        if key not in self._members:
            raise FileNotFoundError(key)
        return self._members[key].size

    def keys(self, prefix: str) -> Iterator[str]:
        return (key for key in self._members if key.startswith(prefix))

    def children(self, path: str) -> Iterable[str]:
        return self._children.get(path, ())


class StoreRef(NamedTuple):
    """The group or array at `path` in `store`. `origin` identifies a local directory."""

    name: str
    store: Store
    path: str = ""
    origin: tuple[str, Identity] | None = None

    def __repr__(self) -> str:
        return f"StoreRef({self.path!r}, {self.origin})"  # the same in every process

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


def of_path(path: str) -> StoreRef:
    """Return the source for a directory or a zip archive."""
    real = os.path.realpath(path)
    if not os.path.isdir(real):
        archive = ArchiveStore(real)
        return StoreRef(path, archive, top_of_archive(list(archive.keys(""))) or "")
    # The store starts at the outermost group, which may say which chunks there must be.
    top = real
    while os.path.isfile(os.path.join(above := os.path.dirname(top), "zarr.json")) and above != top:
        top = above
    # A chunk whose path is too long would count as missing, and so as fill values.
    store = LocalStore(verbatim(top), read_only=True)
    inner = real[len(top) :].replace(os.sep, "/").strip("/")
    return StoreRef(path, store, inner, (real, identity_at(real)))


def of_object(obj: Any) -> StoreRef:
    """Return the source for a URL, or for a Zarr store, group or array."""
    if isinstance(obj, str):
        store = UrlStore.from_url(obj.rstrip("/"), read_only=True)
        store.fs.invalidate_cache()  # a listing from before would hide the arrays added since
        return StoreRef(obj, store)
    if isinstance(obj, zarr.Group | zarr.Array):
        return StoreRef(str(obj.store_path), _readable(obj.store), obj.path)
    if isinstance(obj, Store):
        return StoreRef(str(obj), _readable(obj))
    raise UnsupportedError(f"{an(type(obj).__name__)} is not a Zarr store, group or array")


def _readable(store: Store) -> Store:
    is_archive = isinstance(store, ZipStore) and store.read_only and store.path
    return ArchiveStore(os.path.realpath(store.path)) if is_archive else store  # type: ignore[attr-defined]
