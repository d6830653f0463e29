"""Arrays as bits, through NumPy and torch alone."""

import ml_dtypes
import numpy as np

NUMPY_DTYPES = [
    "bool",
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
    *("float16", "float32", "float64", "complex64", "complex128"),
]
# The types of ml_dtypes that torch has too.
SHARED_FLOATS = [
    "bfloat16",
    *(f"float8_{name}" for name in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")),
]
DTYPES = [*NUMPY_DTYPES, *SHARED_FLOATS, "float8_e3m4", "float8_e4m3", "float8_e4m3b11fnuz"]


def noise(shape, dtype="float32", seed=0):
    """Return an array of arbitrary bits, NaN payloads included."""
    dtype = np.dtype(getattr(ml_dtypes, str(dtype), dtype))
    nbytes = int(np.prod(shape)) * dtype.itemsize
    bits = np.random.default_rng(seed).integers(0, 2 if dtype.kind == "b" else 256, nbytes, "u1")
    return np.ndarray(shape, dtype, bits)


def describe(array):
    """Return the shape, the dtype's name and the little-endian bytes in row-major order."""
    if type(array).__module__.startswith("torch"):
        import torch

        flat = array.detach().resolve_conj().resolve_neg().reshape(-1)
        flat = flat.clone(memory_format=torch.contiguous_format)
        data = flat.view(torch.uint8).numpy().tobytes() if flat.numel() else b""
        return tuple(array.shape), str(array.dtype).removeprefix("torch."), data
    array = np.asarray(array)
    if not array.dtype.isnative:
        array = array.byteswap().view(array.dtype.newbyteorder())
    return array.shape, array.dtype.name, array.tobytes()


def assert_same(got, expected):
    """Check that two arrays, or two nests of them, have the same bits."""
    if isinstance(expected, dict):
        assert list(got) == list(expected)
        got, expected = list(got.values()), list(expected.values())
    if isinstance(expected, list | tuple):
        assert len(got) == len(expected)
        for a, b in zip(got, expected, strict=True):
            assert_same(a, b)
    elif hasattr(expected, "shape"):
        a, b = describe(got), describe(expected)
        assert a[:2] == b[:2]
        if a[2] != b[2]:  # pytest's own report on long bytes takes minutes
            raise AssertionError(f"the bits differ:\n{got!r}\n{expected!r}")
    else:
        assert repr(got) == repr(expected)
