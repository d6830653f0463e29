"""The way to a GPU: threads read into pinned slots, and hash them while they cross the bus."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import xxhash

from mmstore.layout.desc import Desc
from mmstore.memory.copying import copy, is_byte_copy
from mmstore.memory.files import PAGE, round_up
from mmstore.memory.gpu import slots
from mmstore.memory.gpu.buffers import on_gpu
from mmstore.memory.gpu.drivers import driver
from mmstore.memory.gpu.parts import Part, is_elementwise, parts
from mmstore.memory.gpu.slots import Slot, Transfer, check_fits
from mmstore.memory.uncached import PageReader, page_offset
from mmstore.memory.view import CACHE_LINE, Memory, Readable, Stored, View
from mmstore.memory.workers import run_all


class _Placed(NamedTuple):
    """A part, where it goes in a slot, and the checksum that it must have."""

    part: Part
    at: int
    expected: str | None


class _Chunk(NamedTuple):
    """What fills a slot: one read of `file` from `start`, or else a copy of each part."""

    file: Readable | None
    start: int
    placed: list[_Placed]


def is_checked_on_the_way(source: View, target: Desc) -> bool:
    """Return whether `upload` can verify all of `source`, which spares reading it twice."""
    stored, old = source.memory.stored(), source.desc
    if not stored or stored.shadowed or stored.unsealed or not (stored.sums and all(stored.sums)):
        return False
    is_whole = old.nbytes == source.memory.nbytes
    fits = stored.block <= slots.SLOT and not stored.block % old.dtype.itemsize
    is_as_stored = is_elementwise if driver().has_kernels else is_byte_copy
    return is_whole and fits and is_as_stored(old, target)


def upload(
    pairs: Sequence[tuple[View, View]], scale: float | None = None, *, verify: bool = False
) -> set[Memory]:
    """Copy sources on the host to targets on GPUs, and return when they have arrived.

    With `verify`, returns those that are `is_checked_on_the_way` and fail the check.
    """
    threads = slots.threads_for(sum([source.desc.nbytes for source, _ in pairs]))
    with Transfer([on_gpu(target) for _, target in pairs], threads) as transfer:
        return upload_within(transfer, pairs, scale, verify=verify, threads=threads)


def upload_within(
    transfer: Transfer,
    pairs: Sequence[tuple[View, View]],
    scale: float | None = None,
    *,
    verify: bool = False,
    threads: int = 1,
) -> set[Memory]:
    """Do the work of `upload` as part of a transfer, perhaps one that another thread has made."""
    reader, damaged = PageReader(), set()

    def work(chunk: _Chunk) -> None:
        with transfer.slot() as slot:
            _fill(slot, chunk, reader)
            for part, at, _ in chunk.placed:
                transfer.send(slot, at, part.form, part.target, scale)
            for part, at, expected in chunk.placed:
                data = slot.data[at : at + part.form.nbytes].data
                if expected and xxhash.xxh3_64_hexdigest(data) != expected:
                    damaged.add(part.source.memory)

    run_all(lambda: work, _chunks(_parts(pairs, transfer.has_kernels, verify)), threads)
    return damaged


def _fill(slot: Slot, chunk: _Chunk, reader: PageReader) -> None:
    if chunk.file is None:
        for part, at, _ in chunk.placed:
            copy(part.source, View(part.form, Memory(slot.data), at))
    else:
        first, last = chunk.placed[0], chunk.placed[-1]
        reader.read(chunk.file, chunk.start, last.at + last.part.form.nbytes - first.at, slot.data)


def _readable(view: View) -> Stored | None:
    stored = view.memory.stored()
    return None if stored is None or stored.shadowed else stored


def _parts(
    pairs: Iterable[tuple[View, View]], has_kernels: bool, verify: bool
) -> Iterator[tuple[Part, Stored | None, str | None]]:
    """Yield each part in the order of its file, with that file if it has the very bytes."""
    located = [(_readable(source), source, target) for source, target in pairs]
    located.sort(key=lambda item: (id(item[0].source), item[0].start) if item[0] else (0, 0))
    for stored, source, target in located:
        checked = stored if verify and is_checked_on_the_way(source, target.desc) else None
        limit = checked.block if checked else slots.SLOT
        for part in parts(source, target, limit, as_source=has_kernels):
            is_as_stored = part.source.desc == check_fits(part.form)
            if not has_kernels:  # nothing after the host will zero the padding
                is_as_stored = is_byte_copy(part.source.desc, part.form)
            expected = checked.sums[part.source.offset // limit] if checked else None
            yield part, stored if is_as_stored else None, expected


def _chunks(parts: Iterable[tuple[Part, Stored | None, str | None]]) -> Iterator[_Chunk]:
    """Let small parts share a slot, and one read if they are neighbours in a file."""
    chunk, filled = _Chunk(None, 0, []), 0
    for part, stored, expected in parts:
        file, start = (stored.source, stored.start + part.source.offset) if stored else (None, 0)
        lead = chunk.placed[0].at if chunk.placed else 0
        at = lead + start - chunk.start if stored else round_up(filled, CACHE_LINE)
        is_next = file is chunk.file and filled <= at <= filled + PAGE
        if not (chunk.placed and is_next and at + part.form.nbytes <= lead + slots.SLOT):
            if chunk.placed:
                yield chunk
            chunk, at = _Chunk(file, start, []), 0 if file is None else page_offset(file, start)
        chunk.placed.append(_Placed(part, at, expected))
        filled = at + part.form.nbytes
    if chunk.placed:
        yield chunk
