"""An entry that cannot be read is marked by every command, and stops only what asks for it."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

import mmstore as mm
from tests.formats.optional import torch

GOOD = {"w": np.arange(3, dtype="f4")}


class Vocabulary:
    pass


def unknown_class():
    torch.save({"w": torch.arange(3.0), "odd": [1, Vocabulary()]}, "a.pt")
    return "a.pt", "Vocabulary"


def unknown_dtype():
    save_file(GOOD | {"odd": np.zeros(4, "i2")}, path := "a.safetensors")
    Path(path).write_bytes(Path(path).read_bytes().replace(b'"I16"', b'"Q16"'))
    return path, "Q16"


def stale_index():
    save_file(GOOD, shard := "model-00001-of-00001.safetensors")
    index = {"weight_map": {"w": shard, "odd": shard}}
    Path(path := "model.safetensors.index.json").write_text(json.dumps(index))
    return path, "does not have it"


@pytest.fixture(params=[unknown_class, unknown_dtype, stale_index])
def odd(request, cli):
    return request.param()


def test_info_and_show_mark_it(cli, odd):
    file, cause = odd
    for command in ("info", "show"):
        result, report = cli(command, file), cli(command, file, "--json").json
        assert result.status == 0 and cause in result.out and "float32" in result.out
        assert list(report["unreadable"]) == ["odd"] and cause in report["unreadable"]["odd"]
        assert [t["name"] for t in report["tensors"] if t["shape"]] == ["w"]
    assert "1 tensor, 3 elements, 12 B, 1 unreadable\n" in cli("info", file).out
    assert cause in cli("show", file, "odd").error
    assert "unreadable" not in cli("show", file, "w").out + cli("info", file, "--select", "w").out


def test_verify_does_not_vouch_for_it(cli, odd):
    file, cause = odd
    result, report = cli("verify", file), cli("verify", file, "--json").json
    is_stale = file.endswith(".json")
    assert (result.status, report["damaged"]) == (is_stale, ["odd"] * is_stale)
    assert cause in result.out and "ok:" not in result.out
    assert list(report["unreadable"]) == ["odd"] and "odd" not in report["unchecked"]


def test_diff_does_not_call_it_equal(cli, odd):
    file, cause = odd
    result = cli("diff", file, file)
    assert result.status == 1 and cause in result.out and "equal in part" in result.out
    mm.save(GOOD | {"odd": np.zeros(1, "u1")}, "b.mms")
    (difference,) = cli("diff", "b.mms", file, "--json").json["differences"]
    assert (difference["name"], difference["kind"]) == ("odd", "unreadable")
    assert cli("diff", file, "b.mms", "--exclude", "odd").status == 0


@pytest.mark.parametrize("flag", ["--exclude=odd", "--select=w"])
def test_convert_drops_it_only_when_told_to(cli, odd, flag):
    file, cause = odd
    error = cli("convert", file, "o.mms").error
    assert cause in error and "--exclude" in error and not os.path.exists("o.mms")
    assert cause in cli("convert", file, "o.mms", "--select", "odd", "--select", "w").error
    assert cli("convert", file, "o.mms", flag).status == 0
    assert {k: v.tolist() for k, v in mm.load("o.mms").items()} == {"w": [0, 1, 2]}
