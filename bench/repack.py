"""Repacks through `mmstore.Repack`, beside oneDNN, torch, NumPy and memcpy.

oneDNN takes part if ONEDNN_LIB is the path of an OpenMP build of libdnnl, and torch if it is
installed. Every contender gets the same buffers and threads, and its output is checked.
"""

import argparse
import importlib
import importlib.util
import math
import os
import statistics
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import mmstore as mm
from bench import onednn, repack_floor, repack_peers, repack_planning, repack_scaled, report
from bench.timing import best_seconds


class Case(NamedTuple):
    name: str
    shape: tuple[int, ...]
    source: str
    target: str
    source_dtype: str = "float32"
    target_dtype: str = "float32"
    memory: str = "heap"  # or "files" for two mappings, or "arrays" to pass NumPy arrays


ACTIVATIONS, RAGGED, IMAGES = (64, 256, 56, 56), (64, 250, 56, 56), (64, 3, 224, 224)
WEIGHTS, MATRIX = (512, 512, 3, 3), (8192, 8192)
NCHW, NHWC, NCHW16C = "abcd", "acdb", "aBcd16b"
LARGE = [
    Case("nchw to nhwc", ACTIVATIONS, NCHW, NHWC),
    Case("nhwc to nchw", ACTIVATIONS, NHWC, NCHW),
    Case("nchw to nChw16c", ACTIVATIONS, NCHW, NCHW16C),
    Case("nChw16c to nchw", ACTIVATIONS, NCHW16C, NCHW),
    Case("nhwc to nChw16c", ACTIVATIONS, NHWC, NCHW16C),
    Case("nChw16c to nhwc", ACTIVATIONS, NCHW16C, NHWC),
    Case("nchw to nhwc, C=250", RAGGED, NCHW, NHWC),
    Case("nchw to nChw16c, C=250", RAGGED, NCHW, NCHW16C),
    Case("nChw16c to nchw, C=250", RAGGED, NCHW16C, NCHW),
    Case("nchw to nhwc, C=3", IMAGES, NCHW, NHWC),
    Case("nchw to nChw16c, C=3", IMAGES, NCHW, NCHW16C),
    Case("nChw16c to nchw, C=3", IMAGES, NCHW16C, NCHW),
    Case("transpose float32", MATRIX, "ab", "ba"),
    Case("transpose bfloat16", MATRIX, "ab", "ba", "bfloat16", "bfloat16"),
    Case("transpose uint8", MATRIX, "ab", "ba", "uint8", "uint8"),
    Case("float32 to bfloat16", MATRIX, "ab", "ab", "float32", "bfloat16"),
    Case("uint8 nhwc to float32 nchw", (128, 3, 224, 224), NHWC, NCHW, "uint8", "float32"),
]
MAPPED = [case._replace(memory="files") for case in LARGE[:7]]
SMALL = [
    Case("oihw to OIhw16i16o", WEIGHTS, "abcd", "ABcd16b16a"),
    Case("oihw to hwio", WEIGHTS, "abcd", "cdba"),
    Case("oihw to OIhw16i16o", (128, 128, 3, 3), "abcd", "ABcd16b16a"),
    Case("nchw to nChw16c", (8, 256, 28, 28), NCHW, NCHW16C),
    Case("nchw to nChw16c", (1, 128, 56, 56), NCHW, NCHW16C),
    Case("nchw to nChw16c", (1, 128, 28, 28), NCHW, NCHW16C),
    Case("nchw to nhwc", (1, 128, 28, 28), NCHW, NHWC),
    Case("nhwc to nChw16c", (1, 128, 28, 28), NHWC, NCHW16C),
    Case("nchw to nChw16c", (1, 128, 14, 14), NCHW, NCHW16C),
]
TINY = [
    Case("nchw to nChw16c", (1, 16, 4, 4), NCHW, NCHW16C),
    Case("nchw to nChw16c, file mappings", (1, 16, 4, 4), NCHW, NCHW16C, memory="files"),
    Case("nchw to nhwc, NumPy arrays", (1, 16, 4, 4), NCHW, NHWC, memory="arrays"),
]
TABLES = {
    "large": ("Large repacks in heap memory", LARGE),
    "mapped": ("Large repacks between file mappings", MAPPED),
    "small": ("Weights, and tensors that fit the cache", SMALL),
    "tiny": ("Tiny repacks", TINY),
}
PARTS = [*TABLES, "scaled", "resnet", "first"]
CONTENDERS = ["mmstore", "oneDNN", "torch", "NumPy", "memcpy"]
_OF_MEMCPY = {"aligned 32-bit": 0.8, "16-bit": 0.7, "8-bit": 0.55, "unaligned rows": 0.55}

Seconds = dict[str, float]
Results = list[tuple[Case, Seconds]]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--rounds", type=int, default=15, help="turns that each contender gets")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--only", default="", help="run the cases whose name contains this")
    parser.add_argument("--directory", help="where to put the files")


def main(args: argparse.Namespace) -> None:
    os.environ["MMSTORE_THREADS"] = str(args.threads)
    torch = importlib.import_module("torch") if importlib.util.find_spec("torch") else None
    if torch:
        torch.set_num_threads(args.threads)
    if onednn.LIBRARY:
        onednn.set_threads(args.threads)
    else:
        report.note("ONEDNN_LIB is not set, so oneDNN is left out.")
    with ThreadPoolExecutor(args.threads) as pool:
        results = {part: _table(part, torch, pool, args) for part in TABLES}
    _state_targets(**results)
    if "scaled" in args.parts:
        repack_scaled.run(torch, args.rounds, args.only)
    if "resnet" in args.parts:
        repack_planning.resnet(args.rounds)
    if "first" in args.parts:
        repack_planning.first_repack(max(1, args.rounds // 3))


def _table(part: str, torch: Any, pool: ThreadPoolExecutor, args: argparse.Namespace) -> Results:
    """Measure and print the chosen cases of one table."""
    title, cases = TABLES[part]
    if not (cases := [case for case in cases if part in args.parts and args.only in case.name]):
        return []
    is_large = part in ("large", "mapped")
    unit = "GB/s of bytes read plus bytes written" if is_large else "Microseconds a call"
    note = f"{unit}, at best, on {args.threads} threads."
    if is_large:
        note += " The floor reads and writes the same buffers in order, with no layout or cast."
    names, others = CONTENDERS + ["floor"] * is_large, ["oneDNN", "memcpy"] + ["floor"] * is_large
    table = report.Table(title, ["Case", "MB", *names, *(f"vs {n}" for n in others)], note=note)
    results = []
    for case in cases:
        with tempfile.TemporaryDirectory(dir=args.directory) as directory:
            moved, seconds = _measure(case, Path(directory), torch, pool, args, is_large)
        figures = {k: moved / time / 1e9 if is_large else time * 1e6 for k, time in seconds.items()}
        cells = [report.figure(figures[name]) if name in figures else "-" for name in names]
        cells += [
            f"{seconds[name] / seconds['mmstore']:.2f}" if name in seconds else "-"
            for name in others
        ]
        name = f"{case.name}, {'x'.join(map(str, case.shape))}" if part == "small" else case.name
        table.row(name, f"{moved / 1e6:.3g}", *cells, seconds=seconds, bytes=moved)
        results.append((case, seconds))
    return results


def _measure(
    case: Case,
    directory: Path,
    torch: Any,
    pool: ThreadPoolExecutor,
    args: argparse.Namespace,
    has_floor: bool,
) -> tuple[int, Seconds]:
    """Return the bytes that `case` reads and writes, and each contender's time."""

    def new(name: str, desc: mm.Desc) -> mm.Tensor:
        is_mapped = case.memory == "files"
        return mm.map_tensor(directory / name, desc, mode="w") if is_mapped else mm.zeros(desc)

    source = new("source", mm.Desc(case.shape, case.source_dtype, case.source))
    target = new("target", mm.Desc(case.shape, case.target_dtype, case.target))
    values = np.random.default_rng(0).random(math.prod(source.desc.padded_shape), np.float32)
    source.buffer.view(source.dtype)[:] = values * 255

    plan, copies = mm.Repack(source.desc, target.desc), repack_peers.strided_copies(source, target)
    old, into = (source.numpy(), target.numpy()) if case.memory == "arrays" else (source, target)
    calls: dict[str, repack_peers.Call] = {
        "NumPy": repack_peers.with_numpy(copies, pool, args.threads),
        "mmstore": lambda: plan(old, into),
    }
    if torch:
        calls["torch"] = repack_peers.with_torch(copies, torch)
    if onednn.LIBRARY:
        operands = [
            (onednn.describe(case.shape, tensor.dtype.name, tag), tensor.buffer.ctypes.data)
            for tensor, tag in ((source, case.source), (target, case.target))
        ]
        calls["oneDNN"] = onednn.reorder(*operands)

    calls["NumPy"]()
    expected = target.buffer.copy()
    for name, call in calls.items():
        target.buffer[:] = 0xA5
        call()
        if not np.array_equal(target.buffer, expected):
            raise SystemExit(f"{case.name}: {name} disagrees with NumPy")
    moved = source.desc.nbytes + target.desc.nbytes
    pair = [new(name, mm.Desc(moved // 2, "uint8")).numpy() for name in ("from", "to")]
    calls["memcpy"] = repack_peers.with_memcpy(pair[0], pair[1], pool, args.threads)
    bare = repack_floor.ways(source.buffer, target.buffer, pool, args.threads) if has_floor else []
    floors = {f"floor {k}": call for k, call in enumerate(bare)}
    seconds = best_seconds(calls | floors, args.rounds)
    return moved, seconds | ({"floor": min(map(seconds.pop, floors))} if floors else {})


def _state_targets(large: Results, mapped: Results, small: Results, tiny: Results) -> None:
    def worst(work: str, results: Results, peer: str, bound: float) -> None:
        if ratios := _ratios(results, peer):
            floor = _ratios([results[ratios.index(min(ratios))]], peer, "floor") or [None]
            report.at_least(
                f"{work}, worst case against {peer}", min(ratios), bound, floor=floor[0]
            )
        elif results:
            report.target(f"{work} against {peer}", f"at least {bound} times", "left out", None)

    worst("Large repacks", large, "oneDNN", 1.4)
    worst("Large repacks between files", mapped, "oneDNN", 1.4)
    if ratios := _ratios(large + mapped, "oneDNN"):
        mean, bare = statistics.geometric_mean(ratios), _ratios(large + mapped, "oneDNN", "floor")
        floor = statistics.geometric_mean(bare) if bare else None
        report.at_least("Large repacks, geometric mean against oneDNN", mean, 2.5, floor=floor)
    for kind, bound in _OF_MEMCPY.items():
        alike = [result for result in large + mapped if _kind(result[0]) == kind]
        worst(f"Large repacks, {kind}", alike, "memcpy", bound)
    slow = [r for r in large if r[0].name.startswith(("transpose", "nchw to nhwc, C=250"))]
    for result in slow:
        for ratio in _ratios([result], "floor"):
            report.at_least(f"Large repacks, {result[0].name}, against the floor", ratio, 0.7)
    blocks = [r for r in large + mapped if {r[0].source, r[0].target} == {NHWC, NCHW16C}]
    worst("nhwc to and from nChw16c", blocks, "oneDNN", 0.9)
    for work, is_weights in (("Repacks of weights", True), ("Repacks in the cache", False)):
        worst(work, [r for r in small if r[0].name.startswith("oihw") == is_weights], "oneDNN", 0.9)
    if tiny:
        slowest = max(seconds["mmstore"] for _, seconds in tiny)
        report.at_most("A planned repack of a tiny tensor, worst case", slowest * 1e6, 5, "µs")


def _ratios(results: Results, peer: str, ours: str = "mmstore") -> list[float]:
    return [times[peer] / times[ours] for _, times in results if peer in times and ours in times]


def _kind(case: Case) -> str:
    """Return which of the targets against memcpy applies."""
    if case.target == NHWC and case.shape[1] % 16:
        return "unaligned rows"
    return {"float32": "aligned 32-bit", "bfloat16": "16-bit", "uint8": "8-bit"}[case.target_dtype]
