"""Saving and loading torch modules, training inside a mapped file, and mapping for inference."""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import mmstore as mm
from bench import disk, report, workloads
from bench.turns import Turn, race, touch

_WIDTH = 2048  # a layer of 16 MiB


class _Peer(NamedTuple):
    name: str
    save: Callable[[Any, Path], object]
    load: Callable[[Path, Any], object]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--directory", type=Path, help="on the file system to be measured")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--only", choices=["modules", "mapped"], help="the table to make")


def main(args: argparse.Namespace) -> None:
    note = f"Medians of {args.rounds} turns. A ratio below 1 is a win."
    columns = ["Work", "mmstore", "Beside it", "Ratio"]
    with tempfile.TemporaryDirectory(dir=args.directory) as name:
        folder = Path(name)
        if args.only != "mapped":
            _modules(report.Table("Modules", columns, note=note), folder, args.rounds)
        if args.only != "modules":
            table = report.Table("Mapped networks", columns, note=note)
            for optimizer in ("SGD", "Adam"):
                _training(table, folder / f"{optimizer}.mms", optimizer, args.rounds)
            _serving(table, folder, args.rounds)


def _seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def _row(
    table: report.Table, work: str, ours: list[float], peer: str, theirs: list[float]
) -> float:
    """Return the ratio of the medians."""
    a, b = statistics.median(ours), statistics.median(theirs)
    cells = [f"{a * 1e3:.1f} ms", f"{peer} {b * 1e3:.1f} ms", f"{a / b:.2f}"]
    table.row(work, *cells, seconds={"mmstore": a, peer.replace("`", ""): b})
    return a / b


def _modules(table: report.Table, folder: Path, rounds: int) -> None:
    import safetensors.torch
    import torch

    from bench import modules

    def save_run(run: dict, path: Path) -> None:
        torch.save({key: part.state_dict() for key, part in run.items()}, path)

    def load_run(path: Path, run: dict) -> None:
        # Not mapped, since the optimizer would then keep the pages and read them only later.
        for key, state in torch.load(path).items():
            run[key].load_state_dict(state)

    flat = _Peer(
        "safetensors",
        lambda model, path: safetensors.torch.save_file(model.state_dict(), path),
        lambda path, model: model.load_state_dict(safetensors.torch.load_file(path)),
    )
    pickled = _Peer("`torch.save`", save_run, load_run)  # safetensors has no place for an optimizer
    torch.manual_seed(0)
    for title, make, peer in (
        ("ResNet-50", modules.resnet50, flat),
        ("ResNet-50 and Adam", lambda: modules.with_adam(modules.resnet50()), pickled),
        ("2,000 small layers", modules.small_layers, flat),
    ):
        _save_and_load(table, title, make(), make(), peer, folder, rounds)


def _tensors(network: Any) -> workloads.State:
    if not isinstance(network, dict):
        return network.state_dict()
    states = network["optimizer"].state_dict()["state"].items()
    moments = {f"{k}/{name}": tensor for k, state in states for name, tensor in state.items()}
    return network["model"].state_dict() | moments


def _save_and_load(
    table: report.Table,
    title: str,
    source: Any,
    target: Any,
    peer: _Peer,
    folder: Path,
    rounds: int,
) -> None:
    ours, theirs, expected = folder / "module.mms", folder / "module.peer", _tensors(source)

    def loading(who: str, call: Callable[[], object]) -> Turn:
        def check(_: object) -> None:
            workloads.check(_tensors(target), expected, who)

        return Turn(who, "", call, lambda: workloads.clear(_tensors(target)), check)

    def saving(who: str, path: Path, call: Callable[[], object]) -> Turn:
        return Turn(who, "", call, lambda: (disk.remove(path), touch(nbytes)))

    nbytes = sum(tensor.nbytes for tensor in expected.values())
    saves = [
        saving("mmstore", ours, lambda: mm.save(source, ours, sync=False)),
        saving(peer.name, theirs, lambda: peer.save(source, theirs)),
    ]
    loads = [
        loading("verified", lambda: mm.load(ours, into=target)),
        loading("unverified", lambda: mm.load(ours, into=target, verify=False)),
        loading(peer.name, lambda: peer.load(theirs, target)),
    ]
    race(saves, rounds)
    disk.sync(ours), disk.sync(theirs)  # or the kernel would write them out during the loads
    race(loads, rounds)
    size = f"{len(expected):,} tensors, {ours.stat().st_size / 1e6:.0f} MB"
    _row(
        table,
        f"{title} ({size}): `save(sync=False)`",
        saves[0].samples,
        peer.name,
        saves[1].samples,
    )
    for turn in loads[:2]:
        work = f"{title}: `load(into=)`, {turn.contender}"
        _row(table, work, turn.samples, peer.name.replace("save", "load"), loads[2].samples)


def _model(layers: int):
    import torch

    torch.manual_seed(0)
    pairs = ((torch.nn.Linear(_WIDTH, _WIDTH), torch.nn.Tanh()) for _ in range(layers))
    return torch.nn.Sequential(*(layer for pair in pairs for layer in pair))


def _training(table: report.Table, path: Path, name: str, rounds: int) -> None:
    import torch

    batch = torch.randn(64, _WIDTH)

    def new() -> dict:
        model = _model(4)
        options = {"momentum": 0.9} if name == "SGD" else {}
        return {
            "model": model,
            "optimizer": getattr(torch.optim, name)(model.parameters(), 1e-4, **options),
        }

    def step(run: dict) -> float:
        start = time.perf_counter()
        run["optimizer"].zero_grad(set_to_none=False)
        run["model"](batch).square().mean().backward()
        run["optimizer"].step()
        return time.perf_counter() - start

    step(new())  # torch's first threaded step in a process does not always give the same bits
    heap, run = new(), new()
    first, later, reference, flushes, saves = [], [], [], [], []
    with mm.map_network(path, run) as mapped:
        for _ in range(3):
            step(heap), step(run)
        for _ in range(rounds):
            saves.append(_seconds(lambda: mm.save(heap, path.with_suffix(".saved"))))
            flushes.append(_seconds(mapped.flush))
            for times in (first, later):
                times.append(step(run))
                reference.append(step(heap))
    pairs = zip(heap["model"].parameters(), run["model"].parameters(), strict=True)
    if not all(torch.equal(a, b) for a, b in pairs):
        raise SystemExit("the mapped run has drifted from the one on the heap")
    size = f"{name}, {path.stat().st_size / 1e6:.0f} MB of state"
    steps = {f"A step ({size})": later, f"The first step after `flush()` ({name})": first}
    for work, times in steps.items():
        report.at_most(
            f"{work}: time against the heap", _row(table, work, times, "heap", reference), 1.15
        )
    _row(table, f"`flush()` ({name})", flushes, "`save`", saves)


def _serving(table: report.Table, folder: Path, rounds: int) -> None:
    import safetensors.torch
    import torch

    source = _model(64)
    mm.save(source, folder / "serve.mms")
    safetensors.torch.save_file(source.state_dict(), folder / "serve.safetensors")
    contenders = {
        "mmstore": lambda model: mm.map_network(folder / "serve.mms", model, "r"),
        "safetensors": lambda model: model.load_state_dict(
            safetensors.torch.load_file(folder / "serve.safetensors"), assign=True
        ),
    }
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, bind in contenders.items():
            with torch.device("meta"):
                model = _model(64)
            times[name].append(_seconds(lambda bind=bind, model=model: bind(model)))
            # Not the outputs, whose last bits depend on how the weights are aligned.
            if not all(map(torch.equal, model.parameters(), source.parameters())):
                raise SystemExit(f"{name} gave other weights")
    work = f"Mapping {(folder / 'serve.mms').stat().st_size / 1e9:.2f} GB for inference"
    _row(table, work, times["mmstore"], "safetensors with `assign=True`", times["safetensors"])
    report.at_most(work, statistics.median(times["mmstore"]) * 1e3, 50, "ms")
