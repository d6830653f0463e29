"""Single arrays of any framework, as sources and as targets of a copy."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from mmstore.buffers.base import CPU, View, has_element_strides, shaped, view_of_array
from mmstore.buffers.devices import allocate
from mmstore.buffers.loans import track, unguarded
from mmstore.buffers.mapped import realign
from mmstore.contents.encoder import encode_attrs
from mmstore.contents.table import Item
from mmstore.copy.run import converted, copy
from mmstore.errors import Error, UnsupportedError, an
from mmstore.interop.detect import framework_view, is_cupy, is_jax
from mmstore.interop.read_only import check_not_frozen
from mmstore.interop.torch import (
    as_torch,
    desc_of_torch,
    is_lazy,
    is_torch,
    repoint,
    using_gpus_of,
    values_of_torch,
    view_of_torch,
)
from mmstore.layout.desc import Desc
from mmstore.layout.dtypes import Array, as_dtype, is_float
from mmstore.layout.geometry import is_dense, packed, strided
from mmstore.optional import if_imported, import_torch
from mmstore.system.mmap import borrow, is_read_only
from mmstore.tensor.tensor import Tensor, readable_view


def is_array(value: object) -> bool:
    """Return whether `value` is a `Tensor`, a NumPy or CuPy array, or a torch tensor."""
    return isinstance(value, (Tensor, np.ndarray)) or is_torch(value) or is_cupy(value)


def source_view(value: Any) -> View:
    """Return a view of the values of an array, sharing its memory wherever a `Desc` can."""
    if isinstance(value, Tensor):
        return readable_view(value)
    if type(value) is not np.ndarray and (view := framework_view(value)):
        return view
    array = unguarded(_plain_array(value))
    return view_of_array(array if has_element_strides(array) else array.copy())


def item_of(value: Any) -> Item:
    """Return an array with what a file records of it."""
    if is_torch(value):
        view = values_of_torch(value)
        if value.is_mkldnn:
            return Item(view, "mkldnn")
        if isinstance(value, import_torch().nn.Parameter):
            return Item(view, "parameter" if value.requires_grad else "frozen", "param")
        return Item(view, "torch")
    view = source_view(value)
    if isinstance(value, Tensor):
        return Item(view, value._kind, value.role, encode_attrs(value.attrs))
    return Item(view, "jax" if type(value) is not np.ndarray and is_jax(value) else None)


def bound_array(view: View, *, for_torch: bool) -> Any:
    """Return a plain array or torch tensor at the very address of `view`, for a network to use.

    Unlike what `Tensor.torch` gives of a read-only file, two of one view share their memory.
    Its file must have just been opened, since bytes that are misaligned for torch move to the heap.
    """
    Tensor(view)._strided_view()
    if for_torch:
        realign(view, is_fresh=True)
    data = view.buffer.lend(view.offset, view.stop)
    if for_torch:
        return as_torch(view.desc, borrow(data, writable=True))
    track(array := shaped(view.desc, data), data)
    return array


class Located(NamedTuple):
    """Where some arrays are, as columns. `owners` keep the bytes there, whatever a thread does."""

    descs: list[Any]
    addresses: list[int]
    owners: list[Any]


def locate(arrays: Sequence[Any], *, writable: bool = False) -> Located:
    """Describe many arrays at once, which costs far less than a `View` of each.

    An array is located if it is dense, on the host and of no subclass. Any other has the address 0,
    and is for `item_of` or `as_target`, which also say what is wrong with it.
    """
    found = Located([None] * len(arrays), [0] * len(arrays), list(arrays))
    kinds = list(map(type, arrays))
    tensors = (*if_imported("torch", "Tensor"), *if_imported("torch.nn", "Parameter"))
    for classes, describe in (((np.ndarray,), _locate_numpy), (tensors, _locate_torch)):
        if rows := [row for row, kind in enumerate(kinds) if kind in classes]:
            for index, desc, at, owner in describe([arrays[row] for row in rows], writable):
                row = rows[index]
                found.descs[row], found.addresses[row], found.owners[row] = desc, at, owner
    return found


def _locate_numpy(arrays: list[Any], writable: bool) -> list[tuple[int, Desc, int, Any]]:
    descs = [
        _dense(a.dtype, a.shape, a.strides, a.itemsize)
        if a.flags.forc and not a.dtype.hasobject  # such a dtype may have no hash
        else None
        for a in arrays
    ]
    places: list[Any] = [
        desc and a.__array_interface__["data"] for desc, a in zip(descs, arrays, strict=True)
    ]
    return [
        (index, desc, place[0], arrays[index])
        for index, (desc, place) in enumerate(zip(descs, places, strict=True))
        if desc and place and not (writable and place[1])
    ]


def _locate_torch(tensors: list[Any], writable: bool) -> list[tuple[int, Desc, int, Any]]:
    torch = import_torch()
    rows = [
        index
        for index, t in enumerate(tensors)
        if t.is_cpu and t.layout is torch.strided and not (t.is_quantized or t.is_nested)
    ]
    tensors = [tensors[index] for index in rows]
    # `map` over the class's own methods takes half the time of a loop that looks each one up.
    methods = "untyped_storage", "stride", "data_ptr", "storage_offset", "is_conj", "is_neg"
    storages, *columns = (list(map(getattr(torch.Tensor, name), tensors)) for name in methods)
    sizes = map(torch.UntypedStorage.nbytes, storages)
    return [
        (index, desc, at, storage)
        for index, tensor, storage, size, strides, at, offset, is_conj, is_neg in zip(
            rows, tensors, storages, sizes, *columns, strict=True
        )
        if not (is_conj or is_neg) and (desc := _dense(tensor.dtype, tensor.shape, strides, 1))
        # A storage can be freed under its tensor, and a gradient that is known to be zero has none.
        if (start := offset * desc.dtype.itemsize) + desc.nbytes <= size and at not in (0, start)
        if at == storage.data_ptr() + start  # unless another thread has just set `tensor.data`
        if not writable or storage.resizable() or not is_read_only(at)
    ]


@functools.lru_cache(4096)
def _dense(dtype: Any, shape: tuple[int, ...], steps: tuple[int, ...], unit: int) -> Desc | None:
    """Return the `Desc` with strides of `steps` in `unit`s, unless it is empty or has gaps."""
    try:
        desc = strided(tuple(shape), as_dtype(dtype), tuple([step // unit for step in steps]))
    except (Error, ZeroDivisionError):
        return None
    return desc if desc.nbytes and is_dense(desc) and packed(desc) is desc else None


class Target(NamedTuple):
    """An array to be filled. If it has no `put`, writing to `view` is all that it takes.

    `put` is given new memory on the host that is laid out as `desc`, or any view if it `converts`.
    """

    desc: Desc
    view: View
    put: Callable[[View], object] | None = None
    converts: bool = False

    def fill(self, source: View) -> None:
        """Give the array the values of `source`."""
        if self.put is None:
            copy(source, self.view)
        else:
            self.put(source if self.converts else converted(source, self.desc))


def as_target(value: Any, device: str = CPU) -> Target:
    """Return the way to fill an array, or raise `UnsupportedError` if it is read-only.

    A meta tensor gets its memory on `device`.
    """
    if isinstance(value, Tensor):
        value._view.buffer.check_writable()
        if not value._keys:
            return Target(value.desc, value._view)
        return Target(value.desc, value._view, lambda new: value.__setitem__(..., new.array()))
    if is_torch(value):
        return _meta_target(value, device) if value.is_meta else _torch_target(value)
    if is_cupy(value):
        view = source_view(value)
        return Target(view.desc, view)
    array = _plain_array(value)
    if has_element_strides(array):
        view = view_of_array(array)
        view.buffer.check_writable()
        return Target(view.desc, view)
    view = view_of_array(array[..., None].view(np.uint8))
    view.buffer.check_writable()
    return Target(Desc(array.shape, array.dtype), view, lambda new: np.copyto(array, new.array()))


def _torch_target(value: Any) -> Target:
    check_not_frozen(value)
    view = view_of_torch(value)
    # torch has no read-only flag, and a write would kill the process. What it owns can be resized.
    is_borrowed = value.is_cpu and view.desc.nbytes and not value.untyped_storage().resizable()
    if is_borrowed and is_read_only(view.address):
        raise UnsupportedError("cannot write to this tensor: its memory is read-only; pass a clone")
    if not is_lazy(value):
        return Target(view.desc, view)
    desc = Desc(view.desc.shape, view.desc.dtype)

    def put(new: View) -> None:
        with using_gpus_of([value]):
            value.data.copy_(as_torch(desc, new.bytes()))

    return Target(desc, view, put)


def _meta_target(value: Any, device: str) -> Target:
    """A meta tensor has no memory, so it is given that of the new values."""
    desc = packed(desc_of_torch(value))
    nothing = allocate(Desc(0))
    if device != CPU:
        from mmstore.interop.cuda import sent_to_torch

        def put(new: View) -> None:
            repoint(value, sent_to_torch(new, desc, device))

        return Target(desc, nothing, put, converts=True)
    return Target(desc, nothing, lambda new: repoint(value, as_torch(desc, new.bytes())))


def widened(new: Any, old: Any) -> Any:
    """Return `new` in the dtype of `old` if it was saved in half precision and `old` has more."""
    if is_torch(new) and is_torch(old) and new.is_floating_point() and old.is_floating_point():
        return new.to(old.dtype) if new.itemsize <= 2 < old.itemsize else new
    if all(isinstance(a, np.ndarray) or is_cupy(a) for a in (new, old)) and old.dtype.kind == "f":
        return (
            new.astype(old.dtype)
            if is_float(new.dtype) and new.itemsize <= 2 < old.itemsize
            else new
        )
    return new


def mark_changed(*values: object) -> None:
    """Tell autograd which torch tensors were written, so that a stale graph raises."""
    kind = if_imported("torch", "Tensor")
    classes = {cls for cls in set(map(type, values)) if issubclass(cls, kind)}
    if tensors := [value for value in values if type(value) in classes]:
        increment = import_torch().autograd.graph.increment_version
        try:
            increment(tensors)
        except (RuntimeError, TypeError):  # older releases take no list
            for tensor in tensors:
                increment(tensor)


def _plain_array(value: Any) -> Array:
    if not isinstance(value, np.ndarray | np.generic):
        raise UnsupportedError(
            f"expected a Tensor, a NumPy array or a torch tensor, got {an(type(value).__name__)}"
        )
    if type(value) is not np.ndarray and isinstance(value, np.ma.MaskedArray):
        raise UnsupportedError(
            "a masked array would lose its mask; pass its `data` and `mask` as two arrays"
        )
    if any(isinstance(part, np.ndarray) for part in getattr(value, "__dict__", {}).values()):
        raise UnsupportedError(
            f"{an(type(value).__name__)} would lose the arrays in its attributes; "
            "keep them beside it"
        )
    as_dtype(value.dtype)
    return np.asarray(value)
