"""The bare steps that each kind of save or load cannot do without, with no library around them."""

import functools
import mmap
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import xxhash

import mmstore as mm
from bench import disk
from bench.repack_peers import with_memcpy
from bench.turns import Turn, touch

UNVERIFIED = "floor, unverified"
_PIECE, _BLOCK = 256 << 10, 4 << 20


class Floors:
    """Each method gives the turns for one row: the machine's `limit`, and the work's `floor`."""

    def __init__(self, writer: disk.Direct, reader: disk.Direct, pool: ThreadPoolExecutor, n: int):
        self._writer, self._reader, self._pool, self._threads = writer, reader, pool, n
        self._path = writer.path

    def unsynced(self, nbytes: int) -> list[Turn]:
        def write() -> None:
            with open(path, "wb", 0) as file:
                os.posix_fallocate(file.fileno(), 0, nbytes)
                for at in range(0, nbytes, _PIECE):
                    file.write(piece[: nbytes - at])

        def rehearse() -> None:
            write()
            disk.remove(path)

        path, piece = self._path.with_name("floor"), np.ones(_PIECE, np.uint8)
        way = "writes to the page cache from the CPU's cache"
        return [Turn("floor", way, write, rehearse, lambda _: disk.remove(path))]

    def durable(self, nbytes: int) -> list[Turn]:
        def replace() -> None:
            writer.write(nbytes)
            writer.path.rename(renamed)
            disk.fsync(renamed.parent)

        writer, renamed = self._writer, self._path.with_name("floor")
        around = (lambda: disk.remove(writer.path), lambda _: renamed.rename(writer.path))
        return [
            Turn("limit", str(writer), lambda: writer.write(nbytes), around[0]),
            Turn("floor", "the same, a rename and a sync of the directory", replace, *around),
        ]

    def uncached(self, nbytes: int) -> list[Turn]:
        def load(depth: int) -> np.ndarray:
            def take(at: int) -> None:
                os.preadv(file.fileno(), [block := kept[at : at + _BLOCK]], at)
                xxhash.xxh3_64_digest(block)

            memory = mmap.mmap(-1, nbytes + -nbytes % mmap.PAGESIZE, mmap.MAP_PRIVATE)
            memory.madvise(mmap.MADV_HUGEPAGE)
            kept, direct = np.frombuffer(memory, np.uint8), os.O_RDONLY | os.O_DIRECT
            with (
                open(os.open(self._path, direct), "rb", 0) as file,
                ThreadPoolExecutor(depth) as pool,
            ):
                list(pool.map(take, range(0, nbytes, _BLOCK)))
            return kept

        reader, way = self._reader, "direct reads into new memory at depth {}, and XXH3"
        disk.remove(self._path)
        self._writer.write(nbytes)
        return [Turn("limit", str(reader), lambda: reader.read(nbytes))] + [
            Turn("floor", way.format(n), functools.partial(load, n), lambda: touch(2 * nbytes))
            for n in (4, 8)
        ]

    def new(self, nbytes: int) -> list[Turn]:
        return []  # its time goes to page faults, whose cost depends on who allocates and how

    def into(self, nbytes: int) -> list[Turn]:
        def check_and_copy() -> None:
            list(self._pool.map(xxhash.xxh3_64_digest, self._shares(source)))
            copy()

        source = _new(nbytes)
        copy = with_memcpy(source, _new(nbytes), self._pool, self._threads)
        copy()  # the target's pages are made at their first write
        return [
            Turn("floor", "XXH3, then memcpy", check_and_copy),
            Turn(UNVERIFIED, "memcpy", copy),
        ]

    def _shares(self, data: np.ndarray) -> list[np.ndarray]:
        return np.array_split(data, self._threads)


def _new(nbytes: int) -> np.ndarray:
    return mm.zeros(mm.Desc(nbytes, "uint8")).numpy()
