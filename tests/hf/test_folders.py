"""Writing, choosing and rotating a run's folders, which needs no framework."""

import os

import pytest

import mmstore as mm
from mmstore.checkpoints.trainer import STATE
from mmstore.hf import _folders
from tests.systems import WINDOWS


def write(run, step, text="new"):
    with _folders.writing(folder := _folders.folder_for(run, step)) as new:
        (new / STATE).write_text(text)
        mm.save([step], new / "other.mms")
    return folder


def test_a_checkpoint_is_replaced_whole_or_not_at_all(tmp_path):
    folder = write(tmp_path, 1, "old")
    if WINDOWS:
        with pytest.raises(FileExistsError, match=r"unchanged.*checkpoint-1"):
            write(tmp_path, 1)
    else:
        write(tmp_path, 1)
    assert (folder / STATE).read_text() == ("old" if WINDOWS else "new")
    assert os.listdir(tmp_path) == ["checkpoint-1"]


def test_what_a_callback_puts_there_meanwhile_is_kept(tmp_path):
    with _folders.writing(folder := _folders.folder_for(tmp_path, 1)) as new:
        (new / STATE).touch()
        folder.mkdir()
        (folder / "notes.txt").touch()
    assert sorted(os.listdir(folder)) == ["notes.txt", STATE]


def test_a_damaged_checkpoint_is_moved_aside(tmp_path):
    first = write(tmp_path, 1)
    (write(tmp_path, 2) / STATE).unlink()
    with pytest.warns(RuntimeWarning, match="damaged-checkpoint-2"):
        assert _folders.newest_intact(str(tmp_path), needs_optimizer=False) == first
    (aside,) = tmp_path.glob("damaged-*")
    assert mm.load(aside / "other.mms") == [2]


@pytest.mark.parametrize("name", [STATE, "other.mms"])
def test_a_checkpoint_that_is_in_use_goes_at_a_later_rotation(tmp_path, name):
    with open(write(tmp_path, 1) / name, "rb"):
        write(tmp_path, 2)
        _folders.rotate(str(tmp_path), 1, 2, None)
        assert (tmp_path / "checkpoint-1").exists() == WINDOWS
    write(tmp_path, 3)
    _folders.rotate(str(tmp_path), 1, 3, None)
    assert os.listdir(tmp_path) == ["checkpoint-3"]
