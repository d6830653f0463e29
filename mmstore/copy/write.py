"""The way into a file: staged in large chunks, hashed on the way, written by several threads."""

import errno
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import xxhash

from mmstore.buffers.base import CPU
from mmstore.copy.aliasing import Storage
from mmstore.files.local import Writable
from mmstore.layout.dtypes import Array
from mmstore.layout.ranges import PAGE, round_up
from mmstore.system.file import File
from mmstore.system.mmap import staging_buffer
from mmstore.system.process import is_amd
from mmstore.system.threads import BRIEF_COPY, CHUNK, parallel_for, threads_for, writers_for

_DIRECT_FROM = 32 << 20  # below this, bypassing the page cache saves less than a cold read costs
_PIECE = 512 << 10  # stays in the L2 cache from its copy, through its hash, to its write
_AMD_PIECE = 2 << 20  # Zen's L3 is fast enough, and the file is then cached in large pages
_DIRECT_PIECE = 4 << 20
_ZEROS = np.zeros(PAGE, np.uint8)


class Run(NamedTuple):
    """`nbytes` to be written at `start`, which `slabs` yields in order."""

    start: int
    nbytes: int
    slabs: Callable[[], Iterable[Any]]
    on_gpu: Storage | None = None  # what `slabs` would copy, which is faster to take from there
    allocates: bool = True  # whether the slabs are new memory

    @classmethod
    def of(cls, start: int, storage: Storage) -> "Run":
        """Return the run that writes `storage`."""
        on_gpu = None if storage.source.buffer.device == CPU else storage
        return cls(start, storage.nbytes, storage.slabs, on_gpu, storage.allocates())


class _Block(NamedTuple):
    start: int
    nbytes: int
    parts: list[Any]  # arrays, or what `Outflow` has left on a GPU
    run: int


class _Chunk(NamedTuple):
    start: int
    stop: int
    blocks: list[_Block]


class _Bypass:
    """A file opened with O_DIRECT, for as long as it takes what it is given. Threads share it."""

    def __init__(self, file: File) -> None:
        self._file, self._is_refused = file, False

    def write(self, data: Array, start: int) -> int:
        """Write the whole pages of `data`, if that is possible, and return how many bytes."""
        if self._is_refused or start % PAGE:
            return 0
        paged = data.size - data.size % PAGE
        try:
            self._file.write(data[:paged], start)
        except OSError as error:
            # As when the disk's sectors are larger than a page, which `open` does not tell.
            if error.errno != errno.EINVAL:
                raise
            self._is_refused = True
            return 0
        return paged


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
    file = (
        target.direct() if isinstance(target, File) and direct and total >= _DIRECT_FROM else None
    )
    bypass = _Bypass(file) if file else None
    threads = writers_for(total) if bypass else threads_for(total) if is_file else 1
    room = _DIRECT_PIECE if bypass else _AMD_PIECE if threads > 1 and is_amd() else _PIECE

    def add(stage: _Stage, start: int, _: int, parts: list[Any], run: int) -> None:
        stage.pad_to(start)
        hasher = xxhash.xxh3_64()
        for part in parts:
            stage.add(part, hasher)
        sums[run][(start - runs[run].start) // block] = hasher.hexdigest()

    def write(chunk: _Chunk, slot: Array, grain: int) -> None:
        stage = _Stage(target, bypass, slot, chunk.start, grain)
        chunk.blocks.reverse()
        while chunk.blocks:  # so that no slab is held while the disk is awaited
            add(stage, *chunk.blocks.pop())
        stage.pad_to(chunk.stop)
        stage.flush()

    def start_worker() -> Callable[[_Chunk], None]:
        slot = staging_buffer(room)
        # On the file's own multiples, or the kernel would fill its cache with small pages.
        return lambda chunk: write(chunk, slot, PAGE if bypass else room)

    if block <= CHUNK and any(run.on_gpu for run in runs):
        _write_from_gpu(runs, block, lambda chunk, slot: write(chunk, slot, 1), threads)
    else:
        # Where two chunks meet, the page cache is filled with small pages.
        limit = CHUNK if bypass or not is_file else 4 * CHUNK if threads == 2 else 2 * CHUNK
        chunks = _chunks(_blocks(runs, block), limit, max(limit, 2 * CHUNK))
        is_fed = sum([run.nbytes for run in runs if run.allocates]) > 2 * CHUNK
        parallel_for(start_worker, chunks, threads, fed=is_fed)
    return ["".join(run) for run in sums]


class _Stage:
    """Bytes on their way to `target` from `start` on, written each time that `slot` is full.

    It counts as full early, at a multiple of `grain` in the file.
    """

    def __init__(
        self, target: Writable, bypass: _Bypass | None, slot: Array, start: int, grain: int
    ) -> None:
        self._target, self._bypass, self._slot, self._start = target, bypass, slot, start
        self._filled, self._room = 0, slot.size - start % grain

    def add(self, part: Any, hasher: "xxhash.xxh3_64 | None" = None) -> None:
        """Take an array, or pass over what a GPU has already put in the slot."""
        is_here = isinstance(part, np.ndarray)
        if hasher and is_here and part.size <= min(BRIEF_COPY, self._room - self._filled):
            held = self._slot.data[self._filled : self._filled + part.size]
            held[:] = part.data  # NumPy would hand over the GIL
            hasher.update(held)
            self._filled += part.size
            return
        done = 0
        while done < part.size:
            if self._filled == self._room:
                self.flush()
            space = self._slot[self._filled : min(self._room, self._filled + part.size - done)]
            if is_here:
                space[:] = part[done : done + space.size]
            if hasher:  # of the copy, which stays true even if another thread changes the source
                hasher.update(space.data)
            self._filled, done = self._filled + space.size, done + space.size

    def pad_to(self, offset: int) -> None:
        """Add zeros up to `offset`, which is at most a page away."""
        if gap := offset - self._start - self._filled:
            self.add(_ZEROS[:gap])

    def flush(self) -> None:
        """Write what is held. Only whole pages can bypass the cache."""
        data, start = self._slot[: self._filled], self._start
        paged = self._bypass.write(data, start) if self._bypass else 0
        if paged < data.size:
            self._target.write(data[paged:], start + paged)
        self._start, self._filled, self._room = start + data.size, 0, self._slot.size


def _write_from_gpu(
    runs: Sequence[Run], block: int, write: Callable[[_Chunk, Array], None], threads: int
) -> None:
    from mmstore.copy.cuda_write import Outflow

    with Outflow([run.on_gpu for run in runs if run.on_gpu], threads) as outflow:

        def work(chunk: _Chunk) -> None:
            placed = [(piece.start - chunk.start, piece.parts) for piece in chunk.blocks]
            with outflow.fetched(placed) as slot:
                write(chunk, slot)

        runs = [
            run._replace(slabs=functools.partial(outflow.slabs, run.on_gpu)) if run.on_gpu else run
            for run in runs
        ]
        parallel_for(lambda: work, _chunks(_blocks(runs, block), CHUNK, CHUNK), threads)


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


def _chunks(blocks: Iterable[_Block], limit: int, most: int) -> Iterator[_Chunk]:
    """Join neighbours up to `limit` bytes, or up to `most` where a cut would be inside a page.

    A block that has more is a chunk by itself.
    """
    held: list[_Block] = []
    start = stop = 0
    for block in blocks:
        adjacent = stop <= block.start <= round_up(stop, PAGE)
        fits = block.start + block.nbytes - start <= (most if block.start % PAGE else limit)
        if held and not (adjacent and fits):
            yield _Chunk(start, block.start if adjacent else stop, held)
            held = []
        if not held:
            start = block.start
        held.append(block)
        stop = block.start + block.nbytes
    if held:
        yield _Chunk(start, stop, held)
