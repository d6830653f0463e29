"""Time several contenders in turn, so that a noisy moment does not fall on only one."""

import time
from collections.abc import Callable, Mapping

_TURN_SECONDS = 0.06
_SAMPLE_SECONDS = 2e-4  # long enough to dwarf the clock's own cost
_REST_SECONDS = 0.02  # OpenMP's threads spin for a while, and would slow the next contender


def best_seconds(calls: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    """Return the shortest time that each call took, over `rounds` turns each."""
    best = {name: _sample(call, 1) for name, call in calls.items()}
    for _ in range(rounds):
        for name, call in calls.items():
            time.sleep(_REST_SECONDS)
            end = time.perf_counter() + _TURN_SECONDS
            while time.perf_counter() < end:
                repeats = 1 + int(_SAMPLE_SECONDS / best[name])
                best[name] = min(best[name], _sample(call, repeats))
    return best


def _sample(call: Callable[[], object], repeats: int) -> float:
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    return (time.perf_counter() - start) / repeats
