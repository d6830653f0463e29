"""Files to a GPU and back beside the other loaders, and repacking beside torch and CuPy.

It needs a card, CuPy and a CUDA build of torch. safetensors, fastsafetensors and InstantTensor take
part if they are installed.
"""

import argparse
import importlib.util
import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any
from unittest import mock

import mmstore as mm
from bench import gpu_repack, report

_NATIVE, _SAFE, _TORCH = "model.mms", "model.safetensors", "model.pt"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--directory", type=Path, help="on the file system to be measured")
    parser.add_argument("--layers", type=int, default=10, help="each is 0.4 GB at the usual width")
    parser.add_argument("--width", type=int, default=4096)
    parser.add_argument("--rounds", type=int, default=5)


def main(args: argparse.Namespace) -> None:
    import torch

    if not torch.cuda.is_available():
        raise SystemExit("this benchmark needs a GPU and a CUDA build of torch")
    width, wide = args.width, args.width * 43 // 16
    shapes = [(width, width)] * 4 + [(wide, width)] * 3 + [(width,)] * 2
    state = {
        f"layers.{layer}.weight{k}": torch.randn(shape, dtype=torch.bfloat16, device="cuda")
        for layer in range(args.layers)
        for k, shape in enumerate(shapes)
    }
    nbytes = sum(tensor.nbytes for tensor in state.values())
    report.note(f"{torch.cuda.get_device_name()}, with {nbytes / 1e9:.2f} GB of bfloat16.")
    with tempfile.TemporaryDirectory(dir=args.directory) as folder:
        _memory(state, Path(folder))
        _saves(state, Path(folder), nbytes, args.rounds)
        _loads(state, Path(folder), nbytes, args.rounds)
    gpu_repack.main(args.rounds)


def _seconds(call: Callable[[], object]) -> tuple[float, object]:
    import torch

    torch.cuda.synchronize()
    start = time.perf_counter()
    result = call()
    torch.cuda.synchronize()
    return time.perf_counter() - start, result


def _sync(path: Path, *, evict: bool = False) -> None:
    with open(path, "rb") as file:
        os.fsync(file.fileno())
        if evict:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _memory(state: dict, folder: Path) -> None:
    """Run before anything else, so that the pinned buffers are made in this."""
    import torch

    from mmstore.copy.pinned import POOL

    free = torch.cuda.mem_get_info()[0]
    mm.save(state, folder / _NATIVE, dtype="float32", sync=False)  # casts need scratch memory
    mm.load(folder / _NATIVE, into=state)
    device = free - torch.cuda.mem_get_info()[0]
    report.at_most("GPU: extra pinned memory", POOL.nbytes / 2**20, 256, "MiB")
    report.at_most("GPU: extra memory on the card", device / 2**20, 256, "MiB")


def _saves(state: dict, folder: Path, nbytes: int, rounds: int) -> None:
    import torch

    def synced(save: Callable[[dict, Path], None]) -> Callable[[Path, bool], None]:
        return lambda path, sync: (save(state, path), sync and _sync(path))

    savers = {
        _NATIVE: lambda path, sync: mm.save(state, path, sync=sync),
        _TORCH: synced(torch.save),
    }
    columns = ["Work", "mmstore", "torch"]
    if safetensors := _safetensors():
        savers[_SAFE] = synced(safetensors.save_file)
        columns += ["safetensors", "vs safetensors"]
    else:
        mm.save(state, folder / _SAFE)  # for the loaders
    table = report.Table("GPU to file", columns, note="In GB/s.")
    for sync in (False, True):
        times: dict[str, list[float]] = {name: [] for name in savers}
        for _ in range(rounds):
            for name, save in savers.items():
                (path := folder / name).unlink(missing_ok=True)
                os.sync()
                times[name].append(_seconds(lambda: save(path, sync))[0])  # noqa: B023
        rates = [nbytes / statistics.median(times[name]) / 1e9 for name in savers]
        work = "synced" if sync else "no sync"
        if safetensors:
            rates.append(ratio := rates[0] / rates[2])
            report.at_least(f"GPU to file, {work}, against safetensors", ratio, 2.5 if sync else 4)
        table.row(work.capitalize(), *(f"{rate:.2f}" for rate in rates))


def _safetensors() -> Any:
    return importlib.util.find_spec("safetensors") and importlib.import_module("safetensors.torch")


def _loaders(target: dict | None) -> dict[str, tuple[str, Callable[[str], dict]]]:
    """Return the file and the call of each contender. The peers' names do not say mmstore."""
    import torch

    loaders = {
        "mmstore, unverified": (_NATIVE, lambda p: mm.load(p, device="cuda", verify=False)),
        "mmstore, verified": (_NATIVE, lambda p: mm.load(p, device="cuda")),
        "mmstore, safetensors file": (
            _SAFE,
            lambda p: mm.load(p, device="cuda", framework="torch"),
        ),
        "torch.load": (_TORCH, lambda p: torch.load(p, mmap=True, map_location="cuda")),
    }
    if safetensors := _safetensors():
        loaders["safetensors"] = _SAFE, lambda p: safetensors.load_file(p, device="cuda")
    if target:
        loaders["mmstore, verified, `into`"] = _NATIVE, lambda p: mm.load(p, into=target)
    if importlib.util.find_spec("fastsafetensors"):
        loaders["fastsafetensors"] = _SAFE, _fastsafetensors
    if importlib.util.find_spec("instanttensor"):
        loaders["InstantTensor, direct"] = _SAFE, lambda p: _instanttensor(p, {})
        buffered = {"INSTANTTENSOR_BACKEND": "BUFFERED"}
        loaders["InstantTensor, buffered"] = _SAFE, lambda p: _instanttensor(p, buffered)
    return loaders


def _fastsafetensors(path: str) -> dict:
    from fastsafetensors import fastsafe_open

    with fastsafe_open([path], device="cuda:0", nogds=True) as file:
        # Its tensors end with the block. A copy on the card adds little to crossing the bus.
        return {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118


def _instanttensor(path: str, settings: dict[str, str]) -> dict:
    import instanttensor

    with (
        mock.patch.dict(os.environ, settings),
        instanttensor.safe_open(path, framework="pt", device=0) as file,
    ):
        return dict(file.tensors())


def _first_call(name: str, folder: Path) -> float:
    """Run in a new process, where only the CUDA context exists yet."""
    import torch

    torch.zeros(1, device="cuda")
    file, load = _loaders(None)[name]
    return _seconds(lambda: load(str(folder / file)))[0]


def _bus_rate(nbytes: int, rounds: int) -> float:
    import torch

    pinned = torch.empty(nbytes, dtype=torch.uint8, pin_memory=True)
    there = torch.empty(nbytes, dtype=torch.uint8, device="cuda")
    return nbytes / min(_seconds(lambda: there.copy_(pinned))[0] for _ in range(rounds + 1)) / 1e9


def _loads(state: dict, folder: Path, nbytes: int, rounds: int) -> None:
    import torch

    target = {name: torch.empty(t.shape, dtype=t.dtype, device="cuda") for name, t in state.items()}
    loaders, bus = _loaders(target), _bus_rate(nbytes, rounds)

    def cache(path: Path) -> None:
        with open(path, "rb") as file:
            while file.read(64 << 20):
                pass

    def rates(prepare: Callable[[Path], None]) -> dict[str, float]:
        times: dict[str, list[float]] = {name: [] for name in loaders}
        for _ in range(rounds + 1):
            for name, (file, load) in loaders.items():
                prepare(folder / file)
                for tensor in target.values():
                    tensor.zero_()
                seconds, found = _seconds(lambda: load(str(folder / file)))  # noqa: B023
                if not all(torch.equal(found[key], tensor) for key, tensor in state.items()):
                    raise SystemExit(f"{name} loaded other values")
                times[name].append(seconds)
                del found
        return {name: nbytes / statistics.median(times[name][1:]) / 1e9 for name in loaders}

    def first(name: str) -> str:
        if name not in _loaders(None):
            return ""
        cache(folder / loaders[name][0])
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            return f"{nbytes / pool.submit(_first_call, name, folder).result() / 1e9:.1f}"

    warm, cold = rates(cache), rates(lambda path: _sync(path, evict=True))
    peers = [name for name in loaders if "mmstore" not in name]
    best_warm, best_cold = (max(table[name] for name in peers) for table in (warm, cold))
    columns = ["Loader", "First call", "Cached", "of pinned", "vs peers", "Uncached", "vs peers"]
    note = f"In GB/s. A copy from pinned memory runs at {bus:.1f}."
    table = report.Table("File to GPU", columns, note=note)
    for name in loaders:
        share, lead, cold_lead = warm[name] / bus, warm[name] / best_warm, cold[name] / best_cold
        cached = f"{warm[name]:.1f}", f"{share:.0%}", f"{lead:.2f}"
        table.row(name, first(name), *cached, f"{cold[name]:.1f}", f"{cold_lead:.2f}")
        if name in peers:
            continue
        is_verified = ", verified" in name
        report.at_least(f"File to GPU ({name}) against pinned", share, 0.8 if is_verified else 0.9)
        report.at_least(f"Uncached file to GPU ({name}) against peers", cold_lead, 1)
        if not is_verified:
            report.at_least(f"File to GPU ({name}) against peers", lead, 1.5)
