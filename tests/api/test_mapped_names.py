"""`root`, `rename` and `exclude` in `map_network`."""

import collections
import contextlib
import copy
import shutil

import numpy as np
import pytest
import torch

import mmstore as mm
from tests.state.support import assert_same
from tests.state.test_names import lightning, net, proposed, step
from tests.training.support import is_mapped

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


@pytest.mark.parametrize("mode", ["r", "c"])
def test_a_reader_shares_what_it_takes(tmp_path, mode):
    torch.save(lightning(net(0)), path := tmp_path / "last.pt")
    model = net(1, classes=10).to("meta")
    model["head"] = head = net(1, classes=10)["head"]
    with pytest.raises(mm.MismatchError, match="map_network takes it with") as caught:
        mm.map_network(path, model, mode)
    with mm.map_network(path, model, mode, **proposed(caught.value)):
        assert_same(model["body"].state_dict(), net(0)["body"].state_dict())
        assert is_mapped(model["body"][0].weight, path) and not is_mapped(head.weight, path)


def new_run(seed, **names):
    model = net(seed, **names)
    return {"model": model, "optimizer": torch.optim.Adam(model.parameters()), "step": 0}


def advance(run):
    step(run["model"], run["optimizer"])
    run["step"] += 1


def state(run):
    return {key: part if key == "step" else part.state_dict() for key, part in run.items()}


@pytest.mark.parametrize("is_new", [False, True])
@pytest.mark.parametrize(
    "rename",
    [
        None,
        {"model/body": "model/trunk"},
        {"model/body": "model/head", "model/head": "model/body"},
    ],
)
def test_a_writer_keeps_the_names_and_the_rest_of_its_file(path, tmp_path, rename, is_new):
    names = {old[6:]: new[6:] for old, new in (rename or {}).items()}
    options = {"root": "runs/a", "rename": rename}
    others = {} if is_new else {"epoch": 7, "big": np.arange(3 << 20, dtype="f4")}
    if not is_new:
        mm.save({"runs": {"a": new_run(0)}, **others}, path)
    heap, run, killed = new_run(0), new_run(0 if is_new else 1, **names), tmp_path / "killed.mms"
    with mm.map_network(path, run, **options) as mapped:
        assert is_mapped(next(run["model"].parameters()), path)
        for _ in range(2):
            advance(run), advance(heap), mapped.commit()
        mapped.snapshot("two")
        advance(run), advance(heap), mapped.commit()
        advance(run)
        shutil.copy(path, killed)
        mapped.rollback("two")
        assert run["step"] == 2
    assert mm.load(path, root="runs/a/step") == 2
    assert_same(mm.load(killed), {"runs": {"a": state(heap)}, **others})
    with mm.map_network(killed, run := new_run(2, **names), **options) as mapped:
        assert mapped.resumed and run["step"] == 3
        advance(run), advance(heap)
    assert_same(mm.load(killed), {"runs": {"a": state(heap)}, **others})
    assert_same(state(mm.load(killed, into=new_run(3), root="runs/a")), state(heap))


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize(
    "options",
    [
        {"root": "0/state_dict/model"},
        {"root": "0/state_dict", "rename": lambda name: name.removeprefix("model.")},
    ],
)
def test_excluded_entries_stay_in_the_file(path, options, device):
    saved = lightning(net(0))
    saved["state_dict"]["model.body.mask"] = torch.ones(3)
    saved["best"] = saved["state_dict"]["model.head.bias"]
    mm.save([saved], path)
    for count in (1, 2):
        model = torch.nn.DataParallel(net(1).to(device))
        with mm.map_network(path, model, "r+", exclude="*.mask", **options):
            model.module["head"].bias.data += 1
        expected = {**saved["state_dict"], "model.head.bias": saved["best"] + 1}
        expected["model.head.bias"] += count - 1
        (found,) = mm.load(path)
        assert_same(dict(sorted(found.pop("state_dict").items())), dict(sorted(expected.items())))
        assert_same(found, {key: part for key, part in saved.items() if key != "state_dict"})


@pytest.mark.parametrize("is_frozen", [False, True])
def test_what_learns_cannot_be_kept_out_of_the_file(path, is_frozen):
    mm.save(net(0), path)
    model = net(1, classes=10)
    model["head"].requires_grad_(not is_frozen)
    refused = pytest.raises(mm.UnsupportedError, match="what it learns would be lost")
    with contextlib.nullcontext() if is_frozen else refused:
        mm.map_network(path, model, exclude="head").close()
    assert_same(model["body"].state_dict(), net(0 if is_frozen else 1)["body"].state_dict())
    assert_same(mm.load(path), net(0).state_dict())


def test_a_network_that_could_not_be_read_back_is_refused(path):
    with pytest.raises(mm.UnsupportedError, match="could not be resumed"):
        mm.map_network(path, net(0), rename=lambda name: f"x.{name}")
    assert not path.exists()
    mm.save(net(0), path)
    run = new_run(1)
    with pytest.raises(mm.UnsupportedError, match=r"read back as 'optimizer/"):
        mm.map_network(path, run, rename={"": "model/"})
    assert_same(run["model"].state_dict(), net(1).state_dict())
    assert_same(mm.load(path), net(0).state_dict())


def test_the_containers_of_the_file_stay_as_they_are(path):
    mm.save([{7: np.zeros(1)}, {"a/b": {"w": np.zeros(1)}}], path)
    network = {"x": np.zeros(1), "y": {"w": np.zeros(1)}}
    with mm.map_network(path, network, rename={"0/7": "x", "1/a/b": "y"}):
        network["x"] += 1
        network["y"]["new"] = 5
    assert_same(mm.load(path), [{7: np.ones(1)}, {"a/b": {"w": np.zeros(1), "new": 5}}])
    with mm.map_network(path, network := {"x": np.zeros(1)}, root="0/7", rename={"tensor": "x"}):
        network["x"] += 1
    assert_same(mm.load(path)[0], {7: np.full(1, 2.0)})


@pytest.mark.parametrize(
    "make", [list, tuple, lambda parts: collections.OrderedDict(enumerate(parts))]
)
@pytest.mark.parametrize(
    ("rename", "network"),
    [
        ({"d": "x"}, {"x": [np.zeros(1), np.zeros(1)]}),
        ({"d": "x"}, {"x": {0: np.zeros(1), 1: np.zeros(1)}}),
        ({"d/": ""}, [np.zeros(1), np.zeros(1)]),
        ({"d/0": "b", "d/1": "a"}, {"a": np.zeros(1), "b": np.zeros(1)}),
    ],
)
def test_a_container_keeps_its_class_and_its_order(path, make, rename, network):
    mm.save(saved := {"d": make([np.ones(1), np.full(1, 2.0)])}, path)
    mm.map_network(path, copy.deepcopy(network), rename=rename).close()
    assert repr(mm.load(path)) == repr(saved)


def test_a_module_in_a_list_of_tensors(path):
    mm.save(saved := [torch.eye(2), torch.ones(2)], path)
    mm.map_network(path, torch.nn.Linear(2, 2), rename={"0": "weight", "1": "bias"}).close()
    found = mm.load(path)
    assert type(found) is list and all(map(torch.equal, found, saved))


@pytest.mark.parametrize("options", [{"root": "a"}, {"rename": {"a/": ""}, "exclude": "[bz]"}])
def test_what_is_beside_the_network_can_be_deleted_from_the_store(path, options):
    mm.save({"a": {"w": np.zeros(1)}, "b": {"x": np.ones(1), "n": 1}, "z": np.ones(2)}, path)
    with mm.map_network(path, network := {"w": np.zeros(1)}, **options) as mapped:
        del mapped.store["z"], mapped.store["b/x"]
        network["w"] += 3
        mapped.commit()
    assert_same(mm.load(path), {"a": {"w": np.full(1, 3.0)}, "b": {"n": 1}})


@pytest.mark.parametrize("is_renamed", [False, True])
def test_a_file_can_still_be_rebuilt(path, is_renamed):
    mm.save(net(0), path)
    model = net(1, body="trunk") if is_renamed else torch.nn.DataParallel(net(1))
    with mm.map_network(path, model, rename={"body": "trunk"} if is_renamed else None):
        model.eval()
    rebuilt = mm.load(path, rebuild=True)
    assert repr(rebuilt) == repr(net(0)) and not rebuilt["body"][1].training
    assert_same(rebuilt.state_dict(), net(0).state_dict())
