"""The encode stage: threads code blocks, hash them and write them end to end, in order."""

import functools
import itertools
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import numpy as np
import xxhash

from mmstore.contents.aliasing import Packing
from mmstore.copy.base import BaseTensor
from mmstore.copy.write import Run, blocks_of
from mmstore.kernels import codec
from mmstore.kernels.codec import BLOCK, OVERHEAD
from mmstore.layout.dtypes import Array, DType
from mmstore.system.file import File
from mmstore.system.threads import parallel_for, threads_for

_WINDOW = 48  # jobs that are in hand at a time, which bounds the memory


class Encoded(NamedTuple):
    """The stored size and the checksum of each block of a storage, and whether any needs a base."""

    sizes: list[int]
    sums: list[str]
    needs_base: list[bool]


class _Block(NamedTuple):
    """`data` is the block at `position` in the storage whose results go to `encoded`."""

    data: Array
    dtype: DType
    old: BaseTensor | None
    encoded: Encoded
    position: int


class _Appender:
    """Puts numbered pieces end to end in `file`. One that comes early is kept, so nobody waits."""

    def __init__(self, file: File, start: int) -> None:
        self._file, self._end, self._next = file, start, 0
        self._early: dict[int, Array] = {}
        self._turn = threading.Lock()

    def add(self, number: int, data: Array) -> None:
        with self._turn:
            if number != self._next:
                self._early[number] = data.copy()
                return
            ready, start = [data], self._end
            while number + len(ready) in self._early:
                ready.append(self._early.pop(number + len(ready)))
            self._next += len(ready)
            self._end += sum([piece.size for piece in ready])
        for piece in ready:
            self._file.write(piece, start)
            start += piece.size


def encode_packing(
    file: File, start: int, packing: Packing, olds: Mapping[int, BaseTensor], *, quick: bool
) -> list[Encoded]:
    """Write the storages of `packing` from `start` on, those in `olds` against their base."""
    counts = [-(-size // BLOCK) for size in packing.sizes]
    results = [Encoded([0] * n, [""] * n, [False] * n) for n in counts]
    appender = _Appender(file, start)

    def work(scratch: Array, out: Array, job: tuple[int, list[_Block]]) -> None:
        filled = 0
        for data, dtype, base, encoded, position in job[1]:
            old = base.to_code_against(scratch[: data.size], position * BLOCK) if base else None
            coded = out[filled : filled + codec.encode(data, old, dtype, out[filled:], quick=quick)]
            encoded.sizes[position] = coded.size
            encoded.sums[position] = xxhash.xxh3_64_hexdigest(coded.data)
            encoded.needs_base[position] = codec.base_checksum(coded) is not None
            filled += coded.size
        appender.add(job[0], out[:filled])

    spare: list[tuple[Array, Array]] = []  # so that each window does not fault new pages in
    lent: list[tuple[Array, Array]] = []

    def start_worker() -> Callable[[tuple[int, list[_Block]]], None]:
        try:
            buffers = spare.pop()
        except IndexError:
            buffers = np.empty(BLOCK, np.uint8), np.empty(BLOCK + OVERHEAD, np.uint8)
        lent.append(buffers)
        return functools.partial(work, *buffers)

    jobs = enumerate(_jobs(packing, olds, results))
    while window := list(itertools.islice(jobs, _WINDOW)):
        nbytes = sum([block.data.size for _, blocks in window for block in blocks])
        parallel_for(start_worker, window, threads_for(nbytes))
        spare[:], lent[:], window = lent, [], []
    return results


def _jobs(
    packing: Packing, olds: Mapping[int, BaseTensor], results: list[Encoded]
) -> Iterator[list[_Block]]:
    """Yield each large block alone, and small ones together, as many as always fit one's room."""
    job: list[_Block] = []
    room = BLOCK + OVERHEAD
    for number, storage in enumerate(packing):
        dtype = max([member.desc.dtype for member in storage.members], key=lambda d: d.itemsize)
        for position, parts in enumerate(blocks_of(Run.of(0, storage), BLOCK)):
            parts = [part for part in parts if part.size]
            data = parts[0] if len(parts) == 1 else np.concatenate(parts)
            if data.size + OVERHEAD > room:
                yield job
                job, room = [], BLOCK + OVERHEAD
            job.append(_Block(data, dtype, olds.get(number), results[number], position))
            room -= data.size + OVERHEAD
    if job:
        yield job
