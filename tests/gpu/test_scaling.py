"""Scales and zero points for each channel, on every route to, from and between GPUs."""

import numpy as np
import pytest

import mmstore as mm
from mmstore.copy import cuda, pinned
from mmstore.copy.run import copy
from mmstore.kernels.scaling import as_scaling

ROUTES = [("cpu", "cuda:0"), ("cuda:0", "cpu"), ("cuda:0", "cuda:0"), ("cuda:0", "cuda:1")]
SHAPE = (5, 37, 150)


@pytest.fixture
def small_pieces(gpu, monkeypatch):
    """A GPU to which a tensor of `SHAPE` goes in many pieces, cut along more than one axis."""
    monkeypatch.setattr(pinned, "CAPACITY", 8192)
    monkeypatch.setattr(cuda, "SLAB", 20_000)
    return gpu


def sample(shape, axes):
    """Return values, a scale and a zero point for each index of `axes`, and the values as int8."""
    rng = np.random.default_rng(0)
    sides = [length if axis in axes else 1 for axis, length in enumerate(shape)]
    values, scale = rng.normal(0, 20, shape).astype("f4"), rng.uniform(-2, 2, sides).astype("f4")
    zero_point = rng.integers(1, 40, sides).astype("f4")
    quantized = np.rint(values * scale + zero_point).clip(-128, 127).astype(np.int8)
    return values, {"scale": scale, "zero_point": zero_point}, quantized


def physical(tensor):
    return tensor.buffer.tobytes() if tensor.device == "cpu" else tensor.buffer.get().tobytes()


def require(gpu, device):
    if device == "cuda:1" and gpu.count < 2:
        pytest.skip("there is only one GPU")


@pytest.mark.parametrize(("start", "end"), ROUTES)
@pytest.mark.parametrize(
    ("old", "new", "axes"),
    [
        ("abc", "abc", set()),  # cut as one flat run
        ("abc", "abc", {1}),
        ("abc", "abc", {0, 1, 2}),
        ("cab", "aBc16b", {1}),  # the last block is padded
        ("aBc8b", "cba", {0, 2}),
        ((-5550, 150, -1), (1, -5, 185), {0, 1}),
    ],
)
def test_each_piece_has_its_own_channels(small_pieces, start, end, old, new, axes):
    require(small_pieces, end)
    values, factors, quantized = sample(SHAPE, axes)
    source, desc = mm.repack(values, old, device=start), mm.Desc(SHAPE, "int8", new)
    target = mm.Repack(source.desc, desc, **factors)(source, mm.zeros(desc, end))
    assert physical(target) == physical(mm.repack(quantized, new))


@pytest.mark.parametrize(("start", "end"), ROUTES)
@pytest.mark.parametrize("shape", [(), (9001,), (2, 5000)])
def test_the_same_desc_on_both_sides_is_still_scaled(small_pieces, start, end, shape):
    require(small_pieces, end)
    values, factors, _ = sample(shape, {0})
    found = mm.repack(mm.repack(values, device=start), device=end, **factors)
    np.testing.assert_array_equal(found, (values - factors["zero_point"]) * factors["scale"])


def test_a_tensor_is_scaled_in_place(gpu):
    values, factors, _ = sample(SHAPE, {1})
    there = mm.repack(values, device="cuda")
    mm.Repack(there.desc, there.desc, **factors)(there, there)
    np.testing.assert_array_equal(there, (values - factors["zero_point"]) * factors["scale"])


def test_a_stored_tensor_is_scaled_on_its_way_from_the_file(small_pieces, path):
    values, factors, quantized = sample(SHAPE, {0, 1})
    mm.save({"w": values}, path)
    with mm.open(path) as store:
        found = mm.repack(store["w"], dtype="int8", device="cuda", **factors)
    np.testing.assert_array_equal(found, quantized)
    if card := small_pieces.card:
        assert card.calls["kernel"] >= values.nbytes // pinned.CAPACITY


def test_plans_that_differ_only_in_their_values_are_kept_apart(gpu):
    there = mm.repack(np.ones((2, 3), np.float32), device="cuda")
    for scale in [2, 3, 4], [2, 3, 5], [[2], [3]], [0.0, 1, 2], [-0.0, 1, 2]:
        expected = np.broadcast_to(np.float32(scale), (2, 3))
        assert physical(mm.repack(there, scale=scale)) == expected.tobytes()


@pytest.mark.parametrize(("start", "end"), ROUTES)
def test_without_kernels_a_scaled_copy_is_refused_untouched(gpu_without_cupy, start, end):
    require(gpu_without_cupy, end)
    source = mm.repack(np.ones((2, 3), np.float32), device=start)
    target = mm.zeros(desc := source.desc, end)
    scaling = as_scaling([2, 3, 4], None, desc.shape, desc.dtype, desc.dtype)
    with pytest.raises(mm.DeviceError, match=r"copying .* needs CuPy"):
        copy(source._view, target._view, scaling)
    assert not np.asarray(target).any()


@pytest.mark.parametrize("start", ["cpu", "cuda:0"])
def test_batches_are_normalized_on_the_card(gpu, start):
    images = np.random.default_rng(0).integers(0, 256, (10, 3, 8, 8), np.uint8)
    mean, scale = np.float32([[[120]], [[110]], [[100]]]), np.float32([[[0.5]], [[0.3]], [[0.1]]])
    tensors = [mm.repack(each, device=start) for each in (images, np.arange(10))]
    options = {"dtype": "float32", "layout": "nhwc", "scale": scale, "zero_point": mean}
    steps = zip(*mm.batches(*tensors, size=4, device="cuda:0", **options), strict=True)
    found, labels = (np.concatenate([np.asarray(part) for part in parts]) for parts in steps)
    assert np.array_equal(found, (images - mean) * scale) and labels.tolist() == list(range(10))
