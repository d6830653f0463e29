"""Finding the adapter for an object. A framework's is tried only if that framework is imported."""

import argparse
import functools
import importlib
import sys
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from mmstore.memory.exchange import is_array
from mmstore.memory.structure import Node
from mmstore.networks import builtin, objects
from mmstore.networks.states import ABSENT, State

CONTAINERS = (Mapping, argparse.Namespace, list, tuple)

# Keras first, since its layers may be torch modules or JAX trees as well.
_FRAMEWORKS = ("keras", "torch", "jax", "cupy")
_PLAIN = frozenset([np.ndarray, dict, list, tuple, str, int, float, bool, type(None)])


def state_of(value: Any, saved: Node = ABSENT, *, loading: bool = False) -> State | None:
    """Return the state of `value`, or `None` for an array, a container, a scalar or code.

    When `loading` from the node `saved`, the arrays in the state's tree can be written to.
    """
    if type(value) in _PLAIN:
        return None
    for name in _FRAMEWORKS:
        if sys.modules.get(name) and (state := _adapter(name)(value, saved, loading)):
            return state
    if is_array(value):
        return None
    return builtin.state_of(value, saved) or objects.state_of(value, saved)


@functools.cache
def _adapter(framework: str) -> Callable[[Any, Node, bool], State | None]:
    module: Any = importlib.import_module(f"mmstore.networks.{framework}")
    return module.state_of  # type: ignore[no-any-return]
