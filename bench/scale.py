"""The memory that a save or a load needs beyond its tensors, and its time, from 1 GB to 10 GB.

It needs Linux, and free memory of twice the larger size.
"""

import argparse
import functools
import gc
import multiprocessing
import statistics
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np

import mmstore as mm
from bench import disk, floors, report

_TENSORS_PER_GB = 60
_UNSYNCED = "Save with no sync"
_DISK = "The disk's own direct writes"
_LINEAR = 1.2  # what a byte may cost at the larger size, against the smaller
_MOST_MIB = 256


class Cost(NamedTuple):
    seconds: float
    own_mib: float
    mapped_mib: float


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--directory", type=Path, help="on the file system to be measured")
    parser.add_argument("--gigabytes", type=float, nargs=2, default=[1, 10])
    parser.add_argument("--rounds", type=int, default=2, help="of the smaller size")


def main(args: argparse.Namespace) -> None:
    small, large = args.gigabytes
    runs: dict[float, list[dict[str, Cost]]] = {small: [], large: []}
    for size in [small, large] + [small] * (args.rounds - 1):
        # A new process, so that buffers which are made once and kept count too.
        with (
            tempfile.TemporaryDirectory(dir=args.directory) as folder,
            ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool,
        ):
            runs[size].append(pool.submit(_measure, Path(folder) / "state.mms", size).result())
    table = report.Table(
        "Time and memory as the state grows",
        ["Work", f"{small:g} GB", f"{large:g} GB", "Growth", "Own memory", "With mapped pages"],
        note="Memory is the peak beyond the tensors, at either size. Mapped pages belong to the "
        "page cache, and the kernel can take them back. A save with no sync waits for the disk "
        "only once it has filled the kernel's share of dirty pages, so it need not be linear.",
    )
    for work in runs[small][0]:
        short, long = (statistics.median(run[work].seconds for run in runs[n]) for n in runs)
        costs = [run[work] for run in runs[small] + runs[large]]
        own, mapped = max(c.own_mib for c in costs), max(c.mapped_mib for c in costs)
        cells = [f"{short:.2f} s", f"{long:.2f} s", f"{long / short:.1f} times"]
        if work == _DISK:
            table.row(work, *cells, "", "", seconds=[short, long])
            continue
        cells += [f"{own:,.0f} MiB", f"{mapped:,.0f} MiB"]
        table.row(work, *cells, seconds=[short, long], own_mib=own, mapped_mib=mapped)
        report.at_most(f"{work}, {large:g} GB: memory beyond the tensors", own, _MOST_MIB, "MiB")
        if work != _UNSYNCED:
            bound = _LINEAR * large / small
            report.at_most(f"{work}: time for {large:g} GB against {small:g}", long / short, bound)


def _measure(path: Path, gigabytes: float) -> dict[str, Cost]:
    count = max(1, round(gigabytes * _TENSORS_PER_GB))
    # The bits of floats below 1, since a save refuses a cast that overflows.
    noise = np.random.default_rng(0).random(int(gigabytes * 1e9) // count // 4, "f4").view("u4")
    nbytes, names = count * noise.nbytes, [f"layers.{i}.weight" for i in range(count)]
    _save_halved({"compiles the cast": noise}, path)
    floor = [used + nbytes for used in resident()]
    state = {name: noise + index for index, name in enumerate(names)}

    def check(found: dict[str, np.ndarray]) -> None:
        if not all(np.array_equal(found[name], noise + i) for i, name in enumerate(names)):
            raise SystemExit("mmstore loaded other values")

    costs = {}
    disk.scratch(path.parent, nbytes)
    costs[_UNSYNCED] = cost(lambda: mm.save(state, path, sync=False), floor)
    disk.remove(path)
    costs[_DISK] = cost(functools.partial(floors.write_directly, path, nbytes), floor)
    disk.remove(path)
    costs["Durable save as float16"] = cost(functools.partial(_save_halved, state, path), floor)
    disk.remove(path)
    costs["Durable save"] = cost(lambda: mm.save(state, path), floor)
    for name in names:
        state[name].fill(0)
    disk.evict(path)
    disk.touch(nbytes)
    costs["Uncached load into existing tensors"] = cost(lambda: mm.load(path, into=state), floor)
    check(state)
    # These two free the memory that the next load takes, so it needs no touch.
    disk.evict(path)
    state.clear()
    costs["Uncached load"] = cost(lambda: state.update(mm.load(path)), floor)
    check(state)
    return costs


def _save_halved(state: dict[str, np.ndarray], path: Path) -> None:
    mm.save({name: array.view("f4") for name, array in state.items()}, path, dtype="float16")


def cost(call: Callable[[], object], floor: list[int]) -> Cost:
    """Return the time of `call`, and its peak memory above `floor`, which is from `resident`."""
    gc.collect()
    disk.trim()  # what the benchmark itself has freed is no part of the cost
    peaks, done = [resident()], threading.Event()

    def watch() -> None:
        # The kernel keeps a peak only of all resident pages, and for the life of the process.
        while not done.wait(0.005):
            peaks.append(resident())

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    start = time.perf_counter()
    call()
    seconds = time.perf_counter() - start
    done.set()
    watcher.join()
    own, whole = map(max, zip(*peaks, resident(), strict=True))
    return Cost(seconds, max(0, own - floor[0]) / 2**20, max(0, whole - floor[1]) / 2**20)


def resident() -> tuple[int, int]:
    """Return the bytes that this process has of its own, and those with mapped pages too."""
    lines = Path("/proc/self/status").read_text().splitlines()
    found = {line.split(":")[0]: int(line.split()[1]) << 10 for line in lines if "Rss" in line[:3]}
    return found["RssAnon"] + found["RssShmem"], sum(found.values())
