"""Unpacking gzip into a temporary file that can be mapped, only as far as its headers lead.

A megabyte of gzip can stand for a gigabyte, and a pipe need never end.
"""

import errno
import functools
import struct
import zlib
from collections.abc import Iterator

from mmstore.buffers.mapped import FileBuffer
from mmstore.errors import CorruptError, FormatError
from mmstore.files.local import LocalFile, read_bytes
from mmstore.files.stream import FileStream, GunzippedFile, Stream, temporary_file
from mmstore.formats.raw import Template
from mmstore.formats.registry import GZIP, HEAD, detect, head_of
from mmstore.layout.desc import MAX_BYTES
from mmstore.system.file import Bytes, File
from mmstore.system.threads import CHUNK

SLACK = 16 << 20  # bytes that no header has to account for, such as a store's unfinished commit
_MAX_SAVES = 1000  # that follow one another in one file
_MAX_RATIO = 1032  # deflate cannot do better
_PIECE = 1 << 20
_PACKED_PIECE = 32 << 10  # zlib copies what is left of one at the end of each member
MAX_RECORDS = 2**21  # torch.save writes three for each storage
_LOCAL = struct.Struct("<4s2xH10xI4xHH")  # magic, flags, packed size, lengths of name and extra
_CENTRAL = struct.Struct("<4s24xHHH12x")  # magic, and the lengths of name, extra and comment
_LOCAL_MAGIC, _CENTRAL_MAGIC, _DESCRIPTOR = b"PK\x03\x04", b"PK\x01\x02", b"PK\x07\x08"
_HAS_DESCRIPTOR = 8


def unpack(packed: LocalFile, raw: Template | None) -> GunzippedFile:
    """Return what is inside a gzip file, or only the start of it if that is of no known format."""
    pieces = _inflated(Stream(FileStream(packed), "read"), packed.name)
    return GunzippedFile(_Copy(packed, pieces).finish(raw), packed)


def receive(stream: Stream, raw: Template | None) -> LocalFile:
    """Return the rest of a stream as `unpack` would, whether or not it still needs unpacking."""
    if stream.peek(len(GZIP)) != GZIP:
        return LocalFile(_Copy(stream, _pieces(stream)).finish(raw))
    return GunzippedFile(_Copy(stream, _inflated(stream, stream.name)).finish(raw), stream)


def length_of(local: LocalFile) -> int:
    """Return how many bytes the headers of `local` account for: 0 if its format is not known.

    It is read from the start on, so its `size` need only be an upper bound.
    """
    if (format := detect(head := head_of(local))) is None:
        return 0
    module = format.module
    end = module.length(local, head) if hasattr(module, "length") else None
    return int(module.read(local, functools.partial(FileBuffer, local))[1] if end is None else end)


def _pieces(stream: Stream, most: int = _PIECE) -> Iterator[bytes]:
    buffer = memoryview(bytearray(_PIECE))
    while count := stream.read_some(buffer):
        for at in range(0, count, most):
            yield bytes(buffer[at : min(at + most, count)])


def _inflated(stream: Stream, name: str) -> Iterator[bytes]:
    """Yield the bytes of each gzip member in turn, and check its CRC."""
    # Not `gzip.GzipFile`, which passes over padding a byte at a time, and without a limit.
    member, padding = None, 0
    for data in _pieces(stream, _PACKED_PIECE):
        while data:
            if member is None:
                padding += len(data) - len(data := data.lstrip(b"\0"))
                if padding > SLACK:
                    raise _damaged(name, f"more than {SLACK:,} zeros follow it")
                if not data:
                    break
                member = zlib.decompressobj(16 + zlib.MAX_WBITS)
            try:
                yield member.decompress(data, _PIECE)
            except zlib.error as error:
                raise _damaged(name, str(error)) from None
            data, member = (
                (member.unused_data, None) if member.eof else (member.unconsumed_tail, member)
            )
    if member is not None:
        raise _damaged(name, "it ends early")


def _damaged(name: str, cause: str) -> CorruptError:
    return CorruptError(
        f"{name}: its gzip data is cut short or damaged ({cause}). Copy or download it again"
    )


class _Ended(Exception):
    """All the pieces are in the file, so there is nothing left to measure."""


class _Copy:
    """A temporary file that takes as many `pieces` of `origin` as are asked for."""

    def __init__(self, origin: LocalFile | Stream, pieces: Iterator[bytes]) -> None:
        self.file, self.origin = temporary_file(origin.name).file, origin
        self._pieces, self._size = pieces, 0
        self._most = _MAX_RATIO * origin.size() if isinstance(origin, LocalFile) else MAX_BYTES

    def finish(self, raw: Template | None) -> File:
        """Return the file once it has all the pieces, or enough to show that none can read it."""
        end = 0
        try:
            self._take(HEAD)
            limit = raw.limit(read_bytes(LocalFile(self.file), 0, HEAD)) if raw else 0
            for _ in range(_MAX_SAVES):
                self._take(max(limit, end + max(SLACK, end)))
                if not (length := length_of(_Ahead(self, end))):
                    break
                self.need(end := end + length)
        except _Ended:
            return self.file
        if end:
            raise FormatError(
                f"{self.file.name}: its headers account for {end:,} bytes, but it unpacks to more "
                f"than {self._size:,}. Copy or download it again; if that is meant, unpack it first"
            )
        # The caller says what is wrong with it. No raw target has as many bytes as `limit`.
        self.file.truncate(limit or HEAD)
        return self.file

    def need(self, stop: int) -> None:
        """Take the bytes before `stop`, which a header says that there are."""
        if stop <= self._size:
            return
        name, room = self.file.name, self.file.available_space()
        if stop > self._most + SLACK:
            raise _damaged(name, f"it cannot hold the {stop:,} bytes that its header says")
        if room is not None and stop - self._size > room:
            cause = (
                f"It unpacks to {stop:,} bytes or more. Set TMPDIR to a disk with that much free"
            )
            raise OSError(errno.ENOSPC, cause, name)
        self._take(stop)

    def _take(self, stop: int) -> None:
        while self._size < stop:
            if (piece := next(self._pieces, None)) is None:
                raise _Ended
            self.file.write(piece, self._size)
            self._size += len(piece)


class _Ahead(GunzippedFile):
    """A `_Copy` from `base` on, as if it were complete and of any size."""

    def __init__(self, copy: _Copy, base: int) -> None:
        super().__init__(copy.file, copy.origin, base)
        self._copy = copy

    def size(self) -> int:
        return MAX_BYTES

    def read_into(self, out: Bytes, offset: int) -> None:
        self._copy.need(self.base + offset + len(out))
        super().read_into(out, offset)

    def locate(self, start: int, nbytes: int) -> tuple[int, object]:
        self._copy.need(self.base + start + nbytes)
        return super().locate(start, nbytes)


class RecordWalk:
    """Steps from record to record of a container, and returns where the last one ends."""

    def __init__(self, local: LocalFile) -> None:
        self._local, self._records = local, 0

    def _record(self, at: int, nbytes: int) -> bytes:
        self._records += 1
        if self._records > MAX_RECORDS:
            raise FormatError(
                f"{self._local.name} has more than the limit of {MAX_RECORDS:,} records for a "
                "compressed file. Unpack it first"
            )
        return read_bytes(self._local, at, nbytes)

    def zip(self) -> int:
        """Return the end of a zip archive's central directory."""
        at = 0
        while (header := self._record(at, _LOCAL.size)).startswith(_LOCAL_MAGIC):
            _, flags, size, name, extra = _LOCAL.unpack(header)
            at += _LOCAL.size + name + extra
            if flags & _HAS_DESCRIPTOR:
                at = self._past_descriptor(at)
            elif size == 0xFFFFFFFF:
                at += _zip64_size(read_bytes(self._local, at - extra, extra))
            else:
                at += size
        while (header := self._record(at, _CENTRAL.size)).startswith(_CENTRAL_MAGIC):
            at += _CENTRAL.size + sum(_CENTRAL.unpack(header)[1:])
        return at

    def _past_descriptor(self, start: int) -> int:
        """torch.save gives a member's size only after its data, so that has to be searched."""
        at, step = start, 4096
        while True:
            piece, found = read_bytes(self._local, at, step + len(_DESCRIPTOR) - 1), -1
            while (found := piece.find(_DESCRIPTOR, found + 1)) >= 0:
                size, after = struct.unpack("<8xI4x4s", self._record(at + found, 20))
                if size == (at + found - start) % 2**32:
                    # Its two sizes have 4 bytes each, or 8 in zip64.
                    return at + found + (16 if after in (_LOCAL_MAGIC, _CENTRAL_MAGIC) else 24)
            at, step = at + step, min(2 * step, CHUNK)

    def tar(self) -> int:
        """Return the end of a tar archive."""
        import tarfile

        at = 0
        while True:
            try:
                info = tarfile.TarInfo.frombuf(self._record(at, 512), "latin1", "strict")
            except tarfile.HeaderError:
                return at
            at += 512 + -(-max(0, info.size) // 512) * 512

    def protobuf(self) -> int:
        """Return the end of a CNTK dictionary."""
        at = 2  # past the version, all are entries: a tag, a varint and that many bytes
        while (entry := self._record(at, 6))[0] == 0x12:
            count = next((k for k in range(1, 5) if entry[k] < 0x80), 5)
            at += 1 + count + sum([(entry[1 + k] & 0x7F) << 7 * k for k in range(count)])
        return at


def _zip64_size(extra: bytes) -> int:
    """Return the packed size in the extra field of a local header, or 0 if it has none."""
    at = 0
    while at + 20 <= len(extra):
        tag, length, _, size = struct.unpack_from("<HHQQ", extra, at)
        if tag == 1:
            return int(size)
        at += 4 + length
    return 0
