"""A remote object behind the calls of a local file. No byte of it is fetched twice."""

import threading
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from mmstore.errors import StaleError
from mmstore.files.local import LocalFile
from mmstore.files.stream import temporary_file
from mmstore.layout.dtypes import Array
from mmstore.layout.ranges import Range, coalesce, cut
from mmstore.system.file import Bytes, cut_short
from mmstore.system.threads import parallel_for

_PAGE = 64 << 10  # fewer bytes than this cost less than a request of their own
_REQUEST = 8 << 20
_CONNECTIONS = 8  # they wait on the network, so the number of cores does not count


class _Part(NamedTuple):
    start: int
    out: Array

    @property
    def stop(self) -> int:
        return self.start + self.out.size


class RemoteFile(LocalFile):
    """An object of `size` bytes, of which a sparse temporary file keeps the pages in use.

    `get(start, stop)` fetches those bytes, or all. `is_same()` says whether the object is still the
    one that was opened; if it is not, reading raises `StaleError` and gives no new bytes.
    """

    def __init__(
        self, name: str, size: int, get: Callable[[int, int], bytes], is_same: Callable[[], bool]
    ) -> None:
        super().__init__(temporary_file(name).file)
        self.file.truncate(size)
        self._size, self._get, self._is_same = size, get, is_same
        self._present = np.zeros(-(-size // _PAGE), bool)
        self._arrival = threading.Condition()
        self._coming: set[int] = set()
        self._is_whole = False  # a server that ignores Range has sent it all

    def read_into(self, out: Bytes, offset: int) -> None:
        self._keep(offset, offset + len(out))
        super().read_into(out, offset)

    def locate(self, start: int, nbytes: int) -> tuple[int, object]:
        self._keep(start, start + nbytes)
        return super().locate(start, nbytes)

    def read_ranges(self, ranges: Iterable[tuple[int, Array]]) -> None:
        """Fetch the bytes at each start straight into its array, past the temporary file."""
        wanted = sorted(ranges, key=lambda pair: pair[0])
        rows, offsets, sizes = cut([out.size for _, out in wanted], _REQUEST)
        parts = [
            _Part(wanted[row][0] + at, wanted[row][1][at : at + _REQUEST])
            for row, at in zip(rows.tolist(), offsets.tolist(), strict=True)
        ]
        requests = coalesce([part.start for part in parts], sizes, _REQUEST, gap=_PAGE - 1)

        def work(batch: list[_Part]) -> None:
            first = batch[0].start
            data = np.empty(max(part.stop for part in batch) - first, np.uint8)
            data = batch[0].out if len(batch) == 1 else data
            for start, stop, present in self._runs(first, first + data.size):
                piece = data[start - first : stop - first]
                if present:
                    self.file.read_into(piece, start)
                else:
                    piece[:] = self._fetch(start, stop)
            if len(batch) > 1:
                for part in batch:
                    part.out[:] = data[part.start - first : part.stop - first]

        self._run(work, [parts[request] for request in requests])

    def _keep(self, start: int, stop: int) -> None:
        """Bring the pages of a range into the temporary file."""
        first, last = start // _PAGE, -(-min(stop, self._size) // _PAGE)
        if start == stop or self._present[first:last].all():
            return
        with self._arrival:
            # Two threads that read neighbouring blocks want the same page where they meet.
            self._arrival.wait_for(lambda: self._coming.isdisjoint(range(first, last)))
            self._coming.update(range(first, last))
        try:
            missing = [
                (at, min(at + _REQUEST, end))
                for begin, end, present in self._runs(first * _PAGE, min(last * _PAGE, self._size))
                if not present
                for at in range(begin, end, _REQUEST)
            ]
            self._run(lambda span: self.file.write(self._fetch(*span), span[0]), missing)
            self._present[first:last] = True
        finally:
            with self._arrival:
                self._coming.difference_update(range(first, last))
                self._arrival.notify_all()

    def _runs(self, start: int, stop: int) -> Iterator[tuple[int, int, bool]]:
        """Cut a range into the parts that the temporary file has and those that it lacks."""
        first = start // _PAGE
        pages = self._present[first : -(-stop // _PAGE)].copy()
        for change in [*(np.flatnonzero(pages[1:] != pages[:-1]) + 1).tolist(), pages.size]:
            end = min(stop, (first + change) * _PAGE)
            if start < end:
                yield start, end, bool(pages[change - 1])
            start = end

    def _fetch(self, start: int, stop: int) -> Array:
        if self._is_whole:
            self.file.read_into(kept := np.empty(stop - start, np.uint8), start)
            return kept
        data = np.frombuffer(self._get(start, stop), np.uint8)
        if data.size == self._size > stop - start:
            for begin, end, present in self._runs(0, self._size):
                if not present:
                    self.file.write(data[begin:end], begin)
            self._is_whole = True
            return data[start:stop]
        if data.size != stop - start:
            raise cut_short(self.name, start + data.size, stop)
        return data

    def _run(self, work: Callable[..., object], jobs: list[Range] | list[list[_Part]]) -> None:
        if not jobs:
            return
        try:
            parallel_for(lambda: work, jobs, min(len(jobs), _CONNECTIONS))
        except Exception:
            self._check_same()  # a range past the end of a shorter successor fails in many ways
            raise
        self._check_same()
        if self._is_whole:
            self._present[:] = True

    def _check_same(self) -> None:
        if not self._is_same():
            raise StaleError(f"{self.name} was replaced while it was being read. Load it again")
