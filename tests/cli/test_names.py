"""`--root`, `--rename` and `--exclude`, and converting to shards."""

import json
import os
import shlex
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

import mmstore as mm
from tests.bits import assert_same
from tests.cli.support import flip

W, B, HEAD = np.arange(6, dtype="f4"), np.arange(2, dtype="f4") + 9, np.arange(3, dtype="f4") + 20
WEIGHTS = {"model.body.w": W, "model.body.b": B, "model.head.w": HEAD}


@pytest.fixture(autouse=True)
def checkpoint(cli):
    mm.save({"state_dict": WEIGHTS, "optimizer": {"m": W + 50}, "epoch": 3}, "a.mms")


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--root state_dict", WEIGHTS),
        ("--root state_dict/model.body", {"w": W, "b": B}),
        ("--root=state_dict/ --rename model.= --exclude 'head.*'", {"body.w": W, "body.b": B}),
        ("--root state_dict --rename 'model.body = net' --select net.w", {"net.w": W}),
        ("--root optimizer --rename =adam.", {"adam.m": W + 50}),
        (
            "--rename state_dict/model.body.= --rename state_dict/model.head.=fc. "
            "--exclude optimizer --exclude epoch",
            {"w": W, "b": B, "fc.w": HEAD},
        ),
    ],
)
def test_diff_finds_equal_what_convert_made_with_the_same_flags(cli, flags, expected):
    files = "a.mms", "o.safetensors"
    assert cli("convert", *files, *shlex.split(flags))[::2] == (0, "")
    assert {k: v.tolist() for k, v in load_file(files[1]).items()} == {
        k: v.tolist() for k, v in expected.items()
    }
    report = cli("diff", *files, "--json", *shlex.split(flags)).json
    assert (report["equal"], report["compared"]) == (True, len(expected))
    assert cli("diff", *files).status == 1


def test_globs_see_the_new_names_and_an_optimizer_stays_wide(cli):
    flags = "--root state_dict/model --dtype head.w=float16 --layout body.w=A4a"
    assert cli("convert", "a.mms", "o.mms", *flags.split()).status == 0
    with mm.open("o.mms") as store:
        assert (store["head.w"].dtype, store["body.w"].desc.layout) == ("float16", "A4a")
    cli("convert", "a.mms", "m.mms", "--root", "optimizer", "--dtype", "float16")
    assert_same(mm.load("m.mms"), {"m": W + 50})


def test_a_damaged_tensor_can_be_left_out_and_is_blamed_under_its_new_name(cli):
    cli("convert", "a.mms", "good.mms", "--root", "state_dict/model")
    flip("a.mms", HEAD)
    result = cli("diff", "a.mms", "good.mms", "--root", "state_dict/model")
    assert result.status == 1 and "a.mms: the checksum does not match for 'head.w'" in result.err
    assert "--exclude" in cli("convert", "a.mms", "o.mms").error
    assert cli("convert", "a.mms", "o.mms", "--exclude", "*head*").status == 0


def test_each_side_of_a_diff_has_its_own_root_and_both_lose_what_is_excluded(cli):
    mm.save({"ema": WEIGHTS | {"decay": 0.9}}, "b.mms")
    flags = "diff", "a.mms", "b.mms", "--root", "state_dict"
    assert "No name is in both. --root and" in cli(*flags).out
    assert cli(*flags, "--other-root", "ema").words[0][:2] == ["+", "decay"]
    assert cli(*flags, "--other-root", "ema", "--exclude", "decay").status == 0
    assert "--exclude ['decoy'] matches nothing" in cli(*flags, "--exclude", "decoy").error
    assert "--other-root of the second" in cli("diff", "a.mms", "b.mms", "--root", "ema").error


def test_two_states_of_one_file_are_renamed_alike(cli):
    with mm.open("a.mms", "r+") as store:
        store.snapshot("old")
        store["state_dict/model.head.w"][0] = 0
    flags = "--at old --root state_dict --rename model.= --json"
    assert [d["name"] for d in cli("diff", "a.mms", *flags.split()).json["differences"]] == [
        "head.w"
    ]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--rename old:new", "is not OLD=NEW"),
        ("--rename a=b,c=d", "once for each prefix"),
        ("--rename epoch=a --rename epoch=b", "gives 'epoch' two names"),
        ("--rename mod=x", "in --rename, no name starts with 'mod'"),
        ("--root model", "--root 'model' names no entry"),
        ("--root ''", "the name is empty"),
        ("--exclude epoch,optimizer", "matches nothing"),
        ("--max-shard-size 1GB", "o.mms is one file"),
    ],
)
def test_a_mistyped_flag_writes_nothing(cli, flags, message):
    assert message in cli("convert", "a.mms", "o.mms", *shlex.split(flags)).error
    assert os.listdir() == ["a.mms"]


def test_shards_are_written_and_written_again(cli):
    os.mkdir("out")
    index = "out/model.safetensors.index.json"
    line = "convert", "a.mms", index, "--root", "state_dict", "--max-shard-size"
    assert "--max-shard-size must be" in cli(*line, "big").error
    assert cli(*line, "24", "--json").json["format"] == "hub"
    places = json.loads(Path(index).read_text())["weight_map"]
    assert_same({name: load_file(f"out/{file}")[name] for name, file in places.items()}, WEIGHTS)
    assert len(set(places.values())) == 2
    assert "already exists" in cli(*line, "1kB").error
    assert cli("convert", index, index, "--max-shard-size", "1 kB", "--force").status == 0
    assert len(os.listdir("out")) == 2
    assert cli("diff", "a.mms", "out", "--root", "state_dict").status == 0


@pytest.mark.parametrize("name", ["model.safetensors.index.json", "model.mms"])
def test_convert_says_that_a_directory_is_missing(cli, name):
    mm.save({"w": np.ones(2)}, "in.mms")
    assert "Make out/ first" in cli("convert", "in.mms", f"out/{name}").error
