"""Loads, stores and shuffles of vectors, in LLVM IR that any CPU can run.

Addresses are int64 and need no alignment.
"""

from collections.abc import Iterable
from typing import Any

from llvmlite import ir

from mmstore.kernels.cpu.intrinsics import (
    I32,
    I64,
    Builder,
    Value,
    word,
)


def vector_of(size: int, lanes: int) -> Any:
    """Return the type of `lanes` elements of `size` bytes."""
    return ir.VectorType(ir.IntType(8 * size), lanes)


def load(b: Builder, address: Value, kind: Any) -> Value:
    """Load a vector of this `kind`."""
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


def filled(vector: Value, number: float) -> Value:
    """Return a vector like `vector` in which every element is `number`."""
    return vector.type([number] * vector.type.count)
