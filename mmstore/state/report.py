"""`Match`: how the names of a source and a target differ, as lists and as a short text."""

import dataclasses
from collections.abc import Mapping, Sequence

from mmstore.contents.groups import grouped
from mmstore.errors import MismatchError

_LINES = 6  # of differences, and of names that have a note


@dataclasses.dataclass(frozen=True, slots=True, repr=False)
class Match:
    """What `load(file, into=target)` would find. It is true if a strict load would go ahead.

    Attributes:
        source: What messages call the file.
        missing: The target's names that the file lacks.
        unexpected: The file's names, after `rename`, that the target has no place for.
        mismatched: The names that both have, and that cannot be loaded.
        reasons: Why, for each of `mismatched` and some of the others.
        remedy: What to do, with the `root`, `rename` and `exclude` that would load the file.

    >>> import mmstore as mm, numpy as np
    >>> mm.save({"weight": np.ones(2), "bias": np.ones(1)}, "net.mms")
    >>> found = mm.match("net.mms", {"weight": np.zeros(3)})
    >>> bool(found), found.unexpected, found.mismatched
    (False, ['bias'], ['weight'])
    """

    source: str
    missing: list[str]
    unexpected: list[str]
    mismatched: list[str]
    reasons: Mapping[str, str]
    remedy: str

    def __bool__(self) -> bool:
        return not (self.missing or self.unexpected or self.mismatched)

    def __repr__(self) -> str:
        if self:
            return f"{self.source} matches the target"
        return _text(self, "does not match the target")


def as_error(match: Match) -> MismatchError:
    """Return the error of a load that found `match`. It carries the full lists."""
    error = MismatchError(_text(match, "does not match the target, which is unchanged"))
    error.missing, error.unexpected = match.missing, match.unexpected
    error.mismatched = match.mismatched
    return error


def _text(match: Match, verdict: str) -> str:
    alike: dict[str, list[str]] = {}
    for name in match.mismatched:
        alike.setdefault(match.reasons[name], []).append(name)
    groups = list(alike.items())
    lines = [
        f"different: {grouped(names, 4)}{_after(reason, len(names))}"
        for reason, names in groups[:_LINES]
    ]
    if rest := [name for _, names in groups[_LINES:] for name in names]:
        lines.append(f"different too: {summary(rest)}")
    sides = {"missing from the source": match.missing, "extra in the source": match.unexpected}
    notes = {name: match.reasons[name] for name in match.reasons.keys() - set(match.mismatched)}
    lines += [f"{side}: {summary(names, notes)}" for side, names in sides.items() if names]
    return "\n  ".join([f"{match.source} {verdict}:", *lines]) + f"\n{match.remedy}".rstrip()


def _after(reason: str, count: int) -> str:
    if reason.startswith(("has ", "had ", "is ")):
        return f" {reason}" if count == 1 else f" each {reason}"
    return f": {reason}"


def summary(names: Sequence[str], notes: Mapping[str, str] | None = None) -> str:
    """Return `names` in groups, a few with their `notes`, and their number if they are many."""
    noted = {name: notes[name] for name in names if name in notes} if notes else {}
    noted = dict(list(noted.items())[:_LINES])
    texts = [grouped([name for name in names if name not in noted])]
    texts += [f"{grouped([name])}, {note}" for name, note in noted.items()]
    total = [f"{len(names):,} in all"] if len(names) > _LINES and len(texts[0]) > 60 else []
    return "; ".join(filter(None, [*texts, *total]))
