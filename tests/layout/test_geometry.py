import math

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from mmstore import Desc
from mmstore.layout.geometry import axis_offsets, is_dense, origin, overlaps_itself, packed
from tests.kernels import oracle
from tests.layout.strategies import descs, shapes

NOT_EMPTY = shapes(st.integers(1, 6)).flatmap(lambda shape: descs(shape, "int8"))


@given(NOT_EMPTY)
def test_origin_and_axis_offsets_add_up_to_every_offset(desc):
    parts = np.ix_(*(axis_offsets(desc, axis) for axis in range(len(desc.shape))))
    np.testing.assert_array_equal(origin(desc) + sum(parts), oracle.offsets(desc))


@given(st.lists(st.tuples(st.integers(1, 4), st.integers(-7, 7)), min_size=1, max_size=3))
def test_overlap_and_density_agree_with_counting(axes):
    shape, strides = zip(*axes, strict=True)
    desc = Desc(shape, "int8", strides)
    offsets = oracle.offsets(desc)
    distinct = len(np.unique(offsets)) == offsets.size
    assert overlaps_itself(desc) == (not distinct)
    assert is_dense(desc) == (distinct and offsets.size == desc.nbytes and offsets.flat[0] == 0)


@given(NOT_EMPTY)
def test_packed_keeps_blocks_and_closes_gaps(desc):
    tight = packed(desc)
    assert (tight.shape, tight.dtype, tight.blocks) == (desc.shape, desc.dtype, desc.blocks)
    offsets = oracle.offsets(tight, tight.padded_shape).ravel()
    assert (
        sorted(offsets) == list(range(math.prod(tight.padded_shape))) == list(range(tight.nbytes))
    )
    if 0 not in desc.strides and min(desc.strides, default=0) >= 0:
        before = oracle.offsets(desc, desc.padded_shape).ravel()
        np.testing.assert_array_equal(np.argsort(offsets), np.argsort(before))
