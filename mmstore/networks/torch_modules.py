"""torch modules: the state dict, the state that it leaves out, and the architecture."""

import functools
from collections.abc import Iterator
from typing import Any

from mmstore.memory.atoms import Atom
from mmstore.memory.exchange import is_array
from mmstore.memory.structure import Node, Pairs, decode, parts
from mmstore.memory.torch_exchange import import_torch, is_torch
from mmstore.networks import objects
from mmstore.networks.builtin import GENERATORS
from mmstore.networks.registry import Registration, registration
from mmstore.networks.states import (
    ABSENT,
    Attempt,
    Open,
    State,
    contains,
    is_tensor,
    recipe_of,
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


def module_state(root: Any, saved: Node, loading: bool) -> State:
    """Return the state of a module and all that is in it."""
    torch = import_torch()
    entries = {
        prefix: (module, registration(type(module)))
        for prefix, module in root.named_modules(remove_duplicate=False)
    }
    tree = root.state_dict(keep_vars=True)
    roles = {}
    for key, value in list(tree.items()):
        if _is_marked(key, entries, "skip"):
            del tree[key]
        elif is_torch(value) and torch.nn.parameter.is_lazy(value):
            tree[key] = Open(None)
        elif key.rpartition(".")[2] == EXTRA_STATE:
            tree[key] = Open(value)
        learns = isinstance(value, torch.nn.Parameter) and not _is_marked(key, entries, "aux")
        roles[key] = "param" if learns else "aux"
    unlisted = list(_unlisted(root, saved, entries)) if loading else []
    tree.update({key: value for key, _, _, value, _ in unlisted})
    if isinstance(saved, Pairs) and unlisted:
        more = [(key, node) for key, _, _, _, node in unlisted if node is not ABSENT]
        saved = Pairs(saved.type, [*saved.items, *more], saved.metadata)
    metadata = decode(saved.metadata) if isinstance(saved, Pairs) else None
    before = dict(tree)

    def restore(new: Any) -> None:
        for key, module, name, _, _ in unlisted:
            if key in new and (value := new.pop(key)) is not _unwrapped(before[key]):
                setattr(module, name, value)
        # Tensors that were filled in place are copied to themselves, which costs nothing. The
        # call is for hooks, extra state, and entries that were made for the state dict.
        for key in [key for key, value in new.items() if value is None or _is_meta(value)]:
            if key.rpartition(".")[2] != EXTRA_STATE:
                del new[key]
        if isinstance(metadata, dict):
            new._metadata = metadata
        root.load_state_dict(new, strict=False)

    def recipe(attempt: Attempt) -> dict[str, Any]:
        return {"modules": _recipes(root, attempt)}

    return State(tree, restore, roles, "torch", recipe=recipe, saved=saved if unlisted else None)


def _unwrapped(value: Any) -> Any:
    return value.value if isinstance(value, Open) else value


def _is_meta(value: Any) -> bool:
    return is_torch(value) and value.is_meta


def _is_marked(key: str, entries: dict[str, tuple[Any, Registration]], mark: str) -> bool:
    """Return whether any module on the way to `key` registered the next name as `mark`."""
    prefix = ""
    for name in key.split("."):
        if prefix in entries and name in getattr(entries[prefix][1], mark):
            return True
        prefix = join(prefix, name)
    return False


def _unlisted(
    root: Any, saved: Node, entries: dict[str, tuple[Any, Registration]]
) -> Iterator[tuple[str, Any, str, Any, Node]]:
    """Yield what to load besides the state dict: key, module, name, present value, saved node."""
    recipes = parts(recipe_of(saved).get("modules"))
    for prefix, module in root.named_modules():
        recipe, entry = parts(recipes.get(prefix)), entries[prefix][1]
        buffers, attrs = parts(recipe.get("buffers")), parts(recipe.get("attrs"))
        for name in sorted(getattr(module, "_non_persistent_buffers_set", ())):
            buffer, node = module._buffers.get(name), buffers.get(name)
            # A constructor makes these, so they are left alone unless it could not.
            if name not in entry.skip and (
                _is_meta(buffer) or (name in entry.aux and is_tensor(node))
            ):
                yield join(prefix, name), module, name, buffer, node if is_tensor(node) else ABSENT
        if _is_torchs_own(module):
            continue
        # State and the numbers beside it, such as a queue and its position, only work together.
        has_state = any(contains(node, _is_state) for node in attrs.values())
        for name, node in attrs.items():
            wanted = name in entry.aux or (
                has_state and name != "training" and not _is_setting(node)
            )
            if wanted and name not in entry.skip and is_attribute(module, name):
                value = vars(module).get(name)
                yield join(prefix, name), module, name, Open(value, fills=is_array(value)), node


def _is_state(node: Node) -> bool:
    return is_tensor(node) or (
        isinstance(node, Pairs) and node.type in (*GENERATORS, "torch.Generator")
    )


def _is_setting(node: Node) -> bool:
    """Return whether `node` is a device or a dtype, which the target chooses for itself."""
    return isinstance(node, Atom) and node.type.startswith("torch.")


def _is_torchs_own(module: Any) -> bool:
    return type(module).__module__.partition(".")[0] == "torch"


def is_attribute(module: Any, name: Any) -> bool:
    """Return whether `name` is free to be an ordinary attribute of `module`."""
    if objects.shadows(type(module), name) or name in internals():
        return False
    return all(
        name not in table for table in (module._parameters, module._buffers, module._modules)
    )


def _recipes(root: Any, attempt: Attempt) -> dict[str, Any]:
    torch = import_torch()
    modules = dict(root.named_modules())
    places = {id(module): prefix for prefix, module in modules.items()}
    listed = {id(tensor) for tensor in (*root.parameters(), *root.buffers())}

    def is_elsewhere(value: Any) -> bool:
        return id(value) in listed or isinstance(value, torch.nn.Module)

    def is_not_plain(value: Any) -> bool:
        return is_array(value) or isinstance(value, torch.nn.Module)

    recipes = {}
    for prefix, module in modules.items():
        entry, own = registration(type(module)), _is_torchs_own(module)
        attrs, buffers = {}, {}
        for name, value in vars(module).items():
            if name not in entry.skip and name not in _RNN_CACHES and is_attribute(module, name):
                attrs[name] = attempt(
                    value, join(prefix, name), is_not_plain if own else is_elsewhere
                )
        unsaved = getattr(module, "_non_persistent_buffers_set", ())
        for name, buffer in module._buffers.items():
            if name in unsaved and buffer is not None and name not in entry.skip:
                buffers[name] = attempt(buffer, join(prefix, name), lambda _: False)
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
