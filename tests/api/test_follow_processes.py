"""A server in one process, and a trainer in another that never waits for it."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import mmstore as mm
from tests.systems import WINDOWS

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
VERSIONS = 40

TRAINER = """
import contextlib, sys
import mmstore as mm
from tests.api.test_follow_processes import new_run, step

way, path = sys.argv[1:]
while True:
    if way == "network":
        with mm.map_network(path, run := new_run()) as mapped:
            for _ in range(50):
                step(run)
                mapped.flush() if run["step"] % 7 == 0 else mapped.commit()
                if run["step"] % 20 == 0:
                    mapped.snapshot("latest")
    elif way == "store":
        run = mm.load(path)
        with mm.open(path, "r+") as store:
            for _ in range(10):
                step(run)
                mm.save(run, store)
            store.compact()
    else:
        run = mm.load(path)
        for _ in range(50):
            step(run)
            options = {"max_shard_size": 300_000} if way == "shards" else None
            mm.save(run, path, sync=False, compress=way == "compress", options=options)
"""


def new_run():
    layers = {f"w{number}": np.zeros(size) for number, size in enumerate([30_000, 5, 30_000, 999])}
    return {**layers, "frozen": np.arange(30_000.0), "step": 0}


def step(run):
    for name in ("w0", "w1", "w2", "w3"):
        run[name] += 1
    run["step"] += 1


def assert_whole(run):
    assert all((run[name] == run["step"]).all() for name in ("w0", "w1", "w2", "w3"))
    assert np.array_equal(run["frozen"], np.arange(30_000))


@pytest.mark.parametrize(
    ("way", "name"),
    [
        *((way, "m.mms") for way in ("network", "store", "save", "compress")),
        ("save", "m.safetensors"),
        ("save", "m.zarr"),
        ("shards", "model.safetensors.index.json"),
    ],
)
def test_a_server_never_sees_half_a_version(way, name, tmp_path):
    if WINDOWS and way != "network":
        pytest.skip("Windows may refuse to replace a file that the server has mapped")
    mm.save(new_run(), path := tmp_path / name)
    mapped = mm.map_network(path, served := new_run(), "r")
    mapped.refresh()
    command, steps = [sys.executable, "-c", TRAINER, way, os.fspath(path)], [0]
    for life in range(1, 4):
        with subprocess.Popen(command, cwd=Path(__file__).parents[2]) as trainer:
            try:
                while len(set(steps)) < life * VERSIONS // (10 if name == "m.zarr" else 1):
                    assert trainer.poll() is None
                    mapped.store.wait(1)
                    assert_whole(served)  # now that the trainer has gone on
                    try:
                        mapped.refresh()
                    except mm.BusyError:  # on a busy machine it may be outrun
                        assert served["step"] == steps[-1]
                    assert_whole(served)
                    steps.append(served["step"])
            finally:
                trainer.kill()
        mapped.refresh()
        assert_whole(served)
        assert served["step"] == mm.load(path)["step"]
        steps.append(served["step"])
    assert steps == sorted(steps)
