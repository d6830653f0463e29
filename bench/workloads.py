"""The states that are saved and loaded, and the two kinds of array that hold them."""

import argparse
from typing import Any

import numpy as np

State = dict[str, Any]

WORKLOADS = ["large", "gpt2", "resnet50", "small"]
FRAMEWORKS = {"torch": "torch tensors", "numpy": "NumPy arrays"}
_MODELS = {
    "gpt2": ("GPT-2", "openai-community/gpt2"),
    "resnet50": ("ResNet-50", "timm/resnet50.a1_in1k"),
}


def build(workload: str, args: argparse.Namespace) -> tuple[str, State]:
    """Return a title and NumPy arrays, each with memory of its own. Models come from the hub."""
    if workload in _MODELS:
        from huggingface_hub import hf_hub_download
        from safetensors.numpy import load_file

        title, repository = _MODELS[workload]
        found = load_file(hf_hub_download(repository, "model.safetensors"))
        return title, {name: array.copy() for name, array in found.items()}
    rng = np.random.default_rng(0)
    if workload == "large":
        title, sizes = f"64 tensors of {args.large_mib / 64:g} MiB", [args.large_mib << 12] * 64
    else:
        # From 4 to 512 bytes. One round size would hide what alignment adds to the file.
        title, sizes = f"{args.small_count:,} small tensors", rng.integers(1, 129, args.small_count)
    return title, {f"layers.{i}.weight": rng.random(n, np.float32) for i, n in enumerate(sizes)}


def convert(arrays: State, framework: str) -> State:
    if framework == "numpy":
        return arrays
    import torch

    return {name: torch.tensor(array) for name, array in arrays.items()}


def blank(state: State, framework: str) -> State:
    """Return zeros that are like `state`, in memory that has been touched."""
    import torch

    zeros_like = np.zeros_like if framework == "numpy" else torch.zeros_like
    return {name: zeros_like(tensor) for name, tensor in state.items()}


def clear(state: State) -> None:
    for tensor in state.values():
        tensor.fill(0) if isinstance(tensor, np.ndarray) else tensor.zero_()


def check(found: State, expected: State, who: str) -> None:
    """End the benchmark unless the names, classes, dtypes, shapes and values all agree."""

    def same(a: Any, b: Any) -> bool:
        if type(a) is not type(b) or a.dtype != b.dtype:
            return False
        return np.array_equal(a, b) if isinstance(b, np.ndarray) else a.equal(b)

    if found.keys() != expected.keys():
        raise SystemExit(f"{who} gave other names")
    for name, tensor in expected.items():
        if not same(found[name], tensor):
            raise SystemExit(f"{who} gave another {name}")
