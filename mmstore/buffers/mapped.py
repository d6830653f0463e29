"""Buffers that are part of a mapped file."""

import weakref
from typing import Any

import numpy as np

from mmstore.buffers.base import Buffer, Reference, Stored, View
from mmstore.buffers.devices import aligned_bytes
from mmstore.files.local import LocalFile, map_again, open_same
from mmstore.layout.dtypes import Array
from mmstore.system.file import File, Identity, cut_short
from mmstore.system.mmap import FileMapping, Loan, address
from mmstore.system.threads import CHUNK, parallel_for, threads_for

_found: "weakref.WeakValueDictionary[Any, LocalFile]" = weakref.WeakValueDictionary()


class FileBuffer(Buffer):
    """`nbytes` of a file from `start` on, which the caller has checked that it has."""

    __slots__ = ("_located", "_nbytes", "local", "start")

    def __init__(self, local: LocalFile, start: int, nbytes: int) -> None:
        self.local, self.start, self._nbytes = local, start, nbytes
        self._located: tuple[int, object] | None = None

    @property
    def data(self) -> Array:
        if self._located is None:
            mapped = self.local.locate(self.start, self._nbytes)
            self._located = self._located or mapped  # or another thread's `realign` would be undone
        return np.asarray(Loan(self._located[0], self._nbytes, self, writable=True))

    @property
    def nbytes(self) -> int:
        return self._nbytes

    def why_read_only(self) -> str | None:
        return self.local.why_read_only()

    def map_privately(self, start: int, stop: int) -> tuple[int, object] | None:
        return self.local.map_privately(self.start + start, stop - start)

    def stored(self) -> Stored | None:
        return Stored(self.local, self.start, shadowed=self.local.mode == "c")

    def is_only_in_file(self) -> bool:
        local = self.local
        is_plain = type(self) is FileBuffer and type(local) is LocalFile
        return is_plain and local.mode == "r" and not local.is_mapped

    def place(self) -> tuple[object, int] | None:
        return self.local.identity, self.local.base + self.start

    def reference(self) -> Reference | None:
        local = self.local
        if local.mode == "c" or local.file.path is None:
            return None
        return find_bytes, (local.file.path, local.identity, local.base + self.start, self.nbytes)

    def read_aligned(self, start: int, stop: int) -> Array:
        """Return what the file has, in new memory that starts on a cache line."""
        data = aligned_bytes(stop - start)

        def read(at: int) -> None:
            self.local.read_into(data[at : at + CHUNK], self.start + start + at)

        parallel_for(lambda: read, range(0, data.size, CHUNK), threads_for(data.size))
        return data


def is_misaligned(view: View) -> bool:
    """Return whether a mapping of its file would not align the elements of `view`."""
    place = view.buffer.place() if view.desc.nbytes else None
    return bool(place and (place[1] + view.offset) % view.desc.dtype.alignment)


def realign(view: View, *, is_fresh: bool) -> None:
    """Move the buffer of a misaligned view from its private mapping to the heap, for good.

    All of its views move together, so each still sees the writes to the others. An array that was
    made before would be left behind. So a buffer that has been used stays, unless the caller knows
    that its file `is_fresh` from being opened.
    """
    buffer, unit = view.buffer, view.desc.dtype.alignment
    if not isinstance(buffer, FileBuffer) or buffer.local.mode == "r+" or view.offset % unit:
        return
    old = buffer._located
    if is_misaligned(view) and (old is None or (is_fresh and old[0] % unit)):
        data = buffer.read_aligned(0, buffer.nbytes)
        if buffer._located is old:
            buffer._located = address(data), data


def find_bytes(path: str, identity: Identity, start: int, nbytes: int) -> Buffer:
    """Return read-only memory for a pickled tensor. Those of one file share a mapping."""
    file = open_same(path, identity)
    if nbytes and file.size() < start + nbytes:
        raise cut_short(path, file.size(), start + nbytes)
    return FileBuffer(_found.setdefault(identity, LocalFile(file)), start, nbytes)


class MappedBuffer(Buffer):
    """`nbytes` of a file from `start` on. Writes reach the file unless `mode` is "r" or "c"."""

    __slots__ = ("_identity", "_mapping", "_mode", "_name", "_path", "_start")

    def __init__(self, file: File, start: int, nbytes: int, mode: str) -> None:
        self._start, self._mode, self._name = start, mode, file.name
        self._path, self._identity = file.path, file.identity()
        shared = mode not in ("r", "c")
        mapping = FileMapping(file, start, start + nbytes, shared=shared, identity=self._identity)
        self._mapping = mapping
        super().__init__(np.asarray(Loan(mapping.address(start), nbytes, mapping, writable=True)))

    def why_read_only(self) -> str | None:
        if self._mode != "r":
            return None
        return f"{self._name} is mapped with mode 'r'; map it with mode 'r+' or 'c'"

    def map_privately(self, start: int, stop: int) -> tuple[int, object] | None:
        start, stop = self._start + start, self._start + stop
        return map_again(self._mapping, start, stop, self._path, self._identity)

    def flush(self, start: int, stop: int) -> None:
        if self._mode not in ("r", "c"):
            self._mapping.sync(self._start + start, self._start + stop)

    def cut(self, file: File) -> None:
        """Stop writes from reaching `file`, which is the one that is mapped."""
        self._mapping.make_private(file)
        self._mode = "c"

    def place(self) -> tuple[object, int]:
        return self._identity, self._start

    def reference(self) -> Reference | None:
        if self._mode == "c" or self._path is None:
            return None
        return find_bytes, (self._path, self._identity, self._start, self.nbytes)
