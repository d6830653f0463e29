"""Compressed files, deltas and incremental checkpoints, on real weights as they are trained.

The first run downloads a small language model and trains it for about a minute. The rows for
memory need free memory of the largest size, and free disk of as much.
"""

import argparse
import functools
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

import mmstore as mm
from bench import delta_memory, delta_peers, delta_runs, disk, report, timing, traces

Weights = dict[str, np.ndarray]

_PARTS = ("whole", "deltas", "checkpoints", "memory")
_OURS, _PLAIN, _ON_A_FILE = "mmstore", "mmstore, plain", "mmstore, with a file as the base"
_MOST_PERCENT = {"sparse": 0.65, "dense": 7}
_OVER_ZIPNN = 1.5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--directory", type=Path, help="on the file system to be measured")
    add("--traces", type=Path, default=traces.CACHE, help="where the trained weights are kept")
    add("--only", nargs="+", choices=_PARTS, default=_PARTS)
    add("--rounds", type=int, default=5)
    add("--gigabytes", type=float, nargs="+", default=[1, 10], help="of the rows for memory")


def main(args: argparse.Namespace) -> None:
    if not delta_peers.has_zipnn():
        report.note("ZipNN is not installed, so it is left out.")
    trace = functools.cache(lambda: traces.paths(args.traces))
    with tempfile.TemporaryDirectory(dir=args.directory) as name:
        folder = Path(name)
        for key in ("base", "float32") if "whole" in args.only else ():
            _whole(_Race(_read(trace()[key]), None, folder), args.rounds)
        for key in traces.CHANGED if "deltas" in args.only else ():
            _delta(_Race(_read(trace()[key]), _read(trace()["base"]), folder), key, args.rounds)
        if "checkpoints" in args.only:
            delta_runs.main(trace(), folder, args.rounds)
        if "memory" in args.only:
            delta_memory.main(args.gigabytes, folder)


def _read(path: Path) -> Weights:
    return mm.load(path, framework="numpy")


def _words(weights: Weights) -> np.ndarray:
    return np.concatenate([a.view(f"u{a.itemsize}").ravel() for a in weights.values()])


def _digest(parts: Any) -> int:
    hasher = xxhash.xxh3_64()
    for part in parts.values() if isinstance(parts, dict) else parts:
        hasher.update(part.view(np.uint8) if isinstance(part, np.ndarray) else part)
    return hasher.intdigest()


class _Race:
    """Contenders that write `new`, as a change from `old` if there is one, and read it back."""

    def __init__(self, new: Weights, old: Weights | None, folder: Path) -> None:
        self.new, self.old, self.folder = new, old, folder
        self.dtype = next(iter(new.values())).dtype.name
        self.new_words, self.old_words = _words(new), old and _words(old)
        self.nbytes = self.new_words.nbytes
        self._expected, self._spare = _digest(new), self.new_words.copy()
        self._target = old and {name: array.copy() for name, array in old.items()}
        self._writes: list[timing.Turn] = []
        self._reads: list[timing.Turn] = []
        self._sizes: dict[str, int] = {}

    def add_ours(self, name: str, **options: Any) -> None:
        def reset() -> None:
            for key, array in (self.old or {}).items():
                self._target[key][...] = array

        self._add(
            name,
            "",
            (lambda: None, lambda path: mm.save(self.new, path, sync=False, **options)),
            (reset, lambda path: mm.load(path, into=self._target)),
        )

    def add_peer(self, name: str, peer: delta_peers.Peer) -> None:
        spare, old = self._spare, self.old_words
        target = None if old is None else spare
        for piece in peer.pieces:
            self._add(
                name,
                str(piece),
                (
                    lambda: np.copyto(spare, self.new_words),
                    functools.partial(peer.write, spare, old, piece),
                ),
                (
                    lambda: old is None or np.copyto(spare, old),
                    functools.partial(peer.read, old=target, piece=piece),
                ),
            )

    def _add(self, name: str, way: str, *steps: tuple[Callable, Callable]) -> None:
        """Each of the write and the read comes after a call that prepares it, off the clock."""
        (before_write, write), (before_read, read) = steps
        path = self.folder / f"{len(self._writes)}.mms"

        def timed(prepare: Callable[[], object], call: Callable[[], Any]) -> tuple[float, Any]:
            prepare()
            disk.touch(self.nbytes * 3 // 2)
            timing.rest()
            start = time.perf_counter()
            result = call()
            return time.perf_counter() - start, result

        def measure_write() -> float:
            disk.scratch(self.folder, path.stat().st_size)
            seconds, _ = timed(before_write, lambda: write(self.folder / "turn.mms"))
            disk.remove(self.folder / "turn.mms")  # or the kernel would write it in another's turn
            return seconds

        def measure_read() -> float:
            seconds, result = timed(before_read, lambda: read(path))
            if _digest(result) != self._expected:
                raise SystemExit(f"{name} gave other weights")
            return seconds

        before_write()
        write(path)
        disk.sync(path)
        measure_read()  # the first calls import and compile
        self._sizes[name] = min(path.stat().st_size, self._sizes.get(name, np.inf))
        self._writes.append(timing.Turn(name, way, measure_write))
        self._reads.append(timing.Turn(name, way, measure_read))

    def run(self, title: str, note: str, rounds: int) -> dict[str, tuple[float, float, float]]:
        """Print a table. Return each one's percentage of the size, and seconds for each way."""
        writes, reads = timing.race(self._writes, rounds), timing.race(self._reads, rounds)
        note = (
            f"{self.nbytes / 1e6:,.0f} MB. {note} Medians of {rounds} turns on {disk.CORES} "
            "threads, to and from the page cache. Only mmstore computes and verifies checksums."
        )
        columns = ["Way", "Size", "Write", "GB/s", "Read", "GB/s"]
        table, found = report.Table(title, columns, note=note), {}
        for name, size in self._sizes.items():
            percent, times = 100 * size / self.nbytes, (writes[name].median, reads[name].median)
            rates = [(f"{t * 1e3:,.0f} ms", f"{self.nbytes / t / 1e9:.2f}") for t in times]
            table.row(name, f"{percent:.2f}%", *rates[0], *rates[1], size=size, seconds=times)
            found[name] = (percent, *times)
        for path in self.folder.iterdir():
            path.unlink()
        return found


def _whole(race: _Race, rounds: int) -> None:
    race.add_ours(_OURS, compress=True)
    for name, peer in delta_peers.whole(race.dtype).items():
        race.add_peer(name, peer)
    race.add_ours(_PLAIN)
    title = f"Whole {race.dtype}"
    found = race.run(title, "Each read makes new arrays.", rounds)
    if "ZipNN" not in found:
        report.target(title, f"ZipNN's size, at {_OVER_ZIPNN} times its speed", "", None)
        return
    ours, theirs = found[_OURS], found["ZipNN"]
    goal = f"at most ZipNN's {theirs[0]:.2f}%"
    report.target(f"{title}: size", goal, f"{ours[0]:.2f}%", ours[0] <= theirs[0], ours[0])
    for k, way in ((1, "write"), (2, "read")):
        report.at_least(f"{title}: {way} against ZipNN", theirs[k] / ours[k], _OVER_ZIPNN)


def _delta(race: _Race, key: str, rounds: int) -> None:
    mm.save(race.old, base := race.folder / "base.mms")
    disk.cache(base)
    race.add_ours(_OURS, base=race.old)
    race.add_ours(_ON_A_FILE, base=base)
    for name, peer in delta_peers.deltas(race.dtype).items():
        race.add_peer(name, peer)
    race.add_ours(_PLAIN)
    title = f"{race.dtype}, {np.mean(race.new_words != race.old_words):.1%} of elements changed"
    found = race.run(title, "Each read is into arrays that hold the base.", rounds)
    (percent, write, read), (_, plain_write, plain_read) = found[_OURS], found[_PLAIN]
    report.at_most(f"{title}: size", percent, _MOST_PERCENT[key], "percent")
    if key == "sparse":
        report.at_most(f"{title}: time to make, against a plain save", write / plain_write, 1)
        report.at_most(f"{title}: time to apply, against a verified load", read / plain_read, 1)
