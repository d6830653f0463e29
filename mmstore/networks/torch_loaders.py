"""What a module's `load_state_dict` would run, and calling it."""

import inspect
from collections.abc import Iterable, Mapping
from typing import Any

from mmstore.memory.reading import listing, warn
from mmstore.memory.torch_exchange import import_torch, is_meta, is_ordinary_torch
from mmstore.networks.states import ABSENT
from mmstore.networks.torch_recipes import EXTRA_STATE, join

_LOADER = "_load_from_state_dict"
# Where loaders only copy. Batch normalization's also supplies a counter that an old file lacks.
_PLAIN_LOADERS = {"torch.nn.modules.module", "torch.nn.modules.batchnorm"}


def only_copies(modules: dict[str, Any], kinds: Iterable[type]) -> bool:
    """Return whether `load_state_dict` runs no hook and no method but torch's plain ones."""
    root = modules[""]
    methods = [type(root).load_state_dict, *(m for kind in kinds for m in _loaders(kind))]
    if "load_state_dict" in vars(root) or not set(map(_home, methods)) <= _PLAIN_LOADERS:
        return False
    return not any(
        module._load_state_dict_pre_hooks
        or module._load_state_dict_post_hooks
        or _LOADER in vars(module)
        for module in modules.values()
    )


def intercepted(modules: dict[str, Any], state: Mapping[str, Any]) -> dict[str, Any]:
    """Return the tensors of `state` that code from outside torch sees before they are copied.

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
    seen.update(id(t) for key, t in _own_tensors(modules) if key.startswith(prefixes))
    # By identity, since of tied names the last one counts.
    return {key: t for key, t in state.items() if id(t) in seen and is_ordinary_torch(t)}


def are_own(modules: dict[str, Any], state: dict[str, Any]) -> bool:
    """Return whether each value in `state` is the very parameter or buffer that its key names.

    One of a subclass does not count, since its `copy_` may do more than copy.
    """
    torch = import_torch()
    plain = (torch.nn.Parameter, torch.Tensor)
    own = {key: tensor for key, tensor in _own_tensors(modules) if type(tensor) in plain}
    return all(own.get(key, ABSENT) is value for key, value in state.items())


def load_state_dict(root: Any, state: Any, metadata: Any, handed: Mapping[str, Any]) -> None:
    """Run the hooks, and hand over extra state and entries that were made for the state dict.

    Those `handed` take the place of the module's own tensors in `state`.
    """
    own = {key: state[key] for key in handed}
    state.update(handed)
    for key in [key for key, value in state.items() if value is None or is_meta(value)]:
        if key.rpartition(".")[2] != EXTRA_STATE:
            del state[key]
    if isinstance(metadata, dict):
        state._metadata = metadata
    result = _result_of_loading(root, state)
    # A name that only the state dict's own hooks know, with no load hook to take it back.
    for key in getattr(result, "unexpected_keys", ()):
        if handed.get(key) is not None:
            own[key].detach().copy_(handed[key])
    missing = [key for key in getattr(result, "missing_keys", ()) if handed.get(key) is not None]
    if skipped := [key for key in missing if not handed[key].to(own[key]).equal(own[key])]:
        warn(f"a hook or a loader of {type(root).__name__} left out the saved {listing(skipped)}")


def _result_of_loading(root: Any, state: Any) -> Any:
    """Call `load_state_dict`, and return torch's lists of keys even if an override drops them."""
    is_scripted = isinstance(root, import_torch().jit.ScriptModule)  # so it takes no hook
    if is_scripted or not _any_foreign([root.load_state_dict]):
        return root.load_state_dict(state, strict=False)
    results = [None]
    with root.register_load_state_dict_post_hook(lambda _, keys: results.append(keys)):
        returned = root.load_state_dict(state, strict=False)
    return returned if hasattr(returned, "missing_keys") else results[-1]


def _own_tensors(modules: dict[str, Any]) -> list[tuple[str, Any]]:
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
