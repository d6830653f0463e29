"""The way out of a file: blocks read on several threads, and hashed while they are in the cache."""

import functools
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import xxhash

from mmstore.buffers.base import Buffer, Stored, View
from mmstore.buffers.lazy import LazyBuffer
from mmstore.buffers.mapped import FileBuffer
from mmstore.contents.table import Contents
from mmstore.copy import readahead
from mmstore.copy.host import copy_bytes
from mmstore.errors import CorruptError, FormatError, StaleError, UnsupportedError, listing, warn
from mmstore.files.local import Readable
from mmstore.files.stream import temporary_file
from mmstore.layout.dtypes import Array
from mmstore.layout.ranges import CACHE_LINE, PAGE, Range, round_up
from mmstore.system.mmap import address, bytes_at, copy_briefly
from mmstore.system.threads import CHUNK, parallel_for, threads_for

_PIECE = 512 << 10  # small enough to be hashed from the L2 cache
_TINY = 16 << 10  # mean bytes in a block, below which a call for each costs more than a copy
_HOLD_IN_MEMORY = 128 << 20  # a channel's bytes wait in a temporary file when there are more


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
    ahead = readahead.ReadAhead([batch[:3] for batch in batches])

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
            readahead.cache(source, start, stop)
        damaged.update(b.key for b in members if not _read(b, scratch, copies, verify))

    def read() -> None:
        parallel_for(lambda: functools.partial(work, new_scratch()), batches, threads_for(total))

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


def read_blocks(
    wanted: Iterable[tuple[Buffer, int, int]], outs: Mapping[Buffer, Array], *, verify: bool
) -> set[Buffer]:
    """Check ranges of memories against their checksums, and return those that fail.

    A memory that has a buffer in `outs` is read into it on the way, and must be wanted whole.
    """
    blocks: dict[tuple[int, int], Block] = {}
    for buffer, start, stop in wanted:
        stored, out = buffer.stored(), outs.get(buffer)
        if out is not None and (stored is None or stored.shadowed):
            copy_bytes(buffer.data, out)
            out = None
        if stored:
            if out is not None and not (out.size == buffer.nbytes and out.flags.carray):
                raise ValueError("a buffer must be writable, flat and as long as its memory")
            at = None if out is None else address(out)
            for block in blocks_of(buffer, stored, buffer.nbytes, (start, stop), at, verify=verify):
                blocks[id(buffer), block.start] = block
    return read_all(blocks.values())


def fetch(
    contents: Contents, outs: Mapping[Buffer, Array] | None = None, *, verify: bool = True
) -> None:
    """Make every tensor of `contents` ready to be read, and fill `outs` with whole memories.

    Raises `CorruptError` that names the damaged tensors, and warns once of unsealed ones.
    """
    outs = outs or {}
    views = {name: item.view for name, item in contents.items.items()}
    if contents.receive:
        receive, contents.receive = contents.receive, None
        receive({**_holding_space(contents, outs), **outs})
        outs = {buffer: out for buffer, out in outs.items() if isinstance(buffer, LazyBuffer)}
    wanted = [
        (view.buffer, 0, view.buffer.nbytes) if view.buffer in outs else _range(view)
        for view in views.values()
    ]
    damaged = read_blocks(wanted, outs, verify=verify)
    if verify:
        verdicts = check_all({view.buffer for view in views.values()})
        damaged.update(buffer for buffer, verdict in verdicts.items() if verdict is False)
    if damaged:
        names = listing([name for name, view in views.items() if view.buffer in damaged])
        if all(buffer.is_stale() for buffer in damaged):
            raise StaleError(
                f"{contents.name}: a writer has changed {names} in place, so it cannot be "
                "verified. Open the file again, call refresh() on its store, or read a snapshot"
            )
        raise CorruptError(
            f"{contents.name}: the checksum does not match for {names}. Copy the file again; "
            "mmstore.load(file, select=...) can still read the other tensors"
        )
    if verify:
        _warn_of_unsealed(contents.name, views)


def check_all(buffers: Iterable[Buffer], *, thorough: bool = False) -> dict[Buffer, bool | None]:
    """Return what `check` says of each memory that can have a foreign format's checksum.

    If `thorough`, bytes that cannot be decoded fail as well, whether or not they have one.
    """
    checked = [
        buffer
        for buffer in buffers
        if type(buffer).check is not Buffer.check or (thorough and isinstance(buffer, LazyBuffer))
    ]
    verdicts: dict[Buffer, bool | None] = {}

    def work(buffer: Buffer) -> None:
        try:
            verdicts[buffer] = buffer.check()
            if thorough and verdicts[buffer] is None and isinstance(buffer, LazyBuffer):
                buffer.try_decoding()
        except (FormatError, UnsupportedError) as error:
            if not thorough:
                raise
            verdicts[buffer] = False if isinstance(error, FormatError) else None

    if checked:
        parallel_for(lambda: work, checked, threads_for(sum([buffer.nbytes for buffer in checked])))
    return verdicts


def _range(view: View) -> tuple[Buffer, int, int]:
    return view.buffer, view.offset, view.stop


def _warn_of_unsealed(source: str, views: Mapping[str, View]) -> None:
    names = [name for name, view in views.items() if (s := view.buffer.stored()) and s.unsealed]
    if names:
        warn(
            f"{source}: {listing(names)} cannot be verified, being unsealed: a writer is changing "
            "it in place, or was killed while it did. Opening the file with mode 'r+' and closing "
            "it seals what is there"
        )


def _holding_space(contents: Contents, outs: Mapping[Buffer, Array]) -> dict[Buffer, Array]:
    """Return buffers in which a channel's bytes can wait to be verified."""
    buffers = {item.view.buffer for item in contents.items.values()} - outs.keys()
    if sum(buffer.nbytes for buffer in buffers) <= _HOLD_IN_MEMORY:
        return {buffer: np.empty(buffer.nbytes, np.uint8) for buffer in buffers}
    local, size, spaces = temporary_file(contents.name), 0, {}
    for buffer in buffers:
        spaces[buffer] = FileBuffer(local, size, buffer.nbytes)
        size += round_up(buffer.nbytes, CACHE_LINE)
    local.file.reserve_mapped(0, size)
    return {buffer: space.data for buffer, space in spaces.items()}
