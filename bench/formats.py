"""The command line on a large file, and opening a safetensors file beside safetensors itself.

Needs three times `--gigabytes` of disk, and Linux.
"""

import argparse
import functools
import json
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import numpy as np

import mmstore as mm
from bench import report
from bench.timing import best_seconds

_MMSTORE = [sys.executable, "-m", "mmstore"]
_COLUMNS = 4096
_TENSORS = 300  # about as many as a language model has


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--gigabytes", type=float, default=10)
    parser.add_argument("--directory", type=Path, help="on the file system to be measured")
    parser.add_argument("--rounds", type=int, default=5)


def main(args: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory(dir=args.directory) as name:
        folder, nbytes = Path(name), int(args.gigabytes * 1e9)
        columns = [f"{args.gigabytes:g} GB", "Time", "Own memory", "With mapped pages"]
        table = report.Table("The command line", columns)
        _commands(table, folder, nbytes, _TENSORS, "bfloat16", args.rounds)
        _commands(table, folder, nbytes, 1, "float32", args.rounds)
        _one_tensor(folder, args.rounds)


def _write(path: Path, nbytes: int, count: int, dtype: str) -> None:
    """Write `count` matrices, each a few rows of noise over and over."""
    rng = np.random.default_rng(0)
    rows = mm.repack(rng.standard_normal((16, _COLUMNS), np.float32), dtype=dtype).numpy()
    shape = (max(1, nbytes // count // rows.nbytes), *rows.shape)
    state = {f"layer{i}.weight": np.broadcast_to(rows.copy(), shape) for i in range(count)}
    mm.save(state, path)


def _commands(
    table: report.Table, folder: Path, nbytes: int, count: int, dtype: str, rounds: int
) -> None:
    native, foreign, other = (folder / n for n in ("a.mms", "b.safetensors", "c.mms"))
    _write(native, nbytes, count, dtype)
    what = f"{count} {dtype} tensor{'s' * (count > 1)}"

    def row(title: str, *arguments: object, repeats: int = 1) -> dict:
        runs = [_run([*_MMSTORE, *map(str, arguments), "--json"]) for _ in range(repeats)]
        seconds = statistics.median(run[0] for run in runs)
        own, whole = (max(run[at] for run in runs) >> 10 for at in (1, 2))
        cells = [f"{seconds:.2f} s", f"{own} MiB", f"{whole} MiB"]
        table.row(f"{title}, {what}", *cells, seconds=seconds, own_mib=own, mapped_mib=whole)
        work = f"{title}, {nbytes / 1e9:g} GB in {what}"
        if arguments[0] == "info":
            report.at_most(work, seconds, 0.5, "s")
        else:
            report.at_most(f"{work}: own memory", own, 512, "MiB")
        return runs[0][3]

    def check(holds: bool, claim: str) -> None:
        if not holds:
            raise SystemExit(f"it is not so that {claim}")

    row("`convert` to safetensors", "convert", native, foreign)
    for title, path in (("`info`", native), ("`info` of safetensors", foreign)):
        listed = row(title, "info", path, repeats=rounds)["tensors"]
        check([t["dtype"] for t in listed] == [dtype] * count, "info lists every tensor")
    check(row("`verify`", "verify", native)["verified"] == count, "every tensor verifies")
    check(row("`diff` across formats", "diff", native, foreign)["equal"], "the copy is equal")
    row("`convert --dtype float16`", "convert", foreign, other, "--dtype", "float16")
    close = row("`diff --rtol`", "diff", native, other, "--rtol", "1e-3", "--atol", "1e-7")
    check(len(close["tolerated"]) == count, "every tensor was cast")
    for path in (native, foreign, other):
        path.unlink()


def _run(command: list[str]) -> tuple[float, int, int, dict]:
    """Return the seconds, the peaks of anonymous and of all resident KiB, and the JSON output."""
    own = whole = 0
    with tempfile.TemporaryFile() as output:
        start = time.perf_counter()
        process = subprocess.Popen(command, stdout=output)
        # Sampled, since the peak that `wait4` gives counts the pages of the parent too.
        while process.poll() is None:
            with suppress(OSError, KeyError):
                lines = Path(f"/proc/{process.pid}/status").read_text().splitlines()
                status = {key: rest.split() for key, _, rest in (s.partition(":") for s in lines)}
                own = max(own, int(status["RssAnon"][0]) + int(status["RssShmem"][0]))
                whole = int(status["VmHWM"][0])
            time.sleep(0.005)
        seconds = time.perf_counter() - start
        if process.returncode:
            raise SystemExit(f"{' '.join(command)} ended with status {process.returncode}")
        output.seek(0)
        return seconds, own, whole, json.load(output)


def _one_tensor(folder: Path, rounds: int) -> None:
    import torch
    from safetensors import safe_open
    from safetensors.numpy import save_file

    heading = "Open a safetensors file and take one tensor"
    note = f"Best times in {rounds} turns. A ratio above 1 is a win."
    table = report.Table(heading, ["Tensor", "mmstore", "safetensors", "Ratio"], note=note)
    path, rng = folder / "one.safetensors", np.random.default_rng(0)

    def compare(count: int, size: int, title: str) -> None:
        expected = rng.standard_normal(size, np.float32)
        others = {f"model.layers.{i}.weight": np.ones((8, 8), "f4") for i in range(count - 1)}
        save_file({**others, "wanted": expected}, path)

        def ours(framework: str) -> object:
            with mm.open(path) as store:
                tensor = store["wanted"]
                return np.array(tensor) if framework == "numpy" else tensor.torch().clone()

        def theirs(framework: str) -> object:
            with safe_open(path, framework) as file:
                tensor = file.get_tensor("wanted")  # torch's is a view, whose bytes are not read
                return tensor if framework == "numpy" else torch.clone(tensor)

        for framework in ("numpy", "torch"):
            calls = {f.__name__: functools.partial(f, framework) for f in (ours, theirs)}
            if not all(np.array_equal(call(), expected) for call in calls.values()):
                raise SystemExit("the values differ")
            a, b = best_seconds(calls, rounds).values()
            work = f"{title} of {count:,} tensors, {framework}"
            cells = [f"{a * 1e6:,.0f} µs", f"{b * 1e6:,.0f} µs", f"{b / a:.2f}"]
            table.row(work, *cells, seconds={"mmstore": a, "safetensors": b})
            report.at_least(f"{heading}, {work}: speed against safetensors", b / a, 1)

    compare(10, 1 << 10, "4 KiB")
    compare(_TENSORS, 1 << 10, "4 KiB")
    compare(_TENSORS, 16 << 20, "64 MiB")
    compare(10_000, 1 << 10, "4 KiB")
