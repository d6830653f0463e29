"""DDP, `DataParallel` and `torch.compile` on one side of a load only."""

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import mmstore as mm
from tests.state.support import assert_same, round_trip
from tests.state.test_names import Counting

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def compiled(module):
    return torch.compile(module, backend="eager")


def same(module):
    return module


# What wraps the whole model, and what wraps its first part.
WRAPPERS = {
    "plain": (same, same),
    "parallel": (nn.DataParallel, same),
    "compiled": (compiled, same),
    "both": (lambda model: compiled(nn.DataParallel(model)), same),
    "inside": (same, lambda part: nn.DataParallel(compiled(part))),
    "everywhere": (nn.DataParallel, lambda part: checkpoint_wrapper(compiled(part))),
}


def build(kind, seed):
    torch.manual_seed(seed)
    outer, inner = WRAPPERS[kind]
    parts = nn.Sequential(Counting(seed), nn.BatchNorm1d(2)), nn.Linear(2, 2)
    return outer(nn.Sequential(inner(parts[0]), parts[1])), nn.Sequential(*parts)


@pytest.mark.parametrize("loaded", WRAPPERS)
@pytest.mark.parametrize("saved", WRAPPERS)
def test_either_side_may_be_wrapped_at_any_depth(path, saved, loaded):
    source, expected = build(saved, 5)
    mm.save(source, path)
    for mode in (None, "r", "r+"):
        target, bare = build(loaded, 0)
        mapped = mm.map_network(path, target, mode) if mode else mm.load(path, into=target)
        assert_same(bare.state_dict(), expected.state_dict())
        assert (bare[0][0].calls, bare[0][0].saved_version) == (5, 7)
        if mode:
            mapped.close()
    source.load_state_dict(mm.load(path))


def linear(seed):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))


@pytest.mark.parametrize("folder", ["", "model/"])
@pytest.mark.parametrize("prefix", ["", "module.", "_orig_mod.module."])
@pytest.mark.parametrize("wrap", [same, nn.DataParallel, compiled, nn.Module.state_dict])
def test_a_state_dict_with_prefixes_loads(tmp_path, prefix, wrap, folder):
    state = {folder + prefix + key: value for key, value in linear(0).state_dict().items()}
    safetensors.torch.save_file(state, path := tmp_path / "m.safetensors")
    target = wrap(bare := linear(1))
    mm.load(path, into={"model": target} if folder else target)
    assert_same(bare.state_dict(), linear(0).state_dict())
    assert sorted(mm.load(path)) == sorted(state)


@pytest.mark.parametrize("is_saved", [True, False])
def test_ddp_resumes_with_its_optimizer(tmp_path, is_saved):
    def run(seed, is_wrapped, order):
        model = nn.ModuleDict(dict(list(linear(seed).named_children())[::order]))
        wrapped = nn.parallel.DistributedDataParallel(model) if is_wrapped else model
        return model, {"model": wrapped, "optimizer": torch.optim.Adam(wrapped.named_parameters())}

    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        old, source = run(0, is_saved, 1)
        for param in old.parameters():
            param.grad = param.detach().clone()
        source["optimizer"].step()
        torch.save({key: part.state_dict() for key, part in source.items()}, tmp_path / "run.pt")
        with mm.Checkpoints(tmp_path / "run") as checkpoints:
            checkpoints.save(1, source)
            for load in (checkpoints.restore, lambda into: mm.load(tmp_path / "run.pt", into=into)):
                new, target = run(1, not is_saved, -1)
                load(target)
                for name, param in new.named_parameters():
                    theirs = old.get_parameter(name)
                    assert torch.equal(param, theirs)
                    assert_same(target["optimizer"].state[param], source["optimizer"].state[theirs])
                names = [name for name, _ in target["model"].named_parameters()]
                assert target["optimizer"].param_groups[0]["param_names"] == names
    finally:
        dist.destroy_process_group()


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_load_hook_sees_the_keys_without_a_wrapper():
    old = nn.utils.weight_norm(nn.Linear(2, 2, bias=False))
    new = nn.utils.parametrizations.weight_norm(nn.Linear(2, 2, bias=False))
    round_trip(nn.DataParallel(old).state_dict(), into=new)
    assert torch.equal(new.weight, old.weight)


class Holder(nn.Module):
    """Its `weight` and its `module.weight` are different things."""

    def __init__(self, value, *, is_alone=False):
        super().__init__()
        self.module = nn.Linear(1, 1, bias=False)
        self.weight = None if is_alone else nn.Parameter(torch.full((1, 1), float(value)))
        nn.init.constant_(self.module.weight, value + 1)


def values(module):
    return [param.item() for param in module.parameters()]


@pytest.mark.parametrize("form", [same, nn.Module.state_dict])
@pytest.mark.parametrize("loaded", [same, nn.DataParallel])
@pytest.mark.parametrize("saved", [same, nn.DataParallel])
@pytest.mark.parametrize("is_alone", [True, False])
def test_a_real_child_called_module_keeps_its_name(is_alone, saved, loaded, form):
    source = Holder(5, is_alone=is_alone)
    for options in ({}, {"rename": lambda name: name}):
        target = loaded(Holder(0, is_alone=is_alone))
        assert values(round_trip(form(saved(source)), into=target, **options)) == values(source)


@pytest.mark.parametrize("pair", [(same, nn.DataParallel), (nn.DataParallel, same)])
def test_training_under_another_wrapper_keeps_the_names_of_the_file(path, pair):
    mm.save({"model": (source := pair[0](Holder(5)))}, path)
    for expected in ([10, 12], [20, 24]):
        model = pair[1](Holder(0))
        with mm.map_network(path, {"model": model, "sgd": torch.optim.SGD(model.parameters())}):
            for param in model.parameters():
                param.data *= 2
        source.load_state_dict(mm.load(path)["model"])
        assert values(source) == expected


def test_a_real_child_is_not_taken_for_a_wrapper():
    pair = Holder(5, is_alone=True), nn.Linear(1, 1, bias=False)
    for source, target in (pair, pair[::-1]):
        with pytest.raises(mm.MismatchError, match="No name matches"):
            round_trip(source, into=target)
    with pytest.warns(RuntimeWarning, match="missing from the source: 'weight'"):
        part = round_trip({"module.weight": torch.full((1, 1), 9.0)}, into=Holder(0), strict=False)
    assert values(part) == [0, 9]
    assert values(round_trip(Holder(5), into=Holder(0), exclude="weight")) == [0, 6]


def test_two_readings_are_refused():
    state = {**nn.DataParallel(Holder(5)).state_dict(), "module.other": torch.ones(1)}
    with pytest.raises(mm.MismatchError, match="a wrapper's prefix or the target's own child"):
        round_trip(state, into=Holder(0), strict=False)
    assert values(round_trip(state, into=Holder(0), exclude="other")) == [5, 6]


def test_the_options_see_names_without_wrappers():
    source = {"model": compiled(nn.DataParallel(linear(0))).state_dict()}
    assert list(round_trip(source, root="model/0")) == ["weight", "bias"]
    assert next(iter(round_trip(source, root="model"))) == "_orig_mod.module.0.weight"
    for rename in ({"0": "a"}, {"_orig_mod.module.0": "a"}):
        assert next(iter(round_trip(source, root="model", rename=rename))) == "a.weight"
    target = nn.DataParallel(linear(1))
    round_trip(source, into=target, root="model", exclude="1.*")
    assert torch.equal(target.module[0].weight, linear(0)[0].weight)
    assert torch.equal(target.module[1].weight, linear(1)[1].weight)
