"""Whatever a module does in `load_state_dict` still happens, though a plain one skips the call."""

import collections
import copy
import functools

import pytest
import torch
from torch import nn

import mmstore as mm
from tests.state.support import assert_same, round_trip, small_net


def pre_hook(model, seen):
    model[3].register_load_state_dict_pre_hook(lambda _, state, *__: seen.append(list(state)))


def post_hook(model, seen):
    model[3].register_load_state_dict_post_hook(
        lambda m, _: seen.append(list(m.state_dict(prefix="3.")))
    )


def own_loader(model, seen):
    class Layer(nn.Linear):
        def _load_from_state_dict(self, state, *more):
            seen.append(list(state))
            super()._load_from_state_dict(state, *more)

    model[3] = Layer(8, 2)


def patched_loader(model, seen):
    load = model[3]._load_from_state_dict
    model[3]._load_from_state_dict = lambda state, *a: seen.append(list(state)) or load(state, *a)


def own_call(model, seen):
    load = model.load_state_dict
    model.load_state_dict = lambda state, strict: seen.append(list(state)[-2:]) or load(state)


@pytest.mark.parametrize("add", [pre_hook, post_hook, own_loader, patched_loader, own_call])
def test_a_modules_own_code_is_run_once_with_its_entries(add):
    add(target := small_net(1), seen := [])
    round_trip(source := small_net(0), into=target)
    assert seen == [["3.weight", "3.bias"]]
    assert_same(target.state_dict(), source.state_dict())


def test_the_loader_of_a_mixin_behind_batch_normalization_is_run():
    class Caching(nn.Module):
        def _load_from_state_dict(self, *arguments):
            super()._load_from_state_dict(*arguments)
            self.scale = self.running_var.rsqrt()

    class Norm(nn.BatchNorm1d, Caching):
        pass

    (source := Norm(2)).running_var.fill_(4)
    assert round_trip(source, into=Norm(2)).scale.tolist() == [0.5, 0.5]


@pytest.mark.parametrize(
    ("kind", "name", "calls"),
    [
        (nn.Module, "load_state_dict", 1),
        (nn.Module, "_load_from_state_dict", 5),
        (nn.BatchNorm1d, "_load_from_state_dict", 1),
    ],
)
def test_a_patch_on_torchs_own_class_is_run(kind, name, calls, monkeypatch):
    method, seen = getattr(kind, name), []
    patch = functools.wraps(method)(lambda *a, **k: seen.append(name) or method(*a, **k))
    monkeypatch.setattr(kind, name, patch)
    round_trip(small_net(0), into=small_net(1))
    assert len(seen) == calls


def test_a_tensor_subclass_is_told_of_the_copy():
    class Caching(nn.Parameter):
        def copy_(self, other):
            self.total = other.sum().item()
            return super().copy_(other)

    source, target = nn.Linear(2, 2), nn.Linear(2, 2)
    target.weight = Caching(torch.zeros(2, 2))
    assert round_trip(source, into=target).weight.total == source.weight.sum().item()


def adding(model, *_):
    if len(model) == 4:
        model.append(nn.Linear(2, 2))


def replacing(model, *_):
    model[0] = copy.deepcopy(model[0])


@pytest.mark.parametrize("change", [adding, replacing])
def test_giving_the_state_dict_may_change_the_modules(change):
    source, target = small_net(0), small_net(1)
    for model in (source, target):
        model.register_state_dict_pre_hook(change)
    assert_same(round_trip(source, into=target).state_dict(), source.state_dict())


def test_a_plain_module_is_not_copied_to_itself(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "copy_", None)
    target = round_trip(source := small_net(0), into=small_net(1))
    assert_same(target.state_dict(), source.state_dict())


def test_a_loader_is_told_the_version_that_was_saved():
    class Layer(nn.Linear):
        def _load_from_state_dict(self, state, prefix, metadata, *_):
            self.seen = metadata["version"]

    source, target = Layer(2, 2), Layer(2, 2)
    source._version = 7
    assert round_trip(source, into=target).seen == 7


def test_an_entry_that_was_made_for_the_state_dict_is_handed_back():
    class Copying(nn.Linear):
        def _save_to_state_dict(self, destination, prefix, keep_vars):
            destination.update({prefix + n: p.detach().clone() for n, p in self.named_parameters()})

    target = round_trip(source := Copying(2, 2), into=Copying(2, 2))
    assert_same(target.state_dict(), source.state_dict())


def test_a_module_gives_its_state_dict_once():
    target, calls = small_net(1), collections.Counter()
    target.register_state_dict_pre_hook(lambda *_: calls.update(["state_dict"]))
    round_trip(small_net(0), into=target)
    assert calls == {"state_dict": 1}


@pytest.mark.parametrize("saved", [small_net, lambda: {"step": 3}, lambda: torch.ones(2)])
def test_what_is_no_network_is_refused(saved):
    with pytest.raises(mm.UnsupportedError, match="cannot load into a"):
        round_trip(saved(), into=len)


def test_autograd_is_told_by_a_torch_that_takes_one_tensor_at_a_time(monkeypatch):
    increment = torch.autograd.graph.increment_version
    monkeypatch.setattr(torch.autograd.graph, "increment_version", lambda t: increment([t]))
    loss = (target := small_net(1))(torch.randn(3, 4)).sum()
    round_trip(small_net(0), into=target)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
