"""Telling formats apart by their content, and reading the foreign ones."""

import functools
import importlib
from typing import Any, TypeAlias

from mmstore.buffers.base import Buffer
from mmstore.buffers.lazy import StreamBuffer, receive_all
from mmstore.buffers.mapped import FileBuffer
from mmstore.contents.table import Contents
from mmstore.errors import FormatError, UnsupportedError
from mmstore.files.local import LocalFile, read_bytes
from mmstore.files.stream import Channel, spool
from mmstore.native.superblock import DATA_START, MAGIC, SLOTS, is_root
from mmstore.system.file import cut_short
from mmstore.system.process import physical_memory

# A module with some of the functions that `base` describes.
Format: TypeAlias = Any

# Each is imported when its turn comes. The order matters where two could claim one file.
_BY_HEAD = ("safetensors", "npy", "npz", "pytorch", "mxnet", "cntk")
_BY_PATH = ("zarr", "sharded", "hub", "tensorflow")
_LAST = "idx"  # its magic is two zero bytes, as at the start of a TensorFlow index
_STREAMING = ("safetensors", "npy", "idx")  # whose header comes first
_HEAD = 10  # bytes that tell those apart; the shortest valid safetensors file has as many

# The names that `load` takes, and the modules that each covers beside its own.
READ = {
    **dict.fromkeys(["native", "npy", "npz", "idx", "mxnet", "tensorflow", "cntk", "zarr"], ()),
    "safetensors": ("hub",),
    "pytorch": ("hub", "sharded"),
    "raw": (),
}

NATIVE_HEAD = DATA_START + 8  # both roots, and the start of a fresh file's first record
GZIP = b"\x1f\x8b\x08"
_ZIP = b"PK\x03\x04"


@functools.cache
def module_of(name: str) -> Format:
    """Return the module of a format."""
    return importlib.import_module(f"mmstore.formats.{name}")


def name_of(module: Format | None) -> str:
    """Undo `module_of`. `None` is the native format, and what is no module reads raw bytes."""
    return "native" if module is None else getattr(module, "__name__", "raw").rpartition(".")[2]


def head_of(local: LocalFile) -> bytes:
    """Return enough of the start of a file to tell its format."""
    return read_bytes(local, 0, min(local.size(), NATIVE_HEAD))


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


def evident_format(local: LocalFile, head: bytes, path: str | None) -> Format | None:
    """Return the foreign format of a file that someone takes for raw bytes, if it has one.

    Numbers may start like most formats by chance, so those count only if they can be read.
    """
    module, by_path = file_format(head, path)
    if module is None or by_path or head.startswith(_ZIP) or module is module_of("npy"):
        return module
    try:
        read_image(module, local, alone=True)
    except FormatError:
        return None
    except UnsupportedError:  # such as a dtype or a class that it names
        pass
    return module


def streaming_format(channel: Channel) -> Format | None:
    """Return the format that comes next in a channel, if it can be read as it arrives."""
    # What is peeked is gone from the stream, and an IDX file can be shorter than `_HEAD`.
    head = channel.peek(8)
    head = head if any(head[4:]) else channel.peek(_HEAD)
    return next((module for module in map(module_of, _STREAMING) if module.matches(head)), None)


def read_image(module: Format, local: LocalFile, *, alone: bool) -> tuple[Contents, int]:
    """Return a foreign file's contents and its end. If it is `alone`, nothing may follow."""
    read = module.read_all if alone and module is module_of("npy") else module.read
    contents, end = read(local, functools.partial(FileBuffer, local))
    if (size := local.size()) < end:
        raise cut_short(local.name, size, end)
    # As NumPy does, ignore bytes that are no array. They may be room to grow into.
    if alone and size > end and module is not module_of("npy"):
        raise FormatError(
            f"{local.name}: its header accounts for {end:,} bytes, but it has {size:,}. "
            "Copy or download it again"
        )
    return contents, end


def read_channel(module: Format, channel: Channel) -> Contents:
    """Return the contents of the foreign file that comes next. No data is taken yet, if it fits."""
    read: tuple[Contents, int] = module.read(channel, functools.partial(StreamBuffer, channel.name))
    contents, end = read
    contents.items = dict(contents.items)
    is_awaited = any(isinstance(item.view.buffer, StreamBuffer) for item in contents.items.values())
    if channel.position == end and not is_awaited:  # the format has spooled it all
        return contents
    if 2 * end < physical_memory():  # what needs converting is held twice
        contents.receive = lambda buffers: receive_all(channel, buffers, end)
        return contents
    # No checksum vouches for the header, so nothing this large is allocated on its word.
    local = spool(channel, bytes(channel.position), end)
    moved: dict[Buffer, Buffer] = {}
    for name, item in contents.items.items():
        if isinstance(old := item.view.buffer, StreamBuffer):
            new = moved.setdefault(old, FileBuffer(local, old.start, old.nbytes))
            contents.items[name] = item._replace(view=item.view._replace(buffer=new))
    return contents


def check_format(named: str | None, found: Format | None, name: str) -> None:
    """Refuse a file that is not in the format that was `named`. `None` is the native one."""
    actual = name_of(found)
    if named is not None and actual != named and actual not in READ[named]:
        raise FormatError(f"{name} has format {actual!r}, not {named!r}; leave out `format`")


def no_snapshots(name: str) -> UnsupportedError:
    """Return the error for `at` with a foreign file."""
    return UnsupportedError(f"{name} is not a native file, so it has no snapshots")
