"""Custom layers and ops: saved with no help, and rebuilt once they are registered."""

import ctypes
import ctypes.util
import dataclasses
import enum
import io
import logging
import sys
import threading
import types

import numpy as np
import pytest
import torch

import mmstore as mm
from mmstore.networks import registry
from tests.networks.support import assert_same, round_trip


@pytest.fixture(autouse=True)
def nothing_registered(monkeypatch):
    monkeypatch.setattr(registry, "_by_name", {})
    monkeypatch.setattr(registry, "_by_target", {})


def swish(x):
    return x / (1 + np.exp(-x))


class Dense:
    def __init__(self, seed, size=3):
        self.rng = np.random.default_rng(seed)
        self.weight, self.mean = self.rng.normal(size=(size, 3)), np.zeros(3)
        self.activation, self.calls, self.velocity = swish, 0, None

    def __call__(self, x):
        self.calls += 1
        self.mean += x
        self.velocity = self.weight * 0.1
        return self.activation(x @ self.weight - self.mean + self.rng.normal())


@dataclasses.dataclass(frozen=True, slots=True)
class Stack:
    layers: list
    last: object = swish


def run(stack):
    x = np.ones(3)
    for layer in stack.layers:
        x = layer(x)
    return stack.last(x)


def test_plain_objects_need_no_registration():
    source = Stack([Dense(0), swish, Dense(1)])
    run(source)
    target = Stack([Dense(2), swish, Dense(3)])
    weight = target.layers[0].weight
    assert round_trip(source, into=target) is target
    assert target.layers[0].weight is weight and target.layers[0].calls == 1
    assert_same(target.layers[2].velocity, source.layers[2].velocity)
    assert_same(round_trip(source)["layers"][0]["weight"], source.layers[0].weight)
    assert_same(run(target), run(source))


def test_another_architecture_is_a_mismatch():
    with pytest.raises(mm.MismatchError, match=r"'layers/0/weight' has shape \(3, 3\)"):
        round_trip(Stack([Dense(0)]), into=Stack([Dense(0, size=4)]))


def test_an_unknown_name_says_where_it_is_and_what_to_add(path):
    source = Stack([Dense(0)], last=None)
    mm.save(source, path)
    mm.register(Stack)
    with pytest.raises(mm.UnregisteredError) as caught:
        mm.load(path, rebuild=True)
    line = f"mmstore.register(Dense, name='{__name__}.Dense')"
    assert line in str(caught.value) and "'layers/0'" in str(caught.value)
    assert_same(np.array(mm.open(path)["layers/0/weight"]), source.layers[0].weight)
    exec(line, {"mmstore": mm, "Dense": Dense})
    with pytest.raises(mm.UnregisteredError, match=r"register\(swish"):
        mm.load(path, rebuild=True)
    assert mm.register(swish) is swish
    assert_same(mm.load(path, rebuild=True).layers[0](np.ones(3)), source.layers[0](np.ones(3)))


def test_aux_and_skip(path):
    mm.register(Dense, aux=["mean"], skip="velocity")
    source = Dense(0)
    source(np.ones(3))
    mm.save(source, path)
    assert {name: t.role for name, t in mm.open(path).items()} == {"weight": "param", "mean": "aux"}


def test_registering_again_after_a_cell_is_rerun():
    def cell():
        @mm.register(name="scale")
        @dataclasses.dataclass
        class Scale:
            factor: np.ndarray

        return Scale

    old, new = cell(), cell()
    assert type(round_trip(old(np.ones(2)), rebuild=True)) is new


class Native:
    """An op whose work is done by a C library."""

    def __init__(self, gain):
        self.gain = np.array([gain])
        self.__setstate__({})

    def __setstate__(self, state):
        vars(self).update(state)
        self.library = ctypes.CDLL(ctypes.util.find_library("m"))
        self.cbrt = ctypes.CFUNCTYPE(ctypes.c_double, ctypes.c_double)(("cbrt", self.library))
        self.handles = [threading.Lock(), logging.getLogger(), sys.stdout, np, lambda: 0]

    def __call__(self, x):
        return self.cbrt(x) * self.gain[0]


def test_an_op_that_is_backed_by_a_native_library():
    target = Native(1.0)
    handles = list(target.handles)
    assert round_trip(Native(5.0), into=target)(8) == 10 and target.handles == handles
    mm.register(Native)
    with pytest.raises(mm.UnsupportedError, match=r"'library', a ctypes\.CDLL.*skip="):
        round_trip(Native(5.0), rebuild=True)
    mm.register(Native, skip=["library", "cbrt", "handles"])
    assert round_trip(Native(5.0), rebuild=True)(8) == 10


def test_data_is_never_left_out_of_an_object():
    holder = types.SimpleNamespace(masked=np.ma.array([1]))
    with pytest.raises(mm.UnsupportedError, match="'masked'"):
        mm.save(holder, io.BytesIO())
    holder = types.SimpleNamespace()
    holder.parent = holder
    with pytest.raises(mm.UnsupportedError, match="'parent' contains itself"):
        mm.save(holder, io.BytesIO())


def test_enums():
    class Phase(enum.Enum):
        WARM, DECAY = 1, 2

    assert round_trip([Phase.DECAY]) == [2]
    assert round_trip([Phase.DECAY], into=[Phase.WARM]) == [Phase.DECAY]
    mm.register(Phase)
    assert round_trip([Phase.DECAY], rebuild=True) == [Phase.DECAY]


class Double(torch.autograd.Function):
    @staticmethod
    def forward(_, x):
        return 2 * x


class Queue(torch.nn.Module):
    """A custom op that keeps its state where the state dict does not look."""

    def __init__(self):
        super().__init__()
        self.inner = torch.nn.Linear(2, 2)
        self.gain = torch.nn.Parameter(torch.rand(2))
        self.queue, self.counts, self.position = torch.zeros(3, 2), np.zeros(3), 0
        self.op, self.last = Double.apply, None

    def forward(self, x):
        self.queue[self.position], self.last = x, self.inner(x)
        self.counts[self.position] += 1
        self.position = (self.position + 1) % 3
        return self.op(self.last) * self.gain + self.queue.sum(0) + self.counts.sum()


def test_a_custom_module_keeps_its_own_state(path):
    source, target, x = Queue(), Queue(), torch.ones(2)
    source(x)
    mm.save(source, path)
    assert list(mm.load(path)) == list(source.state_dict())
    assert mm.open(path)["queue"].role == "aux"
    queue = target.queue
    mm.load(path, into=target.eval())
    assert target.queue is queue and not target.training and not target.last.requires_grad
    mm.register(Queue, aux=["gain"])
    mm.register(Double)
    rebuilt = mm.load(path, rebuild=True)
    assert not rebuilt.gain.requires_grad and rebuilt.inner.weight.requires_grad
    expected = source(x)
    assert_same(target(x), expected)
    assert_same(rebuilt(x), expected)


def test_settings_of_a_module_belong_to_the_target():
    assert round_trip(torch.nn.Dropout(0.1), into=torch.nn.Dropout(0.5)).p == 0.5


class Old(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.log_scale = torch.nn.Parameter(torch.tensor([0.0, 1.0]))
        self.fc = torch.nn.Linear(2, 2)


class New(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = torch.nn.Parameter(torch.zeros(2))
        self.linear = torch.nn.Linear(2, 2)


def upgrade(state, version):
    assert version == 1
    state["scale"] = torch.nn.Parameter(state.pop("log_scale").exp())
    state["linear"] = state.pop("fc")
    return state


def test_upgrade_carries_an_old_file_forward(path):
    old = mm.register(Old, name="layer")()
    mm.save({"net": torch.nn.Sequential(old, Queue()), "step": 4}, path)
    mm.register(New, name="layer", version=2)
    with pytest.raises(mm.UnsupportedError, match="upgrade="):
        mm.load(path, rebuild=True)
    mm.register(New, name="layer", version=2, upgrade=upgrade)
    filled = mm.load(path, into={"net": torch.nn.Sequential(New(), Queue())})
    mm.register(Queue)
    mm.register(Double)
    for state in (filled, mm.load(path, rebuild=True)):
        assert type(state["net"][0]) is New and state["step"] == 4
        assert torch.equal(state["net"][0].scale, old.log_scale.exp())
        assert torch.equal(state["net"][0].linear.weight, old.fc.weight)
    mm.save(filled, path)
    mm.register(Old, name="layer")
    with pytest.raises(mm.UnsupportedError, match="newer"):
        mm.load(path, into={"net": torch.nn.Sequential(Old(), Queue())})


def test_upgrade_of_a_plain_object():
    first = dataclasses.make_dataclass("First", ["w"])
    second = dataclasses.make_dataclass("Second", ["weight"])
    channel = io.BytesIO()
    mm.save(mm.register(first, name="layer")(np.ones(2)), channel)
    mm.register(second, name="layer", version=2, upgrade=lambda s, _: {"weight": s["w"] * 2})
    for options in ({"rebuild": True}, {"into": second(np.zeros(2))}):
        assert mm.load(io.BytesIO(channel.getvalue()), **options).weight.tolist() == [2, 2]


@pytest.mark.parametrize(
    "call",
    [
        lambda: mm.register("name"),
        lambda: mm.register(Dense, version=0),
        lambda: mm.register(Dense, upgrade=2),
        lambda: mm.register(lambda: 0),
    ],
)
def test_a_bad_registration_is_refused(call):
    with pytest.raises(mm.UnsupportedError):
        call()


def test_cupy_arrays_go_through_the_host(monkeypatch):
    """With a stand-in for CuPy, which checks the calls and not a device."""

    class ndarray:
        def __init__(self, values):
            self._values, self.device = np.array(values), threading.Lock()
            self.shape, self.dtype = self._values.shape, self._values.dtype

        def get(self, order):
            return self._values.copy(order)

        def __setitem__(self, key, other):
            assert self.device.locked()
            self._values[key] = other._values

    monkeypatch.setitem(
        sys.modules, "cupy", types.SimpleNamespace(ndarray=ndarray, asarray=ndarray)
    )
    tied = ndarray([1.0, 2.0])
    source = types.SimpleNamespace(a=tied, b=tied)
    loaded = round_trip(source)
    assert loaded["a"] is loaded["b"] and loaded["a"].tolist() == [1, 2]
    target = types.SimpleNamespace(a=ndarray([0.0, 0]), b=ndarray([0.0, 0]), c=ndarray([7.0]))
    round_trip(source, into=target, strict=False)
    assert [part.get("C").tolist() for part in vars(target).values()] == [[1, 2], [1, 2], [7]]
