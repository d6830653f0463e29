"""`map_tensor`: one tensor whose memory is a file."""

import os
import zlib
from contextlib import suppress
from typing import Any

import numpy as np

from mmstore.api.location import PipeLocation, resolve
from mmstore.api.store import path_of
from mmstore.buffers.base import View
from mmstore.buffers.mapped import MappedBuffer
from mmstore.errors import Error, FormatError, LayoutError, MismatchError, UnsupportedError
from mmstore.files.local import LocalFile
from mmstore.files.stream import is_stream, regular_descriptor, stream_name
from mmstore.formats import native
from mmstore.formats.diagnose import unrecognised
from mmstore.formats.open import check_mode
from mmstore.formats.registry import GZIP, by_mapped_name, detect, detect_evident, head_of
from mmstore.layout.desc import MAX_BYTES, Desc, assemble
from mmstore.layout.dtypes import dtype_name
from mmstore.system.atomic_file import AtomicFile
from mmstore.system.file import File, cut_short
from mmstore.tensor.tensor import Tensor


def map_tensor(file: Any, desc: Desc | None = None, mode: str = "r+", offset: int = 0) -> Tensor:
    """Return a tensor that shares its bytes with a file, from byte `offset` on.

    `file` is a path or an open file, and `mode` is as for `open`. A `.npy` or IDX file needs no
    `desc`, and a new file that is named like one gets its header. Another format that `open` reads
    is refused, and any other file is raw bytes.
    """
    check_mode(mode)
    if not isinstance(desc, Desc | None):
        hint = "; a mode is passed as mode=" if isinstance(desc, str) else ""
        raise UnsupportedError(f"desc must be a Desc, such as Desc((2, 3)), got {desc!r}{hint}")
    if not isinstance(offset, int | np.integer) or not 0 <= offset < MAX_BYTES:
        raise LayoutError(f"offset must be a number of bytes from 0 to 2**62, got {offset!r}")
    offset, flags = int(offset), os.O_RDONLY if mode in ("r", "c") else os.O_RDWR
    if is_stream(file):
        return _map(_behind(file, mode, flags), desc, mode, offset)
    if isinstance(resolve(path := path_of(file)), PipeLocation):
        raise UnsupportedError(
            f"{path} is a pipe or a device, so it cannot be mapped; use `save` and `load`"
        )
    if mode in ("w", "x") or (mode == "a" and not os.path.exists(path)):
        try:
            with AtomicFile(path, exclusive=mode != "w") as atomic:
                desc, offset = _extend(atomic.file, desc, offset)
                atomic.publish()
                buffer = MappedBuffer(atomic.published(), offset, desc.nbytes, mode)
                return Tensor(View(desc, buffer))
        except FileExistsError:
            if mode != "a":
                raise
    return _map(File.open(path, flags), desc, mode, offset)


def _map(file: File, desc: Desc | None, mode: str, offset: int) -> Tensor:
    size = file.size()
    if mode in ("a", "w", "x") and offset >= size:
        desc, offset = _extend(file, desc, offset)
    else:
        desc, offset = _region(file, desc, offset)
        if offset + desc.nbytes > size:
            raise MismatchError(
                f"{file.name}: {desc} takes {desc.nbytes:,} bytes, so from offset {offset:,} it "
                f"needs a file of {offset + desc.nbytes:,} bytes, but the file has {size:,}. "
                "Check the shape, the dtype and the offset"
            )
        if mode not in ("r", "c"):
            (file.reserve_mapped if file.is_sparse() else file.unshare)(offset, desc.nbytes)
    return Tensor(View(desc, MappedBuffer(file, offset, desc.nbytes, mode)))


def _behind(stream: Any, mode: str, flags: int) -> File:
    name, fd = stream_name(stream), regular_descriptor(stream)
    if fd is None:
        raise UnsupportedError(
            f"{name} is not a binary file on disk, so it cannot be mapped; read it with `load`"
        )
    if flags == os.O_RDWR and not stream.writable():
        raise UnsupportedError(f"{name} is open only to read; pass mode 'r' or 'c'")
    stream.flush()
    file = File.behind(fd, name, flags)
    if mode in ("w", "x") and file.size():
        raise UnsupportedError(
            f"{name} is open and not empty, so mode {mode!r} cannot make it new; pass its path"
        )
    return file


def _extend(file: File, desc: Desc | None, offset: int) -> tuple[Desc, int]:
    """Add a region of zeros, and return what it holds and where."""
    if desc is None:
        raise UnsupportedError(f"{file.name}: a new tensor needs a Desc")
    header, size = b"", file.size()
    if offset == 0 and (format := by_mapped_name(file.name)):
        try:
            header, desc = format.module.new_header(desc)
        except Error as error:
            raise type(error)(f"{file.name}: {error}") from None
        offset = len(header)
    try:
        # The last byte first, so that another process never sees a size in between.
        file.reserve(max(0, offset + desc.nbytes - 1), min(1, offset + desc.nbytes))
        file.reserve_mapped(offset, desc.nbytes)
        file.write(header, 0)
    except OSError:
        with suppress(OSError):
            if file.size() == offset + desc.nbytes:
                file.truncate(size)
        raise
    return desc, offset


def _region(file: File, desc: Desc | None, offset: int) -> tuple[Desc, int]:
    """Return what the file holds at `offset`, by its header if it has one, and where."""
    if desc is not None and offset:
        return desc, offset
    local = LocalFile(file, base=offset)
    head = head_of(local)
    if native.matches(head):
        raise FormatError(f"{file.name} is a store of named tensors; use mmstore.open")
    if head.startswith(GZIP) and (desc is None or _inflates(head) or file.name.endswith(".gz")):
        raise FormatError(
            f"{file.name} is compressed with gzip, so it cannot be mapped. "
            "Unpack it, or read it with `load` or mmstore.open"
        )
    path = None if offset else file.path
    named = by_mapped_name(file.name)
    if desc is None or (named and named.module.matches(head)):
        format = detect(head, path)
    elif (format := detect_evident(local, head, path)) is None:
        return desc, 0
    if format is None:
        raise unrecognised(head, file.name)
    if not format.mapped_names:
        raise FormatError(
            f"{file.name} has format {format.name!r}, with named tensors; use mmstore.open"
        )
    found, start = format.module.read_header(local)
    if local.size() < start + found.nbytes:
        raise cut_short(file.name, file.size(), offset + start + found.nbytes)
    if desc is not None and not _agrees(desc, found):
        raise MismatchError(
            f"{file.name}: its header says {found}, not {desc}. Leave the Desc out, "
            f"or pass offset={start} to see the same bytes another way"
        )
    return found, offset + start


def _inflates(head: bytes) -> bool:
    """Return whether `head` goes on as gzip does. Its first bytes may be numbers by chance."""
    try:
        return bool(zlib.decompressobj(zlib.MAX_WBITS | 16).decompress(head))
    except zlib.error:
        return False


def _agrees(desc: Desc, found: Desc) -> bool:
    """Return whether two descriptions differ in byte order at most."""
    same_type = dtype_name(desc.dtype) == dtype_name(found.dtype)
    return same_type and found == assemble(desc.shape, found.dtype, desc.strides, desc.blocks)
