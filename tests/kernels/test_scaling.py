"""Scales and zero points for each channel, on every executor."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mmstore import Desc, MismatchError, UnsupportedError
from tests.kernels.checks import check_scaled, convert_with, scaling_for
from tests.layout.strategies import KERNEL_SIDES, descs, shapes


@settings(max_examples=200)
@given(st.data(), shapes(KERNEL_SIDES, min_rank=1))
def test_any_channels_of_any_layouts(prepare, data, shape):
    axes = data.draw(st.sets(st.integers(0, len(shape) - 1), max_size=2))
    source, target = (
        data.draw(descs(shape, "float32")),
        data.draw(descs(shape, "f4", writable=True)),
    )
    check_scaled(prepare, source, target, axes)


@pytest.mark.parametrize(
    ("values", "source", "target", "expected"),
    [
        ([0.25, -1, 99], "float32", "int8", [4, -1, 127]),  # 3.5 is a tie once 3 is added
        ([0.75, -1, np.nan], "float64", "uint16", [4, 0, 0]),
        ([3, 4, 255], "uint8", "float32", [0, 4, 504]),
        ([3, 4, 127], "int8", "int8", [0, 4, 127]),
        ([3, 2.5, np.inf], "float16", "float32", [0, -2, np.inf]),
    ],
)
def test_the_zero_point_is_the_targets_only_when_quantizing(
    prepare_cast, values, source, target, expected
):
    found = convert_with(prepare_cast, np.array(values, source), target, [2, 4, 2], 3)
    assert found.tolist() == expected


def test_the_product_is_rounded_before_the_zero_point_is_added(prepare_cast):
    values, scale = np.full(4096, 4097, np.float32), 4097.0  # 2**24 + 2**13 + 1 loses its 1
    assert set(convert_with(prepare_cast, values, "int8", scale, -(2**24 + 2**13))) == {0}


def test_a_zero_point_of_zero_keeps_the_sign_of_zero(prepare_cast):
    found = convert_with(prepare_cast, np.float32([-0.0, 0, 1]), "f4", 2, [-0.0, -0.0, 1])
    assert np.signbit(found).tolist() == [True, False, False]


def test_each_complex_number_has_its_own_scale(prepare_cast):
    found = convert_with(prepare_cast, np.complex64([1 + 2j, 3j]), "complex64", [2, -1])
    assert found.tolist() == [2 + 4j, -3j]


@pytest.mark.parametrize("name", ["scale", "zero_point"])
@pytest.mark.parametrize(
    "value", [np.nan, np.inf, 1e39, 10**400, 2j, "2", [1, np.nan], [1, None], [[1], 2], {}]
)
def test_what_is_not_finite_and_real_is_refused(name, value):
    with pytest.raises(UnsupportedError, match=f"{name} must be a real number"):
        scaling_for(Desc(2), Desc(2), **{name: value})


def test_the_error_names_the_first_value_that_is_not_finite():
    scale = np.ones((2048, 1))
    scale[300] = np.inf  # as for a channel of zeros
    with pytest.raises(UnsupportedError, match=r"but scale\[300, 0\] is inf$"):
        scaling_for(Desc((2048, 2)), Desc((2048, 2)), scale)


def test_an_array_that_does_not_broadcast_is_refused_with_the_shape_that_would():
    desc = Desc((8, 4, 3, 3))
    with pytest.raises(MismatchError, match=r"axis 0, reshape it to \(8, 1, 1, 1\)"):
        scaling_for(desc, desc, np.ones(8))
    with pytest.raises(MismatchError, match=r"zero_point has shape \(1, 1, 1, 1, 1\)"):
        scaling_for(desc, desc, 2, np.ones((1,) * 5))


def test_complex_numbers_have_no_zero_point():
    with pytest.raises(UnsupportedError, match="no zero point"):
        scaling_for(Desc(2), Desc(2, "complex64"), 2, 1)
