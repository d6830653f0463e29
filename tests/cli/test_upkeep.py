"""`verify` and `compact`."""

import os
import shutil

import numpy as np
import pytest

import mmstore as mm
from mmstore.native import verify
from tests.bits import assert_same, noise
from tests.cli.support import flip

OLD, NEW, OTHER = (noise(50_000, seed=seed) for seed in range(3))


@pytest.fixture(autouse=True)
def store(cli):
    with mm.open("a.mms", "w") as store:
        store.update(x=OLD, y=OTHER)
        store.snapshot("best")
        store["x"] = NEW


def killed_while_writing():
    with mm.open("a.mms", "r+") as store:
        store["x"][0] = 1
        shutil.copy("a.mms", "killed.mms")


def test_a_sound_file(cli):
    assert cli("verify", "a.mms") == (0, "ok: a.mms: 2 tensors verified, 1 snapshot checked\n", "")


@pytest.mark.parametrize(
    ("values", "damaged", "verified"),
    [(NEW, ["x"], 1), (OLD, ["x@best"], 2), (OTHER[-4:], ["y", "y@best"], 1)],
    ids=["now", "snapshot", "both"],
)
def test_damage_is_named(cli, values, damaged, verified):
    flip("a.mms", values)
    result = cli("verify", "a.mms", "--json")
    assert (result.status, result.json["ok"]) == (1, False)
    assert (result.json["damaged"], result.json["verified"]) == (damaged, verified)
    assert cli("verify", "a.mms").words[:-1] == [["damaged", name] for name in damaged]
    assert cli("verify", "a.mms", "--at", "best").status == (values is not NEW)


@pytest.mark.parametrize("where", [0, 1_500_000, 2_999_990])
def test_damage_is_found_in_any_stretch(cli, monkeypatch, where):
    monkeypatch.setattr(verify, "_STRETCH", 5_000_000)
    mm.save(values := noise(3_000_000), "b.mms", sync=False)
    flip("b.mms", values[where : where + 8])
    assert cli("verify", "b.mms").status == 1


def test_a_file_cut_short_is_damaged_and_a_missing_one_is_an_error(cli):
    os.truncate("a.mms", 100_000)
    result = cli("verify", "a.mms", "--json")
    assert result.status == 1 and "cut short" in result.json["error"]
    assert cli("verify", "a.mms").out.startswith("damaged: a.mms: the file is cut short")
    assert "No such file" in cli("verify", "b.mms").error


def test_a_damaged_root_slot_is_mentioned_and_compact_mends_it(cli):
    with open("a.mms", "r+b") as file:
        file.seek(4096 + 20)
        file.write(b"\xff" * 8)
    status, _, err = cli("verify", "a.mms")
    assert status == 0 and "root slots is damaged" in err
    assert cli("compact", "a.mms").status == 0
    assert cli("verify", "a.mms").err == ""


def test_a_format_without_checksums_is_not_called_verified(cli):
    np.save("b.npy", NEW)
    status, out, _ = cli("verify", "b.npy")
    assert status == 0 and out.startswith("not verified: b.npy: 1 tensor with no checksum")
    report = cli("verify", "b.npy", "--json").json
    assert (report["verified"], report["unchecked"]) == (0, ["tensor"])
    os.truncate("b.npy", 1000)
    assert cli("verify", "b.npy").status == 1


def test_a_foreign_checksum_is_checked(cli):
    np.savez("b.npz", x=NEW, y=OTHER)
    assert cli("verify", "b.npz").out == "ok: b.npz: 2 tensors verified\n"
    flip("b.npz", OTHER[-4:])
    assert cli("verify", "b.npz", "--json").json["damaged"] == ["y"]
    assert "does not match for 'y'" in cli("convert", "b.npz", "o.mms").error


def test_unsealed_tensors_are_named_by_all_that_read_them(cli):
    killed_while_writing()
    result = cli("verify", "killed.mms")
    assert result.status == 0 and result.words[0] == ["unsealed", "x"]
    assert result.words[1][:2] == ["partly", "verified:"]
    for command in (["show"], ["convert", "o.mms"], ["compact"]):
        status, _, err = cli(command[0], "killed.mms", *command[1:])
        assert status == 0 and "'x'" in err and "unsealed" in err


def test_compact_frees_space_and_keeps_snapshots(cli):
    with mm.open("a.mms", "r+") as store:
        store.update(junk=noise(1_000_000))
        store["last"] = noise(500_000)
        del store["junk"]
    state, before = mm.load("a.mms"), os.path.getsize("a.mms")
    report = cli("compact", "a.mms", "--json").json
    assert (report["bytes_before"], report["bytes_after"]) == (before, os.path.getsize("a.mms"))
    assert report["bytes_after"] < before - 3_900_000
    assert_same(mm.load("a.mms"), state)
    assert_same(mm.load("a.mms", at="best"), {"x": OLD, "y": OTHER})


def test_compact_refuses_a_foreign_file_and_one_with_a_writer(cli):
    np.save("b.npy", NEW)
    assert "only native files" in cli("compact", "b.npy").error
    with mm.open("a.mms", "r+"):
        assert "writ" in cli("compact", "a.mms").error
