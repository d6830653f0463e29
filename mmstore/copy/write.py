"""The write executor: chunks are staged, hashed there, and written by several threads."""

import errno
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import xxhash

from mmstore.buffers.base import CPU, View
from mmstore.contents.aliasing import Packing, Storage
from mmstore.copy.plan import SUM
from mmstore.copy.slabs import allocates, slabs
from mmstore.files.local import Writable
from mmstore.layout.desc import Desc
from mmstore.layout.dtypes import Array
from mmstore.layout.ranges import PAGE, coalesce, cut, round_up
from mmstore.system.file import File
from mmstore.system.mmap import address, bytes_at, copy_briefly, staging_buffer
from mmstore.system.process import is_amd
from mmstore.system.threads import BRIEF_COPY, CHUNK, parallel_for, threads_for, writers_for

_DIRECT_FROM = 32 << 20  # below this, bypassing the page cache saves less than a cold read costs
_PIECE = 512 << 10  # stays in the L2 cache from its copy, through its hash, to its write
_AMD_PIECE = 2 << 20  # Zen's L3 is fast enough, and the file is then cached in huge pages
_DIRECT_PIECE = 4 << 20
_TINY = 16 << 10  # bytes in a range that is not worth a thread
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
        return cls(
            start, storage.nbytes, functools.partial(slabs, storage), on_gpu, allocates(storage)
        )


class _Chunk(NamedTuple):
    """The blocks `rows`, padded up to `stop`. Those that a `Run` yields have `parts`."""

    rows: range
    stop: int
    parts: dict[int, list[Any]]  # arrays, or what `Outflow` has left on a GPU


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
    """Call `write_ranges` for bytes that all come from slabs."""
    starts, sizes = [run.start for run in runs], [run.nbytes for run in runs]
    return write_ranges(
        target, starts, sizes, [0] * len(runs), dict(enumerate(runs)), block, direct
    )


def write_in_order(
    target: Writable, header: bytes, tensors: Sequence[tuple[View, Desc]], *, direct: bool
) -> None:
    """Write `header` and then each view as its `Desc`, with nothing in between."""

    def joined() -> Iterator[Array]:
        yield np.frombuffer(header, np.uint8)
        for part in parts:
            yield from slabs(part)

    parts = [Storage(view, desc, []) for view, desc in tensors if desc.nbytes]
    nbytes = len(header) + sum([desc.nbytes for _, desc in tensors])
    if isinstance(target, File):
        target.reserve(0, nbytes)
    # As one run, its chunks start on pages wherever the tensors do, which direct writes need.
    run = Run(0, nbytes, joined, allocates=any(map(allocates, parts)))
    write_runs(target, [run], CHUNK, direct=direct)


def write_packing(
    target: Writable, packing: Packing, starts: Mapping[int, int], block: int, *, direct: bool
) -> list[str]:
    """Call `write_ranges` for the storages of `packing` whose numbers have `starts`."""
    sizes, addresses = ([column[k] for k in starts] for column in (packing.sizes, packing.starts))
    odd = packing.odd
    runs = {index: Run.of(starts[k], odd[k]) for index, k in enumerate(starts) if k in odd}
    return write_ranges(target, list(starts.values()), sizes, addresses, runs, block, direct)


def write_ranges(
    target: Writable,
    starts: Sequence[int],
    sizes: Sequence[int],
    addresses: Sequence[int],
    runs: Mapping[int, Run],
    block: int,
    direct: bool,
) -> list[str]:
    """Write ranges of `target`, and return for each the checksums of its blocks, joined.

    The bytes of a range are at its address, or if that is 0 its `Run` yields them. The rest of a
    page between two is zeroed. A channel needs them in order. `direct` allows O_DIRECT, which is
    the faster way to a file that will be synced.
    """
    file = target if isinstance(target, File) else None
    file_direct = file.direct() if file and direct and sum(sizes) >= _DIRECT_FROM else None
    bypass = _Bypass(file_direct) if file_direct else None
    # Threads would only take turns at the GIL for tiny ranges.
    total = sum([size for size in sizes if size > _TINY])
    threads = writers_for(total) if bypass else threads_for(total) if file else 1
    room = _DIRECT_PIECE if bypass else _AMD_PIECE if threads > 1 and is_amd() else _PIECE
    blocks = _Blocks(starts, sizes, addresses, block)
    sums = [""] * len(blocks.starts)

    def write(chunk: _Chunk, staging: Array, grain: int) -> None:
        stage = _Stage(target, bypass, staging, blocks.starts[chunk.rows.start], grain)
        for row in chunk.rows:  # each is taken out, so that no slab is held while the disk works
            source = blocks.addresses[row] or chunk.parts.pop(row)
            sums[row] = stage.add_block(blocks.starts[row], blocks.sizes[row], source)
        source = 0  # which lets go of the last one
        stage.pad_to(chunk.stop)
        stage.flush()

    def start_worker() -> Callable[[_Chunk], None]:
        staging = staging_buffer(room)
        # On the file's own multiples, or the kernel would fill its cache with small pages.
        return lambda chunk: write(chunk, staging, PAGE if bypass else room)

    if block <= CHUNK and any(run.on_gpu for run in runs.values()):
        _write_from_gpu(blocks, runs, lambda chunk, pinned: write(chunk, pinned, 1), threads)
    else:
        # Where two chunks meet, the page cache is filled with small pages.
        limit = CHUNK if bypass or not file else 4 * CHUNK if threads == 2 else 2 * CHUNK
        is_fed = sum([run.nbytes for run in runs.values() if run.allocates]) > 2 * CHUNK
        parallel_for(start_worker, blocks.chunks(runs, limit), threads, fed=is_fed)
    digits, ends = "".join(sums), (np.cumsum(-(-np.array(sizes, np.int64) // block)) * SUM).tolist()
    return [digits[start:stop] for start, stop in zip([0, *ends], ends, strict=False)]


class _Blocks:
    """Ranges cut into the blocks that have a checksum each, as columns."""

    def __init__(
        self, starts: Sequence[int], sizes: Sequence[int], addresses: Sequence[int], block: int
    ) -> None:
        ranges, offsets, lengths = cut(sizes, block)
        firsts, sources = (np.array(column, np.int64)[ranges] for column in (starts, addresses))
        self.starts, self.sizes = (firsts + offsets).tolist(), lengths.tolist()
        self.addresses = np.where(sources, sources + offsets, 0).tolist()
        self._block = block
        self._gaps = -(firsts + offsets + lengths) % PAGE

    def chunks(self, runs: Mapping[int, Run], limit: int) -> Iterator[_Chunk]:
        """Yield neighbours of up to `limit` bytes, cut on a page where possible, as O_DIRECT needs.

        The slabs of `runs` are made as the chunks are asked for.
        """
        made = (parts for number in sorted(runs) for parts in blocks_of(runs[number], self._block))
        for batch in coalesce(self.starts, self.sizes, limit, gap=self._gaps, align=PAGE):
            rows = range(batch.start, batch.stop)
            stop = self.starts[rows[-1]] + self.sizes[rows[-1]]
            following = self.starts[rows.stop] if rows.stop < len(self.starts) else stop
            stop = following if stop <= following <= round_up(stop, PAGE) else stop
            yield _Chunk(rows, stop, {row: next(made) for row in rows if not self.addresses[row]})
        assert next(made, None) is None


class _Stage:
    """Bytes on their way to `target` from `start` on, written each time that `staging` is full.

    It counts as full early, at a multiple of `grain` in the file.
    """

    def __init__(
        self, target: Writable, bypass: _Bypass | None, staging: Array, start: int, grain: int
    ) -> None:
        self._target, self._bypass, self._staging, self._start = target, bypass, staging, start
        self._filled, self._room = 0, staging.size - start % grain
        self._data, self._address = staging.data, address(staging)

    def add_block(self, start: int, nbytes: int, source: int | list[Any]) -> str:
        """Take the bytes at an address, or some parts, and return their checksum.

        It is that of the staged copy, which stays true even if another thread changes the source.
        """
        at = start - self._start
        if type(source) is int and nbytes <= BRIEF_COPY and at + nbytes <= self._room:
            self._data[self._filled : at] = _ZEROS.data[: at - self._filled]
            copy_briefly(self._address + at, source, nbytes)  # NumPy would hand over the GIL
            self._filled = at + nbytes
            return xxhash.xxh3_64_hexdigest(self._data[at : self._filled])
        self.pad_to(start)
        hasher = xxhash.xxh3_64()
        for part in [bytes_at(source, nbytes)] if isinstance(source, int) else source:
            self._add(part, hasher)
        return hasher.hexdigest()

    def _add(self, part: Any, hasher: "xxhash.xxh3_64 | None" = None) -> None:
        """Take an array, or pass over what a GPU has already put in the staging buffer."""
        is_here = isinstance(part, np.ndarray)
        done = 0
        while done < part.size:
            if self._filled == self._room:
                self.flush()
            space = self._staging[self._filled : min(self._room, self._filled + part.size - done)]
            if is_here:
                space[:] = part[done : done + space.size]
            if hasher:
                hasher.update(space.data)
            self._filled, done = self._filled + space.size, done + space.size

    def pad_to(self, offset: int) -> None:
        """Add zeros up to `offset`, which is at most a page away."""
        if gap := offset - self._start - self._filled:
            self._add(_ZEROS[:gap])

    def flush(self) -> None:
        """Write what is held. Only whole pages can bypass the cache."""
        data, start = self._staging[: self._filled], self._start
        paged = self._bypass.write(data, start) if self._bypass else 0
        if paged < data.size:
            self._target.write(data[paged:], start + paged)
        self._start, self._filled, self._room = start + data.size, 0, self._staging.size


def _write_from_gpu(
    blocks: _Blocks, runs: Mapping[int, Run], write: Callable[[_Chunk, Array], None], threads: int
) -> None:
    """Stage each chunk in a pinned buffer, which the GPU's bytes are downloaded straight into."""
    from mmstore.copy.cuda_write import Outflow

    with Outflow([run.on_gpu for run in runs.values() if run.on_gpu], threads) as outflow:

        def work(chunk: _Chunk) -> None:
            start = blocks.starts[chunk.rows.start]
            placed = [(blocks.starts[row] - start, parts) for row, parts in chunk.parts.items()]
            with outflow.fetched(placed) as pinned:
                write(chunk, pinned)

        staged = {
            number: run._replace(slabs=functools.partial(outflow.slabs, run.on_gpu))
            for number, run in runs.items()
            if run.on_gpu
        }
        parallel_for(lambda: work, blocks.chunks({**runs, **staged}, CHUNK), threads)


def blocks_of(run: Run, block: int) -> Iterator[list[Any]]:
    """Yield the parts of each block of `run`."""
    parts: list[Any] = []
    done = filled = 0
    for slab in run.slabs():
        while filled + slab.size >= block:
            yield [*parts, slab[: block - filled]]
            slab = slab[block - filled :]
            parts, done, filled = [], done + block, 0
        parts.append(slab)
        filled += slab.size
    assert done + filled == run.nbytes
    if filled:
        yield parts
