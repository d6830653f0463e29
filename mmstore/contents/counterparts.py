"""Which tensor of a base a new tensor is likely to be a version of.

A wrong guess costs only time, since bytes are compared, and a block that gains nothing is whole.
"""

import functools
import re
from collections.abc import Iterator, Sequence

from mmstore.contents.names import WRAPPERS

_Key = tuple[str, ...]
_IGNORED = {*WRAPPERS, "base_layer"}  # the last is where PEFT keeps the layer that it adapts


class Counterparts:
    """Pairs `names` with the names of a `base`: as they are, or else under other prefixes.

    >>> list(Counterparts(["net/module.fc.base_layer.w"], ["fc.w", "w2"]).of("net/module.fc.w"))
    ['fc.w']
    """

    def __init__(self, names: Sequence[str], base: Sequence[str]) -> None:
        self._base, self._names = dict.fromkeys(base), set(names)

    def of(self, name: str) -> Iterator[str]:
        """Yield the names that may be this one's in the base, the likeliest first."""
        if name in self._base:
            yield name
            return
        whole, endings = self._unclaimed
        key = _key(name)
        for start in range(len(key)):
            yield from whole.get(key[start:], ())
        yield from endings.get(key, ())

    @functools.cached_property
    def _unclaimed(self) -> tuple[dict[_Key, list[str]], dict[_Key, list[str]]]:
        """The base's names that no tensor has, by their key, and by each ending of that."""
        whole: dict[_Key, list[str]] = {}
        endings: dict[_Key, list[str]] = {}
        for name in self._base:
            for start in range(len(key := _key(name))) if name not in self._names else ():
                (endings if start else whole).setdefault(key[start:], []).append(name)
        return whole, endings


def _key(name: str) -> _Key:
    return tuple([part for part in re.split("[/.]", name) if part not in _IGNORED])
