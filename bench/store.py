"""What a store costs to open, commit to, append to, change in place and snapshot.

Each row is measured at a usual size and at ten times that. It needs 11 GB of free disk space.
"""

import argparse
import collections
import itertools
import os
import statistics
import tempfile
import time
import timeit
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from safetensors import safe_open
from safetensors.numpy import save_file

import mmstore as mm
from bench import report
from bench.timing import best_seconds

ROW = np.ones((1, 1024), np.float32)


class Row(NamedTuple):
    work: str
    usual: str
    tenfold: str
    target: str
    met: bool


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--directory", help="on the file system to be measured")
    parser.add_argument("--only", nargs="+", choices=list(GROUPS), help="groups of rows to run")


def main(args: argparse.Namespace) -> None:
    table = report.Table(
        "Stores", ["Work", "Usual size", "Ten times that", "Target", "Met"], left=5
    )
    for name in args.only or GROUPS:
        with tempfile.TemporaryDirectory(dir=args.directory) as folder:
            for row in GROUPS[name](Path(folder)):
                table.row(*row[:-1], "yes" if row.met else "NO")
                report.target(row.work, row.target, f"{row.usual}; {row.tenfold}", row.met)


def _state(count: int, floats: int, value: float = 0) -> dict[str, np.ndarray]:
    return {f"layers.{i}.weight": np.full(floats, value + i, np.float32) for i in range(count)}


def _beside(ours: float, peer: float, name: str) -> str:
    return f"{ours * 1e3:.3g} ms ({name} {peer * 1e3:.3g})"


def _open_and_read(folder: Path, states: list[dict[str, np.ndarray]]) -> list[tuple[float, float]]:
    name, calls = "layers.0.weight", {}
    for index, state in enumerate(states):
        native, peer = folder / f"{index}.mms", folder / f"{index}.safetensors"
        state[name] = ROW
        mm.save(state, native, sync=False)
        save_file(state, peer)

        def ours(path: Path = native) -> object:
            with mm.open(path) as store:
                return np.array(store[name])

        def theirs(path: Path = peer) -> object:
            with safe_open(path, "numpy") as file:
                return file.get_tensor(name)

        calls |= {f"ours{index}": ours, f"peer{index}": theirs}
    best = best_seconds(calls, rounds=8)
    return [(best[f"ours{i}"], best[f"peer{i}"]) for i in range(len(states))]


def opening(folder: Path) -> Iterator[Row]:
    small, large = _open_and_read(folder, [_state(100, n) for n in (125_000, 1_250_000)])
    cells = [_beside(*times, "safetensors") for times in (small, large)]
    work = "Open and read one of 100 tensors, 50 MB and 500 MB"
    yield Row(work, *cells, "does not grow", large[0] < 1.2 * small[0])
    few, many = _open_and_read(folder, [_state(n, 64) for n in (10_000, 100_000)])
    cells = [_beside(*times, "safetensors") for times in (few, many)]
    work = "Open and read one of 10,000 and 100,000 tensors"
    yield Row(work, *cells, "no slower than safetensors at 10,000", few[0] <= few[1])


def _seconds(call: Callable[..., object], *arguments: object) -> float:
    start = time.perf_counter()
    call(*arguments)
    return time.perf_counter() - start


def _growth(folder: Path, work: str, change: Callable[[mm.Store, int], object]) -> Row:
    """Run 10,000 changes of one store in turn with ten runs of 1,000, and with bare syncs."""
    long = short = bare = 0.0
    with mm.open(folder / "long.mms", "w") as store, open(folder / "bare", "wb", 0) as file:

        def write_and_sync() -> None:
            for _ in range(2):  # a commit syncs its data, and then its root
                file.write(ROW.data)
                os.fsync(file.fileno())

        for tenth in range(10):
            with mm.open(folder / "short.mms", "w") as other:
                for index in range(1000):
                    long += _seconds(change, store, tenth * 1000 + index)
                    short += _seconds(change, other, index) / 10
                    bare += _seconds(write_and_sync) if index % 10 == 0 else 0
    cells = [
        f"{total:.3g} s (two bare syncs each {bare * scale:.3g})"
        for total, scale in ((short, 1), (long, 10))
    ]
    cells[1] += f": {long / short:.1f} times"
    return Row(work, *cells, "at most 12 times", long <= 12 * short)


def commits(folder: Path) -> Iterator[Row]:
    work = "1,000 and 10,000 commits of one new 4 KB tensor"
    yield _growth(folder, work, lambda store, index: store.update({f"t{index}": ROW}))


def appends(folder: Path) -> Iterator[Row]:
    work = "1,000 and 10,000 appends of one 4 KB row"
    yield _growth(folder, work, lambda store, _: store.append("log", ROW))


def one_row(folder: Path) -> Iterator[Row]:
    counts = {folder / f"{n}.mms": n * 10**9 // ROW.nbytes for n in (1, 10)}
    samples: Mapping[Path, list[float]] = {path: [] for path in counts}
    for path, count in counts.items():
        with mm.open(path, "x") as store:
            store.create("table", mm.Desc((count, ROW.size)))

    def change(path: Path, index: int) -> None:
        with mm.open(path, "r+") as store:
            store["table"][index] = ROW[0]

    for step, path in itertools.product(range(1, 16), counts):
        samples[path].append(_seconds(change, path, counts[path] * step // 16))
    medians = [statistics.median(times) for times in samples.values()]
    cells = [f"{seconds * 1e3:.3g} ms" for seconds in medians]
    work = "Open, change one row of a 1 GB and a 10 GB tensor, close"
    yield Row(work, *cells, "under 100 ms", max(medians) < 0.1)


def _least_microseconds(statement: str, **names: object) -> float:
    return min(timeit.repeat(statement, number=200, repeat=200, globals=names)) / 200 * 1e6


def elements(folder: Path) -> Iterator[Row]:
    works = {"Read one element": "x[5, 7]", "Write one 4 KB row": "x[5] = row"}
    times: dict[tuple[str, str], list[tuple[float, float]]] = collections.defaultdict(list)
    for count in (10_000, 100_000):
        desc = mm.Desc((count, ROW.size))
        peer = np.memmap(folder / f"{count}.memmap", desc.dtype, "w+", shape=desc.shape)
        with mm.open(folder / f"{count}.mms", "x") as store:
            raw = mm.map_tensor(folder / f"{count}.bin", desc, "x")
            tensors = {"raw": raw, "stored": store.create("x", desc)}
            for work, kind in itertools.product(works, tensors):
                ours, theirs = (
                    _least_microseconds(works[work], x=x, row=ROW[0]) for x in (tensors[kind], peer)
                )
                times[work, kind].append((ours, theirs))
    for (work, kind), pairs in times.items():
        cells = [f"{ours:.2f} µs (memmap {theirs:.2f})" for ours, theirs in pairs]
        is_met = all(ours - theirs < 3 for ours, theirs in pairs)
        work = f"{work} of a {kind} tensor of 41 MB and 410 MB"
        yield Row(work, *cells, "under 3 µs more", is_met)


def _dirtied_by_rows(table: Any, flush: Callable[[], object]) -> float:
    """Return the MiB that the last of three flushed updates of 1,000 random rows made dirty."""

    def total() -> int:
        return int(Path("/proc/self/io").read_text().split("\nwrite_bytes:")[1].split()[0])

    for rows in np.random.default_rng(0).integers(0, len(table), (3, 1000)):
        before = total()
        table[rows] += 1
        flush()
    return (total() - before) / 2**20


def sparse_rows(folder: Path) -> Iterator[Row]:
    pairs = []
    for count in (200_000, 2_000_000):
        mm.save({"x": np.zeros((count, 128), "f4")}, path := folder / f"{count}.mms")
        with mm.open(path, "r+") as store:
            ours = _dirtied_by_rows(store["x"], store.flush)
        peer = np.memmap(folder / f"{count}.memmap", "f4", "w+", shape=(count, 128))
        pairs.append((ours, _dirtied_by_rows(peer, peer.flush)))
    cells = [f"{ours:.1f} MiB (new memmap {theirs:.1f})" for ours, theirs in pairs]
    work = "Dirtied by adding to 1,000 random rows of 512 bytes, in a saved 100 MB and 1 GB table"
    yield Row(work, *cells, "under 2 times", all(ours <= 2 * theirs for ours, theirs in pairs))


def snapshots(folder: Path) -> Iterator[Row]:
    growth = []
    for count in (500, 5000):
        with mm.open(path := folder / f"{count}.mms", "x") as store:
            mm.transfer(state := _state(count, 25_000), store)
            store.snapshot("before")
            size = path.stat().st_size
            mm.transfer(state | _state(count // 100, 25_000, 0.5), store)
            store.snapshot("after")
        growth.append(path.stat().st_size / size - 1)
    work = "Growth from a snapshot after changing 1% of 500 and 5,000 tensors of 100 KB"
    yield Row(work, *(f"{part:.2%}" for part in growth), "under 2%", max(growth) < 0.02)


def overwrites(folder: Path) -> Iterator[Row]:
    ratios = []
    for floats in (1000, 10_000):
        # Sizes as unequal as a network's, which is what cuts free space up.
        state = {f"t{i}": np.zeros(floats * (1 + i * i % 97), np.float32) for i in range(100)}
        with mm.open(path := folder / f"{floats}.mms", "x") as store:
            for _ in range(50):
                for array in state.values():
                    array += 1
                mm.transfer(state, store)
        ratios.append(path.stat().st_size / sum(array.nbytes for array in state.values()))
    work = "File size after overwriting 19 MB and 190 MB 50 times"
    cells = [f"{ratio:.2f} times the data" for ratio in ratios]
    yield Row(work, *cells, "under 2.2", max(ratios) < 2.2)


GROUPS = {
    group.__name__: group
    for group in (opening, commits, appends, one_row, elements, sparse_rows, snapshots, overwrites)
}
