"""What holds for the CPU and for both CUDA kernels alike."""

import math

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mmstore import Desc
from tests.kernels import oracle
from tests.kernels.checks import check, check_any_layouts
from tests.kernels.guarded import guarded
from tests.layout.strategies import SMALL_SIDES, descs, shapes

F32, U8 = "float32", "uint8"


@settings(max_examples=300)
@given(
    st.data(),
    shapes(SMALL_SIDES, max_rank=5, max_elements=2000),
    st.sampled_from([("u1", "u1"), (">f2", ">f2"), ("c16", "c16"), ("u1", "f4"), (">i4", "f8")]),
)
def test_any_small_layout_to_any_other(prepare, data, shape, dtypes):
    check(
        prepare,
        data.draw(descs(shape, dtypes[0])),
        data.draw(descs(shape, dtypes[1], writable=True)),
    )


def test_any_layout_to_any_other(prepare):
    check_any_layouts(prepare, F32)


@pytest.mark.usefixtures("everything_is_large")
@pytest.mark.parametrize("shift", [1, 4, 16, 63])
@pytest.mark.parametrize(
    ("source", "target"),
    [("nchw", "nChw16c"), ("nhwc", "nchw"), ("nhwc", "nChw16c"), ("nchw", "nchw")],
)
@pytest.mark.parametrize("channels", [3, 32])
def test_buffers_may_have_any_alignment(prepare, shift, source, target, channels):
    source, target = (Desc((2, channels, 32, 32), F32, tag) for tag in (source, target))
    src = oracle.noise(source.nbytes + 3)[3:]
    whole = guarded(np.full(target.nbytes + 64, oracle.GAP, np.uint8), at_end=False)
    dst = whole[shift : shift + target.nbytes]
    prepare(source, target)(src, dst)
    assert np.array_equal(dst, oracle.write(oracle.read(src, source), target))
    assert set(whole[:shift]) == set(whole[shift + target.nbytes :]) == {oracle.GAP}


@pytest.mark.parametrize("shape", [(1, 3, 2, 2), (1, 3, 32, 32)])
def test_padding_is_positive_zero_under_a_negative_scale(prepare, shape):
    check(prepare, Desc(shape), Desc(shape, layout="nChw16c"), -2.0)


def test_padding_is_zero_bytes_in_a_dtype_that_has_no_zero(prepare):
    dst = np.full(4, oracle.GAP, np.uint8)
    prepare(Desc(1), Desc(1, ml_dtypes.float8_e8m0fnu, "A4a"))(np.ones(1, "f4").view("u1"), dst)
    assert dst.tolist() == [127, 0, 0, 0]


def test_equal_descs_keep_their_own_padding_and_gaps(prepare):
    padded, gapped = Desc((2, 3), U8, "aB4b"), Desc.blocked((2, 3), U8, (4, 1), [])
    assert padded == gapped
    for target in (padded, gapped, padded):
        check(prepare, Desc((2, 3), U8), target)


def test_rank_32(prepare):
    shape = (2, 1) * 12 + (1,) * 8
    values = np.arange(1 << 12, dtype=np.int32).reshape(shape)
    reversed_order = tuple(math.prod(shape[:axis]) for axis in range(32))
    dst = np.empty(values.nbytes, np.uint8)
    prepare(Desc(shape, "i4"), Desc(shape, "i4", reversed_order))(values.ravel().view("u1"), dst)
    assert dst.tobytes() == values.tobytes(order="F")


def test_offsets_past_four_gibibytes(prepare):
    far = Desc((3, 2), U8, (-(2**31 + 5), 1))
    sparse, back = np.zeros(far.nbytes, np.uint8), np.empty(6, np.uint8)
    prepare(Desc((3, 2), U8), far)(np.arange(1, 7, dtype=np.uint8), sparse)
    prepare(far, Desc((3, 2), U8))(sparse, back)
    assert (sparse[-2:].tolist(), back.tolist()) == ([1, 2], [1, 2, 3, 4, 5, 6])
