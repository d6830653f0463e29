"""`save` and `load` beside safetensors and `torch.save`, on large and on small tensors."""

import argparse
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import mmstore as mm

_PEERS = ("mmstore", "safetensors", "torch")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--directory", type=Path, help="on the file system to be measured")
    parser.add_argument("--rounds", type=int, default=5)


def main(args: argparse.Namespace) -> None:
    import torch

    print("| Work | mmstore | safetensors | torch | vs the better peer |")
    print("| --- | ---: | ---: | ---: | ---: |")
    with tempfile.TemporaryDirectory(dir=args.directory) as folder:
        for title, count, size in (("64 of 16 MiB", 64, 4 << 20), ("20,000 of 256 B", 20_000, 64)):
            state = {f"layer{index}.weight": torch.rand(size) for index in range(count)}
            _compare(title, state, Path(folder), args.rounds)


def _compare(title: str, state: dict, folder: Path, rounds: int) -> None:
    import safetensors.torch
    import torch

    paths = {name: folder / f"{name}.bin" for name in _PEERS}
    target = {name: torch.zeros_like(tensor) for name, tensor in state.items()}
    savers = {"safetensors": safetensors.torch.save_file, "torch": torch.save}
    # Both peers are at their fastest when they map the file, so that the copy is the only one.
    mappers = {
        "safetensors": safetensors.torch.load_file,
        "torch": lambda p: torch.load(p, mmap=True),
    }

    def save(name: str, sync: bool) -> None:
        if name == "mmstore":
            mm.save(state, paths[name], sync=sync)
            return
        savers[name](state, paths[name])
        if sync:
            with open(paths[name], "rb") as file:
                os.fsync(file.fileno())

    def remove(name: str) -> None:
        paths[name].unlink(missing_ok=True)
        os.sync()

    def rehearse(name: str) -> None:
        # A virtual machine gives idle memory back to its host, and whoever came first would pay.
        remove(name)
        save(name, False)
        paths[name].unlink()

    def load(name: str) -> dict:
        if name == "mmstore":
            return mm.load(paths[name])
        return {key: tensor.clone() for key, tensor in mappers[name](paths[name]).items()}

    def fill(name: str, verify: bool) -> dict:
        if name == "mmstore":
            return mm.load(paths[name], into=target, verify=verify)
        return {
            key: target[key].copy_(tensor) for key, tensor in mappers[name](paths[name]).items()
        }

    def clear(_: str) -> None:
        for tensor in target.values():
            tensor.zero_()

    def row(work: str, before: Callable[[str], None], call: Callable[[str], dict | None]) -> None:
        times: dict[str, list[float]] = {name: [] for name in _PEERS}
        for _ in range(rounds):
            for name in _PEERS:
                before(name)
                start = time.perf_counter()
                result = call(name)
                times[name].append(time.perf_counter() - start)
                if result and not all(torch.equal(result[key], state[key]) for key in state):
                    raise SystemExit(f"{name} loaded other values")
                del result
        ours, *theirs = (statistics.median(times[name]) for name in _PEERS)
        cells = " | ".join(f"{seconds * 1e3:,.0f} ms" for seconds in (ours, *theirs))
        print(f"| {work}, {title} | {cells} | {min(theirs) / ours:.2f} |", flush=True)

    row("Durable save", remove, lambda name: save(name, True))
    row("Save with no sync", rehearse, lambda name: save(name, False))
    os.sync()
    row("Load into new tensors", clear, load)
    row("Load into existing tensors", clear, lambda name: fill(name, True))
    row("The same with `verify=False`", clear, lambda name: fill(name, False))
