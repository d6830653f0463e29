"""Grouped convolution weights, which are (G * O, I, ...) to torch and (G, O, I, ...) to oneDNN.

A tensor that was given the axis of groups on its way into a file has its own shape as an attribute.
"""

import dataclasses
from collections.abc import Mapping

import numpy as np

from mmstore.buffers.base import View
from mmstore.buffers.lazy import LazyBuffer
from mmstore.contents.encoder import encode_attrs
from mmstore.contents.select import only
from mmstore.contents.table import Contents, Item, Table
from mmstore.contents.tree import Node, SequenceNode
from mmstore.copy.read import fetch
from mmstore.copy.run import converted
from mmstore.layout.desc import Desc, Shape
from mmstore.layout.dtypes import Array
from mmstore.layout.geometry import UNGROUPED, says_groups, split_groups, ungrouped_shape
from mmstore.layout.tags import is_grouped_tag
from mmstore.tensor.tensor import Tensor


class Reshaped(LazyBuffer):
    """The elements of `source` in row-major order, once `fetch_reshaped` has copied them."""

    def __init__(self, name: str, source: View, nbytes: int) -> None:
        self.source = source
        self.values = values = list[Array]()

        def read(out: Array, offset: int) -> None:
            np.copyto(out, values[0][offset : offset + out.size])

        super().__init__(name, nbytes, "r", read)

    def is_only_in_file(self) -> bool:
        return True  # a copy that no array shares


def was_grouped(desc: Desc, attrs: Mapping[str, Node]) -> bool:
    """Return whether a tensor stands for one without its axis of groups. A slice of it does not."""
    node = attrs.get(UNGROUPED)
    return isinstance(node, SequenceNode) and tuple(node.items) == ungrouped_shape(desc)


def torch_shape(desc: Desc, attrs: Mapping[str, Node], kind: str | None) -> Shape | None:
    """Return the shape of the weight that a tensor fills or takes, if it says that it is grouped.

    One of a `kind` has its shape from a framework, as a `Conv3d`'s has, so blocks say nothing.
    """
    says = is_grouped_tag(desc.layout) if kind else says_groups(desc)
    return ungrouped_shape(desc) if says or was_grouped(desc, attrs) else None


def torch_shape_of(value: object) -> Shape | None:
    """Return the `torch_shape` of an array. Only a `Tensor` can have one."""
    if not isinstance(value, Tensor):
        return None
    return torch_shape(value.desc, encode_attrs(value.attrs), value._kind)


def regroup(table: Table, shapes: Mapping[str, Shape], source: str) -> None:
    """Give some tensors of `table` their grouped or ungrouped shapes. Call `fetch_reshaped` next.

    No other table changes, though it may share columns or buffers with this one.
    """
    if not shapes:
        return
    table.descs, table.numbers = list(table.descs), list(table.numbers)
    table.offsets, table.attrs = list(table.offsets), list(table.attrs)
    table.buffers = table.buffers.copy()
    made: dict[View, Reshaped] = {}  # so that ties stay
    for name, shape in shapes.items():
        view = table.view(row := table.rows[name])
        attrs = {key: node for key, node in table.attrs[row].items() if key != UNGROUPED}
        desc = None
        if len(shape) > len(view.desc.shape):
            attrs[UNGROUPED] = SequenceNode("tuple", list(view.desc.shape))
            desc = split_groups(view.desc, *shape[:2])
        if desc is None:
            desc = Desc(shape, view.desc.dtype)
            buffer = made.setdefault(view, Reshaped(source, view, desc.nbytes))
            table.numbers[row], table.offsets[row] = table.buffers.add(buffer), 0
        table.descs[row], table.attrs[row] = desc, attrs


def own_shapes(table: Table) -> dict[str, Shape]:
    """Return the shape that each tensor which `was_grouped` had before."""
    rows = zip(table.names, table.descs, table.attrs, strict=True) if any(table.attrs) else ()
    return {
        name: shape
        for name, desc, attrs in rows
        if attrs and was_grouped(desc, attrs) and (shape := ungrouped_shape(desc))
    }


def regrouped(contents: Contents, shapes: Mapping[str, Shape]) -> Contents:
    """Return `contents` as `regroup` would leave them."""
    if not shapes:
        return contents
    regroup(table := dataclasses.replace(contents.table), shapes, contents.name)
    return dataclasses.replace(contents, items=table)


def fetch_reshaped(contents: Contents, *, verify: bool = True) -> None:
    """Verify and copy what `regroup` could not view. It comes before a `fetch` of `contents`."""
    table = contents.table
    waiting = {k: b for k, b in table.unlocated().items() if type(b) is Reshaped and not b.values}
    if not waiting:
        return
    sources = {
        name: Item(waiting[number].source)
        for name, number in zip(table.names, table.numbers, strict=True)
        if number in waiting
    }
    if contents.receive:  # a channel can be read only once, so it gives the others too
        others = only(contents, table.rows.keys() - sources.keys())
        fetch(dataclasses.replace(contents, items={**others.items, **sources}), verify=False)
        contents.receive = None
    fetch(Contents(sources, name=contents.name), verify=verify)
    for buffer in waiting.values():
        old = buffer.source.desc
        buffer.values.append(converted(buffer.source, Desc(old.shape, old.dtype)).bytes())
