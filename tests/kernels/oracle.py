"""Where elements belong, worked out with NumPy from a Desc's public fields alone."""

import math

import numpy as np

GAP = 0xA5


def offsets(desc, shape=None):
    """Return the offset of each element in elements, from the start of the buffer."""
    shape = desc.shape if shape is None else shape
    total = np.zeros(shape, np.int64)
    for axis, index in enumerate(np.indices(shape, sparse=True)):
        inner = 1
        for owner, size in reversed(desc.blocks):
            if owner == axis:
                total += index % size * inner
                index = index // size
            inner *= size
        total += index * desc.strides[axis]
    return total - total.min(initial=0)


def slots(buffer, desc):
    return buffer.view(f"V{desc.dtype.itemsize}")


def read(buffer, desc):
    """Return the logical values that `buffer` holds."""
    return slots(buffer, desc)[offsets(desc).ravel()].view(desc.dtype).reshape(desc.shape)


def write(values, desc):
    """Return the bytes of a target: `values`, zeros in block padding, and GAP elsewhere."""
    assert values.dtype == desc.dtype
    buffer = np.full(desc.nbytes, GAP, np.uint8)
    if math.prod(desc.shape):
        places = slots(buffer, desc)
        places[offsets(desc, desc.padded_shape).ravel()] = bytes(desc.dtype.itemsize)
        places[offsets(desc).ravel()] = values.ravel().view(places.dtype)
    return buffer


def noise(nbytes, seed=0):
    return np.random.default_rng(seed).integers(0, 256, nbytes, np.uint8)
