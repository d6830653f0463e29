"""The index's values: a header under the empty key, and an entry for each tensor and slice."""

from typing import NamedTuple

from mmstore.formats.protobuf import Invalid, Message, field, fixed32, signed
from mmstore.layout.desc import MAX_RANK, Shape

STRING, VARIANT = 7, 21
VERSION = 1
GRAPH = "_CHECKPOINTABLE_OBJECT_GRAPH"
# A tensor's attributes for what mmstore has no dtype for.
TRUE_DTYPE, TRUE_SHAPE = "tensorflow_dtype", "tensorflow_shape"

PLAIN = {
    1: "float32",
    2: "float64",
    3: "int32",
    4: "uint8",
    5: "int16",
    6: "int8",
    8: "complex64",
    9: "int64",
    10: "bool",
    14: "bfloat16",
    17: "uint16",
    18: "complex128",
    19: "float16",
    22: "uint32",
    23: "uint64",
    24: "float8_e5m2",
    25: "float8_e4m3fn",
    26: "float8_e4m3fnuz",
    27: "float8_e4m3b11fnuz",
    28: "float8_e5m2fnuz",
}
# Integers under another name, which is theirs with a "q" in front.
QUANTIZED = {11: "int8", 12: "uint8", 13: "int32", 15: "int16", 16: "uint16"}
# These are kept as their stored bytes. So is any code that is not known, under its number.
OPAQUE = {
    STRING: "string",
    20: "resource",
    VARIANT: "variant",
    29: "int4",
    30: "uint4",
    31: "int2",
    32: "uint2",
    33: "float4_e2m1fn",
}

# Protobuf readers skip a field that they do not know, so TensorFlow never sees this one.
_EXTRAS_FIELD = 28013


class Header(NamedTuple):
    """`order` is the data's byte order, as NumPy spells it. `extras` is mmstore's own metadata."""

    shards: int
    order: str = "<"
    min_consumer: int = 0
    extras: bytes = b""

    @classmethod
    def parse(cls, value: bytes) -> "Header":
        """Return the header that `value` encodes."""
        message = Message(value)
        shards, endianness = message.integer(1), message.integer(2)
        if shards >> 31 or endianness > 1:
            raise Invalid(f"its header states {shards:,} data files and byte order {endianness}")
        consumer = signed(message.message(3).integer(2))
        return cls(shards, "<>"[endianness], consumer, message.blob(_EXTRAS_FIELD))

    def encode(self) -> bytes:
        """Return the value for little-endian data."""
        extras = field(_EXTRAS_FIELD, self.extras) if self.extras else b""
        return field(1, self.shards) + field(3, field(1, VERSION)) + extras


class Entry(NamedTuple):
    """Where a tensor's bytes are, or which `slices` have them.

    A slice has a (start, length) for each axis, where a length of -1 means all of it.
    """

    code: int
    shape: Shape
    shard: int = 0
    offset: int = 0
    size: int = 0
    crc: int = 0
    slices: tuple[tuple[tuple[int, int], ...], ...] = ()

    @classmethod
    def parse(cls, value: bytes) -> "Entry":
        """Return the entry that `value` encodes."""
        message = Message(value)
        axes = message.message(2)
        shape = tuple([signed(axis.integer(1)) for axis in axes.messages(2)])
        if len(shape) > MAX_RANK:
            raise Invalid(f"it has {len(shape):,} axes, past the limit of {MAX_RANK}")
        if axes.integer(3) or min(shape, default=0) < 0 or not message.integer(1):
            raise Invalid("its dtype or shape is unknown")
        slices = tuple(
            tuple(
                (signed(extent.integer(1)), signed(extent.integer(2)) if extent.has(2) else -1)
                for extent in piece.messages(1)
            )
            for piece in message.messages(7)
        )
        shard, offset, size = message.integer(3), message.integer(4), message.integer(5)
        crc = int.from_bytes(message.fixed(6, 4), "little")
        return cls(message.integer(1), shape, shard, offset, size, crc, slices)

    def encode(self) -> bytes:
        """Return the value for a tensor that is not sliced."""
        shape = b"".join([field(2, field(1, size)) for size in self.shape])
        place = field(3, self.shard) + field(4, self.offset) + field(5, self.size)
        return field(1, self.code) + field(2, shape) + place + fixed32(6, self.crc)
