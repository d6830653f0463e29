"""Opening whatever `load` and `transfer` are given: a path, a URL, a channel or a store."""

import builtins
import os
import stat
from collections.abc import Container, Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from typing import Any

from mmstore.api import remote
from mmstore.api.engines import Engine, check_only_save, is_zarr, open_engine, open_path, open_zarr
from mmstore.api.foreign import Foreign
from mmstore.api.opening import again, origin_of, path_of
from mmstore.api.store import Store
from mmstore.contents.table import Contents
from mmstore.errors import Error, UnsupportedError
from mmstore.files.local import LocalFile, read_bytes
from mmstore.files.stream import (
    Channel,
    GunzippedFile,
    channel_file,
    is_channel,
    is_url,
    regular_descriptor,
    spool,
)
from mmstore.formats import detect, gzipped, impostors
from mmstore.formats.raw import Template
from mmstore.native.one_pass import read_one_pass
from mmstore.native.superblock import DATA_START, ONE_PASS, decode_slots, newest

_SUFFIXES = {
    ".safetensors": "safetensors",
    ".npy": "npy",
    ".npz": "npz",
    ".params": "mxnet",
    ".zarr": "zarr",
}
# Names that promise a format which is not written. A native file under one would mislead.
_FOREIGN = (
    *(".distcp", ".index", ".model", ".dnn", ".idx", ".states"),
    *(".h5", ".hdf5", ".keras", ".pb", ".tflite", ".onnx", ".gguf", ".msgpack", ".pkl", ".pickle"),
    *(".joblib", ".mat", ".nc", ".json", ".csv", ".txt"),
    *(".zip", ".tar", ".gz", ".tgz", ".bz2", ".xz", ".zst"),
)
# Libraries choose these names for whatever saves their checkpoints, so they get native files.
CHECKPOINT_SUFFIXES = (".pt", ".pth", ".ckpt", ".bin")


class TooLargeError(MemoryError, UnsupportedError):
    """What was to be loaded does not fit in memory. Callers catch one of its bases."""


def is_file(value: object) -> bool:
    """Return whether `value` is a path, a channel or a store, and not something to put in one."""
    return isinstance(value, str | os.PathLike | Store) or is_channel(value) or is_zarr(value)


def is_special(path: str) -> bool:
    """Return whether `path` is a pipe or a device, which is streamed and never replaced."""
    try:
        mode = os.stat(path).st_mode
    except OSError:
        return False
    return not stat.S_ISREG(mode) and not stat.S_ISDIR(mode)


def is_local(file: object) -> bool:
    """Return whether `file` is the path of something on a disk, or of nothing yet."""
    is_path = isinstance(file, str | os.PathLike) and not is_url(file)
    return is_path and not is_special(path_of(file))


def suffix_format(path: str) -> str:
    """Return the format that a path or a URL is named for.

    >>> suffix_format("a.NPZ"), suffix_format("s3://b/a.zarr/"), suffix_format("a.pt")
    ('npz', 'zarr', 'native')
    """
    return _SUFFIXES.get(_suffix(path), "native")


def format_to_write(path: str, option: str, refused: Container[str] = ()) -> str:
    """Return `suffix_format`, unless the suffix is another program's, or is `refused`.

    `option` says how the caller's user can name a format instead.
    """
    if (suffix := _suffix(path)) in _FOREIGN or suffix in refused:
        raise UnsupportedError(
            f"{path}: this suffix does not name a format that mmstore writes; use .mms, "
            f".safetensors, .npy, .npz, .params or .zarr, or {option}"
        )
    return suffix_format(path)


def _suffix(path: str) -> str:
    name = (path.partition("?")[0] if is_url(path) else path).rstrip("/").lower()
    return "".join(name.rpartition(".")[1:]) if "." in name else ""


def is_same_file(source: Any, target: Any) -> bool:
    """Return whether writing to `target` would destroy the file that `source` reads."""
    if isinstance(target, Store) or (new := _place(target)) is None:
        return False
    is_appended = isinstance(new, int) and 0 < os.stat(new).st_size <= target.tell()
    if is_appended or (old := _place(source)) is None:
        return False
    if is_url(old) or is_url(new):
        are_urls = is_url(old) and is_url(new)
        return are_urls and remote.filesystem(str(old)) == remote.filesystem(str(new))
    try:
        return os.path.samestat(os.stat(old), os.stat(new))
    except OSError:
        return False


def _place(file: Any) -> str | int | None:
    """Return the URL, the path or the descriptor of `file`, unless it is a stream or in memory."""
    if isinstance(file, Store):
        # Several files, such as a Zarr's, have no snapshots, and are rewritten to change chunks.
        origin = origin_of(file._live())
        return origin.file.fd if isinstance(origin, LocalFile) else None
    if not isinstance(file, str | os.PathLike):
        return regular_descriptor(file) if is_channel(file) else None
    name = os.fsdecode(file)
    name = (is_url(name) and remote.local_path(name)) or name
    return None if is_special(name) else name


def reading(
    file: Any,
    at: str | None = None,
    mode: str = "r",
    *,
    format: str | None = None,
    raw: Template | None = None,
) -> AbstractContextManager[Contents]:
    """Give the contents of `file`. If the block ends well, a channel is left just past them.

    A file that is not in the `format` named is refused. See `open_engine` for `raw`.
    """
    if isinstance(file, Store):
        if at is None and mode == "r":
            return contents_of(file._live())
        return _closing(again(file._live(), mode, at))
    if is_zarr(file):
        return _closing(open_zarr(file, mode, at), format)
    if is_channel(file):
        return _reading_channel(file, at, mode, format, raw)
    if is_url(file) and mode == "r":
        if not (path := remote.local_path(file)):
            return _reading_url(file, at, format, raw)
        file = path
    if is_special(path := path_of(file)):
        return _reading_special(path, at, format, raw)
    return _closing_whole(open_path(path, mode, at, raw), format)


def contents_of(engine: Engine, format: str | None = None) -> AbstractContextManager[Contents]:
    """Give the contents of `engine`, which stays open, if it is in the `format` named."""
    contents = engine.contents()
    detect.check_format(format, getattr(engine, "format", None), contents.name)
    return _explaining_size(contents)


@contextmanager
def _closing(engine: Engine, format: str | None = None) -> Iterator[Contents]:
    with closing(engine), contents_of(engine, format) as contents:
        yield contents


@contextmanager
def _closing_whole(engine: Engine, format: str | None) -> Iterator[Contents]:
    with _closing(engine, format) as contents:
        check_only_save(engine)
        yield contents


@contextmanager
def _explaining_size(contents: Contents) -> Iterator[Contents]:
    """A few bytes of a sparse or compressed file can stand for more than any machine holds."""
    try:
        yield contents
    except MemoryError as error:
        sizes = {name: item.view.desc.nbytes for name, item in contents.items.items()}
        if isinstance(error, Error) or not sizes:
            raise
        name = max(sizes, key=sizes.__getitem__)
        raise TooLargeError(
            f"{contents.name} does not fit in memory: its largest tensor, {name!r}, takes "
            f"{sizes[name]:,} bytes as {contents.items[name].view.desc}. Load less with `select`"
        ) from error


@contextmanager
def _reading_url(
    url: str, at: str | None, format: str | None, raw: Template | None
) -> Iterator[Contents]:
    if (format or suffix_format(url)) == "zarr":
        remote.filesystem(url)  # which says what is to be installed
        with _closing(open_zarr(url, "r", at)) as contents:
            yield contents
        return
    local = remote.url_file(url, raw)
    with _closing_whole(open_engine(local, at, raw=raw), format) as contents:
        yield remote.incoming(contents, local)


@contextmanager
def _reading_special(
    path: str, at: str | None, format: str | None, raw: Template | None
) -> Iterator[Contents]:
    with (
        builtins.open(path, "rb", buffering=0) as stream,
        reading(stream, at, format=format, raw=raw) as contents,
    ):
        yield contents


@contextmanager
def _reading_channel(
    stream: Any, at: str | None, mode: str, format: str | None, raw: Template | None
) -> Iterator[Contents]:
    channel = Channel(stream, "read")
    if local := channel_file(stream, mode):
        engine = open_engine(local, at, alone=False, raw=raw)
        is_packed = isinstance(
            engine.origin if isinstance(engine, Foreign) else engine.local, GunzippedFile
        )
        with (_closing_whole if is_packed else _closing)(engine, format) as contents:
            yield contents
        stream.seek(local.base + (local.size() if is_packed else engine.end))
        return
    named_raw = raw and raw.is_named
    if not named_raw and (module := detect.streaming_format(channel)):
        if at is not None:
            raise detect.no_snapshots(channel.name)
        detect.check_format(format, module, channel.name)
        yield detect.read_channel(module, channel)
        return
    head = channel.peek(detect.NATIVE_HEAD)
    if not named_raw and detect.is_native(head):
        head = read_bytes(channel, 0, DATA_START)
        root = newest(decode_slots(head, channel.name), channel.name)
        if root.flags & ONE_PASS and at is None:
            detect.check_format(format, None, channel.name)
            yield read_one_pass(channel, root)
            return
        # A store that has been changed may have its data before its manifest.
        local = spool(channel, head, root.end)
    elif head.startswith(detect.GZIP):
        local = gzipped.receive(channel, raw)
    elif head.startswith(b"PK") or detect.file_format(head, None)[0]:
        local = spool(channel, b"", None)
    elif raw and (limit := raw.limit(head)):
        local = spool(channel, b"", None, limit)
    else:
        raise impostors.unrecognised(head, channel.name)
    # What has left the channel is not there for another call, so all of it has to be used.
    with _closing_whole(open_engine(local, at, raw=raw), format) as contents:
        yield contents
