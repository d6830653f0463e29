"""Reading what the page cache lacks: past it with O_DIRECT, or into it in huge pages."""

import operator
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from queue import SimpleQueue
from typing import TypeAlias

from mmstore.files.local import LocalFile, Readable
from mmstore.layout.dtypes import Array
from mmstore.layout.ranges import PAGE, round_up
from mmstore.system.file import File
from mmstore.system.mmap import (
    HUGE_PAGE,
    PAGE_SIZE,
    FileMapping,
    populate,
    prefer_huge_pages,
    residence,
)
from mmstore.system.threads import CHUNK, parallel_for, readers_for

Span: TypeAlias = tuple[Readable | None, int, int]  # from a start to a stop

_LEAD = 32  # spans; further ahead, a file larger than memory would push itself out of the cache
_WORTH_ASKING = 1 << 20
_REGION = 8 * CHUNK  # bytes for which one answer stands, since asking is slow beside a GPU's bus
_SAMPLE = 16  # pages that speak for a whole read


def page_offset(source: Readable, start: int) -> int:
    """Return how far into a page of its file the byte at `start` lies."""
    return (source.base + start) % PAGE if isinstance(source, LocalFile) else 0


class PageReader:
    """Reads for one transfer. Threads may share it."""

    def __init__(self) -> None:
        self._direct: dict[LocalFile, File | None] = {}
        self._on_disk: dict[tuple[LocalFile, int], bool] = {}

    def read(self, source: Readable, start: int, nbytes: int, pages: Array) -> None:
        """Put bytes at their `page_offset` in `pages`, which is aligned and has a page to spare."""
        lead = page_offset(source, start)
        if isinstance(source, LocalFile) and (file := self._bypass(source, start, nbytes)):
            # Some file systems refuse only now. If the fault is real, the next read reports it.
            with suppress(OSError):
                whole = pages[: round_up(lead + nbytes, PAGE)].data
                if file.read_some(whole, source.base + start - lead) >= lead + nbytes:
                    return
        source.read_into(pages[lead : lead + nbytes], start)

    def _bypass(self, local: LocalFile, start: int, nbytes: int) -> File | None:
        if nbytes < _WORTH_ASKING:
            return None
        if (region := (local, start // _REGION)) not in self._on_disk:
            self._on_disk[region] = is_on_disk(local, start, nbytes)
        if not self._on_disk[region]:
            return None
        if local not in self._direct:
            self._direct.setdefault(local, local.file.direct(os.O_RDONLY))
        return self._direct[local]


def is_on_disk(source: Readable | None, start: int, nbytes: int) -> bool:
    """Return whether reading a large range would have to wait for the disk."""
    # Not a subclass, whose file may have only what has been fetched or unpacked so far.
    if type(source) is not LocalFile or nbytes < _WORTH_ASKING:
        return False
    return not _is_cached(source, start, nbytes)


class ReadAhead:
    """Keeps the disk busy with the spans that come next, while a reader works through them."""

    def __init__(self, spans: Sequence[Span]) -> None:
        self._spans, self._is_over = spans, False
        self._nbytes = sum([stop - start for _, start, stop in spans])
        # An item for each span that the reader has come to. Ctrl-C can leave a semaphore locked.
        self._room: SimpleQueue[None] = SimpleQueue()
        large = [s for s in spans if s[2] - s[1] >= _WORTH_ASKING]
        self.is_needed = self._nbytes >= 2 * CHUNK and any(
            is_on_disk(source, start, stop - start)
            for source, start, stop in large[len(large) // 2 :][:1] + large[-1:]
        )

    def advance(self) -> bool:
        """Say that the reader has come to another span, and return whether it is still wanted."""
        if self.is_needed:
            self._room.put(None)
        return not self._is_over

    def beside(self, read: Callable[[], None]) -> None:
        """Call `read`, and meanwhile fetch the spans if they are not in the page cache."""
        threads = readers_for(self._nbytes)

        def read_and_stop() -> None:
            try:
                read()
            finally:
                self._stop()

        def fetch() -> None:
            parallel_for(lambda: lambda span: cache(*span), self._paced(), threads)

        if self.is_needed and threads > 1:
            parallel_for(lambda: operator.call, [read_and_stop, fetch], 2, cancel=self._stop)
        else:
            read()

    def _stop(self) -> None:
        self._is_over = True
        self._room.put(None)

    def _paced(self) -> Iterator[Span]:
        for number, span in enumerate(self._spans):
            if number >= _LEAD:
                self._room.get()
            if self._is_over:
                return
            yield span


def cache(source: Readable | None, start: int, stop: int) -> None:
    """Bring a range into the page cache in huge pages. A read asks the disk for far less."""
    if isinstance(source, LocalFile) and is_on_disk(source, start, stop - start):
        start, stop = source.base + start, source.base + stop
        first, last = start - start % HUGE_PAGE, round_up(stop, HUGE_PAGE)
        with suppress(OSError):  # another thread has just closed the store
            # Not the file's own mapping, which would keep the pages mapped.
            mapping = FileMapping(source.file, first, last, "r")
            prefer_huge_pages(mapping.address(first), last - first)
            populate(mapping.address(start), stop - start)


def _is_cached(local: LocalFile, start: int, nbytes: int) -> bool:
    # The middle, since the kernel reads ahead from wherever a header or a neighbour ended.
    middle, count = local.base + start + nbytes // 2, min(_SAMPLE, nbytes // 2 // PAGE_SIZE)
    if (file := local.file).fd < 0:  # a closed store's, which is read through a mapping
        return True
    # Not the file's own mapping, since a fill from a mapped file must look for overlaps.
    mapping = FileMapping(file, middle, middle + count * PAGE_SIZE, "r")
    pages = residence(mapping.address(mapping.start), count * PAGE_SIZE)
    return not pages or 1 in pages
