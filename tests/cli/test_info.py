"""`info`, and what all commands share: arguments, errors and text from files."""

import io
import os
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

import mmstore as mm
from mmstore.cli import _info

HOSTILE = "[red]:smile:\x1b]0;x\x07\x9b2J\u202e\u2028\n\r\x7f名"
SPELLED = r"[red]:smile:\x1b]0;x\x07\x9b2J\u202e\u2028\n\r\x7f名"


@pytest.fixture
def run(cli):
    weight = np.ones((4, 20, 1, 1), "float32")
    state = {"net": {"w": weight, "again": weight, "opt": {"betas": (0.9, 0.99)}}, "step": 7}
    mm.save(state, "run.mms", layouts={"net/w": "nChw16c"}, attrs={"loss": float("nan")})
    with mm.open("run.mms", "r+") as store:
        store.snapshot("best")
        store["extra"] = np.zeros(3, "int8")


def test_the_tree_has_tensors_ties_values_attributes_and_snapshots(cli, run):
    status, out, err = cli("info", "run.mms")
    assert (status, err) == (0, "")
    assert out == (
        "run.mms: native, 3 tensors, 83 elements, 515 B\n"
        "\n"
        "name         shape          dtype    layout    size\n"
        "net/\n"
        "├─ w         (4, 20, 1, 1)  float32  nChw16c  512 B\n"
        "├─ again     (4, 20, 1, 1)  float32  nChw16c  512 B  tied to net/w\n"
        "└─ opt/\n"
        "   └─ betas  = (0.9, 0.99)\n"
        "step         = 7\n"
        "extra        (3,)           int8     C          3 B\n"
        "\n"
        "attributes\n"
        "  loss  = nan\n"
        "\n"
        "snapshots, oldest first\n"
        "  best\n"
    )


def test_json_of_a_selected_part_of_a_snapshot(cli, run):
    tensor = {"shape": [4, 20, 1, 1], "dtype": "float32", "layout": "nChw16c", "role": None}
    tensor |= {"bytes": 512, "attrs": {}}
    assert cli("info", "--json", "run.mms", "--at", "best", "--select", "net").json == {
        "file": "run.mms",
        "format": "native",
        "at": "best",
        "bytes": 512,
        "tensors": [
            {"name": "net/w", **tensor, "tied_to": None},
            {"name": "net/again", **tensor, "tied_to": "net/w"},
        ],
        "values": {"net/opt/betas": [0.9, 0.99]},
        "attrs": {"loss": "NaN"},
        "snapshots": ["best"],
    }


def test_a_saved_network_shows_its_roles(cli):
    lines = cli("info", Path(__file__).parents[1] / "data/version-1/network.mms").words
    assert {"param", "aux", "optimizer"} <= {word for line in lines[3:] for word in line}


def test_every_kind_of_value_is_strict_json(cli):
    values = {1: -np.inf, "1": 2j, "b": b"\xff", "big": 1 << 20_000, "s": {3}, "t": "\ud800"}
    mm.save(values | {"d": np.dtype("f2"), "n": np.float32(0.5), "e": {}}, "a.mms")
    assert cli("info", "a.mms", "--json").json["values"] == {
        "1": "-Infinity",
        "1~2": "2j",
        "b": r"b'\xff'",
        "big": hex(1 << 20_000),
        "s": "{3}",
        "t": r"\ud800",
        "d": "float16",
        "n": 0.5,
        "e": {},
    }
    assert cli("info", "a.mms").status == cli("diff", "a.mms", "a.mms").status == 0


@pytest.mark.parametrize("value", [{}, [], None, 3, np.zeros((0, 2)), {"": np.ones(1), "/": 1}])
def test_files_with_next_to_nothing_in_them(cli, value):
    mm.save(value, "a.mms")
    for command in (["info"], ["show"], ["verify"], ["diff", "a.mms"], ["compact"]):
        status, out, err = cli(*command, "a.mms")
        assert (status, err) == (0, "") and out
        assert cli(*command, "a.mms", "--json").json


@pytest.mark.parametrize("encoding", ["utf-8", "ascii", "latin-1"])
def test_what_a_file_says_stays_text(cli, monkeypatch, encoding):
    for name, value in (("a.mms", 1.0), ("b.mms", 2.0)):
        tensors = {HOSTILE: {"x": np.arange(9) * value, "v": HOSTILE * int(value)}}
        mm.save(tensors, name, attrs={HOSTILE: HOSTILE + "\udc80"})
    with mm.open("a.mms", "r+") as store:
        store.snapshot(HOSTILE)
        store[f"{HOSTILE}/x"].attrs[HOSTILE] = HOSTILE
    for command in (
        ["info", "a.mms"],
        ["show", "a.mms"],
        ["diff", "a.mms", "b.mms"],
        ["convert", "a.mms", "c.mms"],
        ["info", HOSTILE + "\udcff"],
    ):
        stream = io.TextIOWrapper(io.BytesIO(), encoding, write_through=True)
        with monkeypatch.context() as patch:
            patch.setattr(sys, "stdout", stream)
            patch.setattr(sys, "stderr", stream)
            cli(*command)
        text = stream.buffer.getvalue().decode(encoding)
        assert text.replace(os.linesep, "").isprintable() and "Error" not in text
        if command[0] != "convert":  # which quotes its labels
            assert SPELLED.encode(encoding, "backslashreplace").decode() in text
    assert cli("info", "a.mms", "--json").json["snapshots"] == [HOSTILE]


def test_foreign_formats_are_named(cli):
    save_file({"w": np.ones(2)}, "a.bin", metadata={"k": "v"})
    np.save("b.npy", np.ones((2, 3), ">i2", order="F"))
    report = cli("info", "a.bin", "--json").json
    assert (report["format"], report["attrs"]) == ("safetensors", {"k": "v"})
    words = cli("info", "b.npy").words
    assert words[0][1] == "npy," and words[-1][3:6] == ["int16", "(big-endian)", "ba"]


def test_a_file_of_several_saves_says_so(cli):
    with open("two.mms", "wb") as file:
        mm.save({"a": np.ones(1)}, file)
        mm.save({"b": np.ones(1)}, file)
    status, _, err = cli("info", "two.mms")
    assert status == 0 and err.startswith("mmstore: warning: two.mms holds several saves")
    mm.save({"a": np.ones(1)}, "one.mms")
    for arguments in (("diff", "one.mms", "two.mms"), ("verify", "two.mms")):
        status, out, err = cli(*arguments)
        assert (status, out) == (2, "") and "several saves" in err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("info", "required: FILE"),
        ("frob", "invalid choice"),
        ("info run.mms --js", "unrecognized arguments: --js"),
        ("info none.mms", "none.mms: No such file"),
        ("info .", "is a directory"),
        ("info raw.bin", "If it is raw bytes"),
        ("verify page.mms", "HTML"),
        ("info run.mms --at worst", "no snapshot 'worst'; it has 'best'"),
        ("show run.mms net/v", "did you mean 'net/w'"),
        ("show run.mms --bins 0", "from 1 to"),
        ("diff run.mms", "needs a second file"),
        ("diff - -", "only once"),
        ("diff run.mms run.mms --rtol nan", "finite number"),
        ("diff run.mms run.mms --select zzz", "nothing is called 'zzz'"),
        ("convert run.mms o.mms --dtype int8", "not a floating type"),
        ("convert run.mms o.mms --layout nhwc", "GLOB=TAG"),
        ("convert run.mms o.mms --layout extra=nhwc", "'extra'"),
        ("convert run.mms o.mms --select net --select zzz", "nothing is called 'zzz'"),
        ("convert run.mms o.pt", "give --format"),
        ("convert run.mms - --json", "cannot share"),
        ("convert run.mms no/o.mms", "no/o.mms: No such file"),
        ("compact -", "regular file"),
    ],
)
def test_what_cannot_run_says_why_in_one_line(cli, run, arguments, message):
    Path("raw.bin").write_bytes(bytes(range(1, 200)))
    Path("page.mms").write_text("<html>404</html>")
    assert message in cli(*arguments.split()).error
    assert not list(Path().glob("o.*"))


@pytest.mark.parametrize(
    ("error", "status", "message"),
    [(KeyboardInterrupt(), 130, "interrupted"), (KeyError("a\nb"), 2, r"KeyError: 'a\nb'")],
)
def test_no_failure_looks_like_an_answer(cli, monkeypatch, error, status, message):
    def fail(_):
        raise error

    monkeypatch.setattr(_info, "run", fail)
    assert cli("info", "a") == (status, "", f"mmstore: error: {message}\n")


@pytest.mark.parametrize("command", ["", "info", "show", "verify", "diff", "convert", "compact"])
def test_help_mentions_only_what_the_manual_has(cli, command):
    status, out, _ = cli(*command.split(), "--help")
    manual = (Path(__file__).parents[2] / "docs/cli.md").read_text()
    flags = {word.strip("[],") for word in out.split() if word.strip("[").startswith("--")}
    assert status == 0 and flags and [flag for flag in flags if flag not in manual] == []


def test_json_keeps_keys_that_are_the_same_text(cli):
    mm.save({}, "a.mms", attrs={"table": {1: "number", "1": "text"}})
    assert cli("info", "a.mms", "--json").json["attrs"] == {"table": {"1": "number", "1~2": "text"}}


def test_directories_have_the_formats_that_the_manual_names(cli, tmp_path):
    (tmp_path / "model").mkdir()
    mm.save({"w": np.ones(2)}, "model/model.safetensors")
    sharded = Path(__file__).parents[1] / "data/sharded-1/checkpoint"
    names = [cli("info", folder, "--json").json["format"] for folder in ("model", sharded)]
    assert names == ["hub", "sharded"]


def test_a_directory_of_no_known_format_is_explained_as_the_library_does(cli):
    Path("__0_0.distcp").touch()
    assert "has no .metadata" in cli("info", ".").error
