"""Comparisons and small networks that the tests of this folder share."""

import argparse
import collections
import io
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch

import mmstore as mm


def round_trip(value, **options):
    channel = io.BytesIO()
    mm.save(value, channel)
    channel.seek(0)
    return mm.load(channel, **options)


def assert_same(a, b, where="value"):
    """Equal types, keys, order and bits."""
    assert type(a).__name__ == type(b).__name__, where
    if isinstance(a, torch.Tensor):
        assert (a.dtype, a.shape, a.layout) == (b.dtype, b.shape, b.layout), where
        x, y = (t.detach().to_dense().contiguous().reshape(-1).view(torch.uint8) for t in (a, b))
        assert torch.equal(x, y), where
    elif isinstance(a, np.ndarray | np.generic):
        assert (a.dtype, a.shape, a.tobytes()) == (b.dtype, b.shape, b.tobytes()), where
    elif isinstance(a, argparse.Namespace):
        assert_same(vars(a), vars(b), where)
    elif isinstance(a, dict):
        assert_same(list(a), list(b), f"keys of {where}")
        for key in a:
            assert_same(a[key], b[key], f"{where}[{key!r}]")
    elif isinstance(a, list | tuple | collections.deque):
        assert len(a) == len(b), where
        for index, pair in enumerate(zip(a, b, strict=True)):
            assert_same(*pair, f"{where}[{index}]")
    elif isinstance(a, float | complex):
        assert np.array(a).tobytes() == np.array(b).tobytes(), where
    else:
        assert a == b, where


def small_net(seed=0):
    torch.manual_seed(seed)
    nn = torch.nn
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 2))


def train(model, optimizer, steps, start=0):
    for step in range(start, start + steps):
        x = torch.randn(6, 4, generator=torch.Generator().manual_seed(step))

        def closure(x=x):
            optimizer.zero_grad()
            loss = model(x.to(next(model.parameters()).dtype)).square().mean()
            loss.backward()
            return loss

        optimizer.step(closure)


def run_python(code, *arguments):
    """Run `code` in a new process that can import the tests, and return what it printed."""
    done = subprocess.run(
        [sys.executable, "-c", code, *map(str, arguments)],
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout
