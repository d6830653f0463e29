"""What a launch consists of, and the CUDA text of each variant of the two kernels."""

import functools
import itertools
import struct
from collections.abc import Sequence
from importlib import resources
from typing import Literal, NamedTuple

import ml_dtypes
import numpy as np

from mmstore.kernels.casts import product_dtype
from mmstore.layout.dtypes import Array, DType, dtype_name, is_float

ENTRY = "repack"
OPTIONS: tuple[str, ...] = ("--std=c++17",)
THREADS = 256
MAX_AXES = 16  # of a grid of tiles

_KINDS = {"b": "BOOLEAN", "i": "SIGNED", "u": "UNSIGNED"}
_FLOAT_KINDS = {"fn": "FINITE", "fnuz": "ONE_ZERO", "fnu": "POWER"}  # by the end of the name


class Launch(NamedTuple):
    """One call of `repack(src, dst, table, params)`, which is `ENTRY` in `code`.

    `table` must be in device memory, aligned to 16 bytes or more. `params` is passed by value.
    Both are flat uint8 arrays. `shared` is the dynamic shared memory of a block, in bytes.
    """

    code: str
    blocks: int
    threads: int
    shared: int
    table: Array
    params: Array


class Cast(NamedTuple):
    """What a kernel does to each number. Neither dtype is complex.

    If `per_channel`, there is no `scale`: scales and zero points are at the end of the table.
    """

    source: DType
    target: DType
    scale: float | None = None
    per_channel: bool = False

    @classmethod
    def move(cls, size: int) -> "Cast":
        """Return the cast that keeps all the bits of `size` bytes."""
        return cls(np.dtype(f"u{size}"), np.dtype(f"u{size}"))

    @property
    def is_move(self) -> bool:
        """Whether bytes arrive as they left."""
        return self.source == self.target and not self.product

    @property
    def product(self) -> int:
        """The size of the float that the scale multiplies in, or 0 with no scale."""
        is_scaled = self.scale is not None or self.per_channel
        return product_dtype(self.source, self.target).itemsize if is_scaled else 0

    def code(self, kernel: Literal["tiles", "elements"], *, padded: bool = False) -> str:
        """Return the text of `kernel` for this cast. The scale's value is no part of it."""
        return _code(kernel, self.source, self.target, self.product, self.per_channel, padded)

    def params(self, words: Sequence[int]) -> Array:
        """Return a kernel's `Params`: a `Scale`, and then `words`."""
        scale = self.scale if self.scale is not None else 1.0
        narrow = scale if self.product == 4 else 1.0
        return np.frombuffer(struct.pack(f"<df4x{len(words)}q", scale, narrow, *words), np.uint8)


def join_aligned(parts: Sequence[Array]) -> tuple[Array, list[int]]:
    """Return the bytes of `parts`, each filled up to a multiple of 16, and where each then ends.

    >>> join_aligned([np.ones(3, np.int64), np.ones(1, np.uint16)])[1]
    [32, 48]
    """
    ends = list(itertools.accumulate([part.nbytes + -part.nbytes % 16 for part in parts]))
    table = np.zeros(ends[-1], np.uint8)
    for start, part in zip([0, *ends], parts, strict=False):
        table[start : start + part.nbytes] = part.ravel().view(np.uint8)
    return table, ends


def spell_type(dtype: DType) -> str:
    """Return a real dtype as a `Type` of casts.cu.

    >>> spell_type(np.dtype(">f2"))
    '{IEEE, 2, 10, 15, true}'
    """
    if is_float(dtype):
        name = dtype_name(dtype)
        kind = next((kind for end, kind in _FLOAT_KINDS.items() if name.endswith(end)), "IEEE")
        info = ml_dtypes.finfo(name)
        mantissa, bias = info.nmant, 1 - info.minexp
    else:
        kind, mantissa, bias = _KINDS[dtype.kind], 0, 0
    swapped = "false" if dtype.isnative else "true"
    return f"{{{kind}, {dtype.itemsize}, {mantissa}, {bias}, {swapped}}}"


@functools.cache
def read_source(name: str) -> str:
    """Return the text of one of this package's CUDA files."""
    return resources.files(__package__).joinpath(f"{name}.cu").read_text("utf-8")


@functools.cache
def _code(
    kernel: str, source: DType, target: DType, product: int, per_channel: bool, padded: bool
) -> str:
    variant = (
        f"#define CAST (Cast{{{spell_type(source)}, {spell_type(target)}, {product}}})\n"
        f"typedef u{8 * source.itemsize} Source;\n"
        f"typedef u{8 * target.itemsize} Target;\n"
        f"#define PER_CHANNEL {int(per_channel)}\n"
        f"#define PADDED {int(padded)}\n"
        f"#define THREADS {THREADS}\n"
        f"#define MAX_AXES {MAX_AXES}\n"
    )
    return "\n".join([read_source("machine"), read_source("casts"), variant, read_source(kernel)])
