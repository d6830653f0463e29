"""`root`, `rename` and `exclude` in `map_network`."""

import contextlib
import shutil

import numpy as np
import pytest
import torch

import mmstore as mm
from tests.api.test_map_network import is_mapped
from tests.state.support import assert_same
from tests.state.test_names import lightning, net, proposed, step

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
