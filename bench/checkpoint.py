"""How long a background save blocks its caller, and a sharded save and load beside DCP's own."""

import argparse
import itertools
import shutil
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path

import mmstore as mm
from bench import report, sharded


def add_arguments(parser: argparse.ArgumentParser) -> None:
    sharded.add_arguments(parser)
    parser.add_argument("--host-mb", type=int, default=1000, help="state on the host; 0 for none")
    parser.add_argument("--gpu-mb", type=int, default=4000, help="state on a GPU; 0 for none")
    parser.add_argument("--tensors", type=int, default=100, help="in each of those states")
    parser.add_argument("--no-ranks", action="store_true", help="leave out the sharded rows")


def main(args: argparse.Namespace) -> None:
    import torch

    warnings.filterwarnings("ignore", "torch.distributed is disabled")
    columns = ["Caller blocked", "mmstore", "memcpy", "DCP `async_save`", "times memcpy", "vs DCP"]
    table = report.Table("Background saves", columns, note=f"Medians of {args.rounds} turns.")
    for device, size in (("cpu", args.host_mb), ("cuda", args.gpu_mb * torch.cuda.is_available())):
        if size:
            with tempfile.TemporaryDirectory(dir=args.directory) as folder:
                ours, copy, dcp = _blocking(device, size, args.tensors, Path(folder), args.rounds)
            cells = [f"{seconds * 1e3:,.1f} ms" for seconds in (ours, copy, dcp)]
            title = f"{size:,} MB in {args.tensors:,} tensors, {device}"
            times = {"mmstore": ours, "memcpy": copy, "DCP": dcp}
            table.row(title, *cells, f"{ours / copy:.2f}", f"{dcp / ours:.2f}", seconds=times)
            work = f"Caller blocked, {title}"
            report.at_most(f"{work}: time against memcpy", ours / copy, 1.3)
            report.at_most(f"{work}: time against `async_save`", ours / dcp, 1)
            if device == "cuda":
                report.at_most(work, ours * 1e3, 10, "ms")
    if not args.no_ranks:
        sharded.main(args)


def _blocking(device: str, size: int, count: int, folder: Path, rounds: int) -> list[float]:
    """Return the median seconds until the state may change, for each of the three."""
    import torch
    import torch.distributed.checkpoint as dcp

    length = size * 10**6 // 4 // count
    state = {f"layer{k}.weight": torch.rand(length, device=device) for k in range(count)}
    spare = {name: torch.zeros_like(tensor) for name, tensor in state.items()}
    checkpoints, steps = mm.Checkpoints(folder / "mmstore", keep=1), itertools.count()
    writer = dcp.FileSystemWriter(folder / "dcp", cache_staged_state_dict=True)
    if device == "cpu":  # it would pin its cache, which needs a GPU
        writer.state_dict_cache = {name: tensor.clone() for name, tensor in state.items()}

    # Each starts a save, and returns the call that finishes it and gives back what it holds.
    def ours() -> Callable[[], dict]:
        checkpoints.save(next(steps), state, wait=False)
        return checkpoints.load

    def memcpy() -> Callable[[], dict]:
        for name, tensor in state.items():
            if device == "cpu":
                spare[name].numpy()[:] = tensor.numpy()
            else:
                spare[name].copy_(tensor)
        return lambda: spare

    def theirs() -> Callable[[], dict]:
        future = dcp.async_save(state, storage_writer=writer, no_dist=True)

        def finish() -> dict:
            future.result()
            dcp.load(spare, checkpoint_id=folder / "dcp", no_dist=True)
            shutil.rmtree(folder / "dcp")
            return spare

        return finish

    def settle() -> None:
        if device == "cuda":
            torch.cuda.current_stream().synchronize()

    times: dict[Callable, list[float]] = {ours: [], memcpy: [], theirs: []}
    with checkpoints:
        for _ in range(rounds + 1):
            for start, taken in times.items():
                for tensor in state.values():
                    tensor += 1
                settle()
                began = time.perf_counter()
                finish = start()
                settle()
                taken.append(time.perf_counter() - began)
                found = finish()
                if not all(torch.equal(found[k].to(device), state[k]) for k in state):
                    raise SystemExit(f"{start.__name__} saved other values")
                del found
    return [statistics.median(taken[1:]) for taken in times.values()]  # the first allocates
