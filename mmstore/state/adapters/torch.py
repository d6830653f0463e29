"""The adapter for torch: modules, optimizers, generators and the tensors that are not dense."""

from typing import Any

from mmstore.contents.tree import Node
from mmstore.errors import UnsupportedError
from mmstore.optional import import_torch
from mmstore.state.adapters import objects
from mmstore.state.adapters.builtin import whole
from mmstore.state.adapters.torch_module import module_state
from mmstore.state.adapters.torch_optimizer import optimizer_state
from mmstore.state.protocol import Descs, State

# The index parts of each compressed layout, under the names of their methods.
COMPRESSED = {
    "torch.sparse_csr": ("crow_indices", "col_indices"),
    "torch.sparse_bsr": ("crow_indices", "col_indices"),
    "torch.sparse_csc": ("ccol_indices", "row_indices"),
    "torch.sparse_bsc": ("ccol_indices", "row_indices"),
}
_QUANTIZED = ("qint8", "quint8", "qint32")


def state_of(value: Any, saved: Node, descs: Descs | None) -> State | None:
    """Return the state of `value` if it is one of torch's."""
    torch = import_torch()
    if isinstance(value, torch.Tensor):
        return tensor_state(value, saved)
    if isinstance(value, torch.nn.Module):
        return module_state(value, saved, descs)
    if isinstance(value, torch.optim.Optimizer):
        return optimizer_state(value, saved, to_load=descs is not None)
    if isinstance(value, torch.Generator):

        def restore(new: Any) -> None:
            value.set_state(_generator_state(new) if isinstance(new, dict) else new.get_state())

        fields = {"device": value.device.type, "state": bytes(value.get_state().tolist())}
        return whole("torch.Generator", fields, restore, saved, "device")
    if isinstance(value, torch.optim.lr_scheduler.LRScheduler | torch.amp.GradScaler):
        return objects.stateful(value, saved, descs, "optimizer")
    return None


def build(kind: str, fields: dict[str, Any]) -> Any:
    """Return the generator or the tensor that `fields` describe."""
    if kind != "torch.Generator":
        return build_tensor(kind, fields)
    torch = import_torch()
    if fields["device"] != "cpu":  # this machine may have no such device
        return fields
    return torch.Generator().set_state(_generator_state(fields))


def _generator_state(fields: dict[str, Any]) -> Any:
    torch = import_torch()
    return torch.tensor(list(fields["state"]), dtype=torch.uint8, device="cpu")


def tensor_state(tensor: Any, saved: Node) -> State | None:
    """Return the state of a tensor that has no single strided buffer."""
    torch = import_torch()
    if hasattr(tensor, "local_shards"):  # a ShardedTensor, which raises at most questions
        return None
    if tensor.layout is torch.strided and not tensor.is_quantized:
        return None
    plain, kind = tensor.detach(), str(tensor.layout)
    if tensor.is_mkldnn:

        def restore(dense: Any) -> None:
            plain.copy_(dense.to_mkldnn())

        return State(plain.to_dense(), restore, kind="mkldnn", copies=True)
    if tensor.is_quantized:
        kind, fields = "torch.quantized", _quantized_fields(plain)
    elif kind in COMPRESSED:
        fields = {name: getattr(plain, name)() for name in (*COMPRESSED[kind], "values")}
    elif tensor.is_sparse:
        # Not `indices()`, which would need the sum of repeated entries, and that rounds.
        fields = {"indices": plain._indices(), "values": plain._values()}
        fields["coalesced"] = plain.is_coalesced()
    else:
        return None

    def replace(new: Any) -> Any:
        if not isinstance(tensor, torch.nn.Parameter):
            return new.to(tensor.device) if tensor.is_cuda else new
        with torch.no_grad():
            tensor.copy_(new)
        return None

    return whole(kind, {"shape": tuple(tensor.shape), **fields}, replace, saved, "shape")


def build_tensor(kind: str, fields: dict[str, Any]) -> Any:
    """Return the tensor that `fields` describe, having checked every index."""
    torch = import_torch()
    if kind == "torch.sparse_coo":
        return torch.sparse_coo_tensor(
            fields["indices"],
            fields["values"],
            fields["shape"],
            is_coalesced=fields["coalesced"],
            check_invariants=True,
        )
    if kind in COMPRESSED:
        indices = [fields[name].contiguous() for name in COMPRESSED[kind]]
        layout = getattr(torch, kind.removeprefix("torch."))
        return torch.sparse_compressed_tensor(
            *indices, fields["values"], fields["shape"], layout=layout, check_invariants=True
        )
    if kind != "torch.quantized":
        return fields
    values, scale, zero = fields["values"], fields["scale"], fields["zero_point"]
    if (axis := fields["axis"]) is None:
        return torch._make_per_tensor_quantized_tensor(values, scale, zero)
    if not len(scale) == len(zero) == values.shape[axis]:
        raise ValueError("it needs a scale and a zero point for each channel")
    floats = any(isinstance(point, float) for point in zero)
    scales = torch.tensor(scale, dtype=torch.float32 if floats else torch.float64)
    zeros = torch.tensor(zero, dtype=torch.float32 if floats else torch.int64)
    scales, zeros = scales.to(values.device), zeros.to(values.device)
    return torch._make_per_channel_quantized_tensor(values, scales, zeros, axis)


def _quantized_fields(tensor: Any) -> dict[str, Any]:
    if str(tensor.dtype).removeprefix("torch.") not in _QUANTIZED:
        raise UnsupportedError(f"{tensor.dtype} packs several values in a byte; dequantize it")
    # Scales are numbers and not tensors, so that no `dtype` option can round them.
    if "per_tensor" in str(tensor.qscheme()):
        scale, zero, axis = tensor.q_scale(), tensor.q_zero_point(), None
    else:
        scale = tensor.q_per_channel_scales().tolist()
        zero, axis = tensor.q_per_channel_zero_points().tolist(), tensor.q_per_channel_axis()
    return {"values": tensor.int_repr(), "scale": scale, "zero_point": zero, "axis": axis}
