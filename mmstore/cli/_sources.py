"""Opening what a command is given to read, and verifying its tensors."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from mmstore import progress
from mmstore.api.location import Location, resolve
from mmstore.buffers.base import Buffer
from mmstore.buffers.lazy import LazyBuffer
from mmstore.cli._coded import contents_over
from mmstore.contents.table import Contents, Item
from mmstore.copy.decode import CodedBuffer
from mmstore.copy.read import check_all, why_unsealed
from mmstore.errors import FormatError, UnsupportedError, listing, warn
from mmstore.files.stream import is_url
from mmstore.formats.registry import ZARR, by_suffix
from mmstore.formats.source import Source
from mmstore.native.verify import failing
from mmstore.system.terminal import is_interactive

STANDARD = "-"
_BATCH = 256 << 20  # bytes whose foreign checksums are checked between two reports of progress


@dataclass(frozen=True)
class Input:
    """An open file. `title` is what to call it, with its snapshot."""

    title: str
    format: str
    contents: Contents
    snapshots: list[str]
    source: Source


@contextmanager
def opened(
    file: str, at: str | None, bases: Sequence[str] = (), *, whole: bool = True
) -> Iterator[Input]:
    """Give a path, a URL or standard input, all with random access. No tensor is read yet.

    Unless the answer is about the `whole` file, the first of several saves in a row will do. If it
    is a delta, `bases` stand in for those that it records.
    """
    try:
        source = location(file).open(at)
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
        contents = contents_over(source, bases)
        title = contents.name + ("" if at is None else f"@{at}")
        if whole:
            source.check_only_save()
        elif source.has_later_saves():
            warn(
                f"{contents.name} holds several saves, one after another, "
                "and only the first is read"
            )
        yield Input(title, source.format.name, contents, source.snapshots(), source)
    finally:
        source.close()


def is_zarr(file: str) -> bool:
    """Return whether a path or a URL is a Zarr store, without importing Zarr."""
    if is_url(file):
        return by_suffix(file) is ZARR
    return bool(ZARR.module.matches_path(file))


def location(file: str) -> Location:
    """Return where a command reads `file`."""
    if file != STANDARD:
        return resolve(file)
    if sys.stdin is None or is_interactive(sys.stdin):
        raise UnsupportedError("'-' reads standard input; pipe or redirect a file into it")
    return resolve(sys.stdin.buffer)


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


def warn_of_damage(source: Input, items: Mapping[str, Item]) -> None:
    """Say so if values that are about to be reported are not known to be those that were saved."""
    if damaged := [name for name, verdict in verdicts(items).items() if verdict is False]:
        for name in damaged:
            if isinstance(buffer := items[name].view.buffer, CodedBuffer):
                raise buffer.extent.damage()  # such a block gives no values at all
        warn(
            f"{source.title}: the checksum does not match for {listing(damaged)}, "
            "so these are not the values that were saved"
        )
    warn_of_unsealed(source, items)


def warn_of_unsealed(source: Input, items: Mapping[str, Item]) -> None:
    """Say which tensors could not be verified, if any."""
    if names := unsealed(items):
        cause = why_unsealed(items[names[0]].view.buffer)
        warn(f"{source.title}: {listing(names)} cannot be verified, being unsealed: {cause}")
