"""The repack planner: a pair of layouts becomes a few boxes of nested loops. Pure.

Boxes count in elements and know nothing of dtypes or devices. Between them they write every
element of the target, and all of its block padding, exactly once.
"""

import itertools
import math
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

from mmstore.errors import LayoutError
from mmstore.layout.desc import Desc, digits, jumps
from mmstore.layout.geometry import is_dense, origin, overlaps_itself


class Loop(NamedTuple):
    """`count` copies, and then `padding` more steps through the target that write zeros."""

    count: int  # type: ignore[assignment]  # hides tuple.count, which nothing here needs
    source_step: int
    target_step: int
    padding: int = 0

    @property
    def extent(self) -> int:
        """The number of steps through the target."""
        return self.count + self.padding


class Box(NamedTuple):
    """Nested loops, fastest in the target first, that start at an offset in each buffer.

    A `blank` box reads nothing and writes only zeros.
    """

    source: int
    target: int
    loops: tuple[Loop, ...]
    blank: bool = False


BY_TARGET_STEP = operator.attrgetter("target_step")

# The (weight, stride) of each digit of an index, lowest first. The last digit has no limit.
_Radix: TypeAlias = Sequence[tuple[int, int]]
_NOWHERE: _Radix = ((1, 0),)


def check_target(target: Desc) -> None:
    """Raise `LayoutError` unless each element of `target` has a place of its own."""
    if not is_dense(target) and overlaps_itself(target):
        raise LayoutError(
            f"cannot write to {target}, in which elements share an address; "
            "use a target with no zero or overlapping strides"
        )


def plan_repack(source: Desc, target: Desc) -> tuple[Box, ...]:
    """Return the boxes that copy `source` to `target`.

    Raises `LayoutError` if the shapes differ, or if `target` overlaps itself.

    >>> (box,) = plan_repack(Desc((2, 3)), Desc((2, 3), layout="Ab4a"))
    >>> for loop in box.loops:
    ...     print(loop)
    Loop(count=2, source_step=3, target_step=1, padding=2)
    Loop(count=3, source_step=1, target_step=4, padding=0)
    """
    if source.shape != target.shape:
        raise LayoutError(
            f"cannot repack shape {source.shape} as {target.shape}: shapes are logical, so they "
            "must be equal whatever the layouts"
        )
    check_target(target)
    return plan_axes(source, target, range(len(source.shape)))


def plan_axes(source: Desc, target: Desc, axes: Iterable[int]) -> tuple[Box, ...]:
    """Return the boxes that copy all of `axes`, at index zero of every other axis."""
    if not source.nbytes or not target.nbytes:
        return ()
    reads, writes = digits(source), digits(target)
    copies, spans = [], []
    for axis in axes:
        length, padded = target.shape[axis], target.padded_shape[axis]
        if padded == 1:
            continue
        write = jumps(padded, writes[axis]) or _NOWHERE
        pieces = _cover(0, length, jumps(length, reads[axis]) or _NOWHERE, write)
        if length < padded:
            pieces[-1] = _pad(pieces[-1], length, padded, write)
            length += sum(loop.padding for loop in pieces[-1].loops)
        copies.append(pieces)
        spans.append((length, padded, write))

    start = Box(origin(source), origin(target), ())
    boxes = list(_combine(start, copies))
    for k, (written, padded, write) in enumerate(spans):
        if written < padded:
            # Earlier axes leave out the padding that has a blank box already.
            blanks = [_cover(0, stop, _NOWHERE, radix) for stop, _, radix in spans[:k]]
            blanks.append(_cover(written, padded, _NOWHERE, write))
            blanks += [_cover(0, stop, _NOWHERE, radix) for _, stop, radix in spans[k + 1 :]]
            boxes += _combine(Box(0, start.target, (), blank=True), blanks)
    return tuple(boxes)


def simplify(box: Box) -> Box:
    """Return the same copy with every loop moving forward in the target, sorted and merged."""
    source, target, forward = box.source, box.target, []
    for loop in box.loops:
        count, source_step, target_step, padding = loop
        if target_step < 0:  # never padded: blocked layouts have no negative strides
            source, target = source + (count - 1) * source_step, target + (count - 1) * target_step
            loop = Loop(count, -source_step, -target_step)
        if count + padding > 1:
            forward.append(loop)
    loops: list[Loop] = []
    for loop in sorted(forward, key=BY_TARGET_STEP):
        if loops and not loops[-1].padding:
            count, source_step, target_step, _ = loops[-1]
            if (loop.source_step, loop.target_step) == (count * source_step, count * target_step):
                loops[-1] = Loop(count * loop.count, source_step, target_step, count * loop.padding)
                continue
        loops.append(loop)
    return Box(source, target, tuple(loops), box.blank)


def split_padding(box: Box) -> list[Box]:
    """Return boxes that do the work of `box` and have no loop with padding."""
    loops, blanks = list(box.loops), []
    for k, loop in enumerate(box.loops):
        if loop.padding:
            loops[k] = Loop(loop.padding, 0, loop.target_step)
            zeros = tuple(Loop(other.extent, 0, other.target_step) for other in loops)
            blanks.append(Box(0, box.target + loop.count * loop.target_step, zeros, blank=True))
            loops[k] = loop._replace(padding=0)
    return [simplify(part) for part in (box._replace(loops=tuple(loops)), *blanks)]


def _offset(index: int, radix: _Radix) -> int:
    offset = 0
    for weight, stride in reversed(radix):
        value, index = divmod(index, weight)
        offset += value * stride
    return offset


def _cover(start: int, stop: int, read: _Radix, write: _Radix) -> list[Box]:
    """Return boxes that visit the indices `start` to `stop` of one axis, the last index last."""
    if len(read) == len(write) == 1 and stop - start > 1:  # most axes have no blocks
        (_, old), (_, new) = *read, *write
        return [Box(start * old, start * new, (Loop(stop - start, old, new),))]
    # Both layouts repeat with this period, even where their blocks do not divide each other.
    period = math.lcm(read[-1][0], write[-1][0])
    repeats = (stop - start) // period
    boxes = []
    if repeats:
        again = Loop(repeats, _offset(period, read), _offset(period, write))
        for source, target, loops, _ in _walk(start, start + period, read, write):
            boxes.append(Box(source, target, (*loops, again) if repeats > 1 else loops))
    return boxes + list(_walk(start + repeats * period, stop, read, write))


def _walk(index: int, stop: int, read: _Radix, write: _Radix) -> Iterator[Box]:
    """Cover a range with the largest box that fits at its start, again and again."""
    while index < stop:
        span, loops = 1, []
        while True:
            count = min(_repeats(index, stop, span, read), _repeats(index, stop, span, write))
            if count < 2:
                break
            loops.append(Loop(count, _offset(span, read), _offset(span, write)))
            span *= count
        yield Box(_offset(index, read), _offset(index, write), tuple(loops))
        index += span


def _repeats(index: int, stop: int, span: int, radix: _Radix) -> int:
    """Return how many groups of `span` indices, from `index` on, are evenly spaced."""
    for weight, _ in radix:
        if weight > span:
            return min(stop - index, weight - index % weight) // span
        if span % weight:
            return 1
    return (stop - index) // span


def _pad(last: Box, length: int, padded: int, write: _Radix) -> Box:
    """Extend the last box of an axis through the padding that directly follows it, if it can.

    An executor can then write a tail and its padding as whole cache lines, in one pass.
    """
    block = write[1][0] if len(write) > 1 else padded
    padding, step = -length % block, write[0][1]
    loop = last.loops[0] if last.loops else Loop(1, 0, step)
    ends_the_axis = last.target + (loop.count - 1) * step == _offset(length - 1, write)
    if padding and len(last.loops) < 2 and loop.target_step == step and ends_the_axis:
        return last._replace(loops=(loop._replace(padding=padding),))
    return last


def _combine(start: Box, axes: list[list[Box]]) -> Iterator[Box]:
    """Yield one box for each way to choose a piece of every axis."""
    for pieces in itertools.product(*axes):
        source, target, loops, blank = start
        for piece in pieces:
            source += piece.source
            target += piece.target
            loops += piece.loops
        yield simplify(Box(source, target, loops, blank))
