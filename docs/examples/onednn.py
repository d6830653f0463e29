"""Ask oneDNN for its layout, store a convolution's weights in it, map them and convolve.

Run `ONEDNN_LIB=/path/to/libdnnl.so.3 python onednn.py`. The result is checked against torch's.
"""

# ruff: noqa: E402
import ctypes
import os
import tempfile
from pathlib import Path

# Before NumPy, which may load a libstdc++ that is too old for oneDNN.
dnnl = ctypes.CDLL(os.environ["ONEDNN_LIB"])
dnnl.dnnl_primitive_desc_query_md.restype = ctypes.c_void_p

import torch

import mmstore as mm

# From dnnl_types.h.
CPU, IN_ORDER, F32, ANY, INFERENCE, DIRECT = 1, 1, 3, 1, 96, 1
QUERY_SRC, QUERY_WEIGHTS, QUERY_DST = 129, 131, 133
ARG_SRC, ARG_WEIGHTS, ARG_DST = 1, 33, 17


class Argument(ctypes.Structure):
    _fields_ = (("role", ctypes.c_int), ("memory", ctypes.c_void_p))


def call(name, *arguments):
    if status := getattr(dnnl, f"dnnl_{name}")(*arguments):
        raise RuntimeError(f"dnnl_{name} failed with status {status}")


def new(name, *arguments):
    call(name, ctypes.byref(handle := ctypes.c_void_p()), *arguments)
    return handle


def dims(*sizes):
    return (ctypes.c_int64 * 12)(*sizes)


def any_layout(*shape):
    return new("memory_desc_create_with_tag", len(shape), dims(*shape), F32, ANY)


conv = torch.nn.Conv2d(32, 64, 3, padding=1, groups=2, bias=False)
images = torch.randn(4, 32, 14, 14)

# 1. Let oneDNN pick the layouts. It gives grouped weights an axis of groups.
engine = new("engine_create", CPU, ctypes.c_size_t(0))
plan = new(
    "convolution_forward_primitive_desc_create",
    *(engine, INFERENCE, DIRECT),
    *(any_layout(4, 32, 14, 14), any_layout(2, 32, 16, 3, 3), None, any_layout(4, 64, 14, 14)),
    *(dims(1, 1), dims(0, 0), dims(1, 1), dims(1, 1), None),  # strides, dilation, padding
)
picked = [
    ctypes.c_void_p(dnnl.dnnl_primitive_desc_query_md(plan, query, 0))
    for query in (QUERY_SRC, QUERY_WEIGHTS, QUERY_DST)
]
source_desc, weight_desc, result_desc = (mm.Desc.from_onednn(dnnl, md) for md in picked)
print("oneDNN picked", weight_desc)

with tempfile.TemporaryDirectory() as folder:
    # 2. Store the weights in that layout.
    path = Path(folder) / "conv.mms"
    mm.save(conv, path, layouts={"weight": weight_desc})

    # 3. Map them, and convolve. oneDNN reads the weights from the file's pages, with no reorder.
    with mm.open(path) as store:
        source, result = mm.transfer(images, mm.zeros(source_desc)), mm.zeros(result_desc)
        tensors = {ARG_SRC: source, ARG_WEIGHTS: store["weight"], ARG_DST: result}
        buffers = {role: tensor.buffer for role, tensor in tensors.items()}
        arguments = [
            Argument(role, new("memory_create", md, engine, ctypes.c_void_p(buffer.ctypes.data)))
            for (role, buffer), md in zip(buffers.items(), picked, strict=True)
        ]
        primitive, stream = new("primitive_create", plan), new("stream_create", engine, IN_ORDER)
        call("primitive_execute", primitive, stream, 3, (Argument * 3)(*arguments))
        call("stream_wait", stream)

    # 4. The same file still loads into torch.
    other = mm.load(path, into=torch.nn.Conv2d(32, 64, 3, padding=1, groups=2, bias=False))

torch.testing.assert_close(mm.repack(result, "nchw").torch(), conv(images), rtol=1e-4, atol=1e-4)
assert torch.equal(other.weight, conv.weight)
print("Its result agrees with torch's")
