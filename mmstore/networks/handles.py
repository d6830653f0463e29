"""Handles: the parts of a running program that an object refers to, and that hold no data."""

import functools
import inspect
import io
import types
from typing import Any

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
