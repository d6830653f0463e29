"""Repacks with a scale for each channel: int8 weights beside oneDNN, and images beside torch."""

from collections.abc import Callable
from typing import Any

import numpy as np

import mmstore as mm
from bench import onednn, report
from bench.timing import best_seconds

Calls = dict[str, Callable[[], object]]

# The name of the target's layout, its tag in generic letters, the shape, and the axis of outputs.
_WEIGHTS = [
    ("OIhw4i16o4i", "ABcd4b16a4b", (512, 512, 3, 3), 0),
    ("OIhw2i8o4i", "ABcd2b8a4b", (512, 512, 3, 3), 0),
    ("OIhw4i16o4i", "ABcd4b16a4b", (2048, 1024, 1, 1), 0),
    ("OI4i16o4i", "AB4b16a4b", (4096, 4096), 0),
    ("BA16a64b4a", "BA16a64b4a", (4096, 4096), 1),
]
_IMAGES, _LAYOUTS = (128, 3, 224, 224), [("nhwc", "nchw"), ("nchw", "nchw"), ("nhwc", "nhwc")]
_MEAN = np.float32([123.675, 116.28, 103.53]).reshape(3, 1, 1)
_SCALE = 1 / np.float32([58.395, 57.12, 57.375]).reshape(3, 1, 1)


def run(torch: Any, rounds: int, only: str) -> None:
    """Measure the cases whose names contain `only`, against the peers that are installed."""
    note = "Microseconds a call, at best. torch has the faster of two ways that work in place."
    columns = ["Case", "MB", "mmstore", "Peer", "Its time", "vs peer"]
    table = report.Table("Scales for each channel", columns, note=note)
    weights = {
        f"float32 to int8 {name}, {'x'.join(map(str, shape))}": (tag, shape, axis)
        for name, tag, shape, axis in _WEIGHTS
    }
    images = {
        f"uint8 {old} to normalized float32 {new}": (torch, old, new) for old, new in _LAYOUTS
    }
    groups: list[tuple[str, str, float, Any, Callable[..., Any], dict[str, Any]]] = [
        ("Weights to blocked int8", "oneDNN", 1.5, onednn.LIBRARY, _quantize, weights),
        ("Normalizing images", "torch", 4, torch, _normalize, images),
    ]
    for work, peer, bound, is_installed, prepare, cases in groups:
        ratios = []
        for name in [name for name in cases if is_installed and only in name]:
            moved, seconds = _measure(name, *prepare(*cases[name]), rounds)
            ours, theirs = seconds.pop("mmstore"), min(seconds.values())
            ratios.append(theirs / ours)
            cells = [report.figure(ours * 1e6), peer, report.figure(theirs * 1e6)]
            times = {"mmstore": ours, peer: theirs}
            table.row(name, f"{moved / 1e6:.3g}", *cells, f"{ratios[-1]:.2f}", seconds=times)
        if ratios:
            report.at_least(f"{work}, worst case against {peer}", min(ratios), bound)
        elif not is_installed:
            report.target(f"{work} against {peer}", f"at least {bound} times", "left out", None)


def _measure(
    name: str, source: mm.Tensor, target: mm.Tensor, calls: Calls, rounds: int
) -> tuple[int, dict[str, float]]:
    outputs = set()
    for call in calls.values():
        target.buffer[:] = 0xA5
        call()
        outputs.add(target.buffer.tobytes())
    if len(outputs) > 1:
        raise SystemExit(f"{name}: the contenders disagree")
    return source.desc.nbytes + target.desc.nbytes, best_seconds(calls, rounds)


def _quantize(tag: str, shape: tuple[int, ...], axis: int) -> tuple[mm.Tensor, mm.Tensor, Calls]:
    values = np.random.default_rng(0).standard_normal(shape, np.float32)
    others = tuple(k for k in range(len(shape)) if k != axis)
    scale = 127 / np.abs(values).max(others, keepdims=True)
    source, target = mm.repack(values), mm.zeros(mm.Desc(shape, "int8", tag))
    plan = mm.Repack(source.desc, target.desc, scale=scale)
    operands = [
        (onednn.describe(shape, tensor.dtype.name, letters), tensor.buffer.ctypes.data)
        for tensor, letters in ((source, "abcd"[: len(shape)]), (target, tag))
    ]
    theirs = onednn.reorder(*operands, scales=onednn.Factors(scale.ravel(), 1 << axis))
    return source, target, {"mmstore": lambda: plan(source, target), "oneDNN": theirs}


def _normalize(torch: Any, old: str, new: str) -> tuple[mm.Tensor, mm.Tensor, Calls]:
    source = mm.repack(np.random.default_rng(0).integers(0, 256, _IMAGES, np.uint8), old)
    target = mm.zeros(mm.Desc(_IMAGES, "float32", new))
    plan = mm.Repack(source.desc, target.desc, scale=_SCALE, zero_point=_MEAN)
    pixels, out, mean, scale = (
        source.torch(),
        target.torch(),
        *map(torch.from_numpy, (_MEAN, _SCALE)),
    )
    calls: Calls = {
        "mmstore": lambda: plan(source, target),
        "copy_": lambda: out.copy_(pixels).sub_(mean).mul_(scale),
        "sub": lambda: torch.sub(pixels, mean, out=out).mul_(scale),
    }
    return source, target, calls
