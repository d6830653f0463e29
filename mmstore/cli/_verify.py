"""`mmstore verify`: every byte of a file against its checksums."""

import os
import re
from argparse import Namespace
from collections.abc import Container, Mapping, Sequence
from pathlib import Path

from mmstore import progress
from mmstore.buffers.base import Buffer
from mmstore.checkpoints import bases, trainer
from mmstore.checkpoints.catalog import parse_name
from mmstore.cli._coded import reworded
from mmstore.cli._names import leaves, unreadable
from mmstore.cli._runs import Report, find_run, verify_run
from mmstore.cli._sources import STANDARD, Input, opened, verdicts
from mmstore.cli._terminal import Screen, Span, print_json, print_unreadable, progress_bar
from mmstore.contents.summary import counted
from mmstore.contents.table import Item
from mmstore.copy.decode import CodedBuffer
from mmstore.errors import CorruptError, FormatError, WrongBaseError, listing, warn
from mmstore.formats.coded import CodedSource
from mmstore.formats.open import MODEL
from mmstore.formats.registry import NATIVE, by_name, detect
from mmstore.native.reader import read_slots
from mmstore.native.verify import verify

_STATE = re.compile(r".*\.(mms|pt)|checkpoint-[0-9]+")


def run(args: Namespace) -> int:
    """Check a file, or each step of a run, against its checksums. Returns 1 for damage."""
    file, path = args.file, Path(args.file)
    if folder := find_run(file, args):
        _warn_of_unread(path, ())
        return verify_run(file, folder, args.json, _check, _print_report)
    if args.at is None and trainer.is_checkpoint(path):
        reports = _check_trainers(path)
    else:
        reports = [_check(file, args.at, args.base)]
        _warn_of_unread(path, [MODEL])
    for report in reports:
        if args.json:
            print_json(report)
        else:
            _print_report(report, args.at)
    return 0 if all(report["ok"] for report in reports) else 1


def _warn_of_unread(directory: Path, read: Container[str]) -> None:
    """Name the state that lies in a directory beside what the verdict is about."""
    names = sorted(os.listdir(directory)) if os.path.isdir(directory) else []
    names = [n for n in names if not (n in read or parse_name(n)) and bases.first_step(n) is None]
    if others := [name for name in names if _STATE.fullmatch(name)]:
        warn(f"{directory} has {listing(others, 5)}, which this does not verify; name them too")


def _check_trainers(folder: Path) -> list[Report]:
    """Return a report for each native file of a Trainer's checkpoint, or what else is wrong."""
    try:
        files = trainer.native_files(folder)
    except FormatError as error:  # which is damage to a run that resumes
        return [_unchecked(str(folder)) | {"error": str(error)}]
    _warn_of_unread(folder, [*(file.name for file in files), *trainer.PLACEHOLDERS])
    return [_check(str(file)) for file in files]


def _unchecked(file: str) -> Report:
    report: Report = {"file": file, "format": None, "ok": False, "error": None, "verified": 0}
    return report | {"damaged": [], "unsealed": [], "unchecked": [], "snapshots": []}


def _check(file: str, at: str | None = None, given: Sequence[str] = ()) -> Report:
    report = _unchecked(file)
    is_sharded = at is None and os.path.isdir(file) and detect(None, file) is by_name("sharded")
    try:
        with progress_bar():
            if is_sharded:
                items = _check_ranks(file, report)
            else:
                items = _check_file(file, at, given, report)
        doubted = {*report["damaged"], *report["unsealed"], *report["unchecked"]}
        doubted.update(report.get("unreadable", ()))
        report |= {"ok": not report["damaged"], "verified": len(items.keys() - doubted)}
    except CorruptError as error:  # too damaged to open is an answer as well
        report["error"] = str(error)
    return report


def _check_file(
    file: str, at: str | None, given: Sequence[str], report: Report
) -> Mapping[str, Item]:
    with opened(file, at, given) as source:
        items, report["format"] = source.contents.items, source.format
        if not (source.source.format is NATIVE and (local := source.source.file)):
            if causes := unreadable(leaves(source.contents), source.contents.name):
                report["unreadable"] = causes
            return _check_items(items, report)
        if is_coded := isinstance(source.source, CodedSource):
            _check_coded(source, report)
        else:
            found = verify(local, at)
            if found.unreadable:
                report["unreadable"] = found.unreadable
            report |= {"damaged": found.damaged, "unsealed": found.unsealed}
            report["snapshots"] = source.snapshots if at is None else []
        if not all(read_slots(local)):
            warn(
                f"{source.title}: one of its two root slots is damaged. The other is enough, "
                f"and `mmstore {'convert' if is_coded else 'compact'}` writes both anew"
            )
        return items


def _check_coded(source: Input, report: Report) -> None:
    """Decode every block. Raises if a delta is itself undamaged, but lacks its true base."""
    items, causes = source.contents.items, unreadable(leaves(source.contents), source.title)
    buffers = dict.fromkeys(item.view.buffer for item in items.values())
    progress.begin("Verifying", sum([buffer.nbytes for buffer in buffers]))
    failed: dict[Buffer, FormatError | WrongBaseError | None] = {}  # `None` for its own checksum
    for buffer in buffers:
        if isinstance(buffer, CodedBuffer):
            try:
                buffer.try_decoding()
            except (FormatError, WrongBaseError) as error:
                failed[buffer] = error if buffer.extent.check(base=False) else None
        progress.advance(buffer.nbytes)
    errors = {name: failed[b] for name, item in items.items() if (b := item.view.buffer) in failed}
    report["damaged"] = [name for name, e in errors.items() if not isinstance(e, WrongBaseError)]
    for name, cause in errors.items():
        if cause and not report["damaged"]:
            raise cause
        if cause:
            causes[name] = reworded(str(cause))
    if causes:
        report["unreadable"] = causes


def _check_ranks(directory: str, report: Report) -> Mapping[str, Item]:
    """`open` gives the first rank's running statistics, but each rank resumes from its own."""
    from mmstore.formats.sharded.slices import Checkpoint

    checkpoint = Checkpoint(directory)
    checkpoint.check_files()
    checkpoint.structure(None)
    report["format"] = "sharded"
    return _check_items(checkpoint.items(checkpoint.index.tensors, "r"), report)


def _check_items(items: Mapping[str, Item], report: Report) -> Mapping[str, Item]:
    checked = verdicts(items, thorough=True)
    report["damaged"] = [name for name in items if checked[name] is False]
    unread = report.get("unreadable", ())
    report["unchecked"] = [name for name in items if checked[name] is None and name not in unread]
    return items


def _print_report(report: Report, at: str | None = None) -> None:
    screen, file = Screen(), report["file"]
    title = ("<stdin>" if file == STANDARD else file) + ("" if at is None else f"@{at}")
    if report["error"]:
        screen.line(Span("damaged", "bold red"), f": {report['error']}")
        return
    screen.table(
        [Span(kind, style), name]
        for kind, style in (("damaged", "red"), ("unsealed", "yellow"))
        for name in report[kind]
    )
    print_unreadable(screen, causes := report.get("unreadable", {}))
    verified, unchecked = report["verified"], len(report["unchecked"])
    facts = [f"{counted(verified, 'tensor')} verified"] if verified or not unchecked else []
    if report["snapshots"]:
        facts.append(f"{counted(len(report['snapshots']), 'snapshot')} checked")
    facts += [f"{len(report[kind]):,} {kind}" for kind in ("damaged", "unsealed") if report[kind]]
    if unread := len(causes.keys() - report["damaged"]):
        facts.append(f"{unread:,} unreadable")
    if unchecked:
        facts.append(f"{counted(unchecked, 'tensor')} with no checksum")
    if not report["ok"]:
        verdict = Span("damaged", "bold red")
    elif unchecked or unread or report["unsealed"]:
        verdict = Span("partly verified" if verified else "not verified", "bold yellow")
    else:
        verdict = Span("ok", "bold green")
    screen.line(verdict, f": {title}: {', '.join(facts)}")
    if unchecked and report["ok"]:
        screen.line("The file is complete and well formed, but without a checksum a changed")
        screen.line("value cannot be detected.")
    if report["unsealed"]:
        screen.line("An unsealed tensor is being changed in place, or its writer was killed.")
