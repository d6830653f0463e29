"""`Tensor`: a `Desc` and memory, used like an array."""

import copy as copy_module
from collections.abc import Callable, Iterator, MutableMapping
from contextlib import AbstractContextManager
from types import EllipsisType
from typing import TYPE_CHECKING, Any, TypeAlias, overload

import numpy as np

from mmstore.buffers.base import CPU, Lease, Reference, View, gpu_index, shaped
from mmstore.buffers.loans import StoreArray
from mmstore.buffers.overlap import assigned_to, operand_for, overlaps_unseen
from mmstore.buffers.slicing import INTEGERS, as_basic, basic_key, row_view, selected_shape, subview
from mmstore.copy.run import converted, copy
from mmstore.errors import DeviceError, LayoutError
from mmstore.interop import dlpack
from mmstore.interop.detect import framework_view
from mmstore.layout.desc import Desc, Shape
from mmstore.layout.dtypes import Array, DType
from mmstore.layout.geometry import UNGROUPED, packed
from mmstore.tensor import elements
from mmstore.tensor.collate import register_collate
from mmstore.tensor.ndarray import NDArray, plain
from mmstore.tensor.pickling import by_value, found, is_for_worker, register_for_workers
from mmstore.tensor.shuffle import row_to_assign

if TYPE_CHECKING:
    from torch import Tensor as TorchTensor
else:
    TorchTensor = Any

_Integer: TypeAlias = int | np.integer[Any]
_Slice: TypeAlias = slice | EllipsisType | None

_SENT_COPY = "it is a worker's copy of a store's tensor; use Store.share, or write to its copy()"
_NO_LEASE: tuple[Lease | None, Any] = None, None
_PLAIN_KEYS = INTEGERS | {slice, type(...)}
_PLAIN_ARRAYS = frozenset([np.ndarray, np.memmap, StoreArray])
_PLAIN_VALUES = frozenset(
    [bool, int, float, complex, list, tuple]
    + [np.dtype(code).type for code in "?" + np.typecodes["AllInteger"] + np.typecodes["AllFloat"]]
)


class Tensor(NDArray):
    """A tensor in memory, in a file or on a GPU, indexed in logical coordinates in any layout.

    Tensors come from `map_tensor`, `open`, `repack`, `zeros` and `batches`. Basic indexing gives
    a `Tensor` that shares memory, or a scalar. Advanced indexing, operators and ufuncs give new
    NumPy arrays, and their in-place forms write through.

    >>> import mmstore as mm
    >>> x = mm.zeros(mm.Desc((2, 3), "int8", "ba"))
    >>> x[0] = [1, 2, 3]
    >>> x.numpy()[1] = 9  # a zero-copy view
    >>> x[:, 1].tolist(), x.buffer.tolist()
    ([2, 9], [1, 9, 2, 9, 3, 9])
    """

    __slots__ = (
        "__weakref__",
        "_attrs",
        "_keys",
        "_kind",
        "_leased",
        "_loans",
        "_role",
        "_view",
        "_whole",
    )

    def __init__(
        self,
        view: View,
        /,
        *,
        kind: str | None = None,
        role: str | None = None,
        attrs: MutableMapping[str, Any] | None = None,
    ) -> None:
        if not isinstance(view, View):
            raise TypeError("a Tensor comes from map_tensor, open, repack, zeros or batches")
        self._view = view
        self._kind = kind
        self._role = role
        self._attrs = {} if attrs is None else attrs
        self._whole = view.desc  # of the tensor whose attributes these are; its views share them
        # Basic indices still to apply to `_view`. No `Desc` describes a cut through a block.
        self._keys: tuple[Any, ...] = ()
        self._leased = _NO_LEASE
        register_collate(Tensor)
        register_for_workers(Tensor, _reduce_for_worker)

    @property
    def desc(self) -> Desc:
        """The shape, dtype and layout. A view that cuts through a block says row-major."""
        desc = self._view.desc
        return Desc(selected_shape(desc.shape, self._keys), desc.dtype) if self._keys else desc

    @property
    def shape(self) -> Shape:
        """The logical shape."""
        return self.desc.shape

    @property
    def dtype(self) -> DType:
        """The NumPy dtype."""
        return self._view.desc.dtype

    @property
    def device(self) -> str:
        """Where the memory is: `"cpu"` or `"cuda:N"`."""
        return self._view.buffer.device

    @property
    def role(self) -> str | None:
        """`"param"`, `"aux"` or `"optimizer"` for part of a saved network, else `None`."""
        return self._role

    @property
    def attrs(self) -> MutableMapping[str, Any]:
        """Named values that are saved with the tensor."""
        is_whole = not self._keys and self._view.desc == self._whole
        return self._attrs if is_whole or UNGROUPED not in self._attrs else _ViewAttrs(self._attrs)

    @property
    def buffer(self) -> Array | Any:
        """The physical bytes as a flat uint8 array, writable if the tensor is. CuPy's on a GPU."""
        view = self._whole_view()
        if self.device != CPU:
            return _gpu().as_cupy(view.flat())
        return elements.lent_array(view.flat())

    def numpy(self) -> Array:
        """Return a zero-copy NumPy array, writable for as long as the tensor is.

        Raises:
            LayoutError: The tensor is blocked. `np.asarray` gives a copy.
            DeviceError: It is on a GPU.
        """
        return elements.lent_array(self._strided_view())

    def torch(self) -> TorchTensor:
        """Return a zero-copy torch tensor, on the same device.

        torch has no read-only tensors. So each one of a read-only tensor starts from the file's
        values, and keeps what is written to it to itself. It is a copy if the file misaligns it.

        Raises:
            LayoutError: The tensor is blocked, reversed or big-endian, or writable and misaligned.
        """
        view = self._strided_view()
        lend = elements.lent_torch if self.device == CPU else _gpu().as_torch
        tensor: TorchTensor = lend(view)
        return tensor

    def cupy(self) -> Any:
        """Return a zero-copy CuPy array of a tensor on a GPU.

        Raises:
            DeviceError: The tensor is on the CPU.
            LayoutError: It is blocked.
        """
        if self.device == CPU:
            raise DeviceError(
                "the tensor is on the CPU, and CuPy needs GPU memory; "
                "copy it with mmstore.repack(tensor, device='cuda')"
            )
        return _gpu().as_cupy(self._strided_view())

    def flush(self) -> None:
        """Make what was written to a mapped tensor survive a power cut."""
        self._view.buffer.flush(self._view.offset, self._view.stop)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return elements.as_users_array(self._view, self._keys, dtype, copy)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        """What CuPy, Numba and torch read to share a tensor on a GPU. One on the CPU has none."""
        if self.device == CPU:
            raise AttributeError("a tensor on the CPU has no __cuda_array_interface__")
        self._loans: dict[object, object] = getattr(self, "_loans", {})
        interface: dict[str, Any] = _gpu().array_interface(self._view, self._loans)
        return interface

    @property
    def __jax_array__(self) -> Callable[[], Array]:
        # JAX would take `__cuda_array_interface__` next, and not keep the tensor's memory alive.
        if self.device == CPU:
            raise AttributeError("a tensor on the CPU has no __jax_array__")
        return self._values  # a JAX array would be narrowed to 32 bits before the caller's cast

    def __dlpack__(self, **options: Any) -> Any:
        return elements.as_capsule(self._view, self._keys, options)

    def __dlpack_device__(self) -> tuple[int, int]:
        if self.device == CPU:
            return dlpack.CPU_DEVICE
        return dlpack.CUDA, gpu_index(self.device)

    @overload
    def __getitem__(self, key: _Slice) -> "Tensor": ...
    # Integers on every axis give a scalar, and types do not know the rank. With `np.generic` in
    # place of `Any`, each `x[0][1]` would need an `isinstance`.
    @overload
    def __getitem__(self, key: _Integer | tuple[_Integer | _Slice, ...]) -> "Tensor | Any": ...  # type: ignore[overload-overlap]
    @overload
    def __getitem__(
        self, key: "list[Any] | tuple[object, ...] | range | Array | Tensor | TorchTensor"
    ) -> Array: ...

    def __getitem__(self, key: Any) -> Any:
        # The fast paths: one element, and one row.
        kind, desc = type(key), self._view.desc
        is_integer, rank = kind in INTEGERS, len(desc.shape)
        if is_integer and rank > 1 and not desc.blocks:
            return self._row(int(key))
        if (
            rank == 1
            if is_integer
            else kind is tuple and len(key) == rank and INTEGERS.issuperset(map(type, key))
        ):
            lease, array = self._leased
            if lease is None or (held := lease.hold()) is None:
                lease, array, held = self._renew()
            if held is not None:
                return array[key]
        key = _as_key(key)
        part = self._part(key)
        if part is None:
            if elements.is_array_view(self._view):
                return self._values()[key]
            return elements.read(self._view, (*self._keys, key))
        if part.shape or any(item is ... for item in key):
            return part
        return part._values()[()]

    def __setitem__(self, key: Any, value: Any) -> None:
        kind = type(key)
        if type(value) is Tensor and kind is int:
            value = row_to_assign(self, key, value)  # which looks at this method's caller
        # The fast path: NumPy alone understands the key, and the value or its array.
        if kind in _PLAIN_KEYS or (kind is tuple and _PLAIN_KEYS.issuperset(map(type, key))):
            if type(value) in _PLAIN_VALUES:
                lease, array = self._leased
                if lease and lease.write(self._view, array, key, value):
                    return
                lease, array, _ = self._renew()
                if lease and lease.write(self._view, array, key, value):
                    return
            elif type(value) in _PLAIN_ARRAYS:
                lease, array = self._leased
                if not lease or lease.hold() is None:
                    lease, array, _ = self._renew()
                if lease and overlaps_unseen(value, array):
                    value = value.copy()
                if lease and lease.write(self._view, array, key, value):
                    return
            elif type(value) is Tensor and self._write_leased(key, value):
                return
        self._view.buffer.check_writable()
        key = _as_key(key)
        part = self._part(key)
        if part is None:
            self._write((*self._keys, tuple(map(self._operand, key))), value)
        elif not (isinstance(value, Tensor) and part._is_same_view(value)):  # as after `x[0] += 1`
            part._write(part._keys, value)

    def __copy__(self) -> "Tensor":
        return self._copy(dict(copy_module.copy(self._attrs)))

    def __deepcopy__(self, memo: dict[int, Any]) -> "Tensor":
        return self._copy(copy_module.deepcopy(dict(self._attrs), memo))

    def __reduce__(self) -> tuple[Any, ...]:
        return _reduce_for_worker(self) if is_for_worker() else _reduce_to_values(self)

    def _copy(self, attrs: dict[str, Any]) -> "Tensor":
        attrs = {key: attrs[key] for key in self.attrs}
        view = readable_view(self)
        fresh = converted(view, packed(view.desc), self.device)
        return Tensor(fresh, kind=self._kind, role=self._role, attrs=attrs)

    def _over(self, view: View, keys: tuple[Any, ...]) -> "Tensor":
        tensor = object.__new__(Tensor)  # half the time of a call to the class
        tensor._view, tensor._keys, tensor._leased = view, keys, _NO_LEASE
        tensor._kind, tensor._role, tensor._attrs = self._kind, self._role, self._attrs
        tensor._whole = self._whole
        return tensor

    def _renew(self) -> tuple[Lease | None, Any, Array | None]:
        """Return a lease if there can be one, the array over it, and what its `hold` gives."""
        lease, array = self._leased
        if lease and (held := lease.hold()) is not None:
            return lease, array, held
        view = self._view
        if view.desc.blocks or (lease := view.buffer.lease()) is None:
            return None, None, None
        array = shaped(view.desc, lease.data[view.offset : view.stop])
        self._leased = lease, array
        return lease, array, lease.hold()

    def _write_leased(self, key: Any, value: "Tensor") -> bool:
        lease, array, _ = self._renew()
        if lease is None:
            return False
        source, values, held = value._renew()
        if source is None or held is None:
            return False
        # NumPy cannot see an overlap between two mappings of one file.
        if value._view.buffer is not self._view.buffer and source.overlaps(lease):
            return False
        return lease.write(self._view, array, key, values)

    def _row(self, index: int) -> "Tensor":
        size = self._view.desc.shape[0]
        if not -size <= index < size:
            raise IndexError(f"index {index} is out of bounds for axis 0 of size {size}")
        row = self._over(row_view(self._view, index % size), ())
        lease, array = self._leased
        if lease:
            row._leased = lease, array[index]
        return row

    def _values(self) -> Array:
        return elements.as_array(self._view, self._keys)

    def _editing(self) -> AbstractContextManager[Array]:
        return elements.editing(self._view, self._keys)

    def _is_same_view(self, other: "Tensor") -> bool:
        return not (self._keys or other._keys) and self._view == other._view

    def _part(self, key: tuple[Any, ...]) -> "Tensor | None":
        """Return the tensor that a basic index selects, or `None` for an advanced one."""
        basic = as_basic(key, self.shape)
        if basic is None:
            return None
        view = None if self._keys else subview(self._view, basic)
        if view is not None:
            return self._over(view, ())
        return self._over(self._view, (*self._keys, basic_key(basic)))

    def _whole_view(self) -> View:
        if self._keys:
            raise LayoutError(
                "this view cuts through a block, so it has no buffer of its own; "
                "assign to it, or copy it with mmstore.repack(tensor, layout='C')"
            )
        return self._view

    def _strided_view(self) -> View:
        if self._view.desc.blocks:
            raise LayoutError(
                f"{self._view.desc} is blocked, so no strided array can share its memory; "
                "use `buffer`, or copy it with mmstore.repack(tensor, layout='C')"
            )
        return self._view

    def _operand(self, value: Any) -> Any:
        return operand_for(self._view.bytes(), plain(value)) if self.device == CPU else plain(value)

    def _write(self, keys: elements.Keys, value: Any) -> None:
        if self.device != CPU and not keys:  # a copy that need not pass through NumPy
            source = readable_view(value) if isinstance(value, Tensor) else framework_view(value)
            if source and (source.desc.shape, source.desc.dtype) == (self.shape, self.dtype):
                copy(source, self._view)
                return
        value = plain(value)
        if elements.is_array_view(self._view):  # any other is written from a copy
            value = assigned_to(self._view.bytes(), value, self.dtype)
        elements.write(self._view, keys, value)


def readable_view(tensor: Tensor) -> View:
    """Return a view of the values of `tensor`, copied only if it cuts through a block."""
    return elements.readable(tensor._view, tensor._keys)


class _ViewAttrs(MutableMapping[str, Any]):
    """The attributes of a grouped weight, as a view has them: its axes are not the weight's."""

    def __init__(self, attrs: MutableMapping[str, Any]) -> None:
        self._attrs = attrs

    def __getitem__(self, key: str) -> Any:
        if key == UNGROUPED:
            raise KeyError(key)
        return self._attrs[key]

    def __setitem__(self, key: str, value: Any) -> None:
        self._attrs[key] = value

    def __delitem__(self, key: str) -> None:
        del self._attrs[key]

    def __iter__(self) -> Iterator[str]:
        return iter([key for key in self._attrs if key != UNGROUPED])

    def __len__(self) -> int:
        return len(self._attrs) - (UNGROUPED in self._attrs)

    def __repr__(self) -> str:
        return repr(dict(self))


def _from_reference(
    reference: Reference,
    desc: Desc,
    offset: int,
    keys: tuple[Any, ...],
    kind: str | None,
    role: str | None,
    attrs: dict[str, Any],
) -> Tensor:
    view = View(desc, found(reference), offset)
    return Tensor(view, kind=kind, role=role, attrs=attrs)._over(view, keys)


def _reduce_to_values(tensor: Tensor, cause: str | None = None) -> tuple[Any, ...]:
    cause = tensor._view.buffer.why_copies_are_read_only() or cause
    values, desc = by_value(readable_view(tensor), cause)
    return _from_reference, (values, desc, 0, (), tensor._kind, tensor._role, dict(tensor.attrs))


def _reduce_for_worker(tensor: Tensor) -> tuple[Any, ...]:
    """Pickle a mapped tensor as a reference, as torch does for `multiprocessing` alone."""
    view = tensor._view
    if (reference := view.buffer.reference()) is None:
        return _reduce_to_values(tensor, _SENT_COPY if view.buffer.tracks_writes else None)
    labels = tensor._kind, tensor._role, dict(tensor.attrs)
    return _from_reference, (reference, view.desc, view.offset, tensor._keys, *labels)


def _gpu() -> Any:
    from mmstore.interop import cuda

    return cuda


def _as_key(key: Any) -> tuple[Any, ...]:
    return tuple(map(plain, key)) if isinstance(key, tuple) else (plain(key),)
