"""What `torch.save` writes: a zip archive, or before that five pickles, or a tar archive."""

import re
import struct

from mmstore.contents.table import Contents
from mmstore.files.local import LocalFile, read_bytes
from mmstore.formats.base import Locate
from mmstore.formats.gzip import RecordWalk
from mmstore.formats.registry import ZIP

_MAGIC = 0x1950A86A20F9469CFC6C
# torch puts data.pkl first, but a program that zips the folder again may start anywhere.
_MEMBER = (
    rb"[^/]+/(data\.pkl|data/\d+|byteorder|version|\.format_version|\.storage_alignment"
    rb"|\.data/\w+|constants\.pkl|code/__torch__.*|extra/.+|archive_format|data/weights/.+)"
)


def matches(head: bytes) -> bool:
    """Return whether a file that starts with `head` looks like this format."""
    if _is_tar(head):
        return b"sys_info\0" in head or b"storages\0" in head
    if not head.startswith(ZIP):
        pickled = head[:1] == b"\x80" and b"\x8a\x0a" + _MAGIC.to_bytes(10, "little") in head[:23]
        return pickled or head.startswith(b"L%dL\n" % _MAGIC)
    name = _first_file(head)
    is_zarr = b"zarr.json" in head or b"/.za" in head or b"/.zg" in head  # whose chunks are data/0
    return name.endswith(b"/data.pkl") or (bool(re.fullmatch(_MEMBER, name)) and not is_zarr)


def length(source: LocalFile, head: bytes) -> int | None:
    """Return where the file ends, if `read` would need its size to tell."""
    if head.startswith(ZIP):
        return RecordWalk(source).zip()
    return RecordWalk(source).tar() if _is_tar(head) else None


def read(source: LocalFile, locate: Locate) -> tuple[Contents, int]:
    """Return what `torch.load` would, with the storages mapped, and where the file ends."""
    from mmstore.formats.pytorch import files
    from mmstore.formats.unpickling.builder import naming

    with naming(source):
        head = read_bytes(source, 0, min(source.size(), 512))
        if _is_tar(head):
            from mmstore.formats.pytorch.tar import read_tar

            return read_tar(source, locate), source.size()
        if head.startswith(ZIP):
            return files.read_zip(source, locate), source.size()
        return files.read_pickles(source, locate)


def _is_tar(head: bytes) -> bool:
    """Return whether a file that starts with `head` is a tar archive."""
    return head[257:262] == b"ustar" and not head.startswith((ZIP, b"\x80"))


def _first_file(head: bytes) -> bytes:
    """Return the name of the first member of an archive that is not a folder."""
    at = 0
    while 0 <= at <= len(head) - 30:
        name = head[at + 30 : at + 30 + struct.unpack_from("<H", head, at + 26)[0]]
        if not name.endswith((b"/", b".DS_Store")) and not name.startswith(b"__MACOSX/"):
            return name
        at = head.find(ZIP, at + 30)
    return b""
