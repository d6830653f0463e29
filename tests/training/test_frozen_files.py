"""Journals that a release has written, and damaged ones."""

import contextlib
import json
import random
import struct
import warnings
from pathlib import Path

import numpy as np
import pytest
import xxhash

import mmstore as mm
from tests.native import fuzzing

FOLDER = Path(__file__).parents[1] / "data/journal-1"


def step_of(state):
    """Return the step that all of `state` is at."""
    step, table = state["step"], np.zeros((256, 16))
    table[60 : 60 * step + 1 : 60] = 1
    assert np.array_equal(state["table"]["weight"], table)
    assert (state["dense"].tolist(), state["frozen"].tolist()) == ([step] * 3, [0, 1, 2])
    return step


@pytest.mark.parametrize(
    ("name", "features", "step"), [("in-a-commit", 2, 3), ("in-a-step", 2, 3), ("closed", 0, 4)]
)
def test_a_released_journal_opens(name, features, step, path):
    path.write_bytes(data := (FOLDER / f"{name}.mms").read_bytes())
    assert struct.unpack_from("<I", data, 12) == (features,)
    assert step_of(mm.load(path, framework="numpy")) == step
    mm.open(path, "r+").close()
    assert step_of(mm.load(path, framework="numpy")) == step and mm.open(path).verify().ok


@pytest.mark.parametrize(("recover", "value"), [("commit", 0), ("latest", 1)])
def test_a_released_journal_with_no_commit(recover, value, path):
    path.write_bytes((FOLDER / "never-committed.mms").read_bytes())
    with pytest.raises(mm.MismatchError, match="recover="):
        mm.load(path)
    mm.map_network(path, run := {"dense": np.full(3, 9.0), "step": 9}, recover=recover).close()
    assert (run["dense"].tolist(), run["step"]) == ([value] * 3, 0)


def test_a_flipped_bit_gives_a_whole_state_or_an_error(path):
    data, steps = (FOLDER / "in-a-step.mms").read_bytes(), set()
    for at in range(0, len(data), 211):
        path.write_bytes(data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :])
        with contextlib.suppress(mm.CorruptError, mm.MismatchError):
            steps.add(step_of(mm.load(path, framework="numpy")))
    assert steps == {1, 3}  # the last flush, and the last commit


def with_mutant_slot(data, journal, rng):
    start = journal["slots"] + rng.randrange(2) * journal["room"]
    length = struct.unpack_from("<Q", data, start + 8)[0]
    fuzzing.mutate([entry := json.loads(data[start + 24 : start + 24 + length])], rng)
    body = json.dumps(entry, separators=(",", ":")).encode()
    record = b"mms-rec\n" + struct.pack("<Q", len(body)) + xxhash.xxh3_64_digest(body) + body
    return data[:start] + record + data[start + len(record) :]


def test_an_invalid_journal_with_valid_checksums_raises_our_errors(path):
    data, rng, refused = (FOLDER / "in-a-step.mms").read_bytes(), random.Random(0), 0
    for _ in range(600):
        bodies = fuzzing.chain(data)
        journal = next(body["journal"] for body in reversed(bodies) if "journal" in body)
        if rng.random() < 0.5:
            path.write_bytes(with_mutant_slot(data, journal, rng))
        else:
            fuzzing.mutate([rng.choice([journal, journal["copies"], journal["copies"]])], rng)
            path.write_bytes(fuzzing.with_records(data, bodies))
        try:
            with warnings.catch_warnings(action="ignore"):
                mm.load(path, framework="numpy")
                mm.open(path, "r+").close()
        except mm.Error:
            refused += 1
    assert 50 < refused < 550
