"""Custom layers and ops: saved with no help, and rebuilt once they are registered."""

import collections
import copy
import ctypes
import ctypes.util
import dataclasses
import enum
import functools
import io
import itertools
import logging
import sys
import threading
import types

import numpy as np
import pytest
import torch

import mmstore as mm
from mmstore.state import registry
from tests.state.support import assert_same, round_trip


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
    marks = ["queue", "counts", "position", "last"]
    mm.register(Queue, aux=marks)
    source, target, x = Queue(), Queue(), torch.ones(2)
    source(x)
    mm.save(source, path)
    assert list(mm.load(path)) == list(source.state_dict())
    assert mm.open(path)["queue"].role == "aux"
    mm.load(path, into=target.eval())
    assert not target.training and not target.last.requires_grad
    mm.register(Queue, aux=[*marks, "gain"])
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
    mm.register(Queue, aux=["queue"])
    mm.save({"net": torch.nn.Sequential(old, Queue()), "step": 4}, path)
    mm.register(New, name="layer", version=2)
    with pytest.raises(mm.UnsupportedError, match="upgrade="):
        mm.load(path, rebuild=True)
    mm.register(New, name="layer", version=2, upgrade=upgrade)
    filled = mm.load(path, into={"net": torch.nn.Sequential(New(), Queue())})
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


def holder(**attributes):
    return types.SimpleNamespace(**attributes)


@pytest.mark.parametrize("wrap", [np.array, torch.tensor, lambda rows: mm.repack(np.array(rows))])
def test_a_cached_batch_is_not_written_into_the_data_set(wrap):
    data = wrap([[0.0], [1], [2], [3], [4]])
    target = round_trip(holder(x=data[:2]), into=holder(x=data[2:]))
    assert np.ravel(data).tolist() == [0, 1, 2, 3, 4] and np.ravel(target.x).tolist() == [0, 1]


def test_slices_that_make_up_a_buffer_are_filled_in_place():
    flat = np.zeros(4)
    round_trip(holder(a=np.ones(1), b=np.full(3, 2.0)), into=holder(a=flat[:1], b=flat[1:]))
    assert flat.tolist() == [1, 2, 2, 2]


def test_state_that_the_first_step_makes_is_restored():
    weight, other = np.ones(2), np.zeros(2)
    made = {"v": weight * 2, "m": {"w": weight * 3}, "s": [weight * 4], "mask": weight > 0}
    source = [weight, holder(params=[weight], row=weight[1:], **made)]
    target = [other, holder(params=None, row=None, v=0, m={"w": 0}, s=[None])]
    for load in (round_trip, lambda value, into: mm.transfer(value, into)):
        fresh = load(source, into=copy.deepcopy(target))
        assert_same({key: vars(fresh[1])[key] for key in made}, made)
        assert fresh[1].params[0] is fresh[0] and fresh[1].row.tolist() == [1]


def test_overlapping_views_that_need_new_arrays():
    history = np.arange(6.0).reshape(3, 2)
    target = mm.transfer(holder(h=history, last=history[-1]), holder(h=None, last=None))
    assert_same(vars(target), {"h": history, "last": history[-1]})
    assert np.shares_memory(target.h, target.last)


@dataclasses.dataclass
class Score:
    loss: float


@pytest.mark.parametrize("empty", [None, [], collections.deque()])
def test_an_object_with_no_place_in_the_target_is_extra_unless_registered(empty):
    saved = {"scores": Score(1) if empty is None else type(empty)([Score(1), Score(2)])}
    with pytest.raises(mm.MismatchError, match=r"extra in the source: .*'scores"):
        round_trip(saved, into={"scores": empty})
    mm.register(Score)
    assert round_trip(saved, into={"scores": empty}) == saved


class Cached:
    @functools.cached_property
    def weight(self):
        return np.zeros(2)


class Sequence(list):
    def __init__(self):
        self.bias = np.ones(2)


class Marked(np.ndarray):
    pass


def marked():
    array = np.ones(2).view(Marked)
    array.moment = np.ones(2)
    return array


def test_a_cached_property_is_state():
    source = Cached()
    source.weight[:] = 3
    assert round_trip(source, into=Cached()).weight.tolist() == [3, 3]


@pytest.mark.filterwarnings("ignore:.*deprecated")
@pytest.mark.parametrize(
    "make",
    [
        Sequence,
        marked,
        itertools.count,
        lambda: functools.partial(np.dot, np.ones(2)),
        lambda: torch.ao.nn.quantized.Conv2d(1, 1, 1)._packed_params,
    ],
)
def test_state_that_would_be_lost_is_refused(make):
    with pytest.raises(mm.UnsupportedError, match="'part"):
        mm.save(holder(part=make()), io.BytesIO())


class Keeper(torch.nn.Module):
    def __init__(self, **attributes):
        super().__init__()
        self.linear = torch.nn.Linear(2, 2)
        for name, value in attributes.items():
            setattr(self, name, value)


def test_a_module_attribute_keeps_its_identity_where_others_rely_on_it():
    def new(seed):
        generator = torch.Generator().manual_seed(seed)
        module = Keeper(noise=generator, extra=[torch.nn.Parameter(torch.full((2,), seed + 0.0))])
        module.pairs = [(module.linear.weight, torch.full((2,), seed))]
        module.flipped = module.linear.weight.detach().t()
        return [module, generator]

    source, target = new(1), new(2)
    extra = target[0].extra[0]
    mm.register(Keeper, aux=["noise", "extra", "pairs", "flipped"])
    round_trip(source, into=target)
    assert target[0].extra[0] is extra
    for module, generator in (target, round_trip(source, rebuild=True)):
        assert module.noise is generator and generator.initial_seed() == 1
        assert module.extra[0].requires_grad and module.extra[0].tolist() == [1, 1]
        assert module.pairs[0][0] is module.linear.weight and module.pairs[0][1].tolist() == [1, 1]
        assert module.flipped.data_ptr() == module.linear.weight.data_ptr()


def test_a_marked_attribute_may_have_another_size():
    mm.register(Keeper, aux=["mask"])
    target = round_trip(Keeper(mask=torch.ones(2), p=0.5), into=Keeper(mask=torch.ones(3), p=0.0))
    assert (len(target.mask), target.p) == (2, 0)


def test_a_module_goes_back_to_before_it_had_state():
    mm.register(Keeper, aux=["h", "steps"])
    target = round_trip(Keeper(h=None, steps=0), into=Keeper(h=torch.ones(2), steps=5))
    assert (target.h, target.steps) == (None, 0)


def test_a_hidden_module_is_saved_when_it_is_aux():
    mm.register(Keeper, aux=["teacher"])
    source, target = (Keeper(teacher=[torch.nn.Linear(2, 2)]) for _ in range(2))
    assert torch.equal(round_trip(source, into=target).teacher[0].bias, source.teacher[0].bias)


def test_buffers_that_the_first_pass_makes():
    def new():
        module = Keeper(observer=torch.ao.quantization.PerChannelMinMaxObserver())
        module.register_buffer("first", None)
        return module

    source = new()
    source.first = source.observer(torch.rand(3, 2))
    assert_same(round_trip(source, into=new()).state_dict(), source.state_dict())


def test_an_attribute_is_not_left_on_meta():
    source, target = Keeper(table=torch.ones(2)), Keeper(table=torch.ones(2, device="meta"))
    with pytest.raises(mm.MismatchError, match="missing from the source: 'table'"):
        round_trip(source, into=target)
    mm.register(Keeper, aux=["table"])
    assert round_trip(source, into=target).table.tolist() == [1, 1]


def test_what_was_shared_is_rebuilt_shared():
    mm.register(Score)
    score, layer = Score(1), torch.nn.Linear(2, 2)
    models = [torch.nn.Sequential(layer), torch.nn.Sequential(torch.nn.Tanh(), layer)]
    a, b, first, second = round_trip([score, holder(score=score), *models], rebuild=True)
    assert a is b.score and first[0] is second[1]


def test_an_upgrade_leaves_the_rest_of_the_file_as_it_is(path):
    old = torch.nn.Sequential(mm.register(Old, name="layer")(), torch.nn.Linear(2, 2))
    mm.save({"net": old, "optimizer": torch.optim.Adam(torch.nn.Linear(2, 2).parameters())}, path)
    mm.register(New, name="layer", version=2, upgrade=upgrade)
    net = torch.nn.Sequential(New(), torch.nn.Linear(2, 2))
    wrong = torch.optim.Adam(torch.nn.Linear(5, 2).parameters())
    with pytest.raises(mm.MismatchError, match="parameter 0 has shape"):
        mm.load(path, into={"net": net, "optimizer": wrong})
    with pytest.warns(RuntimeWarning, match=r"'net/1\.weight'"):
        mm.load(path, into={"net": net}, select="net/0.*", strict=False)
    assert torch.equal(net[0].linear.bias, old[0].fc.bias)
    mm.register(New, name="layer", version=2, upgrade=lambda state, _: state["typo"])
    with pytest.raises(mm.UnsupportedError, match=r"upgrade of layer failed.*typo"):
        mm.load(path, into={"net": net}, select="net/*")


def test_select_leaves_the_attributes_of_other_modules_alone():
    def new(fill):
        return torch.nn.Sequential(*(Keeper(queue=torch.full((1,), fill), at=fill) for _ in "ab"))

    mm.register(Keeper, aux=["queue", "at"])
    with pytest.warns(RuntimeWarning, match=r"'1\.at'"):
        target = round_trip(new(7), into=new(0), select="0.*", strict=False)
    assert [(module.queue.item(), module.at) for module in target] == [(7, 7), (0, 0)]


def test_a_detached_weight_does_not_become_a_parameter():
    source = mm.register(Keeper, aux=["last"])()
    source.last = source.linear.weight.detach()
    target = round_trip(source, into=Keeper(last=None))
    assert list(target.state_dict()) == list(source.state_dict())
    assert target.last.data_ptr() == target.linear.weight.data_ptr()


def test_a_parametrized_layer_keeps_its_attributes():
    def new(fill):
        module = Keeper(h=torch.full((1,), fill), weight=torch.nn.Parameter(torch.ones(2, 2)))
        return torch.nn.utils.parametrizations.weight_norm(module)

    mm.register(Keeper, aux=["h"])
    assert round_trip(new(7), into=new(0)).h.item() == 7


def test_marked_attributes_keep_their_precision_and_their_class(path):
    mm.register(Keeper, aux=["mask", "counts"])
    mm.save(Keeper(mask=torch.eye(2), counts={"t": 1}), path, dtype="bfloat16")
    counts = collections.defaultdict(lambda: 7)
    target = mm.load(path, into=Keeper(mask=torch.zeros(2, 2), counts=counts))
    assert_same(target.mask, torch.eye(2))
    assert (target.counts["t"], target.counts["new"]) == (1, 7)


def test_a_selected_slice_stays_part_of_its_buffer():
    flat, ones = np.zeros(4), np.ones(4)
    source, target = holder(flat=ones, w=ones[:2]), holder(flat=flat, w=flat[:2])
    with pytest.warns(RuntimeWarning, match="'flat'"):
        round_trip(source, into=target, select="w", strict=False)
    assert flat.tolist() == [1, 1, 0, 0]


def test_an_upgrade_does_not_confuse_generators(path):
    def new(kind, first, second):
        return [np.random.default_rng(first), kind(np.random.default_rng(second))]

    kind = mm.register(dataclasses.make_dataclass("Noise", ["rng"]), name="noise")
    mm.save(new(kind, 1, 2), path)
    mm.register(kind, name="noise", version=2, upgrade=lambda state, _: state)
    loaded, expected = mm.load(path, into=new(kind, 3, 4)), new(kind, 1, 2)
    assert loaded[0].random() == expected[0].random()
    assert loaded[1].rng.random() == expected[1].rng.random()
