"""The states that the jobs save, and their whole values, which any process can work out."""

import collections

import torch
from torch import nn

import mmstore as mm


def whole_tensors():
    generator = torch.Generator().manual_seed(0)

    def random(*shape):
        return torch.randn(shape, generator=generator)

    return {
        "rows": random(10, 6),
        "few.rows": random(2, 5),  # so most ranks have none
        "columns": random(3, 7).bfloat16(),
        "grid": random(7, 9, 2),
        "hybrid": random(5, 3),
        "everywhere": random(4, 4),
        "scalar": random(),
        "nothing": random(0, 3),
        "flags": random(9) > 0,
        "large": random(2400, 2048),  # more than one checksum block on each of four ranks
    }


def values():
    return {
        "step": 7,
        "by_number": {1: "int", "1": "text", 2: (0.9, 0.999)},
        "a.b": 1,
        "a": {"b": 2},
        "milestones": collections.Counter({30: 1, 60: 2}),
        "plain": torch.arange(6).reshape(2, 3),
        "groups": [{"lr": 0.1, "params": [0, 1]}],
    }


def blank_values():
    return {
        "step": 0,
        "by_number": {1: "", "1": "", 2: None},
        "a.b": 0,
        "a": {"b": 0},
        "milestones": collections.Counter({30: 0, 60: 0}),
        "plain": torch.zeros(2, 3, dtype=torch.int64),
        "groups": [{"lr": 0.0, "params": []}],
    }


@mm.register(aux=["calls"])
class Net(nn.Module):
    """Has tied weights, running statistics, a layer of two rows and a tensor of its own."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(11, 6)
        self.block = nn.Sequential(nn.Linear(6, 2), nn.BatchNorm1d(2), nn.Linear(2, 6))
        self.head = nn.Linear(6, 11, bias=False)
        self.head.weight = self.embed.weight
        self.calls = torch.zeros(())

    def forward(self, tokens):
        self.calls += 1
        return self.head(self.block(self.embed(tokens)))


def training_state(seed, wrap=lambda model: model):
    torch.manual_seed(seed)
    model = wrap(Net())
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.05)
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 3])
    return {"model": model, "optimizer": optimizer, "scheduler": scheduler, "step": 0}


def train(state, generator):
    tokens = torch.randint(11, (8,), generator=generator)
    nn.functional.cross_entropy(state["model"](tokens), tokens.roll(1)).backward()
    state["optimizer"].step()
    state["optimizer"].zero_grad()
    state["scheduler"].step()
    state["step"] += 1


def gathered(value):
    """Return plain copies of all that is in `value`. With DTensors every rank must call."""
    if hasattr(value, "state_dict"):
        return gathered(value.state_dict())
    if isinstance(value, dict):
        return {key: gathered(part) for key, part in value.items()}
    if isinstance(value, list):
        return list(map(gathered, value))
    if isinstance(value, torch.Tensor):
        return (value.full_tensor() if hasattr(value, "full_tensor") else value).detach().clone()
    return value


def assert_same(found, expected, path=()):
    if isinstance(expected, dict):
        assert found.keys() == expected.keys(), path
        for key, part in expected.items():
            assert_same(found[key], part, (*path, key))
    elif isinstance(expected, list):
        for key, pair in enumerate(zip(found, expected, strict=True)):
            assert_same(*pair, (*path, key))
    elif isinstance(expected, torch.Tensor):
        assert found.dtype == expected.dtype and torch.equal(found, expected), path
    else:
        assert type(found) is type(expected) and found == expected, path


def flip(path, offset):
    with open(path, "r+b") as file:
        file.seek(offset)
        byte = file.read(1)[0]
        file.seek(offset)
        file.write(bytes([byte ^ 1]))
