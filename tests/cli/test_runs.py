"""`info` and `verify` on several files, and on the directory of a `Checkpoints`."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

import mmstore as mm
from mmstore.checkpoints import trainer as trainer_folder
from mmstore.checkpoints.catalog import Catalog, CheckpointInfo
from mmstore.checkpoints.folders import LocalFolder
from mmstore.cli import _verify
from mmstore.contents.encoder import encode_attrs
from mmstore.contents.tree import MappingNode, TensorRef
from mmstore.formats.sharded import index
from mmstore.formats.sharded.per_rank import per_rank
from mmstore.tensor.arrays import item_of
from tests.checkpoints.support import DAMAGE, damage, file_of, filled, state_at
from tests.cli.support import flip

DATA = Path(__file__).parents[1] / "data"
LOSSES = {10: 0.5, 20: 0.25, 30: 0.75}


def lines(result):
    return [json.loads(line) for line in result.out.splitlines()]


def states(report):
    return {step["step"]: step["state"] for step in report["steps"]}


@pytest.fixture
def files(cli):
    for name in "abc":
        mm.save({"w": np.arange(9.0) + ord(name)}, f"{name}.mms")
    flip("b.mms", np.arange(9.0) + ord("b"))


@pytest.mark.parametrize("command", ["info", "verify"])
def test_each_of_several_files_gets_the_answer_that_it_gets_alone(cli, files, command):
    names = ["c.mms", "b.mms", "a.mms"]
    result = cli(command, names[0], "--json", *names[1:])
    assert lines(result) == [cli(command, name, "--json").json for name in names]
    assert result.status == (command == "verify")
    apart = "\n" * (command == "info")
    assert cli(command, *names).out == apart.join(cli(command, name).out for name in names)


@pytest.mark.parametrize("command", ["info", "verify"])
def test_a_file_that_cannot_be_read_does_not_stop_the_rest(cli, files, command):
    Path("page.mms").write_text("<html>")
    result = cli(command, "missing.mms", "b.mms", "page.mms", "a.mms", "--json")
    assert (result.status, [line["file"] for line in lines(result)]) == (2, ["b.mms", "a.mms"])
    first, second = result.err.splitlines()
    assert "missing.mms: No such file" in first and "page.mms is an HTML" in second
    assert "only once" in cli(command, "-", "a.mms", "-").error


@pytest.mark.parametrize("directory", ["run", "memory://tests/cli/run"])
def test_info_lists_a_run(cli, directory):
    filled(directory, LOSSES, best="loss", mode="max").save(40, state_at(40))
    report = cli("info", directory, "--json").json
    assert [report[key] for key in ("latest", "best_step", "best", "mode")] == [
        *(40, 30, "loss", "max")
    ]
    assert [step["metrics"].get("loss") for step in report["steps"]] == [*LOSSES.values(), None]
    for step in report["steps"]:
        assert mm.load(step["file"])["step"] == step["step"] and 20_000 < step["bytes"] < 40_000
    *_, best, latest = cli("info", directory).words
    assert (best[0], best[4:], latest[4:]) == ("30", ["0.75", "best", "(max", "loss)"], ["latest"])
    assert cli("verify", directory).out.endswith(f"ok: {directory}: 4 steps verified\n")


def test_the_latest_of_a_run_that_went_back_is_not_the_highest(cli):
    filled("run", [10, 30, 20])
    report = cli("info", "run", "--json").json
    assert (list(states(report)), report["latest"], report["best"]) == ([10, 30, 20], 20, None)


def test_stored_runs_are_listed(cli):
    report = cli("info", DATA / "best-1/run", "--json").json
    assert (report["latest"], report["best_step"], report["best"]) == (2, 1, "accuracy")
    report = cli("verify", DATA / "exports-1/run", "--json").json
    assert (report["ok"], report["latest"], report["best_step"]) == (True, 20, None)


def test_the_fingerprint_of_a_released_checkpoint_is_the_same():
    """A directory of ranks names by it the file that it replaces."""
    newest, _ = Catalog(LocalFolder(str(DATA / "exports-1/run"))).scan()
    assert newest.fingerprint == "b947f9c38d4e975c"


@pytest.mark.parametrize("kind", DAMAGE)
def test_verify_names_the_damaged_step_and_changes_nothing(cli, kind):
    def listing():
        paths = [Path("run"), *Path("run").iterdir()]
        return {path: (path.stat().st_ctime_ns, path.stat().st_size) for path in paths}

    filled("run", LOSSES, best="loss")
    damage("run", 30, kind)
    Path("run/.mmstore-0123456789abcdef.tmp").write_text("left by a killed save")
    before = listing()
    result = cli("verify", "run", "--json")
    assert (result.status, result.json["damaged_steps"], result.json["latest"]) == (1, [30], 20)
    assert states(result.json) == {10: "saved", 20: "saved", 30: "damaged"}
    text = cli("verify", "run").out
    assert "step-000000000030.mms" in text
    assert text.endswith("2 steps verified, 1 damaged (30). A run resumes from step 20\n")
    assert cli("info", "run").status == 0 and listing() == before


def save_ranks(step):
    """Save a step as two ranks do whose running statistics differ, and return their files."""
    directory, names = f"run/step-{step:012}", ["running_mean", "1/running_mean"]
    held = [{f"{name}@0": item_of(np.arange(4.0) + rank)} for rank, name in enumerate(names)]
    own = per_rank([([rank], TensorRef(name)) for rank, name in enumerate(names)])
    saved = index.Index(
        [index.write_rank(directory, rank, items) for rank, items in enumerate(held)],
        [(index.Slice(rank, (0,), (4,)),) for rank in range(2)],
        {name: index.Entry("float64", (4,), rank) for rank, name in enumerate(names)},
        MappingNode("dict", [("running_mean", own)]),
        encode_attrs(CheckpointInfo(step, 0, {"loss": 1.0}).attrs()),
    )
    index.commit(directory, saved)
    return sorted(Path(directory).glob("rank-*"))


def test_the_values_of_every_rank_are_verified(cli):
    ranks = {step: save_ranks(step) for step in (1, 2, 3, 4)}
    assert cli("verify", "run")[::2] == (0, "")
    flip(ranks[2][1], np.arange(4.0) + 1)
    ranks[3][1].unlink()
    os.remove("run/step-000000000004/index.mmsi")
    report = cli("info", "run", "--json").json
    assert states(report) == {1: "saved", 2: "saved", 3: "damaged", 4: "unfinished"}
    first = report["steps"][0]
    assert (first["ranks"], first["bytes"]) == (2, sum(map(os.path.getsize, ranks[1])))
    report = cli("verify", "run", "--json").json
    assert (report["damaged_steps"], report["latest"]) == ([2, 3], 1)
    assert f"skipped: run{os.sep}step-000000000004: unfinished" in cli("verify", "run").out
    assert cli("verify", "run/step-000000000002", "--json").json["damaged"] == ["1/running_mean"]


@pytest.mark.parametrize("sharded", [False, True])
@pytest.mark.parametrize(("keep", "expected"), [(2, {1: "removed", 2: "saved"}), (1, {3: "saved"})])
def test_a_step_that_the_trainer_prunes_meanwhile_is_no_damage(
    cli, monkeypatch, keep, expected, sharded
):
    filled("run", [2] if sharded else [1, 2])
    if sharded:
        save_ranks(1)
    trainer, check = mm.Checkpoints("run", keep=keep), _verify._check
    trainer.load()

    def after_a_save(*arguments):
        if trainer.latest == 2:
            trainer.save(3, state_at(3))
        return check(*arguments)

    monkeypatch.setattr(_verify, "_check", after_a_save)
    result = cli("verify", "run", "--json")
    assert (result.status, states(result.json)) == (0, expected)


def test_what_is_no_checkpoint_is_named_and_not_counted(cli):
    filled("run", [1])
    shutil.copy(file_of("run", 1), file_of("run", 2))
    mm.save(state_at(1), "run/model.safetensors")
    result = cli("verify", "run", "--json")
    assert (states(result.json), result.json["latest"]) == ({1: "saved", 2: "foreign"}, 1)
    assert result.status == 0 and "also has files of format 'hub'" in result.err
    os.remove("run/model.safetensors")
    assert "--select is for one file" in cli("info", "run", "--select", "w").error
    assert "is a Checkpoints directory" in cli("show", "run").error
    os.remove(file_of("run", 1))
    assert "run has no checkpoint" in cli("verify", "run").error
    assert "No such file" in cli("verify", "nothing").error and os.listdir() == ["run"]


def test_a_run_with_a_step_that_has_no_index_is_not_called_ok(cli):
    for step in (1, 2):
        save_ranks(step)
    os.remove("run/step-000000000002/index.mmsi")
    last = cli("verify", "run").out.splitlines()[-1]
    assert last == "partly verified: run: 1 step verified, 1 unfinished. A run resumes from step 1"


@pytest.fixture(params=["model.mms", "trained.mms"])
def checkpoint(cli, request):
    """Return the weights in a folder as `TrainerMixin` writes it, of a whole model or of LoRA."""
    (folder := Path("run/checkpoint-2")).mkdir(parents=True)
    (folder / "trainer_state.json").write_text("{}")
    if request.param == "trained.mms":
        mm.save({"a": np.ones(2)}, folder / "adapter_model.safetensors")
    mm.save({"w": np.ones(2)}, folder / request.param)
    attrs = {"weights": request.param, "checksums": trainer_folder.checksums(folder)}
    mm.save({"moment": np.arange(9.0)}, folder / "training.mms", attrs=attrs)
    return folder / request.param


def test_all_that_a_trainer_resumes_from_is_verified(cli, checkpoint):
    folder, training = str(checkpoint.parent), checkpoint.with_name("training.mms")
    result = cli("verify", folder, "--json")
    assert [line["file"] for line in lines(result)] == [str(checkpoint), str(training)]
    assert (result.status, result.err) == (0, "")
    flip(training, np.arange(9.0))
    result = cli("verify", folder, "--json")
    assert (result.status, [line["damaged"] for line in lines(result)]) == (1, [[], ["moment"]])
    for file in checkpoint.parent.iterdir():
        data = file.read_bytes()
        file.write_bytes(data[:-1])
        assert (result := cli("verify", folder)).status == 1 and file.name in result.out
        file.unlink()
        result = cli("verify", folder)
        assert file.name in result.out if result.status == 1 else "trained.mms" in result.err
        file.write_bytes(data)


def test_what_verify_leaves_unread_in_a_directory_is_named(cli, checkpoint):
    mm.save({"w": np.ones(2)}, "run/model.mms")
    mm.save({"w": np.ones(2)}, "run/ema.mms")
    Path("run/trainer_state.json").write_text("{}")
    result = cli("verify", "run")
    assert result.status == 0 and "run has 'checkpoint-2', 'ema.mms', which" in result.err
