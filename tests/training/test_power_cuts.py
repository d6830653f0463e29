"""A mapped network on the model of a disk: a power cut leaves an instant since the last flush."""

import contextlib
import random

import numpy as np
import pytest
import torch

import mmstore as mm
from mmstore.native import records, shadow
from mmstore.state import steps
from tests.native.disk import Disk, Killed
from tests.native.helpers import PAGE
from tests.training.kills import digest

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


class Arrays:
    """Dense, rarely changed, replaced and growing tensors, and plain values that outgrow a slot."""

    @staticmethod
    def new():
        sizes = {"dense": 1500, "rare": 600, "replaced": 5, "frozen": 9}
        return {name: np.zeros(size) for name, size in sizes.items()} | {"step": 0, "log": ""}

    @staticmethod
    def step(run):
        run["step"] += 1
        run["dense"] += np.random.default_rng(run["step"]).random(1500)
        run["rare"][run["step"]] += run["step"] % 3 == 0
        run["replaced"] = run["replaced"] + 1
        run["log"] += "x" * 1500 * (run["step"] == 4)
        run["log"] *= 1 + 3 * (run["step"] == 5)


class Table:
    """Rows that are copied alone, and an optimizer whose state appears at its first step."""

    @staticmethod
    def new():
        torch.manual_seed(0)
        model = torch.nn.Sequential(
            torch.nn.Embedding(500, 16, sparse=True), torch.nn.Linear(16, 1)
        )
        sparse, dense = (list(layer.parameters()) for layer in model)
        both = [torch.optim.SGD(sparse, 0.1), torch.optim.SGD(dense, 0.1, momentum=0.9)]
        return {"model": model, "optimizers": both, "step": 0}

    @staticmethod
    def step(run):
        run["step"] += 1
        run["model"].zero_grad()
        run["model"](torch.tensor([run["step"] * 61 % 500, 7])).sum().backward()
        for optimizer in run["optimizers"]:
            optimizer.step()


def record(path, patch, kind):
    """Return each moment with the oldest and the newest step that it may show, and the states."""
    moments, bounds, states = [], [0, 0], {}
    disk = Disk(patch, lambda moment: moments.append((moment, *bounds)))

    def train(mapped, count):
        for _ in range(count):
            kind.step(run)
            bounds[1], states[run["step"]] = run["step"], digest(run)
            mapped.commit()
            moments.append((disk.moment(), *bounds))

    def durably(call, *arguments):
        call(*arguments)
        bounds[0] = bounds[1]
        moments.append((disk.moment(), *bounds))

    try:
        mapped = mm.map_network(path, run := kind.new())
        states[0] = digest(run)
        mapped.commit()
        mapped.flush()
        moments.clear()  # until now nothing says that the program commits
        for count in (3, 1, 3):
            train(mapped, count)
            durably(mapped.flush)
        train(mapped, 1)
        durably(mapped.snapshot, "kept")
        train(mapped, 2)
        disk.dead = True
        with contextlib.suppress(Killed):
            mapped.close()
        disk.dead = False
        mapped = mm.map_network(path, run := kind.new())
        assert run["step"] == bounds[1]
        train(mapped, 2)
        durably(mapped.close)
        with mm.map_network(path, run := kind.new()) as mapped:
            train(mapped, 1)
            mapped.store.drop_snapshot("kept")
    finally:
        disk.close()
    return moments, states


@pytest.mark.parametrize("kind", [Arrays, Table])
def test_a_power_cut_leaves_a_whole_state_since_the_last_flush(kind, tmp_path):
    (home := tmp_path / "disk").mkdir()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(records, "BLOCK", PAGE)
        patch.setattr(shadow, "_ANNOUNCEMENTS", 0)
        for module, name in ((shadow, "SMALL"), (steps, "SMALL"), (shadow, "_ALWAYS_READ")):
            patch.setattr(module, name, 2 * PAGE)
        moments, states = record(home / "live.mms", patch, kind)
    rng, path, found, unsynced = random.Random(0), tmp_path / "crashed.mms", {}, 0
    for moment, oldest, newest in moments:
        for _ in range(4):
            if (key := hash(image := moment.image("live.mms", rng))) not in found:
                path.write_bytes(image)
                state = mm.load(path)
                assert digest(state) == states[state["step"]]
                found[key] = state["step"]
                if len(found) % 40 == 0:
                    mm.map_network(path, run := kind.new()).close()
                    assert digest(run) == digest(mm.load(path)) == digest(state)
            assert oldest <= found[key] <= newest
            unsynced += found[key] > oldest
    assert len(found) > 250 and unsynced
