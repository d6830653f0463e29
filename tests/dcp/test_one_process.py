"""The plug-in with no process group."""

import collections
import dataclasses
import io
import os
import threading

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp

import mmstore as mm
import mmstore.dcp
from mmstore.checkpoints.staging import Staging
from mmstore.dcp import LoadPlanner, Reader, SavePlanner, Writer
from mmstore.dcp._group import Ranks
from mmstore.system.file import Directory, File
from tests.dcp.states import (
    assert_same,
    blank_values,
    gathered,
    train,
    training_state,
    values,
    whole_tensors,
)

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


def save(state, path, planner=SavePlanner, **options):
    return dcp.save(state, storage_writer=Writer(path), planner=planner(), **options)


def load(state, path, planner=LoadPlanner):
    dcp.load(state, storage_reader=Reader(path), planner=planner())
    return state


def failure(call, *arguments, **options):
    with pytest.raises(dcp.CheckpointException) as caught:
        call(*arguments, **options)
    return caught.value.failures[0][0]


@pytest.fixture
def no_pickle(monkeypatch):
    for name in ("torch.save", "torch.load", "pickle.loads", "pickle.dumps"):
        monkeypatch.setattr(name, None)


def test_the_package_has_only_its_four_names():
    public = [name for name in vars(mmstore.dcp) if not name.startswith("_")]
    assert sorted(public) == ["LoadPlanner", "Reader", "SavePlanner", "Writer"]


def test_a_state_comes_back_with_no_pickle(tmp_path, no_pickle):
    path = tmp_path / "new" / "with spaces é"
    metadata = save({**whole_tensors(), **values(), "empty": {}}, path)
    blank = {name: torch.zeros_like(tensor) for name, tensor in whole_tensors().items()}
    assert_same(load({**blank, **blank_values()}, path), {**whole_tensors(), **values()})
    assert_same(mm.load(path), {**whole_tensors(), **values(), "empty": {}})
    assert metadata.state_dict_metadata["grid"].size == (7, 9, 2)
    assert metadata.state_dict_metadata == Reader(path).read_metadata().state_dict_metadata


@dataclasses.dataclass
class Settings:
    width: int
    scale: np.ndarray


@pytest.mark.parametrize("saver", [SavePlanner, dcp.DefaultSavePlanner])
@pytest.mark.parametrize("loader", [LoadPlanner, dcp.DefaultLoadPlanner])
def test_values_that_are_not_plain_work_with_any_planners(tmp_path, no_pickle, saver, loader):
    def state(n):
        return {
            "pair": (torch.ones(2) * n, n),
            "array": np.arange(n),
            "blob": io.BytesIO(bytes(n)),
            "rng": torch.Generator().manual_seed(n),
            "milestones": collections.Counter({30: n}),
            "list": [torch.tensor(n), {"bytes": bytes(n)}],
        }

    save(state(3), tmp_path, saver)
    found = load(state(1), tmp_path, loader)
    assert found["pair"][0].tolist() == [3, 3] and found["array"].tolist() == [0, 1, 2]
    assert found["rng"].initial_seed() == 3
    assert found["blob"].read() == bytes(3)
    assert found["milestones"] == {30: 3} and found["list"] == [3, {"bytes": bytes(3)}]


def test_any_layout_and_dtype_is_filled(tmp_path):
    image, waves = torch.rand(2, 3, 4, 5), torch.rand(4, dtype=torch.complex64)
    last = image.contiguous(memory_format=torch.channels_last)
    save({"a": last, "b": image, "c": image[:, 1], "d": waves.conj()}, tmp_path)
    target = {"a": torch.zeros_like(image), "b": torch.zeros_like(last, dtype=torch.float64)}
    target |= {"c": torch.nn.Parameter(torch.zeros(2, 4, 5)), "d": torch.zeros_like(waves).conj()}
    expected = {"a": image, "b": image.double(), "c": image[:, 1], "d": waves.conj()}
    assert_same(load(target, tmp_path), expected)


@pytest.mark.parametrize("loader", [LoadPlanner, dcp.DefaultLoadPlanner])
def test_a_tensor_is_filled_in_place_from_a_numpy_array(tmp_path, loader):
    save({"weight": np.ones((1, 2), "float32")}, tmp_path)
    model = torch.nn.Linear(2, 1, bias=False)
    load(model.state_dict(), tmp_path, loader)
    assert model.weight.tolist() == [[1, 1]]
    error = failure(load, {"weight": torch.zeros(3)}, tmp_path, loader)
    assert isinstance(error, mm.MismatchError) and "'weight' has shape (1, 2)" in str(error)


def test_a_numpy_array_in_the_place_of_a_tensor_is_a_mismatch(tmp_path):
    save({"weight": torch.ones(2)}, tmp_path)
    error = failure(load, {"weight": np.zeros(2, "float32")}, tmp_path)
    assert isinstance(error, mm.MismatchError) and "no tensor of torch's" in str(error)


def test_an_object_is_filled_since_no_class_comes_from_a_file(tmp_path, no_pickle):
    save({"settings": Settings(3, np.ones(2))}, tmp_path)
    load({"settings": (settings := Settings(0, np.zeros(2)))}, tmp_path)
    assert (settings.width, settings.scale.tolist()) == (3, [1, 1])
    error = failure(load, {"settings": settings}, tmp_path, dcp.DefaultLoadPlanner)
    assert isinstance(error, mm.UnsupportedError) and "'settings' holds an object" in str(error)


def test_the_planners_work_with_other_storage(tmp_path):
    dcp.save(values(), checkpoint_id=tmp_path, planner=SavePlanner())
    dcp.load(state := blank_values(), checkpoint_id=tmp_path, planner=LoadPlanner())
    assert_same(state, values())
    assert b"\x89MMS" in (tmp_path / "__0_0.distcp").read_bytes()


def test_subclasses_of_the_planners_have_their_say(tmp_path):
    class Halving(SavePlanner):
        def set_up_planner(self, state_dict, storage_meta=None, is_coordinator=False):
            super().set_up_planner({"new": state_dict}, storage_meta, is_coordinator)

        def transform_object(self, write_item, object):
            return object.half()

    class Doubling(LoadPlanner):
        def load_bytes(self, read_item, value):
            super().load_bytes(read_item, value)
            self.original_state_dict["new"]["step"] *= 2

    save({"w": torch.ones(2), "step": 4}, tmp_path, Halving)
    assert mm.load(tmp_path)["new"]["w"].dtype == torch.float16
    found = load({"new": {"w": torch.zeros(2), "step": 0}}, tmp_path, Doubling)
    assert_same(found, {"new": {"w": torch.ones(2), "step": 8}})


def test_a_planner_that_may_unpickle_is_refused(tmp_path):
    class Unpickling(dcp.DefaultLoadPlanner):
        def load_bytes(self, read_item, value):
            raise AssertionError

    save({"step": 1}, tmp_path)
    assert "Derive the planner" in str(failure(load, {"step": 0}, tmp_path, Unpickling))


def test_every_difference_is_listed_and_nothing_changes(tmp_path):
    save({"a": torch.ones(2), "b": torch.ones(3), "c": torch.ones(1)}, tmp_path)
    target = {"a": torch.zeros(2), "b": torch.zeros(4), "c": None, "d": 5}
    error = failure(load, target, tmp_path)
    assert isinstance(error, mm.MismatchError) and not target["a"].any()
    for line in (str(tmp_path), "'b' has shape (3,)", "the target no tensor", "missing: 'd'"):
        assert line in str(error)
    found = load({"a": target["a"], "d": 5}, tmp_path, lambda: LoadPlanner(allow_partial_load=True))
    assert_same(found, {"a": torch.ones(2), "d": 5})


def test_what_cannot_be_saved_leaves_the_old_checkpoint(tmp_path):
    save({"step": 1}, tmp_path)
    (cycle := []).append(cycle)
    for bad in (threading.Lock(), torch.empty(2, device="meta"), cycle):
        error = failure(save, {"step": 2, "bad": bad}, tmp_path)
        assert isinstance(error, mm.UnsupportedError) and "'bad" in str(error)
    with pytest.raises(mm.UnsupportedError, match="use_collectives"):
        save({"step": 2}, tmp_path, use_collectives=False)
    with pytest.raises(mm.UnsupportedError, match="not the path of a directory"):
        Writer("memory://run")
    assert mm.load(tmp_path) == {"step": 1} and len(os.listdir(tmp_path)) == 2


def test_a_directory_with_no_index_says_so(tmp_path):
    assert "its save did not finish" in str(failure(load, {"step": 0}, tmp_path))


def test_one_writer_and_a_cached_plan_serve_many_saves(tmp_path):
    writer, planner = Writer(tmp_path / "a"), dcp.DefaultSavePlanner(enable_plan_caching=True)
    for step, name in enumerate("aab"):
        state = {"w": torch.ones(2) * step, "step": step}
        dcp.save(state, checkpoint_id=tmp_path / name, storage_writer=writer, planner=planner)
        assert_same(mm.load(tmp_path / name), state)


def test_a_fresh_optimizer_resumes_bit_for_bit(tmp_path):
    ranks, state, fresh = Ranks(), training_state(0), training_state(1)
    train(state, torch.Generator())
    staged = ranks.stage(state, Staging().stage)
    train(state, torch.Generator())
    ranks.save(staged, tmp_path)
    train(ranks.restore(tmp_path, fresh), torch.Generator())
    assert_same(gathered(fresh), gathered(state))


def test_each_step_is_on_the_disk_before_the_next_relies_on_it(tmp_path, monkeypatch):
    save({"step": 1}, tmp_path)
    events = []

    def record(kind, method, describe):
        original = getattr(kind, method)

        def recorded(self, *arguments, **options):
            events.append(f"{method.removesuffix('_sparing')} {describe(self, *arguments)}")
            return original(self, *arguments, **options)

        monkeypatch.setattr(kind, method, recorded)

    record(File, "sync", lambda f: "." if os.path.isdir(f.name) else os.path.basename(f.name)[:4])
    record(Directory, "rename", lambda _, old, new: new[:4])
    record(Directory, "rename_sparing", lambda _, old, new: new[:4])  # on Windows
    record(Directory, "remove", lambda _, name: name[:4])
    save({"step": 2}, tmp_path)
    assert events == ["sync rank", "sync .", "sync inde", "rename inde", "sync .", "remove rank"]
