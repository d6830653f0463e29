"""Telling formats apart by their content, and reading the foreign ones."""

import errno
import functools
import importlib
import os
import re
from typing import Any, TypeAlias

from mmstore.errors import FormatError, UnsupportedError
from mmstore.formats.base import HEAD
from mmstore.memory.channels import Channel, physical_memory, spool
from mmstore.memory.contents import Contents
from mmstore.memory.files import cut_short
from mmstore.memory.images import Image, ImageMemory, read_bytes
from mmstore.memory.reading import Incoming, listing, receive_all
from mmstore.memory.view import Memory
from mmstore.native.roots import DATA_START, MAGIC, SLOTS, is_root

# A module with some of the functions that `base` describes.
Format: TypeAlias = Any

# Each is imported when its turn comes. The order matters where two could claim one file.
_BY_HEAD = ("safetensors", "npy", "npz", "pytorch", "mxnet", "cntk")
_BY_PATH = ("zarr", "sharded", "hub", "tensorflow")
_LAST = "idx"  # its magic is two zero bytes, as at the start of a TensorFlow index
_STREAMING = ("safetensors", "npy", "idx")

# The names that `load` takes, and the modules that each covers beside its own.
READ = {
    **dict.fromkeys(["native", "npy", "npz", "idx", "mxnet", "tensorflow", "cntk", "zarr"], ()),
    "safetensors": ("hub",),
    "pytorch": ("hub", "sharded"),
    "raw": (),
}

NATIVE_HEAD = DATA_START + 8  # both roots, and the start of a fresh file's first record
_RECORD = b"mms-rec\n"
GZIP = b"\x1f\x8b\x08"

# What else is found under a model's name, by how it starts.
_TEXTS = {
    b"version https://git-lfs": "a Git LFS pointer, not the data. Run `git lfs pull`",
    b"<": "an HTML or XML page, probably an error from a download. Download it again",
    b"{": "JSON text, perhaps an error from a download or an index of other files",
}
_BINARIES = {
    GZIP: "compressed with gzip more than once. Unpack it first",
    b"PK\x03\x04": "a zip archive, but not one of NumPy or PyTorch, or one that is cut short. "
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


@functools.cache
def module_of(name: str) -> Format:
    """Return the module of a format."""
    return importlib.import_module(f"mmstore.formats.{name}")


def head_of(image: Image) -> bytes:
    """Return enough of the start of a file to tell its format."""
    return read_bytes(image, 0, min(image.size(), NATIVE_HEAD))


def is_native(head: bytes) -> bool:
    """Return whether `head` starts a native file, even one whose first root slot is damaged."""
    return head.startswith(MAGIC) or is_root(head[SLOTS[1] :])


def path_format(path: str) -> Format | None:
    """Return the format that takes `path` as a directory, a prefix or an index, if one does."""
    return next((m for m in map(module_of, _BY_PATH) if m.matches_path(path)), None)


def file_format(head: bytes, path: str | None) -> tuple[Format | None, bool]:
    """Return the foreign format of a file, and whether it is to be read by its `path`."""
    for module in map(module_of, _BY_HEAD):
        if module.matches(head):
            return module, False
    if path is not None and (module := path_format(path)):
        return module, True
    return (module_of(_LAST) if module_of(_LAST).matches(head) else None), False


def impostor(head: bytes) -> str | None:
    """Return what a file of no known format evidently is, with the remedy."""
    text = head.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if MAGIC in head or head[DATA_START:] == _RECORD:
        return _BINARIES[b"\x89MMS"]
    if _TENSORFLOW_INDEX.match(head):
        return "the index of a TensorFlow checkpoint, whose data is in other files. Pass its path"
    is_text = _CONTROLS.isdisjoint(text[:256]) and text[:8].isascii()
    known, start = (_TEXTS, text) if is_text else (_BINARIES, head)
    return next((what for magic, what in known.items() if start.startswith(magic)), None)


def unrecognised(head: bytes, name: str) -> FormatError:
    """Return the error for a file of no known format, which says what it is."""
    other = (
        "not an mmstore file, nor in another format that mmstore reads. "
        "Raw bytes need map_tensor and a Desc, or load with format='raw' and `into`"
    )
    if not head:
        return FormatError(f"{name} is empty, or is at its end")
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


def streaming_format(channel: Channel) -> Format | None:
    """Return the format that comes next in a channel, if it can be read as it arrives."""
    # What is peeked is gone from the stream, and an IDX file can be shorter than `HEAD`.
    head = channel.peek(8)
    head = head if any(head[4:]) else channel.peek(HEAD)
    return next((module for module in map(module_of, _STREAMING) if module.matches(head)), None)


def read_image(module: Format, image: Image, *, alone: bool) -> tuple[Contents, int]:
    """Return a foreign file's contents and its end. If it is `alone`, nothing may follow."""
    contents, end = module.read(image, functools.partial(ImageMemory, image))
    if (size := image.size()) < end:
        raise cut_short(image.name, size, end)
    # NumPy saves one array after another.
    if alone and size > end and module is not module_of("npy"):
        raise FormatError(
            f"{image.name}: its header accounts for {end:,} bytes, but it has {size:,}. "
            "Copy or download it again"
        )
    return contents, end


def read_channel(module: Format, channel: Channel) -> Contents:
    """Return the contents of the foreign file that comes next. No data is taken yet, if it fits."""
    read: tuple[Contents, int] = module.read(channel, functools.partial(Incoming, channel.name))
    contents, end = read
    contents.items = dict(contents.items)
    if 2 * end < physical_memory():  # what needs converting is held twice
        contents.receive = lambda buffers: receive_all(channel, buffers, end)
        return contents
    # No checksum vouches for the header, so nothing this large is allocated on its word.
    image = spool(channel, bytes(channel.position), end)
    moved: dict[Memory, Memory] = {}
    for name, item in contents.items.items():
        if isinstance(old := item.view.memory, Incoming):
            new = moved.setdefault(old, ImageMemory(image, old.start, old.nbytes))
            contents.items[name] = item._replace(view=item.view._replace(memory=new))
    return contents


def check_format(named: str | None, found: Format | None, name: str) -> None:
    """Refuse a file that is not in the format that was `named`. `None` is the native one."""
    actual = "native" if found is None else getattr(found, "__name__", "raw").rpartition(".")[2]
    if named is not None and actual != named and actual not in READ[named]:
        raise FormatError(f"{name} has format {actual!r}, not {named!r}; leave out `format`")


def no_snapshots(name: str) -> UnsupportedError:
    """Return the error for `at` with a foreign file."""
    return UnsupportedError(f"{name} is not a native file, so it has no snapshots")
