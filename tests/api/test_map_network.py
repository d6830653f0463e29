"""Training inside a file."""

import copy
import subprocess
import sys
import types
from pathlib import Path

import numpy as np
import pytest
import torch

import mmstore as mm
from tests.state.support import assert_same, small_net, train
from tests.state.test_torch_tensors import Rotary, on_meta
from tests.state.test_training_state import OPTIMIZERS, new_run
from tests.training.support import KILLED_ITSELF, is_mapped

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def states(run):
    return {name: part.state_dict() for name, part in run.items()}


def in_file(path):
    return mm.load(path, verify=False)


@pytest.mark.parametrize("name", [*OPTIMIZERS, "sparse SGD"])
def test_training_is_bit_identical_and_each_step_persists(name, path):
    heap, run = new_run(name, 0), new_run(name, 0)
    train(*heap.values(), 3)
    with mm.map_network(path, run) as mapped:
        assert not mapped.resumed
        train(*run.values(), 3)
        assert_same(in_file(path)["model"], heap["model"].state_dict())
        if "sparse" not in name.lower():  # sparse tensors and Python numbers wait for a flush
            assert_same(in_file(path), states(heap))
    resumed = new_run(name, 1)
    with mm.map_network(path, resumed) as mapped:
        assert mapped.resumed
        train(*resumed.values(), 2, start=3)
    train(*heap.values(), 2, start=3)
    assert_same(states(resumed), states(heap))
    assert_same(mm.load(path), states(heap))


def test_closing_gives_the_network_its_own_memory(path):
    model = Rotary()
    weight = model.embed.weight
    with mm.map_network(path, model) as mapped:
        assert is_mapped(weight, path) and model.head.weight is model.embed.weight is weight
    assert not is_mapped(weight, path) and model.head.weight is weight
    mapped.close()
    before = weight.detach().clone()
    with mm.open(path, "r+") as store:
        store["head.weight"][...] = 0
        assert store.verify().ok
    assert torch.equal(weight, before)


def test_values_are_written_by_flush_snapshot_and_close(path):
    state = {"model": small_net(), "step": 0}
    with mm.map_network(path, state) as mapped:
        for step, call in enumerate([mapped.flush, lambda: mapped.snapshot("s")], 1):
            state["step"] = step
            assert in_file(path)["step"] == step - 1
            call()
            assert in_file(path)["step"] == step
        state["step"] = 3
    assert (mm.load(path)["step"], mm.load(path, at="s")["step"]) == (3, 2)


def reassign_buffer(run):
    run["model"][1].running_mean = run["model"][1].running_mean + 1


@pytest.mark.parametrize(
    "unbind",
    [
        lambda run: run["model"].double().float(),
        lambda run: run["model"].load_state_dict(small_net(5).state_dict(), assign=True),
        lambda run: run["optimizer"].load_state_dict(copy.deepcopy(run["optimizer"].state_dict())),
        reassign_buffer,
    ],
)
def test_what_unbinds_a_tensor_is_noticed(unbind, path):
    run = new_run("Adam", 0)
    with mm.map_network(path, run) as mapped:
        train(*run.values(), 1)
        unbind(run)
        mapped.flush()
        moments = [t for state in run["optimizer"].state.values() for t in state.values()]
        assert all(is_mapped(t, path) for t in [*run["model"].state_dict().values(), *moments])
        train(*run.values(), 1)
        assert_same(in_file(path), states(run))
        unbind(run)
    assert_same(mm.load(path), states(run))


def test_rollback_copies_in_place(path):
    run = new_run("Adam", 0)
    with mm.map_network(path, run) as mapped:
        mapped.snapshot("start")
        train(*run.values(), 2)
        mapped.snapshot("two")
        expected, pointer = copy.deepcopy(states(run)), run["model"][0].weight.data_ptr()
        train(*run.values(), 2)
        mapped.rollback("two")
        assert_same(states(run), expected)
        assert_same(in_file(path), expected)
        mapped.rollback("start")
        assert not run["optimizer"].state and run["model"][0].weight.data_ptr() == pointer
        train(*run.values(), 2)
        assert_same(in_file(path), expected)
        with pytest.raises(KeyError, match="'start', 'two'"):
            mapped.rollback("three")


KILLED_IN_A_STEP = """
import os, sys, torch, mmstore as mm
from tests.state.support import train
from tests.state.test_training_state import new_run
run = new_run("Adam", 0)
mapped = mm.map_network(sys.argv[1], run)
train(*run.values(), 2)
mapped.snapshot("epoch-1")
torch.save({name: part.state_dict() for name, part in run.items()}, sys.argv[1] + ".pt")
real, calls = torch.Tensor.addcdiv_, iter(range(3))
def update(*arguments, **options):
    return os.kill(os.getpid(), 9) if next(calls) == 2 else real(*arguments, **options)
torch.Tensor.addcdiv_ = update
train(*run.values(), 1)
"""


def test_a_kill_in_the_middle_of_a_step(path):
    done = subprocess.run(
        [sys.executable, "-c", KILLED_IN_A_STEP, path], cwd=Path(__file__).parents[2]
    )
    assert done.returncode == KILLED_ITSELF
    before, run = torch.load(f"{path}.pt"), new_run("Adam", 1)
    torn = new_run("Adam", 1)
    mm.map_network(path, torn, "r", recover="latest")
    assert not torch.equal(torn["model"][0].weight, before["model"]["0.weight"])
    assert torch.equal(torn["model"][3].weight, before["model"]["3.weight"])
    assert_same(mm.load(path), before)
    with mm.map_network(path, run):
        assert_same(states(run), before)
    assert_same(mm.load(path), before)


def test_an_exception_leaves_the_file_unsealed(path):
    model = small_net()
    with pytest.raises(KeyboardInterrupt), mm.map_network(path, model):
        raise KeyboardInterrupt
    assert not is_mapped(model[0].weight, path)
    assert mm.open(path).verify().unsealed == list(model.state_dict())
    with pytest.warns(RuntimeWarning, match="no snapshot"):
        mm.map_network(path, model).close()
    assert not mm.open(path).verify().unsealed


@pytest.mark.parametrize("mode", ["r", "c"])
def test_a_meta_model_is_served_without_a_copy(mode, path):
    source, model, tokens = Rotary(), on_meta(), torch.tensor([1, 5, 2])
    mm.save({"model": source, "optimizer": [torch.ones(3)]}, path)
    before = path.read_bytes()
    with mm.map_network(path, {"model": model}, mode) as mapped:
        assert all(is_mapped(t, path) for t in (*model.parameters(), *model.buffers()))
        assert model.head.weight is model.embed.weight
        with pytest.raises(mm.UnsupportedError):
            mapped.snapshot("s")
    assert_same(model(tokens), source(tokens))
    model.head.bias.data.zero_()
    assert path.read_bytes() == before


@pytest.mark.linux
def test_serving_takes_no_private_memory(path):
    mm.save(torch.nn.Linear(2048, 2048), path)
    model = torch.nn.Linear(2048, 2048, device="meta")
    with mm.map_network(path, model, "r"):
        model(torch.ones(2048))
        region = Path("/proc/self/smaps").read_text().split(str(path))[1].splitlines()[1:20]
    sizes = {line.split(":")[0]: int(line.split()[1]) for line in region}
    assert sizes["Rss"] >= 16 * 1024 and sizes["Anonymous"] == 0


def test_a_safetensors_file_can_be_served(path):
    pytest.importorskip("safetensors.torch", exc_type=ImportError).save_model(small_net(), path)
    model = small_net(1)
    mm.map_network(path, model, "r")
    assert is_mapped(model[0].weight, path)
    assert_same(model.state_dict(), small_net().state_dict())


@pytest.mark.parametrize("mode", ["r", "a"])
@pytest.mark.parametrize("options", [{"dtype": "bfloat16"}, {"layouts": {"0.weight": "Ab4a"}}])
def test_a_file_that_the_network_cannot_use_points_to_load(mode, options, path):
    mm.save(small_net(), path, **options)
    before, model = path.read_bytes(), small_net(1)
    with pytest.raises(mm.MismatchError, match=r"'0\.weight'.*(differ.*load.*dtype|blocked.*load)"):
        mm.map_network(path, model, mode)
    assert path.read_bytes() == before
    assert_same(model.state_dict(), small_net(1).state_dict())
    mm.open(path, "r+").close()


def numpy_net():
    tied = np.ones((2, 3))
    layer = types.SimpleNamespace(weight=tied, moments=(np.zeros(3), np.zeros(3)))
    return {"layers": [layer], "head": tied.T, "step": 0}


def test_a_numpy_network(path):
    net = numpy_net()
    with mm.map_network(path, net) as mapped:
        layer = net["layers"][0]
        layer.weight *= 3
        layer.moments[1][:] = 5
        assert net["head"][0, 0] == in_file(path)["head"][0, 0] == 3
        assert in_file(path)["layers"][0]["moments"][1].tolist() == [5, 5, 5]
        layer.moments = (layer.moments[0] + 1, layer.moments[1])
        mapped.flush()
        assert is_mapped(layer.moments[0], path)
    assert np.shares_memory(layer.weight, net["head"]) and not is_mapped(layer.weight, path)
    assert net["head"].tolist() == [[3, 3]] * 3
    served = numpy_net()
    mm.map_network(path, served, "r")
    assert served["layers"][0].moments[0].tolist() == [1, 1, 1]
    assert is_mapped(served["head"], path) and not served["head"].flags.writeable


def test_an_owner_that_takes_only_copies_gets_a_warning(path):
    class Copying:
        weight = np.zeros(2)

        def state_dict(self):
            return {"weight": self.weight.copy()}

        def load_state_dict(self, state):
            self.weight = state["weight"].copy()

    net = Copying()
    with pytest.warns(RuntimeWarning, match="'weight' cannot be bound"):
        mapped = mm.map_network(path, net)
    net.weight += 1
    mapped.close()
    assert mm.load(path)["weight"].tolist() == [1, 1]


def test_a_writer_drops_nothing_that_the_file_has(path):
    model = small_net()
    optimizer = torch.optim.SGD(model.parameters())
    for saved in ({"model": model, "optimizer": optimizer}, {"step": 5}):
        mm.save(saved, path)
        before = path.read_bytes()
        with pytest.raises(mm.MismatchError):
            mm.map_network(path, {"model": model})
        assert path.read_bytes() == before


@pytest.mark.parametrize("mode", ["a", "r"])
def test_a_buffer_that_is_not_persistent_is_the_constructors(path, mode):
    model, again = Rotary(), Rotary()
    with mm.map_network(path, model) as mapped:
        mapped.snapshot("start")
        model.angles += 1
        mapped.rollback("start")
        assert model.angles.tolist() == [0, 1, 2, 3]
        model.angles += 1
    with pytest.warns(RuntimeWarning, match="keeps its own 'angles'"):
        mm.map_network(path, again, mode).close()
    assert again.angles.tolist() == [0, 1, 2, 3]


def test_private_changes_do_not_tie_what_the_network_keeps_apart(path):
    mm.save([torch.ones(2)] * 2, path)
    a, b = network = [torch.zeros(2), torch.zeros(2)]
    mm.map_network(path, network, "c")
    a += 1
    assert (a.tolist(), b.tolist()) == ([2, 2], [1, 1])


class Descent:
    def __init__(self, params):
        self.params, self.history = params, []

    def step(self):
        self.params[0] -= 1
        self.history.append(self.params[0].copy())

    def state_dict(self):
        return {"history": self.history}

    def load_state_dict(self, state):
        self.history = state["history"]


def test_an_optimizer_with_a_state_dict_follows_the_weights(path):
    weight = np.zeros(2)
    run = {"w": weight, "optimizer": Descent([weight])}
    with mm.map_network(path, run):
        run["optimizer"].step()
        assert in_file(path)["w"].tolist() == run["w"].tolist() == [-1, -1]
    assert run["optimizer"].params[0] is run["w"]


def test_rollback_undoes_what_has_grown(path):
    class Late(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("first", None)

    state = types.SimpleNamespace(v=None, m={}, seen=[np.zeros(1)], size=np.zeros(1), late=Late())
    with mm.map_network(path, state) as mapped:
        mapped.snapshot("start")
        state.v, state.m["w"], state.size = np.ones(2), np.ones(2), np.ones(3)
        state.late.first = torch.ones(1)
        state.seen.append(np.ones(1))
        mapped.flush()
        mapped.rollback("start")
    assert_same(mm.load(path), mm.load(path, at="start"))
    assert state.v is state.late.first is None and len(state.seen) == 1


def test_a_lazy_module_is_bound_after_its_first_step(path):
    model = torch.nn.LazyLinear(2)
    run = {"model": model, "optimizer": torch.optim.SGD(model.parameters(), 0.1)}
    with mm.map_network(path, run):
        train(*run.values(), 1)
        assert is_mapped(model.weight, path)


def test_a_tensor_added_by_hand_is_kept(path):
    with mm.map_network(path, small_net()) as mapped:
        mapped.store["notes"] = np.arange(3)
        mapped.flush()
    assert mm.load(path)["notes"].tolist() == [0, 1, 2]


@pytest.mark.parametrize("network", [np.ones(2), (np.ones(2),), {"a": object()}])
def test_what_cannot_be_bound_leaves_the_file_alone(network, path):
    mm.save([1], path)
    with pytest.raises(mm.UnsupportedError):
        mm.map_network(path, network, "w")
    assert mm.load(path) == [1]
