"""`mmstore show`: the values of a tensor, its statistics and its histogram."""

import dataclasses
import itertools
import math
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from mmstore import progress
from mmstore.buffers.base import View
from mmstore.cli._blocks import block_type, values_of
from mmstore.cli._names import (
    leaves,
    matching,
    plain_attrs,
    readable_items,
    tensor_json,
    unreadable,
)
from mmstore.cli._sources import opened, warn_of_damage
from mmstore.cli._terminal import (
    Cell,
    Screen,
    Span,
    heads,
    print_json,
    print_unreadable,
    progress_bar,
)
from mmstore.contents import summary
from mmstore.contents.summary import edges, number_texts, plain, value_text
from mmstore.contents.table import Item
from mmstore.copy.gather import boxes, elements, gather, logical_size
from mmstore.errors import UnsupportedError
from mmstore.layout.dtypes import Array, as_numbers, is_extended, is_opaque

_EDGE_ROWS = 4
_FIRST = 100  # values that JSON has of each tensor
_EIGHTHS = " ▏▎▍▌▋▊▉"
PASSES = 2
_STEP = 1 << 16  # values worked on at a time, so that the temporaries stay in the cache
_SAFE_EXPONENT = 400  # within this, the sum of the squares of float64 values stays in range


@dataclass
class Statistics:
    """Counts of all values, and the rest of the finite ones. A complex value is its magnitude.

    Bin `i` has `counts[i]` values from `edges[i]` up to `edges[i + 1]`. The last bin of floating
    values includes its end.
    """

    count: int = 0
    nan: int = 0
    infinite: int = 0
    zero: int = 0
    min: float | None = None
    max: float | None = None
    mean: float | None = None
    std: float | None = None
    edges: list[float] = field(default_factory=list)
    counts: list[int] = field(default_factory=list)


def run(args: Namespace) -> int:
    """Show one tensor in full, or a line of statistics for each of several."""
    with progress_bar(), opened(args.file, args.at, args.base, whole=False) as source:
        found = leaves(source.contents)
        found = matching(found, args.names, source.title) if args.names else found
        items, causes = readable_items(found), unreadable(found, source.contents.name)
        for name in causes.keys() & args.names:
            raise UnsupportedError(causes[name])
        warn_of_damage(source, items)
        shown = {name: values_of(name, item, source.title).view for name, item in items.items()}
        views = set(shown.values())
        progress.begin("Measuring", PASSES * sum(logical_size(view.desc) for view in views))
        measured = {view: measure(view, args.bins) for view in views}
    tensors = [(name, items[name], view, measured[view]) for name, view in shown.items()]
    values = {name: plain(leaf) for name, leaf in found.items() if not isinstance(leaf, Item)}
    if args.json:
        listed = [_json(*tensor) for tensor in tensors]
        report = {"file": args.file, "at": args.at, "tensors": listed, "values": values}
        print_json(report | ({"unreadable": causes} if causes else {}))
        return 0
    screen = Screen()
    if len(items) == 1:
        _print_tensor(screen, *tensors[0])
    elif items:
        titles = heads("name", "shape", "dtype", "min", "max", "mean", "std", "NaN", "inf")
        rows = [_row(*tensor) for tensor in tensors]
        screen.table([titles, *rows], right=range(3, 9))
    if values and (args.names or not items):
        if items:
            screen.line()
        screen.table([n, Span(f"= {value_text(v, None)}", "green")] for n, v in values.items())
    elif not (items or causes):
        screen.line(f"{source.title} has no tensors")
    print_unreadable(screen, causes)
    return 0


def _json(name: str, item: Item, view: View, found: Statistics) -> dict[str, Any]:
    shape = view.desc.shape
    indices = [_index(at, shape) for at in range(min(_FIRST, math.prod(shape)))]
    first = as_numbers(elements(view, indices)).tolist()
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


def _type(item: Item, view: View) -> Span:
    """`view` has the values of `item`, which may be those of its quantized blocks."""
    return Span(
        (view is not item.view and block_type(item)) or summary.dtype_text(view.desc), "cyan"
    )


def _row(name: str, item: Item, view: View, found: Statistics) -> list[Cell]:
    numbers = [_number(value, 4) for value in (found.min, found.max, found.mean, found.std)]
    shape, dtype = str(view.desc.shape), _type(item, view)
    return [name, shape, dtype, *numbers, _alarm(found.nan), _alarm(found.infinite)]


def _print_tensor(screen: Screen, name: str, item: Item, view: View, found: Statistics) -> None:
    desc = item.view.desc
    facts = [f"layout {summary.layout_text(desc)}", item.role, summary.size_text(desc.nbytes)]
    screen.line(
        Span(name, "bold"),
        f": {view.desc.shape} ",
        _type(item, view),
        *[f", {fact}" for fact in facts if fact],
    )
    attrs = plain_attrs(item.attrs)
    screen.table([f"  {key}", Span(f"= {value_text(v)}", "green")] for key, v in attrs.items())
    if not found.count:
        return
    screen.line()
    if is_opaque(desc.dtype):
        screen.line(Span("Of the bits, as unsigned integers:", "dim"))
    _print_values(screen, view)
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
    texts: dict[object, str] = dict(zip(places, number_texts(as_numbers(values)), strict=True))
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


def measure(view: View, bins: int) -> Statistics:
    """Return the statistics of `view`, with at most `bins` bins. Integers are counted exactly."""
    found = Statistics()
    for values in _steps(view):
        finite = _finite(values)
        nan = 0 if finite is values else int(np.count_nonzero(np.isnan(values)))
        found.count += values.size
        found.nan += nan
        found.infinite += values.size - finite.size - nan
        found.zero += int(np.count_nonzero(finite == 0))
        if finite.size:
            low, high = finite.min().item(), finite.max().item()
            found.min = low if found.min is None else min(found.min, low)
            found.max = high if found.max is None else max(found.max, high)
    if found.min is not None and found.max is not None:
        _spread(view, found, found.min, found.max, bins)
    return found


def _spread(view: View, found: Statistics, low: float, high: float, bins: int) -> None:
    exponent = math.frexp(max(abs(low), abs(high)))[1]
    exponent = exponent if abs(exponent) > _SAFE_EXPONENT else 0
    if isinstance(low, int) and isinstance(high, int):
        width = (high - low) // bins + 1
        found.edges = list(range(low, high + width + 1, width))
    else:
        first, last = math.ldexp(low, -exponent), math.ldexp(high, -exponent)
        # Values that are a few steps of a float apart leave no room for every edge.
        edges = np.unique(np.linspace(first, last, bins + 1))
        found.edges = np.ldexp(edges, exponent).tolist() if edges.size > 1 else [low, high]
    counts = np.zeros(len(found.edges) - 1, np.int64)
    seen, mean, squares = 0, 0.0, 0.0
    for values in map(_finite, _steps(view)):
        if not values.size:
            continue
        if isinstance(low, int):  # the distance from the least always fits 64 unsigned bits
            offsets = values.astype(np.uint64) - np.uint64(low % 2**64)
            index = offsets // np.uint64(min(width, 2**64 - 1))
            counts += np.bincount(
                np.minimum(index, counts.size - 1).astype(np.intp), minlength=counts.size
            )
            values = offsets.astype(np.float64)
        else:
            values = values.astype(np.float64)
            values = np.ldexp(values, -exponent) if exponent else values
            counts += np.histogram(values, edges)[0] if edges.size > 1 else values.size
        # The mean and the squared deviations of two sets give those of their union.
        part = float(values.mean())
        values -= part
        shift, total = part - mean, seen + values.size
        squares += float(np.square(values).sum()) + shift * shift * seen * values.size / total
        seen, mean = total, mean + shift * (values.size / total)
    found.counts = counts.tolist()
    found.mean = low + mean if isinstance(low, int) else math.ldexp(mean, exponent)
    found.std = math.ldexp(math.sqrt(squares / seen), exponent)


def _steps(view: View) -> Iterator[Array]:
    """Yield all values, in any order, as integers, float32 or float64."""
    for box in boxes(view.desc):
        flat = gather(view, box).ravel("K")
        for start in range(0, flat.size, _STEP):
            yield _real(as_numbers(flat[start : start + _STEP]))
        progress.advance(flat.nbytes)


def _real(values: Array) -> Array:
    if values.dtype.kind == "c":
        # A NaN in either part is a NaN, though the magnitude of inf + nan*j is infinite.
        return np.where(np.isnan(values), np.nan, np.abs(values.astype(np.complex128)))
    if values.dtype.kind == "b":
        return values.astype(np.uint8)
    narrow = is_extended(values.dtype) or values.dtype == np.float16
    return values.astype(np.float32) if narrow else values


def _finite(values: Array) -> Array:
    if values.dtype.kind != "f" or (finite := np.isfinite(values)).all():
        return values
    return values[finite]
