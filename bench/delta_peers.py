"""Other ways to compress weights and their changes, each to a file and back.

A peer is given all the weights as one array of integers, so it pays nothing for names, and none
computes a checksum. Each has a thread for every core.
"""

import importlib.util
import itertools
import struct
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import zstandard

from bench.disk import CORES

_LENGTH = struct.Struct("<Q")


class Peer(NamedTuple):
    """`pack(new, old)` may spoil `new`. `unpack(data, old)` returns the piece, or patches `old`."""

    pack: Callable[[np.ndarray, Any], Any]
    unpack: Callable[[memoryview, Any], Any]
    pieces: tuple[int, ...] = (1 << 20,)  # the sizes in bytes to try
    has_threads: bool = False

    def write(self, new: np.ndarray, old: np.ndarray | None, piece: int, path: Path) -> None:
        with open(path, "wb") as file:
            for data in self._map(self.pack, _cut(new, piece), _cut(old, piece)):
                file.writelines([_LENGTH.pack(len(data)), data])

    def read(self, path: Path, old: np.ndarray | None, piece: int) -> list[Any]:
        data, at, parts = memoryview(np.memmap(path, mode="c")), 0, []
        while at < len(data):
            start = at + _LENGTH.size
            at = start + _LENGTH.unpack_from(data, at)[0]
            parts.append(data[start:at])
        return list(self._map(self.unpack, parts, _cut(old, piece)))

    def _map(self, work: Callable[..., Any], *arguments: Iterable[Any]) -> Iterable[Any]:
        with ThreadPoolExecutor(CORES) as pool:
            yield from (map if self.has_threads else pool.map)(work, *arguments)


def has_zipnn() -> bool:
    return importlib.util.find_spec("zipnn") is not None


def whole(dtype: str) -> dict[str, Peer]:
    """Return the peers that need no base."""
    peers = {
        "zstd 1": Peer(
            lambda new, _: zstandard.compress(new, 1), lambda data, _: zstandard.decompress(data)
        )
    }
    if has_zipnn():
        from zipnn import ZipNN

        zipnn = ZipNN(bytearray_dtype=dtype, threads=CORES)
        peers["ZipNN"] = Peer(
            lambda new, _: zipnn.compress(new.view(np.uint8).data),
            lambda data, _: zipnn.decompress(data),
            pieces=(4 << 20, 16 << 20, 1 << 30),
            has_threads=True,
        )
    return peers


def deltas(dtype: str) -> dict[str, Peer]:
    """Return the peers that patch a base."""
    peers = {f"XOR and {name}": _on_the_xor(peer) for name, peer in whole(dtype).items()}
    return {"Indices and values": Peer(_pick, _scatter), **peers}


def _on_the_xor(peer: Peer) -> Peer:
    def unpack(data: memoryview, old: np.ndarray) -> np.ndarray:
        return np.bitwise_xor(old, np.frombuffer(peer.unpack(data, None), old.dtype), out=old)

    return peer._replace(
        pack=lambda new, old: peer.pack(np.bitwise_xor(new, old, out=new), None), unpack=unpack
    )


def _pick(new: np.ndarray, old: np.ndarray) -> bytes:
    indices = np.flatnonzero(new != old)
    return indices.astype(np.int32).tobytes() + new[indices].tobytes()


def _scatter(data: memoryview, old: np.ndarray) -> np.ndarray:
    count = len(data) // (4 + old.itemsize)
    old[np.frombuffer(data, np.int32, count)] = np.frombuffer(data, old.dtype, offset=4 * count)
    return old


def _cut(words: np.ndarray | None, piece: int) -> Iterable[np.ndarray | None]:
    if words is None:
        return itertools.repeat(None)
    step = piece // words.itemsize
    return [words[at : at + step] for at in range(0, len(words), step)]
