"""NumPy's `.npy`: a short header and one dense array."""

import io
import tokenize

import numpy as np
from numpy.lib import format as numpy_format

from mmstore.errors import FormatError, LayoutError, UnsupportedError
from mmstore.formats.base import Locate, lone_tensor
from mmstore.layout.desc import Desc, tag_strides
from mmstore.layout.dtypes import is_extended
from mmstore.layout.tags import Tag
from mmstore.memory.contents import Contents
from mmstore.memory.images import read_bytes
from mmstore.memory.view import Readable

STREAMS = True

_MAX_HEADER = 10_000  # NumPy's own limit
# The header is a Python literal. The last two are how the parser refuses deep nesting.
_BAD_LITERAL = (
    ValueError,
    TypeError,
    LookupError,
    SyntaxError,
    tokenize.TokenError,
    MemoryError,
    RecursionError,
)


def matches(head: bytes) -> bool:
    """Return whether a file that starts with `head` looks like this format."""
    return head.startswith(numpy_format.MAGIC_PREFIX)


def read_header(source: Readable) -> tuple[Desc, int]:
    """Return the array's description and where its data starts."""
    version = read_bytes(source, 0, 8)[6]
    width = 2 if version == 1 else 4
    field = read_bytes(source, 8, width)
    length = int.from_bytes(field, "little")
    parse = (
        numpy_format.read_array_header_1_0 if version == 1 else numpy_format.read_array_header_2_0
    )
    if version not in (1, 2, 3) or length > _MAX_HEADER:
        raise FormatError(
            f"{source.name}: a .npy header of version {version} and {length:,} bytes is not "
            f"supported; the limits are version 3 and {_MAX_HEADER:,} bytes"
        )
    header = io.BytesIO(field + read_bytes(source, 8 + width, length))
    try:
        shape, fortran, dtype = parse(header)
        return Desc(shape, dtype, _fortran_strides(shape) if fortran else None), 8 + width + length
    except UnsupportedError as error:
        raise UnsupportedError(f"{source.name}: {error}") from None
    except _BAD_LITERAL as error:
        raise FormatError(f"{source.name}: invalid .npy header: {error}. Save it again") from None


def read(source: Readable, locate: Locate) -> tuple[Contents, int]:
    """Return the array, and where the file ends."""
    return lone_tensor(source.name, *read_header(source), locate)


def new_header(desc: Desc) -> tuple[bytes, Desc]:
    """Return the header of a new file, and how that file holds `desc`."""
    if is_extended(desc.dtype):
        raise UnsupportedError(f"a .npy file cannot record {desc.dtype}; use a raw file or a store")
    fortran = desc != Desc(desc.shape, desc.dtype)
    if fortran and desc != Desc(desc.shape, desc.dtype, _fortran_strides(desc.shape)):
        raise LayoutError(
            f"a .npy file is row-major or column-major, not {desc}; use a raw file or a store"
        )
    header = io.BytesIO()
    fields = {"descr": np.dtype(desc.dtype).str, "fortran_order": fortran, "shape": desc.shape}
    numpy_format.write_array_header_1_0(header, fields)
    return header.getvalue(), desc


def _fortran_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tag_strides(shape, Tag(tuple(reversed(range(len(shape)))), ()))
