"""safetensors: a length, a JSON table, and row-major little-endian data with no gaps."""

import struct

import msgspec

from mmstore.errors import FormatError, UnsupportedError
from mmstore.formats.base import Locate
from mmstore.layout.desc import Desc
from mmstore.memory.contents import Contents, Item
from mmstore.memory.images import read_bytes
from mmstore.memory.view import Readable, View

STREAMS = True

_MAX_HEADER = 100_000_000  # the format's own limit
_DTYPES = {
    "BOOL": "bool",
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "BF16": "bfloat16",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
}


class _Entry(msgspec.Struct, gc=False):
    dtype: str
    shape: tuple[int, ...]
    data_offsets: tuple[int, int]


_TABLE = msgspec.json.Decoder(dict[str, msgspec.Raw])
_ENTRY = msgspec.json.Decoder(_Entry)
_METADATA = msgspec.json.Decoder(dict[str, str] | None)
_BAD_JSON = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)


def matches(head: bytes) -> bool:
    """Return whether a file that starts with `head` looks like this format."""
    return head[4:8] == bytes(4) and head[8:].lstrip().startswith(b"{")


def read(source: Readable, locate: Locate) -> tuple[Contents, int]:
    """Return the tensors, with the metadata as attributes, and where the file ends."""

    def refuse(cause: str) -> FormatError:
        return FormatError(f"{source.name}: invalid safetensors file: {cause}. Download it again")

    (length,) = struct.unpack("<Q", read_bytes(source, 0, 8))
    if length > _MAX_HEADER:
        raise refuse(f"its header of {length:,} bytes is past the limit of {_MAX_HEADER:,}")
    try:
        table = _TABLE.decode(read_bytes(source, 8, length))
        metadata = _METADATA.decode(table.pop("__metadata__", b"null"))
    except _BAD_JSON as error:
        raise refuse(str(error)) from None
    entries = {}
    for name, text in table.items():
        try:
            entries[name] = _ENTRY.decode(text)
        except _BAD_JSON as error:
            raise refuse(f"tensor {name!r}: {error}") from None
    items, end = {}, 0
    descs: dict[object, Desc] = {}
    for name, entry in sorted(entries.items(), key=lambda pair: pair[1].data_offsets):
        if entry.dtype not in _DTYPES:
            raise UnsupportedError(
                f"{source.name}: tensor {name!r} has dtype {entry.dtype!r}, which is not supported"
            )
        try:
            key = entry.shape, _DTYPES[entry.dtype]
            desc = descs.get(key) or descs.setdefault(key, Desc(*key))
        except ValueError as error:
            raise refuse(f"tensor {name!r}: {error}") from None
        if entry.data_offsets != (end, end + desc.nbytes):
            raise refuse(
                f"tensor {name!r} is at {list(entry.data_offsets)}, "
                f"but its shape and its neighbours put it at {[end, end + desc.nbytes]}"
            )
        items[name] = Item(View(desc, locate(8 + length + end, desc.nbytes)))
        end += desc.nbytes
    ordered = {name: items[name] for name in entries}
    return Contents(ordered, attrs=metadata or {}, name=source.name), 8 + length + end
