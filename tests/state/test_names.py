"""`root`, `rename` and `exclude` in `load`, and `match`."""

import io
import os
import pickle
import re

import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import mmstore as mm
from mmstore.contents.groups import grouped, patterns
from tests.state.support import assert_same, round_trip

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def net(seed, classes=3, body="body", head="head"):
    torch.manual_seed(seed)
    layers = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
    return nn.ModuleDict({body: layers, head: nn.Linear(4, classes)})


def step(model, optimizer):
    x = torch.arange(8.0).reshape(2, 4)
    body, head = sorted(model.values(), key=lambda part: isinstance(part, nn.Linear))
    optimizer.zero_grad()
    head(body(x)).square().sum().backward()
    optimizer.step()


def lightning(model):
    state = {f"model.{key}": value for key, value in model.state_dict().items()}
    return {"epoch": 3, "state_dict": state, "optimizer_states": [{"lr": torch.ones(1)}]}


def numbered(*names):
    return {name: np.full(1, index) for index, name in enumerate(names)}


def plain(value):
    if isinstance(value, dict):
        return {key: plain(part) for key, part in value.items()}
    if isinstance(value, list):
        return list(map(plain, value))
    return value.item() if isinstance(value, np.ndarray) else value


def stored(value):
    mm.save(value, channel := io.BytesIO())
    channel.seek(0)
    return channel


def proposed(text):
    options = re.search(r"takes it with (.*?)(\. That|$)", str(text))[1]
    return eval(f"dict({options})")


@pytest.mark.parametrize("suffix", [".mms", ".pt", ".safetensors", ".npz"])
@pytest.mark.parametrize(
    "options",
    [
        {"root": "state_dict", "rename": {"model.": ""}},
        {"root": "state_dict", "rename": lambda name: name.removeprefix("model.")},
        {"root": "state_dict/model"},
        {"rename": {"state_dict/model": ""}, "exclude": ["epoch", "optimizer_states"]},
    ],
)
def test_a_lightning_checkpoint_loads_into_its_model(tmp_path, suffix, options):
    path, source = tmp_path / f"last{suffix}", net(0)
    (torch.save if suffix == ".pt" else mm.save)(lightning(source), path)
    assert_same(mm.load(path, into=net(1), **options).state_dict(), source.state_dict())
    assert_same(dict(mm.load(path, framework="torch", **options)), dict(source.state_dict()))


NEST = {"a": numbered("x.w", "y.w"), "list": [np.full(1, 7), {"b": 8}], "flat/k": np.full(1, 9)}


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"root": "a"}, {"x.w": 0, "y.w": 1}),
        ({"root": "a/x"}, {"w": 0}),
        ({"root": "list/0"}, 7),
        ({"root": "list/1/b"}, 8),
        ({"root": "flat"}, {"k": 9}),
        ({"root": "a", "rename": {"x": "y", "y": "x"}}, {"y.w": 0, "x.w": 1}),
        ({"root": "a", "rename": {"": "m.", "y.": "y."}}, {"m.x.w": 0, "y.w": 1}),
        ({"root": "a", "rename": {"": "m/"}}, {"m": {"x.w": 0, "y.w": 1}}),
        ({"root": "a", "rename": {"x.": "x/"}}, {"x": {"w": 0}, "y.w": 1}),
        ({"root": "a", "rename": {"x": "z"}, "exclude": "z"}, {"y.w": 1}),
        ({"root": "a", "rename": {"x": "z"}, "select": "z.*"}, {"z.w": 0}),
        ({"root": "list", "rename": {"0": "1", "1": "0"}}, [{"b": 8}, 7]),
        ({"root": "list", "exclude": "0"}, [None, {"b": 8}]),
        (
            {"rename": {"a/": "a.", "flat/": "f/"}, "exclude": "list/*"},
            {"a.x.w": 0, "a.y.w": 1, "f/k": 9},
        ),
    ],
)
def test_new_objects_and_a_store_get_the_new_names(path, options, expected):
    assert plain(round_trip(NEST, **options)) == expected
    with mm.open(path, "w") as store:
        round_trip(NEST, into=store, **options)
    assert plain(mm.load(path)) == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"root": "nope"}, "root='nope' names no entry; there is 'fc.w'"),
        ({"root": "f"}, "names no entry"),
        ({"rename": {"f": "g"}}, "no name starts with 'f'"),
        ({"rename": {"fc": "x", "nope.": ""}}, "no name starts with 'nope.'"),
        ({"rename": {"fc": "fc2"}}, "gives 'fc.w' and 'fc2.w' one place"),
        ({"rename": {"fc.w": "fc2.w/x"}}, "one place"),
        ({"rename": {"fc.w": ""}}, "which is not a name"),
        ({"rename": {}.get}, "gives None for 'fc.w'"),
        ({"rename": {"": "x/" * 200}}, "limit of 100"),
        ({"rename": ["fc"]}, "pass prefixes"),
        ({"rename": {"fc": 1}}, "strings to strings"),
        ({"root": 1.5}, "name of an entry"),
        ({"exclude": ["fc", "nope*"]}, r"exclude=\['nope\*'\] matches nothing"),
        ({"exclude": 3}, "glob must be a string"),
    ],
)
def test_an_option_that_cannot_be_meant_is_refused(options, message):
    for into in (None, {"fc.w": np.full(1, 5), "fc2.w": np.full(1, 5)}):
        with pytest.raises(mm.Error, match=message):
            round_trip(numbered("fc.w", "fc2.w"), into=into, **options)
        assert into is None or plain(into) == {"fc.w": 5, "fc2.w": 5}


def test_ties_casts_and_mappings_follow_the_names(path):
    tied = torch.ones(2)
    mm.save({"m": {"a": tied, "b": tied}, "optimizer/x/0": torch.ones(1)}, path)
    loaded = mm.load(path, root="m", rename={"a": "c"}, mmap=True)
    assert loaded["c"].data_ptr() == loaded["b"].data_ptr()
    assert mm.load(path, rename={"m": "n"}, dtype={"n/a": "int8"})["n"]["a"].dtype == torch.int8
    assert mm.load(path, root="optimizer", dtype="float16")["x/0"].dtype == torch.float32


@mm.register(aux=["calls"])
class Counting(nn.Module):
    _version = 7

    def __init__(self, calls):
        super().__init__()
        self.calls, self.weight = calls, nn.Parameter(torch.full((2,), float(calls)))
        self.register_buffer("table", torch.ones(2), persistent=False)

    def _load_from_state_dict(self, state, prefix, metadata, *rest):
        self.saved_version = metadata.get("version")
        super()._load_from_state_dict(state, prefix, metadata, *rest)


@pytest.mark.parametrize(
    ("options", "wrap"),
    [
        ({"root": "m/old"}, lambda inner: inner),
        ({"root": "m", "rename": {"old": "new"}}, lambda inner: nn.ModuleDict({"new": inner})),
        ({"rename": {"m/old.": "x/"}}, lambda inner: {"x": inner}),
        ({"rename": {"m/old.": "0."}}, nn.Sequential),
    ],
)
def test_marked_state_buffers_and_versions_follow_a_module(options, wrap):
    with torch.device("meta"):
        target = Counting(0)
    round_trip({"m": nn.ModuleDict({"old": Counting(5)})}, into=wrap(target), **options)
    assert (target.calls, target.saved_version) == (5, 7)
    assert (target.weight.tolist(), target.table.tolist()) == ([5, 5], [1, 1])


def test_only_a_module_that_keeps_its_keys_is_rebuilt():
    saved = {"m": nn.Sequential(Counting(5)), "step": 1}
    assert round_trip(saved, root="m", rebuild=True)[0].calls == 5
    assert round_trip(saved, rename={"m": "n"}, exclude="step", rebuild=True)["n"][0].calls == 5
    with pytest.raises(mm.UnsupportedError, match="given other names"):
        round_trip(saved, rename={"m/0": "m/1"}, rebuild=True)
    assert round_trip(Counting(5), into=Counting(0), exclude="calls").calls == 0


def test_an_optimizer_follows_renamed_parameters():
    old = net(0)
    step(old, saved := torch.optim.Adam(old.named_parameters()))
    new = nn.ModuleDict(reversed(net(1, body="trunk", head="fc").items()))
    optimizer = torch.optim.Adam(new.named_parameters())
    rename = {"model/body": "net/trunk", "model/head": "net/fc"}
    for source in (saved, saved.state_dict()):
        into = {"net": new, "optimizer": optimizer}
        round_trip({"model": old, "optimizer": source}, into=into, rename=rename)
        assert_same(optimizer.state[new["fc"].weight], saved.state[old["head"].weight])
        assert optimizer.param_groups[0]["param_names"] == [n for n, _ in new.named_parameters()]


@pytest.mark.parametrize("is_object", [True, False])
@pytest.mark.parametrize("glob", ["model/head.*", "model/head", "*head*"])
def test_a_new_head_is_left_out_of_both_sides_with_its_optimizer_state(glob, is_object):
    old, new = net(0), net(1, classes=10)
    step(old, saved := torch.optim.Adam(old.parameters()))
    optimizer, head = torch.optim.Adam(new.parameters()), new["head"].weight.clone()
    source = {"model": old, "optimizer": saved if is_object else saved.state_dict()}
    round_trip(source, into={"model": new, "optimizer": optimizer}, exclude=glob)
    assert_same(new["body"].state_dict(), old["body"].state_dict())
    assert torch.equal(new["head"].weight, head) and new["head"].weight not in optimizer.state
    assert_same(optimizer.state[new["body"][0].weight], saved.state[old["body"][0].weight])
    step(new, optimizer)


def test_a_glob_may_match_on_one_side_only():
    model = net(0)
    source = {"model": model, "optimizer": torch.optim.Adam(model.parameters()), "step": 5}
    target = {"model": net(1), "ema": net(2), "step": 0}
    round_trip(source, into=target, exclude=["optimizer/*", "ema", "step"])
    assert list(target) == ["model", "ema", "step"] and target["step"] == 0
    assert_same(target["model"].state_dict(), model.state_dict())
    assert_same(target["ema"].state_dict(), net(2).state_dict())
    saved = {"new": {"a": 1, "b": 2}, "best": numbered("a", "b")}
    found = round_trip(saved, into={"best": None}, exclude="*/b")
    assert plain(found) == {"best": {"a": 0}, "new": {"a": 1}}
    # A wildcard does not stop at a dot, as the name of a module does.
    assert list(round_trip(numbered("bias", "bias.weight"), exclude="*bias")) == ["bias.weight"]


def test_a_pipe_gives_what_is_asked_for_and_is_left_at_the_next_save():
    read, write = os.pipe()
    with open(read, "rb") as source, open(write, "wb") as sink:
        for _ in range(2):
            mm.save(NEST, sink)
        options = {"root": "a", "rename": {"y": "z"}, "exclude": "x"}
        assert plain(mm.load(source, **options)) == {"z.w": 1}
        assert plain(mm.load(source, into={"z.w": np.full(1, 5)}, **options)) == {"z.w": 1}


def test_an_old_class_is_upgraded_whatever_it_is_renamed_to(path):
    def holder(name, version, upgrade=None):
        kind = mm.register(
            type("Gain", (nn.Module,), {}), name="names.Gain", version=version, upgrade=upgrade
        )
        (layer := kind()).register_parameter(name, nn.Parameter(torch.full((1,), 1.0 * version)))
        return layer

    mm.save(nn.ModuleDict({"a": holder("old", 1)}), path)
    mm.map_network(path, nn.ModuleDict({"c": holder("old", 1)}), rename={"a": "c"}).close()
    target = nn.ModuleDict({"b": holder("new", 2, lambda state, _: {"new": state["old"]})})
    assert mm.load(path, into=target, rename={"a": "b"})["b"].new.item() == 1


def test_counters_that_torch_supplies_are_not_names_in_common():
    with pytest.raises(mm.MismatchError, match=r"No name matches.*root='state_dict'"):
        round_trip(lightning(net(0)), into=net(1).to("meta"), strict=False)


def test_match_reads_no_tensor_and_changes_nothing(path):
    mm.save({"same": np.full(99, 1.5), "wide": np.ones(3), "extra": np.ones(1)}, path)
    path.write_bytes(path.read_bytes().replace(np.full(99, 1.5).tobytes(), bytes(8 * 99)))
    target = {"same": np.ones(99), "wide": np.zeros(4), "new": torch.empty(1, device="meta")}
    with open(path, "rb") as file:
        found = mm.match(file, target)
        assert file.tell() == 0
    assert (found.missing, found.unexpected, found.mismatched) == (["new"], ["extra"], ["wide"])
    assert not found and "'wide' has shape (3,), the target (4,)" in str(found)
    assert mm.match(path, target, **proposed(found))
    assert target["same"].all() and target["new"].is_meta
    with pytest.raises(mm.CorruptError):
        mm.load(path, into=target, **proposed(found))


@pytest.mark.parametrize("name", ["m.safetensors", "m.safetensors.index.json", "m.npz"])
def test_match_does_not_compare_the_ties_of_an_export(tmp_path, name, monkeypatch):
    state = dict.fromkeys("ab", np.arange(4.0))
    mm.save(state, file := tmp_path / name)
    with monkeypatch.context() as patch:
        patch.setattr("mmstore.formats.metadata._is_equal", None)
        assert mm.match(file, state)
    for source in (file, mm.open(file)):
        assert mm.match(source, state)
        assert np.shares_memory(*mm.load(source).values())


@pytest.mark.parametrize("body", ["body", "trunk"])
def test_meta_buffers_are_not_proposed_for_exclude(body):
    target = net(1, body=body)
    target[body].register_buffer("positions", torch.arange(4), persistent=False)
    remedy = mm.match(stored(net(0)), target.to("meta")).remedy
    assert "exclude" not in remedy and "init_empty_weights" in remedy
    assert ("rename={'body.': 'trunk.'}" in remedy) == (body == "trunk")


def test_a_missing_shard_is_not_proposed_for_exclude(tmp_path):
    mm.save(net(0), tmp_path / "model.safetensors.index.json", options={"max_shard_size": 160})
    max(tmp_path.glob("*.safetensors")).unlink()
    found = mm.match(tmp_path, net(1))
    assert found.mismatched == ["head.weight", "head.bias"] and "exclude" not in found.remedy


def test_a_missing_meta_weight_may_be_a_lost_tie():
    target = nn.Sequential(nn.Embedding(5, 2), nn.Linear(2, 5, bias=False)).to("meta")
    assert "tie it instead" in mm.match(stored({"0.weight": torch.ones(5, 2)}), target).remedy


PARTS = st.sampled_from(["a", "b", "0", "module"])
KEYS = st.lists(PARTS, max_size=2).map(lambda parts: ".".join([*parts, "w"]))
TREES = st.recursive(
    st.dictionaries(KEYS, st.integers(1, 2), min_size=1, max_size=3),
    lambda inner: st.dictionaries(PARTS, inner, min_size=1, max_size=2),
    max_leaves=3,
)
OPTIONS = st.fixed_dictionaries(
    {}, optional={"root": PARTS, "rename": st.dictionaries(PARTS, PARTS, max_size=1)}
) | st.fixed_dictionaries({"exclude": st.sampled_from(["*a*", "w", "b"])})


def arrays(tree, value):
    if isinstance(tree, dict):
        return {key: arrays(part, value) for key, part in tree.items()}
    return np.full(tree, value)


@given(TREES, TREES, st.just({}) | OPTIONS, st.booleans())
def test_match_agrees_with_load_and_its_advice_is_true(theirs, ours, options, is_nested):
    source = arrays({"a": ours, "b": theirs} if is_nested else theirs, 1)
    target, blank = arrays(ours, 0), repr(arrays(ours, 0))
    try:
        found = mm.match(stored(source), target, **options)
    except mm.Error as error:
        with pytest.raises(type(error), match=re.escape(str(error))):
            round_trip(source, into=target, **options)
        return
    assert repr(target) == blank
    if found:
        round_trip(source, into=target, **options)
        assert "exclude" in options or repr(target) == repr(arrays(ours, 1))
        return
    with pytest.raises(mm.MismatchError) as caught:
        round_trip(source, into=target, **options)
    error = pickle.loads(pickle.dumps(caught.value))
    for kind in ("missing", "unexpected", "mismatched"):
        assert getattr(error, kind) == getattr(found, kind)
    assert repr(target) == blank
    if "takes it with" in found.remedy:
        round_trip(source, into=target, **({} if "with no" in found.remedy else proposed(error)))


def transformer(prefix="", width=2, extra=()):
    kinds = [f"{a}.{b}.{c}" for a in ("attn", "mlp") for b in "qkvo" for c in ("weight", "bias")]
    names = [f"{prefix}h.{n}.{kind}" for n in range(20) for kind in (*kinds, *extra)]
    return {name: torch.zeros(width) for name in names}


def head(name, size):
    return {f"{name}.weight": torch.zeros(size, 2), f"{name}.bias": torch.zeros(size)}


@pytest.mark.parametrize(
    ("source", "target", "expected"),
    [
        ({"state_dict": transformer("model."), "epoch": 1}, transformer(),
         {"root": "state_dict", "rename": {"model.": ""}}),
        (transformer(extra=["attn.bias"]), transformer("base."),
         {"rename": {"": "base."}, "exclude": ["base.h.*.attn.bias"]}),
        (transformer() | head("fc", 3), transformer("base.") | head("fc", 3),
         {"rename": {"": "base.", "fc.": "fc."}}),
        (transformer() | head("fc", 3), transformer() | head("fc", 9), {"exclude": ["fc.*"]}),
        (transformer() | head("fc", 3), transformer() | head("out", 3),
         {"rename": {"fc.": "out."}}),
        # A layer is not another just because they have one shape.
        (transformer() | head("fc", 3) | head("lm", 5), transformer() | head("out", 3),
         {"exclude": ["out.*", "fc.*", "lm.*"]}),
        (transformer(), {"model": transformer()}, {"rename": {"": "model/"}}),
        (transformer(), transformer(width=3), None),
    ],
)  # fmt: skip
def test_a_mismatch_is_short_and_proposes_what_mends_it(source, target, expected):
    with pytest.raises(mm.MismatchError) as caught:
        round_trip(source, into=target)
    assert len(text := str(caught.value)) < 900 and len(text.splitlines()) <= 5
    if expected is None:
        assert "takes it" not in text and len(caught.value.mismatched) == 320
    else:
        assert proposed(text) == expected
        round_trip(source, into=target, **expected)


def test_a_warning_groups_its_names(tmp_path):
    safetensors.torch.save_file(
        transformer(extra=["attn.bias"]), path := tmp_path / "m.safetensors"
    )
    with pytest.warns(RuntimeWarning, match=r"source: 'h\.\{0\.\.19\}\.attn\.bias' \(20\)$"):
        mm.load(path, into=transformer(), strict=False)


@given(st.lists(st.lists(st.sampled_from(["a", "0", "1", "2", "3", "07"]), min_size=1, max_size=3)))
def test_groups_stand_for_exactly_their_names(paths):
    def expand(text):
        if not (found := re.search(r"\{(.*?)\}", text)):
            return [text]
        runs = [list(map(int, run.split(".."))) for run in found[1].split(",")]
        numbers = [n for run in runs for n in range(run[0], run[-1] + 1)]
        return [name for n in numbers for name in expand(text.replace(found[0], str(n), 1))]

    names = sorted(set(map(".".join, paths)))
    assert sorted(name for text, _ in patterns(names) for name in expand(text)) == names
    assert all(len(expand(text)) == count for text, count in patterns(names))
    assert grouped(names, 2).count("'") <= 4


class History:
    def __init__(self, count):
        self.losses = [torch.full((n + count,), float(count)) for n in range(count)]
        self.best = {"w": torch.ones(2)} if count > 1 else None

    def state_dict(self):
        return dict(vars(self))

    def load_state_dict(self, state):
        vars(self).update(state)


@pytest.mark.parametrize(("saved", "built"), [(3, 0), (3, 1), (1, 3), (0, 3)])
def test_state_that_has_grown_or_shrunk_loads_and_resumes(path, saved, built):
    def run(count):
        best = {"w": torch.ones(2)} if count == saved else None
        return {"history": History(count), "best": best, "seen": [torch.ones(1)] * (count == saved)}

    mm.save(run(saved), path)
    loaded, mapped = mm.load(path, into=run(built)), run(built)
    mm.map_network(path, mapped).close()
    for found in (loaded, mapped):
        assert_same(vars(found.pop("history")), vars(History(saved)))
        assert_same(found, {"best": {"w": torch.ones(2)}, "seen": [torch.ones(1)]})


def test_a_config_whose_keys_change_keeps_its_values():
    configs = pytest.importorskip("omegaconf").OmegaConf
    cfg = configs.create({"a": 1, "b": 2, "xs": [3, {"y": 4}], "to": ["${a}", "${xs.0}"]})
    for options in [
        {"rename": {"cfg/a": "cfg/c"}},
        {"rename": {"cfg/a": "cfg/b", "cfg/b": "cfg/a"}},
        {"rename": {"cfg/a": "a", "n": "cfg/n"}},
        {"exclude": "cfg/xs/0"},
        {"select": ["cfg/[abt]*", "cfg/xs/1"]},
    ]:
        assert mm.load(stored({"cfg": cfg, "n": 5}), **options)["cfg"].to == [1, 3]
    whole = mm.load(stored({"cfg": cfg, "n": 5}), rename={"cfg": "c"}, exclude="n")["c"]
    whole.a = 7
    assert whole.to == [7, 3]


@pytest.mark.parametrize("select", ["body.*", "module.body.*", ["body.0.*", "body.1.*"]])
def test_select_sees_through_wrappers(select):
    source = net(0)
    source["body"][0] = nn.DataParallel(source["body"][0])
    model = nn.ModuleDict({"body": net(1)["body"]})
    mm.load(stored(nn.DataParallel(source)), into=model, select=select)
    assert_same(model["body"].state_dict(), net(0)["body"].state_dict())


def test_a_proposal_for_a_new_head_keeps_the_optimizer():
    old, new = net(0), net(1, classes=10)
    step(old, optimizer := torch.optim.Adam(old.parameters()))
    target = {"model": new, "optimizer": torch.optim.Adam(new.parameters())}
    found = mm.match(stored({"model": old, "optimizer": optimizer}), target)
    assert proposed(found) == {"exclude": ["model/head.*"]}


def test_restore_says_that_the_options_are_not_its_own(tmp_path):
    with mm.Checkpoints(tmp_path) as run:
        run.save(1, {"model": net(0), "step": 1})
        with pytest.raises(
            mm.MismatchError, match=r"root='model'. `restore` has no such"
        ) as caught:
            run.restore(net(1))
    model = mm.load(str(caught.value).partition(" does not")[0], into=net(1), root="model")
    assert_same(model.state_dict(), net(0).state_dict())


def test_renamed_layers_are_not_proposed_for_exclude():
    def model(name):
        blocks = [nn.ModuleDict({name: nn.Linear(2, 2), "mlp": nn.Linear(2, 3)}) for _ in range(6)]
        return nn.ModuleList(blocks)

    remedy = mm.match(stored(model("query")), model("q_proj").to("meta")).remedy
    assert "a function as `rename`, since 12 missing" in remedy and "'0.query.bias'" in remedy
    assert "exclude" not in remedy and "meta" not in remedy


def test_quantized_layers_are_not_proposed_for_exclude():
    torchao = pytest.importorskip("torchao.quantization")
    torchao.quantize_(source := net(0), torchao.Int8WeightOnlyConfig())
    found = mm.match(stored(source), net(1))
    assert found.mismatched == ["body.0.weight", "head.weight"] and not found.unexpected
    assert "exclude" not in found.remedy


def test_a_tie_does_not_repeat_its_reason():
    tied = dict.fromkeys("ab", np.zeros(3))
    found = mm.match(stored({"a": np.zeros(2)}), tied)
    assert found.reasons == {"a": "has shape (2,), the target (3,)"}
