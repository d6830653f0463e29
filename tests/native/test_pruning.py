"""Deleting tensors from a nested structure, at a cost that does not grow with the structure."""

import collections
import contextlib
import copy
import json
import os
import random
import struct
import sys

import numpy as np
import pytest

import mmstore as mm
from mmstore.system.file import File
from tests.native.helpers import ROOT


@pytest.fixture(autouse=True)
def _no_syncs(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda fd: None)


def nested(count):
    return {"m": {f"w{i}": np.full(1, i, "i2") for i in range(count)}, "step": 7}


def features(path):
    return struct.unpack_from("<I", path.read_bytes(), 12)[0]


def last_structure(path, label=None):
    """Return the keys under "m" as a reader finds them that does not know of `pruned`."""
    data = path.read_bytes()

    def newest(link, field):
        record = json.loads(data[link[0] + 24 : link[0] + link[1]])
        return record.get(field) or newest(record["parent"], field)

    link = struct.unpack_from("<QQ", data, 32)
    link = newest(link, "snapshots")[label] if label else link
    return [key for key, _ in newest(link, "structure")[2][0][1][2]]


@pytest.mark.parametrize("together", [False, True], ids=["commits", "transaction"])
def test_renaming_every_tensor_is_linear(path, monkeypatch, together):
    counts, write = collections.Counter(), File.write

    def counted(file, data, offset):
        counts["bytes"] += len(data)
        write(file, data, offset)

    def cost(count):
        mm.save(nested(count), path)
        counts.clear()
        with mm.open(path, "r+") as store:
            sys.setprofile(lambda *_: counts.update(["calls"]))
            try:
                with store.transaction() if together else contextlib.nullcontext():
                    for name in list(store):
                        del store[name]
                        store.create(name[2:], mm.Desc(0))
            finally:
                sys.setprofile(None)
        assert list(mm.load(path)) == ["m", "step", *nested(count)["m"]]
        return counts["calls"], counts["bytes"]

    monkeypatch.setattr(File, "write", counted)
    few, many = cost(150), cost(600)
    assert many[0] < 7 * few[0] and many[1] < 7 * few[1]  # where a square would give 16


@pytest.mark.parametrize("seed", range(2))
def test_deletions_agree_with_a_dict(path, seed):
    model = {**nested(300), **{f"t{i}": np.full(1, i) for i in range(8)}, "pair": [np.ones(1)]}
    mm.save(model, path)
    rng, saved = random.Random(seed), None

    def change(store, state):
        key = f"t{rng.randrange(8)}"
        if rng.random() < 0.6:
            del state["m"][key := rng.choice(list(state["m"]))], store[f"m/{key}"]
        elif key in state:
            del state[key], store[key]
        else:
            state[key] = store[key] = np.full(1, -1)

    with mm.open(path, "r+") as store:
        for step in range(60):
            if step == 20:
                store.snapshot("kept")
                saved = copy.deepcopy(model)
            elif step == 40:
                store.compact()
            elif step == 50:
                store.rollback("kept")
                model = copy.deepcopy(saved)
            with contextlib.suppress(ZeroDivisionError), store.transaction():
                draft = copy.deepcopy(model)
                for _ in range(rng.randrange(1, 4)):
                    change(store, draft)
                model = draft if rng.random() < 0.7 else 1 / 0
            assert mm.load(path) == mm.load(store) == model
        with pytest.raises(mm.UnsupportedError, match="part of a sequence"):
            del store["pair/0"]
        with pytest.raises(mm.UnsupportedError, match="another value"):
            store["step"] = np.ones(1)
    assert mm.load(path) == model and mm.load(path, at="kept") == saved


def test_only_an_open_store_needs_the_feature(path):
    mm.save(state := nested(300), path)
    with mm.open(path, "r+") as store:
        del store["m/w5"]
        store.snapshot("kept")
        assert features(path) == 1 and last_structure(path) == list(state["m"])
        del state["m"]["w5"]
        assert last_structure(path, "kept") == list(state["m"])
    assert features(path) == 0 and last_structure(path) == list(state["m"])


def test_a_small_structure_never_needs_it(path):
    mm.save(nested(3), path)
    with mm.open(path, "r+") as store:
        del store["m/w1"]
        assert features(path) == 0 and last_structure(path) == ["w0", "w2"]


def test_the_released_file_of_a_killed_writer_opens_and_the_next_writer_restates_it(path):
    path.write_bytes((ROOT / "tests/data/pruned-1/killed.mms").read_bytes())
    state = nested(200)
    del state["m"]["w1"]
    assert features(path) == 1 and mm.load(path, at="one") == state
    del state["m"]["w0"], state["m"]["w199"]
    assert mm.load(path) == {**state, "m/w0": [-1]}
    mm.open(path, "r+").close()
    assert features(path) == 0 and last_structure(path) == list(state["m"])
