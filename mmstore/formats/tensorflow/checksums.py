"""The CRC-32C of a bundle's blocks and payloads, and mapped memory that can check it."""

from collections.abc import Callable

import numpy as np

from mmstore.layout.dtypes import Array
from mmstore.memory.images import Image, ImageMemory
from mmstore.memory.view import Readable

PIECE = 512 << 10  # small enough to be summed from the L2 cache


def extend(crc: int, data: bytes | Array) -> int:
    """Return the CRC of what gave `crc`, followed by `data`."""
    import google_crc32c  # not at the top, where telling formats apart would pay for it

    # Every release takes bytes and contiguous arrays; older ones refuse a memoryview or bytearray.
    return int(google_crc32c.extend(crc, data))


def masked(crc: int) -> int:
    """Return a CRC as files store it, scrambled so that bytes which hold CRCs still sum well."""
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def extend_from(crc: int, source: Readable, start: int, nbytes: int) -> int:
    """Like `extend`, for bytes that are streamed from a file."""
    scratch = np.empty(min(PIECE, nbytes), np.uint8)
    for at in range(0, nbytes, PIECE):
        piece = scratch[: nbytes - at]
        source.read_into(piece, start + at)
        crc = extend(crc, piece)
    return crc


class Checked(ImageMemory):
    """Part of a data file, and a test of it. The test reads the file, and so no private change."""

    __slots__ = ("_is_intact",)

    def __init__(
        self, image: Image, start: int, nbytes: int, is_intact: Callable[[], bool]
    ) -> None:
        super().__init__(image, start, nbytes)
        self._is_intact = is_intact

    def check(self) -> bool:
        return self._is_intact()
