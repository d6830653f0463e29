"""Bases beside odd states, odd files, failing reads and saves that overtake each other."""

import errno
import os
import shutil

import pytest

import mmstore as mm
from mmstore.checkpoints import collector
from mmstore.checkpoints.catalog import Catalog
from mmstore.system.file import File
from tests.checkpoints.support import file_of, get, put
from tests.checkpoints.test_history import unsynced  # noqa: F401
from tests.checkpoints.tuning import assert_equal, bases_in, born, continued, noise, rot, tuned
from tests.systems import WINDOWS

pytestmark = [
    pytest.mark.filterwarnings("error::RuntimeWarning"),
    pytest.mark.usefixtures("unsynced"),
]


@pytest.mark.parametrize("restarts", [False, True])
def test_a_small_frozen_tensor_that_comes_later_gets_into_a_base(tmp_path, restarts):
    states = {step: tuned(step) | {"late": noise(7, 2500 if step else 1)} for step in range(24)}
    for some in [{k: v} for k, v in states.items()] if restarts else [states]:
        continued(tmp_path, some, keep=2)
    assert os.path.getsize(file_of(tmp_path, 23)) < 15_000 and born(tmp_path)[0] > 8


def test_a_run_that_resumes_under_a_wrapper_goes_on_with_its_base(tmp_path):
    nn = (torch := pytest.importorskip("torch")).nn
    model = nn.Sequential(nn.Linear(200, 200))
    continued(tmp_path, {k: {"model": nn.DataParallel(model) if k else model} for k in range(3)})
    assert born(tmp_path) == [0] and os.path.getsize(file_of(tmp_path, 1)) < 20_000
    assert torch.equal(mm.load(file_of(tmp_path, 2))["model"]["module.0.weight"], model[0].weight)


def test_views_that_no_delta_can_share_get_no_base(tmp_path):
    flat = noise(0, 9000)
    continued(tmp_path, {step: {"a": flat[:6000], "b": flat[3000:]} for step in range(3)})
    assert born(tmp_path) == []


@pytest.mark.parametrize("compress", [False, True])
def test_damage_under_a_name_that_is_now_tied_is_found_too(tmp_path, compress):
    checkpoints = continued(tmp_path, [1, 2], keep=2, compress=compress)
    rot(f"{tmp_path}/{bases_in(tmp_path)[0]}")  # in "a"
    frozen = tuned(3)["b"]
    with pytest.warns(RuntimeWarning, match="a base is damaged"):
        checkpoints.save(3, {"b": frozen, "a": frozen})


def test_a_step_that_the_disk_cannot_read_does_not_stop_the_next(tmp_path, monkeypatch):
    checkpoints, read = continued(tmp_path, [1, 2]), File.read_into

    def failing(file, out, offset):
        if file.name == file_of(tmp_path, 2):
            raise OSError(errno.EIO, "Input/output error")
        read(file, out, offset)

    monkeypatch.setattr(File, "read_into", failing)
    checkpoints.save(3, tuned(3))
    assert_equal(mm.load(file_of(tmp_path, 3)), tuned(3))


def test_a_step_whose_start_is_overwritten_keeps_its_base(tmp_path):
    checkpoints = continued(tmp_path, [1, 2], keep=1)
    whole = get(file_of(tmp_path, 2))
    put(file_of(tmp_path, 2), b"?" * 8192 + whole[8192:])
    checkpoints.save(3, tuned(3, merges=1))
    put(file_of(tmp_path, 2), whole)
    assert_equal(mm.load(file_of(tmp_path, 2)), tuned(2))


def test_a_copy_keeps_its_base_under_any_name_and_other_files_stop_no_save(tmp_path):
    checkpoints = continued(tmp_path, [1, 2], keep=1)
    copy = shutil.copy(file_of(tmp_path, 2), tmp_path / "best.ckpt")
    if not WINDOWS:
        os.symlink("loop", tmp_path / "loop")
        os.mkfifo(tmp_path / "control")
    (tmp_path / "log.txt").write_text("loss 1")
    checkpoints.save(3, tuned(3, merges=1))
    assert_equal(mm.load(copy), tuned(2))


@pytest.mark.parametrize(
    ("owner", "name"), [(Catalog, "_inspected"), (collector, "_is_ours")], ids=["scan", "removal"]
)
def test_a_save_in_a_signal_handler_may_interrupt_the_freeing(tmp_path, monkeypatch, owner, name):
    checkpoints = continued(tmp_path, [1, 2], keep=1)
    call, unneeded = getattr(owner, name), collector._unneeded

    def interrupted(*args):
        setattr(owner, name, call)
        checkpoints.save(4, tuned(4, merges=2))
        return call(*args)

    def arm(catalog):
        if found := unneeded(catalog):
            monkeypatch.setattr(collector, "_unneeded", unneeded)
            monkeypatch.setattr(owner, name, interrupted)
        return found

    monkeypatch.setattr(collector, "_unneeded", arm)
    checkpoints.save(3, tuned(3, merges=1))
    assert_equal(mm.load(file_of(tmp_path, 4)), tuned(4, merges=2))
