"""NumPy's `.npz`: a zip archive of `.npy` files. Those that are not compressed are mapped."""

import dataclasses
import io
import struct
import zipfile
from collections.abc import Mapping

import numpy as np

from mmstore.errors import FormatError, UnsupportedError
from mmstore.formats import npy
from mmstore.formats.base import Locate
from mmstore.formats.extras import add_texts, apply_extras, encode_extras, is_extras
from mmstore.formats.zips import Archive, Member
from mmstore.layout.desc import Desc
from mmstore.layout.dtypes import Array, DType, is_extended
from mmstore.memory.contents import Contents, Item
from mmstore.memory.decoded import Decoded
from mmstore.memory.files import Bytes, File
from mmstore.memory.images import Image, read_bytes
from mmstore.memory.reading import listing, warn
from mmstore.memory.streaming import Streamed
from mmstore.memory.structure import Encoder, Node, Pairs, Ref
from mmstore.memory.view import CACHE_LINE, View
from mmstore.memory.writing import Writable
from mmstore.native.records import MAX_MANIFEST

# The extras go in the archive's comment, where NumPy does not see them, unless they are too long.
_EXTRAS = "__mmstore__.json"
_MAX_FIELD = 0xFFFF  # bytes in a comment or a name
_MAX_PATH = 4096
_MAX_TEXT = 16 << 20  # bytes in the arrays of text of one file, which become Python values
_EMPTY = b"PK\x05\x06" + bytes(16)
_LOCAL_HEADER = 30 + 20  # with the field that zip64 adds
_PADDED = b"\x35\xd9"  # the number of the field that Android's zipalign pads with


def matches(head: bytes) -> bool:
    """Return whether `head` starts a zip archive that is empty or begins with a `.npy` file."""
    name = head[30 : 30 + int.from_bytes(head[26:28], "little")]
    # The end of a very long name is not in `head`, and only a tensor's can be longer than a path.
    is_ours = name.endswith((b".npy", _EXTRAS.encode())) or len(name) > _MAX_PATH
    return (head.startswith(b"PK\x03\x04") and is_ours) or head.startswith(_EMPTY)


def read(source: Image, locate: Locate) -> tuple[Contents, int]:
    """Return the arrays by name, and where the file ends. Arrays of text become plain values."""
    archive = Archive(source)
    items: dict[str, Item] = {}
    parts: dict[str, Node] = {}
    bits: dict[str, Item] = {}  # what each array of bare bytes is, unless the extras give its type
    extras, others, room = archive.comment.decode(errors="replace"), [], _MAX_TEXT
    for path, member in archive.members.items():
        if path == _EXTRAS and member.size <= MAX_MANIFEST:
            extras = member.read_all().decode(errors="replace")
            continue
        if not (path.endswith(".npy") and npy.matches(read_bytes(member, 0, min(6, member.size)))):
            others.append(path)
            continue
        name, header = path.removesuffix(".npy"), npy.parse_header(member)
        dtype, parts[name] = header.dtype, Ref(name)
        if not dtype.hasobject and header.start + header.nbytes != member.size:
            raise FormatError(
                f"{member.name}: its header accounts for {header.start + header.nbytes:,} bytes, "
                f"but it has {member.size:,}. Save it again"
            )
        if dtype.kind in "SU" and (room := room - header.footprint) >= 0:
            parts[name] = _text(member, header)
            continue
        if dtype.kind == "V" and dtype.names is None and dtype.itemsize in (1, 2):
            bits[name] = _refused(member, dtype)
            header = header._replace(dtype=np.dtype(f"u{dtype.itemsize}"))
        try:
            desc = header.desc(member.name)
        except UnsupportedError:
            items[name] = _refused(member, dtype)
        else:
            items[name] = Item(View(desc, member.memory(header.start)))
        member.rewind()
    if others:
        warn(f"{source.name}: {listing(others)} is not a .npy file, and is left out")
    contents = Contents(items, name=source.name)
    texts = [name for name in parts if name not in items]
    if is_extras(extras):
        # If another program has replaced a member, tensors that were tied may differ by now.
        ours = [_PADDED in m.extra for path, m in archive.members.items() if path != _EXTRAS]
        contents = apply_extras(contents, extras, ties=all(ours))
        if texts := add_texts(contents, {name: parts[name] for name in texts}):
            warn(
                f"{source.name}: what was saved has no place for {listing(texts)}, so the arrays "
                "load as a flat dict, without the other values that were saved"
            )
    if texts:
        contents.structure = Pairs("dict", list(parts.items()))
    untyped = {n: i for n, i in bits.items() if not is_extended(contents.items[n].view.desc.dtype)}
    return dataclasses.replace(contents, items={**contents.items, **untyped}), source.size()


def write(
    contents: Contents,
    target: Writable,
    *,
    layouts: Mapping[str, Desc] | None = None,
) -> None:
    """Write each tensor uncompressed and aligned, so that it can be mapped."""
    descs = npy.written_descs(contents, layouts or {})
    headers = {name: npy.header_for(target.name, name, d, bits=True) for name, d in descs.items()}
    for name in descs:
        if "\0" in name or len(name.encode()) + len(".npy") > _MAX_FIELD:
            raise UnsupportedError(
                f"{target.name}: a name in a zip archive has no NUL and at most {_MAX_FIELD:,} "
                f"bytes, so tensor {name[:80]!r} needs another"
            )
    dtypes = {name: desc.dtype for name, desc in descs.items() if is_extended(desc.dtype)}
    extras = (encode_extras(contents, ordered=True, dtypes=dtypes) or "").encode()
    sink = _Sink(target)
    archive = zipfile.ZipFile(sink, "w")
    try:
        for name, desc in descs.items():
            with archive.open(_aligned(name, sink.tell()), "w", force_zip64=True) as member:
                member.write(headers[name])
                for slab in Streamed(contents.items[name].view, desc, []).slabs():
                    member.write(slab.data)
        if len(extras) <= _MAX_FIELD:
            archive.comment = extras
        else:
            archive.writestr(zipfile.ZipInfo(_EXTRAS), extras)
    except BaseException:
        sink.target = None  # a directory at its end would make half a file look whole
        raise
    finally:
        archive.close()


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


class _Refused(Decoded):
    """An array that is not a tensor. It is refused only when it is used, so the others load."""

    def check(self) -> None:
        self.try_decoding()


def _refused(member: Member, dtype: DType) -> Item:
    def refuse(out: Array, offset: int) -> None:
        what = "pickled objects, which could run code" if dtype.hasobject else f"dtype {dtype}"
        raise UnsupportedError(
            f"{member.name} holds {what}, so it is not a tensor; leave it out with `select`"
        )

    member.rewind()
    return Item(View(Desc(member.size, "uint8"), _Refused(member.name, member.size, "r", refuse)))


def _text(member: Member, header: npy.Header) -> Node:
    data = member.read_all()
    try:
        # NumPy would make invalid strings of code points past Unicode's last.
        if header.dtype.kind == "U":
            codec = "utf-32-be" if header.dtype.byteorder == ">" else "utf-32-le"
            data[header.start :].decode(codec, "surrogatepass")
        return Encoder().encode(np.load(io.BytesIO(data)).tolist())
    except ValueError as error:
        raise FormatError(f"{member.name} is invalid: {error}. Save it again") from None


def _aligned(name: str, at: int) -> zipfile.ZipInfo:
    """Return the entry, to be written at `at`, whose data starts on a cache line."""
    info = zipfile.ZipInfo(f"{name}.npy")
    gap = -(at + _LOCAL_HEADER + len(info.filename.encode()) + 6) % CACHE_LINE
    info.extra = _PADDED + struct.pack("<2H", 2 + gap, CACHE_LINE) + bytes(gap)
    return info
