"""Tensors and stores as HTML tables, which are small and quick at any size of data."""

import html
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from mmstore.contents.summary import (
    WIDTH,
    counted,
    data_size,
    dtype_text,
    edges,
    layout_text,
    number_texts,
    plain,
    printable,
    size_text,
    ties,
    value_text,
)
from mmstore.contents.table import Contents
from mmstore.contents.tree import label, unknown_parts
from mmstore.contents.unknown import unknowns
from mmstore.errors import Error
from mmstore.layout.desc import Desc
from mmstore.layout.dtypes import as_numbers
from mmstore.tensor.text import is_costly, values_at

_ROWS = 40  # of tensors, attributes or snapshots in one table
_EDGE = 4  # values shown at each end of an axis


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
    title = f"{printable(contents.name, WIDTH)}: {counted(len(items), 'tensor')}, {size}"
    attrs = {key: plain(node) for key, node in itertools.islice(contents.attrs.items(), _ROWS)}
    parts = [_table(title, heads, rows, len(items)), _attrs_table(attrs, len(contents.attrs))]
    if odd := [(label(at), unknown_parts(node)[0]) for at, node in unknowns(contents.structure)]:
        parts.append(_table("Entries that cannot be read", (), odd[:_ROWS], len(odd)))
    if snapshots:
        newest = [(name,) for name in reversed(snapshots[-_ROWS:])]
        parts.append(_table("Snapshots, newest first", (), newest, len(snapshots)))
    return f"<div>{''.join(parts)}</div>"


def tensor_html(tensor: Any) -> str:
    """Return tables of a tensor's description, its attributes, and its corners if on the host."""
    heads = ("shape", "dtype", "layout", "size", "role", "device")
    row = (*_description(tensor.desc), tensor.role or "", tensor.device)
    parts = [_table("Tensor", heads, [row], 1)]
    if tensor.device == "cpu" and 0 not in tensor.shape and not is_costly(tensor._view):
        try:
            parts.append(_values_table(tensor))
        except (Error, OSError) as error:  # the description still helps
            parts.append(f"<p>{html.escape(printable(str(error)))}</p>")
    attrs = dict(itertools.islice(tensor.attrs.items(), _ROWS))
    return f"<div>{''.join(parts)}{_attrs_table(attrs, len(tensor.attrs))}</div>"


def _description(desc: Desc) -> tuple[str, ...]:
    return str(desc.shape), dtype_text(desc), layout_text(desc), size_text(desc.nbytes)


def _values_table(tensor: Any) -> str:
    """Return the corners of the first matrix."""
    shape = tensor.shape
    lead = (0,) * (len(shape) - 2)
    rows, columns = (edges(length, _EDGE) for length in (1, 1, *shape)[-2:])

    grid = itertools.product(rows, columns)
    places = [(row, column) for row, column in grid if row is not None and column is not None]
    indices = [(*lead, *place)[max(0, 2 - len(shape)) :] for place in places]
    values = values_at(tensor, [np.array(column) for column in zip(*indices, strict=True)])
    texts: dict[object, str] = dict(zip(places, number_texts(as_numbers(values)), strict=True))

    def heading(index: int | None) -> str:
        return "..." if index is None else str(index)

    body = [
        [heading(r)] * (len(shape) > 1) + [texts.get((r, c), "...") for c in columns] for r in rows
    ]
    heads = [""] * (len(shape) > 1) + [heading(c) for c in columns if shape]
    title = f"Values at [{'0, ' * len(lead)}:, :]" if lead else "Values"
    return _table(title, heads, body, len(body))


def _attrs_table(attrs: Mapping[str, Any], count: int) -> str:
    rows = [(key, value_text(value)) for key, value in attrs.items()]
    return _table("Attributes", (), rows, count) if rows else ""


def _table(title: str, heads: Sequence[str], rows: Sequence[Sequence[str]], count: int) -> str:
    def line(tag: str, cells: Sequence[str]) -> str:
        # In <code>, since a notebook would typeset what stands between two dollar signs.
        texts = [html.escape(printable(str(cell), WIDTH)) for cell in cells]
        return f"<tr>{''.join(f'<{tag}><code>{text}</code></{tag}>' for text in texts)}</tr>"

    body = [line("td", row) for row in rows]
    if count > len(rows):
        rest = f"and {count - len(rows):,} more"
        body.append(f'<tr><td colspan="{len(rows[0])}">{rest}</td></tr>')
    head = f"<thead>{line('th', heads)}</thead>" if heads else ""
    caption = f"<caption><code>{html.escape(title)}</code></caption>"
    return f"<table>{caption}{head}<tbody>{''.join(body)}</tbody></table>"
