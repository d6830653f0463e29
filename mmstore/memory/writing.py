"""The way into a file: staged in large chunks, hashed on the way, written by several threads."""

import functools
import mmap
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import xxhash

from mmstore.layout.dtypes import Array
from mmstore.memory.advice import prefer_large_pages
from mmstore.memory.files import PAGE, Bytes, File, round_up
from mmstore.memory.ties import Bundle
from mmstore.memory.view import CPU, address
from mmstore.memory.workers import CHUNK, run_all, threads_for

_DIRECT_FROM = 32 << 20  # below this, bypassing the page cache saves less than a cold read costs
_PIECE = 512 << 10  # stays in the L2 cache from its copy, through its hash, to its write


class Writable(Protocol):
    """Somewhere that bytes can be written at an offset."""

    name: str

    def write(self, data: Bytes, offset: int) -> None: ...


class Run(NamedTuple):
    """`nbytes` to be written at `start`, which `slabs` yields in order."""

    start: int
    nbytes: int
    slabs: Callable[[], Iterable[Any]]
    on_gpu: Bundle | None = None  # what `slabs` would copy, which is faster to take from there

    @classmethod
    def of(cls, start: int, bundle: Bundle) -> "Run":
        """Return the run that writes `bundle`."""
        on_gpu = None if bundle.source.memory.device == CPU else bundle
        return cls(start, bundle.nbytes, bundle.slabs, on_gpu)


class _Block(NamedTuple):
    start: int
    nbytes: int
    parts: list[Any]  # arrays, or what `Outflow` has left on a GPU
    run: int


class _Chunk(NamedTuple):
    start: int
    stop: int
    blocks: list[_Block]


def write_runs(
    target: Writable, runs: Sequence[Run], block: int, *, direct: bool = False
) -> list[str]:
    """Write `runs`, and return for each the checksums of its blocks, joined.

    The rest of a page between two runs is zeroed. A channel needs the runs in order. `direct`
    allows writes that bypass the page cache, which is the faster way to a file that will be synced.
    """
    total = sum([run.nbytes for run in runs])
    sums = [[""] * -(-run.nbytes // block) for run in runs]
    is_file = isinstance(target, File)
    bypass = (
        target.direct() if isinstance(target, File) and direct and total >= _DIRECT_FROM else None
    )
    room = min(max(CHUNK, block), total + PAGE * len(runs)) + PAGE
    threads = threads_for(total, waiting=bypass is not None) if is_file else 1
    is_cached = is_file and bypass is None

    def write(chunk: _Chunk, slot: Array) -> None:
        at = 0
        for piece in chunk.blocks:
            first = piece.start - chunk.start
            slot[at:first], at = 0, first
            for part in piece.parts:
                if isinstance(part, np.ndarray):
                    slot[at : at + part.size] = part
                at += part.size
            # Hashing a copy keeps the checksums true even if another thread changes the source.
            index = (piece.start - runs[piece.run].start) // block
            sums[piece.run][index] = xxhash.xxh3_64_hexdigest(slot[first:at].data)
        slot[at : chunk.stop - chunk.start] = 0
        aligned = chunk.start % PAGE == chunk.stop % PAGE == 0
        sink = bypass if bypass and aligned else target
        sink.write(slot[: chunk.stop - chunk.start], chunk.start)

    def write_in_pieces(chunk: _Chunk, slot: Array) -> None:
        piece = chunk.blocks[0]
        if piece.nbytes <= _PIECE:
            write(chunk, slot)
            return
        hasher, at = xxhash.xxh3_64(), piece.start
        for part in piece.parts:
            # On the file's own multiples, or the kernel would fill its cache with small pages.
            for data in np.split(part, range(_PIECE - at % _PIECE, part.size, _PIECE)):
                np.copyto(copied := slot[: data.size], data)
                hasher.update(copied.data)
                target.write(copied, at)
                at += data.size
        sums[piece.run][(piece.start - runs[piece.run].start) // block] = hasher.hexdigest()
        target.write(bytes(chunk.stop - at), at)

    def start_worker() -> Callable[[_Chunk], None]:
        slot = np.frombuffer(mmap.mmap(-1, room, mmap.MAP_PRIVATE), np.uint8)
        prefer_large_pages(address(slot), room)  # a direct write takes one segment for each page
        return lambda chunk: (write_in_pieces if is_cached else write)(chunk, slot)

    if block <= CHUNK and any(run.on_gpu for run in runs):
        _write_from_gpu(runs, block, write, threads)
    else:
        limit = min(_PIECE, CHUNK) if is_cached else CHUNK
        run_all(start_worker, _chunks(_blocks(runs, block), limit), threads)
    return ["".join(run) for run in sums]


def _write_from_gpu(
    runs: Sequence[Run], block: int, write: Callable[[_Chunk, Array], None], threads: int
) -> None:
    from mmstore.memory.gpu.downloading import Outflow

    with Outflow([run.on_gpu for run in runs if run.on_gpu], threads) as outflow:

        def work(chunk: _Chunk) -> None:
            placed = [(piece.start - chunk.start, piece.parts) for piece in chunk.blocks]
            with outflow.fetched(placed) as slot:
                write(chunk, slot)

        runs = [
            run._replace(slabs=functools.partial(outflow.slabs, run.on_gpu)) if run.on_gpu else run
            for run in runs
        ]
        run_all(lambda: work, _chunks(_blocks(runs, block), CHUNK), threads)


def _blocks(runs: Sequence[Run], block: int) -> Iterator[_Block]:
    for index, run in enumerate(runs):
        parts: list[Any] = []
        start, filled = run.start, 0
        for slab in run.slabs():
            while filled + slab.size >= block:
                yield _Block(start, block, [*parts, slab[: block - filled]], index)
                slab = slab[block - filled :]
                parts, start, filled = [], start + block, 0
            parts.append(slab)
            filled += slab.size
        assert start + filled == run.start + run.nbytes
        if filled:
            yield _Block(start, filled, parts, index)


def _chunks(blocks: Iterable[_Block], limit: int) -> Iterator[_Chunk]:
    """Join neighbours up to `limit` bytes. A block that has more is a chunk by itself."""
    held: list[_Block] = []
    start = stop = 0
    for block in blocks:
        adjacent = stop <= block.start <= round_up(stop, PAGE)
        if held and not (adjacent and block.start + block.nbytes - start <= limit):
            yield _Chunk(start, block.start if adjacent else stop, held)
            held = []
        if not held:
            start = block.start
        held.append(block)
        stop = block.start + block.nbytes
    if held:
        yield _Chunk(start, stop, held)
