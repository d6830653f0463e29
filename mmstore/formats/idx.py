"""IDX, the format of MNIST: a type, a shape and row-major data, all big-endian."""

import struct

from mmstore.contents.table import Contents
from mmstore.errors import FormatError, LayoutError, UnsupportedError
from mmstore.files.local import Readable, read_bytes
from mmstore.formats.base import Locate, lone_tensor
from mmstore.layout.desc import MAX_RANK, Desc
from mmstore.layout.dtypes import dtype_name

_DTYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}


def matches(head: bytes) -> bool:
    """Return whether a file that starts with `head` looks like this format."""
    return (
        len(head) >= 4 and head[:2] == bytes(2) and head[2] in _DTYPES and 0 < head[3] <= MAX_RANK
    )


def read_header(source: Readable) -> tuple[Desc, int]:
    """Return the array's description and where its data starts."""
    _, _, code, rank = read_bytes(source, 0, 4)
    shape = struct.unpack(f">{rank}I", read_bytes(source, 4, 4 * rank))
    try:
        return Desc(shape, _DTYPES[code]), 4 + 4 * rank
    except LayoutError as error:
        raise FormatError(f"{source.name}: invalid IDX header: {error}. Copy it again") from None


def read(source: Readable, locate: Locate) -> tuple[Contents, int]:
    """Return the array, and where the file ends."""
    return lone_tensor(source.name, *read_header(source), locate)


def new_header(desc: Desc) -> tuple[bytes, Desc]:
    """Return the header of a new file, and how that file holds `desc`."""
    codes = {dtype_name(Desc((), dtype).dtype): code for code, dtype in _DTYPES.items()}
    if (code := codes.get(dtype_name(desc.dtype))) is None:
        raise UnsupportedError(
            f"an IDX file holds {', '.join(codes)}, not {desc.dtype}; use a raw file or a store"
        )
    if not desc.shape or max(desc.shape) >= 2**32 or desc != Desc(desc.shape, desc.dtype):
        raise LayoutError(
            f"an IDX file is row-major, with at least one axis and sizes below 2**32, not {desc}; "
            "use a raw file or a store"
        )
    rank = len(desc.shape)
    return struct.pack(f">2xBB{rank}I", code, rank, *desc.shape), Desc(desc.shape, _DTYPES[code])
