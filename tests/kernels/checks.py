"""Checks of an executor, given as its `prepare(source, target, scaling)`."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from mmstore import Desc
from mmstore.api.repack import scaling_of
from tests.kernels import oracle
from tests.kernels.guarded import guarded
from tests.layout.strategies import KERNEL_SIDES, descs, shapes


def scaling_for(source, target, scale=None, zero_point=None):
    return scaling_of(scale, zero_point, source, target.dtype)


def check(prepare, source, target, scale=None, *, places=(True, False)):
    """Repack between guard pages, and compare every byte of the target with the oracle's."""
    src = oracle.noise(source.nbytes)
    if source.dtype != target.dtype or scale:  # numbers that every dtype used here holds exactly
        src = (src[:: source.dtype.itemsize] % 64).astype(source.dtype).view(np.uint8)
    values = oracle.read(src, source)
    expected = oracle.write(
        (values * np.float32(scale) if scale else values).astype(target.dtype), target
    )
    for at_end in places:
        dst = guarded(np.full(target.nbytes, oracle.GAP, np.uint8), at_end)
        run = prepare(source, target, scaling_for(source, target, scale))
        run(guarded(src, at_end, writable=False), dst)
        assert np.array_equal(dst, expected), (source, target)


def check_scaled(prepare, source, target, axes):
    """Like `check`, with a scale and a zero point of its own for each index of `axes`."""
    rng = np.random.default_rng(1)
    sides = [length if axis in axes else 1 for axis, length in enumerate(source.shape)]
    scale, zero_point = rng.uniform(-2, 2, sides).astype("f4"), rng.integers(1, 50, sides)
    src = rng.integers(0, 128, source.nbytes // source.dtype.itemsize).astype(source.dtype)
    values = oracle.read(src := src.view(np.uint8), source).astype(
        np.result_type("f4", source.dtype)
    )
    if target.dtype.kind in "iu":
        limits = np.iinfo(target.dtype)
        values = np.rint(values * scale + zero_point.astype("f4")).clip(limits.min, limits.max)
    else:
        values = (values - zero_point.astype("f4")) * scale
    expected = oracle.write(np.asarray(values).astype(target.dtype), target)
    run = prepare(source, target, scaling_for(source, target, scale, zero_point))
    for at_end in (True, False):
        dst = guarded(np.full(target.nbytes, oracle.GAP, np.uint8), at_end)
        run(guarded(src, at_end, writable=False), dst)
        assert np.array_equal(dst, expected), (source, target, axes)


def check_any_layouts(prepare, dtype):
    @settings(max_examples=300)
    @given(st.data(), shapes(KERNEL_SIDES, min_rank=2))
    def run(data, shape):
        check(
            prepare, data.draw(descs(shape, dtype)), data.draw(descs(shape, dtype, writable=True))
        )

    run()


def convert_with(prepare, values, dtype, scale=None, zero_point=None):
    source, target = Desc(values.shape, values.dtype), Desc(values.shape, dtype)
    dst = np.full(target.nbytes, oracle.GAP, np.uint8)
    run = prepare(source, target, scaling_for(source, target, scale, zero_point))
    run(values.reshape(-1).view(np.uint8), dst)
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
