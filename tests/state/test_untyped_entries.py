"""Entries that take any saved value, from a file that does not say they are torch's."""

import pytest
import safetensors.torch
import torch
from torch.ao import quantization

import mmstore as mm
from tests.bits import assert_same


class Memory(torch.nn.Module):
    """Has a tensor as its extra state, and a buffer that its first pass makes."""

    def __init__(self):
        super().__init__()
        self.total = torch.zeros(4)
        self.register_buffer("last", None)

    def forward(self, x):
        self.total, self.last = self.total + x.sum(0), x.bfloat16()

    def get_extra_state(self):
        return self.total

    def set_extra_state(self, state):
        self.total = state


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.nn.Sequential(torch.nn.LazyLinear(2), torch.nn.LazyBatchNorm1d()),
        lambda: quantization.HistogramObserver(bins=8),
        quantization.default_per_channel_weight_fake_quant,
        Memory,
    ],
    ids=["lazy", "observer", "fake quantizer", "own"],
)
def test_a_module_gets_tensors_from_a_plain_safetensors_file(tmp_path, make):
    torch.manual_seed(0)
    source = make()
    source(torch.randn(3, 4))
    safetensors.torch.save_file(source.state_dict(), tmp_path / "a.safetensors")
    target = mm.load(tmp_path / "a.safetensors", into=make())
    assert all(map(torch.is_tensor, target.state_dict().values()))
    assert_same(dict(target.state_dict()), dict(source.state_dict()))
