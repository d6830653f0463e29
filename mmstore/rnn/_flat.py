"""The one vector of cuDNN and MXNet: every matrix, then every bias, in PyTorch's gate order."""

from dataclasses import replace
from math import prod
from typing import Any

import numpy as np

from mmstore.errors import MismatchError
from mmstore.layout.dtypes import Array
from mmstore.rnn._inputs import Arrays, as_array, check_no_biases, check_one_dtype
from mmstore.rnn._spec import Spec, is_bias, torch_shapes


def pack(weights: Arrays, spec: Spec) -> Array:
    """Return the vector, with zeros in place of the biases of a network that has none."""
    check_one_dtype(weights)
    places, size = _places(spec)
    vector = np.zeros(size, weights["weight_ih_l0"].dtype)
    for name, array in weights.items():
        vector[places[name]] = array.reshape(-1)
    return vector


def unpack(packed: Any, spec: Spec) -> Arrays:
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
