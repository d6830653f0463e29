"""A run that tunes a few weights beside frozen ones, for the tests of incremental checkpoints."""

import numpy as np

import mmstore as mm
from tests.checkpoints.support import get, names_in, put

FROZEN = 4 * 60_000  # bytes


def noise(seed, count):
    return np.random.default_rng(seed).standard_normal(count, "float32")


def tuned(step, merges=0):
    """The state at `step`, whose frozen weights have been changed `merges` times."""
    frozen = {name: noise([merges, k], FROZEN // 8) for k, name in enumerate("ab")}
    return frozen | {"adapter": noise([99, step], 500), "step": step}


def assert_equal(found, expected):
    assert found.keys() == expected.keys()
    for name, value in expected.items():
        assert np.asarray(found[name]).tobytes() == np.asarray(value).tobytes(), name


def continued(directory, states, *, wait=True, **options):
    """Return a `Checkpoints` that has resumed and saved `states`, or else those `tuned` steps."""
    checkpoints = mm.Checkpoints(directory, **{"incremental": True} | options)
    if checkpoints.steps:
        checkpoints.load()
    for step in states:
        checkpoints.save(step, states[step] if isinstance(states, dict) else tuned(step), wait=wait)
    checkpoints.wait()
    return checkpoints


def bases_in(directory):
    return [name for name in names_in(directory) if name.startswith("base-")]


def born(directory):
    """Return the step with which each base was written."""
    return [int(name[5:17]) for name in bases_in(directory)]


def rot(file, at=20_000):
    data = bytearray(get(file))
    data[at] ^= 1
    put(file, bytes(data))
