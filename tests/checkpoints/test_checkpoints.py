import contextlib
import errno
import math
import os
import uuid
import warnings

import fsspec
import numpy as np
import pytest

import mmstore as mm
from mmstore.system.file import Directory, File
from tests.checkpoints.support import (
    DAMAGE,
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
from tests.systems import WINDOWS

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


@pytest.fixture(params=["path", "memory"])
def run(request, tmp_path):
    if request.param == "path":
        yield str(tmp_path / "my runs" / "é[1]")
        return
    yield (url := f"memory://{uuid.uuid4().hex}/run")
    with contextlib.suppress(FileNotFoundError):  # of a test that was skipped
        fsspec.filesystem("memory").rm(url.removesuffix("/run"), recursive=True)


def test_a_new_run_has_nothing_to_restore(run):
    checkpoints = mm.Checkpoints(run)
    assert (checkpoints.steps, checkpoints.latest, checkpoints.best_step) == ([], None, None)
    assert resumed(checkpoints) is None
    with pytest.raises(FileNotFoundError, match="no checkpoint"):
        checkpoints.load()


def test_each_step_is_an_ordinary_file_and_the_names_sort(run):
    filled(run, [0, 9, 10, 1000])
    assert steps_in(run) == [0, 9, 10, 1000] and len(names_in(run)) == 4
    assert mm.load(file_of(run, 9))["step"] == 9
    again = mm.Checkpoints(run)
    assert (again.steps, again.latest, resumed(again)) == ([0, 9, 10, 1000], 1000, 1000)
    assert (resumed(again, 0), again.load(10)["step"], again.load()["step"]) == (0, 10, 1000)
    with pytest.raises(FileNotFoundError, match=r"Step 5 has no checkpoint.* 1000, 10, 9, 0"):
        resumed(again, 5)


@pytest.mark.parametrize("wait", [True, False])
@pytest.mark.parametrize("kind", ["store", "zarr"])
def test_an_open_file_is_saved_with_its_structure_and_attributes(tmp_path, path, kind, wait):
    mm.save({"model": {"w": np.ones(1)}, "step": 3}, path, attrs={"note": "kept"})
    with mm.open(path) as store, mm.Checkpoints(tmp_path / "run") as checkpoints:
        checkpoints.save(3, store if kind == "store" else store.as_zarr(), wait=wait)
    assert checkpoints.load() == {"model": {"w": [1]}, "step": 3}
    assert mm.open(file_of(tmp_path / "run", 3)).attrs["note"] == "kept"


def test_every_skips_steps_without_looking_at_them(run):
    checkpoints = filled(run, range(8), every=3)
    checkpoints.save(8, object(), metrics={"loss": object()})
    assert checkpoints.steps == [0, 3, 6]


def test_keep_prunes_its_own_files_of_an_earlier_run(run):
    filled(run, range(5))
    assert filled(run, [5], keep=2).steps == steps_in(run) == [4, 5]


@pytest.mark.parametrize(("mode", "best"), [("min", 2), ("max", 3)])
def test_the_best_survives_keep_and_a_restart(run, mode, best):
    options = {"keep": 1, "best": "loss", "mode": mode}
    filled(run, {1: math.nan, 2: 0.1, 3: 0.9, 4: 0.1, 5: 0.9}, **options)
    again = filled(run, {6: 0.5, 7: math.nan}, **options)
    again.save(8, state_at(8))
    assert (again.best_step, steps_in(run), resumed(again, again.best_step)) == (
        best,
        [best, 8],
        best,
    )


def test_nan_is_never_the_best_but_infinity_can_be(run):
    assert filled(run, {1: math.nan}, best="loss").best_step is None
    assert filled(run, {2: math.inf, 3: math.nan}, best="loss").best_step == 2


def test_a_misspelt_best_is_pointed_out_once(run):
    with pytest.warns(RuntimeWarning, match=r"metric 'los' yet.*'loss'") as caught:
        filled(run, {1: 1.0, 2: 2.0}, best="los")
    assert len(caught) == 1


def test_steps_and_metrics_may_be_scalars_of_any_framework(tmp_path):
    torch = pytest.importorskip("torch")
    checkpoints = mm.Checkpoints(tmp_path, best="loss")
    losses = [
        9,
        np.float32(8),
        np.array([7.0]),
        torch.tensor(6.0, requires_grad=True) * 1,
        torch.tensor([5.0], dtype=torch.bfloat16),
        np.ones((), mm.Desc((), "bfloat16").dtype)[()],
    ]
    for step, loss in enumerate(losses):
        checkpoints.save((np.int64, torch.tensor)[step % 2](step), {}, metrics={"loss": loss})
        assert checkpoints.best_step == step
    with pytest.raises(mm.UnsupportedError, match="metric"):
        checkpoints.save(9, {}, metrics={"loss": torch.ones(2)})


@pytest.mark.parametrize(
    "metrics",
    [{"a": "1"}, {"a": np.ones(2)}, {"a": 1j}, {1: 1}, 0.5],
    ids=str,
)
def test_a_metric_that_is_no_number_is_refused(tmp_path, metrics):
    with pytest.raises(mm.UnsupportedError, match="metric"):
        mm.Checkpoints(tmp_path).save(1, {}, metrics=metrics)
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize("step", [-1, 1.5, "1", True, None, 10**12, {}, [0] * 99])
def test_a_step_is_a_count(tmp_path, step):
    with pytest.raises(mm.UnsupportedError, match=r"`step` must be an integer.{,200}$"):
        mm.Checkpoints(tmp_path).save(step, {})


@pytest.mark.parametrize(
    "option", [{"keep": 0}, {"every": 0}, {"mode": "up"}, {"best": 1}], ids=str
)
def test_bad_options_are_refused_before_anything_is_made(tmp_path, option):
    with pytest.raises(mm.UnsupportedError, match=next(iter(option))):
        mm.Checkpoints(tmp_path / "run", **option)
    assert not os.listdir(tmp_path)


def test_other_files_are_neither_deleted_nor_replaced_whatever_their_names(run):
    checkpoints = filled(run, [0], keep=1)
    mm.save(state_at(1), file_of(run, 1))
    put(file_of(run, 2), get(file_of(run, 0)))
    put(file_of(run, 3), b"notes")
    put(f"{run}/step-4.mms", get(file_of(run, 0)))
    theirs = {name: get(f"{run}/{name}") for name in names_in(run)[1:]}
    for step in (1, 2, 3):
        with pytest.raises(FileExistsError, match="did not write"):
            checkpoints.save(step, state_at(step))
    assert filled(run, [5, 6], keep=1).steps == [6]
    assert {name: get(f"{run}/{name}") for name in names_in(run) if "6" not in name} == theirs


@pytest.mark.symlinks
def test_a_link_to_another_run_is_restored_and_left_alone(tmp_path):
    filled(tmp_path / "old", [5])
    checkpoints, before = (
        mm.Checkpoints(tmp_path / "new", keep=1),
        get(file_of(tmp_path / "old", 5)),
    )
    os.symlink(file_of(tmp_path / "old", 5), file_of(tmp_path / "new", 5))
    assert resumed(checkpoints) == 5
    with pytest.raises(FileExistsError):
        checkpoints.save(5, state_at(0))
    checkpoints.save(6, state_at(6))
    assert get(file_of(tmp_path / "new", 5)) == before


def test_a_directory_of_someone_else_keeps_its_files(tmp_path):
    for name in ("step-000000000001", "step-000000000002.mms"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "notes.txt").write_text("mine")
    assert filled(tmp_path, [1, 3, 4], keep=1).steps == [4]
    assert len(list(tmp_path.glob("*/notes.txt"))) == 2


@pytest.mark.parametrize("kind", DAMAGE)
def test_resume_warns_and_takes_the_newest_that_verifies(run, kind):
    filled(run, [1, 2, 3])
    damage(run, 3, kind)
    wreck, checkpoints = get(file_of(run, 3)), mm.Checkpoints(run)
    with pytest.warns(RuntimeWarning, match="step 3 is damaged, so step 2 is used") as caught:
        assert resumed(checkpoints) == 2
    assert caught[0].filename.endswith("support.py")
    assert (checkpoints.steps, checkpoints.latest) == ([1, 2], 2)
    with pytest.raises(mm.CorruptError, match="step 3 is damaged"):
        resumed(checkpoints, 3)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        checkpoints.save(3, state_at(3))
    assert resumed(checkpoints) == 3
    # What cannot be shown to be a checkpoint is moved, not replaced.
    if kind in ("rotted-manifest", "zeroed", "empty"):
        assert get(file_of(run, 3) + ".damaged1") == wreck and "renamed" in str(caught[0].message)
    else:
        assert len(names_in(run)) == 3 and not caught


@pytest.mark.parametrize("kind", DAMAGE)
def test_a_run_whose_checkpoints_are_all_damaged_does_not_start_afresh(run, kind):
    filled(run, [1, 2])
    damage(run, 1, kind)
    put(file_of(run, 2), b"<html>")
    target = state_at(-1)
    with pytest.raises(mm.CorruptError, match=r"(?s)every checkpoint is damaged.*002.mms.*001.mms"):
        mm.Checkpoints(run).restore(target)
    assert target["step"] == -1 and (target["w"] == -1).all()


def test_a_mismatch_is_not_damage(run):
    checkpoints = filled(run, [1])
    checkpoints.save(2, {"w": np.ones(3, "float32"), "step": 2})
    with pytest.raises(mm.MismatchError, match=r"002.mms"):
        resumed(checkpoints)
    assert checkpoints.steps == [1, 2]


@pytest.mark.parametrize("kind", ["rotted-data", "truncated", "empty"])
def test_a_damaged_file_does_not_count_towards_keep(run, kind):
    filled(run, [1, 2, 3])
    damage(run, 3, kind)
    with warnings.catch_warnings(action="ignore"):
        assert filled(run, [4], keep=2).steps == [2, 4]
    assert steps_in(run) == [2, 3, 4]
    filled(run, [5], keep=2)
    assert steps_in(run) == ([3, 4, 5] if kind == "empty" else [4, 5])


def test_a_damaged_best_gives_way_to_the_second(run):
    filled(run, {1: 0.2, 2: 0.1, 3: 0.3})
    damage(run, 2)
    with pytest.warns(RuntimeWarning, match="step 2 is damaged"):
        assert filled(run, {4: 0.4}, keep=1, best="loss").best_step == 1
    assert steps_in(run) == [1, 4]


def test_a_run_that_goes_back_resumes_on_its_new_course(run):
    checkpoints = filled(run, [10, 20, 30], keep=3)
    assert resumed(checkpoints, 10) == 10
    checkpoints.save(11, state_at(11))
    again = mm.Checkpoints(run, keep=3)
    assert (again.steps, again.latest, resumed(again)) == ([11, 20, 30], 11, 11)
    assert filled(run, [12, 13], keep=3).steps == [11, 12, 13]


def test_nothing_is_pruned_until_the_new_checkpoint_is_durable(tmp_path, monkeypatch):
    checkpoints, events = filled(tmp_path, [1], keep=1), []
    for owner, call in (
        (File, "sync"),
        (Directory, naming := "rename_sparing" if WINDOWS else "link"),
        (Directory, "sync"),
        (Directory, "remove"),
    ):
        real = getattr(owner, call)

        def logged(*arguments, real=real, event=f"{owner.__name__}.{call}", **options):
            events.append(event)
            return real(*arguments, **options)

        monkeypatch.setattr(owner, call, logged)
    checkpoints.save(2, state_at(2))
    assert events[0] == "File.sync" and events[-1] == "Directory.remove"
    assert events.index(f"Directory.{naming}") < events.index("Directory.sync")

    def fail(_):
        raise OSError(errno.EIO, "No")

    monkeypatch.setattr(Directory, "sync", fail)
    with pytest.raises(OSError, match="No"):
        checkpoints.save(3, state_at(3))
    assert 2 in steps_in(tmp_path)


def test_a_reader_moves_on_if_its_choice_is_pruned(tmp_path, monkeypatch):
    from mmstore.checkpoints import manager

    writer = filled(tmp_path, [1], keep=1)

    def overtaken(path, base):
        monkeypatch.undo()
        writer.save(2, state_at(2))
        return mm.load(path)

    monkeypatch.setattr(manager, "load", overtaken)
    assert mm.Checkpoints(tmp_path).load()["step"] == 2


def test_a_fresh_optimizer_resumes_bit_for_bit(run):
    nn = (torch := pytest.importorskip("torch")).nn

    def new(seed):
        torch.manual_seed(seed)
        model = nn.Linear(4, 4)
        return {"model": model, "optimizer": torch.optim.Adam(model.parameters())}

    def train(state):
        state["optimizer"].zero_grad()
        state["model"](torch.ones(4)).square().sum().backward()
        state["optimizer"].step()
        return state["model"].weight.tolist()

    first, second = new(0), new(1)
    train(first)
    with mm.Checkpoints(run) as checkpoints:
        checkpoints.save(1, first, wait=False)
        expected = train(first)
    assert checkpoints.restore(second) == 1 and train(second) == expected


def test_a_target_that_cannot_change_in_place_is_refused(tmp_path):
    checkpoints = mm.Checkpoints(tmp_path)
    checkpoints.save(1, (np.ones(2), np.ones(2)))
    assert checkpoints.restore(pair := (np.zeros(2), np.zeros(2))) == 1 and pair[1].all()
    checkpoints.save(2, (np.ones(2), 7))
    with pytest.raises(mm.UnsupportedError, match="tuple cannot be changed in place"):
        checkpoints.restore(pair := (np.zeros(2), 0))
    assert not pair[0].any()


def test_a_relative_path_and_a_file_url_name_the_directory_for_good(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    checkpoints = mm.Checkpoints("run")
    monkeypatch.chdir("run")
    checkpoints.save(1, state_at(1))
    assert filled(f"file://{tmp_path}/run/", [2]).steps == steps_in(tmp_path / "run") == [1, 2]


def test_a_closed_one_reads_but_does_not_save(tmp_path):
    with filled(tmp_path, [1]) as checkpoints:
        pass
    checkpoints.close()
    assert resumed(checkpoints) == 1
    with pytest.raises(mm.UnsupportedError, match="closed"):
        checkpoints.save(2, {})
