"""Letting torch's `DataLoader` batch tensors, as it does the rows of a memmap."""

import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from mmstore.buffers.base import CPU
from mmstore.interop.torch import as_torch
from mmstore.layout.desc import Desc
from mmstore.layout.dtypes import native_order
from mmstore.optional import import_torch
from mmstore.tensor.base import TensorBase


def register_collate(kind: type) -> None:
    """Add `kind` to the table that torch documents for new types, if torch has been imported."""
    module = sys.modules.get("torch.utils.data._utils.collate")
    if (table := getattr(module, "default_collate_fn_map", None)) and kind not in table:
        table[kind] = _collate


def _collate(batch: Sequence[Any], *, collate_fn_map: Mapping[Any, Callable[..., Any]]) -> Any:
    stack = collate_fn_map[import_torch().Tensor]
    return stack([_as_torch(item) for item in batch], collate_fn_map=collate_fn_map)


def _as_torch(item: Any) -> Any:
    if not isinstance(item, TensorBase):
        return import_torch().as_tensor(item)
    if item.device != CPU:
        return item.torch()
    # A copy, since `torch()` refuses some layouts, and would unseal a writable store.
    values = np.array(item._values(), native_order(item.dtype), order="C")
    return as_torch(Desc(values.shape, values.dtype), values.reshape(-1).view(np.uint8))
