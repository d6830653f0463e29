"""Sources that differ from a module. torch's own `load_state_dict` is the oracle."""

import collections
import io
import os
import threading

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn
from torch.nn.utils import parametrizations

import mmstore as mm
from tests.state.support import assert_same, round_trip

pytestmark = pytest.mark.filterwarnings("ignore:.*(deprecated|beta state)")


def seeded(make, seed):
    torch.manual_seed(seed)
    model = make()
    for tensor in model.buffers():
        tensor += seed
    return model


def edited(state, change, *, metadata=False):
    new = collections.OrderedDict(state)
    change(new)
    if metadata:
        new._metadata = state._metadata
    return new


def norm():
    return nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3))


def no_counter(state):
    del state["1.num_batches_tracked"]


def old_norm(version):
    state = edited(seeded(norm, 1).state_dict(), no_counter, metadata=version is not None)
    if version:
        state._metadata["1"]["version"] = version
    return state


def old_spectral():
    layer = nn.utils.spectral_norm(nn.Linear(3, 2))
    layer(torch.ones(3))
    state = dict(layer.state_dict(), weight=layer.weight.detach())
    del state["weight_v"]
    return state


class Own(nn.Module):
    """A layer whose loader is a function of the layer, its entries and its prefix."""

    def __init__(self, load, size=2):
        super().__init__()
        self.w, self.load, self.seen = nn.Parameter(torch.randn(size)), load, []
        self.register_buffer("b", torch.randn(2))

    def _load_from_state_dict(self, state, prefix, *rest):
        self.seen.append(prefix)
        self.load(self, state, prefix)
        super()._load_from_state_dict(state, prefix, *rest)


def own(load):
    return lambda: nn.Sequential(Own(load), nn.Linear(2, 2))


def entries(**first):
    rest = {"0.b": torch.ones(2), "1.weight": torch.eye(2), "1.bias": torch.ones(2)}
    return {**{f"0.{key}": value for key, value in first.items()}, **rest}


def renames(_, state, prefix):
    if prefix + "old" in state:
        state[prefix + "w"] = state.pop(prefix + "old").mul_(2)


def keeps_the_old_name(_, state, prefix):
    state[prefix + "w"] = state[prefix + "old"]


def resizes(module, state, prefix):
    module.w = nn.Parameter(torch.empty(state[prefix + "w"].shape))


def by_version(_, state, prefix):
    if state.pop(prefix + "version").item() == 1:
        state[prefix + "w"] = torch.cat([state.pop(prefix + "p"), state.pop(prefix + "q")])


def hooked():
    model = nn.Sequential(nn.Linear(2, 2))

    def grow(_, state, prefix, *__):
        model[0].bias.data = torch.empty_like(state["0.bias"])  # by a closure, not the argument

    model.register_load_state_dict_pre_hook(grow)
    return model


def forgiving():
    model = nn.Linear(2, 2)
    model.register_load_state_dict_post_hook(lambda _, keys: keys.missing_keys.clear())
    return model


class Strips(nn.Linear):
    def load_state_dict(self, state, strict=True):
        return super().load_state_dict(
            {k.removeprefix("net."): v for k, v in state.items()}, strict
        )


class Extra(nn.Linear):
    def get_extra_state(self):
        return 3

    def set_extra_state(self, state):
        pass


def scalar():
    model = nn.Module()
    model.t = nn.Parameter(torch.randn(()))
    return model


TWO, FIVE = torch.tensor([1.0, 2]), torch.arange(5.0)
TAKEN = {
    "no metadata": (norm, lambda: old_norm(None)),
    "old norm": (norm, lambda: old_norm(1)),
    "weight norm": (
        lambda: nn.Sequential(parametrizations.weight_norm(nn.Linear(64, 32))),
        lambda: nn.Sequential(nn.utils.weight_norm(nn.Linear(64, 32))).state_dict(),
    ),
    "spectral norm": (lambda: nn.utils.spectral_norm(nn.Linear(3, 2)), old_spectral),
    "one element": (scalar, lambda: {"t": torch.tensor([3.0])}),
    "rename": (own(renames), lambda: entries(old=TWO)),
    "drop": (own(lambda _, s, p: s.pop(p + "x")), lambda: entries(w=TWO, x=FIVE)),
    "supply": (own(lambda _, s, p: s.setdefault(p + "w", TWO)), entries),
    "resize": (own(resizes), lambda: entries(w=FIVE)),
    "by value": (own(by_version), lambda: entries(version=torch.tensor(1), p=TWO[:1], q=TWO[1:])),
    "closure": (hooked, lambda: {"0.weight": torch.eye(2), "0.bias": FIVE}),
    "override": (lambda: Strips(2, 2), lambda: {"net.weight": torch.eye(2), "net.bias": TWO}),
    "post hook": (forgiving, lambda: {"weight": torch.eye(2)}),
}
LOSSY = ["weight norm", "spectral norm", "one element", "rename", "drop", "by value", "override"]
REFUSED = {
    "new norm": (norm, lambda: old_norm(2), "num_batches_tracked"),
    "instance norm": (
        lambda: nn.InstanceNorm1d(2, affine=True),
        lambda: dict(nn.InstanceNorm1d(2, affine=True, track_running_stats=True).state_dict()),
        "running",
    ),
    "weight norm": (
        TAKEN["weight norm"][0],
        lambda: nn.Sequential(nn.utils.weight_norm(nn.Linear(8, 32))).state_dict(),
        "original1",
    ),
    "two elements": (scalar, lambda: {"t": TWO}, "'t' has shape"),
    "rename and more": (own(renames), lambda: entries(old=TWO, x=TWO), "0.x"),
    "rename and shape": (own(renames), lambda: entries(old=FIVE), "size mismatch for 0.w"),
    "old name stays": (own(keeps_the_old_name), lambda: entries(old=TWO), "0.old"),
    "outside the hook": (own(resizes), lambda: {**entries(w=FIVE), "1.bias": FIVE}, "1.bias"),
    "by value": (
        own(by_version),
        lambda: entries(version=torch.tensor(2), p=TWO[:1], q=TWO[1:]),
        "0.w",
    ),
    "loader raises": (own(keeps_the_old_name), entries, "0.w"),
    "closure": (hooked, lambda: {"0.weight": FIVE, "0.bias": FIVE}, "0.weight"),
    "extra state": (lambda: Extra(2, 2), lambda: nn.Linear(2, 2).state_dict(), "_extra_state"),
}


@pytest.fixture
def pt(tmp_path):
    return tmp_path / "old.pt"


def by_torch(make, path):
    model = seeded(make, 7)
    model.load_state_dict(torch.load(path), strict=True)
    return model.state_dict()


@pytest.mark.parametrize("case", TAKEN)
def test_what_torch_loads_is_loaded_and_mapped(pt, case):
    make, state = TAKEN[case]
    torch.save(state(), pt)
    expected = by_torch(make, pt)
    model = seeded(make, 7)
    assert mm.match(pt, model)
    assert_same(model.state_dict(), seeded(make, 7).state_dict())
    assert_same(mm.load(pt, into=model).state_dict(), expected)
    mm.save(torch.load(pt), native := pt.with_suffix(".mms"))
    for mode in "rc" if case in LOSSY else "rca":
        with mm.map_network(native, model := seeded(make, 7), mode):
            assert_same(model.state_dict(), expected)


@pytest.mark.parametrize("case", [*LOSSY, "plain value", "cut"])
def test_a_writer_refuses_a_file_that_it_would_not_write_back(path, case):
    make, state = {
        **TAKEN,
        "plain value": (TAKEN["drop"][0], lambda: entries(w=TWO, x="notes")),
        "cut": (own(lambda _, s, p: s.update({"0.w": s["0.w"][:2]})), lambda: entries(w=FIVE)),
    }[case]
    mm.save(state := state(), path)
    with pytest.raises(mm.MismatchError, match="training here would delete"):
        mm.map_network(path, make())
    assert_same(mm.load(path), state)


@pytest.mark.parametrize("case", ["no metadata", "weight norm", "one element", "rename"])
@pytest.mark.parametrize("suffix", [".safetensors", ".npz"])
def test_a_file_that_is_not_torchs_into_the_meta_device(pt, case, suffix):
    make, state = TAKEN[case]
    torch.save(state := {key: tensor.clone() for key, tensor in state().items()}, pt)
    if suffix == ".npz":
        np.savez(pt.with_suffix(suffix), **state)
    else:
        safetensors.torch.save_file(state, pt.with_suffix(suffix))
    (expected := make()).load_state_dict(torch.load(pt))
    model = mm.load(pt.with_suffix(suffix), into=make().to("meta"))
    assert_same(model.state_dict(), expected.state_dict())


@pytest.mark.parametrize("case", REFUSED)
def test_what_torch_refuses_leaves_the_target_unchanged(pt, case):
    make, state, message = REFUSED[case]
    torch.save(state(), pt)
    with pytest.raises((RuntimeError, KeyError)):
        by_torch(make, pt)
    model = seeded(make, 7)
    before = list(model.parameters())
    assert not mm.match(pt, model)
    with pytest.raises(mm.MismatchError, match=f"(?s)unchanged.*{message}"):
        mm.load(pt, into=model)
    assert_same(model.state_dict(), seeded(make, 7).state_dict())
    assert all(old is new for old, new in zip(before, model.parameters(), strict=True))
    assert not any(getattr(module, "seen", None) for module in model.modules())


def test_a_report_has_only_what_the_loader_does_not_mend(pt):
    torch.save({**entries(old=TWO, x=TWO), "1.bias": FIVE}, pt)
    report = mm.match(pt, own(renames)())
    assert (report.missing, report.unexpected, report.mismatched) == ([], ["0.x"], ["1.bias"])


@pytest.mark.parametrize("case", ["old norm", "weight norm", "rename"])
def test_an_old_file_of_a_wrapped_model(pt, case):
    make, state = TAKEN[case]
    torch.save(state := state(), pt)
    expected = by_torch(make, pt)
    assert_same(mm.load(pt, into=nn.DataParallel(seeded(make, 7))).module.state_dict(), expected)
    torch.save({f"module.{key}": tensor for key, tensor in state.items()}, pt)
    assert_same(mm.load(pt, into=seeded(make, 7)).state_dict(), expected)


def test_a_renamed_entry_that_the_file_ties_to_another(pt):
    def load(_, state, prefix):
        state[prefix + "w"] = state.pop(prefix + "old") + 1

    torch.save({**entries(old=TWO), "0.b": TWO}, pt)
    assert_same(mm.load(pt, into=own(load)()).state_dict(), by_torch(own(load), pt))


def test_a_loader_that_would_change_the_file_at_each_opening_cannot_train_in_it(tmp_path):
    def load(module, state, prefix):
        resizes(module, state, prefix)
        state[prefix + "w"] *= 2

    mm.save(entries(w=FIVE), path := tmp_path / "a.mms")
    with pytest.raises(mm.MismatchError, match="at each opening"):
        mm.map_network(path, own(load)())
    assert_same(mm.load(path)["0.w"], FIVE)


def test_a_source_without_versions_is_old_to_a_loader(pt):
    class Versioned(nn.Linear):
        _version = 2

        def _load_from_state_dict(self, state, prefix, metadata, *rest):
            state["bias"] = state["bias"] + metadata.get("version", 1)
            super()._load_from_state_dict(state, prefix, metadata, *rest)

    torch.save({"weight": torch.eye(2), "bias": TWO}, pt)
    assert mm.load(pt, into=Versioned(2, 2)).bias.tolist() == [2, 3]


def test_a_forgiven_meta_tensor_is_still_missing():
    with pytest.raises(mm.MismatchError, match="bias"):
        round_trip({"weight": torch.eye(2)}, into=forgiving().to("meta"))


def test_without_strict_a_hook_still_gets_the_entry_that_it_leaves():
    with pytest.warns(match=r"0\.old"):
        model = round_trip(entries(old=TWO), into=own(keeps_the_old_name)(), strict=False)
    assert model[0].w.tolist() == [1, 2] and model[0].seen == ["0."]


def test_an_upgrade_from_a_pipe():
    mm.save(entries(old=TWO), data := io.BytesIO())
    out, into = os.pipe()
    with open(into, "wb", 0) as writer, open(out, "rb") as reader:
        (thread := threading.Thread(target=writer.write, args=[data.getvalue()])).start()
        assert mm.load(reader, into=own(renames)())[0].w.tolist() == [2, 4]
        thread.join()


def test_the_first_version_of_a_quantized_layer():
    def new():
        return torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.Linear(4, 3, bias=False)))

    weight = (source := new())[0].weight()
    state = {"0.scale": torch.ones(()), "0.zero_point": torch.tensor(0)}
    state |= {"0.weight": weight, "0.bias": None}
    (expected := new()).load_state_dict(state)
    x = torch.randn(2, 4)
    assert_same(round_trip(state, into=new())(x), expected(x))
    assert_same(expected[0].weight().int_repr(), source[0].weight().int_repr())


@pytest.mark.parametrize("updates", [0, 1, 3])
def test_lists_that_grow(tmp_path, updates):
    torchmetrics = pytest.importorskip("torchmetrics")

    def new(count):
        model = nn.ModuleDict({"metric": torchmetrics.CatMetric(), "layer": nn.Linear(2, 2)})
        model.metric.persistent(True)
        for step in range(count):
            model.metric.update(torch.arange(step + count + 1.0))
        return model

    mm.save(source := new(2), path := tmp_path / "run.mms")
    assert_same(mm.load(path, into=new(updates)).metric.compute(), source.metric.compute())
    with mm.map_network(path, model := new(updates), "r"):
        assert_same(model.metric.compute(), source.metric.compute())
    mm.save(new(0), path)
    assert mm.load(path, into=new(updates)).metric.value == []
