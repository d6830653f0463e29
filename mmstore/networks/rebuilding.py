"""Stored structure back to Python values, and to objects where they are asked for."""

import enum
import types
from collections.abc import Callable
from typing import Any

from mmstore.errors import FormatError, UnsupportedError, an
from mmstore.memory.atoms import Atom
from mmstore.memory.structure import Decoder, Items, Node, Pairs, Path, Ref, label
from mmstore.memory.torch_exchange import import_torch, is_torch
from mmstore.networks import builtin
from mmstore.networks.builtin import is_generator
from mmstore.networks.objects import set_attribute, shadows
from mmstore.networks.registry import Registration, enum_named, registered, unregistered
from mmstore.networks.states import contains, is_code, is_object, recipe_of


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

    def build(self, node: Atom | Items | Pairs, path: Path) -> Any:
        if not is_generator(node):
            return self._value(node, path)
        return self.once(recipe_of(node).get("id"), lambda: self._value(node, path))

    def _value(self, node: Atom | Items | Pairs, path: Path) -> Any:
        value = super().build(node, path)
        if not isinstance(node, Pairs):
            return value
        if node.type == "enum":
            return value["value"]
        if node.type.startswith("torch.") and self.torch:
            from mmstore.networks import torch

            return torch.build(node.type, value)
        if node.type == "jax.key" and self._jax:
            from mmstore.networks import jax

            return jax.build_key(value)
        return builtin.build(node.type, value)


class Rebuilder(Values):
    """Makes objects of registered classes and stock layers too.

    With `shells`, every object is a stand-in that only carries its state, brought up to date.
    """

    def __init__(self, tensor: Callable[[str], Any], *, shells: bool = False) -> None:
        super().__init__(tensor)
        self.shells = shells

    def decode(self, node: Node, path: Path = ()) -> Any:
        value = super().decode(node, path)
        return self.parameter(value) if isinstance(node, Ref) else value

    def parameter(self, tensor: Any, learns: bool | None = None) -> Any:
        """Return the one Parameter over the memory of `tensor`, if it is one or `learns` is set."""
        if not is_torch(tensor):
            return tensor
        wrap = import_torch().nn.Parameter
        if learns is None and not isinstance(tensor, wrap):
            return tensor
        dense = tensor.layout is import_torch().strided and tensor.numel()
        key = (tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype) if dense else None
        return self.once(key, lambda: tensor if learns is None else wrap(tensor, learns))

    def build(self, node: Atom | Items | Pairs, path: Path) -> Any:
        if isinstance(node, Atom) and is_code(node):
            return node if self.shells else _code(node, path)
        if not isinstance(node, Pairs) or not is_object(node):
            return super().build(node, path)
        recipe = recipe_of(node)
        if "modules" in recipe:
            from mmstore.networks.torch_rebuild import rebuild_module

            return rebuild_module(self, node, path)
        return self.once(recipe.get("id"), lambda: self._object(node, recipe, path))

    def _object(self, node: Pairs, recipe: dict[Any, Node], path: Path) -> Any:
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
    return not contains(node, _is_unknown)


def _is_unknown(node: Node) -> bool:
    if not is_object(node):
        return is_code(node)
    find = {"object": registered, "enum": enum_named}.get(getattr(node, "type", ""))
    return not (find and find(recipe_of(node).get("class")))


def _code(node: Atom, path: Path) -> Any:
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
        from mmstore.networks.torch_recipes import stock

        if name in stock():
            return stock()[name]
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
