"""OmegaConf's configs come back as configs, from native files and from pickles."""

import dataclasses
import enum
import io
import itertools
import pathlib
import sys

import numpy as np
import pytest
import torch
from omegaconf import MISSING, OmegaConf
from omegaconf.errors import OmegaConfBaseException, ReadonlyConfigError

import mmstore as mm
from tests.state.support import round_trip
from tests.state.test_exact_values import Stateful

pytestmark = pytest.mark.filterwarnings("ignore:register_new_resolver")

TREE = {
    "lr": 0.1,
    "path": "???",
    "alias": "${net}",
    "net": {"sizes": [1, {"rate": "${lr}"}, "???"], "name": "n${.sizes[0]}", "none": None},
    "literal": r"\${lr}",
    "broken": "${nowhere}",
    "unset": "${oc.env:MMSTORE_TEST_UNSET}",
    3: b"bytes",
}


class Mode(enum.Enum):
    FAST = 1
    SLOW = 2


@dataclasses.dataclass
class Schema:
    mode: Mode = Mode.FAST
    size: int | str = 1
    path: str = MISSING
    home: pathlib.Path = pathlib.Path("a")
    costs: dict[Mode, int] = dataclasses.field(default_factory=dict)
    more: list[int] | None = None


def config():
    made = OmegaConf.create(TREE)
    OmegaConf.set_struct(made, True)
    OmegaConf.set_readonly(made.net.sizes, True)
    return made


def described(made):
    flags = OmegaConf.is_struct(made), OmegaConf.is_readonly(made)
    return type(made), OmegaConf.to_container(made), flags


@pytest.fixture(params=["native", "export", "pickle", "converted"])
def through(request, tmp_path):
    def through(value):
        path = tmp_path / ("a.safetensors" if request.param == "export" else "a.pt")
        is_ours = request.param in ("native", "export")
        (mm.save if is_ours else torch.save)({"c": value, "w": np.ones(1)}, path)
        if request.param == "converted":
            path = mm.transfer(path, tmp_path / "b.mms")
        return mm.load(path)["c"]

    return through


def test_a_config_keeps_its_text_and_its_flags(through):
    loaded = through(config())
    assert described(loaded) == described(config())
    assert described(loaded.net.sizes) == described(config().net.sizes)
    loaded.lr = 5
    assert (loaded.alias.sizes[1].rate, loaded.literal) == (5, "${lr}")


@pytest.mark.parametrize("tree", [["a", "${0}"], (1, 2), {}, [], None])
def test_the_top_can_be_any_container(through, tree):
    loaded = through(made := OmegaConf.create(tree))
    assert loaded is None if tree is None else described(loaded) == described(made)


def test_a_part_has_the_values_that_its_parent_gave(through):
    whole = OmegaConf.create({"lr": 1, "to": "${more}", "more": {"a": [2]}, "key": "a"})
    whole.part = {
        "lr": 7,
        "x": "${lr}",
        "y": "<${to.a[0]}>",
        "z": "${..more}",
        "n": "${more.${key}}",
    }
    OmegaConf.set_struct(whole, True)
    loaded = through(whole.part)
    assert loaded == {"lr": 7, "x": 1, "y": "<2>", "z": {"a": [2]}, "n": [2]}
    assert OmegaConf.is_struct(loaded)


def test_a_structured_config_keeps_its_values_and_enums(through):
    made = OmegaConf.structured(Schema(Mode.SLOW, "big", costs={Mode.FAST: 1}))
    loaded = through(made)
    assert OmegaConf.to_container(loaded) == OmegaConf.to_container(made)
    target = round_trip({"c": loaded}, into={"c": OmegaConf.structured(Schema)})["c"]
    assert target == made and OmegaConf.get_type(target) is Schema


def test_an_enum_that_is_not_defined_is_its_name(path, monkeypatch):
    mm.save({"c": OmegaConf.create({"mode": Mode.SLOW})}, path)
    monkeypatch.setattr("mmstore.contents.standard.defined_enum", lambda _: None)
    assert mm.load(path)["c"].mode == "SLOW"


def test_a_load_calls_no_resolver():
    calls = []
    made = OmegaConf.create({"a": "${spy:}", "b": "${a}"})
    OmegaConf.register_new_resolver("spy", lambda: calls.append(1) or "${x}")
    try:
        mm.save({"c": made}, saved := io.BytesIO())
        calls.clear()
        saved.seek(0)
        assert mm.load(saved)["c"].b == "${x}" and not calls
    finally:
        OmegaConf.clear_resolver("spy")


def test_a_cached_resolver_keeps_the_value_that_it_gave(through):
    counter = itertools.count()
    OmegaConf.register_new_resolver("tick", lambda *_: next(counter), use_cache=True)
    try:
        made = OmegaConf.create({"a": "${tick:}", "b": "run-${tick:x, y}"})
        assert (made.a, made.b) == (0, "run-1")
        assert OmegaConf.to_container(through(made)) == {"a": 0, "b": "run-1"}
    finally:
        OmegaConf.clear_resolver("tick")


@pytest.mark.parametrize("save", [mm.save, torch.save])
def test_a_selection_has_values_where_a_reference_would_dangle(path, save):
    save({"c": config()}, path)
    loaded = mm.load(path, select="c/net")["c"]
    assert list(loaded) == ["net"] and loaded.net.sizes[1].rate == 0.1
    assert mm.load(path, root="c/alias").sizes[1].rate == 0.1


def test_references_in_a_circle_stay_as_they_are(through):
    tree = {"a": "${b}", "b": "${a}", "c": "x${d}", "d": "???"}
    assert OmegaConf.to_container(through(OmegaConf.create(tree))) == tree


def test_without_omegaconf_it_is_dicts_and_lists(path, monkeypatch):
    mm.save({"c": config()}, path)
    monkeypatch.setitem(sys.modules, "omegaconf", None)
    assert mm.load(path)["c"]["net"]["sizes"] == [1, {"rate": 0.1}, "???"]


@pytest.mark.parametrize("readonly", [False, True])
def test_a_target_with_missing_values_is_filled(readonly):
    (saved := OmegaConf.create(TREE)).path, saved.net.sizes[2] = "here", 4
    OmegaConf.set_readonly(target := config(), readonly)
    loaded = round_trip({"c": saved}, into={"c": target})["c"]
    assert (loaded.path, loaded.net.sizes[2], loaded.literal) == ("here", 4, "${lr}")
    assert (OmegaConf.is_struct(loaded), OmegaConf.is_readonly(loaded)) == (True, readonly)
    with pytest.raises(OmegaConfBaseException):
        _ = loaded.unset


def test_a_dict_stays_one_and_other_places_get_a_config():
    target = {"a": {"lr": 0}, "b": None, "s": Stateful(c=config())}
    round_trip({"a": config(), "b": config(), "s": Stateful(c=config())}, into=target)
    assert type(target["a"]["net"]) is dict and target["a"]["lr"] == 0.1
    assert described(target["b"]) == described(target["s"].state["c"]) == described(config())


def test_in_attributes_it_is_read_only(path):
    with mm.open(path, "w") as store:
        store.attrs["run"] = {"c": config()}
        with pytest.raises(ReadonlyConfigError):
            store.attrs["run"]["c"].lr = 1
        store.attrs["run"]["step"] = 1
        assert described(round_trip([store.attrs["run"]["c"]])[0]) == described(config())


def test_the_frozen_file_is_read():
    loaded = mm.load(pathlib.Path(__file__).parents[1] / "data" / "values-1" / "values.mms")
    assert described(loaded["config"]) == described(config())
    assert loaded["mode"].mode is Mode.SLOW


def test_a_list_in_the_target_keeps_each_interpolation_that_gives_the_saved_value():
    def made(width, *more):
        layers = [{"size": "${width}"}, ["${width}"]]
        return OmegaConf.create({"sizes": ["${width}", *more], "layers": layers, "width": width})

    target = made(2, "${width}", "${width}", "${width}")
    round_trip({"c": made(8, 3, 8)}, into={"c": target})
    assert target == made(8, 3, 8)
    target.width = 16
    assert target == made(16, 3, 16)


@pytest.mark.parametrize("items", [["${spy:}"], [{"a": "${spy:}"}]])
def test_a_resolver_that_a_file_puts_in_a_list_is_not_called_by_a_save(items):
    target, calls = OmegaConf.create({"items": []}), []
    round_trip({"c": OmegaConf.create({"items": items})}, into={"c": target})
    OmegaConf.register_new_resolver("spy", lambda: calls.append(1))
    try:
        assert OmegaConf.to_container(round_trip({"c": target})["c"])["items"] == items
        assert not calls
    finally:
        OmegaConf.clear_resolver("spy")
