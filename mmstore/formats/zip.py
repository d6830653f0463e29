"""The members of a zip archive as `Buffer`: mapped if they are stored, else inflated on use."""

import contextlib
import io
import shutil
import struct
import threading
import zipfile
import zlib
from collections.abc import Iterator
from typing import IO

from mmstore.buffers.base import Buffer, Stored
from mmstore.errors import CorruptError, Error, FormatError, UnsupportedError
from mmstore.files.local import LocalFile, read_bytes
from mmstore.files.stream import FileStream
from mmstore.formats.base import CheckedFileBuffer, CheckedLazyBuffer, read_pieces
from mmstore.system.file import Bytes, cut_short

_LOCAL = struct.Struct("<4s22xHH")  # the magic, and the lengths of the name and the extra field
_END, _MAX_END = b"PK\x05\x06", 22 + 0xFFFF  # the last record, which has a comment
# The last three records. The second has a magic, and the offset of the first in its archive.
_ZIP64_TAIL = struct.Struct("<56x4s4xQ26x")
_PIECE = 1 << 20
_MAX_RATIO = 1032  # deflate cannot do better, so a member that claims more is lying
_ENCRYPTED = 0x41
# `zipfile` has no one error for a damaged archive.
_DAMAGE = (zipfile.BadZipFile, zlib.error, struct.error, EOFError, ValueError, NotImplementedError)


@contextlib.contextmanager
def _refusing(name: str) -> Iterator[None]:
    try:
        yield
    except Error:
        raise
    except _DAMAGE as error:
        raise CorruptError(
            f"{name}: the zip data is cut short or damaged ({error}). Copy or download it again"
        ) from None


class Archive:
    """The `members` of a zip archive by name, checked to lie apart inside it, and its `comment`."""

    def __init__(self, local: LocalFile) -> None:
        with _refusing(local.name):
            try:
                archive = zipfile.ZipFile(FileStream(local))
            except zipfile.BadZipFile:
                _check_one_zip64(local)
                raise
        self.comment = archive.comment
        self.members: dict[str, Member] = {}
        end = 0
        for info in sorted(archive.infolist(), key=lambda info: info.header_offset):
            if not end <= info.header_offset < archive.start_dir:
                raise _misplaced(local.name)
            if not end:
                _check_first(local, info.header_offset)
            if "\\" in info.orig_filename:  # on Windows, `zipfile` would make `a/b` of `a\b`
                info.filename = info.orig_filename.partition("\0")[0]
            member = self.members[info.filename] = Member(local, archive, info)
            end = member.start + info.compress_size
        # `zipfile` stops early, and silently, in a damaged directory, so count the members.
        tail = read_bytes(local, max(0, local.size() - len(self.comment) - 22), 22)
        count, comment = struct.unpack_from("<H8xH", tail, 10)
        is_whole = tail.startswith(_END) and count in (len(archive.infolist()), 0xFFFF)
        if end > archive.start_dir or not is_whole:
            raise _misplaced(local.name)
        if lacking := comment - len(self.comment):  # where an export has its structure
            raise cut_short(local.name, local.size(), local.size() + lacking)


class Member:
    """One file in an archive, which has `size` bytes once it is unpacked, and their `crc`."""

    def __init__(self, local: LocalFile, archive: zipfile.ZipFile, info: zipfile.ZipInfo) -> None:
        self.name, self.size = f"{local.name}: member {info.filename!r}", info.file_size
        self.local, self._archive, self._info = local, archive, info
        self.comment, self.crc = info.comment, info.CRC
        self.is_stored = info.compress_type == zipfile.ZIP_STORED
        if info.flag_bits & _ENCRYPTED or info.compress_type not in (0, zipfile.ZIP_DEFLATED):
            raise UnsupportedError(
                f"{self.name} is encrypted, or compressed with another method than deflate. "
                "Unpack it, and zip it again with no password and no compression"
            )
        magic, name, extra = _LOCAL.unpack(read_bytes(local, info.header_offset, _LOCAL.size))
        self.start: int = info.header_offset + _LOCAL.size + name + extra
        packed = info.compress_size
        fits = self.size == packed if self.is_stored else self.size <= packed * _MAX_RATIO
        # The name is written twice, and no CRC covers it.
        encoded = info.orig_filename.encode("utf-8" if info.flag_bits & 0x800 else "cp437")
        is_named = read_bytes(local, info.header_offset + _LOCAL.size, name) == encoded
        if magic != b"PK\x03\x04" or not fits or not is_named:
            raise _misplaced(self.name)
        self._turn = threading.RLock()
        self._stream: IO[bytes] | None = None
        self._passed = False

    def read_into(self, out: Bytes, offset: int) -> None:
        """Fill `out`. Compressed bytes are quickest read in order, and are checked at their end."""
        if offset + len(out) > self.size:
            raise cut_short(self.name, self.size, offset + len(out))
        if self.is_stored:
            self.local.read_into(out, self.start + offset)
            return
        rest = memoryview(out)  # type: ignore[arg-type]
        with self._turn, _refusing(self.name):
            stream, self._stream = self._stream, None
            if stream is None or stream.tell() > offset:
                stream = self._archive.open(self._info)
            stream.seek(offset)
            while rest:
                if not (piece := stream.read(min(len(rest), _PIECE))):
                    raise EOFError("it ends early")
                rest[: len(piece)], rest = piece, rest[len(piece) :]
            self._passed = stream.tell() == self.size
            self._stream = None if self._passed else stream

    def read_all(self) -> bytes:
        """Return the bytes, checked."""
        # Not in one call, for which `zipfile` inflates a gigabyte whatever size the member states.
        with _refusing(self.name), self._archive.open(self._info) as stream:
            self.rewind()
            whole = io.BytesIO()
            shutil.copyfileobj(stream, whole, _PIECE)
            if whole.tell() < self.size:
                raise EOFError("it ends early")
            return whole.getvalue()

    def rewind(self) -> None:
        """Free the state of the decompressor."""
        self._stream, self._passed = None, False

    def check(self) -> bool:
        """Return whether the CRC holds. Bytes that were just inflated to the end have passed."""
        with self._turn:
            passed, self._passed = self._passed, False
            if passed:
                return True
            crc = 0
            for piece in read_pieces(self, 0, self.size):
                crc = zlib.crc32(piece.data, crc)
            self.rewind()
            return crc == self.crc

    def buffer(self, offset: int) -> Buffer:
        """Return the bytes from `offset` on."""
        local, nbytes = self.local, self.size - offset
        if self.is_stored:
            return CheckedFileBuffer(local, self.start + offset, nbytes, self.check)
        return _Inflated(
            local.name,
            nbytes,
            local.mode,
            lambda out, at: self.read_into(out, offset + at),
            self.check,
        )


class _Inflated(CheckedLazyBuffer):
    def stored(self) -> Stored | None:
        # As one block, since threads that took turns would each inflate it from the start.
        stored = super().stored()
        return stored and stored._replace(block=max(1, self.nbytes))


def _check_first(local: LocalFile, start: int) -> None:
    """`zipfile` reads the last of several archives, and passes over whatever comes before it."""
    if _END in read_bytes(local, max(0, start - _MAX_END), min(start, _MAX_END)):
        remedy = "Split the file, and save each to a file of its own"
        if local.name.endswith(".distcp"):
            remedy = "It is a part of a distributed checkpoint, so pass its directory"
        raise UnsupportedError(
            f"{local.name} holds several saves, one after another, as zip archives. The last "
            f"starts at byte {start:,}. {remedy}"
        )


def _check_one_zip64(local: LocalFile) -> None:
    """Recent releases of `zipfile` take zip64 archives of one length for a single damaged one."""
    if (size := local.size()) > _ZIP64_TAIL.size:
        tail = read_bytes(local, size - _ZIP64_TAIL.size, _ZIP64_TAIL.size)
        magic, offset = _ZIP64_TAIL.unpack(tail)
        start = size - _ZIP64_TAIL.size - offset
        if magic == b"PK\x06\x07" and start > 0 and read_bytes(local, start, 4) == b"PK\x03\x04":
            _check_first(local, start)


def _misplaced(name: str) -> FormatError:
    return CorruptError(
        f"{name}: the zip archive's directory does not agree with its data. "
        "Copy or download it again"
    )
