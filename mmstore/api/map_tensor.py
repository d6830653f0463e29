"""`map_tensor`: one tensor whose memory is a file."""

import io
import math
import operator
import os
import zlib
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import IO, Any, NamedTuple, TypeAlias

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
from mmstore.formats.open import Mode, check_mode
from mmstore.formats.registry import GZIP, by_mapped_name, detect, detect_evident, head_of
from mmstore.layout.desc import MAX_BYTES, Desc, Shape, assemble
from mmstore.layout.dtypes import DType, as_dtype, dtype_name
from mmstore.system.atomic_file import AtomicFile
from mmstore.system.file import File, closing_on_error, cut_short
from mmstore.tensor.tensor import Tensor


class _Outline(NamedTuple):
    """What `dtype=` and `shape=` say. `shape` is `None`, or may have one -1."""

    dtype: DType
    shape: Shape | None

    def __str__(self) -> str:
        return f"dtype {self.dtype}" + ("" if self.shape is None else f" and shape {self.shape}")

    def whole(self) -> Desc | None:
        """Return the `Desc`, unless a length is left to the file."""
        return None if self.shape is None or -1 in self.shape else Desc(self.shape, self.dtype)


_Wanted: TypeAlias = Desc | _Outline | None


@closing_on_error
def map_tensor(
    file: str | os.PathLike[str] | IO[bytes] | io.IOBase,
    desc: Desc | None = None,
    mode: Mode = "r+",
    offset: int = 0,
    *,
    dtype: Any = None,
    shape: int | Sequence[int] | None = None,
) -> Tensor:
    """Return a tensor that shares its bytes with a file, as `np.memmap` does.

    A `.npy` or IDX file describes itself, and a new file that is named like one gets its header.
    Another format that `open` reads is refused, and any other file is raw bytes.

    Args:
        file: A path, or a binary file that is open on disk. It may be closed afterwards.
        desc: The shape, dtype and layout. It must agree with a header, if the file has one.
        mode: `"r"` to read, `"r+"` to write too, `"a"` to create or extend the file if need be,
            `"w"` to replace it, `"x"` to create it, or `"c"` for copy-on-write.
        offset: The byte at which the tensor starts. With a `desc` or a `dtype`, any but 0 means
            raw bytes.
        dtype: In place of `desc`: the tensor is row-major, and by default a vector that reaches to
            the end of the file.
        shape: Goes with `dtype`. One axis may be -1, which takes its length from the file.

    Returns:
        A `Tensor`, of zeros if it is new. There is nothing to close: the mapping lasts as long as
        the tensor or any array made from it.

    Raises:
        MismatchError: The file is too short, ends inside a row, or has a header that disagrees.
        FormatError: The file is in a format that cannot be mapped as one tensor.
        UnsupportedError: `file` is a URL or a pipe, or a new tensor lacks a size.
        OSError: The file is missing, exists in mode `"x"`, or has no room on the disk.

    >>> import mmstore as mm
    >>> tokens = mm.map_tensor("train.bin", mode="w", dtype="uint16", shape=6)
    >>> tokens[:] = range(6)
    >>> mm.map_tensor("train.bin", mode="r", dtype="uint16", shape=(-1, 3)).tolist()
    [[0, 1, 2], [3, 4, 5]]
    """
    check_mode(mode)
    if not isinstance(desc, Desc | None):
        is_misplaced = isinstance(desc, str | type | np.dtype)
        hint = "; a mode is passed as mode=, and a dtype as dtype=" if is_misplaced else ""
        raise UnsupportedError(f"desc must be a Desc, such as Desc((2, 3)), got {desc!r}{hint}")
    wanted = desc if dtype is None and shape is None else _outline(desc, dtype, shape)
    if not isinstance(offset, int | np.integer) or not 0 <= offset < MAX_BYTES:
        raise LayoutError(f"offset must be a number of bytes from 0 to 2**62, got {offset!r}")
    offset, flags = int(offset), os.O_RDONLY if mode in ("r", "c") else os.O_RDWR
    if is_stream(file):
        return _map(_behind(file, mode, flags), wanted, mode, offset)
    if isinstance(resolve(path := path_of(file)), PipeLocation):
        raise UnsupportedError(
            f"{path} is a pipe or a device, so it cannot be mapped; use `save` and `load`"
        )
    if mode in ("w", "x") or (mode == "a" and not os.path.exists(path)):
        try:
            with AtomicFile(path, exclusive=mode != "w") as atomic:
                desc, offset = _extend(atomic.file, wanted, offset)
                atomic.publish()
                buffer = MappedBuffer(atomic.published(), offset, desc.nbytes, mode)
                return Tensor(View(desc, buffer))
        except FileExistsError:
            if mode != "a":
                raise
    return _map(File.open(path, flags), wanted, mode, offset)


def _outline(desc: Desc | None, dtype: Any, shape: Any) -> _Outline:
    if desc is not None:
        raise UnsupportedError(f"{desc} has a dtype and a shape, so pass neither beside it")
    if dtype is None:
        raise UnsupportedError(f"shape {shape!r} needs a dtype too, such as dtype='float32'")
    if shape is None:
        return _Outline(as_dtype(dtype), None)
    try:
        sizes = tuple(map(operator.index, shape if isinstance(shape, Iterable) else [shape]))
    except TypeError:
        raise LayoutError(f"a shape must be integers, got {shape!r}") from None
    if min(sizes, default=0) < -1 or sizes.count(-1) > 1:
        raise LayoutError(f"shape {sizes} may have one size of -1, and no other negative one")
    if -1 in sizes and 0 in sizes:
        raise LayoutError(f"any length would fit the -1 in shape {sizes}; give every size")
    return _Outline(as_dtype(dtype), sizes)


def _raw(file: File, wanted: Desc | _Outline, offset: int) -> Desc:
    """Return the `Desc` of raw bytes, with any open length reaching to the end of the file."""
    if desc := wanted if isinstance(wanted, Desc) else wanted.whole():
        return desc
    shape, size = wanted.shape or (-1,), file.size()
    if offset > size:
        raise MismatchError(f"{file.name} has {size:,} bytes, so offset {offset:,} is past its end")
    step = -math.prod(shape) * wanted.dtype.itemsize
    length, rest = divmod(size - offset, step)
    desc = Desc([length if n == -1 else n for n in shape], wanted.dtype)
    if rest:
        raise MismatchError(
            f"{file.name}: {wanted} cannot fill the {size - offset:,} bytes from offset {offset:,} "
            f"on, which are not a multiple of {step:,}. Check the dtype, the shape and the offset, "
            f"or pass shape={desc.shape} to leave out the last {rest:,}"
        )
    return desc


def _map(file: File, wanted: _Wanted, mode: str, offset: int) -> Tensor:
    size = file.size()
    if mode in ("a", "w", "x") and offset >= size:
        desc, offset = _extend(file, wanted, offset)
    else:
        desc, offset = _region(file, wanted, offset)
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


def _extend(file: File, wanted: _Wanted, offset: int) -> tuple[Desc, int]:
    """Add a region of zeros, and return what it holds and where."""
    desc = wanted.whole() if isinstance(wanted, _Outline) else wanted
    if desc is None:
        raise UnsupportedError(
            f"{file.name}: a new tensor needs a Desc, or a dtype and a shape with every size"
        )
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


def _region(file: File, wanted: _Wanted, offset: int) -> tuple[Desc, int]:
    """Return what the file holds at `offset`, by its header if it has one, and where."""
    if wanted is not None and offset:
        return _raw(file, wanted, offset), offset
    local = LocalFile(file, base=offset)
    head = head_of(local)
    if native.matches(head):
        raise FormatError(f"{file.name} is a store of named tensors; use mmstore.open")
    if head.startswith(GZIP) and (wanted is None or _inflates(head) or file.name.endswith(".gz")):
        raise FormatError(
            f"{file.name} is compressed with gzip, so it cannot be mapped. "
            "Unpack it, or read it with `load` or mmstore.open"
        )
    path = None if offset else file.path
    named = by_mapped_name(file.name)
    if wanted is None or (named and named.module.matches(head)):
        format = detect(head, path)
    elif (format := detect_evident(local, head, path)) is None:
        return _raw(file, wanted, 0), 0
    if format is None:
        raise unrecognised(head, file.name)
    if not format.mapped_names:
        raise FormatError(
            f"{file.name} has format {format.name!r}, with named tensors; use mmstore.open"
        )
    found, start = format.module.read_header(local)
    if local.size() < start + found.nbytes:
        raise cut_short(file.name, file.size(), offset + start + found.nbytes)
    if wanted is not None and not _agrees(wanted, found):
        given = "the Desc" if isinstance(wanted, Desc) else "dtype and shape"
        raise MismatchError(
            f"{file.name}: its header says {found}, not {wanted}. Leave {given} out, "
            f"or pass offset={start} to see the same bytes another way"
        )
    return found, offset + start


def _inflates(head: bytes) -> bool:
    """Return whether `head` goes on as gzip does. Its first bytes may be numbers by chance."""
    try:
        return bool(zlib.decompressobj(zlib.MAX_WBITS | 16).decompress(head))
    except zlib.error:
        return False


def _agrees(wanted: Desc | _Outline, found: Desc) -> bool:
    """Return whether two descriptions differ in byte order at most."""
    if dtype_name(wanted.dtype) != dtype_name(found.dtype):
        return False
    if isinstance(wanted, Desc):
        return found == assemble(wanted.shape, found.dtype, wanted.strides, wanted.blocks)
    shape = found.shape if wanted.shape is None else wanted.shape
    pairs = zip(shape, found.shape, strict=False)
    return len(shape) == len(found.shape) and all(size in (-1, real) for size, real in pairs)
