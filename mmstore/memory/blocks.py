"""The way out of a file: blocks read on several threads, and hashed while they are in the cache."""

import functools
from collections.abc import Collection, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import xxhash

from mmstore.layout.dtypes import Array
from mmstore.memory import uncached
from mmstore.memory.bulk import copy_briefly
from mmstore.memory.files import PAGE
from mmstore.memory.view import Range, Readable, Stored, address, bytes_at
from mmstore.memory.workers import CHUNK, run_all, threads_for

_PIECE = 512 << 10  # small enough to be hashed from the L2 cache
_TINY = 16 << 10  # mean bytes in a block, below which a call for each costs more than a copy


class Block(NamedTuple):
    """Bytes of a file to read to the address `out`, or to check against `expected`, or both."""

    key: Any
    source: Readable
    start: int
    nbytes: int
    out: int | None
    expected: str | None


class _Batch(NamedTuple):
    """Blocks that follow one another in a file."""

    source: Readable
    start: int
    stop: int
    blocks: list[Block]

    def is_crowded(self) -> bool:
        return 1 < len(self.blocks) >= (self.stop - self.start) / _TINY


def digest(source: Readable, start: int, nbytes: int, buffer: Array) -> "xxhash.xxh3_64":
    """Return the hasher's state after some bytes of `source`, read into `buffer`.

    That is either large enough to keep them all, or from `new_scratch`.
    """
    hasher = xxhash.xxh3_64()
    for at in range(0, nbytes, _PIECE):
        piece = buffer[at % buffer.size :][: min(_PIECE, nbytes - at)]
        source.read_into(piece, start + at)
        hasher.update(piece.data)
    return hasher


def new_scratch() -> Array:
    """Return a buffer for `digest`."""
    return np.empty(_PIECE, np.uint8)


def blocks_of(
    key: Any, stored: Stored, nbytes: int, wanted: Range, out: int | None, *, verify: bool
) -> list[Block]:
    """Return the blocks that hold the range `wanted` of `nbytes`, all of which `out` would take."""
    blocks, step, sums = [], stored.block, stored.sums if verify else ()
    for at in range(wanted[0] - wanted[0] % step, wanted[1], step) if sums or out else ():
        size, expected = min(step, nbytes - at), sums[at // step] if sums else None
        if expected or out:
            part = out and out + at
            blocks.append(Block(key, stored.source, stored.start + at, size, part, expected))
    return blocks


def read_all(blocks: Collection[Block], *, check_first: bool = False) -> set[Any]:
    """Read blocks, and return the keys of those that fail their checksum.

    With `check_first` they are read twice, and nothing is copied unless all are intact.
    """
    batches = list(_batches(blocks, CHUNK))
    damaged = _sweep(batches, copies=False, verify=True) if check_first else set()
    return damaged or _sweep(batches, copies=True, verify=not check_first)


def _sweep(batches: list[_Batch], *, copies: bool, verify: bool) -> set[Any]:
    damaged: set[Any] = set()
    # Threads would only take turns at the Python of a crowded batch.
    total = sum([batch.stop - batch.start for batch in batches if not batch.is_crowded()])
    ahead = uncached.ReadAhead([batch[:3] for batch in batches])

    def work(scratch: Array, batch: _Batch) -> None:
        source, start, stop, members = batch
        if not ahead.advance():
            return
        if batch.is_crowded():
            source.read_into(joined := np.empty(stop - start, np.uint8), start)
            at, data = address(joined) - start, joined.data
            for key, _, first, nbytes, out, expected in members:
                if copies and out:
                    copy_briefly(out, at + first, nbytes)
                piece = data[first - start : first - start + nbytes]
                if verify and expected and xxhash.xxh3_64_hexdigest(piece) != expected:
                    damaged.add(key)
            return
        if ahead.is_needed:
            uncached.cache(source, start, stop)
        damaged.update(b.key for b in members if not _read(b, scratch, copies, verify))

    def read() -> None:
        run_all(lambda: functools.partial(work, new_scratch()), batches, threads_for(total))

    ahead.beside(read)
    return damaged


def _read(block: Block, scratch: Array, copies: bool, verify: bool) -> bool:
    """Serve a block by plain reads, and return whether it is intact."""
    _, source, start, nbytes, out, expected = block
    buffer = bytes_at(out, nbytes) if copies and out else scratch
    if verify and expected:
        return digest(source, start, nbytes, buffer).hexdigest() == expected
    if buffer is not scratch:
        source.read_into(buffer, start)
    return True


def _batches(blocks: Iterable[Block], limit: int) -> Iterator[_Batch]:
    held: list[Block] = []
    current, first, stop = None, 0, 0
    for block in blocks:
        _, source, start, nbytes, _, _ = block
        if source is not current or not stop <= start < stop + PAGE or stop - first >= limit:
            if held:
                yield _Batch(held[0].source, first, stop, held)
            held, current, first = [], source, start
        held.append(block)
        stop = start + nbytes
    if held:
        yield _Batch(held[0].source, first, stop, held)
