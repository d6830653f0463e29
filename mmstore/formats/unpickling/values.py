"""The constructors for dates, durations, time zones, UUIDs, decimals, fractions and partials."""

import datetime
import functools
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from mmstore.contents.partials import HYDRA_PARTIAL, NamedFunction, has_attributes, with_functions
from mmstore.contents.scalars import Scalar
from mmstore.contents.standard import pandas_text, standard_value
from mmstore.errors import UnsupportedError
from mmstore.formats.unpickling.builder import Parts, Table, Unknown, plain, typed
from mmstore.formats.unpickling.parser import Name

_PANDAS = "pandas._libs.tslibs"
_PANDAS_UNITS: dict[int, Any] = {7: "s", 8: "ms", 9: "us", 10: "ns"}  # NumPy's numbers for them


def _packed(kind: Any, size: int) -> Callable[..., Any]:
    def construct(data: Any, *zone: Any) -> Any:
        # Python 2 gave these bytes as a string.
        data = data.encode() if isinstance(data, str) else typed(data, bytes)
        if len(data) != size:
            raise ValueError(f"it has {len(data)} bytes")
        zones = [typed(part, datetime.tzinfo, type(None)) for part in zone]
        value = kind(data, *zones)
        kind.fromisoformat(value.isoformat())  # since the bytes are taken on trust
        return value

    return construct


def _uuid(parts: Parts) -> Any:
    safety = parts.state.get("is_safe")
    digits = f"{typed(parts.state['int'], int):032x}"
    return standard_value("uuid", digits if safety is None else f"{digits} {typed(safety, int)}")


def _fraction(above: Any, below: Any = 1) -> Any:
    if isinstance(above, str):  # before Python 3.11
        above, below = map(int, re.fullmatch(r"(-?\d+)(?:/(\d+))?", above).groups("1"))  # type: ignore[union-attr]
    return standard_value("fraction", f"{typed(above, int):x}/{typed(below, int):x}")


def _timestamp(count: Any, _: Any, zone: Any, unit: Any = 10) -> Scalar:
    moment = np.datetime64(typed(count, int), _PANDAS_UNITS[unit])
    return Scalar("pandas_time", pandas_text(moment, typed(zone, datetime.tzinfo, type(None))))


def _duration(count: Any, unit: Any) -> Scalar:
    length = np.timedelta64(typed(count, int), _PANDAS_UNITS[unit])
    return Scalar("pandas_time", pandas_text(length, None))


def _function(value: Any) -> Any:
    is_named = isinstance(value, Unknown) and value.is_global
    if is_named or isinstance(value, Name):
        return NamedFunction(value.name if is_named else str(value))
    return value


def _partial(parts: Parts) -> Any:
    function, args, keywords, attributes = parts.state
    function, args, keywords = with_functions((function, args, keywords or {}), _function)
    if has_attributes(attributes or ()) or not isinstance(function, NamedFunction):
        raise UnsupportedError("a partial that has attributes or binds a method cannot be read")
    return functools.partial(function, *typed(args, tuple), **typed(keywords, dict))


def _of_text(name: str) -> Callable[..., Any]:
    return lambda text, *_: standard_value(name, typed(text, str))


_CONSTRUCTORS = {
    "datetime.date": plain(_packed(datetime.date, 4)),
    "datetime.time": plain(_packed(datetime.time, 6)),
    "datetime.datetime": plain(_packed(datetime.datetime, 10)),
    "datetime.timedelta": plain(lambda *n: datetime.timedelta(*[typed(k, int) for k in n])),
    "datetime.timezone": plain(datetime.timezone),
    "zoneinfo.ZoneInfo._unpickle": plain(_of_text("zoneinfo")),
    f"{_PANDAS}.timestamps._unpickle_timestamp": plain(_timestamp),
    f"{_PANDAS}.timedeltas._timedelta_unpickle": plain(_duration),
    f"{_PANDAS}.nattype._nat_unpickle": plain(lambda _: Scalar("pandas_time", "NaT")),
    "uuid.UUID": _uuid,
    "decimal.Decimal": plain(_of_text("decimal")),
    "fractions.Fraction": plain(_fraction),
    "functools.partial": _partial,
    HYDRA_PARTIAL: _partial,
}
# The classes themselves are code, like any other.
VALUES = Table(_CONSTRUCTORS, dict.fromkeys(_CONSTRUCTORS))
