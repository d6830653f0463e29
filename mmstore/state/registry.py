"""The classes and functions that a file may ask to have rebuilt, by name."""

import functools
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any, NamedTuple, TypeAlias, TypeVar, overload

from mmstore.contents.encoder import check_name
from mmstore.contents.partials import registered_functions
from mmstore.contents.standard import defined_enum
from mmstore.contents.tree import Path, label
from mmstore.errors import UnregisteredError, UnsupportedError
from mmstore.optional import import_torch

T = TypeVar("T", bound=Callable[..., Any])
Upgrade: TypeAlias = Callable[[dict[str, Any], int], dict[str, Any]]
# The functions that torch's layers hold. A file can name no others without a registration.
_FUNCTIONS = (
    *("celu", "elu", "gelu", "hardsigmoid", "hardswish", "hardtanh", "leaky_relu", "logsigmoid"),
    *("mish", "relu", "relu6", "selu", "sigmoid", "silu", "softplus", "softsign", "tanh"),
)


class Registration(NamedTuple):
    """What `register` was told."""

    target: Any
    name: str
    aux: frozenset[str] = frozenset()
    skip: frozenset[str] = frozenset()
    version: int = 1
    upgrade: Upgrade | None = None


_by_name: dict[str, Registration] = {}
# By qualified name, so that objects made before a notebook cell was rerun are still known.
_by_target: dict[object, Registration] = {}


@overload
def register(
    cls_or_function: T,
    *,
    name: str | None = None,
    aux: Iterable[str] = (),
    skip: Iterable[str] = (),
    version: int = 1,
    upgrade: Upgrade | None = None,
) -> T: ...


@overload
def register(
    cls_or_function: None = None,
    *,
    name: str | None = None,
    aux: Iterable[str] = (),
    skip: Iterable[str] = (),
    version: int = 1,
    upgrade: Upgrade | None = None,
) -> Callable[[T], T]: ...


def register(
    cls_or_function: Any = None,
    *,
    name: str | None = None,
    aux: Iterable[str] = (),
    skip: Iterable[str] = (),
    version: int = 1,
    upgrade: Upgrade | None = None,
) -> Any:
    """Allow `load(rebuild=True)` to make a class or to use a function, and mark what is saved.

    Args:
        cls_or_function: What to register. Leave it out to get a decorator with the other options.
        name: What files call it, by default its module and qualified name. The latest registration
            of a name counts.
        aux: The attributes that are auxiliary state, which a module saves beside its state dict.
        skip: The attributes that are not saved.
        version: A number from 1 up, to raise when the class's attributes change.
        upgrade: Called as `upgrade(state, old_version)` for a file with a lower version. It
            returns the attributes anew.

    Returns:
        `cls_or_function` itself, or the decorator.

    Raises:
        UnsupportedError: It has no name of its own, as a lambda has none, and `name` is left out.
            Or `aux` names a property of a module.

    >>> import mmstore as mm, numpy as np
    >>> @mm.register(name="example.Scale", skip=["cache"])
    ... class Scale:
    ...     def __init__(self):
    ...         self.gain, self.cache = np.ones(2), {}
    >>> mm.save(Scale(), "scale.mms")
    >>> vars(mm.load("scale.mms", rebuild=True))
    {'gain': array([1., 1.])}
    """
    marked, skipped = (frozenset([v] if isinstance(v, str) else v) for v in (aux, skip))
    if type(version) is not int or version < 1:
        raise UnsupportedError(f"version must be an integer from 1 up, got {version!r}")
    if upgrade is not None and not callable(upgrade):
        raise UnsupportedError(f"upgrade must be a function of (state, version), got {upgrade!r}")

    def add(target: T) -> T:
        if not callable(target):
            raise UnsupportedError(
                f"register takes a class or a function, got {target!r}; a name goes in `name=`"
            )
        chosen = qualified_name(target) if name is None else check_name(name, "`name`")
        if chosen is None:
            raise UnsupportedError(f"{target!r} has no name of its own; pass `name=`")
        for mark in marked if hasattr(target, "named_modules") else ():
            if isinstance(getattr(target, mark, None), property):
                raise UnsupportedError(
                    f"{mark!r} of {chosen} is a property; mark the attribute that has its value"
                )
        entry = Registration(target, chosen, marked, skipped, version, upgrade)
        _by_name[chosen] = _by_target[qualified_name(target) or id(target)] = entry
        registered_functions[chosen] = target
        return target

    return add if cls_or_function is None else add(cls_or_function)


def qualified_name(target: Any) -> str | None:
    """Return the module and name of a class or a function, unless they do not single it out."""
    name = getattr(target, "__qualname__", None)
    bound = getattr(target, "__self__", None)
    if not isinstance(name, str) or "<lambda>" in name or not isinstance(bound, ModuleType | None):
        return None
    return f"{getattr(target, '__module__', None) or type(target).__module__}.{name}"


def registration(target: Any) -> Registration:
    """Return how a class or a function is saved, whether or not it is registered.

    A subclass has the auxiliary state of its bases, since torch swaps a module's class to wrap it.
    """
    entry = _own(target) or Registration(target, qualified_name(target) or "")
    if not (_by_target and isinstance(target, type)):
        return entry
    inherited = [found.aux for base in target.__mro__[1:] if (found := _own(base))]
    return entry._replace(aux=entry.aux.union(*inherited) - entry.skip) if inherited else entry


def is_registered(target: Any) -> bool:
    """Return whether `register` was given this very class or function."""
    return _own(target) is not None


def _own(target: Any) -> Registration | None:
    name = qualified_name(target)
    found = _by_target.get(name or id(target))
    return found if found and (name is not None or found.target is target) else None


def enum_named(name: object) -> Registration | None:
    """Return the Enum that a file's `name` stands for. The program must have defined it."""
    if not isinstance(name, str) or name in _by_name:
        return registered(name)
    kind = defined_enum(name)
    return None if kind is None else Registration(kind, name)


def registered(name: object) -> Registration | None:
    """Return the registration that a file's `name` stands for."""
    return _by_name.get(name) if isinstance(name, str) else None


def any_registered() -> bool:
    """Return whether `register` has been called at all."""
    return bool(_by_name)


def unregistered(name: str, path: Path) -> UnregisteredError:
    """Return the error for a class or a function that a file needs at `path`."""
    short = name.rpartition(".")[2]
    place = repr(label(path)) if path else "the top"
    return UnregisteredError(
        f"cannot rebuild {name!r}, at {place} of the network, since it is not registered. "
        f"Add the line `mmstore.register({short if short.isidentifier() else '...'}, "
        f"name={name!r})`, or take its tensors from a plain mmstore.load(file)"
    )


@functools.cache
def allowlist() -> dict[str, Any]:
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


def allowlisted_name(target: Any) -> str | None:
    """Return the name of a class or a function of torch's own that can be rebuilt."""
    return _allowlisted_names().get(id(target))


@functools.cache
def _allowlisted_names() -> dict[int, str]:
    return {id(target): name for name, target in allowlist().items()}
