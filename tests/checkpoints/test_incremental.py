"""`incremental` and `compress`: what is stored, which bases stay, and what damage to one does."""

import errno
import os
import shutil
import struct
import uuid
import warnings
from pathlib import Path
from unittest import mock

import fsspec
import msgspec
import numpy as np
import pytest

import mmstore as mm
from mmstore.checkpoints import incremental, ranks
from mmstore.checkpoints.folders import open_folder
from mmstore.checkpoints.survey import survey
from mmstore.formats.sharded import index
from mmstore.system.file import File
from tests.checkpoints.support import file_of, get, names_in, put
from tests.checkpoints.test_checkpoints import run  # noqa: F401
from tests.checkpoints.test_history import unsynced  # noqa: F401
from tests.checkpoints.tuning import (
    FROZEN,
    assert_equal,
    bases_in,
    born,
    continued,
    noise,
    rot,
    tuned,
)

# ruff: noqa: F811
pytestmark = [
    pytest.mark.filterwarnings("error::RuntimeWarning"),
    pytest.mark.usefixtures("unsynced"),
]
DATA = Path(__file__).parents[1] / "data"


def shard_if(is_sharded, monkeypatch):
    if is_sharded:
        pytest.importorskip("torch")
        monkeypatch.setattr(ranks, "own_part", lambda *_: "shards")


@pytest.fixture(params=["path", "memory", "sharded"])
def place(request, tmp_path, monkeypatch):
    """A directory for a run. In a sharded one this process is the only rank."""
    if request.param == "sharded":
        shard_if(True, monkeypatch)
    if request.param != "memory":
        yield str(tmp_path / "é[1]")
        return
    yield (url := f"memory://{uuid.uuid4().hex}/run")
    fsspec.filesystem("memory").rm(url.removesuffix("/run"), recursive=True)


def path_of(directory, step):
    return next(f"{directory}/{n}" for n in names_in(directory) if n.startswith(f"step-{step:012}"))


def steps_in(directory):
    return [int(name[5:17]) for name in names_in(directory) if name.startswith("step-")]


def size_of(directory):
    return sum(file.stat().st_size for file in Path(directory).rglob("*") if file.is_file())


def restored(directory, step=None):
    """Return the step that a default `Checkpoints` restores, and the state."""
    state = tuned(1000, merges=1000)
    return mm.Checkpoints(directory).restore(state, step), state


@pytest.mark.parametrize("compress", [False, True])
@pytest.mark.parametrize("wait", [True, False])
def test_frozen_weights_are_stored_once_across_restarts(place, compress, wait):
    for steps in ([1], [2, 3], [4]):
        continued(place, steps, compress=compress, wait=wait)
    (base,) = bases_in(place)
    assert (len(get(f"{place}/{base}")) < FROZEN) == compress
    for entry in survey(open_folder(place)).entries:
        assert entry.bases == (base,) and entry.nbytes < FROZEN / 10
        assert_equal(mm.load(path_of(place, entry.step)), tuned(entry.step))
        assert_equal(restored(place, entry.step)[1], tuned(entry.step))


@pytest.mark.parametrize("compress", [False, True])
def test_ten_lora_checkpoints_take_the_base_and_the_adapters(tmp_path, compress):
    nn = (torch := pytest.importorskip("torch")).nn

    def new(seed):
        torch.manual_seed(seed)
        frozen = nn.Sequential(*[nn.Linear(512, 512) for _ in range(6)]).requires_grad_(False)
        model = nn.Sequential(*frozen, nn.Linear(512, 4), nn.Linear(4, 512))
        model[1].weight = model[0].weight
        return {"model": model, "opt": torch.optim.Adam(model[6:].parameters())}

    def train(state):
        state["opt"].zero_grad()
        state["model"](torch.ones(512)).square().sum().backward()
        state["opt"].step()
        return state["model"][7].weight.tolist()

    state, fresh = new(0), new(1)
    with mm.Checkpoints(tmp_path, incremental=True, compress=compress) as checkpoints:
        for step in range(10):
            train(state)
            checkpoints.save(step, state, wait=False)
    sizes = [p.nbytes * (30 if p.requires_grad else 1) for p in state["model"].parameters()]
    assert size_of(tmp_path) <= 1.05 * sum(sizes)
    assert checkpoints.restore(fresh) == 9 and train(fresh) == train(state)


def test_compress_alone_makes_steps_that_need_no_other_file(place):
    continued(place, [1, 2], incremental=False, compress=True, keep=1)
    (entry,) = survey(open_folder(place)).entries
    assert entry.nbytes < FROZEN and not entry.bases and len(names_in(place)) == 1
    assert_equal(restored(place)[1], tuned(2))


def test_a_run_in_which_everything_changes_gets_the_files_of_a_default_one(tmp_path):
    states = {step: tuned(step, merges=step) for step in range(4)}
    for name in ("on", "off"):
        continued(tmp_path / name, states, incremental=name == "on", keep=2)
    assert names_in(tmp_path / "on") == names_in(tmp_path / "off")
    assert get(file_of(tmp_path / "on", 3)) == get(file_of(tmp_path / "off", 3))


def test_weights_that_are_frozen_later_get_a_base_that_has_only_them(place):
    states = {
        step: tuned(step, merges=min(step, 3)) | {"c": noise(step, 9000)} for step in range(7)
    }
    continued(place, states, keep=2)
    assert born(place) == [4]
    assert [name[0] for name in mm.load(f"{place}/{bases_in(place)[0]}")] == ["a", "b"]
    assert_equal(mm.load(path_of(place, 6)), states[6])


def test_a_merge_starts_a_base_at_once_and_the_old_goes_with_its_last_step(place):
    continued(place, {step: tuned(step, merges=int(step > 2)) for step in (1, 2, 3)}, keep=2)
    assert born(place) == [1, 3]
    assert_equal(restored(place, 2)[1], tuned(2))
    continued(place, {4: tuned(4, merges=1)}, keep=2)
    assert born(place) == [3]


def test_a_part_that_settles_is_not_stored_again_for_ever(tmp_path):
    states = {step: tuned(step) | {"c": noise(min(step, 2), 12_000)} for step in range(1, 12)}
    continued(tmp_path, states)
    first, second = born(tmp_path)
    assert first == 1 and 3 < second < 9 and os.path.getsize(file_of(tmp_path, 11)) < 20_000


def test_weights_that_drift_get_new_bases_so_that_no_delta_grows_large(tmp_path):
    weights, rng = noise(0, 100_000), np.random.default_rng(0)
    with mm.Checkpoints(tmp_path, incremental=True) as checkpoints:
        for step in range(20):
            weights[rng.integers(0, weights.size, 1000)] = noise(step + 1, 1000)
            checkpoints.save(step, {"w": weights})
            assert os.path.getsize(file_of(tmp_path, step)) < weights.nbytes / 6
    assert 2 <= len(born(tmp_path)) <= 4 and (checkpoints.load()["w"] == weights).all()


@pytest.mark.parametrize(("keep", "expected"), [(None, [0]), (3, [0]), (1, [1])])
def test_trained_weights_stay_in_a_base_only_while_it_saves_space(tmp_path, keep, expected):
    continued(tmp_path, {k: tuned(k) | {"a": noise(k + 7, 30_000)} for k in range(4)}, keep=keep)
    assert born(tmp_path) == expected


@pytest.mark.parametrize("compress", [False, True])
def test_the_optimizer_is_in_the_step_and_is_compressed_only_if_that_is_asked(place, compress):
    continued(place, {1: tuned(1) | {"opt": {"exp_avg": np.zeros(9000)}}}, compress=compress)
    assert (survey(open_folder(place)).entries[0].nbytes < 72_000) == compress
    assert not [name for name in mm.load(f"{place}/{bases_in(place)[0]}") if "exp_avg" in name]


def test_tensors_of_any_layout_are_shared_and_may_come_and_go(tmp_path):
    grid = noise(0, 64 * 640).reshape(64, 640)
    blocked = mm.repack(grid.reshape(8, 16, 16, 20), "nChw8c")
    odd = [grid.T, grid[::-2, ::3], grid.astype(">f4"), blocked, np.ones(()), np.ones((0, 2))]
    for number, tensor in enumerate(odd):
        states = {k: {"w": tensor, f"new{k}": np.ones(0), "step": k} for k in (1, 2)}
        checkpoints = continued(run := tmp_path / str(number), states)
        assert born(run) == [1] * bool(np.size(tensor))
        assert os.path.getsize(file_of(run, 2)) < 20_000
        assert np.array_equal(checkpoints.load()["w"], tensor)


def test_an_open_store_is_saved_against_the_base_too(tmp_path, path):
    mm.save(tuned(1), path)
    with mm.open(path) as store:
        continued(tmp_path / "run", {1: store, 2: store})
    assert born(tmp_path / "run") == [1]
    assert_equal(mm.load(file_of(tmp_path / "run", 2)), tuned(1))


def test_a_default_one_continues_and_prunes_an_incremental_run_and_the_reverse(place):
    continued(place, [1, 2])
    continued(place, [3], incremental=False, keep=2)
    assert born(place) == [1] and restored(place, 2)[0] == 2
    continued(place, [4], incremental=False, keep=2)
    assert born(place) == [] and steps_in(place) == [3, 4]
    continued(place, [5, 6], keep=2)
    assert born(place) == [5] and steps_in(place) == [5, 6]


def test_the_best_step_keeps_its_base(place):
    checkpoints = mm.Checkpoints(place, keep=1, best="loss", incremental=True)
    for step, loss in enumerate([5, 1, 5, 5]):
        checkpoints.save(step, tuned(step, merges=step // 2), metrics={"loss": loss})
    assert (steps_in(place), born(place)) == ([1, 3], [0, 2])
    assert_equal(restored(place, 1)[1], tuned(1))


def test_a_step_that_is_saved_again_or_after_going_back_harms_no_other(place):
    checkpoints = continued(place, {k: tuned(k, merges=k // 30) for k in (10, 20, 30)})
    for step in (10, 11, 30):
        checkpoints.save(step, tuned(step + 1))
    assert born(place) == [10]
    for step, expected in {10: 11, 11: 12, 20: 20, 30: 31}.items():
        assert_equal(mm.load(path_of(place, step)), tuned(expected))


@pytest.mark.parametrize("is_sharded", [False, True])
def test_the_directory_can_be_moved_or_copied(tmp_path, monkeypatch, is_sharded):
    shard_if(is_sharded, monkeypatch)
    continued(tmp_path / "old", [1, 2])
    shutil.copytree(tmp_path / "old", tmp_path / "copy")
    os.rename(tmp_path / "old", tmp_path / "moved")
    for new in (tmp_path / "copy", tmp_path / "moved"):
        assert continued(new, [3], keep=2).steps == [2, 3] and born(new) == [1]
        assert_equal(restored(new, 2)[1], tuned(2))


@pytest.mark.parametrize("is_sharded", [False, True])
@pytest.mark.symlinks
def test_a_link_to_another_run_is_read_and_not_leant_on(tmp_path, monkeypatch, is_sharded):
    shard_if(is_sharded, monkeypatch)
    continued(old := tmp_path / "old", [5])
    (new := tmp_path / "new").mkdir()
    os.symlink(step := path_of(old, 5), new / os.path.basename(step))
    assert_equal(restored(new)[1], tuned(5))
    continued(new, [6, 7], keep=2)
    os.remove(old / bases_in(old)[0])
    with pytest.raises(mm.CorruptError, match="step 5 is damaged"):
        mm.Checkpoints(new).restore(tuned(5), 5)
    shutil.rmtree(old)
    assert_equal(restored(new, 7)[1], tuned(7))


def spoil(directory, base, kind):
    file = f"{directory}/{base}"
    if kind == "missing":
        open_folder(directory).remove(base)
    elif kind == "wrong":
        mm.save(tuned(0, merges=77), file)
    elif kind == "rotted":
        rot(file)
    else:
        put(file, get(file)[: {"truncated": 20_000, "empty": 0}[kind]])


@pytest.mark.parametrize("kind", ["missing", "wrong", "rotted", "truncated", "empty"])
def test_a_step_without_its_base_is_damaged_even_if_the_target_could_stand_in(place, kind):
    continued(place, {k: tuned(k, merges=k // 3) for k in (1, 2, 3, 4)})
    spoil(place, bases_in(place)[1], kind)
    flagged = [entry.step for entry in survey(open_folder(place)).entries if entry.damage]
    assert flagged == ([] if kind == "rotted" else [4, 3])
    checkpoints, state = mm.Checkpoints(place), tuned(3, merges=1)
    with pytest.raises(mm.CorruptError, match="step 4 is damaged"):
        checkpoints.restore(state, 4)
    assert_equal(state, tuned(3, merges=1))
    with pytest.warns(RuntimeWarning, match="is damaged, so step 2 is used"):
        assert checkpoints.restore(state) == 2
    assert_equal(state, tuned(2))


@pytest.mark.parametrize("compress", [False, True])
@pytest.mark.parametrize("kind", ["missing", "rotted", "truncated"])
def test_a_run_heals_after_damage_to_the_base_that_it_wrote(place, kind, compress):
    checkpoints = continued(place, [1, 2], keep=2, compress=compress)
    spoil(place, bases_in(place)[0], kind)
    with warnings.catch_warnings(record=True, action="always") as caught:
        checkpoints.save(3, tuned(3))
    assert kind == "missing" or "the steps that need it (1, 2)" in str(caught[0].message)
    assert (checkpoints.steps, steps_in(place)) == ([3], [1, 2, 3])
    assert_equal(mm.load(path_of(place, 3)), tuned(3))
    checkpoints.save(4, tuned(4))
    assert (steps_in(place), born(place)) == ([3, 4], [3])


@pytest.mark.parametrize("is_incremental", [True, False])
def test_silent_damage_to_an_older_base_is_found_before_pruning(place, monkeypatch, is_incremental):
    """Step 1 is whole, 2 to 4 share a base, and from 5 on nothing reads that base to save."""
    continued(place, [0, 1], incremental=False)
    continued(place, [2, 3, 4])
    checkpoints = continued(place, {5: tuned(5, 1)}, keep=5, incremental=is_incremental)
    for step in range(1, 5):
        checkpoints.load(step)
    # As on a failing disk, nothing but the bytes shows it.
    folder = type(open_folder(place))
    listed, listing = open_folder(place).listing("base-"), folder.listing
    monkeypatch.setattr(
        folder, "listing", lambda *a: {k: listed.get(k, v) for k, v in listing(*a).items()}
    )
    rot(f"{place}/{bases_in(place)[0]}")
    with pytest.warns(RuntimeWarning, match=r"the steps that need it \(2, 3, 4\)"):
        checkpoints.save(6, tuned(6, 1))
    assert checkpoints.steps == [1, 5, 6]


def test_damage_to_a_tensor_that_only_older_steps_need_is_found_too(tmp_path):
    checkpoints = continued(tmp_path, [1, 2], keep=2)
    rot(f"{tmp_path}/{bases_in(tmp_path)[0]}")
    with pytest.warns(RuntimeWarning, match="a base is damaged"):
        checkpoints.save(3, {"b": tuned(3)["b"]})


def test_a_base_that_the_disk_cannot_read_is_replaced(tmp_path, monkeypatch):
    checkpoints, read = continued(tmp_path, [1]), File.read_into

    def failing(file, out, offset):
        if "base-000000000001" in file.name:
            raise OSError(errno.EIO, "Input/output error")
        read(file, out, offset)

    monkeypatch.setattr(File, "read_into", failing)
    with pytest.warns(RuntimeWarning, match="cannot be read"):
        checkpoints.save(2, tuned(2))
    assert_equal(checkpoints.load(), tuned(2))


def test_damage_to_the_source_is_not_blamed_on_the_base(tmp_path, path):
    checkpoints = continued(run := tmp_path / "run", [1])
    mm.save(tuned(2), path)
    rot(str(path))
    with mm.open(path) as store, pytest.raises(mm.CorruptError, match=os.path.basename(path)):
        checkpoints.save(2, store)
    assert checkpoints.steps == [1] and born(run) == [1]


def test_a_base_that_is_put_back_mends_its_steps(tmp_path):
    checkpoints = continued(run := tmp_path / "run", [1])
    (base,) = bases_in(run)
    os.rename(run / base, tmp_path / base)
    assert checkpoints.steps == []
    os.rename(tmp_path / base, run / base)
    assert checkpoints.steps == [1]


def test_a_step_that_cannot_be_read_keeps_the_bases_that_it_may_need(run):
    checkpoints = continued(run, [1, 2], keep=1)
    whole = get(file_of(run, 2))
    put(file_of(run, 2), whole[:-10])
    for step in (3, 4, 5, 6):
        checkpoints.save(step, tuned(step, merges=1 + step // 5))
    assert born(run) == [1, 5]
    put(file_of(run, 2), whole)
    assert_equal(mm.load(file_of(run, 2)), tuned(2))


@pytest.mark.parametrize("is_sharded", [False, True])
def test_a_copy_of_a_step_beside_it_keeps_its_base(tmp_path, monkeypatch, is_sharded):
    shard_if(is_sharded, monkeypatch)
    checkpoints = continued(tmp_path, [1, 2], keep=1)
    copy = (shutil.copytree if is_sharded else shutil.copy)(
        path_of(tmp_path, 2), tmp_path / "x.mms"
    )
    checkpoints.save(3, tuned(3, merges=1))
    assert_equal(mm.load(copy), tuned(2))
    (shutil.rmtree if is_sharded else os.remove)(copy)
    checkpoints.save(4, tuned(4, merges=1))
    assert born(tmp_path) == [3]


def test_other_files_under_the_name_of_a_base_stay(run):
    checkpoints = continued(run, [])
    mm.save(tuned(0), f"{run}/base-{0:012}-{'0' * 16}.mms")
    put(f"{run}/base-{0:012}-{'1' * 16}.mms", b"notes")
    put(f"{run}/base-model.mms", b"")
    theirs = names_in(run)
    checkpoints = continued(run, [1], incremental=False)
    assert names_in(run)[:3] == theirs and checkpoints.steps == [1]


def test_a_delta_against_another_step_is_not_taken_for_a_checkpoint(tmp_path):
    continued(tmp_path, [1, 2], incremental=False)
    attrs = dict(mm.open(file_of(tmp_path, 2)).attrs)
    mm.save(tuned(2), file_of(tmp_path, 2), attrs=attrs, base=file_of(tmp_path, 1))
    with pytest.warns(RuntimeWarning, match="no base of this run"):
        assert restored(tmp_path)[0] == 1


def test_a_save_that_fails_frees_its_base(place):
    checkpoints, write = continued(place, []), incremental.write

    def full(contents, path, *args, **options):
        write(contents, path, *args, **options)
        raise OSError(errno.ENOSPC, "No space")

    with mock.patch.object(incremental, "write", full), pytest.raises(OSError, match="No space"):
        checkpoints.save(1, tuned(1))
    assert born(place) == []


@pytest.mark.parametrize("run", ["memory"], indirect=True)
def test_at_a_url_a_base_is_freed_only_if_it_is_older_than_the_run(run, tmp_path):
    continued(tmp_path, {k: tuned(k, merges=k // 3) for k in (1, 2, 3)})
    killed, in_flight = bases_in(tmp_path)
    put(f"{run}/{killed}", get(f"{tmp_path}/{killed}"))
    checkpoints = continued(run, [])
    put(f"{run}/{in_flight}", get(f"{tmp_path}/{in_flight}"))
    checkpoints.save(5, tuned(5))
    assert born(run) == [3, 5]


@pytest.mark.parametrize("merges", [0, 1])
def test_a_save_in_a_signal_handler_frees_no_base_of_the_one_it_interrupts(tmp_path, merges):
    checkpoints, write = continued(tmp_path, [1, 2], keep=1), incremental.write

    def interrupted(contents, path, *args, **options):
        if path == file_of(tmp_path, 4):
            checkpoints.save(3, tuned(3, merges=2))
        write(contents, path, *args, **options)

    with mock.patch.object(incremental, "write", interrupted):
        checkpoints.save(4, tuned(4, merges))
    assert_equal(checkpoints.load(4), tuned(4, merges))


def test_a_reader_whose_choice_is_saved_again_on_another_base_reads_that(tmp_path, monkeypatch):
    from mmstore.checkpoints import manager

    writer = continued(tmp_path, [1, 2], keep=1)

    def overtaken(path, base):
        monkeypatch.undo()
        writer.save(2, tuned(2, merges=1))
        return mm.load(path, base=base)

    monkeypatch.setattr(manager, "load", overtaken)
    assert_equal(mm.Checkpoints(tmp_path).load(), tuned(2, merges=1))


@pytest.mark.parametrize("option", ["incremental", "compress"])
def test_only_an_index_that_needs_it_has_version_2(tmp_path, monkeypatch, option):
    shard_if(True, monkeypatch)
    for step, version in ((1, 1), (2, 2)):
        continued(tmp_path, [step], **{"incremental": False, option: version == 2})
        data = get(f"{path_of(tmp_path, step)}/index.mmsi")
        assert data[16:20] == struct.pack("<I", version)
        assert len(msgspec.json.decode(data[20:])["files"][0]) == 2 * version
    with pytest.raises(mm.UnsupportedError, match=f"`{option}` must be True or False"):
        mm.Checkpoints(tmp_path, **{option: "zstd"})


@pytest.mark.parametrize("form", ["../{}", "/{}", "{}\n", "{}/../x", "model.mms", ""])
def test_an_index_can_name_nothing_but_a_base(tmp_path, monkeypatch, form):
    shard_if(True, monkeypatch)
    continued(tmp_path, [1])
    found = index.read_index(step := path_of(tmp_path, 1))
    found.files = [msgspec.structs.replace(f, base=form.format(f.base)) for f in found.files]
    index.commit(step, found)
    with pytest.raises(mm.FormatError, match="the index is invalid"):
        mm.load(step)


@pytest.mark.parametrize(("name", "count"), [("run", 1), ("sharded", 2)])
def test_released_directories_are_read_and_continued(tmp_path, name, count):
    def state(step):
        frozen = (np.arange(64 * 32, dtype="float32") % 251).reshape(64, 32)
        frozen[40, 1] = step
        return {"frozen": frozen, "adapter": np.full((4, 8), step, "float32"), "step": step}

    copy = shutil.copytree(DATA / "incremental-1" / name, tmp_path / name)
    for step in (1, 2):
        assert_equal(mm.load(path_of(copy, step), framework="numpy"), state(step))
    continued(copy, {3: state(3)}, keep=2)
    assert born(copy) == [1] * count + [3] * (name == "sharded")
    assert_equal(mm.Checkpoints(copy).load(2), state(2))
