"""The writers give the same bytes for the same state, and a tensor costs only a few calls."""

import collections
import hashlib
import json
import sys
import threading
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import torch
from torch import nn

import mmstore as mm

DIGESTS = Path(__file__).with_name("golden.json")
MOST_CALLS = 30


def ramp(*shape, dtype="float32"):
    return (np.arange(np.prod(shape, dtype=int)) % 251).astype(dtype).reshape(shape)


def flat(wrap=np.asarray):
    return {f"layer{n}.weight": wrap(ramp(n % 7 + 1, 5) + n) for n in range(100)}


def nested(count=100):
    model = {f"layer{n}.weight": torch.from_numpy(ramp(8, 8) + n).clone() for n in range(count)}
    model["head.weight"] = model["layer0.weight"]
    model["conv"] = torch.from_numpy(ramp(2, 3, 4, 5)).to(memory_format=torch.channels_last)
    return {"model": model, "step": 7}


def views():
    table = ramp(6, 8)
    shared = {"table": table, "rows": table[1:3], "turned": table.T, "again": table}
    apart = {"column": ramp(6, 8)[:, 2], "reversed": ramp(9)[::-1], "wide": ramp(3, dtype=">i4")}
    odd = {"empty": ramp(0, 3), "scalar": ramp(), "spread": np.broadcast_to(ramp(3), (4, 3))}
    return {**shared, **apart, **odd, "half": ramp(5, dtype=ml_dtypes.bfloat16)}


def sizes():
    return [ramp(n, dtype="uint8") for n in (1, 65, 65_535, 65_536, 3, (4 << 20) + 1, 9 << 20, 7)]


def run():
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4))
    model[2].weight = model[0].weight
    optimizer = torch.optim.SGD(model.parameters(), 0.5, momentum=0.5)
    for parameter in model.parameters():
        parameter.data = torch.from_numpy(ramp(*parameter.shape))
        parameter.grad = torch.ones_like(parameter)
    optimizer.step()
    return {"model": model, "optimizer": optimizer, "seen": collections.deque([1, ramp(2)])}


STATES = {
    "numpy": (flat, {}),
    "torch": (lambda: flat(torch.from_numpy), {"attrs": {"note": "text"}}),
    "nested": (nested, {}),
    "views": (views, {}),
    "sizes": (sizes, {}),
    "run": (run, {}),
    "cast": (nested, {"dtype": "bfloat16"}),
    "blocked": (nested, {"layouts": {"*conv": "nChw8c", "*layer0*": "ba"}}),
}
CASES = [f"{name}.mms" for name in STATES]
CASES += [
    f"{name}.{kind}" for name in ("nested", "sizes", "run") for kind in ("safetensors", "npz")
]


def digest_of(case, folder):
    make, options = STATES[case.partition(".")[0]]
    mm.save(make(), path := folder / case, **options)
    return hashlib.sha256(path.read_bytes()).hexdigest()


@pytest.mark.parametrize("case", CASES)
def test_a_state_is_saved_as_the_bytes_that_it_always_was(case, tmp_path):
    assert digest_of(case, tmp_path) == json.loads(DIGESTS.read_text())[case]


def calls_of(verb):
    """Count calls of Python and of C functions, on every thread."""
    events = []
    for install in (sys.setprofile, threading.setprofile):
        install(lambda _, event, __: event.endswith("call") and events.append(event))
    try:
        verb()
    finally:
        sys.setprofile(None)
        threading.setprofile(None)
    return len(events)


def calls_for_each_tensor(verb, path, wrap=lambda tensor: tensor):
    counts = []
    for count in (10, 1000):  # the first only imports
        state = nested(count)
        state["model"] = {name: wrap(tensor) for name, tensor in state["model"].items()}
        mm.save(state, path)
        calls = {
            "save": lambda state=state: mm.save(state, path),
            "load": lambda: mm.load(path),
            "into": lambda state=state: mm.load(path, into=state),
        }
        counts.append(calls_of(calls[verb]) / count)
    return counts[-1]


@pytest.mark.parametrize("verb", ["save", "load", "into"])
@pytest.mark.parametrize("wrap", [torch.as_tensor, np.asarray], ids=["torch", "numpy"])
def test_a_tensor_of_nested_state_costs_few_calls(verb, wrap, path):
    mm.register(ramp)  # as many programs have, which makes a load look for old versions
    assert 1 < calls_for_each_tensor(verb, path, wrap) <= MOST_CALLS
