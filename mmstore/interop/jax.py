"""Making JAX arrays."""

from contextlib import suppress
from typing import Any

from mmstore.buffers.base import CPU
from mmstore.errors import DeviceError
from mmstore.layout.dtypes import Array, DType, dtype_name, is_opaque
from mmstore.optional import import_jax


def narrowing(dtype: DType) -> str | None:
    """Return why JAX cannot hold `dtype` as it is set up now, if it cannot."""
    if is_opaque(dtype):
        return f"JAX has no {dtype_name(dtype)}; load it with torch or NumPy, or leave it out"
    if (narrow := import_jax().dtypes.canonicalize_dtype(dtype)) == dtype:
        return None
    return f"JAX would narrow {dtype} to {narrow}; turn on jax_enable_x64, or cast it first"


def jax_device(device: str) -> Any:
    """Return JAX's object for a name from `as_device`."""
    jax = import_jax()
    with suppress(RuntimeError):  # no such backend
        if device == CPU:
            return jax.local_devices(backend=CPU)[0]
        for place in jax.local_devices(backend="gpu"):
            if f"cuda:{place.local_hardware_id}" == device:
                return place
    remedy = "add it to JAX_PLATFORMS" if device == CPU else "install its CUDA plug-in"
    raise DeviceError(f"JAX does not see {device}; {remedy}, or pass `framework`")


def to_jax(array: Array, device: str = CPU) -> Any:
    """Return a JAX array on `device` with the values of `array`.

    If JAX has no CPU back end, as with `JAX_PLATFORMS=cuda`, its default device stands in for that.
    """
    jax = import_jax()
    if device != CPU:
        return jax.device_put(array, jax_device(device))
    try:
        host = jax_device(CPU)
    except DeviceError:
        return jax.device_put(array)
    with jax.default_device(host):
        return jax.device_put(array)
