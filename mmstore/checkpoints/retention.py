"""Which checkpoints are the best, and which may go."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import islice

from mmstore.checkpoints.catalog import Entry


@dataclass(frozen=True, slots=True)
class Retention:
    """Keep the `keep` newest, and the one whose metric `best` is the "min" or the "max"."""

    keep: int | None
    best: str | None
    mode: str

    def ranking(self, entries: Sequence[Entry]) -> list[Entry]:
        """Return the sound entries that have the metric, best first. A tie goes to the oldest."""
        sign = 1 if self.mode == "min" else -1
        scored = [
            (sign * entry.mark.metrics.get(self.best, math.nan), entry)
            for entry in reversed(entries)
            if self.best is not None and entry.mark and entry.is_sound
        ]
        numbers = [pair for pair in scored if not math.isnan(pair[0])]
        return [entry for _, entry in sorted(numbers, key=lambda pair: pair[0])]

    def surplus(self, entries: Sequence[Entry], verifies: Callable[[Entry], bool]) -> list[Entry]:
        """Return the entries that may go, of some that are in order, newest first.

        Only one that `verifies` takes a place, or good checkpoints would go for damaged ones.
        """
        if self.keep is None or not any(entry.is_ours for entry in entries[self.keep :]):
            return []
        newest = list(islice(filter(verifies, entries), self.keep))
        if len(newest) < self.keep:
            return []
        best = next(filter(verifies, self.ranking(entries)), None)
        older = entries[entries.index(newest[-1]) + 1 :]
        return [entry for entry in reversed(older) if entry is not best]
