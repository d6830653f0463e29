"""Overlap between two mappings of one file, which NumPy cannot see since the addresses differ."""

import copy
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from mmstore.layout.dtypes import Array
from mmstore.system.mmap import address, place_finder


def overlaps_unseen(source: Array, target: Array) -> bool:
    """Return whether the arrays span some of the same bytes of a file, at different addresses."""
    base = source.base
    if base is None or (type(base) is np.ndarray and base.base is None):  # NumPy's own memory
        return False
    if not (here := (find := place_finder())(at := address(source))):
        return False
    if not (there := find(to := address(target))) or here[0] != there[0]:
        return False
    if not (shift := (to - there[1]) - (at - here[1])):
        return False
    (low, high), (start, stop) = byte_bounds(source), byte_bounds(target)
    return low + shift < stop and start < high + shift


def operand_for(target: Array, value: Any) -> Any:
    """Return `value`, or a copy of the same class if a write to `target` could change it unseen."""
    if type(value) in (list, tuple) and value and _is_array_like(value[0]):
        return type(value)([operand_for(target, item) for item in value])
    if not _is_array_like(value):
        return value
    if not isinstance(value, np.ndarray):
        if not hasattr(value, "__array_ufunc__"):
            value = np.asarray(value)  # as NumPy is about to
        elif not hasattr(value, "to_numpy"):  # it may be lazy, or on a GPU
            return value
    return copy.deepcopy(value) if overlaps_unseen(np.asarray(value), target) else value


def assigned_to(target: Array, value: Any, dtype: Any) -> Any:
    """Like `operand_for`, for an assignment to elements of `dtype`, which takes any array."""
    if _is_array_like(value) and not isinstance(value, np.ndarray):
        value = np.asarray(value, dtype)
    return operand_for(target, value)


def _is_array_like(value: Any) -> bool:
    kind = type(value)
    return kind is memoryview or (hasattr(kind, "__array__") and not issubclass(kind, np.generic))
