"""`mmstore verify`: every byte of a file against its checksums."""

from argparse import Namespace
from typing import Any

from mmstore.cli._sources import opened, verdicts
from mmstore.cli._terminal import Screen, Span, print_json, progress_bar
from mmstore.contents.summary import counted
from mmstore.errors import CorruptError, warn
from mmstore.formats.registry import NATIVE
from mmstore.native.reader import read_slots
from mmstore.native.verify import verify


def run(args: Namespace) -> int:
    """Check a file against its checksums. Returns 1 if it is damaged."""
    report: dict[str, Any] = {"file": args.file, "format": None, "ok": False, "error": None}
    report |= {"verified": 0, "damaged": [], "unsealed": [], "unchecked": [], "snapshots": []}
    title = args.file
    try:
        with progress_bar(), opened(args.file, args.at) as source:
            title, items, report["format"] = source.title, source.contents.items, source.format
            if source.source.format is NATIVE and (local := source.source.file):
                found = verify(local, args.at)
                report |= {"damaged": found.damaged, "unsealed": found.unsealed}
                report["snapshots"] = source.snapshots if args.at is None else []
                if not all(read_slots(local)):
                    warn(
                        f"{title}: one of its two root slots is damaged. The other is enough, "
                        "and `mmstore compact` writes both anew"
                    )
            else:
                checked = verdicts(items, thorough=True)
                report["damaged"] = [name for name in items if checked[name] is False]
                report["unchecked"] = [name for name in items if checked[name] is None]
        doubted = {*report["damaged"], *report["unsealed"], *report["unchecked"]}
        report |= {"ok": not report["damaged"], "verified": len(items.keys() - doubted)}
    except CorruptError as error:  # too damaged to open is an answer as well
        report["error"] = str(error)
    if args.json:
        print_json(report)
    else:
        _print_report(title, report)
    return 0 if report["ok"] else 1


def _print_report(title: str, report: dict[str, Any]) -> None:
    screen = Screen()
    if report["error"]:
        screen.line(Span("damaged", "bold red"), f": {report['error']}")
        return
    screen.table(
        [Span(kind, style), name]
        for kind, style in (("damaged", "red"), ("unsealed", "yellow"))
        for name in report[kind]
    )
    verified, unchecked = report["verified"], len(report["unchecked"])
    facts = [f"{counted(verified, 'tensor')} verified"] if verified or not unchecked else []
    if report["snapshots"]:
        facts.append(f"{counted(len(report['snapshots']), 'snapshot')} checked")
    facts += [f"{len(report[kind]):,} {kind}" for kind in ("damaged", "unsealed") if report[kind]]
    if unchecked:
        facts.append(f"{counted(unchecked, 'tensor')} with no checksum")
    if not report["ok"]:
        verdict = Span("damaged", "bold red")
    elif unchecked or report["unsealed"]:
        verdict = Span("partly verified" if verified else "not verified", "bold yellow")
    else:
        verdict = Span("ok", "bold green")
    screen.line(verdict, f": {title}: {', '.join(facts)}")
    if unchecked:
        screen.line("The file is complete and well formed, but without a checksum a changed")
        screen.line("value cannot be detected.")
    if report["unsealed"]:
        screen.line("An unsealed tensor is being changed in place, or its writer was killed.")
