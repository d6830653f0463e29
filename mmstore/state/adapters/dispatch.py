"""Finding the adapter for an object. A framework's is tried only if that framework is imported."""

import functools
import importlib
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from mmstore.contents.tree import ABSENT, BARE, SCALARS, Node
from mmstore.interop.torch import is_ordinary_torch
from mmstore.state.adapters import builtin, objects
from mmstore.state.protocol import Descs, State
from mmstore.tensor.arrays import is_array

# Keras first, since its layers may be torch modules or JAX trees as well.
_FRAMEWORKS = ("keras", "torch", "jax")
_PLAIN = BARE | SCALARS | {np.ndarray}


def state_of(value: Any, saved: Node = ABSENT, descs: Descs | None = None) -> State | None:
    """Return the state of `value`, or `None` for an array, a container, a scalar or code.

    To load from the node `saved`, give `descs` for its tensors. The arrays in the state's tree
    can then be written to.
    """
    if type(value) in _PLAIN or is_ordinary_torch(value):
        return None
    for name in _FRAMEWORKS:
        if sys.modules.get(name) and (state := _adapter(name)(value, saved, descs)):
            return state
    if is_array(value):
        return None
    return builtin.state_of(value, saved) or objects.state_of(value, saved, descs)


@functools.cache
def _adapter(framework: str) -> Callable[[Any, Node, Descs | None], State | None]:
    module: Any = importlib.import_module(f"mmstore.state.adapters.{framework}")
    return module.state_of  # type: ignore[no-any-return]
