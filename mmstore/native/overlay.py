"""A mapping that holds changes to another without making them, at a cost of only the changes."""

from collections.abc import Iterator, MutableMapping
from typing import Any, TypeVar

K = TypeVar("K")
V = TypeVar("V")

_REMOVED: Any = object()


class Overlay(MutableMapping[K, V]):
    """`base` as it will be after `merge`.

    >>> base = {"a": 1, "b": 2}
    >>> draft = Overlay(base)
    >>> draft["c"] = draft.pop("a")
    >>> dict(draft), base
    ({'b': 2, 'c': 1}, {'a': 1, 'b': 2})
    """

    def __init__(self, base: MutableMapping[K, V]) -> None:
        self.base = base
        self.cleared = False
        self._changes: dict[K, V] = {}

    def __getitem__(self, key: K) -> V:
        if key not in self._changes and not self.cleared:
            return self.base[key]
        if (value := self._changes[key]) is _REMOVED:
            raise KeyError(key)
        return value

    def __setitem__(self, key: K, value: V) -> None:
        self._changes[key] = value

    def __delitem__(self, key: K) -> None:
        self[key]
        if self._inherits(key):
            self._changes[key] = _REMOVED
        else:
            del self._changes[key]

    def __iter__(self) -> Iterator[K]:
        if not self.cleared:
            yield from (key for key in self.base if self._changes.get(key) is not _REMOVED)
        yield from (key for key in self._changes if not self._inherits(key))

    def __len__(self) -> int:
        added = sum(not self._inherits(key) for key in self._changes)
        return (0 if self.cleared else len(self.base)) + added - len(self.removed())

    def clear(self) -> None:
        self._changes.clear()
        self.cleared = True

    def assigned(self) -> dict[K, V]:
        """Return the keys that were set, with their values."""
        return {key: value for key, value in self._changes.items() if value is not _REMOVED}

    def removed(self) -> list[K]:
        """Return the keys of `base` that were removed one by one."""
        return [key for key, value in self._changes.items() if value is _REMOVED]

    def is_changed(self) -> bool:
        """Return whether `merge` has anything to do."""
        return self.cleared or bool(self._changes)

    def merge(self) -> None:
        """Make the changes in `base`."""
        if self.cleared:
            self.base.clear()
        for key in self.removed():
            del self.base[key]
        self.base.update(self.assigned())

    def _inherits(self, key: K) -> bool:
        return not self.cleared and key in self.base
