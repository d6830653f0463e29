"""Many ordinary arrays at once, as addresses, which costs far less than a `View` of each."""

import functools
import operator
import sys
from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np

from mmstore.errors import Error
from mmstore.layout.desc import Desc
from mmstore.layout.dtypes import as_dtype
from mmstore.layout.geometry import strided
from mmstore.optional import if_imported
from mmstore.system.mmap import is_read_only

_NBYTES = operator.attrgetter("nbytes")
_FORM = operator.attrgetter("layout", "is_cpu", "is_quantized", "is_nested")


class Plain(NamedTuple):
    """Row-major arrays on the host, all of one `kind`, none empty and no two sharing a byte."""

    kind: str | None
    descs: list[Desc]
    addresses: list[int]
    owners: list[Any]  # which keep the bytes there, whatever another thread does


def as_plain(arrays: Collection[Any], *, writable: bool = False) -> Plain | None:
    """Return where `arrays` are, or `None` if any needs more care than copying its bytes."""
    classes, tensors = set(map(type, arrays)), set(if_imported("torch", "Tensor"))
    if writable:  # a parameter is filled like any tensor, but saved as another kind
        tensors.update(if_imported("torch.nn", "Parameter"))
    if classes == {np.ndarray}:
        plain = _of_numpy(arrays, writable)
    elif classes and classes <= tensors:
        plain = _of_torch(arrays, writable)
    else:
        return None
    if not plain:
        return None
    stops = sorted(map(operator.add, plain.addresses, map(_NBYTES, plain.descs)))
    return plain if all(map(operator.le, stops, sorted(plain.addresses)[1:])) else None


def _of_numpy(arrays: Collection[Any], writable: bool) -> Plain | None:
    descs: list[Any] = [_row_major(a.dtype, a.shape, a.strides, a.itemsize) for a in arrays]
    if not all(descs) or (writable and not all(array.flags.writeable for array in arrays)):
        return None
    return Plain(None, descs, [array.ctypes.data for array in arrays], list(arrays))


def _of_torch(arrays: Collection[Any], writable: bool) -> Plain | None:
    tensor, dense = sys.modules["torch"].Tensor, sys.modules["torch"].strided
    # `map` over the class's own methods takes half the time of a loop that looks each one up.
    if set(map(_FORM, arrays)) != {(dense, True, False, False)}:
        return None
    if any(map(tensor.is_conj, arrays)) or any(map(tensor.is_neg, arrays)):
        return None
    descs: list[Any] = [_row_major(t.dtype, t.shape, tensor.stride(t), 1) for t in arrays]
    if not all(descs):
        return None
    addresses, owners = (
        list(map(tensor.data_ptr, arrays)),
        list(map(tensor.untyped_storage, arrays)),
    )
    offsets = map(tensor.storage_offset, arrays)
    for desc, at, offset, owner in zip(descs, addresses, offsets, owners, strict=True):
        # A storage can be freed under its tensor, and a gradient that is known to be zero has none.
        start = offset * desc.dtype.itemsize
        if start + desc.nbytes > owner.nbytes() or at in (0, start):
            return None
        if writable and not owner.resizable() and is_read_only(at):
            return None
    return Plain("torch", descs, addresses, owners)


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
