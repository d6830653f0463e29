"""The memory that compression and deltas need beyond their tensors, as the state grows."""

import multiprocessing
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

import mmstore as mm
from bench import disk, report, scale

_TENSORS_PER_GB = 8  # each is then half of the limit, so that a copy of two would show
_CHANGED = 101  # one element in this many
_MOST_MIB = 256
_MOST_GB_TWICE = 2  # the largest state that is also held a second time, as a base in memory


def main(sizes: Sequence[float], folder: Path) -> None:
    runs = []
    for size in sizes:
        # A new process, so that Numba, and buffers which are made once and kept, count too.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            runs.append(pool.submit(_measure, folder, size).result())
    table = report.Table(
        "Memory beyond the tensors",
        ["Work", *(f"{size:g} GB" for size in sizes), "With mapped pages"],
        note="The peak of the process's own memory, which includes Numba's, with the time. The "
        "weights are random bfloat16, of which 1% change. Mapped pages belong to the page cache, "
        "and the kernel can take them back.",
    )
    for work in dict.fromkeys(work for run in runs for work in run):
        costs = [run.get(work) for run in runs]
        cells = [f"{c.own_mib:,.0f} MiB, {c.seconds:.2f} s" if c else "" for c in costs]
        table.row(work, *cells, f"{max(c.mapped_mib for c in costs if c):,.0f} MiB", costs=costs)
    for size, run in zip(sizes, runs, strict=True):
        peak = max(cost.own_mib for cost in run.values())
        work = f"Compression and deltas, {size:g} GB: memory beyond the tensors"
        report.at_most(work, peak, _MOST_MIB, "MiB")


def _measure(folder: Path, gigabytes: float) -> dict[str, scale.Cost]:
    import ml_dtypes

    count = max(1, round(gigabytes * _TENSORS_PER_GB))
    normal = np.random.default_rng(0).standard_normal(int(gigabytes * 1e9) // count // 2, "f4")
    noise = normal.astype(ml_dtypes.bfloat16).view("u2")
    del normal
    disk.trim()
    floor = [used + count * noise.nbytes for used in scale.resident()]
    words = [noise + index for index in range(count)]
    state = {f"layers.{k}.weight": each.view(ml_dtypes.bfloat16) for k, each in enumerate(words)}
    whole, base, delta = (folder / f"{name}.mms" for name in ("whole", "base", "delta"))
    costs = {}

    def step(by: int) -> None:
        for each in words:
            each.view("i2")[::_CHANGED] += by

    def load(work: str, path: Path, steps: int, **options: object) -> None:
        """Measure a load that should leave the weights that many steps on, and take those back."""
        costs[work] = scale.cost(lambda: mm.load(path, into=state, **options), floor)
        step(-steps)
        if not all(np.array_equal(each, noise + index) for index, each in enumerate(words)):
            raise SystemExit("mmstore loaded other values")

    costs["Compressed save"] = scale.cost(lambda: mm.save(state, whole, compress=True), floor)
    step(7)
    load("Load of it, into existing tensors", whole, 0)
    disk.remove(whole)

    mm.save(state, base)
    step(1)
    costs["Delta against a file"] = scale.cost(lambda: mm.save(state, delta, base=base), floor)
    step(7)
    load("Load of it with that file", delta, 1)
    disk.remove(base)
    load("Load of it in place, with no file", delta, 1)

    if gigabytes <= _MOST_GB_TWICE:
        old = {name: array.copy() for name, array in state.items()}
        floor = [used + count * noise.nbytes for used in floor]
        step(1)
        costs["Delta against memory"] = scale.cost(lambda: mm.save(state, delta, base=old), floor)
    disk.remove(delta)
    return costs
