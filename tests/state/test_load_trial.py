"""The trial of a module's load hooks on stand-ins: it leaves no trace, and is not misled."""

import os
from contextlib import contextmanager

import numpy as np
import pytest
import torch
from torch import nn

import mmstore as mm
from tests.api.servers import Web, serving
from tests.state.support import assert_same, round_trip

WEIGHT = torch.eye(64) * 4  # too large to have its values in a first trial


@pytest.fixture
def path(tmp_path):
    mm.save({"w": WEIGHT, "bias": torch.ones(64)}, tmp_path / "old.mms")
    return tmp_path / "old.mms"


def renaming(change=lambda layer, weight: weight):
    def hook(layer, state, prefix, *_):
        state[prefix + "weight"] = change(layer, state.pop(prefix + "w"))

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


def failing(layer, weight):
    raise OSError("no table of scales")


@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize("has_bias", [True, False])
def test_what_a_hook_raises_is_named_and_chained(strict, has_bias):
    state = {"w": WEIGHT, "bias": torch.ones(64)} if has_bias else {"w": WEIGHT}
    before = (layer := renaming(failing)).bias.clone()
    with pytest.raises(mm.MismatchError, match=r"(?s)unchanged.*OSError.*no table") as caught:
        round_trip(state, into=layer, strict=strict)
    assert type(caught.value.__cause__) is OSError and "Nest" not in str(caught.value)
    assert str(caught.value).count("no table") == 1 and torch.equal(layer.bias, before)


def test_the_layer_whose_hook_raises_is_the_one_reported(tmp_path):
    state = {f"{at}.w": WEIGHT for at in range(3)} | {f"{at}.bias": WEIGHT[0] for at in range(3)}
    mm.save(state, path := tmp_path / "old.mms")
    found = mm.match(path, nn.Sequential(renaming(), renaming(failing), renaming()))
    assert found.mismatched == ["1.weight"] and "no table of scales" in found.reasons["1.weight"]


def test_a_post_hook_that_raises():
    (layer := nn.Linear(64, 64)).register_load_state_dict_post_hook(failing)
    with pytest.raises(mm.MismatchError, match=r"(?s)unchanged.*no table of scales"):
        round_trip({"weight": WEIGHT}, into=layer, strict=False)


def test_a_hook_that_raises_for_lack_of_a_root_still_gets_that_advice():
    with pytest.raises(mm.MismatchError, match=r"(?s)KeyError.*root='model'"):
        round_trip({"model": {"w": WEIGHT, "bias": WEIGHT[0]}}, into=renaming())


@contextmanager
def piped(path):
    out, into = os.pipe()
    with open(out, "rb") as reader:
        with open(into, "wb") as writer:
            writer.write(path.read_bytes())  # which fits in the pipe
        yield reader


def checking(read):
    def check(_, weight):
        if read(weight) != 4:
            raise ValueError(f"the scale is {read(weight)}")
        return weight

    return renaming(check)


READS = [lambda w: w[0, 0].item(), lambda w: w.tolist()[0][0], lambda w: np.asarray(w)[0, 0]]


@pytest.mark.parametrize("read", READS)
@pytest.mark.parametrize("name", ["old.mms", "old.safetensors"])
def test_a_hook_that_checks_the_values_of_a_file_or_a_pipe(tmp_path, name, read):
    mm.save({"w": WEIGHT, "bias": torch.ones(64)}, path := tmp_path / name)
    assert torch.equal(mm.load(path, into=checking(read)).weight, WEIGHT)
    with piped(path) as pipe:
        assert mm.match(pipe, checking(read))
    with piped(path) as pipe:
        assert torch.equal(mm.load(pipe, into=checking(read)).weight, WEIGHT)


def test_a_hook_that_checks_the_values_of_a_url(path):
    mm.save({"net": mm.load(path), "other": torch.ones(1 << 20)}, path)
    with serving(Web, "http") as server:
        server.files["/old.mms"] = path.read_bytes()
        layer = mm.load(f"{server.url}/old.mms", into=checking(READS[0]), root="net")
    assert torch.equal(layer.weight, WEIGHT) and server.sent < 4 << 20


@pytest.mark.parametrize("read", READS)
def test_a_hook_that_branches_on_a_small_tensor_of_a_pipe(path, read):
    def hook(layer, state, *_):
        if read(state.pop("version")) == 1:
            state["weight"] = state.pop("w")

    mm.save({"net": {"version": torch.ones(1, 1), "w": WEIGHT}, "other": torch.ones(2)}, path)
    (layer := nn.Linear(64, 64, bias=False)).register_load_state_dict_pre_hook(hook)
    with piped(path) as pipe:
        assert torch.equal(mm.load(pipe, into=layer, root="net").weight, WEIGHT)
        assert not pipe.read()


@pytest.mark.parametrize("options", [{}, {"exclude": "other"}])
def test_a_hook_that_refuses_the_values_of_a_pipe_says_so(path, options):
    mm.save({"w": WEIGHT * 2, "bias": torch.ones(64), "other": torch.ones(2)}, path)
    with piped(path) as pipe, pytest.raises(mm.MismatchError, match=r"(?s)unchanged.*scale is 8"):
        mm.load(pipe, into=checking(READS[0]), **options)


@pytest.mark.parametrize("is_piped", [False, True])
@pytest.mark.parametrize("at", [0, 4], ids=["checked", "unchecked"])
def test_damage_is_not_blamed_on_a_hook(path, is_piped, at):
    data = bytearray(path.read_bytes())
    data[data.index(WEIGHT.numpy().tobytes()) + at] ^= 1
    path.write_bytes(data)
    with piped(path) as pipe, pytest.raises(mm.CorruptError, match="'w'"):
        mm.load(pipe if is_piped else path, into=checking(READS[0]))


def test_a_pipe_is_not_read_for_a_hook_that_only_rearranges(path):
    with piped(path) as pipe:
        assert mm.match(pipe, renaming(lambda _, weight: weight.t()))
        assert WEIGHT.numpy().tobytes() in pipe.read()
