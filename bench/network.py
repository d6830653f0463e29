"""Training inside a mapped file, and mapping for inference."""

import argparse
import os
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
    parser.add_argument("--only", default="", help="train the runs whose name has this text")


def main(args: argparse.Namespace) -> None:
    note = f"Medians of {args.rounds} turns. A ratio below 1 is a win."
    columns = ["Work", "mmstore", "Beside it", "Ratio"]
    with tempfile.TemporaryDirectory(dir=args.directory) as name:
        folder = Path(name)
        table = report.Table("Mapped networks", columns, note=note)
        for run in _RUNS:
            if args.only.lower() in run.lower():
                _training(table, folder / "live.mms", run, args.rounds)
        if not args.only:
            _serving(table, folder, args.rounds)
            _sparse(folder, args.rounds)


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


def _mlp():
    import torch

    model, batch = _model(4), torch.randn(64, _WIDTH)
    return model, lambda: model(batch).square().mean()


def _resnet18():
    import torch
    from transformers import ResNetConfig, ResNetForImageClassification

    torch.manual_seed(0)
    sizes = {"hidden_sizes": [64, 128, 256, 512], "depths": [2] * 4, "num_labels": 1000}
    model = ResNetForImageClassification(ResNetConfig(layer_type="basic", **sizes))
    images, labels = torch.randn(16, 3, 224, 224), torch.randint(1000, (16,))
    return model, lambda: model(images, labels=labels).loss


def _distilgpt2():
    import torch
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    model, tokens = GPT2LMHeadModel(GPT2Config(n_layer=6)), torch.randint(50257, (4, 128))
    return model, lambda: model(tokens, labels=tokens).loss


# The model and its loss, the optimizer, and the most that a step may take against the heap.
_RUNS = {
    "MLP, SGD": (_mlp, "SGD", 1.3),
    "MLP, Adam": (_mlp, "Adam", 1.3),
    "ResNet-18, Adam": (_resnet18, "Adam", 1.1),
    "distilgpt2, AdamW": (_distilgpt2, "AdamW", 1.1),
}


def _training(table: report.Table, path: Path, name: str, rounds: int) -> None:
    import torch

    build, kind, bound = _RUNS[name]

    def new() -> tuple[dict, Callable[[], None]]:
        model, loss = build()
        options = {"momentum": 0.9} if kind == "SGD" else {}
        optimizer = getattr(torch.optim, kind)(model.parameters(), 1e-4, **options)
        run = {"model": model, "optimizer": optimizer, "step": 0}

        def step() -> None:
            torch.manual_seed(run["step"])  # the two runs take turns with the generator
            optimizer.zero_grad(set_to_none=False)
            loss().backward()
            optimizer.step()
            run["step"] += 1

        return run, step

    new()[1]()  # torch's first threaded step in a process does not always give the same bits
    (heap, heap_step), (run, step) = new(), new()
    later, first, commits, reference, flushes, saves = [], [], [], [], [], []
    with mm.map_network(path, run) as mapped:

        def turn(times: list[float]) -> None:
            times.append(_seconds(step))
            commits.append(_seconds(mapped.commit))
            times[-1] += commits[-1]
            reference.append(_seconds(heap_step))

        for _ in range(3):
            turn([])
        for _ in range(rounds):
            turn(later)
        commit, plain = statistics.median(commits[3:]), reference[3:]
        for _ in range(-(-rounds // 3)):
            saves.append(_seconds(lambda: mm.save(heap, path.with_suffix(".saved"))))
            flushes.append(_seconds(mapped.flush))
            turn(first)
    pairs = zip(heap["model"].parameters(), run["model"].parameters(), strict=True)
    if not all(torch.equal(a, b) for a, b in pairs):
        raise SystemExit("the mapped run has drifted from the one on the heap")
    size = f"{path.with_suffix('.saved').stat().st_size / 1e6:.0f} MB"
    work = f"A step with its commit ({name}, {size}; the commit takes {commit * 1e3:.0f} ms)"
    ratio = _row(table, work, later, "heap", plain)
    report.at_most(f"A step with its commit ({name}): time against the heap", ratio, bound)
    _row(table, "The first after `flush()`", first, "heap", reference[-len(first) :])
    _row(table, "`flush()`", flushes, "`save`", saves)
    path.unlink(), path.with_suffix(".saved").unlink()


def _sparse(folder: Path, rounds: int) -> None:
    """Steps of 1,000 rows in a table, each followed by a flush or by the kernel's write-back."""
    import numpy as np
    import torch

    def dirtied(call: Callable[[], object]) -> float:
        def total() -> int:
            return int(Path("/proc/self/io").read_text().split("write_bytes:")[1].split()[0])

        os.sync()
        before = total()
        call()
        return (total() - before) / 2**20

    shape = 2_000_000, 128
    model = torch.nn.Embedding(*shape, sparse=True, device="meta")
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    memmap = np.memmap(folder / "table.bin", "float32", "w+", shape=shape)
    with mm.map_network(folder / "table.mms", [model, optimizer]) as mapped:

        def step() -> None:
            optimizer.zero_grad()
            model(torch.randint(shape[0], (1000,))).sum().backward()
            optimizer.step()
            mapped.commit()

        def update() -> None:
            memmap[torch.randint(shape[0], (1000,)).numpy()] += 1

        note = f"1,000 rows of a table of {memmap.nbytes / 1e9:.1f} GB, medians of {rounds} turns."
        table = report.Table("Sparse steps", ["Work", "mmstore", "`np.memmap`"], note=note)
        for title, unit, measure, calls in (
            ("A step with its commit, dirtied", "MiB", dirtied, (step, update)),
            ("A step with its commit", "ms", lambda call: _seconds(call) * 1e3, (step, update)),
            ("A step and `flush()`", "ms", lambda call: _seconds(call) * 1e3, (
                lambda: (step(), mapped.flush()), lambda: (update(), memmap.flush())
            )),
        ):  # fmt: skip
            found = [statistics.median(measure(call) for _ in range(rounds)) for call in calls]
            table.row(title, *(f"{value:.1f} {unit}" for value in found))
        mapped.close(copy=False)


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
