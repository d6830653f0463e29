import copy
import pickle

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mmstore import Desc, LayoutError, UnsupportedError
from tests.kernels import oracle
from tests.layout.strategies import descs, shapes

ANY_DESC = shapes().flatmap(lambda shape: descs(shape, "int16"))


@given(st.data(), shapes(st.integers(0, 4), max_rank=2))
def test_descs_are_equal_exactly_when_sizes_and_offsets_are(data, shape):
    first, second = data.draw(descs(shape, "int8")), data.draw(descs(shape, "int8"))
    same_offsets = np.array_equal(oracle.offsets(first), oracle.offsets(second))
    assert (first == second) == (first.nbytes == second.nbytes and same_offsets)
    assert first != second or hash(first) == hash(second)


@pytest.mark.parametrize(
    ("shape", "first", "second", "equal"),
    [
        ((2, 3), None, "C", True),
        ((2, 3), "ab", (3, 1), True),
        ((2, 3, 4, 5), "nhwc", "acdb", True),
        ((2, 1, 4, 5), "nhwc", "nchw", True),
        ((2, 32), "aB16b", "ab", True),
        ((2, 16, 4, 5), "nChw16c", "nhwc", True),
        ((2, 20), "aB16b", "ab", False),
        ((1, 3), "aB4b", "aB8b", False),
        ((2, 3), "ab", "ba", False),
        ((3,), (1,), (-1,), False),
    ],
)
def test_spelling_does_not_matter(shape, first, second, equal):
    assert (Desc(shape, "int8", first) == Desc(shape, "int8", second)) == equal


def test_dtype_byte_order_and_shape_all_count():
    others = [Desc((2, 3), "<i4"), Desc((2, 3), ">i4"), Desc((2, 3), "<u4"), Desc((3, 2), "<i4")]
    assert len(set(others)) == 4
    assert others[0] != (2, 3)


@given(ANY_DESC)
def test_nbytes_holds_every_element_and_all_padding(desc):
    if 0 in desc.shape:
        assert desc.nbytes == 0
    else:
        assert desc.nbytes >= 2 * (oracle.offsets(desc, desc.padded_shape).max() + 1)


@given(ANY_DESC)
def test_a_desc_survives_pickle_copy_and_repr(desc):
    for twin in (pickle.loads(pickle.dumps(desc)), copy.deepcopy(desc), eval(repr(desc))):
        assert (twin, twin.strides, twin.blocks) == (desc, desc.strides, desc.blocks)


def test_a_desc_is_frozen():
    with pytest.raises(AttributeError):
        Desc(3).shape = (4,)


@pytest.mark.parametrize("dtype", ["bfloat16", ml_dtypes.bfloat16, np.dtype(ml_dtypes.bfloat16)])
def test_dtypes_may_be_named_in_several_ways(dtype):
    assert Desc(np.array([2, 3]), dtype) == Desc([2, 3], "bfloat16")


@pytest.mark.parametrize(
    ("shape", "layout", "message"),
    [
        ((2, -1), None, "negative size"),
        ((2.0, 3), None, "must be integers"),
        (None, None, "must be integers"),
        ((1,) * 33, None, "limit of 32"),
        ((2**31, 2**31), None, r"2\*\*62"),
        ((0, 2**70), None, r"2\*\*62"),
        ((2, 1), (1, 2**63), r"2\*\*62"),
        ((2, 3), (1,), "one stride per axis"),
        ((2, 3), (1.0, 2), "a tag or strides"),
        ((2, 3), 5, "a tag or strides"),
        ((2, 3), "nchw", "has 4 axes"),
        ((2, 3), "", "not a layout tag"),
        ((2, 3), "aa", "each letter"),
        ((2, 3), "ac", "each letter"),
        ((2, 3), "aB", "upper case"),
        ((2, 3), "ab4b", "upper case"),
        ((2, 3), "aB4c", "upper case"),
        ((2, 3), "aB0b", "not a layout tag"),
        ((2, 3), "aB4", "not a layout tag"),
        ((2, 3), "ab\n", "not a layout tag"),
        ((2, 3), "aB99999999b", "limit"),
        ((2, 3), "aB" + "2b" * 13, "limit"),
    ],
)
def test_a_bad_shape_or_layout_is_refused(shape, layout, message):
    with pytest.raises(LayoutError, match=message):
        Desc(shape, "float32", layout)


@pytest.mark.parametrize(
    ("strides", "blocks"),
    [
        ((16, 16), [(2, 16)]),
        ((16, 16), [(-1, 16)]),
        ((16, 16), [(1, 0)]),
        ((16, 16), [(1, 16, 2)]),
        ((16, 16), [16]),
        ((16, 16), None),
        ((-16, 16), [(1, 16)]),
        ((16,), [(1, 16)]),
    ],
)
def test_bad_blocks_are_refused(strides, blocks):
    with pytest.raises(LayoutError):
        Desc.blocked((2, 3), "float32", strides, blocks)


@pytest.mark.parametrize("dtype", [None, object, "U3", "datetime64[s]", "i4,i4", "float99", "V2"])
def test_an_unsupported_dtype_is_refused(dtype):
    with pytest.raises(UnsupportedError, match="not supported"):
        Desc(3, dtype)
