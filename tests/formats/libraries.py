"""Small files, written by each format's own library."""

import gc
import os
import zipfile
from contextlib import suppress

import gguf
import h5py
import numpy as np

from tests.systems import WINDOWS

Q = gguf.GGMLQuantizationType


def blocks(kind, rows=3, count=2, seed=0):
    """Return random bytes as `count` blocks a row. Any bytes are a block, if with odd scales."""
    size = gguf.GGML_QUANT_SIZES[kind][1]
    return np.random.default_rng(seed).integers(0, 256, (rows, count * size), np.uint8)


def write_gguf(path, tensors, prepare=lambda writer: None, **options):
    """Write arrays, or pairs of bytes and their type."""
    writer = gguf.GGUFWriter(path, "llama", **options)
    prepare(writer)
    for name, tensor in tensors.items():
        data, kind = tensor if isinstance(tensor, tuple) else (tensor, None)
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def small_gguf(path):
    def prepare(writer):
        writer.add_array("tokens", ["a", "bc", "é"])
        writer.add_array("nested", [[1, 2], [3]])

    tensors = {"w": np.arange(6, dtype="f4").reshape(2, 3), "q": (blocks(Q.Q4_0), Q.Q4_0)}
    return write_gguf(path, tensors, prepare)


def small_hdf5(path):
    with h5py.File(path, "w") as file:
        file["w"] = np.arange(6, dtype="f4").reshape(2, 3)
        file.create_dataset("g/z", data=np.arange(50), chunks=(16,), compression="gzip")
        file["g"].attrs["note"] = "text"
        file["text"], file["soft"] = ["a", "bc"], h5py.SoftLink("/g/z")
    return path


def small_keras(path, compression=zipfile.ZIP_STORED):
    weights = small_hdf5(path.with_suffix(".h5"))
    with zipfile.ZipFile(path, "w", compression) as archive:
        archive.writestr("metadata.json", '{"keras_version": "3"}')
        archive.writestr("config.json", '{"layers": [{"units": 3}]}')
        archive.write(weights, "model.weights.h5")
    weights.unlink()
    return path


def descriptors():
    gc.collect()
    if not WINDOWS:
        return len(os.listdir("/dev/fd"))
    count = 0
    for fd in range(2048):
        with suppress(OSError):
            os.get_inheritable(fd)
            count += 1
    return count
