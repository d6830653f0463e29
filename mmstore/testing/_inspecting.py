"""What an object really holds. It does not take the walk that `save` makes."""

import argparse
import collections
import copy
import enum
import random
import sys
import types
from collections.abc import Mapping
from typing import Any

import numpy as np

from mmstore.layout.dtypes import Array
from mmstore.memory.copying import on_host
from mmstore.memory.exchange import is_array, source_view
from mmstore.memory.imported import if_imported
from mmstore.memory.tensor import Tensor
from mmstore.memory.torch_exchange import is_torch
from mmstore.networks.objects import has_hidden_state, is_handle
from mmstore.networks.registry import registration

SEQUENCES = (list, tuple, collections.deque)
_NAMESPACES = (argparse.Namespace, types.SimpleNamespace)
NUMPY_RANDOM = (np.random.Generator, np.random.RandomState)


def is_module(value: Any) -> bool:
    """Return whether `value` is a torch module, without importing torch."""
    return isinstance(value, if_imported("torch.nn", "Module"))


def marked(module: Any) -> set[str]:
    """Return the ordinary attributes of a torch module that are registered as state."""
    return set(vars(module)) & registration(type(module)).aux


def has_extra_state(module: Any) -> bool:
    """Return whether a torch module has its own `get_extra_state`."""
    return type(module).get_extra_state is not sys.modules["torch.nn"].Module.get_extra_state


def has_state_dict(value: Any) -> bool:
    """Return whether the class of `value` has a `state_dict` method."""
    return callable(getattr(type(value), "state_dict", None))


def is_torch_helper(value: Any) -> bool:
    """Return whether `value` is an optimizer or the like, whose attributes are torch's affair."""
    ours = any(cls.__module__.startswith("torch.") for cls in type(value).__mro__)
    return ours and has_state_dict(value) and not is_module(value)


def is_opaque(value: Any) -> bool:
    """Return whether a leaf holds data that `==` cannot see, as an iterator or a C++ tree does."""
    compares = any("__eq__" in vars(cls) for cls in type(value).__mro__[:-1])
    is_constant = isinstance(value, enum.Enum | None) or type(value).__module__ == "torch"
    return not (compares or is_constant or is_handle(value)) and parts_of(value) is None


def is_generator(value: Any) -> bool:
    """Return whether `value` is a random generator of Python, NumPy or torch."""
    return isinstance(value, (*NUMPY_RANDOM, random.Random, *if_imported("torch", "Generator")))


def draw(generator: Any) -> Any:
    """Return the next number of a random generator."""
    if isinstance(generator, (*NUMPY_RANDOM, random.Random)):
        return generator.random()
    return sys.modules["torch"].rand((), generator=generator, device=generator.device).item()


def parts_of(value: Any) -> dict[Any, Any] | None:
    """Return what `value` really holds, whatever it says of itself, or `None` for a leaf."""
    if is_array(value) or isinstance(value, enum.Enum) or is_handle(value):
        return None
    if is_torch_helper(value):
        return {"state_dict()": value.state_dict()}
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, SEQUENCES):
        return dict(enumerate(value))
    if is_generator(value):
        return {"next draw": draw(copy.deepcopy(value))}
    if is_module(value):
        return _module_parts(value)
    standard = type(value).__module__.partition(".")[0] in sys.stdlib_module_names
    if (standard or has_hidden_state(type(value))) and not isinstance(value, _NAMESPACES):
        return None
    state = object.__getstate__(value) if hasattr(value, "__slots__") else None
    parts = {**getattr(value, "__dict__", {}), **(state[1] if isinstance(state, tuple) else {})}
    return parts if parts or hasattr(value, "__dict__") else None


def _module_parts(module: Any) -> dict[Any, Any]:
    machinery, caches = vars(sys.modules["torch.nn"].Module()), module._non_persistent_buffers_set
    parts = {**module._parameters, **module._buffers, **module._modules, **vars(module)}
    if has_extra_state(module):
        parts["get_extra_state()"] = module.get_extra_state()
    return {key: part for key, part in parts.items() if key not in machinery and key not in caches}


def elements_of(array: Any) -> Array:
    """Return the values of any array, in its own memory if NumPy can describe that."""
    if isinstance(array, Tensor):
        return np.asarray(array)
    if is_torch(array):
        array = array.dequantize() if array.is_quantized else array.detach().to_dense()
    return on_host(source_view(array)).array()
