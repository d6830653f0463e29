"""The CRC-32C of a bundle's blocks and payloads."""

import functools

from mmstore.files.local import Readable
from mmstore.formats.checked import read_pieces
from mmstore.layout.dtypes import Array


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
    return functools.reduce(extend, read_pieces(source, start, nbytes), crc)
