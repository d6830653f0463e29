"""What `__array__` and `__dlpack__` give for the elements that basic `keys` select from a view."""

from typing import Any

import numpy as np

from mmstore.buffers.base import CPU, View, shaped, view_of_array
from mmstore.copy.run import converted
from mmstore.errors import LayoutError
from mmstore.interop import dlpack
from mmstore.interop.torch import torch_obstacle
from mmstore.layout.desc import Desc
from mmstore.layout.dtypes import Array, dtype_name, native_order
from mmstore.layout.geometry import strided
from mmstore.system.mmap import borrow
from mmstore.tensor import elements
from mmstore.tensor.elements import Keys


def as_array(view: View, keys: Keys, dtype: Any = None, copy: bool | None = None) -> Array:
    """Return the values on the host, read-only unless `copy` or a cast makes them the caller's."""
    desc, buffer = view.desc, view.buffer
    if elements.is_array_view(view):
        if copy and desc.layout is None and buffer.is_only_in_file():
            return np.asarray(_read_from_file(view), dtype)  # cheaper than a mapping for one copy
        return np.array(shaped(desc, borrow(view.bytes(), writable=False)), dtype, copy=copy)
    if copy is False:
        cause = "is blocked" if desc.blocks else f"is on {buffer.device}"
        raise LayoutError(f"{desc} {cause}, so NumPy can only have a copy of it")
    array = np.asarray(elements.read(view, keys), dtype)
    # Read-only like the views, or a write to this copy would vanish without a word.
    array.flags.writeable = bool(copy)
    return array


def as_capsule(view: View, keys: Keys, options: dict[str, Any]) -> Any:
    """Return a DLPack capsule, or raise `BufferError`. `options` are the consumer's arguments."""
    device, copy, native = view.buffer.device, options.get("copy"), native_order(view.desc.dtype)
    is_moved = options.get("dl_device") == dlpack.CPU_DEVICE and copy is not False
    if copy if device == CPU else is_moved:
        return dlpack.export(as_array(view, keys, native, True), options)
    if copy:
        view, options = readable(view, keys), {**options, "copy": None}
        view = converted(view, Desc(view.desc.shape, native), device)
    desc = view.desc
    # Held to torch's limits, since it aborts the process on a capsule that is past them.
    if cause := torch_obstacle(desc, view.address):
        raise BufferError(
            f"DLPack cannot share {desc}: {cause}. Ask for a copy, or make one with "
            f"mmstore.repack(tensor, layout='C', dtype={dtype_name(native)!r})"
        )
    if device != CPU:
        from mmstore.interop.cuda import export

        return export(view, options)
    data = view.buffer.lend_unguarded(view.offset, view.stop)
    if view.buffer.why_read_only() and (options.get("max_version") or (0,))[0] >= 1:
        data = borrow(data, writable=False)
    # An axis of one element may still have a negative stride.
    forward = strided(desc.shape, desc.dtype, tuple(map(abs, desc.strides)))
    return dlpack.export(shaped(forward, data), options)


def readable(view: View, keys: Keys) -> View:
    """Return a view of the values, which is a copy on the host if there are `keys`."""
    return view_of_array(as_array(view, keys)) if keys else view


def _read_from_file(view: View) -> Array:
    array, stored = np.empty(view.desc.shape, view.desc.dtype), view.buffer.stored()
    assert stored
    stored.source.read_into(array.reshape(-1).view(np.uint8), stored.start + view.offset)
    return array
