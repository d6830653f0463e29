"""Power cuts, kills and I/O errors at every operation of an incremental run."""

import itertools
import os
import random
import shutil
import stat
from contextlib import suppress
from unittest import mock

import pytest

import mmstore as mm
from mmstore.checkpoints import ranks
from mmstore.checkpoints.folders import LocalFolder
from mmstore.checkpoints.survey import survey
from mmstore.system.file import File
from tests.checkpoints.tuning import assert_equal, bases_in, noise
from tests.native.disk import Disk

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

# Steps, and the version of their frozen weights. The third starts a new base, and the fifth
# frees one by replacing the only step that needs it.
SAVES = [(1, 0), (2, 0), (3, 1), (4, 1), (4, 2), (5, 2)]


def state_of(step, version):
    return {"frozen": noise(version, 3000), "adapter": noise([step, 9], 30), "at": [step, version]}


class Tree(Disk):
    """A disk with several directories, each of whose names need a sync of their own."""

    def _create(self, folder, fd, name):
        super()._create(folder, fd, f"{folder.path}/{name}")

    def _link(self, folder, _, source, name):
        source = f"{folder.path}/{source}" if isinstance(source, str) else source
        super()._link(folder, _, source, f"{folder.path}/{name}")

    def _rename(self, folder, _, old, new):
        super()._rename(folder, _, f"{folder.path}/{old}", f"{folder.path}/{new}")

    def _remove(self, folder, _, name):
        super()._remove(folder, _, f"{folder.path}/{name}")

    def _sync(self, file, _):
        if not stat.S_ISDIR(os.fstat(file.fd).st_mode):
            self._inode(file).sync()
            return
        for change in list(self._name_changes):
            if os.path.dirname(next(iter(change))) == file.name:
                self._names.update(change)
                self._name_changes.remove(change)


@pytest.fixture(params=["files", "sharded"], autouse=True)
def form(request, monkeypatch):
    if request.param == "sharded":  # with this process as the only rank
        monkeypatch.setattr(ranks, "own_part", lambda *_: "shards")


def train(run, done, saves=SAVES):
    """Make the saves, and count in `done` those that have returned."""
    checkpoints = mm.Checkpoints(run, keep=1, incremental=True)
    for step, version in saves:
        checkpoints.save(step, state_of(step, version))
        done.append(step)


def check(run, count):
    """Every step that is there must be whole, and the newest no older than the last to return."""
    found = survey(LocalFolder(str(run))).entries
    assert [entry.damage for entry in found if entry.damage] == []
    saves = []
    for entry in found:
        if not entry.unfinished:
            state = mm.load(run / entry.name)
            assert_equal(state, state_of(*state["at"]))
            saves.append(SAVES.index(tuple(state["at"])) + 1)
    assert max(saves, default=0) in (count, count + 1)


def assert_next_save_frees_the_rest(run):
    checkpoints = mm.Checkpoints(run, keep=1, incremental=True)
    with suppress(FileNotFoundError):
        checkpoints.load()
    with mock.patch.object(File, "sync"):
        checkpoints.save(9, state_of(9, 2))
    (entry,) = survey(LocalFolder(str(run))).entries
    assert sorted(os.listdir(run)) == [*entry.bases, entry.name]


def outcomes(moment, rng):
    """Yield what a power cut may leave: each subset of the changes of names that are not synced."""
    for count in range(len(moment.name_changes) + 1):
        for changes in itertools.combinations(moment.name_changes, count):
            names = dict(moment.names)
            for change in changes:
                names.update(change)
            settled = moment._replace(names=names, name_changes=())
            yield {name: settled.image(name, rng) for name in names if names[name]}


def test_a_power_cut_leaves_every_step_its_base(tmp_path):
    moments, done, seen, rng = [], [], set(), random.Random(0)
    (run := tmp_path / "run").mkdir()
    with pytest.MonkeyPatch.context() as patch:
        disk = Tree(patch, lambda moment: moments.append((moment, len(done))))
        train(run, done)
        moments.append((disk.moment(), len(done)))
    disk.close()
    assert bases_in(run) and len(os.listdir(run)) == 2
    for moment, count in moments:
        for files in outcomes(moment, rng):
            if (key := (count, *sorted(files.items()))) not in seen:
                seen.add(key)
                shutil.rmtree(run)
                run.mkdir()
                for name, data in files.items():
                    os.makedirs(os.path.dirname(name), exist_ok=True)
                    with open(name, "wb") as file:
                        file.write(data)
                check(run, count)
    assert len(seen) > 3 * len(SAVES)


def test_a_kill_at_any_operation_loses_no_step_and_leaks_no_base(tmp_path):
    """A kill leaves what is in the page cache. With no O_TMPFILE that includes temporaries."""
    done, copies = [], {}

    def observe(_):
        files = sorted((str(f), f.stat().st_size) for f in run.rglob("*") if f.is_file())
        if (key := (len(done), *files)) not in copies:
            copies[key] = shutil.copytree(run, tmp_path / str(len(copies)))

    (run := tmp_path / "run").mkdir()
    with pytest.MonkeyPatch.context() as patch:
        disk = Tree(patch, observe, unnamed=False)
        train(run, done)
    disk.close()
    assert len(copies) > 5 * len(SAVES)
    for (count, *_), copy in copies.items():
        check(copy, count)
        assert_next_save_frees_the_rest(copy)


def test_a_sync_that_fails_loses_no_step_and_leaks_no_base(tmp_path):
    for at in itertools.count():
        done, syncs = [], itertools.count()
        (run := tmp_path / str(at)).mkdir()
        with pytest.MonkeyPatch.context() as patch, suppress(OSError):
            disk = Tree(patch, lambda _: None)
            disk.fault = lambda name: name == "sync" and next(syncs) == at and "eio"  # noqa: B023
            train(run, done, SAVES[:3])
        disk.close()
        check(run, len(done))
        assert_next_save_frees_the_rest(run)
        if next(syncs) <= at:
            break
    assert at > 6
