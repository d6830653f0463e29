"""Copying one view into another, through a repack kernel where they differ."""

from collections.abc import Sequence

import numpy as np

from mmstore.errors import LayoutError, MismatchError
from mmstore.layout.desc import Desc, axis_order
from mmstore.layout.dtypes import Array, DType, check_cast, dtype_name
from mmstore.layout.geometry import is_dense, overlaps_itself, packed
from mmstore.memory.bulk import copy_bytes
from mmstore.memory.view import CPU, View, allocate, shaped

# Below this NumPy transposes a tensor in less time than it takes to plan a repack.
_SMALL = 256 << 10


def check_copy(source: Desc, target: Desc) -> None:
    """Raise the error that copying `source` into `target` would."""
    if source.shape != target.shape:
        raise MismatchError(
            f"cannot copy shape {source.shape} into {target.shape}; shapes are logical, "
            "so they must be equal whatever the layouts"
        )
    check_cast(source.dtype, target.dtype)
    if not is_dense(target) and overlaps_itself(target):
        raise LayoutError(
            f"cannot write to {target}: its elements share memory, as in a broadcast; "
            "pass a dense target"
        )


def is_byte_copy(source: Desc, target: Desc) -> bool:
    """Return whether copying the bytes is all that it takes: no gap to skip, no padding to zero."""
    unpadded = source.padded_shape == target.padded_shape == target.shape
    return unpadded and source == target and is_dense(target)


def source_bytes(source: View, target: View) -> Array:
    """Return the bytes of `source`, copied if `target` is the same part of the same file.

    Two mappings of one file have different addresses, so no later overlap check could tell.
    """
    here, there = source.memory.place(), target.memory.place()
    if here and there and here[0] == there[0] and source.memory is not target.memory:
        shift = here[1] - there[1]
        if source.offset + shift < target.stop and target.offset < source.stop + shift:
            return source.bytes().copy()
    return source.bytes()


def copy(source: View, target: View) -> None:
    """Give `target` the values of `source`, whatever their layouts, dtypes, devices and overlap."""
    old, new = source.desc, target.desc
    check_copy(old, new)
    if involves_gpu(source, target):
        copy_with_gpu([(source, target)])
        return
    data = source_bytes(source, target)
    if is_byte_copy(old, new):
        with target.writing(whole=True):
            copy_bytes(data, target.bytes())
    elif _numpy_suffices(old, new):
        with target.writing(whole=True):
            np.copyto(target.array(), shaped(old, data))
    else:
        from mmstore.kernels.cpu import prepare  # Numba is slow to import

        run = prepare(old, new)
        with target.writing(whole=True):
            run(data, target.bytes())


def involves_gpu(source: View, target: View) -> bool:
    """Return whether either view is on a GPU."""
    return source.memory.device != CPU or target.memory.device != CPU


def copy_with_gpu(pairs: Sequence[tuple[View, View]], scale: float | None = None) -> None:
    """Copy each source to its target, in as few transfers as possible. Each pair `involves_gpu`."""
    if pairs:
        from mmstore.memory.gpu.copying import copy_all

        copy_all(pairs, scale)


def converted(source: View, desc: Desc, device: str = CPU) -> View:
    """Return a new view on `device` with `desc` and the values of `source`."""
    target = allocate(desc, device)
    copy(source, target)
    return target


def on_host(view: View) -> View:
    """Return `view`, or a copy of it if it is on a GPU."""
    return view if view.memory.device == CPU else converted(view, packed(view.desc))


def have_same_values(one: View, other: View, dtype: DType | None = None) -> bool:
    """Return whether two views have the same bits, once cast to `dtype` or to the second's."""
    if one == other or one.desc.shape != other.desc.shape:
        return one == other
    desc = Desc(other.desc.shape, other.desc.dtype if dtype is None else dtype)
    a, b = (
        (view if view.desc == desc and view.memory.device == CPU else converted(view, desc)).bytes()
        for view in (one, other)
    )
    pieces = (slice(at, at + _SMALL) for at in range(0, desc.nbytes, _SMALL))
    return all(np.array_equal(a[piece], b[piece]) for piece in pieces)


def _numpy_suffices(source: Desc, target: Desc) -> bool:
    if source.blocks or target.blocks or dtype_name(source.dtype) != dtype_name(target.dtype):
        return False
    if target.nbytes <= _SMALL:
        return True
    moving = [n > 1 and step != 0 for n, step in zip(source.shape, source.strides, strict=True)]
    old, new = ([axis for axis in axis_order(d) if moving[axis]] for d in (source, target))
    return old == new
