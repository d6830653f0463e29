"""Random access to a local file or a byte string, by pread(2) and mmap(2)."""

import functools
import os
import weakref
from contextlib import suppress
from typing import Any, Protocol

import numpy as np

from mmstore.errors import MismatchError, UnsupportedError
from mmstore.layout.dtypes import Array
from mmstore.layout.ranges import PAGE, Range, as_ranges, gaps, merged, round_up
from mmstore.system import backend
from mmstore.system.base import Access
from mmstore.system.file import Bytes, File, Identity, cut_short
from mmstore.system.locks import FORK_GUARD
from mmstore.system.mmap import (
    HUGE_PAGE,
    FileMapping,
    address,
    populate,
    prefer_huge_pages,
)

_MAX_HUGE_RANGES = 2048


class Readable(Protocol):
    """Bytes that can be read at an offset."""

    name: str

    def read_into(self, out: Any, offset: int) -> None: ...


class Writable(Protocol):
    """Somewhere that bytes can be written at an offset."""

    name: str

    def write(self, data: Bytes, offset: int) -> None: ...


def read_bytes(source: Readable, offset: int, nbytes: int) -> bytes:
    """Return exactly `nbytes`, or raise `CorruptError`."""
    out = bytearray(nbytes)
    source.read_into(out, offset)
    return bytes(out)


class LocalFile:
    """A file from byte `base` on, opened with mode `"r"`, `"c"` or `"r+"` and mapped on demand.

    One mapping serves every tensor. When the file outgrows it the next is twice as large, so the
    number of mappings does not grow with the number of tensors or commits. Where none can reach
    past the end, what has been added is mapped apart until the file has doubled.
    """

    _refusal: str | None = None
    _shared = False
    _tail: FileMapping | None = None  # the newest mapping of what lies past `_mapping`
    _untouched: FileMapping | None = None  # all of the file, to read without a descriptor
    is_closed = False

    def __init__(self, file: File, mode: str = "r", base: int = 0) -> None:
        self.file, self.mode, self.base = file, mode, base
        self.name = file.name
        self._shared = mode == "r+"
        self._mapping: FileMapping | None = None
        self._mappings: weakref.WeakSet[FileMapping] = weakref.WeakSet()
        self._unsynced: list[FileMapping] = []  # which msync(2) has to find still mapped
        self._huge: set[Range] = set()

    @functools.cached_property
    def identity(self) -> Identity:
        """What tells the file from every other."""
        return self.file.identity()

    def size(self) -> int:
        """Return the number of bytes."""
        file, mapping = self.file, self._untouched
        return max(0, (mapping.stop if mapping else file.size()) - self.base)

    def read_into(self, out: Bytes, offset: int) -> None:
        """Fill `out` from the file, not through a mapping, which would crawl on a cold disk."""
        file, mapping, start = self.file, self._untouched, self.base + offset
        if mapping is None:
            file.read_into(out, start)
        elif len(out):
            mapping.read_into(out, start)

    @property
    def is_mapped(self) -> bool:
        """Whether there may be arrays over the file."""
        return bool(self._mappings)

    def drop_descriptor(self, stop: int = 0) -> None:
        """Let mappings alone keep the file, whose views end by `stop`. It may no longer be written.

        A process can have far more mappings than descriptors.
        """
        file = self.file
        # Not for a subclass that gets its bytes in another way.
        is_plain = type(self).read_into is LocalFile.read_into
        if file.fd < 0 or not is_plain or not backend.can_populate:
            return
        with FORK_GUARD, suppress(OSError):  # then the descriptor stays
            if size := file.size():
                self.locate(0, stop)
                # Another mapping, since a stray or private write must not look like damage.
                self._untouched = mapping = FileMapping(file, 0, size, "r")
                prefer_huge_pages(mapping.address(0), size)
                # Not `close`, since another thread may be reading, or another object sharing it.
                self.file = File(-1, file.name, file.path)

    def live(self) -> "LocalFile | None":
        """Return a `LocalFile` that sees the file grow, or `None` if it can no longer be found."""
        if self._untouched is None:
            return self
        with suppress(OSError, MismatchError):
            return LocalFile(open_same(self.file.path or "", self.identity), "r", self.base)
        return None

    def locate(self, start: int, nbytes: int) -> tuple[int, object]:
        """Return the address of some bytes, and the object that keeps it valid."""
        start += self.base
        with FORK_GUARD:
            mapping = self._mapping
            if mapping is None or start + nbytes > mapping.stop:
                mapping = self._map(start, start + nbytes)
        return mapping.address(start), mapping

    def _map(self, start: int, stop: int) -> FileMapping:
        if self._tail and self._tail.covers(start, stop):
            return self._tail
        size, doubled = self.file.size(), 2 * self._mapping.stop if self._mapping else 0
        access: Access = "r+" if self._shared else "c" if self.mode == "c" else "r"
        if backend.mappings_follow_files or size >= doubled:
            new = FileMapping(self.file, 0, max(stop, size, doubled), access, self.identity)
            self._mapping, self._tail = new, None
        else:
            new = self._tail = FileMapping(self.file, start, size, access, self.identity)
        if start < stop and not new.covers(start, stop):
            raise cut_short(self.name, size, stop)
        self._mappings.add(new)
        if self._shared and not backend.fsync_covers_mappings:
            self._unsynced.append(new)
        return new

    def unmap(self) -> None:
        """Let each mapping go with its last view. They must have been synced."""
        with FORK_GUARD:
            self._mapping = self._tail = None
            self._unsynced = []

    def locate_afresh(self, start: int, nbytes: int) -> tuple[int, object]:
        """Like `locate` in mode `"r"`, having undone any stray write to those pages."""
        at, mapping = self.locate(start, nbytes)
        assert isinstance(mapping, FileMapping)
        mapping.forget_writes(self.file, self.base + start, self.base + start + nbytes)
        return at, mapping

    def map_privately(self, start: int, nbytes: int) -> tuple[int, object] | None:
        """Like `locate`, in a new copy-on-write mapping, unless a copy is the only way."""
        _, mapping = self.locate(start, nbytes)  # which makes a subclass fetch the bytes
        if self.mode == "c" or not isinstance(mapping, FileMapping):
            return None
        if self._shared and nbytes <= PAGE:  # they have left the store, so a copy cannot go stale
            return None
        file, start, stop = self.file, self.base + start, self.base + start + nbytes
        if file.fd < 0:
            return map_again(mapping, start, stop, file.path, self.identity)
        new = FileMapping(file, start, stop, "c", self.identity)
        return new.address(start), new

    def cache_in_huge_pages(self, start: int, nbytes: int) -> None:
        """Read some bytes into the page cache anew, through a mapping, in huge pages.

        After each write-back every page faults again at its first write, so size counts.
        """
        if nbytes >= HUGE_PAGE:
            at, mapping = self.locate(start, nbytes)
            assert isinstance(mapping, FileMapping)
            with FORK_GUARD:
                self._huge.add((start, start + nbytes))
            # Advice on a part splits the mapping, and a process can have only so many.
            is_apart = len(self._huge) <= _MAX_HUGE_RANGES
            whole = mapping.address(mapping.start), mapping.stop - mapping.start
            prefer_huge_pages(*((at, nbytes) if is_apart else whole))
            self.file.drop_cached(self.base + start, nbytes)
            populate(at, nbytes)

    def has_huge_pages(self, start: int, nbytes: int) -> bool:
        """Return whether these very bytes were given to `cache_in_huge_pages`."""
        return (start, start + nbytes) in self._huge

    def cache_in_small_pages(self, start: int, nbytes: int, *, anew: bool) -> None:
        """Start to read bytes into the page cache, in pages that are dirtied one by one.

        `anew` drops what is cached first, unless it was given huge pages or is mapped elsewhere.
        """
        with FORK_GUARD:
            mappings, huge = list(self._mappings), as_ranges(sorted(self._huge))
        for first, last in (gaps(merged(huge), start, start + nbytes) + self.base).tolist():
            if anew:
                for mapping in mappings:
                    mapping.release_pages(first, last)
                # A large page is dropped only if all of it is named.
                edge = first - first % HUGE_PAGE
                self.file.drop_cached(edge, round_up(last, HUGE_PAGE) - edge)
            self.file.cache_in_small_pages(first, last - first)

    def why_read_only(self) -> str | None:
        """Return the cause and the remedy if the bytes may not be changed."""
        if self._refusal or self.mode != "r":
            return self._refusal
        return f"{self.name} is open with mode 'r'; open it with mode 'r+' or 'c'"

    def close(self) -> None:
        """Refuse writes. The mappings last as long as any view does."""
        self.make_read_only(f"the store {self.name} is closed; open it again")
        self.is_closed = True

    def make_read_only(self, cause: str | None = None) -> None:
        """Refuse writes, and let none reach the file. If arrays are lent, `cut_mappings` first."""
        with FORK_GUARD:
            self._refusal = cause
            self.cut_mappings(is_lent=False)
            self.mode = "c" if self.mode == "c" else "r"

    def cut_mappings(self, *, is_lent: bool) -> None:
        """Stop writes to the mappings from reaching the file. They stay readable in place.

        If some array that `is_lent` may yet be written to, they become copy-on-write.
        """
        with FORK_GUARD:
            if self._shared:
                self._shared, self._unsynced = False, []
                if is_lent and not backend.mappings_follow_files:
                    self.unmap()  # they will not show what comes next
                for mapping in self._mappings:
                    mapping.detach(self.file, "c" if is_lent else "r")

    def sync_mappings(self) -> None:
        """Call msync(2) where fsync(2) alone would not cover writes through the mappings."""
        if self._shared and not backend.fsync_covers_mappings:
            self._sync_each()
            with FORK_GUARD:
                self._unsynced = []  # which ends those that nobody views
                self._unsynced = list(self._mappings)

    def sync_earlier_mappings(self) -> None:
        """Like `sync_mappings`, for what another process has written through its own."""
        if not backend.fsync_covers_mappings:
            whole = FileMapping(self.file, 0, self.file.size(), "r+")
            whole.sync(0, whole.stop)

    def _sync_each(self) -> None:
        with FORK_GUARD:
            mappings = list(self._mappings)
        for mapping in mappings:
            mapping.sync(0, mapping.stop)

    def forget_writes(self, ranges: Array) -> None:
        """Stop private writes from hiding what the file now has in `ranges`."""
        if self.mode == "c":
            self.unmap()  # those writes were meant, and their views keep them
        elif self._mapping:
            for start, stop in ranges.tolist():
                self._mapping.forget_writes(self.file, self.base + start, self.base + stop)


class BytesFile(LocalFile):
    """Bytes in this process, such as those of a `BytesIO`, read as if they were a file."""

    def __init__(self, data: bytes, name: str, base: int) -> None:
        self.file, self.mode, self.base, self.name = File(-1, name), "r", base, name
        self.identity = (id(data),)
        self._mappings = weakref.WeakSet()
        self._data = np.frombuffer(data, np.uint8)[base:]

    def size(self) -> int:
        return self._data.size

    def read_into(self, out: Bytes, offset: int) -> None:
        if offset + len(out) > self._data.size:
            raise cut_short(self.name, self._data.size, offset + len(out))
        np.copyto(np.frombuffer(out, np.uint8), self._data[offset : offset + len(out)])

    def locate(self, start: int, nbytes: int) -> tuple[int, object]:
        return address(self._data) + start, self._data


def map_again(
    mapping: FileMapping, start: int, stop: int, path: str | None, identity: Identity
) -> tuple[int, object] | None:
    """Return the address and the owner of a new mapping of what a private one has of its file."""
    if (new := mapping.again(start, stop, identity)) is None:
        try:
            file = open_same(path or "", identity)
        except (OSError, MismatchError, UnsupportedError):
            return None
        new = FileMapping(file, start, stop, "c", identity)
    return new.address(start), new


def open_same(path: str, identity: Identity) -> File:
    """Open the file that a pickled tensor refers to, or raise if it has been replaced."""
    file = File.open(path, os.O_RDONLY)
    if not backend.has_lasting_identity or backend.reuses_identities(file.fd):
        raise UnsupportedError(
            f"{path}: this system cannot tell whether the file has been replaced since this tensor "
            "was pickled. Open it again, or send `copy.deepcopy(tensor)`, which carries its values"
        )
    if file.identity() != identity:
        raise MismatchError(
            f"{path}: the file has been replaced since this tensor was pickled. "
            "Open it again, or send `copy.deepcopy(tensor)`, which carries its values"
        )
    return file
