"""Sharing memory with single torch tensors. torch is imported only when one is asked for."""

import functools
import sys
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from mmstore.buffers.base import View, lent_buffer, shaped
from mmstore.buffers.devices import unusable
from mmstore.errors import LayoutError, UnsupportedError, an
from mmstore.layout.desc import Desc
from mmstore.layout.dtypes import Array, DType, as_dtype, dtype_name, is_extended, is_narrow
from mmstore.layout.geometry import origin, strided
from mmstore.optional import import_torch
from mmstore.system.mmap import address


def is_torch(value: object) -> bool:
    """Return whether `value` is a torch tensor, without importing torch."""
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def is_ordinary_torch(value: Any) -> bool:
    """Return whether `value` is a strided `Tensor` or `Parameter`, of no subclass."""
    torch: Any = sys.modules.get("torch")
    if not torch or type(value) not in (torch.Tensor, torch.nn.Parameter):
        return False
    return value.layout is torch.strided and not value.is_quantized


def is_meta(value: Any) -> bool:
    """Return whether `value` is a torch tensor that has no memory."""
    return is_torch(value) and value.is_meta


def is_lazy(tensor: Any) -> bool:
    """Return whether the values of `tensor` are the conjugate or negative of its bytes."""
    return bool(tensor.is_conj() or tensor.is_neg())


def torch_dtype(dtype: DType) -> Any:
    """Return torch's name for `dtype`."""
    found = getattr(import_torch(), dtype_name(dtype), None)
    if found is None:
        remedy = "keep it" if is_narrow(dtype) else "cast it, or keep it"
        raise UnsupportedError(f"torch has no {dtype_name(dtype)}; {remedy} as a NumPy array")
    return found


def desc_of_torch(tensor: Any) -> Desc:
    """Return the description of a strided tensor."""
    return _desc(tensor.shape, tensor.dtype, tensor.stride())


@functools.lru_cache(4096)
def _desc(shape: Any, dtype: Any, strides: tuple[int, ...]) -> Desc:
    return strided(tuple(shape), as_dtype(dtype), strides)


def repoint(tensor: Any, new: Any) -> None:
    """Make `tensor` use the memory of `new`. It stays the object that others refer to."""
    if not (tensor.is_meta or new.is_meta):
        tensor.data = new
        return
    # `data` cannot change the device type, and `torch.utils.swap_tensors`, which wraps this call,
    # refuses the weights of an RNN because the RNN holds weak references to them.
    import_torch()._C._swap_tensor_impl(tensor, new.detach().requires_grad_(tensor.requires_grad))


def view_of_torch(tensor: Any) -> View:
    """Return a view of the bytes of a dense tensor, whether or not it `is_lazy`."""
    torch = import_torch()
    if tensor.is_meta or torch.nn.parameter.is_lazy(tensor):
        raise UnsupportedError(
            "a meta or uninitialized tensor has no values; load its weights first, or run a lazy "
            "module's first forward pass"
        )
    if not (tensor.is_cpu or tensor.is_cuda):
        raise unusable(tensor.device)
    wrapped = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    if wrapped and hasattr(tensor, "full_tensor"):
        raise UnsupportedError(
            "a DTensor is spread over ranks; use mmstore.Checkpoints or mmstore.dcp on all of "
            "them, or gather it with `full_tensor`"
        )
    if tensor.is_mkldnn:
        raise UnsupportedError(
            "a torch mkldnn tensor hides its layout, so its bytes cannot be shared or written; "
            "fill it with mmstore.transfer(source, tensor), or convert it with `to_dense`"
        )
    if wrapped or tensor.layout != torch.strided or tensor.is_quantized or tensor.is_nested:
        raise UnsupportedError(
            "only dense torch tensors are supported, not sparse, quantized, nested or wrapper "
            f"ones (this is {an(type(tensor).__name__)} of {tensor.dtype} in "
            f"{tensor.layout}); convert it with `to_dense` or `dequantize`"
        )
    desc = desc_of_torch(tensor)
    storage = tensor.untyped_storage()
    start = tensor.storage_offset() * desc.dtype.itemsize
    if desc.nbytes and start + desc.nbytes > storage.nbytes():
        raise UnsupportedError("the tensor's storage has been freed or shrunk; restore it first")
    pointer = tensor.data_ptr()
    if desc.nbytes and pointer in (0, start):
        raise UnsupportedError("the tensor has no memory, as inside `functionalize`; pass a clone")
    if desc.nbytes:  # another thread may have given the tensor a new storage meanwhile
        pointer = storage.data_ptr() + start
    # The view holds the storage, since `tensor.data = ...` would free it under the tensor.
    if tensor.is_cpu:
        return View(desc, lent_buffer(pointer, desc.nbytes, storage))
    from mmstore.buffers.cuda import CudaBuffer

    return View(desc, CudaBuffer(tensor.device.index, pointer, desc.nbytes, storage))


def values_of_torch(tensor: Any) -> View:
    """Return a view of the values of `tensor`, which copies only if its bytes do not have them."""
    if tensor.is_mkldnn:  # only torch's own oneDNN knows the layout
        tensor = tensor.detach().to_dense()
    elif type(tensor) is import_torch().Tensor and tensor._is_zerotensor():  # as some gradients are
        with using_gpus_of([tensor]):
            tensor = tensor.detach().clone()
    view = view_of_torch(tensor)
    if not is_lazy(tensor):
        return view
    with using_gpus_of([tensor]):
        return view_of_torch(tensor.detach().resolve_conj().resolve_neg())


def using_gpus_of(values: Iterable[Any]) -> AbstractContextManager[None]:
    """Return a block in which torch can work on `values` and not spoil a CUDA graph's capture.

    Raises `DeviceError` if that work would go to the captured stream. Unless one of torch's
    tensors, modules, optimizers or scalers among `values` is on a GPU, CUDA is not called.
    """
    torch = sys.modules.get("torch")
    if not (torch and torch.cuda.is_initialized()):
        return nullcontext()
    held = [part for value in values for part in _held_by(value, torch)]
    devices = {part.device for part in held if isinstance(part, torch.Tensor)}
    if not (indices := [device.index for device in devices if device.type == "cuda"]):
        return nullcontext()
    from mmstore.buffers.cuda import check_not_captured
    from mmstore.cuda.libcuda import relaxed

    for index in indices:
        check_not_captured(index)
    return relaxed()  # not a `scope`: hooks keep their current device, and their errors


def _held_by(value: Any, torch: Any) -> Iterable[Any]:
    if isinstance(value, torch.nn.Module):
        tables = [t for m in value.modules() for t in (m._parameters, m._buffers, vars(m))]
        return [part for table in tables for _, part in table.items()]
    if isinstance(value, torch.optim.Optimizer):
        return [param for group in value.param_groups for param in group["params"]]
    return vars(value).values() if isinstance(value, torch.amp.GradScaler) else [value]


def torch_obstacle(desc: Desc, start: int) -> str | None:
    """Return why torch cannot use memory at address `start` laid out as `desc`, if it cannot."""
    if desc.blocks:
        return "its layout is blocked"
    if not desc.dtype.isnative:
        return "it is big-endian"
    if origin(desc):
        return "it has a negative stride"
    if desc.nbytes and start % desc.dtype.alignment:
        return "it is not aligned to its element size"
    return None


def check_shareable(desc: Desc, start: int) -> None:
    """Raise `LayoutError` if there is a `torch_obstacle`."""
    if cause := torch_obstacle(desc, start):
        raise LayoutError(
            f"torch cannot share the memory of {desc}: {cause}. "
            f"Copy it with mmstore.repack(tensor, layout='C', dtype={dtype_name(desc.dtype)!r})"
        )


def as_torch(desc: Desc, data: Array) -> Any:
    """Return a torch tensor over the writable flat bytes `data`, with a storage of its own."""
    check_shareable(desc, address(data))
    dtype = torch_dtype(desc.dtype)
    forward = strided(desc.shape, desc.dtype, tuple(map(abs, desc.strides)))
    array = shaped(forward, data)
    if is_extended(desc.dtype):  # from_numpy does not know these
        return import_torch().from_numpy(array.view(f"u{desc.dtype.itemsize}")).view(dtype)
    return import_torch().from_numpy(array)
