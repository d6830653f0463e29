"""Reading and writing the elements that a key selects, and giving them to NumPy and DLPack."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeAlias

import numpy as np

from mmstore.buffers.base import CPU, View, shaped, view_of_array
from mmstore.buffers.loans import ReadOnlyStandIn, StoreArray, track, with_tracked_views
from mmstore.buffers.private import lend_unguarded
from mmstore.buffers.slicing import element_offsets, selected_shape, touched_ranges
from mmstore.copy.run import converted, copy, on_host
from mmstore.errors import LayoutError
from mmstore.interop import dlpack
from mmstore.interop.callers import is_asking_to_keep, is_asking_to_write
from mmstore.interop.read_only import freeze, freeze_when_moved
from mmstore.interop.torch import as_torch, torch_obstacle
from mmstore.layout.desc import Desc
from mmstore.layout.dtypes import Array, dtype_name, native_order
from mmstore.layout.geometry import strided
from mmstore.system.mmap import address, borrow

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


def as_array(view: View, keys: Keys, dtype: Any = None, copy: bool | None = None) -> Array:
    """Return the values on the host, read-only unless `copy` or a cast makes them the caller's."""
    desc, buffer = view.desc, view.buffer
    if is_array_view(view):
        if copy and desc.layout is None and buffer.is_only_in_file():
            return np.asarray(_read_from_file(view), dtype)  # cheaper than a mapping for one copy
        return np.array(shaped(desc, borrow(view.bytes(), writable=False)), dtype, copy=copy)
    if copy is False:
        cause = "is blocked" if desc.blocks else f"is on {buffer.device}"
        raise LayoutError(f"{desc} {cause}, so NumPy can only have a copy of it")
    array = np.asarray(read(view, keys), dtype)
    # Read-only like the views, or a write to this copy would vanish without a word.
    array.flags.writeable = bool(copy)
    return array


def as_users_array(view: View, keys: Keys, dtype: Any, copy: bool | None) -> Array:
    """Like `as_array`, for `np.asarray`: a view is writable if that costs the file nothing."""
    is_cast = dtype is not None and np.dtype(dtype) != view.desc.dtype
    if copy or is_cast:
        return as_array(view, keys, dtype, copy)
    if is_asking_to_keep():
        array = as_array(view, keys, dtype, True)
        array.flags.writeable = False  # or with `copy=False` an edit would miss the file
        return array
    if not is_array_view(view):
        if is_asking_to_write() and not view.buffer.why_read_only():
            raise LayoutError(
                f"scikit-learn cannot work in place on {view.desc}, which is blocked or on a GPU; "
                "pass copy=True, and assign the result to the tensor"
            )
        return _standing_in(as_array(view, keys, dtype, copy), view)
    lend = view.buffer.lend if is_asking_to_write() else view.buffer.lend_implicitly
    data = lend(view.offset, view.stop)
    track(array := shaped(view.desc, data), data)
    return _standing_in(array, view)


def _standing_in(array: Array, view: View) -> Array:
    if array.flags.writeable or view.buffer.why_read_only():
        return array
    return array.view(ReadOnlyStandIn)


def lent_array(view: View) -> Array:
    """Return an array over the memory of an unblocked view, writable for as long as that is."""
    data = view.buffer.lend(view.offset, view.stop)
    if view.buffer.tracks_writes and not data.flags.writeable:  # like one from before the close
        return shaped(view.desc, data).view(StoreArray)
    return with_tracked_views(shaped(view.desc, data), data)


def lent_torch(view: View) -> Any:
    """Like `lent_array`, as a torch tensor. One of a read-only view has pages of its own."""
    data = lend_unguarded(view)
    track(tensor := as_torch(view.desc, data), data, freeze)
    if view.buffer.place() and not view.buffer.why_read_only():
        freeze_when_moved(tensor, data.base)
    return tensor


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
    # Misaligned bytes may yet be copied, unless the consumer forbids that.
    _check_exportable(desc, view.address if device != CPU or copy is False else 0)
    if device != CPU:
        from mmstore.interop.cuda import export

        return export(view, options)
    data = lend_unguarded(view)
    _check_exportable(desc, address(data))
    if view.buffer.why_read_only() and (options.get("max_version") or (0,))[0] >= 1:
        data = borrow(data, writable=False)
    # An axis of one element may still have a negative stride.
    forward = strided(desc.shape, desc.dtype, tuple(map(abs, desc.strides)))
    return dlpack.export(shaped(forward, data), options)


def _check_exportable(desc: Desc, start: int) -> None:
    # Held to torch's limits, since it aborts the process on a capsule that is past them.
    if cause := torch_obstacle(desc, start):
        raise BufferError(
            f"DLPack cannot share {desc}: {cause}. Ask for a copy, or make one with "
            f"mmstore.repack(tensor, layout='C', dtype={dtype_name(desc.dtype)!r})"
        )


def readable(view: View, keys: Keys) -> View:
    """Return a view of the values, which is a copy on the host if there are `keys`."""
    return view_of_array(as_array(view, keys)) if keys else view


def _read_from_file(view: View) -> Array:
    array, stored = np.empty(view.desc.shape, view.desc.dtype), view.buffer.stored()
    assert stored
    stored.source.read_into(array.reshape(-1).view(np.uint8), stored.start + view.offset)
    return array
