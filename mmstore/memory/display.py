"""Tensors and stores in words, and as HTML tables for a notebook.

Whatever comes from a file stays text. A table is small and quick at any size of data.
"""

import html
import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from mmstore.errors import Error
from mmstore.layout.desc import Desc, axis_order
from mmstore.layout.dtypes import Array, dtype_name, import_extended, is_extended
from mmstore.layout.geometry import is_dense
from mmstore.layout.tags import Tag, spell_tag
from mmstore.memory.atoms import Atom
from mmstore.memory.boxes import elements
from mmstore.memory.contents import Contents, Item
from mmstore.memory.decoded import Decoded
from mmstore.memory.structure import Decoder, Items, Node, Pairs, Path
from mmstore.memory.view import View

if TYPE_CHECKING:
    from mmstore.memory.tensor import Tensor

_ROWS = 40  # of tensors, attributes or snapshots in one table
_EDGE = 4  # values shown at each end of an axis
_WIDTH = 120  # characters of one name or value
_MAX_TAG_RANK = 12
_MAX_DECODED = 64 << 20  # the last value of a compressed tensor may take decoding all of it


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
    if is_dense(desc) and len(desc.shape) <= _MAX_TAG_RANK:
        return spell_tag(Tag(axis_order(desc), desc.blocks))
    return f"strides {desc.strides}" + (f" blocks {desc.blocks}" if desc.blocks else "")


class _Plain(Decoder):
    def build(self, node: Atom | Items | Pairs, path: Path) -> Any:
        if isinstance(node, Atom):
            if node.type in ("dtype", "scalar_type", "torch.dtype"):
                return node.text
            if node.type == "opaque":
                return f"<{node.text}>"
            if node.type.startswith(("numpy.bfloat16", "numpy.float8")):
                import_extended()
        value = super().build(node, path)
        return value.item() if isinstance(value, np.generic) else value


def plain(node: Node) -> Any:
    """Return the value of a node in Python's own types. A tensor or a dtype is its name."""
    return _Plain(str, torch=False).decode(node)


def value_text(value: Any, limit: int | None = _WIDTH) -> str:
    """Return a plain value as Python would write it, on one line."""
    try:
        return printable(repr(value), limit)
    except ValueError:  # an integer of more digits than Python will print
        return f"<{type(value).__name__} too long to show>"


def number_texts(values: Array) -> list[str]:
    """Return each of some flat values, to six digits if they are not integers."""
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
            sharing.setdefault(id(view.memory), []).append((view.offset, view.stop, order, name))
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
    for memory, start, stop in sorted([(id(v.memory), v.offset, v.stop) for v in views]):
        start = max(start, reach) if memory == space else start
        total, space, reach = total + max(0, stop - start), memory, max(start, stop)
    return total


def store_html(contents: Contents, snapshots: Sequence[str]) -> str:
    """Return tables of a store's first tensors and attributes, and of its newest snapshots."""
    items = contents.items
    size = size_text(data_size(item.view for item in items.values()))
    first = dict(itertools.islice(items.items(), _ROWS))
    tied = ties(first)
    rows = [
        (name, *_description(item.view.desc), item.role or "", tied.get(name, ""))
        for name, item in first.items()
    ]
    heads = ("name", "shape", "dtype", "layout", "size", "role", "tied to")
    title = f"{printable(contents.name, _WIDTH)}: {counted(len(items), 'tensor')}, {size}"
    attrs = {key: plain(node) for key, node in itertools.islice(contents.attrs.items(), _ROWS)}
    parts = [_table(title, heads, rows, len(items)), _attrs_table(attrs, len(contents.attrs))]
    if snapshots:
        newest = [(label,) for label in reversed(snapshots[-_ROWS:])]
        parts.append(_table("Snapshots, newest first", (), newest, len(snapshots)))
    return f"<div>{''.join(parts)}</div>"


def tensor_html(tensor: "Tensor") -> str:
    """Return tables of a tensor's description, its attributes, and its corners if on the host."""
    heads = ("shape", "dtype", "layout", "size", "role", "device")
    row = (*_description(tensor.desc), tensor.role or "", tensor.device)
    parts = [_table("Tensor", heads, [row], 1)]
    if tensor.device == "cpu" and 0 not in tensor.shape and not _is_costly(tensor._view):
        try:
            parts.append(_values_table(tensor))
        except (Error, OSError) as error:  # the description still helps
            parts.append(f"<p>{html.escape(printable(str(error)))}</p>")
    attrs = dict(itertools.islice(tensor.attrs.items(), _ROWS))
    return f"<div>{''.join(parts)}{_attrs_table(attrs, len(tensor.attrs))}</div>"


def _is_costly(view: View) -> bool:
    return isinstance(view.memory, Decoded) and view.memory.nbytes > _MAX_DECODED


def _description(desc: Desc) -> tuple[str, ...]:
    return str(desc.shape), dtype_text(desc), layout_text(desc), size_text(desc.nbytes)


def _values_table(tensor: "Tensor") -> str:
    """Return the corners of the first matrix."""
    shape = tensor.shape
    lead = (0,) * (len(shape) - 2)
    rows, columns = (edges(length, _EDGE) for length in (1, 1, *shape)[-2:])

    grid = itertools.product(rows, columns)
    places = [(row, column) for row, column in grid if row is not None and column is not None]
    indices = [(*lead, *place)[max(0, 2 - len(shape)) :] for place in places]
    if tensor._keys:  # it cuts through a block, so no `Desc` gives its offsets
        values = np.array([tensor[index] for index in indices], tensor.dtype)
    else:
        values = elements(tensor._view, indices)
    texts: dict[object, str] = dict(zip(places, number_texts(values), strict=True))

    def label(index: int | None) -> str:
        return "..." if index is None else str(index)

    body = [
        [label(r)] * (len(shape) > 1) + [texts.get((r, c), "...") for c in columns] for r in rows
    ]
    heads = [""] * (len(shape) > 1) + [label(c) for c in columns if shape]
    title = f"Values at [{'0, ' * len(lead)}:, :]" if lead else "Values"
    return _table(title, heads, body, len(body))


def _attrs_table(attrs: Mapping[str, Any], count: int) -> str:
    rows = [(key, value_text(value)) for key, value in attrs.items()]
    return _table("Attributes", (), rows, count) if rows else ""


def _table(title: str, heads: Sequence[str], rows: Sequence[Sequence[str]], count: int) -> str:
    def line(tag: str, cells: Sequence[str]) -> str:
        # In <code>, since a notebook would typeset what stands between two dollar signs.
        texts = [html.escape(printable(str(cell), _WIDTH)) for cell in cells]
        return f"<tr>{''.join(f'<{tag}><code>{text}</code></{tag}>' for text in texts)}</tr>"

    body = [line("td", row) for row in rows]
    if count > len(rows):
        rest = f"and {count - len(rows):,} more"
        body.append(f'<tr><td colspan="{len(rows[0])}">{rest}</td></tr>')
    head = f"<thead>{line('th', heads)}</thead>" if heads else ""
    caption = f"<caption><code>{html.escape(title)}</code></caption>"
    return f"<table>{caption}{head}<tbody>{''.join(body)}</tbody></table>"
