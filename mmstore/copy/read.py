"""The read executor: blocks read on several threads, and hashed while they are in the cache."""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import xxhash

from mmstore.buffers.base import Buffer
from mmstore.buffers.ggml import Dequantized
from mmstore.buffers.lazy import LazyBuffer
from mmstore.buffers.mapped import FileBuffer
from mmstore.contents.table import Contents, Table
from mmstore.copy import readahead
from mmstore.copy.plan import Moves, plan_read
from mmstore.errors import (
    CorruptError,
    FormatError,
    MismatchError,
    StaleError,
    UnsupportedError,
    listing,
    warn,
)
from mmstore.files.local import LocalFile, Readable
from mmstore.files.stream import temporary_file
from mmstore.layout.dtypes import Array
from mmstore.layout.ranges import CACHE_LINE, round_up
from mmstore.system.locks import has_writer
from mmstore.system.mmap import address, bytes_at, copy_briefly
from mmstore.system.threads import BRIEF_COPY, parallel_for, threads_for

_PIECE = 512 << 10  # small enough to be hashed from the L2 cache
_TINY = 16 << 10  # mean bytes in a block, below which a `pread` for each costs more than a copy
_HOLD_IN_MEMORY = 128 << 20  # a channel's bytes wait in a temporary file when there are more


def fetch(
    contents: Contents, outs: Mapping[int, int] | None = None, *, verify: bool = True
) -> None:
    """Make every tensor of `contents` ready to be read, and copy whole buffers on the way.

    `outs` maps the numbers of those to addresses. Raises `CorruptError` that names the damaged
    tensors, and warns once of unsealed ones.
    """
    table, outs = contents.table, outs or {}
    buffers, unlocated = table.buffers, table.unlocated()
    if contents.receive:
        receive, contents.receive = contents.receive, None
        arrays = {buffers[k]: bytes_at(out, buffers[k].nbytes) for k, out in outs.items()}
        awaited = {
            b.blocks.view.buffer if isinstance(b, Dequantized) else b for b in unlocated.values()
        }
        receive(_holding_space(contents.name, awaited - arrays.keys()) | arrays)
        outs = {k: out for k, out in outs.items() if isinstance(buffers[k], LazyBuffer)}
    damaged = run_moves(plan_read(table, outs, verify=verify))
    if verify:
        verdicts = check_all(b for k, b in unlocated.items() if not (b.checks_reads and k in outs))
        damaged.update(k for k, buffer in unlocated.items() if verdicts.get(buffer) is False)
    if damaged and all(buffers[number].is_stale() for number in damaged):
        raise StaleError(
            f"{contents.name}: a writer has changed {_names(table, damaged)} in place, so it "
            "cannot be verified. Open the file again, call refresh() on its store, or read a "
            "snapshot"
        )
    if damaged:
        raise CorruptError(
            f"{contents.name}: the checksum does not match for {_names(table, damaged)}. Copy the "
            "file again; mmstore.load(file, select=...) can still read the other tensors"
        )
    unsealed = {k for k, b in unlocated.items() if verify and (at := b.stored()) and at.unsealed}
    if unsealed:
        names, cause = _names(table, unsealed), why_unsealed(unlocated[min(unsealed)])
        warn(f"{contents.name}: {names} cannot be verified, being unsealed: {cause}")


def why_unsealed(buffer: Buffer) -> str:
    """Return the cause, or raise `MismatchError` if the bytes must not be taken as they are."""
    stored = buffer.stored()
    assert stored
    if stored.doubt:
        raise MismatchError(stored.doubt)
    if isinstance(stored.source, LocalFile) and has_writer(stored.source.file):
        return "a writer has the file open, and may be changing it in place"
    return (
        "its last writer did not close the file. Opening that with mode 'r+' and closing it seals "
        "what is there"
    )


def read_blocks(
    wanted: Iterable[tuple[Buffer, int, int]], outs: Mapping[Buffer, Array], *, verify: bool
) -> set[Buffer]:
    """Check ranges of buffers against their checksums, and return those that fail.

    A buffer that has an array in `outs` is read into it on the way, and must be wanted whole.
    """
    moves = Moves()
    for buffer, start, stop in wanted:
        out = outs.get(buffer)
        if out is not None and not (out.size == buffer.nbytes and out.flags.carray):
            raise ValueError("an array must be writable, flat and as long as its buffer")
        moves.add(buffer, buffer, (start, stop), 0 if out is None else address(out), verify=verify)
    return run_moves(moves)


def run_moves(moves: Moves) -> set[Any]:
    """Carry out `moves`, and return the keys of the blocks that fail their checksum."""
    if not moves.keys:
        return set()
    damaged: set[Any] = set()
    starts, sizes, batches = moves.starts, moves.sizes, moves.batches()
    spans = [
        (moves.files[rows.start], starts[rows.start], starts[rows.stop - 1] + sizes[rows.stop - 1])
        for rows in batches
    ]
    are_tiny = [
        1 < rows.stop - rows.start >= (stop - start) / _TINY
        for rows, (_, start, stop) in zip(batches, spans, strict=True)
    ]
    # Threads would only take turns at the GIL for tiny blocks.
    total = sum([span[2] - span[1] for span, tiny in zip(spans, are_tiny, strict=True) if not tiny])
    ahead = readahead.ReadAhead(spans)

    def work(scratch: Array, index: int) -> None:
        (file, start, stop), rows = spans[index], batches[index]
        columns = moves.keys, starts, sizes, moves.addresses, moves.sums
        blocks = zip(*[column[rows] for column in columns], strict=True)
        if not ahead.advance():
            return
        if file is None:
            for _, at, nbytes, out, _ in blocks:
                if nbytes <= BRIEF_COPY:
                    copy_briefly(out, at, nbytes)
                else:
                    np.copyto(bytes_at(out, nbytes), bytes_at(at, nbytes))
        elif are_tiny[index]:
            file.read_into(joined := np.empty(stop - start, np.uint8), start)
            shift, data = address(joined) - start, joined.data
            for key, at, nbytes, out, expected in blocks:
                if out:
                    copy_briefly(out, shift + at, nbytes)
                if (
                    expected
                    and xxhash.xxh3_64_hexdigest(data[at - start : at - start + nbytes]) != expected
                ):
                    damaged.add(key)
        else:
            if ahead.is_needed:
                readahead.cache(file, start, stop)
            for key, at, nbytes, out, expected in blocks:
                array = bytes_at(out, nbytes) if out else scratch
                if not expected:
                    file.read_into(array, at)
                elif digest(file, at, nbytes, array).hexdigest() != expected:
                    damaged.add(key)

    def start_worker() -> Callable[[int], None]:
        return functools.partial(work, new_scratch())

    ahead.beside(lambda: parallel_for(start_worker, range(len(batches)), threads_for(total)))
    return damaged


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


def check_all(buffers: Iterable[Buffer], *, thorough: bool = False) -> dict[Buffer, bool | None]:
    """Return what `check` says of each buffer that can have a foreign format's checksum.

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
            by_decoding = thorough and buffer.checks_reads  # which finds more than `check` does
            verdicts[buffer] = verdict = by_decoding or buffer.check()
            if (by_decoding or (thorough and verdict is None)) and isinstance(buffer, LazyBuffer):
                buffer.try_decoding()
        except (FormatError, UnsupportedError) as error:
            # What has checksums is never just unchecked, as when a delta's base cannot be read.
            if not thorough or (buffer.checks_reads and not isinstance(error, FormatError)):
                raise
            verdicts[buffer] = False if isinstance(error, FormatError) else None

    if checked:
        parallel_for(lambda: work, checked, threads_for(sum([buffer.nbytes for buffer in checked])))
    return verdicts


def _names(table: Table, numbers: set[int]) -> str:
    return listing([n for n, k in zip(table.names, table.numbers, strict=True) if k in numbers])


def _holding_space(name: str, buffers: set[Buffer]) -> dict[Buffer, Array]:
    """Return arrays in which a channel's bytes can wait to be verified."""
    if sum(buffer.nbytes for buffer in buffers) <= _HOLD_IN_MEMORY:
        return {buffer: np.empty(buffer.nbytes, np.uint8) for buffer in buffers}
    local, size, spaces = temporary_file(name), 0, {}
    for buffer in buffers:
        spaces[buffer] = FileBuffer(local, size, buffer.nbytes)
        size += round_up(buffer.nbytes, CACHE_LINE)
    local.file.reserve_mapped(0, size)
    return {buffer: space.data for buffer, space in spaces.items()}
