"""Real TensorFlow, in the interpreter that TENSORFLOW_PYTHON names, on both sides of mmstore."""

import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest

import mmstore as mm
from mmstore.formats.tensorflow.bundle import PLAIN
from tests.formats.wire import CODES, Bundle
from tests.real.conftest import absent

NAMES = ["träining", "saved_model", "shards", "slices", "keys"]
GRID = np.arange(24.0).reshape(2, 3, 4)
OURS = {
    **{dtype: GRID.astype(dtype).T for dtype in PLAIN.values()},
    "scalar": np.array(7),
    "strings": [[b"a", b""], [b"\0" * 300, b"d"]],
    "empty": np.zeros((0, 3)),
}


def tensorflow(verb, folder):
    if not (python := os.environ.get("TENSORFLOW_PYTHON")):
        absent("TENSORFLOW_PYTHON is not the path of an interpreter that has TensorFlow")
    command = [python, "-I", Path(__file__).with_name("tensorflow_side.py"), verb, folder]
    env = {**os.environ, "KERAS_BACKEND": "tensorflow"}
    done = subprocess.run(command, capture_output=True, text=True, env=env, timeout=300)
    assert done.returncode == 0, done.stderr
    return json.loads((folder / "result.json").read_text())


def described(value, dtype=None):
    if isinstance(value, np.ndarray):
        return [dtype or value.dtype.name, list(value.shape), value.tobytes().hex()]
    array = np.array(value, object)
    return ["string", list(array.shape), [string.hex() for string in array.flat]]


def listed(path):
    with mm.open(path) as store:
        true = {name: tensor.attrs.get("tensorflow_dtype") for name, tensor in store.items()}
    values = mm.load(path).items()
    return {n: described(v, true.get(n)) for n, v in values if true.get(n) != "variant"}


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    """A folder of TensorFlow's checkpoints, moved since, and what it read from them."""
    folder = tmp_path_factory.mktemp("tensorflow") / "first"
    folder.mkdir()
    found = tensorflow("write", folder)
    return folder.rename(folder.with_name("moved")), found


def test_both_directions(written, tmp_path):
    # One test, so that parallel workers do not each start TensorFlow.
    folder, theirs = written
    for name in NAMES:
        assert listed(folder / name) == theirs[name], name
        mm.transfer(folder / name, tmp_path / "between.mms")
        for _ in range(2):  # the second replaces the first
            mm.save(mm.open(tmp_path / "between.mms"), tmp_path / name, format="tensorflow")
    with mm.open(folder / "träining") as store:
        roles = [(tensor.role, tensor.attrs.get("name", "")) for tensor in store.values()]
    assert [role for role, name in roles if "/moving_" in name] == ["aux"] * 2
    assert [role for role, name in roles if "lstm_cell/" in name] == ["param"] * 3
    assert [role for role, name in roles if name.startswith("adam/")] == ["optimizer"] * 16
    assert list(mm.open(folder / "saved_model/saved_model.pb")) == list(mm.open(folder / "shards"))

    mm.save(OURS, tmp_path / "ours", format="tensorflow", attrs={"unseen": True})
    # Other tests rely on such files, which only a big-endian or an early TensorFlow writes.
    crafted = Bundle(">").add(b"strings", np.array(OURS["strings"], object))
    for dtype in CODES:
        crafted.add(dtype.encode(), GRID.astype(dtype))
    crafted.write(tmp_path / "crafted", compress=True)

    back = tensorflow("read", tmp_path)
    for name in [*NAMES, "following"]:
        assert back[name] == theirs[name], name
    assert back["ours"] == {name: described(value) for name, value in OURS.items()}
    assert back["by_reader"] == GRID.T.tolist()
    assert back["crafted"] == listed(tmp_path / "crafted")
