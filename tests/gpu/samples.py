"""Tensors for the GPU tests, and comparing them bit for bit."""

import io

import torch

import mmstore as mm


def state(seed=0):
    torch.manual_seed(seed)
    return {
        "large": torch.randn(700, 301),
        "half": torch.randn(300, 257).bfloat16(),
        "last": torch.randn(4, 24, 31, 33).to(memory_format=torch.channels_last),
        "flags": torch.rand(1001) > 0.5,
        "eight": torch.randn(77).to(torch.float8_e4m3fn),
        "complex": torch.randn(9, 5, dtype=torch.complex128),
        "scalar": torch.tensor(seed + 3),
        "empty": torch.zeros(0, 3),
        **{f"small{k}": torch.randn(k + 1) for k in range(40)},
    }


def moved(tensors, device="cuda"):
    return {name: tensor.to(device) for name, tensor in tensors.items()}


def saved(value, **options):
    mm.save(value, channel := io.BytesIO(), **options)
    return channel.getvalue()


def assert_same(found, expected):
    assert list(found) == list(expected)
    for name, tensor in expected.items():
        ours = found[name].cpu()
        assert (ours.shape, ours.dtype) == (tensor.shape, tensor.dtype), name
        bits = [t.contiguous().reshape(-1).view(torch.uint8) for t in (ours, tensor)]
        assert torch.equal(*bits), name
