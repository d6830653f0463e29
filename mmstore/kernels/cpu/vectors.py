"""Vector operations for the kernels, as Numba intrinsics in LLVM IR that any CPU can run.

Addresses are int64 and need no alignment. `cast` is an index into `CASTS`. Arguments annotated
`int` must be constants where the kernel is compiled.
"""

from collections.abc import Iterable
from typing import Any

from llvmlite import ir

from mmstore.kernels.cpu.convert import convert
from mmstore.kernels.cpu.machine import I32, I64, Builder, Value, operation, word
from mmstore.kernels.cpu.program import ABSENT, CASTS, LINE


def vector_of(size: int, lanes: int) -> Any:
    """Return the type of `lanes` elements of `size` bytes."""
    return ir.VectorType(ir.IntType(8 * size), lanes)


def _load(b: Builder, address: Value, kind: Any) -> Value:
    return b.load(b.inttoptr(address, kind.as_pointer()), align=1)


def emit_entry(b: Builder, table: Value, index: int) -> Value:
    """Load one word of an int64 table."""
    return b.load(word(b, table, I64(index)))


def store(b: Builder, vector: Value, address: Value, stream: Value | bool = False) -> None:
    """Store `vector`. If `stream`, bypass the cache, which needs an address aligned to its size."""
    pointer = b.inttoptr(address, vector.type.as_pointer())
    if stream is False:
        b.store(vector, pointer, align=1)
    elif stream is True:
        done = b.store(vector, pointer, align=vector.type.count * vector.type.element.width // 8)
        done.set_metadata("nontemporal", b.module.add_metadata([I32(1)]))
    else:
        with b.if_else(stream) as branches:
            for branch, bypass in zip(branches, (True, False), strict=True):
                with branch:
                    store(b, vector, address, bypass)


def shuffle(b: Builder, first: Value, second: Value, picks: Iterable[int]) -> Value:
    """Pick elements by their places in `first` followed by `second`."""
    picks = list(picks)
    return b.shuffle_vector(first, second, ir.VectorType(I32, len(picks))(picks))


def read(b: Builder, cast: int, lanes: int, address: Value, scale: Value) -> Value:
    """Load `lanes` elements and cast them."""
    bits = _load(b, address, vector_of(CASTS[cast].source_size, lanes))
    return convert(b, bits, CASTS[cast], scale)


@operation
def clear(b: Builder, cast: int, target: Value) -> None:
    """Write one element of zero bytes."""
    store(b, vector_of(CASTS[cast].target_size, 1)(None), target)


@operation
def move(
    b: Builder, cast: int, lanes: int, source: Value, target: Value, scale: Value, stream: Value
) -> None:
    """Copy `lanes` contiguous elements."""
    store(b, read(b, cast, lanes, source, scale), target, stream if lanes > 1 else False)


@operation
def move_pixels(
    b: Builder,
    cast: int,
    channels: int,
    joins: int,
    source: Value,
    target: Value,
    planes: Value,
    scale: Value,
    stream: Value,
) -> None:
    """Write a line for each channel, to the planes at the offsets in the table `planes`.

    If `joins`, the planes are read instead, and the lines are those of interleaved pixels.
    """
    lanes = LINE // CASTS[cast].target_size
    offsets = [emit_entry(b, planes, channel) for channel in range(channels)]
    if joins:
        lines = _join(b, [read_row(b, cast, lanes, source, offset, scale) for offset in offsets])
        offsets = [I64(k * LINE) for k in range(channels)]
    else:
        pixels = _load(b, source, vector_of(CASTS[cast].source_size, lanes * channels))
        picks = [range(channel, lanes * channels, channels) for channel in range(channels)]
        lines = [convert(b, shuffle(b, pixels, pixels, k), CASTS[cast], scale) for k in picks]
    for line, offset in zip(lines, offsets, strict=True):
        store(b, line, b.add(target, offset), stream)


def _join(b: Builder, planes: list[Value]) -> list[Value]:
    """Interleave the elements of two to four vectors."""
    lanes, channels, four = planes[0].type.count, len(planes), (planes * 2)[:4]
    low, high = (shuffle(b, four[k], four[k + 1], range(2 * lanes)) for k in (0, 2))
    picks = [channel * lanes + pixel for pixel in range(lanes) for channel in range(channels)]
    return [shuffle(b, low, high, picks[k : k + lanes]) for k in range(0, len(picks), lanes)]


def read_row(
    b: Builder, cast: int, lanes: int, source: Value, offset: Value, scale: Value
) -> Value:
    """Like `read` at `offset` from `source`, but give zeros if the offset is `ABSENT`."""
    # An absent row reads the row at offset 0, which always exists, and discards it after the
    # cast: zeros that went through a negative scale would come out as -0.0.
    absent = b.icmp_signed("==", offset, I64(ABSENT))
    row = read(b, cast, lanes, b.add(source, b.select(absent, I64(0), offset)), scale)
    return b.select(absent, row.type(None), row)
