"""Comparing, hashing and copying mapped bytes page by page, so that no page is dirtied in vain."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple, TypeVar

import numpy as np
import xxhash

from mmstore.buffers.mapped import FileBuffer
from mmstore.files.local import LocalFile
from mmstore.layout.dtypes import Array
from mmstore.layout.ranges import PAGE, round_up
from mmstore.native.packing import LARGE
from mmstore.system.threads import parallel_for, threads_for

T = TypeVar("T")

_SAMPLE = 16 * PAGE + 8  # bytes between those that tell a dense change from a sparse one


class Move(NamedTuple):
    """`nbytes` to copy from one offset of a file to another."""

    source: int
    target: int
    nbytes: int

    def ends(self, file: Array) -> tuple[Array, Array]:
        """Return the source and the target in a mapping of the whole file."""
        source, target, nbytes = self
        return file[source : source + nbytes], file[target : target + nbytes]


def page_total(data: memoryview, pages: Iterable[int], first: int = 0) -> int:
    """Return the sum of the checksums of some pages of `data`, whose own first is page `first`.

    Unlike a block's checksum, the total of an extent can follow a change by reading only its pages.
    """
    digest = xxhash.xxh3_64_intdigest
    return sum([digest(data[page * PAGE : (page + 1) * PAGE], first + page) for page in pages])


def differing_pages(one: Array, other: Array) -> list[int]:
    """Return the pages in which two runs of bytes of one length differ."""
    count = one.size // PAGE
    words = [
        data[: count * PAGE].view(np.uint64).reshape(count, PAGE // 8) for data in (one, other)
    ]
    found: list[int] = np.flatnonzero((words[0] != words[1]).any(axis=1)).tolist()
    is_rest_same = np.array_equal(one[count * PAGE :], other[count * PAGE :])
    return found if is_rest_same else [*found, count]


def same_pages(one: Array, other: Array, pages: Sequence[int]) -> list[int]:
    """Return those of `pages` in which two runs of bytes are equal."""
    a, b = one.data, other.data
    spans = [slice(page * PAGE, (page + 1) * PAGE) for page in pages]
    return [page for page, at in zip(pages, spans, strict=True) if bytes(a[at]) == bytes(b[at])]


def copy_pages(source: Array, target: Array, pages: Iterable[int]) -> None:
    """Copy some pages of a run of bytes."""
    new, old = source.data, target.data
    for page in pages:
        old[page * PAGE : (page + 1) * PAGE] = new[page * PAGE : (page + 1) * PAGE]


def mirror(local: LocalFile, moves: Sequence[Move], *, pad: bool) -> None:
    """Carry out `moves`, but where few pages differ copy only those.

    With `pad`, the target of a `LARGE` one has the rest of its last page to itself.
    """
    stop = max([max(move[:2]) + move.nbytes for move in moves], default=0)
    file = FileBuffer(local, 0, stop).data
    dense: list[Move] = []
    unsure: dict[Move, int] = {}
    for move in moves:
        new, old = move.ends(file)
        if move.nbytes < LARGE:
            old[...] = new
        elif 2 * np.count_nonzero(differ := new[::_SAMPLE] != old[::_SAMPLE]) > differ.size:
            dense.append(move)
        else:
            unsure[move] = move.nbytes

    def compare(move: Move) -> None:
        if 2 * len(pages := differing_pages(*move.ends(file))) * PAGE > move.nbytes:
            dense.append(move)
        else:
            copy_pages(*move.ends(file), pages)

    share_out(compare, unsure)
    share_out(lambda move: np.copyto(*move.ends(file)[::-1]), _long_runs(dense, pad))


def _long_runs(moves: list[Move], pad: bool) -> dict[Move, int]:
    """Join neighbours, up to a thread's share. memcpy(3) has non-temporal stores for long ones."""
    total = sum([move.nbytes for move in moves])
    limit, runs = -(-total // threads_for(total)), list[Move]()
    for move in sorted(moves):
        last = runs[-1] if runs else move
        gap = round_up(last.nbytes, PAGE) if pad else last.nbytes
        if last.nbytes < limit and move[:2] == (last.source + gap, last.target + gap):
            runs[-1] = last._replace(nbytes=gap + move.nbytes)
        else:
            runs.append(move)
    return {run: run.nbytes for run in runs}


def share_out(work: Callable[[T], object], sizes: Mapping[T, int]) -> None:
    """Call `work` on each key of `sizes`. Threads would only take turns for the small ones."""
    large = sorted([item for item in sizes if sizes[item] > LARGE], key=lambda item: -sizes[item])
    for item in [item for item in sizes if sizes[item] <= LARGE]:
        work(item)
    if large:
        parallel_for(lambda: work, large, threads_for(sum(sizes.values())))
