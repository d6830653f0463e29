"""An image as a stream, and the image of what was inside gzip."""

import io
from typing import Any

from mmstore.errors import FormatError
from mmstore.files.local import LocalFile
from mmstore.files.stream import Channel
from mmstore.system.file import File

_METADATA_BASE, _METADATA_PER_BYTE = 4 << 20, 32  # the names of tensors compress about 20 times


class FileStream(io.RawIOBase):
    """An image as a seekable file object, for the parsers of the standard library."""

    def __init__(self, local: LocalFile) -> None:
        self._local, self._size, self._at = local, local.size(), 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._at = max(0, offset + (0, self._at, self._size)[whence])
        return self._at

    def read(self, size: int | None = -1) -> bytes:
        # A length from a damaged file must not decide how much is allocated.
        left = max(0, self._size - self._at)
        return super().read(left if size is None or size < 0 else min(size, left)) or b""

    def readinto(self, buffer: Any) -> int:
        if out := memoryview(buffer)[: max(0, self._size - self._at)]:
            self._local.read_into(out, self._at)
        self._at += len(out)
        return len(out)


class GunzippedFile(LocalFile):
    """A temporary `file` with the bytes that were inside gzip: in a file, or in a channel."""

    def __init__(self, file: File, packed: LocalFile | Channel, base: int = 0) -> None:
        super().__init__(file, packed.mode if isinstance(packed, LocalFile) else "r", base)
        self.packed = packed

    def drop_descriptor(self, stop: int = 0) -> None:
        super().drop_descriptor(stop)
        if isinstance(self.packed, LocalFile):
            self.packed.drop_descriptor()


def on_disk(local: LocalFile) -> LocalFile:
    """Return the file that was opened to get `local`."""
    packed = local.packed if isinstance(local, GunzippedFile) else local
    return packed if isinstance(packed, LocalFile) else local


def packed_size(local: LocalFile) -> int:
    """Return how many bytes were read to get `local`, which for gzip may be a thousandth."""
    packed = local.packed if isinstance(local, GunzippedFile) else local
    return packed.size() if isinstance(packed, LocalFile) else packed.position


def check_metadata(name: str, nbytes: int, local: object) -> None:
    """Refuse `nbytes` of JSON that are out of all proportion to the file that they came from.

    Parsed, each byte can take 70, and deflate packs a thousand in one.
    """
    if isinstance(local, LocalFile) and nbytes > _METADATA_BASE:
        limit = _METADATA_BASE + _METADATA_PER_BYTE * packed_size(local)
        if nbytes > limit:
            raise FormatError(
                f"{name}: its metadata unpacks to {nbytes:,} bytes or more, past the limit of "
                f"{limit:,} for a file of its size. If you trust it, decompress it first"
            )
