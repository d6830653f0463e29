"""Code that intercepts a module's load gives what it gives with torch's own `load_state_dict`."""

import gc
import io
import weakref

import ml_dtypes
import numpy as np
import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import mmstore as mm
from mmstore.state import restore
from tests.state.support import assert_same, round_trip


def network(seed, layers=2):
    torch.manual_seed(seed)
    return nn.Sequential(*(nn.Linear(4, 4) for _ in range(layers)))


def swap(_, state):
    state["0.weight"], state["1.weight"] = state["1.weight"], state["0.weight"]


def keep(model, state):
    state["0.weight"] = model[0].weight.detach().clone()


def drop(_, state):
    del state["0.weight"]


def turn(_, state):
    state["0.weight"] = state["0.weight"].t()


def double_in_place(_, state):
    state["0.weight"] *= 2


def blend(model, state):
    state["0.weight"] = (state["0.weight"] + model[0].weight.detach()) / 2


def dequantize(_, state):
    if state["1.bias"].dtype == torch.int8:
        state["1.bias"] = state["1.bias"] / 127


def as_hook(model, change):
    model.register_load_state_dict_pre_hook(lambda module, state, *_: change(module, state))
    return model


def as_loader(model, change):
    class Changing(nn.Sequential):
        def _load_from_state_dict(self, state, *more):
            change(self, state)
            super()._load_from_state_dict(state, *more)

    return Changing(*model)


def as_call(model, change):
    class Changing(nn.Sequential):
        def load_state_dict(self, state, strict=True):
            change(self, state := dict(state))
            super().load_state_dict(state, strict)

    return Changing(*model)


@pytest.mark.parametrize("change", [swap, keep, turn, double_in_place, blend, dequantize])
@pytest.mark.parametrize("intercepting", [as_hook, as_loader, as_call])
@pytest.mark.parametrize("source", ["native", "many", "safetensors", "channel", "network"])
def test_the_result_is_torchs(path, change, intercepting, source):
    layers = 40 if source == "many" else 2
    state = network(0, layers).state_dict()
    if change is dequantize:
        state["1.bias"] = torch.tensor([127, -127, 5, 0], dtype=torch.int8)
    ours, theirs = (intercepting(network(1, layers), change) for _ in range(2))
    before, kept = list(ours.parameters()), {key: t.clone() for key, t in state.items()}
    if source == "network":
        mm.transfer(state, ours)
    elif source == "channel":
        round_trip(state, into=ours)
    else:
        mm.save(state, path, format="safetensors" if source == "safetensors" else None)
        mm.load(path, into=ours)
    assert_same(dict(state), kept)
    theirs.load_state_dict(state, strict=False)
    assert_same(ours.state_dict(), theirs.state_dict())
    assert all(old is new for old, new in zip(before, ours.parameters(), strict=True))


@pytest.mark.parametrize("intercepting", [as_hook, as_loader, as_call])
def test_an_entry_that_torch_reports_as_missing_is_an_error_unless_not_strict(intercepting):
    with pytest.raises(mm.MismatchError, match=r"left out the saved '0\.weight'"):
        round_trip(network(0), into=intercepting(network(1), drop))
    with pytest.warns(RuntimeWarning, match=r"dropped by a hook or a tie: '0\.weight'$"):
        target = round_trip(network(0), into=intercepting(network(1), drop), strict=False)
    assert_same([target[0].weight, target[0].bias], [network(1)[0].weight, network(0)[0].bias])


def test_a_hook_gets_new_tensors_for_a_subclass_of_parameter():
    class Tagged(nn.Parameter):
        pass

    target = as_hook(network(1), swap)
    for layer in target:
        layer.weight = Tagged(layer.weight.data)
    round_trip(source := network(0), into=target)
    assert all(torch.equal(target[k].weight, source[1 - k].weight) for k in (0, 1))


@pytest.mark.parametrize("place", ["hook", "_load_from_state_dict", "load_state_dict"])
def test_code_under_one_of_torchs_decorators_is_not_taken_for_torchs(place):
    @torch.no_grad()
    def swapping(module, state, *more, **options):
        swap(module, state)
        if place != "hook":
            getattr(nn.Sequential, place)(module, state, *more, **options)

    target = type("Swapping", (nn.Sequential,), {place: swapping})(*network(1))
    if place == "hook":
        target.register_load_state_dict_pre_hook(swapping)
    round_trip(source := network(0), into=target)
    assert_same([target[0].weight, target[1].weight], [source[1].weight, source[0].weight])


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("method", ["_load_from_state_dict", "load_state_dict"])
def test_a_scripted_module_under_a_patched_loader(monkeypatch, method):
    source, target = (torch.jit.script(network(seed)) for seed in (0, 1))
    own = getattr(nn.Module, method)
    monkeypatch.setattr(nn.Module, method, lambda *given, **options: own(*given, **options))
    assert_same(round_trip(source, into=target).state_dict(), source.state_dict())


def test_any_failure_of_a_hook_says_that_the_target_has_changed():
    with pytest.raises(ZeroDivisionError, match="had been filled"):
        round_trip(network(0), into=as_hook(network(1), lambda *_: 1 / 0))


@pytest.mark.parametrize("layers", [2, 40])
def test_a_hook_inside_a_wrapper_that_renames_the_keys(path, layers):
    def swap_inside(_module, state, prefix, *_):
        first, second = f"{prefix}0.weight", f"{prefix}1.weight"
        state[first], state[second] = state[second], state[first]

    def wrapped(seed):
        (inner := network(seed, layers)).register_load_state_dict_pre_hook(swap_inside)
        return nn.Sequential(checkpoint_wrapper(inner), nn.Linear(4, 4))

    mm.save(source := wrapped(0), path)
    (theirs := wrapped(1)).load_state_dict(source.state_dict())
    assert_same(mm.load(path, into=wrapped(1)).state_dict(), theirs.state_dict())


def negating(module):
    def negate(_module, state, prefix, *_):
        for key in [key for key in state if key.startswith(prefix)]:
            state[key] = -state[key]

    module.register_load_state_dict_pre_hook(negate)
    return module


def test_an_entry_that_the_source_lacks_is_not_offered():
    state = network(0).state_dict()
    del state["0.bias"]
    with pytest.warns(RuntimeWarning, match=r"missing from the source: 'net/0\.bias'"):
        round_trip({"net": state}, into={"net": (target := negating(network(1)))}, strict=False)
    assert torch.equal(target[0].bias, network(1)[0].bias)
    assert torch.equal(target[0].weight, -state["0.weight"])


@pytest.mark.parametrize("hooked", [0, 1])
def test_of_tied_names_the_last_counts(hooked):
    source, ours, theirs = network(0), network(1), network(1)
    for model in (source, ours, theirs):
        model[1].weight = model[0].weight
        negating(model[hooked])
    theirs.load_state_dict(source.state_dict())
    assert_same(round_trip(source, into=ours).state_dict(), theirs.state_dict())


def test_a_tie_that_would_lose_a_tensor_is_still_refused():
    target = negating(network(1))
    target[1].weight = target[0].weight
    with pytest.raises(mm.MismatchError, match="ties them"):
        round_trip(network(0), into=target)


def test_a_module_on_the_meta_device_gets_memory_and_the_changed_values():
    target = round_trip(network(0), into=negating(network(1).to("meta")))
    assert torch.equal(target[1].weight, -network(0)[1].weight)


def test_a_dtype_that_torch_lacks_comes_as_the_targets():
    state = {"weight": np.full((1, 1), 1.5, ml_dtypes.float8_e3m4)}
    assert round_trip(state, into=negating(nn.Linear(1, 1, False))).weight.item() == -1.5


@pytest.mark.parametrize("intercepting", [as_hook, as_call])
def test_a_name_that_only_the_state_dict_knows_is_still_loaded(intercepting):
    def rename(_module, state, *_):
        state["gamma"] = state.pop("0.weight")

    source, target = network(0), intercepting(network(1), lambda *_: None)
    for model in (source, target):
        model.register_state_dict_post_hook(rename)
    assert torch.equal(round_trip(source, into=target)[0].weight, source[0].weight)


def test_damage_is_found_before_any_hook_runs():
    mm.save(source := network(0), channel := io.BytesIO())
    data = bytearray(channel.getvalue())
    data[data.index(source[1].weight.detach().numpy().tobytes())] ^= 1
    with pytest.raises(mm.CorruptError, match=r"1\.weight"):
        mm.load(io.BytesIO(data), into=as_hook(network(1), pytest.fail))


def test_the_new_tensors_go_with_the_load_and_need_no_collection(path):
    mm.save(network(0), path)
    seen = []
    target = as_hook(network(1), lambda _, state: seen.extend(map(weakref.ref, state.values())))
    gc.disable()
    try:
        mm.load(path, into=target)
        assert [tensor() for tensor in seen] == [None] * 4
    finally:
        gc.enable()


def test_only_what_foreign_code_sees_takes_new_memory(monkeypatch):
    def make(seed):
        normed = nn.utils.parametrizations.weight_norm(nn.Linear(4, 4))
        model = nn.Sequential(*network(seed, 10), negating(nn.PReLU()), normed)
        model.insert(1, negating(nn.Linear(3, 2, False)))  # "1." starts none of "10." to "12."
        model.register_load_state_dict_post_hook(lambda *_: None)
        return model.append(nn.InstanceNorm1d(4, affine=True))

    shapes, empty = [], restore._empty
    monkeypatch.setattr(
        restore, "_empty", lambda v, *a: shapes.append(v.desc.shape) or empty(v, *a)
    )
    round_trip(make(0), into=make(1))
    assert sorted(shapes) == [(1,), (2, 3)]


@pytest.mark.parametrize("change", [swap, keep, turn, double_in_place, blend])
@pytest.mark.parametrize("mode", ["r", "c"])
def test_a_mapped_network_gets_what_a_load_gives(path, change, mode):
    mm.save(network(0), path)
    before = path.read_bytes()
    with mm.map_network(path, target := as_hook(network(1), change), mode) as mapped:
        assert_same(
            target.state_dict(), mm.load(path, into=as_hook(network(1), change)).state_dict()
        )
        assert target[1].bias.data_ptr() == mapped.store["1.bias"].numpy().ctypes.data
    assert path.read_bytes() == before


@pytest.mark.parametrize("mode", ["r", "c"])
def test_a_mapped_network_on_the_meta_device_gets_what_its_hook_gives(path, mode):
    mm.save(source := network(0), path)
    with mm.map_network(path, target := as_hook(network(1).to("meta"), swap), mode):
        assert all(torch.equal(target[k].weight, source[1 - k].weight) for k in (0, 1))


@pytest.mark.parametrize("change", [swap, keep, drop, turn, double_in_place, blend])
def test_a_hook_that_changes_the_values_cannot_train_in_the_file(path, change):
    mm.save(source := network(0), path)
    with pytest.raises(mm.MismatchError, match=r"hook.*'0\.weight'"):
        mm.map_network(path, as_hook(network(1), change))
    assert_same(mm.load(path), source.state_dict())


def test_a_hook_does_not_reach_a_tensor_that_only_the_file_ties(path):
    def double(module, _):
        module.weight.data.mul_(2)

    mm.save([source := nn.Linear(2, 2)] * 2, path)
    hooked, plain = nn.Linear(2, 2), nn.Linear(2, 2)
    hooked.register_load_state_dict_post_hook(double)
    with mm.map_network(path, [hooked, plain], "r"):
        assert hooked.weight.equal(2 * source.weight) and plain.weight.equal(source.weight)


def test_a_hook_that_runs_afterwards_cannot_change_the_file_either(path):
    mm.save(source := network(0), path)

    def negate(module, _):
        module[0].bias.data.neg_()

    (target := network(1)).register_load_state_dict_post_hook(negate)
    with pytest.raises(mm.MismatchError, match=r"hook.*'0\.bias'"):
        mm.map_network(path, target)
    assert_same(mm.load(path), source.state_dict())


def test_a_hook_that_changes_nothing_trains_in_the_file(path):
    mm.save(network(0), path)
    with mm.map_network(path, target := as_hook(network(1), lambda *_: None)):
        target[0].bias.data += 1
    assert torch.equal(mm.load(path)["0.bias"], network(0)[0].bias + 1)
