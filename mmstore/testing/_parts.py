"""What an object really holds. It is inspected here, and not by the walk that `save` makes."""

import argparse
import collections
import copy
import dataclasses
import enum
import itertools
import random
import sys
import types
from collections.abc import Mapping
from typing import Any, cast

import numpy as np

from mmstore.contents.configs import config_children, config_part, is_config
from mmstore.contents.text_arrays import is_text_array
from mmstore.copy.run import on_host
from mmstore.interop.detect import is_jax
from mmstore.interop.torch import is_torch
from mmstore.layout.dtypes import Array
from mmstore.optional import if_imported
from mmstore.state.adapters.dispatch import state_of
from mmstore.state.adapters.objects import has_hidden_state, is_handle, is_plain
from mmstore.state.adapters.torch_subclass import is_wrapper
from mmstore.state.protocol import State
from mmstore.state.registry import registration
from mmstore.tensor.arrays import is_array, source_view
from mmstore.tensor.tensor import Tensor

SEQUENCES = (list, tuple, collections.deque)
_NAMESPACES = (argparse.Namespace, types.SimpleNamespace)
_NUMPY_RANDOM = (np.random.Generator, np.random.RandomState)


def is_module(value: Any) -> bool:
    """Return whether `value` is a torch module, without importing torch."""
    return isinstance(value, if_imported("torch.nn", "Module"))


def is_nnx_module(value: Any) -> bool:
    """Return whether `value` is a module, an optimizer or a random stream of Flax nnx."""
    return isinstance(value, if_imported("flax.nnx", "Pytree"))


def is_variable(value: Any) -> bool:
    """Return whether `value` is a variable of Flax nnx."""
    return isinstance(value, if_imported("flax.nnx", "Variable"))


def is_any_array(value: Any) -> bool:
    """Return whether `value` is an array of any framework, or a typed key of JAX."""
    return (is_array(value) or is_jax(value)) and not (is_text_array(value) or is_composite(value))


def is_composite(value: Any) -> bool:
    """Return whether `value` is torch's, and made of tensors: a wrapper, or prepacked weights."""
    if isinstance(value, if_imported("torch", "ScriptObject")):
        return state_of(value) is not None
    return is_torch(value) and is_wrapper(value)


def _composite_parts(value: Any) -> dict[Any, Any]:
    if not is_torch(value):  # C++ shows its weights in no other way
        return dict(cast(State, state_of(value)).tree.value)
    inner = {name: getattr(value, name) for name in value.__tensor_flatten__()[0]}
    return {key: part for key, part in (vars(value) | inner).items() if key != "_is_param"}


def is_key(value: Any) -> bool:
    """Return whether `value` is a typed random key of JAX."""
    dtypes = getattr(sys.modules.get("jax"), "dtypes", None)
    return bool(dtypes and is_jax(value) and dtypes.issubdtype(value.dtype, dtypes.prng_key))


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
    is_seen = compares or is_any_array(value)
    return not (is_seen or is_constant or is_handle(value)) and parts_of(value) is None


def is_generator(value: Any) -> bool:
    """Return whether `value` is a random generator of Python, NumPy or torch."""
    return isinstance(value, (*_NUMPY_RANDOM, random.Random, *if_imported("torch", "Generator")))


def draw(generator: Any) -> Any:
    """Return the next number of a random generator."""
    if isinstance(generator, (*_NUMPY_RANDOM, random.Random)):
        return generator.random()
    return sys.modules["torch"].rand((), generator=generator, device=generator.device).item()


def parts_of(value: Any) -> dict[Any, Any] | None:
    """Return what `value` really holds, whatever it says of itself, or `None` for a leaf."""
    if is_variable(value):
        return {"value": value.get_raw_value()}
    if is_nnx_module(value):
        return {key: part for key, part in vars(value).items() if not key.startswith("_pytree__")}
    if is_composite(value):
        return _composite_parts(value)
    if is_array(value) or is_jax(value) or isinstance(value, enum.Enum) or is_handle(value):
        return None
    if is_config(value):  # resolved, since a target need not get an interpolation back as such
        return {key: config_part(value, key) for key, _ in config_children(value)}
    if is_torch_helper(value):
        return {"state_dict()": value.state_dict()}
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, SEQUENCES):
        return dict(zip(getattr(value, "_fields", itertools.count()), value, strict=False))
    if is_generator(value):
        return {"next draw": draw(copy.deepcopy(value))}
    if is_module(value):
        return _module_parts(value)
    standard = type(value).__module__.partition(".")[0] in sys.stdlib_module_names
    is_record = isinstance(value, _NAMESPACES) or dataclasses.is_dataclass(value)
    if (standard or has_hidden_state(type(value))) and not is_record:
        return None
    state = object.__getstate__(value) if hasattr(value, "__slots__") else None
    parts = {**getattr(value, "__dict__", {}), **(state[1] if isinstance(state, tuple) else {})}
    if not (hasattr(value, "__slots__") or hasattr(value, "__dict__")):
        return None
    skipped = registration(type(value)).skip
    return {key: part for key, part in parts.items() if key not in skipped}


def saved_form(value: Any) -> Any:
    """Return what `load` gives in place of `value`, where a framework says what its state is."""
    if has_state_dict(value):
        return value.state_dict()
    if is_variable(value):
        return value.get_raw_value()
    if is_nnx_module(value):
        return sys.modules["flax.nnx"].state(value)
    jax = sys.modules.get("jax")
    kept: tuple[type, ...] = dict, *SEQUENCES, *if_imported("flax.nnx", "State")
    if not jax or isinstance(value, kept) or is_plain(value) or is_handle(value):
        return value
    found, _ = jax.tree_util.tree_flatten_with_path(value, lambda part: part is not value)
    if any(part is value for _, part in found) or value is None:
        return value
    return {_key_of(entry): part for (entry,), part in found}


def _key_of(entry: Any) -> Any:
    return next(getattr(entry, name) for name in ("key", "name", "idx") if hasattr(entry, name))


def _module_parts(module: Any) -> dict[Any, Any]:
    machinery, caches = vars(sys.modules["torch.nn"].Module()), module._non_persistent_buffers_set
    parts = {**module._parameters, **module._buffers, **module._modules, **vars(module)}
    if has_extra_state(module):
        parts["get_extra_state()"] = module.get_extra_state()
    left_out = {*machinery, *caches, *registration(type(module)).skip}
    return {key: part for key, part in parts.items() if key not in left_out}


def elements_of(array: Any) -> Array:
    """Return the values of any array, in its own memory if NumPy can describe that."""
    if isinstance(array, Tensor):
        return np.asarray(array)
    if is_jax(array):
        return np.asarray(sys.modules["jax"].random.key_data(array) if is_key(array) else array)
    if is_torch(array):
        array = array.dequantize() if array.is_quantized else array.detach().to_dense()
    return on_host(source_view(array)).array()
