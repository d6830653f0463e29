"""`mmstore diff`: how two files, or two states of one, differ in their tensors and values."""

import dataclasses
import functools
import math
from argparse import Namespace
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import msgspec
import numpy as np

from mmstore import progress
from mmstore.buffers.base import View
from mmstore.cli._blocks import block_type, values_of
from mmstore.cli._coded import advising
from mmstore.cli._names import (
    SETTINGS,
    Leaf,
    chosen_names,
    flagged,
    leaves,
    matching,
    readable_items,
    unreadable,
    with_flags,
)
from mmstore.cli._sources import STANDARD, Input, opened, warn_of_damage
from mmstore.cli._terminal import Cell, Screen, Span, print_json, progress_bar
from mmstore.contents.names import Exclusion, Names
from mmstore.contents.summary import counted, plain, value_text
from mmstore.contents.table import Item
from mmstore.contents.tree import Node
from mmstore.copy.gather import boxes, elements, gather, logical_size
from mmstore.copy.run import in_shape
from mmstore.errors import MismatchError, UnsupportedError, listing
from mmstore.layout.dtypes import Array, as_numbers, dtype_name, is_opaque
from mmstore.layout.geometry import ungrouped_shape
from mmstore.state.grouped import was_grouped

Finding = dict[str, Any]
_STEP = 1 << 16  # values widened at a time, so that the temporaries stay in the cache
_SIDES = "--root and --rename change the names of the first file, and --other-root of the second"
_BASES = "That flag is for both files, unless --other-base gives the second its own"


class Tolerance(NamedTuple):
    """`a` and `b` count as equal if `|a - b| <= atol + rtol * |b|`."""

    rtol: float = 0.0
    atol: float = 0.0


@dataclass
class Difference:
    """How many values differ, the largest gap, where that is, and the two values there.

    A NaN opposite anything else is an infinite gap.
    """

    count: int
    max_gap: float
    index: tuple[int, ...]
    a: Any
    b: Any


def run(args: Namespace) -> int:
    """Compare two files. Returns 1 if they differ."""
    other = args.file if args.other is None else args.other
    if args.other is None and args.at == args.other_at:
        raise UnsupportedError("diff needs a second file, or --at to compare a snapshot with now")
    if args.file == other == STANDARD:
        raise UnsupportedError("standard input can be read only once; give one side as a file")
    tolerant = args.rtol is not None or args.atol is not None
    with (
        with_flags(),
        advising(_BASES if args.base and args.other else None),
        progress_bar(),
        opened(args.file, args.at, args.base) as a,
        opened(other, args.other_at, args.other_base or args.base) as b,
    ):
        left, right = _sides(a, b, args)
        causes = unreadable(right, b.title) | unreadable(left, a.title)
        pairs = {
            name: _views(name, x, y, a.title, b.title)
            for name, x in left.items()
            if isinstance(x, Item) and isinstance(y := right.get(name), Item) and name not in causes
        }
        tolerance = Tolerance(args.rtol or 0, args.atol or 0)
        findings = list(_findings(left, right, pairs, causes, tolerance))
        # Equal values are sound, or damaged alike, so only the others are worth a second reading.
        unequal = [finding["name"] for finding in findings if finding["kind"] == "elements"]
        for source, side in ((a, left), (b, right)):
            warn_of_damage(source, readable_items({name: side[name] for name in unequal}))
    notes: list[Finding] = []
    differences: list[Finding] = []
    for finding in findings:
        is_type = tolerant and finding["kind"] == "dtype"
        is_tolerated = is_type and not _are_bits(*pairs[finding["name"]])
        (notes if is_tolerated else differences).append(finding)
    attrs = _unequal_attrs(a.contents.attrs, b.contents.attrs)
    names = left | right
    if args.json:
        print_json(
            {
                "equal": not differences,
                "compared": len(names),
                "differences": differences,
                "tolerated": notes,
                "attrs": attrs,
            }
        )
        return 1 if differences else 0
    screen = Screen()
    screen.table(_row(finding, a.title, b.title) for finding in differences)
    if differences:
        screen.line()
    tensors = sum(isinstance(leaf, Item) for leaf in names.values())
    things = counted(tensors, "tensor")
    things += f" and {counted(len(names) - tensors, 'value')}" if len(names) > tensors else ""
    unread = sum([finding["kind"] == "unreadable" for finding in differences])
    things += f", of which {unread:,} cannot be read" if unread else ""
    if count := len({finding["name"] for finding in differences}) - unread:
        screen.line(Span("different", "bold red"), f": {counted(count, 'name')}, among {things}")
    elif unread:
        screen.line(Span("equal in part", "bold yellow"), f": {things}")
    else:
        screen.line(Span("equal", "bold green"), f": {things}", ", within the tolerance" * tolerant)
    if left and right and left.keys().isdisjoint(right):
        screen.line(Span(f"No name is in both. {_SIDES}", "dim"))
    if notes:
        screen.line(
            Span(f"Not counted: the dtype differs for {counted(len(notes), 'tensor')}", "dim")
        )
    if attrs:
        screen.line(
            Span(f"Not counted: the files' attributes differ in {listing(attrs, 5)}", "dim")
        )
    return 1 if differences else 0


def _sides(a: Input, b: Input, args: Namespace) -> tuple[dict[str, Leaf], dict[str, Leaf]]:
    """Return what is to be compared, by the names that the flags give it."""
    names, title = chosen_names(args), f"{a.title} and {b.title}"
    theirs = Names.of(args.other_root)
    if args.other is None:  # two states of one file have the same names
        theirs = dataclasses.replace(names, root=args.other_root or names.root)
    try:
        first, second = names.renamed(a.contents), theirs.renamed(b.contents)
    except MismatchError as error:
        raise MismatchError(f"{error}. {_SIDES}") from None
    exclusion = Exclusion(names.exclude)
    left, right = (leaves(exclusion.without(side), settings=True) for side in (first, second))
    for name in [name for name in left.keys() ^ right.keys() if name.endswith(SETTINGS)]:
        del (left if name in left else right)[name]  # the two forms cannot be compared
    exclusion.check(title, {**first.items, **second.items} if exclusion else ())
    if args.select:
        wanted = matching(left | right, args.select, title)
        left, right = ({n: side[n] for n in wanted if n in side} for side in (left, right))
    return left, right


def _views(name: str, a: Item, b: Item, title_a: str, title_b: str) -> tuple[View, View]:
    """Return the values of two tensors. Quantized blocks stay bytes opposite plain bytes."""
    if a.view.desc.shape != b.view.desc.shape and (shape := _loaded_shape(a)) == _loaded_shape(b):
        return in_shape(a.view, shape), in_shape(b.view, shape)
    if any(item.view.desc.dtype == np.uint8 and not block_type(item) for item in (a, b)):
        return a.view, b.view
    return values_of(name, a, title_a).view, values_of(name, b, title_b).view


def _loaded_shape(item: Item) -> tuple[int, ...]:
    """Return the shape without the axis of groups that a layout may have added."""
    desc = item.view.desc
    return (was_grouped(desc, item.attrs) and ungrouped_shape(desc)) or desc.shape


def _are_bits(a: View, b: View) -> bool:
    """Return whether the values of either are not known, so that no gap can be measured."""
    return is_opaque(a.desc.dtype) or is_opaque(b.desc.dtype)


def _findings(
    left: Mapping[str, Leaf],
    right: Mapping[str, Leaf],
    pairs: Mapping[str, tuple[View, View]],
    causes: Mapping[str, str],
    tolerance: Tolerance,
) -> Iterator[Finding]:
    alike = {(x, y) for x, y in pairs.values() if x.desc.shape == y.desc.shape}
    progress.begin("Comparing", sum([logical_size(view.desc) for view, _ in alike]))
    compared = functools.cache(compare)  # tied tensors are read once
    for name in {**left, **right}:
        if name not in left or name not in right:
            yield {"name": name, "kind": "only_in_a" if name in left else "only_in_b"}
            continue
        if name in causes:
            yield {"name": name, "kind": "unreadable", "cause": causes[name]}
            continue
        a, b = left[name], right[name]
        if not (isinstance(a, Item) and isinstance(b, Item)):
            if isinstance(a, Item) or isinstance(b, Item) or not are_close(a, b, tolerance):
                x, y = ("<tensor>" if isinstance(leaf, Item) else plain(leaf) for leaf in (a, b))
                yield {"name": name, "kind": "value", "a": x, "b": y}
            continue
        old, new = (view.desc for view in pairs[name])
        x, y = (block_type(item) or dtype_name(item.view.desc.dtype) for item in (a, b))
        if x != y:
            yield {"name": name, "kind": "dtype", "a": x, "b": y}
        if old.shape != new.shape:
            yield {"name": name, "kind": "shape", "a": old.shape, "b": new.shape}
        elif difference := compared(*pairs[name], tolerance):
            size = math.prod(old.shape)
            yield {"name": name, "kind": "elements", "of": size, **dataclasses.asdict(difference)}


def _unequal_attrs(a: Mapping[str, Node], b: Mapping[str, Node]) -> list[str]:
    return [
        key
        for key in {**a, **b}
        if key not in a or key not in b or not are_close(a[key], b[key], Tolerance())
    ]


def _row(finding: Finding, title_a: str, title_b: str) -> list[Cell]:
    name, kind, a, b = (finding.get(key) for key in ("name", "kind", "a", "b"))
    if kind == "only_in_a":
        return [Span(f"- {name}", "red"), f"only in {title_a}"]
    if kind == "only_in_b":
        return [Span(f"+ {name}", "green"), f"only in {title_b}"]
    if kind == "unreadable":
        return [Span(f"? {name}", "yellow"), f"not compared: {flagged(finding['cause'])}"]
    if kind == "elements":
        x, y = _told_apart(a, b)
        text = f"{finding['count']:,} of {counted(finding['of'], 'element')}, "
        text += f"most at {list(finding['index'])}: {x} -> {y}"
        text += f" (by {finding['max_gap']:.3g})" if math.isfinite(finding["max_gap"]) else ""
    elif kind == "value":
        text = f"{value_text(a, 60)} -> {value_text(b, 60)}"
    else:
        text = f"{kind} {a} -> {b}"
    return [Span(f"~ {name}", "yellow"), text]


def _told_apart(a: Any, b: Any) -> tuple[str, str]:
    for digits in range(6, 18):
        x, y = (str(v) if isinstance(v, int) else f"{v:.{digits}g}" for v in (a, b))
        if x != y:
            break
    return x, y


def compare(a: View, b: View, tolerance: Tolerance) -> Difference | None:
    """Return how the values differ, if they do. A NaN equals a NaN, and 0.0 equals -0.0."""
    count, tolerance = 0, Tolerance() if _are_bits(a, b) else tolerance
    largest: tuple[float, tuple[int, ...]] = (-1.0, ())
    for box in boxes(a.desc, b.desc):
        x, y = gather(a, box), gather(b, box)
        bits = f"u{min(x.itemsize, 8)}"
        x, y = (np.ascontiguousarray(values).reshape(-1) for values in (x, y))
        for start in range(0, x.size, _STEP):
            left, right = x[start : start + _STEP], y[start : start + _STEP]
            if x.dtype == y.dtype and np.array_equal(left.view(bits), right.view(bits)):
                continue
            where, gaps = _unequal(as_numbers(left), as_numbers(right), tolerance)
            count += where.size
            if where.size and (gap := float(gaps.max())) > largest[0]:
                within = np.unravel_index(start + where[gaps.argmax()], list(map(len, box)))
                largest = gap, tuple(cut[at] for cut, at in zip(box, within, strict=True))
        progress.advance(x.nbytes)
    gap, index = largest
    if not count:
        return None
    return Difference(count, gap, index, *[as_numbers(elements(v, [index])).item() for v in (a, b)])


def are_close(a: Node, b: Node, tolerance: Tolerance) -> bool:
    """Return whether two plain values are equal, the floats in them to within `tolerance`."""
    # As stored, a NaN equals itself even in a key, a set or a namespace.
    is_same = msgspec.json.encode(a) == msgspec.json.encode(b)
    return is_same or _close(plain(a), plain(b), tolerance)


def _close(a: Any, b: Any, tolerance: Tolerance) -> bool:
    if type(a) is not type(b):
        return False
    if isinstance(a, list | tuple):
        return len(a) == len(b) and all(_close(*pair, tolerance) for pair in zip(a, b, strict=True))
    if isinstance(a, Mapping):
        return a.keys() == b.keys() and all(_close(a[key], b[key], tolerance) for key in a)
    if isinstance(a, float | complex):
        return not _unequal(np.array([a]), np.array([b]), tolerance)[0].size
    return bool(a == b)


def _unequal(a: Array, b: Array, tolerance: Tolerance) -> tuple[Array, Array]:
    """Return where flat arrays differ, and by how much."""
    wide = np.complex128 if "c" in (a.dtype.kind, b.dtype.kind) else np.float64
    lost = _lost_in_float64(a) - _lost_in_float64(b)
    a, b = a.astype(wide), b.astype(wide)
    gaps = np.abs(a - b + lost)
    unequal = gaps > (
        tolerance.atol + tolerance.rtol * np.abs(b) if tolerance.rtol else tolerance.atol
    )
    if not (finite := np.isfinite(gaps)).all():
        odd = ~finite
        same = _same(a.real[odd], b.real[odd]) & _same(a.imag[odd], b.imag[odd])
        unequal[odd], gaps[odd] = ~same, math.inf
    where = np.flatnonzero(unequal)
    return where, gaps[where]


def _same(a: Array, b: Array) -> Array:
    same: Array = (a == b) | (np.isnan(a) & np.isnan(b))
    return same


def _lost_in_float64(values: Array) -> Array | float:
    """Return what rounding takes from each value. A long double is no wider on some systems."""
    if values.dtype.kind not in "iu" or values.itemsize < 8:
        return 0.0
    low = values % 2048  # the rest has at most 53 bits
    lost: Array = (values - low).astype(np.float64) - values.astype(np.float64) + low
    return lost
