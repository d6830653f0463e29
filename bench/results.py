"""What a run measured and on what, as results.json and as Markdown."""

import importlib.metadata
import json
import os
import platform
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import Any

from bench import report

Results = dict[str, dict[str, Any]]  # by benchmark

_PACKAGES = "mmstore numpy numba torch safetensors tensorstore zarr h5py tensordict cupy-cuda13x"
_PACKAGES += " zstandard zipnn"


def machine() -> dict[str, Any]:
    """Return the hardware, the versions and the commit that figures are measured with."""
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    cpu = {key.strip(): value.strip() for key, _, value in (s.partition(":") for s in lines)}
    versions = {
        name: package.version
        for name in _PACKAGES.split()
        for package in importlib.metadata.distributions(name=name)
    }
    return {
        "cpu": cpu.get("model name", platform.machine()),
        "cache": cpu.get("cache size"),
        "vectors": [flag for flag in ("avx2", "avx512f") if flag in cpu.get("flags", "").split()],
        "cores": len(os.sched_getaffinity(0)),
        "memory_gib": round(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30, 1),
        "load_average": round(os.getloadavg()[0], 2),
        "gpus": gpus(),
        "system": platform.platform(),
        "temporary_file_system": _output("findmnt", "-no", "FSTYPE", "-T", tempfile.gettempdir()),
        "commit": _output(
            "git", "-C", str(Path(__file__).parent), "describe", "--always", "--dirty"
        ),
        "versions": {"python": platform.python_version(), **versions},
    }


def gpus() -> list[str]:
    return _output("nvidia-smi", "--query-gpu=name", "--format=csv,noheader").splitlines()


def read(folder: Path) -> Results:
    path = folder / "results.json"
    return json.loads(path.read_text()) if path.exists() else {}


def add(folder: Path, name: str, result: dict[str, Any]) -> None:
    """Replace one benchmark's results, and keep those of the others."""
    folder.mkdir(parents=True, exist_ok=True)
    results = read(folder) | {name: result}
    (folder / "results.json").write_text(json.dumps(results, indent=1) + "\n")
    (folder / "results.md").write_text(markdown(results), encoding="utf-8")


def markdown(results: Results) -> str:
    lines = ["# Benchmarks"]
    for name, result in results.items():
        lines += ["", f"## {name}", "", f"`{result['command']}` took {result['seconds']:.0f} s."]
        lines += [f"\n{note}" for note in result["notes"]]
        for table in result["tables"]:
            lines.append(report.heading(*(table[k] for k in ("title", "columns", "note", "left"))))
            lines += [report.line(row["cells"]) for row in table["rows"]]
    return "\n".join([*lines, targets(results), ""])


def targets(results: Results) -> str:
    """Return the table of every target. A benchmark that failed has a row that says so."""
    words, rows = {True: "yes", False: "NO", None: "not measured"}, []
    for name, result in results.items():
        for each in result["targets"]:
            rows.append([name, each["work"], each["goal"], each["measured"], words[each["met"]]])
        if result["failed"]:
            rows.append([name, "It failed, so targets may be missing", "", "", words[None]])
    note = f"{sum(row[-1] == 'yes' for row in rows)} of {len(rows)} are met."
    top = report.heading("Targets", ["Benchmark", "Work", "Target", "Measured", "Met"], note, 5)
    return "\n".join([top, *map(report.line, rows)])


def _output(*command: str) -> str:
    """Return what a program prints, or nothing if it is missing or fails."""
    if not shutil.which(command[0]):
        return ""
    done = subprocess.run(command, capture_output=True, text=True)
    return "" if done.returncode else done.stdout.strip()
