"""The trial of a module's load hooks on stand-ins: it leaves no trace, and is not misled."""

import pytest
import torch
from torch import nn

import mmstore as mm
from tests.state.support import assert_same

WEIGHT = torch.eye(64) * 4  # too large to have its values in a first trial


@pytest.fixture
def path(tmp_path):
    mm.save({"w": WEIGHT, "bias": torch.ones(64)}, tmp_path / "old.mms")
    return tmp_path / "old.mms"


def renaming(change=lambda layer, weight: weight):
    def hook(layer, state, *_):
        state["weight"] = change(layer, state.pop("w"))

    layer = nn.Linear(64, 64)
    layer.register_load_state_dict_pre_hook(hook)
    return layer


def test_a_hook_cannot_write_to_another_model(path):
    twin = nn.Linear(64, 64)
    before = {key: tensor.clone() for key, tensor in twin.state_dict().items()}

    def sync(_, weight):
        twin.load_state_dict({"weight": weight}, strict=False)
        torch._foreach_mul_([twin.bias.data], 2)
        return weight

    assert mm.match(path, renaming(sync))
    with pytest.raises(mm.MismatchError, match="unchanged"):
        mm.load(path, into=renaming(sync), rename={"bias": "other"})
    assert_same(dict(twin.state_dict()), before)
    mm.load(path, into=renaming(sync))
    assert_same(dict(twin.state_dict()), {"weight": WEIGHT, "bias": before["bias"] * 2})


def test_what_a_hook_does_deep_in_its_module_counts_once(path):
    def count(layer, weight):
        layer.log["sums"][0].add_(1)
        layer.log["events"].append("loaded")
        return weight

    layer = renaming(count)
    layer.log = {"sums": (torch.zeros(()),), "events": []}
    assert mm.load(path, into=layer).log == {"sums": (1,), "events": ["loaded"]}


def test_a_hook_that_changes_the_class(path):
    kind = type("Converted", (nn.Linear,), {})
    layer = renaming(lambda layer, weight: setattr(layer, "__class__", kind) or weight)
    assert mm.match(path, layer) and type(layer) is nn.Linear
    assert type(mm.load(path, into=layer)) is kind


def test_a_post_hook_with_nothing_to_forgive_runs_once(path):
    layer, seen = renaming(), []
    layer.register_load_state_dict_post_hook(lambda m, _: seen.append(m.weight.trace().item()))
    assert mm.match(path, layer)
    mm.load(path, into=layer)
    assert seen == [256]


@pytest.mark.parametrize(
    "change", [torch.linalg.cholesky, lambda w: w[w.sum(1) > 0], lambda w: w if w.any() else w[0]]
)
def test_a_hook_that_needs_the_values(path, change):
    layer = renaming(lambda _, weight: change(weight))
    assert mm.match(path, layer)
    assert torch.equal(mm.load(path, into=layer).weight, change(WEIGHT))


def test_a_hook_that_refuses_by_the_values_leaves_the_target_unchanged(path):
    layer = renaming(lambda _, weight: weight[weight.sum(1) < 1])
    before = layer.bias.clone()
    with pytest.raises(mm.MismatchError, match="unchanged"):
        mm.load(path, into=layer)
    assert torch.equal(layer.bias, before)


def test_a_hook_that_only_rearranges_is_tried_without_the_values(path):
    seen = []
    assert mm.match(path, renaming(lambda _, weight: seen.append(weight) or weight.t() * 2))
    assert len(seen) == 1 and not seen[0].any()
