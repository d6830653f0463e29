"""What earlier releases kept in other formats' metadata, and in checkpoints, must still load."""

import shutil
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import mmstore as mm

DATA = Path(__file__).parents[1] / "data/exports-1"


def state():
    weight = np.arange(6, dtype=np.float32).reshape(2, 3)
    layers = {1: (weight, None), "a/b": np.array([1.5, -2], ml_dtypes.bfloat16)}
    return {"layers": layers, "tied": weight, "step": 7}


def check(loaded):
    expected = state()
    assert list(loaded) == list(expected) and loaded["step"] == 7
    weight, nothing = loaded["layers"][1]
    assert type(loaded["layers"][1]) is tuple and nothing is None
    assert np.shares_memory(weight, loaded["tied"])
    np.testing.assert_array_equal(weight, expected["tied"], strict=True)
    np.testing.assert_array_equal(loaded["layers"]["a/b"], expected["layers"]["a/b"], strict=True)


@pytest.mark.parametrize("name", ["state.safetensors", "state.npz", "state.zarr", "state.index"])
def test_an_export_has_its_structure_ties_and_attributes(name):
    check(mm.load(DATA / name))
    with mm.open(DATA / name) as store:
        assert store.attrs["note"] == (1, "é") and not store.verify().damaged


def test_a_run_resumes_and_is_pruned(tmp_path):
    run = shutil.copytree(DATA / "run", tmp_path / "run")
    with mm.Checkpoints(run, keep=1, best="loss") as checkpoints:
        assert (checkpoints.steps, checkpoints.best_step) == ([10, 20], 10)
        check(checkpoints.load())
        checkpoints.save(30, state(), metrics={"loss": 0.75})
        assert checkpoints.steps == [10, 30]
