"""Unpacking gzip into a temporary file, so that what is inside can be mapped."""

import io
from typing import Any

from mmstore.errors import CorruptError
from mmstore.memory.channels import temporary_image, unpacking_errors
from mmstore.memory.images import Image
from mmstore.memory.workers import CHUNK


class ImageStream(io.RawIOBase):
    """An image as a seekable file object, for the parsers of the standard library."""

    def __init__(self, image: Image) -> None:
        self._image, self._size, self._at = image, image.size(), 0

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
            self._image.read_into(out, self._at)
        self._at += len(out)
        return len(out)


class Unpacked(Image):
    """The bytes inside the gzip file `packed`, whose CRC they have passed."""

    def __init__(self, packed: Image) -> None:
        import gzip

        file, size = temporary_image(packed.name).file, 0
        try:
            with gzip.GzipFile(fileobj=ImageStream(packed)) as stream:
                while piece := stream.read(CHUNK):
                    file.write(piece, size)
                    size += len(piece)
        except unpacking_errors() as error:
            raise CorruptError(
                f"{packed.name}: its gzip data is cut short or damaged ({error}). "
                "Copy or download it again"
            ) from None
        super().__init__(file, packed.mode)
        self.packed = packed


def on_disk(image: Image) -> Image:
    """Return the file that was opened to get `image`."""
    return image.packed if isinstance(image, Unpacked) else image
