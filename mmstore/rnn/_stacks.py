"""Several layers in one of oneDNN's tensors, along its `l` axis, as Deep Diamond keeps them.

A stack has the name of its first layer. Its layers must take inputs of one width. Each of its
directions sees only its own output from the layer below, where PyTorch's see both: that is the
PyTorch network in which the weights from one direction to the other are zero.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from mmstore.errors import MismatchError, UnsupportedError
from mmstore.layout.dtypes import Array
from mmstore.rnn._spec import Arrays, Shapes, Spec

_INPUT = "weights_layer"


def stack(layers: Arrays, spec: Spec, *, moments: bool) -> Arrays:
    """Return one stack of all `layers`, which are oneDNN's tensors for one layer each."""
    if spec.num_layers > 1 and spec.input_size != _width(spec):
        raise UnsupportedError(
            f"oneDNN stacks only layers whose inputs are equally wide, and here the first has "
            f"{spec.input_size} and the next {_width(spec)}; leave out `stacked`"
        )
    stacks: dict[str, list[Array]] = {}
    for name, array in layers.items():
        kind, layer = _parsed(name)
        if kind == _INPUT and layer and spec.bidirectional:
            own = _own_inputs(array)
            if not moments and np.count_nonzero(own) != np.count_nonzero(array):
                raise UnsupportedError(
                    f"layer {layer} takes the outputs of both directions, and in a stack of "
                    "oneDNN's each direction sees only its own; leave out `stacked`"
                )
            array = own
        stacks.setdefault(f"{kind}_l0", []).append(array)
    return {name: np.concatenate(arrays) for name, arrays in stacks.items()}


def stacked_shapes(packed: Mapping[str, Any], shapes: Shapes, spec: Spec) -> Shapes:
    """Return the `shapes` of single layers, joined wherever `packed` has a stack."""
    depths, first = {}, 0
    while first < spec.num_layers:
        name = f"{_INPUT}_l{first}"
        given = tuple(getattr(packed.get(name), "shape", ()))
        depth = given[0] if len(given) == len(shapes[name]) else 1
        depths[first] = depth = max(1, min(depth, spec.num_layers - first))
        if depth > 1 and shapes[name][2] != _width(spec):
            raise MismatchError(
                f"{name} stacks {given[0]} layers, whose inputs must be equally wide, but in "
                f"{spec} the first has {shapes[name][2]} and the next {_width(spec)}; "
                "correct the Spec"
            )
        first += depth
    return {
        name: (depths[layer], *shape[1:])
        for name, shape in shapes.items()
        if (layer := _parsed(name)[1]) in depths
    }


def unstack(stacks: Arrays, spec: Spec) -> Arrays:
    """Return the tensors of each layer, as a primitive of one layer takes them."""
    layers = {}
    for name, arrays in stacks.items():
        kind, first = _parsed(name)
        for at, array in enumerate(np.split(arrays, len(arrays))):
            is_narrow = kind == _INPUT and at and spec.bidirectional
            layers[f"{kind}_l{first + at}"] = _both_inputs(array) if is_narrow else array
    return layers


def _width(spec: Spec) -> int:
    return spec.proj_size or spec.hidden_size


def _parsed(name: str) -> tuple[str, int]:
    kind, _, layer = name.rpartition("_l")
    return kind, int(layer)


def _own_inputs(both: Array) -> Array:
    width = both.shape[2] // 2
    return np.stack([both[:, 0, :width], both[:, 1, width:]], axis=1)


def _both_inputs(own: Array) -> Array:
    width = own.shape[2]
    both = np.zeros((1, 2, 2 * width, *own.shape[3:]), own.dtype)
    both[:, 0, :width], both[:, 1, width:] = own[:, 0], own[:, 1]
    return both
