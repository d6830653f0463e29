"""A memory-mapped tensor store."""

from mmstore.errors import (
    BusyError,
    CorruptError,
    DeviceError,
    Error,
    FormatError,
    LayoutError,
    MismatchError,
    UnsupportedError,
)
from mmstore.layout.desc import Desc
from mmstore.memory.tensor import Tensor
