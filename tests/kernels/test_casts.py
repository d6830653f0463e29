import itertools

import ml_dtypes
import numpy as np
import pytest

from mmstore import Desc, UnsupportedError
from mmstore.kernels.cpu import prepare
from mmstore.kernels.cpu.program import FUSED
from mmstore.layout.dtypes import DTYPES
from tests.kernels import exact, oracle
from tests.layout.fixture import DTYPES as ONEDNN_DTYPES
from tests.layout.fixture import ONEDNN


def convert(values, dtype, scale=None):
    source, target = Desc(values.shape, values.dtype), Desc(values.shape, dtype)
    dst = np.full(target.nbytes, oracle.GAP, np.uint8)
    prepare(source, target, scale)(values.reshape(-1).view(np.uint8), dst)
    return dst.view(target.dtype).reshape(values.shape)


def hard_values(dtype):
    """Return values of `dtype` at and beside the ties and limits of every other dtype."""
    if dtype.kind == "b":
        return np.array([False, True])
    if dtype.itemsize == 1:
        return np.arange(256, dtype=np.uint8).view(dtype)
    ties = [1 + odd * 2.0**-bits for bits in (1, 3, 4, 5, 8, 11, 24) for odd in (1, 3)]
    if dtype.kind in "iu":
        limits = np.iinfo(dtype)
        centres = [0, 65520, *(1 << n for n in (7, 8, 15, 16, 24, 31, 32, 53, 63, 64))]
        centres += [int(tie * 2**n) for tie in ties for n in (5, 14, 30, 62)]
        near = {sign * n + k for n in centres for k in (-1, 0, 1) for sign in (1, -1)}
        return np.array(sorted(n for n in near if limits.min <= n <= limits.max), dtype)
    if dtype.kind == "c":
        parts = hard_values(np.dtype(f"f{dtype.itemsize // 2}"))
        return np.stack([parts, parts[::-1]], axis=1).view(dtype).ravel()
    centres = [0, 0.5, 2.5, 127.5, 254.5, 464, 61440, 65520, 2**31, 2**32, 2**63, 2**64, *ties]
    centres += [odd * 2.0**-n for n in (7, 10, 11, 17, 18, 25, 134, 150) for odd in (1, 3)]
    with np.errstate(all="ignore"):
        values = np.array([*centres, 3.3961775292304e38, np.inf, np.nan]).astype(dtype)
    bits = np.concatenate([values, -values]).view(f"i{dtype.itemsize}")
    return np.concatenate([bits - 1, bits, bits + 1]).view(dtype)


def assert_exact(values, results, dtype):
    for value, result in zip(exact.to_python(values), exact.to_python(results), strict=True):
        if "e8m0" in dtype.name and 0 < value < 2.0**-126:
            continue  # there is no zero to round to, and ml_dtypes decides
        # repr tells -0.0 from 0.0, and makes NaN equal to NaN.
        assert repr(result) == repr(exact.cast(value, dtype)), f"{value!r} to {dtype}"


@pytest.mark.parametrize("source", DTYPES)
def test_every_pair_of_dtypes_rounds_once_to_nearest_even(source):
    values = hard_values(DTYPES[source])
    for target in DTYPES.values():
        if values.dtype.kind == "c" and target.kind != "c":
            with pytest.raises(UnsupportedError, match="imaginary"):
                convert(values, target)
        else:
            assert_exact(values, convert(values, target), target)


@pytest.mark.parametrize(("source", "target"), FUSED)
@pytest.mark.parametrize("scale", [None, -0.37])
def test_vector_casts_agree_with_numpy(source, target, scale):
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
def test_casts_agree_with_onednn(name):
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


def test_scales_agree_with_onednn():
    checked = 0
    for case in ONEDNN["scaled_casts"]:
        scales = {key: value for key, value in case.items() if key.endswith(("scale", "point"))}
        if list(scales) not in (["src_scale"], ["dst_scale"]) or "axis" in case:
            continue
        scale = scales.get("src_scale") or float(1 / np.float32(scales["dst_scale"]))
        values = np.array(case["src"], ONEDNN_DTYPES[case["src_dtype"]])
        assert convert(values, ONEDNN_DTYPES[case["dst_dtype"]], scale).tolist() == case["dst"]
        checked += 1
    assert checked == 3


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
def test_a_scale_multiplies_in_float32_unless_a_dtype_needs_more(source, target, product):
    values, scale = np.arange(-40, 40).astype(source), 1e9 / 3
    products = values.astype(product) * product(scale)
    assert_exact(products, convert(values, target, scale), DTYPES[target])


def test_a_scale_applies_to_each_part_of_a_complex_number():
    assert convert(np.array([complex(np.inf, 1)]), "complex64", 2).tolist() == [complex(np.inf, 2)]


def test_a_scale_of_one_keeps_every_bit():
    assert convert(np.array([2**62 + 1]), "int64", 1.0).tolist() == [2**62 + 1]


def test_zero_scales_keep_their_signs():
    signs = [np.signbit(convert(np.ones(1, "f4"), "f4", zero))[0] for zero in (0.0, -0.0)]
    assert signs == [False, True]


@pytest.mark.parametrize("scale", [np.nan, np.inf, 1e39, 10**400, 2j, "2", [2], np.ones(2)])
def test_a_scale_must_be_one_finite_real_number(scale):
    with pytest.raises(UnsupportedError, match="scale"):
        prepare(Desc(2), Desc(2), scale)


@pytest.mark.parametrize("code", ["i2", "u4", "i8", "f2", "f4", "f8", "c8", "c16"])
def test_byte_order_changes_keep_every_bit(code):
    little = oracle.noise(4096).view(f"<{code}")
    assert convert(little, f">{code}").tobytes() == little.byteswap().tobytes()
    assert convert(little.view(f">{code}"), f"<{code}").tobytes() == little.byteswap().tobytes()


@pytest.mark.parametrize(
    ("source", "target"), list(itertools.permutations([">i2", ">f8", "f4"], 2))
)
def test_casts_take_and_give_big_endian(source, target):
    assert convert(np.array([-2, 300], source), target).tolist() == [-2, 300]
    assert convert(np.array([-2, 300], source), ml_dtypes.bfloat16, 2).tolist() == [-4, 600]
