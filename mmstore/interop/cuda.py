"""Zero-copy exchange with one CuPy, torch or JAX array on a GPU."""

import functools
import sys
from typing import Any

from mmstore.buffers.base import View, gpu_index
from mmstore.buffers.cuda import CudaBuffer, check_not_captured, hand_over, in_callers_order, on_gpu
from mmstore.copy.run import copy
from mmstore.cuda.backends import flat_torch, shaped_torch
from mmstore.cuda.driver import caller_streams, check_cupy, cupy_driver, failure, scope
from mmstore.errors import DeviceError, LayoutError
from mmstore.interop import dlpack
from mmstore.interop.torch import check_shareable, torch_dtype, torch_obstacle, view_of_torch
from mmstore.layout.desc import Desc
from mmstore.layout.dtypes import DType, as_dtype, dtype_name, is_extended
from mmstore.layout.geometry import origin, strided
from mmstore.optional import import_torch

# JAX moves a smaller array as fast by itself, and may share one buffer among equal scalars.
JAX_FROM = 64 << 10


def view_of_cupy(array: Any) -> View:
    """Return a view that shares the memory of a CuPy array."""
    dtype = as_dtype(array.dtype)
    if any(stride % dtype.itemsize for stride in array.strides):
        raise LayoutError(
            f"the strides {array.strides} of this CuPy array are not whole elements; pass a copy"
        )
    desc = strided(array.shape, dtype, tuple([step // dtype.itemsize for step in array.strides]))
    start = array.data.ptr - origin(desc) * dtype.itemsize
    return View(desc, CudaBuffer(array.data.device_id, start, desc.nbytes, array.data))


def as_cupy(view: View, dtype: DType | None = None) -> Any:
    """Return a CuPy array over an unblocked view, as another `dtype` of that width if given."""
    cupy, desc, buffer = check_cupy("a CuPy array"), view.desc, on_gpu(view)
    width = desc.dtype.itemsize
    if not desc.dtype.isnative:
        raise LayoutError(
            f"CuPy cannot share the memory of {desc}: it is big-endian. "
            f"Copy it with mmstore.repack(tensor, dtype={dtype_name(desc.dtype)!r})"
        )
    owner = hand_over(buffer)
    with scope(buffer.index):
        whole = cupy.cuda.UnownedMemory(view.address, desc.nbytes, owner, buffer.index)
        pointer = cupy.cuda.MemoryPointer(whole, origin(desc) * width)
        strides = tuple([step * width for step in desc.strides])
        dtype = desc.dtype if dtype is None else dtype
        try:
            return cupy.ndarray(desc.shape, dtype, pointer, strides)
        except ValueError as error:
            raise DeviceError(
                f"this CuPy cannot hold {dtype_name(dtype)}; float8 needs CuPy 14.0.1 or later. "
                f"Upgrade it, or use torch tensors ({error})"
            ) from None


def array_interface(view: View, loans: dict[object, object]) -> dict[str, Any]:
    """Return `__cuda_array_interface__`, or raise `AttributeError` if it cannot describe `view`.

    Its consumer holds on to the tensor, so the tensor has to hold on to `loans`.
    """
    desc, buffer = view.desc, on_gpu(view)
    # Held to torch's limits, as DLPack is.
    cause = "it has no name for the dtype" if is_extended(desc.dtype) else None
    if cause := cause or torch_obstacle(desc, view.address):
        raise AttributeError(
            f"__cuda_array_interface__ cannot describe {desc}: {cause}. "
            "Use torch() or cupy(), or copy it with mmstore.repack"
        )
    with in_callers_order([buffer]) as (cuda, stream):
        cuda.synchronize(stream)  # since torch ignores the interface's own `stream`
    if (streams := caller_streams(buffer.index)) not in loans:
        loans[streams] = hand_over(buffer, cuda.legacy_stream(buffer.index))  # which Numba uses
    strides = tuple([abs(step) * desc.dtype.itemsize for step in desc.strides])
    return {
        "version": 3,
        "shape": desc.shape,
        "typestr": desc.dtype.str,
        "data": (view.address if desc.nbytes else 0, False),
        "strides": None if desc == Desc(desc.shape, desc.dtype) else strides,
        "stream": None,
    }


def new_torch(desc: Desc, device: str) -> Any:
    """Return a torch tensor in torch's own pool, for a dense `desc` that torch can have."""
    torch, dtype = check_torch(device), torch_dtype(desc.dtype)
    check_not_captured(index := gpu_index(device))  # or the graph would lend its own memory
    # torch's guard goes outside. Inside a pushed context it would lose the thread's current device.
    with torch.cuda.device(index), scope(index):
        return torch.empty_strided(desc.shape, desc.strides, dtype=dtype, device=device)


def sent_to_torch(source: View, desc: Desc, device: str) -> Any:
    """Return what `new_torch` does, with the values of `source`."""
    copy(source, view_of_torch(tensor := new_torch(desc, device)))
    return tensor


def check_torch(device: str) -> Any:
    """Return the torch module, or raise `DeviceError` if it was built without CUDA."""
    if not (torch := import_torch()).cuda.is_available():
        raise DeviceError(
            f"this build of torch cannot use {device}; install one for CUDA, or use CuPy arrays, "
            "which `load` gives with framework='numpy'"
        )
    return torch


def as_torch(view: View) -> Any:
    """Return a torch tensor that shares the memory of a view."""
    desc, buffer = view.desc, on_gpu(view)
    check_shareable(desc, view.address)
    torch, dtype = check_torch(buffer.device), torch_dtype(desc.dtype)
    owners: list[object] = []
    with torch.cuda.device(buffer.index), scope(buffer.index):  # in the order of `new_torch`
        if not desc.nbytes:  # it has no address for torch to look up
            return torch.empty(desc.shape, dtype=dtype, device=buffer.device)
        flat = flat_torch(buffer.index, view.address, desc.nbytes, owners)
    # Only now, since torch has no current stream before its first tensor.
    owners.append(hand_over(buffer))
    return shaped_torch(desc, flat, dtype)


def export(view: View, options: dict[str, Any]) -> Any:
    """Return a DLPack capsule for a view. `options` are the consumer's arguments."""
    with scope(on_gpu(view).index):
        if not cupy_driver():
            return as_torch(view).__dlpack__(**options)
        return dlpack.export_as(view.desc.dtype, functools.partial(as_cupy, view), options)


class JaxBuffer(CudaBuffer):
    """The buffer of a JAX array. Without an array, one is made when the address is first needed.

    JAX arrays never change, so only such a new one is written, before anyone has seen it. It comes
    from JAX because JAX has usually claimed most of the card. One that is `committed` is tied to
    its GPU, and a computation on several refuses it.
    """

    __slots__ = ("_committed", "_desc", "_place")
    is_private = True

    def __init__(
        self, desc: Desc, place: Any, array: Any = None, *, committed: bool = True
    ) -> None:
        super().__init__(place.local_hardware_id, 0, desc.nbytes, array)
        self._desc, self._place, self._committed = desc, place, committed

    @property
    def address(self) -> int:
        if not self._start:
            try:
                if self.owner is None:
                    self.owner = self._new_array()
                self._start = self.owner.block_until_ready().unsafe_buffer_pointer()
            except RuntimeError as error:
                raise failure(self.index, error) from None
        return self._start

    def _new_array(self) -> Any:
        jax, place = sys.modules["jax"], self._place if self._committed else None
        with jax.default_device(self._place):
            return jax.numpy.zeros(self._desc.shape, self._desc.dtype, device=place)


def jax_array(view: View) -> Any:
    """Return the JAX array behind a view of a `JaxBuffer`."""
    _ = view.address  # which makes it
    return on_gpu(view).owner


def is_worth_sharing(desc: Desc) -> bool:
    """Return whether a JAX array on a GPU should go through pinned buffers."""
    return desc.nbytes >= JAX_FROM and cupy_driver() is not None


def view_of_jax(array: Any) -> View | None:
    """Return a view of a JAX array that one GPU holds whole and in row-major order, else `None`."""
    desc = Desc(array.shape, array.dtype)
    if not (array.is_fully_replicated and is_worth_sharing(desc)):
        return None
    shard = array.addressable_shards[0]
    layout = shard.data.format.layout
    if layout.tiling or list(layout.major_to_minor) != sorted(layout.major_to_minor):
        return None
    return View(desc, JaxBuffer(desc, shard.device, shard.data))
