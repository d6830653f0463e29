"""What a repack costs before it is planned: a whole network's weights, and a process's first."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator

import numpy as np

import mmstore as mm
from bench import onednn, report
from bench.timing import rest
from mmstore.kernels.cpu import executor

_FIRST_REPACKS = """
import time
import mmstore as mm

tensor = mm.zeros(mm.Desc((8, 64, 32, 32)))
for dtype in ("float32", "float16"):
    start = time.perf_counter()
    mm.repack(tensor, "nChw16c", dtype)
    print(time.perf_counter() - start)
"""


def resnet(rounds: int) -> None:
    """Plan and repack each of ResNet-50's weights into the layout that oneDNN picks for it."""
    work = "ResNet-50's weights with planning, against oneDNN"
    if not onednn.LIBRARY:
        report.target(work, "at least 1 times", "left out", None)
        return
    rng, pairs, operands = np.random.default_rng(0), [], []
    for shape, side, stride in _resnet_layers():
        picked = onednn.picked_weights(shape, side, stride)
        source = mm.repack(rng.random(shape, np.float32))
        target = mm.zeros(mm.Desc.from_onednn(onednn.LIBRARY, picked))
        plain = onednn.describe(shape, "float32", "abcd")
        pairs.append((source, target))
        operands.append(((plain, source.buffer.ctypes.data), (picked, target.buffer.ctypes.data)))

    def with_mmstore() -> None:
        for source, target in pairs:
            mm.Repack(source.desc, target.desc)(source, target)

    calls = {"mmstore": with_mmstore, "oneDNN": onednn.reorders(operands)}
    outputs = []
    for call in calls.values():
        for _, target in pairs:
            target.buffer[:] = 0xA5
        call()
        outputs.append(np.concatenate([target.buffer for _, target in pairs]))
    if not np.array_equal(outputs[0], outputs[1]):
        raise SystemExit("ResNet-50: mmstore disagrees with oneDNN")

    megabytes = sum(source.desc.nbytes for source, _ in pairs) / 1e6
    note = f"Median milliseconds for {len(pairs)} tensors, {megabytes:.0f} MB, kernels compiled."
    table = report.Table("ResNet-50's weights", ["Plans", *calls, "vs oneDNN"], note=note)
    for name, forget in (("Made anew", True), ("Cached", False)):
        seconds = _medians(calls, rounds, forget)
        ratio = seconds["oneDNN"] / seconds["mmstore"]
        cells = [report.figure(taken * 1e3) for taken in seconds.values()]
        table.row(name, *cells, f"{ratio:.2f}", seconds=seconds)
        if forget:
            report.at_least(work, ratio, 1)


def first_repack(rounds: int) -> None:
    """Time the first two kernels of new processes, with Numba's disk cache empty and filled."""
    times: dict[str, list[list[float]]] = {"Empty": [], "Filled": []}
    for _ in range(rounds):
        with tempfile.TemporaryDirectory() as cache:
            for samples in times.values():
                command = [sys.executable, "-c", _FIRST_REPACKS]
                printed = subprocess.check_output(
                    command, env=os.environ | {"NUMBA_CACHE_DIR": cache}
                )
                samples.append(list(map(float, printed.split())))
    columns = ["Numba's disk cache", "First repack, with Numba's import", "The next kernel"]
    table = report.Table("The first repack in a process", columns, note="Median seconds.")
    for (name, samples), bound in zip(times.items(), (3, 0.5), strict=True):
        first, second = np.median(samples, axis=0)
        table.row(name, report.figure(first), report.figure(second), first=first, second=second)
        report.at_most(f"First repack, compile cache {name.lower()}", first, bound, "s")


def _resnet_layers() -> Iterator[tuple[tuple[int, ...], int, int]]:
    """Yield each layer's weight shape, input side and stride. The classifier is a 1x1 window."""
    yield (64, 3, 7, 7), 224, 2
    inputs, side = 64, 56
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for block in range(blocks):
            stride = 2 if block == 0 and width > 64 else 1
            yield (width, inputs, 1, 1), side, 1
            yield (width, width, 3, 3), side, stride
            if block == 0:
                yield (4 * width, inputs, 1, 1), side, stride
            inputs, side = 4 * width, side // stride
            yield (inputs, width, 1, 1), side, 1
    yield (1000, inputs, 1, 1), 1, 1


def _medians(calls: dict[str, Callable[[], None]], rounds: int, forget: bool) -> dict[str, float]:
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(rounds):
        if forget:
            executor._prepare.cache_clear()  # a user never needs this, so it has no public name
            onednn.forget_primitives()
        for name, call in calls.items():
            rest()
            start = time.perf_counter()
            call()
            times[name].append(time.perf_counter() - start)
    return {name: statistics.median(samples) for name, samples in times.items()}
