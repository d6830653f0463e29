"""Many names in a few words, for a message."""

import itertools
import math
import re
from collections.abc import Iterable, Sequence

_NUMBER = re.compile(r"(?<![^/.])(0|[1-9][0-9]{0,8})(?![^/.])")
NAME_PART = re.compile(r"[^/.]*[/.]|[^/.]+")  # with the separator after it
_LIMIT = 8  # groups
_WIDTH = 180  # characters of all groups, past which they are made coarser
_LONGEST = 200  # characters of one name
_DEEPEST = 12  # parts of a name that a summary may show


def grouped(names: Sequence[str], limit: int = _LIMIT) -> str:
    """Return up to `limit` groups that cover `names`, each quoted, and with its count if several.

    Names that differ in their numbers are one group. If that leaves too many, those with one
    prefix are.

    >>> grouped([f"h.{n}.attn.bias" for n in range(12)] + ["step"])
    "'h.{0..11}.attn.bias' (12), 'step'"
    >>> grouped([f"model/{layer}.{kind}" for layer in "abc" for kind in "wb"] + ["step"], 2)
    "'model/*' (6), 'step'"
    """
    groups = patterns(names)
    for depth in range(_DEEPEST if len(groups) > 3 else 0, 0, -1):
        if len(groups) <= limit and sum([len(text) for text, _ in groups]) <= _WIDTH:
            break
        groups = _by_prefix(names, depth)
    shown = [f"{_short(text)!r}" + (f" ({n:,})" if n > 1 else "") for text, n in groups[:limit]]
    rest = sum(count for _, count in groups[limit:])
    return ", ".join(shown) + (f" and {rest:,} more" if rest else "")


def patterns(names: Iterable[str]) -> list[tuple[str, int]]:
    """Return patterns that expand to exactly `names`, each with how many it stands for."""
    found: dict[tuple[str, ...], list[tuple[int, ...]]] = {}
    for name in dict.fromkeys(names):
        pieces = _NUMBER.split(name)
        found.setdefault(tuple(pieces[::2]), []).append(tuple(map(int, pieces[1::2])))
    return [
        ("".join(map("".join, itertools.zip_longest(texts, map(_numbers, box), fillvalue=""))), n)
        for texts, numbers in found.items()
        for box, n in _boxes(numbers)
    ]


def _boxes(numbers: list[tuple[int, ...]]) -> list[tuple[list[list[int]], int]]:
    """Split tuples of numbers into products of sets."""
    axes = [sorted(set(axis)) for axis in zip(*numbers, strict=True)]
    if math.prod(map(len, axes)) == len(numbers):
        return [(axes, len(numbers))]
    at = next(index for index, axis in enumerate(axes) if len(axis) > 1)
    slices: dict[int, list[tuple[int, ...]]] = {}
    for row in numbers:
        slices.setdefault(row[at], []).append(row)
    return [box for rows in slices.values() for box in _boxes(rows)]


def _numbers(values: list[int]) -> str:
    """Return `3`, `{0..11}` or `{0,2,5..9}`."""
    runs = [
        [value for _, value in run]
        for _, run in itertools.groupby(enumerate(values), lambda pair: pair[1] - pair[0])
    ]
    texts = [f"{r[0]}..{r[-1]}" if len(r) > 2 else ",".join(map(str, r)) for r in runs]
    return f"{{{','.join(texts)}}}" if len(values) > 1 else texts[0]


def _by_prefix(names: Sequence[str], depth: int) -> list[tuple[str, int]]:
    """Group names by their first `depth` parts, whatever the numbers among those."""
    members: dict[str, list[tuple[str, str]]] = {}
    for name in names:
        head = "".join(NAME_PART.findall(name)[:depth])
        members.setdefault(_NUMBER.sub("#", head), []).append((head, name))
    groups = []
    for pairs in members.values():
        whole = patterns(name for _, name in pairs)
        heads = patterns(head for head, _ in pairs)
        text = heads[0][0] if len(heads) == 1 else _NUMBER.sub("*", pairs[0][0])
        groups.append(whole[0] if len(whole) == 1 else (text.rstrip("*") + "*", len(pairs)))
    return groups


def _short(text: str) -> str:
    return text if len(text) <= _LONGEST else f"{text[:_LONGEST]}..."
