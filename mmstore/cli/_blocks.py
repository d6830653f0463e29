"""GGUF's quantized tensors, which are stored as bytes, and which people think of as values."""

from typing import Any

import numpy as np

from mmstore.contents.blocks import dequantize, has_blocks
from mmstore.contents.summary import plain
from mmstore.contents.table import Contents, Item
from mmstore.errors import UnsupportedError, warn


def block_type(item: Item) -> str | None:
    """Return the type of a tensor's quantized blocks, such as "Q4_K", if that is what it holds."""
    return str(plain(item.attrs["ggml_type"])) if has_blocks(item.view.desc, item.attrs) else None


def logical_shape(item: Item) -> tuple[int, ...]:
    """Return the shape of the values that a tensor stands for."""
    shape: Any = block_type(item) and plain(item.attrs["logical_shape"])
    is_valid = isinstance(shape, tuple) and shape and type(shape[-1]) is int
    return (*item.view.desc.shape[:-1], shape[-1]) if is_valid else item.view.desc.shape


def values_of(name: str, item: Item, title: str) -> Item:
    """Return float32 values in place of quantized blocks, unless there is no way to make them."""
    if not block_type(item):
        return item
    table = Contents({name: item}).table
    dequantize(table, [(name, np.dtype(np.float32))], title)
    try:
        table[name].view.buffer.check()
    except UnsupportedError as error:
        warn(f"{error}. Its bytes are taken as they are")
        return item
    return table[name]
