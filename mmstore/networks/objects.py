"""Users' own objects: those with `state_dict()`, dataclasses, plain ones, and the code in them."""

import argparse
import dataclasses
import enum
import inspect
import sys
import types
from collections.abc import Iterator, Mapping
from typing import Any

from mmstore.memory.atoms import Atom
from mmstore.memory.structure import Node, parts
from mmstore.networks.registry import Registration, registration
from mmstore.networks.states import Open, State

_CONTAINERS = (Mapping, argparse.Namespace, list, tuple, set, frozenset)
_ARRAY_PROTOCOLS = ("__array__", "__array_interface__", "__cuda_array_interface__", "__dlpack__")
# Standard modules whose objects hold data, so that leaving one out would lose something.
_DATA_MODULES = ("array", "collections", "datetime", "decimal", "fractions", "uuid")
_FRAMEWORKS = ("flax", "jax", "jaxlib", "keras", "numba", "numpy", "optax", "torch")


def state_of(value: Any, saved: Node) -> State | None:
    """Return the state of an object whose class is written in Python."""
    kind = type(value)
    entry = registration(kind)
    if isinstance(value, type | Open):
        return None
    if callable(getattr(kind, "state_dict", None)) and hasattr(kind, "load_state_dict"):
        return stateful(value, roles=dict.fromkeys(entry.aux, "aux"))
    if isinstance(value, enum.Enum):
        fields = {"value": value.value}
        return State(
            fields, lambda new: kind(new["value"]), type="enum", recipe=lambda _: header(entry)
        )
    if not _is_plain(value):
        return None
    old = {name: part for name, part in attributes(value).items() if name not in entry.skip}

    def restore(new: dict[str, Any]) -> None:
        for name, part in new.items():
            if name not in old or part is not old[name]:
                object.__setattr__(value, name, part)

    def objections(_: object) -> Iterator[str]:
        for name in parts(saved).keys() - old.keys():
            if shadows(kind, name):
                yield f"attribute {name!r} of the source would hide a method of {kind.__name__}"

    roles = {name: "aux" if name in entry.aux else "param" for name in old} if entry.aux else None
    return State(
        dict(old),
        restore,
        roles,
        type="object",
        recipe=lambda _: header(entry),
        objections=objections,
    )


def stateful(value: Any, roles: str | Mapping[str, str] | None) -> State:
    """Return the state of an object that has `state_dict` and `load_state_dict`."""

    def restore(new: Any) -> None:
        value.load_state_dict(new)

    entry = registration(type(value))
    return State(Open(value.state_dict()), restore, roles, recipe=lambda _: header(entry))


def header(entry: Registration) -> dict[str, Any]:
    """Return the start of a recipe."""
    return (
        {"class": entry.name}
        if entry.version == 1
        else {"class": entry.name, "version": entry.version}
    )


def attributes(value: Any) -> dict[str, Any]:
    """Return what is in an object's `__dict__` and slots, but for what hides part of its class."""
    found = dict(getattr(value, "__dict__", {}))
    for base in type(value).__mro__:
        for name, member in vars(base).items() if "__slots__" in vars(base) else ():
            if isinstance(member, types.MemberDescriptorType) and hasattr(value, name):
                found[name] = getattr(value, name)
    return {name: part for name, part in found.items() if not shadows(type(value), name)}


def shadows(kind: type, name: object) -> bool:
    """Return whether an attribute called `name` would hide a method or a property of `kind`."""
    if not isinstance(name, str) or (name.startswith("__") and name.endswith("__")):
        return True
    if dataclasses.is_dataclass(kind) and name in kind.__dataclass_fields__:
        return False
    member = next((vars(base)[name] for base in kind.__mro__ if name in vars(base)), None)
    if isinstance(member, types.MemberDescriptorType):
        return False
    return callable(member) or hasattr(type(member), "__get__")


def code_node(value: Any) -> Atom | None:
    """Return the node for a function or a class that has a name, which is all that is saved."""
    if not callable(value):
        return None
    owner = getattr(value, "__self__", None)
    if isinstance(owner, type) and getattr(value, "__name__", "") == "apply":  # of a torch Function
        return Atom("callable", registration(owner).name + ".apply")
    name = registration(value).name
    if name.startswith("torch.") and "torch" in sys.modules:
        from mmstore.networks.torch_modules import stock_name

        name = stock_name(value) or name
    return Atom("callable", name) if name else None


def opaque_node(value: Any) -> Atom | None:
    """Return the node for a handle, such as a library, a lock or a lambda. Data has none."""
    kind = type(value)
    if isinstance(value, _CONTAINERS) or _package(kind) in _DATA_MODULES or _is_array_like(value):
        return None
    if isinstance(value, int | float | complex | str | bytes | memoryview):
        return None
    return Atom("opaque", f"{kind.__module__}.{kind.__qualname__}")


def _package(kind: type) -> str:
    return str(kind.__module__).partition(".")[0]


def _is_array_like(value: Any) -> bool:
    return any(hasattr(type(value), name) for name in _ARRAY_PROTOCOLS)


def _is_plain(value: Any) -> bool:
    kind = type(value)
    if isinstance(value, _CONTAINERS) or inspect.isroutine(value):
        return False
    if dataclasses.is_dataclass(kind) or isinstance(value, types.SimpleNamespace):
        return True
    if _is_array_like(value) or (callable(value) and _package(kind) in _FRAMEWORKS):
        return False
    if _package(kind) in sys.stdlib_module_names and _is_standard(kind):
        return False
    # A base that is written in C has state that no attribute shows.
    return not any(inspect.isbuiltin(vars(base).get("__new__")) for base in kind.__mro__[:-1])


def _is_standard(kind: type) -> bool:
    """Tell the standard library's modules from a user's script of the same name."""
    path = getattr(sys.modules.get(kind.__module__), "__file__", None)
    return path is None or path.startswith((sys.base_prefix, sys.base_exec_prefix))
