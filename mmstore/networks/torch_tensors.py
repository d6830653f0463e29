"""Sparse, quantized and oneDNN torch tensors, stored as dense parts that NumPy can read."""

from typing import Any

from mmstore.errors import UnsupportedError
from mmstore.memory.structure import Node
from mmstore.memory.torch_exchange import import_torch
from mmstore.networks.builtin import whole
from mmstore.networks.states import State

# The index parts of each compressed layout, under the names of their methods.
COMPRESSED = {
    "torch.sparse_csr": ("crow_indices", "col_indices"),
    "torch.sparse_bsr": ("crow_indices", "col_indices"),
    "torch.sparse_csc": ("ccol_indices", "row_indices"),
    "torch.sparse_bsc": ("ccol_indices", "row_indices"),
}
_QUANTIZED = ("qint8", "quint8", "qint32")


def state_of(tensor: Any, saved: Node) -> State | None:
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


def build(kind: str, fields: dict[str, Any]) -> Any:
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
