"""`import mmstore` beside `import numpy`, each in a new process."""

import argparse
import compileall
import functools
import subprocess
import sys
import time

import mmstore
from bench import report
from bench.timing import Turn, race


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--rounds", type=int, default=41)


def main(args: argparse.Namespace) -> None:
    def start(module: str) -> float:
        began = time.perf_counter()
        subprocess.run([sys.executable, "-c", f"import {module}"], check=True)
        return time.perf_counter() - began

    compileall.compile_dir(mmstore.__path__[0], quiet=1)  # as an installer does, and did for NumPy
    start("mmstore")  # to bring its files into the cache
    turns = [Turn(name, "", functools.partial(start, name)) for name in ("mmstore", "numpy")]
    seconds = {name: turn.median for name, turn in race(turns, args.rounds).items()}
    more = seconds["mmstore"] - seconds["numpy"]
    note = f"Medians of {args.rounds} turns, with Python's own start."
    table = report.Table("Import", ["Work", "mmstore", "NumPy", "Difference"], note=note)
    cells = [f"{time * 1e3:.0f} ms" for time in (*seconds.values(), more)]
    table.row("Start Python and import", *cells, seconds=seconds)
    report.at_most("`import mmstore` beyond `import numpy`", more * 1e3, 100, "ms")
