"""The repack planner: a pair of layouts becomes a few boxes of nested loops. Pure.

Boxes count in elements and know nothing of dtypes or devices. Between them they write every
element of the target, and all of its block padding, exactly once. Beside its offset in each buffer
an element has a channel, which says whose scale and zero point it gets.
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
    channel_step: int = 0

    @property
    def extent(self) -> int:
        """The number of steps through the target."""
        return self.count + self.padding

    def every(self, size: int, count: int) -> "Loop":
        """Return the loop that takes `size` of these steps at once, `count` times."""
        _, source_step, target_step, _, channel_step = self
        return Loop(count, size * source_step, size * target_step, 0, size * channel_step)


class Box(NamedTuple):
    """Nested loops, fastest in the target first, that start at an offset in each buffer.

    A `blank` box reads nothing and writes only zeros.
    """

    source: int
    target: int
    loops: tuple[Loop, ...]
    blank: bool = False
    channel: int = 0

    def moved(self, loop: Loop, steps: int, loops: Iterable[Loop]) -> "Box":
        """Return the box of `loops` that starts `steps` along `loop` from this one."""
        source, target = (
            self.source + steps * loop.source_step,
            self.target + steps * loop.target_step,
        )
        channel = self.channel + steps * loop.channel_step
        return Box(source, target, tuple(loops), self.blank, channel)

    def in_bytes(self, read: int, write: int) -> "Box":
        """Return this box counted in bytes, for elements of these sizes."""
        loops = [
            Loop(n, old * read, new * write, pad, step) for n, old, new, pad, step in self.loops
        ]
        return Box(self.source * read, self.target * write, tuple(loops), self.blank, self.channel)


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


def plan_repack(source: Desc, target: Desc, channels: Sequence[int] = ()) -> tuple[Box, ...]:
    """Return the boxes that copy `source` to `target`. `channels` has each axis's channel step.

    Raises `LayoutError` if the shapes differ, or if `target` overlaps itself.

    >>> (box,) = plan_repack(Desc((2, 3)), Desc((2, 3), layout="Ab4a"))
    >>> for loop in box.loops:
    ...     print(loop)
    Loop(count=2, source_step=3, target_step=1, padding=2, channel_step=0)
    Loop(count=3, source_step=1, target_step=4, padding=0, channel_step=0)
    """
    if source.shape != target.shape:
        raise LayoutError(
            f"cannot repack shape {source.shape} as {target.shape}: shapes are logical, so they "
            "must be equal whatever the layouts"
        )
    check_target(target)
    return plan_axes(source, target, range(len(source.shape)), channels)


def plan_axes(
    source: Desc, target: Desc, axes: Iterable[int], channels: Sequence[int] = ()
) -> tuple[Box, ...]:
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
        read = jumps(length, reads[axis]) or _NOWHERE
        pieces = _cover(0, length, read, write, channels[axis] if channels else 0)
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
    forward = []
    for loop in box.loops:
        if loop.target_step < 0:  # never padded: blocked layouts have no negative strides
            box, loop = box.moved(loop, loop.count - 1, ()), loop.every(-1, loop.count)
        if loop.count + loop.padding > 1:
            forward.append(loop)
    loops: list[Loop] = []
    for loop in sorted(forward, key=BY_TARGET_STEP):
        if loops and not loops[-1].padding:
            count, old, new, _, channel = loops[-1]
            follows = (loop.source_step, loop.target_step) == (count * old, count * new)
            if follows and loop.channel_step == count * channel:
                loops[-1] = Loop(count * loop.count, old, new, count * loop.padding, channel)
                continue
        loops.append(loop)
    return Box(box.source, box.target, tuple(loops), box.blank, box.channel)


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


def _cover(start: int, stop: int, read: _Radix, write: _Radix, channel: int = 0) -> list[Box]:
    """Return boxes that visit the indices `start` to `stop` of one axis, the last index last."""
    if len(read) == len(write) == 1 and stop - start > 1:  # most axes have no blocks
        (_, old), (_, new) = *read, *write
        loop = Loop(stop - start, old, new, 0, channel)
        return [Box(start * old, start * new, (loop,), False, start * channel)]
    # Both layouts repeat with this period, even where their blocks do not divide each other.
    period = math.lcm(read[-1][0], write[-1][0])
    repeats = (stop - start) // period
    boxes = []
    if repeats:
        again = Loop(repeats, _offset(period, read), _offset(period, write), 0, period * channel)
        for box in _walk(start, start + period, read, write, channel):
            boxes.append(box._replace(loops=(*box.loops, again)) if repeats > 1 else box)
    return boxes + list(_walk(start + repeats * period, stop, read, write, channel))


def _walk(index: int, stop: int, read: _Radix, write: _Radix, channel: int) -> Iterator[Box]:
    """Cover a range with the largest box that fits at its start, again and again."""
    while index < stop:
        span, loops = 1, []
        while True:
            count = min(_repeats(index, stop, span, read), _repeats(index, stop, span, write))
            if count < 2:
                break
            loops.append(Loop(count, _offset(span, read), _offset(span, write), 0, span * channel))
            span *= count
        yield Box(_offset(index, read), _offset(index, write), tuple(loops), False, index * channel)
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
        source, target, loops, blank, channel = start
        for piece in pieces:
            source += piece.source
            target += piece.target
            loops += piece.loops
            channel += piece.channel
        yield simplify(Box(source, target, loops, blank, channel))
