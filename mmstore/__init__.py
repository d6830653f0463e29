"""A memory-mapped tensor store: map tensors to files, transfer networks, repack layouts."""

import concurrent.futures.thread as _  # noqa: F401  # needed by a save at exit, too late to import
import importlib as _importlib
import typing as _typing

from mmstore.api.map_network import map_network
from mmstore.api.map_tensor import map_tensor
from mmstore.api.repack import Repack, repack, zeros
from mmstore.api.store import Store, open
from mmstore.api.transfers import load, save, transfer
from mmstore.errors import (
    BusyError,
    CorruptError,
    DeviceError,
    Error,
    FormatError,
    LayoutError,
    MismatchError,
    UnregisteredError,
    UnsupportedError,
)
from mmstore.layout.desc import Desc
from mmstore.memory.tensor import Tensor
from mmstore.networks.registry import register

# Most programs use none of these, so each is imported at its first use.
_PUT_OFF = {"Checkpoints": "checkpoints", "batches": "api.batches", "rnn": "rnn"}

if _typing.TYPE_CHECKING:
    from mmstore import rnn
    from mmstore.api.batches import batches
    from mmstore.checkpoints import Checkpoints
else:

    def __getattr__(name: str) -> object:
        if name not in _PUT_OFF:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        module = _importlib.import_module(f"{__name__}.{_PUT_OFF[name]}")
        globals()[name] = value = module if name == "rnn" else getattr(module, name)
        return value

    def __dir__() -> list[str]:
        return sorted({*globals(), *_PUT_OFF})


__all__ = [
    "BusyError",
    "Checkpoints",
    "CorruptError",
    "Desc",
    "DeviceError",
    "Error",
    "FormatError",
    "LayoutError",
    "MismatchError",
    "Repack",
    "Store",
    "Tensor",
    "UnregisteredError",
    "UnsupportedError",
    "batches",
    "load",
    "map_network",
    "map_tensor",
    "open",
    "register",
    "repack",
    "rnn",
    "save",
    "transfer",
    "zeros",
]
