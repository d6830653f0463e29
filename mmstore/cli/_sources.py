"""Opening what a command is given to read, and checking its tensors on the way."""

import builtins
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from mmstore.api import remote
from mmstore.api.engines import Engine, open_engine, open_path, open_zarr
from mmstore.api.sources import is_special, suffix_format
from mmstore.errors import FormatError, UnsupportedError
from mmstore.formats import detect, impostors
from mmstore.memory import progress
from mmstore.memory.channels import Channel, channel_image, temporary_image
from mmstore.memory.contents import Contents, Item
from mmstore.memory.decoded import Decoded
from mmstore.memory.images import Image, read_bytes
from mmstore.memory.reading import check_all, listing, warn
from mmstore.memory.view import Memory
from mmstore.memory.workers import CHUNK
from mmstore.native.reader import Reader
from mmstore.native.verifying import failing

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
    has_more: bool  # whether other saves follow this one in the file


@contextmanager
def opened(file: str, at: str | None) -> Iterator[Source]:
    """Give a path, a URL or standard input, all with random access. No tensor is read yet."""
    try:
        engine = _engine(file, at)
    except IsADirectoryError:
        raise FormatError(
            f"{file} is a directory with no Zarr store, model or checkpoint at its top; "
            "name a file in it"
        ) from None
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
        if has_more := _has_more(engine):
            warn(
                f"{contents.name} holds several saves, one after another, "
                "and only the first is read"
            )
        yield Source(title, _format_name(engine), contents, engine.snapshots(), engine, has_more)
    finally:
        engine.close()


def is_zarr(file: str) -> bool:
    """Return whether a path or a URL is a Zarr store, without importing Zarr."""
    if remote.is_url(file):
        return suffix_format(file) == "zarr"
    return bool(detect.module_of("zarr").matches_path(file))


def _engine(file: str, at: str | None) -> Engine:
    if file == STANDARD:
        if sys.stdin is None or sys.stdin.isatty():
            raise UnsupportedError("'-' reads standard input; pipe or redirect a file into it")
        return open_engine(channel_image(sys.stdin.buffer, "r") or _spooled(sys.stdin.buffer), at)
    if remote.is_url(file):
        if is_zarr(file):
            return open_zarr(file, "r", at)
        return open_engine(remote.url_image(file), at)
    if is_special(file):
        with builtins.open(file, "rb", buffering=0) as stream:
            return open_engine(_spooled(stream), at)
    return open_path(file, "r", at)


def _spooled(stream: Any) -> Image:
    """Return all of a pipe as a temporary file: a store's manifest may follow its data."""
    channel = Channel(stream, "read")
    head = channel.peek(detect.NATIVE_HEAD)
    packed = head.startswith((detect.GZIP, b"PK"))
    if not (detect.is_native(head) or packed or detect.file_format(head, None)[0]):
        raise impostors.unrecognised(head, channel.name)  # now, since it may never end
    progress.begin("Receiving", None)
    image, piece, size = temporary_image(channel.name), memoryview(bytearray(CHUNK)), 0
    while count := channel.read_some(piece):
        image.file.write(piece[:count], size)
        progress.advance(count)
        size += count
    return Image(image.file)


def _format_name(engine: Engine) -> str:
    if isinstance(engine, Reader):
        return "native"
    if isinstance(engine.origin, list):
        return "zarr"
    if isinstance(engine.origin, str):
        module, head = detect.path_format(engine.origin), b""
    else:
        module, _ = detect.file_format(head := detect.head_of(engine.origin), None)
    name: str = module.__name__.rpartition(".")[2] if module else "unknown"
    return "npz" if name == "npy" and head.startswith(b"PK") else name


def _has_more(engine: Engine) -> bool:
    image = engine.image if isinstance(engine, Reader) else engine.origin
    if isinstance(image, Image) and (rest := image.size() - engine.end) > 0:
        head = read_bytes(image, engine.end, min(rest, detect.NATIVE_HEAD))
        return bool(detect.is_native(head) or detect.module_of("npy").matches(head))
    return False


def verdicts(items: Mapping[str, Item], *, thorough: bool = False) -> dict[str, bool | None]:
    """Return whether each tensor matches its checksums, or `None` if it has none.

    If `thorough`, those without any are read too, and fail if they cannot be decoded.
    """
    summed, others = [], []
    found: dict[Memory, bool | None] = {}
    for memory in dict.fromkeys(item.view.memory for item in items.values()):
        if (stored := memory.stored()) and stored.sums:
            summed.append(memory)
        elif type(memory).check is not Memory.check or (thorough and isinstance(memory, Decoded)):
            others.append(memory)
    progress.begin("Verifying", sum([memory.nbytes for memory in (*summed, *others)]))
    failed = failing([(memory, 0, memory.nbytes) for memory in summed])
    for memory in summed:
        found[memory] = memory not in failed or (None if memory.is_stale() else False)
    batch, size = [], 0
    for memory in others:
        batch.append(memory)
        size += memory.nbytes
        if size >= _BATCH or memory is others[-1]:
            found |= check_all(batch, thorough=thorough)
            progress.advance(size)
            batch, size = [], 0
    return {name: found.get(item.view.memory) for name, item in items.items()}


def unsealed(items: Mapping[str, Item]) -> list[str]:
    """Return the names of the tensors that have been changed in place and not yet summed."""
    return [name for name, i in items.items() if (s := i.view.memory.stored()) and s.unsealed]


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
