"""Reading bytes that the page cache does not have: past it, or into it in large pages."""

import ctypes
import mmap
import os
from contextlib import suppress

from mmstore.layout.dtypes import Array
from mmstore.memory import advice
from mmstore.memory.files import LIBC, PAGE, File, round_up
from mmstore.memory.images import Image
from mmstore.memory.view import Readable
from mmstore.memory.windows import Window

_WORTH_ASKING = 1 << 20
_SAMPLE = 16  # pages that speak for a whole read


def page_offset(source: Readable, start: int) -> int:
    """Return how far into a page of its file the byte at `start` lies."""
    return (source.base + start) % PAGE if isinstance(source, Image) else 0


class PageReader:
    """Reads for one transfer. Threads may share it."""

    def __init__(self) -> None:
        self._direct: dict[Image, File | None] = {}

    def read(self, source: Readable, start: int, nbytes: int, pages: Array) -> None:
        """Put bytes at their `page_offset` in `pages`, which is aligned and has a page to spare."""
        lead = page_offset(source, start)
        if isinstance(source, Image) and (file := self._bypass(source, start, nbytes)):
            # Some file systems refuse only now. If the fault is real, the next read reports it.
            with suppress(OSError):
                whole = pages[: round_up(lead + nbytes, PAGE)].data
                if os.preadv(file.fd, [whole], source.base + start - lead) >= lead + nbytes:
                    return
        source.read_into(pages[lead : lead + nbytes], start)

    def _bypass(self, image: Image, start: int, nbytes: int) -> File | None:
        if not is_on_disk(image, start, nbytes):
            return None
        if image not in self._direct:
            self._direct.setdefault(image, image.file.direct(os.O_RDONLY))
        return self._direct[image]


def is_on_disk(source: Readable, start: int, nbytes: int) -> bool:
    """Return whether reading a large range would have to wait for the disk."""
    # Not a subclass, whose file may have only what has been fetched or unpacked so far.
    if type(source) is not Image or nbytes < _WORTH_ASKING:
        return False
    return not _is_cached(source, start, nbytes)


def cache(source: Readable, start: int, nbytes: int) -> None:
    """Bring a range into the page cache in pages of 2 MiB. A read asks the disk for far less."""
    if isinstance(source, Image) and is_on_disk(source, start, nbytes):
        # Not the image's own window, which would keep the pages mapped.
        start += source.base
        window = Window(source.file, start, start + max(nbytes, advice.LARGE_PAGE), shared=False)
        advice.prefer_large_pages(window.address(window.start), window.stop - window.start)
        advice.populate(window.address(start), nbytes)


def _is_cached(image: Image, start: int, nbytes: int) -> bool:
    # The middle, since the kernel reads ahead from wherever a header or a neighbour ended.
    middle, _window = image.locate(start + nbytes // 2, nbytes // 2)
    count = min(_SAMPLE, nbytes // 2 // mmap.PAGESIZE)
    resident = ctypes.create_string_buffer(count)
    first = ctypes.c_void_p(middle - middle % mmap.PAGESIZE)
    failed = LIBC.mincore(first, ctypes.c_size_t(count * mmap.PAGESIZE), resident)
    return bool(failed) or any(page & 1 for page in resident.raw)
