"""Making NumPy's `shuffle` right for a tensor of several axes.

For what is no `ndarray`, `shuffle` runs `x[i], x[j] = x[j], x[i]` in compiled code, and offers no
protocol to take over. The rows on the right are views, so the first assignment would destroy what
the second needs. Here the first keeps the row that it replaces, and the second is given that.

The same statement in Python is left to do what it does to an `ndarray`.
"""

import opcode
import sys
import threading
from typing import Any, NamedTuple

from mmstore.layout.dtypes import Array
from mmstore.tensor.base import TensorBase

_STORE_SUBSCR = opcode.opmap["STORE_SUBSCR"]


class _HalfSwap(NamedTuple):
    call: tuple[int, int, int]  # the tensor, and the frame and instruction that called `shuffle`
    target: int
    row: Array
    source: tuple[Any, ...]


_pending = threading.local()


def row_to_assign(tensor: TensorBase, index: int, value: TensorBase) -> TensorBase | Array:
    """Return what `tensor[index] = value` is to write. Only `__setitem__` itself may call this."""
    frame = sys._getframe(1).f_back
    if frame and frame.f_code.co_code[frame.f_lasti] == _STORE_SUBSCR:
        return value
    if value._view.buffer is not tensor._view.buffer or len(tensor.shape) < 2:
        return value
    call = id(tensor), id(frame), frame.f_lasti if frame else 0
    target, source = tensor[index], _place(value)
    half: _HalfSwap | None = vars(_pending).pop("half", None)
    if source == _place(target):
        return value
    is_reply = half and half.call == call and half.source == _place(target)
    if half and is_reply and source == _place(tensor[half.target]):
        return half.row
    _pending.half = _HalfSwap(call, index, target._values().copy(), source)
    return value


def _place(row: TensorBase) -> tuple[Any, ...]:
    return row._view.desc, row._view.offset, row._keys
