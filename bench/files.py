"""`save` and `load` beside six other libraries, the disk's own rates and the bare steps.

It needs Linux, and downloads ResNet-50 and GPT-2. All take turns, in an order that changes, with
the same threads, sync and cache state. What they load is checked every time.
"""

import argparse
import gc
import os
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from bench import disk, file_targets, floors, report, workloads
from bench.file_peers import LIBRARIES
from bench.file_turns import UNVERIFIED, Contender
from bench.turns import race
from bench.workloads import FRAMEWORKS, WORKLOADS, State

# In the order of the run: the loads read what the durable save has left.
ROWS = {
    "unsynced": "Save with no sync",
    "durable": "Durable save",
    "uncached": "Uncached load",
    "new": "Load new tensors",
    "into": "Load into existing tensors",
}
_TITLES = ROWS | {"unverified": "Load into, `verify=False`"}
_PEERS = list(LIBRARIES)[1:]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--directory", type=Path, help="on the file system to be measured")
    add("--workloads", nargs="+", choices=WORKLOADS, default=WORKLOADS)
    add("--frameworks", nargs="+", choices=list(FRAMEWORKS), default=list(FRAMEWORKS))
    add("--peers", nargs="*", choices=[*_PEERS, "limit"], default=[*_PEERS, "limit"])
    add("--rows", nargs="+", choices=list(ROWS), default=list(ROWS))
    add("--rounds", type=int, default=7, help="the least that a row gets; the first two run cold")
    add("--small-rounds", type=int, default=3, help="the same for the small tensors")
    add("--seconds", type=float, default=3, help="a row gets more rounds until it took this long")
    add("--threads", type=int, default=len(os.sched_getaffinity(0)))
    add("--large-mib", type=int, default=1024, help="of all the large tensors together")
    add("--small-count", type=int, default=100_000)


def main(args: argparse.Namespace) -> None:
    import torch

    os.environ["MMSTORE_THREADS"] = str(args.threads)
    torch.set_num_threads(args.threads)
    with (
        tempfile.TemporaryDirectory(dir=args.directory) as folder,
        ThreadPoolExecutor(args.threads) as pool,
    ):
        run = _Run(args, Path(folder), pool)
        for workload in args.workloads:
            title, arrays = workloads.build(workload, args)
            for framework in args.frameworks:
                state = workloads.convert(arrays, framework)
                run.compare(workload, framework, f"{title} as {FRAMEWORKS[framework]}", state)


class _Run:
    def __init__(self, args: argparse.Namespace, folder: Path, pool: ThreadPoolExecutor):
        self.args, self.folder = args, folder
        self.rows = [row for row in ROWS if row in args.rows]
        self.floors = None
        report.note(
            f"Times are medians in ms, on {args.threads} threads, and a ratio above 1 is a win. "
            "A peer's time is that of its best way, and no peer verifies. The limit is that of "
            "the disk or its cache, and the floor is the bare steps that the work needs."
        )
        if "limit" in args.peers:
            writer, reader = disk.fastest(folder / "limit", args.large_mib << 18)
            report.note(f"The disk writes best in {writer}, and reads best in {reader}.")
            self.floors = floors.Floors(writer, reader, pool, args.threads)

    def compare(self, workload: str, framework: str, title: str, state: State) -> None:
        nbytes = sum(tensor.nbytes for tensor in state.values())
        contenders = self._contenders(framework, state)
        scales = {each.name: each.scale for each in contenders if each.scale > 1}
        note = f"{len(state):,} tensors, {report.figure(nbytes / 1e6)} MB."
        if scales:
            parts = ", ".join(f"{c.name} {len(c.state):,}" for c in contenders if c.name in scales)
            note += f" A time with ≈ is scaled up from fewer, to save minutes: {parts}."
        names = [each.name for each in contenders] + ["limit", "floor"] * bool(self.floors)
        columns = ["Work", *names, "vs the best peer", "vs the floor"]
        table = report.Table(title, columns, note=note)
        hold = file_targets.overhead if workload == "small" else file_targets.speed
        rounds = self.args.small_rounds if workload == "small" else self.args.rounds
        for row in self.rows:
            _prepare(row, contenders)
            turns = [turn for each in contenders for turn in getattr(each, row)()]
            turns += getattr(self.floors, row)(nbytes) if self.floors else []
            best = race(turns, rounds, self.args.seconds)
            lines = {row: best}
            if unverified := best.pop(UNVERIFIED, None):
                bare = {"floor": best.pop(floors.UNVERIFIED)} if self.floors else {}
                lines["unverified"] = best | {"mmstore": unverified} | bare
            for key, line in lines.items():
                seconds = {name: turn.median * scales.get(name, 1) for name, turn in line.items()}
                table.row(
                    _TITLES[key],
                    *_cells(names, seconds, scales),
                    workload=workload,
                    framework=framework,
                    row=key,
                    nbytes=nbytes,
                    seconds=seconds,
                    scales=scales,
                    ways={name: turn.way for name, turn in line.items()},
                    samples={name: turn.samples for name, turn in line.items()},
                )
                hold(title, key, _TITLES[key], seconds)
        paths = [self.folder / name for name in ("mmstore", "safetensors")]
        if workload == "small" and all(path.exists() for path in paths):
            file_targets.size(title, *paths)
        for path in list(self.folder.iterdir()):
            disk.remove(path)
        gc.unfreeze()

    def _contenders(self, framework: str, state: State) -> list[Contender]:
        target = workloads.blank(state, framework)
        contenders = [
            Contender(name, make(framework, self.args.threads), self.folder / name, state, target)
            for name, (make, frameworks) in LIBRARIES.items()
            if framework in frameworks and name in ("mmstore", *self.args.peers)
        ]
        for contender in contenders:
            contender.warm_up()
        gc.collect()
        gc.freeze()  # or each turn's collection would walk the benchmark's own objects
        return contenders


def _prepare(row: str, contenders: list[Contender]) -> None:
    for contender in contenders:
        if row in ("uncached", "new", "into") and not contender.path.exists():
            contender.save(True)
        if row in ("new", "into") and not contender.cached:
            disk.cache(contender.path)
            contender.cached = True


def _cells(names: list[str], seconds: dict[str, float], scales: dict[str, float]) -> list[str]:
    found = {n: "≈" * (n in scales) + report.figure(time * 1e3) for n, time in seconds.items()}
    times = [found.get(name, "") for name in names]
    peer = min((time for name, time in seconds.items() if name in _PEERS), default=None)
    others = (peer, seconds.get("floor"))
    return times + [report.figure(other / seconds["mmstore"]) if other else "" for other in others]
