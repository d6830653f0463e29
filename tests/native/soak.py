"""Kill a writer again and again while readers check what they see.

    python -m tests.native.soak --kills 10000

Every commit leaves a state that follows from its `step` attribute, so anyone can check it.
"""

import argparse
import collections
import os
import random
import tempfile
import time
import warnings
from contextlib import suppress
from pathlib import Path

import numpy as np

import mmstore as mm
from mmstore.system import atomic_file
from tests.native.helpers import Child
from tests.systems import WINDOWS

SIZES = {"small": 5, "medium": 3000, "large": 40_000}
LOG_LENGTH = 50
REFUSALS = [mm.BusyError] if WINDOWS else []  # to replace a file that the readers have open


class Counter:
    """A number that processes share."""

    def __init__(self, path):
        self._path, self._cell = (
            path,
            np.memmap(path, np.int64, "r+" if path.exists() else "w+", shape=1),
        )

    def __reduce__(self):
        return Counter, (self._path,)

    def get(self):
        return int(self._cell[0])

    def set(self, value):
        self._cell[0] = value


def expected(step):
    """Return the tensors of a step. Sizes vary, so that free space is cut up and reused."""
    tensors = {name: np.arange(size + step % 7 * 90) + step for name, size in SIZES.items()}
    return tensors | {"log": np.arange(step - step % LOG_LENGTH, step + 1)}


def check(tensors, step):
    for name, array in expected(step).items():
        assert np.array_equal(tensors[name], array), f"{name!r} is wrong at step {step}"


def commit(store, step):
    with store.transaction():
        for name, array in expected(step).items():
            if name == "log" and step % LOG_LENGTH:
                store.append(name, array[-1:])
            else:
                store[name] = array
        store["step"] = np.array(step)
        store.attrs["step"] = step


def write(path, returned, seed, pause):
    rng = random.Random(seed)
    atomic_file.PATIENCE = 0.01
    store = mm.open(path, "r+")  # at once: a dead writer leaves no lock
    pause()
    while True:
        step = store.attrs["step"] + 1
        commit(store, step)
        returned.set(step)
        match rng.randrange(12):
            case 0 | 1:
                store.snapshot(f"kept-{step % 2}")
            case 2 | 3 | 4:
                store["scratch"][rng.randrange(5000) :] = step
            case 5:
                with suppress(*REFUSALS):
                    store.compact()
            case 6:
                store.close()
                store = mm.open(path, "r+")
            case 7:
                state = {name: np.array(tensor) for name, tensor in store.items()}
                store.close()
                with suppress(*REFUSALS):
                    mm.save(state, path, attrs={"step": step})
                store = mm.open(path, "r+")


def read(path, returned, stop, checks, seed, pause):
    warnings.filterwarnings("ignore", ".*unsealed")
    rng, held = random.Random(seed), collections.deque(maxlen=8)
    store = mm.open(path)
    pause()
    while not stop.get():
        oldest = returned.get()
        if rng.random() < 0.2:
            store.close()
            store = mm.open(path)
        store.refresh()
        step = store.attrs["step"]
        assert step >= oldest, "a commit that had returned is not there"
        held.append(({name: np.asarray(tensor) for name, tensor in store.items()}, step))
        for views in held:
            check(*views)
        match rng.randrange(4):
            case 0:
                assert store.verify().ok
            case 1:
                loaded = mm.load(path, select=["step", "log", *SIZES])
                check(loaded, int(loaded["step"]))
        checks.set(checks.get() + 1)
        time.sleep(0.002)  # leave the writer a core


def soak(folder, kills, readers=2, seed=0):
    """Return how many commits returned, and how many states the readers checked."""
    path, rng = Path(folder, "soak.mms"), random.Random(seed)
    with mm.open(path, "x") as store:
        commit(store, 0)
        store["scratch"] = np.zeros(5000, np.int64)
    (cells := Path(folder, "counters")).mkdir()
    returned, stop, *counts = [Counter(cells / str(i)) for i in range(2 + readers)]
    children = [
        Child(lambda pause, i=i: read(path, returned, stop, counts[i], seed + i, pause))
        for i in range(readers)
    ]
    try:
        for child in children:
            child.wait_for_pause().resume()
        for _ in range(kills):
            writer = Child(lambda pause, n=rng.random(): write(path, returned, n, pause))  # noqa: B008
            try:
                writer.wait_for_pause().resume()
                # Counted in commits, so that a slow machine still gets past the first.
                goal, deadline = returned.get() + rng.randrange(3), time.monotonic() + 10
                while returned.get() < goal and time.monotonic() < deadline:
                    time.sleep(0.001)
                time.sleep(rng.uniform(0, 0.015))
            finally:
                writer.kill()
            returned.set(_check_after_kill(path, returned.get()))
    finally:
        stop.set(1)
        for child in children:
            child.join()
    with mm.open(path, "r+"):
        pass
    mm.save(mm.load(path), path)
    assert sorted(os.listdir(folder)) == [cells.name, path.name]
    return returned.get(), sum(count.get() for count in counts)


def _check_after_kill(path, returned):
    with mm.open(path) as store:
        step, report = store.attrs["step"], store.verify()
        assert step in (returned, returned + 1)
        assert report.ok and report.unsealed in ([], ["scratch"])
        check(store, step)
        for label in store.snapshots:
            with mm.open(path, at=label) as snapshot:
                check(snapshot, snapshot.attrs["step"])
    return step


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kills", type=int, default=10_000)
    parser.add_argument("--readers", type=int, default=2)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--directory", help="on the file system to be tested")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=args.directory) as folder:
        commits, checks = soak(folder, args.kills, args.readers, args.seed)
    print(f"{args.kills:,} kills, {commits:,} commits and {checks:,} readings, none wrong")


if __name__ == "__main__":
    main()
