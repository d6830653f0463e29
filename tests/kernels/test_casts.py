import functools
import itertools

import ml_dtypes
import numpy as np
import pytest

from mmstore import UnsupportedError
from mmstore.kernels import casts, cpu
from mmstore.kernels.cpu.program import FUSED
from mmstore.layout.dtypes import DTYPES
from tests.kernels import exact, oracle
from tests.kernels.checks import convert_with, hard_values
from tests.layout.fixture import DTYPES as ONEDNN_DTYPES
from tests.layout.fixture import ONEDNN


@pytest.fixture
def convert(prepare_cast):
    return functools.partial(convert_with, prepare_cast)


def assert_exact(values, results, dtype):
    for value, result in zip(exact.to_python(values), exact.to_python(results), strict=True):
        if "e8m0" in dtype.name and 0 < value < 2.0**-126:
            continue  # there is no zero to round to, and ml_dtypes decides
        # repr tells -0.0 from 0.0, and makes NaN equal to NaN.
        assert repr(result) == repr(exact.cast(value, dtype)), f"{value!r} to {dtype}"


@pytest.mark.parametrize("source", DTYPES)
def test_every_pair_of_dtypes_rounds_once_to_nearest_even(convert, source):
    values = hard_values(DTYPES[source])
    for target in DTYPES.values():
        if values.dtype.kind == "c" and target.kind != "c":
            with pytest.raises(UnsupportedError, match="imaginary"):
                convert(values, target)
        else:
            assert_exact(values, convert(values, target), target)


@pytest.mark.parametrize(("source", "target"), FUSED)
@pytest.mark.parametrize("scale", [None, -0.37])
def test_vector_casts_agree_with_numpy(convert, source, target, scale):
    source, target = DTYPES[source], DTYPES[target]
    noise = oracle.noise(source.itemsize << 17).view(source)
    every_half = np.arange(1 << 16, dtype=np.uint16).view(source)
    values = np.concatenate([hard_values(source), noise, every_half])
    with np.errstate(all="ignore"):
        product = values.astype(np.float64 if source == np.float64 else np.float32)
        product *= product.dtype.type(scale or 1)
        if target.kind in "iu":
            product = np.nan_to_num(np.rint(product)).clip(
                np.iinfo(target).min, np.iinfo(target).max
            )
        expected = product.astype(target).astype(np.float32)
        found = convert(values, target, scale).astype(np.float32)
    np.testing.assert_array_equal(found, expected)
    numbers = ~np.isnan(expected)
    np.testing.assert_array_equal(np.signbit(found[numbers]), np.signbit(expected[numbers]))


@pytest.mark.parametrize("name", ["bf16", "f16", "s8", "u8", "s32"])
def test_casts_agree_with_onednn(convert, name):
    values = np.array(ONEDNN["casts"]["f32_bits"], np.uint32).view(np.float32)
    record, found = ONEDNN["casts"][name], convert(values, ONEDNN_DTYPES[name])
    results = (found.view(np.uint16) if "f" in name else found).tolist()
    for index, (value, result) in enumerate(zip(values, results, strict=True)):
        expected = record["onednn"][index]
        if np.isnan(value) and "f" not in name:
            expected = 0  # oneDNN's answer depends on the CPU
        elif name == "s32" and value >= 2**31:
            expected = 2**31 - 1  # oneDNN stops at the largest float32 below
        elif name == "f16" and value == 0:
            expected = record["astype"][index]  # oneDNN loses the sign of zero
        assert result == expected, value


def test_scales_and_zero_points_agree_with_onednn(convert):
    cases = [c for c in ONEDNN["scaled_casts"] if not {"src_scale", "dst_scale"} <= set(c)]
    for case in cases:
        values = np.array(case["src"], ONEDNN_DTYPES[case["src_dtype"]])
        scale = case.get("src_scale") or 1 / np.float32(case["dst_scale"])
        scale = scale[:, None] if "axis" in case else scale
        zero_point = case.get("src_zero_point") or case.get("dst_zero_point")
        found = convert(values, ONEDNN_DTYPES[case["dst_dtype"]], scale, zero_point)
        assert found.tolist() == case["dst"]
    assert len(cases) == 7


@pytest.mark.parametrize(
    ("source", "target", "product"),
    [
        ("int16", "float32", np.float32),
        ("float8_e4m3fn", "float32", np.float32),
        ("int32", "float32", np.float64),
        ("float32", "float64", np.float64),
        ("float32", "int64", np.float64),
        ("bool", "float32", np.float32),
    ],
)
def test_a_scale_multiplies_in_float32_unless_a_dtype_needs_more(convert, source, target, product):
    values, scale = np.arange(-40, 40).astype(source), 1e9 / 3
    products = values.astype(product) * product(scale)
    assert_exact(products, convert(values, target, scale), DTYPES[target])


def test_a_scale_applies_to_each_part_of_a_complex_number(convert):
    assert convert(np.array([complex(np.inf, 1)]), "complex64", 2).tolist() == [complex(np.inf, 2)]


def test_a_scale_of_one_keeps_every_bit(convert):
    assert convert(np.array([2**62 + 1]), "int64", 1.0).tolist() == [2**62 + 1]


def test_zero_scales_keep_their_signs(convert):
    signs = [np.signbit(convert(np.ones(1, "f4"), "f4", zero))[0] for zero in (0.0, -0.0)]
    assert signs == [False, True]


@pytest.mark.parametrize(
    ("source", "target", "scale", "old", "new"),
    [
        ("f4", "f4", 0.0, [0x7F800000, 0xFF800000, 0x7F800001], [0xFFC00000] * 2 + [0x7FC00001]),
        ("f4", "f4", -1e-60, [0x7F800000, 0x7F7FFFFF], [0xFFC00000, 0x80000000]),
        ("f4", "f4", 2.0, [0x7F800000, 0xFF800001], [0x7F800000, 0xFFC00001]),
        (
            "f8",
            "f4",
            0.0,
            [0x7FF << 52, 0xFFF << 52, 0x7FF9 << 48],
            [0xFFC00000] * 2 + [0x7FC80000],
        ),
        ("f4", "f2", None, [0x7F800001, 0xFF802000, 0x477FF000], [0x7E00, 0xFE01, 0x7C00]),
        ("f2", "f4", None, [0x7C01, 0xFE01, 0x0001], [0x7FC02000, 0xFFC02000, 0x33800000]),
    ],
)
def test_a_nan_has_the_same_bits_on_every_processor(source, target, scale, old, new):
    values = np.array(old * 200, f"u{source[1]}").view(source)
    in_numpy = casts.cast(values, np.dtype(target), scale)
    for found in (convert_with(cpu.prepare, values, target, scale), in_numpy):
        assert found.view(f"u{target[1]}").tolist() == new * 200


@pytest.mark.parametrize("code", ["i2", "u4", "i8", "f2", "f4", "f8", "c8", "c16"])
def test_byte_order_changes_keep_every_bit(convert, code):
    little = oracle.noise(4096).view(f"<{code}")
    assert convert(little, f">{code}").tobytes() == little.byteswap().tobytes()
    assert convert(little.view(f">{code}"), f"<{code}").tobytes() == little.byteswap().tobytes()


@pytest.mark.parametrize(
    ("source", "target"), list(itertools.permutations([">i2", ">f8", "f4"], 2))
)
def test_casts_take_and_give_big_endian(convert, source, target):
    assert convert(np.array([-2, 300], source), target).tolist() == [-2, 300]
    assert convert(np.array([-2, 300], source), ml_dtypes.bfloat16, 2).tolist() == [-4, 600]
