"""HDF5, through h5py. Contiguous datasets are mapped, and the library decodes the others."""

from mmstore.buffers.base import Buffer
from mmstore.contents.table import Contents
from mmstore.errors import FormatError
from mmstore.files.local import LocalFile, read_bytes
from mmstore.formats.base import Locate
from mmstore.system.file import cut_short

_MAGIC = b"\x89HDF\r\n\x1a\n"
_STARTS = (0, *(512 << shift for shift in range(32)))  # what comes before is the user's block


def matches(head: bytes) -> bool:
    """Return whether a file that starts with `head` looks like this format."""
    return any(head.startswith(_MAGIC, at) for at in _STARTS[:8])


def superblock(source: LocalFile) -> int | None:
    """Return where the format's own bytes start, which may be past the head of the file."""
    starts = (at for at in _STARTS if at + len(_MAGIC) <= source.size())
    return next((at for at in starts if read_bytes(source, at, len(_MAGIC)) == _MAGIC), None)


def length(source: LocalFile, head: bytes) -> int:
    """Return where the file ends, going by its superblock."""
    start = superblock(source) or 0
    fields = read_bytes(source, start, 14)
    if (version := fields[8]) > 3:
        raise FormatError(
            f"{source.name}: its HDF5 superblock has the unknown version {version}. "
            "Copy or download it again"
        )
    width, at = (fields[13], 24 + 4 * version) if version < 2 else (fields[9], 12)
    base, end = (
        int.from_bytes(read_bytes(source, start + at + k * width, width), "little") for k in (0, 2)
    )
    return start + max(at, end - base)


def read(source: LocalFile, locate: Locate) -> tuple[Contents, int]:
    """Return the datasets, nested as their groups are, and where the file ends."""
    from mmstore.formats.hdf5.reader import read_objects

    if (size := source.size()) < (end := length(source, b"")):
        raise cut_short(source.name, size, end)

    def place(start: int, nbytes: int) -> tuple[Buffer, int]:
        return locate(start, nbytes), 0

    return read_objects(source, size, source.mode, place), size
