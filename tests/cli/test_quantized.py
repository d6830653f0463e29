"""The commands on quantized blocks, and on types that are narrower than a byte."""

import gguf
import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file

import mmstore as mm
from tests.formats.optional import HAS_TORCH, torch

Q8 = gguf.GGMLQuantizationType.Q8_0
WEIGHT = np.random.default_rng(0).standard_normal((3, 64), np.float32)
BLOCKS = gguf.quants.quantize(WEIGHT, Q8)
VALUES = gguf.quants.dequantize(BLOCKS, Q8)


def write_gguf(path, blocks=BLOCKS, kind=Q8):
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_token_list([f"token{number}" for number in range(5000)])
    writer.add_tensor("w", blocks, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@pytest.fixture(autouse=True)
def model(cli):
    write_gguf("a.gguf")


def test_blocks_are_listed_and_shown_as_their_values(cli):
    result = cli("info", "a.gguf")
    assert "192 elements, 204 B" in result.out and result.words[3][:4] == [
        "w",
        "(3,",
        "64)",
        "Q8_0",
    ]
    assert result.out.endswith("... (5,000 items)\n") and len(result.out) < 400
    (shown,) = cli("show", "a.gguf", "--json").json["tensors"]
    assert (shown["max"], shown["first"]) == (VALUES.max(), VALUES.ravel()[:100].tolist())
    assert cli("show", "a.gguf", "w").out.startswith("w: (3, 64) Q8_0, layout C, 204 B")


def test_blocks_are_compared_as_their_values(cli):
    mm.save({"w": WEIGHT}, "exact.safetensors")
    report = cli("diff", "a.gguf", "exact.safetensors", "--json").json
    dtype, elements = report["differences"]
    assert (dtype["a"], dtype["b"]) == ("Q8_0", "float32")
    assert elements["max_gap"] == pytest.approx(np.abs(VALUES - WEIGHT).max())
    assert cli("diff", "a.gguf", "exact.safetensors", "--atol", "0.02").status == 0
    write_gguf("b.gguf", gguf.quants.quantize(WEIGHT + (WEIGHT[1, 5] == WEIGHT), Q8))
    assert cli("diff", "a.gguf", "b.gguf", "--json").json["differences"][0]["index"] == [1, 5]


def test_convert_keeps_blocks_unless_it_is_given_a_dtype(cli):
    assert cli("convert", "a.gguf", "o.mms")[::2] == (0, "")
    assert cli("diff", "a.gguf", "o.mms").status == 0
    assert "--dtype gives their values" in cli("convert", "a.gguf", "o.safetensors").err
    assert np.array_equal(load_file("o.safetensors")["w"], BLOCKS)
    for file in ("a.gguf", "o.mms"):
        flags = "--dtype", "float16", "--rename", "w=v", "-f"
        assert cli("convert", file, "o.safetensors", *flags)[::2] == (0, "")
        assert np.array_equal(load_file("o.safetensors")["v"], VALUES.astype("f2"))


def test_blocks_that_cannot_be_dequantized_are_taken_as_bytes(cli):
    kind = gguf.GGMLQuantizationType.Q8_K
    write_gguf("b.gguf", np.full((1, gguf.GGML_QUANT_SIZES[kind][1]), 7, "u1"), kind)
    result = cli("show", "b.gguf")
    assert result.status == 0 and " uint8," in result.out and "cannot dequantize" in result.err
    assert cli("diff", "b.gguf", "b.gguf").status == 0


@pytest.mark.parametrize("dtype", ["float4_e2m1fn", "float6_e3m2fn", "int4"])
def test_narrow_numbers_are_numbers(cli, dtype):
    for file, last in (("a.mms", 3), ("b.mms", 4)):
        mm.save({"w": np.array([-2, 0, 1, last]).astype(getattr(ml_dtypes, dtype))}, file)
    (shown,) = cli("show", "a.mms", "--json").json["tensors"]
    assert (shown["dtype"], shown["mean"], shown["first"]) == (dtype, 0.5, [-2, 0, 1, 3])
    assert ["[:]", "-2", "0", "1", "3"] in cli("show", "a.mms").words
    assert "most at [3]: 3 -> 4" in cli("diff", "a.mms", "b.mms").out
    assert cli("diff", "a.mms", "b.mms", "--atol", "1").status == 0


def test_packed_types_are_bits_and_have_no_tolerance(cli):
    for file, last in (("a.mms", 0x21), ("b.mms", 0x22)):
        bits = torch.tensor([0x10, last], dtype=torch.uint8)
        mm.save({"w": bits.view(torch.float4_e2m1fn_x2)}, file)
    mm.save({"w": bits}, "bytes.mms")
    assert "float4_e2m1fn_x2" in cli("info", "a.mms").out
    assert "Of the bits" in cli("show", "a.mms").out
    assert cli("show", "a.mms", "--json").json["tensors"][0]["first"] == [0x10, 0x21]
    assert "33 -> 34" in cli("diff", "a.mms", "b.mms", "--atol", "5").out
    assert cli("diff", "b.mms", "bytes.mms", "--atol", "5").status == 1
    assert cli("convert", "a.mms", "o.safetensors", "--dtype", "float16").status == 0
    assert cli("diff", "a.mms", "o.safetensors").status == 0


class Grouped(torch.Tensor if HAS_TORCH else object):
    def __new__(cls, codes, group):
        return torch.Tensor._make_wrapper_subclass(cls, (8,), dtype=torch.float32)

    def __init__(self, codes, group):
        self.codes, self.group = codes, group

    def __tensor_flatten__(self):
        return ["codes"], {"group": self.group}

    @classmethod
    def __tensor_unflatten__(cls, inner, context, *_):
        return cls(inner["codes"], context["group"])

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        raise NotImplementedError(func)


def test_a_wrapper_is_named_and_its_settings_are_compared(cli):
    for group in (2, 4):
        state = {"w": Grouped(torch.arange(4, dtype=torch.uint8), group)}
        mm.save(state, f"{group}.mms")
        torch.save(state, f"{group}.pt")
    assert "<wrapper>  = 'Grouped (8,) float32'" in cli("info", "2.pt").out
    for suffix in ("mms", "pt"):
        assert "{'group': 2} -> {'group': 4}" in cli("diff", f"2.{suffix}", f"4.{suffix}").out
    assert cli("diff", "2.pt", "2.mms").status == 0
    assert cli("convert", "2.mms", "o.safetensors", "--rename", "w=v").status == 0
    assert cli("diff", "2.mms", "o.safetensors", "--rename", "w=v").status == 0
    assert cli("diff", "4.mms", "o.safetensors", "--rename", "w=v").status == 1
