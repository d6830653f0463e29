"""What an OmegaConf config takes from the environment stays out of the file."""

import copy
import itertools
import warnings

import numpy as np
import pytest
import torch
from omegaconf import OmegaConf
from omegaconf.errors import InterpolationKeyError

import mmstore as mm

SECRET = "hunter2-token"
TEXT = {
    "token": "${oc.env:MMSTORE_TEST_TOKEN}",
    "url": "https://${token}@host",
    "chosen": "${oc.select:token,none}",
    "inner": {"key": "${..url}", "keys": ["a", "${token}"]},
}


@pytest.fixture(autouse=True)
def token(monkeypatch):
    monkeypatch.setenv("MMSTORE_TEST_TOKEN", SECRET)


def config(rate=0.5):
    return OmegaConf.create({**TEXT, "rate": rate, "decay": "${rate}", "alias": "${inner}"})


SAVED = {**TEXT, "rate": 0.5, "decay": 0.5, "alias": TEXT["inner"]}


@pytest.mark.parametrize("suffix", [".mms", ".safetensors"])
def test_only_values_from_the_environment_stay_as_text(tmp_path, suffix):
    mm.save({"w": np.ones(2), "config": config()}, path := tmp_path / f"a{suffix}")
    assert SECRET.encode() not in path.read_bytes()
    assert mm.load(path)["config"] == SAVED


def test_a_part_of_a_config_hides_what_its_parent_reads(path):
    whole = config()
    mm.save({"a": copy.deepcopy(whole.inner), "b": whole.inner["keys"]}, path)
    assert mm.load(path) == {"a": TEXT["inner"], "b": ["a", "${token}"]}


@pytest.mark.parametrize("nest", [lambda value: value, lambda value: {"config": value}])
def test_attributes_hide_it_too(path, nest):
    mm.save(np.ones(2), path, attrs=nest(config()))
    with mm.open(path) as store:
        assert dict(store.attrs) == nest(SAVED)


def test_so_do_those_that_a_store_is_updated_with(path):
    with mm.open(path, "w") as store:
        store.attrs.update(config())
        assert dict(store.attrs) == SAVED


@pytest.mark.parametrize("readonly", [False, True])
def test_a_restored_config_reads_its_own_environment(path, monkeypatch, readonly):
    mm.save({"config": config()}, path)
    monkeypatch.setenv("MMSTORE_TEST_TOKEN", "other")
    OmegaConf.set_readonly(target := config(0.1), readonly)
    loaded = mm.load(path, into={"config": target})["config"]
    assert (loaded.inner.key, loaded.inner["keys"]) == ("https://other@host", ["a", "other"])
    assert (loaded.rate, loaded.decay, loaded.alias.key) == (0.5, 0.5, "https://other@host")
    mm.save({"config": loaded}, path)
    assert mm.load(path)["config"] == SAVED


def test_a_config_that_is_replaced_does_not_take_its_secrets_along(path):
    mm.save({"config": config()}, path)
    OmegaConf.set_readonly(target := config(0.1), True)
    mm.save(mm.load(path, into={"config": target}, select="config/rate"), path)
    assert SECRET.encode() not in path.read_bytes() and mm.load(path)["config"].rate == 0.5


@pytest.mark.filterwarnings("ignore:register_new_resolver")
def test_a_cached_resolver_is_saved_with_the_value_that_the_program_saw(path):
    counter = itertools.count()
    OmegaConf.register_new_resolver("count", lambda: next(counter), use_cache=True)
    try:
        saved = OmegaConf.create({**TEXT, "run": "${count:}"})
        assert saved.run == 0
        mm.save({"config": saved}, path)
    finally:
        OmegaConf.clear_resolver("count")
    assert mm.load(path)["config"]["run"] == 0


def test_a_broken_interpolation_is_saved_as_it_is(path):
    mm.save({"config": OmegaConf.create({**TEXT, "lost": "${nowhere}"})}, path)
    with pytest.raises(InterpolationKeyError, match="nowhere"):
        _ = mm.load(path)["config"].lost


@pytest.fixture
def calls():
    """The arguments of each call of the resolver `run`."""
    made = []
    register = getattr(OmegaConf, "register_new_resolver", OmegaConf.register_resolver)
    with warnings.catch_warnings(action="ignore"):
        register("run", lambda *args: made.append(args) or 1)
    yield made
    OmegaConf.clear_resolver("run")


STRANGERS = {
    "a": "${run:1}",
    "b": {"c": ["${a}"], "d": "${run:2}"},
    "start": r"\${oc.e",
    "end": "nv:MMSTORE_TEST_TOKEN}",
    "joined": "${oc.decode:${start}${end}}",
}


@pytest.mark.parametrize("hold", [copy.deepcopy, lambda cfg: OmegaConf.merge({"z": 1}, cfg)])
def test_saving_again_calls_no_resolver_that_a_file_gave(tmp_path, path, calls, hold):
    torch.save(OmegaConf.create(STRANGERS), tmp_path / "a.pt")
    loaded = hold(mm.load(tmp_path / "a.pt"))
    mm.save({"whole": loaded, "part": loaded.b, "inside": OmegaConf.create({"x": loaded})}, path)
    assert not calls and SECRET.encode() not in path.read_bytes()
    assert mm.load(path)["whole"].b.c[0] == 1 and calls == [(1,)]


def test_a_resolver_with_a_computed_name_may_read_the_environment(path):
    mm.save(OmegaConf.create({"from": "env", "key": "${oc.${from}:MMSTORE_TEST_TOKEN}"}), path)
    assert SECRET.encode() not in path.read_bytes() and mm.load(path).key == SECRET
