"""The way out of a file: blocks read on several threads, and hashed while they are in the cache."""

import functools
import math
import threading
from collections.abc import Collection, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import xxhash

from mmstore.layout.dtypes import Array
from mmstore.memory import leases, uncached
from mmstore.memory.bulk import BULK, Copy, Hash, copy_briefly, copy_for, hash_for
from mmstore.memory.files import PAGE
from mmstore.memory.view import Range, Readable, Stored, address, bytes_at
from mmstore.memory.workers import BRIEF_COPY, CHUNK, run_all, threads_for

_PIECE = 512 << 10  # small enough to be hashed from the L2 cache
_LONG = 4 * CHUNK  # a batch of a large load; between two, Python runs from a cold cache
_LARGE = 16 * _LONG
# Mapped pages count as the process's memory. So many bytes are being read, and as many have been.
_MAPPED = 32 << 20
_KEPT_WHOLE = 128 << 20  # bytes that may stay mapped from the check to the copy
_QUICK = 128 << 10  # bytes in a block, from which our own hash is the faster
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


def read_all(
    blocks: Collection[Block], *, check_first: bool = False, is_foreign: bool = False
) -> set[Any]:
    """Read blocks, and return the keys of those that fail their checksum.

    With `check_first` they are read twice, and nothing is copied unless all are intact.
    `is_foreign` says that some lie in a file that another library may write.
    """
    batches = list(_batches(blocks, CHUNK))
    # Threads would only take turns at the Python of a crowded batch.
    total = sum([batch.stop - batch.start for batch in batches if not batch.is_crowded()])
    may_lease = total >= BULK and any(leases.is_leasable(batch.source) for batch in batches)
    # `torch.save` on another thread would wait for the lease with the GIL, which giving way needs.
    may_lease = may_lease and not (is_foreign and threading.active_count() > 1)
    is_kept = check_first and sum([batch.stop - batch.start for batch in batches]) <= _KEPT_WHOLE
    aside = may_lease and leases.runs_handlers()
    first = leases.Lease(math.inf if is_kept and not aside else _MAPPED)
    last = leases.Lease(_MAPPED) if aside else first  # a handler may fork between the two
    # Either may be compiled now, which no writer should have to wait for.
    is_copy = any(block.out for block in blocks)
    quick = hash_for(total) if may_lease and (check_first or not is_copy) else None
    copy = copy_for(total) if is_copy else None

    def sweep(lease: leases.Lease, copy: Copy | None, verify: bool) -> set[Any]:
        held = lease if may_lease else None
        ahead = uncached.ReadAhead([b[:3] for b in batches], are_cached=is_kept and not verify)
        return _sweep(batches, total, ahead, held, copy, quick, verify=verify, aside=aside)

    try:
        damaged = sweep(first, None, True) if check_first else set()
        damaged = damaged or sweep(last, copy, not check_first)
        last.release()
    except BaseException:
        first.release()  # Ctrl-C may have cut a release short, and tracebacks can live long
        last.release()
        raise
    return damaged


def _sweep(
    batches: list[_Batch],
    total: int,
    ahead: uncached.ReadAhead,
    lease: leases.Lease | None,
    copy: Copy | None,
    quick: Hash | None,
    *,
    verify: bool,
    aside: bool,
) -> set[Any]:
    """Make one pass. With `aside` the lease is held only by other threads than the caller's."""
    damaged: set[Any] = set()
    threads = threads_for(total)
    if total >= _LARGE and not ahead.is_needed:
        blocks = [block for batch in batches for block in batch.blocks]
        batches = list(_batches(blocks, min(_LONG, _MAPPED // threads)))

    def work(scratch: Array, batch: _Batch) -> None:
        def take(at: int) -> None:
            damaged.update(_take(batch, at, copy, verify, quick))

        source, start, stop, members = batch
        if not ahead.advance() or (lease and lease.read(source, start, stop, take)):
            return
        if batch.is_crowded():
            source.read_into(joined := np.empty(stop - start, np.uint8), start)
            take(address(joined))
            return
        if ahead.is_needed:
            uncached.cache(source, start, stop)
        damaged.update(b.key for b in members if not _read(b, scratch, bool(copy), verify))

    def read() -> None:
        try:
            run_all(lambda: functools.partial(work, new_scratch()), batches, threads)
        finally:
            if lease and aside:
                lease.release()

    ahead.beside(read, aside=aside)
    return damaged


def _take(batch: _Batch, at: int, copy: Copy | None, verify: bool, quick: Hash | None) -> set[Any]:
    """Serve a batch from unchanging bytes at `at`, and return the keys of the blocks that fail."""
    data, first, damaged = bytes_at(at, batch.stop - batch.start).data, batch.start, set()
    for key, _, start, nbytes, out, expected in batch.blocks:
        start -= first
        if not (verify and expected):
            if copy and out:
                (copy if nbytes > BRIEF_COPY else copy_briefly)(out, at + start, nbytes)
            continue
        if copy and out:
            found = _copy_and_hash(copy, out, at + start, data[start : start + nbytes])
        elif quick and nbytes >= _QUICK and f"{quick(at + start, nbytes):016x}" == expected:
            continue
        else:  # only the library's word makes a block damaged
            found = xxhash.xxh3_64_hexdigest(data[start : start + nbytes])
        if found != expected:
            damaged.add(key)
    return damaged


def _copy_and_hash(copy: Copy, out: int, at: int, data: memoryview) -> str:
    if len(data) <= _PIECE:
        (copy if len(data) > BRIEF_COPY else copy_briefly)(out, at, len(data))
        return xxhash.xxh3_64_hexdigest(data)
    hasher = xxhash.xxh3_64()
    for done in range(0, len(data), _PIECE):
        copy(out + done, at + done, len(piece := data[done : done + _PIECE]))
        hasher.update(piece)
    return hasher.hexdigest()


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
