"""The name of a checkpoint, and the attribute by which it is told from other people's files."""

import numbers
import operator
import re
import reprlib
from collections.abc import Mapping
from typing import Any

import msgspec

from mmstore.contents.tree import check_name
from mmstore.errors import UnsupportedError, an

PREFIX = "step-"
_DIGITS = 12
_NAME = re.compile(rf"{PREFIX}([0-9]{{{_DIGITS}}})(\.mms)?")
ATTRIBUTE = "mmstore.checkpoint"


class Mark(msgspec.Struct, frozen=True):
    """What a checkpoint says of itself. `branch` counts the times that its run has gone back.

    `ranks` are those that saved it, unless all did or it does not say. A directory that was made
    from one rank's file has the fingerprint of the file that it `replaces`.
    """

    step: int
    branch: int
    metrics: dict[str, float]
    ranks: list[int] | None = None
    replaces: str | None = None

    def attrs(self) -> dict[str, Any]:
        """Return the attributes of the file."""
        fields = msgspec.structs.asdict(self)
        return {ATTRIBUTE: {name: value for name, value in fields.items() if value is not None}}


def parse_mark(value: object, step: int) -> Mark | None:
    """Return the mark in an attribute, unless it is that of a copy of another step."""
    try:
        mark = msgspec.convert(value, Mark)
    except msgspec.ValidationError:
        return None
    return mark if mark.step == step else None


def name_of(step: int, *, sharded: bool) -> str:
    """Return the name of a step's file, or of its directory.

    >>> name_of(1500, sharded=False)
    'step-000000001500.mms'
    """
    return f"{PREFIX}{step:0{_DIGITS}}{'' if sharded else '.mms'}"


def parse_name(name: str) -> tuple[int, bool] | None:
    """Return the arguments for which `name_of` gives `name`, if there are any."""
    found = _NAME.fullmatch(name)
    return (int(found[1]), not found[2]) if found else None


def as_count(value: Any, what: str, least: int) -> int:
    """Return a whole number that has room in a name. It may come as a scalar of any framework."""
    try:
        count = operator.index(value)
    except TypeError:
        count = least - 1
    if isinstance(value, bool) or not least <= count < 10**_DIGITS:
        raise UnsupportedError(
            f"`{what}` must be an integer from {least} to {10**_DIGITS - 1:,}, "
            f"got {reprlib.repr(value)}"
        )
    return count


def as_metrics(metrics: Mapping[str, Any] | None) -> dict[str, float]:
    """Return each metric as a float. It may come as a tensor of one element."""
    if not isinstance(metrics, Mapping | None):
        raise UnsupportedError(
            f"`metrics` must map names to numbers, got {an(type(metrics).__name__)}"
        )
    return {check_name(k, "a metric's name"): _number(k, v) for k, v in (metrics or {}).items()}


def _number(name: str, value: Any) -> float:
    try:
        number = value.item() if hasattr(value, "item") else value
    except (ValueError, RuntimeError) as error:
        raise UnsupportedError(
            f"metric {name!r} must be one number; reduce it first, as with mean() ({error})"
        ) from error
    if not isinstance(number, numbers.Real):
        raise UnsupportedError(
            f"metric {name!r} must be a real number, got {an(type(number).__name__)}; "
            "other values belong in the state"
        )
    return float(number)
