"""Buffers whose bytes come later: from a decoder, or from a stream."""

import errno
import threading
import weakref
from collections.abc import Callable, Mapping
from typing import NoReturn, Self

import numpy as np

from mmstore.buffers.base import Buffer, Stored
from mmstore.buffers.mapped import FileBuffer
from mmstore.errors import Error
from mmstore.files.stream import Stream, temporary_file
from mmstore.layout.dtypes import Array
from mmstore.layout.ranges import CACHE_LINE
from mmstore.system.file import Bytes
from mmstore.system.mmap import address

_BLOCK = 32 << 20  # bytes asked of a decoder at a time
_HEAP = 128 << 20  # decoded bytes that the process keeps in memory; more go to temporary files
_COPIED = 1 << 20  # bytes below which a private copy is cheaper than a file to map privately
_SMALL = 64 << 10  # not worth a mapping of its own


class LazyBuffer(Buffer):
    """`nbytes` of the file called `name`, which are decoded when they are first used.

    `read(out, offset)` fills a flat uint8 array with the bytes from `offset` on, and may be called
    from several threads. `load` has it fill the new array, so nothing is kept here. What is kept
    for a `Tensor` can be changed only if `mode` is `"c"`.
    """

    def __init__(
        self, name: str, nbytes: int, mode: str, read: Callable[[Array, int], object]
    ) -> None:
        self.name, self.mode = name, mode
        self.is_whole = False  # whether `read` can give only all of the bytes at once
        self._nbytes, self._decode = nbytes, read
        self._kept: Array | None = None
        self._spilled: FileBuffer | None = None
        self._closed = False
        self._turn = threading.Lock()

    @classmethod
    def whole(cls, name: str, nbytes: int, mode: str, fill: Callable[[Array], object]) -> Self:
        """Return memory whose bytes `fill(out)` can only produce all at once."""
        buffer = cls(name, nbytes, mode, lambda out, _: fill(out))
        buffer.is_whole = True
        return buffer

    @classmethod
    def holding(cls, name: str, data: Array, mode: str) -> Self:
        """Return memory for flat bytes that came out of a file, which is as writable as that is."""
        return cls(name, data.size, mode, lambda out, at: np.copyto(out, data[at : at + out.size]))

    @property
    def data(self) -> Array:
        with self._turn:
            if self._kept is None:
                data = new_space(self.name, self._nbytes)
                block = self._block()
                for start in range(0, self._nbytes, block):
                    self._decode(data[start : start + block], start)
                self._kept = data
            return self._kept

    @property
    def nbytes(self) -> int:
        return self._nbytes

    def read_into(self, out: Bytes, offset: int) -> None:
        """Fill `out` with the bytes from `offset` on, keeping none of them if that is possible."""
        out = np.frombuffer(out, np.uint8)
        if not out.size:
            return
        if self._kept is None and (not self.is_whole or out.size == self._nbytes):
            self._decode(out, offset)
        else:
            np.copyto(out, self.data[offset : offset + out.size])

    def try_decoding(self) -> None:
        """Decode every byte and keep none, so that any damage raises its error."""
        block = self._block()
        scratch = new_space(self.name, min(block, self._nbytes))
        for start in range(0, self._nbytes, block):
            self._decode(scratch[: self._nbytes - start], start)

    def why_read_only(self) -> str | None:
        if self._closed:
            return f"the store {self.name} is closed; open it again"
        if self.mode == "c":
            return None
        return f"{self.name} is open with mode 'r'; open it with mode 'c'"

    def map_privately(self, start: int, stop: int) -> tuple[int, object] | None:
        if stop - start < _COPIED or self.mode == "c":
            return None
        if self._spilled is None:
            # Only a file can be mapped many times. It then stands in for what was decoded.
            local = temporary_file(self.name)
            local.file.write(self.data, 0)
            local.make_read_only()
            self._spilled = FileBuffer(local, 0, self._nbytes)
            self._kept = self._spilled.data
            local.drop_descriptor(self._nbytes)
        return self._spilled.map_privately(start, stop)

    def stored(self) -> Stored | None:
        return Stored(self, 0, block=self._block()) if self._kept is None else None

    def close(self) -> None:
        """Refuse writes. The bytes stay readable."""
        self._closed = True

    def _block(self) -> int:
        return max(1, self._nbytes) if self.is_whole else _BLOCK


class RefusedBuffer(LazyBuffer):
    """Stands for bytes that cannot be read. Any use of them raises `error(cause)`."""

    def __init__(self, name: str, nbytes: int, cause: str, error: type[Error]) -> None:
        super().__init__(name, nbytes, "r", lambda *_: self.check())
        self.cause, self.error = cause, error

    def check(self) -> NoReturn:
        raise self.error(self.cause)


def check_not_refused(buffer: Buffer) -> None:
    """Say why a tensor cannot be read, before its placeholder's shape or dtype is blamed."""
    if isinstance(buffer, RefusedBuffer):
        buffer.check()


_on_heap: "weakref.WeakValueDictionary[int, Array]" = weakref.WeakValueDictionary()
_HEAP_TURN = threading.Lock()


def new_space(name: str, nbytes: int) -> Array:
    """Return zeros that start on a cache line, in a temporary file once the heap has had its share.

    So going through every tensor of a large compressed file takes disk space, and not memory.
    """
    with _HEAP_TURN:
        if nbytes < _SMALL or nbytes + sum([held.size for held in _on_heap.values()]) <= _HEAP:
            data = np.zeros(nbytes + CACHE_LINE, np.uint8)
            if nbytes >= _SMALL:
                _on_heap[id(data)] = data
            return data[-address(data) % CACHE_LINE :][:nbytes]
    local = temporary_file(name)
    try:
        local.file.reserve_mapped(0, nbytes)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EFBIG):
            raise
        cause = f"No room for {nbytes:,} decoded bytes in the temporary directory; set TMPDIR"
        raise OSError(error.errno, cause, name) from None
    data = FileBuffer(local, 0, nbytes).data
    local.file.close()  # the mapping is enough, and descriptors are few
    return data


class StreamBuffer(Buffer):
    """Bytes that lie at `start` in a channel. They have no `data` until they are received."""

    __slots__ = ("_nbytes", "checks", "name", "start")

    def __init__(self, name: str, start: int, nbytes: int) -> None:
        self.name, self.start, self._nbytes = name, start, nbytes
        self.checks: Stored | None = None

    @property
    def nbytes(self) -> int:
        return self._nbytes

    def stored(self) -> Stored | None:
        return self.checks

    def read_into(self, out: Array, offset: int) -> None:
        """Serve as the file that `checks` describes."""
        np.copyto(out, self._data[offset : offset + out.size])


def arrivals(outs: Mapping[Buffer, Array]) -> list[tuple[int, Array]]:
    """Give each `StreamBuffer` its array. Returns where to fill those from, in order."""
    found = sorted((m for m in outs if isinstance(m, StreamBuffer)), key=lambda m: m.start)
    for buffer in found:
        buffer._data = outs[buffer]
    return [(buffer.start, buffer._data) for buffer in found if buffer.nbytes]


def receive_all(channel: Stream, outs: Mapping[Buffer, Array], end: int) -> None:
    """Read each `StreamBuffer` into its array, and skip what else there is before `end`."""
    for start, out in arrivals(outs):
        channel.read_into(out, start)
    channel.read_into(bytearray(), end)
