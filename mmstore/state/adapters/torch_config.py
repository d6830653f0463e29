"""The architecture of a torch module as plain data: its class, its settings and its parts."""

import functools
import itertools
from collections.abc import Container, Mapping
from typing import Any, NamedTuple, TypeAlias

from mmstore.contents.tree import MappingNode, Node, SequenceNode
from mmstore.optional import if_imported, import_torch
from mmstore.state.adapters import objects
from mmstore.state.protocol import RecipeWriter
from mmstore.state.registry import (
    Registration,
    allowlisted_name,
    is_registered,
)
from mmstore.tensor.arrays import is_array

Entry: TypeAlias = tuple[Any, Registration]  # a module, and how its class is saved

EXTRA_STATE = "_extra_state"
SHELL = "_is_mmstore_shell"  # set on the class of a stand-in, which carries all that was saved
OWN_HOOK = "mmstore-"  # starts the key of a hook that waits for a mapped network's forward pass
_WRAPPED = ("_checkpoint_wrapped_module", "_fsdp_wrapped_module")
_RNN_CACHES = ("_flat_weights", "_flat_weight_refs")


class Convolution(NamedTuple):
    """How a layer's weight divides. `groups` is 0 for a module that does not say."""

    groups: int
    transposed: bool

    def objection(self, groups: int) -> str | None:
        """Return why the weight is not that many groups of output channels, if it is not."""
        if self.transposed:
            return (
                "a transposed convolution's weight starts with its input channels, so it has no "
                "grouped form. Use a layout of its own rank"
            )
        if self.groups not in (0, groups):
            return f"that has {groups} groups, and the convolution {self.groups}"
        return None


def convolution_of(module: Any) -> Convolution | None:
    """Return the groups of a convolution of torch's, or of a subclass of one."""
    if isinstance(module, import_torch().nn.modules.conv._ConvNd):
        return Convolution(module.groups, module.transposed)
    if isinstance(module, if_imported("torch.utils.mkldnn", "_MkldnnConvNd")):
        return Convolution(module.groups, False)
    return Convolution(0, False) if hasattr(module, "groups") else None


@functools.cache
def internals() -> frozenset[str]:
    """Return the attributes in which every module keeps its parts and hooks."""
    module = import_torch().nn.Module()
    return frozenset([*vars(module), *dir(module)]) - {"training"}


def join(prefix: str, name: str) -> str:
    """Return a state dict's key for `name` in the module at `prefix`."""
    return f"{prefix}.{name}" if prefix else name


def unwrapped(prefix: str) -> str:
    """Return a module's path without the wrappers that leave themselves out of a state dict.

    >>> unwrapped("0._checkpoint_wrapped_module.norm")
    '0.norm'
    """
    if "_wrapped_module" not in prefix:
        return prefix
    return ".".join(name for name in prefix.split(".") if name not in _WRAPPED)


def is_torchs_own(module: Any) -> bool:
    """Return whether torch defines the class of `module`, so that its state dict is complete."""
    if allowlisted_name(type(module)):
        return True
    kind = import_torch().nn.utils.parametrize.type_before_parametrizations(module)
    if kind.__module__.startswith("torch.distributed.fsdp"):  # it puts a mixin before the class
        kind = kind.__bases__[-1]
    return bool(kind.__module__.partition(".")[0] == "torch")


def can_rebuild(kind: type) -> bool:
    """Return whether a file records the attributes of such a module that are not state."""
    return bool(allowlisted_name(kind)) or is_registered(kind) or SHELL in vars(kind)


def ordinary(module: Any, values: Mapping[Any, Any], skip: Container[str] = ()) -> dict[str, Any]:
    """Return those of `values` whose names are free to be ordinary attributes of `module`."""
    kind, taken = type(module), internals()
    return {
        name: value
        for name, value in values.items()
        if not (name in taken or name in skip or objects.shadows(kind, name))
        and not (name in module._parameters or name in module._buffers or name in module._modules)
    }


def module_recipes(modules: Mapping[str, Entry], writer: RecipeWriter) -> dict[str, Node]:
    """Return what it takes to make each of `modules` again, by its dotted path."""
    nn = import_torch().nn
    places = {id(module): prefix for prefix, (module, _) in modules.items()}

    def is_module(value: Any) -> bool:
        return isinstance(value, nn.Module)

    def is_not_plain(value: Any) -> bool:
        return is_array(value) or isinstance(value, nn.Module)

    recipes: dict[str, Node] = {}
    whole = set(filter(can_rebuild, {type(module) for module, _ in modules.values()}))
    for prefix, (module, entry) in modules.items():
        refuse = is_not_plain if is_torchs_own(module) else is_module
        own = ordinary(module, vars(module), (*entry.skip, *_RNN_CACHES))
        attrs = [
            (name, writer.attempt(value, join(prefix, name), None if name in entry.aux else refuse))
            for name, value in own.items()
            if name in entry.aux or name == "training" or type(module) in whole
        ]
        buffers: list[tuple[str, Node]] = []
        for name, buffer in module._buffers.items():
            unsaved = getattr(module, "_non_persistent_buffers_set", ())
            if name in unsaved and buffer is not None and name not in entry.skip:
                lenient = None if name in entry.aux else lambda _: False
                buffers.append((name, writer.attempt(buffer, join(prefix, name), lenient)))
            else:
                buffers.append((name, None if buffer is None else True))
        tables: dict[str, list[tuple[Any, Any]]] = {
            "attrs": attrs,
            "parameters": [
                (n, p if p is None else p.requires_grad) for n, p in module._parameters.items()
            ],
            "buffers": buffers,
            "children": [
                (n, m if m is None else places[id(m)]) for n, m in module._modules.items()
            ],
        }
        recipe = objects.header(entry)
        recipe["class"] = allowlisted_name(type(module)) or entry.name
        recipe["id"] = writer.identify(module)
        for table, pairs in tables.items():
            kept = [pair for pair in pairs if pair[0] not in entry.skip] if entry.skip else pairs
            if kept:
                recipe[table] = MappingNode("dict", kept)
        if entry.aux:
            recipe["aux"] = SequenceNode("list", [*sorted(entry.aux)])
        if len(attrs) < len(own):
            recipe["partial"] = True
        if obstacle := _obstacle(module, nn):
            recipe["obstacle"] = obstacle
        recipes[prefix] = MappingNode("dict", list(recipe.items()))
    return recipes


def _obstacle(module: Any, nn: Any) -> str | None:
    """Return what about `module` only its own program could set up again."""
    if isinstance(module, nn.modules.lazy.LazyModuleMixin):
        return "it is lazy, and has not had its first forward pass"
    # A parametrization gives its module a new class.
    if not allowlisted_name(type(module)) and nn.utils.parametrize.is_parametrized(module):
        return "it has a parametrization"
    own = vars(module)
    if hooks := [name for name in _hook_names(tuple(own)) if _has_hooks(own[name])]:
        return f"it has hooks ({', '.join(name.strip('_') for name in hooks)})"
    for name in itertools.compress(own, map(callable, own.values())):
        if objects.shadows(type(module), name):
            return f"its method {name} has been replaced"
    return None


def _has_hooks(table: Any) -> bool:
    if isinstance(table, dict) and table:
        return not all(str(key).startswith(OWN_HOOK) for key in table)
    return bool(table)


@functools.lru_cache(256)
def _hook_names(names: tuple[str, ...]) -> list[str]:
    return [name for name in names if name.endswith("_hooks")]
