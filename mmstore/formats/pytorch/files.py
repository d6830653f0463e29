"""The two containers of `torch.save`, each of which is a pickle and the bytes of its storages."""

import io
import struct
from typing import Any

from mmstore.buffers.base import Buffer
from mmstore.contents.table import Contents
from mmstore.errors import FormatError, UnsupportedError
from mmstore.files.local import LocalFile, read_bytes
from mmstore.files.stream import FileStream
from mmstore.formats.base import Locate
from mmstore.formats.pytorch.constructors import REMEDY, Unpickling, storage_id
from mmstore.formats.unpickling.builder import Builder
from mmstore.formats.unpickling.constructors import PYTHON
from mmstore.formats.unpickling.parser import Limits, parse
from mmstore.formats.zip import Archive
from mmstore.system.file import cut_short

_PROTOCOL = 1001
_LAST_WRITTEN = ("version", "byteorder", ".data/serialization_id")  # as the archive is closed


def _invalid(cause: str) -> FormatError:
    return FormatError(f"invalid PyTorch file: {cause}. Copy or download it again")


def read_zip(source: LocalFile, locate: Locate) -> Contents:
    """Return the contents of an archive, as torch has written since 1.6."""
    members = Archive(source).members
    pickles = [name for name in members if name.partition("/")[2] == "data.pkl"]
    folder = pickles[0].removesuffix("data.pkl") if pickles else ""
    if f"{folder}constants.pkl" in members:
        raise UnsupportedError(
            "it is a TorchScript archive, which is a program. If you trust it, take its weights "
            "with `mmstore.save(torch.jit.load(path).state_dict(), new_path)`"
        )
    if not pickles and all(name.partition("/")[2] in _LAST_WRITTEN for name in members):
        raise FormatError("it holds no data, as when torch.save has raised an error. Save it again")
    if len(pickles) != 1:
        raise UnsupportedError(
            f"it is a zip archive with {len(pickles)} data.pkl, where torch.save writes one. If "
            "torch.export or torch.package wrote it, load it with that and save the state_dict()"
        )
    # `set_crc32_options(False)` leaves a zero in the place of every checksum.
    has_sums = any(member.crc or not member.is_stored for member in members.values())

    def read(name: str, limit: int) -> bytes:
        member = members[folder + name]
        if member.size > limit:
            raise _invalid(f"its {name} is past the limit of {limit:,} bytes")
        return member.read_all() if has_sums else read_bytes(source, member.start, member.size)

    def buffer_of(key: str) -> Buffer:
        if (member := members.get(f"{folder}data/{key}")) is None:
            raise _invalid(f"it lacks storage {key!r:.100}")
        return member.buffer(0) if has_sums else locate(member.start, member.size)

    order = read("byteorder", 16) if f"{folder}byteorder" in members else b"little"
    if order not in (b"little", b"big"):
        raise _invalid(f"its byte order is {order!r}")
    (limits := Limits(source)).check_room(members[pickles[0]].size)
    data = read("data.pkl", limits.most_bytes())
    parsed = parse(io.BytesIO(data), len(data), limits)
    return Unpickling(source, parsed, buffer_of, big_endian=order == b"big").contents()


def read_pickles(source: LocalFile, locate: Locate) -> tuple[Contents, int]:
    """Return the contents of the older file and its end. Its data is little-endian everywhere."""
    stream, size = io.BufferedReader(FileStream(source)), source.size()
    limits = Limits(source)
    _, protocol, _, parsed, keys = (parse(stream, size, limits) for _ in range(5))
    if type(protocol.root) is not int or protocol.root != _PROTOCOL:
        raise _invalid(f"its version is not {_PROTOCOL}")
    buffers: dict[str, Buffer] = {}

    def buffer_of(key: str) -> Buffer:
        if key not in buffers:
            raise _invalid(f"it lacks storage {key!r:.100}")
        return buffers[key]

    unpickling = Unpickling(source, parsed, buffer_of)
    # Only the pickle says how wide the elements of each storage are.
    ids = [storage_id(unpickling.persistent_id(raw)) for raw in parsed.ids if not _is_module(raw)]
    widths = {found.key: found.dtype.itemsize for found in ids}
    names, end = Builder(keys, PYTHON, REMEDY).build(keys.root), stream.tell()
    if not isinstance(names, list) or not all(isinstance(k, str) and k in widths for k in names):
        raise _invalid("it lists a storage that its pickle does not have")
    for key in names:
        (count,) = struct.unpack("<Q", read_bytes(source, end, 8))
        start, end = end + 8, end + 8 + count * widths[key]
        if end > size:
            raise cut_short(source.name, size, end)
        buffers[key] = locate(start, end - start)
    return unpickling.contents(), end


def _is_module(raw: Any) -> bool:
    return type(raw) is tuple and raw[:1] == ("module",)
