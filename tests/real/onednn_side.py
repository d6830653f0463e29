"""The checks of `test_onednn.py`, for a process that loads oneDNN before NumPy."""

# isort: off
from bench import onednn
# isort: on

import ctypes
import itertools
import struct
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest

import mmstore as mm
from bench.onednn import Factors, describe

# Shapes that need padding, their tags, and how many leading axes have a scale of their own.
WEIGHTS = [
    ((20, 12, 3, 3), "abcd", 1),
    ((20, 12, 3, 3), "ABcd4b16a4b", 1),
    ((20, 12, 3, 3), "ABcd2b8a4b", 1),
    ((2, 10, 6, 3, 3), "aBCde4c16b4c", 2),
    ((20, 1, 1, 3, 3), "Abcde16a", 2),
]


def described(descriptor):
    return mm.Desc.from_onednn(onednn.LIBRARY, descriptor)


def operand(tensor):
    desc = tensor.desc
    tag = desc.layout or "abcde"[: len(desc.shape)]
    return describe(desc.shape, desc.dtype.name, tag), tensor.buffer.ctypes.data


def reordered(source, desc, **factors):
    (target := mm.zeros(desc)).buffer[:] = 0xA5
    onednn.reorder(operand(source), operand(target), **factors)()
    return target


def per_channel(shape, axes, choices):
    """Return values that broadcast against `shape`, and differ between neighbouring channels."""
    return np.resize(np.float32(choices), shape[:axes] + (1,) * (len(shape) - axes))


def quantizing_reorders():
    rng = np.random.default_rng(0)
    for (shape, tag, axes), dtype, zero in itertools.product(WEIGHTS, ("int8", "uint8"), (0, 7)):
        scale = per_channel(shape, axes, [1, 0.3, 0.5, 1 / 3, 2, 0.1, 3.7])
        # Halves, so that a power of two gives ties and any other scale values next to one.
        x = rng.integers(-600, 600, shape).astype("f4") / 2 / scale
        products = x * scale + np.float32(zero)
        assert (products % 1 == 0.5).any() and products.min() < -129 and products.max() > 256
        desc, scales = mm.Desc(shape, dtype, tag), Factors(scale, 2**axes - 1)
        zeros, options = Factors(np.int32([zero])) if zero else None, {"zero_point": zero or None}
        ours = mm.repack(x, desc, scale=scale, **options)
        theirs = reordered(mm.repack(x), desc, scales=scales, target_zero_points=zeros)
        assert np.array_equal(ours.buffer, theirs.buffer), (desc, zero)
        back = reordered(ours, mm.Desc(shape), scales=scales, source_zero_points=zeros)
        floats = mm.repack(ours, mm.Desc(shape), scale=scale, **options)
        assert np.array_equal(floats.buffer, back.buffer), (desc, zero)


def a_zero_point_for_each_channel():
    """A reorder reads only its first zero point, so each channel comes from one with its own."""
    shape, tag, axes = WEIGHTS[1]
    x = mm.repack(np.random.default_rng(0).integers(-600, 600, shape).astype("f4") / 2)
    scale, zero = per_channel(shape, axes, [1, 0.3, 2]), per_channel(shape, axes, [-5, 8])
    ours = mm.repack(x, mm.Desc(shape, "int8", tag), scale=scale, zero_point=zero.astype("i4"))
    floats = mm.repack(ours, x.desc, scale=scale, zero_point=zero.astype("i4"))
    for first, value in enumerate([-5, 8]):
        scales, zeros = Factors(scale, 1), Factors(np.int32([value]))
        theirs = reordered(x, ours.desc, scales=scales, target_zero_points=zeros)
        assert np.array_equal(np.asarray(ours)[first::2], np.asarray(theirs)[first::2])
        back = reordered(ours, x.desc, scales=scales, source_zero_points=zeros)
        assert np.array_equal(np.asarray(floats)[first::2], np.asarray(back)[first::2])


def convolved(images, weights):
    """Return the convolution of NCHW images with GOIHW weights, padded by one, in float64."""
    padded = np.pad(images.astype("f8"), [(0, 0), (0, 0), (1, 1), (1, 1)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (2, 3))
    windows = windows.reshape(len(images), len(weights), -1, *windows.shape[2:])
    result = np.einsum("ngiyxhw,goihw->ngoyx", windows, weights)
    return result.reshape(len(images), -1, *images.shape[2:])


def int8_convolutions():
    rng = np.random.default_rng(0)
    for groups, outputs, inputs in ((1, 20, 12), (2, 16, 8), (20, 1, 1)):
        shape, axes = ((groups,) * (groups > 1) + (outputs, inputs, 3, 3)), 1 + (groups > 1)
        weights = (rng.normal(size=shape) * per_channel(shape, axes, [1, 30, 0.1])).astype("f4")
        step = np.abs(weights).max((-3, -2, -1), keepdims=True) / np.float32(127)
        # Below 128, since without VNNI oneDNN adds pairs of products in 16 bits, which saturate.
        images = rng.integers(0, 128, (2, groups * inputs, 7, 7), np.uint8)
        x, y = (
            mm.repack(images, "acdb"),
            mm.zeros(mm.Desc((2, groups * outputs, 7, 7), "f4", "acdb")),
        )
        scales, unknown = Factors(step, 2**axes - 1), describe(shape, "int8", "any")
        picked = onednn.weights_for(operand(x)[0], unknown, operand(y)[0], 1, scales=scales)
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder).resolve() / "weights.mms"
            mm.save(mm.repack(weights, described(picked), scale=1 / step), path, sync=False)
            with mm.open(path) as store:
                start = (buffer := store["tensor"].buffer).ctypes.data
                assert is_mapped(start, path) and buffer.size == described(picked).nbytes
                onednn.convolution(operand(x), (picked, start), operand(y), 1, scales=scales)()
        rounded = np.rint(weights * (1 / step)).astype("f8") * step
        expected = convolved(images, rounded.reshape(groups, outputs, inputs, 3, 3))
        np.testing.assert_allclose(np.asarray(y), expected, rtol=1e-5, atol=1e-3)


def is_mapped(address, path):
    lines = Path("/proc/self/maps").read_text().splitlines()
    spans = [line.split()[0].split("-") for line in lines if line.endswith(str(path))]
    return any(int(low, 16) <= address < int(high, 16) for low, high in spans)


def descriptors():
    for (shape, tag, _), dtype in itertools.product(WEIGHTS, ("float32", "bfloat16", "int8")):
        assert described(describe(shape, dtype, tag)) == mm.Desc(shape, dtype, tag)
    gaps = described(strided((3, 5), (8, 1)).value)
    assert (gaps.shape, gaps.strides, gaps.nbytes) == ((3, 5), (8, 1), 96)
    names = ["float64", "float8_e5m2", "float8_e4m3fn", "float8_e8m0fnu"]
    assert [described(strided((2,), (1,), n)).dtype.name for n in (7, 9, 10, 13)] == names


def strided(shape, strides, dtype=3):
    sizes, steps = onednn._dims(shape), onednn._dims(strides)
    return onednn._new("memory_desc_create_with_strides", len(shape), sizes, dtype, steps)


def int8_weights(source_dtype, **options):
    source = describe((1, 16, 8, 8), source_dtype, "acdb")
    target = describe((1, 32, 8, 8), "float32", "acdb")
    return onednn.weights_for(source, describe((32, 16, 3, 3), "int8", "any"), target, 1, **options)


def edited(descriptor, old, new):
    """Return a descriptor that no primitive of this CPU picks, made from the blob of another."""
    size = ctypes.c_size_t()
    onednn.LIBRARY.dnnl_memory_desc_get_blob(None, ctypes.byref(size), descriptor)
    blob = ctypes.create_string_buffer(size.value)
    onednn.LIBRARY.dnnl_memory_desc_get_blob(blob, ctypes.byref(size), descriptor)
    assert blob.raw.count(old) == 1
    return onednn._new("memory_desc_create_with_blob", blob.raw.replace(old, new))


def refusals():
    """oneDNN must be held to AVX2, since with AMX an int8 source needs no compensation."""
    plain, dims = describe((4, 6), "float32", "ab"), onednn._dims
    unknown = describe((4, 6), "float32", "any")
    # The extra flags, the mask of the compensation and the scale adjustment.
    s8s8, only_adjusted = struct.pack("=Qif", 3, 1, 0.5), struct.pack("=Qif", 2, 0, 0.5)
    # The last padded dimension, and after the unused ones and the offsets, the format kind.
    any_kind, opaque_kind = (struct.pack("=q184xi", 6, kind) for kind in (1, 3))
    cases = [
        (int8_weights("int8"), "128 bytes of compensation.*s8s8"),
        (int8_weights("uint8", source_zero_points=Factors(np.int32([3]))), "compensation.*asymm"),
        (edited(int8_weights("int8"), s8s8, only_adjusted), "scale adjustment"),
        (edited(unknown, any_kind, opaque_kind), "opaque"),
        (unknown, "`any`"),
        (strided((), ()), "empty"),
        (strided((4, 6), (6, 1), dtype=11), "s4 has two elements"),
        (strided((-(2**63), 6), (6, 1)), "run-time"),
        (onednn._new("memory_desc_create_submemory", plain, dims([2, 6]), dims([1, 0])), "offset"),
    ]
    for descriptor, cause in cases:
        with pytest.raises(mm.LayoutError, match=cause):
            described(descriptor)
    for descriptor in (None, ctypes.c_void_p(), "abcd"):
        with pytest.raises(mm.UnsupportedError, match="dnnl_memory_desc_t"):
            described(descriptor)
    with pytest.raises(mm.UnsupportedError, match="CDLL"):
        mm.Desc.from_onednn(plain, onednn.LIBRARY)


if __name__ == "__main__":
    for name in sys.argv[1:]:
        globals()[name]()
