"""The names of devices. Nothing here touches CUDA unless it is given a GPU's."""

import re
from typing import Any

from mmstore.errors import DeviceError
from mmstore.memory.view import CPU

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
    from mmstore.memory.gpu.drivers import check_index

    return f"cuda:{check_index(int(match[1]) if match[1] else None)}"


def gpu_index(device: str) -> int:
    """Return the number in a GPU's name from `as_device`."""
    return int(device.removeprefix("cuda:"))


def check_kernels() -> None:
    """Raise `DeviceError` unless layouts and dtypes can be changed on a GPU."""
    from mmstore.memory.gpu import drivers

    drivers.check_kernels("changing a layout or a dtype on a GPU")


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
