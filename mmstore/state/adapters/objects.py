"""Users' own objects: those with `state_dict()`, dataclasses, plain ones, and the code in them."""

import dataclasses
import enum
import functools
import inspect
import io
import struct
import sys
import types
from collections.abc import Iterator
from typing import Any

import numpy as np

from mmstore.contents.configs import is_config
from mmstore.contents.partials import NamedFunction
from mmstore.contents.scalars import Scalar
from mmstore.contents.standard import is_standard
from mmstore.contents.table import FLAT
from mmstore.contents.text_arrays import is_text_array
from mmstore.contents.tree import (
    CONTAINERS,
    SCALARS,
    MappingNode,
    Node,
    TensorRef,
    children,
    contains,
    decode,
    is_data,
    is_tensor,
    label,
    parts,
    recipe_of,
)
from mmstore.errors import an
from mmstore.state.protocol import Descs, Replaceable, State
from mmstore.state.registry import Registration, registration
from mmstore.tensor.arrays import is_array

_CONTAINERS = (*CONTAINERS, set, frozenset)
_ARRAY_PROTOCOLS = ("__array__", "__array_interface__", "__cuda_array_interface__", "__dlpack__")
_WORD = struct.calcsize("P")
_FRAMEWORKS = ("cupy", "flax", "jax", "jaxlib", "keras", "numba", "numpy", "optax", "torch")
# Classes by package and name, so that none has to be imported. Their subclasses count too.
_LOGGERS = {
    "lightning": {"Logger"},
    "lightning_fabric": {"Logger"},
    "logging": {"Filter", "Formatter", "Handler", "Logger", "LoggerAdapter"},
    "loguru": {"Logger"},
    "structlog": {"BoundLoggerBase", "BoundLoggerLazyProxy"},
    "tensorboardX": {"SummaryWriter"},
    "torch": {"SummaryWriter"},
    "tqdm": {"tqdm"},
    "wandb": {"Run"},
}
_RESOURCES = {
    "asyncio": {"AbstractEventLoop", "Barrier", "Condition", "Event", "Lock", "Semaphore"},
    "builtins": {"PyCapsule"},
    "cffi": {"FFI", "FFILibrary"},
    "cffi_backend": {"FFI", "Lib"},
    "concurrent": {"Executor"},
    "contextlib": {"ExitStack", "_GeneratorContextManager", "nullcontext", "suppress"},
    "csv": {"DictWriter", "writer"},
    "ctypes": {"CDLL", "CFuncPtr"},
    "cupy": {"Device", "Event", "RawModule", "_BaseStream"},
    "jaxlib": {"Device"},
    "multiprocessing": {
        *("BaseContext", "BaseProcess", "Condition", "Event", "Pool", "SemLock"),
        "_ConnectionBase",
    },
    "operator": {"attrgetter", "itemgetter", "methodcaller"},
    "random": {"SystemRandom"},
    "socket": {"socket"},
    "subprocess": {"Popen"},
    "tarfile": {"TarFile"},
    "tempfile": {"TemporaryDirectory", "_TemporaryFileWrapper"},
    "thread": {"RLock", "lock", "_ThreadHandle"},
    "threading": {"Barrier", "Condition", "Event", "Semaphore", "Thread"},
    "torch": {"Event", "ProcessGroup", "Stream", "_CudaEventBase", "_CudaStreamBase"},
    "types": {"GenericAlias", "UnionType"},
    "typing": {"Union", "_Final"},
    "weakref": {"ReferenceType", "finalize"},
    "zipfile": {"ZipFile"},
}


def state_of(value: Any, saved: Node, descs: Descs | None) -> State | None:
    """Return the state of an object whose class is written in Python."""
    kind = type(value)
    entry = registration(kind)
    if isinstance(value, type | Replaceable):
        return None
    if callable(getattr(kind, "state_dict", None)) and hasattr(kind, "load_state_dict"):
        return stateful(value, saved, descs, dict.fromkeys(entry.aux, "aux"))
    if isinstance(value, enum.Enum):
        return _enum_state(value, saved, entry)
    if not is_plain(value):
        return None
    old = {name: part for name, part in attributes(value).items() if name not in entry.skip}

    def restore(new: dict[str, Any]) -> None:
        for name, part in new.items():
            if name not in old or part is not old[name]:
                set_attribute(value, name, part)

    def objections() -> Iterator[str]:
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
        ignored=entry.skip,
    )


def _enum_state(value: enum.Enum, saved: Node, entry: Registration) -> State:
    kind = type(value)
    if isinstance(saved, Scalar) and saved.type == "enum_member":  # as a config has them
        owner, _, name = saved.text.partition(":")
        found = kind.__members__.get(name) if owner.split(".")[-1] == kind.__name__ else None
        problems = [f"it is {saved.text}, the target {an(kind.__name__)}"] if found is None else []
        return State({}, lambda _: found, saved=FLAT, objections=lambda: problems)

    def objections() -> Iterator[str]:
        if not (
            isinstance(saved, MappingNode) and saved.type == "enum" and is_same_class(value, saved)
        ):
            yield f"the target is {an(kind.__name__)}, and the source is not"
        elif is_data(node := parts(saved).get("value")) and not contains(node, is_tensor):
            try:
                kind(decode(node))
            except ValueError as error:
                yield str(error)

    return State(
        {"value": Replaceable(value.value)},
        lambda new: kind(new["value"]),
        type="enum",
        recipe=lambda _: header(entry),
        objections=objections,
    )


def stateful(value: Any, saved: Node, descs: Descs | None, roles: str | dict[str, str]) -> State:
    """Return the state of an object that has `state_dict` and `load_state_dict`."""
    entry, present = registration(type(value)), value.state_dict()

    def restore(new: Any) -> None:
        value.load_state_dict(new)

    def objections() -> Iterator[str]:
        theirs = parts(saved)
        ours = dict(children(present)) if isinstance(present, CONTAINERS) else {}
        lacking = [str(key) for key in ours if key not in theirs]
        if lacking and recipe_of(saved) and not is_same_class(value, saved):
            yield f"it is {an(recipe_of(saved).get('class'))}, which lacks {', '.join(lacking)}"
        for key in ours.keys() - entry.aux if descs else ():
            yield from misshapen(ours[key], theirs.get(key), descs, (key,))  # type: ignore[arg-type]

    return State(
        Replaceable(present), restore, roles, recipe=lambda _: header(entry), objections=objections
    )


def misshapen(value: Any, saved: Node, descs: Descs, path: tuple[Any, ...]) -> Iterator[str]:
    """Yield a line for each array in `value` that is not empty and was saved in another shape."""
    if is_array(value) and isinstance(saved, TensorRef):
        old, new = descs(saved.name).shape, tuple(value.shape)
        if old != new and 0 not in new:
            yield f"{label(path)!r} has shape {old}, the target {new} (if it grows, mark it as aux)"
    elif isinstance(value, CONTAINERS) and (theirs := parts(saved)):
        if isinstance(value, list) and len(value) != len(theirs):  # it grows, so no item has a peer
            return
        for key, part in children(value):
            yield from misshapen(part, theirs.get(key), descs, (*path, key))


def holds_array(value: Any, depth: int = 8) -> bool:
    """Return whether there is an array in `value`, or near the top of its containers."""
    if type(value) in SCALARS or is_text_array(value):
        return False
    if isinstance(value, CONTAINERS):
        return depth > 0 and any(holds_array(part, depth - 1) for _, part in children(value))
    return not isinstance(value, np.generic | type) and (is_array(value) or _is_array_like(value))


def is_same_class(value: Any, saved: Node) -> bool:
    """Return whether `saved` was an object of the class of `value`, wherever that is defined."""
    ours, theirs = registration(type(value)).name, str(recipe_of(saved).get("class"))
    return ours.rpartition(".")[2] == theirs.rpartition(".")[2]


def set_attribute(value: Any, name: str, part: Any) -> None:
    """Put `part` where `attributes` found it, past any property or frozen class."""
    if isinstance(getattr(type(value), name, None), types.MemberDescriptorType):
        object.__setattr__(value, name, part)
    else:
        vars(value)[name] = part


def header(entry: Registration) -> dict[str, Any]:
    """Return the start of a recipe."""
    return (
        {"class": entry.name}
        if entry.version == 1
        else {"class": entry.name, "version": entry.version}
    )


def attributes(value: Any) -> dict[str, Any]:
    """Return what is in an object's `__dict__` and slots."""
    found = dict(getattr(value, "__dict__", {}))
    for base in type(value).__mro__:
        for name, member in vars(base).items() if "__slots__" in vars(base) else ():
            if isinstance(member, types.MemberDescriptorType) and hasattr(value, name):
                found[name] = getattr(value, name)
    return {name: part for name, part in found.items() if not _is_special(name)}


def shadows(kind: type, name: object) -> bool:
    """Return whether an attribute called `name` would hide a method of `kind`."""
    if not isinstance(name, str) or _is_special(name):
        return True
    for base in kind.__mro__:
        if name in base.__dict__:
            member = base.__dict__[name]
            is_field = dataclasses.is_dataclass(kind) and name in kind.__dataclass_fields__
            is_method = isinstance(member, classmethod | functools.partialmethod)
            return (is_method or callable(member)) and not is_field
    return False


def code_node(value: Any) -> Scalar | None:
    """Return the node for a function or a class that has a name, which is all that is saved."""
    if not callable(value):
        return None
    owner = getattr(value, "__self__", None)
    if isinstance(owner, type) and getattr(value, "__name__", "") == "apply":  # of a torch Function
        return Scalar("callable", registration(owner).name + ".apply")
    name = registration(value).name
    if name.startswith("torch.") and "torch" in sys.modules:
        from mmstore.state.registry import allowlisted_name

        name = allowlisted_name(value) or name
    return Scalar("callable", name) if name else None


def is_handle(value: Any) -> bool:
    """Return whether `value` is code, a lock, an open file, a native library or a logger.

    These are all that an object is saved without.
    """
    if is_logger(value):
        return True
    has_data = hasattr(type(value), "state_dict") or holds_array(value)
    return not has_data and is_resource(value) and not is_plain(value)


def opaque_node(value: Any) -> Scalar:
    """Return the node that stands for a handle."""
    return Scalar("opaque", f"{type(value).__module__}.{type(value).__qualname__}")


def _is_special(name: object) -> bool:
    return not isinstance(name, str) or (name.startswith("__") and name.endswith("__"))


def _is_array_like(value: Any) -> bool:
    return any(hasattr(type(value), name) for name in _ARRAY_PROTOCOLS)


def is_plain(value: Any) -> bool:
    """Return whether an object's attributes are all of its state."""
    kind = type(value)
    if isinstance(value, (*_CONTAINERS, type, types.ModuleType)) or inspect.isroutine(value):
        return False
    if is_logger(value) or package(kind) == "zarr":  # whose attributes only say where its data is
        return False
    if is_standard(value) or is_config(value) or kind is NamedFunction:  # which are values
        return False
    if dataclasses.is_dataclass(kind) or isinstance(value, types.SimpleNamespace):
        return not _is_array_like(value) or _has_arrays(value)
    if _is_array_like(value) or (is_compiled(value) and not _has_arrays(value)):
        return False
    if package(kind) in sys.stdlib_module_names and _is_standard(kind):
        return False
    return not has_hidden_state(kind)


def _has_arrays(value: Any) -> bool:
    return holds_array(attributes(value))


def has_hidden_state(kind: type) -> bool:
    """Return whether a base of `kind` is an extension type, with fields that no attribute shows."""
    members = [member for base in kind.__mro__[:-1] for member in vars(base).items()]
    if any(name == "__new__" and inspect.isbuiltin(member) for name, member in members):
        return True
    slots = sum([isinstance(member, types.MemberDescriptorType) for _, member in members])
    pointers = slots + (kind.__dictoffset__ > 0) + (kind.__weakrefoffset__ > 0)
    return kind.__basicsize__ > object.__basicsize__ + pointers * _WORD


def _is_standard(kind: type) -> bool:
    """Tell the standard library's modules from a user's script of the same name."""
    path = getattr(sys.modules.get(kind.__module__), "__file__", None)
    return path is None or path.startswith((sys.base_prefix, sys.base_exec_prefix))


def package(kind: type) -> str:
    """Return the top-level package that defines a class."""
    return str(kind.__module__).partition(".")[0]


def is_logger(value: Any) -> bool:
    """Return whether `value` writes a log or shows progress."""
    return _is_among(type(value), _LOGGERS)


def is_compiled(value: Any) -> bool:
    """Return whether `value` is a framework's function object, such as a ufunc or a jitted one."""
    return callable(value) and package(type(value)) in _FRAMEWORKS


def is_resource(value: Any) -> bool:
    """Return whether `value` is a function, a lock, an open file, a native library or the like."""
    if isinstance(value, io.IOBase):
        return not isinstance(value, io.BytesIO | io.StringIO)
    is_code = inspect.isroutine(value) or isinstance(value, type | types.ModuleType)
    if is_code or isinstance(value, functools.partial) or type(value) is object:
        return True
    return is_compiled(value) or _is_among(type(value), _RESOURCES)


def _is_among(kind: type, names: dict[str, set[str]]) -> bool:
    # Half of the standard library is in a C module whose name adds an underscore.
    return any(base.__name__ in names.get(package(base).lstrip("_"), ()) for base in kind.__mro__)
