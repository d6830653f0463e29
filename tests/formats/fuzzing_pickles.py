"""Brief, seeded fuzzing of the PyTorch and MXNet readers."""

import io
import os
import random
import warnings

import mmstore as mm

ROUNDS = 5000 if os.environ.get("HYPOTHESIS_PROFILE") == "long" else 300


def assert_refused_or_read(data):
    """Change a few bytes of `data`, many times. Any error but mmstore's own fails the test."""
    chance, refused = random.Random(0), 0
    for _ in range(ROUNDS):
        damaged = bytearray(data)
        for _ in range(chance.choice([1, 1, 2, 4])):
            byte = chance.choice([0, 1, 255, chance.randrange(256), chance.choice(data)])
            damaged[chance.randrange(len(data))] = byte
        try:
            with warnings.catch_warnings(action="ignore"):
                mm.load(io.BytesIO(damaged), framework="numpy")
        except mm.Error:
            refused += 1
    assert 0 < refused < ROUNDS
