"""Devices: their names, and new memory on one. Only a GPU's touches CUDA."""

import re
from typing import Any

import numpy as np

from mmstore.buffers.base import CPU, Buffer, View
from mmstore.errors import DeviceError
from mmstore.layout.desc import Desc
from mmstore.layout.dtypes import Array
from mmstore.layout.geometry import is_dense
from mmstore.layout.ranges import CACHE_LINE
from mmstore.system.mmap import address

_GPU = re.compile(r"(?:cuda|gpu)(?::([0-9]{1,4}))?")


def as_device(device: Any) -> str | None:
    """Return `"cpu"` or `"cuda:N"` for a name, an index, or a torch, CuPy or JAX device.

    `"cuda"` is the current GPU. `None` stays `None`. Raises `DeviceError`.
    """
    if device is None:
        return None
    name = _spelled(device)
    if name in (CPU, "cpu:0"):
        return CPU
    if not (match := _GPU.fullmatch(name)):
        raise unusable(name)
    from mmstore.cuda.driver import check_index

    return f"cuda:{check_index(int(match[1]) if match[1] else None)}"


def check_kernels() -> None:
    """Raise `DeviceError` unless layouts and dtypes can be changed on a GPU."""
    from mmstore.cuda import driver

    driver.check_kernels("changing a layout or a dtype on a GPU")


def unusable(device: object) -> DeviceError:
    """Return the error for a device of a kind that mmstore does not work with."""
    return DeviceError(
        f"device {str(device)!r} cannot be used: mmstore works with 'cpu', 'cuda' and 'cuda:N'. "
        "Move the tensor with its own framework"
    )


def _spelled(device: Any) -> str:
    package = type(device).__module__.partition(".")[0]
    if type(device) is int:
        return f"cuda:{device}"
    if package == "cupy":
        return f"cuda:{device.id}"
    if hasattr(device, "local_hardware_id"):  # JAX numbers the devices of all processes as one
        return CPU if device.platform == CPU else f"{device.platform}:{device.local_hardware_id}"
    return str(device)


def allocate(desc: Desc, device: str = CPU, *, zeroed: bool = False) -> View:
    """Return a view of new memory that starts on a cache line. Gaps are always zeroed."""
    if device != CPU:
        from mmstore.buffers import cuda

        return cuda.allocate(desc, device, zeroed=zeroed)
    return View(desc, Buffer(aligned_bytes(desc.nbytes, zeroed=zeroed or not is_dense(desc))))


def aligned_bytes(nbytes: int, *, zeroed: bool = False) -> Array:
    """Return new memory on the host that starts on a cache line."""
    data = (np.zeros if zeroed else np.empty)(nbytes + CACHE_LINE, np.uint8)
    start = -address(data) % CACHE_LINE
    return data[start : start + nbytes]
