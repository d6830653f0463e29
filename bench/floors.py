"""The bare steps that each kind of save or load cannot do without, with no library around them."""

import functools
import mmap
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import xxhash

import mmstore as mm
from bench import disk
from bench.turns import Turn, touch
from mmstore.kernels.cpu.bypass import bypassing_copy
from mmstore.kernels.cpu.checksum import streamed_hash

UNVERIFIED = "floor, unverified"
_PIECE, _LARGE_PAGE, _BLOCK = 512 << 10, 2 << 20, 4 << 20


class Floors:
    """Each method gives the turns for one row: the machine's `limit`, and the work's `floor`."""

    def __init__(self, writer: disk.Direct, reader: disk.Direct, pool: ThreadPoolExecutor, n: int):
        self._writer, self._reader, self._pool, self._threads = writer, reader, pool, n
        self._path = writer.path

    def unsynced(self, nbytes: int) -> list[Turn]:
        def repeat(size: int, descriptor: int) -> None:
            for at in range(0, nbytes, size):
                os.pwrite(descriptor, pieces[0, : min(size, nbytes - at)], at)

        def stage(size: int, descriptor: int) -> None:
            _write_staged(self._pool, source, pieces[:, :size], descriptor)

        def hash_beside(descriptor: int) -> None:
            hashed = self._pool.submit(xxhash.xxh3_64_digest, source)
            for at in range(0, nbytes, _BLOCK):
                os.pwrite(descriptor, source[at : at + _BLOCK], at)
            hashed.result()

        def turn(name: str, way: str, fill: Callable[[int], None]) -> Turn:
            def write() -> None:
                with open(path, "wb", 0) as file:
                    os.posix_fallocate(file.fileno(), 0, nbytes)
                    fill(file.fileno())

            return Turn(name, way, write, lambda: (write(), remove()), lambda _: remove())

        remove = functools.partial(disk.remove, path := self._path.with_name("floor"))
        source, pieces = np.ones(nbytes, np.uint8), np.ones((self._threads, _BLOCK), np.uint8)
        return [
            *(
                turn("limit", f"the same {size >> 10} KiB again", functools.partial(repeat, size))
                for size in (_PIECE // 2, _LARGE_PAGE)
            ),
            *(
                turn(
                    "floor", f"each thread stages {size >> 10} KiB", functools.partial(stage, size)
                )
                for size in (_PIECE, _LARGE_PAGE)
            ),
            turn("floor", "one thread writes while another hashes", hash_beside),
        ]

    def durable(self, nbytes: int) -> list[Turn]:
        def replace(slots: np.ndarray) -> None:
            # A direct write needs aligned memory, which a tensor's is not.
            direct = os.O_WRONLY | os.O_DIRECT
            with (
                open(os.open(self._path, direct | os.O_CREAT), "wb", 0) as file,
                ThreadPoolExecutor(len(slots)) as pool,
            ):
                os.posix_fallocate(file.fileno(), 0, source.size)
                _write_staged(pool, source, slots, file.fileno())
                os.fsync(file.fileno())
            self._path.rename(renamed)
            disk.fsync(renamed.parent)

        writer, renamed = self._writer, self._path.with_name("floor")
        words = (nbytes + -nbytes % mmap.PAGESIZE) // 8
        source = np.random.default_rng(0).bit_generator.random_raw(words).view(np.uint8)
        around = (lambda: disk.remove(self._path), lambda _: renamed.rename(self._path))
        way = "{} threads copy, hash and write directly; a rename, and a sync of the directory"
        slots = _paged(8 * _BLOCK).reshape(-1, _BLOCK)
        return [Turn("limit", str(writer), lambda: writer.write(nbytes), around[0])] + [
            Turn("floor", way.format(n), functools.partial(replace, slots[:n]), *around)
            for n in (4, 8)
        ]

    def uncached(self, nbytes: int) -> list[Turn]:
        def load(depth: int) -> np.ndarray:
            def take(at: int) -> None:
                os.preadv(file.fileno(), [block := kept[at : at + _BLOCK]], at)
                xxhash.xxh3_64_digest(block)

            kept, direct = _paged(nbytes), os.O_RDONLY | os.O_DIRECT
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
        def load(copy: Callable[[np.ndarray, np.ndarray], object], verify: bool) -> None:
            with open(self._path, "rb") as file:
                mapping = mmap.mmap(file.fileno(), nbytes, mmap.MAP_PRIVATE, mmap.PROT_READ)
            sources = np.array_split(np.frombuffer(mapping, np.uint8), self._threads)
            if verify:
                list(self._pool.map(_quickest_hash, sources))
            list(self._pool.map(copy, targets, sources))

        disk.remove(self._path)
        self._writer.write(nbytes + -nbytes % mmap.PAGESIZE)
        disk.cache(self._path)
        targets = np.array_split(_new(nbytes), self._threads)
        load(_bypassing_copy, True)  # which compiles the code, and makes the target's pages
        copies = {"memcpy": np.copyto, "a copy that bypasses the cache": _bypassing_copy}
        return [
            Turn(name, f"map the file, {first}{way}", functools.partial(load, copy, bool(first)))
            for name, first in ((UNVERIFIED, ""), ("floor", "XXH3, then "))
            for way, copy in copies.items()
        ]


def _write_staged(
    pool: ThreadPoolExecutor, source: np.ndarray, slots: np.ndarray, descriptor: int
) -> None:
    """Copy, hash and write `source`, with a thread for each row of `slots`."""

    def work(slot: np.ndarray) -> None:
        for at in starts:
            (held := slot[: source.size - at])[:] = source[at : at + slot.size]
            xxhash.xxh3_64_digest(held)
            os.pwrite(descriptor, held, at)

    starts = iter(range(0, source.size, slots.shape[1]))
    list(pool.map(work, slots))


def _quickest_hash(data: np.ndarray) -> int:
    quick = streamed_hash() if data.size >= _PIECE else None
    return quick(data.ctypes.data, data.size) if quick else xxhash.xxh3_64_intdigest(data)


def _bypassing_copy(target: np.ndarray, source: np.ndarray) -> None:
    bypassing_copy()(target.ctypes.data, source.ctypes.data, source.size)


def _new(nbytes: int) -> np.ndarray:
    return mm.zeros(mm.Desc(nbytes, "uint8")).numpy()


def _paged(nbytes: int) -> np.ndarray:
    memory = mmap.mmap(-1, nbytes + -nbytes % mmap.PAGESIZE, mmap.MAP_PRIVATE)
    memory.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(memory, np.uint8)
