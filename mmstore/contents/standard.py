"""Dates, durations, time zones, UUIDs, decimals, fractions and members of enums, as exact text.

Their modules are imported only when a file holds such a value.
"""

import datetime
import enum
import importlib
import inspect
import re
import sys
from typing import Any

import numpy as np

from mmstore.errors import UnsupportedError, an
from mmstore.optional import if_imported

_CLASSES = {
    "date": ("datetime", "date"),
    "time": ("datetime", "time"),
    "datetime": ("datetime", "datetime"),
    "timedelta": ("datetime", "timedelta"),
    "timezone": ("datetime", "timezone"),
    "zoneinfo": ("zoneinfo", "ZoneInfo"),
    "uuid": ("uuid", "UUID"),
    "decimal": ("decimal", "Decimal"),
    "fraction": ("fractions", "Fraction"),
    "datetime64": ("numpy", "datetime64"),
    "timedelta64": ("numpy", "timedelta64"),
}
_TYPES = {place: name for name, place in _CLASSES.items()}
_PANDAS = ("Timestamp", "Timedelta", "NaTType")
STANDARD = frozenset([*_CLASSES, "enum_member", "pandas_time"])
TIME_DTYPE = re.compile(r"[<>][Mm]8(\[([1-9]\d{0,8})?[a-zA-Z]{1,2}\])?")
_PANDAS_DTYPE = re.compile(r"<[Mm]8\[[mun]?s\]")
_ZONE = re.compile(r"[\w+-]{1,64}(/[\w+-]{1,64}){0,4}", re.ASCII)  # which is looked up as a path
_MICROSECOND = datetime.timedelta(microseconds=1)
_MAX_FRACTION = 1 << 17  # bits above and below the line; reducing longer ones takes seconds


def is_standard(value: Any) -> bool:
    """Return whether `value` is of one of these classes, or of a subclass."""
    return any(isinstance(value, if_imported(*place)) for place in _CLASSES.values())


def standard_text(value: Any) -> tuple[str, str] | None:
    """Return the type and the text of `value`. A subclass has none, but for those of pandas.

    >>> standard_text(datetime.datetime(2020, 1, 2, tzinfo=datetime.UTC))
    ('datetime', '2020-01-02T00:00:00 0 timezone 0')
    """
    kind = type(value)
    if kind.__name__ in _PANDAS and (pandas := sys.modules.get("pandas")):
        if value is pandas.NaT:
            return "pandas_time", "NaT"
        if kind in (pandas.Timestamp, pandas.Timedelta):
            return "pandas_time", pandas_text(value.asm8, getattr(value, "tzinfo", None))
    name = _TYPES.get(place := (kind.__module__, kind.__name__))
    if name is None or kind not in if_imported(*place):
        return None
    return name, _text(name, value)


def pandas_text(count: Any, zone: datetime.tzinfo | None) -> str:
    """Return the text of type "pandas_time" for NumPy's time, in UTC if it has a `zone`."""
    return " ".join([_text("datetime64", count), *_zone_text(zone)])


def _zone_text(zone: datetime.tzinfo | None) -> tuple[str, ...]:
    if (found := () if zone is None else standard_text(zone)) is None:
        kind = type(zone)
        raise UnsupportedError(
            f"its time zone is {an(f'{kind.__module__}.{kind.__name__}')}, which is code. "
            "Give it a zoneinfo.ZoneInfo or a datetime.timezone, with `astimezone`"
        )
    return found


def _text(name: str, value: Any) -> str:
    match name:
        case "time" | "datetime":
            zone = _zone_text(value.tzinfo)
            return " ".join([value.replace(tzinfo=None).isoformat(), str(value.fold), *zone])
        case "timedelta":
            return str(value // _MICROSECOND)
        case "timezone":
            offset, *title = value.__getinitargs__()
            titles = [text.encode(errors="surrogatepass").hex() for text in title]
            return " ".join([str(offset // _MICROSECOND), *titles])
        case "zoneinfo":
            if not _ZONE.fullmatch(value.key or ""):
                raise UnsupportedError(f"{value!r} has no name in the time zone database")
            return str(value.key)
        case "uuid":
            return str(value) if value.is_safe.value is None else f"{value} {value.is_safe.value}"
        case "decimal":
            return str(value).replace("e", "E")  # whatever the context's `capitals`
        case "fraction":
            _check_fraction(value.numerator, value.denominator)
            return f"{value.numerator:x}/{value.denominator:x}"
        case "datetime64" | "timedelta64":
            return f"{value.dtype.newbyteorder('<').str} {int(value.view(np.int64))}"
    return str(value)


def standard_value(name: str, text: str) -> Any:
    """Return the value that has this type and text, or raise `ValueError` or the like."""
    match name, text.split(" "):
        case "date", [_]:
            return datetime.date.fromisoformat(text)
        case "time" | "datetime", [moment, fold, *zone]:
            naive = getattr(datetime, name).fromisoformat(moment)
            return naive.replace(tzinfo=_zone_value(zone), fold=int(fold))
        case "pandas_time", ["NaT"]:
            return _pandas().NaT
        case "pandas_time", [dtype, count, *zone] if _PANDAS_DTYPE.fullmatch(dtype):
            plain = standard_value("datetime64", f"{dtype} {count}")
            value: Any = (_pandas().Timestamp if "M" in dtype else _pandas().Timedelta)(plain)
            if zone and "M" not in dtype:
                raise ValueError("a duration has no time zone")
            return value.tz_localize("UTC").tz_convert(_zone_value(zone)) if zone else value
        case "timedelta", [_]:
            return int(text) * _MICROSECOND
        case "timezone", [offset, *title]:
            titles = [bytes.fromhex(part).decode(errors="surrogatepass") for part in title]
            return datetime.timezone(int(offset) * _MICROSECOND, *titles)
        case "zoneinfo", [_] if _ZONE.fullmatch(text):
            return _zone(text)
        case "uuid", [digits, *safety]:
            import uuid

            return uuid.UUID(digits, is_safe=uuid.SafeUUID(int(safety[0]) if safety else None))
        case "decimal", [_]:
            import decimal

            return decimal.Decimal(text, decimal.Context(traps=[decimal.InvalidOperation]))
        case "fraction", [_]:
            import fractions

            above, below = (int(part, 16) for part in text.split("/"))
            _check_fraction(above, below)
            return fractions.Fraction(above, below)
        case "datetime64" | "timedelta64", [dtype, count] if TIME_DTYPE.fullmatch(dtype):
            return np.array(int(count), "<i8").view(dtype)[()]
        case "enum_member", _:
            owner, _, member = text.partition(":")
            kind = defined_enum(owner)
            return kind.__members__.get(member, member) if kind else member
    raise ValueError(f"invalid text {text[:40]!r}")


def _pandas() -> Any:
    try:
        return importlib.import_module("pandas")
    except ImportError:
        raise UnsupportedError("it is a time of pandas; run `pip install pandas`") from None


def _zone_value(words: list[str]) -> Any:
    if words and words[0] not in ("timezone", "zoneinfo"):
        raise ValueError("unknown time zone")
    return standard_value(words[0], " ".join(words[1:])) if words else None


def _zone(key: str) -> datetime.tzinfo:
    import zoneinfo

    try:
        return zoneinfo.ZoneInfo(key)
    except (zoneinfo.ZoneInfoNotFoundError, OSError):
        raise UnsupportedError(
            f"this machine does not know the time zone {key!r}; run `pip install -U tzdata`"
        ) from None


def _check_fraction(*integers: int) -> None:
    if max(map(int.bit_length, integers)) > _MAX_FRACTION:
        raise UnsupportedError(f"a fraction is past the limit of {_MAX_FRACTION:,} bits")


def member_text(member: enum.Enum) -> str:
    """Return the text of type "enum_member" for one that has a name of its own."""
    kind = type(member)
    if member.name not in kind.__members__:
        raise UnsupportedError(f"{member!r} is no single member of its enum; save its value")
    return f"{kind.__module__}.{kind.__qualname__}:{member.name}"


def defined_enum(name: str) -> type[enum.Enum] | None:
    """Return the Enum that has this module and qualified name, if the program has defined it."""
    module, _, short = name.rpartition(".")
    # Neither `getattr` nor `isinstance`, which would run a module that is imported lazily.
    kind: type[enum.Enum] = inspect.getattr_static(sys.modules.get(module), short, None)
    if issubclass(type(kind), enum.EnumType):
        return kind
    kinds: list[type[enum.Enum]] = [enum.Enum]  # it may be inside a class or a function
    for base in kinds:
        kinds += type.__subclasses__(base)
    found = [k for k in kinds if f"{k.__module__}.{k.__qualname__}" == name]
    return found[-1] if found else None
