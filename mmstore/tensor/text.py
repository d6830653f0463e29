"""A tensor's values as NumPy prints them, reading only those that are shown."""

import math

import numpy as np

from mmstore.buffers.base import CPU, View
from mmstore.buffers.lazy import LazyBuffer
from mmstore.buffers.slicing import as_basic, selected_shape, subview
from mmstore.copy.gather import elements
from mmstore.copy.run import on_host
from mmstore.layout.desc import Desc
from mmstore.layout.dtypes import Array
from mmstore.layout.geometry import axis_offsets, origin
from mmstore.tensor.base import TensorBase

_MAX_DECODED = 64 << 20  # the last value of a compressed tensor may take decoding all of it
_MAX_SHOWN = 20_000  # NumPy's summary still has 6**rank values
_NEAR = 1024  # elements of a GPU tensor that share one copy to the host


def is_costly(view: View) -> bool:
    """Return whether even a few values would take long to read."""
    return isinstance(view.buffer, LazyBuffer) and view.buffer.nbytes > _MAX_DECODED


def values_text(tensor: TensorBase) -> str | None:
    """Return what `str` gives for an array of these values, or `None` if that would take long."""
    shape, options = tensor.shape, np.get_printoptions()
    if not math.prod(shape):
        return "[]"
    if is_costly(tensor._view):
        return None
    is_cut, edge = math.prod(shape) > options["threshold"], options["edgeitems"]
    if not is_cut and math.prod(shape) > _MAX_SHOWN:  # the user has asked to see everything
        return str(tensor._values())
    # One index more than is shown, so that NumPy has something to leave out.
    kept = [
        [*range(edge + 1), *range(n - edge, n)] if is_cut and n > 2 * edge else range(n)
        for n in shape
    ]
    counts = tuple(map(len, kept))
    if math.prod(counts) > _MAX_SHOWN:
        return None
    columns = [column.reshape(-1) for column in np.meshgrid(*kept, indexing="ij")]
    values = values_at(tensor, columns).reshape(counts)
    return np.array2string(values, threshold=0) if is_cut and shape else str(values)


def values_at(tensor: TensorBase, columns: list[Array]) -> Array:
    """Return a few values, given a column of their indices for each axis."""
    view, keys = tensor._view, tensor._keys
    count = len(columns[0]) if columns else 1
    for depth in reversed(range(len(keys))):  # back to the indices of `view`
        own, columns = iter(columns), []
        for item in as_basic(keys[depth], selected_shape(view.desc.shape, keys[:depth])) or ():
            if item is None:
                next(own)
            elif isinstance(item, range):
                columns.append(item.start + item.step * next(own))
            else:
                columns.append(np.full(count, item))
    if view.buffer.device == CPU:
        return elements(view, np.transpose(columns).tolist() if columns else [()])
    desc = view.desc
    offsets = np.full(count, origin(desc))
    for axis, column in enumerate(columns):
        offsets += axis_offsets(desc, axis, column)
    flat = view._replace(desc=Desc(desc.nbytes // desc.dtype.itemsize, desc.dtype))
    values, stretches = np.empty(count, desc.dtype), offsets // _NEAR
    for stretch in set(stretches.tolist()):
        near = offsets[stretches == stretch]
        part = subview(flat, [range(int(near.min()), int(near.max()) + 1)])
        assert part
        values[stretches == stretch] = on_host(part).array()[near - near.min()]
    return values
