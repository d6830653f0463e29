"""The values in a pickle that `load` leaves out, which whoever publishes the file should see."""

import dataclasses
from collections.abc import Iterable
from typing import Any

from mmstore.contents.table import Contents
from mmstore.formats.unpickling.parsing import PERSISTENT, Call

_SINGLE = (str, bytes, int, float)


@dataclasses.dataclass(slots=True)
class Pickled(Contents):
    """The contents of a pickle, with the text and the numbers that have no place in them."""

    left_out: tuple[Any, ...] = ()


def with_leftovers(contents: Contents, dropped: Iterable[Any]) -> Contents:
    """Return `contents` with each single value in what was `dropped`, parsed or built."""
    found: dict[int, Any] = {}
    seen: set[int] = set()
    pending = list(dropped)[::-1]
    while pending:
        if type(value := pending.pop()) in _SINGLE:
            found[id(value)] = value
        elif id(value) not in seen:
            seen.add(id(value))
            pending += _inside(value)[::-1]
    if not found:
        return contents
    fields = {field.name: getattr(contents, field.name) for field in dataclasses.fields(contents)}
    return Pickled(**fields, left_out=tuple(found.values()))


def _inside(value: Any) -> list[Any]:
    if type(value) is Call:
        is_storage = value.name == PERSISTENT
        return [] if is_storage else [*value.args, *value.items, *value.pairs, value.state]
    if isinstance(value, dict):
        return [part for pair in value.items() for part in pair]
    return list(value) if isinstance(value, list | tuple) else []
