"""Batches with a GPU at either end: gathered on one, or sent to one a step ahead."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

from mmstore.buffers.base import View
from mmstore.buffers.cuda import follow, on_gpu
from mmstore.buffers.devices import allocate
from mmstore.copy.cuda import upload_within
from mmstore.copy.pinned import Transfer, threads_for
from mmstore.copy.run import converted
from mmstore.cuda.driver import check_cupy, check_kernels, scope
from mmstore.interop.cuda import as_cupy, view_of_cupy
from mmstore.kernels.scaling import Scaling
from mmstore.layout.desc import Desc
from mmstore.layout.dtypes import DTYPES, Array
from mmstore.layout.geometry import strided
from mmstore.system.threads import delegated, thread_limit, usable_cores


class Delivery(NamedTuple):
    """Part of a batch that `gather` makes on the host, and that is wanted on a GPU as `desc`."""

    gather: Callable[[], View]
    desc: Desc
    device: str
    scaling: Scaling | None


def prefetched(steps: Iterable[Sequence[Delivery]]) -> Iterator[list[View]]:
    """Yield what each step delivers. A thread works on the next while the caller has this one.

    With one usable thread there is none, and each step is done when it is asked for.
    """
    reads_ahead = usable_cores() > 1
    with ThreadPoolExecutor(1, "mmstore-prefetch") as worker:
        coming: Future[list[View]] | None = None
        for deliveries in steps:
            # On this thread: the new memory may be an old batch's, which its streams still read.
            targets = [allocate(each.desc, each.device) for each in deliveries]
            threads = threads_for(sum([target.desc.nbytes for target in targets]))
            if reads_ahead:
                threads = min(threads, thread_limit() - 1)  # the caller's counts too
            transfer = Transfer(map(on_gpu, targets), threads)
            work = functools.partial(_deliver, transfer, deliveries, targets, threads)
            if not reads_ahead:
                yield work()
                continue
            ready, coming = coming, worker.submit(delegated(work))
            if ready:
                yield ready.result()
        if coming:
            yield coming.result()


def _deliver(
    transfer: Transfer, deliveries: Sequence[Delivery], targets: list[View], threads: int
) -> list[View]:
    with transfer:
        pairs = defaultdict(list)  # those that are scaled alike share a pinned buffer
        for delivery, target in zip(deliveries, targets, strict=True):
            pairs[delivery.scaling].append((delivery.gather(), target))
        for scaling, alike in pairs.items():
            upload_within(transfer, alike, scaling, threads=threads)
    return targets


def gatherer(view: View, axis: int) -> Callable[[Array], View]:
    """Return the function that takes indices of `axis` from a view on a GPU, into new memory."""
    cupy, dtype, buffer = check_cupy("taking batches from a GPU"), view.desc.dtype, on_gpu(view)
    check_kernels("taking batches from a GPU")
    if view.desc.blocks or not dtype.isnative:
        dtype = dtype.newbyteorder("=")
        view = converted(view, Desc(view.desc.shape, dtype), buffer.device)
    array = as_cupy(view, DTYPES.get(f"uint{8 * dtype.itemsize}"))  # CuPy lacks some dtypes

    def take(indices: Array) -> View:
        follow(on_gpu(view))
        with scope(buffer.index):
            taken = view_of_cupy(array.take(cupy.asarray(indices), axis))
        return taken._replace(desc=strided(taken.desc.shape, dtype, taken.desc.strides))

    return take
