"""Buffers that are part of a mapped file."""

import weakref
from typing import Any

import numpy as np

from mmstore.buffers.base import Buffer, Lease, Reference, Stored, View
from mmstore.buffers.devices import aligned_bytes
from mmstore.files.local import LocalFile, map_again, open_same
from mmstore.layout.dtypes import Array
from mmstore.system import backend
from mmstore.system.base import Access
from mmstore.system.file import File, Identity, cut_short
from mmstore.system.locks import FORK_GUARD
from mmstore.system.mmap import FileMapping, Loan, address, bytes_at
from mmstore.system.threads import CHUNK, parallel_for, threads_for

_WIDEST = 8  # the strictest alignment of a dtype that torch has
_found: "weakref.WeakValueDictionary[Any, LocalFile]" = weakref.WeakValueDictionary()


class FileBuffer(Buffer):
    """`nbytes` of a file from `start` on, which the caller has checked that it has."""

    __slots__ = ("_located", "_nbytes", "_use", "local", "start")

    def __init__(self, local: LocalFile, start: int, nbytes: int) -> None:
        self.local, self.start, self._nbytes = local, start, nbytes
        self._located: tuple[int, object] | None = None
        self._use: weakref.ref[_Use] | None = None

    @property
    def data(self) -> Array:
        if self._located is None:
            mapped = self.local.locate(self.start, self._nbytes)
            self._located = self._located or mapped  # or another thread's `realign` would be undone
        owner = self._in_use() if self._located[0] % _WIDEST and self.local.mode == "c" else self
        return np.asarray(Loan(self._located[0], self._nbytes, owner, writable=True))

    def _in_use(self) -> "_Use":
        """Return what keeps `realign` from moving the bytes, for as long as it lives."""
        with FORK_GUARD:
            if (use := self._use() if self._use else None) is None:
                self._use = weakref.ref(use := _Use(self))
        return use

    def lease(self) -> Lease | None:
        may_move = self.local.mode == "c" and self.address % _WIDEST
        return _MovableLease(self) if may_move else Lease(self)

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


class _Use:
    """The owner of all the arrays over a buffer that may yet move."""

    __slots__ = ("__weakref__", "buffer")

    def __init__(self, buffer: FileBuffer) -> None:
        self.buffer = buffer


class _MovableLease(Lease):
    """A lease that expires when its buffer moves, and holds it in place only during an access."""

    __slots__ = ("_located",)
    _buffer: FileBuffer

    def __init__(self, buffer: FileBuffer) -> None:
        super().__init__(buffer)
        self._located = buffer._located
        self.data = np.asarray(
            Loan(address(self.data), buffer.nbytes, self._located, writable=True)
        )

    def hold(self) -> Any:
        use = self._buffer._in_use()
        return use if self._buffer._located is self._located else None

    def write(self, view: View, array: Array, key: Any, value: Any) -> bool:
        held = self.hold()
        return held is not None and super().write(view, array, key, value)


def is_misaligned(view: View) -> bool:
    """Return whether a mapping of its file would not align the elements of `view`."""
    place = view.buffer.place() if view.desc.nbytes else None
    return bool(place and (place[1] + view.offset) % view.desc.dtype.alignment)


def realign(view: View, *, is_fresh: bool) -> None:
    """Move the buffer of a misaligned view from its private mapping to the heap, for good.

    All of its views move together, so each still sees the writes to the others. An array over the
    mapping would be left behind. So the buffer stays while there is one, unless the caller knows
    that its file `is_fresh` from being opened.
    """
    buffer, unit = view.buffer, view.desc.dtype.alignment
    if not isinstance(buffer, FileBuffer) or buffer.local.mode == "r+" or view.offset % unit:
        return
    old, use = buffer._located, buffer._use
    if not is_misaligned(view) or (old and not old[0] % unit):
        return
    if old is None or is_fresh:
        data = buffer.read_aligned(0, buffer.nbytes)
    elif buffer.local.mode == "c" and not (use and use()):  # its pages may have been written to
        data = aligned_bytes(buffer.nbytes)
        np.copyto(data, bytes_at(old[0], buffer.nbytes))
    else:
        return
    with FORK_GUARD:
        if buffer._located is old and buffer._use is use:  # or another thread has been at them
            buffer._located = address(data), data


def find_bytes(path: str, identity: Identity, start: int, nbytes: int) -> Buffer:
    """Return read-only memory for a pickled tensor. Those of one file share a mapping."""
    file = open_same(path, identity)
    if nbytes and file.size() < start + nbytes:
        raise cut_short(path, file.size(), start + nbytes)
    return FileBuffer(_found.setdefault(identity, LocalFile(file)), start, nbytes)


class MappedBuffer(Buffer):
    """`nbytes` of a file from `start` on. Writes reach the file unless `mode` is "r" or "c"."""

    __slots__ = ("_file", "_identity", "_mapping", "_mode", "_name", "_path", "_start")

    def __init__(self, file: File, start: int, nbytes: int, mode: str) -> None:
        self._start, self._mode, self._name = start, mode, file.name
        self._path, self._identity = file.path, file.identity()
        access: Access = "r" if mode == "r" else "c" if mode == "c" else "r+"
        self._mapping = mapping = FileMapping(file, start, start + nbytes, access, self._identity)
        if nbytes and not mapping.covers(start, start + nbytes):
            raise cut_short(file.name, file.size(), start + nbytes)
        self._file = file if access == "r+" and not backend.msync_is_durable else None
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
            if self._file:
                self._file.sync()

    def cut(self, file: File, *, is_lent: bool) -> None:
        """Stop writes from reaching `file`, which is mapped. See `LocalFile.cut_mappings`."""
        self._mapping.detach(file, "c" if is_lent else "r")
        self._mode, self._file = "c", None

    def place(self) -> tuple[object, int]:
        return self._identity, self._start

    def reference(self) -> Reference | None:
        if self._mode == "c" or self._path is None:
            return None
        return find_bytes, (self._path, self._identity, self._start, self.nbytes)
