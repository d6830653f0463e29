"""Reading and writing the elements that indices select, in any layout and on any device."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeAlias

import numpy as np

from mmstore.buffers.base import CPU, View, view_of_array
from mmstore.buffers.slicing import element_offsets, selected_shape, touched_ranges
from mmstore.copy.run import converted, copy, on_host
from mmstore.layout.desc import Desc
from mmstore.layout.dtypes import Array, dtype_name

# Indices that are applied one after another. An unblocked view has at most one, an advanced one.
Keys: TypeAlias = tuple[Any, ...]

# Up to this many bytes a blocked tensor is indexed directly, which spares importing Numba.
_SMALL = 64 << 10


def is_array_view(view: View) -> bool:
    """Return whether a NumPy array can share the memory of `view`."""
    return not view.desc.blocks and view.buffer.device == CPU


def read(view: View, keys: Keys) -> Any:
    """Return a copy on the host of what `keys` select from a view that is no `is_array_view`."""
    desc = view.desc
    if not keys and (view.buffer.device != CPU or desc.nbytes > _SMALL):
        return converted(view, Desc(desc.shape, desc.dtype)).array()
    view = on_host(view)
    if not desc.blocks:
        return view.array()[keys[0]]
    return view.bytes().view(desc.dtype)[element_offsets(view.desc, keys)]


def write(view: View, keys: Keys, value: Any) -> None:
    """Assign `value`, which NumPy can read, to what `keys` select."""
    if is_array_view(view):
        _write_array(view, keys, value)
    elif keys and view.buffer.device != CPU:
        write(held := on_host(view), keys, value)
        copy(held, view)
    else:
        values = np.empty(selected_shape(view.desc.shape, keys), view.desc.dtype)
        values[...] = value
        if keys or (view.buffer.device == CPU and view.desc.nbytes <= _SMALL):
            _scatter(view, keys, values)
        else:
            copy(view_of_array(values), view)


@contextmanager
def editing(view: View, keys: Keys) -> Iterator[Array]:
    """Give an array whose changes reach what the basic `keys` select by the end of the block."""
    if is_array_view(view):
        with view.writing():
            yield view.array()
    else:
        view.buffer.check_writable()
        array = np.array(read(view, keys))
        yield array
        write(view, keys, array)


def _write_array(view: View, keys: Keys, value: Any) -> None:
    if keys:
        with view.buffer.writing(touched_ranges(view, keys[0])):
            view.array()[keys[0]] = value
    else:  # NumPy may refuse a value that does not fit, so that old bytes remain
        with view.writing(whole=_fits(value, view.desc)):
            view.array()[...] = value


def _scatter(view: View, keys: Keys, values: Array) -> None:
    offsets, width = element_offsets(view.desc, keys), values.itemsize
    if offsets.size:
        first, last = int(offsets.min()) * width, int(offsets.max()) * width
        with view.buffer.writing([(view.offset + first, view.offset + last + width)]):
            view.bytes().view(values.dtype)[offsets] = values


def _fits(value: Any, desc: Desc) -> bool:
    """Return whether assigning `value` is sure to replace every element."""
    if not isinstance(value, np.ndarray) or value.shape != desc.shape:
        return False
    return bool(value.dtype.name == dtype_name(desc.dtype))
