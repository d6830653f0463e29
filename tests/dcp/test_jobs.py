"""Real ranks under torchrun: four save, and one, two and three load. The checks are in job.py."""

import os
import re

import pytest
import torch

import mmstore as mm
from mmstore.formats import sharded
from mmstore.system import backend
from tests.dcp.launching import ROOT, torchrun
from tests.dcp.states import (
    assert_same,
    gathered,
    train,
    training_state,
    values,
    whole_tensors,
)

LOADS = [
    "load_tensors",
    "load_with_the_default_planner",
    "read_only_the_blocks_needed",
    "refuse_the_values_of_other_ranks",
    "reshard_a_training_state",
    "load_a_stateful_wrapper",
    "refuse_damage_on_every_rank",
]
CHECKS = {
    4: [
        "save_tensors",
        "load_tensors",
        "save_with_the_default_planner",
        "save_in_the_background",
        "read_only_the_blocks_needed",
        "keep_the_values_of_each_rank",
        "keep_the_tensors_of_each_team",
        "resume_bit_for_bit",
        "save_a_stateful_wrapper",
        "save_other_kinds_of_sharding",
    ],
    1: [*LOADS, "give_meta_tensors_memory"],
    2: [*LOADS, "resume_through_checkpoints", "resume_other_optimizers"],
    3: [*LOADS, "shard_a_single_file", "fail_together_and_keep_the_old_checkpoint"],
}
LAST_ACTS = {2: ["die_in_a_first_save"], 3: ["die_in_overwriting"]}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """The folder in which all the jobs have run, once however many workers run the tests."""
    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "jobs"
    folder.mkdir(exist_ok=True)
    with open(folder / "lock", "w") as lock:
        backend.lock_file(lock.fileno(), exclusive=True, wait=True)
        for ranks, checks in CHECKS.items():
            if not (log := folder / f"{ranks}.log").exists():
                done = torchrun(
                    ranks, "-m", "tests.dcp.job", folder, *checks, *LAST_ACTS.get(ranks, ())
                )
                log.write_text(f"{done.stderr}\nexit {done.returncode}")
    return folder


@pytest.mark.parametrize(("ranks", "check"), [(n, c) for n in CHECKS for c in CHECKS[n]])
def test_ranks(folder, ranks, check):
    passed = folder / f"{check}-on-{ranks}.passed"
    assert passed.exists(), (folder / f"{ranks}.log").read_text()


def test_jobs_that_nobody_kills_end_cleanly(folder):
    assert all((folder / f"{ranks}.log").read_text().endswith("exit 0") for ranks in (1, 4))


def test_one_machine_reads_whole_tensors_in_the_saved_structure(folder):
    assert_same(mm.load(folder / "tensors"), {"tensors": whole_tensors(), **values()})
    assert_same(mm.load(folder / "default")["tensors"], whole_tensors())


@pytest.mark.parametrize("name", ["tensors", "default"])
def test_replicas_are_written_once(folder, name):
    files = sorted((folder / name).glob("rank-*"))
    slices = [part for file in files for part in mm.load(file).values()]
    extra = values()["plain"].nbytes if name == "tensors" else 0
    assert len(files) == 4 and len(os.listdir(folder / name)) == 5
    assert sum(s.nbytes for s in slices) == sum(t.nbytes for t in whole_tensors().values()) + extra


@pytest.mark.filterwarnings("ignore:.*running statistics")
def test_a_sharded_state_fills_an_unsharded_one(folder):
    state = training_state(5)
    with pytest.raises(mm.MismatchError, match="'rng' had its own value on each rank"):
        mm.load(folder / "fsdp", into={**state, "rng": torch.Generator()})
    mm.load(folder / "fsdp", into=state)
    assert_same(gathered(state), torch.load(folder / "fsdp.pt", weights_only=False))
    assert state["model"].calls == 2 and sharded.read_attrs(folder / "fsdp") == {"loss": 0.5}
    train(state, torch.Generator())
    whole = mm.load(folder / "fsdp")
    assert whole["model"]["head.weight"] is whole["model"]["embed.weight"]
    assert [generator.initial_seed() for generator in whole["rng"].values()] == [0, 1, 2, 3]


def test_a_kill_in_a_first_save_leaves_no_checkpoint(folder):
    assert "SIGKILL" in (folder / "2.log").read_text()
    assert len(os.listdir(folder / "first")) == 2 and not sharded.matches_path(folder / "first")
    with pytest.raises(mm.FormatError, match="its save did not finish"):
        sharded.read_attrs(folder / "first")


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_kill_in_overwriting_leaves_the_old_checkpoint_and_the_next_save_sweeps(folder):
    import torch.distributed.checkpoint as dcp

    from mmstore.dcp import Writer

    path = folder / "overwritten"
    assert "SIGKILL" in (folder / "3.log").read_text() and len(os.listdir(path)) == 1 + 4 + 3
    assert_same(mm.load(path), {"tensors": whole_tensors(), **values()})
    dcp.save({"step": 8}, storage_writer=Writer(path))
    assert len(os.listdir(path)) == 2 and mm.load(path) == {"step": 8}


def test_the_example_resumes_on_fewer_ranks(tmp_path):
    lines = []
    for ranks, steps in ((2, 20), (1, 40)):
        done = torchrun(ranks, ROOT / "docs/examples/sharded.py", tmp_path / "run", steps)
        assert done.returncode == 0, done.stderr
        lines += re.findall(r"step (\d+) on (\d) ranks: loss (\S+)", done.stdout)
    assert [line[:2] for line in lines] == [("1", "2"), ("20", "2"), ("21", "1"), ("40", "1")]
    first, _, resumed, last = (float(line[2]) for line in lines)
    assert last < resumed < first / 4
