"""Weights, and slightly changed versions of them."""

import copy
import os

import ml_dtypes
import numpy as np
import torch
from torch import nn

MIB = 1 << 20
SMALL = 12 << 10  # the roots, and a record of a few tensors


def weights(shape, dtype=ml_dtypes.bfloat16, seed=0):
    return (np.random.default_rng(seed).standard_normal(shape, np.float32) * 0.02).astype(dtype)


def nudged(array, share=0.01, seed=1):
    """Return a copy in which some elements have their lowest bit flipped."""
    new = array.copy(order="K")
    data, rng = new.ravel(order="K").view(np.uint8), np.random.default_rng(seed)
    data[np.flatnonzero(rng.random(new.size) < share) * new.itemsize] ^= 1
    return new


def pair():
    old = {"w": weights((1100, 1000)), "frozen": weights((300, 1000), "f4", 2), "step": 1}
    return old, {"w": nudged(old["w"]), "frozen": old["frozen"].copy(), "step": 2}


def size(path):
    return os.path.getsize(path)


def flip(path, offset):
    with open(path, "r+b") as file:
        file.seek(offset)
        byte = file.read(1)[0]
        file.seek(offset)
        file.write(bytes([byte ^ 4]))


def network(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Conv2d(16, 32, 3), nn.BatchNorm2d(32), nn.Linear(300, 200))


def stepped(model):
    model = copy.deepcopy(model)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.flatten()[::97] *= 1.0001
    return model
