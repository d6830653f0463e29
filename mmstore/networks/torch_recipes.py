"""The architecture of a torch module as plain data: its class, its settings and its parts."""

import functools
from typing import Any

from mmstore.memory.exchange import is_array
from mmstore.memory.torch_exchange import import_torch
from mmstore.networks import objects
from mmstore.networks.registry import registration
from mmstore.networks.states import (
    Cook,
)

EXTRA_STATE = "_extra_state"

# The functions that stock layers hold. A file can name no others without a registration.
_FUNCTIONS = (
    *("celu", "elu", "gelu", "hardsigmoid", "hardswish", "hardtanh", "leaky_relu", "logsigmoid"),
    *("mish", "relu", "relu6", "selu", "sigmoid", "silu", "softplus", "softsign", "tanh"),
)
_RNN_CACHES = ("_flat_weights", "_flat_weight_refs")


@functools.cache
def stock() -> dict[str, Any]:
    """Return the classes and functions that need no registration, by the names that files use."""
    torch = import_torch()
    nn = torch.nn
    found = {
        f"torch.nn.{name}": kind
        for name, kind in vars(nn).items()
        if isinstance(kind, type) and issubclass(kind, nn.Module) and name != "DataParallel"
    }
    found["torch.nn.NonDynamicallyQuantizableLinear"] = (
        nn.modules.linear.NonDynamicallyQuantizableLinear
    )
    found |= {f"torch.nn.functional.{name}": getattr(nn.functional, name) for name in _FUNCTIONS}
    return found | {f"torch.{name}": getattr(torch, name) for name in ("relu", "sigmoid", "tanh")}


@functools.cache
def internals() -> frozenset[str]:
    """Return the attributes in which every module keeps its parts and hooks."""
    module = import_torch().nn.Module()
    return frozenset([*vars(module), *dir(module)]) - {"training"}


def stock_name(target: Any) -> str | None:
    """Return the name of a class or a function of torch's own that can be rebuilt."""
    return _stock_names().get(id(target))


@functools.cache
def _stock_names() -> dict[int, str]:
    return {id(target): name for name, target in stock().items()}


def join(prefix: str, name: str) -> str:
    """Return a state dict's key for `name` in the module at `prefix`."""
    return f"{prefix}.{name}" if prefix else name


def is_torchs_own(module: Any) -> bool:
    """Return whether torch defines the class of `module`, so that its state dict is complete."""
    kind = import_torch().nn.utils.parametrize.type_before_parametrizations(module)
    if kind.__module__.startswith("torch.distributed.fsdp"):  # it puts a mixin before the class
        kind = kind.__bases__[-1]
    return bool(kind.__module__.partition(".")[0] == "torch")


def is_attribute(module: Any, name: Any) -> bool:
    """Return whether `name` is free to be an ordinary attribute of `module`."""
    if objects.shadows(type(module), name) or name in internals():
        return False
    return all(
        name not in table for table in (module._parameters, module._buffers, module._modules)
    )


def module_recipes(root: Any, cook: Cook) -> dict[str, Any]:
    """Return what it takes to make each module in `root` again, by its dotted path."""
    torch = import_torch()
    modules = dict(root.named_modules())
    places = {id(module): prefix for prefix, module in modules.items()}

    def is_module(value: Any) -> bool:
        return isinstance(value, torch.nn.Module)

    def is_not_plain(value: Any) -> bool:
        return is_array(value) or isinstance(value, torch.nn.Module)

    recipes = {}
    for prefix, module in modules.items():
        entry, own = registration(type(module)), is_torchs_own(module)
        attrs, buffers = {}, {}
        for name, value in vars(module).items():
            if name not in entry.skip and name not in _RNN_CACHES and is_attribute(module, name):
                refuse = None if name in entry.aux else is_not_plain if own else is_module
                attrs[name] = cook.attempt(value, join(prefix, name), refuse)
        unsaved = getattr(module, "_non_persistent_buffers_set", ())
        for name, buffer in module._buffers.items():
            if name in unsaved and buffer is not None and name not in entry.skip:
                buffers[name] = cook.attempt(buffer, join(prefix, name), lambda _: False)
            else:
                buffers[name] = None if buffer is None else True
        tables = {
            "attrs": attrs,
            "parameters": {
                n: p if p is None else p.requires_grad for n, p in module._parameters.items()
            },
            "buffers": buffers,
            "children": {n: m if m is None else places[id(m)] for n, m in module._modules.items()},
        }
        recipe = objects.header(entry._replace(name=stock_name(type(module)) or entry.name))
        recipe["id"] = cook.identify(module)
        for table, values in tables.items():
            if kept := {name: value for name, value in values.items() if name not in entry.skip}:
                recipe[table] = kept
        if obstacle := _obstacle(module):
            recipe["obstacle"] = obstacle
        recipes[prefix] = recipe
    return recipes


def _obstacle(module: Any) -> str | None:
    """Return what about `module` only its own program could set up again."""
    torch = import_torch()
    if isinstance(module, torch.nn.modules.lazy.LazyModuleMixin):
        return "it is lazy, and has not had its first forward pass"
    if torch.nn.utils.parametrize.is_parametrized(module):
        return "it has a parametrization"
    if hooks := [name for name, value in vars(module).items() if name.endswith("_hooks") and value]:
        return f"it has hooks ({', '.join(name.strip('_') for name in hooks)})"
    if patched := [
        n for n, v in vars(module).items() if callable(v) and objects.shadows(type(module), n)
    ]:
        return f"its method {patched[0]} has been replaced"
    return None
