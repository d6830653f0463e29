"""The strategies cover what they promise, and `assert_round_trips` fails when it should."""

import collections
import dataclasses
import datetime
import decimal
import enum
import functools
import io
import itertools
import logging
import pathlib
import random
import types
import typing
import uuid

import attrs
import numpy as np
import pytest
import torch
from hypothesis import find, given
from hypothesis import strategies as st
from omegaconf import OmegaConf
from scipy.spatial import cKDTree
from torch import nn

import mmstore as mm
from mmstore.testing import _round_trip, assert_round_trips, descs, networks, tensors
from tests.kernels import oracle
from tests.state.support import run_python


def leaves(tree):
    if isinstance(tree, dict | list | tuple):
        parts = tree.values() if isinstance(tree, dict) else tree
        return [leaf for part in parts for leaf in leaves(part)]
    return [tree]


def pairs(network):
    return itertools.combinations([x for x in leaves(network) if isinstance(x, np.ndarray)], 2)


def test_the_strategies_reach_the_awkward_cases():
    wanted = {
        "0-d": lambda d: not d.shape,
        "empty": lambda d: 0 in d.shape,
        "padded": lambda d: d.padded_shape != d.shape,
        "blocked twice": lambda d: len(d.blocks) > len(dict(d.blocks)),
        "reversed": lambda d: min(d.strides, default=0) < 0,
        "narrow float": lambda d: d.dtype.name.startswith("float8"),
    }
    drawn = []
    given(descs())(lambda desc: drawn.append(desc))()
    assert [name for name, holds in wanted.items() if not any(map(holds, drawn))] == []
    drawn.clear()
    given(networks())(lambda network: drawn.extend(pairs(network)))()
    assert any(a is b for a, b in drawn)
    assert any(a.shape != b.shape and np.shares_memory(a, b) for a, b in drawn)


@given(tensors(descs=descs(shapes=st.just((3, 5)), dtypes=st.just("int64"))))
def test_the_options_narrow_what_is_drawn(tensor):
    assert (tensor.shape, tensor.dtype) == ((3, 5), np.int64)
    assert len(np.unique(oracle.offsets(tensor.desc))) == len(np.unique(tensor)) == 15


def test_descs_shrink_to_row_major():
    desc = find(descs(), lambda desc: len(desc.shape) == 2)
    assert (desc.shape, desc.layout) == ((1, 1), None)


class Averager:
    def __init__(self, saved=("total", "count", "name"), restored=None):
        self.total, self.count, self.name = np.arange(3.0), 7, "loss"
        self.keys = lambda: (saved, saved if restored is None else restored)

    def state_dict(self):
        return {key: getattr(self, key) for key in self.keys()[0]}

    def load_state_dict(self, state):
        vars(self).update({key: state[key] for key in self.keys()[1]})


class Sampler:
    def __init__(self, careful):
        self.rng = np.random.default_rng(0)
        self.is_careful = lambda: careful

    def state_dict(self):
        return {"rng": self.rng.bit_generator.state}

    def load_state_dict(self, state):
        if self.is_careful():
            self.rng.bit_generator.state = state["rng"]


class Stepper(nn.Linear):
    steps = 3

    def get_extra_state(self):
        return {"steps": self.steps}

    def set_extra_state(self, state):
        self.steps = state["steps"]


@dataclasses.dataclass(frozen=True)
class Frozen:
    weight: np.ndarray
    rate: float


@dataclasses.dataclass(slots=True)
class Slotted:
    layers: list
    name: str


@dataclasses.dataclass(slots=True, frozen=True)
class Base(typing.Generic[typing.AnyStr]):
    weight: np.ndarray
    count: int = 1


@dataclasses.dataclass(slots=True, frozen=True)
class Derived(Base):
    bias: float = 0.5


class WithDict(Slotted):
    def __init__(self):
        super().__init__([np.ones(2)], "net")
        self.extra = 3


@attrs.frozen
class Attrs:
    weight: np.ndarray
    _count: int = 1


class Handwritten:
    __slots__ = ("__private", "__weakref__", "unset", "weight")

    def __init__(self):
        self.weight, self.__private = np.ones(2), 4


@mm.register(skip=["cache"])
class Caching:
    def __init__(self):
        self.weight, self.cache = np.ones(2), iter([np.ones(2)])


class Plain:
    def __init__(self):
        self.weight = np.eye(3).T
        self.tied, self.epoch, self.inner = self.weight[1:], 4, Frozen(np.ones(2), 0.5)


class Scaled(torch.Tensor):
    listed = ("codes", "scale")

    def __new__(cls, codes, scale):
        return torch.Tensor._make_wrapper_subclass(cls, codes.shape, dtype=scale.dtype)

    def __init__(self, codes, scale):
        self.codes, self.scale = codes, scale

    def __tensor_flatten__(self):
        return list(self.listed), None

    @classmethod
    def __tensor_unflatten__(cls, inner, *_):
        return cls(inner["codes"], inner.get("scale", torch.ones(())))

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        raise NotImplementedError(func)


def scaled(kind=Scaled):
    return kind(torch.arange(4, dtype=torch.int8), torch.tensor(0.5))


def config():
    content = {"lr": 0.1, "copy": "${lr}", "sizes": [1, {"a": 2}], "seed": "???"}
    return OmegaConf.create(content, flags={"readonly": True})


VALUES = {
    "date": lambda: datetime.date.min,
    "datetime": lambda: datetime.datetime(2020, 1, 1, tzinfo=datetime.UTC),
    "duration": lambda: datetime.timedelta(1),
    "decimal": lambda: decimal.Decimal("sNaN"),
    "uuid": lambda: uuid.UUID(int=2),
    "path": lambda: pathlib.Path("data"),
    "text": lambda: np.array(["?", "cat"]),
    "times": lambda: np.array(["2020-01-01", "NaT"], "M8[D]"),
    "config": config,
    "sparse": lambda: torch.eye(2).to_sparse(),
    "wrapper": scaled,
    "set": lambda: {"cat"},
    "empty set": frozenset,
    "bytearray": bytearray,
    "enum": lambda: enum.Enum("Phase", "train test").test,
}


def trained():
    model = nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3), nn.Dropout(0.5))
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.eye(2)).sum().backward()
    optimizer.step()
    return {"model": model, "optimizer": optimizer, "step": 1}


def with_buffer(register):
    model = nn.Linear(2, 2)
    register(model, "scale", torch.ones(2))
    return model


WHOLE = {
    "array": lambda: np.arange(6).reshape(2, 3).T,
    "read-only broadcast": lambda: [np.broadcast_to(np.arange(3), (2, 3))],
    "expanded": lambda: {"x": torch.arange(3).expand(2, 3)},
    "big-endian": lambda: (a := np.arange(3, dtype=">i4"), a[1:]),
    "blocked": lambda: mm.repack(np.eye(3), "aB2b"),
    "plain values": lambda: {1: (np.float32(2), {3}), "c": collections.Counter("aa"), "n": np.nan},
    "named tuple": lambda: collections.namedtuple("Pair", "a b")(np.ones(2), 3),
    "state dict": Averager,
    "generator": lambda: Sampler(careful=True),
    "training state": trained,
    "recurrent": lambda: nn.LSTM(2, 3, bidirectional=True),
    "extra state": lambda: Stepper(2, 2),
    "cache": lambda: with_buffer(lambda *a: nn.Module.register_buffer(*a, persistent=False)),
    "frozen dataclass": lambda: {"x": Frozen(np.ones(2), 0.1)},
    "slotted dataclass": lambda: Slotted([np.ones(2), nn.Linear(1, 1)], "net"),
    "slots in no order": lambda: [Base(np.ones(2)), Derived(np.ones(2)), WithDict(), Handwritten()],
    "no slots at all": lambda: [dataclasses.make_dataclass("Empty", [], slots=True)()],
    "attrs": lambda: Attrs(np.ones(2)),
    "skipped attribute": Caching,
    "plain object": Plain,
    "values": lambda: types.SimpleNamespace(**{name: make() for name, make in VALUES.items()}),
    "values with no wrapper": lambda: [make() for make in VALUES.values() if make is not scaled],
    "partial": lambda: {"make": functools.partial(torch.optim.Adam, lr=0.1)},
    "prepacked": lambda: torch.ao.nn.quantized.dynamic.LSTM(2, 2),
    "lone number": lambda: 3,
    "part of a graph": lambda: [torch.ones(2, requires_grad=True) * 2],
    "enum, deque and generators": lambda: types.SimpleNamespace(
        phase=enum.Enum("Phase", "train test").test,
        recent=collections.deque([1, 2], 3),
        generators=(random.Random(0), np.random.RandomState(0), np.random.default_rng(0)),
    ),
    "code and handles": lambda: types.SimpleNamespace(
        w=np.ones(2), act=np.tanh, scale=lambda x: x, log=logging.getLogger("net"), cls=Plain
    ),
}


@pytest.mark.filterwarnings("ignore:torch.quantize_per_tensor")
@pytest.mark.parametrize("name", WHOLE)
def test_what_keeps_its_state_passes(name):
    assert_round_trips(WHOLE[name]())


class Singleton(Averager):
    def __deepcopy__(self, memo):
        return self

    def load_state_dict(self, state):
        pass


@pytest.mark.parametrize("kind", [Averager, Singleton])
def test_the_object_is_left_as_it_was(kind):
    assert_round_trips([averager := kind()])
    assert (averager.total.tolist(), averager.count, averager.name) == ([0, 1, 2], 7, "loss")


@pytest.mark.parametrize("lost", ["total", "count", "name"])
@pytest.mark.parametrize("step", ["saved", "restored"])
def test_a_type_that_loses_state_fails(lost, step):
    averager = Averager(**{step: sorted({"total", "count", "name"} - {lost})})
    with pytest.raises(AssertionError, match=f"'run/0/{lost}'.*not saved or not restored"):
        assert_round_trips({"run": [averager]})


@pytest.mark.parametrize("frozen", [False, True])
def test_a_slot_that_is_not_saved_fails(frozen):
    @dataclasses.dataclass(slots=True, frozen=frozen)
    class Counter:
        total: np.ndarray
        count: int

        def state_dict(self):
            return {"total": self.total}

        def load_state_dict(self, state):
            self.total[...] = state["total"]

    with pytest.raises(AssertionError, match=r"path:\n  'count' was 2 and is 3[^\n]*$"):
        assert_round_trips(Counter(np.ones(2), 2))


@pytest.mark.parametrize("name", VALUES)
def test_a_value_of_any_type_that_is_not_saved_fails(name):
    averager = Averager()
    averager.since = VALUES[name]()
    with pytest.raises(AssertionError, match=r"'since.*not saved or not restored"):
        assert_round_trips(averager)


def test_a_wrapper_that_does_not_list_a_tensor_fails():
    class Partial(Scaled):
        listed = ("codes",)

    with pytest.raises(AssertionError, match="'w/scale' has other values"):
        assert_round_trips({"w": scaled(Partial)})


def test_a_type_that_refuses_its_own_state_fails():
    class Strict(Averager):
        def load_state_dict(self, state):
            raise KeyError("mean")

    with pytest.raises(AssertionError, match=r"refused the saved state \(KeyError"):
        assert_round_trips(Strict())


def test_jax_optax_and_flax():
    """In a process of its own: JAX's threads do not survive a fork."""
    assert run_python("from tests.testing_jax import main; main()") == "done\n"


OPAQUE = {
    "iterator": lambda: iter([1, 2, 3]),
    "buffer": lambda: io.BytesIO(b"rows"),
    "extension object": lambda: cKDTree([[0.0], [1.0]]),
}


@pytest.mark.parametrize("name", OPAQUE)
def test_data_that_only_its_own_class_can_see_is_missed(name):
    for owner in (Averager(), nn.Linear(1, 1), Plain()):
        owner.part = OPAQUE[name]()
        with pytest.raises(AssertionError, match="'part'"):
            assert_round_trips(owner)


def test_a_marked_attribute_of_a_module_is_checked(monkeypatch):
    @mm.register(aux=["calls", "noise"])
    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.calls, self.noise = 3, torch.Generator()

    assert_round_trips(Counting())
    monkeypatch.setattr(_round_trip, "load", lambda file, into=None: into or mm.load(file))
    with pytest.raises(AssertionError, match=r"(?s)'calls' was 3.*'noise/next draw'"):
        assert_round_trips(Counting())


def test_a_generator_that_is_not_restored_fails():
    with pytest.raises(AssertionError, match="'rng/next draw'"):
        assert_round_trips(Sampler(careful=False))


def test_a_tensor_that_a_module_does_not_register_fails():
    with pytest.raises(AssertionError, match="'0/scale' has other values"):
        assert_round_trips(nn.Sequential(with_buffer(setattr)))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda d: d.update(b=d["b"].copy("K")), "no longer share"),
        (lambda d: d.update(c=d["a"]), "now share"),
        (lambda d: d.update(c=d["c"].copy("C")), "strides"),
        (lambda d: d.update(c=d["c"].astype("float32")), "is float32"),
        (lambda d: d.update(c=torch.from_numpy(d["c"])), "loads as a Tensor"),
        (lambda d: d.update(c=-d["c"]), "other values"),
        (lambda d: d.update(n=-0.0), "was 0.0"),
        (lambda d: d.update(t=[1]), "loads as a list"),
        (lambda d: d.pop("n"), "lost the keys 'n'"),
        (lambda d: d.update(a=d.pop("a")), "had the keys"),
    ],
)
def test_a_faulty_load_is_caught(monkeypatch, spoil, message):
    def load(file, into=None):
        result = mm.load(file, into=into)
        if into is None:
            spoil(result)
        return result

    monkeypatch.setattr(_round_trip, "load", load)
    a = np.zeros((2, 3), order="F")
    with pytest.raises(AssertionError, match=message):
        assert_round_trips({"a": a, "b": a[...], "c": a.copy("K"), "n": 0.0, "t": (1,)})
