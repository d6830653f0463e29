"""A mapped network's snapshots share what has not changed, and never change themselves."""

import contextlib
import random

import numpy as np
import pytest
import torch
from torch import nn

import mmstore as mm
from tests.native.disk import Disk, Killed
from tests.training.kills import digest
from tests.training.test_recovery import killed

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
FROZEN = 4 << 20  # bytes


def tuning():
    torch.manual_seed(0)
    frozen = [nn.Linear(1024, 512, bias=False), nn.Linear(512, 1024, bias=False)]
    model = nn.Sequential(*frozen).requires_grad_(False).append(nn.Linear(1024, 1))
    return {"model": model, "optimizer": torch.optim.SGD(model.parameters(), 0.1), "step": 0}


def step(run):
    run["optimizer"].zero_grad()
    run["model"](torch.ones(1024)).sum().backward()
    run["optimizer"].step()
    run["step"] += 1


def assert_snapshots(path, expected):
    with mm.open(path) as store:
        assert store.verify().ok and sorted(store.snapshots) == sorted(expected)
    assert {label: digest(mm.load(path, at=label)) for label in expected} == expected


def test_frozen_tensors_are_stored_once_for_all_snapshots_and_runs(path):
    expected = {}
    for ending in ("close", "kill", "close", "close"):
        with contextlib.suppress(KeyboardInterrupt), mm.map_network(path, run := tuning()) as own:
            for take in (own.snapshot, own.store.snapshot, own.snapshot):
                step(run), own.commit()
                take(label := str(run["step"]))
                expected[label] = digest(run)
                assert path.stat().st_size < 2.2 * FROZEN  # live, and the one copy
            if ending == "kill":
                raise KeyboardInterrupt
    assert_snapshots(path, expected)
    with mm.open(path, "r+") as store:
        store.compact()
        assert path.stat().st_size < 1.1 * FROZEN
    with mm.map_network(path, run := tuning()) as own:
        own.snapshot("again")
        expected["again"] = digest(run)
        assert path.stat().st_size < 2.2 * FROZEN
        run["model"][0].weight.data[0] = 5
    assert_snapshots(path, expected)


def test_arrays_with_no_journal_share_too(path):
    def new():
        return {"frozen": np.arange(FROZEN // 8.0), "same": np.zeros(3), "twin": np.zeros(3)}

    expected = {}
    for number in range(6):
        with mm.map_network(path, run := new()) as own:
            run["twin"] += number % 3 == 2
            own.snapshot(str(number))
            expected[str(number)] = digest(run)
    assert path.stat().st_size < 2.1 * FROZEN
    assert_snapshots(path, expected)


def unfreeze(run):
    run["model"].requires_grad_()
    step(run)


def write_unseen(run):
    run["model"][0].weight.detach().numpy()[300, run["step"]] += 1


@pytest.mark.parametrize("is_reopened", [False, True])
@pytest.mark.parametrize("change", [unfreeze, write_unseen])
def test_a_snapshot_outlasts_a_change_to_a_frozen_tensor(change, is_reopened, path):
    own = mm.map_network(path, run := tuning())
    own.snapshot("first")
    expected = {"first": digest(run)}
    if is_reopened:
        own.close()
        own = mm.map_network(path, run := tuning())
    with own:
        for number in range(3):
            for _ in range(3):
                change(run), own.commit(), own.flush()
            change(run)
            own.snapshot(str(number))
            expected[str(number)] = digest(run)
            assert_snapshots(killed(path), expected)
        own.rollback("first")
        assert digest(run) == expected["first"] and len(set(expected.values())) == 4
    assert_snapshots(path, expected)


def test_a_reader_keeps_a_snapshot_that_is_dropped(path):
    with mm.map_network(path, run := {"w": np.zeros(20_000), "step": 0}) as own:
        own.snapshot("zeros")
        with mm.open(path, at="zeros") as reader:
            own.store.drop_snapshot("zeros")
            for _ in range(3):
                run["w"] += 1
                own.flush()
            assert not np.asarray(reader["w"]).any()


def test_a_damaged_copy_is_not_shared(path):
    def new():
        return {"w": np.full(20_000, 7.0), "step": 0}

    with mm.map_network(path, new()) as own:
        own.snapshot("old")
    with open(path, "r+b") as file:
        file.seek(path.read_bytes().rindex(np.full(9, 7.0).tobytes()))
        file.write(b"!")
    assert mm.open(path).verify().damaged == ["w@old"]
    with mm.map_network(path, new()) as own:
        own.snapshot("new")
    with mm.open(path, "r+") as store:
        store.compact()
        assert store.verify().damaged == ["w@old"]


@pytest.mark.parametrize("is_followed", [False, True])
def test_a_power_cut_leaves_every_snapshot_as_it_was_taken(is_followed, tmp_path):
    def new():
        sizes = {"frozen": 9000, "thawed": 9000, "dense": 9000, "small": 5}
        return {name: np.arange(float(size)) for name, size in sizes.items()} | {"step": 0}

    def train(own):
        for call in (own.commit, None, own.flush, own.flush, None):
            run["step"] += 1
            run["dense"] += 1
            run["thawed"][run["step"]] += run["step"] > 3
            states[run["step"]] = digest(run)
            if call:
                call()
            else:
                own.snapshot(str(run["step"]))
                durable.append(str(run["step"]))

    (home := tmp_path / "disk").mkdir()
    moments, durable, states = [], [], {0: digest(new())}
    with pytest.MonkeyPatch.context() as patch:
        disk = Disk(patch, lambda moment: moments.append((moment, list(durable))))
        try:
            own = mm.map_network(home / "live.mms", run := new())
            own.flush()
            server = mm.map_network(home / "live.mms", new(), "r")
            server.refresh() if is_followed else server.close()
            moments.clear()
            train(own)
            disk.dead = True
            with contextlib.suppress(Killed):
                own.close()
            disk.dead = False
            with mm.map_network(home / "live.mms", run := new()) as own:
                train(own)
        finally:
            disk.close()
    rng, path, seen = random.Random(0), tmp_path / "crashed.mms", set()
    for moment, labels in moments:
        if (key := hash(image := moment.image("live.mms", rng))) not in seen:
            seen.add(key)
            path.write_bytes(image)
            state = mm.load(path)
            assert digest(state) == states[state["step"]]
            if len(seen) % 5 == 0:  # a writer must not take a snapshot's bytes for its own
                with mm.map_network(path, run := new()):
                    run["frozen"] += 1
                    run["thawed"] += 1
            assert set(labels) <= set(found := mm.open(path).snapshots)
            assert all(digest(mm.load(path, at=s)) == states[int(s)] for s in found)
    assert len(seen) > 50
