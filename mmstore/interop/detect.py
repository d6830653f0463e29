"""Telling the frameworks' arrays apart, and viewing their values. No framework is imported."""

import sys
from typing import Any

import numpy as np

from mmstore.buffers.base import CPU, View, view_of_array
from mmstore.buffers.devices import as_device
from mmstore.interop.torch import is_ordinary_torch, is_torch, values_of_torch


def is_cupy(value: object) -> bool:
    """Return whether `value` is a CuPy array."""
    return isinstance(value, getattr(sys.modules.get("cupy"), "ndarray", ()))


def is_jax(value: object) -> bool:
    """Return whether `value` is a JAX array."""
    return isinstance(value, getattr(sys.modules.get("jax"), "Array", ()))


def framework_view(value: Any) -> View | None:
    """Return a view of the values of a torch, CuPy or JAX array, and `None` for anything else."""
    if is_torch(value):
        return values_of_torch(value)
    if is_cupy(value):
        from mmstore.interop.cuda import view_of_cupy

        return view_of_cupy(value)
    if not is_jax(value):
        return None
    if is_jax_on_gpu(value):
        from mmstore.interop.cuda import view_of_jax

        if view := view_of_jax(value):
            return view
    return view_of_array(np.asarray(value))


def is_jax_on_gpu(array: Any) -> bool:
    """Return whether a JAX array, or a template for one, is placed on GPUs."""
    if "host" in (getattr(array.sharding, "memory_kind", None) or ""):  # offloaded
        return False
    places = getattr(array.sharding, "device_set", ())
    return any(place.platform in ("gpu", "cuda") for place in places)


def device_of(array: Any) -> str:
    """Return where a `Tensor` or any framework's array is. One that is in many places has none."""
    if is_ordinary_torch(array) and array.is_cpu:
        return CPU
    if is_jax(array):
        is_on_one = is_jax_on_gpu(array) and len(array.devices()) == 1
        return as_device(*array.devices()) or CPU if is_on_one else CPU
    if is_cupy(array):
        return f"cuda:{array.data.device_id}"
    name = str(getattr(array, "device", CPU))
    return name if name.startswith("cuda:") else CPU
