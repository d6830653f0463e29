"""`Tensor`: a `Desc` and memory, used like an array."""

import copy as copy_module
from collections.abc import MutableMapping
from contextlib import AbstractContextManager
from typing import Any

from mmstore.buffers.base import CPU, Buffer, Reference, View, gpu_index, shaped
from mmstore.buffers.slicing import as_basic, basic_key, selected_shape, subview
from mmstore.copy.host import source_bytes
from mmstore.copy.run import converted, copy
from mmstore.errors import DeviceError, LayoutError
from mmstore.interop import dlpack
from mmstore.interop.detect import framework_view
from mmstore.interop.torch import as_torch
from mmstore.layout.desc import Desc, Shape
from mmstore.layout.dtypes import Array, DType
from mmstore.layout.geometry import packed
from mmstore.tensor import elements
from mmstore.tensor.ndarray import NDArray, plain
from mmstore.tensor.shuffle import row_to_assign


class Tensor(NDArray):
    """A tensor in memory, in a file or on a GPU, indexed in logical coordinates in any layout.

    Tensors come from `map_tensor`, `open`, `repack`, `zeros` and `batches`. Basic indexing gives
    a `Tensor` that shares memory, or a scalar. Advanced indexing, operators and ufuncs give new
    NumPy arrays, and their in-place forms write through.
    """

    __slots__ = ("__weakref__", "_attrs", "_keys", "_kind", "_role", "_view")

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
        # Basic indices still to apply to `_view`. No `Desc` describes a cut through a block.
        self._keys: tuple[Any, ...] = ()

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
        return self._attrs

    @property
    def buffer(self) -> Any:
        """The physical bytes as a flat uint8 array, writable if the tensor is. CuPy's on a GPU."""
        view = self._whole_view()
        if self.device != CPU:
            return _gpu().as_cupy(view.flat())
        return view.buffer.lend(view.offset, view.stop)

    def numpy(self) -> Array:
        """Return an array that shares memory, writable if the tensor is."""
        view = self._strided_view()
        return shaped(view.desc, view.buffer.lend(view.offset, view.stop))

    def torch(self) -> Any:
        """Return a torch tensor that shares memory.

        torch has no read-only tensors. A write to one of a read-only file never reaches the file.
        """
        view = self._strided_view()
        if self.device != CPU:
            return _gpu().as_torch(view)
        return as_torch(view.desc, view.buffer.lend_unguarded(view.offset, view.stop))

    def cupy(self) -> Any:
        """Return a CuPy array that shares the memory of a tensor on a GPU."""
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

    def __dlpack__(self, **options: Any) -> Any:
        return elements.as_capsule(self._view, self._keys, options)

    def __dlpack_device__(self) -> tuple[int, int]:
        if self.device == CPU:
            return dlpack.CPU_DEVICE
        return dlpack.CUDA, gpu_index(self.device)

    def __getitem__(self, key: Any) -> Any:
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
        self._view.buffer.check_writable()
        if type(value) is Tensor and type(key) is int:
            value = row_to_assign(self, key, value)  # which looks at this method's caller
        key = _as_key(key)
        part = self._part(key)
        if part is None:
            self._write((*self._keys, key), value)
        elif not (isinstance(value, Tensor) and part._is_same_view(value)):  # as after `x[0] += 1`
            part._write(part._keys, value)

    def __copy__(self) -> "Tensor":
        return self._over(self._view, self._keys)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Tensor":
        view = readable_view(self)
        attrs = copy_module.deepcopy(dict(self._attrs), memo)
        fresh = converted(view, packed(view.desc), self.device)
        return Tensor(fresh, kind=self._kind, role=self._role, attrs=attrs)

    def __reduce__(self) -> tuple[Any, ...]:
        view, labels = self._view, (self._kind, self._role, dict(self._attrs))
        if reference := view.buffer.reference():
            return _from_reference, (reference, view.desc, view.offset, self._keys, *labels)
        view = readable_view(self)
        view = converted(view, packed(view.desc))
        return _from_reference, ((Buffer, (view.bytes(),)), view.desc, 0, (), *labels)

    def _over(self, view: View, keys: tuple[Any, ...]) -> "Tensor":
        tensor = Tensor(view, kind=self._kind, role=self._role, attrs=self._attrs)
        tensor._keys = keys
        return tensor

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
        if isinstance(value, Tensor) and elements.is_array_view(value._view):
            return shaped(value._view.desc, source_bytes(value._view, self._view))
        return plain(value)

    def _write(self, keys: elements.Keys, value: Any) -> None:
        if self.device != CPU and not keys:  # a copy that need not pass through NumPy
            source = readable_view(value) if isinstance(value, Tensor) else framework_view(value)
            if source and (source.desc.shape, source.desc.dtype) == (self.shape, self.dtype):
                copy(source, self._view)
                return
        elements.write(self._view, keys, self._operand(value))


def readable_view(tensor: Tensor) -> View:
    """Return a view of the values of `tensor`, copied only if it cuts through a block."""
    return elements.readable(tensor._view, tensor._keys)


def _from_reference(
    reference: Reference,
    desc: Desc,
    offset: int,
    keys: tuple[Any, ...],
    kind: str | None,
    role: str | None,
    attrs: dict[str, Any],
) -> Tensor:
    find, arguments = reference
    view = View(desc, find(*arguments), offset)
    return Tensor(view, kind=kind, role=role, attrs=attrs)._over(view, keys)


def _gpu() -> Any:
    from mmstore.interop import cuda

    return cuda


def _as_key(key: Any) -> tuple[Any, ...]:
    return tuple(map(plain, key)) if isinstance(key, tuple) else (plain(key),)
