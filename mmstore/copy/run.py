"""Copying one view into another, through a repack kernel where they differ."""

from collections.abc import Sequence

import numpy as np

from mmstore.buffers.base import CPU, View
from mmstore.buffers.devices import allocate
from mmstore.copy.host import copy_on_host
from mmstore.kernels.scaling import Scaling
from mmstore.layout.desc import Desc, Shape
from mmstore.layout.dtypes import DType
from mmstore.layout.geometry import check_copy, packed, split_groups

_COMPARED = 256 << 10  # bytes at a time


def copy(source: View, target: View, scaling: Scaling | None = None) -> None:
    """Give `target` the values of `source`, whatever their layouts, dtypes, devices and overlap."""
    check_copy(source.desc, target.desc)
    if involves_gpu(source, target):
        copy_with_gpu([(source, target)], scaling)
    else:
        copy_on_host(source, target, scaling)


def involves_gpu(source: View, target: View) -> bool:
    """Return whether either view is on a GPU."""
    return source.buffer.device != CPU or target.buffer.device != CPU


def copy_with_gpu(pairs: Sequence[tuple[View, View]], scaling: Scaling | None = None) -> None:
    """Copy each source to its target, in as few transfers as possible. Each pair `involves_gpu`."""
    if pairs:
        from mmstore.copy.cuda import copy_all

        copy_all(pairs, scaling)


def converted(source: View, desc: Desc, device: str = CPU, scaling: Scaling | None = None) -> View:
    """Return a new view on `device` with `desc` and the values of `source`."""
    target = allocate(desc, device)
    copy(source, target, scaling)
    return target


def on_host(view: View) -> View:
    """Return `view`, or a copy of it if it is on a GPU."""
    return view if view.buffer.device == CPU else converted(view, packed(view.desc))


def have_same_values(one: View, other: View, dtype: DType | None = None) -> bool:
    """Return whether two views have the same bits, once cast to `dtype` or to the second's."""
    if one == other or one.desc.shape != other.desc.shape:
        return one == other
    desc = Desc(other.desc.shape, other.desc.dtype if dtype is None else dtype)
    a, b = (
        (view if view.desc == desc and view.buffer.device == CPU else converted(view, desc)).bytes()
        for view in (one, other)
    )
    pieces = (slice(at, at + _COMPARED) for at in range(0, desc.nbytes, _COMPARED))
    return all(np.array_equal(a[piece], b[piece]) for piece in pieces)


def in_shape(view: View, shape: Shape) -> View:
    """Return a weight in `shape`, which may add or drop its axis of groups. It may be a copy."""
    old = view.desc
    if shape == old.shape:
        return view
    if len(shape) > len(old.shape) and (split := split_groups(old, *shape[:2])):
        return view._replace(desc=split)
    plain = converted(view, Desc(old.shape, old.dtype), view.buffer.device)
    return plain._replace(desc=Desc(shape, old.dtype))
