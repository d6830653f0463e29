"""Repacks through `mmstore.Repack`, beside oneDNN, torch, NumPy and memcpy.

oneDNN takes part if ONEDNN_LIB is the path of an OpenMP build of libdnnl, and torch if it is
installed. Every contender gets the same buffers and threads, and its output is checked.
"""

import argparse
import importlib
import importlib.util
import math
import os
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np

import mmstore as mm
from bench import onednn, repack_peers
from bench.timing import best_seconds


class Case(NamedTuple):
    name: str
    shape: tuple[int, ...]
    source: str
    target: str
    source_dtype: str = "float32"
    target_dtype: str = "float32"


ACTIVATIONS, RAGGED, IMAGES = (64, 256, 56, 56), (64, 250, 56, 56), (64, 3, 224, 224)
WEIGHTS, MATRIX = (512, 512, 3, 3), (8192, 8192)
NCHW, NHWC, NCHW16C = "abcd", "acdb", "aBcd16b"
CASES = [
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
    Case("uint8 nhwc to float32 nchw", IMAGES, NHWC, NCHW, "uint8", "float32"),
    Case("oihw to OIhw16i16o", WEIGHTS, "abcd", "ABcd16b16a"),
    Case("oihw to hwio", WEIGHTS, "abcd", "cdba"),
    Case("nchw to nChw16c, in cache", (1, 128, 28, 28), NCHW, NCHW16C),
    Case("nchw to nChw16c, tiny", (1, 16, 4, 4), NCHW, NCHW16C),
]
CONTENDERS = ["mmstore", "oneDNN", "torch", "NumPy", "memcpy"]
_TINY_BYTES = 1 << 16


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--rounds", type=int, default=5, help="turns that each contender gets")
    parser.add_argument("--only", default="", help="run the cases whose name contains this")


def main(args: argparse.Namespace) -> None:
    os.environ["MMSTORE_THREADS"] = str(args.threads)
    torch = importlib.import_module("torch") if importlib.util.find_spec("torch") else None
    if torch:
        torch.set_num_threads(args.threads)
    if onednn.LIBRARY:
        onednn.set_threads(args.threads)
    else:
        print("ONEDNN_LIB is not set, so oneDNN is left out.")
    print(f"GB/s of bytes read plus written, or µs a call. Best time on {args.threads} threads.\n")
    _print_row("Case", ["MB", *CONTENDERS, "vs oneDNN", "vs memcpy"])
    _print_row("---", ["---:"] * (len(CONTENDERS) + 3))
    with ThreadPoolExecutor(args.threads) as pool:
        for case in CASES:
            if args.only in case.name:
                _report(case, *_measure(case, torch, pool, args))


def _measure(
    case: Case, torch: Any, pool: ThreadPoolExecutor, args: argparse.Namespace
) -> tuple[int, dict[str, float]]:
    """Return the bytes that `case` reads and writes, and each contender's time."""
    source = mm.zeros(mm.Desc(case.shape, case.source_dtype, case.source))
    target = mm.zeros(mm.Desc(case.shape, case.target_dtype, case.target))
    values = np.random.default_rng(0).random(math.prod(source.desc.padded_shape), np.float32)
    source.buffer.view(source.dtype)[:] = values * 255

    plan, copies = mm.Repack(source.desc, target.desc), repack_peers.strided_copies(source, target)
    calls = {
        "NumPy": repack_peers.with_numpy(copies, pool, args.threads),
        "mmstore": lambda: plan(source, target),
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
    calls["memcpy"] = repack_peers.with_memcpy(moved // 2, pool, args.threads)
    return moved, best_seconds(calls, args.rounds)


def _report(case: Case, moved: int, seconds: dict[str, float]) -> None:
    def speed(time: float) -> str:
        return f"{time * 1e6:.1f} µs" if moved < _TINY_BYTES else f"{moved / time / 1e9:.1f}"

    speeds = [speed(seconds[name]) if name in seconds else "-" for name in CONTENDERS]
    ratios = [
        f"{seconds[name] / seconds['mmstore']:.2f}" if name in seconds else "-"
        for name in ("oneDNN", "memcpy")
    ]
    _print_row(case.name, [f"{round(moved / 1e6, 0 if moved > 1e6 else 3):g}", *speeds, *ratios])


def _print_row(name: str, cells: list[str]) -> None:
    print(f"| {name:27} |", *(f"{cell:>9} |" for cell in cells), flush=True)
