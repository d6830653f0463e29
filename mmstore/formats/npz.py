"""NumPy's `.npz`: a zip archive of `.npy` files. Those that are not compressed are mapped.

An array of text is read as a `str`, `bytes`, or nested lists of them. Any other file is its bytes.
"""

import dataclasses
import io
import itertools
import math
import re
import struct
import zipfile
from collections.abc import Container, Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import msgspec
import numpy as np

from mmstore.buffers.base import View
from mmstore.contents.encoder import Encoder
from mmstore.contents.scalars import Scalar
from mmstore.contents.table import Contents, Item
from mmstore.contents.tree import MappingNode, Node, TensorRef, decode, is_mapping
from mmstore.copy.slabs import slabs_as
from mmstore.errors import FormatError, UnsupportedError
from mmstore.files.local import LocalFile, Writable, read_bytes
from mmstore.files.stream import check_metadata
from mmstore.formats import npy
from mmstore.formats.base import PIECE, Locate, lazy_items, refused, strings_of
from mmstore.formats.gzip import RecordWalk
from mmstore.formats.metadata import (
    ARRAY_ELSEWHERE,
    ELSEWHERE,
    apply_extras,
    array_members,
    encode_extras,
    is_extras,
)
from mmstore.formats.zip import Archive, Member
from mmstore.layout.desc import Desc, Shape
from mmstore.layout.dtypes import DType, as_dtype, is_extended
from mmstore.layout.ranges import CACHE_LINE
from mmstore.native.records import MAX_MANIFEST
from mmstore.system.file import Bytes, File

# The extras go in the archive's comment, where NumPy does not see them, unless they are too long.
_EXTRAS = "__mmstore__.json"
_TRUE_NAME = b"mmstore:"  # starts the comment of a member that could not be called by its name
_MAX_FIELD = 0xFFFF  # bytes in a comment or a name
_MAX_PATH = 4096
_UNIX = 3  # zip's number for the system that made an entry
# Where an underscore keeps a member inside the directory that the archive is unpacked in.
_OUTSIDE = re.compile(r"\A(?=[/\\]|[A-Za-z]:[/\\])|(?<![^/\\])(?=\.\.(?:[/\\]|\Z))")
_EMPTY = b"PK\x05\x06" + bytes(16)
_LOCAL_HEADER = 30 + 20  # with the field that zip64 adds
_PADDED = b"\x35\xd9"  # the number of the field that Android's zipalign pads with
MAX_TEXT = 16 << 20  # bytes in one file, since they all become Python values when it is opened
# The attribute that has the dtype and shape of each array whose value does not tell them, and
# `None` for each member that is no array.
FORMS = "npz_members"
_PLAIN_KINDS = "SUMm"  # of the arrays that are values, and that NumPy reads with no pickle


def matches(head: bytes) -> bool:
    """Return whether `head` starts a zip archive that is empty or begins with a `.npy` file."""
    name = head[30 : 30 + int.from_bytes(head[26:28], "little")]
    # The end of a very long name is not in `head`, and only a tensor's can be longer than a path.
    is_ours = name.endswith((b".npy", _EXTRAS.encode())) or len(name) > _MAX_PATH
    is_ours = is_ours or head.startswith(_PADDED, 30 + len(name))
    return (head.startswith(b"PK\x03\x04") and is_ours) or head.startswith(_EMPTY)


def length(source: LocalFile, head: bytes) -> int:
    """Return where the file ends, if `read` would need its size to tell."""
    return RecordWalk(source).zip()


def read(source: LocalFile, locate: Locate) -> tuple[Contents, int]:
    """Return the arrays by name, and where the file ends. Other members become plain values."""
    archive = Archive(source)
    items: dict[str, Item] = {}
    parts: dict[str, Node] = {}
    forms: list[tuple[Node, Node]] = []
    bits: dict[str, Item] = {}  # what each array of bare bytes is, unless the extras give its type
    extras, room = archive.comment.decode(errors="replace"), MAX_TEXT
    members = dict(archive.members)
    if _EXTRAS in members and members[_EXTRAS].size <= MAX_MANIFEST:
        check_metadata(source.name, members[_EXTRAS].size, source)
        extras = members.pop(_EXTRAS).read_all().decode(errors="replace")
    arrays = array_members(extras)
    for path, member in members.items():
        if path.endswith("/") and not member.size:
            continue
        name = _name_of(path, member, archive)
        parts[name] = TensorRef(name)
        if not npy.matches(read_bytes(member, 0, min(6, member.size))):
            if path.endswith(".npy"):
                raise FormatError(f"{member.name} does not start as a .npy file. Save it again")
            if member.size <= room:
                parts[name], room = Encoder().encode(member.read_all()), room - member.size
                forms.append((name, None))
            else:
                items[name] = _refused(member, f"bytes past the limit of {MAX_TEXT:,}")
            continue
        header = npy.parse_header(member)
        dtype = header.dtype
        if not dtype.hasobject and header.start + header.nbytes != member.size:
            raise FormatError(
                f"{member.name}: its header accounts for {header.start + header.nbytes:,} bytes, "
                f"but it has {member.size:,}. Save it again"
            )
        if name in arrays and dtype.kind in _PLAIN_KINDS and header.footprint <= room:
            parts[name], room = Encoder().encode(_array(member, header)), room - header.footprint
            continue
        if dtype.kind in "SU" and header.footprint <= room:
            (parts[name], form), room = read_text(member, header), room - header.footprint
            forms += [(name, form)] if form else []
            continue
        if dtype.kind == "V" and dtype.names is None and dtype.itemsize in (1, 2):
            bits[name] = _refused(member, _described(dtype))
            header = header._replace(dtype=as_dtype(f"uint{8 * dtype.itemsize}"))
        try:
            desc = header.desc(member.name)
        except UnsupportedError:
            items[name] = _refused(member, _described(dtype))
        else:
            items[name] = Item(View(desc, member.buffer(header.start)))
        member.rewind()
    attrs = {FORMS: MappingNode("dict", forms)} if forms else {}
    saved = Contents(items, attrs=attrs, name=source.name)
    texts = {name: part for name, part in parts.items() if name not in items}
    if is_extras(extras):
        saved = apply_extras(saved, extras, texts=texts)
    elif texts:
        saved.structure = MappingNode("dict", list(parts.items()))

    def typed(name: str) -> Item:
        item = saved.items[name]
        return item if is_extended(item.view.desc.dtype) else bits.get(name, item)

    return dataclasses.replace(saved, items=lazy_items(saved.items, typed)), source.size()


def _name_of(path: str, member: Member, archive: Archive) -> str:
    if member.comment.startswith(_TRUE_NAME):
        return member.comment.removeprefix(_TRUE_NAME).decode(errors="replace")
    # As for NumPy, a member called "w" keeps that name from "w.npy".
    stem = path.removesuffix(".npy")
    return path if stem in archive.members and not stem.endswith(".npy") else stem


def write(
    contents: Contents, target: Writable, *, layouts: Mapping[str, Desc] | None = None
) -> None:
    """Write each tensor uncompressed and aligned, so that it can be mapped."""
    descs = npy.written_descs(contents, layouts or {})
    headers = {name: npy.header_for(target.name, name, d, bits=True) for name, d in descs.items()}
    for name in descs:
        if not _is_storable(name):
            raise UnsupportedError(
                f"{target.name}: a name in a zip archive has no NUL and at most {_MAX_FIELD:,} "
                f"bytes, so tensor {name[:80]!r} needs another"
            )
    texts = {key: text for key, text in written_texts(contents, descs).items() if _is_storable(key)}
    names = [*descs, *texts]
    if texts and is_mapping(top := contents.structure):
        keys = [key for key, _ in top.items if type(key) is str and (key in descs or key in texts)]
        names = keys if [key for key in keys if key in descs] == list(descs) else names
        rest = [(k, texts[k].mark if type(k) is str and k in texts else v) for k, v in top.items]
        contents = dataclasses.replace(contents, structure=msgspec.structs.replace(top, items=rest))
    dtypes = {name: desc.dtype for name, desc in descs.items() if is_extended(desc.dtype)}
    extras = (encode_extras(contents, ordered=True, dtypes=dtypes) or "").encode()
    entries = _entries({name: name in descs or texts[name].is_array for name in names})

    def pieces(name: str) -> Iterator[bytes]:
        if name in texts:
            yield texts[name].data
            return
        yield headers[name]
        for slab in slabs_as(contents.items[name].view, descs[name]):
            # Summing a copy keeps the CRC true even if another thread changes the source.
            yield from (slab[at : at + PIECE].tobytes() for at in range(0, slab.size, PIECE))

    sink = _Sink(target)
    archive = zipfile.ZipFile(sink, "w")
    try:
        for name, entry in entries.items():
            with archive.open(_aligned(entry, sink.tell()), "w", force_zip64=True) as member:
                member.writelines(pieces(name))
        if len(extras) <= _MAX_FIELD:
            archive.comment = extras
        else:
            archive.writestr(_entry(_EXTRAS), extras)
    except BaseException:
        sink.target = None  # a directory at its end would make half a file look whole
        raise
    finally:
        archive.close()


def _is_storable(name: str) -> bool:
    size = len(name.encode()) + len(".npy")
    # One that is changed also has to fit a comment, and may get a number.
    room = _MAX_FIELD // 2 if _OUTSIDE.search(name) else _MAX_FIELD
    return "\0" not in name and size <= room


def _entries(is_array: Mapping[str, bool]) -> dict[str, zipfile.ZipInfo]:
    """Return the entry for each name. NumPy finds it by that name, unless the name is unsafe.

    >>> [e.filename for e in _entries(dict.fromkeys(["../a", "/b", "w", "w.npy"], True)).values()]
    ['_../a.npy', '_/b.npy', 'w', 'w.npy.npy']
    """
    entries, taken = {}, {_EXTRAS}
    for name in sorted(is_array, key=lambda name: bool(_OUTSIDE.search(name))):
        stem = first = _OUTSIDE.sub("_", name)
        for number in itertools.count(2):
            # NumPy takes a key for a member's whole name first, so "w.npy" would give it "w".
            is_bare = not is_array[name] or (f"{stem}.npy" in is_array and stem[-4:] != ".npy")
            path = stem if is_bare else f"{stem}.npy"
            keys = {path, path.removesuffix(".npy")}
            if taken.isdisjoint(keys) and (is_array[name] or not path.endswith((".npy", "/"))):
                break
            stem = f"{first}~{number}"
        taken |= keys
        entries[name] = _entry(path)
        entries[name].comment = b"" if stem == name else _TRUE_NAME + name.encode()
    return {name: entries[name] for name in is_array}


def _entry(path: str) -> zipfile.ZipInfo:
    """On Windows, `zipfile` would name that system, and turn backslashes into slashes."""
    info = zipfile.ZipInfo(path)
    info.filename, info.create_system = path, _UNIX
    return info


class _Sink(io.RawIOBase):
    """A target as a file object. In a file, `zipfile` goes back to put each CRC before its data."""

    def __init__(self, target: Writable) -> None:
        self.target: Writable | None = target
        self._at, self._can_seek = 0, isinstance(target, File)

    def tell(self) -> int:
        return self._at

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if not self._can_seek:
            raise io.UnsupportedOperation("seek")
        self._at = offset
        return offset

    def write(self, data: Bytes) -> int:  # type: ignore[override]
        if self.target:
            self.target.write(data, self._at)
        self._at += len(data)
        return len(data)


def _described(dtype: DType) -> str:
    if dtype.kind in "SU":
        return f"text past the limit of {MAX_TEXT:,} bytes"
    return "pickled objects, which could run code" if dtype.hasobject else f"dtype {dtype}"


def _refused(member: Member, what: str) -> Item:
    member.rewind()
    cause = f"{member.name} holds {what}, so it is not a tensor; leave it out with `select`"
    return refused(member.name, Desc(member.size, "uint8"), cause)


def _aligned(info: zipfile.ZipInfo, at: int) -> zipfile.ZipInfo:
    """Return the entry, to be written at `at`, padded so that its data starts on a cache line."""
    gap = -(at + _LOCAL_HEADER + len(info.filename.encode()) + 6) % CACHE_LINE
    info.extra = _PADDED + struct.pack("<2H", 2 + gap, CACHE_LINE) + bytes(gap)
    return info


class Text(NamedTuple):
    """The bytes of a member to be written, and whether they are a `.npy` file."""

    data: bytes
    is_array: bool
    mark: Node = ELSEWHERE  # for its place in the structure


def _array(member: Member, header: npy.Header) -> Any:
    data = member.read_all()
    try:
        # NumPy would make invalid strings of code points past Unicode's last.
        if header.dtype.kind == "U":
            codec = "utf-32-be" if header.dtype.byteorder == ">" else "utf-32-le"
            data[header.start :].decode(codec, "surrogatepass")
        return np.load(io.BytesIO(data))
    except ValueError as error:
        raise FormatError(f"{member.name} is invalid: {error}. Save it again") from None


def read_text(member: Member, header: npy.Header) -> tuple[Node, Node]:
    """Return the value of an array of text, and its form if writing the value would change that."""
    value = (array := _array(member, header)).tolist()
    is_plain = array.size and np.array(value).dtype == array.dtype
    form = None if is_plain else [array.dtype.str, list(array.shape)]
    return Encoder().encode(value), Encoder().encode(form)


def written_texts(contents: Contents, taken: Container[str]) -> dict[str, Text]:
    """Return a member for each top-level value that would be read back from one as it is."""
    if not is_mapping(top := contents.structure):
        return {}
    forms = decode(contents.attrs.get(FORMS))
    forms = forms if isinstance(forms, dict) else {}
    texts, room = {}, MAX_TEXT
    for key, node in top.items:
        if type(key) is not str or key in taken:
            continue
        if isinstance(node, Scalar) and node.type == "array":
            size = npy.Header((array := decode(node)).shape, False, array.dtype, 0).footprint
            if array.dtype.kind in _PLAIN_KINDS and size <= room:
                np.save(stream := io.BytesIO(), array)
                texts[key], room = Text(stream.getvalue(), True, ARRAY_ELSEWHERE), room - size
        if (found := strings_of(node)) is None:
            continue
        shape, strings = found
        if forms.get(key, ()) is None and not shape and type(strings[0]) is bytes:
            if len(strings[0]) <= room:
                texts[key], room = Text(strings[0], False), room - len(strings[0])
            continue
        header = _header(shape, strings, forms.get(key))
        if header is None or header.footprint > room:
            continue
        array = np.array(strings, header.dtype).reshape(header.shape)
        if array.tolist() == decode(node):  # NumPy drops a NUL at the end of a string
            np.save(stream := io.BytesIO(), array)
            texts[key], room = Text(stream.getvalue(), True), room - header.footprint
    return texts


def _header(shape: Shape, strings: list[Any], form: Any) -> npy.Header | None:
    """Return the `form` if the strings still fit it, and else what NumPy would make of them."""
    kinds = {"S" if type(string) is bytes else "U" for string in strings}
    longest = max([1, *map(len, strings)])
    with suppress(TypeError, ValueError):  # the attribute is the user's to change
        dtype, sizes = np.dtype(form[0]), tuple(map(int, form[1]))
        fits = math.prod(sizes) == len(strings) and sizes[: len(shape)] == shape
        if fits and dtype.kind in "SU" and kinds <= {dtype.kind} and min(sizes, default=0) >= 0:
            needed = np.dtype((dtype.type, longest))
            return npy.Header(sizes, False, max(dtype, needed, key=lambda d: d.itemsize), 0)
    if len(kinds) != 1:
        return None
    return npy.Header(shape, False, np.dtype(f"{kinds.pop()}{longest}"), 0)
