"""Print a benchmark's Markdown tables and targets, and record them for the JSON and the charts.

    table = report.Table("Transposes", ["Case", "mmstore", "NumPy"], note="GB/s, best of five.")
    table.row("float32", "31.5", "1.6", seconds={"mmstore": 0.017, "NumPy": 0.335})
    report.at_least("Transpose against NumPy", 19.7, 2)

Targets are not printed where they are stated: `python -m bench` ends with a table of them all.
Each record is a line of JSON, added to the file that `MMSTORE_BENCH_RECORDS` names, if it is set.
So a benchmark's child processes can report too, and what was measured outlives a later failure.
"""

import json
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

RECORDS = "MMSTORE_BENCH_RECORDS"


class Table:
    """A table whose rows are printed as they come. Finish one before starting the next.

    The first `left` columns are aligned left, and the others right.
    """

    def __init__(self, title: str, columns: Sequence[str], *, note: str = "", left: int = 1):
        self._width = len(columns)
        _record("table", title=title, note=note, columns=list(columns), left=left)
        print(heading(title, columns, note, left), flush=True)

    def row(self, *cells: object, **data: Any) -> None:
        """Print one row. `data` is the figures behind the cells, for the JSON only."""
        if len(cells) != self._width:
            raise ValueError(f"the table has {self._width} columns, but the row is {cells}")
        _record("row", cells=list(map(str, cells)), data=data)
        print(line(cells), flush=True)


def note(text: str) -> None:
    """Print and record a paragraph, such as why a peer is left out."""
    _record("note", text=text)
    print(f"\n{text}", flush=True)


def target(work: str, goal: str, measured: str, met: bool | None, value: Any = None) -> None:
    """Record a target in words. `met` is None if it could not be measured here."""
    met = None if met is None else bool(met)
    _record("target", work=work, goal=goal, measured=measured, met=met, value=value)


def at_least(
    work: str, value: float, bound: float, unit: str = "times", *, floor: float | None = None
) -> None:
    """Record the target that `value` is `bound` or more. `floor` is what the bare steps reach."""
    goal, measured = f"at least {bound:g} {unit}".strip(), f"{figure(value)} {unit}".strip()
    if floor is not None and value < bound:
        measured += f"; the floor reaches {figure(floor)}"
    target(work, goal, measured, value >= bound, float(value))


def at_most(work: str, value: float, bound: float, unit: str = "times") -> None:
    """Record the target that `value` is `bound` or less."""
    goal, measured = f"at most {bound:g} {unit}".strip(), f"{figure(value)} {unit}".strip()
    target(work, goal, measured, value <= bound, float(value))


def figure(value: float) -> str:
    """Return three significant digits, or the whole number, and never an exponent.

    >>> [figure(x) for x in (0.5, 12.34, 1234.5)]
    ['0.500', '12.3', '1,234']
    """
    exponent = int(f"{value:.2e}".partition("e")[2])
    return f"{value:,.{max(0, 2 - exponent)}f}"


def line(cells: Iterable[object]) -> str:
    return "| " + " | ".join(str(cell).replace("|", r"\|") for cell in cells) + " |"


def heading(title: str, columns: Sequence[str], note: str = "", left: int = 1) -> str:
    rule = ["---"] * left + ["---:"] * (len(columns) - left)
    return "\n\n".join(filter(None, [f"\n### {title}", note, f"{line(columns)}\n{line(rule)}"]))


def collect(path: Path) -> dict[str, list[Any]]:
    """Return the tables, each with its rows, the notes and the targets that `path` records."""
    found: dict[str, list[Any]] = {"tables": [], "notes": [], "targets": []}
    for record in map(json.loads, path.read_text().splitlines()):
        match record.pop("kind"):
            case "table":
                found["tables"].append(record | {"rows": []})
            case "row":
                found["tables"][-1]["rows"].append(record)
            case "note":
                found["notes"].append(record["text"])
            case "target":
                found["targets"].append(record)
    return found


def _record(kind: str, **fields: Any) -> None:
    if path := os.environ.get(RECORDS):
        with open(path, "a") as file:
            # NumPy's scalars are the only figures that json does not know.
            print(json.dumps({"kind": kind, **fields}, default=float), file=file)
