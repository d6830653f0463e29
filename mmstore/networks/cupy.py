"""The adapter for CuPy arrays, which go through a copy on the host."""

import sys
from typing import Any

import numpy as np

from mmstore.memory.structure import Node
from mmstore.networks.states import Descs, State


def state_of(value: Any, saved: Node, descs: Descs | None) -> State | None:
    """Return the state of `value` if it is a CuPy array."""
    cupy = sys.modules["cupy"]
    if not issubclass(type(value), getattr(cupy, "ndarray", ())):
        return None

    def restore(new: Any) -> None:
        with value.device:
            value[...] = cupy.asarray(new)

    array = np.empty(value.shape, value.dtype) if descs else value.get(order="A")
    return State(array, restore, copies=True, foreign="CuPy")
