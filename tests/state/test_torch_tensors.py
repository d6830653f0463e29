"""Sparse, quantized, oneDNN and meta tensors."""

import numpy as np
import pytest
import safetensors.torch
import torch

import mmstore as mm
from tests.state.support import assert_same, round_trip

pytestmark = pytest.mark.filterwarnings("ignore:.*(beta state|deprecated|invariant)")

DENSE = torch.tensor([[0, 1.5, 0, 0], [2, 0, 0, 3]])


def test_uncoalesced_entries_are_kept_as_they_are():
    sparse = torch.sparse_coo_tensor([[1, 1, 0]], [[1.0, 2], [3, 4], [5, 6]], (3, 2))
    loaded = round_trip(sparse)
    assert not loaded.is_coalesced() and round_trip(sparse.coalesce()).is_coalesced()
    assert_same((loaded._indices(), loaded._values()), (sparse._indices(), sparse._values()))
    assert round_trip(sparse, framework="numpy")["indices"].tolist() == [[1, 1, 0]]


@pytest.mark.parametrize("layout", ["coo", "csr", "csc", "bsr", "bsc"])
def test_sparse_layouts(layout):
    options = {"layout": getattr(torch, f"sparse_{layout}")}
    options |= {"blocksize": (1, 2)} if layout.startswith("b") else {}
    sparse = DENSE.to_sparse(**options)
    assert_same(round_trip(sparse), sparse)
    assert_same(round_trip([sparse], into=[torch.ones(2, 4).to_sparse(**options)]), [sparse])
    with pytest.raises(mm.MismatchError, match="shape"):
        round_trip([sparse], into=[torch.ones(2, 2).to_sparse(**options)])


def test_a_sparse_index_that_is_out_of_range_is_refused(path):
    mm.save({"s": DENSE.to_sparse()}, path)
    with mm.open(path, "r+") as store:
        store["s/indices"][0, 0] = 99
        with pytest.raises(mm.UnsupportedError, match="part of"):
            del store["s/values"]
    with pytest.raises(mm.FormatError, match="'s' is invalid"):
        mm.load(path)


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.quantize_per_tensor(DENSE, 0.1, 3, torch.quint8),
        lambda: torch.quantize_per_tensor(DENSE, 1e-3, -3, torch.qint32),
        lambda: torch.quantize_per_channel(
            DENSE, torch.tensor([0.1, 0.3]).double(), torch.tensor([0, 2]), 0, torch.qint8
        ),
        lambda: torch.quantize_per_channel(
            DENSE, torch.tensor([0.1, 0.3]), torch.tensor([0.5, 2]), 0, torch.quint8
        ),
    ],
)
def test_quantized_tensors(make):
    source = make()
    loaded = round_trip(source, dtype="bfloat16")
    assert (loaded.qscheme(), loaded.dtype) == (source.qscheme(), source.dtype)
    assert_same(loaded.dequantize(), source.dequantize())
    plain = round_trip(source, framework="numpy")
    assert np.array_equal(plain["values"], source.int_repr().numpy())


def test_a_quantized_module():
    def new():
        model = torch.nn.Sequential(torch.nn.Linear(4, 3))
        return torch.ao.quantization.quantize_dynamic(model, {torch.nn.Linear})

    source = new()
    assert_same(round_trip(source, into=new())(DENSE), source(DENSE))


def test_onednn_tensors():
    source, target = DENSE.to_mkldnn(), torch.zeros(2, 4).to_mkldnn()
    assert_same(round_trip(source), source)
    assert round_trip(source, into=target) is target
    assert_same(target, source)
    assert round_trip(source, framework="numpy").tolist() == DENSE.tolist()


class Rotary(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = torch.nn.Embedding(7, 4), torch.nn.Linear(4, 7)
        self.head.weight = self.embed.weight
        self.rnn = torch.nn.LSTM(4, 4)
        self.register_buffer("angles", torch.arange(4.0), persistent=False)

    def forward(self, tokens):
        return self.head(self.rnn(self.embed(tokens) * self.angles)[0])


def on_meta():
    with torch.device("meta"):
        return Rotary()


def test_nothing_is_left_on_meta():
    source, target, tokens = Rotary(), on_meta(), torch.tensor([1, 5, 2])
    weight = target.embed.weight
    round_trip(source, into=target)
    assert not any(tensor.is_meta for tensor in (*target.parameters(), *target.buffers()))
    assert target.head.weight is target.embed.weight is weight and weight.requires_grad
    assert_same(target(tokens), source(tokens))
    assert list(round_trip(source)) == list(source.state_dict()) == list(target.state_dict())


def test_a_buffer_that_is_not_persistent_is_otherwise_left_alone():
    target = Rotary()
    target.angles = torch.ones(9)
    assert round_trip(Rotary(), into=target).angles.tolist() == [1] * 9


def test_a_meta_buffer_that_the_file_lacks_is_missing(path):
    safetensors.torch.save_model(Rotary(), path)
    mm.load(path, into=Rotary())
    with pytest.raises(mm.MismatchError, match="missing from the source: 'angles'"):
        mm.load(path, into=on_meta())
