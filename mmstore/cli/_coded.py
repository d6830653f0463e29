"""Compressed files and deltas: the bases that flags give, their sizes, and their errors."""

import functools
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from mmstore.api.location import resolve
from mmstore.contents.summary import value_text
from mmstore.contents.table import Contents, Item
from mmstore.copy.decode import CodedBuffer, base_of
from mmstore.errors import Error, WrongBaseError
from mmstore.formats.coded import CodedSource
from mmstore.formats.links import against
from mmstore.formats.source import Source
from mmstore.layout.dtypes import import_extended
from mmstore.native.records import BaseLink

_LONGEST_PATH = 200  # characters of a recorded one that are shown
# The library's remedies, each at the end of its message, and the commands' own.
_REMEDIES = {
    r"a network in memory, not a file\. Pass that as `base`": (
        "a network in memory. Give a file with that network's values as --base"
    ),
    r"Pass that as `base`": "Give that as --base",
    r"Pass that as base=mmstore\.open\(.*, base=\.\.\.\)": (
        "Give --base once for each file down the chain, the nearest first"
    ),
    r"Pass (the one that it was saved against, as it was then), as `base`": r"Give \1, as --base",
    r"mmstore\.load\(file, select=\.\.\.\) can still read the other tensors": (
        "`mmstore verify` lists the damage, and `mmstore convert --exclude` copies the rest"
    ),
    r"Take a whole file or a network in memory as the base(; `mmstore convert` .*)": (
        r"Take a whole file as the base\1"
    ),
}


def reworded(message: str) -> str:
    """Return a message of the library's about a base or a block, with a command's remedy.

    >>> reworded("b.mms is a delta against 'a.mms', and a.mms is missing. Pass that as `base`")
    "b.mms is a delta against 'a.mms', and a.mms is missing. Give that as --base"
    """
    for theirs, ours in _REMEDIES.items():
        message = re.sub(f"{theirs}$", ours, message)
    return message


def cause_of(error: Exception) -> str:
    """Return a message without any advice to pass a base, for where no flag would take one."""
    return str(error).rsplit(". Pass ", 1)[0] if isinstance(error, WrongBaseError) else str(error)


@contextmanager
def advising(advice: str | None, *, instead: bool = False) -> Iterator[None]:
    """Give any `advice` after the usual remedy for a wrong or missing base, or `instead` of it."""
    try:
        yield
    except WrongBaseError as error:
        if advice:
            error.args = (f"{cause_of(error) if instead else reworded(str(error))}. {advice}",)
        raise


def link_of(source: Source) -> BaseLink | None:
    """Return what a delta records of its base. Any other file has none."""
    return source.link if isinstance(source, CodedSource) else None


def contents_over(source: Source, bases: Sequence[str]) -> Contents:
    """Return what `source` holds, given its base, the base of that, and so on, or none of them."""
    if link := link_of(source):
        import_extended()  # the base may be a Zarr store, which does not open with stand-ins
    if not (link and bases):
        return source.contents()
    get = functools.partial(_base, link, bases)
    return against(source.contents(), None if bases[1:] else bases[0], get)


def _base(link: BaseLink, bases: Sequence[str]) -> Contents:
    place = resolve(bases[0])
    source = place.open()
    if link.at in source.snapshots():  # or else it may be a copy of just that snapshot
        source = place.open(link.at)
    source.check_only_save()
    return contents_over(source, bases[1:])


def link_text(link: BaseLink) -> str:
    """Return a recorded base, which is a stranger's text, quoted and cut to length."""
    if link.path is None:
        return "a network in memory"
    at = "" if link.at is None else f" at the snapshot {value_text(link.at, _LONGEST_PATH)}"
    return value_text(link.path, _LONGEST_PATH) + at


def chain_of(contents: Contents) -> tuple[list[str], str | None]:
    """Return the bases of `contents` that open, the nearest first, and why the next does not."""
    names: list[str] = []
    try:
        while base := base_of(contents):
            names.append((contents := base.contents()).name)
    except (Error, OSError) as error:
        return names, reworded(str(error))
    return names, None


def stored_facts(item: Item) -> dict[str, Any]:
    """Return the bytes that a coded tensor takes in its file, and its base tensor's name."""
    if not isinstance(buffer := item.view.buffer, CodedBuffer):
        return {}
    edges, origin = buffer.extent.edges, buffer.extent.origin
    return {"stored_bytes": edges[-1] - edges[0], "base": origin and origin.source}
