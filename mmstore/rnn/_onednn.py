"""The arguments of oneDNN's RNN primitives, one primitive to a layer.

oneDNN can stack layers in one tensor, but only if their inputs are equally wide, and its stacked
directions never see each other's output as PyTorch's do. So the `l` axis here is always 1.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from mmstore.layout.dtypes import Array
from mmstore.rnn._gates import merge_biases, reordered, reset_before_error, split_bias
from mmstore.rnn._inputs import Arrays, check_no_biases, checked
from mmstore.rnn._spec import GATES, Shapes, Spec, is_bias, layers, torch_shapes

_GATED = {"weights_layer": "weight_ih", "weights_iter": "weight_hh"}


def pack(weights: Arrays, spec: Spec, *, moments: bool) -> Arrays:
    """Return row-major `ldigo` weights, `ldgo` biases and `ldio` projections."""
    parts, shapes = {}, _shapes(spec)
    for layer, ends in enumerate(layers(spec)):
        for name, theirs in _GATED.items():
            parts[f"{name}_l{layer}"] = [reordered(weights[theirs + end].T, spec) for end in ends]
        if spec.bias:
            biases = [_pack_bias(weights, spec, end, moments=moments) for end in ends]
            parts[f"bias_l{layer}"] = [reordered(bias, spec) for bias in biases]
        else:  # oneDNN's guide calls the bias optional, but its CPU primitives need one
            dtype = weights["weight_ih_l0"].dtype
            parts[f"bias_l{layer}"] = [np.zeros(shapes[f"bias_l{layer}"][2:], dtype) for _ in ends]
        if spec.proj_size:
            parts[f"weights_projection_l{layer}"] = [
                weights[f"weight_hr{end}"].T.copy() for end in ends
            ]
    return {name: np.stack(parts[name]).reshape(shape) for name, shape in shapes.items()}


def unpack(packed: Any, spec: Spec, *, moments: bool) -> Arrays:
    """Return the weights in a dict like those of `pack`, whatever the layouts of its tensors."""
    shapes = _shapes(spec)
    if isinstance(packed, Mapping):
        if spec.cell == "gru":
            _refuse_reset_before(packed, shapes)
        if not spec.bias:
            shapes = {name: shapes[name] for name in shapes if name in packed or not is_bias(name)}
    arrays = checked(packed, shapes, spec)
    if not spec.bias:
        check_no_biases({name: array for name, array in arrays.items() if is_bias(name)})
    weights = {}
    for layer, ends in enumerate(layers(spec)):
        for way, end in enumerate(ends):
            for name, theirs in _GATED.items():
                gates = arrays[f"{name}_l{layer}"][0, way]
                weights[theirs + end] = reordered(gates.reshape(len(gates), -1), spec).T.copy()
            if spec.bias:
                bias = reordered(arrays[f"bias_l{layer}"][0, way].reshape(-1), spec)
                pair = _unpack_bias(bias, spec, moments=moments)
                weights[f"bias_ih{end}"], weights[f"bias_hh{end}"] = pair
            if spec.proj_size:
                weights[f"weight_hr{end}"] = arrays[f"weights_projection_l{layer}"][0, way].T.copy()
    return weights


def _shapes(spec: Spec) -> Shapes:
    source, gates, hidden = torch_shapes(spec), GATES[spec.cell], spec.hidden_size
    shapes: Shapes = {}
    for layer, ends in enumerate(layers(spec)):
        for name, theirs in _GATED.items():
            shapes[f"{name}_l{layer}"] = (1, len(ends), source[theirs + ends[0]][1], gates, hidden)
        shapes[f"bias_l{layer}"] = (1, len(ends), 4 if spec.cell == "gru" else gates, hidden)
        if spec.proj_size:
            shapes[f"weights_projection_l{layer}"] = (1, len(ends), hidden, spec.proj_size)
    return shapes


def _summed(spec: Spec) -> int:
    """Return how many elements of the two biases are summed.

    The reset gate multiplies the recurrent bias of a GRU's candidate, so that one stays apart, as
    a fourth gate.
    """
    return (2 if spec.cell == "gru" else GATES[spec.cell]) * spec.hidden_size


def _pack_bias(weights: Arrays, spec: Spec, end: str, *, moments: bool) -> Array:
    ih, hh, cut = weights[f"bias_ih{end}"], weights[f"bias_hh{end}"], _summed(spec)
    merged = merge_biases(ih[:cut], hh[:cut], end, moments=moments)
    return np.concatenate([merged, ih[cut:], hh[cut:]])


def _unpack_bias(bias: Array, spec: Spec, *, moments: bool) -> tuple[Array, Array]:
    cut = _summed(spec)
    ih, hh = split_bias(bias[:cut], moments=moments)
    ih_rest, hh_rest = np.split(bias[cut:], 2)
    return np.concatenate([ih, ih_rest]), np.concatenate([hh, hh_rest])


def _refuse_reset_before(packed: Mapping[str, Any], shapes: Shapes) -> None:
    for name, shape in shapes.items():
        if is_bias(name) and getattr(packed.get(name), "shape", None) == (*shape[:2], 3, shape[3]):
            raise reset_before_error(
                f"{name} has 3 gates and not 4", "train it with oneDNN's lbr_gru primitive"
            )
