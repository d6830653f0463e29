"""Opening a path, a file, a stream or a Zarr object in whichever format its content has."""

import functools
import os
from contextlib import suppress
from typing import Any, Literal, TypeAlias, get_args

from mmstore import progress
from mmstore.buffers.base import Buffer
from mmstore.buffers.lazy import StreamBuffer, receive_all
from mmstore.buffers.mapped import FileBuffer
from mmstore.contents.table import Contents
from mmstore.errors import FormatError, UnsupportedError
from mmstore.files import fsspec as urls
from mmstore.files.local import LocalFile, read_bytes
from mmstore.files.stream import GunzippedFile, Stream, is_url, on_disk, spool
from mmstore.formats import diagnose, gzip, native
from mmstore.formats.coded import CodedSource
from mmstore.formats.raw import SizeError, Template
from mmstore.formats.registry import (
    GZIP,
    HDF5,
    HEAD,
    NATIVE,
    RAW,
    Format,
    by_suffix,
    check_store_name,
    detect,
    detect_streaming,
    head_of,
)
from mmstore.formats.source import (
    ForeignSource,
    NativeSource,
    Source,
    WritableSource,
    not_native,
)
from mmstore.formats.versions import Version, stamp_of
from mmstore.native import recovery
from mmstore.native.journal import Recover
from mmstore.native.one_pass import read_one_pass
from mmstore.native.reader import Reader
from mmstore.native.superblock import DATA_START, ONE_PASS, decode_slots, newest
from mmstore.native.writer import Writer
from mmstore.system import backend
from mmstore.system.atomic_file import AtomicFile, guarding, lock_path
from mmstore.system.file import File, Identity, birth
from mmstore.system.process import physical_memory

Mode: TypeAlias = Literal["r", "r+", "a", "w", "x", "c"]
MODES: tuple[Mode, ...] = get_args(Mode)
MODEL = "model.mms"  # by which a directory opens


def check_mode(mode: str) -> None:
    """Refuse an unknown mode."""
    if mode not in MODES:
        hint = ". For NumPy's 'w+', pass 'w', which can be read too" if mode == "w+" else ""
        raise UnsupportedError(f"mode {mode!r} is not one of {', '.join(map(repr, MODES))}{hint}")


def open_path(
    path: str, mode: str, at: str | None, raw: Template | None = None, recover: Recover = None
) -> Source:
    """Open a file, a directory or a prefix, in any of `MODES`. See `open_file` for the rest."""
    if mode not in ("r", "c"):
        writer = _open_writer(path, mode, at)
        try:
            recovery.recover(writer, recover)
        except BaseException:
            writer.close(sealed=False)
            raise
        return WritableSource(writer)
    path = _model_in(path)
    try:
        file = File.open_regular(path)
    except (FileNotFoundError, IsADirectoryError) as error:
        if (format := detect(None, path)) is None:
            if isinstance(error, IsADirectoryError):
                raise diagnose.unrecognised_directory(path) from None
            raise
    else:
        return open_file(LocalFile(file, mode), at, raw=raw, path=path, recover=recover)
    return _open_several(format, path, mode, at)


def open_file(
    local: LocalFile,
    at: str | None,
    *,
    alone: bool = True,
    raw: Template | None = None,
    path: str | None = None,
    recover: Recover = None,
) -> Source:
    """Open a file of any format to read. If it is `alone`, no other follows it.

    `raw` reads the file if it `claims` it. `path` is the name by which the file was found.
    `recover` is what to take from a mapped network that was not closed.
    """
    head = head_of(local)
    # Not resolved if it can be helped: the hub's cache links an index away from its shards.
    path = path or (None if local.base else local.file.path)
    format = RAW if raw and raw.claims(local, head, path) else detect(head, path)
    if format is NATIVE and native.is_coded(head, local.name):
        return CodedSource(local, at, path and absolute(path), open_base)
    if format is NATIVE:
        return NativeSource(Reader(local, at, recover))
    if format is None and head.startswith(GZIP) and not isinstance(local, GunzippedFile):
        return open_file(gzip.unpack(local, raw), at, raw=raw)
    if format is None and not raw and HDF5.module.superblock(local):
        format = HDF5  # behind a user block that is longer than the head
    if format is None:
        raise _unrecognised(local, head, raw)
    if format.found_by == "path" and path:
        diagnose.check_not_keras_index(head, local.name)
        return _open_several(format, path, local.mode, at, local.size())
    _check_no_snapshot(at, local.name)
    contents, end = raw.read(local) if raw and format is RAW else format.read(local, alone=alone)
    return ForeignSource(format, contents, local.mode, file=local, end=end)


def open_url(url: str, expected: Format, at: str | None, raw: Template | None = None) -> Source:
    """Open one file at a URL, or several if that is the `expected` format."""
    if expected.urls:
        urls.filesystem(url)  # which says what is to be installed
        return open_object(expected, url, "r", at)
    return open_file(url_file(url, raw), at, raw=raw)


def url_file(url: str, raw: Template | None = None) -> LocalFile:
    """Return the object at `url` as a file. `raw` is what may take it as raw bytes."""
    return urls.remote_file(url, lambda stream: gzip.receive(stream, raw))


def open_base(place: str, at: str | None) -> Contents:
    """Return what a delta's base holds. Its files stay open for as long as that is kept."""
    source = open_url(place, by_suffix(place), at) if is_url(place) else open_path(place, "r", at)
    source.check_only_save()
    return source.contents()


def open_object(format: Format, origin: Any, mode: str, at: str | None) -> Source:
    """Open several files at a URL, or behind an object of the format's own library."""
    if mode not in ("r", "c"):
        raise not_native(str(origin))
    contents = format.module.read_object(origin, mode)
    _check_no_snapshot(at, contents.name)
    return ForeignSource(format, contents, mode, origin=origin)


def reopen(source: Source, mode: str, at: str | None) -> Source:
    """Open what `source` reads once more."""
    if source.file:
        local = LocalFile(source.file.file.current(), mode)
        return open_file(local, source.at if at is None else at)
    if isinstance(source.origin, str):
        return open_path(source.origin, mode, at)
    return open_object(source.format, source.origin, mode, at)


def refreshed(source: Source, path: str, *, is_reborn: bool) -> Source | None:
    """Bring `source` up to date, or return a new one if other files are at `path` by now.

    `is_reborn` says that the time of birth has changed, which is the only sign of a copy-up.
    """
    if source.file is None:
        with suppress(FileNotFoundError):
            new = reopen(source, source.mode, None)
            # Mode "c" has private changes to keep while the files are the same.
            is_saved_anew = new.stamp != source.stamp
            if source.mode == "r" or is_saved_anew or new.identity() != source.identity():
                return new
        return None
    is_rewritten = source.stamp and Version(path, source.stamp).is_outdated()
    is_same = not (is_reborn or is_rewritten) and on_disk(source.file).file.is_at(path)
    if not (source.mode == "r+" or source.at is not None or is_same):
        with suppress(FileNotFoundError):
            return open_path(path, source.mode, None)
    source.refresh()
    return None


def read_stream(
    stream: Stream, at: str | None, named: str | None, raw: Template | None
) -> Contents | LocalFile:
    """Return the next file's contents if it can be read as it arrives, or else a copy to open.

    `named` is the format that it must have.
    """
    if raw and raw.is_named:
        return spooled(stream, raw)
    if format := detect_streaming(stream):
        _check_no_snapshot(at, stream.name)
        format.check_is(named, stream.name)
        return _read_streaming(format, stream)
    if not native.matches(stream.peek(HEAD)):
        return spooled(stream, raw)
    head = read_bytes(stream, 0, DATA_START)
    root = newest(decode_slots(head, stream.name), stream.name)
    if root.flags & ONE_PASS and at is None:
        NATIVE.check_is(named, stream.name)
        return read_one_pass(stream, root)
    # A store that has been changed may have its data before its manifest.
    return spool(stream, head, root.end)


def spooled(stream: Stream, raw: Template | None = None) -> LocalFile:
    """Return all the rest of a stream as a temporary file."""
    head = stream.peek(HEAD)
    if head.startswith(GZIP):
        return gzip.receive(stream, raw)
    format = detect(head)
    if head.startswith(b"PK") or (format and not (raw and format is NATIVE)):
        progress.begin("Receiving", None)
        return spool(stream, b"", None, each=progress.advance)
    if raw and (limit := raw.limit(head)):
        return spool(stream, b"", None, limit)
    raise diagnose.unrecognised(head, stream.name)  # now, since it may never end


def birth_of(path: str) -> Identity:
    """Return the time of birth of what `path` opens, which may be the native file in it."""
    return birth(file_at(path))


def file_at(path: str) -> str:
    """Return `path`, or the native model in it if it is a directory that has one."""
    return model if os.path.isfile(model := os.path.join(path, MODEL)) else path


def absolute(path: str) -> str:
    """Return `path` from the root. Its links are not resolved, since they may be pointed anew."""
    return path if os.path.isabs(path) else os.path.join(os.getcwd(), path)


def _read_streaming(format: Format, stream: Stream) -> Contents:
    """Return the contents of the foreign file that comes next. No data is taken yet, if it fits."""
    locate = functools.partial(StreamBuffer, stream.name)
    read: tuple[Contents, int] = format.module.read(stream, locate)
    found, end = read
    items, rest = dict(found.items), (found.structure, found.attrs, found.name)
    is_awaited = any(isinstance(item.view.buffer, StreamBuffer) for item in items.values())
    if stream.position == end and not is_awaited:  # the format has spooled it all
        return Contents(items, *rest)
    if 2 * end < physical_memory():  # what needs converting is held twice
        return Contents(items, *rest, lambda buffers: receive_all(stream, buffers, end))
    # No checksum vouches for the header, so nothing this large is allocated on its word.
    local = spool(stream, bytes(stream.position), end)
    moved: dict[Buffer, Buffer] = {}
    for name, item in items.items():
        if isinstance(old := item.view.buffer, StreamBuffer):
            new = moved.setdefault(old, FileBuffer(local, old.start, old.nbytes))
            items[name] = item._replace(view=item.view._replace(buffer=new))
    return Contents(items, *rest)


def _model_in(path: str) -> str:
    """Return `path`, or the native file in it if it is a directory that `mmstore.hf` wrote."""
    if (model := file_at(path)) == path:
        return path
    if format := detect(None, path):
        raise FormatError(
            f"{path} has several models: {MODEL}, and one of format {format.name!r}. "
            "Pass the path of one"
        )
    return model


def _open_several(format: Format, path: str, mode: str, at: str | None, end: int = 0) -> Source:
    _check_no_snapshot(at, path)
    stamp = stamp_of(path)  # first, so that a save which comes meanwhile counts as newer
    contents = format.module.read_path(path, mode)
    source = ForeignSource(format, contents, mode, origin=absolute(path), end=end)
    source.stamp = stamp
    return source


def _open_writer(path: str, mode: str, at: str | None) -> Writer:
    # A missing path may be a prefix, but in mode "a" it is a store to create.
    is_other = os.path.isdir(path) or (mode == "r+" and not os.path.exists(path))
    if mode in ("r+", "a") and is_other and detect(None, path):
        raise not_native(path)
    if at is not None:
        raise UnsupportedError(f"snapshot {at!r} cannot be changed; use mode 'r', or rollback")
    if mode in ("w", "x") or (mode == "a" and not os.path.exists(path)):
        try:
            return _create(path, exclusive=mode != "w")
        except FileExistsError:
            if mode != "a":
                raise
    file, lock = lock_path(path)
    try:
        head = head_of(LocalFile(file))
        if mode == "a" and not head:  # as `tempfile` makes them
            with guarding(path):
                if backend.protects_open_files:
                    lock.release()
                    file.close()
                return _create(path, locked=True)
        if not native.matches(head):
            if head.startswith(GZIP) or detect(head, path):
                raise not_native(path)
            raise diagnose.unrecognised(head, path)
        kept, lock = lock, None  # type: ignore[assignment]
        return Writer(file, kept)
    finally:
        if lock:
            lock.release()


def _create(path: str, *, exclusive: bool = False, locked: bool = False) -> Writer:
    check_store_name(path)
    with AtomicFile(path, exclusive=exclusive, locked=locked) as atomic:
        native.write(Contents({}), atomic.file)
        atomic.publish()
        return Writer(*atomic.keep())


def _check_no_snapshot(at: str | None, name: str) -> None:
    if at is not None:
        raise UnsupportedError(f"{name} is not a native file, so it has no snapshots")


def _unrecognised(local: LocalFile, head: bytes, raw: Template | None) -> FormatError:
    name = f"{local.name}, unpacked from gzip," if isinstance(local, GunzippedFile) else local.name
    error = diagnose.unrecognised(head, name)
    if raw and head and not diagnose.impostor(head):
        return SizeError(f"{error}. {raw.difference(local)}")
    return error
