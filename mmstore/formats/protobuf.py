"""Protobuf's wire format, read in place so that a payload is an offset and never a copy."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple, TypeAlias

from mmstore.errors import CorruptError, FormatError, LayoutError

Data: TypeAlias = bytes | memoryview

MAX_FIELDS = 10_000_000  # in a message and all that is nested in it

_VARINT, _FIXED64, _SIZED, _FIXED32 = 0, 1, 2, 5


class Invalid(FormatError):
    """Says only what is wrong. `refusing` adds the file and the remedy."""


class CutShort(Invalid):
    """A message ends before all of it is there."""


class Span(NamedTuple):
    """Where some bytes lie in the data."""

    start: int
    nbytes: int


@contextmanager
def refusing(name: str, what: str) -> Iterator[None]:
    """Turn a fault found in the block into the `FormatError` for file `name`, which is a `what`."""
    try:
        yield
    except (Invalid, LayoutError) as error:
        kind = CorruptError if isinstance(error, CutShort) else FormatError
        raise kind(f"{name}: invalid {what}: {error}. Copy or download it again") from None


def read_varint(data: Data, at: int, stop: int) -> tuple[int, int]:
    """Return the unsigned number that starts at `at` and ends by `stop`, and where it ends.

    >>> read_varint(b"\\x00\\xac\\x02", 1, 3)
    (300, 3)
    """
    value = shift = 0
    while at < stop:
        byte = data[at]
        value |= (byte & 0x7F) << shift
        at, shift = at + 1, shift + 7
        if value >> 64 or shift > 70:
            raise Invalid("a number has more than 64 bits")
        if byte < 0x80:
            return value, at
    raise CutShort("a number is cut short")


def signed(value: int) -> int:
    """Return the two's complement number that has these 64 bits."""
    return value - (value >> 63 << 64)


class Message:
    """The fields of one message. An absent field is zero or empty, and of two the last counts.

    Nested messages are parsed only when asked for. Every fault raises `Invalid`.

    >>> outer = Message(field(1, 7) + field(2, field(1, b"payload")))
    >>> outer.integer(1), outer.message(2).span(1), outer.text(3)
    (7, Span(start=6, nbytes=7), '')
    """

    __slots__ = ("_fields", "_left", "data")

    def __init__(self, data: Data, span: Span | None = None, left: list[int] | None = None) -> None:
        at, stop = (span.start, span.start + span.nbytes) if span else (0, len(data))
        self.data = data
        self._left = left = left or [MAX_FIELDS]  # shared with nested messages
        self._fields: dict[int, list[tuple[int, int, int]]] = {}
        while at < stop:
            tag, at = read_varint(data, at, stop)
            number, wire = tag >> 3, tag & 7
            if not number or wire not in (_VARINT, _FIXED64, _SIZED, _FIXED32):
                raise Invalid(f"no field can have the tag {tag:#x}")
            if wire == _VARINT:
                value, at = read_varint(data, at, stop)
                nbytes = 0
            else:
                nbytes = 4 if wire == _FIXED32 else 8
                if wire == _SIZED:
                    nbytes, at = read_varint(data, at, stop)
                value, at = at, at + nbytes
                if at > stop:
                    raise CutShort(f"a field is cut short by {at - stop:,} bytes")
            self._fields.setdefault(number, []).append((wire, value, nbytes))
            self._count()

    def _count(self) -> None:
        self._left[0] -= 1
        if self._left[0] < 0:
            raise Invalid(f"it has more fields than the limit of {MAX_FIELDS:,}")

    def _all(self, number: int, wire: int) -> list[tuple[int, int, int]]:
        found = self._fields.get(number, [])
        for other, _, _ in found:
            if other != wire:
                raise Invalid(f"field {number} has wire type {other}, not {wire}")
        return found

    def has(self, number: int) -> bool:
        """Return whether the field is written out."""
        return number in self._fields

    def integer(self, number: int) -> int:
        """Return a varint, as unsigned."""
        found = self._all(number, _VARINT)
        return found[-1][1] if found else 0

    def fixed(self, number: int, width: int) -> bytes:
        """Return the bytes of a field of 4 or 8."""
        found = self._all(number, _FIXED32 if width == 4 else _FIXED64)
        return bytes(self.data[found[-1][1] : found[-1][1] + width]) if found else bytes(width)

    def spans(self, number: int) -> list[Span]:
        """Return where each value of a field that has a length lies."""
        return [Span(start, nbytes) for _, start, nbytes in self._all(number, _SIZED)]

    def span(self, number: int) -> Span:
        """Return where the value of a field that has a length lies."""
        found = self._all(number, _SIZED)
        return Span(*found[-1][1:]) if found else Span(0, 0)

    def blob(self, number: int) -> bytes:
        """Return a copy of a field's bytes."""
        start, nbytes = self.span(number)
        return bytes(self.data[start : start + nbytes])

    def text(self, number: int) -> str:
        """Return a string, with escapes for bytes that are not UTF-8."""
        return self.blob(number).decode(errors="backslashreplace")

    def packed(self, number: int) -> list[int]:
        """Return packed varints, as unsigned."""
        values = []
        for at, nbytes in self.spans(number):
            stop = at + nbytes
            while at < stop:
                value, at = read_varint(self.data, at, stop)
                values.append(value)
                self._count()
        return values

    def message(self, number: int) -> "Message":
        """Return a nested message."""
        return Message(self.data, self.span(number), self._left)

    def messages(self, number: int) -> Iterator["Message"]:
        """Yield each message of a repeated field."""
        return (Message(self.data, span, self._left) for span in self.spans(number))


def varint(value: int) -> bytes:
    """Return the encoding of an unsigned number."""
    out = bytearray()
    while value > 0x7F:
        out.append(value & 0x7F | 0x80)
        value >>= 7
    out.append(value)
    return bytes(out)


def field(number: int, value: int | bytes) -> bytes:
    """Return the encoding of a varint field, which is nothing for zero, or of one with a length."""
    if isinstance(value, int):
        return varint(number << 3) + varint(value) if value else b""
    return varint(number << 3 | _SIZED) + varint(len(value)) + value


def fixed32(number: int, value: int) -> bytes:
    """Return the encoding of a field of four bytes."""
    return varint(number << 3 | _FIXED32) + value.to_bytes(4, "little")
