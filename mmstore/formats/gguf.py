"""GGUF, the format of llama.cpp: metadata, a table of tensors, and their bytes.

The `gguf` package says what each type is, and dequantizes. Its `GGUFReader` is not used, since it
takes only a path, makes two arrays for each token of a vocabulary, and believes every count.
"""

import functools
import io
import math
import os
import re
import struct
from typing import Any, NamedTuple

import numpy as np

from mmstore.buffers.base import View
from mmstore.buffers.lazy import LazyBuffer
from mmstore.buffers.mapped import FileBuffer
from mmstore.contents.blocks import block_attrs
from mmstore.contents.scalars import scalar_node
from mmstore.contents.table import Contents, Item
from mmstore.contents.tree import MAX_DEPTH, Node, SequenceNode
from mmstore.errors import CorruptError, FormatError, LayoutError, UnsupportedError
from mmstore.files.local import LocalFile, read_bytes
from mmstore.files.stream import FileStream, check_metadata
from mmstore.formats.base import Locate, refused
from mmstore.layout.desc import MAX_RANK, Desc, Shape
from mmstore.layout.dtypes import DTYPES, Array
from mmstore.layout.ranges import round_up
from mmstore.optional import import_extra
from mmstore.system.file import File, cut_short

MAX_HEADER = 256 << 20
MAX_VALUES = 2**23  # in all the metadata; the largest vocabularies have a sixth as many
MAX_TENSORS = 2**20

_START = re.compile(rb"GGUF([\1-\x1f]\0\0\0|\0\0\0[\1-\x1f])")
_NUMBERS = {**dict(enumerate("BbHhIif?")), 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
_PLAIN = {
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    "BF16": "bfloat16",
}
_PART = re.compile(r"(.*)-\d{5}-of-\d{5}\.gguf", re.DOTALL)
_SPLIT = ("split.no", "split.count", "split.tensors.count")


class _Entry(NamedTuple):
    name: str
    shape: Shape
    code: int
    offset: int


def matches(head: bytes) -> bool:
    """Return whether a file that starts with `head` looks like this format."""
    return _START.match(head) is not None


def read(source: LocalFile, locate: Locate) -> tuple[Contents, int]:
    """Return the tensors and the metadata, of every part if it is split, and where it ends."""
    contents, end = _read_part(source, locate)
    count = contents.attrs.get("split.count", 0)
    return (contents if count in (0, 1) else _joined(source, contents)), end


def _invalid(name: str, cause: str) -> FormatError:
    return FormatError(f"{name}: invalid GGUF file: {cause}. Copy or download it again")


class _Header:
    """Reads the fields at the start of a file, in order and within the limits."""

    def __init__(self, source: LocalFile) -> None:
        self._source, self._size = source, source.size()
        self._stream = io.BufferedReader(FileStream(source), 64 << 10)
        self.position = self._values = self._allowed = 0
        self.order = "<" if self._take(8)[4] else ">"
        self._length = struct.Struct(self.order + "Q")

    def numbers(self, codes: str) -> tuple[Any, ...]:
        return struct.unpack(self.order + codes, self._take(struct.calcsize(self.order + codes)))

    def name(self) -> str:
        if not isinstance(name := self._string(), str):
            raise _invalid(self._source.name, f"the name {name[:100]!r} is not UTF-8")
        return name

    def values(self, code: int, count: int, depth: int = 0) -> list[Node]:
        self._values += count
        if self._values > MAX_VALUES or depth >= MAX_DEPTH - 1:
            limit = f"{MAX_VALUES:,} values or {MAX_DEPTH} levels"
            raise _invalid(self._source.name, f"its metadata is past the limit of {limit}")
        if code == _ARRAY:
            lists = (self.values(*self.numbers("IQ"), depth + 1) for _ in range(count))  # type: ignore[call-arg]
            return [SequenceNode("list", items) for items in lists]
        if code == _STRING:
            texts = (self._string() for _ in range(count))
            return [text if type(text) is str else scalar_node(text) for text in texts]
        if code not in _NUMBERS:
            raise _invalid(self._source.name, f"its metadata has a value of unknown type {code}")
        return list(map(scalar_node, self.numbers(f"{count}{_NUMBERS[code]}")))

    def entry(self) -> _Entry:
        name, (rank,) = self.name(), self.numbers("I")
        if rank > MAX_RANK:
            raise _invalid(self._source.name, f"tensor {name!r:.200} has {rank} axes")
        *sizes, code, offset = self.numbers(f"{rank}QIQ")
        return _Entry(name, tuple(sizes[::-1]), code, offset)  # GGML lists the fastest axis first

    def _string(self) -> str | bytes:
        data = self._take(*self._length.unpack(self._take(8)))
        try:
            return data.decode()
        except UnicodeDecodeError:  # as the tokens of some vocabularies are not
            return data

    def _take(self, nbytes: int) -> bytes:
        self.position += nbytes
        if self.position > self._allowed:
            name = self._source.name
            if self.position > self._size:
                raise cut_short(name, self._size, self.position)
            if self.position > MAX_HEADER:
                raise _invalid(name, f"its header is past the limit of {MAX_HEADER:,} bytes")
            check_metadata(name, self.position, self._source)
            self._allowed = min(self._size, self.position + (64 << 10))
        return self._stream.read(nbytes)


def _read_part(source: LocalFile, locate: Locate) -> tuple[Contents, int]:
    name, header = source.name, _Header(source)
    gguf = import_extra("gguf", "gguf", f"{name}, a GGUF file,")
    if (version := max(read_bytes(source, 4, 4))) not in (2, 3):
        raise UnsupportedError(
            f"{name} has GGUF version {version}, and mmstore reads 2 and 3. Convert the model again"
        )
    tensors, keys = header.numbers("QQ")
    if max(tensors, keys) > MAX_TENSORS:
        raise _invalid(name, f"it is past the limit of {MAX_TENSORS:,} tensors or keys")
    attrs = {header.name(): header.values(header.numbers("I")[0], 1)[0] for _ in range(keys)}
    entries = {entry.name: entry for entry in (header.entry() for _ in range(tensors))}
    if len(attrs) < keys or len(entries) < tensors:
        raise _invalid(name, "it has a key or a tensor twice")
    alignment = attrs.get("general.alignment", gguf.GGUF_DEFAULT_ALIGNMENT)
    if type(alignment) is not int or alignment < 1 or alignment.bit_count() != 1:
        raise _invalid(name, "its alignment is not a power of two")
    base, kinds = round_up(header.position, alignment), {k.value: k for k in gguf.GGML_QUANT_SIZES}
    items: dict[str, Item] = {}
    end = most = header.position
    for entry in sorted(entries.values(), key=lambda entry: (entry.offset, all(entry.shape))):
        start, title = base + entry.offset, f"tensor {entry.name!r:.200}"
        if start < end or entry.offset % alignment:
            raise _invalid(name, f"{title} overlaps another, or is not aligned")
        try:
            if (kind := kinds.get(entry.code)) is None:
                cause = (
                    f"{name}: {title} has the GGML type {entry.code}, which the installed gguf "
                    "does not know. Upgrade that package, or leave the tensor out"
                )
                items[entry.name] = refused(name, Desc(entry.shape, "uint8"), cause)
                # Its size is not known, but no type takes more than 8 bytes for a value.
                end, most = start, start + 8 * math.prod(entry.shape)
            else:
                desc, own = _described(entry, kind.name, gguf.GGML_QUANT_SIZES[kind], header.order)
                buffer = locate(start, desc.nbytes)
                if kind.name == "BF16" and header.order == ">":  # which has no big-endian dtype
                    swap = functools.partial(_read_swapped, source, start)
                    buffer = LazyBuffer(name, desc.nbytes, source.mode, swap)
                items[entry.name] = Item(View(desc, buffer), attrs=own)
                end = most = start + desc.nbytes
        except LayoutError as error:
            raise _invalid(name, f"{title}: {error}") from None
    contents = Contents({key: items[key] for key in entries}, attrs=attrs, name=name)
    # Some writers leave out the last padding.
    return contents, max(end, min(source.size(), round_up(most, alignment)))


def _described(
    entry: _Entry, kind: str, block: tuple[int, int], order: str
) -> tuple[Desc, dict[str, Node]]:
    """Return how a tensor is stored, and its attributes. A `block` has so many values and bytes."""
    if kind in _PLAIN:
        dtype, is_swapped = DTYPES[_PLAIN[kind]], order == ">" and kind != "BF16"
        return Desc(entry.shape, dtype.newbyteorder(">") if is_swapped else dtype), {}
    (*rows, length), (count, size) = entry.shape or (1,), block
    if length % count:
        raise LayoutError(f"a row of {length} is not whole {kind} blocks of {count}")
    Desc(entry.shape, "float64")  # so that its values can be described too
    attrs = block_attrs(kind, entry.shape, big_endian=order == ">")
    return Desc((*rows, length // count * size), "uint8"), attrs


def _read_swapped(source: LocalFile, start: int, out: Array, offset: int) -> None:
    odd = offset % 2
    pairs = np.empty(round_up(odd + out.size, 2), np.uint8)
    source.read_into(pairs, start + offset - odd)
    out[:] = pairs.view(np.uint16).byteswap(inplace=True).view(np.uint8)[odd : odd + out.size]


def _joined(source: LocalFile, own: Contents) -> Contents:
    """Return the model that `source` is one part of."""
    _, count, total = (own.attrs.get(key) for key in _SPLIT)
    if type(count) is not int or not 0 < count < 2**16:
        raise _invalid(source.name, "its number of parts is not one")
    # The name as it was given comes first, since the hub's cache links it to a blob.
    paths = (source.name, source.file.path) if source.file.path else ()
    found = next((m for p in paths if (m := _PART.fullmatch(p)) and source.file.is_at(p)), None)
    if found is None:
        raise UnsupportedError(
            f"{source.name} is one of the {count} parts of a split GGUF model. Put them all in one "
            f"local directory, as NAME-00001-of-{count:05}.gguf and so on, and pass that path"
        )
    items: dict[str, Item] = {}
    attrs: dict[str, Node] = {}
    for number in range(count):
        part, path = own, f"{found[1]}-{number + 1:05}-of-{count:05}.gguf"
        if path != found[0]:
            if not os.path.isfile(path):
                raise CorruptError(f"{path!r}, a part of the model, is missing. Download it")
            local = LocalFile(File.open_regular(path), source.mode)
            if not matches(read_bytes(local, 0, 8)):
                raise _invalid(path, "it does not start as one")
            part, end = _read_part(local, functools.partial(FileBuffer, local))
            if local.size() < end:
                raise cut_short(path, local.size(), end)
            local.drop_descriptor()  # there may be more parts than a process has descriptors
        is_in_place = [part.attrs.get(key) for key in _SPLIT] == [number, count, total]
        if not is_in_place or items.keys() & part.items.keys():
            raise FormatError(
                f"{path} is not part {number + 1} of the same model as {source.name}. "
                "Download the parts of one revision"
            )
        items.update(part.items)
        attrs = {**part.attrs, **attrs}
    if len(items) != total:
        raise _invalid(source.name, f"its parts have {len(items)} tensors, not {total}")
    attrs = {key: node for key, node in attrs.items() if key not in _SPLIT}
    return Contents(items, attrs=attrs, name=source.name)
