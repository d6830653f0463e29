"""Training inside a mapped file, and mapping for inference."""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import mmstore as mm
from bench import report

_WIDTH = 2048  # a layer of 16 MiB


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--directory", type=Path, help="on the file system to be measured")
    parser.add_argument("--rounds", type=int, default=15)


def main(args: argparse.Namespace) -> None:
    note = f"Medians of {args.rounds} turns. A ratio below 1 is a win."
    columns = ["Work", "mmstore", "Beside it", "Ratio"]
    with tempfile.TemporaryDirectory(dir=args.directory) as name:
        folder = Path(name)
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
