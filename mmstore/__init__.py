"""A memory-mapped tensor store: map tensors to files, transfer networks, repack layouts."""

from mmstore import rnn
from mmstore.api.batches import batches
from mmstore.api.load import load
from mmstore.api.map_network import MappedNetwork, map_network
from mmstore.api.map_tensor import map_tensor
from mmstore.api.match import match
from mmstore.api.repack import Repack, repack, zeros
from mmstore.api.save import save
from mmstore.api.store import Store, open
from mmstore.api.transfer import transfer
from mmstore.checkpoints import Checkpoints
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
from mmstore.native.verify import VerifyReport
from mmstore.state.registry import register
from mmstore.state.report import Match
from mmstore.tensor.tensor import Tensor

__version__ = "0.1.0"

__all__ = [
    "BusyError",
    "Checkpoints",
    "CorruptError",
    "Desc",
    "DeviceError",
    "Error",
    "FormatError",
    "LayoutError",
    "MappedNetwork",
    "Match",
    "MismatchError",
    "Repack",
    "Store",
    "Tensor",
    "UnregisteredError",
    "UnsupportedError",
    "VerifyReport",
    "batches",
    "load",
    "map_network",
    "map_tensor",
    "match",
    "open",
    "register",
    "repack",
    "rnn",
    "save",
    "transfer",
    "zeros",
]
