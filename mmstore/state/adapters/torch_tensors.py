"""The values of torch that are stored as fields: sparse, quantized and prepacked tensors."""

import math
from typing import Any

from mmstore.contents.tree import Node
from mmstore.errors import UnsupportedError
from mmstore.optional import import_torch
from mmstore.state.adapters.builtin import whole
from mmstore.state.protocol import State

# The index parts of each compressed layout, under the names of their methods.
COMPRESSED = {
    "torch.sparse_csr": ("crow_indices", "col_indices"),
    "torch.sparse_bsr": ("crow_indices", "col_indices"),
    "torch.sparse_csc": ("ccol_indices", "row_indices"),
    "torch.sparse_bsc": ("ccol_indices", "row_indices"),
}
PER_BYTE = {"quint4x2": 2, "quint2x4": 4}
# The classes of C++ in the state dicts of dynamically quantized RNNs.
PACKED_LINEAR = "__torch__.torch.classes.quantized.LinearPackedParamsBase"
PACKED_CELL = "__torch__.torch.classes.rnn.CellParamsBase"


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
        fields = _quantized_fields(plain)
        kind = "torch.quantized_bits" if "dtype" in fields else "torch.quantized"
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
        coo = fields["indices"]
        # torch's Windows build has been seen to corrupt its heap as it refuses such an index.
        if isinstance(coo, torch.Tensor) and coo.ndim == 2 and coo.numel():
            for row, size in zip(coo, fields["shape"], strict=False):
                if row.min() < 0 or row.max() >= size:
                    raise ValueError(f"an index is out of range for a dimension of size {size}")
        return torch.sparse_coo_tensor(
            coo,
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
    if kind in ("torch.quantized", "torch.quantized_bits"):
        return _quantized(fields, is_packed=kind != "torch.quantized")
    if kind == "torch.packed_linear":
        return _prepacked(fields["weight"], fields["bias"])
    if kind != "torch.packed_cell":
        return fields
    weights = fields["weight_ih"], fields["weight_hh"]
    biases = fields["bias_ih"], fields["bias_hh"]
    packed = list(map(_prepacked, weights, biases))
    if not weights[0].is_quantized:
        return torch.ops.quantized.make_quantized_cell_params_fp16(*packed)
    return torch.ops.quantized.make_quantized_cell_params_dynamic(
        *packed, *[bias.detach().cpu() for bias in biases], fields["reduce_range"]
    )


def _quantized(fields: dict[str, Any], *, is_packed: bool) -> Any:
    torch = import_torch()
    values, scale, zero, axis = (fields[k] for k in ("values", "scale", "zero_point", "axis"))
    shape = fields["shape"] if is_packed else values.shape
    if axis is not None:
        if not len(scale) == len(zero) == shape[axis]:
            raise ValueError("it needs a scale and a zero point for each channel")
        floats = any(isinstance(point, float) for point in zero)
        dtypes = (torch.float32, torch.float32) if floats else (torch.float64, torch.int64)
        scale = torch.tensor(scale, dtype=dtypes[0], device=values.device)
        zero = torch.tensor(zero, dtype=dtypes[1], device=values.device)
    if not is_packed:
        if axis is None:
            return torch._make_per_tensor_quantized_tensor(values, scale, zero)
        return torch._make_per_channel_quantized_tensor(values, scale, zero, axis)
    if math.prod(shape) > values.numel() * PER_BYTE[fields["dtype"]]:
        raise ValueError("it has too few bytes for its shape")
    options = {"dtype": getattr(torch, fields["dtype"]), "device": values.device}
    if axis is None:
        new = torch._empty_affine_quantized(shape, scale=scale, zero_point=zero, **options)
    else:
        new = torch._empty_per_channel_affine_quantized(
            shape, scales=scale, zero_points=zero, axis=axis, **options
        )
    # torch allocates each row whole, and packs an odd one with no gap.
    _bytes_of(new).zero_()[: values.numel()].copy_(values)
    return new


def _quantized_fields(tensor: Any) -> dict[str, Any]:
    # Scales are numbers and not tensors, so that no `dtype` option can round them.
    if "per_tensor" in str(tensor.qscheme()):
        scale, zero, axis = tensor.q_scale(), tensor.q_zero_point(), None
    else:
        scale = tensor.q_per_channel_scales().tolist()
        zero, axis = tensor.q_per_channel_zero_points().tolist(), tensor.q_per_channel_axis()
    fields = {"scale": scale, "zero_point": zero, "axis": axis}
    if (dtype := str(tensor.dtype).removeprefix("torch.")) not in PER_BYTE:
        return {"values": tensor.int_repr(), **fields}
    if tensor.storage_offset() or not tensor.is_contiguous():
        raise UnsupportedError(f"a view of a {dtype} tensor has no bytes of its own; dequantize it")
    *rows, last = tensor.shape or (1,)
    nbytes = math.prod(rows) * math.ceil(last / PER_BYTE[dtype])
    return {"values": _bytes_of(tensor)[:nbytes], **fields, "dtype": dtype}


def _bytes_of(tensor: Any) -> Any:
    torch = import_torch()
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


def packed_state(value: Any, saved: Node) -> State | None:
    """Return the state of a `ScriptObject`, if it is the prepacked weights of a layer."""
    if (name := value._type().qualified_name()) not in (PACKED_LINEAR, PACKED_CELL):
        return None
    state = value.__getstate__()[0]
    inner = [part.__getstate__()[0] for part in state[-1]] if name == PACKED_CELL else []
    kind, fields = packed_fields(name, state, inner)
    fields = {k: v.detach() if hasattr(v, "detach") else v for k, v in fields.items()}
    return whole(kind, fields, lambda new: new, saved, "shape")


def packed_fields(name: str, state: Any, linears: list[Any]) -> tuple[str, dict[str, Any]]:
    """Return the type and the fields for what `__getstate__` gives of prepacked weights.

    A cell holds two more such objects, whose states are `linears`.
    """
    if name == PACKED_LINEAR:
        weight, bias = state
        return "torch.packed_linear", {"shape": _shape(weight), "weight": weight, "bias": bias}
    if name != PACKED_CELL or state[0] not in ("quantized_dynamic", "quantized_fp16"):
        raise UnsupportedError(f"{name!r:.200} is a class of C++ whose state is not known")
    (weight_ih, bias_ih), (weight_hh, bias_hh) = linears
    shape = (*_shape(weight_ih), _shape(weight_hh)[1])
    fields = {"shape": shape, "weight_ih": weight_ih, "bias_ih": bias_ih, "weight_hh": weight_hh}
    reduce_range = bool(state[3] and state[3][0])
    return "torch.packed_cell", {**fields, "bias_hh": bias_hh, "reduce_range": reduce_range}


def _shape(weight: Any) -> tuple[int, ...]:
    """A quantized tensor that comes from a pickle is only its fields."""
    return tuple(weight.fields["shape"] if hasattr(weight, "fields") else weight.shape)


def _prepacked(weight: Any, bias: Any) -> Any:
    torch = import_torch()
    if weight.ndim != 2 or (bias is not None and bias.shape != weight.shape[:1]):
        raise ValueError("it needs a matrix, and a bias for each row")
    bias = None if bias is None else bias.detach().to("cpu", torch.float32)
    if weight.is_quantized:
        return torch.ops.quantized.linear_prepack(weight.cpu(), bias)
    return torch.ops.quantized.linear_prepack_fp16(weight.detach().to("cpu", torch.float32), bias)
