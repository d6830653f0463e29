"""The first `save` or `load` of a new process, beside other libraries and the bare steps.

It needs Linux. Each sample is a process of its own, forked from one that has imported torch and
called nothing. It imports its library and builds its state before the clock starts, and its result
is checked after the clock stops.
"""

import argparse
import functools
import importlib
import json
import multiprocessing
import struct
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from bench import disk, floors, report, workloads
from bench.libraries import LIBRARIES, Library
from bench.timing import Turn, race, rest
from bench.workloads import HEADLINE, WORKLOADS, Sizes, State

ROWS = {
    "unsynced": "Save with no sync",
    "durable": "Durable save",
    "into": "Load into, verified",
    "unverified": "Load into, `verify=False`",
    "new": "Load new tensors",
    "uncached": "Load from the disk",
}
_SAVES, _FILLS = ("unsynced", "durable"), ("into", "unverified")

# The least speed against safetensors, by workload and row.
_LARGE = {"unsynced": 1.5, "durable": 1.5, "into": 1, "unverified": 1.3, "new": 1}
_TARGETS = {
    "module": _LARGE,
    "adam": _LARGE,
    "layers": {"unsynced": 1.2, "into": 2},
    "small-arrays": dict.fromkeys(["unsynced", "durable", "into", "new"], 0.67),
}
_OF_THE_FLOOR = 0.9  # with which a durable save meets its target too

_PARENT = "bench.fork_server"  # a process that is spawned imports it for itself


class Contender(NamedTuple):
    """All that a new process needs to know. `nbytes` is the size of the workload's tensors."""

    name: str
    workload: str
    sizes: Sizes
    folder: Path
    nbytes: int = 0

    @property
    def path(self) -> Path:
        return self.folder / self.name

    def library(self) -> Library:
        if self.name == "floor":
            return floors.library()
        return LIBRARIES[self.name](WORKLOADS[self.workload].nested)

    def state(self) -> State:
        if self.name == "floor":
            return floors.state(self.nbytes)
        return WORKLOADS[self.workload].make(self.sizes)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, peers = parser.add_argument, [*list(LIBRARIES)[1:], "floor"]
    add("--directory", type=Path, help="on the file system to be measured")
    add("--workloads", nargs="+", choices=list(WORKLOADS), default=HEADLINE)
    add("--peers", nargs="*", choices=peers, default=peers)
    add("--rows", nargs="+", choices=list(ROWS), default=list(ROWS))
    add("--rounds", type=int, default=5)
    add("--megabytes", type=float, default=500, help="the least size of a large state")
    add("--layers", type=int, default=2000, help="how many small layers")
    add("--arrays", type=int, default=100_000, help="how many small arrays")
    add("--spawn", action="store_true", help="start Python anew for each sample, which is slow")


def main(args: argparse.Namespace) -> None:
    context = multiprocessing.get_context("spawn" if args.spawn else "forkserver")
    context.set_forkserver_preload([_PARENT])

    def in_new_process(call: Callable[..., Any], *arguments: object) -> Any:
        with ProcessPoolExecutor(1, context, importlib.import_module, (_PARENT,)) as pool:
            return pool.submit(call, *arguments).result()

    report.note(
        f"Each time is the first call of a new process, in ms, as the median of {args.rounds}. "
        "A ratio above 1 is a win. A peer's time is that of its best way, and no peer verifies."
    )
    for workload in args.workloads:
        with tempfile.TemporaryDirectory(dir=args.directory) as folder:
            _compare(workload, args, Path(folder), in_new_process)


def _compare(workload: str, args: argparse.Namespace, folder: Path, run: Callable) -> None:
    title, peers = WORKLOADS[workload].title, WORKLOADS[workload].peers
    names = ["mmstore", *(name for name in peers if name in args.peers)]
    ours = Contender("mmstore", workload, Sizes(args.megabytes, args.layers, args.arrays), folder)
    count, nbytes = run(_size, ours)
    contenders = [ours._replace(name=name, nbytes=nbytes) for name in names]
    prepared = {each: run(_prepare, each) for each in contenders}

    def measure(each: Contender, row: str, way: str) -> float:
        seconds, found = run(_first_call, each, row, way)
        workloads.check(found, prepared[each][1], each.name)
        return seconds

    def turns(rows: list[str]) -> list[Turn]:
        return [
            Turn(f"{each.name} {row}", way, functools.partial(measure, each, row, way))
            for each, (ways, _) in prepared.items()
            for row in dict.fromkeys(row if row in ways else "into" for row in rows)
            for way in ways[row]
        ]

    versus = [name for name in names if name in ("safetensors", "torch.save", "floor")]
    columns = ["Work", *names, *(f"vs {name}" for name in versus)]
    note = f"{count:,} tensors, {report.figure(nbytes / 1e6)} MB."
    table = report.Table(title, columns, note=note)
    # A peer's one load into a state is beside both of mmstore's, so those two rows race together.
    for group in (["unsynced"], ["durable"], _FILLS, ["new"], ["uncached"]):
        rows = [row for row in group if row in args.rows]
        best = race(turns(rows), args.rounds)
        for row in rows:
            line = {name: best.get(f"{name} {row}") or best[f"{name} into"] for name in names}
            seconds = {name: turn.median for name, turn in line.items()}
            table.row(
                ROWS[row],
                *(report.figure(time * 1e3) for time in seconds.values()),
                *(f"{seconds[name] / seconds['mmstore']:.2f}" for name in versus),
                row=row,
                seconds=seconds,
                ways={name: turn.way for name, turn in line.items()},
                samples={name: turn.samples for name, turn in line.items()},
            )
            hold(workload, row, seconds)
    if workload == "small-arrays" and "safetensors" in names:
        _hold_size(folder / "mmstore", folder / "safetensors")


def _size(contender: Contender) -> tuple[int, int]:
    state = workloads.trained(contender.state())
    sizes = [leaf.nbytes for _, leaf in workloads.leaves(state) if workloads.is_array(leaf)]
    return len(sizes), sum(sizes)


def _prepare(contender: Contender) -> tuple[dict[str, list[str]], dict[str, Any]]:
    """Write the file that the loads read. Return each row's ways, and the state's fingerprint."""
    library, state = contender.library(), workloads.trained(contender.state())
    expected = workloads.fingerprint(state)
    library["durable"][""](state, contender.path)
    disk.cache(contender.path)
    return {row: list(ways) for row, ways in library.items()}, expected


def _first_call(contender: Contender, row: str, way: str) -> tuple[float, dict[str, Any]]:
    """Return the seconds of one call, and the fingerprint of what it saved or loaded."""
    library, path, nbytes = contender.library(), contender.path, contender.nbytes
    if row in _SAVES:
        path = path.with_name("saved")
        arguments = (workloads.trained(contender.state()), path)
    elif row in _FILLS:
        arguments = (path, target := workloads.cleared(contender.state()))
    else:
        arguments = (path,)
    if row in _SAVES:
        disk.scratch(contender.folder, nbytes)
    elif row == "uncached":
        disk.evict(path)
        disk.touch(2 * nbytes)  # for the cache and for the tensors
    else:
        disk.touch(nbytes)
    rest()
    start = time.perf_counter()
    result = library[row][way](*arguments)
    seconds = time.perf_counter() - start
    if row in _SAVES:
        result = next(iter(library["new"].values()))(path)
        disk.remove(path)  # or the kernel would write it out during the next turn
    return seconds, workloads.fingerprint(target if row in _FILLS else result)


def hold(workload: str, row: str, seconds: dict[str, float]) -> None:
    """Record the target of one row, if it has one and safetensors took part."""
    bound = _TARGETS.get(workload, {}).get(row)
    if bound is None or "safetensors" not in seconds:
        return
    work = f"{WORKLOADS[workload].title}. {ROWS[row]}: speed against safetensors"
    speed = seconds["safetensors"] / seconds["mmstore"]
    if "floor" not in seconds:
        report.at_least(work, speed, bound)
    elif row == "durable":
        share = seconds["floor"] / seconds["mmstore"]
        goal = f"at least {bound:g} times, or {_OF_THE_FLOOR:.0%} of the floor"
        measured = f"{report.figure(speed)} times, and {share:.0%} of the floor"
        report.target(work, goal, measured, speed >= bound or share >= _OF_THE_FLOOR, speed)
    else:
        report.at_least(work, speed, bound, floor=seconds["safetensors"] / seconds["floor"])


def _hold_size(native: Path, safetensors: Path) -> None:
    data, theirs, manifest = native.read_bytes(), safetensors.stat().st_size, 0
    # The records are found as docs/format.md says.
    _, offset, length = max(struct.unpack_from("<3Q", data, slot + 24) for slot in (0, 4096))
    while length:
        manifest += length
        record = json.loads(data[offset + 24 : offset + length])
        offset, length, _ = record.get("parent") or (0, 0, 0)
    report.note(
        f"mmstore's file of small arrays has {len(data):,} bytes, of which {manifest:,} are its "
        f"manifest. That of safetensors has {theirs:,}."
    )
    work = "File size without the manifest, small arrays: against safetensors"
    report.at_most(work, (len(data) - manifest) / theirs, 1.2)
