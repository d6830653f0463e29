"""What a module's `load_state_dict` would run, and calling it."""

import inspect
from collections.abc import Container, Iterable, Mapping
from typing import Any

import numpy as np

from mmstore.contents.tree import ABSENT
from mmstore.errors import listing
from mmstore.interop.torch import is_meta, is_torch
from mmstore.optional import import_torch
from mmstore.state.adapters.torch_config import EXTRA_STATE, join, unwrapped
from mmstore.state.adapters.torch_subclass import Blank
from mmstore.state.protocol import Replaceable

_LOADER = "_load_from_state_dict"
# Where loaders only copy. Batch normalization's also supplies a counter that an old file lacks.
_PLAIN_LOADERS = {"torch.nn.modules.module", "torch.nn.modules.batchnorm"}
_NO_UPGRADES = _PLAIN_LOADERS | {
    "torch.nn.modules.lazy",
    "torch.distributed.algorithms._checkpoint.checkpoint_wrapper",
}


def only_copies(modules: dict[str, Any], kinds: Iterable[type]) -> bool:
    """Return whether `load_state_dict` runs no hook and no method but torch's plain ones."""
    root = modules[""]
    methods = [type(root).load_state_dict, *(m for kind in kinds for m in _loaders(kind))]
    if "load_state_dict" in vars(root) or not set(map(_home, methods)) <= _PLAIN_LOADERS:
        return False
    return not any(map(_has_load_code, modules.values()))


def _has_load_code(module: Any) -> bool:
    hooks = module._load_state_dict_pre_hooks or module._load_state_dict_post_hooks
    return bool(hooks) or _LOADER in vars(module)


def homes(module: Any) -> set[str]:
    """Return the Python modules that define the loaders and the load hooks of `module`."""
    hooks = (
        *module._load_state_dict_pre_hooks.values(),
        *module._load_state_dict_post_hooks.values(),
    )
    calls = [*_loaders(type(module)), *[getattr(hook, "hook", hook) for hook in hooks]]
    calls += [vars(module)[_LOADER]] if _LOADER in vars(module) else []
    return {_home(inspect.unwrap(getattr(c, "func", c), stop=_is_foreign)) for c in calls}


def may_upgrade(module: Any, *, is_root: bool) -> bool:
    """Return whether `module` has code that may take other keys or shapes than its own."""
    if is_root and _any_foreign([module.load_state_dict]):
        return True
    return any(home not in _NO_UPGRADES for home in homes(module))


def is_quantized_layer(module: Any) -> bool:
    """Return whether `module` is one of torch's own quantized layers, or a part of one."""
    return type(module).__module__.startswith("torch.ao.nn.")


def can_rehearse(modules: dict[str, Any], scope: tuple[str, ...]) -> bool:
    """Return whether the modules under the prefixes in `scope` can be given stand-ins.

    The hooks of a sharded one keep its tensors elsewhere too, and wait for the other ranks.
    """
    for path, module in modules.items():
        prefix = join(unwrapped(path), "")
        if prefix.startswith(scope) or any(inner.startswith(prefix) for inner in scope):
            tensors = [tensor for _, tensor in own_tensors({path: module})]
            code = [*homes(module) - _NO_UPGRADES, *[type(t).__module__ for t in tensors]]
            if any(home.startswith("torch.distributed") for home in code):
                return False
    return not any(isinstance(m, import_torch().jit.ScriptModule) for m in modules.values())


def intercepted(modules: dict[str, Any], state: Mapping[str, Any]) -> dict[str, Any]:
    """Return the entries of `state` that code from outside torch sees before they are copied.

    It may change an entry, drop it, or look at the module's old values.
    """
    root = modules[""]
    kinds = {kind for kind in set(map(type, modules.values())) if _any_foreign(_loaders(kind))}
    prefixes = tuple(
        join(prefix, "")
        for prefix, module in modules.items()
        if type(module) in kinds
        or _LOADER in vars(module)
        or _any_foreign(getattr(h, "hook", h) for h in module._load_state_dict_pre_hooks.values())
    )
    if _any_foreign([root.load_state_dict]):
        prefixes = ("",)
    seen = {id(value) for key, value in state.items() if key.startswith(prefixes)}
    # A wrapper may have renamed the keys, as that for activation checkpointing does.
    seen.update(id(t) for key, t in own_tensors(modules) if key.startswith(prefixes))
    # By identity, since of tied names the last one counts.
    return {key: t for key, t in state.items() if id(t) in seen}


def can_be_handed(value: Any) -> bool:
    """Return whether a load can make a new tensor like `value`, for a hook to take."""
    return is_dense(getattr(value, "_local_tensor", value))  # that of a DTensor


def is_dense(value: Any) -> bool:
    """Return whether `value` is a torch tensor, of any class, whose values are in its storage."""
    torch = import_torch()
    if not is_torch(value) or type(value).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return False
    return value.layout is torch.strided and not value.is_quantized


def made_afresh(modules: dict[str, Any], state: dict[str, Any]) -> dict[str, Any]:
    """Return the entries of `state` that are no part of a parameter or a buffer.

    Filling one in place would change nothing, or some private part of the module.
    """
    own = dict(own_tensors(modules))
    others = {k: t for k, t in state.items() if t is not own.get(k)}
    others = {k: t for k, t in others.items() if not _is_taken_back(modules, k, t)}
    if not others:
        return {}
    for key, tensor in others.items():
        if is_meta(tensor) and is_meta(own.get(key)) and tensor.shape == own[key].shape:
            state[key] = own[key]  # memory that a detached one got would not reach the module
    held = {_storage(tensor) for tensor in own.values()}
    return {key: t for key, t in others.items() if _storage(state[key]) not in held}


def _is_taken_back(modules: dict[str, Any], key: str, value: Any) -> bool:
    """Return whether an entry is `Replaceable`, or an attribute that is a NumPy array."""
    if isinstance(value, np.ndarray):
        prefix, _, name = key.rpartition(".")
        return value is getattr(modules.get(prefix), name, None)
    return value is None or isinstance(value, Replaceable | Blank)


def _storage(tensor: Any) -> int:
    tensor = getattr(tensor, "_local_tensor", tensor)
    has_one = is_dense(tensor) and not import_torch().nn.parameter.is_lazy(tensor)
    return (has_one and tensor.untyped_storage().data_ptr()) or id(tensor)


def without_loader(modules: dict[str, Any], keys: list[str]) -> list[str]:
    """Return those of `keys` that torch will call unexpected, since no other code sees them."""
    if not keys or _any_foreign([modules[""].load_state_dict]):
        return []
    own = dict(own_tensors(modules))
    prefixes = tuple(
        join(unwrapped(prefix), "")
        for prefix, module in modules.items()
        if _has_load_code(module) or not set(map(_home, _loaders(type(module)))) <= _PLAIN_LOADERS
    )
    # A hook that runs afterwards may strike any key from torch's list.
    if any(module._load_state_dict_post_hooks for module in modules.values()):
        return []
    return [key for key in keys if own.get(key) is None and not key.startswith(prefixes)]


def are_own(modules: dict[str, Any], state: dict[str, Any]) -> bool:
    """Return whether each value in `state` is the very parameter or buffer that its key names.

    One of a subclass does not count, since its `copy_` may do more than copy.
    """
    torch = import_torch()
    plain = (torch.nn.Parameter, torch.Tensor)
    own = {key: tensor for key, tensor in own_tensors(modules) if type(tensor) in plain}
    return all(own.get(key, ABSENT) is value for key, value in state.items())


def load_state_dict(
    root: Any,
    state: Any,
    metadata: Any,
    handed: Mapping[str, Any],
    made: Container[str],
    upgraded: Container[str] = (),
) -> list[str]:
    """Run the hooks, and hand over extra state and entries that were made for the state dict.

    Those `handed` take the place of the module's own tensors in `state`. Returns the ones that
    were dropped, and raises if torch rejects one that was `made_afresh`. The `upgraded` are the
    keys that the module's own code is expected to take or to supply.
    """
    own = {key: state[key] for key in handed}
    state.update(handed)
    for key in [key for key, value in state.items() if value is None or is_meta(value)]:
        if key.rpartition(".")[2] != EXTRA_STATE and key not in upgraded:
            del state[key]
    if isinstance(metadata, dict):
        state._metadata = metadata
    result = _result_of_loading(root, state)
    unexpected = getattr(result, "unexpected_keys", ())
    if rejected := [key for key in unexpected if key in made or key in upgraded]:
        raise LookupError(f"load_state_dict does not take {listing(rejected)}")
    if lacking := [key for key in getattr(result, "missing_keys", ()) if key in upgraded]:
        raise LookupError(f"load_state_dict lacks {listing(lacking)}")
    # A name that only the state dict's own hooks know, with no load hook to take it back.
    for key in unexpected:
        if handed.get(key) is not None:
            own[key].detach().copy_(handed[key])
    missing = [key for key in getattr(result, "missing_keys", ()) if handed.get(key) is not None]
    return [key for key in missing if not handed[key].to(own[key]).equal(own[key])]


def _result_of_loading(root: Any, state: Any) -> Any:
    """Call `load_state_dict`, and return torch's lists of keys even if an override drops them."""
    is_scripted = isinstance(root, import_torch().jit.ScriptModule)  # so it takes no hook
    if is_scripted or not _any_foreign([root.load_state_dict]):
        return root.load_state_dict(state, strict=False)
    results = [None]
    with root.register_load_state_dict_post_hook(lambda _, keys: results.append(keys)):
        returned = root.load_state_dict(state, strict=False)
    return returned if hasattr(returned, "missing_keys") else results[-1]


def own_tensors(modules: dict[str, Any]) -> list[tuple[str, Any]]:
    return [
        (join(prefix, name), tensor)
        for prefix, module in modules.items()
        for name, tensor in (*module._parameters.items(), *module._buffers.items())
    ]


def _loaders(kind: type) -> list[Any]:
    # Those of every base, since batch normalization's loader goes on to a mixin's.
    return [vars(base)[_LOADER] for base in kind.__mro__ if _LOADER in vars(base)]


def _any_foreign(calls: Iterable[Any]) -> bool:
    # Through torch's own decorators, such as `no_grad`.
    return any(_is_foreign(inspect.unwrap(call, stop=_is_foreign)) for call in calls)


def _is_foreign(call: Any) -> bool:
    return not _home(call).startswith("torch.")


def _home(call: Any) -> str:
    # Libraries patch torch's own classes, and `functools.wraps` forges all else about a function.
    return str(getattr(call, "__globals__", {}).get("__name__", type(call).__module__))
