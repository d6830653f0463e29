"""Many ordinary arrays at once, as addresses, which costs far less than a `View` of each."""

import functools
import sys
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

import numpy as np

from mmstore.errors import Error
from mmstore.layout.desc import Desc
from mmstore.layout.dtypes import as_dtype
from mmstore.layout.geometry import strided
from mmstore.memory.advice import is_read_only
from mmstore.memory.collecting import uncollected


class Plain(NamedTuple):
    """Row-major arrays on the host, all of one `kind`, none empty and no two sharing a byte."""

    kind: str | None
    descs: list[Desc]
    addresses: list[int]
    owners: list[Any]  # which keep the bytes there, whatever another thread does


@uncollected
def as_plain(arrays: Collection[Any], *, writable: bool = False) -> Plain | None:
    """Return where `arrays` are, or `None` if any needs more care than copying its bytes."""
    classes, kind = set(map(type, arrays)), None
    if classes == {np.ndarray}:
        if writable and not all(array.flags.writeable for array in arrays):
            return None
        descs = [_row_major(a.dtype, a.shape, a.strides, a.itemsize) for a in arrays]
        addresses, owners = [array.ctypes.data for array in arrays], list(arrays)
    elif classes == {getattr(sys.modules.get("torch"), "Tensor", None)}:
        if not _are_strided_on_host(arrays):
            return None
        kind, descs = "torch", [_row_major(t.dtype, t.shape, t.stride(), 1) for t in arrays]
        addresses, owners = [t.data_ptr() for t in arrays], [t.untyped_storage() for t in arrays]
        if not all(map(_has_memory, arrays, addresses, owners)):
            return None
        borrowed = (
            at for at, owner in zip(addresses, owners, strict=True) if not owner.resizable()
        )
        if writable and any(map(is_read_only, borrowed)):
            return None
    else:
        return None
    found = [desc for desc in descs if desc]
    if len(found) < len(descs):
        return None
    order = np.argsort(starts := np.array(addresses))
    stops = starts + np.array([desc.nbytes for desc in found])
    are_apart = (stops[order][:-1] <= starts[order][1:]).all()
    return Plain(kind, found, addresses, owners) if are_apart else None


def _are_strided_on_host(tensors: Iterable[Any]) -> bool:
    dense = sys.modules["torch"].strided
    return all(
        t.layout is dense
        and t.is_cpu
        and not (t.is_quantized or t.is_nested or t.is_conj() or t.is_neg())
        for t in tensors
    )


def _has_memory(tensor: Any, address: int, storage: Any) -> bool:
    # A storage can be freed under its tensor, and a gradient that is known to be zero has none.
    start = tensor.storage_offset() * tensor.itemsize
    return bool(start + tensor.nbytes <= storage.nbytes() and address not in (0, start))


@functools.lru_cache(4096)
def _row_major(
    dtype: Any, shape: tuple[int, ...], steps: tuple[int, ...], unit: int
) -> Desc | None:
    try:
        desc = strided(tuple(shape), as_dtype(dtype), tuple([step // unit for step in steps]))
    except (Error, ZeroDivisionError):
        return None
    is_whole = steps == tuple([step * unit for step in desc.strides])
    return (
        desc if is_whole and desc.layout is None and desc.dtype.isnative and desc.nbytes else None
    )
