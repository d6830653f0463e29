"""Run every benchmark that this machine can, or one by name. Try `python -m bench NAME --help`.

A whole run writes results.json, results.md and the charts, and ends with a table of the targets.
A later run into the same directory replaces the results of the benchmarks that it ran. Files are
measured in the temporary directory, which TMPDIR sets.
"""

import argparse
import compileall
import datetime
import functools
import importlib
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from bench import (
    onednn,  # noqa: F401  # it has to load before NumPy does
    report,
    results,
)

# Each is a module with `add_arguments` and `main`. The options keep a whole run under an hour.
BENCHMARKS = {
    "imports": [],
    "repack": [],
    "batches": [],
    "files": [],
    "more_files": [],
    "scale": [],
    "store": [],
    "network": [],
    "checkpoint": ["--rounds", "3", "--megabytes", "512"],
    "deltas": [],
    "hf": [],
    "formats": ["--gigabytes", "2"],
    "gpu": [],
}
_OUTPUT = Path("build/bench")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    add, names = parser.add_argument, {"choices": list(BENCHMARKS), "metavar": "NAME"}
    add("--output", type=Path, help=f"{_OUTPUT} for a whole run; a named one writes only if told")
    add("--skip", action="append", default=[], help="leave this out of a whole run", **names)
    add("--redraw", action="store_true", help="run nothing, and draw the charts from the JSON")
    add("name", nargs="?", help=", ".join(BENCHMARKS), **names)
    add("options", nargs=argparse.REMAINDER, help="of that benchmark")
    args = parser.parse_args()
    if args.name:
        _one(args.name, args.options, args.output)
        return
    output = args.output or _OUTPUT
    if args.redraw and not results.read(output):
        parser.error(f"{output} has no results.json to draw from")
    for name in [] if args.redraw else BENCHMARKS:
        if name not in args.skip and (name != "gpu" or results.gpus()):
            print(f"\n## {name}", flush=True)
            command = [sys.executable, "-m", "bench", name, *BENCHMARKS[name]]
            _recorded(name, BENCHMARKS[name], functools.partial(subprocess.call, command), output)
    found = results.read(output)
    _draw(output)
    print(f"\nThe results and the charts are in {output}.\n{results.targets(found)}")
    sys.exit(any(result["failed"] for result in found.values()))


def _one(name: str, options: list[str], output: Path | None) -> None:
    # As an install does. With PYTHONDONTWRITEBYTECODE, each new process would compile it again.
    compileall.compile_dir(Path(__file__).parent.parent / "mmstore", quiet=1)
    module = importlib.import_module(f"bench.{name}")
    parser = argparse.ArgumentParser(prog=f"python -m bench {name}", description=module.__doc__)
    module.add_arguments(parser)
    run = functools.partial(module.main, parser.parse_args(options))
    if report.RECORDS in os.environ:  # a whole run has started this process
        run()
        return
    result = _recorded(name, options, run, output)
    if result["targets"]:
        print(results.targets({name: result}))
    if output:
        _draw(output)


def _recorded(
    name: str, options: list[str], run: Callable[[], int | None], output: Path | None
) -> dict[str, Any]:
    """Call `run`, which may return an exit status, and return what it reported."""
    result = {
        "command": " ".join(["python -m bench", name, *options]),
        "date": datetime.date.today().isoformat(),
        "machine": results.machine(),
    }
    with tempfile.NamedTemporaryFile() as records:
        os.environ[report.RECORDS] = records.name
        start = time.perf_counter()
        result["failed"] = bool(run())
        result["seconds"] = time.perf_counter() - start
        del os.environ[report.RECORDS]
        result |= report.collect(Path(records.name))
    if output:
        results.add(output, name, result)
    return result


def _draw(output: Path) -> None:
    from bench import charts

    charts.draw(results.read(output), output)


if __name__ == "__main__":
    main()
