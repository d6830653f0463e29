"""The way to a GPU: threads read into pinned slots, and hash them while they cross the bus."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

import xxhash

from mmstore.layout.desc import Desc
from mmstore.memory.copying import copy, is_byte_copy
from mmstore.memory.files import PAGE, round_up
from mmstore.memory.gpu import slots
from mmstore.memory.gpu.buffers import on_gpu
from mmstore.memory.gpu.drivers import has_kernels
from mmstore.memory.gpu.parts import Part, is_elementwise, parts
from mmstore.memory.gpu.slots import Slot, Transfer, check_fits
from mmstore.memory.uncached import PageReader, page_offset
from mmstore.memory.view import CACHE_LINE, Memory, Readable, Stored, View
from mmstore.memory.workers import run_all


class _Piece(NamedTuple):
    """`nbytes` of `source` that fit a slot, and that `file` has at `start` unless it is `None`.

    They go to a `Part`, or as they are to an address on a GPU. The bus takes a slot in less time
    than Python takes to describe and send a `Part`, and only one thread runs Python.
    """

    source: Memory
    nbytes: int
    file: Readable | None
    start: int
    expected: str | None
    target: Part | tuple[int, int]


_Chunk: TypeAlias = list[tuple[_Piece, int]]  # what fills a slot, and where each piece is in it


def is_checked_on_the_way(source: View, target: Desc) -> bool:
    """Return whether `upload` can verify all of `source`, which spares reading it twice."""
    stored, old = source.memory.stored(), source.desc
    if not stored or stored.shadowed or stored.unsealed or not (stored.sums and all(stored.sums)):
        return False
    is_whole = old.nbytes == source.memory.nbytes
    fits = stored.block <= slots.SLOT and not stored.block % old.dtype.itemsize
    if not (is_whole and fits):
        return False
    return is_byte_copy(old, target) or (is_elementwise(old, target) and has_kernels())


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
            for piece, at in chunk:
                if isinstance(target := piece.target, Part):
                    transfer.send(slot, at, target.form, target.target, scale)
                else:
                    transfer.send_bytes(slot, at, piece.nbytes, *target)
            data = slot.data.data
            for (source, nbytes, _, _, expected, _), at in chunk:
                if expected and xxhash.xxh3_64_hexdigest(data[at : at + nbytes]) != expected:
                    damaged.add(source)

    pieces = _pieces(pairs, transfer, scale, verify)
    run_all(lambda: work, _chunks(pieces), threads)
    return damaged


def _fill(slot: Slot, chunk: _Chunk, reader: PageReader) -> None:
    (first, lead), (last, at) = chunk[0], chunk[-1]
    if first.file is not None:
        reader.read(first.file, first.start, at + last.nbytes - lead, slot.data)
        return
    for piece, at in chunk:
        part = piece.target
        assert isinstance(part, Part)
        copy(part.source, View(part.form, Memory(slot.data), at))


def _readable(view: View) -> Stored | None:
    stored = view.memory.stored()
    return None if stored is None or stored.shadowed else stored


def _pieces(
    pairs: Iterable[tuple[View, View]], transfer: Transfer, scale: float | None, verify: bool
) -> Iterator[_Piece]:
    """Yield the pieces of all sources, in the order of their files."""
    located = [(_readable(source), source, target) for source, target in pairs]
    located.sort(key=lambda item: (id(item[0].source), item[0].start) if item[0] else (0, 0))
    for stored, source, target in located:
        memory, (file, start) = source.memory, stored[:2] if stored else (None, 0)
        checked = stored if verify and is_checked_on_the_way(source, target.desc) else None
        limit = checked.block if checked else slots.SLOT
        is_plain = scale is None and is_byte_copy(source.desc, target.desc)
        if stored and is_plain:
            index, base, stop = on_gpu(target).index, target.address - source.offset, source.stop
            for at in range(source.offset, stop, limit):
                expected, size = checked.sums[at // limit] if checked else None, stop - at
                yield _Piece(
                    memory, min(size, limit), file, start + at, expected, (index, base + at)
                )
            continue
        as_source = is_plain or transfer.has_kernels
        for part in parts(source, target, limit, as_source=as_source):
            is_as_stored, at = part.source.desc == check_fits(part.form), part.source.offset
            if not as_source:  # nothing after the host will zero the padding
                is_as_stored = is_byte_copy(part.source.desc, part.form)
            expected, size = checked.sums[at // limit] if checked else None, part.form.nbytes
            yield _Piece(memory, size, file if is_as_stored else None, start + at, expected, part)


def _chunks(pieces: Iterable[_Piece]) -> Iterator[_Chunk]:
    """Let small pieces share a slot, and one read if they are neighbours in a file."""
    chunk: _Chunk = []
    filled = 0
    for piece in pieces:
        _, nbytes, file, start, _, _ = piece
        if chunk:
            first, lead = chunk[0]
            at = round_up(filled, CACHE_LINE) if file is None else lead + start - first.start
            is_next = file is first.file and filled <= at <= filled + PAGE
            if not (is_next and at + nbytes <= lead + slots.SLOT):
                yield chunk
                chunk = []
        if not chunk:
            at = 0 if file is None else page_offset(file, start)
        chunk.append((piece, at))
        filled = at + nbytes
    if chunk:
        yield chunk
