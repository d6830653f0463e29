"""`info --json` shows every value in a file, so that it can be searched for a secret."""

import collections
import pathlib

import numpy as np
import pytest

import mmstore as mm
from tests.formats.optional import optional, torch

HUGE = 7**9000
omegaconf = optional("omegaconf")


def with_metadata(text):
    value = collections.OrderedDict()
    value._metadata = {"": {"note": text}}
    return value


def test_recipes_are_shown(cli):
    @mm.register(name="info.Client")
    class Client(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.token, self.inner = "secret-recipe", torch.nn.Linear(1, 1)

    mm.save({"model": Client()}, "a.mms")
    recipe = cli("info", "a.mms", "--json").json["structure"]["model"]["<recipe>"]
    assert recipe["modules"][""]["attrs"]["token"] == "secret-recipe"


@pytest.mark.parametrize("suffix", ["mms", "safetensors", "npz", "zarr"])
def test_every_place_that_holds_a_value_is_shown(cli, suffix):
    state = {
        "w": np.ones(1),
        "dict": with_metadata("secret-metadata"),
        "mixed": [b"secret-bytes", {"secret-set"}, pathlib.Path("secret-path"), {"secret-key": {}}],
    }
    attrs = {"plain": "secret-attr", "deep": [with_metadata("secret-deep")]}
    mm.save(state, f"a.{suffix}", attrs=attrs)
    result = cli("info", f"a.{suffix}", "--json")
    assert result.json["attrs"]["plain"] == "secret-attr"
    for place in ("metadata", "bytes", "set", "path", "key", "deep"):
        assert f"secret-{place}" in result.out


def test_snapshots_and_the_attributes_of_tensors_are_shown(cli):
    with mm.open("a.mms", "w") as store:
        store["w"] = np.ones(1)
        store["w"].attrs["note"] = "secret-old"
        store.snapshot("old")
        store["w"].attrs["note"] = "new"
    report = cli("info", "a.mms", "--json").json
    assert report["tensors"][0]["attrs"] == {"note": "new"}
    assert report["in_snapshots"]["old"]["tensors"][0]["attrs"] == {"note": "secret-old"}
    for flags in (["--select", "w"], ["--at", "old"]):
        assert "in_snapshots" not in cli("info", "a.mms", "--json", *flags).json


def test_what_load_drops_from_a_pickle_is_shown(cli):
    tensor, weight, ordered = torch.ones(1), torch.nn.Parameter(torch.ones(1)), with_metadata("")
    tensor.note, weight.note, ordered.note = "secret-tensor", ["secret-weight"], "secret-dict"
    config = omegaconf.OmegaConf.create({"token": "secret-parent", "model": {"width": 3}})
    torch.save([tensor, weight, ordered, config.model], "a.pt")
    left_out = cli("info", "a.pt", "--json").json["left_out"]
    assert {"secret-tensor", "secret-weight", "secret-dict", "secret-parent"} <= set(left_out)


def test_any_value_is_strict_json(cli):
    values = [HUGE, float("nan"), b"\xff", "\ud800", 1j, {HUGE}, {HUGE: 1, (HUGE,): 2, None: 3}]
    mm.save({"values": values[:-1]}, "a.mms", attrs={"all": values})
    mm.save(values[-1], "b.mms")
    report = cli("info", "a.mms", "--json").json
    assert report["attrs"]["all"][:5] == [hex(HUGE), "NaN", r"b'\xff'", r"\ud800", "1j"]
    assert report["structure"]["values"] == report["attrs"]["all"][:-1]
    assert hex(HUGE) in report["attrs"]["all"][5]
    keys = list(cli("info", "b.mms", "--json").json["structure"])
    assert keys[0] == hex(HUGE) and hex(HUGE) in keys[1] and keys[2] == "None"
