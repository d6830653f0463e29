"""Memory for which a foreign format has a check of its own."""

from collections.abc import Callable, Iterator
from typing import TypeAlias

import numpy as np

from mmstore.buffers.base import View
from mmstore.buffers.lazy import LazyBuffer
from mmstore.buffers.mapped import FileBuffer
from mmstore.contents.table import Item
from mmstore.errors import UnsupportedError
from mmstore.files.local import LocalFile, Readable
from mmstore.layout.desc import Desc
from mmstore.layout.dtypes import Array

# Says whether the checksum holds, if there is one. It reads the file, and so no private change.
Test: TypeAlias = Callable[[], bool | None]

PIECE = 512 << 10  # small enough to be summed from the L2 cache


class CheckedMapping(FileBuffer):
    """Part of a file, and its `test`."""

    __slots__ = ("_test",)

    def __init__(self, local: LocalFile, start: int, nbytes: int, test: Test) -> None:
        super().__init__(local, start, nbytes)
        self._test = test

    def check(self) -> bool | None:
        return self._test()


class CheckedDecoded(LazyBuffer):
    """Decoded bytes, and the `test` of those that they are made from."""

    def __init__(
        self, name: str, nbytes: int, mode: str, read: Callable[[Array, int], object], test: Test
    ) -> None:
        super().__init__(name, nbytes, mode, read)
        self._test = test

    def check(self) -> bool | None:
        return self._test()


def refused(file: str, desc: Desc, cause: str) -> Item:
    """Return what stands for an array that cannot be read, and raises `cause` when it is used.

    So it is listed, the rest of the file can be read, and no copy passes over it in silence.
    """

    def refuse(*_: object) -> None:
        raise UnsupportedError(cause)

    return Item(View(desc, CheckedDecoded(file, desc.nbytes, "r", refuse, refuse)))


def read_pieces(source: Readable, start: int, nbytes: int) -> Iterator[Array]:
    """Yield some bytes of `source` to be summed. Each piece is overwritten by the next."""
    scratch = np.empty(min(PIECE, nbytes), np.uint8)
    for at in range(0, nbytes, PIECE):
        source.read_into(piece := scratch[: nbytes - at], start + at)
        yield piece
