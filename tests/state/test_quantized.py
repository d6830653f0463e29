"""The quantized layers of torch and bitsandbytes. A loaded one computes what the saved did."""

from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.ao import quantization
from torch.testing._internal.two_tensor import TwoTensor

import mmstore as mm
from tests.state.support import assert_same, round_trip

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*(deprecated|beta state|reduce_range|will be cast)"
)

X = torch.linspace(-1, 1, 128).reshape(2, 64)
TOKENS = torch.tensor([[0, 4, 2]])
LAYERS = {
    "lstm": lambda: nn.LSTM(64, 4, 2, bidirectional=True),
    "gru": lambda: nn.GRU(64, 4),
    "lstm cell": lambda: nn.LSTMCell(64, 4),
    "rnn cell": lambda: nn.RNNCell(64, 4),
    "linear": lambda: nn.Linear(64, 4),
}


def dynamic(make, **options):
    return lambda: quantization.quantize_dynamic(nn.Sequential(make()), **options)


def embedding(config, kind=nn.Embedding):
    return dynamic(lambda: kind(5, 8), qconfig_spec={kind: config})


CASES = {
    **{
        f"{name} {dtype}": (dynamic(make, dtype=dtype), X[None] if name in ("lstm", "gru") else X)
        for name, make in LAYERS.items()
        for dtype in (torch.qint8, torch.float16)
    },
    "embedding": (embedding(quantization.float_qparams_weight_only_qconfig), TOKENS),
    # A bag, since torch runs a converted 4-bit `Embedding` as an 8-bit one.
    "4-bit embedding": (
        embedding(quantization.float_qparams_weight_only_qconfig_4bit, nn.EmbeddingBag),
        TOKENS,
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_dynamically_quantized_layers(tmp_path, case):
    torch.manual_seed(0)
    new, x = CASES[case]
    expected = (source := new())(x)
    with pytest.raises(AssertionError):  # so the outputs do tell the weights apart
        assert_same(new()(x), expected)
    torch.save(source.state_dict(), tmp_path / "a.pt")
    mm.save(source, tmp_path / "a.mms", dtype="bfloat16")
    mm.save(mm.load(tmp_path / "a.pt"), tmp_path / "a.safetensors")
    for path in tmp_path.glob("a.*"):
        assert_same(mm.load(path, into=new())(x), expected)
        (model := new()).load_state_dict(mm.load(path))
        assert_same(model(x), expected)
    with mm.map_network(tmp_path / "a.mms", model := new(), "r"):
        assert_same(model(x), expected)


@pytest.mark.parametrize("case", CASES)
def test_a_quantized_layer_that_is_left_out_keeps_its_weights(case):
    torch.manual_seed(0)
    new, x = CASES[case]
    source, target = nn.Sequential(new(), new()), nn.Sequential(new(), new())
    expected = target[1](x)
    round_trip(source, into=target, exclude="1.*")
    assert_same([target[0](x), target[1](x)], [source[0](x), expected])
    with pytest.warns(RuntimeWarning, match="in part"):
        round_trip(nn.Sequential(other := new(), nn.Linear(2, 2)), into=target, strict=False)
    assert_same([target[0](x), target[1](x)], [other(x), expected])


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRUCell, nn.Linear])
def test_a_quantized_layer_of_another_size_is_refused(kind):
    with pytest.raises(mm.MismatchError, match=r"(?s)unchanged.*shape"):
        round_trip(dynamic(lambda: kind(4, 2))(), into=dynamic(lambda: kind(4, 3))())


def test_a_quantized_layer_takes_the_saved_dtype_as_in_torch():
    int8, half = (dynamic(LAYERS["linear"], dtype=d) for d in (torch.qint8, torch.float16))
    for source, target in ((int8(), half()), (half(), int8())):
        assert_same(round_trip(source, into=target)(X), source(X))


@pytest.mark.parametrize("dtype", [torch.quint4x2, torch.quint2x4])
@pytest.mark.parametrize("shape", [(3, 4), (3, 5)])
def test_several_values_in_a_byte(dtype, shape):
    source = torch.quantize_per_tensor(torch.rand(shape), 0.25, 0, dtype)
    loaded = round_trip(source)
    assert (loaded.dtype, loaded.shape) == (dtype, shape)
    assert_same(loaded.dequantize(), source.dequantize())


def four_bit(seed, *, quantized=True, out=32, **options):
    bnb = pytest.importorskip("bitsandbytes")
    torch.manual_seed(seed)
    model = nn.Sequential(bnb.nn.Linear4bit(64, out, **{"quant_type": "nf4", **options}))
    return model.to("cpu") if quantized else model


@pytest.mark.parametrize("nested", [True, False])
@pytest.mark.parametrize(
    "target",
    [{}, {"quant_type": "fp4"}, {"quantized": False}, {"quantized": False, "device": "meta"}],
)
def test_a_4_bit_layer_takes_its_quantization_state(tmp_path, nested, target):
    source = four_bit(0, compress_statistics=nested)
    mm.save(source, tmp_path / "a.mms")
    safetensors.torch.save_file(source.state_dict(), tmp_path / "a.safetensors")
    for seed, path in enumerate(tmp_path.glob("a.*"), 1):
        weight = (model := four_bit(seed, **target))[0].weight
        assert_same(mm.load(path, into=model)(X), source(X))
        assert model[0].weight is weight
        with mm.map_network(path, model := four_bit(seed, **target), "r"):
            assert_same(model(X), source(X))


def test_dtype_spares_the_scales_of_a_4_bit_layer(tmp_path):
    mm.save(source := four_bit(0, bias=False), tmp_path / "a.mms", dtype="float16")
    assert_same(mm.load(tmp_path / "a.mms", into=four_bit(1, bias=False))(X), source(X))


def test_a_4_bit_layer_of_another_shape_is_refused():
    expected = (target := four_bit(1, out=16, bias=False))(X)
    with pytest.raises(mm.MismatchError, match=r"0\.weight"):
        round_trip(four_bit(0, bias=False), into=target)
    assert_same(target(X), expected)


def test_8_bit_codes_are_never_taken_for_float_weights():
    codes = {"weight": torch.ones(2, 2, dtype=torch.int8), "SCB": torch.ones(2)}
    with pytest.raises(mm.MismatchError, match=r"'weight'.* 8-bit codes"):
        round_trip(codes, into=nn.Linear(2, 2, bias=False), strict=False)


@pytest.mark.parametrize("used", [False, True])
def test_an_8_bit_layer(tmp_path, used):
    bnb = pytest.importorskip("bitsandbytes")

    def new(seed):
        torch.manual_seed(seed)
        model = nn.Sequential(bnb.nn.Linear8bitLt(64, 32, has_fp16_weights=False)).to("cpu")
        if used:
            model(X)
        return model

    mm.save(source := new(0), tmp_path / "a.mms")
    assert_same(mm.load(tmp_path / "a.mms", into=new(1))(X), source(X))
    with mm.map_network(tmp_path / "a.mms", model := new(2), "r"):
        assert_same(model(X), source(X))
    for half in ("0.weight", "0.SCB"):
        with pytest.raises(mm.MismatchError, match=r"(?s)unchanged.*only together"):
            mm.load(tmp_path / "a.mms", into=new(1), exclude=half)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_an_8_bit_optimizer_resumes_exactly(dtype):
    bnb = pytest.importorskip("bitsandbytes")

    def new(seed):
        torch.manual_seed(seed)
        model = nn.Linear(64, 64, dtype=dtype)
        return {"model": model, "optimizer": bnb.optim.AdamW8bit(model.parameters())}

    def step(run):
        run["optimizer"].zero_grad()
        run["model"](X.to(dtype)).square().sum().backward()
        run["optimizer"].step()
        return run["model"].state_dict()

    step(source := new(0))
    resumed = round_trip(source, into=new(1))
    assert resumed["optimizer"].state[resumed["model"].weight]["state1"].dtype == torch.uint8
    assert_same(step(resumed), step(source))


def frozen_value():
    weight = torch.quantize_per_tensor(X[:, ::16].contiguous(), 0.125, 0, torch.qint8)
    linear = torch.ops.quantized.linear_prepack(weight, bias := torch.tensor([1.0, 2]))
    return {
        "wrapper": TwoTensor(X[0, :4].clone(), X[1, :4].clone()),
        "bits": torch.quantize_per_tensor(X[1].reshape(8, 8), 0.125, 0, torch.quint4x2),
        "linear": linear,
        "cell": torch.ops.quantized.make_quantized_cell_params_dynamic(linear, linear, bias, bias),
    }


def test_a_file_of_the_first_release_that_had_these():
    path, expected = Path(__file__).parents[1] / "data/quantized-1/tensors.mms", frozen_value()
    loaded = mm.load(path, exclude=["wrapper", "pickled"])
    assert_same(loaded["bits"].dequantize(), expected["bits"].dequantize())
    for packed in (loaded["linear"], *loaded["cell"].__getstate__()[0][-1]):
        weight, bias = packed.__getstate__()[0]
        assert_same(weight.dequantize(), expected["linear"].__getstate__()[0][0].dequantize())
        assert bias.tolist() == [1, 2]
    for name in ("wrapper", "pickled"):
        wrapper = mm.load(path, root=name, into=TwoTensor(torch.zeros(4), torch.zeros(4)))
        assert_same((wrapper.a, wrapper.b), (X[0, :4], X[1, :4]))
