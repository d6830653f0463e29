"""Hypothesis strategies for layouts, including those that no oneDNN tag has."""

import math
import string

from hypothesis import strategies as st

from mmstore import Desc

SMALL_SIDES = st.integers(0, 9)
# Around the widths of vectors and tables, where kernels change.
KERNEL_SIDES = st.sampled_from([1, 2, 3, 4, 5, 9, 15, 16, 17, 32, 48, 63, 64, 70, 130, 250, 4500])


@st.composite
def shapes(draw, sides=SMALL_SIDES, min_rank=0, max_rank=4, max_elements=60_000):
    shape = draw(st.lists(sides, min_size=min_rank, max_size=max_rank))
    while math.prod(shape) > max_elements:
        shape[shape.index(max(shape))] //= 3
    return tuple(shape)


@st.composite
def tags(draw, rank):
    letters = string.ascii_lowercase[:rank]
    block = st.tuples(st.sampled_from([1, 2, 3, 4, 8, 16, 24]), st.sampled_from(letters))
    blocks = draw(st.lists(block, max_size=3).filter(lambda b: math.prod(n for n, _ in b) <= 400))
    blocked = {letter for _, letter in blocks}
    outer = [c.upper() if c in blocked else c for c in draw(st.permutations(letters))]
    return "".join(outer) + "".join(f"{size}{letter}" for size, letter in blocks)


@st.composite
def strides(draw, shape, writable):
    result, step = [0] * len(shape), draw(st.sampled_from([1, 1, 1, 2]))
    for axis in draw(st.permutations(range(len(shape)))):
        result[axis] = step * draw(st.sampled_from([1, 1, -1] if writable else [1, 1, -1, 0]))
        step = step * max(1, shape[axis]) + draw(st.sampled_from([0, 0, 3]))
    return tuple(result)


@st.composite
def descs(draw, shape, dtype, writable=False):
    """Draw any layout of `shape`. Only one that is not `writable` may overlap itself."""
    if not shape:
        return Desc(shape, dtype)
    desc = Desc(shape, dtype, draw(tags(len(shape)) | strides(shape, writable)))
    if math.prod(desc.padded_shape) > 1_000_000:
        return Desc(shape, dtype)
    if desc.blocks and draw(st.integers(0, 4)) == 0:  # gaps between whole blocks
        return Desc.blocked(shape, dtype, [2 * stride for stride in desc.strides], desc.blocks)
    return desc
