"""Tensor subclasses that have `__tensor_flatten__`: a user's own, and those of torchao."""

import dataclasses
import enum
import importlib.util
import sys
from typing import NamedTuple

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_map_only

import mmstore as mm
from mmstore.state import registry
from tests.state.support import assert_same, round_trip

pytestmark = pytest.mark.filterwarnings("ignore:.*(deprecated|Deprecation)")

X = torch.linspace(-1, 1, 256).reshape(2, 128)


class Rounding(enum.Enum):
    NEAREST = 1


class Block(NamedTuple):
    rows: int


@dataclasses.dataclass(frozen=True)
class Settings:
    gain: float
    rounding: Rounding = Rounding.NEAREST
    block: Block = dataclasses.field(default_factory=lambda: Block(2))
    device: torch.device = dataclasses.field(default_factory=lambda: torch.device("cpu"))
    dtype: torch.dtype = torch.float32


class Scaled(torch.Tensor):
    """`values * scale * gain`. It has no `copy_` of its own, so torch would copy nothing."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values, scale, settings):
        return cls._make_wrapper_subclass(cls, values.shape, device=values.device)

    def __init__(self, values, scale, settings):
        self.values, self.scale, self.settings = values, scale, settings

    def __tensor_flatten__(self):
        return ["values", "scale"], {"settings": self.settings}

    @staticmethod
    def __tensor_unflatten__(inner, context, *_):
        return Scaled(inner["values"], inner["scale"], context["settings"])

    @classmethod
    def __torch_dispatch__(cls, func, types, args, kwargs=None):
        if func is torch.ops.aten.detach.default:
            return Scaled(args[0].values.detach(), args[0].scale, args[0].settings)
        return func(*tree_map_only(Scaled, Scaled.plain, args), **kwargs or {})

    def plain(self):
        return self.values * self.scale * self.settings.gain


def scaled(seed, device="cpu", rows=4):
    """A model with a tied wrapper around another wrapper."""
    torch.manual_seed(seed)
    with torch.device(device):
        codes = torch.randint(-99, 99, (rows, 128), dtype=torch.int8)
        weight = Scaled(codes, torch.rand(rows, 1), Settings(seed + 0.5))
        weight = Scaled(weight, torch.rand(()), Settings(2.0))
        model = nn.Sequential(nn.Linear(128, rows, bias=False))
    model[0].weight = model.tied = nn.Parameter(weight, requires_grad=False)
    return model


@pytest.fixture(autouse=True)
def no_registrations(monkeypatch):
    monkeypatch.setattr(registry, "_by_name", {})
    monkeypatch.setattr(registry, "_by_target", {})


def saved_every_way(model, folder):
    torch.save(model.state_dict(), folder / "a.pt")
    mm.save(model, folder / "a.mms", dtype="float16")
    mm.save(model.state_dict(), folder / "a.safetensors")
    with mm.open(folder / "a.pt") as store:
        mm.save(store, folder / "b.mms")
    return sorted(folder.iterdir())


def check_every_way(new, folder, x=X):
    expected = (source := new(0))(x)
    for path in saved_every_way(source, folder):
        for device in ("cpu", "meta"):
            weight = (model := new(1, device))[0].weight
            assert_same(mm.load(path, into=model)(x), expected, path.name)
            assert model[0].weight is weight and not weight.is_meta
            with mm.map_network(path, model := new(1, device), "r"):
                assert_same(model(x), expected, path.name)


def test_a_users_wrapper(tmp_path):
    check_every_way(scaled, tmp_path)


def test_the_class_comes_from_register_or_not_at_all(tmp_path):
    source = scaled(0)
    paths = saved_every_way(source, tmp_path)
    for path in paths:
        with pytest.raises(mm.UnregisteredError, match=r"'tied'.*mmstore\.register\(Scaled"):
            mm.load(path)
        arrays = mm.load(path, framework="numpy")["0.weight"]
        assert arrays["values"]["values"].tolist() == source.tied.values.values.tolist()
        with mm.open(path) as store:
            assert "0.weight/values/scale" in store and store.verify()
    mm.register(Scaled)
    for path in paths:
        loaded = mm.load(path)["tied"]
        assert loaded.values.settings == Settings(0.5) and type(loaded.settings.block) is Block
        assert_same(loaded.plain(), source.tied.plain())
    rebuilt = mm.load(tmp_path / "a.mms", rebuild=True)
    assert rebuilt.tied is rebuilt[0].weight and isinstance(rebuilt.tied, nn.Parameter)


def test_a_file_cannot_name_a_class_of_another_package(tmp_path, monkeypatch):
    other = dataclasses.make_dataclass("Other", ["gain"])
    other.__module__ = "elsewhere"
    monkeypatch.setitem(sys.modules, "elsewhere", type(sys)("elsewhere"))
    sys.modules["elsewhere"].Other = other
    mm.save(Scaled(X, torch.ones(()), other(1.0)), tmp_path / "a.mms")
    mm.register(Scaled)
    with pytest.raises(mm.UnregisteredError, match=r"register\(Other"):
        mm.load(tmp_path / "a.mms")


@pytest.mark.parametrize("method", ["__del__", "__call__", "__new__"])
def test_a_package_vouches_for_no_class_that_acts(tmp_path, monkeypatch, method):
    kind = dataclasses.make_dataclass("Active", ["gain"])
    kind.__module__ = __name__
    monkeypatch.setitem(globals(), "Active", kind)
    mm.save(Scaled(X, torch.ones(()), kind(1.0)), tmp_path / "a.mms")
    mm.register(Scaled)
    assert mm.load(tmp_path / "a.mms").settings.gain == 1
    setattr(kind, method, lambda *_: None)
    with pytest.raises(mm.UnregisteredError, match=r"register\(Active"):
        mm.load(tmp_path / "a.mms")


def test_a_file_does_not_wake_a_lazy_module(tmp_path, monkeypatch):
    kind = dataclasses.make_dataclass("Other", ["gain"])
    kind.__module__ = name = f"{__name__}_lazy"
    mm.save(Scaled(X, torch.ones(()), kind(1.0)), tmp_path / "a.mms")
    (tmp_path / "lazy.py").write_text("raise SystemError('imported')")
    spec = importlib.util.spec_from_file_location(name, tmp_path / "lazy.py")
    module = importlib.util.module_from_spec(spec)
    importlib.util.LazyLoader(spec.loader).exec_module(module)
    mm.register(Scaled)
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, name, module)
        with pytest.raises(mm.UnregisteredError, match=r"register\(Other"):
            mm.load(tmp_path / "a.mms")


@pytest.mark.parametrize("other", ["float", "another wrapper", "the same"])
def test_a_meta_target_keeps_only_the_ties_that_the_source_has(other):
    source, target = scaled(0), nn.Sequential(nn.Linear(128, 4, bias=False, device="meta"))
    if other != "the same":
        source.tied = nn.Parameter(torch.ones(4, 128)) if other == "float" else scaled(1).tied
    target.tied = target[0].weight
    mm.register(Scaled)
    round_trip(source, into=target)
    assert (target.tied is target[0].weight) == (other == "the same")
    assert type(target.tied) is type(source.tied) and torch.equal(target.tied + 0, source.tied + 0)
    assert torch.equal(target(X), source(X))


def test_settings_that_lack_a_field_of_todays_class():
    source = scaled(0)
    del vars(source.tied.settings)["gain"]
    with pytest.raises(mm.MismatchError, match="lacks the field 'gain'"):
        round_trip(source, into=scaled(1))


def test_an_ordinary_target():
    def plain(device):
        model = nn.Sequential(nn.Linear(128, 4, bias=False, device=device))
        model.tied = model[0].weight
        return model

    for device in ("cpu", "meta"):
        with pytest.raises(mm.MismatchError, match=r"register\(Scaled"):
            round_trip(scaled(0), into=plain(device))
    mm.register(Scaled)
    assert_same(round_trip(scaled(0), into=plain("cpu"))(X), scaled(0)(X))
    model = round_trip(scaled(0), into=plain("meta"))
    assert type(model.tied) is Scaled and model.tied is model[0].weight
    assert_same(model(X), scaled(0)(X))


def test_another_shape_is_refused():
    with pytest.raises(mm.MismatchError, match="shape"):
        round_trip(scaled(0), into=scaled(1, rows=3))


def quantized(config, dtype=torch.float32):
    def new(seed, device="cpu"):
        ao = pytest.importorskip("torchao.quantization")
        torch.manual_seed(seed)
        model = nn.Sequential(nn.Linear(128, 128, bias=False, dtype=dtype, device=device))
        ao.quantize_(model, getattr(ao, config)())
        return model

    return new


@pytest.mark.parametrize(
    "config",
    [
        "Int8WeightOnlyConfig",
        "Int8DynamicActivationInt8WeightConfig",
        "Float8WeightOnlyConfig",
        "IntxWeightOnlyConfig",
        "Int8DynamicActivationIntxWeightConfig",
    ],
)
def test_the_weights_of_torchao(tmp_path, config):
    check_every_way(quantized(config), tmp_path)


def test_another_configuration_is_refused_as_by_torch():
    target = quantized("Int8DynamicActivationInt8WeightConfig")(1)
    expected, source = target(X), quantized("Int8WeightOnlyConfig")(0)
    for other in (source, nn.Sequential(nn.Linear(128, 128, bias=False))):
        with pytest.raises(RuntimeError):
            target.load_state_dict(other.state_dict())
        with pytest.raises(mm.MismatchError, match=r"(?s)unchanged.*0\.weight"):
            round_trip(other, into=target)
    assert_same(target(X), expected)


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("key", ["0.weight", "old"])
def test_a_hook_gets_the_saved_wrapper(device, key):
    def hook(_, state, *__):
        state["0.weight"] = state.pop(key)

    new = quantized("Int8WeightOnlyConfig")
    (target := new(1, device)).register_load_state_dict_pre_hook(hook)
    assert_same(round_trip({key: new(0)[0].weight}, into=target)(X), new(0)(X))


def run_of(name, seed, dtype=torch.float32):
    torch.manual_seed(seed)
    model = nn.Linear(128, 32, dtype=dtype)
    kind = getattr(pytest.importorskip("torchao.optim"), name)
    return {"model": model, "optimizer": kind(model.parameters())}


def step(run):
    run["optimizer"].zero_grad()
    run["model"](X.to(run["model"].bias.dtype)).square().sum().backward()
    run["optimizer"].step()
    return {name: tensor.clone() for name, tensor in run["model"].state_dict().items()}


@pytest.fixture
def uncompiled(monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", ["AdamW8bit", "AdamW4bit", "AdamWFp8"])
def test_the_optimizers_of_torchao_resume_exactly(tmp_path, uncompiled, name, dtype):
    step(source := run_of(name, 0, dtype))
    torch.save({key: part.state_dict() for key, part in source.items()}, tmp_path / "a.pt")
    with mm.Checkpoints(tmp_path / "run") as checkpoints:
        checkpoints.save(1, source, wait=False)
        expected = [step(source), step(source)]
    step(used := run_of(name, 2, dtype))
    fresh = mm.load(tmp_path / "a.pt", into=run_of(name, 1, dtype))
    for run in (used, restored := run_of(name, 3, dtype)):
        mm.Checkpoints(tmp_path / "run").restore(run)
    for run in (fresh, used, restored):
        assert_same([step(run), step(run)], expected)


def test_an_optimizer_of_torchao_trains_in_the_file(tmp_path, uncompiled):
    reference = run_of("AdamW8bit", 0)
    for seed in range(3):
        with mm.map_network(tmp_path / "a.mms", run := run_of("AdamW8bit", seed)):
            assert_same([step(run), step(run)], [step(reference), step(reference)])
