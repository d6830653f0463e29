"""Any range of a tensor's row-major bytes, from a decoder that gives only boxes of elements."""

from collections.abc import Callable

import numpy as np

from mmstore.formats.base import boxes_between
from mmstore.layout.desc import Desc, Shape
from mmstore.layout.dtypes import Array

# Fills flat bytes with some boxes, one after another. Each is a corner and a shape.
Fill = Callable[[list[tuple[Shape, Shape]], Array], object]


def read_boxes(desc: Desc, fill: Fill, out: Array, offset: int) -> None:
    """Fill `out` with the bytes from `offset` on, which may start or end inside an element."""
    width = desc.dtype.itemsize
    first, stop = int(offset) // width, -(-(int(offset) + out.size) // width)
    whole = out if (stop - first) * width == out.size else np.empty((stop - first) * width, "u1")
    fill(list(boxes_between(desc.shape, first, stop)), whole)
    if whole is not out:
        out[:] = whole[offset % width :][: out.size]
