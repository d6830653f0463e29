import math
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mmstore import Desc, LayoutError, MismatchError, UnsupportedError
from mmstore.kernels.cpu import (
    compiler,
    executor,
    prepare,
    prepare_gather,
    prepare_unchecked,
    tuning,
)
from tests.kernels import oracle
from tests.kernels.checks import check, check_any_layouts, check_scaled
from tests.kernels.guarded import guarded
from tests.layout.strategies import KERNEL_SIDES, descs, shapes


@pytest.fixture
def kernels_used(monkeypatch):
    used, compiled = set(), compiler.compiled
    monkeypatch.setattr(compiler, "compiled", lambda v: used.add(v.kernel) or compiled(v))
    executor._prepare.cache_clear()
    return used


@pytest.mark.usefixtures("everything_is_large")
def test_any_layout_to_any_other_around_the_cache():
    check_any_layouts(prepare, "float32")


F32, BF16, U8 = "float32", "bfloat16", "uint8"


@pytest.mark.parametrize(
    ("kernel", "shape", "source", "target", "dtypes"),
    [
        ("transpose", (1100, 1040), "ba", "ab", (F32, F32)),
        ("transpose", (300, 16384), "ba", "ab", (U8, U8)),
        ("transpose", (4200, 512), "ba", "ab", (BF16, BF16)),
        ("transpose", (2113, 4160), "ba", "ab", (U8, U8)),  # too many pages for one strip
        ("transpose", (2080, 2049), "ab", "ba", (BF16, BF16)),
        ("transpose", (520, 1032), "ba", "ab", ("int64", "int64")),
        ("transpose", (3, 250, 56, 56), "nchw", "nChw16c", (F32, BF16)),
        ("transpose", (2, 3, 224, 224), "nchw", "nChw16c", (F32, F32)),
        ("transpose", (2, 3, 224, 224), "nChw16c", "nchw", (F32, F32)),
        ("transpose", (3, 9, 224, 224), "nhwc", "nchw", (F32, F32)),
        ("transpose", (250, 500, 3, 3), "oihw", "OIhw4i16o4i", (U8, U8)),
        ("transpose", (250, 500, 3, 3), "ohwi", "OIhw8i16o2i", (BF16, BF16)),
        ("unblock", (7, 3, 224, 224), "nChw16c", "nchw", (F32, F32)),
        ("unblock", (2, 250, 40, 54), "nChw16c", "nchw", (U8, F32)),
        ("unblock", (22, 64, 56, 56), "nChw64c", "nchw", (U8, U8)),
        ("unblock", (4, 16, 16400), (-262_400, 1, 16), (262_992, 16416, 1), (F32, F32)),
        ("staged", (2, 250, 56, 56), "nchw", "nhwc", (F32, F32)),
        ("staged", (1031, 1027), "ab", "ba", (F32, F32)),
        ("staged", (2051, 2055), "ab", "ba", (U8, U8)),
        ("deinterleave", (8, 3, 224, 224), "nhwc", "nchw", (U8, F32)),
        ("deinterleave", (5, 4, 33, 35), "nhwc", "nchw", (U8, U8)),
        ("interleave", (8, 3, 224, 224), "nchw", "nhwc", (F32, F32)),
        ("interleave", (5, 3, 33, 35), "nchw", "nhwc", (F32, U8)),
        ("short_runs", (2, 256, 56, 56), "nhwc", "nChw16c", (F32, F32)),
        ("short_runs", (2, 250, 56, 56), "nChw24c", "nChw16c", (F32, F32)),
        ("short_runs", (2, 250, 9, 9), "nChw16c", "nhwc", (F32, BF16)),
        ("short_runs", (70, 90), "ab", "ba", ("complex128", "complex128")),
        ("long_runs", (2_200_003,), "a", "a", (F32, BF16)),
        ("long_runs", (9, 150_001), (-150_003, 1), (150_002, 1), (F32, F32)),
        ("elements", (700, 1601), (3, -2100), (2, 1400), (F32, F32)),
        (None, (3, 70, 5, 1001), "nhwc", "nChw16c", (">i2", "float64")),
        (None, (300_001,), "a", (-1,), ("int32", "int16")),
        ("staged", (1024, 1104), "ba", "ab", (F32, F32)),  # rows that are whole pages apart
        ("staged", (1100, 1024), "ba", "ab", (F32, F32)),  # and columns
        ("staged", (1100, 4096), "ab", "ba", (U8, U8)),
        ("interleave", (250, 300), "ab", "BA16a16b4a", (U8, U8)),
        ("transpose", (250, 500), "oi", "OI8i16o2i", (F32, BF16)),
    ],
)
def test_each_kernel_at_full_size(
    three_threads, kernels_used, monkeypatch, kernel, shape, source, target, dtypes
):
    monkeypatch.setattr(tuning, "is_amd", lambda: False)  # the shapes are sized for a Xeon
    check(prepare, Desc(shape, dtypes[0], source), Desc(shape, dtypes[1], target))
    assert kernel in kernels_used if kernel else not kernels_used


@pytest.mark.parametrize(
    ("kernel", "shape", "source", "target", "dtypes", "axes"),
    [
        ("transpose", (70, 50, 3, 3), "oihw", "OIhw4i16o4i", (F32, "int8"), [0]),
        ("transpose", (70, 50, 3, 3), "oihw", "OIhw4i16o4i", (F32, "int8"), [1]),
        ("transpose", (70, 200), "oi", "OI4i16o4i", (F32, "int8"), [0]),
        ("transpose", (70, 130), "ab", "ba", (F32, F32), [0, 1]),
        ("staged", (1031, 1027), "ab", "ba", (F32, F32), [0]),
        ("staged", (1031, 1027), "ab", "ba", (F32, F32), [1]),
        ("unblock", (7, 3, 224, 224), "nChw16c", "nchw", (U8, F32), [2, 3]),
        ("interleave", (70, 200), "ab", "BA16a64b4a", (F32, "int8"), [1]),
        ("interleave", (5, 3, 33, 35), "nchw", "nhwc", (U8, F32), [1]),
        ("deinterleave", (5, 3, 33, 35), "nhwc", "nchw", (U8, F32), [1]),
        ("deinterleave", (5, 3, 33, 35), "nhwc", "nchw", (U8, F32), [1, 2]),
        ("long_runs", (2, 3, 70, 70), "nhwc", "nhwc", (U8, F32), [1]),
        ("long_runs", (2, 3, 70, 70), "nchw", "nchw", (U8, F32), [1]),
        ("short_runs", (90, 100), "ab", "ab", ("int8", F32), [0]),
        (None, (90, 100), "ab", "ba", ("float64", F32), [0]),
    ],
)
def test_each_kernel_finds_its_channels(
    three_threads, kernels_used, monkeypatch, kernel, shape, source, target, dtypes, axes
):
    monkeypatch.setattr(tuning, "is_amd", lambda: False)
    source, target = Desc(shape, dtypes[0], source), Desc(shape, dtypes[1], target)
    check_scaled(prepare, source, target, axes)
    assert kernel in kernels_used if kernel else not kernels_used


def test_scales_are_not_repeated_without_bound(kernels_used):
    source, target = Desc((2, 600, 2, 600)), Desc((2, 600, 2, 600), layout="cdab")
    check_scaled(prepare, source, target, [0, 2])
    assert not kernels_used


@pytest.mark.parametrize(("images", "kernel"), [(2, "transpose"), (4, "staged")])
def test_zen_writes_a_larger_target_through_its_cache(kernels_used, monkeypatch, images, kernel):
    monkeypatch.setattr(tuning, "is_amd", lambda: True)
    shape = (images, 250, 56, 56)
    check(prepare, Desc(shape, F32, "nchw"), Desc(shape, F32, "nhwc"))
    assert kernel in kernels_used


@pytest.mark.parametrize("is_amd", [False, True])
@pytest.mark.parametrize(
    ("kernel", "layout", "dtype"), [("unblock", "nChw16c", F32), ("long_runs", "nchw", BF16)]
)
def test_streams_on_either_makers_processor(monkeypatch, is_amd, kernel, layout, dtype):
    used, build = set(), compiler.compiled.__wrapped__  # which forgets the other maker's kernel
    monkeypatch.setattr(compiler, "compiled", lambda v: used.add(v.kernel) or build(v))
    monkeypatch.setattr(tuning, "is_amd", lambda: is_amd)
    executor._prepare.cache_clear()
    shape = (4, 250, 56, 56)
    check(prepare, Desc(shape, F32, layout), Desc(shape, dtype, "nchw"))
    assert kernel in used


def test_more_than_two_billion_elements():
    shape = (46_400, 46_336)
    assert math.prod(shape) > 2**31
    source = np.zeros(shape, np.uint8)  # pages that are only read take no memory
    rows, columns = np.random.default_rng(0).integers(0, min(shape), (2, 50))
    rows[0], columns[0] = shape[0] - 1, shape[1] - 1
    source[rows, columns] = marks = np.arange(1, 51)
    target = np.full(shape[::-1], oracle.GAP, np.uint8)
    prepare(Desc(shape, U8), Desc(shape, U8, "ba"))(source.ravel(), target.ravel())
    np.testing.assert_array_equal(target[columns, rows], marks)
    assert np.count_nonzero(target) == len(marks)


def test_a_cast_without_a_kernel_takes_bounded_memory(monkeypatch):
    monkeypatch.setenv("MMSTORE_THREADS", "2")
    source, target = Desc(1 << 23, "float64"), Desc(1 << 23, "int16")
    src, dst = np.zeros(source.nbytes, np.uint8), np.empty(target.nbytes, np.uint8)
    run = prepare(source, target)
    tracemalloc.start()
    run(src, dst)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4 << 20


@pytest.mark.parametrize("shift", [0, 4, -4, 5000])
@pytest.mark.parametrize("dtype", [F32, ">f4"])
def test_overlapping_buffers_act_as_if_the_source_were_copied_first(shift, dtype):
    source, target = Desc((64, 80)), Desc((64, 80), dtype, "ba")
    memory = np.arange(8000, dtype=np.float32).view(np.uint8)
    src, dst = memory[8:][: source.nbytes], memory[8 + shift :][: target.nbytes]
    expected = oracle.write(oracle.read(src, source).astype(dtype), target)
    prepare(source, target)(src, dst)
    assert np.array_equal(dst, expected)


@pytest.mark.parametrize("dtype", [F32, "int32"])
@pytest.mark.parametrize(
    "wrong",
    [
        np.zeros(23, U8),
        np.zeros(25, U8),
        np.zeros(24, F32),
        np.zeros(48, U8)[::2],
        np.zeros((4, 6), U8),
    ],
)
def test_a_wrong_buffer_is_refused_before_anything_is_written(wrong, dtype):
    run, right = prepare(Desc((2, 3)), Desc((2, 3), dtype, "ba")), np.full(24, 0x42, U8)
    with pytest.raises(MismatchError, match=r"the source .* needs 24 contiguous bytes"):
        run(wrong, right)
    with pytest.raises(MismatchError, match=r"the target .* needs 24 contiguous bytes"):
        run(right, wrong)
    assert set(right) == {0x42} and not wrong.any()


def test_a_read_only_target_is_refused():
    dst = guarded(np.zeros(24, U8), at_end=True, writable=False)
    with pytest.raises(UnsupportedError, match="read-only"):
        prepare(Desc((2, 3)), Desc((2, 3), layout="ba"))(np.ones(24, U8), dst)


def test_plans_are_cached_and_a_new_shape_compiles_nothing():
    def plan(side):
        return prepare_unchecked(Desc((side, side)), Desc((side, side), layout="ba"))

    assert plan(100) is plan(100)
    before = compiler.compiled.cache_info().misses
    for side in (101, 256, 777):
        plan(side)
    assert compiler.compiled.cache_info().misses == before


@given(st.data(), shapes(KERNEL_SIDES, min_rank=1, max_elements=20_000))
def test_a_gather_stays_inside_its_buffers(data, shape):
    axis = data.draw(st.integers(0, len(shape) - 1))
    indices = [
        *data.draw(st.lists(st.integers(0, shape[axis] - 1), max_size=4)),
        shape[axis] - 1,
        0,
    ]
    source = data.draw(descs(shape, F32))
    src = oracle.noise(source.nbytes)
    expected = oracle.read(src, source).take(indices, axis)
    target = data.draw(descs(expected.shape, F32, writable=True))
    for at_end in (True, False):
        dst = guarded(np.zeros(target.nbytes, U8), at_end)
        prepare_gather(source, target, axis)(guarded(src, at_end, False), dst, np.array(indices))
        assert oracle.read(dst, target).tobytes() == expected.tobytes()


@pytest.mark.parametrize("indices", [[0, 5], [-1, 0], [0], [0, 1, 2]])
def test_a_gather_refuses_indices_that_do_not_fit(indices):
    run = prepare_gather(Desc((5, 3), U8), Desc((2, 3), U8), 0)
    with pytest.raises(LayoutError, match="2 indices from 0 to 4"):
        run(np.zeros(15, U8), np.zeros(6, U8), np.array(indices))


@pytest.mark.parametrize("dtype", [U8, "int32"])
@pytest.mark.parametrize(
    ("row", "layout"), [((), "a"), ((70,), "ab"), ((700,), "ab"), ((40, 50), "acb")]
)
def test_a_gather_widens_labels_without_changing_them(dtype, row, layout):
    source, target = Desc((90, *row), dtype), Desc((64, *row), "int64", layout)
    src, indices = oracle.noise(source.nbytes), np.arange(89, 25, -1)
    dst = guarded(np.zeros(target.nbytes, U8), at_end=True)
    prepare_gather(source, target, 0)(guarded(src, True, False), dst, indices)
    np.testing.assert_array_equal(oracle.read(dst, target), oracle.read(src, source)[indices])


@pytest.mark.parametrize(("dtype", "rows"), [(F32, 24), (BF16, 48), (U8, 96)])
def test_blocks_of_a_line_and_a_half_take_tiles_of_half_a_line(monkeypatch, dtype, rows):
    lanes, compiled = set(), compiler.compiled
    monkeypatch.setattr(compiler, "compiled", lambda v: lanes.add(v.lanes) or compiled(v))
    shape = (2 * rows, 40, 3, 3)
    check(prepare, Desc(shape, dtype), Desc(shape, dtype, f"Acdb{rows}a"))
    assert lanes == {rows // 3}
