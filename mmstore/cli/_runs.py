"""`info` and `verify` on the directory of a `Checkpoints`."""

import os
import posixpath
from argparse import Namespace
from collections.abc import Callable, Sequence
from typing import Any

from mmstore.checkpoints.bases import DAMAGE
from mmstore.checkpoints.catalog import Catalog, Entry
from mmstore.checkpoints.folders import Folder
from mmstore.checkpoints.survey import Survey, run_folder, survey
from mmstore.cli._coded import cause_of
from mmstore.cli._sources import STANDARD
from mmstore.cli._terminal import Cell, Screen, Span, heads, print_json
from mmstore.contents.summary import counted, size_text
from mmstore.errors import (
    BusyError,
    Error,
    FormatError,
    UnsupportedError,
    listing,
    warn,
)
from mmstore.files.stream import is_url
from mmstore.formats.registry import detect

Report = dict[str, Any]
Check = Callable[[str, str | None, Sequence[str]], Report]  # of a file, a snapshot and bases

_FORMAT = "checkpoints"
_ATTEMPTS = 20  # to catch a checkpoint before a quick trainer prunes it
_MAX_METRICS = 6  # columns
_MAX_STEPS = 6  # listed beside a base
_NOTES = {
    "damaged": Span("damaged", "bold red"),
    "unfinished": Span(
        "unfinished: it is being saved, or was cut off, or lost its index", "yellow"
    ),
    "foreign": Span("not a checkpoint of this step, so a run ignores it", "yellow"),
}


def find_run(file: str, args: Namespace) -> Folder | None:
    """Return the folder of the run that `file` names, if it names one."""
    if file == STANDARD or (folder := run_folder(file)) is None:
        return None
    for flag in ("at", "select", "base"):
        if getattr(args, flag, None) not in (None, []):
            raise UnsupportedError(
                f"{file} is a Checkpoints directory, and --{flag} is for one file. "
                "Pass the path of a step, which `mmstore info` lists"
            )
    if os.path.isdir(file) and (other := detect(None, file)):
        warn(f"{file} also has files of format {other.name!r}, which are left out; name them")
    return folder


def list_run(file: str, folder: Folder, as_json: bool) -> None:
    """Print a run's steps, oldest first."""
    found = survey(folder)
    steps = [_step(file, entry) for entry in reversed(found.entries)]
    nbytes = sum([entry.nbytes or 0 for entry in found.entries]) + sum(found.bases.values())
    bases: list[Report] = [
        {
            "file": _below(file, name),
            "bytes": size,
            "steps": [entry.step for entry in reversed(found.entries) if name in entry.bases],
        }
        for name, size in found.bases.items()
    ]
    if as_json:
        report = {"file": file, "format": _FORMAT, "bytes": nbytes}
        print_json(report | _choices(found) | {"steps": steps, "bases": bases})
        return
    screen, rule = Screen(), found.retention
    count = sum([step["state"] in ("saved", "damaged") for step in steps])
    screen.line(Span(file, "bold"), f": Checkpoints, {counted(count, 'step')}, {size_text(nbytes)}")
    screen.line()
    names = list({name: None for step in steps for name in step["metrics"]})
    shown = sorted(names, key=lambda name: name != rule.best)[:_MAX_METRICS]
    marks = [(found.latest, "latest"), (found.best, f"best ({rule.mode} {rule.best})")]
    ranks = "ranks" if any(step["ranks"] for step in steps) else ""
    rows: list[list[Cell]] = [heads("step", "name", "size", ranks, *shown, "")]
    for entry, step in zip(reversed(found.entries), steps, strict=True):
        mark = Span(", ".join([text for chosen, text in marks if chosen is entry]), "green")
        rows.append(
            [
                str(entry.step),
                entry.name,
                "" if entry.nbytes is None else size_text(entry.nbytes),
                str(entry.ranks or ""),
                *[f"{step['metrics'][n]:.6g}" if n in step["metrics"] else "" for n in shown],
                _NOTES.get(step["state"], mark),
            ]
        )
    screen.table(rows, right=[0, *range(2, 4 + len(shown))])
    if others := [name for name in names if name not in shown]:
        screen.line(Span(f"--json also has the metrics {listing(others, 5)}", "dim"))
    if bases:
        screen.line()
        rows = [heads("shared base", "size", "steps that need it")]
        for name, base in zip(found.bases, bases, strict=True):
            rows.append([name, size_text(base["bytes"]), _steps_text(base["steps"])])
        screen.table(rows, right=[1])
    for step in steps:
        if step["error"]:
            screen.line(_NOTES["damaged"], f": {step['error']}")


def _steps_text(steps: list[int]) -> str:
    if len(steps) > _MAX_STEPS:
        return f"{len(steps):,}, from {min(steps)} to {max(steps)}"
    return ", ".join(map(str, steps))


def verify_run(
    file: str,
    folder: Folder,
    as_json: bool,
    check: Check,
    show: Callable[[Report], None],
) -> int:
    """`check` and `show` each of a run's steps. Returns 1 if any is damaged."""
    for _ in range(_ATTEMPTS):
        found, steps, kept = survey(folder), list[Report](), list[Entry]()
        for entry in reversed(found.entries):  # the oldest is the next to be pruned
            steps.append(step := _checked(_step(file, entry), entry, found, check))
            if step["state"] != "removed":
                kept.insert(0, entry)
            if not as_json and "ok" in step:
                show(step)
        if checked := [step for step in steps if "ok" in step]:
            break
        if steps and all(step["state"] == "foreign" for step in steps):
            raise FormatError(
                f"{file} has no checkpoint: no Checkpoints wrote these under their names. "
                f"Verify them as files: {listing([step['file'] for step in steps], 3)}"
            )
    else:
        raise BusyError(
            f"{file} has no finished checkpoint, or each was pruned before it was read. Try again"
        )
    damaged = [step["step"] for step in checked if not step["ok"]]
    choices = _choices(Survey(folder, kept))
    if as_json:
        head = {"file": file, "format": _FORMAT, "ok": not damaged, "damaged_steps": damaged}
        print_json(head | choices | {"steps": steps})
        return 1 if damaged else 0
    screen = Screen()
    for step in steps:
        if "ok" not in step:
            note = _NOTES.get(step["state"], "pruned or saved anew meanwhile")
            screen.line(Span("skipped", "bold yellow"), f": {step['file']}: ", note)
    facts = f": {file}: {counted(len(checked) - len(damaged), 'step')} verified"
    latest, unfinished = choices["latest"], sum([step["state"] == "unfinished" for step in steps])
    if unfinished and not damaged:  # nothing tells a save in flight from a step without its index
        facts += f", {unfinished:,} unfinished. A run resumes from step {latest}"
        screen.line(Span("partly verified", "bold yellow"), facts)
        return 0
    if not damaged:
        screen.line(Span("ok", "bold green"), facts)
        return 0
    screen.line(
        _NOTES["damaged"],
        f"{facts}, {len(damaged):,} damaged ({', '.join(map(str, damaged))}). ",
        "No step is left to resume from" if latest is None else f"A run resumes from step {latest}",
    )
    return 1


def _checked(step: Report, entry: Entry, found: Survey, check: Check) -> Report:
    """Return `step` with its verdict, and note any damage in `entry`."""
    if step["state"] not in ("saved", "damaged"):
        return step
    verdict: Report = {"ok": False, "error": entry.damage}
    if entry.damage is None:
        try:
            # As `restore` names it, so a link to a base on another disk serves.
            bases = [] if entry.sharded else Catalog(found.folder).base_paths(entry)
            verdict = check(step["file"], None, bases)
        except (Error, OSError) as error:
            if not (isinstance(error, DAMAGE) or found.has_gone(entry)):  # as it is to `restore`
                raise
            verdict["error"] = cause_of(error)
    if verdict["ok"]:
        return step | verdict
    if found.has_gone(entry):
        return step | {"state": "removed"}
    entry.damage = verdict["error"] or "a checksum does not match"
    return step | verdict | {"state": "damaged"}


def _below(directory: str, name: str) -> str:
    return posixpath.join(directory, name) if is_url(directory) else os.path.join(directory, name)


def _step(directory: str, entry: Entry) -> Report:
    other = "unfinished" if entry.unfinished else "foreign"
    return {
        "step": entry.step,
        "file": _below(directory, entry.name),
        "state": "damaged" if entry.damage else "saved" if entry.info else other,
        "bytes": entry.nbytes,
        "ranks": entry.ranks,
        "metrics": entry.info.metrics if entry.info else {},
        "error": entry.damage,
    }


def _choices(found: Survey) -> Report:
    latest, best, rule = found.latest, found.best, found.retention
    return {
        "latest": latest and latest.step,
        "best_step": best and best.step,
        "best": rule.best,
        "mode": None if rule.best is None else rule.mode,
    }
