"""The base of a delta: its tensors, found when first needed and read in the delta's own layouts."""

import bisect
import functools
from collections.abc import Callable

import numpy as np

from mmstore.buffers.base import CPU, Buffer, View
from mmstore.buffers.lazy import LazyBuffer
from mmstore.buffers.mapped import FileBuffer
from mmstore.buffers.slicing import pieces
from mmstore.contents.counterparts import can_serve
from mmstore.contents.select import only
from mmstore.contents.table import UNNAMED, Contents
from mmstore.copy.read import fetch
from mmstore.copy.run import converted, copy, in_shape
from mmstore.errors import Error, WrongBaseError
from mmstore.files.local import LocalFile, Readable
from mmstore.kernels.codec import BLOCK
from mmstore.layout.desc import Desc
from mmstore.layout.dtypes import Array, dtype_name
from mmstore.layout.geometry import is_byte_copy, is_elementwise, ungrouped_shape

_LARGEST_PART = 4 * BLOCK  # of a base in another layout, to be made again for each of its blocks


class BaseTensor:
    """The bytes that `view` has when it is laid out and cast as `desc`. Threads may share it."""

    def __init__(self, view: View, desc: Desc, name: str) -> None:
        self.view, self.desc = view, desc
        self._source, self._file = view, _file_of(view.buffer)
        if not is_elementwise(view.desc, desc):  # so a range of the one is all over the other
            turned = _turned(view, desc, name)
            self._source, self._file = View(desc, turned), (turned, 0)
        self._is_verbatim = self._source.desc == desc or is_byte_copy(self._source.desc, desc)

    def read(self, out: Array, offset: int) -> None:
        """Fill `out` with the bytes from `offset` on. Both are whole elements."""
        if (data := self.peek(out, offset)) is not out:
            np.copyto(out, data)

    def peek(self, scratch: Array, offset: int) -> Array:
        """Do as `read`, and return `scratch`. Bytes in memory are returned with no copy."""
        (old, buffer, start), width = self._source, self.desc.dtype.itemsize
        count = scratch.size // width
        start += offset // width * old.dtype.itemsize
        if self._file:
            data = scratch if self._is_verbatim else np.empty(count * old.dtype.itemsize, np.uint8)
            self._file[0].read_into(data, self._file[1] + start)
            if self._is_verbatim:
                return scratch
            buffer, start = Buffer(data), 0
        elif self._is_verbatim and buffer.device == CPU:
            return buffer.data[start : start + scratch.size]
        _fill(View(Desc(count, old.dtype), buffer, start), Desc(count, self.desc.dtype), scratch)
        return scratch

    def cast_note(self) -> str:
        """Return words for the end of a message, which say that the delta has another dtype."""
        was, now = dtype_name(self.view.desc.dtype), dtype_name(self.desc.dtype)
        return "" if was == now else f", and is {was} where the delta has {now}"

    def to_code_against(self, scratch: Array, offset: int) -> Array | None:
        """Do as `peek`, or return `None` if a cast gives a NaN, on whose bits machines differ."""
        data, dtype = self.peek(scratch, offset), self.desc.dtype
        if dtype_name(dtype) == dtype_name(self.view.desc.dtype):
            return data
        words = f"u{dtype.itemsize}"  # the shift drops the sign
        infinity = np.array([np.inf], dtype).view(words)[0]
        return data if (data.view(words) << 1).max() <= infinity << 1 else None


def _turned(view: View, desc: Desc, name: str) -> LazyBuffer:
    """Return the bytes that `view` has as `desc`, of which a read makes only the parts it needs."""
    parts = list(pieces(View(desc, view.buffer), view, BLOCK, in_order=True))
    if max([part.desc.nbytes for part, _ in parts]) > _LARGEST_PART:
        return LazyBuffer.whole(name, desc.nbytes, "r", functools.partial(_fill, view, desc))
    starts = [part.offset for part, _ in parts]

    def read(out: Array, offset: int) -> None:
        first, last = (
            bisect.bisect(starts, offset) - 1,
            bisect.bisect_left(starts, offset + out.size),
        )
        for part, old in parts[first:last]:
            low, high = max(part.offset, offset), min(part.stop, offset + out.size)
            data = converted(old, part.desc).bytes()
            out[low - offset : high - offset] = data[low - part.offset : high - part.offset]

    return LazyBuffer(name, desc.nbytes, "r", read)


def _fill(source: View, desc: Desc, out: Array) -> None:
    copy(source, View(desc, Buffer(out)))


def _file_of(buffer: Buffer) -> tuple[Readable, int] | None:
    """Return where to read a buffer block by block, so that none of it stays in memory."""
    if isinstance(buffer, FileBuffer) and type(buffer.local) is not LocalFile:
        buffer.local.locate(buffer.start, buffer.nbytes)  # which fetches a remote one at once
    # A foreign decoder may start afresh for each block.
    is_cheap = isinstance(buffer, FileBuffer) or buffer.checks_reads
    stored = buffer.stored() if is_cheap else None
    return (stored.source, stored.start) if stored and not stored.shadowed else None


class Base:
    """The base of the delta called `name`. `get` opens it, or raises `MissingBaseError`."""

    def __init__(self, name: str, get: Callable[[], Contents]) -> None:
        self.name, self._get = name, get
        self._opened: list[Contents] = []

    def contents(self) -> Contents:
        """Return all that the base holds."""
        if not self._opened:  # with no lock, which a signal handler could wait for
            self._opened.append(self._get())
        return self._opened[0]

    def view(self, tensor: str, source: str) -> View | None:
        """Return the base of the delta's `tensor`, which was called `source` in its base."""
        item = self.contents().items.get(source)
        return item and item.view

    def tensor(self, tensor: str, source: str, desc: Desc) -> BaseTensor:
        """Return that view as `desc`, or raise if there is no such tensor."""
        if (view := self.view(tensor, source)) is None:
            raise self.wrong(f"it has no tensor {source!r}")
        if ungrouped_shape(desc) == view.desc.shape or ungrouped_shape(view.desc) == desc.shape:
            view = in_shape(view, desc.shape)  # the checksums tell whether it is the same weight
        if not can_serve(view.desc, desc):
            wanted, found = (Desc(d.shape, d.dtype) for d in (desc, view.desc))
            raise self.wrong(f"its {source!r} is {found}, not {wanted}")
        return BaseTensor(view, desc, self.name)

    def differs(self, source: str, old: BaseTensor) -> Error:
        """Return the error for a tensor that fails its checksum, or raise if it is damaged."""
        fetch(only(self.contents(), {source}))
        return self.wrong(f"its {source!r} has other values{old.cast_note()}")

    def wrong(self, cause: str) -> Error:
        """Return the error for a base that is not the one that the delta was saved against."""
        name = self.contents().name
        return WrongBaseError(
            f"{self.name} was not saved against {'this base' if name == UNNAMED else name}: "
            f"{cause}. Pass the one that it was saved against, as it was then, as `base`"
        )
