"""Saving and pruning beside readers, which on Windows can keep a file where it is."""

import errno
import gc
import os
import random
import time

import pytest

import mmstore as mm
from mmstore.system import backend
from mmstore.system.file import Directory
from tests.checkpoints.support import file_of, filled, resumed, state_at, steps_in
from tests.checkpoints.tuning import assert_equal, born, continued, tuned
from tests.systems import WINDOWS
from tests.training.support import KILLED, PROCESSES

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
OPTIONS = [{}, {"incremental": True}, {"compress": True}]


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr("mmstore.system.atomic_file.PATIENCE", 0.01)


def hidden(directory):
    return [name for name in os.listdir(directory) if name.startswith(".")]


def in_use(patch, directory, *calls):
    """Refuse `calls` for the files that are there now, under any name, as Windows may."""
    numbers = {os.stat(directory / name).st_ino for name in os.listdir(directory)}

    def refusing(call):
        def method(self, name, *others):
            if os.stat(os.path.join(self.path, name)).st_ino in numbers:
                raise OSError(errno.EBUSY, "It is in use", name)
            call(self, name, *others)

        return method

    for call in calls:
        patch.setattr(Directory, call, refusing(getattr(Directory, call)))


@pytest.mark.parametrize("wait", [True, False])
def test_a_step_and_its_base_are_pruned_under_a_reader(tmp_path, wait):
    checkpoints = continued(tmp_path, [1], keep=1)
    with mm.open(file_of(tmp_path, 1)) as reader:
        mapped = {name: reader[name].numpy() for name in ("a", "adapter")}
        for step in (2, 3, 4):
            checkpoints.save(step, tuned(step, merges=1), wait=wait)
        assert checkpoints.steps == steps_in(tmp_path)[-1:] == [4] and 1 not in born(tmp_path)
        assert_equal(mapped, {name: tuned(1)[name] for name in mapped})
    del mapped, reader
    gc.collect()
    checkpoints.save(5, tuned(5, merges=1))
    assert not hidden(tmp_path)
    assert_equal(checkpoints.load(), tuned(5, merges=1))


def test_a_mapped_step_that_cannot_be_deleted_goes_at_a_later_save(tmp_path, monkeypatch):
    checkpoints = filled(tmp_path, [1], keep=1)
    with monkeypatch.context() as patch:
        in_use(patch, tmp_path, "remove")
        for step in (2, 3):
            checkpoints.save(step, state_at(step))
            assert checkpoints.steps == [step] and len(hidden(tmp_path)) == 1
    checkpoints.save(4, state_at(4))
    assert os.listdir(tmp_path) == [os.path.basename(file_of(tmp_path, 4))]


def test_a_step_that_cannot_even_be_moved_stays_whole_until_it_can(tmp_path, monkeypatch):
    checkpoints = continued(tmp_path, [1], keep=1)
    with monkeypatch.context() as patch:
        in_use(patch, tmp_path, "remove", "rename")
        for step in (2, 3):
            checkpoints.save(step, tuned(step, merges=1))
            assert checkpoints.steps == [1, step]
        assert_equal(checkpoints.load(1), tuned(1))
    checkpoints.save(4, tuned(4, merges=1))
    assert checkpoints.steps == [4] and 1 not in born(tmp_path)


def test_a_base_that_cannot_be_moved_goes_at_a_later_save(tmp_path, monkeypatch):
    checkpoints = continued(tmp_path, [1], keep=1)
    os.remove(file_of(tmp_path, 1))
    with monkeypatch.context() as patch:
        in_use(patch, tmp_path, "remove", "rename")
        checkpoints.save(2, tuned(2, merges=1))
        assert born(tmp_path) == [1, 2]
    checkpoints.save(3, tuned(3, merges=1))
    assert born(tmp_path) == [2]


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_a_step_that_cannot_be_replaced_atomically_stays(tmp_path, monkeypatch, options):
    def rename(self, old, new, rename=Directory.rename):
        if os.path.exists(os.path.join(self.path, new)):
            raise OSError(errno.EBUSY, "It is in use", new)
        rename(self, old, new)

    def rename_sparing(self, old, new, *, replace):
        if is_free := not os.path.exists(os.path.join(self.path, new)):
            self.rename(old, new)
        return is_free

    checkpoints = filled(tmp_path, [1], **options)
    with mm.open(file_of(tmp_path, 1)), monkeypatch.context() as patch:
        patch.setattr(backend, "protects_open_files", True)
        patch.setattr(Directory, "rename", rename)
        patch.setattr(Directory, "rename_sparing", rename_sparing)
        patch.setattr(Directory, "create_unnamed", lambda _: None)
        with pytest.raises(mm.BusyError, match=r"open or mapped.*unchanged"):
            checkpoints.save(1, state_at(2))
    assert resumed(checkpoints) == 1 and not hidden(tmp_path)
    checkpoints.save(1, state_at(3))
    assert checkpoints.load()["step"] == 3


@pytest.mark.usefixtures("posix_rename")
@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_a_step_is_saved_again_under_its_readers(tmp_path, options):
    checkpoints, readers = filled(tmp_path, [1], **options), []
    for value in (2, 3):
        readers.append(mm.open(file_of(tmp_path, 1))["w"].numpy())
        checkpoints.save(1, state_at(value), wait=value == 2)
        assert checkpoints.load()["step"] == mm.load(file_of(tmp_path, 1))["step"] == value
    assert [set(reader) for reader in readers] == [{1}, {2}]
    del readers
    gc.collect()
    checkpoints.save(2, state_at(2))
    assert checkpoints.steps == [1, 2] and not hidden(tmp_path)


def test_an_incremental_save_does_not_stand_in_its_own_way(tmp_path):
    checkpoints = continued(tmp_path, [1])
    checkpoints.save(1, tuned(7))
    assert_equal(checkpoints.load(), tuned(7))


def test_a_step_that_has_a_writer_is_not_replaced(tmp_path):
    checkpoints = filled(tmp_path, [1])
    with mm.open(file_of(tmp_path, 1), "r+"), pytest.raises(mm.BusyError):
        checkpoints.save(1, state_at(2))
    assert resumed(checkpoints) == 1 and not hidden(tmp_path)


def test_python_s_own_open_file_lets_no_step_be_lost(tmp_path):
    checkpoints = filled(tmp_path, [1], keep=1)
    with open(file_of(tmp_path, 1), "rb"):  # which on Windows lets nobody move it
        if WINDOWS:
            with pytest.raises(mm.BusyError, match=r"open or mapped.*unchanged"):
                checkpoints.save(1, state_at(9))
            assert resumed(checkpoints) == 1 and not hidden(tmp_path)
        checkpoints.save(2, state_at(2))
        assert checkpoints.steps == ([1, 2] if WINDOWS else [2])
    checkpoints.save(3, state_at(3))
    assert checkpoints.steps == [3]


def save_for_ever(directory, saved):
    checkpoints = mm.Checkpoints(directory, keep=2, incremental=True)
    step = checkpoints.load()["step"] if checkpoints.steps else 0
    while step := step + 1:
        checkpoints.save(step, tuned(step, merges=step // 5), wait=False)
        saved.value = step - 1


def test_a_run_that_is_killed_has_its_last_save(tmp_path):
    saved, chance, last = PROCESSES.RawValue("q"), random.Random(0), 0
    for _ in range(2 if WINDOWS else 8):  # where each life starts an interpreter
        child = PROCESSES.Process(target=save_for_ever, args=(tmp_path, saved), daemon=True)
        child.start()
        while saved.value < last + 4:
            assert child.is_alive()
            time.sleep(0.001)
        time.sleep(chance.random() / 50)
        child.kill()
        child.join()
        found = mm.Checkpoints(tmp_path).load()
        last = found["step"]
        assert child.exitcode == KILLED and last >= saved.value
        assert_equal(found, tuned(last, merges=last // 5))
    continued(tmp_path, [last + 1], keep=2)
    assert not hidden(tmp_path)
