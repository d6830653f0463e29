"""The first loads in a process, before and after it compiles the copy that bypasses the cache."""

import argparse
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import mmstore as mm
from bench import report

_TENSORS, _EACH = 48, 8 << 20  # so that the third load passes 1 GiB
_WORKS = ["First", "Second", "Third, which compiles", "Fourth"]
_PROGRAM = f"""
import sys, time, numpy as np, mmstore as mm
state = {{str(k): np.full({_EACH}, 255, np.uint8) for k in range({_TENSORS})}}
for _ in range({len(_WORKS)}):
    start = time.perf_counter()
    mm.load(sys.argv[1], into=state, verify=False)
    print(time.perf_counter() - start)
assert all((array == int(name)).all() for name, array in state.items())
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--rounds", type=int, default=5)


def main(args: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "state.mms"
        mm.save({str(k): np.full(_EACH, k, np.uint8) for k in range(_TENSORS)}, path)
        mm.load(path)  # into the page cache
        command = [sys.executable, "-c", _PROGRAM, path]
        runs = [subprocess.check_output(command).split() for _ in range(args.rounds)]
    note = f"Median ms for `load(into=, verify=False)` of {_TENSORS * _EACH / 1e6:.0f} MB."
    table = report.Table("The first loads in a process", _WORKS, note=note, left=0)
    times = [statistics.median(map(float, column)) for column in zip(*runs, strict=True)]
    table.row(*(report.figure(time * 1e3) for time in times))
