"""Overlap, even between two mappings of one file, whose addresses differ."""

import bisect
import copy
from collections import defaultdict
from typing import Any, TypeAlias

import numpy as np
from numpy.lib.array_utils import byte_bounds

from mmstore.buffers.base import View
from mmstore.layout.dtypes import Array
from mmstore.system.mmap import address, place_finder

Span: TypeAlias = tuple[object, int, int]  # from a start to a stop, in a file or among addresses


def spans_at(start: int, nbytes: int, place: tuple[object, int] | None = None) -> list[Span]:
    """Return some bytes as addresses, and as part of the file that is mapped there, if any."""
    if not nbytes:
        return []
    place = place or place_finder()(start)
    in_file = [(place[0], place[1], place[1] + nbytes)] if place else []
    return [((), start, start + nbytes), *in_file]


def spans_of(view: View) -> list[Span]:
    """Call `spans_at` for a view."""
    if not view.desc.nbytes:
        return []
    start, place = view.address, view.buffer.place()
    return spans_at(start, view.desc.nbytes, place and (place[0], place[1] + view.offset))


class Coverage:
    """Some spans, sorted so that it is quick to `count` those that overlap another."""

    def __init__(self, spans: list[Span]) -> None:
        self._starts: dict[object, list[int]] = defaultdict(list)
        self._stops: dict[object, list[int]] = defaultdict(list)
        for space, start, stop in spans:
            self._starts[space].append(start)
            self._stops[space].append(stop)
        for edges in (*self._starts.values(), *self._stops.values()):
            edges.sort()

    def count(self, span: Span) -> int:
        """Return how many have a byte of `span`."""
        space, start, stop = span
        begun = bisect.bisect_left(self._starts[space], stop)
        return begun - bisect.bisect_right(self._stops[space], start)


def overlaps_unseen(source: Array, target: Array) -> bool:
    """Return whether the arrays span some of the same bytes of a file, at different addresses."""
    base = source.base
    if base is None or (type(base) is np.ndarray and base.base is None):  # NumPy's own memory
        return False
    if not (here := (find := place_finder())(at := address(source))):
        return False
    if not (there := find(to := address(target))) or here[0] != there[0]:
        return False
    if not (shift := (to - there[1]) - (at - here[1])):
        return False
    (low, high), (start, stop) = byte_bounds(source), byte_bounds(target)
    return low + shift < stop and start < high + shift


def operand_for(target: Array, value: Any) -> Any:
    """Return `value`, or a copy of the same class if a write to `target` could change it unseen."""
    if type(value) in (list, tuple) and value and _is_array_like(value[0]):
        return type(value)([operand_for(target, item) for item in value])
    if not _is_array_like(value):
        return value
    if not isinstance(value, np.ndarray):
        if not hasattr(value, "__array_ufunc__"):
            value = np.asarray(value)  # as NumPy is about to
        elif not hasattr(value, "to_numpy"):  # it may be lazy, or on a GPU
            return value
    return copy.deepcopy(value) if overlaps_unseen(np.asarray(value), target) else value


def assigned_to(target: Array, value: Any, dtype: Any) -> Any:
    """Like `operand_for`, for an assignment to elements of `dtype`, which takes any array."""
    if _is_array_like(value) and not isinstance(value, np.ndarray):
        value = np.asarray(value, dtype)
    return operand_for(target, value)


def _is_array_like(value: Any) -> bool:
    kind = type(value)
    return kind is memoryview or (hasattr(kind, "__array__") and not issubclass(kind, np.generic))
