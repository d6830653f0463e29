"""torch modules made again from the file alone, and files that try to choose code."""

import inspect
import io
import struct
import sys

import pytest
import torch
import xxhash
from torch import nn

import mmstore as mm
from tests.state.support import assert_same, round_trip, run_python, small_net

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")


def encoder_layer(**options):
    return nn.TransformerEncoderLayer(4, 2, 8, **options)


# A value for each argument that some stock class requires.
ARGUMENTS = {
    **dict.fromkeys(["in_features", "in1_features", "in2_features", "out_features"], 4),
    **dict.fromkeys(["in_channels", "out_channels", "num_features", "num_channels"], 4),
    **dict.fromkeys(["input_size", "hidden_size", "embed_dim", "d_model", "embedding_dim"], 4),
    **dict.fromkeys(["normalized_shape", "num_embeddings", "n_classes", "num_classes"], 4),
    **dict.fromkeys(["kernel_size", "output_size", "size", "groups", "num_groups", "nhead"], 2),
    **dict.fromkeys(["num_heads", "norm_type", "upscale_factor", "downscale_factor"], 2),
    **dict.fromkeys(["padding", "dim", "num_layers"], 1),
    "value": 0.5,
    "threshold": 0.1,
    "cutoffs": [2],
    "unflattened_size": (2, 2),
    "mode": "GRU",
    "encoder_layer": encoder_layer(),
    "decoder_layer": nn.TransformerDecoderLayer(4, 2, 8),
}
SPECIAL = {
    **dict.fromkeys(["RNN", "LSTM", "GRU"], (4, 4)),
    "RNNCellBase": (4, 4, True, 1),
    "Transformer": (4, 2, 1, 1, 8),
    "FractionalMaxPool2d": (2, 2),
    "FractionalMaxPool3d": (2, 2),
    **dict.fromkeys(["Upsample", "UpsamplingNearest2d", "UpsamplingBilinear2d"], (3,)),
}
STOCK = [
    name
    for name, kind in vars(nn).items()
    if isinstance(kind, type) and issubclass(kind, nn.Module) and name != "DataParallel"
]


def make(name):
    kind = getattr(nn, name)
    if name in SPECIAL:
        return kind(*SPECIAL[name])
    parameters = inspect.signature(kind).parameters.values()
    needed = [
        p.name for p in parameters if p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD
    ]
    return kind(*(ARGUMENTS[name] for name in needed))


def outputs(module):
    """The result for each of several inputs that the module accepts."""
    found = {}
    for rank in range(1, 6):
        for count in (1, 2, 3):
            torch.manual_seed(0)
            try:
                found[rank, count] = module(*(torch.rand([4] * rank) for _ in range(count)))
            except (RuntimeError, ValueError, TypeError, AssertionError, IndexError):
                continue
    return found


@pytest.mark.parametrize("name", [name for name in STOCK if not name.startswith("Lazy")])
def test_every_stock_class(name):
    source = make(name)
    rebuilt = round_trip(source, rebuild=True)
    for old, new in zip(source.modules(), rebuilt.modules(), strict=True):
        assert type(new) is type(old)
        plain = {k: v for k, v in vars(old).items() if not k.startswith(("_flat_weight", "_mod"))}
        assert_same({key: vars(new)[key] for key in plain}, plain)
    assert_same(outputs(rebuilt), outputs(source))


def test_a_network_with_ties_and_settings_in_a_new_process(tmp_path):
    torch.manual_seed(0)
    shared = nn.Linear(4, 4)
    layers = [nn.Embedding(4, 4), encoder_layer(activation="gelu"), shared, shared, nn.Linear(4, 4)]
    source = nn.Sequential(*layers, nn.LSTM(4, 6, 2, proj_size=3)).eval()
    source[4].weight = source[0].weight
    shared.bias.requires_grad_(False)
    mm.save({"model": source, "optimizer": torch.optim.Adam(source.parameters())}, tmp_path / "a")
    code = """
import sys, mmstore
state = mmstore.load(sys.argv[1], rebuild=True)
m = state["model"]
assert m[2] is m[3] and m[4].weight is m[0].weight and not m[2].bias.requires_grad
assert type(state["optimizer"]) is dict and not m.training
import torch
print(m(torch.tensor([1, 3, 0]))[0].tolist())
"""
    assert run_python(code, tmp_path / "a").strip() == str(
        source(torch.tensor([1, 3, 0]))[0].tolist()
    )


def hooked():
    layer = nn.Linear(4, 4)
    layer.register_forward_hook(lambda *_: None)
    return layer


def patched():
    layer = nn.Linear(4, 4)
    layer.forward = lambda x: x
    return layer


@pytest.mark.parametrize(
    ("new", "cause"),
    [
        (lambda: nn.LazyLinear(4), "lazy"),
        (hooked, "forward_hooks"),
        (patched, "forward has been replaced"),
        (lambda: nn.utils.parametrizations.weight_norm(nn.Linear(4, 4)), "parametrization"),
        (lambda: nn.utils.spectral_norm(nn.Linear(4, 4)), "hooks"),
    ],
)
def test_what_cannot_be_rebuilt_is_named_and_still_saves(new, cause):
    source = nn.Sequential(nn.Linear(4, 4), new())
    with pytest.raises(mm.UnsupportedError, match=f"at '1': .*{cause}"):
        round_trip(source, rebuild=True)
    assert torch.equal(
        round_trip(source, into=nn.Sequential(nn.Linear(4, 4), new()))[0].bias, source[0].bias
    )
    x = torch.rand(2, 4)
    source(x)
    assert_same(round_trip(source, into=nn.Sequential(nn.Linear(4, 4), new()))(x), source(x))


def forged(value, old, new):
    """A file whose first record has been edited, with a checksum to match."""
    channel = io.BytesIO()
    mm.save(value, channel)
    data = bytearray(channel.getvalue())
    (length,) = struct.unpack_from("<Q", data, 8200)
    body = bytes(data[8216 : 8216 + length])
    assert old in body and len(old) == len(new)
    data[8208 : 8216 + length] = xxhash.xxh3_64_digest(body := body.replace(old, new)) + body
    return io.BytesIO(data)


@pytest.mark.parametrize(
    ("old", "new", "error"),
    [
        (b"torch.nn.Linear", b"antigravity.fly", mm.UnregisteredError),
        (b"torch.nn.functional.relu", b"torch.serialization.load", mm.UnregisteredError),
        (b'"norm_first"', b'"state_dict"', mm.FormatError),
        (b'"training"', b'"_modules"', mm.FormatError),
        (b'"norm_first"', b'"__reduce__"', mm.FormatError),
        (b'["linear1","linear1"]', b'["linear1",""]       ', mm.FormatError),
    ],
)
def test_a_file_cannot_choose_code(old, new, error):
    with pytest.raises(error):
        mm.load(forged(encoder_layer(), old, new), rebuild=True)
    assert "antigravity" not in sys.modules


class Holder:
    def __init__(self):
        self.aaaaaaa = 1

    def forward(self):
        return "method"


def test_a_file_cannot_hide_a_method_of_the_target():
    target = Holder()
    with pytest.raises(mm.MismatchError, match="would hide"):
        mm.load(forged(Holder(), b"aaaaaaa", b"forward"), into=target)
    assert target.forward() == "method"


def test_rebuilding_takes_the_other_options(path):
    mm.save({"model": small_net(), "other": torch.ones(1)}, path)
    model = mm.load(path, rebuild=True, select="model/*", dtype="float64", mmap=True)["model"]
    assert_same(model.state_dict(), small_net().double().state_dict())
    with pytest.raises(mm.UnsupportedError, match="not selected"):
        mm.load(path, rebuild=True, select="model/0*")
