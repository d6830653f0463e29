"""The states that are saved and loaded, with random weights, and how they are compared."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash
from torch import nn

State = dict[str, Any]

STEP = 1000
_DEPTH, _WORDS_PER_WIDTH = 12, 64  # the proportions of GPT-2
_NOISE = 1 << 18


class Sizes(NamedTuple):
    megabytes: float
    layers: int
    arrays: int


class Workload(NamedTuple):
    """`make` returns the state as a program has it at its start, with arbitrary values."""

    title: str
    make: Callable[[Sizes], State]
    peers: tuple[str, ...] = ("safetensors", "torch.save", "floor")
    nested: bool = True  # or a flat dict of NumPy arrays


def _transformer(megabytes: float) -> nn.Module:
    squares = 12 * _DEPTH + _WORDS_PER_WIDTH  # its parameters, over the square of its width
    width = 16 * math.ceil(math.sqrt(megabytes * 1e6 / 4 / squares) / 16)
    with torch.device("meta"):  # drawing the weights would take most of the run
        layers = [nn.TransformerEncoderLayer(width, 16, 4 * width) for _ in range(_DEPTH)]
        model = nn.Sequential(nn.Embedding(_WORDS_PER_WIDTH * width, width), *layers)
    return model.to_empty(device="cpu")


class Bottleneck(nn.Module):
    """The layers of one block of a ResNet."""

    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        self.conv1, self.bn1 = _normalized(inputs, width, 1, 1)
        self.conv2, self.bn2 = _normalized(width, width, 3, stride)
        self.conv3, self.bn3 = _normalized(width, 4 * width, 1, 1)
        self.relu = nn.ReLU(inplace=True)
        if inputs != 4 * width:
            self.downsample = nn.Sequential(*_normalized(inputs, 4 * width, 1, stride))


def _normalized(inputs: int, outputs: int, size: int, stride: int) -> tuple[nn.Module, nn.Module]:
    return nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs)


def _resnet50(sizes: Sizes) -> State:
    layers, inputs = [*_normalized(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)], 64
    for width, count, stride in ((64, 3, 1), (128, 4, 2), (256, 6, 2), (512, 3, 2)):
        rest = [Bottleneck(4 * width, width, 1) for _ in range(count - 1)]
        layers.append(nn.Sequential(Bottleneck(inputs, width, stride), *rest))
        inputs = 4 * width
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(inputs, 1000)]
    return {"model": nn.Sequential(*layers, *head), "step": 0}


def _module(sizes: Sizes) -> State:
    return {"model": _transformer(sizes.megabytes), "step": 0}


def _with_adam(sizes: Sizes) -> State:
    model = _transformer(sizes.megabytes / 3)
    return {"model": model, "optimizer": torch.optim.Adam(model.parameters()), "step": 0}


def _small_layers(sizes: Sizes) -> State:
    counts = (min(40, sizes.layers - done) for done in range(0, sizes.layers, 40))
    groups = (nn.Sequential(*(nn.Linear(16, 16) for _ in range(count))) for count in counts)
    return {"model": nn.Sequential(*groups), "step": 0}


def _large_arrays(sizes: Sizes) -> State:
    length = math.ceil(sizes.megabytes * 1e6 / 4 / 64)
    return {f"layers.{i}.weight": np.empty(length, np.float32) for i in range(64)}


def _small_arrays(sizes: Sizes) -> State:
    # From 4 to 512 bytes. One round size would hide what alignment adds to the file.
    lengths = np.random.default_rng(0).integers(1, 129, sizes.arrays)
    return {f"layers.{i}.weight": np.empty(n, np.float32) for i, n in enumerate(lengths)}


WORKLOADS = {
    "module": Workload("A transformer", _module),
    "adam": Workload("A transformer and Adam", _with_adam),
    "layers": Workload("Small layers", _small_layers, ("safetensors", "torch.save")),
    "resnet50": Workload(
        "ResNet-50", _resnet50, ("safetensors", "torch.save", "tensordict", "floor")
    ),
    "arrays": Workload(
        "Large NumPy arrays",
        _large_arrays,
        ("safetensors", "TensorStore", "Zarr", "h5py", "floor"),
        False,
    ),
    "small-arrays": Workload("Small NumPy arrays", _small_arrays, ("safetensors",), False),
}
HEADLINE = ["module", "adam", "layers"]


def cleared(state: State) -> State:
    """Zero a new state, so that its pages are resident as those of an initialized model are."""
    for _, leaf in leaves(state):
        if is_array(leaf):
            np.asarray(leaf).fill(0)
    return state


def trained(state: State) -> State:
    """Give a new state a step, its optimizer's moments, and other values in every tensor."""
    if "step" in state:
        state["step"] = STEP
    if optimizer := state.get("optimizer"):
        for parameter in state["model"].parameters():  # as `step()` leaves them, but sooner
            moments = {name: torch.empty_like(parameter) for name in ("exp_avg", "exp_avg_sq")}
            optimizer.state[parameter] = {"step": torch.empty(()), **moments}
    noise = np.random.default_rng(0).random(_NOISE, np.float32)
    for index, (_, leaf) in enumerate(leaves(state)):
        if is_array(leaf):
            flat = np.asarray(leaf).reshape(-1)
            for at in range(0, flat.size, _NOISE):
                part = flat[at : at + _NOISE]
                np.add(noise[: part.size], index + at / _NOISE, out=part, casting="unsafe")
    return state


def is_array(value: object) -> bool:
    return isinstance(value, np.ndarray | torch.Tensor)


def leaves(value: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each tensor and plain value with its path, alike for an object and its state dict."""
    if hasattr(value, "state_dict"):
        value = value.state_dict()
    if isinstance(value, list | tuple):
        value = dict(enumerate(value))
    if isinstance(value, Mapping):
        for key, part in value.items():
            yield from leaves(part, f"{name}.{key}" if name else str(key))
    else:
        yield name, value


def fingerprint(state: State) -> dict[str, Any]:
    """Return what two processes compare: each plain value, and a digest of each tensor."""

    def digest(leaf: Any) -> tuple:
        array = np.asarray(leaf, order="C")
        return type(leaf).__name__, array.dtype.str, array.shape, xxhash.xxh3_64_intdigest(array)

    return {name: digest(leaf) if is_array(leaf) else leaf for name, leaf in leaves(state)}


def check(found: dict[str, Any], expected: dict[str, Any], who: str) -> None:
    """End the benchmark unless two fingerprints agree."""
    for name in found.keys() ^ expected.keys():
        raise SystemExit(f"{who} gave other names, such as {name}")
    for name, value in expected.items():
        if found[name] != value:
            raise SystemExit(f"{who} gave another {name}")
