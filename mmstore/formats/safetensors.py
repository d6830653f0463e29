"""safetensors: a length, a JSON table, and row-major little-endian data with no gaps."""

import dataclasses
import functools
import math
import operator
import re
from collections.abc import Iterable
from contextlib import suppress
from typing import Annotated, TypeAlias

import msgspec

from mmstore.buffers.base import View
from mmstore.buffers.mapped import FileBuffer
from mmstore.contents.table import FLAT, Contents, Item
from mmstore.contents.tree import references
from mmstore.copy.write import write_in_order
from mmstore.errors import FormatError, LayoutError, UnsupportedError
from mmstore.files.local import Readable, Writable, read_bytes
from mmstore.files.stream import Stream, check_metadata, spool
from mmstore.formats.base import LEAVE_OUT, Locate, lazy_items, refused, row_major
from mmstore.formats.metadata import apply_extras, encode_extras, has_ties, is_extras
from mmstore.formats.subbyte import packed_bytes, unpacked
from mmstore.layout.desc import MAX_BYTES, MAX_RANK, Desc, Shape
from mmstore.layout.dtypes import dtype_name, is_opaque
from mmstore.layout.ranges import CACHE_LINE

_MAX_HEADER = 100_000_000  # the format's own limit
_MAX_INLINE = 16 << 20
_METADATA_KEY, EXTRAS_KEY = "__metadata__", "mmstore"
_UNPAIRED_KEY = "mmstore.unpaired"  # lists the F4 tensors that were saved with one value a byte
_NAMES = {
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
# The table counts their values, which fill whole bytes together.
_SUB_BYTE = {"F4": "float4_e2m1fn", "F6_E2M3": "float6_e2m3fn", "F6_E3M2": "float6_e3m2fn"}
_BITS = {code: int(code[1]) for code in _SUB_BYTE}
_PAIRS = "float4_e2m1fn_x2"  # F4 as torch has it, which can be mapped
_CODES = {_PAIRS: "F4", **{name: code for code, name in (_NAMES | _SUB_BYTE).items()}}
# From the digits in each code, since ml_dtypes is slow to import.
_WIDTHS = {code: int(re.sub(r"^\D+|_.*", "", code) or 8) // 8 for code in _NAMES}

# Each tensor's bytes, the row-major form to write them in, and its dtype and shape in the table.
Tensors: TypeAlias = dict[str, tuple[View, Desc, str, Shape]]
_Size = Annotated[int, msgspec.Meta(ge=0, le=MAX_BYTES)]


class _Entry(msgspec.Struct, gc=False):
    dtype: str
    shape: Annotated[tuple[_Size, ...], msgspec.Meta(max_length=MAX_RANK)]
    data_offsets: tuple[int, int]


_TABLE = msgspec.json.Decoder(dict[str, msgspec.Raw])
_ENTRIES = msgspec.json.Decoder(dict[str, _Entry])
_ENTRY = msgspec.json.Decoder(_Entry)
_METADATA = msgspec.json.Decoder(dict[str, str] | None)
_NAME_SET = msgspec.json.Decoder(frozenset[str])
_BAD_JSON = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)
_LEADING_METADATA = re.compile(rb'\{"__metadata__":(\{(?:"(?:[^"\\]++|\\.)*+"|[^"}])*+\}),(?=")')
_OFFSETS = operator.attrgetter("data_offsets")


def matches(head: bytes) -> bool:
    """Return whether a file that starts with `head` looks like this format."""
    return head[4:8] == bytes(4) and head[8:].lstrip().startswith(b"{")


def read(source: Readable, locate: Locate) -> tuple[Contents, int]:
    """Return the tensors, with the metadata as attributes, and where the file ends."""
    file = source.name
    length = int.from_bytes(read_bytes(source, 0, 8), "little")
    if length > _MAX_HEADER:
        raise _invalid(file, f"its header of {length:,} bytes is past the limit of {_MAX_HEADER:,}")
    header = read_bytes(source, 8, length)
    check_metadata(file, length, source)  # only now has a pipe of gzip given all that holds it
    entries, metadata = _parse(header, file)
    start, nbytes = 8 + length, _checked_size(entries, file)
    extras = metadata.pop(EXTRAS_KEY) if is_extras(metadata.get(EXTRAS_KEY, "")) else None
    unpaired, mode = _unpaired(metadata, file), getattr(source, "mode", "r")

    def is_decoded(name: str) -> bool:
        entry = entries[name]
        if entry.dtype == "F4":
            return name in unpaired or entry.shape[-1] % 2 == 1
        return entry.dtype in _SUB_BYTE

    # Ties have to be compared, and a decoder reads out of order.
    if isinstance(source, Stream) and (has_ties(extras or "") or any(map(is_decoded, entries))):
        source = spool(source, bytes(start), start + nbytes)
        locate = functools.partial(FileBuffer, source)

    def item(name: str) -> Item:
        entry = entries[name]
        code, shape, at = entry.dtype, entry.shape, start + entry.data_offsets[0]
        try:
            if code in _NAMES:
                desc = _desc(shape, code)
            elif code not in _SUB_BYTE:
                return _unknown(file, name, entry)
            elif is_decoded(name):
                return Item(unpacked(source, at, Desc(shape, _SUB_BYTE[code]), _BITS[code], mode))
            else:
                desc = Desc((*shape[:-1], shape[-1] // 2), _PAIRS)
        except LayoutError as error:
            raise _invalid(file, f"tensor {name!r}: {error}") from None
        return Item(View(desc, locate(at, desc.nbytes)))

    contents = Contents(lazy_items(entries, item), FLAT, metadata, file)
    if extras:
        contents = apply_extras(contents, extras, mode=mode)
    return contents, start + nbytes


def write(contents: Contents, target: Writable, *, direct: bool = False) -> None:
    """Write every name with its own row-major bytes, as the library requires of ties too."""
    tensors, inline = listed(contents, target.name)
    write_table(target, tensors, _metadata(contents, inline), direct=direct)


def listed(contents: Contents, file: str) -> tuple[Tensors, dict[str, Desc]]:
    """Return what goes in the table and what in the metadata, or raise if `file` cannot hold it."""
    descs = {name: row_major(item) for name, item in contents.items.items()}
    inline = _unlisted(contents, descs)
    descs = {name: desc for name, desc in descs.items() if name not in inline}
    if _METADATA_KEY in descs:
        raise UnsupportedError(f"{file}: safetensors reserves {_METADATA_KEY!r}; rename it")
    tensors: Tensors = {}
    for name, desc in descs.items():
        view, code = contents.items[name].view, _CODES.get(dtype_name(desc.dtype))
        if code is None:
            raise UnsupportedError(
                f"{file}: tensor {name!r} has dtype {dtype_name(desc.dtype)}, which safetensors "
                "lacks. Cast it, or use the native format"
            )
        if code in _SUB_BYTE:
            tensors[name] = _packed(view, desc, code, f"{file}: tensor {name!r}")
        else:
            tensors[name] = view, desc, code, desc.shape
    return tensors, inline


def _packed(view: View, desc: Desc, code: str, title: str) -> tuple[View, Desc, str, Shape]:
    shape = desc.shape
    if is_opaque(desc.dtype) and shape:
        return view, desc, code, (*shape[:-1], 2 * shape[-1])
    if desc.nbytes * _BITS[code] % 8:
        raise UnsupportedError(
            f"{title} is {desc}, and safetensors holds {code} only as an array whose values fill "
            "whole bytes. Reshape or pad it, or use the native format"
        )
    view = packed_bytes(view, desc, _BITS[code], title)
    return view, view.desc, code, shape


def text_attrs(contents: Contents) -> dict[str, str]:
    """Return the attributes that can be metadata as they are."""
    own = EXTRAS_KEY, _UNPAIRED_KEY
    return {k: v for k, v in contents.attrs.items() if isinstance(v, str) and k not in own}


def write_table(
    target: Writable, tensors: Tensors, metadata: dict[str, str], *, direct: bool
) -> None:
    """Write one file of some of the tensors that `listed` gives."""
    # With the widest types first, every tensor is aligned although there are no gaps.
    order = sorted(tensors, key=lambda name: -tensors[name][1].dtype.itemsize)
    entries, unpaired, end = {}, [], 0
    for name in order:
        _, desc, code, shape = tensors[name]
        start, end = end, end + desc.nbytes
        entries[name] = _Entry(code, shape, (start, end))
        if code == "F4" and not (is_opaque(desc.dtype) or shape[-1] % 2):
            unpaired.append(name)
    if unpaired:
        metadata = {**metadata, _UNPAIRED_KEY: msgspec.json.encode(unpaired).decode()}
    table = {**({_METADATA_KEY: metadata} if metadata else {}), **{n: entries[n] for n in tensors}}
    header = msgspec.json.encode(table)
    header += b" " * (-(8 + len(header)) % CACHE_LINE)
    if len(header) > _MAX_HEADER:
        raise UnsupportedError(
            f"{target.name}: the names, structure and attributes take {len(header):,} bytes, past "
            f"safetensors' limit of {_MAX_HEADER:,}. Keep large values in arrays"
        )
    header = len(header).to_bytes(8, "little") + header
    write_in_order(target, header, [tensors[name][:2] for name in order], direct=direct)


def _unlisted(contents: Contents, descs: dict[str, Desc]) -> dict[str, Desc]:
    """Return what a module holds outside its state dict, if that is small enough for the header.

    In the table, a buffer that is not persistent would make `load_state_dict` refuse the file.
    """
    state = set(references(contents.whole_structure(), recipes=False))
    unlisted = {name: desc for name, desc in descs.items() if name not in state}
    return unlisted if sum([desc.nbytes for desc in unlisted.values()]) <= _MAX_INLINE else {}


def _metadata(contents: Contents, inline: dict[str, Desc]) -> dict[str, str]:
    """Return the attributes that are text as they are, and all else under one key."""
    plain = text_attrs(contents)
    rest = dataclasses.replace(
        contents, attrs={k: v for k, v in contents.attrs.items() if k not in plain}
    )
    # transformers 4 refuses metadata that does not say this.
    added = {} if "format" in plain else {"format": "pt"}
    extras = encode_extras(rest, ordered=True, added=list(added), inline=inline)
    return plain if extras is None else {**added, **plain, EXTRAS_KEY: extras}


def _parse(header: bytes, file: str) -> tuple[dict[str, _Entry], dict[str, str]]:
    # As the library writes it, with any metadata first, the table is decoded in one call.
    with suppress(*_BAD_JSON):
        lead = _LEADING_METADATA.match(header)
        entries = _ENTRIES.decode(b"{" + header[lead.end() :] if lead else header)
        if _METADATA_KEY not in entries:
            return entries, (lead and _METADATA.decode(lead[1])) or {}
    try:
        table = _TABLE.decode(header)
        metadata = _METADATA.decode(table.pop(_METADATA_KEY, b"null"))
    except _BAD_JSON as error:
        raise _invalid(file, str(error)) from None
    entries = {}
    try:
        entries.update(zip(table, map(_ENTRY.decode, table.values()), strict=True))
    except _BAD_JSON as error:
        raise _invalid(file, f"tensor {list(table)[len(entries)]!r}: {error}") from None
    return entries, metadata or {}


def _unpaired(metadata: dict[str, str], file: str) -> frozenset[str]:
    """Take the list of `_UNPAIRED_KEY` out of `metadata`."""
    try:
        return _NAME_SET.decode(metadata.pop(_UNPAIRED_KEY, "[]"))
    except _BAD_JSON as error:
        raise _invalid(file, f"metadata {_UNPAIRED_KEY!r}: {error}") from None


def _checked_size(entries: dict[str, _Entry], file: str) -> int:
    """Return the length of the data, having checked that the tensors fill it exactly."""
    end, wrong = _walk(entries.values())
    if wrong:  # the table is usually in the order of the data, but need not be
        end, wrong = _walk(sorted(entries.values(), key=_OFFSETS))
    if wrong is None:
        return end
    name = next(name for name, entry in entries.items() if entry is wrong)
    if (size := _size(wrong)) is None:
        raise _invalid(file, f"the {wrong.dtype} values of tensor {name!r} end inside a byte")
    place = [end, end + size]
    raise _invalid(
        file,
        f"tensor {name!r} is at {list(wrong.data_offsets)}, "
        f"but its shape and its neighbours put it at {place}",
    )


def _walk(entries: Iterable[_Entry]) -> tuple[int, _Entry | None]:
    """Return how far the tensors follow each other, and the first that does not."""
    end, prod, widths = 0, math.prod, _WIDTHS
    for entry in entries:
        start, stop = entry.data_offsets
        size = prod(entry.shape) * widths[entry.dtype] if entry.dtype in widths else _size(entry)
        if stop - start != size or start != end:
            return end, entry
        end = stop
    return end, None


def _size(entry: _Entry) -> int | None:
    """Return the bytes that a tensor must have. One of an unknown dtype is taken at its word."""
    if entry.dtype in _BITS:
        size, rest = divmod(math.prod(entry.shape) * _BITS[entry.dtype], 8)
        return None if rest else size
    if entry.dtype in _WIDTHS:
        return math.prod(entry.shape) * _WIDTHS[entry.dtype]
    return min(max(0, entry.data_offsets[1] - entry.data_offsets[0]), MAX_BYTES)


def _unknown(file: str, name: str, entry: _Entry) -> Item:
    cause = (
        f"{file}: tensor {name!r} has dtype {entry.dtype[:80]!r}, which is not supported, and "
        f"shape {entry.shape}. {LEAVE_OUT}"
    )
    return refused(file, Desc(_size(entry) or 0, "uint8"), cause)


@functools.lru_cache(4096)
def _desc(shape: tuple[int, ...], code: str) -> Desc:
    return Desc(shape, _NAMES[code])


def _invalid(file: str, cause: str) -> FormatError:
    return FormatError(f"{file}: invalid safetensors file: {cause}. Download it again")
