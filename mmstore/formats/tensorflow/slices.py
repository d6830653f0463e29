"""Tensors that are stored as boxes of elements, each under a key of its own and in any file."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import xxhash

from mmstore.buffers.base import Buffer
from mmstore.formats.protobuf import Invalid
from mmstore.formats.runs import boxes_between
from mmstore.formats.tensorflow.entries import Entry
from mmstore.layout.desc import Desc, Shape
from mmstore.layout.dtypes import Array

_PRIME = 2**61 - 1


class Piece(NamedTuple):
    """A stored box, and the index of its first element in the whole tensor."""

    corner: Shape
    entry: Entry


def slice_key(name: bytes, extents: Sequence[tuple[int, int]]) -> bytes:
    """Return the key of a slice, in TensorFlow's code that sorts as its numbers do.

    >>> slice_key(b"w", [(67, 20), (0, -1)]).hex(" ")
    '00 77 00 01 01 02 c0 43 94 80 7f'
    """
    escaped = b"\0\xff".join([part.replace(b"\xff", b"\xff\0") for part in name.split(b"\0")])
    key = b"\0" + escaped + b"\0\1" + (bytes([1, len(extents)]) if extents else b"\0")
    for number in (number for extent in extents for number in extent):
        width = (~number if number < 0 else number).bit_length() // 7 + 1
        flipped = (number % 256**width) ^ ((2**width - 1) << (7 * width))
        key += flipped.to_bytes(width, "big")
    return key


def pieces_of(name: bytes, whole: Entry, entries: Mapping[bytes, Entry]) -> list[Piece]:
    """Return the boxes of a tensor in row-major order. They hold each element exactly once."""
    if not whole.slices:
        return [Piece((0,) * len(whole.shape), whole)]
    pieces = []
    for extents in whole.slices:
        if len(extents) != len(whole.shape):
            raise Invalid(f"a slice has {len(extents):,} axes, not {len(whole.shape)}")
        if (entry := entries.get(slice_key(name, extents))) is None or entry.slices:
            raise Invalid(f"its slice {list(extents)} is not in the index")
        axes = list(zip(extents, whole.shape, strict=True))
        shape = tuple([size if length == -1 else length for (_, length), size in axes])
        corner = tuple([0 if length == -1 else start for start, length in extents])
        inside = all(0 <= a <= n - b for a, b, n in zip(corner, shape, whole.shape, strict=True))
        if not inside or (entry.code, entry.shape) != (whole.code, shape):
            raise Invalid(f"its slice {list(extents)} does not fit its dtype and shape")
        pieces.append(Piece(corner, entry))
    volume = sum([math.prod(piece.entry.shape) for piece in pieces])
    marks = sum([_mark(piece.corner, piece.entry.shape) for piece in pieces]) % _PRIME
    if (volume, marks) != (math.prod(whole.shape), _mark((0,) * len(whole.shape), whole.shape)):
        raise Invalid("its slices overlap or leave a gap")
    return sorted(pieces)


def _mark(corner: Shape, shape: Shape) -> int:
    """Return the sum over a box of a pseudo-random weight for each element.

    Boxes tile another if their marks add up to its own. Comparing them in pairs would be quadratic.
    """
    mark = 1
    for axis, (start, length) in enumerate(zip(corner, shape, strict=True)):
        low, high = (xxhash.xxh3_64_intdigest(b"%d" % at, axis) for at in (start, start + length))
        mark = mark * (high - low) % _PRIME
    return mark


def is_one_run(pieces: Sequence[Piece], shape: Shape) -> bool:
    """Return whether the boxes are whole rows that follow one another in one file."""
    shard, offset = pieces[0].entry.shard, pieces[0].entry.offset
    for _, entry in pieces:
        if (entry.shard, entry.offset, entry.shape[1:]) != (shard, offset, shape[1:]):
            return False
        offset += entry.size
    return True


def assembler(
    desc: Desc, pieces: Sequence[Piece], buffers: Sequence[Buffer], *, swap: bool
) -> Callable[[Array, int], None]:
    """Return what reads the row-major bytes of `desc` from `pieces`, whose bytes are `buffers`.

    `swap` reverses the bytes of each element.
    """
    # With the bytes of an element as one more axis, any range of bytes is a few boxes.
    width = desc.dtype.itemsize
    corners = np.array([(*piece.corner, 0) for piece in pieces])
    shapes = np.array([(*piece.entry.shape, width) for piece in pieces])

    def read(out: Array, offset: int) -> None:
        for corner, shape in boxes_between((*desc.shape, width), offset, offset + out.size):
            box, out = out[: math.prod(shape)].reshape(shape), out[math.prod(shape) :]
            low = np.maximum(corners, corner)
            high = np.minimum(corners + shapes, np.add(corner, shape))
            for i in np.flatnonzero((low < high).all(axis=1)).tolist():
                part = buffers[i].data.reshape(shapes[i])[..., :: -1 if swap else 1]
                there = tuple(map(slice, low[i] - corners[i], high[i] - corners[i]))
                box[tuple(map(slice, low[i] - corner, high[i] - corner))] = part[there]

    return read
