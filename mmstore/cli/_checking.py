"""Checking tensors against their checksums, with progress, for commands that go on to use them."""

from collections.abc import Mapping

from mmstore import progress
from mmstore.buffers.base import Buffer
from mmstore.buffers.lazy import LazyBuffer
from mmstore.cli._sources import Source
from mmstore.contents.table import Item
from mmstore.copy.read import check_all
from mmstore.errors import listing, warn
from mmstore.native.verify import failing

_BATCH = 256 << 20  # bytes whose foreign checksums are checked between two reports of progress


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
