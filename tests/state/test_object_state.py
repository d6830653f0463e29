"""Objects and plain values: nothing is dropped, and what was saved comes back."""

import argparse
import collections
import concurrent.futures
import contextlib
import ctypes
import dataclasses
import enum
import functools
import io
import logging
import multiprocessing
import operator
import queue
import random
import re
import socket
import sys
import threading
import weakref
import zipfile
from types import SimpleNamespace as Holder

import numpy as np
import pytest
import torch
import zarr
from omegaconf import OmegaConf
from sklearn.linear_model import LinearRegression
from sklearn.tree import DecisionTreeRegressor

import mmstore as mm
from mmstore.state import flatten
from tests.state.support import round_trip

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

DATA = {
    "tree": lambda: DecisionTreeRegressor().fit([[0], [1]], [0, 1]),
    "iterator": lambda: iter(range(3)),
    "generator": lambda: (n for n in range(3)),
    "buffer": io.BytesIO,
    "queue": queue.Queue,
    "pattern": lambda: re.compile("a"),
    "constant": lambda: torch.channels_last,
    "pointer": lambda: ctypes.c_void_p(8),
    "type without a constructor": lambda: torch._C.Graph().param_node(),
    "zarr array": lambda: zarr.create_array({}, data=np.ones(2)),
    "zarr group": zarr.group,
}


@pytest.mark.parametrize("name", DATA)
@pytest.mark.parametrize("container", [Holder, dict])
def test_data_that_cannot_be_saved_is_refused_by_path(name, container):
    with pytest.raises(mm.UnsupportedError, match=r"^'run/part") as caught:
        mm.save({"run": container(part=DATA[name]())}, io.BytesIO())
    assert ("skip=" in str(caught.value)) == (container is Holder or name == "tree")


def test_handles_are_left_out_and_stay_the_targets():
    class Journal(logging.Logger):
        pass

    def handles():
        sink = io.BytesIO()
        with socket.socket() as closed:
            return [
                *(threading.RLock(), threading.Event(), threading.Thread(), multiprocessing.Lock()),
                *(concurrent.futures.ThreadPoolExecutor(), closed, sys.stderr, Journal("a")),
                *(weakref.ref(Journal), object(), np.vectorize(abs), list[int], [].append),
                *(operator.itemgetter(0), contextlib.ExitStack(), zipfile.PyZipFile(sink, "w")),
            ]

    target = Holder(step=0, handles=(own := handles()))
    before = list(own)
    assert round_trip(Holder(step=1, handles=handles()), into=target).step == 1
    assert all(old is new for old, new in zip(before, target.handles, strict=True))


def test_a_callable_that_holds_arrays_is_saved():
    curve, model = np.polynomial.Polynomial, LinearRegression
    source = Holder(f=curve([1.0, 2.0]), fit=model().fit([[0.0], [1]], [0, 2]))
    target = round_trip(source, into=Holder(f=curve([0.0, 0.0]), fit=model()))
    assert target.f(1) == 3 and target.fit.predict([[2]]) == pytest.approx(4)


def test_a_module_that_stands_for_a_generator_is_restored_in_an_object(path):
    mm.save(Holder(rng=random), path)
    expected = random.random()
    assert mm.load(path, into=Holder(rng=random)).rng.random() == expected


@pytest.mark.parametrize(
    ("base", "name", "value"),
    [
        (list, "position", 1),
        (list, "_position", 1),
        (collections.UserDict, "position", 1),
        (collections.UserDict, "episodes", [np.ones(2)]),
        (collections.deque, "total", 1),
        (random.Random, "noise", np.ones(2)),
    ],
)
def test_a_subclass_that_would_lose_an_attribute_is_refused(base, name, value):
    setattr(ring := type("Ring", (base,), {})(), name, value)
    with pytest.raises(mm.UnsupportedError, match=f"^'ring' .* attribute '{name}'"):
        mm.save({"ring": ring}, io.BytesIO())
    mm.register(type(ring), skip=[name])
    assert list(round_trip({"ring": ring})) == ["ring"]


def test_a_deque_with_a_state_dict_is_saved_by_that():
    class Window(collections.deque):
        total = 0

        def state_dict(self):
            return {"total": self.total}

        def load_state_dict(self, state):
            self.total = state["total"]

    (window := Window()).total = 5
    assert round_trip([window], into=[Window()])[0].total == 5


@pytest.mark.parametrize("make", [lambda: torch.nn.Linear(1, 1), lambda: np.ones(2)])
def test_a_partial_may_bind_only_data_that_is_saved_elsewhere(make):
    bound = functools.partial(print, Holder(inner=(data := make())), end="")
    with pytest.raises(mm.UnsupportedError, match="'loss' is a partial that holds data"):
        mm.save(Holder(loss=bound), io.BytesIO())
    assert round_trip(Holder(loss=bound, data=data))["loss"] is None


def test_a_partial_does_not_hide_what_cannot_be_saved():
    with pytest.raises(mm.UnsupportedError, match="'predict' is a partial"):
        mm.save(Holder(predict=functools.partial(print, DATA["tree"]())), io.BytesIO())


def test_data_that_a_file_was_written_without_is_missing(path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(flatten, "is_handle", lambda _: True)
        mm.save(Holder(step=1, rows=iter([1])), path)
    assert mm.load(path) == {"step": 1, "rows": None}
    with pytest.raises(mm.MismatchError, match="missing from the source: 'rows'"):
        mm.load(path, into=Holder(step=0, rows=iter([1])))


class Mode(enum.Enum):
    FAST, SLOW = 1, 2


@dataclasses.dataclass
class Config:
    mode: Mode | None = None


@pytest.mark.parametrize(
    "make", [Config, lambda: Mode.FAST, lambda: np.ones(2), random.Random, torch.nn.Tanh, dict]
)
def test_none_replaces_what_the_target_has(make):
    assert round_trip(Holder(best=None), into=Holder(best=make())).best is None
    assert round_trip({"best": None}, into={"best": make()}) == {"best": None}


def test_none_does_not_leave_a_parameter_unfilled():
    layer = torch.nn.Linear(1, 1)
    for target in (dict(layer.named_parameters()), layer):
        with pytest.raises(mm.MismatchError, match="missing from the source: 'bias'"):
            round_trip({"weight": torch.ones(1, 1), "bias": None}, into=target)


def test_an_enum_needs_no_member_in_the_target():
    local = enum.Enum("Local", "a b")
    assert round_trip(Config(Mode.SLOW), into=Config()).mode is Mode.SLOW
    assert round_trip({"a": local.b, "b": [Mode.FAST]}, into={"a": "auto"}) == {
        "a": local.b,
        "b": [Mode.FAST],
    }


@pytest.mark.parametrize("saved", [1, enum.Enum("Other", "a").a, enum.Enum("Mode", "a b c").c])
def test_what_is_no_member_of_the_targets_enum_is_refused_before_any_change(saved):
    target = {"step": 0, "mode": Mode.SLOW}
    with pytest.raises(mm.MismatchError, match="different: 'mode'"):
        round_trip({"step": 1, "mode": saved}, into=target)
    assert target == {"step": 0, "mode": Mode.SLOW}


def test_an_object_with_no_place_names_the_cure():
    with pytest.raises(mm.MismatchError, match=r"'best', a .*Config.*mmstore\.register"):
        round_trip({"best": Config()}, into={"best": None})


class Stateful:
    def __init__(self, table):
        self.table = table

    def state_dict(self):
        return {"table": self.table}

    def load_state_dict(self, state):
        self.table = state["table"]


def test_a_list_of_enums_takes_the_saved_length():
    for saved in ([], [Mode.SLOW, Mode.FAST]):
        assert round_trip(Holder(seen=saved), into=Holder(seen=[Mode.FAST])).seen == saved


@pytest.mark.parametrize("container", [Holder, dict])
def test_a_defaultdict_of_arrays_takes_the_saved_keys(container):
    source, target = (collections.defaultdict(lambda: np.zeros(2)) for _ in range(2))
    source[1, 2] += 5
    target[3, 3] += 7
    round_trip(container(q=source), into=container(q=target))
    assert {key: row.tolist() for key, row in target.items()} == {(1, 2): [5, 5]}


def test_a_mapping_is_filled_through_its_own_setitem():
    class Mirrored(dict):
        def __setitem__(self, key, value):
            super().__setitem__(key, value)
            setattr(self, key, value)

    (target := Mirrored())["rate"] = 0
    round_trip({"config": {"rate": 1}}, into={"config": target})
    assert target.rate == target["rate"] == 1


def test_a_defaultdict_loads_as_one():
    loaded = round_trip(collections.defaultdict(list, a=[1]))
    assert loaded == {"a": [1]} and loaded["b"] == []
    assert round_trip(Holder(t=loaded), into=Holder(t={})).t["c"] == []


@pytest.mark.parametrize("owner", [Stateful, lambda table: Holder(table=table)])
@pytest.mark.parametrize("value", [1, np.ones(1)])
def test_the_targets_factories_make_nested_defaultdicts(owner, value):
    def new():
        return owner(collections.defaultdict(lambda: collections.defaultdict(lambda: 7)))

    (source := new()).table["a"]["b"] = value
    table = round_trip(source, into=new()).table
    assert (table["a"]["b"], table["a"]["new"], table["new"]["new"]) == (1, 7, 7)


def test_a_config_is_filled_in_place():
    saved = {"lr": 0.5, "model": {"sizes": [1, 2, 3], "top": 0.1}}
    config = OmegaConf.create({"lr": 0.1, "model": {"sizes": [9], "top": "${lr}"}})
    model, sizes = config.model, config.model.sizes
    assert round_trip({"c": OmegaConf.create(saved)}, into={"c": config})["c"] is config
    assert config == saved and (model.top, sizes) == (0.1, [1, 2, 3])


def test_an_interpolation_stays_if_it_gives_the_saved_value():
    def config(rate, decay="${inner.rate}"):
        tree = {"head": "${inner.rate}", "last": "${decay}", "decay": decay}
        return OmegaConf.create({**tree, "inner": {"rate": rate}})

    round_trip({"config": config(1, decay=5)}, into={"config": (target := config(0))})
    assert (target.head, target.decay, target.last) == (1, 5, 5)
    target.inner.rate = 2
    assert (target.head, target.decay) == (2, 5)


def test_an_attribute_that_is_skipped_since_the_save_is_passed_over(path):
    class Trainer:
        def __init__(self, step):
            self.step, self.data = step, Holder(rows=np.full(2, step), name="set")

    mm.save(Trainer(3), path)
    mm.register(Trainer, skip=["data"])
    target = mm.load(path, into=Trainer(0))
    assert (target.step, target.data.rows.tolist()) == (3, [0, 0])


def test_a_config_that_cannot_change_is_replaced_or_refused():
    frozen, closed = (OmegaConf.create({"lr": 0.1}) for _ in range(2))
    OmegaConf.set_readonly(frozen, True)
    OmegaConf.set_struct(closed, True)
    assert round_trip({"c": {"lr": 0.5}}, into={"c": frozen})["c"].lr == 0.5
    with pytest.raises(mm.MismatchError, match="extra in the source: 'c/new'"):
        round_trip({"c": {"lr": 0.5, "new": 1}}, into={"c": closed})
    assert closed.lr == 0.1


def test_mappings_inside_a_mapping_are_filled_in_place():
    inner = collections.UserDict(rate=0)
    target = {"c": argparse.Namespace(inner=inner)}
    round_trip({"c": argparse.Namespace(inner={"rate": 1})}, into=target)
    assert target["c"].inner is inner and inner == {"rate": 1}


@pytest.mark.parametrize(
    "make", [np.random.default_rng, np.random.Philox, lambda n: np.random.SeedSequence([n, 2**70])]
)
def test_a_generator_spawns_what_the_saved_one_would(make):
    def child(parent):
        return np.random.default_rng(parent.spawn(1)[0]).random()

    (source := make(1)).spawn(3)
    round_trip([source], into=[target := make(2)])
    assert child(round_trip(source)) == child(target) == child(source)


def test_a_container_in_two_places_gets_each_places_values():
    shared, config = {"a": [0]}, Config()
    saved = {"deep": [{"a": [1]}, Config(Mode.FAST)], "top": {"a": [2]}, "c": Config(Mode.SLOW)}
    target = round_trip(saved, into={"deep": [shared, config], "top": shared, "c": config})
    assert target == saved and target["top"] is shared and target["c"] is config


def test_it_stays_shared_if_the_saved_values_agree():
    shared = {"w": np.zeros(1), "step": 0}
    saved = [{"w": np.ones(1), "step": 1} for _ in range(2)]
    first, second = round_trip(saved, into=[shared, shared])
    assert first is second is shared and shared == saved[0]


def test_a_generator_in_two_places_cannot_take_two_states():
    with pytest.raises(mm.MismatchError, match="'0' and '1' are one object"):
        round_trip([random.Random(1), random.Random(2)], into=[random.Random(0)] * 2)


@pytest.mark.parametrize(
    ("saved", "target", "name"),
    [
        ({"global_step": 9}, {"step": 0}, "step"),
        ({"meta": {"global_step": 9}}, {"meta": {"step": 0}}, "meta/step"),
        (Holder(a=1), Holder(a=0, b=None), "b"),
        ({"a": 1}, {"a": 0, "history": []}, "history"),
        ({"a": 1}, {"a": 0, "c": Config()}, "c/mode"),
        ([np.ones(1)], [np.zeros(1), 0], "1"),
    ],
)
def test_a_plain_value_that_the_source_lacks_is_missing(saved, target, name):
    before = repr(target)
    with pytest.raises(mm.MismatchError, match=f"missing from the source: '{name}'") as caught:
        round_trip(saved, into=target)
    assert repr(target) == before and "strict" not in str(caught.value)


def test_a_plain_value_that_has_no_place_is_extra():
    with pytest.raises(mm.MismatchError, match="extra in the source: '1'"):
        round_trip((np.ones(1), 5), into=(np.zeros(1),))
    with pytest.raises(mm.MismatchError, match="extra in the source: 'step'"):
        round_trip({"weight": torch.ones(1, 1), "step": 5}, into=torch.nn.Linear(1, 1, False))


def test_entries_come_and_go_in_an_attribute_and_in_a_counter():
    assert round_trip(Holder(ids={"a": 0}), into=Holder(ids={"b": 0})).ids == {"a": 0}
    counts = round_trip([collections.Counter("a")], into=[collections.Counter("b")])
    assert counts == [{"a": 1}]


def test_a_value_that_was_not_selected_is_not_missing():
    assert round_trip({"a": 1, "b": 1}, into={"a": 0, "b": 0}, select="a") == {"a": 1, "b": 0}


def test_a_load_that_is_not_strict_warns_once_with_every_name():
    tied, one = np.zeros(1), np.ones(1)
    saved = {"a": one, "b": one * 2, "theirs": one}
    target = {"a": tied, "b": tied, "step": 0, "ours": torch.empty(1, device="meta")}
    with pytest.warns(RuntimeWarning) as caught:
        round_trip(saved, into=target, strict=False)
    assert [str(warning.message).splitlines()[1:] for warning in caught] == [
        [
            "  missing from the source: 'step', 'ours'",
            "  extra in the source: 'theirs'",
            "  dropped by a hook or a tie: 'b'",
            "  still on the meta device: 'ours'",
        ]
    ]
    assert round_trip({"a": one}, into={"a": tied}, strict=False)["a"] is tied  # with no warning


def test_each_glob_must_match():
    saved = {"model": {"w": np.ones(1), "depth": 2}, "step": 1}
    assert list(round_trip(saved, select=["model", "model/d*", "step"])) == ["model", "step"]
    with pytest.raises(mm.MismatchError, match=r"select=\['optimiser'\] matches nothing"):
        round_trip(saved, select=["model", "optimiser"])


MAPPERS = {
    "memmap": lambda file: np.load(file, mmap_mode="r+"),
    "torch over a memmap": lambda file: torch.from_numpy(np.load(file, mmap_mode="r+")),
    "Tensor": mm.map_tensor,
    "array of a Tensor": lambda file: mm.map_tensor(file).numpy(),
}


@pytest.mark.parametrize("name", MAPPERS)
def test_a_load_does_not_write_through_an_attribute_into_a_file(tmp_path, name):
    np.save(file := tmp_path / "data.npy", np.ones(3))
    target = Holder(w=np.zeros(1), data=MAPPERS[name](file))
    with pytest.raises(mm.MismatchError, match=r"'data' of the target is mapped from .*data\.npy"):
        round_trip(Holder(w=np.ones(1), data=np.zeros(3)), into=target)
    assert np.load(file).tolist() == [1, 1, 1] and not target.w.any()
    assert round_trip(Holder(w=np.ones(1), data=np.ones(3)), into=target).w.all()
    round_trip({"data": np.zeros(3)}, into={"data": target.data})
    assert np.load(file).tolist() == [0, 0, 0]


def test_a_mapped_network_and_shared_memory_are_filled(path):
    shared = Holder(w=torch.zeros(1).share_memory_())
    assert round_trip(Holder(w=torch.ones(1)), into=shared).w.is_shared() and shared.w.item() == 1
    with mm.map_network(path, network := Holder(w=np.zeros(1))):
        round_trip(Holder(w=np.ones(1)), into=network)
        assert np.asarray(mm.open(path)["w"]).tolist() == [1]
