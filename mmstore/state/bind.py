"""Making a network's arrays use other memory."""

from collections.abc import Container, Iterable, Iterator
from typing import Any

import numpy as np

from mmstore.buffers.base import CPU, View
from mmstore.contents.table import Contents
from mmstore.contents.tree import CONTAINERS, Path, TensorRef, children, label, parts
from mmstore.copy.run import have_same_values
from mmstore.errors import HostOnlyError, UnsupportedError
from mmstore.interop.torch import is_ordinary_torch, is_torch, repoint
from mmstore.state.adapters.dispatch import state_of
from mmstore.state.adapters.objects import attributes, is_plain, set_attribute
from mmstore.state.adapters.torch_config import ordinary, unwrapped
from mmstore.state.adapters.torch_module import unrecorded_tensors
from mmstore.state.containers import put_parts
from mmstore.state.match import RestorePlan
from mmstore.state.protocol import Replaceable, State
from mmstore.state.targets import Destination
from mmstore.tensor.arrays import source_view


def check_bindable(network: Any, states: Iterable[tuple[Any, State, Path]]) -> None:
    """Refuse a network whose arrays cannot live in a file."""
    for _, state, path in states:
        if state.foreign:
            raise UnsupportedError(
                f"{label(path)!r} belongs to {state.foreign}, which cannot work in a mapped file; "
                "copy it to and from a store with mmstore.transfer"
            )
    if _is_fixed(network):
        raise UnsupportedError(
            "a NumPy array cannot be moved, only replaced, so it must be in a dict, a list or an "
            "object; for a single array use mmstore.map_tensor"
        )


def check_on_host(name: str, view: View) -> None:
    """Refuse a tensor that is on a GPU."""
    if view.buffer.device != CPU:
        raise HostOnlyError(
            f"{name} is on {view.buffer.device}, and a mapped file is host memory; "
            "copy the network to and from a store with mmstore.transfer"
        )


def bind(network: Any, pairs: Iterable[tuple[Any, Any]]) -> None:
    """Put each new array's memory in place of the old array's.

    A torch tensor stays the same object. A NumPy array is replaced wherever the network has it.
    """
    replacements = {}
    for old, new in list(pairs):
        if is_torch(old):
            repoint(old, new)
        else:
            replacements[id(old)] = old, new.view(type(old)) if _is_subclass(old) else new, True
    if replacements:
        _replace(network, replacements)


def unrecorded(match: RestorePlan) -> list[str]:
    """Return the saved tensors in attributes of modules that the target would not save again."""
    modules = [(value, state) for value, state, _ in match.states if state.kind == "torch"]
    return [name for module, state in modules for name in unrecorded_tensors(module, state.saved)]


def handed(match: RestorePlan) -> list[tuple[str, Destination]]:
    """Return the destinations whose values go through a module's own code."""
    paths = {(*path, key) for _, state, path in match.states for key in state.handed or ()}
    return [pair for pair in match.dests if pair[1].path in paths] if paths else []


def hooked(
    contents: Contents, match: RestorePlan, names: Container[str] | None = None
) -> Iterator[tuple[str, Any, bool]]:
    """Yield each parameter and buffer of the modules whose hooks have run, or those `names`.

    It comes after the name of its source, and before whether it has that source's values.
    """
    own = {
        (*path, unwrapped(key)): tensor
        for module, state, path in match.states
        if state.handed is not None
        for named in (module.named_parameters, module.named_buffers)
        for key, tensor in named(remove_duplicate=False)
    }
    places = [(name, dest.path) for name, dest in match.dests] if own else []
    for name, path in [*places, *_resized(contents, match, own)]:
        if path in own and (names is None or name in names):
            tensor = own[path]
            yield name, tensor, have_same_values(contents.items[name].view, source_view(tensor))


def _resized(
    contents: Contents, match: RestorePlan, own: dict[Path, Any]
) -> Iterator[tuple[str, Path]]:
    """Yield the saved tensors to whose shape a loader has brought the module's own."""
    for _, state, path in match.states:
        apart = set(state.verdict.apart) if state.verdict else ()
        for key, node in parts(state.saved).items() if apart else ():
            if isinstance(node, TensorRef) and node.name in apart:
                tensor: Any = own.get((*path, key))
                if (
                    is_ordinary_torch(tensor)
                    and contents.table.desc(node.name).shape == tensor.shape
                ):
                    yield node.name, (*path, key)


def _is_subclass(array: Any) -> bool:
    return isinstance(array, np.ndarray) and type(array) not in (np.ndarray, np.memmap)


def _is_fixed(value: Any) -> bool:
    return isinstance(value, np.ndarray) or (
        isinstance(value, tuple) and any(map(_is_fixed, value))
    )


def _replace(value: Any, seen: dict[int, tuple[Any, Any, bool]]) -> tuple[Any, bool]:
    """Return `value` with its arrays replaced, and whether it had any. `seen` has the results."""
    if id(value) not in seen:
        seen[id(value)] = value, value, False  # for a reference back to it from inside
        seen[id(value)] = (value, *_replace_parts(value, seen))
    return seen[id(value)][1:]


def _replace_parts(value: Any, seen: dict[int, tuple[Any, Any, bool]]) -> tuple[Any, bool]:
    if hasattr(type(value), "named_modules"):  # whose NumPy arrays are not in its state dict
        for module in value.modules():
            vars(module).update(_replace(ordinary(module, vars(module)), seen)[0])
        return value, False
    if isinstance(value, Replaceable):
        return _replace(value.value, seen)
    if is_plain(value):  # every attribute, not only its state: an optimizer refers to weights
        for name, part in attributes(value).items():
            if (new := _replace(part, seen)[0]) is not part:
                set_attribute(value, name, new)
    if state := state_of(value):
        tree, changed = _replace(state.tree, seen)
        new = state.restore(tree) if changed else None
        return value if new is None else new, new is not None
    if not isinstance(value, CONTAINERS):
        return value, False
    results = {key: (part, *_replace(part, seen)) for key, part in children(value)}
    changes = {key: new for key, (old, new, _) in results.items() if new is not old}
    return put_parts(value, changes), any(changed for _, _, changed in results.values())
