"""Opening what a command is given to read, and verifying its tensors."""

import builtins
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from mmstore import progress
from mmstore.api import remote
from mmstore.api.engines import (
    Engine,
    check_only_save,
    has_later_saves,
    open_engine,
    open_path,
    open_zarr,
)
from mmstore.api.sources import is_special, suffix_format
from mmstore.buffers.base import Buffer
from mmstore.buffers.lazy import LazyBuffer
from mmstore.contents.table import Contents, Item
from mmstore.copy.read import check_all
from mmstore.errors import FormatError, UnsupportedError, listing, warn
from mmstore.files.local import LocalFile
from mmstore.files.stream import Channel, channel_file, is_url, spool
from mmstore.formats import detect, gzipped, impostors
from mmstore.native.reader import Reader
from mmstore.native.verify import failing

STANDARD = "-"
_BATCH = 256 << 20  # bytes whose foreign checksums are checked between two reports of progress


@dataclass(frozen=True)
class Source:
    """An open file. `title` is what to call it, with its snapshot."""

    title: str
    format: str
    contents: Contents
    snapshots: list[str]
    engine: Engine


@contextmanager
def opened(file: str, at: str | None, *, whole: bool = True) -> Iterator[Source]:
    """Give a path, a URL or standard input, all with random access. No tensor is read yet.

    Unless the answer is about the `whole` file, the first of several saves in a row will do.
    """
    try:
        engine = _engine(file, at)
    except FormatError as error:
        # The library's remedy for raw bytes names Python calls.
        cause, raw, _ = str(error).partition("Raw bytes need map_tensor")
        if not raw:
            raise
        raise FormatError(
            f"{cause}If it is raw bytes, it does not say what they are: "
            "read it in Python with mmstore.map_tensor or mmstore.load"
        ) from None
    try:
        contents = engine.contents()
        title = contents.name + ("" if at is None else f"@{at}")
        if whole:
            check_only_save(engine)
        elif has_later_saves(engine):
            warn(
                f"{contents.name} holds several saves, one after another, "
                "and only the first is read"
            )
        format = detect.name_of(None if isinstance(engine, Reader) else engine.format)
        yield Source(title, format, contents, engine.snapshots(), engine)
    finally:
        engine.close()


def is_zarr(file: str) -> bool:
    """Return whether a path or a URL is a Zarr store, without importing Zarr."""
    if is_url(file):
        return suffix_format(file) == "zarr"
    return bool(detect.module_of("zarr").matches_path(file))


def _engine(file: str, at: str | None) -> Engine:
    if file == STANDARD:
        if sys.stdin is None or sys.stdin.isatty():
            raise UnsupportedError("'-' reads standard input; pipe or redirect a file into it")
        return open_engine(channel_file(sys.stdin.buffer, "r") or _spooled(sys.stdin.buffer), at)
    if is_url(file):
        if is_zarr(file):
            return open_zarr(file, "r", at)
        return open_engine(remote.url_file(file), at)
    if is_special(file):
        with builtins.open(file, "rb", buffering=0) as stream:
            return open_engine(_spooled(stream), at)
    return open_path(file, "r", at)


def _spooled(stream: Any) -> LocalFile:
    """Return all of a pipe as a temporary file: a store's manifest may follow its data."""
    channel = Channel(stream, "read")
    head = channel.peek(detect.NATIVE_HEAD)
    if head.startswith(detect.GZIP):
        return gzipped.receive(channel, None)
    if not (detect.is_native(head) or head.startswith(b"PK") or detect.file_format(head, None)[0]):
        raise impostors.unrecognised(head, channel.name)  # now, since it may never end
    progress.begin("Receiving", None)
    return LocalFile(spool(channel, b"", None, each=progress.advance).file)


def verdicts(items: Mapping[str, Item], *, thorough: bool = False) -> dict[str, bool | None]:
    """Return whether each tensor matches its checksums, or `None` if it has none.

    If `thorough`, those without any are read too, and fail if they cannot be decoded.
    """
    summed, others = [], []
    found: dict[Buffer, bool | None] = {}
    for buffer in dict.fromkeys(item.view.buffer for item in items.values()):
        if (stored := buffer.stored()) and stored.sums:
            summed.append(buffer)
        elif type(buffer).check is not Buffer.check or (
            thorough and isinstance(buffer, LazyBuffer)
        ):
            others.append(buffer)
    progress.begin("Verifying", sum([buffer.nbytes for buffer in (*summed, *others)]))
    failed = failing([(buffer, 0, buffer.nbytes) for buffer in summed])
    for buffer in summed:
        found[buffer] = buffer not in failed or (None if buffer.is_stale() else False)
    batch, size = [], 0
    for buffer in others:
        batch.append(buffer)
        size += buffer.nbytes
        if size >= _BATCH or buffer is others[-1]:
            found |= check_all(batch, thorough=thorough)
            progress.advance(size)
            batch, size = [], 0
    return {name: found.get(item.view.buffer) for name, item in items.items()}


def unsealed(items: Mapping[str, Item]) -> list[str]:
    """Return the names of the tensors that have been changed in place and not yet summed."""
    return [name for name, i in items.items() if (s := i.view.buffer.stored()) and s.unsealed]


def warn_of_damage(source: Source, items: Mapping[str, Item]) -> None:
    """Say so if values that are about to be reported are not known to be those that were saved."""
    if damaged := [name for name, verdict in verdicts(items).items() if verdict is False]:
        warn(
            f"{source.title}: the checksum does not match for {listing(damaged)}, "
            "so these are not the values that were saved"
        )
    warn_of_unsealed(source, unsealed(items))


def warn_of_unsealed(source: Source, names: list[str]) -> None:
    """Say which tensors could not be verified, if any."""
    if names:
        warn(
            f"{source.title}: {listing(names)} cannot be verified, being unsealed: "
            "a writer is changing it in place, or was killed while it did"
        )
