"""Every command on compressed files and deltas."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import mmstore as mm
from mmstore.checkpoints import ranks
from tests.bits import assert_same, noise
from tests.cli.support import flip
from tests.formats.optional import symlink
from tests.native.fuzzing import chain, with_coded

WEIGHTS = np.random.default_rng(0).normal(size=(3, 64, 64)).astype("float32")


def version(number):
    """Return a state in which `frozen` never changes, `w` a little, and `own` is no base's."""
    w = WEIGHTS[1].copy()
    w[:number, 0] += 1
    return {"frozen": WEIGHTS[0], "w": w, f"own{number}": WEIGHTS[2, number]}


def files():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def is_whole(path):
    return not Path(path).read_bytes()[12]  # the features that a reader must know


@pytest.fixture(autouse=True)
def deltas(cli):
    """`2.mms` is a delta against `1.mms`, and that against `0.safetensors`."""
    os.mkdir("far")
    mm.save(version(0), "0.safetensors")
    mm.save(version(1), "1.mms", base="0.safetensors")
    mm.save(version(2), "2.mms", base="1.mms")
    mm.save(version(3), "3.safetensors")


def test_convert_compresses_and_expands(cli):
    result = cli("convert", "3.safetensors", "small.mms", "--compress")
    assert "native, compressed, in" in result.out and not result.err
    assert cli("convert", "small.mms", "whole.mms").status == 0
    assert is_whole("whole.mms") and os.path.getsize("small.mms") < os.path.getsize("whole.mms")
    assert_same([mm.load("small.mms"), mm.load("whole.mms")], [version(3)] * 2)


@pytest.mark.parametrize("flag", ["--base", "--new-base"])
def test_convert_makes_a_delta(cli, flag):
    result = cli("convert", "3.safetensors", "3.mms", flag, "2.mms")
    assert "3 tensors as a delta against 2.mms, in" in result.out and not result.err
    assert chain(Path("3.mms").read_bytes())[0]["base"] == {"path": "2.mms"}
    assert_same(mm.load("3.mms"), version(3))
    report = cli("convert", "3.safetensors", "3.mms", flag, "2.mms", "-f", "--json").json
    assert (report["compressed"], report["base"]) == (True, "2.mms")


def test_convert_says_when_a_delta_is_not_what_one_would_expect(cli):
    result = cli("convert", "3.safetensors", "far/3.mms", "--base", "2.mms")
    assert "does not find '../2.mms' by itself, so reading it takes --base" in result.err
    mm.save({"other": noise(9)}, "other.mms")
    result = cli("convert", "3.safetensors", "3.mms", "--base", "other.mms", "--json")
    assert result.json["base"] is None and "needs no base" in result.err


@pytest.mark.parametrize("output", ["whole.mms", "2.mms"])
def test_convert_expands_a_chain(cli, output):
    assert "which needs no base" in cli("convert", "2.mms", output, "-f").out
    os.remove("0.safetensors")
    assert is_whole(output)
    assert_same(mm.load(output), version(2))


def test_the_base_of_a_delta_is_its_own_and_never_the_outputs(cli):
    os.rename("0.safetensors", "far/away.safetensors")
    error = cli("convert", "1.mms", "whole.mms").error
    assert "'0.safetensors'" in error and error.endswith("is missing. Give that as --base\n")
    assert cli("convert", "1.mms", "whole.mms", "--base", "far/away.safetensors").status == 0
    assert is_whole("whole.mms")
    assert_same(mm.load("whole.mms"), version(1))


def test_a_base_that_was_meant_for_the_output_is_refused(cli):
    error = cli("convert", "1.mms", "out.mms", "--base", "3.safetensors").error
    assert "was not saved against 3.safetensors" in error and "use --new-base" in error
    assert "`base`" not in error and not os.path.exists("out.mms")


@pytest.mark.parametrize("given", [[], ["--base", "0.safetensors"]])
def test_convert_gives_a_delta_a_new_base(cli, given):
    assert cli("convert", "1.mms", "1.mms", "-f", *given, "--new-base", "3.safetensors").status == 0
    os.remove("0.safetensors")
    assert cli("info", "1.mms", "--json").json["base"]["path"] == "3.safetensors"
    assert_same(mm.load("2.mms"), version(2))


def test_each_base_of_a_chain_can_be_given(cli):
    os.rename("0.safetensors", "far/away.safetensors")
    assert "--base once for each file down the chain" in cli("convert", "2.mms", "a.mms").error
    given = ["--base", "1.mms", "--base", "far/away.safetensors"]
    assert cli("convert", "2.mms", "a.mms", *given).status == 0
    assert_same(mm.load("a.mms"), version(2))
    error = cli("convert", "3.safetensors", "b.mms", "--base", "1.mms").error
    assert "new base must load by itself" in error and "--base" not in error


def test_a_moved_base_is_read_at_the_recorded_snapshot(cli):
    mm.save(version(0), "store.mms")
    with mm.open("store.mms", "r+") as store:
        store.snapshot("first")
        store["w"] = WEIGHTS[2]
    mm.save(version(1), "delta.mms", base=mm.open("store.mms", at="first"))
    os.rename("store.mms", "far/store.mms")
    assert "at the snapshot 'first'" in cli("info", "delta.mms").out
    assert cli("diff", "delta.mms", "1.mms", "--base", "far/store.mms").status == 2
    given = ["--base", "far/store.mms", "--other-base", "0.safetensors"]
    assert cli("diff", "delta.mms", "1.mms", *given).status == 0


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("3.safetensors a.safetensors --compress", "--compress makes a file in the native format"),
        ("3.safetensors a.npz --base 2.mms", "--base makes a delta in the native format"),
        ("3.safetensors a.mms --base 2.mms --new-base 1.mms", "can have only one"),
        ("3.safetensors a.mms --base 2.mms --base 1.mms", "can have only one"),
        ("3.safetensors a.mms --base nothing.mms", "nothing.mms: No such file"),
        (f"3.safetensors a.mms --base {os.devnull}", "a pipe or a device"),
        ("3.safetensors a.mms --base -", "not standard input"),
        ("1.mms a.mms --base nothing.mms", "its base is missing"),
    ],
)
def test_flags_that_cannot_be_obeyed(cli, arguments, cause):
    before = files()
    assert cause in cli("convert", *arguments.split()).error and files() == before


@pytest.mark.parametrize(
    "arguments",
    [
        "2.mms 1.mms",
        "2.mms 0.safetensors",
        "2.mms hard.safetensors",
        "2.mms far/../0.safetensors --select own2",
        "2.mms 0.safetensors --format native --new-base 3.safetensors",
        "1.mms copy.safetensors --base copy.safetensors",
        "1.mms 0.safetensors --base copy.safetensors",
        "far/1.mms 0.safetensors --select own1",
        "3.safetensors 2.mms --base 2.mms",
        "3.safetensors 1.mms --base 2.mms",
        "3.safetensors 0.safetensors --format native --base 2.mms",
        "1.mms 1.mms --new-base 2.mms",
    ],
)
def test_convert_never_writes_over_a_base(cli, arguments):
    os.link("0.safetensors", "hard.safetensors")
    shutil.copy("0.safetensors", "copy.safetensors")
    mm.save(version(1), "far/1.mms", base="0.safetensors")
    before = files()
    assert "Write to another name" in cli("convert", *arguments.split(), "-f").error
    assert files() == before


@pytest.mark.parametrize(
    ("base", "target"),
    [
        ("far", "far/model.safetensors.index.json"),
        ("a.zarr", "a.zarr"),
        ("a.npz", "a.npz"),
    ],
)
def test_nor_does_the_library_whatever_the_format(cli, base, target):
    mm.save(version(0), target)
    mm.save(version(1), "1.mms", base=base)
    before = files()
    for write in (mm.transfer, lambda delta, to: mm.save(mm.open(delta), to)):
        with pytest.raises(mm.UnsupportedError, match=r"holds a base of 2\.mms"):
            write("2.mms", target)
    assert "holds a base" in cli("convert", "2.mms", target, "-f").error and files() == before


def test_a_directory_that_is_a_base_gains_no_second_model(cli):
    mm.save(version(0), "far/model.safetensors")
    mm.save(version(1), "1.mms", base="far")
    for source in (["1.mms"], ["3.safetensors", "--base", "far"]):
        assert "Write to another name" in cli("convert", *source, "far/model.mms").error
    assert cli("convert", "1.mms", "far/whole.mms").status == cli("verify", "1.mms").status == 0


def test_info_shows_the_base_and_the_stored_sizes(cli):
    report, data = cli("info", "2.mms", "--json").json, Path("2.mms").read_bytes()
    assert (report["bytes"], report["stored_bytes"]) == (2 * 16384 + 256, len(data))
    found = [os.path.realpath(name) for name in ("1.mms", "0.safetensors")]
    assert report["base"] == {"path": "1.mms", "at": None, "chain": found, "error": None}
    assert [tensor["base"] for tensor in report["tensors"]] == ["frozen", "w", None]
    stored = [length for _, length, _ in chain(data)[0]["extents"].values()]
    assert [tensor["stored_bytes"] for tensor in report["tensors"]] == stored
    result = cli("info", "2.mms")
    assert "a delta in a file of" in result.out and "base: '1.mms', found at" in result.out
    assert " ".join(result.words[4]) == "frozen (64, 64) float32 C 16.4 kB 9 B needs the base"
    mm.save(version(0), "small.mms", compress=True)
    assert cli("info", "small.mms", "--json").json["base"] is None
    assert "compressed in a file of" in cli("info", "small.mms").out


def test_info_opens_a_zarr_base_of_a_type_that_numpy_lacks():
    state = {"w": noise((64, 64), "bfloat16")}
    mm.save(state, "a.zarr")
    mm.save(state, "delta.mms", base="a.zarr")
    command = [sys.executable, "-m", "mmstore", "info", "delta.mms", "--json"]
    assert json.loads(subprocess.check_output(command))["base"]["error"] is None


def test_without_its_base_a_delta_is_listed_and_nothing_calls_it_fine(cli):
    os.rename("0.safetensors", "far/0.safetensors")
    result = cli("info", "1.mms")
    assert result.status == 0 and "not at hand" in result.out and "own1" in result.out
    assert "is missing" in cli("info", "2.mms", "--json").json["base"]["error"]
    for command in (["verify"], ["show"], ["diff", "1.mms"]):
        assert cli(*command, "1.mms").error.endswith("is missing. Give that as --base\n")
        assert cli(*command, "1.mms", "--base", "far/0.safetensors").status == 0
        error = cli(*command, "1.mms", "--base", "3.safetensors").error
        assert "its 'w' has other values" in error and "as --base" in error
    assert cli("show", "1.mms", "own1").status == 0


def test_a_delta_against_memory_takes_a_file_with_those_values(cli):
    mm.save(version(1), "delta.mms", base=version(0))
    assert "base: a network in memory" in cli("info", "delta.mms").out
    assert "Give a file with that network's values as --base" in cli("verify", "delta.mms").error
    assert cli("verify", "delta.mms", "3.safetensors", "--base", "0.safetensors").status == 0


@pytest.mark.parametrize("path", ["\x1b[2J\u202e\nok: fine", "a\0b", "x" * 4000, "a/" * 10**5])
def test_a_recorded_path_is_shown_safely(cli, path):
    data = Path("1.mms").read_bytes()
    Path("1.mms").write_bytes(with_coded(data, chain(data)[0] | {"base": {"path": path}}))
    listed = cli("info", "1.mms")
    for text in (listed.out, cli("verify", "1.mms").error, cli("convert", "1.mms", "a.mms").error):
        assert text.replace("\n", "").isprintable() and "\nok" not in text and len(text) < 5000
    assert listed.status == 0 and cli("info", "1.mms", "--json").json["base"]["path"] == path


def test_damage_in_a_delta_is_found_with_or_without_its_base(cli):
    assert cli("verify", "1.mms").out == "ok: 1.mms: 3 tensors verified\n"
    data = bytearray(Path("1.mms").read_bytes())
    data[chain(data)[0]["extents"]["1"][0] + 12] ^= 1
    Path("1.mms").write_bytes(data)
    for command in (["show"], ["diff", "3.safetensors"], ["convert", "--format", "npz"]):
        error = cli(*command, "1.mms", *["a.npz"] * (command[0] == "convert")).error
        assert "does not match for 'w'" in error and "mmstore.load" not in error
    assert cli("convert", "1.mms", "a.mms", "--exclude", "w").status == 0
    result = cli("verify", "2.mms", "--json")
    assert result.status == 1 and "1.mms: the checksum" in result.json["unreadable"]["w"]
    os.remove("0.safetensors")
    result = cli("verify", "1.mms", "--json")
    assert (result.status, result.json["damaged"], result.json["verified"]) == (1, ["w"], 1)


def test_verify_blames_a_damaged_base(cli):
    mm.save(version(0), "0.mms")
    mm.save(version(1), "1.mms", base="0.mms")
    flip("0.mms", WEIGHTS[0])
    result = cli("verify", "1.mms")
    assert result.status == 1 and "0.mms: the checksum does not match for 'frozen'" in result.out
    os.truncate("0.mms", 9000)
    assert cli("verify", "1.mms").status == 1
    assert "not at hand" in cli("info", "1.mms").out


def test_verify_decodes_what_has_the_right_checksum(cli):
    data = Path("1.mms").read_bytes()
    Path("1.mms").write_bytes(with_coded(data, chain(data)[0], {2: b"\0short"}))
    result = cli("verify", "1.mms", "--json")
    assert (result.status, result.json["damaged"]) == (1, ["own1"])


def test_compact_has_nothing_to_do(cli):
    assert "no free space" in cli("compact", "1.mms").error


def test_a_delta_goes_through_a_pipe():
    command = [sys.executable, "-m", "mmstore", "convert", "--base", "0.safetensors"]
    delta = subprocess.check_output([*command, "3.safetensors", "-"])
    assert len(delta) < 10_000
    subprocess.run([*command, "-", "whole.mms"], input=delta, check=True)
    assert is_whole("whole.mms")
    assert_same(mm.load("whole.mms"), version(3))


@pytest.mark.parametrize("part", [None, "shards"])
def test_a_run_has_its_shared_bases_listed_kept_and_verified(cli, monkeypatch, part):
    if part:
        pytest.importorskip("torch")
    monkeypatch.setattr(ranks, "own_part", lambda *_: part)
    run = mm.Checkpoints("run", incremental=True, keep=3)
    for step in (1, 2, 3):
        run.save(step, version(step))
    (base,) = Path("run").glob("base-*")
    report = cli("info", "run", "--json").json
    assert report["bases"] == [
        {"file": str(base), "bytes": base.stat().st_size, "steps": [1, 2, 3]}
    ]
    assert report["bytes"] == sum([path.stat().st_size for path in Path("run").rglob("*.mms")])
    assert cli("info", "run").words[-1][::3] == [base.name, "1,"]
    assert cli("verify", "run")[::2] == (0, "")
    assert "--base is for one file" in cli("verify", "run", "--base", base).error
    assert "holds a base" in cli("convert", report["steps"][0]["file"], base, "-f").error
    symlink(base, base.rename("elsewhere.mms").absolute())
    assert cli("verify", "run")[::2] == (0, "")
    Path("elsewhere.mms").replace(base)
    flip(base, WEIGHTS[0])
    assert cli("verify", "run", "--json").json["damaged_steps"] == [1, 2, 3]
    mm.save({**version(1), "w": WEIGHTS[2]}, base, attrs={"mmstore.base": base.name})
    result = cli("verify", "run")
    assert result.status == 1 and "Pass" not in result.out
    base.unlink()
    assert cli("verify", "run").status == 1 and "is missing" in cli("info", "run").out
