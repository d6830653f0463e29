"""A CNTK dictionary as Python values, with a `View` for each array.

    Dictionary  2 entries of (1 key, 2 Value)
    Value       2 type, and the value in field type + 2
    Array       1 dtype, 2 storage, 3 shape, and the values in field 1 of one of the fields 4 to 7

Past protobuf's 2 GiB, the message has empty arrays, and their bytes follow it one after another.
"""

import functools
import struct
from typing import Any

import numpy as np

from mmstore.buffers.base import Buffer, View
from mmstore.buffers.lazy import LazyBuffer
from mmstore.contents.tree import MAX_DEPTH
from mmstore.errors import UnsupportedError
from mmstore.files.local import LocalFile, read_bytes
from mmstore.formats.base import Locate
from mmstore.formats.protobuf import Invalid, Message, Span, refusing, signed
from mmstore.layout.desc import MAX_RANK, Desc, Shape
from mmstore.layout.dtypes import Array
from mmstore.native.records import MAX_MANIFEST
from mmstore.system.file import cut_short

_FRAME = struct.Struct("<4sI")
_MAGIC = b"ktnc"
_BOOL, _INT, _SIZE, _FLOAT, _DOUBLE, _STRING, _SHAPE, _AXIS, _VECTOR, _DICT, _ARRAY = range(1, 12)
# Each code's dtype, and the field that has its values.
_DTYPES = {1: ("float32", 4), 2: ("float64", 5), 4: ("float16", 4), 5: ("int8", 6), 6: ("int16", 7)}
_PIECE = 1 << 20  # elements or bytes decoded at a time


def read_dictionary(source: LocalFile, locate: Locate) -> tuple[dict[str, Any], int]:
    """Return the dictionary that a file holds, with its keys sorted, and where the file ends."""
    span = Span(0, size := source.size())
    if framed := read_bytes(source, 0, len(_MAGIC)) == _MAGIC:
        span = Span(_FRAME.size, _FRAME.unpack(read_bytes(source, 0, _FRAME.size))[1])
        if size < sum(span):
            raise cut_short(source.name, size, sum(span))
    parser = _Parser(source, locate, sum(span), framed)
    # Mapped, so that the pages of the arrays are never touched.
    dictionary = parser.dictionary(Message(locate(0, sum(span)).data.data, span), 0)
    if size < parser.end:
        raise cut_short(source.name, size, parser.end)
    return dictionary, parser.end


class _Parser:
    def __init__(self, source: LocalFile, locate: Locate, end: int, framed: bool) -> None:
        self._source, self._locate, self._framed = source, locate, framed
        self._text_room = MAX_MANIFEST
        self.end = end

    def dictionary(self, message: Message, depth: int) -> dict[str, Any]:
        found, with_bytes = {}, []
        for entry in message.messages(2):
            if (key := self._text(entry, 1)) in found:
                raise Invalid(f"the key {key[:200]!r} is repeated")
            before = self.end
            found[key] = self._value(entry.message(2), depth + 1)
            if self.end > before:
                with_bytes.append(key)
        if len(with_bytes) > 1:
            # They come in the order of the writer's hash table, which is not that of the message.
            raise UnsupportedError(
                f"{self._source.name} is over 2 GiB and has arrays under both {with_bytes[0]!r} "
                f"and {with_bytes[1]!r}, whose order such a file does not record. Save them apart"
            )
        return {key: found[key] for key in sorted(found)}

    def _text(self, message: Message, number: int) -> str:
        self._text_room -= message.span(number).nbytes
        if self._text_room < 0:
            raise Invalid(f"its text takes more than the limit of {MAX_MANIFEST:,} bytes")
        return message.text(number)

    def _value(self, message: Message, depth: int) -> Any:
        kind = message.integer(2)
        field = kind + 2
        if kind in (_SHAPE, _AXIS, _VECTOR, _DICT) and depth >= MAX_DEPTH:
            raise Invalid(f"it is nested past the limit of {MAX_DEPTH} levels")
        if kind == _BOOL:
            return bool(message.integer(field))
        if kind == _INT:
            return signed(message.integer(field))
        if kind == _SIZE:
            return message.integer(field)
        if kind == _FLOAT:
            return struct.unpack("<f", message.fixed(field, 4))[0]
        if kind == _DOUBLE:
            return struct.unpack("<d", message.fixed(field, 8))[0]
        if kind == _STRING:
            return self._text(message, field)
        if kind == _SHAPE:
            return _shape(message.message(field))
        if kind == _AXIS:
            axis = message.message(field)
            index, ordered = signed(axis.integer(1)), bool(axis.integer(3))
            return {"index": index, "name": self._text(axis, 2), "ordered": ordered}
        if kind == _VECTOR:
            return [self._value(item, depth + 1) for item in message.message(field).messages(1)]
        if kind == _DICT:
            return self.dictionary(message.message(field), depth)
        if kind == _ARRAY:
            return self._array(message.message(field))
        if kind:
            raise Invalid(f"a value has the unknown type {kind}")
        return None

    def _array(self, message: Message) -> View:
        if message.integer(1) not in _DTYPES or message.integer(2):  # CNTK saves no sparse array
            raise Invalid(
                f"an array has dtype {message.integer(1)} and storage {message.integer(2)}"
            )
        dtype, field = _DTYPES[message.integer(1)]
        desc = Desc(_shape(message.message(3)), dtype)
        span, source = message.message(field).span(1), self._source
        least = most = desc.nbytes * 2 if dtype == "float16" else desc.nbytes  # four bytes each
        if dtype == "int16":
            least, most = desc.nbytes // 2, desc.nbytes // 2 * 3
        if outside := self._framed and not span.nbytes:
            if dtype == "int16":
                raise UnsupportedError(
                    f"{source.name} is over 2 GiB and has int16 arrays, which CNTK writes there "
                    "in a form that it cannot read itself. Save them as float32"
                )
            span, self.end = Span(self.end, least), self.end + least
        if not least <= span.nbytes <= most:
            raise Invalid(f"an array of {dtype} with shape {desc.shape} has {span.nbytes:,} bytes")
        buffer: Buffer
        if dtype == "float16":
            narrow = functools.partial(_narrow, source, span.start, outside)
            buffer = LazyBuffer(source.name, desc.nbytes, source.mode, narrow)
        elif dtype == "int16":
            unpack = functools.partial(_unpack, source, span)
            buffer = LazyBuffer.whole(source.name, desc.nbytes, source.mode, unpack)
        else:
            buffer = self._locate(*span)
        return View(desc, buffer)


def _shape(message: Message) -> Shape:
    """Return a shape as Python shows it, slowest axis first. A size left open is negative."""
    if len(sizes := message.packed(1)) > MAX_RANK:
        raise Invalid(f"a shape has {len(sizes):,} axes, past the limit of {MAX_RANK}")
    return tuple([signed(size) for size in reversed(sizes)])


def _narrow(source: LocalFile, start: int, outside: bool, out: Array, offset: int) -> None:
    """Fill `out` with bytes of the float16 values that take four bytes each from `start` on.

    In the message they are float32. `outside` it they are float16 and two stray bytes.
    """
    for at in range(0, out.size, _PIECE):
        piece = out[at : at + _PIECE]
        first, odd = divmod(offset + at, 2)
        wide = np.empty((odd + piece.size + 1) // 2, "<u4" if outside else "<f4")
        source.read_into(wide.view(np.uint8), start + 4 * first)
        with np.errstate(all="ignore"):  # a signalling NaN is a value like any other
            halves = wide.astype(np.uint16 if outside else np.float16)
        piece[:] = halves.view(np.uint8)[odd : odd + piece.size]


def _unpack(source: LocalFile, span: Span, out: Array) -> None:
    """Fill `out` with the int16 values that are stored as zigzag varints."""
    values, at, stop = out.view(np.int16), span.start, sum(span)
    with refusing(source.name, "CNTK file"):
        while at < stop:
            data = np.frombuffer(read_bytes(source, at, min(_PIECE, stop - at)), np.uint8)
            ends = np.flatnonzero(data < 0x80) + 1
            widths = np.diff(ends, prepend=0)
            if not 0 < ends.size <= values.size or widths.max() > 3:
                break
            zigzag = np.zeros(ends.size, np.int32)
            for back in (1, 2, 3):  # the last byte is the most significant
                has = widths >= back
                zigzag[has] = zigzag[has] << 7 | data[ends[has] - back] & 0x7F
            if zigzag.max() >> 16:
                break
            values[: ends.size] = zigzag >> 1 ^ -(zigzag & 1)
            values, at = values[ends.size :], at + int(ends[-1])
        if values.size or at < stop:
            raise Invalid("the values of an int16 array do not fit its shape and dtype")
