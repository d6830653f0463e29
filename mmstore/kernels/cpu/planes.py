"""The kernels of the block codec: byte planes, nibbles, sparse changes and samples.

Each function in `KERNELS` takes an element width in bytes and a `Transform`, and returns a kernel
to compile. A kernel's annotations give its signature: an `Array` is flat and of bytes, and `Planes`
is a tuple of one such array for each byte of an element. The caller sees to the arrays' lengths.
No index depends on an array's values without a check, so a race gives wrong bytes at worst.
"""

from collections.abc import Callable
from typing import Any, TypeAlias

from llvmlite import ir
from numba import uintp
from numba.core import cgutils

from mmstore.kernels.cpu.intrinsics import (
    I8,
    I64,
    Builder,
    Value,
    address,
    emit_prefetch,
    entry,
    inlined,
    operation,
    reserve,
    set_entry,
)
from mmstore.kernels.cpu.program import LINE
from mmstore.kernels.cpu.vectors import store, vector_of
from mmstore.kernels.transforms import ESCAPE, RUN, SAMPLE, SKIP, SPAN, Transform
from mmstore.layout.dtypes import Array

Planes: TypeAlias = tuple[Array, ...]
Pair: TypeAlias = tuple[int, int]
Kernel: TypeAlias = Callable[..., Any]

_STEPS = int(Transform.STEPS)  # Numba takes only a plain integer as a constant
_LANES = 64  # elements that are handled at once, so that a word has a bit for each
_BATCH = 1024  # elements whose changes are listed at once, and gathered from the nearest cache
_AHEAD = 2048  # bytes to prefetch, since the hardware stops at the end of each page
_DATA = 4  # the place of the pointer in Numba's structure for an array
_ANCHOR = 0xA5  # any byte would do that is no common exponent
_SLOTS = 4096  # of the table in which `repeats` remembers what it saw


def _load(b: Builder, at: Value, width: int, lanes: int) -> Value:
    return b.load(b.inttoptr(at, vector_of(width, lanes).as_pointer()), align=1)


def _all(like: Value, number: int) -> Value:
    return like.type([number] * like.type.count)


def _splat(b: Builder, byte: Value, lanes: int) -> Value:
    first = b.insert_element(vector_of(1, lanes)(None), b.trunc(byte, I8), I64(0))
    return b.shuffle_vector(first, first, vector_of(4, lanes)(None))


def _bits(b: Builder, flags: Value) -> Value:
    """Return a word with a bit for each flag."""
    return b.zext(b.bitcast(flags, ir.IntType(flags.type.count)), I64)


def _element(b: Builder, array: Value, index: Value, width: int = 1) -> Value:
    start = b.ptrtoint(b.extract_value(array, _DATA), I64)
    return b.add(start, b.mul(index, I64(width)))


def _rotate_top(b: Builder, words: Value, left: int) -> Value:
    """Rotate the top 16 bits of each word."""
    count = words.type.element.width // 16
    halves = b.bitcast(words, vector_of(2, count * words.type.count))
    turned = b.or_(b.shl(halves, _all(halves, left)), b.lshr(halves, _all(halves, 16 - left)))
    is_top = [k % count == count - 1 for k in range(halves.type.count)]
    flags = ir.VectorType(ir.IntType(1), len(is_top))(is_top)
    return b.bitcast(b.select(flags, turned, halves), words.type)


@operation
def _split(
    b: Builder,
    width: int,
    transform: int,
    lanes: int,
    new: Value,
    old: Value,
    index: Value,
    planes: Value,
    place: Value,
) -> None:
    """Transform `lanes` elements from `index` on, and write their bytes at `place` in `planes`."""
    words = _load(b, _element(b, new, index, width), width, lanes)
    if transform == Transform.FLOATS:
        words = _rotate_top(b, words, 1)
    elif transform != Transform.NONE:
        if transform == Transform.STEPS:
            words = b.sub(words, _load(b, _element(b, old, index, width), width, lanes))
        words = b.xor(b.shl(words, _all(words, 1)), b.ashr(words, _all(words, 8 * width - 1)))
    for k in range(width):
        plane = b.trunc(b.lshr(words, _all(words, 8 * k)), vector_of(1, lanes))
        store(b, plane, _element(b, b.extract_value(planes, k), place))


@operation
def _join(
    b: Builder,
    width: int,
    transform: int,
    lanes: int,
    planes: Value,
    place: Value,
    out: Value,
    index: Value,
) -> None:
    """Undo `_split`. For steps, `out` holds the old elements."""
    words = vector_of(width, lanes)(None)
    for k in range(width):
        plane = _load(b, _element(b, b.extract_value(planes, k), place), 1, lanes)
        words = b.or_(words, b.shl(b.zext(plane, words.type), _all(words, 8 * k)))
    target = _element(b, out, index, width)
    if transform == Transform.FLOATS:
        words = _rotate_top(b, words, 15)
    elif transform != Transform.NONE:
        sign = b.sub(_all(words, 0), b.and_(words, _all(words, 1)))
        words = b.xor(b.lshr(words, _all(words, 1)), sign)
        if transform == Transform.STEPS:
            words = b.add(words, _load(b, target, width, lanes))
    store(b, words, target)


@operation
def _prefetch(b: Builder, width: int, array: Value, index: Value) -> None:
    """Start loading `_LANES` elements, some way past `index`."""
    for line in range(width):
        emit_prefetch(b, b.add(_element(b, array, index, width), I64(_AHEAD + LINE * line)), 3)


@operation
def _differ(b: Builder, width: int, lanes: int, new: Value, old: Value, index: Value) -> Value:
    """Return a bit for each of `lanes` elements, which is set if it has changed."""
    pair = [_load(b, _element(b, array, index, width), width, lanes) for array in (new, old)]
    return _bits(b, b.icmp_unsigned("!=", *pair))


@operation
def _pack(b: Builder, plane: Value, index: Value, bias: Value, nibbles: Value) -> Value:
    """Write the nibbles of `_LANES` bytes, and return a bit for each that is an escape."""
    values = b.sub(_load(b, _element(b, plane, index), 1, _LANES), _splat(b, bias, _LANES))
    escaped = b.icmp_unsigned(">=", values, _all(values, SPAN))
    pairs = b.bitcast(b.select(escaped, _all(values, ESCAPE), values), vector_of(2, _LANES // 2))
    packed = b.trunc(b.or_(pairs, b.lshr(pairs, _all(pairs, 4))), vector_of(1, _LANES // 2))
    store(b, packed, _element(b, nibbles, b.lshr(index, I64(1))))
    return _bits(b, escaped)


@operation
def _unpack(b: Builder, nibbles: Value, index: Value, bias: Value, plane: Value) -> Value:
    """Undo `_pack` but for the escapes, and return a bit for each of those."""
    packed = _load(b, _element(b, nibbles, b.lshr(index, I64(1))), 1, _LANES // 2)
    pairs = b.zext(packed, vector_of(2, _LANES // 2))
    pairs = b.and_(b.or_(pairs, b.shl(pairs, _all(pairs, 4))), _all(pairs, 0x0F0F))
    values = b.bitcast(pairs, vector_of(1, _LANES))
    store(b, b.add(values, _splat(b, bias, _LANES)), _element(b, plane, index))
    return _bits(b, b.icmp_unsigned("==", values, _all(values, ESCAPE)))


@operation
def _anchors(b: Builder, data: Value, index: Value) -> Value:
    """Return a bit for each of `_LANES` bytes, set for about one in 1,024 by the bytes near it."""
    here, near = (_load(b, _element(b, data, b.add(index, I64(k))), 1, _LANES) for k in (0, 8))
    wrong = b.or_(b.xor(here, _all(here, _ANCHOR)), b.and_(near, _all(near, 0x18)))
    return _bits(b, b.icmp_unsigned("==", wrong, _all(wrong, 0)))


@operation
def _fingerprint(b: Builder, data: Value, index: Value) -> Value:
    """Return a hash of 16 bytes, whose high bits are the best."""
    mixed = I64(0)
    for k in (0, 8):
        word = b.bitcast(_load(b, _element(b, data, b.add(index, I64(k))), 8, 1), I64)
        mixed = b.mul(b.xor(mixed, word), I64(0x2545F4914F6CDD1D))
    return mixed


@operation
def _lowest(b: Builder, mask: Value) -> Value:
    """Return the place of the lowest set bit, or 64."""
    return b.cttz(mask, cgutils.false_bit)


@operation
def _population(b: Builder, mask: Value) -> Value:
    """Return the number of set bits."""
    return b.ctpop(mask)


@inlined
def _run_start(run: int, count: int) -> int:
    """Return where a run of a sample starts: in its own share, but not in step with any rows."""
    share = count // (SAMPLE // RUN)
    return run * share + (run * 40503 + 7919) % (share - RUN + 1)


@inlined
def _list_bits(mask: int, start: int, indices: int, found: int) -> int:
    """Add the places of set bits to a list, and return its length. Up to four more are junk."""
    total: int = found + _population(mask)
    while True:
        # Four at a time, set or not, since a branch on each bit would be mispredicted.
        for k in range(4):
            set_entry(indices, found + k, start + _lowest(mask))
            mask &= mask - 1
        found += 4
        if not mask:
            return total


def _splitter(width: int, transform: int) -> Kernel:
    def split(new: Array, old: Array, planes: Planes) -> None:
        """Write the byte planes of the transformed elements."""
        count = len(new) // width
        whole = count - count % _LANES
        for index in range(0, whole, _LANES):
            _prefetch(width, new, index)
            _split(width, transform, _LANES, new, old, index, planes, index)
        for index in range(whole, count):
            _split(width, transform, 1, new, old, index, planes, index)

    return split


def _sampler(width: int, transform: int) -> Kernel:
    def sample(new: Array, old: Array, planes: Planes) -> None:
        """Like `split`, for `SAMPLE` elements of more than that many."""
        for run in range(SAMPLE // RUN):
            index = _run_start(run, len(new) // width)
            _split(width, transform, RUN, new, old, index, planes, run * RUN)

    return sample


def _joiner(width: int, transform: int) -> Kernel:
    def join(planes: Planes, out: Array) -> None:
        """Undo `split`."""
        count = len(out) // width
        whole = count - count % _LANES
        for index in range(0, whole, _LANES):
            _prefetch(width, out, index)
            _join(width, transform, _LANES, planes, index, out, index)
        for index in range(whole, count):
            _join(width, transform, 1, planes, index, out, index)

    return join


def _gatherer(width: int, _: int) -> Kernel:
    def gather(new: Array, old: Array, patient: int, gaps: Array, planes: Planes) -> Pair:
        """Write the gaps and the steps of the changed elements, and return the count of each.

        Unless `patient`, give up with counts of -1 once over a quarter are seen to have changed.
        """
        count, indices = len(new) // width, reserve(8 * (_BATCH + 4))
        used = place = after = 0
        for first in range(0, count, _BATCH):
            end, found = min(first + _BATCH, count), 0
            for start in range(first, end - _LANES + 1, _LANES):
                _prefetch(width, new, start)
                _prefetch(width, old, start)
                found = _list_bits(_differ(width, _LANES, new, old, start), start, indices, found)
            for index in range(end - end % _LANES, end):
                found = _list_bits(_differ(width, 1, new, old, index), index, indices, found)
            if not patient and 4 * (place + found) > min(end + 4 * _BATCH, count):
                return -1, -1
            for k in range(found):
                index = entry(indices, k)
                _split(width, _STEPS, 1, new, old, index, planes, place)
                gap = index - after
                while gap >= SKIP:
                    gaps[uintp(used)] = SKIP
                    used, gap = used + 1, gap - SKIP
                gaps[uintp(used)] = gap
                used, place, after = used + 1, place + 1, index + 1
        return used, place

    return gather


def _patcher(width: int, _: int) -> Kernel:
    def patch(gaps: Array, planes: Planes, out: Array) -> bool:
        """Undo `gather`. Write nothing, and return false, if the gaps do not fit the rest."""
        count, changed = len(out) // width, len(planes[0])
        span = skips = 0
        for k in range(len(gaps)):
            span += gaps[k]
            skips += gaps[k] == SKIP
        if len(gaps) - skips != changed or span + changed > count:
            return False
        index = place = 0
        for k in range(len(gaps)):
            gap = gaps[uintp(k)]
            index += gap
            if gap != SKIP:
                if index >= count or place >= changed:  # another thread has changed the gaps
                    return False
                _join(width, _STEPS, 1, planes, place, out, index)
                index, place = index + 1, place + 1
        return True

    return patch


def pack(plane: Array, bias: int, nibbles: Array, escapes: Array) -> int:
    """Write a nibble for each byte. Return the number of escapes, or -1 if they do not fit."""
    whole, used = len(plane) - len(plane) % _LANES, 0
    for start in range(0, whole, _LANES):
        mask = _pack(plane, start, bias, nibbles)
        while mask:
            if used == len(escapes):
                return -1
            escapes[used] = plane[start + _lowest(mask)]
            used, mask = used + 1, mask & mask - 1
    for index in range(whole, len(plane)):
        value = (plane[index] - bias) & 0xFF
        value = value if value < SPAN else ESCAPE
        nibbles[index >> 1] = nibbles[index >> 1] | value << 4 if index & 1 else value
        if value == ESCAPE:
            if used == len(escapes):
                return -1
            escapes[used] = plane[index]
            used += 1
    return used


def unpack(nibbles: Array, bias: int, escapes: Array, plane: Array) -> bool:
    """Undo `pack`. Return whether there were as many escapes as the nibbles call for."""
    whole, used = len(plane) - len(plane) % _LANES, 0
    for start in range(0, whole, _LANES):
        mask = _unpack(nibbles, start, bias, plane)
        while mask:
            if used == len(escapes):
                return False
            plane[start + _lowest(mask)] = escapes[used]
            used, mask = used + 1, mask & mask - 1
    for index in range(whole, len(plane)):
        value = nibbles[index >> 1] >> 4 * (index & 1) & 0xF
        plane[index] = value + bias
        if value == ESCAPE:
            if used == len(escapes):
                return False
            plane[index] = escapes[used]
            used += 1
    return used == len(escapes)


def survey(plane: Array, weights: Array, zeros: int) -> tuple[int, int, int, int, int, int]:
    """Describe a sample of `plane` by its histogram, from which `zeros` zeros are left out.

    `weights` is a table of words. Returns the size of the sample, the sum of the weights of the
    counts, the number of values seen, the highest count, and the start and the count of the
    fullest range of `SPAN` values.
    """
    counts = reserve(8 * 256)
    for value in range(256):
        set_entry(counts, value, 0)
    size = min(len(plane), SAMPLE)
    for run in range((size + RUN - 1) // RUN):
        start = _run_start(run, len(plane)) if len(plane) > SAMPLE else run * RUN
        for index in range(start, min(start + RUN, len(plane))):
            value = plane[uintp(index)] + 0
            set_entry(counts, value, entry(counts, value) + 1)
    zeros = min(zeros, entry(counts, 0))
    set_entry(counts, 0, entry(counts, 0) - zeros)
    weight = seen = most = bias = fullest = inside = 0
    for value in range(256 + SPAN - 1):
        inside += entry(counts, value & 0xFF)
        if value >= SPAN:
            inside -= entry(counts, value - SPAN)
        if value >= SPAN - 1 and inside > fullest:
            bias, fullest = value - SPAN + 1, inside
    for value in range(256):
        count = entry(counts, value)
        weight += entry(address(weights), count)
        seen, most = seen + (count > 0), max(most, count)
    return size - zeros, weight, seen, most, bias, fullest


def is_constant(plane: Array) -> bool:
    """Return whether all the bytes are the same."""
    first, others = plane[0], 0
    for index in range(len(plane)):
        others |= plane[index] ^ first
    return others == 0


def repeats(data: Array) -> tuple[int, int]:
    """Look at places that their content chooses. Count them, and those that were seen before."""
    table = reserve(8 * _SLOTS)
    for slot in range(_SLOTS):
        set_entry(table, slot, 0)
    places = again = 0
    for start in range(0, len(data) - _LANES - 16, _LANES):
        mask = _anchors(data, start)
        if mask:
            mark = _fingerprint(data, start + _lowest(mask))
            slot = mark >> 48 & _SLOTS - 1
            places, again = places + 1, again + (entry(table, slot) == mark)
            set_entry(table, slot, mark)
    return places, again


KERNELS: dict[str, Callable[[int, int], Kernel]] = {
    "split": _splitter,
    "sample": _sampler,
    "join": _joiner,
    "gather": _gatherer,
    "patch": _patcher,
    "pack": lambda *_: pack,
    "unpack": lambda *_: unpack,
    "survey": lambda *_: survey,
    "is_constant": lambda *_: is_constant,
    "repeats": lambda *_: repeats,
}
BRIEF = ("sample", "survey")  # these take less time than it does to win the GIL back
