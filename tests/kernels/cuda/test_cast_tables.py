"""Every value of the small dtypes, and many of the large, is cast as the CPU casts it."""

import itertools

import numpy as np
import pytest

from mmstore.kernels import cpu
from mmstore.kernels.casts import cast
from mmstore.layout.dtypes import DTYPES
from tests.kernels import oracle
from tests.kernels.checks import convert_with, hard_values


def many_values(dtype):
    if dtype.kind == "b":
        return hard_values(dtype)
    if dtype.itemsize <= 2:
        return np.arange(256**dtype.itemsize, dtype=f"u{dtype.itemsize}").view(dtype)
    noise = oracle.noise(dtype.itemsize << 13).view(dtype)
    if dtype.kind in "iu":  # of every length
        middling = noise >> (np.arange(noise.size) % (8 * dtype.itemsize)).astype(dtype)
    else:  # in and around the range of the smaller floats
        powers = np.linspace(-160, 130, noise.size)
        with np.errstate(over="ignore"):
            middling = (2**powers * np.resize([1, -1], noise.size)).astype(dtype)
    return np.concatenate([hard_values(dtype), noise, middling])


def assert_same_bits(values, found, expected):
    """Any NaN may stand for any other."""
    if found.dtype.kind == "c":
        part = f"f{found.itemsize // 2}"
        values, found, expected = values.repeat(2), found.view(part), expected.view(part)
    bits = f"u{found.itemsize}"
    with np.errstate(invalid="ignore"):
        nan = (found != found) & (expected != expected)
    wrong = (found.view(bits) != expected.view(bits)) & ~nan
    assert not wrong.any(), (values[wrong][:5], found[wrong][:5], expected[wrong][:5])


@pytest.mark.parametrize("scale", [None, -0.37, 3e-39])
@pytest.mark.parametrize("source", DTYPES)
def test_every_pair_of_dtypes(prepare_cast, source, scale):
    values = many_values(DTYPES[source])
    for target in DTYPES.values():
        if values.dtype.kind != "c" or target.kind == "c":
            found = convert_with(prepare_cast, values, target, scale)
            assert_same_bits(values, found, cast(values, target, scale))


def hard_factors(count):
    """Return scales and zero points that cancel, tie, overflow and give subnormal numbers."""
    scales = [-0.37, 3e-39, 1, 0, 4097, 1e30, 0.5]
    zero_points = [0, 3, -0.5, 1e-40, -(2**24 + 2**13), 0.1, 128, -1e38, 1]
    return np.resize(scales, count), np.resize(zero_points, count)


@pytest.mark.parametrize("sizes", [(1, 1), (1, 4), (2, 4), (4, 1), (4, 4), (8, 2)], ids=str)
def test_channels_of_every_pair_of_dtypes_of_two_sizes(prepare_cast, sizes):
    """Each pair of sizes takes a build, and the cast's code is the same in all."""
    sources, targets = (
        [dtype for dtype in DTYPES.values() if dtype.itemsize == size and dtype.kind != "c"]
        for size in sizes
    )
    for source, target in itertools.product(sources, targets):
        values = np.resize(many_values(source), 1 << 16 if source.itemsize == 2 else 1 << 14)
        factors = hard_factors(values.size)
        found = convert_with(prepare_cast, values, target, *factors)
        assert_same_bits(values, found, cast(values, target, *factors))


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize(("source", "target"), [("float32", "int8"), ("float64", "int64")])
def test_channels_that_are_compiled_into_tiles(prepare_cuda, source, target, axis):
    values = np.resize(many_values(DTYPES[source]), (256, 256))
    factors = [np.expand_dims(each, 1 - axis) for each in hard_factors(256)]
    found = convert_with(prepare_cuda, values, target, *factors)
    assert_same_bits(values, found, cast(values, DTYPES[target], *factors))


@pytest.mark.parametrize(
    ("source", "target", "scale"),
    [
        ("float32", "bfloat16", None),
        ("float32", "float16", 0.5),
        ("float16", "int8", 3.0),
        ("float8_e4m3fn", "bfloat16", 0.013),
        ("bfloat16", "float8_e5m2", None),
        ("int64", "float64", None),
        ("float64", "bool", None),
    ],
)
def test_casts_that_are_compiled_into_tiles(prepare_cuda, source, target, scale):
    values = np.tile(many_values(DTYPES[source]), 20)[: 1 << 17]
    found = convert_with(prepare_cuda, values, target, scale)
    assert_same_bits(values, found, cast(values, DTYPES[target], scale))


@pytest.mark.parametrize("target", ["float16", "bfloat16"])
def test_a_narrowed_nan_has_the_bits_that_the_cpu_gives_it(prepare_cuda, target):
    values = oracle.noise(1 << 16).view(np.uint32)
    values[::5] |= 0x7F800000
    found, expected = (
        convert_with(prepare, values.view(np.float32), target).tobytes()
        for prepare in (prepare_cuda, cpu.prepare)
    )
    assert found == expected
