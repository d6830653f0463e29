"""Code one block of a tensor losslessly, alone or as its changes from a base.

A block decodes to 1 to `BLOCK` bytes, a length that is known from outside it. Integers are
little-endian and unsigned. The first byte is the kind, and the fields follow with no padding:

    0 RAW     the bytes
    1 SAME    checksum                        the base as it is
    2 PLANES  width, planes                   the words are the elements
    3 FLOATS  width, planes                   rotate each word's top 16 bits right by 1; width > 1
    4 DENSE   checksum, width, planes         each word is a step for its element of the base
    5 SPARSE  checksum, width, gaps, planes   each word is a step for an element that `gaps` picks
    6 SIGNED  width, planes                   each word is a step from zero

- `checksum` is the XXH3-64 of the base's bytes for this block: 8 bytes, most significant first.
- `width` is one byte: 1, 2, 4 or 8. It divides the length into `n` elements of that many bytes.
- `planes` is `width` streams of equal count. Stream `k` has byte `k` of every word. The count is
  `n`, but in SPARSE it is the number of elements picked.
- A step `z` adds `(z >> 1) ^ -(z & 1)` to an element as an integer, and wraps around.
- `gaps` is a stream of at most `n` bytes. From element 0 on, a byte `g` passes over `g` elements,
  and then picks the next one unless `g` is 255. Together they may not go past the `n` elements.

A stream gives `count` bytes. It starts with one byte for its method and three for `count`:

    0 STORED   the bytes
    1 FILL     one byte, to be repeated
    2 ZSTD     a size in 4 bytes, and a Zstandard frame of that size. It has no dictionary and a
               window of at most 1 MiB, and states `count`, which is not 0, as its content size.
    3 NIBBLES  one byte `bias`, and the streams `pairs` and `escapes`, which are not NIBBLES.
               `pairs` has `(count + 1) // 2` bytes, each of two nibbles, the low one first. Each
               of the first `count` nibbles gives `(nibble + bias) % 256`, but 15 gives the next
               byte of `escapes`, all of which must be used.

A block ends with its last field. Every function here is thread-safe and reentrant.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import numpy as np
import xxhash

from mmstore.kernels.streams import NOISE, WORD, BlockError, Streams, kernel, number, survey, take
from mmstore.kernels.transforms import SAMPLE, Transform
from mmstore.layout.dtypes import Array, DType

__all__ = ["BLOCK", "OVERHEAD", "BlockError", "base_checksum", "decode", "encode", "is_unchanged"]

BLOCK = 1 << 20  # the most bytes that a block decodes to
OVERHEAD = 64  # a coded block is at most this much longer than its bytes

RAW, SAME, PLANES, FLOATS, DENSE, SPARSE, SIGNED = range(7)
_TRANSFORMS = {
    PLANES: Transform.NONE,
    FLOATS: Transform.FLOATS,
    DENSE: Transform.STEPS,
    SIGNED: Transform.SIGNED,
}
_BASED = (SAME, DENSE, SPARSE)
_WIDTHS = (1, 2, 4, 8)
_AFTER_CHECKSUM = 9
_TINY = 128  # bytes; coding a block this small saves less than its call costs
_WORTH_A_BASE = 0.95  # of the size without one
_FEW = 0.25  # with a smaller share of its elements changed, a delta is always SPARSE
_MOST_IDLE = 32  # workspaces

_Result = TypeVar("_Result")


class _Workspace:
    """Scratch memory and zstd contexts. Only the pages that are used take memory."""

    def __init__(self) -> None:
        self.streams = Streams(BLOCK)
        self.planes, self.gaps, self.rival = (
            np.empty(BLOCK + OVERHEAD, np.uint8) for _ in range(3)
        )
        self.sample = np.empty(SAMPLE * max(_WIDTHS), np.uint8)


# `pop` and `append` are atomic, so no lock is held when a signal or a fork comes.
_idle: list[_Workspace] = []


def encode(new: Array, old: Array | None, dtype: DType, out: Array, *, quick: bool = False) -> int:
    """Write the coded block for `new` at the start of `out`, and return its length.

    All three are flat arrays of bytes. `old` is the base, if there is one, and `out` has room for
    `len(new) + OVERHEAD`. `dtype` is a hint, which changes only the size of the result. A `quick`
    block is SAME, SPARSE or RAW, and so is read at nearly the speed of a copy.

    >>> new, out = np.zeros(4096, np.uint8), np.empty(4096 + OVERHEAD, np.uint8)
    >>> encode(new, None, np.dtype("float16"), out), encode(new, new, np.dtype("float16"), out)
    (7, 9)
    """
    size = len(new)
    _require(new, 1, BLOCK)
    _require(out, size + OVERHEAD, math.inf, writable=True)
    if old is not None:
        _require(old, size, size)
        # With a workspace at hand the kernels are loaded, and theirs is the faster comparison.
        if (size <= _TINY or not _idle) and np.array_equal(new, old):
            return _start(SAME, old, out)
    is_raw = size <= _TINY or (quick and old is None)
    length = size + 1 if is_raw else _with_workspace(_encode, new, old, dtype, out, quick)
    if length > size:
        out[0], out[1 : size + 1] = RAW, new
    return min(length, size + 1)


def base_checksum(coded: Array) -> bytes | None:
    """Return the XXH3-64 digest of the base that a block needs, or None if it needs none."""
    return take(coded, 1, 8).tobytes() if _kind(coded) in _BASED else None


def is_unchanged(coded: Array) -> bool:
    """Return whether a block is its base, so that `decode` would write nothing."""
    return len(coded) == _AFTER_CHECKSUM and _kind(coded) == SAME


def decode(coded: Array, out: Array) -> None:
    """Decode a block into `out`, which has its length, and holds its base if it needs one.

    Raises `BlockError`, with `out` untouched, if the block is malformed.
    """
    _require(coded, 0, math.inf)
    _require(out, 1, BLOCK, writable=True)
    kind = _kind(coded)
    if kind == RAW:
        _require_end(coded, 1 + len(out))
        out[:] = coded[1:]
    elif kind == SAME:
        _require_end(coded, _AFTER_CHECKSUM)
    else:
        _with_workspace(_decode, kind, coded, out)


def _require(array: Array, least: int, most: float, writable: bool = False) -> None:
    """Check what the kernels take on trust."""
    if array.dtype.char != "B" or array.ndim != 1 or not array.flags.c_contiguous:
        raise ValueError("the codec takes flat, contiguous arrays of uint8")
    if not least <= len(array) <= most:
        raise ValueError(f"the codec needs {least:,} to {most:,} bytes, and got {len(array):,}")
    if writable and not array.flags.writeable:
        raise ValueError("the codec's output is read-only")


def _with_workspace(work: Callable[..., _Result], *arguments: object) -> _Result:
    try:
        space = _idle.pop()
    except IndexError:
        space = _Workspace()
    result = work(space, *arguments)  # after an error, its contexts are not to be trusted
    if len(_idle) < _MOST_IDLE:
        _idle.append(space)
    return result


def _kind(coded: Array) -> int:
    kind = number(coded, 0)
    if kind > SIGNED:
        raise BlockError(f"the block is of the unknown kind {kind}")
    return kind


def _require_end(coded: Array, end: int) -> None:
    if len(coded) != end:
        raise BlockError(f"the block has {len(coded):,} bytes, where {end:,} belong")


def _decode(space: _Workspace, kind: int, coded: Array, out: Array) -> None:
    at = _AFTER_CHECKSUM if kind in _BASED else 1
    width, at = number(coded, at), at + 1
    if width not in _WIDTHS or len(out) % width or (kind == FLOATS and width == 1):
        raise BlockError(f"a block of {len(out):,} bytes cannot have elements of {width}")
    count = len(out) // width
    if kind == SPARSE:
        gaps, at = space.streams.read(coded, at, space.gaps[:count])
    planes = []
    for room in _planes(space.planes, width, count):
        plane, at = space.streams.read(coded, at, room)
        planes.append(plane)
    _require_end(coded, at)
    if {len(plane) for plane in planes} != {len(planes[0]) if kind == SPARSE else count}:
        raise BlockError("a byte plane has the wrong length")
    if kind != SPARSE:
        kernel("join", width, _TRANSFORMS[kind])(tuple(planes), out)
    elif not kernel("patch", width)(gaps, tuple(planes), out):
        raise BlockError("the gaps between the changes do not fit the block")


def _planes(memory: Array, width: int, count: int, spacing: int = 0) -> tuple[Array, ...]:
    """Cut `width` planes of `count` bytes from `memory`, with `spacing` bytes before each."""
    step = spacing + count
    return tuple([memory[k * step + spacing : (k + 1) * step] for k in range(width)])


class _Block(NamedTuple):
    """A block to encode."""

    space: _Workspace
    new: Array
    width: int
    kind: int  # that it has if it is coded whole

    @property
    def elements(self) -> int:
        return len(self.new) // self.width


def _encode(
    space: _Workspace, new: Array, old: Array | None, dtype: DType, out: Array, quick: bool
) -> int:
    """Write the smallest block but for RAW. Only where estimates leave doubt are two coded."""
    width = math.gcd(dtype.itemsize // (2 if dtype.kind == "c" else 1), len(new), 8)
    block = _Block(space, new, width, _whole_kind(new, dtype, width))
    if old is None:
        return _whole(block, _estimate_weights(block), out)
    changes, share = _gather(block, old, patient=False), 0.0
    if not changes and (share := _changed_share(block, old)) < _FEW:  # only its start is dense
        changes = _gather(block, old, patient=True)
    if changes:
        if not len(changes[0]):
            return _start(SAME, old, out)
        length = _sparse(block, old, changes, out)
        # The fast path: bytes as varied as these would not shrink nearly so far by themselves.
        if quick or (length < len(new) / 16 and survey(new).bits > 4):
            return length
        estimate = _estimate_weights(block)
    elif quick:
        return len(new) + 1
    else:
        estimate = _estimate_weights(block)
        kind, delta_estimate = _choose_delta(block, old, share)
        if estimate and delta_estimate > estimate:
            return _whole(block, estimate, out)
        if kind == SPARSE:
            length = _sparse(block, old, _gather(block, old, patient=True), out)
        else:
            planes, at = _split(block, DENSE, old, out)
            length = _write(block, planes, out, at, matches=not estimate)
    if length < estimate / 4 or (length < 0.85 * estimate and not _has_repeats(new)):
        return length
    whole = _whole(block, estimate, space.rival)
    if length < _WORTH_A_BASE * min(whole, len(new)):
        return length
    out[:whole] = space.rival[:whole]
    return whole


def _whole_kind(new: Array, dtype: DType, width: int) -> int:
    if width == 1:
        return PLANES
    if dtype.kind in "fc" or dtype.type.__name__ == "bfloat16":
        return FLOATS
    # A small negative number would repeat its sign in every plane.
    tops = new[width - 1 :: width * (len(new) // width // SAMPLE | 1)]
    return SIGNED if dtype.kind == "i" and tops.max() == 0xFF else PLANES


def _sample(block: _Block, kind: int, old: Array) -> tuple[Array, ...]:
    """Return the planes of up to `SAMPLE` elements, as a block of `kind` would have them."""
    planes = _planes(block.space.sample, block.width, min(block.elements, SAMPLE))
    name = "sample" if block.elements > SAMPLE else "split"
    kernel(name, block.width, _TRANSFORMS[kind])(block.new, old, planes)
    return planes


def _estimate_weights(block: _Block) -> float:
    """Return the likely size of floats whose low bits are noise, or 0 for any other block."""
    if block.kind != FLOATS:
        return 0
    bits = [survey(plane).bits for plane in _sample(block, FLOATS, block.new)]
    return sum(bits) * block.elements / 8 if max(bits) > NOISE - 0.3 else 0


def _has_repeats(data: Array) -> bool:
    """Return whether `data` has repeats, or is too unlike noise for the kernel to tell."""
    places, again = kernel("repeats")(data)
    return bool(again * 32 > places or places * 8192 < len(data) - 32768)


def _changed_share(block: _Block, old: Array) -> float:
    """Return the share of a sample of the elements that has changed."""
    steps = functools.reduce(np.bitwise_or, _sample(block, DENSE, old))
    return int(np.count_nonzero(steps)) / len(steps)


def _choose_delta(block: _Block, old: Array, share: float) -> tuple[int, float]:
    """Return SPARSE or DENSE, and its likely size, for a block of which `share` has changed."""
    planes = _sample(block, DENSE, old)
    zeros = round((1 - share) * len(planes[0]))
    dense = sum(survey(plane).bits for plane in planes)
    if share > 0.99:
        return DENSE, dense * block.elements / 8
    gap = max(1, -math.log2(share) - math.log2(1 - share) * (1 - share) / share)
    sparse = share * (gap + sum(survey(plane, zeros).bits for plane in planes))
    kind = SPARSE if sparse < 0.98 * dense else DENSE  # which is the faster
    return kind, min(sparse, dense) * block.elements / 8


def _start(kind: int, old: Array, out: Array) -> int:
    """Write the kind, and the checksum if it has one. Return their length."""
    out[0] = kind
    if kind not in _BASED:
        return 1
    out.data[1:_AFTER_CHECKSUM] = xxhash.xxh3_64_digest(old.data)
    return _AFTER_CHECKSUM


def _whole(block: _Block, estimate: float, out: Array) -> int:
    """Write a block that needs no base."""
    planes, at = _split(block, block.kind, block.new, out)
    matches = not estimate or _has_repeats(planes[-2])  # the high bits of the mantissa
    length = _write(block, planes, out, at, matches=matches)
    if matches and block.width > 1:
        # A short repeat, such as a phrase of tokens, is too short to match in any one plane.
        data, rival = block.space.planes[: len(block.new)], block.space.gaps
        data[:] = block.new
        end = block.space.streams.write(data, rival, 0, matches=True)
        if 2 + end < length:
            out[0], out[1], out[2 : 2 + end] = PLANES, 1, rival[:end]
            return 2 + end
    return length


def _split(block: _Block, kind: int, old: Array, out: Array) -> tuple[Sequence[Array], int]:
    """Start a block with a word for every element. Return its planes, and where they go."""
    at = _start(kind, old, out) + 1
    out[at - 1] = block.width
    # Each plane is put where it would be stored, so the low ones, which are noise, never move.
    planes = _planes(out[at:], block.width, block.elements, WORD.size)
    kernel("split", block.width, _TRANSFORMS[kind])(block.new, old, planes)
    return planes, at


def _write(
    block: _Block, streams: Sequence[Array], out: Array, at: int, *, matches: bool = False
) -> int:
    """End a block with `streams`, and return its length, or one that loses if it may not fit."""
    room = len(block.new) + OVERHEAD
    for data in streams:
        if at + WORD.size + len(data) > room:
            return room
        at = block.space.streams.write(data, out, at, matches=matches)
    return at


def _gather(block: _Block, old: Array, *, patient: bool) -> list[Array]:
    """Return the streams of a SPARSE block, or none if it has many changes and not `patient`."""
    gaps, planes = block.space.gaps, _planes(block.space.planes, block.width, block.elements)
    used, changed = kernel("gather", block.width)(block.new, old, patient, gaps, planes)
    return [] if used < 0 else [gaps[:used], *[plane[:changed] for plane in planes]]


def _sparse(block: _Block, old: Array, changes: list[Array], out: Array) -> int:
    at = _start(SPARSE, old, out)
    out[at] = block.width
    return _write(block, changes, out, at + 1)
