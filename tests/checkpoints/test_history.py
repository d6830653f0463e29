"""What a save may do to a directory: whose checkpoints are there, and what they leave behind."""

import errno
import os
import shutil
from unittest import mock

import pytest

import mmstore as mm
from mmstore.checkpoints.folders import LocalFolder
from mmstore.system.atomic_file import AtomicFile, hidden_names
from mmstore.system.file import Directory, File
from tests.api.servers import Hdfs, serving
from tests.checkpoints.support import (
    damage,
    file_of,
    filled,
    get,
    names_in,
    put,
    resumed,
    state_at,
    steps_in,
)
from tests.checkpoints.test_checkpoints import run  # noqa: F401
from tests.systems import WINDOWS

# ruff: noqa: F811
pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def refused():
    return pytest.raises(FileExistsError, match="neither written nor seen")


@pytest.mark.parametrize("wait", [True, False])
@pytest.mark.parametrize("step", [0, 100, 300])
def test_a_forgotten_restore_is_refused(run, step, wait):
    filled(run, [100, 200])
    before, checkpoints = get(file_of(run, 100)), mm.Checkpoints(run, keep=1)
    assert checkpoints.latest == 200
    with refused():
        checkpoints.save(step, state_at(0), wait=wait)
    assert steps_in(run) == [100, 200] and get(file_of(run, 100)) == before
    assert resumed(checkpoints) == 200 and checkpoints.save(step, state_at(step))
    assert steps_in(run) == [step]


def test_a_restore_that_fails_does_not_count(run):
    filled(run, [1])
    with pytest.raises(mm.MismatchError):
        (checkpoints := mm.Checkpoints(run)).restore({"other": state_at(0)["w"]})
    with refused():
        checkpoints.save(0, {})


@pytest.mark.parametrize(("theirs", "ours"), [(2, 2), (2, 3), (3, 2), (1, 2)])
def test_of_two_runs_that_resumed_alike_the_second_to_save_is_refused(run, theirs, ours):
    filled(run, [1])
    first, second = filled(run, []), filled(run, [])
    with pytest.raises(mm.UnsupportedError):
        second.save(theirs, {"code": object()})
    first.save(theirs, {"run": "first"})
    with refused():
        second.save(ours, {"run": "second"})
    assert first.save(4, {"run": "first"}) and first.load(theirs) == {"run": "first"}


def test_a_copy_or_a_link_of_its_own_checkpoint_is_still_its_own(tmp_path):
    checkpoints = filled(tmp_path, [1, 2], keep=2)
    os.link(file_of(tmp_path, 1), tmp_path / "best.mms")
    os.replace(shutil.copy(file_of(tmp_path, 2), tmp_path / "copy"), file_of(tmp_path, 2))
    assert checkpoints.save(3, state_at(3)) and checkpoints.steps == [2, 3]


def test_nothing_is_pruned_until_a_checkpoint_has_the_best_metric(run):
    with pytest.warns(RuntimeWarning, match="nothing is pruned; step 2 has none"):
        checkpoints = filled(run, [1, 2, 3], keep=1, best="loss")
    assert steps_in(run) == [1, 2, 3]
    checkpoints.save(4, state_at(4), metrics={"loss": 1})
    assert steps_in(run) == [4]


def test_a_step_that_is_saved_again_keeps_its_metrics(run):
    filled(run, {1: 0.5, 2: 0.1})
    checkpoints = filled(run, [2], keep=1, best="loss")
    checkpoints.save(2, state_at(2), metrics={"accuracy": 0.9}, wait=False)
    checkpoints.save(3, state_at(3), metrics={"loss": 0.3})
    assert [mm.Checkpoints(run, best=name).best_step for name in ("loss", "accuracy")] == [2, 2]
    checkpoints.save(3, state_at(3), metrics={"loss": 0.05})
    assert (checkpoints.best_step, steps_in(run)) == (3, [3])


def test_save_says_whether_it_saved_and_can_be_forced(tmp_path):
    checkpoints = mm.Checkpoints(tmp_path, every=2)
    assert [checkpoints.save(step, {}, wait=False) for step in (1, 2, 3)] == [False, True, False]
    assert checkpoints.save(3, {}, force=True) is True and checkpoints.steps == [2, 3]


def test_a_tilde_is_the_home_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("USERPROFILE" if WINDOWS else "HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    filled("~/run", [1])
    assert os.listdir(tmp_path) == ["home"] and steps_in(tmp_path / "home" / "run") == [1]


@pytest.mark.parametrize("keep", [None, 1])
def test_what_killed_saves_left_is_removed_and_a_running_one_is_not(tmp_path, monkeypatch, keep):
    monkeypatch.setattr(Directory, "create_unnamed", lambda _: None)
    (tmp_path / next(hidden_names("step-000000000103.mms", "tmp"))).write_bytes(b"half")
    pytest.importorskip("mmstore.dcp._group").Ranks().save(
        {}, shards := tmp_path / "step-000000000900"
    )
    (shards / "index.mmsi").rename(shards / next(hidden_names("index.mmsi", "tmp")))
    with AtomicFile(str(tmp_path / "export.mms")) as running:
        filled(tmp_path, [400], keep=keep)
        running.publish()
    assert names_in(tmp_path) == ["export.mms", "step-000000000400.mms"]


def test_a_save_that_fails_frees_that_space_too(tmp_path, monkeypatch):
    (tmp_path / next(hidden_names("step-000000000103.mms", "tmp"))).write_bytes(b"half")
    monkeypatch.setattr(File, "reserve", mock.Mock(side_effect=OSError(errno.ENOSPC, "No space")))
    with pytest.raises(OSError, match="No space"):
        filled(tmp_path, [400])
    assert not os.listdir(tmp_path)


def test_a_temporary_at_a_url_is_removed_if_it_is_older_than_the_run():
    with serving(Hdfs, "webhdfs") as server:
        run = f"{server.url}/layers=[64,64]"
        checkpoints = mm.Checkpoints(run)
        put(f"{run}/.mmstore-{'0' * 16}.tmp", b"half")
        assert resumed(checkpoints) is None
        put(f"{run}/.mmstore-{'1' * 16}.tmp", b"being written")
        checkpoints.save(1, state_at(1))
        assert names_in(run) == [f".mmstore-{'1' * 16}.tmp", "step-000000000001.mms"]
        damage(run, 1, "zeroed")
        with pytest.warns(RuntimeWarning, match="renamed"):
            checkpoints.save(1, state_at(1))
        assert resumed(checkpoints) == 1 and "step-000000000001.mms.damaged1" in names_in(run)


@pytest.fixture
def unsynced(monkeypatch):
    for owner in (File, Directory):
        monkeypatch.setattr(owner, "sync", lambda *_: None)


@pytest.mark.parametrize("keep", [None, 1000])
def test_a_save_looks_at_no_more_names_in_a_large_directory(tmp_path, monkeypatch, unsynced, keep):
    looks, look = [], LocalFolder.look
    monkeypatch.setattr(LocalFolder, "look", lambda *args: looks.append(1) or look(*args))
    filled(tmp_path, range(300), keep=keep)
    assert len(looks) < 40 * 300


@pytest.mark.parametrize("has_times", [True, False])
def test_another_run_is_noticed_in_a_large_directory(tmp_path, monkeypatch, unsynced, has_times):
    if not has_times:
        monkeypatch.setattr(LocalFolder, "version", lambda _: 0)
    first = filled(tmp_path, range(100))
    filled(tmp_path, [1000])
    os.utime(tmp_path, (0, 0))  # the clock may not have moved
    with refused():
        for step in range(100, 101 if has_times else 105):
            first.save(step, {})


def test_a_run_that_has_gained_a_value_resumes_without_strict(tmp_path):
    mm.Checkpoints(tmp_path).save(1, {"seen": 5})
    checkpoints, state = mm.Checkpoints(tmp_path), {"seen": 0, "best": 0.5}
    with pytest.raises(mm.MismatchError, match="'best'"):
        checkpoints.restore(state)
    with pytest.warns(RuntimeWarning, match="'best'"):
        assert checkpoints.restore(state, strict=False) == 1
    assert state == {"seen": 5, "best": 0.5} and checkpoints.save(2, state)
