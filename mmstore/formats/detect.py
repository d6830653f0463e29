"""Telling formats apart by their content, and reading the foreign ones."""

import functools

from mmstore.errors import FormatError
from mmstore.formats import idx, npy, safetensors
from mmstore.formats.base import HEAD, Format
from mmstore.memory.channels import Channel
from mmstore.memory.contents import Contents
from mmstore.memory.files import cut_short
from mmstore.memory.images import Image, ImageMemory, read_bytes
from mmstore.memory.reading import Incoming, receive_all
from mmstore.native.roots import MAGIC, ROOT_SIZE, SLOTS, is_root

_FORMATS: tuple[Format, ...] = (npy, safetensors, idx)
_NATIVE_HEAD = SLOTS[1] + ROOT_SIZE

# What else is found under a model's name, by how it starts.
_IMPOSTORS = {
    b"version https://git-lfs": "a Git LFS pointer, not the data. Run `git lfs pull`",
    b"<": "an HTML or XML page, probably an error from a download. Download it again",
    b"{": "JSON text, perhaps an error from a download or an index of other files",
    b"\x1f\x8b": "compressed with gzip. Unpack it, or pass `gzip.open(path)` to `load`",
    b"pk\x03\x04": "a zip archive, as torch.save and numpy.savez write. Load it with its framework",
    b"\x80": "a pickle. Load it with its framework",
    b"\x89hdf": "an HDF5 file. Load it with h5py",
    b"\x89mms": "an mmstore file whose start is damaged, as by a copy in text mode. Copy it again",
}


def head_of(image: Image) -> bytes:
    """Return enough of the start of a file to tell its format."""
    return read_bytes(image, 0, min(image.size(), _NATIVE_HEAD))


def is_native(head: bytes) -> bool:
    """Return whether `head` starts a native file, even one whose first root slot is damaged."""
    return head.startswith(MAGIC) or is_root(head[SLOTS[1] :])


def foreign_format(head: bytes, name: str) -> Format:
    """Return the format of a file that is not native, or raise an error that says what it is."""
    for module in _FORMATS:
        if module.matches(head):
            return module
    text = head.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    other = (
        "not an mmstore, safetensors, .npy or IDX file. Map raw bytes with map_tensor and a Desc"
    )
    what = next((what for start, what in _IMPOSTORS.items() if text.startswith(start)), other)
    raise FormatError(f"{name} is {what}" if head else f"{name} is empty, or is at its end")


def channel_format(channel: Channel) -> Format | None:
    """Return the foreign format that comes next in a channel, or `None` for the native one."""
    # What is peeked is gone from the stream, and an IDX file can be shorter than `HEAD`.
    head = channel.peek(8)
    head = head if any(head[4:]) else channel.peek(HEAD)
    # Wait for more only if there is no other way, since a short file may be all that is coming.
    if not any(module.matches(head) for module in _FORMATS) and is_native(
        head := channel.peek(_NATIVE_HEAD)
    ):
        return None
    return foreign_format(head, channel.name)


def read_image(module: Format, image: Image, *, alone: bool) -> tuple[Contents, int]:
    """Return a foreign file's contents and its end. If it is `alone`, nothing may follow."""
    contents, end = module.read(image, functools.partial(ImageMemory, image))
    if image.size() < end:
        raise cut_short(image.name, image.size(), end)
    if alone and image.size() > end and module is not npy:  # NumPy saves one array after another
        raise FormatError(
            f"{image.name}: its header accounts for {end:,} bytes, but it has {image.size():,}. "
            "Copy or download it again"
        )
    return contents, end


def read_channel(module: Format, channel: Channel) -> Contents:
    """Return the contents of the foreign file that comes next. No data is taken yet."""
    contents, end = module.read(channel, functools.partial(Incoming, channel.name))
    contents.receive = lambda buffers: receive_all(channel, buffers, end)
    return contents
