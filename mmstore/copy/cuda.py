"""Copies that have a GPU at one end or both."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from typing import NamedTuple

import xxhash

from mmstore.buffers.base import CPU, Buffer, Stored, View, gpu_index
from mmstore.buffers.cuda import in_callers_order, on_gpu
from mmstore.buffers.devices import allocate
from mmstore.buffers.slicing import SLAB, located_pieces
from mmstore.copy import pinned
from mmstore.copy.host import copy_on_host
from mmstore.copy.pinned import PinnedBuffer, Transfer, check_fits
from mmstore.copy.readahead import PageReader, page_offset
from mmstore.cuda.backends import find_torch
from mmstore.cuda.driver import check_kernels, has_kernels
from mmstore.files.local import Readable
from mmstore.kernels.scaling import Scaling
from mmstore.layout.desc import Desc
from mmstore.layout.geometry import is_byte_copy, is_dense, is_elementwise, origin, packed, strided
from mmstore.layout.ranges import CACHE_LINE, PAGE, coalesce, round_up
from mmstore.system.threads import parallel_for


def copy_all(pairs: Sequence[tuple[View, View]], scaling: Scaling | None = None) -> None:
    """Give each target the values of its source, scaled. Only those two may overlap.

    A copy within one GPU is queued on the caller's stream. Any other is over on return.
    """
    routes: dict[tuple[str, str], list[tuple[View, View]]] = defaultdict(list)
    for source, target in pairs:
        if target.desc.nbytes:
            _check(source, target, scaling)
            routes[source.buffer.device, target.buffer.device].append((source, target))
    for (start, end), routed in routes.items():
        if start == CPU:
            upload(routed, scaling)
        elif end == CPU:
            download(routed, scaling)
        elif start == end and (all(map(_is_plain, routed)) or has_kernels(gpu_index(end))):
            _within_one(routed, scaling)
        else:
            for source, target in routed:
                _through_host(source, target, scaling)


def _check(source: View, target: View, scaling: Scaling | None) -> None:
    """Refuse, before any target has changed, what the host and torch cannot do for a kernel."""
    if scaling is None and _is_plain((source, target)):
        return
    for view in (source, target):
        if view.buffer.device != CPU and not has_kernels(on_gpu(view).index):
            desc = view.desc
            is_packed = is_dense(desc) and desc == packed(desc)
            if scaling or not (is_packed or (not (desc.blocks or origin(desc)) and find_torch())):
                check_kernels(f"copying {source.desc} to {target.desc} on a GPU")


def _is_plain(pair: tuple[View, View]) -> bool:
    return is_byte_copy(pair[0].desc, pair[1].desc)


def _apart(source: View, target: View) -> View:
    """Return `source`, or a copy of it if `target` lies among its bytes."""
    start, other, nbytes = source.address, target.address, source.desc.nbytes
    if start >= other + target.desc.nbytes or other >= start + nbytes:
        return source
    spare = allocate(source.desc, source.buffer.device)
    with in_callers_order([on_gpu(source), on_gpu(spare)]) as (cuda, stream):
        cuda.copy(stream, start, spare.address, nbytes)
    return spare


def _within_one(pairs: Sequence[tuple[View, View]], scaling: Scaling | None) -> None:
    pairs = [(_apart(source, target), target) for source, target in pairs]
    with in_callers_order([on_gpu(view) for pair in pairs for view in pair]) as (cuda, stream):
        for source, target in pairs:
            old, new = source.desc, target.desc
            if scaling is None and is_byte_copy(old, new):
                cuda.copy(stream, source.address, target.address, new.nbytes)
            else:
                cuda.repack(stream, old, source.address, new, target.address, scaling)


def _through_host(source: View, target: View, scaling: Scaling | None) -> None:
    source = _apart(source, target)
    for part, counterpart, box in located_pieces(source, target, SLAB, in_order=False):
        held = allocate(packed(part.desc))
        download([(part, held)])
        upload([(held, counterpart)], scaling and scaling.part(box))


class _Part(NamedTuple):
    """Matching parts of a source, a target and a scaling. They cross the bus as `form`."""

    source: View
    form: Desc
    target: View
    scaling: Scaling | None


def _parts(
    source: View, target: View, scaling: Scaling | None, limit: int, *, as_source: bool
) -> Iterator[_Part]:
    """Yield parts whose form is that of the source or else the target, in at most `limit` bytes."""
    lead, other = (source, target) if as_source else (target, source)
    if not lead.desc.nbytes:
        return
    # A run has lost the axes that tell channels apart.
    if is_elementwise(source.desc, target.desc) and not (scaling and any(scaling.steps)):
        flat = scaling and Scaling((1,), scaling.data)
        cuts = ((*run, flat) for run in _runs(lead, other, limit))
    else:
        located = located_pieces(lead, other, limit, in_order=False)
        cuts = ((ours, theirs, scaling and scaling.part(box)) for ours, theirs, box in located)
    for part, counterpart, own in cuts:
        old, new = (part, counterpart) if as_source else (counterpart, part)
        yield _Part(old, packed(part.desc), new, own)


def _runs(lead: View, other: View, limit: int) -> Iterator[tuple[View, View]]:
    """Cut at every `limit` bytes of `lead`, which is where a file has its checksums."""
    ours, theirs = lead.desc.dtype, other.desc.dtype
    count, step = lead.desc.nbytes // ours.itemsize, limit // ours.itemsize
    for at in range(0, count, step):
        shape = (min(step, count - at),)
        yield (
            View(strided(shape, ours, (1,)), lead.buffer, lead.offset + at * ours.itemsize),
            View(strided(shape, theirs, (1,)), other.buffer, other.offset + at * theirs.itemsize),
        )


class _Piece(NamedTuple):
    """`nbytes` of `source` that fit a pinned buffer, and that `file` has at `start`.

    Without a file the host copies them, and `start` is their place in a row of all such pieces.
    They go to a `_Part`, or as they are to an address on a GPU. The bus takes a full buffer in less
    time than Python takes to describe and send a `_Part`, and only one thread runs Python.
    """

    source: Buffer
    nbytes: int
    file: Readable | None
    start: int
    expected: str | None
    target: _Part | tuple[int, int]


def is_checked_on_the_way(source: View, target: Desc) -> bool:
    """Return whether `upload` can verify all of `source`, which spares reading it twice."""
    stored, old = source.buffer.stored(), source.desc
    if not stored or stored.shadowed or stored.unsealed or not (stored.sums and all(stored.sums)):
        return False
    is_whole = old.nbytes == source.buffer.nbytes
    fits = stored.block <= pinned.CAPACITY and not stored.block % old.dtype.itemsize
    if not (is_whole and fits):
        return False
    return is_byte_copy(old, target) or (is_elementwise(old, target) and has_kernels())


def upload(
    pairs: Sequence[tuple[View, View]], scaling: Scaling | None = None, *, verify: bool = False
) -> set[Buffer]:
    """Copy sources on the host to targets on GPUs, and return when they have arrived.

    With `verify`, returns those that are `is_checked_on_the_way` and fail the check. That
    takes no `scaling`, whose pieces need not end where checksums do.
    """
    threads = pinned.threads_for(sum([source.desc.nbytes for source, _ in pairs]))
    with Transfer([on_gpu(target) for _, target in pairs], threads) as transfer:
        return upload_within(transfer, pairs, scaling, verify=verify, threads=threads)


def upload_within(
    transfer: Transfer,
    pairs: Sequence[tuple[View, View]],
    scaling: Scaling | None = None,
    *,
    verify: bool = False,
    threads: int = 1,
) -> set[Buffer]:
    """Do the work of `upload` as part of a transfer, perhaps one that another thread has made."""
    assert not (verify and scaling)
    reader = PageReader()
    damaged: set[Buffer] = set()

    def work(rows: slice) -> None:
        batch = planned[rows]
        with transfer.borrow() as staged:
            base, data = _fill(staged, batch, reader), staged.bytes
            for _, nbytes, _, start, _, target in batch:
                if isinstance(target, _Part):
                    transfer.send(staged, start - base, target.form, target.target, target.scaling)
                else:
                    transfer.send_bytes(staged, start - base, nbytes, *target)
            for source, nbytes, _, start, expected, _ in batch:
                at = start - base
                if expected and xxhash.xxh3_64_hexdigest(data[at : at + nbytes]) != expected:
                    damaged.add(source)

    if planned := list(_pieces(pairs, transfer, scaling, verify)):
        # Small pieces share a pinned buffer, and one read if they are neighbours in a file.
        _, sizes, files, starts, _, _ = zip(*planned, strict=True)
        batches = coalesce(starts, sizes, pinned.CAPACITY, gap=PAGE, keys=list(map(id, files)))
        parallel_for(lambda: work, batches, threads)
    return damaged


def _fill(staged: PinnedBuffer, batch: list[_Piece], reader: PageReader) -> int:
    """Put the pieces in a pinned buffer, and return the `start` that its first byte stands for."""
    first, last = batch[0], batch[-1]
    if first.file is not None:
        reader.read(first.file, first.start, last.start + last.nbytes - first.start, staged.data)
        return first.start - page_offset(first.file, first.start)
    for _, _, _, start, _, part in batch:
        assert isinstance(part, _Part)
        copy_on_host(part.source, View(part.form, Buffer(staged.data), start - first.start))
    return first.start


def _readable(view: View) -> Stored | None:
    stored = view.buffer.stored()
    return None if stored is None or stored.shadowed else stored


def _pieces(
    pairs: Iterable[tuple[View, View]], transfer: Transfer, scaling: Scaling | None, verify: bool
) -> Iterator[_Piece]:
    """Yield the pieces of all sources, in the order of their files."""
    located = [(_readable(source), source, target) for source, target in pairs]
    located.sort(key=lambda item: (id(item[0].source), item[0].start) if item[0] else (0, 0))
    filled = 0
    for stored, source, target in located:
        buffer, (file, start) = source.buffer, stored[:2] if stored else (None, 0)
        checked = stored if verify and is_checked_on_the_way(source, target.desc) else None
        limit = checked.block if checked else pinned.CAPACITY
        is_plain = scaling is None and is_byte_copy(source.desc, target.desc)
        if stored and is_plain:
            index, base, stop = on_gpu(target).index, target.address - source.offset, source.stop
            for at in range(source.offset, stop, limit):
                expected, size = checked.sums[at // limit] if checked else None, stop - at
                yield _Piece(
                    buffer, min(size, limit), file, start + at, expected, (index, base + at)
                )
            continue
        as_source = is_plain or transfer.has_kernels
        for part in _parts(source, target, scaling, limit, as_source=as_source):
            is_as_stored, at = part.source.desc == check_fits(part.form), part.source.offset
            if not as_source:  # nothing after the host will zero the padding
                is_as_stored = is_byte_copy(part.source.desc, part.form)
            expected, size = checked.sums[at // limit] if checked else None, part.form.nbytes
            if file is not None and is_as_stored:
                yield _Piece(buffer, size, file, start + at, expected, part)
            else:
                yield _Piece(buffer, size, None, filled, expected, part)
                filled += round_up(size, CACHE_LINE)


def download(pairs: Sequence[tuple[View, View]], scaling: Scaling | None = None) -> None:
    """Copy sources on GPUs to targets on the host."""
    threads = pinned.threads_for(sum([target.desc.nbytes for _, target in pairs]))
    with ExitStack() as stack:
        transfer = stack.enter_context(Transfer([on_gpu(source) for source, _ in pairs], threads))
        for _, target in pairs:
            stack.enter_context(target.writing(whole=True))

        def work(rows: slice) -> None:
            starts = itertools.accumulate(sizes[rows], initial=0)
            placed = list(zip(parts[rows], starts, strict=False))
            with transfer.borrow() as staged:
                for part, at in placed:
                    out = staged.data[at : at + part.form.nbytes]
                    transfer.receive(staged, out, part.source, part.form, 0, part.scaling)
                staged.synchronize()
                for part, at in placed:
                    copy_on_host(View(part.form, Buffer(staged.data), at), part.target)

        plain = [(source, View(target.desc, Buffer(target.bytes()))) for source, target in pairs]
        is_plain = all(is_byte_copy(source.desc, target.desc) for source, target in pairs)
        as_source = not (is_plain or transfer.has_kernels)
        parts = [
            part
            for pair in plain
            for part in _parts(*pair, scaling, pinned.CAPACITY, as_source=as_source)
        ]
        sizes = [round_up(check_fits(part.form).nbytes, CACHE_LINE) for part in parts]
        parallel_for(lambda: work, coalesce(None, sizes, pinned.CAPACITY), threads)
