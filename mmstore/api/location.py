"""`Location`: a path, a URL, a stream, a Zarr object or a `Store`, resolved once."""

import builtins
import dataclasses
import os
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, closing, contextmanager
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias

from mmstore.api.store import Store, ZarrObject, is_zarr, path_of
from mmstore.buffers.base import Buffer
from mmstore.buffers.lazy import StreamBuffer, arrivals, check_not_refused
from mmstore.buffers.mapped import FileBuffer
from mmstore.contents.blocks import check_no_blocks
from mmstore.contents.table import Contents
from mmstore.errors import Error, TooLargeError, UnsupportedError
from mmstore.files import fsspec as urls
from mmstore.files.local import LocalFile, Writable, read_bytes
from mmstore.files.remote import RemoteFile
from mmstore.files.stream import (
    GunzippedFile,
    Stream,
    is_stream,
    is_url,
    on_disk,
    regular_descriptor,
    stream_as_file,
    stream_name,
)
from mmstore.formats import native
from mmstore.formats.open import (
    file_at,
    open_file,
    open_object,
    open_path,
    open_url,
    read_stream,
    reopen,
    spooled,
)
from mmstore.formats.raw import Template
from mmstore.formats.registry import (
    NATIVE,
    RAW,
    ZARR,
    Format,
    by_name,
    by_suffix,
    format_to_write,
)
from mmstore.formats.source import Source
from mmstore.layout.desc import Desc
from mmstore.layout.dtypes import Array
from mmstore.native.coded import write_coded
from mmstore.native.reader import ExtentBuffer
from mmstore.native.records import BaseLink
from mmstore.system.atomic_file import AtomicFile
from mmstore.system.file import File, is_special, status_of
from mmstore.system.threads import CHUNK

if TYPE_CHECKING:
    from socket import socket

    from _typeshed import SupportsRead, SupportsWrite

    class SupportsReadinto(Protocol):
        def readinto(self, buffer: Any, /) -> int | None: ...

    _EitherWay: TypeAlias = str | os.PathLike[str] | Store | socket
    FileToLoad: TypeAlias = _EitherWay | SupportsRead[bytes | None] | SupportsReadinto | ZarrObject
    FileToSave: TypeAlias = _EitherWay | SupportsWrite[bytes] | SupportsWrite[memoryview]
else:
    FileToLoad = FileToSave = Any


class Location(ABC):
    """Somewhere that `load` reads or `save` writes. `name` is what messages call it."""

    name: str

    @abstractmethod
    def open(self, at: str | None = None, mode: str = "r", raw: Template | None = None) -> Source:
        """Open all of it, with random access. See `open_file` for `raw`."""

    @contextmanager
    def reading(
        self, at: str | None, mode: str, format: str | None, raw: Template | None
    ) -> Iterator[Contents]:
        """Do as the function `reading`."""
        with _closing(self.open(at, mode, raw), format) as contents:
            yield contents

    def default_format(self) -> str:
        """Return the format to write if none is named."""
        return format_to_write(self.name, "call `save` with a `format`")

    def check_writes(self, format: Format) -> None:
        """Raise if `format` cannot be written here."""
        if format.writes == "path":
            raise UnsupportedError(
                f"{self.name}: format {format.name!r} has several files; pass a local path"
            )

    def write(
        self,
        contents: Contents,
        format: Format,
        layouts: Mapping[str, Desc],
        options: Mapping[str, Any],
        *,
        sync: bool,
    ) -> None:
        """Write `contents`, which have been verified."""
        if not format.attrs and format is not RAW:
            check_no_blocks(contents.table, self.name, format.name)
        if format.writes == "path":
            format.module.write_path(contents, self.name, sync=sync, **options)
            return
        keywords: dict[str, Any] = {"layouts": layouts} if layouts else {}
        with self._writing(sync=sync) as target:
            if format.direct:
                keywords["direct"] = sync and not isinstance(target, Stream)
            format.module.write(contents, target, **keywords)

    def write_coded(
        self,
        contents: Contents,
        layouts: Mapping[str, Desc],
        base: Contents | None,
        link: BaseLink | None,
        *,
        sync: bool,
        quick: bool = False,
    ) -> None:
        """Write `contents`, which have been verified, compressed or against a `base`."""
        with self._writing(sync=sync) as target:
            # The roots come first and hold the size, so a stream gets a copy of a finished file.
            file = target if isinstance(target, File) else File.temporary(self.name)
            write_coded(file, contents, layouts, base, link, quick=quick)
            if file is not target:
                size = file.size()
                for at in range(0, size, CHUNK):
                    target.write(read_bytes(file, at, min(CHUNK, size - at)), at)

    def address(self) -> tuple[str | None, str | None]:
        """Return the path or the URL by which this can be found again, and the snapshot."""
        return None, None

    def would_destroy(self, source: "Location") -> bool:
        """Return whether writing here would destroy the file that `source` reads."""
        new, old = self._place(), source._place()
        if new is None or old is None:
            return False
        if is_url(old) or is_url(new):
            are_urls = is_url(old) and is_url(new)
            return are_urls and urls.filesystem(str(old)) == urls.filesystem(str(new))
        try:
            return os.path.samestat(status_of(old), status_of(new))
        except OSError:
            return False

    def _place(self) -> str | int | None:
        """Return the URL, the path or the descriptor, unless this is a pipe or in memory."""
        return None

    def _writing(self, *, sync: bool) -> AbstractContextManager[Writable]:
        raise UnsupportedError(f"{self.name} can only be read")


class PathLocation(Location):
    """The path of something on a disk, or of nothing yet."""

    def __init__(self, path: str) -> None:
        self.name = path

    def open(self, at: str | None = None, mode: str = "r", raw: Template | None = None) -> Source:
        return open_path(self.name, mode, at, raw)

    def check_writes(self, format: Format) -> None:
        pass

    def address(self) -> tuple[str, None]:
        return self.name, None

    def _place(self) -> str:
        return file_at(self.name)

    @contextmanager
    def _writing(self, *, sync: bool) -> Iterator[Writable]:
        with AtomicFile(self.name) as atomic:
            yield atomic.file
            atomic.publish(sync=sync)


class PipeLocation(Location):
    """The path of a pipe or a device, which is streamed and never replaced."""

    def __init__(self, path: str) -> None:
        self.name = path

    def open(self, at: str | None = None, mode: str = "r", raw: Template | None = None) -> Source:
        with builtins.open(self.name, "rb", buffering=0) as stream:
            return StreamLocation(stream).open(at, mode, raw)

    @contextmanager
    def reading(
        self, at: str | None, mode: str, format: str | None, raw: Template | None
    ) -> Iterator[Contents]:
        with (
            builtins.open(self.name, "rb", buffering=0) as stream,
            StreamLocation(stream).reading(at, "r", format, raw) as contents,
        ):
            yield contents

    @contextmanager
    def _writing(self, *, sync: bool) -> Iterator[Writable]:
        with (
            builtins.open(self.name, "wb", buffering=0) as stream,
            StreamLocation(stream)._writing(sync=sync) as target,
        ):
            yield target


class StreamLocation(Location):
    """A binary file-like object or a socket."""

    def __init__(self, stream: Any) -> None:
        self._stream, self.name = stream, stream_name(stream)

    def open(self, at: str | None = None, mode: str = "r", raw: Template | None = None) -> Source:
        local = stream_as_file(self._stream, mode) or spooled(Stream(self._stream, "read"), raw)
        return open_file(local, at, raw=raw)

    @contextmanager
    def reading(
        self, at: str | None, mode: str, format: str | None, raw: Template | None
    ) -> Iterator[Contents]:
        stream = Stream(self._stream, "read")
        if local := stream_as_file(self._stream, mode):
            source = open_file(local, at, alone=False, raw=raw)
            is_packed = isinstance(source.file, GunzippedFile)
            with _closing(source, format, whole=is_packed) as contents:
                yield contents
            self._stream.seek(local.base + (local.size() if is_packed else source.end))
        elif isinstance(found := read_stream(stream, at, format, raw), LocalFile):
            # What has left the stream is not there for another call, so all of it has to be used.
            with _closing(open_file(found, at, raw=raw), format) as contents:
                yield contents
        else:
            yield found

    def default_format(self) -> str:
        return NATIVE.name

    def address(self) -> tuple[str | None, None]:
        fd = self._place()
        return None if fd is None else File.duplicate(fd, self.name).path_now(), None

    def would_destroy(self, source: Location) -> bool:
        is_appended = (fd := self._place()) is not None and (
            0 < os.stat(fd).st_size <= self._stream.tell()
        )
        return not is_appended and super().would_destroy(source)

    def _place(self) -> int | None:
        return regular_descriptor(self._stream)

    @contextmanager
    def _writing(self, *, sync: bool) -> Iterator[Writable]:
        stream = Stream(self._stream, "write")
        yield stream
        stream.flush(sync=sync)


class UrlLocation(Location):
    """An fsspec URL."""

    def __init__(self, url: str) -> None:
        self.name = url

    def open(self, at: str | None = None, mode: str = "r", raw: Template | None = None) -> Source:
        return open_url(self.name, by_suffix(self.name), at, raw)

    @contextmanager
    def reading(
        self, at: str | None, mode: str, format: str | None, raw: Template | None
    ) -> Iterator[Contents]:
        if mode != "r":
            path_of(self.name)  # which says that a URL cannot be mapped
        if path := urls.local_path(self.name):
            with resolve(path).reading(at, mode, format, raw) as contents:
                yield contents
            return
        source = open_url(self.name, by_name(format or "") or by_suffix(self.name), at, raw)
        with _closing(source, format) as contents:
            yield _incoming(contents, source.file) if source.file else contents

    def check_writes(self, format: Format) -> None:
        if not format.urls:
            super().check_writes(format)
        urls.filesystem(self.name)  # which says what is to be installed

    def address(self) -> tuple[str, None]:
        return urls.local_path(self.name) or self.name, None

    def _place(self) -> str | int | None:
        path = urls.local_path(self.name)
        return resolve(path)._place() if path else self.name

    @contextmanager
    def _writing(self, *, sync: bool) -> Iterator[Writable]:
        with urls.writing_url(self.name) as upload:
            stream = Stream(upload, "write")
            stream.name = self.name
            yield stream
            stream.flush(sync=False)


class ZarrLocation(Location):
    """A store, a group or an array of Zarr's. It is only read."""

    def __init__(self, obj: Any) -> None:
        self._obj, self.name = obj, f"<{type(obj).__name__}>"

    def open(self, at: str | None = None, mode: str = "r", raw: Template | None = None) -> Source:
        return open_object(ZARR, self._obj, mode, at)


class StoreLocation(Location):
    """An open `Store`."""

    def __init__(self, store: Store) -> None:
        self._store, self.name = store, store._name

    def open(self, at: str | None = None, mode: str = "r", raw: Template | None = None) -> Source:
        return self._store._with_base(reopen(self._store._live(), mode, at))

    @contextmanager
    def reading(
        self, at: str | None, mode: str, format: str | None, raw: Template | None
    ) -> Iterator[Contents]:
        if at is None:
            self._store._store_network()
        if at is None and mode == "r":
            yield self._store._contents()
        else:
            with _closing(self.open(at, mode), None, whole=False) as contents:
                yield contents

    def default_format(self) -> str:
        return NATIVE.name

    def check_writes(self, format: Format) -> None:
        if format is not NATIVE:
            raise UnsupportedError(
                f"{self.name} is a Store, so it stays native; pass a path for {format.name}"
            )
        self._store._writer()

    def write(
        self,
        contents: Contents,
        format: Format,
        layouts: Mapping[str, Desc],
        options: Mapping[str, Any],
        *,
        sync: bool,
    ) -> None:
        native.commit(contents, self._store._writer(), layouts)

    def address(self) -> tuple[str | None, str | None]:
        source = self._store._live()
        is_object = source.file is None and not isinstance(source.origin, str)
        return None if is_object else self._store._path, source.at

    def would_destroy(self, source: Location) -> bool:
        return False  # a commit keeps the snapshots

    def _place(self) -> int | None:
        # Several files, such as a Zarr's, have no snapshots, and are rewritten to change chunks.
        local = self._store._live().file
        return on_disk(local).file.fd if local else None


def locate(value: Any) -> Location | None:
    """Return where `value` is, or `None` if it is no file but something to put in one."""
    if isinstance(value, str | os.PathLike):
        if is_url(value):
            return UrlLocation(str(value))
        path = os.fsdecode(value)
        return PipeLocation(path) if is_special(path) else PathLocation(path)
    if isinstance(value, Location):
        return value
    if isinstance(value, Store):
        return StoreLocation(value)
    if is_zarr(value):
        return ZarrLocation(value)
    return StreamLocation(value) if is_stream(value) else None


def resolve(file: Any) -> Location:
    """Return where `file` is, or raise if it is no file."""
    return locate(file) or PathLocation(path_of(file))


def is_stored(value: object) -> bool:
    """Return whether `value` is an open file that `save` takes in place of state."""
    return isinstance(value, Store) or is_zarr(value)


@contextmanager
def reading(
    file: Any,
    at: str | None = None,
    mode: str = "r",
    *,
    format: str | None = None,
    raw: Template | None = None,
) -> Iterator[Contents]:
    """Give the contents of `file`. If the block ends well, a stream is left just past them.

    A file that is not in the `format` named is refused. See `open_file` for `raw`.
    """
    with resolve(file).reading(at, mode, format, raw) as contents:
        try:
            yield contents
        except MemoryError as error:
            # A few bytes of a sparse or compressed file can stand for more than any machine holds.
            sizes = {name: item.view.desc.nbytes for name, item in contents.items.items()}
            if isinstance(error, Error) or not sizes:
                raise
            name = max(sizes, key=sizes.__getitem__)
            check_not_refused(contents.items[name].view.buffer)  # whose size is a placeholder's
            raise TooLargeError(
                f"{contents.name} does not fit in memory: its largest tensor, {name!r}, takes "
                f"{sizes[name]:,} bytes as {contents.items[name].view.desc}. "
                "Load less with `select`"
            ) from error


@contextmanager
def _closing(source: Source, format: str | None, *, whole: bool = True) -> Iterator[Contents]:
    """Give the contents of `source`, and close it. If `whole`, no other save may follow it."""
    with closing(source):
        if whole:
            source.check_only_save()
        source.format.check_is(format, source.name)
        yield source.contents()


def _incoming(contents: Contents, remote: LocalFile) -> Contents:
    """Let the tensors that are wanted be fetched all at once, if they are plain ranges of bytes."""
    if not isinstance(remote, RemoteFile):
        return contents
    buffers: dict[Buffer, StreamBuffer] = {}
    for old in {item.view.buffer for item in contents.items.values()}:
        if not (isinstance(old, ExtentBuffer) or type(old) is FileBuffer):
            return contents
        if old.local is not remote or (stored := old.stored()) is None:
            return contents
        new = buffers[old] = StreamBuffer(remote.name, old.start, old.nbytes)
        new.checks = stored._replace(source=new, start=0)
    items = {
        name: item._replace(view=item.view._replace(buffer=buffers[item.view.buffer]))
        for name, item in contents.items.items()
    }

    def receive(outs: Mapping[Buffer, Array]) -> None:
        remote.read_ranges(arrivals(outs))

    return dataclasses.replace(contents, items=items, receive=receive)
