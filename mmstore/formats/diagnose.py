"""Saying what a file or a directory is, when it is in no format that mmstore reads."""

import errno
import os
import re

from mmstore.errors import FormatError, listing
from mmstore.formats.registry import CHECKPOINT_SUFFIXES, GZIP, ZIP, suffixes
from mmstore.native.superblock import DATA_START, MAGIC

_RECORD = b"mms-rec\n"

# What else is found under a model's name, by how it starts.
_TEXTS = {
    b"version https://git-lfs": "a Git LFS pointer, not the data. Run `git lfs pull`",
    b"<": "an HTML or XML page, probably an error from a download. Download it again",
    b"{": "JSON text, perhaps an error from a download or an index of other files",
}
_BINARIES = {
    GZIP: "compressed with gzip more than once. Unpack it first",
    ZIP: "a zip archive, but not one of NumPy or PyTorch, or one that is cut short. "
    "If it is a Zarr, pass its path",
    b"\x89HDF": "an HDF5 file. Load it with h5py",
    b"\x89MMS": "an mmstore file whose start is damaged, as by a copy in text mode. Copy it again",
    **{
        bytes(
            [0x80, protocol, opcode]
        ): "a pickle, which could run code. Load it with its framework"
        for protocol in range(2, 6)
        for opcode in b"\x95(])}c\x8a"
    },
}
# The empty key, and then a header: the number of data files, perhaps a byte order, and version 1.
_TENSORFLOW_INDEX = re.compile(rb"\0\0.{1,4}\x08.{1,3}(\x10\x01)?\x1a\x02\x08\x01", re.DOTALL)
# What a directory of no known format evidently is, by the name of a file in it.
_DIRECTORIES = {
    r"rank-\d+-\w+\.mms": "is a sharded checkpoint whose save did not finish. Use an earlier one",
    r".*\.distcp": "was written by torch's FileSystemWriter. Make one file of it with "
    "torch.distributed.checkpoint.format_utils.dcp_to_torch_save",
}
_CONTROLS = frozenset(range(32)) - set(b"\t\n\r")


class DirectoryError(IsADirectoryError, FormatError):
    """A directory is in no format that mmstore reads. Callers catch one of its bases."""

    def __str__(self) -> str:
        return f"{self.filename} {self.strerror}"


def impostor(head: bytes) -> str | None:
    """Return what a file of no known format evidently is, with the remedy."""
    text = head.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if MAGIC in head or head[DATA_START:] == _RECORD:
        return _BINARIES[b"\x89MMS"]
    if _TENSORFLOW_INDEX.match(head):
        return "the index of a TensorFlow checkpoint, whose data is in other files. Pass its path"
    known, start = (_TEXTS, text) if _is_text(text) else (_BINARIES, head)
    return next((what for magic, what in known.items() if start.startswith(magic)), None)


def _is_text(head: bytes) -> bool:
    return _CONTROLS.isdisjoint(head[:256]) and head[:8].isascii()


def unrecognised(head: bytes, name: str) -> FormatError:
    """Return the error for a file of no known format, which says what it is."""
    if not head:
        return FormatError(f"{name} is empty, or is at its end")
    other = "not an mmstore file, nor in another format that mmstore reads. "
    if name.lower().endswith(tuple({*suffixes(), *CHECKPOINT_SUFFIXES} - {".bin"})):
        other += "Going by its name it is damaged, so copy or download it again"
    elif _is_text(head):
        other += "It starts as text. Check the path"
    else:
        other += "Raw bytes need map_tensor and a Desc, or load with format='raw' and `into`"
    return FormatError(f"{name} is {impostor(head) or other}")


def unrecognised_directory(path: str) -> DirectoryError:
    """Return the error for a directory of no known format, which says what was looked for."""
    names = sorted(os.listdir(path))
    other = (
        "is a directory with no Zarr store (zarr.json, .zgroup), model (such as model.safetensors) "
        "or checkpoint (an index) at its top. "
        + (f"Pass the path of one of its entries: {listing(names, 5)}" if names else "It is empty")
    )
    found = (what for form, what in _DIRECTORIES.items() for n in names if re.fullmatch(form, n))
    return DirectoryError(errno.EISDIR, next(found, other), path)
