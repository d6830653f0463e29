"""The real compiler takes the source, for every generation of card, and makes good code of it."""

import re
import sys

import numpy as np
import pytest

from mmstore.kernels.cuda import ENTRY, OPTIONS
from mmstore.kernels.cuda.program import Cast
from tests.kernels.cuda.nvrtc import compile_cuda

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="NVRTC is installed only on Linux")

# Flushing subnormal numbers cannot change what these give in casts.cu: they only tell NaN, or
# round and limit to an integer.
HARMLESS = re.compile(r"(setp\.(nan|num|ltu?|geu?)|min|max|cvt\.r[nz]i)\.ftz")
ARITHMETIC = re.compile(r"\b(?:fma|mad|add|sub|mul)\.[\w.]*f(?:32|64)\b")


def flushing(ptx):
    return [word for word in ptx.split() if ".ftz" in word and not HARMLESS.match(word)]


def build(kernel, arch, source, target, scale=None, padded=False, per_channel=False):
    code = Cast(np.dtype(source), np.dtype(target), scale, per_channel).code(kernel, padded=padded)
    # CuPy adds -ftz=true, whatever it is asked for.
    options = [*OPTIONS, "-ftz=true", f"-arch={arch}", "--ptxas-options=-v"]
    log, ptx, cubin = compile_cuda(code, options)
    assert "warning" not in log and f".entry {ENTRY}(" in ptx and cubin
    assert "0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads" in log
    return int(re.search(r"Used (\d+) registers", log)[1]), ptx


@pytest.mark.parametrize("arch", ["sm_75", "sm_80", "sm_90", "sm_120"])
def test_both_kernels_compile_for_every_card(arch):
    build("elements", arch, ">i8", "float8_e4m3fnuz")
    for source, target, padded in ("u1", "u1", True), ("f4", "f2", False), ("f2", "f8", False):
        _, ptx = build("tiles", arch, source, target, padded=padded)
        assert "st.global.v4.b32" in ptx
        assert ("cp.async.cg" in ptx) == (arch != "sm_75")
    _, ptx = build("tiles", arch, "f4", "i1", padded=True, per_channel=True)
    assert "st.global.v4.b32" in ptx


@pytest.mark.parametrize(
    ("source", "target"),
    [("u1", "u1"), ("u2", "u2"), ("u4", "u4"), ("u1", "f2"), ("f4", "bfloat16"), ("f2", "f4")],
)
def test_common_kernels_leave_room_for_all_of_a_multiprocessors_threads(source, target):
    registers, _ = build("tiles", "sm_90", source, target)
    assert registers * 2048 <= 65536


@pytest.mark.parametrize(
    ("source", "target", "scale"),
    [
        ("f4", "f4", 2.0),
        ("f4", "f8", 2.0),
        ("f4", "bool", 2.0),
        ("f4", "i1", 2.0),
        ("f4", "u8", None),
        ("f4", "float8_e8m0fnu", None),
        ("f8", "f4", 2.0),
        ("f8", "bfloat16", None),
        ("bfloat16", "f2", 2.0),
        ("float8_e5m2", "float8_e4m3fn", 2.0),
        ("float8_e8m0fnu", "f8", None),
        ("i8", "f4", None),
        ("u1", "f4", 2.0),
        ("bool", "i4", 2.0),
    ],
)
def test_no_cast_is_fused_or_flushes_subnormal_numbers(source, target, scale):
    _, ptx = build("elements", "sm_90", source, target, scale)
    assert not re.search(r"\b(fma|mad|add|sub)\.[\w.]*f(32|64)\b", ptx)
    assert flushing(ptx) == []


@pytest.mark.parametrize(
    ("kernel", "source", "target", "expected"),
    [
        ("tiles", "f4", "i1", {"mul.rn.f32", "add.rn.f32"}),
        ("tiles", "u1", "f4", {"sub.rn.f32", "mul.rn.f32"}),
        ("tiles", "f4", "i4", {"mul.rn.f64", "add.rn.f64"}),
        ("elements", "bfloat16", "u1", {"mul.rn.f32", "add.rn.f32"}),
        ("elements", "f4", "f2", {"sub.rn.f32", "mul.rn.f32"}),
        ("elements", "f8", "i1", {"mul.rn.f64", "add.rn.f64"}),
        ("elements", "i4", "f4", {"sub.rn.f64", "mul.rn.f64"}),
    ],
)
def test_a_zero_point_is_neither_fused_nor_flushed(kernel, source, target, expected):
    """The assembler may fuse an instruction too, unless it names its rounding."""
    _, ptx = build(kernel, "sm_90", source, target, per_channel=True)
    assert set(ARITHMETIC.findall(ptx)) == expected
    assert flushing(ptx) == []
