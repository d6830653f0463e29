"""Estimating how much of a state is as it was, from short windows of its tensors.

An estimate only chooses how a step is stored. A save compares every byte.
"""

import bisect
import itertools
import math
from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeAlias

import numpy as np

from mmstore.buffers.base import View
from mmstore.buffers.slicing import subview
from mmstore.copy.slabs import slabs_as
from mmstore.layout.desc import axis_order
from mmstore.layout.dtypes import Array, native_order
from mmstore.layout.geometry import packed

WINDOWS = 64  # over a whole state. In a compressed file each costs the decoding of a block
_ELEMENTS = 1024  # in a window
_MAY_DIFFER = 1 / 16  # of them. Past this a delta takes twice as long to restore as a plain file
_GOLDEN = (math.sqrt(5) - 1) / 2

Tensors: TypeAlias = Callable[[str], View | None]  # a version of a state, by name


class Window(NamedTuple):
    """Some elements of the tensor `name`, at `place` between its start at 0 and its end at 1."""

    name: str
    place: float = 0.5

    def is_alike(self, one: Tensors, other: Tensors) -> bool:
        """Return whether two versions have it, with the same bits in nearly all its elements."""
        a, b = one(self.name), other(self.name)
        if a is None or b is None or _form(a) != _form(b):
            return False
        if a.desc.blocks:  # which a box would cut through
            a, b = a.flat(), b.flat()
        box = _box(a, self.place)
        ours, theirs = subview(a, list(box)), subview(b, list(box))
        assert ours and theirs
        desc = packed(ours.desc, dtype=native_order(ours.desc.dtype))
        x, y = (np.concatenate(list(slabs_as(view, desc))) for view in (ours, theirs))
        differs: Array = (x != y).reshape(-1, desc.dtype.itemsize)
        return bool(differs.any(axis=1).mean() <= _MAY_DIFFER)


def spread_over(sizes: Mapping[str, int]) -> list[Window]:
    """Return `WINDOWS` windows that each stand for an equal share of the bytes of some tensors.

    >>> [window.name for window in spread_over({"a": 300, "b": 100})].count("b")
    16
    """
    names, edges = list(sizes), [0, *itertools.accumulate(sizes.values())]
    windows = []
    for k in range(WINDOWS):
        # Not evenly spaced, or all could fall on the same tensor of each layer.
        at = int((k + (k + 1) * _GOLDEN % 1) / WINDOWS * edges[-1])
        row = bisect.bisect_right(edges, at) - 1
        windows.append(Window(names[row], (at - edges[row]) / sizes[names[row]]))
    return windows


def _form(view: View) -> object:
    desc = view.desc
    return desc.shape, native_order(desc.dtype), desc.blocks and (desc.blocks, desc.strides)


def _box(view: View, place: float) -> list[range]:
    """Return up to `_ELEMENTS` indices that are near each other in memory."""
    shape = view.desc.shape
    index, room = int(place * math.prod(shape)), _ELEMENTS
    box = [range(1)] * len(shape)
    for axis in reversed(axis_order(view.desc)):
        index, at = divmod(index, shape[axis])
        count = min(shape[axis], room)
        start = min(at, shape[axis] - count)
        box[axis], room = range(start, start + count), room // count
    return box
