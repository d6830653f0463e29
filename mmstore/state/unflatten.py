"""Stored structure back to Python values, and to objects where they are asked for."""

import enum
import functools
import types
from collections.abc import Callable
from typing import Any

from mmstore.contents.quantized import SUBCLASS, is_subclass
from mmstore.contents.scalars import Scalar
from mmstore.contents.tree import (
    ABSENT,
    Decoder,
    MappingNode,
    Node,
    Path,
    SequenceNode,
    TensorRef,
    check_depth,
    contains,
    is_code,
    is_object,
    is_unknown,
    label,
    parts,
    recipe_of,
)
from mmstore.errors import FormatError, UnregisteredError, UnsupportedError, an
from mmstore.interop.torch import is_torch
from mmstore.optional import import_torch
from mmstore.state.adapters import builtin, torch_subclass
from mmstore.state.adapters.builtin import is_generator
from mmstore.state.adapters.objects import set_attribute, shadows
from mmstore.state.adapters.torch_config import EXTRA_STATE, SHELL, internals, join
from mmstore.state.registry import Registration, allowlist, enum_named, registered, unregistered


class Values(Decoder):
    """Makes the values that need no class of the user's. An object becomes a dict."""

    def __init__(self, tensor: Callable[[str], Any], framework: str | None = None) -> None:
        super().__init__(tensor, torch=framework in (None, "torch"))
        self._jax = framework in (None, "jax")
        self._made: dict[object, Any] = {}

    def once(self, key: object, make: Callable[[], Any]) -> Any:
        """Return what `make` gave for `key` before, so that what was shared is shared again."""
        if key is None:
            return make()
        if key not in self._made:
            self._made[key] = make()
        return self._made[key]

    def build(self, node: Scalar | SequenceNode | MappingNode, path: Path) -> Any:
        if not (is_generator(node) or is_subclass(node)):
            return self._value(node, path)
        return self.once(recipe_of(node).get("id"), lambda: self._value(node, path))

    def _value(self, node: Scalar | SequenceNode | MappingNode, path: Path) -> Any:
        if is_subclass(node) and self.torch:
            return torch_subclass.build(node, functools.partial(super().build, node, path), path)
        value = super().build(node, path)
        if not isinstance(node, MappingNode):
            return value
        if node.type == "enum":
            return value["value"]
        if node.type.startswith("torch.") and self.torch:
            from mmstore.state.adapters import torch

            return torch.build(node.type, value)
        if node.type == "jax.key" and self._jax:
            from mmstore.state.adapters import jax

            return jax.build_key(value)
        return builtin.build(node.type, value)


class Rebuilder(Values):
    """Makes objects of registered classes and torch's own layers too.

    With `shells`, every object is a stand-in that only carries its state, brought up to date.
    """

    def __init__(self, tensor: Callable[[str], Any], *, shells: bool = False) -> None:
        super().__init__(tensor)
        self.shells = shells

    def decode(self, node: Node, path: Path = ()) -> Any:
        value = super().decode(node, path)
        return self.parameter(value) if isinstance(node, TensorRef) else value

    def is_approximate(self, node: Node) -> bool:
        is_made = getattr(node, "type", None) in ("object", "enum") or "modules" in recipe_of(node)
        return not (is_made or is_code(node)) and super().is_approximate(node)

    def parameter(self, tensor: Any, learns: bool | None = None) -> Any:
        """Return the one Parameter over the memory of `tensor`, if it is one or `learns` is set."""
        if not is_torch(tensor):
            return tensor
        wrap = import_torch().nn.Parameter
        if learns is None and not isinstance(tensor, wrap):
            return tensor
        if torch_subclass.is_wrapper(tensor):  # which has no address, and is made once
            return tensor if learns is None or isinstance(tensor, wrap) else wrap(tensor, learns)
        dense = tensor.layout is import_torch().strided and tensor.numel()
        key = (tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype) if dense else None
        return self.once(key, lambda: tensor if learns is None else wrap(tensor, learns))

    def build(self, node: Scalar | SequenceNode | MappingNode, path: Path) -> Any:
        if isinstance(node, Scalar) and is_code(node):
            return node if self.shells else _code(node, path)
        if not isinstance(node, MappingNode) or not is_object(node) or is_subclass(node):
            return super().build(node, path)
        recipe = recipe_of(node)
        if "modules" in recipe:
            return rebuild_module(self, node, path)
        return self.once(recipe.get("id"), lambda: self._object(node, recipe, path))

    def _object(self, node: MappingNode, recipe: dict[Any, Node], path: Path) -> Any:
        name = str(recipe["class"])
        entry = enum_named(name) if node.type == "enum" and not self.shells else registered(name)
        if entry is None and node.type in ("object", "enum") and not self.shells:
            if name != "types.SimpleNamespace":
                raise unregistered(name, path)
            entry = Registration(types.SimpleNamespace, name)
        if entry is None and not self.shells:  # such as an optimizer, which is its state dict
            return Values(self.tensor or str).build(node, path)
        state = Decoder.build(self, node, path)
        state = self.upgraded(entry, recipe, state, path) if entry else state
        if self.shells or entry is None:
            return types.SimpleNamespace(**state) if node.type in ("object", "enum") else state
        return _instance(entry, node.type, state, path)

    def upgraded(
        self, entry: Registration, recipe: dict[Any, Node], state: dict[str, Any], path: Path
    ) -> dict[str, Any]:
        """Return the state of an object as the registered version of its class has it."""
        version = recipe.get("version", 1)
        if not entry.version or version == entry.version:
            return state
        if not isinstance(version, int) or version > entry.version:
            raise UnsupportedError(
                f"{label(path)!r} was saved by version {version} of {entry.name}, which is newer "
                f"than the registered version {entry.version}. Update that class"
            )
        if entry.upgrade is None:
            raise UnsupportedError(
                f"{label(path)!r} was saved by version {version} of {entry.name}, and version "
                f"{entry.version} is registered. Register it with upgrade="
            )
        try:
            new = entry.upgrade(state, version)
        except Exception as error:  # which is no fault of the file's
            raise UnsupportedError(f"the upgrade of {entry.name} failed: {error!r}") from error
        if not isinstance(new, dict):
            raise UnsupportedError(f"the upgrade of {entry.name} must return the state as a dict")
        return new


def can_make(node: Node) -> bool:
    """Return whether `node` is data, enums, or plain objects of registered classes."""
    return not contains(node, _cannot_make)


def _cannot_make(node: Node) -> bool:
    if not is_object(node):
        return is_code(node) or is_unknown(node)
    finders = {"object": registered, SUBCLASS: registered, "enum": enum_named}
    find = finders.get(getattr(node, "type", ""))
    return not (find and find(recipe_of(node).get("class")))


def _code(node: Scalar, path: Path) -> Any:
    name = node.text
    if node.type == "opaque":
        raise UnsupportedError(
            f"cannot rebuild {label(path)!r}, {an(name)}, which a file cannot hold. Before saving, "
            "register it by name if it is a function, or list it in its class's skip=. "
            "Or build the network in code, and load with into="
        )
    if entry := registered(name):
        return entry.target
    if name.endswith(".apply"):  # of a torch Function
        name = name.removesuffix(".apply")
        if (entry := registered(name)) and hasattr(entry.target, "apply"):
            return entry.target.apply
    if name.startswith("torch."):
        from mmstore.state.registry import allowlist

        if name in allowlist():
            return allowlist()[name]
    raise unregistered(name, path)


def _instance(entry: Registration, form: str, state: dict[str, Any], path: Path) -> Any:
    kind = entry.target
    stateful = hasattr(kind, "load_state_dict")
    expected = isinstance(kind, type) and (form == "enum") == issubclass(kind, enum.Enum)
    if not expected or (form not in ("object", "enum")) != stateful:
        raise FormatError(f"{label(path)!r} is not saved as {entry.name} would be")
    if form == "enum":
        return kind(state["value"])
    value = kind.__new__(kind)
    if stateful:
        try:
            value.load_state_dict(state)
        except AttributeError as error:
            raise UnsupportedError(
                f"cannot rebuild {label(path)!r}: {entry.name}.load_state_dict needs an object "
                "that has been initialized. Build it in code, and load with into="
            ) from error
        return value
    if hidden := [name for name in state if shadows(kind, name)]:
        raise FormatError(
            f"attribute {hidden[0]!r} of {label(path)!r} would hide part of {entry.name}"
        )
    if hasattr(kind, "__setstate__") and not hasattr(kind, "__dataclass_fields__"):
        value.__setstate__(state)
    else:
        for name, part in state.items():
            set_attribute(value, name, part)
    return value


def rebuild_module(rebuilder: "Rebuilder", node: MappingNode, path: Path) -> Any:
    """Return the module that `node` was saved from."""
    return _Assembly(rebuilder, node, path).module("", 0)


class _Assembly:
    def __init__(self, rebuilder: "Rebuilder", node: MappingNode, path: Path) -> None:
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
        entry = Registration(allowlist()[name], name) if name in allowlist() else registered(name)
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
