"""A torch module is what torch saves, plus what is marked."""

import io

import accelerate
import numpy as np
import pytest
import torch
from accelerate.utils.modeling import get_state_dict_offloaded_model
from torch import nn

import mmstore as mm
from mmstore.state import registry
from tests.state.support import assert_same, round_trip

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
EXPORTS = ["m.safetensors", "m.npz", "m.zarr"]


@pytest.fixture(autouse=True)
def nothing_registered(monkeypatch):
    monkeypatch.setattr(registry, "_by_name", {})
    monkeypatch.setattr(registry, "_by_target", {})


class Head(nn.Module):
    def __init__(self, level, token="the-secret"):
        super().__init__()
        self.fc = nn.Linear(2, 2)
        self.level, self.token, self.calls = level, token, level
        self.weights = torch.full((2,), float(level))


class Rotary(nn.Module):
    def __init__(self, base=10.0, size=4):
        super().__init__()
        self.fc = nn.Linear(2, 2)
        self.register_buffer("angles", base ** -torch.arange(size / 1), persistent=False)


def bytes_of(path):
    files = sorted(path.rglob("*")) if path.is_dir() else [path]
    return b"".join(file.read_bytes() for file in files if file.is_file())


@pytest.mark.parametrize("is_registered", [False, True])
def test_unmarked_attributes_are_the_targets(is_registered):
    if is_registered:
        mm.register(Head)
    target = round_trip(source := Head(1), into=Head(5, "mine"))
    assert (target.level, target.token, target.weights.tolist()) == (5, "mine", [5, 5])
    assert_same(target.state_dict(), source.state_dict())


def test_a_class_that_is_not_registered_keeps_its_attributes_out_of_the_file(path):
    mm.save(Head(1), path)
    assert b"the-secret" not in path.read_bytes() and list(mm.open(path)) == [
        "fc.weight",
        "fc.bias",
    ]
    mm.register(Head)
    with pytest.raises(mm.UnregisteredError, match="not registered when it was saved"):
        mm.load(path, rebuild=True)
    assert round_trip(Head(1), rebuild=True).token == "the-secret"


def test_a_class_with_no_attributes_can_be_registered_afterwards(path):
    mm.save(source := Rotary().eval(), path)
    mm.register(Rotary)
    rebuilt = mm.load(path, rebuild=True)
    assert torch.equal(rebuilt.angles, source.angles) and not rebuilt.training


@pytest.mark.parametrize("name", EXPORTS)
@pytest.mark.parametrize("is_converted", [False, True])
def test_an_export_has_the_state_dict_and_what_is_marked(tmp_path, path, name, is_converted):
    mm.register(Head, aux=["calls"])
    source = nn.Sequential(Head(1), Rotary())
    source.note = "the-secret"
    mm.save(source, path)
    if is_converted:
        registry._by_name.clear()  # as for the command line
    mm.transfer(path if is_converted else source, export := tmp_path / name)
    assert b"the-secret" not in bytes_of(export) and b"token" not in bytes_of(export)
    assert list(mm.open(export)) == list(source.state_dict())
    target = mm.load(export, into=nn.Sequential(Head(5), Rotary()))
    assert (target[0].calls, target[0].level) == (1, 5)
    with pytest.raises(mm.UnsupportedError, match="exported"):
        mm.load(export, rebuild=True)


def test_a_marked_attribute_that_the_source_lacks_is_missing():
    mm.register(Head, aux=["calls", "weights"])
    with pytest.raises(mm.MismatchError, match=r"(?s)'calls'.*'weights'"):
        round_trip(Head(1).state_dict(), into=Head(5))


def test_a_property_cannot_be_marked():
    class Counting(nn.Module):
        count = property(lambda self: self._count)

    with pytest.raises(mm.UnsupportedError, match=r"'count' .* is a property"):
        mm.register(Counting, aux=["count"])


def test_a_subclass_has_the_marks_of_its_base():
    class Wider(mm.register(Head, aux=["calls"])):
        pass

    assert round_trip(Wider(1), into=Wider(5)).calls == 1


def test_a_marked_attribute_can_be_selected():
    mm.register(Head, aux=["calls"])
    assert round_trip(Head(1), into=Head(5), select=["fc.*", "calls"]).calls == 1


def test_saved_attributes_that_the_class_no_longer_marks_are_reported_and_kept(path):
    mm.save(mm.register(Head)(1), path)
    registry._by_target.clear()
    with pytest.warns(RuntimeWarning, match="keeps its own 'weights'"):
        assert mm.load(path, into=Head(5)).weights.tolist() == [5, 5]
    with pytest.raises(mm.MismatchError, match=r"'weights'.*would delete"):
        mm.map_network(path, Head(5))
    assert np.asarray(mm.open(path)["weights"]).tolist() == [1, 1]


@pytest.mark.parametrize("make", [lambda: Rotary(2.0), lambda: Rotary(size=6)])
def test_a_buffer_that_is_not_persistent_stays_and_a_difference_is_told(make):
    with pytest.warns(RuntimeWarning, match="keeps its own 'angles'"):
        assert_same(round_trip(Rotary(), into=make()).angles, make().angles)


def test_such_a_buffer_is_filled_on_the_meta_device_and_not_after_to_empty():
    assert_same(round_trip(Rotary(), into=Rotary().to("meta")).angles, Rotary().angles)
    (emptied := Rotary().to("meta").to_empty(device="cpu")).angles.zero_()
    with pytest.warns(RuntimeWarning, match="to_empty"):
        round_trip(Rotary(), into=emptied)


@pytest.mark.parametrize("name", ["m.mms", "m.safetensors"])
def test_such_a_buffer_is_right_in_a_model_with_empty_weights(tmp_path, name):
    mm.save(source := Rotary(), tmp_path / name)
    with accelerate.init_empty_weights():
        target = Rotary()
    assert target.fc.weight.is_meta
    mm.load(tmp_path / name, into=target)
    assert_same([target.angles, target.fc.weight], [source.angles, source.fc.weight])


def test_such_a_buffer_on_the_meta_device_is_missing_from_an_export(tmp_path):
    mm.save(Rotary(), path := tmp_path / "m.safetensors")
    with pytest.raises(mm.MismatchError, match=r"(?s)'angles'.*init_empty_weights"):
        mm.load(path, into=Rotary().to("meta"))


def test_a_cast_of_such_a_buffer_is_no_difference():
    assert round_trip(Rotary(), into=Rotary().bfloat16()).angles.dtype == torch.bfloat16
    assert_same(round_trip(Rotary().half(), into=Rotary()).angles, Rotary().angles)


def test_an_offloaded_model_is_refused_with_a_remedy_that_works():
    source, x = nn.Sequential(nn.Linear(2, 2)), torch.ones(2)
    expected = source(x)
    accelerate.cpu_offload(source, execution_device="cpu")
    with pytest.raises(mm.UnsupportedError, match=r"offloaded.*get_state_dict_offloaded_model"):
        mm.save(source, io.BytesIO())
    with pytest.raises(mm.UnsupportedError, match="offloaded"):
        round_trip(nn.Sequential(nn.Linear(2, 2)), into=source)
    state = get_state_dict_offloaded_model(source)
    assert torch.equal(round_trip(state, into=nn.Sequential(nn.Linear(2, 2)))(x), expected)


def test_saving_a_meta_module_does_not_advise_empty_memory():
    with pytest.raises(mm.UnsupportedError, match="load its weights") as caught:
        mm.save(nn.Linear(2, 2, device="meta"), io.BytesIO())
    assert "to_empty" not in str(caught.value)


class Packed(nn.Linear):
    """As a quantized layer, it lists a value that it keeps elsewhere."""

    def __init__(self, offset):
        super().__init__(2, 2)
        self.offset = offset

    def _save_to_state_dict(self, state, prefix, keep_vars):
        super()._save_to_state_dict(state, prefix, keep_vars)
        state[f"{prefix}offset"] = torch.tensor(self.offset)


class Unpacked(Packed):
    def _load_from_state_dict(self, state, prefix, *more):
        self.offset = state.pop(f"{prefix}offset").item()
        super()._load_from_state_dict(state, prefix, *more)


@pytest.mark.parametrize("strict", [True, False])
def test_an_entry_that_no_loader_takes_back_is_refused_before_any_change(strict):
    before = (target := nn.Sequential(Packed(0.0)))[0].weight.clone()
    with pytest.raises(mm.MismatchError, match=r"makes '0\.offset'"):
        round_trip(nn.Sequential(Packed(3.0)), into=target, strict=strict)
    assert torch.equal(target[0].weight, before)


def test_an_entry_that_a_loader_rejects_is_an_error():
    (target := Packed(0.0)).register_load_state_dict_pre_hook(lambda *_: None)
    with pytest.raises(mm.MismatchError, match="does not take 'offset'"):
        round_trip(Packed(3.0), into=target)


@pytest.mark.parametrize("mode", [None, "r", "c"])
def test_an_entry_that_is_made_afresh_goes_through_the_loader(path, mode):
    mm.save(Unpacked(3.0), path)
    target = Unpacked(0.0)
    mm.map_network(path, target, mode).close() if mode else mm.load(path, into=target)
    assert target.offset == 3


def test_a_state_dict_of_detached_meta_tensors_fills_the_module():
    class Detaching(nn.Linear):
        def state_dict(self, **_):
            return super().state_dict()

    target = round_trip(source := Detaching(2, 2), into=Detaching(2, 2, device="meta"))
    assert_same(target.weight, source.weight)


@pytest.mark.parametrize("make", [int, lambda n: np.full(2, n)])
def test_an_entry_that_is_no_tensor_must_be_taken_back_too(make):
    class Counting(nn.Module):
        def __init__(self, count):
            super().__init__()
            self.count = count

        def _save_to_state_dict(self, state, prefix, keep_vars):
            state[prefix + "count"] = make(self.count)

    with pytest.raises(mm.MismatchError, match="makes 'count'"):
        round_trip(Counting(9), into=Counting(0))


def test_meta_tensors_in_a_tuple_are_missing():
    (target := Head(1)).tables = (torch.ones(2, device="meta"),)
    with pytest.raises(mm.MismatchError, match="missing from the source: 'tables/0'"):
        round_trip(Head(1), into=target)


def new_run(order, grouped=lambda named: [p for _, p in named], kind=torch.optim.SGD):
    model = nn.ModuleDict({key: nn.Linear(2, 2 + (key == "v"), bias=False) for key in order})
    options = {"momentum": 0.9} if kind is torch.optim.SGD else {}
    return {"optimizer": kind(grouped(list(model.named_parameters())), 0.1, **options), "m": model}


def stepped(run):
    sum(ord(key) * layer.weight.sum() for key, layer in run["m"].items()).backward()
    run["optimizer"].step()
    return run


def momenta(run):
    state = run["optimizer"].state
    return {
        k: state[layer.weight]["momentum_buffer"].mean().item() for k, layer in run["m"].items()
    }


@pytest.mark.parametrize("name", ["m.mms", "m.safetensors"])
@pytest.mark.parametrize("as_dict", [False, True])
def test_optimizer_state_follows_the_name_of_its_parameter(tmp_path, name, as_dict):
    source = stepped(new_run("qkv"))
    mm.save({**source, "m": source["m"].state_dict()} if as_dict else source, tmp_path / name)
    assert momenta(mm.load(tmp_path / name, into=new_run("kvq"))) == {k: ord(k) for k in "qkv"}
    backwards = new_run("qkv", lambda named: [p for _, p in named][::-1])
    assert momenta(mm.load(tmp_path / name, into=backwards)) == {k: ord(k) for k in "qkv"}


def test_it_does_so_in_a_mapped_network(path):
    mm.save(stepped(new_run("qkv")), path)
    for order in ("kvq", "vqk"):
        with mm.map_network(path, run := new_run(order)):
            assert momenta(run) == {k: ord(k) for k in "qkv"}


def test_it_does_so_where_only_the_optimizer_is_selected():
    with pytest.warns(RuntimeWarning, match="missing from the source: 'm/k.weight'"):
        run = round_trip(
            stepped(new_run("qk")), into=new_run("kq"), select="optimizer", strict=False
        )
    assert momenta(run) == {k: ord(k) for k in "qk"}


def test_an_optimizers_own_names_serve_without_a_model():
    source, target = stepped(new_run("qkv", list)), new_run("kvq", list)
    round_trip(source["optimizer"].state_dict(), into=target["optimizer"])
    assert momenta(target) == {k: ord(k) for k in "qkv"}
    assert target["optimizer"].param_groups[0]["param_names"] == [f"{k}.weight" for k in "kvq"]


def test_state_without_names_is_refused_if_the_models_order_has_changed():
    source = stepped(new_run("qk"))
    saved = {key: part.state_dict() for key, part in source.items()}
    assert momenta(round_trip(saved, into=new_run("qk"))) == momenta(source)
    with pytest.raises(mm.MismatchError, match="another order"):
        round_trip(saved, into=new_run("kq"))


def test_an_optimizer_of_other_parameters_is_refused():
    first, second = (lambda named, k=k: [named[k][1]] for k in (0, 1))
    with pytest.raises(mm.MismatchError, match=r"state of 'm/q\.weight'"):
        round_trip(stepped(new_run("qk", first)), into=new_run("qk", second))


def test_a_flat_history_cannot_be_reordered():
    with pytest.raises(mm.MismatchError, match="history"):
        round_trip(
            new_run("qk", kind=torch.optim.LBFGS), into=new_run("kq", kind=torch.optim.LBFGS)
        )


def test_an_optimizer_alone_checks_its_shapes():
    with pytest.raises(mm.MismatchError, match="parameter 0 has shape"):
        round_trip(new_run("qv")["optimizer"], into=new_run("vq")["optimizer"])
