"""Copies that have a GPU at one end or both."""

from collections import defaultdict
from collections.abc import Sequence

from mmstore.layout.geometry import is_dense, origin, packed
from mmstore.memory.copying import is_byte_copy
from mmstore.memory.cutting import SLAB, pieces
from mmstore.memory.devices import gpu_index
from mmstore.memory.gpu.buffers import in_callers_order, on_gpu
from mmstore.memory.gpu.downloading import download
from mmstore.memory.gpu.drivers import check_kernels, has_kernels, torch_driver
from mmstore.memory.gpu.uploading import upload
from mmstore.memory.view import CPU, View, allocate


def copy_all(pairs: Sequence[tuple[View, View]], scale: float | None = None) -> None:
    """Give each target the values of its source, times `scale`. Only those two may overlap.

    A copy within one GPU is queued on the caller's stream. Any other is over on return.
    """
    routes: dict[tuple[str, str], list[tuple[View, View]]] = defaultdict(list)
    for source, target in pairs:
        if target.desc.nbytes:
            _check(source, target)
            routes[source.memory.device, target.memory.device].append((source, target))
    for (start, end), routed in routes.items():
        if start == CPU:
            upload(routed, scale)
        elif end == CPU:
            download(routed, scale)
        elif start == end and (all(map(_is_plain, routed)) or has_kernels(gpu_index(end))):
            _within_one(routed, scale)
        else:
            for source, target in routed:
                _through_host(source, target, scale)


def _check(source: View, target: View) -> None:
    """Refuse, before any target has changed, what the host and torch cannot do for a kernel."""
    if _is_plain((source, target)):
        return
    for view in (source, target):
        if view.memory.device != CPU and not has_kernels(on_gpu(view).index):
            desc = view.desc
            is_packed = is_dense(desc) and desc == packed(desc)
            if not (is_packed or (not desc.blocks and not origin(desc) and torch_driver())):
                check_kernels(f"copying {source.desc} to {target.desc} on a GPU")


def _is_plain(pair: tuple[View, View]) -> bool:
    return is_byte_copy(pair[0].desc, pair[1].desc)


def _apart(source: View, target: View) -> View:
    """Return `source`, or a copy of it if `target` lies among its bytes."""
    start, other, nbytes = source.address, target.address, source.desc.nbytes
    if start >= other + target.desc.nbytes or other >= start + nbytes:
        return source
    spare = allocate(source.desc, source.memory.device)
    with in_callers_order([on_gpu(source), on_gpu(spare)]) as (cuda, stream):
        cuda.copy(stream, start, spare.address, nbytes)
    return spare


def _within_one(pairs: Sequence[tuple[View, View]], scale: float | None) -> None:
    pairs = [(_apart(source, target), target) for source, target in pairs]
    with in_callers_order([on_gpu(view) for pair in pairs for view in pair]) as (cuda, stream):
        for source, target in pairs:
            old, new = source.desc, target.desc
            if scale is None and is_byte_copy(old, new):
                cuda.copy(stream, source.address, target.address, new.nbytes)
            else:
                cuda.repack(stream, old, source.address, new, target.address, scale)


def _through_host(source: View, target: View, scale: float | None) -> None:
    for part, counterpart in pieces(_apart(source, target), target, SLAB, in_order=False):
        held = allocate(packed(part.desc))
        download([(part, held)])
        upload([(held, counterpart)], scale)
