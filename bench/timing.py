"""Time several contenders in turn, so that a noisy moment does not fall on only one."""

import random
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

_HOPELESS = 1.5  # times the time of the contender's best way
_TURN_SECONDS = 0.06
_SAMPLE_SECONDS = 2e-4  # long enough to dwarf the clock's own cost
_NAP_SECONDS, _MOST_NAPS = 0.01, 50


@dataclass(eq=False)
class Turn:
    """One way in which a contender does the work. `measure` does it, and returns the seconds."""

    contender: str
    way: str
    measure: Callable[[], float]
    samples: list[float] = field(default_factory=list)

    @property
    def median(self) -> float:
        return statistics.median(self.samples)


def race(turns: Sequence[Turn], rounds: int) -> dict[str, Turn]:
    """Return each contender's way with the best median.

    Each round has another order, since a turn can leave the disk busy for the next. A way that is
    far behind another of the same contender gets no further turn.
    """
    best: dict[str, Turn] = {}
    for index in range(rounds):
        for turn in random.Random(index).sample(turns, len(turns)):
            turn.samples.append(turn.measure())
        for name in dict.fromkeys(turn.contender for turn in turns):
            best[name] = min((t for t in turns if t.contender == name), key=lambda t: t.median)
        turns = [t for t in turns if min(t.samples) <= _HOPELESS * best[t.contender].median]
    return best


def best_seconds(calls: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    """Return the shortest time that each call took, over `rounds` turns each."""
    best = {name: _sample(call, 1) for name, call in calls.items()}
    for _ in range(rounds):
        for name, call in calls.items():
            rest()
            end = time.perf_counter() + _TURN_SECONDS
            while time.perf_counter() < end:
                repeats = 1 + int(_SAMPLE_SECONDS / best[name])
                best[name] = min(best[name], _sample(call, repeats))
    return best


def rest() -> None:
    """Wait until no thread spins, as OpenMP's and mmstore's do, at the next contender's cost."""
    for _ in range(_MOST_NAPS):
        before = time.process_time()
        time.sleep(_NAP_SECONDS)
        if time.process_time() - before < _NAP_SECONDS / 50:
            return


def _sample(call: Callable[[], object], repeats: int) -> float:
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    return (time.perf_counter() - start) / repeats
