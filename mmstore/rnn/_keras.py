"""The list of Keras's `get_weights()`: kernel, recurrent kernel and bias, for each direction."""

from itertools import chain
from typing import Any

import numpy as np

from mmstore.errors import UnsupportedError, an
from mmstore.layout.dtypes import Array
from mmstore.rnn._gates import merge_biases, reordered, reset_before_error, split_bias
from mmstore.rnn._inputs import Arrays, checked
from mmstore.rnn._spec import Shapes, Spec, is_bias, layers, torch_shapes

_KERNELS = {"kernel": "weight_ih", "recurrent_kernel": "weight_hh"}


def pack(weights: Arrays, spec: Spec, *, moments: bool) -> list[Array]:
    """Return what `set_weights` takes."""
    _refuse_projection(spec)
    packed = []
    for end in chain(*layers(spec)):
        packed += [weights[name + end].T for name in _KERNELS.values()]
        if spec.bias:
            ih, hh = weights[f"bias_ih{end}"], weights[f"bias_hh{end}"]
            if spec.cell == "gru":
                packed.append(np.stack([ih, hh]))
            else:
                packed.append(merge_biases(ih, hh, end, moments=moments))
    return [reordered(array, spec) for array in packed]


def unpack(packed: Any, spec: Spec, *, moments: bool) -> Arrays:
    """Return the weights in what `get_weights` returned."""
    _refuse_projection(spec)
    if not isinstance(packed, list | tuple):
        raise UnsupportedError(
            f"expected the list that Keras's get_weights() returns, got {an(type(packed).__name__)}"
        )
    shapes = _shapes(spec)
    names = [*shapes, *(f"item {index}" for index in range(len(shapes), len(packed)))]
    given = dict(zip(names, packed, strict=False))
    if spec.cell == "gru" and len(packed) == len(shapes):
        _refuse_reset_before(given, spec)
    arrays = iter(checked(given, shapes, spec).values())
    weights = {}
    for end in chain(*layers(spec)):
        for name in _KERNELS.values():
            weights[name + end] = reordered(next(arrays), spec).T.copy()
        if spec.bias:
            bias = reordered(next(arrays), spec)
            ih, hh = bias if spec.cell == "gru" else split_bias(bias, moments=moments)
            weights[f"bias_ih{end}"], weights[f"bias_hh{end}"] = ih.copy(), hh.copy()
    return weights


def _shapes(spec: Spec) -> Shapes:
    """Return the shapes in list order, under names that are only for error messages."""
    source = torch_shapes(spec)
    shapes: Shapes = {}
    for end in chain(*layers(spec)):
        cell = {name: source[theirs + end][::-1] for name, theirs in _KERNELS.items()}
        if spec.bias:
            rows = source[f"bias_ih{end}"]
            cell["bias"] = (2, *rows) if spec.cell == "gru" else rows
        for name, shape in cell.items():
            shapes[f"{name}{end} (item {len(shapes)})"] = shape
    return shapes


def _refuse_projection(spec: Spec) -> None:
    if spec.proj_size:
        raise UnsupportedError(
            f"a Keras LSTM has no projection, so proj_size={spec.proj_size} cannot be converted; "
            "use the 'cudnn', 'mxnet' or 'onednn' convention"
        )


def _refuse_reset_before(given: dict[str, Any], spec: Spec) -> None:
    for name, value in given.items():
        if is_bias(name) and getattr(value, "shape", None) == (3 * spec.hidden_size,):
            raise reset_before_error(f"{name} has one row", "train it with reset_after=True")
