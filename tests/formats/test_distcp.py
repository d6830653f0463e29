"""Checkpoints that torch's FileSystemWriter wrote."""

import copy
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest

import mmstore as mm
from mmstore.system import backend
from tests.bits import assert_same
from tests.formats.libraries import descriptors
from tests.formats.optional import HAS_TORCH, optional, torch
from tests.streams import run_python

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")
RANKS = Path(__file__).parents[1] / "data/distcp/four_ranks"
ALONE = RANKS.with_name("no_collectives")
VALUES = np.arange(35, dtype="f4").reshape(5, 7)
MODEL = {
    "tiles": VALUES,
    "columns": VALUES.astype("bfloat16"),
    "few": np.arange(2),
    "whole": VALUES + 1,
}
GRID = torch.tensor(VALUES) if HAS_TORCH else None
dcp = optional("torch.distributed.checkpoint")
state_dicts = optional("torch.distributed.checkpoint.state_dict")


class Odd:
    pass


@pytest.fixture
def ranks(tmp_path):
    return shutil.copytree(RANKS, tmp_path / "ranks")


def edit(folder, change):
    pytest.importorskip("torch")
    metadata = pickle.loads((folder / ".metadata").read_bytes())
    change(metadata)
    (folder / ".metadata").write_bytes(pickle.dumps(metadata))


def test_slices_of_four_ranks_are_put_together(tmp_path):
    mm.transfer(RANKS, tmp_path / "one.mms")
    for source in (RANKS, RANKS / ".metadata", tmp_path / "one.mms"):
        found = mm.load(source)
        assert list(found["model"]) == list(MODEL)
        assert_same(found.pop("model"), MODEL)
        assert found == {"step": 7, **{f"rank{rank}": rank for rank in range(4)}}


def test_a_store_reads_any_part_pickles_and_holds_no_descriptor():
    before = descriptors()
    with mm.open(RANKS) as store:
        part = np.zeros(90, np.uint8)
        store["model/tiles"]._view.buffer.read_into(part, 13)
        assert part.tobytes() == VALUES.tobytes()[13:103]
        assert descriptors() == before + 4 * (not backend.can_populate)
        for name, expected in (("model/whole", VALUES + 1), ("model/tiles", VALUES)):
            assert pickle.loads(pickle.dumps(store[name])).numpy().tolist() == expected.tolist()


def test_no_library_is_imported():
    code = """
        import sys, mmstore
        sys.modules["torch"] = None
        print(mmstore.load(sys.argv[1])["model"]["tiles"].sum(), {"gguf", "h5py"} & {*sys.modules})
    """
    assert run_python(code, RANKS).stdout == "595.0 set()\n"


@pytest.mark.parametrize("single", [True, False])
def test_structure_and_values(tmp_path, single):
    state = {
        "a.b": {"list": [torch.t(GRID), {"x": GRID[1:3]}, 5], "pair": (GRID, 2), "text": "é"},
        "empty": torch.zeros(0, 3),
        "scalar": torch.tensor(True),
        "plain": [1.5, None, [2]],
    }
    dcp.save(state, storage_writer=dcp.FileSystemWriter(tmp_path, single, sync_files=False))
    assert repr(mm.load(tmp_path)) == repr(state)
    assert repr(mm.load(tmp_path, mmap=True)) == repr(state)


def test_an_unknown_value_fails_alone(tmp_path):
    dcp.save({"w": GRID, "odd": Odd()}, checkpoint_id=tmp_path)
    assert torch.equal(mm.load(tmp_path, select="w")["w"], GRID)
    with pytest.raises(mm.UnsupportedError, match=r"'odd'.*Odd"):
        mm.load(tmp_path)


@pytest.mark.parametrize("kind", ["Adam", "SGD"])
@pytest.mark.parametrize("by_name", [True, False])
def test_training_resumes_exactly(tmp_path, kind, by_name):
    def start(seed):
        torch.manual_seed(seed)
        model = torch.nn.Sequential(torch.nn.Linear(7, 3), torch.nn.BatchNorm1d(3))
        return {
            "model": model,
            "optimizer": getattr(torch.optim, kind)(model.parameters(), lr=0.1 + seed),
        }

    def step(model, optimizer):
        optimizer.zero_grad()
        model(GRID).pow(3).sum().backward()
        optimizer.step()
        return copy.deepcopy(model.state_dict())

    step(**(run := start(0)))
    states = (
        state_dicts.get_state_dict(*run.values())
        if by_name
        else [p.state_dict() for p in run.values()]
    )
    dcp.save(dict(zip(run, states, strict=True)), checkpoint_id=tmp_path)
    resumed = mm.load(tmp_path, into=start(1))
    torch.testing.assert_close(step(**resumed), step(**run), rtol=0, atol=0)


def test_a_schedule_keeps_its_milestones(tmp_path):
    def start(milestones):
        optimizer = torch.optim.SGD([torch.nn.Parameter(torch.ones(1))], lr=1)
        return torch.optim.lr_scheduler.MultiStepLR(optimizer, milestones, gamma=0.5)

    dcp.save({"schedule": start([1, 1, 2.0]).state_dict()}, checkpoint_id=tmp_path)
    schedule = mm.load(tmp_path, into={"schedule": start([9])})["schedule"]
    for rate in (0.25, 0.125):
        schedule.optimizer.step()
        schedule.step()
        assert schedule.get_last_lr() == [rate]


def test_ranks_that_saved_without_collectives():
    found = mm.load(ALONE, exclude=["position", "noise"])
    assert_same(found.pop("model"), MODEL)
    assert found == {"step": 7, **{f"rank{rank}": rank for rank in range(4)}}
    for name in ("position", "noise"):
        with pytest.raises(mm.UnsupportedError, match=f"'{name}'.*differs between the ranks"):
            mm.load(ALONE, select=name)


def test_a_rank_that_did_not_finish_is_missed(tmp_path):
    folder = shutil.copytree(ALONE, tmp_path / "alone")
    for name, cause in (("__3.metadata", "rank 3 did not"), ("__3_0.distcp", "leave a gap")):
        (folder / name).unlink()
        with pytest.raises(mm.FormatError, match=cause):
            mm.open(folder)


@pytest.mark.parametrize("name", ["../__0_0.distcp", "/__0_0.distcp", "a\0"])
def test_a_data_file_may_not_leave_the_directory(ranks, name):
    shutil.copy(ranks / "__0_0.distcp", ranks.parent)
    edit(ranks, lambda m: setattr(next(iter(m.storage_data.values())), "relative_path", name))
    with pytest.raises(mm.FormatError, match="outside its directory"):
        mm.open(ranks)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda m: m.state_dict_metadata["model.tiles"].chunks.pop(), "leave a gap"),
        (lambda m: m.storage_data.clear(), "lacks"),
        (lambda m: [setattr(info, "offset", 0) for info in m.storage_data.values()], "overlap"),
        (lambda m: setattr(m, "state_dict_metadata", Odd), "not the metadata"),
    ],
)
def test_bad_metadata_is_refused(ranks, change, cause):
    edit(ranks, change)
    with pytest.raises(mm.FormatError, match=cause):
        mm.open(ranks)


def test_damaged_cut_and_missing_files(ranks):
    file = ranks / "__3_0.distcp"
    with pytest.raises(mm.UnsupportedError, match="pass its directory"):
        mm.load(file)
    data = bytearray(file.read_bytes())
    data[data.index(VALUES[3:, 4:].tobytes())] ^= 1
    file.write_bytes(data)
    with mm.open(ranks) as store:
        assert store.verify().damaged == ["model/tiles"]
    with pytest.raises(mm.CorruptError, match="checksum does not match for 'model/tiles'"):
        mm.load(ranks)
    for spoil in (lambda: file.write_bytes(data[:-1]), file.unlink):
        spoil()
        with pytest.raises(mm.CorruptError, match="__3_0"):
            mm.open(ranks)
