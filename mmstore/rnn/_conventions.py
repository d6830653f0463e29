"""`pack` and `unpack`, and each library's convention for the weights of a recurrent network."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import chain
from math import prod
from typing import Any, Literal, TypeAlias, get_args, overload

import numpy as np

from mmstore.errors import MismatchError, UnsupportedError, an
from mmstore.layout.dtypes import Array, is_float
from mmstore.rnn._spec import (
    GATES,
    Arrays,
    Shapes,
    Spec,
    as_array,
    check_no_biases,
    check_one_dtype,
    checked,
    is_bias,
    layers,
    torch_shapes,
)
from mmstore.rnn._stacks import stack, stacked_shapes, unstack

Convention: TypeAlias = Literal["cudnn", "mxnet", "keras", "onednn"]
_CONVENTIONS = get_args(Convention)


@overload
def pack(
    weights: Mapping[str, Any],
    spec: Spec,
    convention: Literal["cudnn", "mxnet"],
    *,
    moments: bool = False,
    stacked: bool = False,
) -> Array: ...
@overload
def pack(
    weights: Mapping[str, Any],
    spec: Spec,
    convention: Literal["keras"],
    *,
    moments: bool = False,
    stacked: bool = False,
) -> list[Array]: ...
@overload
def pack(
    weights: Mapping[str, Any],
    spec: Spec,
    convention: Literal["onednn"],
    *,
    moments: bool = False,
    stacked: bool = False,
) -> dict[str, Array]: ...


def pack(
    weights: Mapping[str, Any],
    spec: Spec,
    convention: Convention,
    *,
    moments: bool = False,
    stacked: bool = False,
) -> Array | list[Array] | dict[str, Array]:
    """Convert PyTorch's weights to another library's convention.

    Every element keeps its bits, except that where a convention has one bias for PyTorch's two, it
    gets their sum.

    Args:
        weights: Arrays of any framework, under PyTorch's names and in its gate order.
        spec: The network's sizes.
        convention: The library to convert for.
        moments: The arrays are gradients or an optimizer's averages of them, so a single bias gets
            that of `bias_ih`, and not the sum.
        stacked: For `"onednn"`, put all layers in each tensor.

    Returns:
        One vector for `"cudnn"` and `"mxnet"`, a list for `"keras"` and a dict for `"onednn"`. The
        arrays are NumPy's, new and row-major, in the dtype given.

    Raises:
        MismatchError: The weights do not fit `spec`.
        UnsupportedError: The convention cannot express the network.

    >>> import numpy as np
    >>> weights = {"weight_ih_l0": np.array([[1.0, 2.0]]), "weight_hh_l0": np.array([[3.0]])}
    >>> pack(weights, Spec("tanh", 2, 1, bias=False), "cudnn")
    array([1., 2., 3., 0., 0.])
    """
    _check_arguments(spec, convention)
    if stacked and convention != "onednn":
        raise UnsupportedError(
            f"only 'onednn' stacks layers; leave out `stacked` for {convention!r}"
        )
    arrays = checked(weights, torch_shapes(spec), spec)
    if convention == "keras":
        return _pack_keras(arrays, spec, moments=moments)
    if convention == "onednn":
        packed = _pack_onednn(arrays, spec, moments=moments)
        return stack(packed, spec, moments=moments) if stacked else packed
    return _pack_flat(arrays, spec)


def unpack(
    packed: Any, spec: Spec, convention: Convention, *, moments: bool = False
) -> dict[str, Array]:
    """Convert another library's weights to PyTorch's. `pack` gives back the same bits.

    Where a convention has one bias for PyTorch's two, `bias_ih` gets it and `bias_hh` is zero.

    Args:
        packed: A vector, a list or a dict, as `pack` returns. oneDNN's layers may be stacked.
        spec: The network's sizes.
        convention: The library that they come from.
        moments: The arrays are gradients or an optimizer's averages of them, so both biases get
            the single one.

    Returns:
        New NumPy arrays, named and ordered as in the state dict of a PyTorch module.

    Raises:
        MismatchError: The weights do not fit `spec`.
        UnsupportedError: They are of a GRU that resets before the recurrent product, which PyTorch
            lacks, or the convention cannot express the network.

    >>> import numpy as np
    >>> unpack(np.arange(5.0), Spec("tanh", 2, 1), "mxnet")["bias_hh_l0"]
    array([4.])
    """
    _check_arguments(spec, convention)
    if convention == "keras":
        return _unpack_keras(packed, spec, moments=moments)
    if convention == "onednn":
        return _unpack_onednn(packed, spec, moments=moments)
    return _unpack_flat(packed, spec)


def _check_arguments(spec: object, convention: object) -> None:
    if not isinstance(spec, Spec):
        raise UnsupportedError(f"spec must be an mmstore.rnn.Spec, got {an(type(spec).__name__)}")
    if not isinstance(convention, str) or convention not in _CONVENTIONS:
        raise UnsupportedError(
            f"convention {convention!r} is not supported; "
            f"use one of {', '.join(map(repr, _CONVENTIONS))}"
        )


# The one vector of cuDNN and MXNet: every matrix, then every bias, in PyTorch's gate order.


def _pack_flat(weights: Arrays, spec: Spec) -> Array:
    """Return the vector, with zeros in place of the biases of a network that has none."""
    check_one_dtype(weights)
    places, size = _places(spec)
    vector = np.zeros(size, weights["weight_ih_l0"].dtype)
    for name, array in weights.items():
        vector[places[name]] = array.reshape(-1)
    return vector


def _unpack_flat(packed: Any, spec: Spec) -> Arrays:
    """Return copies of the weights in the vector `packed`."""
    vector = as_array("the packed vector", packed)
    places, size = _places(spec)
    if vector.shape != (size,):
        room = "" if spec.bias else " (room for biases included)"
        raise MismatchError(
            f"{spec} needs a vector of {size:,} elements{room}, but this one has shape "
            f"{vector.shape}; correct the Spec, or pass the whole vector with one axis"
        )
    shapes = torch_shapes(spec)
    check_no_biases({name: vector[place] for name, place in places.items() if name not in shapes})
    return {name: vector[places[name]].reshape(shape).copy() for name, shape in shapes.items()}


def _places(spec: Spec) -> tuple[dict[str, slice], int]:
    # Both libraries keep room for the biases whether or not the network has them.
    shapes = torch_shapes(replace(spec, bias=True))
    places, size = {}, 0
    for name in sorted(shapes, key=is_bias):
        places[name] = slice(size, size + prod(shapes[name]))
        size = places[name].stop
    return places, size


# The list of Keras's `get_weights()`: kernel, recurrent kernel and bias, for each direction.

_KERNELS = {"kernel": "weight_ih", "recurrent_kernel": "weight_hh"}


def _pack_keras(weights: Arrays, spec: Spec, *, moments: bool) -> list[Array]:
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
                packed.append(_merge_biases(ih, hh, end, moments=moments))
    return [_reordered(array, spec) for array in packed]


def _unpack_keras(packed: Any, spec: Spec, *, moments: bool) -> Arrays:
    """Return the weights in what `get_weights` returned."""
    _refuse_projection(spec)
    if not isinstance(packed, list | tuple):
        raise UnsupportedError(
            f"expected the list that Keras's get_weights() returns, got {an(type(packed).__name__)}"
        )
    shapes = _keras_shapes(spec)
    names = [*shapes, *(f"item {index}" for index in range(len(shapes), len(packed)))]
    given = dict(zip(names, packed, strict=False))
    if spec.cell == "gru" and len(packed) == len(shapes):
        _refuse_keras_reset_before(given, spec)
    arrays = iter(checked(given, shapes, spec).values())
    weights = {}
    for end in chain(*layers(spec)):
        for name in _KERNELS.values():
            weights[name + end] = _reordered(next(arrays), spec).T.copy()
        if spec.bias:
            bias = _reordered(next(arrays), spec)
            ih, hh = bias if spec.cell == "gru" else _split_bias(bias, moments=moments)
            weights[f"bias_ih{end}"], weights[f"bias_hh{end}"] = ih.copy(), hh.copy()
    return weights


def _keras_shapes(spec: Spec) -> Shapes:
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


def _refuse_keras_reset_before(given: dict[str, Any], spec: Spec) -> None:
    for name, value in given.items():
        if is_bias(name) and getattr(value, "shape", None) == (3 * spec.hidden_size,):
            raise _reset_before_error(f"{name} has one row", "train it with reset_after=True")


# The arguments of oneDNN's RNN primitives, one primitive to a layer. Not all layers stack.

_GATED = {"weights_layer": "weight_ih", "weights_iter": "weight_hh"}


def _pack_onednn(weights: Arrays, spec: Spec, *, moments: bool) -> Arrays:
    """Return row-major `ldigo` weights, `ldgo` biases and `ldio` projections."""
    parts, shapes = {}, _onednn_shapes(spec)
    for layer, ends in enumerate(layers(spec)):
        for name, theirs in _GATED.items():
            parts[f"{name}_l{layer}"] = [_reordered(weights[theirs + end].T, spec) for end in ends]
        if spec.bias:
            biases = [_pack_bias(weights, spec, end, moments=moments) for end in ends]
            parts[f"bias_l{layer}"] = [_reordered(bias, spec) for bias in biases]
        else:  # oneDNN's guide calls the bias optional, but its CPU primitives need one
            dtype = weights["weight_ih_l0"].dtype
            parts[f"bias_l{layer}"] = [np.zeros(shapes[f"bias_l{layer}"][2:], dtype) for _ in ends]
        if spec.proj_size:
            parts[f"weights_projection_l{layer}"] = [
                weights[f"weight_hr{end}"].T.copy() for end in ends
            ]
    return {name: np.stack(parts[name]).reshape(shape) for name, shape in shapes.items()}


def _unpack_onednn(packed: Any, spec: Spec, *, moments: bool) -> Arrays:
    """Return the weights in a dict like `_pack_onednn`'s, whatever the layouts of its tensors."""
    shapes = _onednn_shapes(spec)
    if isinstance(packed, Mapping):
        if spec.cell == "gru":
            _refuse_onednn_reset_before(packed)
        shapes = stacked_shapes(packed, shapes, spec)
        if not spec.bias:
            shapes = {name: shapes[name] for name in shapes if name in packed or not is_bias(name)}
    arrays = checked(packed, shapes, spec)
    if not spec.bias:
        check_no_biases({name: array for name, array in arrays.items() if is_bias(name)})
    arrays, weights = unstack(arrays, spec), {}
    for layer, ends in enumerate(layers(spec)):
        for way, end in enumerate(ends):
            for name, theirs in _GATED.items():
                gates = arrays[f"{name}_l{layer}"][0, way]
                weights[theirs + end] = _reordered(gates.reshape(len(gates), -1), spec).T.copy()
            if spec.bias:
                bias = _reordered(arrays[f"bias_l{layer}"][0, way].reshape(-1), spec)
                pair = _unpack_bias(bias, spec, moments=moments)
                weights[f"bias_ih{end}"], weights[f"bias_hh{end}"] = pair
            if spec.proj_size:
                weights[f"weight_hr{end}"] = arrays[f"weights_projection_l{layer}"][0, way].T.copy()
    return weights


def _onednn_shapes(spec: Spec) -> Shapes:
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
    merged = _merge_biases(ih[:cut], hh[:cut], end, moments=moments)
    return np.concatenate([merged, ih[cut:], hh[cut:]])


def _unpack_bias(bias: Array, spec: Spec, *, moments: bool) -> tuple[Array, Array]:
    cut = _summed(spec)
    ih, hh = _split_bias(bias[:cut], moments=moments)
    ih_rest, hh_rest = np.split(bias[cut:], 2)
    return np.concatenate([ih, ih_rest]), np.concatenate([hh, hh_rest])


def _refuse_onednn_reset_before(packed: Mapping[str, Any]) -> None:
    for name, value in packed.items():
        if is_bias(str(name)) and tuple(getattr(value, "shape", ()))[2:-1] == (3,):
            raise _reset_before_error(
                f"{name} has 3 gates and not 4, as in oneDNN's vanilla_gru and Deep Diamond's gru",
                "train it again, with oneDNN's lbr_gru primitive or in PyTorch",
            )


# What Keras and oneDNN share: a GRU's update gate comes first, and a gate has one bias.


def _reordered(array: Array, spec: Spec) -> Array:
    """Return a row-major copy with the gates of the last axis in the other side's order.

    The two orders differ by one swap, so this goes either way.
    """
    result = array.copy()
    if spec.cell == "gru":
        first, second = slice(spec.hidden_size), slice(spec.hidden_size, 2 * spec.hidden_size)
        result[..., first], result[..., second] = array[..., second], array[..., first]
    return result


def _merge_biases(ih: Array, hh: Array, end: str, *, moments: bool) -> Array:
    """Return the one bias that acts as the two whose names finish with `end`, or its moment."""
    if moments:
        # A sum and its terms all have the same gradient, so adding their moments would double it.
        return ih
    with np.errstate(all="ignore"):
        total = ih + hh
        if is_float(ih.dtype) or ih.dtype.kind == "c":
            overflowed = np.isfinite(ih) & np.isfinite(hh) & ~np.isfinite(total)
        else:
            overflowed = total.astype(object) != ih.astype(object) + hh.astype(object)
        if overflowed.any():
            raise UnsupportedError(
                f"this convention keeps the sum of bias_ih{end} and bias_hh{end}, which "
                f"overflows {ih.dtype}; cast the biases to a wider dtype first"
            )
        # Adding the zeros of `_split_bias` would turn -0.0 into 0.0, and could change a NaN.
        return np.where(hh.astype(bool), total, ih)


def _split_bias(bias: Array, *, moments: bool) -> tuple[Array, Array]:
    """Return new input and recurrent biases that `_merge_biases` turns back into `bias`."""
    return bias.copy(), bias.copy() if moments else np.zeros(bias.shape, bias.dtype)


def _reset_before_error(evidence: str, remedy: str) -> UnsupportedError:
    """Return the error for the kind of GRU that PyTorch and cuDNN do not have."""
    return UnsupportedError(
        f"{evidence}, so this GRU resets its state before the recurrent product. PyTorch's "
        f"resets after it, and no conversion makes the two equal; {remedy}"
    )
