"""What is particular to the CUDA executor. The tests one folder up run on it too."""

import math
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mmstore import Desc, LayoutError, UnsupportedError
from mmstore.kernels.cuda import executor, launches, tiles
from mmstore.kernels.cuda.program import read_source
from mmstore.kernels.plan import Loop
from mmstore.kernels.scaling import Scaling
from tests.kernels import oracle
from tests.kernels.checks import check, check_scaled, scaling_for
from tests.kernels.cuda.executors import on_host
from tests.kernels.guarded import guarded
from tests.layout.strategies import KERNEL_SIDES, descs, shapes

F32, BF16, F16, U8, I8 = "float32", "bfloat16", "float16", "uint8", "int8"


def kernels(source, target, phases=(0, 0), scaling=None):
    """Return which kernel each launch runs, in alphabetical order."""
    codes = [launch.code for launch in launches(source, target, scaling, *phases)]
    return sorted("tiles" if code.endswith(read_source("tiles")) else "elements" for code in codes)


def along(axes, source, target, seed=0):
    """Return a scaling with a channel for each index of `axes`."""
    sides = [length if axis in axes else 1 for axis, length in enumerate(source.shape)]
    return scaling_for(source, target, np.random.default_rng(seed).uniform(1, 2, sides), 3)


def at_phases(prepare, source_phase, target_phase):
    """Return `prepare`, running on copies of the buffers that have these phases."""

    def shifted(source, target, scaling):
        def run(src, dst):
            old = guarded(np.pad(src, (source_phase, 0)), at_end=False, writable=False)
            new = guarded(np.pad(dst, (target_phase, 32), constant_values=oracle.GAP), at_end=False)
            prepare(source, target, scaling)(old[source_phase:], new[target_phase:-32])
            before, dst[:], after = np.split(new, [target_phase, -32])
            assert {*before, *after} == {oracle.GAP}

        return run

    return shifted


@pytest.mark.parametrize(
    "dtypes", [(U8, U8), (F16, F16), ("c16", "c16"), (U8, F32), (F32, BF16), (F32, U8)], ids=str
)
@pytest.mark.parametrize("tile_bytes", [1024, tiles._TILE_BYTES])
def test_any_layouts_at_any_phases(prepare_cuda, monkeypatch, dtypes, tile_bytes):
    monkeypatch.setattr(tiles, "_TILE_BYTES", tile_bytes)  # small tiles make many, with seams
    monkeypatch.setattr(executor, "_TILED_ELEMENTS", 200)

    @settings(max_examples=settings().max_examples // 2)
    @given(st.data(), shapes(KERNEL_SIDES, min_rank=2), st.integers(0, 255))
    def run(data, shape, phases):
        source = data.draw(descs(shape, dtypes[0]))
        target = data.draw(descs(shape, dtypes[1], writable=True))
        old, new = phases // 16 * source.dtype.itemsize, phases * target.dtype.itemsize
        check(at_phases(prepare_cuda, old % 16, new % 16), source, target, places=[True])

    run()


@pytest.mark.parametrize(
    ("expected", "shape", "source", "target", "dtypes"),
    [
        (["tiles"], (1100, 1024), "ba", "ab", (F32, F32)),
        (["tiles"], (1031, 1027), "ab", "ba", (F32, F32)),
        (["tiles"], (1031, 1027), "ab", "ba", (F16, F16)),
        (["tiles"], (1031, 1027), "ab", "ba", (U8, U8)),
        (["tiles"], (270, 290), "ab", "ba", ("c16", "c16")),
        (["tiles"], (4, 3, 224, 224), "nhwc", "nchw", (U8, F32)),
        (["tiles"], (4, 3, 224, 224), "nchw", "nhwc", (U8, U8)),
        (["tiles"], (2, 3, 99, 101), "nchw", "nChw16c", (F32, BF16)),
        (["tiles"], (2, 3, 99, 101), "nhwc", "nChw32c", (U8, U8)),
        (["tiles"] * 2, (2, 250, 28, 28), "nchw", "nChw16c", (F32, F32)),
        (["tiles"] * 2, (2, 250, 28, 28), "nChw16c", "nhwc", (F32, BF16)),
        (["tiles"], (256, 128, 3, 3), "oihw", "OIhw16i16o", (F16, F16)),
        (["tiles"], (700_003,), "a", "a", (F32, BF16)),
        (["tiles"], (9, 50_001), (-50_003, 1), (50_002, 1), (F32, F32)),
        (["tiles"], (300, 601), (3, -900), (2, 600), (F32, F32)),
        (["tiles"], (300, 601), (0, 1), "ba", (F32, F32)),
        (["tiles"], (300, 301), (4000, 9), "ab", (U8, U8)),  # a chunk holds one or two elements
        (["tiles"], (130, 170), "ab", "ba", (F32, "c8")),
        (["tiles"], (130, 170), "ab", "ba", ("c8", ">c16")),
        (["tiles"] * 2, (5000,), "a", "A16384a", (F32, F32)),  # more padding than a tile holds
        (["elements", "tiles"], (2, 5000), "ab", "AB2a16b", (F32, F32)),
        (["elements"], (50, 50), "ab", "ba", (F32, F32)),
        (["elements"], (50, 70), "AB7a3b", "BA4a5b", (F32, F32)),  # many boxes, one launch
    ],
)
def test_each_kernel_at_full_size(prepare_cuda, expected, shape, source, target, dtypes):
    source, target = Desc(shape, dtypes[0], source), Desc(shape, dtypes[1], target)
    check(prepare_cuda, source, target)
    assert kernels(source, target) == expected


@pytest.mark.parametrize("dtypes", [(F32, I8), (F32, F32)], ids=str)
def test_any_channels_at_any_phases(prepare_cuda, monkeypatch, dtypes):
    monkeypatch.setattr(tiles, "_TILE_BYTES", 1024)
    monkeypatch.setattr(executor, "_shared_tile_launch", tiles.tile_launch)  # none of another size
    monkeypatch.setattr(executor, "_TILED_ELEMENTS", 200)

    @settings(max_examples=settings().max_examples // 2)
    @given(st.data(), shapes(KERNEL_SIDES, min_rank=2), st.integers(0, 255))
    def run(data, shape, phases):
        source = data.draw(descs(shape, dtypes[0]))
        target = data.draw(descs(shape, dtypes[1], writable=True))
        axes = data.draw(st.sets(st.integers(0, len(shape) - 1), min_size=1))
        old, new = phases // 16 * source.dtype.itemsize, phases * target.dtype.itemsize
        check_scaled(at_phases(prepare_cuda, old % 16, new % 16), source, target, axes)

    run()


@pytest.mark.parametrize(
    ("expected", "shape", "source", "target", "dtypes", "axes"),
    [
        (["tiles"], (256, 128, 3, 3), "oihw", "OIhw4i16o4i", (F32, I8), {0}),
        (["tiles"] * 2, (250, 128, 3, 3), "oihw", "OIhw16i16o", (F32, I8), {0}),
        (["tiles"] * 2, (70, 3, 17, 17), "oihw", "OIhw16i16o", (F32, I8), {0}),
        (["tiles"], (301, 517), "ab", "ba", (F32, I8), {0}),
        (["tiles"], (2, 3, 224, 224), "nhwc", "nchw", (U8, F32), {1}),
        (["tiles"], (2, 3, 99, 101), "nhwc", "nchw", (U8, F32), {1}),
        (["tiles"], (2, 3, 99, 101), "nhwc", "nhwc", (U8, F32), {1}),
        (["tiles"], (2, 3, 99, 101), "nhwc", "nhwc", (U8, F32), set()),  # one zero point for all
        (["tiles"], (2, 3, 99, 101), "nchw", "nChw16c", (F32, F32), {1}),
        (["tiles"], (40, 11008), "ab", "ab", (I8, BF16), {0}),
        (["tiles"], (301, 517), "ab", "ab", (I8, BF16), {0}),  # chunks straddle rows
        (["tiles"], (301, 517), "ab", "ab", (I8, BF16), {1}),
        (["tiles"], (90, 32, 128), "abc", "abc", (I8, BF16), {0, 1}),  # groups within a row
        (["tiles"], (301, 517), (0, 1), (-520, -1), (F32, F32), {0, 1}),  # channels run backward
        (["tiles"] * 2, (5000,), "a", "A16384a", (F32, F32), {0}),
        (["elements"], (50, 70), "AB7a3b", "BA4a5b", (F32, F32), {0, 1}),
    ],
)
def test_channels_at_full_size(prepare_cuda, expected, shape, source, target, dtypes, axes):
    source, target = Desc(shape, dtypes[0], source), Desc(shape, dtypes[1], target)
    check_scaled(prepare_cuda, source, target, axes)
    assert kernels(source, target, scaling=along(axes, source, target)) == expected


@pytest.mark.parametrize("shape", [(1 << 20, 3, 224, 224), (64, 100_000, 56, 56)])
@pytest.mark.parametrize("layout", ["nchw", "nhwc"])
def test_a_table_grows_only_with_the_channels(shape, layout):
    source, target = Desc(shape, U8, "nhwc"), Desc(shape, F32, layout)
    scaling = along({1}, source, target)
    (launch,) = launches(source, target, scaling, 0, 0)
    assert kernels(source, target, scaling=scaling) == ["tiles"]
    assert 0 < launch.table.size - 8 * shape[1] < 1 << 17 and launch.params.size <= 4096


def test_other_values_for_the_channels_change_only_the_end_of_the_table():
    source, target = Desc((300, 400), I8), Desc((300, 400), BF16)
    (one,), (other,) = (
        launches(source, target, along({0}, source, target, seed), 0, 0) for seed in (1, 2)
    )
    assert one.code is other.code and one.params is other.params  # so it was planned once
    assert np.flatnonzero(one.table != other.table)[0] == one.table.size - 8 * 300


@pytest.mark.parametrize("phases", [(1, 0), (0, 2), (7, 13)])
@pytest.mark.parametrize(("dtype", "expected"), [(F32, "tiles"), (BF16, "elements")])
def test_misaligned_elements_move_in_tiles_but_are_cast_plainly(
    prepare_cuda, monkeypatch, phases, dtype, expected
):
    monkeypatch.setattr(executor, "_BLOCKS_PER_BOX", 3)  # so that threads loop
    source, target = Desc((130, 170), dtype), Desc((130, 170), F32, "ba")
    check(at_phases(prepare_cuda, *phases), source, target)
    assert kernels(source, target, phases) == [expected]


@pytest.mark.parametrize("phases", [(1, 0), (15, 4), (6, 3)])
def test_a_box_of_zeros_does_not_depend_on_where_the_source_is(prepare_cuda, phases):
    source, target = Desc(4, U8), Desc(4, U8, "A65536a")
    check(at_phases(prepare_cuda, *phases), source, target)
    assert kernels(source, target, phases) == ["elements", "tiles"]


def test_a_grid_of_too_many_axes_goes_to_the_plain_kernel(prepare_cuda, monkeypatch):
    monkeypatch.setattr(tiles, "_TILE_BYTES", 2)
    shape = (2,) * 18
    source, target = Desc(shape, U8), Desc(shape, U8, [1 << axis for axis in range(18)])
    check(prepare_cuda, source, target, places=[True])
    assert kernels(source, target) == ["elements"]


def test_threads_may_launch_at_once():
    source, target = Desc((300, 400)), Desc((300, 400), layout="ba")
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: check(on_host, source, target), range(8)))


@pytest.mark.parametrize("line", ["__syncthreads();", "finish_fetches();"])
def test_the_host_notices_a_missing_wait(line):
    def broken(source, target, scaling):
        return on_host(source, target, scaling, adapt=lambda code: code.replace(f"  {line}\n", ""))

    with pytest.raises(AssertionError, match="Desc"):
        check(broken, Desc((100, 100)), Desc((100, 100), layout="ba"))


def test_the_last_tile_of_more_than_four_billion_elements():
    """Only the pages that its block touches are ever given memory."""
    rows, columns = shape = 65_537, 65_539
    source, target = Desc(shape, U8), Desc(shape, U8, "ba")
    src, dst = np.zeros(shape, U8), np.zeros(shape[::-1], U8)
    src[-100:, -100:] = corner = oracle.noise(10_000).reshape(100, 100)
    (launch,) = launches(source, target, None, 0, 0)
    assert rows * columns / 20_000 < launch.blocks < rows * columns / 10_000

    def last_block_only(code):
        start = f"  if (blockIdx.x != {launch.blocks - 1}) return;\n  u32 number ="
        return code.replace("  u32 number =", start)

    on_host(source, target, adapt=last_block_only)(src.ravel(), dst.ravel())
    np.testing.assert_array_equal(dst[-100:, -100:], corner.T)


@pytest.mark.parametrize(
    ("expected", "shape", "source", "target"),
    [
        ("tiles", (1 << 20, 1 << 20), "ab", "ba"),
        ("tiles", (1 << 40,), "a", (-1,)),
        ("elements", (1 << 25, 1 << 25), "ab", "ba"),  # more tiles than a grid has blocks
        ("elements", (200, 200), (1 << 50, 1), "ba"),  # a tile's offsets overflow the table
        ("elements", (200, 200), "ba", (1 << 40, 1)),
    ],
)
def test_huge_tensors_have_small_valid_launches(expected, shape, source, target):
    source, target = Desc(shape, U8, source), Desc(shape, U8, target)
    (launch,) = launches(source, target, None, 0, 0)
    assert kernels(source, target) == [expected]
    assert 0 < launch.blocks < 2**31 and launch.shared <= 48 << 10
    assert 0 < launch.table.size < 1 << 17 and launch.params.size <= 4096
    assert expected == "elements" or launch.blocks * launch.shared >= math.prod(shape)


@given(st.integers(2, 2**31 - 1), st.integers(0, 2**31 - 1))
def test_a_block_number_is_divided_exactly(count, number):
    _, reciprocal, shift, *_ = tiles._grid_axis(tiles.Axis(Loop(count, 1, 1), 1, 1))
    assert reciprocal < 2**32
    for n in number, 2**31 - 1, (2**31 - 1) // count * count - 1:
        assert n * reciprocal >> shift == n // count


def test_nothing_is_launched_for_an_empty_tensor():
    source, target = Desc((3, 0)), Desc((3, 0), F16, "aB16b")
    for scaling in None, Scaling.of(np.ones((3, 1, 2))):
        assert launches(source, target, scaling, 0, 0) == ()


def test_shapes_scales_and_the_dtypes_of_a_move_make_no_new_kernel():
    def code(side, dtypes, scale=None):
        source, target = Desc((side, side), dtypes[0]), Desc((side, side), dtypes[1], "ba")
        return launches(source, target, scaling_for(source, target, scale), 0, 0)[0].code

    assert code(100, (F32, F16), 2) is code(777, (F32, F16), -0.1)
    assert code(100, (F32, F32)) is code(256, (">i4", ">i4"))


@pytest.mark.parametrize(
    ("error", "words", "source", "target"),
    [
        (LayoutError, "shapes are logical", Desc((2, 3)), Desc((3, 2))),
        (LayoutError, "share an address", Desc((2, 3)), Desc((2, 3), F32, (0, 1))),
        (UnsupportedError, "imaginary", Desc(0, "c8"), Desc(0)),
    ],
)
def test_what_the_cpu_refuses_is_refused(error, words, source, target):
    with pytest.raises(error, match=words):
        launches(source, target, None, 0, 0)


def test_planning_imports_neither_cupy_nor_numba():
    script = (
        "import sys, mmstore; from mmstore.kernels.cuda import launches;"
        "from mmstore.kernels.scaling import as_scaling; d = mmstore.Desc(10_000);"
        "assert launches(d, d, as_scaling(2, 1, d.shape, d.dtype, d.dtype), 0, 0);"
        "print(*sys.modules)"
    )
    modules = subprocess.run([sys.executable, "-c", script], capture_output=True, check=True).stdout
    assert not re.search(rb"\b(cupy|numba)\b", modules)
