"""`functools.partial` as a value. A file names its function, and never makes an import of that."""

import builtins
import functools
import inspect
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from mmstore.errors import UnregisteredError, UnsupportedError
from mmstore.optional import import_torch

PARTIAL = "partial"
HYDRA_PARTIAL = "hydra._internal.target_policy._DeferredTarget"  # what `_partial_: true` gives
registered_functions: dict[str, Any] = {}  # what `register` was given, by name
_BUILTINS = {
    f"builtins.{name}": getattr(builtins, name)
    for name in ("abs", "bool", "float", "int", "max", "min", "round", "sorted", "str", "sum")
}
_FUNCTION_MODULES = ("torch", "torch._C._nn", "torch.nn.functional", "torch.nn.init")


@dataclass(frozen=True)
class NamedFunction:
    """Stands for a function or a class that is not known, and raises when it is called.

    Registering the name afterwards makes it work, unless the partial `lacks` an argument too.
    """

    name: str
    lacks: str = ""

    def __call__(self, /, *args: Any, **keywords: Any) -> Any:
        """Call the function, if it has become known."""
        if self.lacks:
            raise UnregisteredError(
                f"this partial of {self.name!r} was loaded without {self.lacks}. Load into a "
                "target that has such a partial, or use mmstore.register and rebuild=True"
            )
        if isinstance(function := function_named(self.name), NamedFunction):
            short = short_name(self.name)
            raise UnregisteredError(
                f"this partial was loaded without its function {self.name!r}, since a file never "
                f"chooses an import. Add the line `mmstore.register("
                f"{short if short.isidentifier() else '...'}, name={self.name!r})`"
            )
        return function(*args, **keywords)


def is_partial(value: Any) -> bool:
    """Return whether `value` is nothing but a function that has a name, and some arguments."""
    kind = type(value)
    if kind is not functools.partial and f"{kind.__module__}.{kind.__name__}" != HYDRA_PARTIAL:
        return False
    return not has_attributes(vars(value)) and name_of(value.func) is not None


def has_attributes(names: Any) -> bool:
    """Return whether a partial has any but those that `update_wrapper` and Hydra give it."""
    return not all(name.startswith(("__", "_hydra_")) for name in names)


def name_of(function: Any) -> str | None:
    """Return what a file calls a function or a class, or `None` for any other value."""
    if isinstance(function, NamedFunction):
        return None if function.lacks else function.name
    if not callable(function):
        return None
    is_torchs = str(getattr(function, "__module__", "")).partition(".")[0] == "torch"
    fixed = _torchs() if is_torchs else _BUILTINS
    for table in (reversed(registered_functions.items()), fixed.items()):
        if name := next((name for name, known in table if known is function), None):
            return name
    owner = getattr(function, "__self__", None)
    is_bound = not (owner is None or inspect.ismodule(owner) or inspect.isclass(owner))
    if is_bound or not isinstance(name := getattr(function, "__qualname__", None), str):
        return None
    name = f"{getattr(function, '__module__', None) or type(function).__module__}.{name}"
    # `functools.wraps` gives a wrapper the name of what it wraps.
    return f"<wrapper>.{name}" if name in fixed else name


def function_named(name: str, torch: bool = True) -> Any:
    """Return the function or the class that is registered or built in, or else a stand-in."""
    if (known := registered_functions.get(name, _BUILTINS.get(name))) is not None:
        return known
    if name.startswith("torch.") and (torch or sys.modules.get("torch")):
        try:
            return _torchs()[name]
        except (KeyError, UnsupportedError):
            pass
    return NamedFunction(name)


@functools.cache
def _torchs() -> dict[str, Any]:
    """Return torch's optimizers, schedulers, layers and their functions, public names first."""
    torch = import_torch()
    nn, optim = torch.nn, torch.optim
    bases = (nn.Module, optim.Optimizer, optim.lr_scheduler.LRScheduler)
    found = {f"torch.{name}": getattr(torch, name) for name in ("relu", "sigmoid", "tanh")}
    for module in (nn, optim, optim.lr_scheduler, nn.functional, nn.init):
        for name, value in vars(module).items():
            is_class = isinstance(value, type) and issubclass(value, bases)
            is_function = inspect.isroutine(value) and value.__module__ in _FUNCTION_MODULES
            if (is_class or is_function) and not name.startswith("_"):
                found[f"{module.__name__}.{name}"] = value
    return found | {f"{value.__module__}.{value.__name__}": value for value in found.values()}


def with_functions(value: Any, change: Callable[[Any], Any]) -> Any:
    """Return `value` with `change` applied to all but its partials, lists, tuples and dicts."""
    if is_partial(value):
        function, args, keywords = with_functions((value.func, value.args, value.keywords), change)
        return functools.partial(function, *args, **keywords)
    if type(value) is dict:
        return {key: with_functions(part, change) for key, part in value.items()}
    if type(value) in (list, tuple):
        return type(value)([with_functions(part, change) for part in value])
    return change(value)


def functions_in(partial: Any) -> dict[str, list[Any]]:
    """Return the distinct functions and classes in a partial, by their `short_name`."""
    found: dict[str, list[Any]] = {}

    def note(part: Any) -> Any:
        if (name := name_of(part)) and part not in found.setdefault(short_name(name), []):
            found[short_name(name)].append(part)
        return part

    with_functions(partial, note)
    return found


def short_name(name: str) -> str:
    """Return a name without its module, which changes when a script is imported."""
    return name.rpartition(".")[2]
