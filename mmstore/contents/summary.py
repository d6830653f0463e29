"""Tensors and stores in words, for a terminal or a notebook. What a file says stays text."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from mmstore.buffers.base import View
from mmstore.contents.scalars import Scalar
from mmstore.contents.standard import STANDARD
from mmstore.contents.table import Item
from mmstore.contents.tree import (
    Decoder,
    MappingNode,
    Node,
    Path,
    SequenceNode,
    unknown_parts,
    without_configs,
)
from mmstore.errors import UnsupportedError
from mmstore.layout.desc import Desc, axis_order
from mmstore.layout.dtypes import Array, as_numbers, dtype_name, import_extended, is_extended
from mmstore.layout.geometry import is_dense
from mmstore.layout.tags import MAX_TAG_RANK, Tag, spell_tag

WIDTH = 120  # characters of one name or value


def printable(text: str, limit: int | None = None) -> str:
    r"""Return `text` with every control, invisible or bidirectional character spelled out.

    >>> print(printable("größe\n\x1b[2J\u202e"), printable("abcdef", 5))
    größe\n\x1b[2J\u202e ab...
    """
    if limit is not None and len(text) > limit:
        text = text[: limit - 3] + "..."
    if text.isprintable():
        return text
    return "".join([c if c.isprintable() else repr(c)[1:-1] for c in text])


def size_text(nbytes: int) -> str:
    """Return a size in decimal units.

    >>> size_text(12), size_text(999_999), size_text(10**10)
    ('12 B', '1.0 MB', '10.0 GB')
    """
    size, unit = float(nbytes), "B"
    for larger in ("kB", "MB", "GB", "TB", "PB", "EB"):
        if size >= 999.95:
            size, unit = size / 1000, larger
    return f"{nbytes} B" if unit == "B" else f"{size:.1f} {unit}"


def counted(count: int, noun: str) -> str:
    """Return a number of things, such as "1 tensor" or "1,200 tensors"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def dtype_text(desc: Desc) -> str:
    """Return the name of the dtype, with the byte order if it is not this machine's."""
    return dtype_name(desc.dtype) + ("" if desc.dtype.isnative else " (big-endian)")


def layout_text(desc: Desc) -> str:
    """Return "C" for row-major, else a tag if there is one, else the strides.

    >>> [layout_text(Desc((2, 3), "int8", layout)) for layout in (None, (1, 2), (6, 2), "aB4b")]
    ['C', 'ba', 'strides (6, 2)', 'aB4b']
    """
    if not isinstance(desc.layout, tuple):
        return desc.layout or "C"
    if desc == Desc(desc.shape, desc.dtype):
        return "C"
    if is_dense(desc) and len(desc.shape) <= MAX_TAG_RANK:
        return spell_tag(Tag(axis_order(desc), desc.blocks))
    return f"strides {desc.strides}" + (f" blocks {desc.blocks}" if desc.blocks else "")


class _Shown(str):
    """A value as Python writes it. It compares as that text, so 1.0 and 1.00 differ."""

    __slots__ = ()
    __repr__ = str.__str__


class _Plain(Decoder):
    def partial(self, node: MappingNode, fields: dict[str, Any]) -> Any:
        return fields

    def unknown(self, node: Scalar | SequenceNode | MappingNode, path: Path) -> Any:
        return f"<cannot be read: {unknown_parts(node)[0][1:-1]}>"

    def build(self, node: Scalar | SequenceNode | MappingNode, path: Path) -> Any:
        if isinstance(node, Scalar):
            if node.type in ("dtype", "scalar_type", "torch.dtype"):
                return node.text
            if node.type == "opaque":
                return f"<{node.text}>"
            if node.type.startswith(("numpy.bfloat16", "numpy.float8")):
                import_extended()
            if node.type in ("function", "enum_member"):
                return node.text
            if node.type == "array":
                array = super().build(node, path)
                array = array.astype(str) if array.dtype.kind in "Mm" else array
                return array.tolist() if array.size else []
            if node.type in STANDARD:
                try:
                    return _Shown(repr(super().build(node, path)))
                except UnsupportedError:  # this machine lacks its time zone, or pandas
                    return node.text
        value = super().build(without_configs(node), path)  # type: ignore[arg-type]
        return value.item() if isinstance(value, np.generic) else value


def plain(node: Node) -> Any:
    """Return the value of a node in Python's own types. A tensor or a dtype is its name."""
    return _Plain(str, torch=False).decode(node)


def value_text(value: Any, limit: int | None = WIDTH) -> str:
    """Return a plain value as Python would write it, on one line."""
    try:
        return printable(repr(value), limit)
    except ValueError:  # an integer of more digits than Python will print
        return f"<{type(value).__name__} too long to show>"


def number_texts(values: Array) -> list[str]:
    """Return each of some flat values, to six digits if they are not integers."""
    values = as_numbers(values)
    if is_extended(values.dtype):
        with np.errstate(invalid="ignore"):
            values = values.astype(np.float32)
    return [str(v) if isinstance(v, int) else f"{v:.6g}" for v in values.tolist()]


def edges(length: int, count: int) -> list[int | None]:
    """Return `count` indices from each end of an axis, with `None` for those between.

    >>> edges(9, 2), edges(5, 2)
    ([0, 1, None, 7, 8], [0, 1, 2, 3, 4])
    """
    if length <= 2 * count + 1:
        return list(range(length))
    return [*range(count), None, *range(length - count, length)]


def ties(items: Mapping[str, Item]) -> dict[str, str]:
    """Return for each tensor whose bytes overlap an earlier one's the first name among them."""
    sharing: dict[int, list[tuple[int, int, int, str]]] = {}
    for order, (name, (view, *_)) in enumerate(items.items()):
        if view.desc.nbytes:
            sharing.setdefault(id(view.buffer), []).append((view.offset, view.stop, order, name))
    found = {}
    for spans in [spans for spans in sharing.values() if len(spans) > 1]:
        groups: list[list[tuple[int, str]]] = []
        reach = 0
        for start, stop, order, name in sorted(spans):
            if start >= reach:
                groups.append([])
            groups[-1].append((order, name))
            reach = max(reach, stop)
        for (_, first), *rest in map(sorted, groups):
            found.update({name: first for _, name in rest})
    return found


def data_size(views: Iterable[View]) -> int:
    """Return the bytes that some views cover, counting shared ones once."""
    total, space, reach = 0, 0, 0
    for buffer, start, stop in sorted([(id(v.buffer), v.offset, v.stop) for v in views]):
        start = max(start, reach) if buffer == space else start
        total, space, reach = total + max(0, stop - start), buffer, max(start, stop)
    return total
