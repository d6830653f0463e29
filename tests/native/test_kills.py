"""Real `SIGKILL`s of real processes."""

import re

import numpy as np
import pytest

import mmstore as mm
from tests.native.helpers import Child, report, run_python, values
from tests.systems import WINDOWS


# Windows starts an interpreter for each writer, and may replace only a file that has no readers.
@pytest.mark.parametrize(("count", "readers"), [(3, 1), (3, 0)] if WINDOWS else [(200, 2)])
def test_kills_while_readers_watch(tmp_path, count, readers):
    code = "from tests.native.soak import main; main()"
    output = run_python(code, "--kills", count, "--readers", readers, "--directory", tmp_path)
    kills, commits, readings = map(int, re.findall(r"\d+", output.replace(",", "")))
    assert kills == count and commits >= count // 2 and readings >= readers * count // 20


def test_writes_in_place_outlive_a_kill_and_the_next_writer_seals_them(path):
    mm.save({"a": np.zeros(3), "b": np.zeros(2)}, path)

    def write(pause):
        store = mm.open(path, "r+")
        store["a"][1] = 5
        pause()

    Child(write).wait_for_pause().kill()
    assert report(path) == ([], ["a"])
    with pytest.warns(RuntimeWarning, match="'a'.*unsealed") as caught:
        assert mm.load(path)["a"].tolist() == [0, 5, 0]
    assert len(caught) == 1
    with mm.open(path, "r+") as store:
        store["b"][0] = 7
    assert report(path) == ([], [])
    assert {k: v.tolist() for k, v in mm.load(path).items()} == {"a": [0, 5, 0], "b": [7, 0]}


def test_the_next_writer_gives_back_the_space_of_a_killed_transaction(path):
    mm.save({"a": np.ones(2)}, path)
    size = path.stat().st_size

    def write(pause):
        with mm.open(path, "r+") as store, store.transaction():
            store["a"] = np.zeros(1 << 18)
            pause()

    Child(write).wait_for_pause().kill()
    assert path.stat().st_size > 1 << 21
    mm.open(path, "r+").close()
    assert (values(path), path.stat().st_size) == ({"a": [1, 1]}, size)
