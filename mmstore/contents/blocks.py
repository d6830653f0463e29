"""Tensors whose bytes are GGML's quantized blocks, and whose values are what those stand for.

Only a tensor's attributes say so. They go with it into every format that holds attributes.
"""

import copy
from collections.abc import Iterable, Mapping

import numpy as np

from mmstore.buffers.ggml import Blocks, Dequantized
from mmstore.contents.table import Table
from mmstore.contents.tree import Node, SequenceNode, parts
from mmstore.errors import FormatError, UnsupportedError, listing
from mmstore.layout.desc import Desc, Shape
from mmstore.layout.dtypes import DType, dtype_name, native_order

_TYPE, _SHAPE, _ORDER = "ggml_type", "logical_shape", "byte_order"
# Any other type is cast from float32 in the usual way.
_DIRECT = ("float16", "bfloat16", "float32", "float64")


def block_attrs(kind: str, shape: Shape, *, big_endian: bool) -> dict[str, Node]:
    """Return the attributes of blocks of type `kind` that stand for values of `shape`."""
    attrs: dict[str, Node] = {_TYPE: kind, _SHAPE: SequenceNode("tuple", list(shape))}
    return {**attrs, _ORDER: "big"} if big_endian else attrs


def has_blocks(desc: Desc, attrs: Mapping[str, Node]) -> bool:
    """Return whether a tensor is quantized blocks."""
    return _TYPE in attrs and _SHAPE in attrs and desc.dtype == np.uint8 and bool(desc.shape)


def check_no_blocks(table: Table, target: str, format: str) -> None:
    """Refuse to write blocks without their attributes, after which they would pass for integers."""
    rows = zip(table.names, table.descs, table.attrs, strict=True) if any(table.attrs) else ()
    if names := [name for name, desc, attrs in rows if attrs and has_blocks(desc, attrs)]:
        raise UnsupportedError(
            f"{target}: format {format!r} cannot say that the bytes of {listing(names, 5)} are "
            "quantized blocks. Pass a floating `dtype` to save their values, or use another format"
        )


def dequantize(table: Table, wanted: Iterable[tuple[str, DType]], source: str) -> None:
    """Give `table` values in place of the blocks that are `wanted` as any dtype but their own.

    No other table changes, though it may share columns or buffers with this one.
    """
    if not any(table.attrs):
        return
    rows = {table.rows[name]: native_order(dtype) for name, dtype in wanted if dtype != np.uint8}
    rows = {r: dtype for r, dtype in rows.items() if has_blocks(table.descs[r], table.attrs[r])}
    if not rows:
        return
    table.descs, table.numbers = list(table.descs), list(table.numbers)
    table.offsets, table.attrs = list(table.offsets), list(table.attrs)
    table.buffers = copy.copy(table.buffers)
    for field in ("starts", "sizes", "_made", "_numbers"):
        setattr(table.buffers, field, copy.copy(getattr(table.buffers, field)))
    made: dict[object, Dequantized] = {}  # so that ties stay
    for row, dtype in rows.items():
        view, attrs = table.view(row), dict(table.attrs[row])
        title = f"{source}: tensor {table.names[row]!r}"
        blocks = Blocks(view, str(attrs.pop(_TYPE)), attrs.pop(_ORDER, None) == "big", title)
        *_, length = None, *parts(attrs.pop(_SHAPE)).values()
        if type(length) is not int or length < 0:
            raise FormatError(f"{title} has an invalid {_SHAPE!r}. Convert its GGUF file again")
        # The other axes are the view's own, since a slice of rows keeps its attributes.
        shape = (*view.desc.shape[:-1], length)
        desc = Desc(shape, dtype if dtype_name(dtype) in _DIRECT else np.float32)
        buffer = made.setdefault((blocks[:3], desc), Dequantized(source, blocks, desc))
        table.descs[row], table.numbers[row] = desc, table.buffers.add(buffer)
        table.offsets[row], table.attrs[row] = 0, attrs
