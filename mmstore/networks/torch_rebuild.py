"""Making torch modules again from their recipes. A file can choose only among known classes."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from mmstore.errors import FormatError, UnregisteredError, UnsupportedError
from mmstore.memory.structure import Node, Pairs, Path, check_depth, label, parts
from mmstore.memory.torch_exchange import import_torch, is_torch
from mmstore.networks.objects import shadows
from mmstore.networks.registry import Registration, registered, unregistered
from mmstore.networks.states import ABSENT, recipe_of
from mmstore.networks.torch_recipes import EXTRA_STATE, SHELL, internals, join, stock

if TYPE_CHECKING:
    from mmstore.networks.rebuilding import Rebuilder


def rebuild_module(rebuilder: "Rebuilder", node: Pairs, path: Path) -> Any:
    """Return the module that `node` was saved from."""
    return _Assembly(rebuilder, node, path).module("", 0)


class _Assembly:
    def __init__(self, rebuilder: "Rebuilder", node: Pairs, path: Path) -> None:
        self._rebuilder, self._path = rebuilder, path
        self._state = parts(node, path)
        self._recipes = parts(recipe_of(node)["modules"])

    def module(self, prefix: str, depth: int) -> Any:
        check_depth(depth)
        recipe = parts(self._recipes[prefix])
        return self._rebuilder.once(recipe["id"], lambda: self._make(recipe, prefix, depth))

    def _make(self, recipe: dict[Any, Node], prefix: str, depth: int) -> Any:
        place = (*self._path, prefix) if prefix else self._path
        entry = self._registration(recipe, place)
        attrs, parameters, buffers, children = (
            parts(recipe.get(table)) for table in ("attrs", "parameters", "buffers", "children")
        )
        state = {name: self._decode(node, join(prefix, name)) for name, node in attrs.items()}
        for name, learns in parameters.items():
            tensor = None if learns is None else self._listed(join(prefix, name))
            state[name] = self._rebuilder.parameter(tensor, bool(learns) and name not in entry.aux)
        for name, node in buffers.items():
            key = join(prefix, name)
            state[name] = self._listed(key) if node is True else self._decode(node, key)
        for name, child in children.items():
            state[name] = None if child is None else self.module(str(child), depth + 1)
        if (key := join(prefix, EXTRA_STATE)) in self._state:
            state[EXTRA_STATE] = self._listed(key)
        state = self._rebuilder.upgraded(entry, recipe, state, place)
        kind = _shell(EXTRA_STATE in state) if self._rebuilder.shells else entry.target
        unsaved = {name for name, node in buffers.items() if node is not True and node is not None}
        tables = {**dict.fromkeys(attrs, "attr"), **dict.fromkeys(parameters, "parameter")}
        tables |= {**dict.fromkeys(buffers, "buffer"), **dict.fromkeys(children, "child")}
        return _assemble(kind, state, tables.get, unsaved)

    def _registration(self, recipe: dict[Any, Node], place: Path) -> Registration:
        name = str(recipe["class"])
        entry = Registration(stock()[name], name) if name in stock() else registered(name)
        if self._rebuilder.shells:
            return entry or Registration(None, name, version=0)
        if "obstacle" in recipe:
            raise UnsupportedError(
                f"cannot rebuild the {name} at {label(place)!r}: {recipe['obstacle']}. "
                "Build the network in code, and load with into="
            )
        if "partial" in recipe:
            raise UnregisteredError(
                f"cannot rebuild the {name} at {label(place)!r}, since it was not registered when "
                "it was saved, and so the file has only its state. Build the network in code and "
                "load with into=, or pass the class to mmstore.register and save again"
            )
        if entry is None:
            raise unregistered(name, place)
        if not (
            isinstance(entry.target, type) and issubclass(entry.target, import_torch().nn.Module)
        ):
            raise FormatError(f"{label(place)!r} is saved as a torch module, which {name} is not")
        return entry

    def _decode(self, node: Node, key: str) -> Any:
        return self._rebuilder.decode(node, (*self._path, key))

    def _listed(self, key: str) -> Any:
        if self._state.get(key, ABSENT) is ABSENT and self._rebuilder.shells:
            return None
        if key not in self._state:
            raise UnsupportedError(
                f"cannot rebuild {label((*self._path, key))!r}, since it was deleted, not "
                "selected, or renamed by a state dict hook. Load with into="
            )
        return self._decode(self._state[key], key)


def _assemble(
    kind: Any, state: dict[str, Any], table_of: Callable[[str], str | None], unsaved: set[str]
) -> Any:
    nn = import_torch().nn
    module = kind.__new__(kind)
    nn.Module.__init__(module)
    for name, value in state.items():
        table = table_of(name)
        if name == EXTRA_STATE:
            continue
        # Python finds a method before a child, so a child of that name hides nothing.
        if isinstance(value, nn.Module) or (value is None and table == "child"):
            module._modules[name] = value
        elif isinstance(value, nn.Parameter) or (value is None and table == "parameter"):
            module._parameters[name] = value
        elif table == "buffer" or (is_torch(value) and table != "attr"):
            module._buffers[name] = value
        elif shadows(kind, name) or name in internals():
            raise FormatError(f"attribute {name!r} would hide part of {kind.__name__}")
        else:
            vars(module)[name] = value
    module._non_persistent_buffers_set.update(unsaved & module._buffers.keys())
    if isinstance(module, nn.RNNBase):
        module._init_flat_weights()
    # As after unpickling: a class sets up what was skipped, and torch adds newer attributes.
    module.__setstate__(dict(vars(module)))
    if EXTRA_STATE in state:
        module.set_extra_state(state[EXTRA_STATE])
    return module


@functools.cache
def _shell(has_extra_state: bool) -> Any:
    """Return a module class that has no behaviour, to carry upgraded state."""
    methods = {
        "get_extra_state": lambda self: vars(self)["__extra__"],
        "set_extra_state": lambda self, value: self.__dict__.update(__extra__=value),
    }
    members = {"__module__": __name__, SHELL: True, **(methods if has_extra_state else {})}
    return type("Shell", (import_torch().nn.Module,), members)
