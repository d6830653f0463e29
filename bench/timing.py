"""Time several contenders in turn, so that a noisy moment does not fall on only one."""

import time
from collections.abc import Callable, Mapping

_TURN_SECONDS = 0.06
_SAMPLE_SECONDS = 2e-4  # long enough to dwarf the clock's own cost
_NAP_SECONDS, _MOST_NAPS = 0.01, 50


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
