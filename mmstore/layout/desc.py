"""`Desc`: a shape, a dtype and the place of every element."""

import ctypes
import math
import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, SupportsIndex, TypeAlias

from mmstore.errors import LayoutError
from mmstore.layout.dtypes import DType, as_dtype, dtype_text
from mmstore.layout.onednn import read_descriptor
from mmstore.layout.tags import (
    MAX_TAG_RANK,
    Blocks,
    Tag,
    block_size,
    is_grouped_tag,
    parse_tag,
    spell_tag,
)

Shape: TypeAlias = tuple[int, ...]
Layout: TypeAlias = str | Sequence[int] | None

MAX_RANK = 32
MAX_BYTES = 2**62  # so that sums of offsets cannot overflow the kernels' 64-bit integers
MAX_BLOCKS = 12  # oneDNN's own limit
MAX_TILE = 2**24  # elements in the product of all blocks; oneDNN's largest has 4,096
_GROUPS_REMEDY = (
    ". The number of groups is not known: pass a Desc whose shape starts with the groups and the "
    "outputs of one group"
)


class Digit(NamedTuple):
    """One place of an index written in mixed radix: it adds `value * stride` elements."""

    size: int
    stride: int


@dataclass(frozen=True, slots=True, init=False, eq=False, repr=False)
class Desc:
    """A logical shape, a dtype and a layout, with no memory. It is frozen and hashable.

    Two descriptions are equal when shape, dtype, `nbytes` and every element's offset are.

    Args:
        shape: The logical sizes, so (N, C, H, W) for an `"nhwc"` tensor too, or one integer.
        dtype: A name such as `"bfloat16"`, or a dtype of NumPy or torch.
        layout: `None` or `"C"` for row-major, a oneDNN tag such as `"nhwc"` or `"nChw16c"`, or
            strides in elements. A column-major matrix is `"ba"`.

    Attributes:
        strides: The step along each axis in elements. Along a blocked axis, from block to block.
        blocks: The `(axis, size)` of each block, slowest first.
        padded_shape: The shape, rounded up to whole blocks.
        nbytes: The bytes that it spans, with padding and gaps.

    Raises:
        LayoutError: The shape or the layout is invalid, or their ranks differ.
        UnsupportedError: There is no such dtype.

    >>> desc = Desc((2, 20, 3, 3), "float32", "nChw16c")
    >>> desc.padded_shape, desc.strides, desc.blocks, desc.nbytes
    ((2, 32, 3, 3), (288, 144, 48, 16), ((1, 16),), 2304)
    >>> Desc((2, 3), "int8", "ba") == Desc((2, 3), "int8", (1, 2))
    True
    """

    shape: Shape
    dtype: DType
    layout: str | Shape | None
    strides: Shape
    blocks: Blocks
    padded_shape: Shape
    nbytes: int
    _key: tuple[Any, ...] = field(repr=False)
    _hash: int = field(repr=False)

    def __init__(
        self, shape: Iterable[int] | int, dtype: Any = "float32", layout: Layout = None
    ) -> None:
        shape = _as_shape(shape)
        blocks: Blocks = ()
        if layout is None or (isinstance(layout, str) and layout == "C"):
            layout, strides = None, tag_strides(shape, Tag(tuple(range(len(shape))), ()))
        elif isinstance(layout, str):
            tag = parse_tag(layout)
            if len(tag.order) != len(shape):
                lacks_groups = is_grouped_tag(layout) and len(tag.order) == len(shape) + 1
                raise LayoutError(
                    f"layout {layout!r} has {len(tag.order)} axes, "
                    f"but shape {shape} has {len(shape)}{_GROUPS_REMEDY if lacks_groups else ''}"
                )
            strides, blocks = tag_strides(shape, tag), tag.blocks
        else:
            layout = strides = _integers(layout, "layout must be None, a tag or strides")
        self._build(shape, as_dtype(dtype), layout, strides, blocks, 0)

    @classmethod
    def blocked(
        cls,
        shape: Iterable[int],
        dtype: Any,
        strides: Iterable[int],
        blocks: Iterable[Iterable[int]],
    ) -> "Desc":
        """Describe a layout by its strides and blocks, as oneDNN reports them.

        Args:
            shape, dtype: As for `Desc`.
            strides: The step along each axis in elements, over whole blocks.
            blocks: The `(axis, size)` of each block, slowest first.

        Returns:
            A `Desc`, whose layout is a tag if one spells it.

        Raises:
            LayoutError: The strides or the blocks do not fit the shape.

        >>> Desc.blocked((2, 20), "int8", (32, 16), [(1, 16)])
        Desc((2, 20), 'int8', 'aB16b')
        """
        need = "blocks must be (axis, size) pairs"
        try:
            pairs = tuple((axis, size) for axis, size in (_integers(pair, need) for pair in blocks))
        except (TypeError, ValueError):
            raise LayoutError(f"{need}, got {blocks!r}") from None
        steps = _integers(strides, "strides must be integers")
        desc = assemble(_as_shape(shape), as_dtype(dtype), steps, pairs)
        # oneDNN counts the gap that follows the last row as part of the tensor.
        outer = [axis[-1] for axis in digits(desc) if desc.nbytes and axis[-1].size > 1]
        nbytes = max((size * stride for size, stride in outer), default=0) * desc.dtype.itemsize
        if nbytes > desc.nbytes:
            return assemble(desc.shape, desc.dtype, steps, pairs, nbytes=nbytes)
        tag = Tag(axis_order(desc), pairs)
        if 0 < len(steps) <= MAX_TAG_RANK and tag_strides(desc.shape, tag) == steps:
            return cls(desc.shape, desc.dtype, spell_tag(tag))
        return desc

    @classmethod
    def from_onednn(cls, library: Any, descriptor: ctypes.c_void_p | int) -> "Desc":
        """Describe a memory descriptor of oneDNN 3, such as the one that a primitive has picked.

        Args:
            library: The oneDNN that made it, from `ctypes.CDLL`.
            descriptor: A `dnnl_memory_desc_t`, which stays the caller's.

        Returns:
            A `Desc` with the same bytes in the same places, for `repack` or `save(layouts=)`.

        Raises:
            LayoutError: Its bytes are more than its elements: it has compensation, a scale
                adjustment, an opaque or sparse format, 4-bit elements or an offset.
        """
        found = read_descriptor(library, descriptor)
        desc = cls.blocked(found.shape, found.dtype, found.strides, found.blocks)
        found.check(desc.padded_shape, desc.nbytes)
        return desc

    def _build(
        self,
        shape: Shape,
        dtype: DType,
        layout: str | Shape | None,
        strides: Shape,
        blocks: Blocks,
        at_least: int,
    ) -> None:
        _check_layout(shape, strides, blocks)
        axes = _digits(shape, strides, blocks)
        padded = tuple([math.prod([size for size, _ in axis]) for axis in axes])
        empty = 0 in shape
        span = 1 + sum([(size - 1) * abs(step) for axis in axes for size, step in axis if size])
        nbytes = max(0 if empty else span * dtype.itemsize, at_least)
        reach = max(span, math.prod([n or 1 for n in padded]), *map(abs, strides))
        if max(reach * dtype.itemsize, nbytes) > MAX_BYTES:
            raise LayoutError(
                f"shape {shape} with strides {strides} spans more than the limit of 2**62 bytes"
            )
        key = (shape, dtype, nbytes, () if empty else tuple(map(jumps, shape, axes)))
        values = (shape, dtype, layout, strides, blocks, padded, nbytes, key, hash(key))
        for name, value in zip(_FIELDS, values, strict=True):
            object.__setattr__(self, name, value)

    def __eq__(self, other: object) -> bool:
        return self._key == other._key if isinstance(other, Desc) else NotImplemented

    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> tuple[Any, ...]:
        # Rebuilt, not copied: a dtype's hash differs from one process to the next.
        if isinstance(self.layout, tuple):
            return assemble, (self.shape, self.dtype, self.strides, self.blocks, self.nbytes)
        return Desc, (self.shape, self.dtype, self.layout)

    def __repr__(self) -> str:
        start = f"{self.shape}, {dtype_text(self.dtype)!r}"
        if self.blocks and isinstance(self.layout, tuple):
            return f"Desc.blocked({start}, {self.strides}, {self.blocks})"
        return f"Desc({start})" if self.layout is None else f"Desc({start}, {self.layout!r})"


_FIELDS = tuple(Desc.__annotations__)


def assemble(shape: Shape, dtype: DType, strides: Shape, blocks: Blocks, nbytes: int = 0) -> Desc:
    """Return the `Desc` with exactly these parts. It spans its elements, or `nbytes` if more."""
    desc = object.__new__(Desc)
    desc._build(_as_shape(shape), dtype, strides, strides, blocks, nbytes)
    return desc


def digits(desc: Desc) -> list[list[Digit]]:
    """Return the digits of each axis, fastest first. Their sizes multiply to the padded size.

    >>> digits(Desc((2, 20), "int8", "aB16b"))[1]
    [Digit(size=16, stride=1), Digit(size=2, stride=16)]
    """
    axes = _digits(desc.shape, desc.strides, desc.blocks)
    return [[Digit(*digit) for digit in axis] for axis in axes]


def axis_order(desc: Desc) -> Shape:
    """Return the axes from slowest to fastest."""
    axes = _digits(desc.shape, desc.strides, desc.blocks)
    # An axis of size 1 ties with its slower neighbour, so it goes after that neighbour.
    return tuple(sorted(range(len(axes)), key=lambda a: (-abs(axes[a][-1][1]), axes[a][-1][0] < 2)))


def tag_strides(shape: Shape, tag: Tag) -> Shape:
    """Return the strides that pack `shape` without gaps in the order of `tag`."""
    strides, step = [0] * len(shape), math.prod([size for _, size in tag.blocks])
    for axis in reversed(tag.order):
        strides[axis] = step
        step *= max(1, -(-shape[axis] // block_size(tag.blocks, axis)))
    return tuple(strides)


def _digits(shape: Shape, strides: Shape, blocks: Blocks) -> list[list[tuple[int, int]]]:
    axes: list[list[tuple[int, int]]] = [[] for _ in shape]
    outer, step = list(shape), 1
    for axis, size in reversed(blocks):
        axes[axis].append((size, step))
        outer[axis] = -(-outer[axis] // size)
        step *= size
    for axis, digit in enumerate(zip(outer, strides, strict=True)):
        axes[axis].append(digit)
    return axes


def jumps(length: int, axis: Iterable[tuple[int, int]]) -> tuple[tuple[int, int], ...]:
    """Return the one spelling of an axis's first offsets: the `(index, offset)` of each jump."""
    found: list[tuple[int, int]] = []
    weight = 1
    for size, stride in axis:
        follows = found and stride * found[-1][0] == weight * found[-1][1]
        if size > 1 and weight < length and not follows:
            found.append((weight, stride))
        weight *= size
    return tuple(found)


def _integers(values: Any, need: str) -> Shape:
    try:
        return tuple(map(operator.index, values))
    except TypeError:
        raise LayoutError(f"{need}, got {values!r}") from None


def _as_shape(value: Any) -> Shape:
    lone = isinstance(value, SupportsIndex) and not getattr(value, "ndim", 0)
    shape = _integers((value,) if lone else value, "a shape must be integers")
    if len(shape) > MAX_RANK:
        raise LayoutError(f"a shape of {len(shape)} axes is past the limit of {MAX_RANK}")
    if shape and min(shape) < 0:
        raise LayoutError(f"shape {shape} has a negative size; give every size explicitly")
    return shape


def _check_layout(shape: Shape, strides: Shape, blocks: Blocks) -> None:
    if len(strides) != len(shape):
        raise LayoutError(f"shape {shape} needs one stride per axis, got {strides}")
    if not blocks:
        return
    if len(blocks) > MAX_BLOCKS or math.prod(size for _, size in blocks) > MAX_TILE:
        raise LayoutError(
            f"the blocks are past the limit of {MAX_BLOCKS} blocks or {MAX_TILE:,} elements in all"
        )
    if any(not 0 <= axis < len(shape) or size < 1 for axis, size in blocks):
        raise LayoutError(f"each of blocks {blocks} needs an axis of {shape} and a positive size")
    if min(strides) < 0:
        raise LayoutError(f"a blocked layout cannot have negative strides, got {strides}")
