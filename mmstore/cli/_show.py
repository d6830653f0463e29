"""`mmstore show`: the values of a tensor, its statistics and its histogram."""

import dataclasses
import itertools
import math
from argparse import Namespace
from typing import Any

import numpy as np

from mmstore import progress
from mmstore.buffers.base import View
from mmstore.cli._checking import warn_of_damage
from mmstore.cli._names import leaves, matching, plain_attrs, tensor_json
from mmstore.cli._progress import progress_bar
from mmstore.cli._sources import opened
from mmstore.cli._statistics import PASSES, Statistics, measure
from mmstore.cli._terminal import Cell, Screen, Span, heads, print_json
from mmstore.contents import summary
from mmstore.contents.summary import edges, number_texts, plain, value_text
from mmstore.contents.table import Item
from mmstore.copy.gather import elements, logical_size

_EDGE_ROWS = 4
_FIRST = 100  # values that JSON has of each tensor
_EIGHTHS = " ▏▎▍▌▋▊▉"


def run(args: Namespace) -> int:
    """Show one tensor in full, or a line of statistics for each of several."""
    with progress_bar(), opened(args.file, args.at, whole=False) as source:
        found = leaves(source.contents)
        found = matching(found, args.names, source.title) if args.names else found
        items = {name: leaf for name, leaf in found.items() if isinstance(leaf, Item)}
        warn_of_damage(source, items)
        views = {item.view for item in items.values()}
        progress.begin("Measuring", PASSES * sum(logical_size(view.desc) for view in views))
        measured = {view: measure(view, args.bins) for view in views}
    values = {name: plain(leaf) for name, leaf in found.items() if not isinstance(leaf, Item)}
    if args.json:
        tensors = [_json(name, item, measured[item.view]) for name, item in items.items()]
        print_json({"file": args.file, "at": args.at, "tensors": tensors, "values": values})
        return 0
    screen = Screen()
    if len(items) == 1:
        ((name, item),) = items.items()
        _print_tensor(screen, name, item, measured[item.view])
    elif items:
        titles = heads("name", "shape", "dtype", "min", "max", "mean", "std", "NaN", "inf")
        rows = [_row(name, item, measured[item.view]) for name, item in items.items()]
        screen.table([titles, *rows], right=range(3, 9))
    if values and (args.names or not items):
        if items:
            screen.line()
        screen.table([n, Span(f"= {value_text(v, None)}", "green")] for n, v in values.items())
    elif not items:
        screen.line(f"{source.title} has no tensors")
    return 0


def _json(name: str, item: Item, found: Statistics) -> dict[str, Any]:
    shape = item.view.desc.shape
    indices = [_index(at, shape) for at in range(min(_FIRST, math.prod(shape)))]
    first = elements(item.view, indices).tolist()
    numbers = dataclasses.asdict(found)
    histogram = {key: numbers.pop(key) for key in ("edges", "counts")}
    return tensor_json(name, item) | numbers | {"histogram": histogram, "first": first}


def _index(position: int, shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(map(int, np.unravel_index(position, shape)))


def _number(value: float | None, digits: int = 6) -> str:
    if value is None:
        return "-"
    return str(value) if isinstance(value, int) else f"{value:.{digits}g}"


def _alarm(count: int) -> Span:
    return Span(f"{count:,}", "bold red" if count else "")


def _row(name: str, item: Item, found: Statistics) -> list[Cell]:
    desc = item.view.desc
    numbers = [_number(value, 4) for value in (found.min, found.max, found.mean, found.std)]
    dtype = Span(summary.dtype_text(desc), "cyan")
    return [name, str(desc.shape), dtype, *numbers, _alarm(found.nan), _alarm(found.infinite)]


def _print_tensor(screen: Screen, name: str, item: Item, found: Statistics) -> None:
    desc = item.view.desc
    facts = [f"layout {summary.layout_text(desc)}", item.role, summary.size_text(desc.nbytes)]
    screen.line(
        Span(name, "bold"),
        f": {desc.shape} ",
        Span(summary.dtype_text(desc), "cyan"),
        *[f", {fact}" for fact in facts if fact],
    )
    attrs = plain_attrs(item.attrs)
    screen.table([f"  {key}", Span(f"= {value_text(v)}", "green")] for key, v in attrs.items())
    if not found.count:
        return
    screen.line()
    _print_values(screen, item.view)
    screen.line()
    if desc.dtype.kind == "c":
        screen.line(Span("Of the magnitudes:", "dim"))
    numbers = map(_number, (found.min, found.max, found.mean, found.std))
    counts: list[Cell] = [
        f"{found.count:,}",
        _alarm(found.nan),
        _alarm(found.infinite),
        f"{found.zero:,}",
    ]
    titles = heads("count", "NaN", "inf", "zero", "min", "max", "mean", "std")
    screen.table([titles, [*counts, *numbers]], right=range(8))
    if len(found.counts) > 1:
        screen.line()
        _print_histogram(screen, found)


def _print_values(screen: Screen, view: View) -> None:
    """Print the first and last rows along the last axis, with as many columns as fit."""
    shape = view.desc.shape
    lead, length = shape[:-1], shape[-1] if shape else 1
    rows = [None if at is None else _index(at, lead) for at in edges(math.prod(lead), _EDGE_ROWS)]
    most = max(1, min(screen.width // 8, 16))
    shown = [c for c in edges(length, most) if c is not None]
    places = [(row, column) for row in rows if row is not None for column in shown]
    values = elements(view, [(*row, column)[: len(shape)] for row, column in places])
    texts: dict[object, str] = dict(zip(places, number_texts(values), strict=True))
    for count in range(most, 0, -1):
        columns = edges(length, count)
        grid = [
            [f"[{', '.join([*map(str, row), ':'] if shape else [])}]"]
            + [texts.get((row, column), "...") for column in columns]
            for row in rows
            if row is not None
        ]
        if sum(max(map(len, column)) + 2 for column in zip(*grid, strict=True)) <= screen.width:
            break
    table: list[list[Cell]] = [[Span(label, "dim"), *cells] for label, *cells in grid]
    if None in rows:
        table.insert(_EDGE_ROWS, [Span("...", "dim")])
    screen.table(table, right=range(1, len(columns) + 1))


def _print_histogram(screen: Screen, found: Statistics) -> None:
    if isinstance(found.min, int):
        spans = [(low, high - 1) for low, high in itertools.pairwise(found.edges)]
        ends = [(str(a), "" if a == b else str(min(b, found.max or 0))) for a, b in spans]
    else:
        for digits in range(3, 18):  # as few as tell the edges apart
            labels = [_number(edge, digits) for edge in found.edges]
            if len(set(labels)) == len(labels):
                break
        ends = list(itertools.pairwise(labels))
    most = max(found.counts)
    taken = 2 * max(len(label) for pair in ends for label in pair) + len(f"{most:,}") + 12
    room = max(10, min(50, screen.width - taken))
    rows: list[list[Cell]] = []
    for (low, high), count in zip(ends, found.counts, strict=True):
        eighths = -(-8 * room * count // most)  # up, so that a lone outlier shows
        if screen.is_unicode:
            bar = ("█" * (eighths // 8) + _EIGHTHS[eighths % 8]).rstrip()
        else:
            bar = "#" * -(-eighths // 8)
        rows.append([low, Span("to" if high else "", "dim"), high, f"{count:,}", Span(bar, "blue")])
    screen.table(rows, right=(0, 2, 3))
