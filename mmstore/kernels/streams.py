"""The streams of bytes inside a coded block, whose layout `codec` specifies."""

import functools
import math
import struct
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from mmstore.kernels.transforms import SAMPLE
from mmstore.kernels.zstd import WINDOW_LOG, FrameError, Zstd, new_zstd, parse_frame
from mmstore.layout.dtypes import Array

STORED, FILL, ZSTD, NIBBLES = range(4)
BYTE, WORD = struct.Struct("B"), struct.Struct("<I")
NOISE = 7.8  # bits in a byte, above which entropy coding is not worth its time

_FEWEST_CODED = 32  # bytes; the headers of a frame would eat the gain on fewer
_FRAME_COST = 64  # bytes of headers and tables, roughly
_FEWEST_PACKED = 512  # bytes; the larger Huffman table of pairs would eat the gain on fewer
_UNIT = 1 << 16  # of the fixed-point logarithms, which make the same choices on every machine


class BlockError(ValueError):
    """A coded block breaks the rules of its format. The message is only the cause."""


class Survey(NamedTuple):
    """What a sample shows of a stream."""

    bits: float  # the entropy of a byte
    commonest: float  # the share of the commonest value
    bias: int  # the best for nibbles
    escapes: float  # the share of bytes that nibbles would not hold


@functools.cache
def kernel(name: str, width: int = 1, transform: int = 0) -> Callable[..., Any]:
    """Return one of the kernels in `cpu.planes`."""
    from mmstore.kernels.cpu.compiler import codec_kernel  # a plain load does without that package

    return codec_kernel(name, width, transform)


def survey(data: Array, zeros: int = 0) -> Survey:
    """Describe `data` by a sample, from which `zeros` zeros are left out."""
    weights, table = _weights()
    size, weight, seen, most, bias, inside = kernel("survey")(data, table, zeros)
    if not size:
        return Survey(0, 1, 0, 0)
    # A sample looks more orderly than its source, by about 0.72 bits for each value in it.
    bits = ((weights[size] - weight) / _UNIT + 0.72 * (seen - 1)) / size
    return Survey(bits, most / size, bias, 1 - inside / size)


@functools.cache
def _weights() -> tuple[list[int], Array]:
    weights = [round(n * math.log2(n or 1) * _UNIT) for n in range(SAMPLE + 1)]
    return weights, np.array(weights, np.int64).view(np.uint8)


class Streams:
    """Writes and reads streams of up to `limit` bytes, for one caller at a time."""

    def __init__(self, limit: int) -> None:
        self._nibbles = np.empty((limit + 1) // 2, np.uint8)
        self._escapes, self._frame = np.empty(limit, np.uint8), np.empty(limit, np.uint8)
        self._zstd: Zstd | None = None

    def write(self, data: Array, out: Array, at: int, *, matches: bool = False) -> int:
        """Write a stream at `at`, and return its end, at most `WORD.size + len(data)` further.

        `data` may lie in `out`, where it would be stored or later. No other thread may change it,
        since zstd reads it twice. With `matches`, repeats are sought whatever a sample shows.
        """
        count = len(data)
        seen = survey(data)
        if count > 1 and seen.commonest == 1 and kernel("is_constant")(data):
            out[at + WORD.size] = data[0]
            return _header(out, at, FILL, count) + 1
        if count < _FEWEST_CODED or (seen.bits > NOISE and not matches):
            return _emit(data, None, out, at)
        # Pairs halve the work of the Huffman coder, and lose less to its whole bits.
        packs = count >= _FEWEST_PACKED and seen.escapes < 1 / 8
        # A Huffman code takes a bit for each symbol at least, so runs must be found as matches.
        if matches or seen.commonest > 0.9:
            frame = self._compress(data, matches=True)
            # Where there is nothing to find, chance matches cost more than they save.
            plain = max(seen.bits, 0.5 if packs else 1) * count / 8
            if frame is None or len(frame) < 1.03 * plain + _FRAME_COST:
                return _emit(data, frame, out, at)
        if packs:
            nibbles, escapes = self._nibbles[: (count + 1) // 2], self._escapes[: count // 4]
            used = kernel("pack")(data, seen.bias, nibbles, escapes)
            if used >= 0:
                at = _header(out, at, NIBBLES, count)
                out[at] = seen.bias
                at = _emit(nibbles, self._compress(nibbles), out, at + 1)
                data = escapes[:used]
        return _emit(data, self._compress(data), out, at)

    def _compress(self, data: Array, *, matches: bool = False) -> Array | None:
        """Return a frame that lasts until the next call, or None if it would save nothing."""
        if len(data) < _FEWEST_CODED:
            return None
        return self._contexts().compress(data, self._frame[: len(data) - WORD.size], matches)

    def read(self, coded: Array, at: int, room: Array, nested: bool = False) -> tuple[Array, int]:
        """Return the bytes of the stream at `at`, which lie in `coded` or `room`, and its end."""
        header = number(coded, at, WORD)
        count, method, at = header >> 8, header & 0xFF, at + WORD.size
        if count > len(room):
            raise BlockError(f"a stream has {count:,} bytes, where at most {len(room):,} belong")
        if method == STORED:
            return take(coded, at, count), at + count
        data = room[:count]
        if method == FILL:
            data.fill(number(coded, at))
            return data, at + 1
        if method == ZSTD:
            size = number(coded, at, WORD)
            self._decompress(take(coded, at + WORD.size, size).data, data)
            return data, at + WORD.size + size
        if method != NIBBLES or nested:
            raise BlockError(f"a stream has the method {method}, which is not valid there")
        bias, pairs = number(coded, at), (count + 1) // 2
        nibbles, at = self.read(coded, at + 1, self._nibbles[:pairs], True)
        escapes, at = self.read(coded, at, self._escapes[:count], True)
        if len(nibbles) != pairs or not kernel("unpack")(nibbles, bias, escapes, data):
            raise BlockError("a stream's nibbles and escapes do not add up to its length")
        return data, at

    def _decompress(self, frame: memoryview, data: Array) -> None:
        try:
            stated = parse_frame(frame)
            if not len(data) or stated.content_size != len(data):
                raise BlockError("a zstd frame does not state the length of its stream")
            if stated.window_size > 1 << WINDOW_LOG:
                raise BlockError(f"a zstd frame has a window of {stated.window_size:,} bytes")
            # A reader would take a frame that is cut short after its content, or that has a tail.
            if stated.end != len(frame):
                raise BlockError("a zstd frame does not end where its size says")
            if not self._contexts().decompress(frame, data):
                raise BlockError("a zstd frame does not have the length that it states")
        except FrameError as error:
            raise BlockError(f"a zstd frame is damaged ({error})") from None

    def _contexts(self) -> Zstd:
        self._zstd = self._zstd or new_zstd()
        return self._zstd


def take(coded: Array, at: int, count: int) -> Array:
    """Return `count` bytes of a block, or raise `BlockError` if it ends before they do."""
    if at + count > len(coded):
        raise BlockError(f"the block ends after {len(coded):,} bytes, and needs {at + count:,}")
    return coded[at : at + count]


def number(coded: Array, at: int, field: struct.Struct = BYTE) -> int:
    """Return an integer of a block, or raise `BlockError` if it ends before that does."""
    if at + field.size > len(coded):
        raise BlockError(f"the block ends after {len(coded):,} bytes, inside a header")
    value: int = field.unpack_from(coded.data, at)[0]
    return value


def _header(out: Array, at: int, method: int, count: int) -> int:
    WORD.pack_into(out.data, at, count << 8 | method)
    return at + WORD.size


def _emit(data: Array, frame: Array | None, out: Array, at: int) -> int:
    """Write a stream that is `frame`, or else `data` as it is."""
    at = _header(out, at, STORED if frame is None else ZSTD, len(data))
    if frame is not None:
        WORD.pack_into(out.data, at, len(frame))
        at, data = at + WORD.size, frame
    out[at : at + len(data)] = data  # NumPy does nothing if it is there already
    return at + len(data)
